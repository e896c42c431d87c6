"""Envs with several agents: whole games count, and each agent acts in its own space."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecenv
from tests.adapters.test_vector import cartpoles
from tests.envs import Sides, Unequal
from vecenv.train import evaluate, load_agent


@pytest.mark.parametrize("pool", [{}, {"env_batch_size": 1}])
@pytest.mark.parametrize("kwargs", [{}, {"size": 30, "length": 3}, {"size": 2, "absent": 40}])
def test_a_zero_sum_game_trains_and_evaluates_at_zero(fit, kwargs, pool):
    env = partial(Sides, **kwargs)
    result, metrics = fit(env, num_envs=2, total_timesteps=6000, segment_length=4, **pool)
    assert {(m["episode_return"], m["recent_return"]) for m in metrics} == {(0, 0)}
    evaluation = evaluate(result.agent, env, num_envs=2, **pool)
    assert evaluation.mean_return == 0
    assert 100 <= evaluation.episodes <= 162


class BatchedSides(vecenv.BatchedEnv):
    num_agents = 150
    single_observation_space = single_action_space = spaces.Discrete(2)

    def reset(self, agents, options):
        pass

    def step(self, actions):
        self.rewards, self.terminated[:] = np.repeat([1, -1], 75), True


def test_so_does_a_batched_one(fit):
    result, _ = fit(BatchedSides, num_envs=2)
    assert result.episode_return == evaluate(result.agent, BatchedSides).mean_return == 0


def test_a_game_that_never_ends_still_gives_returns(fit):
    env = partial(Sides, size=1, endless=True)
    result, _ = fit(env, total_timesteps=600)
    assert result.episode_return == evaluate(result.agent, env, episodes=4).mean_return == -1


@pytest.mark.parametrize(
    "own",
    [
        (spaces.Box(0, 1, (1,)), spaces.Box(10, 50, (3,))),
        (spaces.Box(-np.inf, -5, (2,)), spaces.Box(1e7, 3e7, (2,))),
        (spaces.Discrete(2), spaces.Discrete(9)),
    ],
)
@pytest.mark.filterwarnings("ignore:a reward of size")  # the reward is the action
def test_agents_with_unequal_spaces_act_all_over_their_own(fit, own):
    env = partial(Unequal, own)
    agent = load_agent(fit(env)[0].run_dir)
    assert evaluate(agent, env, episodes=20).episodes == 20
    for width, space in zip((2, 3), own, strict=True):
        actions = [agent.act(np.ones(width))[0] for _ in range(100)]
        assert all(map(space.contains, actions))
        assert len({np.ravel(x)[0] for x in actions}) >= min(50, getattr(space, "n", 50))


def test_an_agent_is_named_where_its_observation_does_not_tell(fit):
    own = spaces.Box(0, 1, (1,)), spaces.Box(10, 50, (1,))
    agent = fit(partial(Unequal, own, widths=(2, 2)))[0].agent
    with pytest.raises(vecenv.InputError, match="pass agent="):
        agent.act([1, 1])
    assert own[1].contains(agent.act([1, 1], agent="large")[0])
    with pytest.raises(vecenv.InputError, match="Did you mean 'large'"):
        agent.act([1, 1], agent="lage")


def test_an_agent_of_format_2_keeps_the_scale_that_it_learnt(fit):
    env = partial(Unequal, [spaces.Box(0, np.inf, (1,))] * 2, widths=(2, 2))
    file = fit(env, learning_rate=0)[0].run_dir / "checkpoint.pt"
    assert load_agent(file).act([1, 1], deterministic=True)[0] == pytest.approx(1, abs=0.1)
    contents = torch.load(file) | {"format": 2}
    del contents["slots"], contents["joint_bounds"], contents["origin"]
    torch.save(contents, file)
    fit(env, run_dir=file, resume=True, total_timesteps=300)
    assert load_agent(file).act([1, 1], deterministic=True)[0] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("name", ["rware:rware-tiny-2ag-v2", "lbforaging:Foraging-5x5-2p-1f-v3"])
@pytest.mark.filterwarnings("ignore:::gymnasium")  # its checker also dislikes a list of rewards
def test_a_list_of_rewards_trains_with_the_remedy_that_its_error_gives(fit, name):
    import gymnasium

    with pytest.raises(vecenv.WorkerError, match=r"TransformReward\(env, sum\)"):
        fit(name)

    def summed():
        return gymnasium.wrappers.TransformReward(gymnasium.make(name), sum)

    assert evaluate(fit(summed)[0].agent, summed, episodes=2).episodes == 2


def test_a_vector_envs_reset_step_is_no_sample_and_no_part_of_an_episode(session, fit):
    run = session(cartpoles, num_envs=1, segment_length=60)
    segments = run.collect()
    assert np.array_equal(~segments.live[:, 1:], segments.dones[:, :-1]) and segments.dones.any()
    assert run.progress.step == segments.live.sum() == segments.rewards.sum()
    assert run.progress.ended["length"] == run.progress.ended["return"]

    agent = fit(cartpoles, run_dir="run")[0].agent
    assert fit(None, run_dir="run", resume=True, total_timesteps=400)[1][-1]["step"] >= 400
    result = evaluate(agent, episodes=7, num_envs=1, gif="pole.gif")
    assert result.episodes == 7 and result.mean_return == result.mean_length
