"""What the ranks are built from, in one process. None of this needs a network."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from vecenv import _C
from vecenv.rows.spec import Team
from vecenv.train.metrics.episodes import Episodes
from vecenv.train.metrics.progress import Progress
from vecenv.train.ranks.shared import _LINE, SLOT_BYTES, SharedExchange


@pytest.mark.parametrize("count", [2, 5])
def test_sums_through_shared_memory_are_exact_and_in_order(count):
    memory = np.zeros(count * (_LINE + 2 * SLOT_BYTES), np.uint8)
    sizes = [*np.random.default_rng(0).integers(1, 50, 200), SLOT_BYTES // 4 + 1]

    def rank(number):
        exchange = SharedExchange(memory, SimpleNamespace(rank=number, count=count), lambda: None)
        for size in sizes:
            every = np.random.default_rng(size).standard_normal((count, size), np.float32)
            exchange.sum(own := every[number] / 2**number, 2**number)
            assert np.array_equal(own, sum(every))
            assert np.array_equal(exchange.all_gather(every[number, :9]), every[:, :9])

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(rank, range(count)))


def test_a_barrier_returns_while_a_rank_is_missing_and_checks_its_arguments():
    turns = np.zeros((2, 3), np.int64)
    assert not _C.reach_barrier(turns, 0, 1)
    assert _C.reach_barrier(turns, 1, 1)
    for array, rank in ((turns, 2), (turns, -1), (turns[0], 0), (turns.T, 0), (turns[:, :0], 0)):
        with pytest.raises((ValueError, IndexError)):
            _C.reach_barrier(array, rank, 1)


def test_every_episode_of_every_rank_counts_equally():
    total, parts = Progress(step=5, episodes=1), [Progress(step=10), Progress(step=20), Progress()]
    parts[0].add_episodes(Episodes([0.0] * 60, [1] * 60))
    parts[1].add_episodes(Episodes([1.0] * 180, [3] * 180))
    total.add_parts(parts)
    total.finish_update(rows=3)
    assert (total.step, total.episodes, total.episode_return) == (35, 241, 0.75)
    assert total.episode_length == 2.5


def test_games_stay_whole_between_ranks():
    total, parts = Progress(), [Progress(), Progress(), Progress()]
    for part, size in zip(parts, (2, 6), strict=False):
        for _ in range(30):
            game = Episodes([size, -size] * (size // 2), [4] * size, slots=[*range(size)])
            part.add_episodes(game, [Team((0, 2), None, "a")])
    total.add_parts(parts)
    total.finish_update(rows=8)
    assert (total.episodes, total.episode_return, total.recent_return) == (240, 0, 0)
    assert total.team_return("a") == 4
