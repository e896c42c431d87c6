"""Runs the workers in the calling process, one after another, when their results are wanted."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from vecenv.backends.protocol import Failure, Mail, Order, Settings
from vecenv.backends.worker import Worker
from vecenv.rows.block import Buffers, block_bytes
from vecenv.rows.spec import Contract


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
        self.queue: deque[tuple[int, Callable[[], Mail | None]]] = deque()

    def build_order(self, factories: Sequence[Callable[[], Any]]) -> Order:
        return Order("build", (factories,))

    def allocate(self, contract: Contract) -> Buffers:
        self.block = np.zeros(block_bytes(contract, self.settings.plan), np.uint8)
        return Buffers(self.block, contract, self.settings.plan)

    def freeze(self, order: Order) -> Order:
        return order

    def step(self, workers: tuple[int, ...]) -> None:
        for worker in workers:
            self.queue.append(self.steps[worker])

    def request(self, worker: int, orders: Sequence[Order]) -> None:
        self.queue.append((worker, partial(self.workers[worker].run, orders)))

    def wait(self, need: int, ready: list[int]) -> Sequence[tuple[int, Mail]]:
        delivered = []
        for _ in range(need):
            worker, job = self.queue.popleft()
            mail = job()
            ready.append(worker)
            if mail is not None:
                delivered.append((worker, mail))
                if type(mail) is Failure:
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
