"""Envs that raise, crash and hang; parents that are killed or careless.

No test here needs anything to be quick. bench/faults.py measures the real delays.
"""

import ctypes
import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Counter, Scripted, on
from tests.gates import hang, open_gate, timed, wait_at_gate
from tests.processes import alive, eventually, finish, kill, script


def with_fault(event, action, step=None, count=4, **kwargs):
    """Factories of which only env 3 misbehaves."""
    hook = on(event, action, step)
    return [partial(Counter, hook=hook if i == 3 else None, **kwargs) for i in range(count)]


def run_a_while(make, factories, **kwargs):
    envs = make(factories, num_workers=2, **kwargs)
    envs.reset(seed=0)
    while True:
        envs.step([0] * envs.agents_per_batch)


def forever():
    time.sleep(1000)


def raise_unpicklable():
    class Stubborn(Exception):
        pass

    raise Stubborn("out of cheese", threading.Lock())


@pytest.mark.parametrize("event", ["init", "reset", "step"])
def test_an_exception_names_the_env_and_keeps_its_traceback(make, event):
    with pytest.raises(vecenv.WorkerError, match=r"env 3 .*Stubborn.*out of cheese") as caught:
        run_a_while(make, with_fault(event, raise_unpicklable))
    assert caught.value.env_index == 3
    assert "in raise_unpicklable" in str(caught.value)


def test_later_calls_fail_at_once_and_close_works(make, tmp_path):
    log = tmp_path / "closed"
    envs = make(with_fault("step", lambda: 1 / 0, closed_log=log), num_workers=2)
    envs.reset()
    for call in (partial(envs.step, [0] * 4),) * 2 + (envs.reset, envs.recv, envs.render):
        with pytest.raises(vecenv.WorkerError, match=r"env 3 .*ZeroDivisionError"):
            call()
    envs.close()
    assert len(log.read_text().split()) == 4


def test_an_error_does_not_wait_for_a_stuck_neighbour(start):
    hooks = (on("step", forever), on("step", raise_unpicklable))
    with pytest.raises(vecenv.WorkerError, match="env 1"):
        run_a_while(start, [partial(Counter, hook=hook) for hook in hooks])


@pytest.mark.usefixtures("only_timed_work_is_limited")
@pytest.mark.parametrize(
    ("event", "action", "batch_size", "message"),
    [
        ("init", partial(os._exit, 7), None, "exited with code 7"),
        ("reset", lambda: ctypes.string_at(0), None, r"signal 11 \(SIGSEGV\)"),
        ("step", lambda: os.kill(os.getpid(), signal.SIGKILL), None, r"signal 9 \(SIGKILL\)"),
        ("step", lambda: os.kill(os.getpid(), signal.SIGTERM), None, r"signal 15 \(SIGTERM\)"),
        ("step", partial(sys.exit, 5), None, "exited with code 5"),
        ("step", partial(os._exit, 0), 2, "exited with code 0"),
        ("step", lambda: os._exit(3) if os.fork() else forever(), None, "exited with code 3"),
    ],
)
def test_a_death_gives_its_code_or_signal(start, event, action, batch_size, message):
    with pytest.raises(vecenv.WorkerError, match=f"worker 1 .*{message}.*env 3"):
        run_a_while(start, with_fault(event, action), batch_size=batch_size)


def test_a_worker_that_dies_before_it_has_started(start, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(vecenv.WorkerError, match="exited with code 1, while starting"):
        start(Counter)


def test_a_worker_killed_while_idle(start):
    envs = start(Counter, 2, num_workers=2)
    envs.reset()
    kill(envs.call("pid")[0])
    with pytest.raises(vecenv.WorkerError, match=r"worker 0 .*SIGKILL"):
        envs.step([0, 0])


@pytest.mark.usefixtures("only_timed_work_is_limited")
@pytest.mark.parametrize(("event", "batch_size"), [("step", None), ("step", 2), ("init", None)])
def test_a_timeout_names_the_env(start, monkeypatch, event, batch_size):
    monkeypatch.setattr("vecenv.backends.process.backend.STARTUP_SECONDS", 0.1)
    with pytest.raises(
        vecenv.WorkerError, match=r"timed out in env 3, with timeout=0\.2"
    ) as caught:
        run_a_while(start, with_fault(event, hang), timeout=0.2, batch_size=batch_size)
    assert isinstance(caught.value, TimeoutError)


@pytest.mark.usefixtures("only_timed_work_is_limited")
def test_building_an_env_may_take_longer_than_the_timeout(start, monkeypatch):
    monkeypatch.setattr("vecenv.backends.process.backend.STARTUP_SECONDS", 1000)

    def build_slowly():
        with timed():
            time.sleep(0.4)

    assert start(with_fault("init", build_slowly), timeout=0.1).reset().mask.all()


def test_slow_is_legal_without_a_timeout(start):
    assert start(with_fault("reset", partial(time.sleep, 3))).reset().mask.all()
    with pytest.raises(ValueError, match="timeout needs backend='multiprocessing'"):
        start(Counter, backend="serial", timeout=2)


@pytest.mark.usefixtures("only_timed_work_is_limited")
def test_the_time_before_recv_is_called_never_counts(start):
    envs = start(partial(Counter, hook=on("step", hang)), timeout=0.3)
    envs.async_reset()
    time.sleep(0.4)
    assert envs.recv().first.all()
    envs.send([0])
    time.sleep(0.4)
    started = time.monotonic()
    with pytest.raises(vecenv.WorkerTimeoutError):
        envs.recv()
    assert time.monotonic() - started >= 0.3


BUSY_SCRIPT = """
    import subprocess, vecenv
    from pathlib import Path
    from tests.envs import Counter, on
    from tests.gates import hang

    # A stuck worker is signalled soon, and then has all the time that it needs to answer.
    vecenv.backends.process.backend.FINISH_SECONDS = 0.5
    vecenv.backends.process.backend.SIGNAL_SECONDS = 1000
    vecenv.backends.process.spawn.SIGNAL_SECONDS = 1000

    def stall():
        Path("child").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
        {stall}

    factories = [lambda hook=hook: Counter(hook=hook, closed_log="closed")
                 for hook in (None, None, on("step", stall), None)]
    envs = vecenv.make(factories, num_workers=2, backend="{backend}", close_timeout=1000)
    envs.reset()
    print(*set(envs.call("pid")), flush=True)
    {ending}
"""


def busy(stall="hang()", ending="envs.step([0] * 4)", backend="multiprocessing"):
    parent = script(BUSY_SCRIPT.format(stall=stall, ending=ending, backend=backend))
    return parent, [int(pid) for pid in parent.stdout.readline().split()]


def stalled_child():
    assert eventually(lambda: Path("child").exists() and Path("child").read_text())
    return int(Path("child").read_text())


@pytest.mark.parametrize("stall", ["hang()", "sum(range(10**13))  # holds the GIL"])
def test_workers_end_when_their_parent_is_killed(stall):
    parent, workers = busy(stall)
    everyone = [*workers, stalled_child()]
    parent.kill()
    assert eventually(lambda: not any(map(alive, everyone)))
    assert finish(parent)[2] == ""


def test_workers_outlive_the_thread_that_started_them(start):
    made = []
    thread = threading.Thread(target=lambda: made.append(start(Counter)))
    thread.start()
    thread.join()
    # The system's thread ends a little after `join` returns.
    assert eventually(lambda: thread.native_id not in [t.id for t in psutil.Process().threads()])
    assert made[0].reset().first.all()


def test_ctrl_c_gives_one_traceback_and_closes_every_env(backend):
    parent, workers = busy(backend=backend)
    stalled_child()
    os.killpg(parent.pid, signal.SIGINT)
    _, _, err = finish(parent)
    assert err.count("Traceback") == err.count("KeyboardInterrupt") == 1
    assert len(Path("closed").read_text().split()) == 4
    assert not any(map(alive, workers))


def test_after_ctrl_c_a_reset_recovers(make):
    me = os.getpid()

    def interrupt():
        wait_at_gate("receiving")
        os.kill(me, signal.SIGINT)
        wait_at_gate("interrupted")

    envs = make(with_fault("step", interrupt, step=1), num_workers=2)
    envs.reset()
    pool = envs._engine.pool
    recv = pool.recv
    pool.recv = lambda: open_gate("receiving") or recv()
    with pytest.raises(KeyboardInterrupt):
        envs.step([0] * 4)
    del pool.recv
    open_gate("interrupted")
    with pytest.raises(vecenv.VecEnvError, match=r"interrupted: call reset\(\)"):
        envs.step([0] * 4)
    assert envs.reset(seed=0).obs.tolist() == [[tag, 1, 0, -1] for tag in range(4)]
    assert envs.step([1] * 4).obs[:, 2].tolist() == [1] * 4


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("raise KeyError", 1)])
def test_a_script_that_forgets_close_leaves_nothing(backend, ending, code):
    parent, workers = busy(ending=ending, backend=backend)
    returncode, _, err = finish(parent)
    assert (returncode, err.count("Traceback")) == (code, code)
    assert not any(map(alive, workers))
    assert len(Path("closed").read_text().split()) == 4


def test_a_forked_child_can_neither_use_nor_close_the_engine():
    code, out, _ = finish(script("""
        import os, sys, vecenv
        envs = vecenv.make("CartPole-v1")
        envs.reset()
        if os.fork() == 0:
            try:
                envs.step([0])
            except vecenv.VecEnvError as error:
                print(error)
            envs.close()
            sys.exit()
        os.wait()
        print(envs.step([0]).rewards)
    """))  # fmt: skip
    assert code == 0
    assert "belongs to the process that made it" in out
    assert "[1.]" in out


def test_engines_come_and_go_without_a_trace(make, tmp_path):
    me, log = psutil.Process(), tmp_path / "closed"

    def held():
        mappings = me.memory_maps(grouped=False) if hasattr(me, "memory_maps") else []
        return me.num_fds(), sum("vecenv-" in m.path for m in mappings), me.children()

    gc.collect()
    before = held()
    for _ in range(6):
        envs = make(partial(Counter, delay=0.01, closed_log=log), 2)
        envs.async_reset()
        envs.reset()
        envs.send([0, 0])
        envs.close()
        envs.close()
    assert held() == before
    assert len(log.read_text().split()) == 12


def test_an_engine_that_is_dropped_is_closed(backend, tmp_path):
    vecenv.make(partial(Counter, closed_log=tmp_path / "closed"), backend=backend).reset()
    assert len((tmp_path / "closed").read_text().split()) == 1


def test_a_stuck_worker_is_killed_after_a_grace_period(start):
    def deaf():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("deaf").touch()
        forever()

    envs = start(with_fault("step", deaf))
    envs.reset()
    workers = envs.call("pid")
    envs.send([0] * 4)
    assert eventually(Path("deaf").exists)
    with pytest.warns(RuntimeWarning, match=r"3\] were killed before they had closed"):
        envs.close()
    assert not any(map(alive, workers))


class Parent(Counter):
    def __init__(self):
        import multiprocessing

        super().__init__()
        forked = multiprocessing.get_context("fork").Process(target=forever)
        forked.start()
        self.children = [forked.pid, subprocess.Popen(["sleep", "1000"]).pid]


def test_an_envs_children_end_with_the_engine(start):
    envs = start(Parent)
    envs.reset()
    (children,) = envs.get_attr("children")
    assert all(map(alive, children))
    envs.close()
    assert eventually(lambda: not any(map(alive, children)))


@pytest.mark.parametrize(
    "start_workers",
    [
        "vecenv.make(Mine)",
        pytest.param(
            "vecenv.train.train(Mine, seeds=[1, 2], jobs=2, vec='serial')", marks=pytest.mark.slow
        ),
    ],
)
def test_a_module_that_starts_workers_as_it_is_imported_does_not_do_so_without_end(start_workers):
    source = f"""
        import os, vecenv.train
        from tests.envs import Counter

        os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "+"
        assert len(os.environ["DEPTH"]) <= 2, "the workers went on"

        class Mine(Counter):
            pass

        {start_workers}
    """
    Path("unguarded.py").write_text(textwrap.dedent(source))
    code, out, err = finish(script("import unguarded"))
    assert code == 1
    assert "importing the module unguarded starts workers" in out + err


def test_a_script_needs_no_main_guard(backend):
    code, out, err = finish(script(f"""
        import dataclasses, sys, gymnasium, minigrid, vecenv
        print("ran", "torch" in sys.modules, "rich" in sys.modules)

        @dataclasses.dataclass
        class Note:
            value: int

        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(9)
            def reset(self, seed=None, options=None):
                return 7, dict(note=Note(7))

        gymnasium.register("Mine-v0", Mine)
        for env in (Mine, lambda: Mine(), "Mine-v0", lambda: gymnasium.make("Mine-v0")):
            with vecenv.make(env, backend="{backend}") as envs:
                batch = envs.reset()
                assert batch.obs.tolist() == [7] and batch.infos[0]["note"] == Note(7)
        empty = lambda: gymnasium.make("MiniGrid-Empty-5x5-v0")
        with vecenv.make(empty, backend="{backend}") as envs:
            envs.reset()
    """))  # fmt: skip
    assert (code, err) == (0, "")
    assert out.count("ran False False") == 1


def test_what_cannot_be_pickled_is_refused_by_name(start):
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be sent to a worker.*lock"):
        start(lambda: Counter(hook=lock))
    envs = start(lambda: Counter(closed_log=None, infos=threading.Lock()))
    with pytest.raises(ValueError, match="cannot be pickled"):
        envs.set_attr("level", lock)
    with pytest.raises(vecenv.VecEnvError, match="cannot be pickled"):
        envs.get_attr("infos")
    assert envs.reset().first.all()


class Multiplier(Counter):
    def threads(self):
        np.ones((300, 300)) @ np.ones((300, 300))
        return os.environ["OPENBLAS_NUM_THREADS"], psutil.Process().num_threads()


def test_one_maths_thread_unless_the_user_chose(start, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert start(Multiplier).call("threads") == (("1", 2),)  # the other is the watchdog
    assert "OMP_NUM_THREADS" not in os.environ
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert start(Multiplier).call("threads")[0][0] == "2"


@pytest.mark.slow
def test_crowded_workers_make_progress_and_idle_ones_sleep(start):
    envs = start(Counter, 16, num_workers=16)
    envs.reset(seed=0)
    for _ in range(300):
        envs.step([0] * 16)
    assert envs.get_attr("steps") == (300,) * 16
    workers = [psutil.Process(pid) for pid in envs.call("pid")]
    if psutil.LINUX:  # on macOS, psutil says that every process is running
        assert eventually(lambda: all(w.status() == psutil.STATUS_SLEEPING for w in workers))
    before = sum(sum(w.cpu_times()[:2]) for w in workers)
    time.sleep(2)
    assert sum(sum(w.cpu_times()[:2]) for w in workers) - before < 0.1


def test_large_infos_from_every_worker_arrive_intact(make):
    blob = np.random.default_rng(0).bytes(5_000_000)
    envs = make(partial(Scripted, spaces.Discrete(2), info={"blob": blob}), 3, num_workers=3)
    envs.reset()
    envs.step([0] * 3)
    assert [info["blob"] == blob for info in envs.step([0] * 3).infos.values()] == [True] * 3
    envs.send([0] * 3)
    envs.close()


def test_an_info_that_cannot_be_pickled_names_its_key(make):
    def factory():
        return Scripted(spaces.Discrete(2), info={"fine": 1, "guard": {"inner": threading.Lock()}})

    with pytest.raises(vecenv.WorkerError, match=r"env 0 .*info\['guard'\].*info_keys"):
        run_a_while(make, factory)
    envs = make(factory, info_keys=["fine"])
    envs.reset()
    envs.step([0])
    assert envs.step([0]).infos == {0: {"fine": 1}}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_call_out_of_order_says_what_to_call(make, batch_size):
    envs, actions = make(Counter, 2, batch_size=batch_size), [0] * batch_size

    def refused(call, remedy):
        with pytest.raises(vecenv.VecEnvError, match=remedy):
            call()

    refused(partial(envs.step, actions), r"call reset\(\)")
    refused(envs.recv, r"call reset\(\)")
    refused(partial(envs.reset, env_ids=[0]), r"call reset\(\)")
    envs.reset()
    refused(envs.recv, r"call send\(actions\)")
    envs.send(actions)
    refused(partial(envs.send, actions), r"call recv\(\)")
    assert len(envs.recv().ids) == batch_size
    envs.close()
    for call in (envs.reset, envs.recv, envs.render, partial(envs.step, actions)):
        refused(call, r"closed: make\(\)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_envs": 0}, "num_envs .* got 0"),
        ({"num_envs": 2.5}, "num_envs .* got 2.5"),
        ({"num_envs": 10**12}, "at most 1,048,576"),
        ({"num_workers": -1}, "num_workers .* got -1"),
        ({"num_envs": 5000, "num_workers": 5000}, "the limit is 1,024"),
        ({"batch_size": 0}, "batch_size .* got 0"),
        ({"batch_size": 2}, "batch_size=2 is more than num_envs=1"),
        ({"text_bytes": 0}, "text_bytes"),
        ({"timeout": -1}, "positive"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"env_kwargs": [{}, {}]}, "2 entries for 1 envs"),
    ],
)
def test_impossible_sizes_are_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(Counter, **arguments)


def test_a_block_larger_than_memory_and_a_space_too_deep_are_refused(make):
    with pytest.raises(ValueError, match=r"1,000,000 rows .* 16,000,000 bytes .* GiB"):
        make(lambda: Scripted(spaces.Box(0, 1, (2000, 2000))), 1_000_000)
    deep = spaces.Discrete(2)
    for _ in range(33):
        deep = spaces.Tuple([deep])
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        make(partial(Scripted, deep))
