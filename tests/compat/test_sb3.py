"""SB3VecEnv against the real DummyVecEnv, and under SB3's own algorithms."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.envs import Counter, OneLegal, Sampler
from tests.oracle import assert_identical
from vecenv.compat import SB3VecEnv

MIXED = spaces.Dict(a=spaces.Box(0, 1, (3,)), b=spaces.Discrete(4))


@pytest.fixture
def ours():
    with contextlib.ExitStack() as stack:

        def build(env_fns, backend="serial"):
            envs = SB3VecEnv(env_fns, backend=backend, num_workers=2)
            return stack.enter_context(contextlib.closing(envs))

        yield build


def limited(name):
    return partial(gymnasium.make, name, max_episode_steps=13)


@pytest.mark.parametrize(
    "factory",
    [limited("CartPole-v1"), limited("Taxi-v4"), Counter, partial(Sampler, MIXED, MIXED["b"])],
)
def test_it_returns_what_dummy_vec_env_returns(ours, backend, factory):
    results = []
    for envs in (ours([factory] * 3, backend), DummyVecEnv([factory] * 3)):
        envs.seed(4)
        seen, rng = [envs.reset()], np.random.default_rng(0)
        for _ in range(60):
            obs, rewards, dones, infos = envs.step(rng.integers(envs.action_space.n, size=3))
            for info in infos:
                info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
            seen += [obs, rewards, dones, infos, list(envs.reset_infos)]
        results.append([dict(x) if isinstance(x, dict) else x for x in [*seen, envs.reset()]])
    assert_identical(*results)


@pytest.mark.parametrize(
    ("algorithm", "policy", "factory", "normalise"),
    [
        (PPO, "MlpPolicy", limited("CartPole-v1"), False),
        (PPO, "MlpPolicy", limited("Pendulum-v1"), True),
        (PPO, "MultiInputPolicy", partial(Sampler, MIXED, MIXED["b"]), False),
        (RecurrentPPO, "MlpLstmPolicy", limited("CartPole-v1"), False),
        (MaskablePPO, "MultiInputPolicy", partial(OneLegal, "method", 5), False),
    ],
)
@pytest.mark.sampled(3)
def test_training_ends_with_the_same_weights_and_score(ours, algorithm, policy, factory, normalise):
    outcomes = []
    for kind in (partial(ours, backend="multiprocessing"), DummyVecEnv):
        envs = kind([factory] * 3)
        envs = VecNormalize(envs) if normalise else envs
        model = algorithm(policy, envs, n_steps=16, batch_size=24, n_epochs=2, seed=1, device="cpu")
        before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
        model.learn(144)
        after = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
        assert not torch.equal(before, after)
        masked = algorithm is MaskablePPO  # which has an evaluate_policy of its own
        score = None if masked else evaluate_policy(model, envs, n_eval_episodes=4, warn=False)
        outcomes.append((after.numpy(), score))
    assert_identical(*outcomes)


def test_make_vec_env_takes_it_and_its_monitor_is_seen():
    kwargs = {"env_kwargs": {"render_mode": "rgb_array"}, "vec_env_cls": SB3VecEnv}
    with contextlib.closing(make_vec_env("CartPole-v1", 2, seed=0, **kwargs)) as envs:
        assert envs.env_is_wrapped(Monitor) == [True, True]
        assert envs.env_is_wrapped(gymnasium.wrappers.ClipAction, 1) == [False]
        envs.reset()
        infos = [info for _ in range(15) for info in envs.step(np.zeros(2, int))[3]]
        assert all(8 <= info["episode"]["l"] <= 11 for info in infos if "episode" in info)
        assert any("episode" in info for info in infos)
        assert envs.render().shape == (800, 600, 3)


def test_seeds_options_and_indices_reach_the_chosen_envs(ours, backend):
    envs = ours([Counter] * 3, backend)
    envs.seed(10)
    envs.set_options([{"a": 1}, {}, {"a": 3}])
    envs.reset()
    assert envs.get_attr("options") == [{"a": 1}, None, {"a": 3}]
    envs.set_attr("level", [7], indices=[2, 0])
    assert envs.get_attr("level", [1, -1, 0]) == [0, [7], [7]]
    assert envs.env_method("add", 1, b=100, indices=np.int64(1)) == [112]
    assert (envs.has_attr("add"), envs.has_attr("subtract")) == (True, False)
    with pytest.raises(ValueError, match="indices must be at most 2"):
        envs.get_attr("level", 3)
    assert envs.reset()[:, :2].tolist() == [[10, 2], [11, 2], [12, 2]]  # each applied only once
    assert envs.get_attr("options") == [None] * 3
