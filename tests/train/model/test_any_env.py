import contextlib
import math
import re
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from examples.batched_env import Homing
from tests.envs import Sampler, Scripted
from tests.oracle import assert_identical
from tests.random_spaces import random_space
from tests.train.networks import action_head
from vecenv import InputError
from vecenv.train import evaluate, load_agent
from vecenv.train.experiments.conditions import read_conditions

SHORT = {"max_episode_steps": 12}


def assert_trained(result, metrics):
    assert len(metrics) >= 2
    assert all(
        math.isfinite(m[k]) for m in metrics for k in ("policy_loss", "value_loss", "entropy")
    )
    evaluation = evaluate(load_agent(result.run_dir), episodes=3, num_envs=1)
    assert evaluation.episodes in (3, 4)  # whole games of two
    assert math.isfinite(evaluation.mean_return)


@pytest.mark.parametrize(
    ("env", "kwargs", "reading"),
    [
        ("cartpole", SHORT, {"obs": "vector"}),
        ("pendulum", SHORT, {"obs": "vector"}),
        ("bipedal", SHORT, {"obs": "vector"}),
        ("carracing", SHORT, {"obs": "image-hwc"}),
        ("pong", {"max_episode_steps": 80}, {"obs": "image-chw"}),
        ("memory", {}, {"obs": "category"}),
        ("spread", {"max_cycles": 6}, {"obs": "vector"}),
        ("Taxi-v4", SHORT, {"obs": "category"}),
        ("Blackjack-v1", {}, dict.fromkeys("012", "category")),
        (
            "BabyAI-GoToLocal-v0",
            SHORT,
            {"direction": "category", "image": "grid", "mission": "text"},
        ),
        ("mpe2.simple_speaker_listener_v4:parallel_env", {}, {"obs": "vector"}),
        ("tests.adapters.puffer_envs:Walk", {}, {"obs": "vector"}),
        ("examples.batched_env:Homing", {"num_agents": 3}, {"obs": "vector"}),
    ],
)
@pytest.mark.sampled(3)
def test_an_env_trains_and_then_evaluates_on_one(fit, env, kwargs, reading):
    result, metrics = fit(env, env_kwargs=kwargs, num_envs=2)
    assert result.agent._policies[0].features.kinds == reading
    assert_trained(result, metrics)


@pytest.mark.parametrize("seed", range(15))
def test_random_nested_spaces_train_save_and_act(fit, seed):
    rng = np.random.default_rng(seed)
    space, action_space = random_space(rng), random_space(rng)
    while "Text" in str(action_space):
        action_space = random_space(rng)
    result, metrics = fit(partial(Sampler, space, action_space))  # the env checks every action
    assert math.isfinite(metrics[-1]["policy_loss"])
    obs, loaded = space.sample(), load_agent(result.run_dir)
    assert_identical(
        loaded.act(obs, deterministic=True)[0], result.agent.act(obs, deterministic=True)[0]
    )
    assert action_space.contains(loaded.act(obs)[0])


def test_the_action_distribution_equals_torchs_own():
    torch.manual_seed(0)
    space = spaces.Tuple([spaces.MultiDiscrete([2, 5]), spaces.Box(-1, 1, (3,))])
    head, hidden = action_head(space, 4), 100 * torch.randn(6, 4)
    ours = head(hidden, None)
    action = ours.sample(torch.Generator().manual_seed(0))
    two, five, mean = head.out(hidden).split([2, 5, 3], 1)
    kinds = torch.distributions
    theirs = [kinds.Categorical(logits=two), kinds.Categorical(logits=five)]
    theirs.append(kinds.Independent(kinds.Normal(mean, head.log_std.exp()), 1))
    parts = zip(theirs, [*action.discrete.T, action.continuous], strict=True)
    torch.testing.assert_close(ours.log_prob(action), sum(d.log_prob(x) for d, x in parts))
    torch.testing.assert_close(ours.entropy(), sum(d.entropy() for d in theirs))


@pytest.mark.parametrize(
    ("shape", "high", "override", "kind"),
    [
        ((7, 7, 3), 255, None, "grid"),
        ((17, 19, 19), 1, None, "board-chw"),
        ((19, 19, 17), 1, None, "board-hwc"),
        ((119, 8, 8), 1, None, "board-chw"),
        ((8, 8, 111), 1, None, "board-hwc"),
        ((2, 6, 7), 1, None, "board-chw"),
        ((6, 7, 2), 1, None, "board-hwc"),
        ((20, 6, 7), 1, None, "board-chw"),
        ((3, 3, 3), 1, "grid-chw", "grid-chw"),
        ((40, 40, 48), 255, None, "image-hwc"),
        ((6, 7, 2), 1, "grid", "grid"),
        ((6, 7, 2), 2, None, "grid"),
        ((3, 3, 2), 1, None, "grid"),
        ((4, 6, 7, 2), 1, None, "board-hwc"),
        ((4, 2, 6, 7), 1, None, "board-chw"),
        ((3, 28, 28), 255, "image", "image-chw"),
        ((9, 9), 1, None, "grid"),
        ((40, 40), 9, None, "grid"),
        ((96, 96, 3), 255, None, "image-hwc"),
        ((4, 84, 84), 255, None, "image-chw"),
        ((128,), 255, None, "vector"),
        ((7, 7, 3), 255, "image-hwc", "image-hwc"),
    ],
)
def test_the_reading_of_bytes_is_chosen_printed_and_saved(fit, capsys, shape, high, override, kind):
    env = partial(Sampler, spaces.Box(0, high, shape, np.uint8), spaces.Discrete(2))
    result, _ = fit(env, encoders={"obs": override} if override else {}, quiet=False)
    assert re.search(rf"obs as {kind}( \(.*\))?;", capsys.readouterr().out)
    features = load_agent(result.run_dir)._policies[0].features
    assert features.kinds == {"obs": kind}
    (stored,) = features(np.ones((1, *shape), np.uint8), np.ones(1, bool))
    assert kind == "vector" or (stored.dtype == np.uint8 and (stored == 1).all())


@pytest.mark.parametrize(
    "space",
    [spaces.MultiBinary((6, 7, 2)), spaces.Sequence(spaces.Box(0, 1, (2, 6, 7), np.uint8))],
)
def test_flags_in_other_spaces_are_a_board_too_and_its_axes_are_printed(fit, capsys, space):
    result, metrics = fit(partial(Sampler, space, spaces.Discrete(2)), quiet=False)
    assert re.search(r"as board-... \(2 channels of 6 x 7\)", capsys.readouterr().out)
    assert math.isfinite(metrics[-1]["policy_loss"])
    assert load_agent(result.run_dir).act(space.sample())[0] in (0, 1)


@pytest.mark.parametrize("wrapper", ["ImgObsWrapper", "FlatObsWrapper"])
def test_a_named_task_drops_no_mission_that_a_wrapper_has_removed(fit, wrapper):
    result, _ = fit("minigrid", wrappers=[f"minigrid.wrappers:{wrapper}"])
    assert list(result.agent._policies[0].features.kinds) == ["obs"]


def test_planes_that_were_read_as_a_grid_still_are(fit):
    env = partial(Sampler, spaces.Box(0, 1, (6, 7, 2), np.uint8), spaces.Discrete(2))
    old, _ = fit(env, convolve_boards=False)
    tuned, _ = fit(env, init_from=old.run_dir)
    for agent in (old.agent, load_agent(old.run_dir), tuned.agent):
        assert agent._policies[0].features.kinds == {"obs": "grid"}


@pytest.mark.filterwarnings("ignore:convolve_boards=False has no effect")
@pytest.mark.parametrize(("high", "groups"), [(1, 2), (2, 1)])
def test_convolve_boards_tells_runs_apart_only_where_it_has_an_effect(fit, high, groups):
    env = partial(Sampler, spaces.Box(0, high, (6, 7, 2), np.uint8), spaces.Discrete(2))
    old, new = fit(env, convolve_boards=False)[0].run_dir, fit(env)[0].run_dir
    known = [read_conditions(folder, [{"step": 1}], "recent_return").known for folder in (old, new)]
    assert len({str(x) for x in known}) == groups
    refusal = pytest.raises(InputError, match="convolve_boards is True there, and False here")
    with refusal if groups == 2 else contextlib.nullcontext():
        fit(env, init_from=new, convolve_boards=False)


def test_what_the_trainer_cannot_read_or_choose_is_refused(fit):
    with pytest.raises(ValueError, match=r"no key 'imag'.*'image'"):
        fit("minigrid", encoders={"imag": "vector"})
    with pytest.raises(ValueError, match=r"one of \['vector'\], not 'grid'"):
        fit("cartpole", encoders={"obs": "grid"})
    with pytest.raises(ValueError, match="action is a string"):
        fit(partial(Scripted, spaces.Discrete(2), spaces.Text(3)))
    with pytest.raises(Exception, match=r"env 0, observation holds 7, outside Discrete\(2\)"):
        fit(partial(Scripted, spaces.Discrete(2), obs=7))


class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(147, 5)

    def forward(self, obs):
        assert (obs["image"].dtype, obs["direction"].ndim) == (torch.uint8, 1)
        return self.layer(obs["image"].flatten(1).float())


def test_a_users_own_module_is_trained_and_loaded(fit):
    module = Mine()
    before = module.layer.weight.clone()
    result, _ = fit("minigrid", encoder=module)
    assert not torch.equal(module.layer.weight, before)
    with pytest.raises(ValueError, match="your own encoder"):
        load_agent(result.run_dir)
    fresh = Mine()
    agent = load_agent(result.run_dir, encoder=fresh)
    assert torch.equal(fresh.layer.weight, module.layer.weight)
    assert agent.act(gymnasium.make("MiniGrid-LavaGapS7-v0").reset()[0])[0] in range(7)
    with pytest.raises(ValueError, match=r"must return \(rows, features\)"):
        fit(partial(Homing, 2), encoder=torch.nn.Flatten(0))


def test_cpu_tensors_serve_as_actions(make):
    envs = make(partial(Sampler, spaces.Discrete(2), spaces.Box(0, 1, (2,))), 2)
    envs.reset(seed=0)
    batch = envs.step(torch.full((2, 2), 0.5, dtype=torch.float64, requires_grad=True).T)
    assert [info["action"].tolist() for info in (batch.infos | batch.final_infos).values()] == [
        [0.5] * 2
    ] * 2
