import os
from functools import partial

import numpy as np
import pytest
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe

import vecenv
from tests.games import Table
from tests.oracle import compare
from tests.processes import kill


def openspiel(name):
    from shimmy.openspiel_compatibility import OpenSpielCompatibilityV0

    return OpenSpielCompatibilityV0(game_name=name)


@pytest.mark.parametrize(
    "factory",
    [
        *(tictactoe.env, connect_four.env, rps.env),
        *(partial(openspiel, name) for name in ("tic_tac_toe", "nim")),
    ],
)
def test_real_games_give_what_their_own_loop_gives(start, factory):
    assert compare(start(factory, 2, backend="serial"), factory, steps=100) > 4


def test_the_loser_gets_its_reward_when_the_winner_moves(make):
    envs = make(tictactoe.env)
    batch = envs.reset()
    for turn, square in enumerate([0, 3, 1, 4, 2]):
        assert batch.acting.tolist() == [turn % 2 == 0, turn % 2 == 1] and batch.mask.all()
        assert batch.action_mask.sum(1).tolist() == (batch.acting * (9 - turn)).tolist()
        batch = envs.step(np.where(batch.acting, square, 99))  # the other's is not even checked
    assert batch.rewards.tolist() == batch.episode_returns.tolist() == [1, -1]
    assert batch.episode_lengths.tolist() == [3, 2]
    assert batch.terminated.all() and batch.first.all()
    assert batch.acting.tolist() == [True, False]


def test_a_replaced_worker_truncates_the_waiting_players_too(start):
    envs = start(tictactoe.env, max_restarts=1)
    envs.reset()
    envs.step([4, 0])
    kill(envs._engine.apply(lambda env: os.getpid(), {0: ()})[0])
    with pytest.warns(RuntimeWarning, match="replacing it"):
        batch = envs.step([0, 0])
    assert batch.truncated.all() and batch.restarted.all() and batch.first.all()
    assert (batch.acting.tolist(), batch.episode_lengths.tolist()) == ([True, False], [1, 0])


class Stuck(Table):
    """It never removes a player that has ended, and keeps giving it the turn."""

    def _was_dead_step(self, action):
        pass


def test_an_env_that_keeps_choosing_a_finished_agent_is_an_error_and_no_hang(start):
    envs = start(Stuck, backend="serial")
    batch = envs.reset(seed=0)
    with pytest.raises(vecenv.WorkerError, match=r"agent_selection is '\w+', but the agents in"):
        for _ in range(100):
            batch = envs.step(batch.action_mask.argmax(1))
