"""Checks that act_batch chooses what act does, row by row."""

import numpy as np

from tests.mixed import spaces
from tests.mixed.envs import PLAYERS
from tests.mixed.exported import leaves, spaces_of
from vecenv.train.inference.agent import parts_of, policy_index


def check_act_batch(draw, agent):
    """On two envs' rows, over a few steps, in one of which the first row begins an episode."""
    rng = np.random.default_rng(draw.number)
    team = draw.teams[draw.number % 2] if draw.teams else None
    names = PLAYERS[: draw.agents] if draw.is_game else [None]
    names = 2 * [name for name in names if team is None or name.startswith(team)]
    policy = parts_of(agent)[1][policy_index(agent, team)]
    layout, own = policy.features.layout, [spaces_of(draw, name) for name in names]
    state, states = None, [None] * len(names)
    for step in range(4):
        obs = [spaces.sample(space, rng) for space, _ in own]
        masks = [spaces.sample_mask(space, rng) if draw.masks else None for _, space in own]
        rewards, first = rng.normal(size=len(names)), np.arange(len(names)) == step - 2
        rows = _rows(draw, layout, obs)
        decisions = agent.act_batch(
            layout.unpack(rows) if step % 2 else rows,
            state,
            first=first,
            action_mask=_padded(masks) if draw.masks else None,
            deterministic=True,
            reward=rewards,
            team=team,
        )
        state = decisions.state
        assert (decisions.values is None) == bool(draw.central_critic)
        for row, name in enumerate(names):
            action, states[row] = agent.act(
                obs[row],
                None if first[row] else states[row],
                action_mask=masks[row],
                deterministic=True,
                agent=name,
                reward=rewards[row],
            )
            np.testing.assert_allclose(state[row].cpu(), states[row][0].cpu(), atol=1e-4)
            for key, values in leaves(decisions.actions, "action").items():
                expected = np.ravel(leaves(action, "action")[key])
                np.testing.assert_allclose(
                    values[row].ravel()[: len(expected)], expected, atol=1e-4
                )


def _rows(draw, layout, observations):
    """As the engine packs them."""
    if not layout.packed:
        return _padded(observations)
    rows, codec = np.zeros((len(observations), layout.nbytes), np.uint8), layout.codec()
    for row, obs in enumerate(observations):
        if draw.drop_keys:
            del obs["view"], obs["seen"]["board"]
        codec.pack(obs, rows, row)
    return rows


def _padded(arrays):
    longest = max(map(len, arrays))
    return np.stack([np.pad(x, [(0, longest - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays])
