"""Lost wake-ups. With little or no spinning, nearly every wait races with its waker."""

import os
import random
import threading
import time

import pytest

from vecenv import _C
from vecenv.backends.process.files import anonymous_file

PATIENCE_MS = 20_000


@pytest.fixture
def wire():
    """A hub and its spokes, on threads: they wait with the GIL released, so the races are real."""
    descriptors, threads, hubs = [], [], []

    def connect(count, spin_ns, serve):
        pipes = [os.pipe2(os.O_NONBLOCK) for _ in range(count + 1)]
        fd = anonymous_file("test")
        descriptors.extend([fd, *(end for pipe in pipes for end in pipe)])
        os.ftruncate(fd, _C.control_bytes(count))
        control = _C.map_file(fd)
        hubs.append(
            _C.Hub(control, pipes[-1][0], tuple(p[1] for p in pipes[:-1]), spin_ns, 2, count > 1)
        )
        for index in range(count):
            spoke = _C.Spoke(control, index, pipes[index][0], pipes[-1][1], spin_ns, 2, count > 1)
            threads.append(threading.Thread(target=serve, args=(spoke,), daemon=True))
            threads[-1].start()
        return hubs[-1]

    yield connect
    for hub in hubs:
        hub.stop()
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()
    for fd in descriptors:
        os.close(fd)


def echo(spoke):
    while (mail := spoke.wait()) >= 0:
        spoke.reply(mail, False)


@pytest.mark.parametrize(("count", "spin_ns"), [(1, 0), (1, 5_000), (3, 0), (4, 20_000)])
def test_no_wake_up_is_lost_and_no_reply_repeated(wire, count, spin_ns):
    hub, rng = wire(count, spin_ns, echo), random.Random(0)
    idle, asked = list(range(count)), {}
    for number in range(1, 8_000):
        hub.post(tuple(idle), number)
        asked |= dict.fromkeys(idle, number)
        idle, need, started = [], rng.randint(1, count), time.monotonic()
        mail = hub.wait(need, idle, PATIENCE_MS)
        # A lost wake-up shows as a wait that runs out.
        assert len(idle) >= need
        assert time.monotonic() - started < PATIENCE_MS / 2000
        assert mail == [(worker, asked.pop(worker)) for worker in idle]


def test_the_signalling_holds_between_processes_that_never_spin(start, monkeypatch):
    monkeypatch.setattr("vecenv.backends.process.backend._SPIN_NS", 0)
    monkeypatch.setattr("vecenv.backends.process.backend._LOOK_MS", PATIENCE_MS)
    envs = start("tests.envs:Counter", 3, num_workers=3, batch_size=2)
    envs.reset(seed=0)
    for _ in range(10_000):
        started = time.monotonic()
        envs.step([0, 0])
        assert time.monotonic() - started < PATIENCE_MS / 2000
    assert sum(envs.get_attr("steps")) == 20_000


def test_an_urgent_reply_ends_the_wait_for_the_rest(wire):
    def serve(spoke):
        while (mail := spoke.wait()) >= 0:
            time.sleep(0.05)
            spoke.reply(mail, True)

    hub, ready, started = wire(2, 0, serve), [], time.monotonic()
    hub.post((1,), 5)
    assert hub.wait(2, ready, PATIENCE_MS) == [(1, 5)]
    assert time.monotonic() - started < PATIENCE_MS / 2000


def test_a_worker_outside_the_block_is_refused(wire):
    hub = wire(1, 0, echo)
    for call in (lambda: hub.post((1,), 0), lambda: hub.post((-1,), 0), lambda: hub.forget(1)):
        with pytest.raises(IndexError):
            call()
