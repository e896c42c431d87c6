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
    leaves, column = [], 0
    for leaf in spec.actions.leaves:
        if (found := discrete_range(leaf.space)) is None:
            own = [action for _, action in spec.unpadded if not spec.actions.packed] or [leaf.space]
            leaves.append(_samples(own, leaf.shape, rows, rng))
        elif action_mask is None:
            leaves.append(rng.integers(found[0], found[1] + 1, (rows, *leaf.shape)))
        else:
            (counts,) = choice_counts(leaf.space)
            mask = action_mask[:, column : (column := column + counts.sum())]
            scores = rng.random(mask.shape) + mask
            # Where no choice is legal, one of the agent's own must still beat its padding.
            for slot, (_, space) in enumerate(spec.unpadded):
                if isinstance(space, Discrete):
                    scores[slot :: spec.agents_per_env, int(space.n) :] = -1
            parts = np.split(scores, np.cumsum(counts)[:-1], axis=1)
            chosen = np.stack([part.argmax(1) for part in parts], 1)
            leaves.append(chosen.reshape(rows, *leaf.shape) + found[0])
    return spec.actions.nest(leaves)


def _samples(own: list[Space], shape: tuple[int, ...], rows: int, rng: np.random.Generator) -> Any:
    """From each slot's own space, padded to `shape`."""
    for space in own:
        space.seed(int(rng.integers(2**31)))
    if len(own) == 1 and rows > _MANY_ROWS and isinstance(space, Box) and space.is_bounded():
        return batch_space(space, rows).sample()  # the same numbers as one by one, far sooner
    samples = [own[row % len(own)].sample() for row in range(rows)]
    if len(own) == 1 or not shape:
        return samples
    return [np.pad(x, [(0, n - m) for n, m in zip(shape, x.shape, strict=True)]) for x in samples]
