"""Runs the workers in the calling process, one after another, when their results are wanted."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from vecenv.adapters.arguments import own_copy
from vecenv.backends.protocol import Command, Failure, Message, Settings
from vecenv.backends.worker import Worker
from vecenv.rows.block import Block, block_bytes
from vecenv.rows.spec import SpaceSpec


class Serial:
    remote = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.block = np.empty(0, np.uint8)
        self.workers = [
            Worker(index, settings, lambda: self.block, np.zeros(1, np.int64))
            for index in range(settings.plan.num_workers)
        ]
        self.steps = [(worker.index, worker.step) for worker in self.workers]
        self.queue: deque[tuple[int, Callable[[], Message | None]]] = deque()

    def build_command(self, factories: Sequence[Callable[[], Any]]) -> Command:
        return Command("build", (factories,))

    def allocate(self, spec: SpaceSpec) -> Block:
        self.block = np.zeros(block_bytes(spec, self.settings.plan), np.uint8)
        return Block(self.block, spec, self.settings.plan)

    def serialize(self, command: Command, lasting: bool = False) -> Command:
        # Any other command runs before the caller gets to change its arguments.
        return Command("reset", own_copy(command.args)) if command.method == "reset" else command

    def step(self, workers: tuple[int, ...]) -> None:
        for worker in workers:
            self.queue.append(self.steps[worker])

    def request(self, worker: int, commands: Sequence[Command]) -> None:
        self.queue.append((worker, partial(self.workers[worker].run, commands)))

    def wait(self, need: int, ready: list[int]) -> Sequence[tuple[int, Message]]:
        delivered = []
        for _ in range(need):
            worker, job = self.queue.popleft()
            message = job()
            ready.append(worker)
            if message is not None:
                delivered.append((worker, message))
                if type(message) is Failure:
                    break
        return delivered

    def pending(self) -> int:
        return len(self.queue)

    def replace(self, worker: int) -> None:
        raise AssertionError("a serial worker cannot be lost")

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.queue.clear()
        self.workers, self.steps, self.block = [], [], np.empty(0, np.uint8)
