"""An agent that leaves: as an ONNX file, a pickle or a copy."""

import copy
import importlib.metadata
import json
import pickle
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import vecenv
from examples.exported_policy import word_ids
from tests.envs import OneLegal
from tests.processes import ROOT
from tests.train import parts
from vecenv.cli import main
from vecenv.train import export, load_agent
from vecenv.train.inference import export as exporting

VECTOR = Box(-50, 900, (2, 3), np.float64)
GRID, IMAGE = Box(1, 6, (5, 5, 2), np.uint8), Box(0, 255, (36, 36, 3), np.uint8)
STEERING = Box(np.float32([0, -9]), np.float32([1, 3]))
NESTED = Dict(
    state=VECTOR, seen=Dict(board=Box(-1, 1, (2, 4, 4), np.int8), kind=Discrete(4, start=2))
)
MIXED = Dict(move=Discrete(3, start=-1), hands=Tuple([STEERING, MultiBinary(2)]))


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space, choices=0):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.choices = choices

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.step(None)[::4]

    def step(self, action):
        rng = self.np_random
        info = {"action_mask": rng.permutation(self.choices) < 3} if self.choices else {}
        return self.observation_space.sample(), rng.normal(), rng.random() < 0.2, False, info


def leaves(value, name=""):
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, x in items for k, v in leaves(x, f"{name}.{key}".lstrip(".")).items()}


def assert_plays_alike(agent, file, make_env, rows, renamed=(("state", "obs.state"),)):
    """Over whole episodes, which begin at different times in different rows.

    `renamed` pairs a key with its input's name, where they differ.
    """
    session = onnxruntime.InferenceSession(file)
    inputs, outputs = {x.name: x for x in session.get_inputs()}, session.get_outputs()
    state = np.zeros((rows, *inputs["state"].shape[1:]), np.float32)
    envs, own_states = [make_env() for _ in range(rows)], [None] * rows
    now, seen = [env.reset(seed=seed) for seed, env in enumerate(envs)], set()
    for _ in range(30):
        named = [{k or "obs": v for k, v in leaves(obs).items()} for obs, _ in now]
        feed = {key: np.stack([row[key] for row in named]) for key in named[0]}
        feed = {dict(renamed).get(key, key): x for key, x in feed.items()}
        if "action_mask" in inputs.keys() - feed.keys():
            feed["action_mask"] = np.stack([info["action_mask"] for _, info in now]).astype(bool)
        *actions, state = session.run(None, feed | {"state": state})
        for row, (obs, info) in enumerate(now):
            action, own_states[row] = agent.act(
                obs, own_states[row], action_mask=info.get("action_mask"), deterministic=True
            )
            expected = leaves(action, "action")
            assert [*expected, "next_state"] == [output.name for output in outputs]
            for theirs, ours in zip(actions, expected.values(), strict=True):
                assert theirs.dtype == ours.dtype
                np.testing.assert_allclose(theirs[row], ours, rtol=1e-3, atol=1e-3, strict=True)
            seen.add(repr(action))
            obs, _, terminated, truncated, info = envs[row].step(action)
            now[row] = obs, info
            if terminated or truncated:
                now[row], state[row], own_states[row] = envs[row].reset(), 0, None
    return len(seen)


def stirred(agent):
    """So that its actions depend on all that it sees and remembers."""
    torch.manual_seed(0)
    torch.nn.init.normal_(agent._policies[0].actor.out.weight, std=0.5)
    return agent


@pytest.mark.parametrize(
    ("spaces", "settings"),
    [
        ((VECTOR, Discrete(5), 5), {"lstm_layers": 2}),
        ((GRID, MultiDiscrete([3, 4], start=[1, -2])), {"core": "gru"}),
        ((IMAGE, STEERING), {"lstm_layers": 0}),
        ((NESTED, MIXED), {"core": "examples.attention_core:Attention"}),
        ((Box(-1, 1, (3,)), Box(0, 9, (2,), int)), {"core": parts.Leaky, "encoder": parts.encoder}),
    ],
    ids=["vector-masked", "grid-multidiscrete", "image-box", "dict-dict", "own-modules"],
)
@pytest.mark.sampled(3)
def test_onnxruntime_takes_the_agents_own_actions(fit, spaces, settings):
    env = partial(Noise, *spaces)
    agent = stirred(load_agent(fit(env, **settings)[0].run_dir))
    names = export(agent, "agent.onnx")
    assert ("action_mask" in names["inputs"]) == (len(spaces) == 3)
    assert_plays_alike(agent, "agent.onnx", env, rows=1)
    assert assert_plays_alike(agent, "agent.onnx", env, rows=7) > 2
    assert [path.name for path in Path().glob("*agent*")] == ["agent.onnx"]
    assert str(ROOT).encode() not in Path("agent.onnx").read_bytes()


@pytest.mark.slow
def test_stacked_frames_are_read_as_the_agent_reads_them(fit):
    stacks = Dict(
        last=Box(0, 255, (4, 36, 36, 3), np.uint8),
        first=Box(0, 255, (4, 3, 36, 36), np.uint8),
        grids=Box(0, 9, (4, 7, 7, 3), np.uint8),
        planes=Box(0, 9, (4, 3, 7, 7), np.uint8),
        pieces=Box(-2, 2, (2, 5, 5), np.int8),
        flags=MultiBinary((6, 7, 2)),
        heights=Box(0, 30, (2, 4, 4, 3), np.float64),
    )
    env = partial(Noise, stacks, STEERING)
    boards = dict.fromkeys(("pieces", "flags", "heights"), "board")
    agent = stirred(fit(env, lstm_layers=0, total_timesteps=32, encoders=boards)[0].agent)
    kinds = {"last": "image-hwc", "first": "image-chw", "grids": "grid-stack", "planes": "grid-chw"}
    kinds |= {"pieces": "board-chw", "flags": "board-hwc", "heights": "board-hwc"}
    assert agent._policies[0].features.kinds == kinds
    export(agent, "agent.onnx")
    assert assert_plays_alike(agent, "agent.onnx", env, rows=2) > 2


@pytest.mark.slow
def test_a_feature_that_was_constant_and_then_moves_is_ignored_alike(fit):
    constant, moving = (Box(np.float32([-1, 2]), np.float32([1, top])) for top in (2, 3))
    agent = stirred(fit(partial(Noise, constant, STEERING), lstm_layers=0)[0].agent)
    still, moved = (agent.act(np.float32([0.5, x]), deterministic=True)[0] for x in (2, 2.5))
    np.testing.assert_array_equal(still, moved)
    export(agent, "agent.onnx")
    assert assert_plays_alike(agent, "agent.onnx", partial(Noise, moving, STEERING), rows=2) > 2


@pytest.mark.slow
def test_any_observation_key_names_an_input(fit):
    operators = ["view", "stack", "linear", "linear_1", "relu", "cat", "val_0", "inputs_0", "Add"]
    weights = ["policy.actor.out.weight", "policy.hidden.bias", "_policy.hidden.bias"]
    others = ["_view", "rows", "obs.state", "a.b", "größe 速度", "", 7]
    renamed = {
        "state": "obs.obs.state",
        "next_state": "obs.next_state",
        "action.view": "obs.action.view",
        "action_mask": "obs.action_mask",  # which is no mask, as its size shows
        "nul\0\udc80": r"nul\x00\udc80",
    }
    keys = [*operators, *weights, *others, *renamed]
    observations = Dict([(key, Box(-1, 1, (2, 2))) for key in keys])
    observations["pair"] = Tuple([Discrete(3), Box(-1, 1, (2,))])
    env = partial(Noise, observations, Dict(view=Discrete(5), wheel=STEERING), 5)
    agent = stirred(fit(env, lstm_layers=0)[0].agent)
    names = export(agent, "agent.onnx")
    expected = [renamed.get(key, str(key) or "obs") for key in keys]
    assert names["inputs"] == [*expected, "pair.0", "pair.1", "action_mask", "state"]
    assert assert_plays_alike(agent, "agent.onnx", env, 2, renamed) > 2


@pytest.mark.slow
def test_action_keys_that_read_the_same_get_outputs_of_their_own(fit):
    actions = Dict([("a.b", Discrete(1, start=1)), ("a", Dict(b=Discrete(1, start=2)))])
    actions[""], actions[0] = Discrete(1, start=3), Discrete(1, start=4)
    agent = fit(partial(Noise, Box(-1, 1, (1,)), actions), lstm_layers=0)[0].agent
    outputs = export(agent, "agent.onnx")["outputs"]
    assert outputs == ["action.a.b", "action.action.a.b", "action.", "action.0", "next_state"]
    feed = dict.fromkeys(["obs", "state"], np.zeros((1, 1), np.float32))
    chosen = onnxruntime.InferenceSession("agent.onnx").run(outputs[:-1], feed)
    assert np.ravel(chosen).tolist() == [1, 2, 3, 4]


def test_an_invalid_graph_is_refused_and_the_old_file_is_kept(fit, monkeypatch):
    def misname(graph, inputs, outputs):
        graph.inputs[0].name = graph[0].outputs[0].name

    monkeypatch.setattr(exporting, "name_inputs_and_outputs", misname)
    Path("agent.onnx").write_text("old")
    with pytest.raises(vecenv.InputError, match="invalid ONNX graph"):
        export(fit("cartpole", lstm_layers=0)[0].agent, "agent.onnx")
    assert [path.read_text() for path in Path().glob("*agent*")] == ["old"]


def test_an_input_with_a_weights_name_is_refused_though_onnxs_checker_allows_it():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        policy (float[1] bias) => (float[1] action) <float[1] bias = {1}> { action = Relu(bias) }
    """)
    with pytest.raises(vecenv.InputError, match="wrong names"):
        exporting.require_valid(model, ["bias"], ["action"])


@pytest.mark.slow
def test_a_mask_in_the_observation_is_one_input(fit):
    env = partial(OneLegal, "obs")  # which raises on an illegal action
    agent = fit(env)[0].agent
    assert export(agent, "agent.onnx")["inputs"].count("action_mask") == 1
    assert assert_plays_alike(agent, "agent.onnx", env, rows=7) > 1


def test_an_agent_of_release_1_is_exported_with_its_mask(capsys):
    run = ROOT / "tests/fixtures/release-1/runs/masked"
    main(["--mode", "export", "--checkpoint", str(run), "--output", "taxi.onnx"])
    assert "obs, action_mask, state -> action, next_state" in capsys.readouterr().out
    assert_plays_alike(load_agent(run), "taxi.onnx", partial(gymnasium.make, "Taxi-v4"), rows=7)


def test_what_cannot_be_exported_is_refused_with_a_remedy(fit):
    agent = fit("Pendulum-v1")[0].agent
    with pytest.raises(vecenv.InputError, match="only discrete actions have probabilities"):
        export(agent, "agent.onnx", probabilities=True)
    with pytest.raises(vecenv.InputError, match="a folder that exists"):
        export(agent, "no/agent.onnx")
    assert not Path("agent.onnx").exists()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("spaces", [(NESTED, MIXED), (IMAGE, Discrete(9))])
def test_a_copy_acts_alike_and_does_not_follow_the_run(fit, clone, spaces):
    copies, obs = [], spaces[0].sample()

    def sample(agent):
        state, found = None, []
        for _ in range(5):
            action, state = agent.act(obs, state)
            found.append((repr(action), state.tolist()))
        return found

    def snapshot(run):
        copies.append((clone(run.agent), sample(run.agent)))

    fit(partial(Noise, *spaces), callback=snapshot, learning_rate=0.01)
    assert [sample(agent) for agent, _ in copies] == [then for _, then in copies]
    assert copies[0][1] != copies[1][1]


def test_an_agent_is_an_opponent_inside_a_workers_env(fit, make):
    class Against(gymnasium.Wrapper):
        def __init__(self, opponent):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.opponent = opponent

        def reply(self, obs):
            return self.opponent.act(obs, deterministic=True)[0]

    agent, obs = stirred(fit("cartpole")[0].agent), np.float32(np.eye(4))
    envs = make(Against, 1, env_kwargs={"opponent": agent})
    assert [envs.call("reply", x)[0] for x in obs] == [
        agent.act(x, deterministic=True)[0] for x in obs
    ]


class Branching(torch.nn.Linear):
    def __init__(self, condition):
        super().__init__(3, 4)
        self.condition = condition

    def forward(self, x):
        return super().forward(x) + (9 if self.condition(x) else 0)


@pytest.mark.slow
def test_a_branch_in_a_users_module_is_refused_or_warned_of(fit, capfd):
    on_values, on_one_row = (
        fit("pendulum", encoder=Branching(condition))[0].agent
        for condition in (lambda x: x.sum() > 0, lambda x: x.shape[0] == 1)
    )
    with pytest.raises(vecenv.InputError, match="branches on a tensor's value"):
        export(on_values, "agent.onnx")
    assert len(capfd.readouterr().err.splitlines()) < 5
    with pytest.warns(UserWarning, match="treats a lone row apart"):
        export(on_one_row, "agent.onnx")


@pytest.mark.slow
def test_a_file_reads_a_mission_gives_probabilities_and_says_what_it_is_for(fit):
    level, wrapper = "MiniGrid-GoToDoor-5x5-v0", "gymnasium.wrappers:RecordEpisodeStatistics"
    agent = fit(
        level,
        wrappers=[wrapper],
        critic_keys=["direction"],
        learning_rate=0.005,
        condition_on_text=True,
    )[0].agent
    names = export(agent, "agent.onnx", probabilities=True)
    assert names["inputs"] == ["image", "mission", "state"]
    session = onnxruntime.InferenceSession("agent.onnx")
    width, state_shape = session.get_inputs()[1].shape[1], session.get_inputs()[2].shape[1:]
    missions = ["go to the red door", "go to the blue door, then é " + "far " * 50]
    image = np.stack([gymnasium.make(level).reset(seed=0)[0]["image"]] * 2)
    words, state = [word_ids(x, width) for x in missions], np.zeros((2, *state_shape), np.float32)
    (found,) = session.run(["probabilities"], {"image": image, "mission": words, "state": state})
    expected = agent.act_batch({"image": image, "mission": missions}).probabilities
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(found[0] - found[1]).max() > 1e-3
    about = session.get_modelmeta().custom_metadata_map
    assert (about["env"], json.loads(about["wrappers"])) == (level, [wrapper])
    assert json.loads(about["observation_space"])["keys"] == ["image", "mission"]
    assert json.loads(about["action_space"])["n"] == 7
    assert about["vecenv_version"] == importlib.metadata.version("vecenv")
