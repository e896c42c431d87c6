"""Logged means stand for all the envs, however many end together and in whatever order."""

from functools import partial

import gymnasium
import pytest

from vecenv.rows.spec import Team
from vecenv.train.metrics.episodes import Episodes
from vecenv.train.metrics.progress import Progress


class Paid(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, self.pay, self.t == 6, False, {"is_success": self.pay > 0, "pay": self.pay}


@pytest.mark.parametrize(
    ("envs", "layout"),
    [(40, {}), (150, {}), (512, {}), (512, {"num_workers": 4, "env_batch_size": 128})],
)
def test_returns_and_infos_are_means_over_all_the_envs(fit, envs, layout):
    halves = [partial(Paid, 0.0)] * (envs // 2) + [partial(Paid, 1.0)] * (envs // 2)
    sizes = {"num_envs": envs, "segment_length": 2, "total_timesteps": envs * 24}
    result, log = fit(halves, log_infos=["pay"], minibatch_size=envs * 2, **sizes, **layout)
    for line in log[3:]:
        assert (line["episode_return"], line["recent_return"], line["episode_length"]) == (3, 3, 6)
        assert line["success_rate"] == line["info/pay"] == 0.5
    assert (result.episode_return, result.recent_return) == (3, 3)


def test_a_round_of_episodes_that_ends_over_several_updates_counts_whole():
    progress = Progress()
    for worker in [0, 1, 2, 3] * 3:
        progress.add_episodes(Episodes([float(worker)] * 250, [9] * 250))
        progress.finish_update(rows=1000)
        assert progress.update < 4 or progress.episode_return == progress.recent_return == 1.5


def test_the_means_reach_back_200_episodes_and_a_twentieth_of_the_steps():
    progress = Progress()
    for episode in range(1000):
        progress.step += 10
        progress.add_episodes(Episodes([float(episode)], [10]))
        progress.finish_update(rows=1)
    assert (progress.episode_return, progress.recent_return) == (899.5, 974.5)
    assert Progress(**progress.to_dict()) == progress


def test_ranks_count_by_their_episodes_and_teams_by_their_games():
    total, parts = Progress(step=5), [Progress(step=10), Progress(step=20), Progress()]
    for part, games, pay in zip(parts, (300, 900), (0.0, 1.0), strict=False):
        for _ in range(games):
            game = Episodes([pay, pay], [1 + 2 * int(pay)] * 2, [("is_success", pay)], 0, [0, 1])
            part.add_episodes(game, [Team((0,), None, "red")])
    total.add_parts(parts)
    total.finish_update(rows=6)
    assert (total.step, total.episodes, total.episode_length) == (35, 2400, 2.5)
    assert total.episode_return == total.recent_return == total.team_return("red") == 0.75
    assert total.recent_infos == {"is_success": 0.75}
