"""Checks that an agent's ONNX file loads, and chooses what the agent does."""

import gymnasium
import numpy as np
import onnxruntime
import pytest

from examples.exported_policy import word_ids
from tests.mixed import spaces
from tests.mixed.envs import PLAYERS, Agent
from vecenv import InputError
from vecenv.train import export


def check_export(draw, agent):
    """A refusal is quick, so it is checked whether or not the draw exports."""
    teams = draw.teams or [None]
    team = teams[draw.number % len(teams)]
    if not draw.can_export:
        with pytest.raises(InputError, match="cannot be exported"):
            export(agent, "agent.onnx", team=team)
    elif draw.export:
        export(agent, "agent.onnx", team=team, probabilities=draw.actions != "box")
        session = onnxruntime.InferenceSession("agent.onnx")
        names = PLAYERS[: draw.agents] if draw.is_game else [None]
        for name in names:
            if team is None or name.startswith(team):
                _check_agreement(draw, agent, name, session)


def _check_agreement(draw, agent, name, session):
    """Over a few steps, so that the recurrent state counts."""
    rng = np.random.default_rng(draw.number)
    inputs = {x.name: x for x in session.get_inputs()}
    assert "action_mask" in inputs or not draw.masks
    file_state, agent_state = np.zeros((1, *inputs["state"].shape[1:]), np.float32), None
    observation_space, action_space = spaces_of(draw, name)
    for _ in range(5):
        obs = spaces.sample(observation_space, rng)
        mask = spaces.sample_mask(action_space, rng) if "action_mask" in inputs else None
        if draw.masks == "observation":
            obs["action_mask"] = mask.astype(np.int8)
        reward = np.float32(rng.normal())
        given = {"action_mask": mask, "reward": reward} | leaves(
            obs, "" if isinstance(obs, dict) else "obs"
        )
        if "mission" in inputs:
            given["mission"] = word_ids(obs["mission"], inputs["mission"].shape[1])
        feed = {key: _one_row(given[key], x.shape) for key, x in inputs.items() if key != "state"}
        results = session.run(None, feed | {"state": file_state})
        outputs = dict(zip((x.name for x in session.get_outputs()), results, strict=True))
        file_state, probabilities = outputs.pop("next_state"), outputs.pop("probabilities", None)
        assert (probabilities is None) == (draw.actions == "box")
        action, agent_state = agent.act(
            obs, agent_state, action_mask=mask, deterministic=True, agent=name, reward=reward
        )
        expected = leaves(action, "action")
        assert outputs.keys() == expected.keys()
        for key, own in expected.items():
            without_padding = outputs[key].ravel()[: np.size(own)]
            np.testing.assert_allclose(without_padding, np.ravel(own), atol=1e-4, err_msg=key)


def spaces_of(draw, name):
    if draw.kind == "native":
        env = gymnasium.make(draw.settings()["env"])
    else:
        extra = int(bool(draw.unequal) and name == "blue_0")
        env = Agent(0, draw.observations, draw.actions, draw.masks, (1, 1), 0, extra)
    return env.observation_space, env.action_space


def leaves(value, name):
    """Its arrays, by their dotted keys."""
    if not isinstance(value, dict | tuple):
        return {name: value}
    found = {}
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        found |= leaves(part, f"{name}.{key}".lstrip("."))
    return found


def _one_row(value, shape):
    """Padded with zeros, as the engine pads an agent whose spaces are smaller than another's."""
    value = np.asarray(value)
    row = np.zeros((1, *shape[1:]), value.dtype)
    row[(0, *map(slice, value.shape))] = value
    return row
