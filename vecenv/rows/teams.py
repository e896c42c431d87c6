"""Splits a batch among an env's teams, and joins their actions."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.rows.batch import Batch
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import TextLeaf
from vecenv.rows.recycling import is_large, recycled
from vecenv.rows.spec import SpaceSpec, Team

_SCALAR_FIELDS = (
    *("rewards", "terminated", "truncated", "episode_returns", "episode_lengths"),
    *("mask", "acting", "first", "restarted"),
)


def places_of(spec: SpaceSpec, team: Team, rows: int) -> NDArray[np.int64]:
    """Where the team's agents are among some whole envs' rows."""
    return np.add.outer(np.arange(0, rows, spec.agents_per_env), team.slots).ravel()


def split_batch(spec: SpaceSpec, batch: Batch) -> list[Batch]:
    """For each team, the batch that an engine of its agents alone would give, with no infos."""
    if not spec.teams:
        return [batch]
    envs = batch.ids[:: spec.agents_per_env] // spec.agents_per_env
    shares = []
    for team in spec.teams:
        own, places = team.spec, places_of(spec, team, len(batch.ids))
        masks = batch.action_mask if own.mask_size else None
        obs, final_obs = _observations(batch, places, own.obs.nbytes)
        share = Batch(
            obs=_typed(obs, own.obs),
            final_obs=_typed(final_obs, own.obs),
            ids=np.add.outer(envs * own.agents_per_env, np.arange(own.agents_per_env)).ravel(),
            action_mask=None if masks is None else masks[places, : own.mask_size],
            infos={},
            final_infos={},
            **{name: getattr(batch, name)[places] for name in _SCALAR_FIELDS},
        )
        shares.append(share)
    return shares


def _observations(
    batch: Batch, places: NDArray[np.int64], nbytes: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Copies of the first `nbytes` of `obs` and of `final_obs`, in these rows."""
    if not is_large(len(places) * nbytes):
        return batch.obs[places, :nbytes], batch.final_obs[places, :nbytes]
    obs = recycled(operator.getitem)(batch.obs[:, :nbytes], places)
    final_obs = recycled(np.zeros)(obs.shape, np.uint8)
    for row in np.flatnonzero(batch.terminated[places] | batch.truncated[places]):
        final_obs[row] = batch.final_obs[places[row], :nbytes]
    return obs, final_obs


def _typed(rows: NDArray[np.uint8], layout: Layout) -> NDArray[Any]:
    return rows.view(layout.dtype).reshape(len(rows), *layout.shape)


def join_actions(spec: SpaceSpec, actions: Sequence[Any], rows: int) -> Any:
    """What the engine takes for a batch of `rows`, from each team's actions for its share."""
    if not spec.teams:
        return actions[0]
    joined = np.zeros((rows, spec.actions.nbytes), np.uint8)
    for team, own in zip(spec.teams, actions, strict=True):
        layout, places = team.spec.actions, places_of(spec, team, rows)
        for leaf, values in zip(layout.leaves, layout.flatten(own), strict=True):
            is_text = isinstance(leaf, TextLeaf)
            leaf.view(joined)[places] = [x.encode() for x in values] if is_text else values
    return joined
