"""Huge numbers, far bounds, threads and sizes that do not fit."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image, ImageSequence

import vecenv
from tests.envs import Constant, Counter, Sampler, Scripted, Village, every_kind
from vecenv.train import evaluate, load_agent
from vecenv.train.metrics.progress import Progress

TWO = spaces.Discrete(2)
each_path = pytest.mark.parametrize("compiled", [True, False])


@each_path
@pytest.mark.parametrize("reward", [1e30, -1e20])
def test_a_huge_reward_trains(fit, reward, compiled):
    env = partial(Scripted, TWO, reward=reward, terminated=True)
    _, metrics = fit(env, total_timesteps=960, compiled=compiled)
    assert all(math.isfinite(value) for value in metrics[-1].values())


@pytest.mark.parametrize(
    ("space", "result", "message"),
    [
        (TWO, {"reward": 1e38}, "in env 2, the reward is 1e.38, past the limit"),
        (
            spaces.Box(0, np.inf, (1,), float),
            {"obs": [1e300]},
            r"in env 2, observation holds 1e.300",
        ),
        (spaces.Box(0, np.inf, (32, 32)), {"obs": np.full((32, 32), 3e38)}, r"3e\+38 in env 2"),
    ],
)
@pytest.mark.filterwarnings("ignore:the convolutions may learn little")
def test_a_number_too_large_to_learn_from_names_its_env(fit, space, result, message):
    envs = [partial(Scripted, space, **result if env == 2 else {}) for env in range(4)]
    with pytest.raises(vecenv.NotFiniteError, match=message):
        fit(envs, run_dir="run")
    assert load_agent("run")


def test_the_log_is_valid_json_whatever_the_metrics(fit, monkeypatch):
    monkeypatch.setattr(Progress, "episode_return", math.nan)
    fit(Constant, run_dir="run")
    for line in Path("run/metrics.jsonl").read_text().splitlines():
        assert json.loads(line, parse_constant=pytest.fail)["episode_return"] is None


@pytest.mark.parametrize(
    "bounds", [(10, np.inf), (10, 2e6), (1e6, 5e6), (-np.inf, -10), (1e20, 2e20), (1e9, 3e38)]
)
def test_actions_spread_within_far_bounds(fit, bounds):
    space = spaces.Box(*bounds, (1,))
    agent = fit(partial(Sampler, TWO, space))[0].agent
    actions = [agent.act(0)[0] for _ in range(100)]
    assert all(map(space.contains, actions))
    assert len(np.unique(actions)) > 75


@each_path
def test_a_multibinary_mask_is_obeyed(fit, compiled):
    class Switches(Sampler):
        def action_masks(self):
            return [1, 0, 0, 1, 1, 1]

        def step(self, action):
            assert action[:2].tolist() == [0, 1]
            return super().step(action)

    env = partial(Switches, TWO, spaces.MultiBinary(3))
    assert evaluate(fit(env, compiled=compiled)[0].agent, env, episodes=8).episodes == 8


@each_path
def test_runs_in_threads_give_what_they_give_alone(fit, compiled):
    env = "cartpole" if compiled else every_kind

    def run(seed):
        torch.rand(1000)  # as other code in the thread may
        metrics = fit(env, seed=seed, run_dir=f"{folder}-{seed}", hidden_size=64)[1]
        return [m["value_loss"] for m in metrics]

    folder = "alone"
    alone = list(map(run, range(4)))
    folder = "together"
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == alone


def test_a_run_draws_nothing_from_torchs_global_generator(fit):
    before = torch.get_rng_state()
    load_agent(fit(every_kind)[0].run_dir)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (partial(Sampler, TWO, spaces.Discrete(50_000)), {"segment_length": 8192}, "batches of"),
        (Counter, {"hidden_size": 8192, "lstm_layers": 64}, "a network of hidden_size=8192"),
        (
            Counter,
            {"hidden_size": 512, "num_envs": 1, "segment_length": 1, "batch_size": 10**6},
            "batches",
        ),
    ],
)
def test_a_run_that_would_not_fit_is_refused_with_figures(fit, monkeypatch, env, settings, cause):
    monkeypatch.setattr("vecenv.train.runtime.memory_check.usable_memory", lambda: 4 << 30)
    with pytest.raises(vecenv.InputError, match=rf"GiB, but there are 4\.0: [\d.,]+ for {cause}"):
        fit(env, **settings)


class Improving(Constant):
    """Its episodes of 10 steps score 0 at first, and 10 from step 800 on."""

    def __init__(self):
        super().__init__(length=10)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.steps > 800), *rest


def test_the_display_and_the_closing_line_follow_recent_episodes(fit, capsys):
    result, metrics = fit(Improving, num_envs=1, total_timesteps=1000, quiet=False)
    assert (metrics[-1]["episode_return"], metrics[-1]["recent_return"]) == (2, 10)
    assert (result.episode_return, result.recent_return) == (2, 10)
    assert "Finished with a mean return of 10.000" in capsys.readouterr().out


@pytest.mark.parametrize(("steps", "is_early"), [(16, True), (256, False)])
def test_the_closing_line_says_if_only_the_shortest_episodes_have_ended(
    fit, capsys, steps, is_early
):
    fit(
        "CartPole-v1",
        native=True,
        num_envs=64,
        segment_length=16,
        batch_size=1024,
        minibatch_size=1024,
        total_timesteps=64 * steps,
        quiet=False,
    )
    assert ("mean is of the shortest" in capsys.readouterr().out) == is_early


class BriefOnOddSeeds(Village):
    def reset(self, seed=None, options=None):
        if seed and seed % 2:
            self.SCRIPT = ((1, "a", "terminate"), (1, "b", "terminate"))
        return super().reset()


def test_the_closing_line_counts_agents_and_not_envs(fit, capsys):
    _, metrics = fit(BriefOnOddSeeds, num_envs=2, segment_length=1, total_timesteps=1, quiet=False)
    assert 2 <= metrics[-1]["episodes"] < 6  # enough for the envs, and not for their agents
    assert "mean is of the shortest" in capsys.readouterr().out


def test_the_closing_line_suggests_only_what_can_work(fit, capsys):
    fit(lambda: Counter(), quiet=False, run_dir="a")
    assert "evaluate(load_agent('a'), env=...)" in capsys.readouterr().out
    fit(Counter, quiet=False, run_dir="b")
    assert "--mode eval --checkpoint b\n" in capsys.readouterr().out


class Maker:
    def make(self):
        return Counter()


def test_a_factory_is_saved_by_a_name_only_if_that_finds_it_again(fit):
    with pytest.raises(vecenv.InputError, match="cannot be imported"):
        evaluate(fit(Maker().make)[0].agent)


class Drawn(Counter):
    def render(self):
        return np.full((2, 2, 3), 50 * self.t, np.uint8)

    def step(self, action):
        return super().step(0)


def test_a_gif_shows_each_ending(fit):
    evaluate(fit(Drawn)[0].agent, Drawn, episodes=1, gif="a.gif", seed=0)
    frames = ImageSequence.Iterator(Image.open("a.gif"))
    assert [np.asarray(frame.convert("L"))[0, 0] // 50 for frame in frames] == [0, 1, 2, 3] * 5


def test_a_long_evaluation_shows_its_progress(fit, monkeypatch, capsys):
    monkeypatch.setattr("vecenv.train.evaluation.quotas.REPORT_SECONDS", 0.0)
    evaluate(fit(Constant)[0].agent, episodes=2)
    assert "evaluating: 0 of 2 episodes have ended" in capsys.readouterr().err
