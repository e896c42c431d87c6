"""Runs each worker as an actor on a Ray cluster. The block here is a copy of their slices."""

import contextlib
import math
import os
import pickle
import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from vecenv.backends.protocol import Command, DeadWorker, Message, Settings
from vecenv.backends.ray import cluster
from vecenv.backends.ray.handshake import Address
from vecenv.backends.ray.link import ParentEnd, Reply
from vecenv.backends.ray.packing import unpack_rows
from vecenv.backends.remote import (
    FINISH_SECONDS,
    SIGNAL_SECONDS,
    STARTUP_SECONDS,
    RemoteBackend,
    decode,
    import_path,
    warn_unclosed,
    worker_name,
)
from vecenv.backends.signals import signals_deferred
from vecenv.errors import WorkerError, WorkerTimeoutError
from vecenv.rows.block import Block, Rows, block_bytes
from vecenv.rows.spec import SpaceSpec

_POLL_SECONDS = 0.05
_MIXED_POLL_SECONDS = 0.001  # while some replies will come through Ray, and some through links
_ACTOR_START_SECONDS = 30.0
_RAY_NOTICES_SECONDS = 1.0  # after a link has closed, for Ray to learn why

_Messages = list[tuple[int, Message]]


def _actor_class() -> Any:
    """Local, so that it travels by value and can set sys.path before vecenv is imported."""

    class Actor:
        def __init__(self, path: list[str], index: int, settings: bytes, linked: bool) -> None:
            import sys

            sys.path[:0] = [entry for entry in path if entry not in sys.path]
            from vecenv.backends.ray.actor import Host

            self.host = Host(index, settings, ray.util.get_node_ip_address() if linked else None)

        def do(self, method: str, *args: Any) -> Any:
            return getattr(self.host, method)(*args)

    # It reserves no CPU, or more workers than the cluster has free would wait for ever. But it
    # asks for a little memory, since Ray places at random an actor that asks for nothing.
    options: dict[str, Any] = {"num_cpus": 0, "memory": 1024, "enable_task_events": False}
    return ray.remote(**options)(Actor)


def _lost(error: Exception) -> str:
    return f"was lost. Ray says: {error}"


@dataclass
class _Request:
    reference: Any  # Ray's; None for a step that a link carries
    allowance: float  # seconds on top of `timeout`
    since: float | None = None  # when the parent first waited for it


class Ray(RemoteBackend):
    def __init__(self, settings_for: Callable[[int], Settings], timeout: float | None) -> None:
        """`settings_for` takes the number of cores, which only the cluster knows."""
        super().__init__(timeout, same_machine=False)
        self.path = import_path()
        self.actors: dict[int, Any] = {}
        self.places: dict[int, cluster.Node] = {}
        self.starting: set[int] = set()
        self.requests: dict[int, _Request] = {}  # by worker, oldest first
        # The next three are by worker. A worker that has no link steps through Ray.
        self.addresses: dict[int, Any] = {}  # Ray's reference to each that is yet to be tried
        self.links: dict[int, ParentEnd] = {}
        self.serving: dict[int, Any] = {}  # Ray's reference to the call that serves the link
        self.unreachable: set[str] = set()  # hosts to which a link has failed
        self.next_poll = 0.0
        self.rows: list[Rows] = []
        self.connection = cluster.Connection()
        try:
            nodes = cluster.nodes()
            self.settings = settings_for(math.ceil(sum(node.cpus for node in nodes)))
            self.actor_class = _actor_class()
            for worker in range(self.settings.plan.num_workers):
                self._start(worker, nodes)
        except BaseException:
            self.close()
            raise

    def allocate(self, spec: SpaceSpec) -> Block:
        plan = self.settings.plan
        block = Block(np.zeros(block_bytes(spec, plan), np.uint8), spec, plan)
        self.rows = [block.rows_of(worker) for worker in range(plan.num_workers)]
        return block

    def step(self, workers: tuple[int, ...]) -> None:
        cluster.require_connected()
        for worker in workers:
            actions = self.rows[worker].actions.tobytes()
            if worker in self.addresses:
                self._connect(worker)
            if (link := self.links.get(worker)) is None:
                self._post(worker, "step", actions)
                continue
            if worker not in self.serving:
                with signals_deferred():
                    self.serving[worker] = self.actors[worker].do.remote("serve")
            link.begin_step(actions)
            self.requests[worker] = _Request(None, 0.0)
            with contextlib.suppress(OSError):  # `wait` gets the same error, and reports it
                link.send()

    def _connect(self, worker: int) -> None:
        """Try to open a link. The address has arrived, as the actor has answered a later call."""
        address: Address | None = None
        with contextlib.suppress(ray.exceptions.RayError):
            address = ray.get(self.addresses.pop(worker), timeout=1)
        if address and address.host not in self.unreachable:
            try:
                self.links[worker] = ParentEnd(address)
            except OSError:
                self.unreachable.add(address.host)

    def request(self, worker: int, commands: Sequence[Command]) -> None:
        rows = self.rows[worker] if self.rows else None
        cleared = rows and not (rows.rewards.any() or (rows.terminated | rows.truncated).any())
        if worker in self.serving:
            with signals_deferred(), contextlib.suppress(OSError):
                del self.serving[worker]
                self.links[worker].pause()
        self._post(worker, "run", pickle.dumps(commands), bool(cleared))

    def _post(self, worker: int, *message: Any) -> None:
        cluster.require_connected()
        allowance = 0.0
        if worker in self.starting:
            self.starting.remove(worker)
            allowance = _ACTOR_START_SECONDS + STARTUP_SECONDS * self.settings.plan.envs_per_worker
        self.requests[worker] = _Request(self.actors[worker].do.remote(*message), allowance)

    def wait(self, need: int, ready: list[int]) -> Sequence[tuple[int, Message]]:
        if not self.requests:
            return ()
        cluster.require_connected()
        started = time.monotonic()
        messages: _Messages = []
        calls = {x.reference: worker for worker, x in self.requests.items() if x.reference}
        if len(calls) < len(self.requests):
            seconds = _MIXED_POLL_SECONDS if calls else _POLL_SECONDS
            self._wait_for_links(seconds if need else 0, ready, messages)
            need = 0
        if calls:
            self._wait_for_calls(calls, need, ready, messages)
        if (now := time.monotonic()) > self.next_poll:
            self.next_poll = now + _POLL_SECONDS
            messages += self._lost_links()
        if self.timeout is not None:
            self.pauses.note(now)
            for worker, request in list(self.requests.items()):
                request.since = request.since or started
                waited = now - request.since - self.pauses.since(request.since)
                if waited > self.timeout + request.allowance:
                    reason = f"timed out, with timeout={self.timeout:g}"
                    messages.append(self._remove_dead(worker, WorkerTimeoutError, reason))
        return messages

    def _wait_for_links(self, seconds: float, ready: list[int], messages: _Messages) -> None:
        poll, workers = select.poll(), {}
        for worker, request in self.requests.items():
            if not request.reference:
                link = self.links[worker]
                poll.register(link.socket, select.POLLOUT if link.has_unsent else select.POLLIN)
                workers[link.socket.fileno()] = worker
        # With no event all are looked at, as Ctrl-C may have come just after a reply's last byte.
        for fd in [fd for fd, _ in poll.poll(1000 * seconds)] or list(workers):
            link = self.links[worker := workers[fd]]
            try:
                if link.has_unsent:
                    link.send()
                elif reply := link.receive():
                    self._deliver(worker, reply, ready, messages)
            except OSError as error:
                reason = self._why_lost(worker, _RAY_NOTICES_SECONDS) or f"was lost: {error}"
                messages.append(self._remove_dead(worker, WorkerError, reason))

    def _lost_links(self) -> _Messages:
        """A node that is cut off closes no connection. Ray finds that out."""
        waiting = {self.serving[w]: w for w, x in self.requests.items() if not x.reference}
        ended = ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0] if waiting else []
        return [
            self._remove_dead(worker, WorkerError, self._why_lost(worker, 0) or "was disconnected")
            for worker in map(waiting.__getitem__, ended)
        ]

    def _why_lost(self, worker: int, seconds: float) -> str | None:
        try:
            if ray.wait([self.serving[worker]], timeout=seconds)[0]:
                ray.get(self.serving[worker])
        except ray.exceptions.RayError as error:
            return _lost(error)
        return None

    def _wait_for_calls(
        self, calls: dict[Any, int], need: int, ready: list[int], messages: _Messages
    ) -> None:
        references = list(calls)
        done: list[Any] = []
        if need:
            done, references = ray.wait(references, num_returns=need, timeout=_POLL_SECONDS)
        if references:
            done += ray.wait(references, num_returns=len(references), timeout=0)[0]
        for reference in done:
            try:
                self._deliver(calls[reference], ray.get(reference), ready, messages)
            except ray.exceptions.RayError as error:
                messages.append(self._remove_dead(calls[reference], WorkerError, _lost(error)))

    def _deliver(self, worker: int, reply: Reply, ready: list[int], messages: _Messages) -> None:
        message, rows = reply
        if rows:
            unpack_rows(rows, self.rows[worker])
        del self.requests[worker]
        ready.append(worker)
        if message:
            messages.append((worker, decode(bytes(message), worker)))

    def _remove_dead(
        self, worker: int, kind: type[WorkerError], reason: str
    ) -> tuple[int, Message]:
        del self.requests[worker]
        self._disconnect(worker)
        ray.kill(self.actors.pop(worker))
        plan = self.settings.plan
        envs, node = plan.envs_of(worker), self.places.pop(worker)
        message = f"{worker_name(plan, worker)} on the node {node.address} {reason}"
        return worker, DeadWorker(kind(message, envs[0] if len(envs) == 1 else None))

    def _disconnect(self, worker: int) -> None:
        self.serving.pop(worker, None)
        self.addresses.pop(worker, None)
        if link := self.links.pop(worker, None):
            link.close()

    def pending(self) -> int:
        return len(self.requests)

    def replace(self, worker: int) -> None:
        self._start(worker, cluster.nodes())

    def _start(self, worker: int, nodes: list[cluster.Node]) -> None:
        node = self.places[worker] = cluster.least_loaded(nodes, list(self.places.values()))
        # A link is not encrypted, so it must not carry what Ray has been told to encrypt.
        linked = os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true")
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=True)
        self.actors[worker] = self.actor_class.options(scheduling_strategy=strategy).remote(
            self.path, worker, pickle.dumps(self.settings), linked
        )
        self.addresses[worker] = self.actors[worker].do.remote("address")
        self.starting.add(worker)

    def close(self) -> None:
        actors, self.actors, self.requests, self.rows = self.actors, {}, {}, []
        with contextlib.closing(self.connection):
            for worker in actors:
                self._disconnect(worker)
            if actors and ray.is_initialized():
                try:
                    unclosed = self._close_envs(actors)
                finally:
                    for actor in actors.values():
                        ray.kill(actor)
                warn_unclosed(unclosed, self.settings.close_timeout)

    def _close_envs(self, actors: dict[int, Any]) -> list[int]:
        """One env of each actor at a time. Returns those that were not closed."""
        envs_of = self.settings.plan.envs_of
        unclosed: list[int] = []
        deadline = time.monotonic() + FINISH_SECONDS + SIGNAL_SECONDS
        # By Ray's reference: the worker, how many of its envs are open, and the deadline.
        waits = {
            actor.do.remote("count_open"): (worker, len(envs_of(worker)), deadline)
            for worker, actor in actors.items()
        }
        while waits:
            if done := ray.wait(list(waits), timeout=_POLL_SECONDS)[0]:
                (reference,) = done
                worker, *_ = waits.pop(reference)
                with contextlib.suppress(ray.exceptions.RayError):
                    if still_open := ray.get(reference):
                        deadline = time.monotonic() + self.settings.close_timeout
                        task = actors[worker].do.remote("close_next")
                        waits[task] = (worker, still_open, deadline)
            else:
                for reference, (worker, still_open, deadline) in list(waits.items()):
                    if time.monotonic() > deadline:
                        del waits[reference]
                        unclosed += envs_of(worker)[-still_open:]
        return sorted(unclosed)
