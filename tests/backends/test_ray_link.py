"""The connection that carries a Ray worker's steps. These tests use the loopback, and no Ray."""

import contextlib
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import CHALLENGE, WELCOME

import pytest

from vecenv.backends.ray import handshake
from vecenv.backends.ray.handshake import Address, Listener, connect
from vecenv.backends.ray.link import ParentEnd


def framed(message):
    return struct.pack("!i", len(message)) + message


GARBAGE = [
    b"GET / HTTP/1.1\r\n\r\n",
    framed(b"neither a challenge nor a proof"),
    struct.pack("!iQ", -1, 1 << 60),  # the length of a huge message
]


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(1024):
            received += more
    return received


@pytest.fixture
def stack(monkeypatch):
    """No proof times out here, so a test that waited for a stranger would never end."""
    monkeypatch.setattr(handshake, "_PROOF_SECONDS", 1000)
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def listener(stack):
    return stack.enter_context(contextlib.closing(Listener("127.0.0.1")))


@pytest.fixture
def stranger(stack, listener):
    return lambda: stack.enter_context(socket.create_connection(listener.address[:2]))


def test_silent_strangers_hold_up_nobody_and_only_a_few_are_kept(stack, listener, stranger):
    silent = [stranger() for _ in range(handshake._MOST_UNPROVED + 10)]
    for oldest in silent[:10]:
        read_until_closed(oldest)
    parent = stack.enter_context(connect(listener.address))
    stack.enter_context(listener.accept()).sendall(b"x")
    assert parent.recv(1) == b"x"
    assert not any(listener.address.secret in read_until_closed(x) for x in silent)


def test_a_worker_hangs_up_on_garbage_and_on_a_wrong_secret(stack, listener, stranger):
    for garbage in GARBAGE:
        (connection := stranger()).sendall(garbage)
        assert WELCOME not in read_until_closed(connection)
    with pytest.raises(ConnectionError):
        connect(listener.address._replace(secret=b"wrong"))
    assert listener.proved.empty()
    parent = stack.enter_context(connect(listener.address))
    assert stack.enter_context(listener.accept()).getpeername() == parent.getsockname()


WELCOMES_ANYONE = framed(CHALLENGE + bytes(20)) + framed(WELCOME) + framed(bytes(16))


@pytest.mark.parametrize("answer", [*GARBAGE, WELCOMES_ANYONE, b""])
def test_the_parent_refuses_a_server_that_lacks_the_secret_and_does_not_tell_it(
    stack, monkeypatch, answer
):
    if not answer:
        monkeypatch.setattr(handshake, "_PROOF_SECONDS", 0.05)
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    address = Address(*server.getsockname(), b"the secret of this worker")
    attempt = stack.enter_context(ThreadPoolExecutor()).submit(ParentEnd, address)
    with server.accept()[0] as connection:
        connection.sendall(answer)
        assert address.secret not in read_until_closed(connection)
    assert isinstance(attempt.exception(), OSError)


@pytest.fixture
def ends(stack, listener):
    parent = stack.enter_context(contextlib.closing(ParentEnd(listener.address)))
    return parent, stack.enter_context(listener.accept())


def reply_to(parent):
    while not (reply := parent.receive()):
        select.select([parent.socket], [], [], 0.01)
    return reply


@pytest.mark.parametrize("lengths", [(1 << 60, 0), (0, 1 << 60), (-1, 1), (8, -8)])
def test_a_reply_of_an_impossible_length_is_an_error(ends, lengths):
    parent, worker = ends
    worker.sendall(struct.pack("<qq", *lengths))
    with pytest.raises(ConnectionError, match="announced a reply of"):
        reply_to(parent)


def test_memory_is_taken_only_for_the_bytes_that_arrive(ends):
    parent, worker = ends
    worker.sendall(struct.pack("<qq", 1 << 28, 0))
    worker.close()
    with pytest.raises(ConnectionError, match="closed the connection"):
        reply_to(parent)
    assert len(parent.inbox) < 1 << 20


def test_a_large_reply_arrives_whole(ends):
    parent, worker = ends
    rows = bytes(range(251)) * 10_000
    whole = struct.pack("<qq", 2, len(rows)) + b"hi" + rows
    threading.Thread(target=worker.sendall, args=[whole], daemon=True).start()
    assert tuple(map(bytes, reply_to(parent))) == (b"hi", rows)
