"""Runs each worker as an actor on a Ray cluster. The block here is a copy of their slices."""

import contextlib
import math
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from vecenv.backends.protocol import Command, DeadWorker, Message, Settings
from vecenv.backends.ray import cluster
from vecenv.backends.ray.actor import unpack_rows
from vecenv.backends.remote import (
    GRACE_SECONDS,
    STARTUP_SECONDS,
    RemoteBackend,
    decode,
    import_path,
    warn_unclosed,
    worker_name,
)
from vecenv.errors import WorkerError, WorkerTimeoutError
from vecenv.rows.block import Block, Rows, block_bytes
from vecenv.rows.spec import SpaceSpec

_POLL_SECONDS = 0.05
_ACTOR_START_SECONDS = 30.0


def _actor_class() -> Any:
    """Local, so that it travels by value and can set sys.path before vecenv is imported."""

    class Actor:
        def __init__(self, path: list[str], index: int, settings: bytes) -> None:
            import sys

            sys.path[:0] = [entry for entry in path if entry not in sys.path]
            from vecenv.backends.ray.actor import Host

            self.host = Host(index, settings)

        def do(self, method: str, *args: Any) -> Any:
            return getattr(self.host, method)(*args)

    # It reserves no CPU, or more workers than the cluster has free would wait for ever. But it
    # asks for a little memory, since Ray places at random an actor that asks for nothing.
    options: dict[str, Any] = {"num_cpus": 0, "memory": 1024, "enable_task_events": False}
    return ray.remote(**options)(Actor)


@dataclass
class _Request:
    worker: int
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
        self.requests: dict[Any, _Request] = {}  # by Ray's reference, oldest first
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
        for worker in workers:
            self._post(worker, "step", self.rows[worker].actions.tobytes())

    def request(self, worker: int, commands: Sequence[Command]) -> None:
        rows = self.rows[worker] if self.rows else None
        cleared = rows and not (rows.rewards.any() or (rows.terminated | rows.truncated).any())
        self._post(worker, "run", pickle.dumps(commands), bool(cleared))

    def _post(self, worker: int, *message: Any) -> None:
        cluster.require_connected()
        allowance = 0.0
        if worker in self.starting:
            self.starting.remove(worker)
            allowance = _ACTOR_START_SECONDS + STARTUP_SECONDS * self.settings.plan.envs_per_worker
        self.requests[self.actors[worker].do.remote(*message)] = _Request(worker, allowance)

    def wait(self, need: int, ready: list[int]) -> Sequence[tuple[int, Message]]:
        references, started = list(self.requests), time.monotonic()
        if not references:
            return ()
        cluster.require_connected()
        done: list[Any] = []
        if need:
            done, references = ray.wait(references, num_returns=need, timeout=_POLL_SECONDS)
        if references:
            done += ray.wait(references, num_returns=len(references), timeout=0)[0]
        messages = [item for reference in done for item in self._collect(reference, ready)]
        if self.timeout is not None:
            self.pauses.note(now := time.monotonic())
            for reference, request in list(self.requests.items()):
                request.since = request.since or started
                waited = now - request.since - self.pauses.since(request.since)
                if waited > self.timeout + request.allowance:
                    reason = f"timed out, with timeout={self.timeout:g}"
                    messages.append(self._remove_dead(reference, WorkerTimeoutError, reason))
        return messages

    def _collect(self, reference: Any, ready: list[int]) -> list[tuple[int, Message]]:
        try:
            data, rows = ray.get(reference)
        except ray.exceptions.RayError as error:
            return [self._remove_dead(reference, WorkerError, f"was lost. Ray says: {error}")]
        worker = self.requests.pop(reference).worker
        if rows is not None:
            unpack_rows(rows, self.rows[worker])
        ready.append(worker)
        return [] if data is None else [(worker, decode(data, worker))]

    def _remove_dead(
        self, reference: Any, kind: type[WorkerError], reason: str
    ) -> tuple[int, Message]:
        worker, plan = self.requests.pop(reference).worker, self.settings.plan
        ray.kill(self.actors.pop(worker))
        envs, node = plan.envs_of(worker), self.places.pop(worker)
        message = f"{worker_name(plan, worker)} on the node {node.address} {reason}"
        return worker, DeadWorker(kind(message, envs[0] if len(envs) == 1 else None))

    def pending(self) -> int:
        return len(self.requests)

    def replace(self, worker: int) -> None:
        self._start(worker, cluster.nodes())

    def _start(self, worker: int, nodes: list[cluster.Node]) -> None:
        node = self.places[worker] = cluster.least_loaded(nodes, list(self.places.values()))
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=True)
        self.actors[worker] = self.actor_class.options(scheduling_strategy=strategy).remote(
            self.path, worker, pickle.dumps(self.settings)
        )
        self.starting.add(worker)

    def close(self) -> None:
        actors, self.actors, self.requests, self.rows = self.actors, {}, {}, []
        with contextlib.closing(self.connection):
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
        deadline = time.monotonic() + sum(GRACE_SECONDS)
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
