"""Opens a TCP connection whose two ends have each proved that they know a secret.

The proof is the challenge of `multiprocessing.connection`, so the secret itself is never sent.
That module's `Listener` and `Client` would wait for ever on a peer that says nothing.
"""

import contextlib
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

_CONNECT_SECONDS = 1.0
_PROOF_SECONDS = 10.0  # longer, since a proof needs the other process to run, and it may be busy
_MOST_UNPROVED = 64  # each takes a thread and two descriptors


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


def connect(address: Address) -> socket.socket:
    """Raises OSError unless the `Listener` with this address answers in time."""
    connection = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
    deadline = threading.Timer(_PROOF_SECONDS, _shut_down, [connection])
    try:
        deadline.start()
        _authenticate(connection, address.secret, answer_challenge, deliver_challenge)
    except BaseException:
        hang_up(connection)
        raise
    finally:
        deadline.cancel()
    return connection


class Listener:
    """Listens on a free port for one peer that knows its secret.

    Each connection is challenged in a thread of its own, so a silent one holds up no other.
    """

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.socket = socket.create_server((host, 0), family=family)
        self.socket.setblocking(True)
        self.address = Address(host, self.socket.getsockname()[1], secrets.token_bytes(32))
        self.proved: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        self.unproved: list[socket.socket] = []  # oldest first
        self.closed = False
        self.lock = threading.Lock()  # for `unproved` and `closed`
        threading.Thread(target=self._listen, name="vecenv listener", daemon=True).start()

    def accept(self) -> socket.socket:
        """The peer's connection, once its `connect` has returned. This closes the listener."""
        try:
            return self.proved.get(timeout=_PROOF_SECONDS)
        except queue.Empty:
            raise TimeoutError("no connection has proved the secret") from None
        finally:
            self.close()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for connection in self.unproved:
                _shut_down(connection)
        hang_up(self.socket)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):  # which is how `close` ends this thread
            while True:
                with contextlib.suppress(ConnectionError):  # a peer left before it was accepted
                    self._start_challenge(self.socket.accept()[0])

    def _start_challenge(self, connection: socket.socket) -> None:
        with self.lock:
            if self.closed:
                connection.close()
                return
            self.unproved.append(connection)
            for oldest in self.unproved[:-_MOST_UNPROVED]:
                _shut_down(oldest)
        threading.Thread(target=self._challenge, args=[connection], daemon=True).start()

    def _challenge(self, connection: socket.socket) -> None:
        try:
            _authenticate(connection, self.address.secret, deliver_challenge, answer_challenge)
        except OSError:
            with self.lock, connection:
                self.unproved.remove(connection)
        else:
            with self.lock:
                self.unproved.remove(connection)
            self.proved.put(connection)


def _authenticate(
    connection: socket.socket, secret: bytes, *steps: Callable[[Connection, bytes], None]
) -> None:
    """Each step reads at most 256 bytes at a time, and unpickles nothing."""
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with Connection(os.dup(connection.fileno())) as messages:
        try:
            for step in steps:
                step(messages, secret)
        # Python 3.11 checks the form of a challenge with an `assert`.
        except (AuthenticationError, AssertionError, EOFError, ValueError) as error:
            raise ConnectionError("the other end did not prove the secret") from error


def _shut_down(connection: socket.socket) -> None:
    """Unlike `close`, this wakes a thread that waits on it, and also ends a forked child's copy."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def hang_up(connection: socket.socket) -> None:
    _shut_down(connection)
    connection.close()
