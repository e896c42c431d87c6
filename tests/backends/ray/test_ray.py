"""What is particular to Ray. With --ray, the conformance suite runs on it too."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Counter, Holder, Sampler, Saver, Village, on
from tests.oracle import assert_identical
from tests.processes import ROOT, alive, eventually, finish, launch, script
from vecenv.engine.vec_env import VecEnv, engine_of

pytestmark = pytest.mark.usefixtures("cluster")


class Placed(Counter):
    def node(self):
        import ray

        return ray.get_runtime_context().get_node_id()


def test_workers_are_spread_over_the_nodes_and_end_with_the_engine(make, tmp_path):
    import ray

    envs = make(Placed, 4, env_kwargs={"closed_log": tmp_path / "closed"})
    assert envs.num_workers == len(set(envs.call("node"))) == 2
    pids = envs.call("pid")
    envs.close()
    assert len((tmp_path / "closed").read_text().split()) == 4
    assert eventually(lambda: not any(map(alive, pids)))
    assert ray.is_initialized()  # the engine did not start it


def test_agents_that_come_and_go_match_the_serial_backend(make, start):
    pair = make(Village, 2), start(Village, 2, backend="serial")
    for call in [lambda envs: envs.reset(), *[lambda envs: envs.step([0] * 6)] * 12]:
        assert_identical(*(asdict(call(envs)) for envs in pair))


@pytest.mark.parametrize("reachable", [True, False])
def test_megabytes_go_both_ways_over_a_link_or_else_through_ray(
    make, start, monkeypatch, reachable
):
    if not reachable:
        monkeypatch.setattr("vecenv.backends.ray.backend.ParentEnd", Mock(side_effect=TimeoutError))
    large = spaces.Box(0, 255, (4_000_000,), np.uint8)
    factory = partial(Sampler, large, large)  # whose infos repeat the actions
    pair = make(factory, 2), start(factory, 2, backend="serial")
    actions = np.random.default_rng(0).integers(256, size=(2, *large.shape), dtype=np.uint8)
    for seed in range(2):
        for call in [
            partial(VecEnv.reset, seed=seed),
            *[partial(VecEnv.step, actions=actions)] * 3,
        ]:
            assert_identical(*(asdict(call(envs)) for envs in pair))
    assert len(engine_of(pair[0]).pool.backend.links) == 2 * reachable


def test_strangers_at_a_workers_port_neither_take_its_link_nor_hold_it_up(make):
    import ray

    envs = make(Counter, 1)
    envs.reset(seed=0)
    backend = engine_of(envs).pool.backend
    address = ray.get(backend.addresses[0])
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(address[:2])) for _ in range(20)]
        strangers[0].sendall(address.secret)  # it is no password
        assert envs.step([1]).rewards.tolist() == [1.125]
        assert list(backend.links) == [0]
        for stranger in strangers:
            with contextlib.suppress(ConnectionResetError):
                while stranger.recv(256):  # until the worker hangs up
                    pass


def test_ctrl_c_in_the_midst_of_a_reply_leaves_the_link_in_step(make):
    image = spaces.Box(0, 255, (3_000_000,), np.uint8)
    envs = make(Sampler, 2, env_kwargs={"space": image, "action_space": spaces.Discrete(2)})
    expected = [envs.reset(seed=0).obs, envs.step([0, 1]).obs]
    for seconds in np.random.default_rng(0).uniform(0.01, 0.06, 8):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                envs.step([0, 1])
        assert_identical([envs.reset(seed=0).obs, envs.step([0, 1]).obs], expected)


def test_an_exception_names_the_env(make):
    envs = make([Counter, partial(Counter, hook=on("step", lambda: 1 / 0))])
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match=r"env 1 raised in step: ZeroDivisionError"):
        envs.step([0, 0])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda _: os._exit(3), "was lost"), (lambda x: x.touch() or time.sleep(999), "timed out")],
)
def test_a_lost_worker_is_replaced_until_the_restarts_are_used_up(make, monkeypatch, fault, reason):
    stuck = Path("stuck").absolute()
    hook = on("step", partial(fault, stuck), 2)
    envs = make([Counter, partial(Counter, hook=hook)], max_restarts=1, timeout=600)
    backend = engine_of(envs).pool.backend
    wait = backend.wait

    def wait_briefly_for_the_stuck_worker(*args):
        """So that no healthy worker has a timeout to beat."""
        is_stuck = stuck.exists() and list(backend.requests) == [1]
        backend.timeout = 0.1 if is_stuck else 600
        messages = wait(*args)
        if is_stuck and messages:
            stuck.unlink()
        return messages

    monkeypatch.setattr(backend, "wait", wait_briefly_for_the_stuck_worker)
    envs.reset(seed=0)
    envs.set_attr("level", [5, 6])
    last_good = envs.step([1, 1]).obs
    with pytest.warns(RuntimeWarning, match=f"worker 1 .*{reason}"):
        batch = envs.step([2, 2])
    assert batch.restarted.tolist() == batch.truncated.tolist() == [False, True]
    assert np.array_equal(batch.final_obs[1], last_good[1])
    assert (batch.rewards.tolist(), envs.get_attr("level")) == ([2.25, 0], (5, 6))
    envs.step([0, 0])
    with pytest.raises(vecenv.WorkerError, match=reason) as caught:
        envs.step([0, 0])
    assert caught.value.env_index == 1


def test_losing_a_node_is_an_error_or_a_restart_elsewhere(make, cluster, request):
    node = cluster.add_node(num_cpus=4, object_store_memory=100 << 20)
    request.addfinalizer(lambda: node in cluster.worker_nodes and cluster.remove_node(node))
    plain, restarting = (make(Placed, 2, num_workers=2, max_restarts=count) for count in (0, 2))
    for envs in (plain, restarting):
        assert node.node_id in envs.call("node")
        envs.reset(seed=0)
    cluster.remove_node(node, allow_graceful=False)
    with pytest.raises(vecenv.WorkerError, match=r"on the node 127\.0\.0\.1 was lost"):
        for _ in range(10_000):
            plain.step([0, 0])
    with pytest.warns(RuntimeWarning, match="was lost"):
        assert any(restarting.step([0, 0]).restarted.any() for _ in range(10_000))
    assert node.node_id not in restarting.call("node")


def test_a_new_engine_avoids_a_node_that_has_just_died(make, cluster):
    node = cluster.add_node(num_cpus=4, object_store_memory=100 << 20)
    cluster.remove_node(node, allow_graceful=False)
    envs = make(Placed, 12)
    assert envs.num_workers == 2
    assert node.node_id not in envs.call("node")


def test_the_demo_joins_the_cluster_and_trains(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    flags = "--env minigrid --mode train --vec ray --total-timesteps 1500 --run-dir run"
    code, out, err = finish(launch(ROOT / "demo.py", *flags.split()))
    assert code == 0, err
    assert "workers (ray)" in out
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] >= 1500
    assert cluster.remaining_processes_alive()
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")  # evaluation needs no cluster
    evaluate = ("--mode", "eval", "--checkpoint", "run", "--episodes", 2)
    assert finish(launch(ROOT / "demo.py", *evaluate))[0] == 0


def test_an_engine_whose_ray_was_shut_down_fails_and_starts_no_other(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    code, _, err = finish(
        script("""
            import ray, vecenv
            envs = vecenv.make("CartPole-v1", backend="ray")
            envs.reset()
            ray.shutdown()
            envs.step([0])
        """)
    )
    assert code == 1
    assert err.strip().endswith("WorkerError: Ray was shut down while this engine was using it")


@pytest.mark.slow
def test_a_cluster_that_engines_started_ends_with_the_last_of_them(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    code, out, err = finish(
        script("""
            import psutil, ray, vecenv
            first, second = (vecenv.make("CartPole-v1", backend="ray") for _ in range(2))
            started = psutil.Process().children(recursive=True)
            first.close()
            second.reset()
            second.close()
            assert not ray.is_initialized()
            print(*(process.pid for process in started))
        """)
    )
    assert code == 0, err
    assert len(out.split()) > 2
    assert eventually(lambda: not any(alive(int(pid)) for pid in out.split()))


def test_each_env_has_close_timeout_to_close(make, tmp_path):
    slow = [partial(Saver, tmp_path / name, seconds) for name, seconds in (("a", 3.1), ("b", 999))]
    envs = make(slow, num_workers=1, close_timeout=10)
    with pytest.warns(RuntimeWarning, match=r"envs \[1\] were killed"):
        envs.close()
    assert [(tmp_path / name).exists() for name in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("fault", "message"), [(sys.exit, "was lost"), (lambda: breakpoint(), "backend='serial'")]
)
def test_an_env_that_exits_or_stops_at_a_breakpoint_is_an_error(make, fault, message):
    def factory():
        threading.Thread(target=time.sleep, args=(1000,)).start()
        return Counter(hook=on("reset", fault))

    with pytest.raises(vecenv.WorkerError, match=message):
        make(factory).reset()


def test_each_env_gets_its_own_arguments_and_a_map_stays_a_map(make):
    mapped = np.memmap("data", np.uint8, "w+", shape=1)
    envs = make(Holder, 2, num_workers=1, env_kwargs={"held": ([], mapped)})
    mapped[0] = 7
    assert envs.call("apply", lambda x: (x[0].append(1), len(x[0]), x[1][0])) == ((None, 1, 7),) * 2
