"""Lost wake-ups. With little or no spinning, nearly every wait races with its waker."""

import os
import random
import threading
import time

import pytest

from tests.processes import PATIENCE_SECONDS
from vecenv import _C
from vecenv.backends.process.files import anonymous_file

# A lost wake-up shows as a wait that never ends, which pytest's timeout reports.
FOREVER_MS = 10**9


def nonblocking_pipe():
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


@pytest.fixture
def wire():
    """Both ends of a channel, on threads: they wait without the GIL, so the races are real."""
    descriptors, threads, parents = [], [], []

    def connect(count, spin_ns, serve):
        pipes = [nonblocking_pipe() for _ in range(count + 1)]
        fd = anonymous_file("test")
        descriptors.extend([fd, *(end for pipe in pipes for end in pipe)])
        os.ftruncate(fd, _C.control_bytes(count))
        control = _C.map_file(fd)
        parents.append(
            _C.ParentChannel(
                control, pipes[-1][0], tuple(p[1] for p in pipes[:-1]), spin_ns, 2, count > 1
            )
        )
        for index in range(count):
            channel = _C.WorkerChannel(
                control, index, pipes[index][0], pipes[-1][1], spin_ns, 2, count > 1
            )
            threads.append(threading.Thread(target=serve, args=(channel,), daemon=True))
            threads[-1].start()
        return parents[-1]

    yield connect
    for parent in parents:
        parent.stop()
    for thread in threads:
        thread.join(PATIENCE_SECONDS)
        assert not thread.is_alive()
    for fd in descriptors:
        os.close(fd)


def echo(channel):
    while (message := channel.wait()) >= 0:
        channel.reply(message, False)


@pytest.mark.parametrize(("count", "spin_ns"), [(1, 0), (1, 5_000), (3, 0), (4, 20_000)])
def test_no_wake_up_is_lost_and_no_reply_repeated(wire, count, spin_ns):
    parent, rng = wire(count, spin_ns, echo), random.Random(0)
    idle, asked = list(range(count)), {}
    for number in range(1, 8_000):
        parent.post(tuple(idle), number)
        asked |= dict.fromkeys(idle, number)
        idle, need = [], rng.randint(1, count)
        message = parent.wait(need, idle, FOREVER_MS)
        assert len(idle) >= need
        assert message == [(worker, asked.pop(worker)) for worker in idle]


def test_the_signalling_holds_between_processes_that_never_spin(start, monkeypatch):
    monkeypatch.setattr("vecenv.backends.process.backend._SPIN_NS", 0)
    monkeypatch.setattr("vecenv.backends.process.backend._POLL_MS", FOREVER_MS)
    envs = start("tests.envs:Counter", 3, num_workers=3, batch_size=2)
    envs.reset(seed=0)
    for _ in range(10_000):
        envs.step([0, 0])
    assert sum(envs.get_attr("steps")) == 20_000


@pytest.mark.parametrize("delay", [0, 0.05], ids=["at once", "after the parent has time to sleep"])
def test_an_urgent_reply_ends_the_wait_for_the_rest(wire, delay):
    def serve(channel):
        while (message := channel.wait()) >= 0:
            time.sleep(delay)
            channel.reply(message, True)

    parent = wire(2, 0, serve)
    parent.post((1,), 5)
    assert parent.wait(2, [], FOREVER_MS) == [(1, 5)]


def test_a_workers_clock_runs_from_the_first_wait_for_a_request_until_the_reply(wire):
    may_reply, has_replied = threading.Semaphore(0), threading.Semaphore(0)

    def serve(channel):
        while channel.wait() >= 0:
            may_reply.acquire()
            channel.reply(0, False)
            has_replied.release()

    parent = wire(1, 0, serve)
    for _ in range(2):
        parent.post((0,), 0)
        assert parent.pending() == {0: 0}
        started = time.perf_counter()
        parent.wait(1, [], 20)
        assert 0.02 <= parent.pending()[0] <= time.perf_counter() - started + 0.01
        may_reply.release()
        has_replied.acquire()
        assert parent.pending() == {0: 0}
        parent.wait(1, [], FOREVER_MS)


def test_a_worker_outside_the_block_is_refused(wire):
    parent = wire(1, 0, echo)
    for call in (
        lambda: parent.post((1,), 0),
        lambda: parent.post((-1,), 0),
        lambda: parent.forget(1),
    ):
        with pytest.raises(IndexError):
            call()
