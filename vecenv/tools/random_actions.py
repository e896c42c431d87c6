"""Seeded random actions that respect a batch's action mask."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from vecenv.rows.spaces import Space, choice_counts, discrete_range
from vecenv.rows.spec import SpaceSpec
from vecenv.rows.teams import join_actions, places_of

_MANY_ROWS = 32


def random_actions(
    spec: SpaceSpec, rows: int, action_mask: NDArray[np.bool_] | None, rng: np.random.Generator
) -> Any:
    if spec.teams:
        each = []
        for team in spec.teams:
            places, choices = places_of(spec, team, rows), team.spec.mask_size
            masks = None if action_mask is None or not choices else action_mask[places, :choices]
            each.append(random_actions(team.spec, len(places), masks, rng))
        return join_actions(spec, each, rows)
    leaves = []
    column = 0  # where the next discrete leaf's choices begin in the mask
    for leaf in spec.actions.leaves:
        if (bounds := discrete_range(leaf.space)) is None:
            is_padded = spec.unpadded and not spec.actions.packed
            own = [action for _, action in spec.unpadded] if is_padded else [leaf.space]
            leaves.append(_samples(own, leaf.shape, rows, rng))
            continue
        low, high = bounds
        if action_mask is None:
            leaves.append(rng.integers(low, high + 1, (rows, *leaf.shape)))
            continue
        (counts,) = choice_counts(leaf.space)
        end = column + counts.sum()
        chosen = _legal_choices(spec, action_mask[:, column:end], counts, rng)
        leaves.append(low + chosen.reshape(rows, *leaf.shape))
        column = end
    return spec.actions.nest(leaves)


def _legal_choices(
    spec: SpaceSpec, mask: NDArray[np.bool_], counts: NDArray[np.int64], rng: np.random.Generator
) -> NDArray[np.intp]:
    """(rows, entries): a choice for each entry of one leaf, whose entries have `counts` choices."""
    scores = rng.random(mask.shape) + mask
    # Where no choice is legal, one of the agent's own must still beat its padding.
    for slot, (_, space) in enumerate(spec.unpadded):
        if isinstance(space, Discrete):
            scores[slot :: spec.agents_per_env, int(space.n) :] = -1
    by_entry = np.split(scores, np.cumsum(counts)[:-1], axis=1)
    return np.stack([entry.argmax(1) for entry in by_entry], 1)


def _samples(own: list[Space], shape: tuple[int, ...], rows: int, rng: np.random.Generator) -> Any:
    """From each slot's own space, padded to `shape`."""
    for space in own:
        space.seed(int(rng.integers(2**31)))
    first = own[0]
    if len(own) == 1 and rows > _MANY_ROWS and isinstance(first, Box) and first.is_bounded():
        return batch_space(first, rows).sample()  # the same numbers as one by one, far sooner
    samples = [own[row % len(own)].sample() for row in range(rows)]
    if len(own) == 1 or not shape:
        return samples
    return [np.pad(x, [(0, n - m) for n, m in zip(shape, x.shape, strict=True)]) for x in samples]
