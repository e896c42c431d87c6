"""A TCP connection from the parent to an actor, which carries its steps.

A call through Ray costs about a millisecond, and a result past 100 kB goes through the object store
of each node. Ray still starts and watches the actor, and carries every other request.

Both ends first prove a secret that the parent got through Ray (handshake.py). Then the parent sends
STEP and the actions, or PAUSE to free the actor for Ray's calls. A reply is the lengths of its
message and rows, and then those.
"""

import contextlib
import socket
import struct
from collections.abc import Callable

from vecenv.backends.ray.handshake import Address, Listener, connect, hang_up
from vecenv.machine import usable_memory

_STEP, _PAUSE = b"s", b"p"
_LENGTHS = struct.Struct("<QQ")

# Its message, and its rows; each empty if there is nothing to send.
Reply = tuple[bytes | memoryview, bytes | memoryview]


class ActorEnd:
    def __init__(self, host: str) -> None:
        self.listener = Listener(host)
        self.connection: socket.socket | None = None

    def serve(self, action_bytes: int, step: Callable[[bytes], Reply]) -> None:
        """Until the parent pauses or hangs up."""
        connection = self.connection = self.connection or self.listener.accept()
        with connection.makefile("rb") as requests:
            while requests.read(1) == _STEP:
                if len(actions := requests.read(action_bytes)) < action_bytes:
                    return
                message, rows = step(actions)
                _send_all(connection, _LENGTHS.pack(len(message), len(rows)) + message, rows)


def _send_all(connection: socket.socket, head: bytes, body: bytes | memoryview) -> None:
    """In one packet if they are small, and with no copy if they are large."""
    sent = connection.sendmsg([head, body])
    if sent < len(head) + len(body):
        connection.sendall(head[sent:])
        connection.sendall(memoryview(body)[max(0, sent - len(head)) :])


class ParentEnd:
    """Once connected it never blocks, so a lost node cannot hang it, and Ctrl-C loses no byte."""

    def __init__(self, address: Address) -> None:
        self.socket = connect(address)
        self.socket.setblocking(False)
        self.request, self.inbox = memoryview(b""), memoryview(bytearray(1 << 16))
        self.most_bytes = usable_memory()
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
                self._make_room(size)
            _move(self.socket.recv_into, self.inbox, self.received)
            if self.received[-1:] == [0]:
                raise ConnectionError("it closed the connection")
            if sum(self.received) < (size := self._reply_bytes()):
                return None
        middle = _LENGTHS.size + _LENGTHS.unpack_from(self.inbox)[0]
        return self.inbox[_LENGTHS.size : middle], self.inbox[middle:size]

    def _make_room(self, size: int) -> None:
        """The inbox grows with the bytes that arrive, so a false length allocates nothing."""
        if size > self.most_bytes:
            raise ConnectionError(f"it announced a reply of {size:,} bytes, which cannot be held")
        if sum(self.received) == len(self.inbox):
            self.inbox = memoryview(bytearray(self.inbox) + bytes(len(self.inbox)))

    def _reply_bytes(self) -> int:
        known = sum(self.received) >= _LENGTHS.size
        return _LENGTHS.size + (sum(_LENGTHS.unpack_from(self.inbox)) if known else 0)

    def close(self) -> None:
        hang_up(self.socket)


def _move(call: Callable[[memoryview], int], buffer: memoryview, counts: list[int]) -> None:
    """Unlike `append`, `extend` notes the count before Python can run a signal's handler."""
    with contextlib.suppress(BlockingIOError):
        counts.extend(map(call, [buffer[sum(counts) :]]))
