import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import vecenv
from tests.envs import Counter, Village, on
from tests.gates import hang, open_gate, wait_at_gate
from tests.processes import kill


def warns_of_a_replacement():
    return pytest.warns(RuntimeWarning, match="replacing it")


def kill_worker_of(envs, env):
    kill(envs.call("pid")[env])


@pytest.mark.usefixtures("only_timed_work_is_limited")
@pytest.mark.parametrize(
    ("fault", "reason"), [(partial(os._exit, 3), "code 3"), (hang, "timed out")]
)
def test_a_lost_worker_reports_a_truncation_and_the_others_lose_nothing(start, fault, reason):
    factories = [partial(Counter, hook=on("step", fault, 2) if i == 3 else None) for i in range(4)]
    envs = start(factories, num_workers=2, max_restarts=1, timeout=0.2, copy=False)
    envs.reset(seed=0)
    envs.set_attr("level", [5, 6, 7, 8])
    last_good = envs.step([1] * 4).obs.copy()
    with pytest.warns(RuntimeWarning, match=f"worker 1 .*{reason}.*restart 1 of 1"):
        batch = envs.step([2] * 4)  # env 2 has written its row when env 3 fails
    for flags in (batch.restarted, batch.truncated, batch.first):
        assert flags.tolist() == [False, False, True, True]
    assert np.array_equal(batch.final_obs[2:], last_good[2:])
    assert batch.rewards.tolist() == [2.25, 2.25, 0, 0]
    assert batch.episode_returns.tolist() == [0, 0, 1.125, 1.125]
    assert batch.episode_lengths.tolist() == [0, 0, 1, 1]
    assert batch.obs[:2].tolist() == [[0, 1, 2, 2], [1, 1, 2, 2]]
    assert len({0, 1, 2, 3, *batch.obs[2:, 0].tolist()}) == 6  # fresh seeds
    assert envs.get_attr("level") == (5, 6, 7, 8)
    batch = envs.step([0] * 4)
    assert not batch.restarted.any()
    assert not batch.final_obs[2:].any()
    with pytest.raises(vecenv.WorkerError, match="max_restarts=1 is used up"):
        envs.step([0] * 4)


def test_a_replacements_seed_follows_from_the_first(start):
    def seed_after_a_crash(seed):
        envs = start(Counter, max_restarts=1)
        envs.reset(seed=seed)
        kill_worker_of(envs, 0)
        with warns_of_a_replacement():
            return envs.step([0]).obs[0, 0]

    assert seed_after_a_crash(1) == seed_after_a_crash(1) != seed_after_a_crash(2)


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_death_found_by_a_call_is_reported_by_the_next_step(start, in_flight):
    envs = start(Counter, 2, num_workers=2, max_restarts=1)
    envs.reset(seed=0)
    envs.send([1, 1])
    batch = None if in_flight else envs.recv()
    kill_worker_of(envs, 1)
    with warns_of_a_replacement():
        assert envs.get_attr("steps") == (1, 0)
    batch = batch or envs.recv()
    assert (batch.obs[1].tolist(), batch.restarted.any()) == ([1, 1, 1, 1], False)
    batch = envs.step([2, 2])
    assert batch.restarted.tolist() == batch.truncated.tolist() == [False, True]
    assert batch.final_obs[1].tolist() == [1, 1, 1, 1]


def test_a_reset_is_carried_out_by_the_replacement(start):
    envs = start(Counter, 2, num_workers=1, max_restarts=2)
    envs.reset(seed=0)
    kill_worker_of(envs, 0)
    with warns_of_a_replacement():
        batch = envs.reset(seed=10, options={"hard": 1})
    assert (batch.obs[:, 0].tolist(), batch.truncated.any()) == ([10, 11], False)
    assert envs.get_attr("options") == ({"hard": 1},) * 2
    kill_worker_of(envs, 0)
    with warns_of_a_replacement():
        batch = envs.reset(seed=20, env_ids=[0])
    assert (batch.obs[0, 0], batch.truncated.tolist()) == (20, [False, True])
    assert batch.first.all()


def test_a_pool_serves_the_others_while_a_replacement_starts(start):
    def hold_a_replacement():
        if Path("first workers started").exists():
            open_gate("replacement starting")
            wait_at_gate("replacement may finish")

    factory = partial(Counter, hook=on("init", hold_a_replacement))
    envs = start(factory, 2, num_workers=2, batch_size=1, max_restarts=1)
    batch, steps = envs.reset(seed=0), 0
    open_gate("first workers started")
    kill_worker_of(envs, 1)
    served_meanwhile = []
    with warns_of_a_replacement():
        while not batch.restarted.any():
            steps += batch.ids[0] == 0
            batch = envs.step([0])
            if Path("replacement starting").exists():
                served_meanwhile += batch.ids.tolist()
            if len(served_meanwhile) == 5:
                open_gate("replacement may finish")
    assert served_meanwhile[:5] == [0] * 5
    assert batch.ids.tolist() == [1]
    assert envs.get_attr("steps")[0] == steps


class MortalVillage(Village):
    pid = staticmethod(os.getpid)


def test_only_live_agents_are_truncated(start):
    envs = start(MortalVillage, max_restarts=1)
    envs.reset()
    envs.step([0] * 3)
    kill_worker_of(envs, 0)
    with warns_of_a_replacement():
        batch = envs.step([0] * 3)
    assert batch.restarted.all()
    assert batch.truncated.tolist() == [False, True, False]


def test_an_exception_is_not_restarted(start):
    envs = start(partial(Counter, hook=on("step", lambda: 1 / 0)), max_restarts=5)
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match="ZeroDivisionError"):
        envs.step([0])


def test_a_crash_during_a_partial_reset_keeps_the_other_envs_reset_infos(start, tmp_path):
    def crash_once():
        if (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            os._exit(1)

    envs = start(partial(Counter, hook=on("reset", crash_once)), 3, num_workers=1, max_restarts=1)
    envs.reset(seed=0)
    (tmp_path / "armed").touch()
    with warns_of_a_replacement():
        batch = envs.reset(seed=[7], env_ids=[1])
    assert {row: info["tag"] for row, info in batch.infos.items()} == dict(
        enumerate(batch.obs[:, 0])
    )
