"""What an env can count on in a spawned process holds in a worker."""

import asyncio
import logging
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import textwrap
import threading
import time
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Counter, Holder, Scripted, on
from tests.gates import hang, open_gate, wait_at_gate
from tests.processes import PATIENCE_SECONDS, alive, eventually, finish, kill, launch, script
from vecenv.backends.process.spawn import Ending


def test_a_worker_has_the_programs_arguments_flags_and_logging():
    Path("script.py").write_text(textwrap.dedent("""
        import logging, os, sys, vecenv
        from tests.envs import Counter

        class Mine(Counter):
            def report(self):
                logging.getLogger("mine").debug("wanted")
                logging.getLogger("other").debug("unwanted")
                logging.info("general")
                return sys.argv[1:], sys.flags.optimize, sys.warnoptions, "PMI_RANK" in os.environ

        logging.basicConfig(level=logging.INFO, format="<%(message)s>", filename="log")
        logging.getLogger("mine").setLevel(logging.DEBUG)
        os.environ["PMI_RANK"] = "0"
        with vecenv.make(Mine) as envs:
            print(envs.call("report")[0])
    """))  # fmt: skip
    code, out, err = finish(launch("-O", "-Wignore", "script.py", "--level", 7))
    assert (code, out, err) == (0, "(['--level', '7'], 1, ['ignore'], False)\n", "")
    assert Path("log").read_text() == "<wanted>\n<general>\n"


def test_a_logger_whose_handler_cannot_travel_writes_to_standard_error(start, caplog, capfd):
    caplog.set_level(logging.INFO)
    start(partial(Counter, hook=on("init", partial(logging.getLogger("mine").info, "built"))))
    assert capfd.readouterr().err == "built\n"


def test_output_before_a_crash_is_kept(start, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    envs = start(partial(Counter, hook=on("reset", lambda: (print("last words"), os._exit(1)))))
    with pytest.raises(vecenv.WorkerError):
        envs.reset()
    assert "last words" in capfd.readouterr().out


@pytest.mark.parametrize("closed", [">&- 2>&-", "<&- >&-"])
def test_with_standard_streams_closed_output_lands_in_no_block_or_log(closed):
    Path("script.py").write_text(textwrap.dedent("""
        import os, vecenv
        from tests.envs import Counter, on

        chat = lambda: [os.write(fd, b"x" * 99) for fd in (1, 2)]
        chatty = lambda: Counter(hook=on("step", chat))
        with vecenv.make(chatty, 2, num_workers=1) as envs:
            envs.reset(seed=0)
            seen = envs.step([1, 2]).obs.tolist()
        open("seen", "w").write(str(seen))
    """))  # fmt: skip
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = f"{sys.executable} script.py {closed}"
    subprocess.run(command, shell=True, env=environment, timeout=PATIENCE_SECONDS)
    assert Path("seen").read_text() == "[[0, 1, 1, 1], [1, 1, 1, 2]]"


def test_a_class_of_the_script_is_found_kept_and_traced(backend):
    code, out, err = finish(script(f"""
        import enum, gymnasium, vecenv
        from tests.envs import Counter
        from vecenv.rows.pickling import dumps

        SCALE = 1

        class Kind(enum.Enum):
            A = 1

        class Stats:
            seen, ballast = 0, bytes(10_000)
            def scaled(self):
                return 2 * SCALE

        class Mine(Counter):
            resets = 0
            def reset(self, **kwargs):
                Mine.resets += 1
                return super().reset(**kwargs)[0], dict(stats=Stats(), kind=Kind.A)
            def size(self):
                return len(dumps(Stats()))
            def step(self, action):
                return 1 / 0

        gymnasium.register("Mine-v0", entry_point="__main__:Mine")
        for env in ("Mine-v0", lambda: gymnasium.make("Mine-v0", disable_env_checker=True)):
            SCALE, Stats.seen, Mine.resets = 1, 0, 0
            with vecenv.make(env, backend="{backend}") as envs:
                SCALE, Stats.seen = 10, 5
                info = envs.reset().infos[0]
                assert type(info["stats"]) is Stats and info["kind"] is Kind.A
                assert (Stats.seen, Stats().scaled()) == (5, 20)
                assert envs.call("size")[0] < 500
                envs.set_attr("level", Mine)  # sending the class again leaves the worker's alone
                assert envs.get_attr("resets") == (1,)
                try:
                    envs.step([0])
                except vecenv.WorkerError as error:
                    print(error)
    """))  # fmt: skip
    assert code == 0, err
    assert out.count('script.py", line 24, in step\n    return 1 / 0') == 2


def test_an_info_leaves_a_local_class_untouched(make):
    class Note:
        made = []

    mine = Note.made
    envs = make(lambda: Scripted(spaces.Discrete(2), info={"note": Note()}))
    envs.reset()
    envs.step([0])
    assert type(envs.step([0]).infos[0]["note"]) is Note
    assert Note.made is mine


def test_a_manager_proxy_and_a_shared_memory_stay_shared(start):
    with multiprocessing.get_context("spawn").Manager() as manager:
        shared = manager.dict(level=1)
        envs = start(Holder, 2, num_workers=1, env_kwargs={"held": shared})
        shared["level"] = 2
        assert envs.call("read", "level") == (2, 2)
        envs.close()
    code, out, err = finish(script("""
        import psutil, vecenv
        from multiprocessing.shared_memory import SharedMemory
        from tests.envs import Holder

        memory = SharedMemory(create=True, size=8)
        with vecenv.make(Holder, 2, num_workers=1, env_kwargs={"held": memory}) as envs:
            memory.buf[0] = 7
            print(envs.call("apply", lambda held: held.buf[0]))
            # The worker has started no resource tracker, which would unlink the memory.
            assert psutil.Process(envs.call("pid")[0]).children() == []
        memory.unlink()
    """))  # fmt: skip
    assert (code, out, err) == (0, "(7, 7)\n", "")


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:0:-2, 1], lambda x: np.asarray(x).T])
def test_a_memory_map_stays_a_map(make, view):
    whole = np.lib.format.open_memmap("data.npy", "w+", np.int32, (6, 4))
    given = view(whole)
    envs = make(Holder, 2, num_workers=1, env_kwargs={"held": given})
    envs.set_attr("level", given)
    whole[...] = np.arange(24).reshape(6, 4)
    assert (
        envs.call("apply", lambda x: (type(x), x.tolist())) == ((type(given), given.tolist()),) * 2
    )
    assert np.array_equal(envs.get_attr("level")[1], given)


def test_a_copy_on_write_map_arrives_as_it_stands(start):
    np.save("data.npy", np.zeros(4))
    private = np.load("data.npy", mmap_mode="c")
    for expected in ("c", None):
        envs = start(Holder, env_kwargs={"held": private})
        assert envs.call("apply", lambda x: (x.mode, x.sum())) == ((expected, private.sum()),)
        private[0] = 1


@pytest.mark.parametrize(
    "kind", ["RawArray", "view", "Value", "Queue", "buffer", "tensor", "model"]
)
def test_memory_that_cannot_be_shared_is_refused_with_the_remedy(start, kind, request):
    import torch

    memory = SharedMemory(create=True, size=8)
    request.addfinalizer(memory.unlink)
    held = {
        "RawArray": lambda: multiprocessing.RawArray("d", 1),
        "view": lambda: np.frombuffer(multiprocessing.RawArray("d", 2))[1:],
        "Value": lambda: multiprocessing.Value("d"),
        "Queue": multiprocessing.Queue,
        "buffer": lambda: np.ndarray(1, buffer=memory.buf),
        "tensor": lambda: torch.zeros(1).share_memory_().numpy(),
        "model": lambda: torch.nn.Linear(1, 1).share_memory(),
    }[kind]()
    with pytest.raises(vecenv.InputError, match=r"To share memory, pass an np\.memmap"):
        start(lambda: Holder(held))
    serial = start(Holder, 2, backend="serial", env_kwargs={"held": held})
    for got in serial.get_attr("held"):
        assert got.weight is held.weight if kind == "model" else got is held


def test_set_attr_refuses_shared_memory_and_a_call_copies_it(start):
    shared, envs = np.frombuffer(multiprocessing.RawArray("d", 1)), start(Counter)
    with pytest.raises(vecenv.InputError, match="in shared memory"):
        envs.set_attr("level", shared)
    assert envs.call("add", shared)[0].tolist() == [-1]


class Closer(Counter):
    """Calls `wait` when it is closed, and then leaves a file."""

    def __init__(self, number, wait):
        super().__init__()
        self.number, self.wait = number, wait

    def close(self):
        if self.wait:
            self.wait()
        Path(f"saved-{self.number}").touch()


def closers(*waits):
    return [partial(Closer, number, wait) for number, wait in enumerate(waits)]


def saved():
    return sorted(int(path.name[-1]) for path in Path().glob("saved-*"))


@pytest.mark.filterwarnings("error")
def test_each_env_has_close_timeout_to_close(start, monkeypatch):
    advance = Ending.advance

    def let_each_env_take_50_seconds(ending, _seconds):
        env = ending.process.closing
        if env not in (0, 1) or Path(f"gate-{env}").exists():
            return advance(ending, 0)
        running = advance(ending, 50)
        open_gate(f"gate-{env}")
        return running

    monkeypatch.setattr(Ending, "advance", let_each_env_take_50_seconds)
    waits = [partial(wait_at_gate, f"gate-{env}") for env in (0, 1)]
    start(closers(*waits), num_workers=1, close_timeout=51).close()
    assert saved() == [0, 1]


@pytest.mark.usefixtures("only_timed_work_is_limited")
def test_an_env_that_takes_longer_is_named_and_the_rest_are_closed(start):
    envs = start(closers(None, hang, None), num_workers=1, close_timeout=0.5)
    with pytest.warns(RuntimeWarning, match=r"envs \[1\] were killed.*close_timeout=0.5"):
        envs.close()
    assert saved() == [0, 2]
    with pytest.raises(vecenv.InputError, match="close_timeout must be a positive number"):
        start(Counter, close_timeout=0)


def test_envs_get_their_time_to_close_when_the_parent_is_killed():
    code, _, _ = finish(script("""
        import os, vecenv
        from tests.envs import Saver
        envs = vecenv.make(Saver, env_kwargs={"path": "saved-0", "seconds": 3})
        os.kill(os.getpid(), 9)
    """))  # fmt: skip
    assert (code, saved()) == (-9, [0])


@pytest.mark.usefixtures("only_timed_work_is_limited")
def test_a_timeout_does_not_wait_for_envs_that_hang_in_close(start):
    envs = start(closers(*[hang] * 200), num_workers=1, timeout=0.3, close_timeout=1000)
    envs.set_attr("hook", on("reset", hang))
    with pytest.raises(vecenv.WorkerTimeoutError):
        envs.reset()


def cancel():
    raise asyncio.CancelledError


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.usefixtures("only_timed_work_is_limited")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (partial(sys.exit, "lost it"), "exited with code 1"),
        (partial(sys.exit, 4), "exited with code 4"),
        (cancel, "raised in step: .*CancelledError"),
        (interrupt, "raised in step: KeyboardInterrupt"),
    ],
)
def test_an_env_with_a_thread_cannot_leave_unnoticed(start, fault, message):
    def factory():
        threading.Thread(target=time.sleep, args=(1000,)).start()
        return Counter(hook=on("step", fault))

    envs = start(factory, timeout=30)
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match=message):
        envs.step([0])


def test_an_exit_is_reported_though_close_then_hangs(start):
    envs = start(closers(hang), close_timeout=1000)
    envs.set_attr("hook", on("reset", sys.exit))
    with pytest.raises(vecenv.WorkerError, match=r"is exiting, after sys\.exit"):
        envs.reset()


def test_a_cancelled_env_is_an_error_on_the_serial_backend_too(start):
    with pytest.raises(vecenv.WorkerError, match="CancelledError"):
        start(partial(Counter, hook=on("init", cancel)), backend="serial")


@pytest.mark.parametrize("fault", [lambda: breakpoint(), input])
def test_an_env_that_wants_input_is_sent_to_the_serial_backend(start, fault):
    with pytest.raises(vecenv.WorkerError, match="use backend='serial'"):
        start(partial(Counter, hook=on("init", fault)))


def test_an_env_that_touches_the_terminal_is_not_stopped():
    Path("script.py").write_text(textwrap.dedent("""
        import fcntl, os, termios, tty, vecenv
        from tests.envs import Counter, on

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        vecenv.make(lambda: Counter(hook=on("init", lambda: tty.setcbreak(open("/dev/tty")))))
        try:
            vecenv.make(lambda: Counter(hook=on("init", lambda: open("/dev/tty").read(1))))
        except vecenv.WorkerError as error:
            print(error)
    """))  # fmt: skip
    ends = pty.openpty()
    options = {"stdin": ends[1], "process_group": None, "start_new_session": True}
    code, out, err = finish(launch("script.py", **options))
    for end in ends:
        os.close(end)
    assert code == 0, err
    assert "use backend='serial'" in out


def test_time_for_which_the_job_is_suspended_is_no_timeout():
    code, out, err = finish(script("""
        import os, pytest, signal, time, vecenv
        from tests.envs import Counter, on
        from tests.gates import hang, limit_only_timed_work

        def suspend_the_parent_and_hang():
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(1)
            os.kill(os.getppid(), signal.SIGCONT)
            hang()

        limit_only_timed_work(pytest.MonkeyPatch())
        envs = vecenv.make(lambda: Counter(hook=on("step", suspend_the_parent_and_hang)), timeout=1)
        envs.reset()
        started = time.monotonic()
        with pytest.raises(vecenv.WorkerTimeoutError):
            envs.step([0])
        print(time.monotonic() - started)
    """))  # fmt: skip
    assert (code, err) == (0, "")
    # The timeout's second comes after the suspended one, of which only a tenth counts.
    assert float(out) > 1.8


@pytest.mark.parametrize("call", ["step", "crash"])
@pytest.mark.parametrize(("owner", "name"), [(os, "pwrite"), (subprocess.Popen, "__init__")])
def test_ctrl_c_while_a_worker_is_replaced(start, monkeypatch, owner, name, call):
    children = set(psutil.Process().children())
    envs = start(Counter, max_restarts=5)
    envs.reset(seed=0)
    (pid,) = envs.call("pid")
    kill(pid)
    real, skipped = getattr(owner, name), [None] * (name == "pwrite" and call == "crash")

    def interrupted(*args, **kwargs):
        result = real(*args, **kwargs)
        if not skipped:
            monkeypatch.setattr(owner, name, real)
            signal.raise_signal(signal.SIGINT)
        skipped.clear()
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.warns(RuntimeWarning, match="replacing it"):
        with pytest.raises(KeyboardInterrupt):
            envs.step([0]) if call == "step" else envs.call("pid")
        assert envs.reset(seed=3).obs[0, 0] == 3
    assert len(set(psutil.Process().children()) - children) == 1


def test_a_replacement_starts_in_the_folder_that_the_first_did(start, monkeypatch):
    envs, first = start(Holder, max_restarts=1), os.getcwd()
    kill(envs.call("pid")[0])
    monkeypatch.chdir("/")
    with pytest.warns(RuntimeWarning, match="replacing it"):
        assert envs.call("apply", lambda _: os.getcwd()) == (first,)


def test_a_large_message_gives_its_memory_back(start):
    def message_bytes():
        return sum(os.fstat(fd).st_size for fd in envs._engine.pool.backend.message_fds)

    envs = start(Counter)
    envs.reset()
    envs.set_attr("level", bytes(20_000_000))
    assert message_bytes() < 100_000
    envs.get_attr("level")
    envs.step([0])
    assert message_bytes() < 100_000


def test_it_runs_without_the_calls_that_macos_lacks(start, monkeypatch):
    for name in ("waitid", "memfd_create", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    envs = start(partial(Counter, hook=on("step", partial(os._exit, 6))))
    (pid,) = envs.call("pid")
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match="exited with code 6"):
        envs.step([0])
    assert eventually(lambda: not alive(pid))
