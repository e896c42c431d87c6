"""A TCP connection from the parent to an actor, which carries its steps.

A call through Ray costs about a millisecond, and a result past 100 kB goes through the object store
of each node. Ray still starts and watches the actor, and carries every other request.

The parent first sends a token that it got through Ray. Then it sends STEP and the actions, or PAUSE
to free the actor for Ray's calls. A reply is the lengths of its message and rows, and then those.
"""

import contextlib
import hmac
import secrets
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

_STEP, _PAUSE = b"s", b"p"
_LENGTHS = struct.Struct("<qq")
_TOKEN_BYTES = 32
_CONNECT_SECONDS, _ACCEPT_SECONDS = 1.0, 10.0

# Its message, and its rows; each empty if there is nothing to send.
Reply = tuple[bytes | memoryview, bytes | memoryview]


class Address(NamedTuple):
    host: str
    port: int
    token: bytes


class ActorEnd:
    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = socket.create_server((host, 0), family=family)
        self.address = Address(
            host, self.listener.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES)
        )
        self.connection: socket.socket | None = None

    def serve(self, action_bytes: int, step: Callable[[bytes], Reply]) -> None:
        """Until the parent pauses or hangs up."""
        connection = self.connection = self.connection or self._accept()
        with connection.makefile("rb") as requests:
            while requests.read(1) == _STEP:
                if len(actions := requests.read(action_bytes)) < action_bytes:
                    return
                message, rows = step(actions)
                _send_all(connection, _LENGTHS.pack(len(message), len(rows)) + message, rows)

    def _accept(self) -> socket.socket:
        """The parent has connected already, but others may have too."""
        with self.listener:
            self.listener.settimeout(_ACCEPT_SECONDS)
            while True:
                connection, _ = self.listener.accept()
                connection.settimeout(_CONNECT_SECONDS)
                try:
                    token = connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL)
                except OSError:
                    token = b""
                if hmac.compare_digest(token, self.address.token):
                    connection.settimeout(None)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    return connection
                connection.close()


def _send_all(connection: socket.socket, head: bytes, body: bytes | memoryview) -> None:
    """In one packet if they are small, and with no copy if they are large."""
    sent = connection.sendmsg([head, body])
    if sent < len(head) + len(body):
        connection.sendall(head[sent:])
        connection.sendall(memoryview(body)[max(0, sent - len(head)) :])


class ParentEnd:
    """It never blocks, so a lost node cannot hang it, and Ctrl-C loses no byte."""

    def __init__(self, address: Address) -> None:
        self.socket = socket.create_connection(address[:2], _CONNECT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket.sendall(address.token)
        self.socket.setblocking(False)
        self.request, self.inbox = memoryview(b""), memoryview(bytearray(1 << 16))
        self.sent: list[int] = []  # the bytes that each call has moved
        self.received: list[int] = []

    @property
    def has_unsent(self) -> bool:
        return sum(self.sent) < len(self.request)

    def begin_step(self, actions: bytes) -> None:
        self.request, self.sent, self.received = memoryview(_STEP + actions), [], []

    def pause(self) -> None:
        self.socket.send(_PAUSE)

    def send(self) -> None:
        """As much of the request as fits."""
        _move(self.socket.send, self.request, self.sent)

    def receive(self) -> Reply | None:
        """The reply, once it is whole. It is good until the next step."""
        if sum(self.received) < (size := self._reply_bytes()):
            if size > len(self.inbox):
                self.inbox = memoryview(bytearray(self.inbox) + bytes(size + size // 4))
            _move(self.socket.recv_into, self.inbox, self.received)
            if self.received[-1:] == [0]:
                raise ConnectionError("it closed the connection")
            if sum(self.received) < (size := self._reply_bytes()):
                return None
        middle = _LENGTHS.size + _LENGTHS.unpack_from(self.inbox)[0]
        return self.inbox[_LENGTHS.size : middle], self.inbox[middle:size]

    def _reply_bytes(self) -> int:
        known = sum(self.received) >= _LENGTHS.size
        return _LENGTHS.size + (sum(_LENGTHS.unpack_from(self.inbox)) if known else 0)

    def close(self) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # even if a forked process holds a copy


def _move(call: Callable[[memoryview], int], buffer: memoryview, counts: list[int]) -> None:
    """Unlike `append`, `extend` notes the count before Python can run a signal's handler."""
    with contextlib.suppress(BlockingIOError):
        counts.extend(map(call, [buffer[sum(counts) :]]))
