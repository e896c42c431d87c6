import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Village
from vecenv.backends.worker import Worker


def letters(flags):
    return "".join(agent for agent, flag in zip("abc", flags, strict=True) if flag)


def test_agents_die_join_and_return_in_stable_rows(make):
    envs = make(Village, 3, num_workers=2)
    assert (envs.num_agents, envs.agents_per_worker) == (9, 6)
    # live, first, terminated, truncated, rewarded, the lengths of the episodes that ended
    story = [
        ("b", "", "a", "", "ab", [1, 0, 0]),
        ("bc", "c", "", "", "b", [0, 0, 0]),
        ("ac", "a", "", "b", "bc", [0, 3, 0]),
        ("a", "", "c", "", "ac", [0, 0, 2]),
        ("ab", "ab", "a", "", "a", [2, 0, 0]),
    ]
    batch = envs.reset()
    for *expected, lengths in story * 2:
        batch = envs.step(np.where(batch.mask, 1, np.nan))  # a dead row's action is not checked
        flags = (batch.mask, batch.first, batch.terminated, batch.truncated, batch.rewards)
        for rows in (slice(0, 3), slice(3, 6), slice(6, 9)):
            assert [letters(field[rows]) for field in flags] == expected
            assert (
                batch.episode_lengths[rows].tolist()
                == batch.episode_returns[rows].tolist()
                == lengths
            )
            assert batch.obs[rows, 0].tolist() == (batch.mask[rows] * [1, 2, 3]).tolist()
            assert batch.final_obs[rows, 0].tolist() == (np.sign(lengths) * [1, 2, 3]).tolist()
        assert batch.action_mask is None
        assert batch.game_over.tolist() == [expected[1] == "ab"] * 9


def test_only_a_pettingzoo_env_has_games(make):
    for copy in (True, False):
        envs = make("CartPole-v1", 2, copy=copy)
        assert envs.reset().game_over is envs.step([0, 0]).game_over is None


def test_empty_infos_send_no_message(start):
    envs = start(Village, backend="serial")
    envs.reset()
    worker: Worker = envs._engine.pool.backend.workers[0]
    assert [worker.step() for _ in range(6)] == [None] * 6


def test_unequal_spaces_are_padded_and_the_padding_is_refused(make):
    envs = make("mpe2.simple_speaker_listener_v4:parallel_env", 2)
    assert envs.single_action_space == spaces.Discrete(5)
    assert envs.single_observation_space.shape == (11,)
    batch = envs.reset(seed=0)
    assert batch.action_mask.sum(1).tolist() == [3, 5, 3, 5]
    with pytest.raises(ValueError, match="env 1: expected 0 to 2, got 4"):
        envs.step([0, 4, 4, 4])
    assert not envs.step([2, 4, 2, 4]).obs[::2, 3:].any()


class Mixed(Village):
    def action_space(self, agent):
        return spaces.Box(0, 1, (2,)) if agent == "c" else spaces.Discrete(3)


def test_other_mixes_are_refused(make):
    with pytest.raises(ValueError, match=r"agents 'a' and 'c'.*Discrete\(3\).*Box"):
        make(Mixed)


class Misshapen(Village):
    def observe(self, agents):
        return super().observe(agents) | ({"b": np.zeros(3)} if self.t == 2 else {})


def test_a_wrong_value_names_the_agent(make):
    envs = make(Misshapen)
    envs.reset()
    envs.step([0] * 3)
    with pytest.raises(vecenv.WorkerError, match=r"env 0 .*agent 'b'.*got shape \(3,\)"):
        envs.step([0] * 3)


def test_attributes_reach_through_pettingzoos_wrappers(make):
    envs = make("mpe2.simple_spread_v4:parallel_env")
    envs.set_attr("max_cycles", 1)
    envs.reset(seed=0)
    assert envs.step([0] * 3).truncated.all()
