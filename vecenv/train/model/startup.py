"""What a network takes from its first samples, before and beside any gradient.

Each function uses the samples of all the ranks, so that every rank's network stays the same.
"""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import nn

from vecenv.train.model.encoders import ConditionedGrid, Embedded, ImageEncoder, TextEncoder
from vecenv.train.model.features import leaf_key
from vecenv.train.model.policy import Policy
from vecenv.train.model.reward_scale import OUTLIER, RewardSizes
from vecenv.train.model.segments import Segments
from vecenv.train.ranks.base import Ranks
from vecenv.train.runtime.transfer import upload

_MEAN_SAMPLES = 64  # of each batch, for the mean image
# With scale_rare_ids, an embedding is multiplied by one of these gains, and divided by how often an
# observation holds its id. That count is taken to be at least _LEAST_COUNT.
_CELL_GAIN, _WORD_GAIN, _LEAST_COUNT = 2.5, 1.0, 0.25
# Convolutions learn little from a channel whose scaled numbers all stay below or reach past these.
_FAINTEST, _BRIGHTEST = 0.02, 50.0


def first_value(
    rewards: NDArray[Any], continues: NDArray[Any], gamma: float, ranks: Ranks
) -> float:
    """The one value that makes the mean temporal difference zero. `continues` is 0 at an ending.

    From zero, the critic's weights would have to learn the way to that value. Their errors then
    look like advantages, and the policy follows those before it has met any real signal.
    """
    limit = OUTLIER * RewardSizes.of(rewards).median
    rewards = rewards.clip(-limit, limit)
    own = len(rewards), rewards.sum(dtype=np.float64), continues.sum(dtype=np.float64)
    counts, reward_sums, continue_sums = zip(*ranks.gather(own), strict=True)
    mean_reward = sum(reward_sums) / sum(counts)
    mean_discount = gamma * (sum(continue_sums) / sum(counts))
    # This solves value = mean_reward + mean_discount * value.
    return mean_reward / (1 - mean_discount) if 1 - mean_discount > 1e-5 else 0.0


def follow_images(policy: Policy, segments: Segments[Any], ranks: Ranks) -> None:
    """Move each mean image towards the mean of a few evenly spaced samples."""
    for index, part in policy.leaf_encoders():
        if not (isinstance(part, ImageEncoder) and part.centred):
            continue
        places = np.flatnonzero(segments.live)
        counts = ranks.gather(len(places))
        # Choose among all the ranks' live samples, and keep those that are this rank's.
        chosen = np.linspace(0, sum(counts) - 1, _MEAN_SAMPLES, dtype=int)
        chosen -= sum(counts[: ranks.rank])
        places = places[chosen[(chosen >= 0) & (chosen < len(places))]]
        images, own = upload(part.mean.device, segments.inputs[index], places)
        total = part.pixels(images.flatten(0, 1).index_select(0, own)).sum(0).flatten()
        ranks.sum(total)
        part.batches += 1
        part.mean += (total.view_as(part.mean) / _MEAN_SAMPLES - part.mean) / part.batches


def warn_of_poor_scales(policy: Policy, segments: Segments[Any]) -> None:
    """An image or a board of numbers is divided by one bound, which may not suit what it holds."""
    for index, part in policy.leaf_encoders():
        leaf = policy.features.parts[index].leaf
        if (
            not isinstance(part, ImageEncoder)
            or part.cells
            or not isinstance(leaf.space, spaces.Box)
        ):
            continue
        images = segments.inputs[index]
        seen = 0.0  # unknown on a GPU, which should not be waited for
        if isinstance(images, np.ndarray):
            seen = max(float(images.max()), -float(images.min()))
        bounds = np.abs([leaf.space.low, leaf.space.high], dtype=np.float64).max(0)
        least_bound = bounds[bounds > 0].min(initial=np.inf)
        if seen * part.scale > _BRIGHTEST and seen > bounds.max():
            problem = f"it reaches {seen:g}, past its Box's bound of {bounds.max():g}"
        elif seen * part.scale > _BRIGHTEST:
            problem = f"it reaches {seen:g}, and has no bound of at most 65,535 to be divided by"
        elif least_bound * part.scale < _FAINTEST:
            problem = (
                f"all of it is divided by {1 / part.scale:g}, but a part ends at {least_bound:g}"
            )
        elif 0 < seen * part.scale < _FAINTEST:
            problem = f"it is divided by {1 / part.scale:g}, but so far reaches only {seen:g}"
        else:
            continue
        warnings.warn(
            f"the convolutions may learn little from {leaf_key(leaf)!r}: {problem}. Bring each "
            "channel to about 0 to 1 in a wrapper, or give the Box tight bounds",
            stacklevel=1,
        )


@torch.no_grad()
def scale_rare_ids(policy: Policy, segments: Segments[Any], ranks: Ranks) -> None:
    """Give one rare cell as much effect as all the cells with a common id have together.

    Otherwise one key among 48 cells of wall and floor barely changes the encoder's output.
    """
    device, places = policy.device, np.flatnonzero(segments.live)
    samples = sum(ranks.gather(len(places)))
    chosen, *inputs = upload(device, places, *segments.inputs)
    for index, part in policy.leaf_encoders():
        if isinstance(part, TextEncoder):
            table, offsets, gain = part.words.weight, chosen.new_zeros(1), _WORD_GAIN
        elif isinstance(part, nn.Sequential) and isinstance(cells := part[0], Embedded):
            table, offsets, gain = cells.table, cells.offsets, _CELL_GAIN
        elif isinstance(part, ImageEncoder | ConditionedGrid) and part.cells:
            table, offsets, gain = part.cells.table, part.cells.offsets, _CELL_GAIN
        else:
            continue
        groups = inputs[index].flatten(0, 1).index_select(0, chosen).reshape(-1, len(offsets))
        rows = (groups + offsets).flatten()
        counts = rows.new_zeros(len(table)).index_add_(0, rows, torch.ones_like(rows)).float()
        ranks.sum(counts)
        each = (counts if device.type == "mps" else counts.double()) / samples
        table *= (gain / each.clamp(min=_LEAST_COUNT)).float()[:, None]
