"""A long run through a pool with random delays, then one whose workers are killed again and again.

Every row of every batch is checked.

    python -m bench.soak
"""

import argparse
import os
import random
import signal
import time
import warnings
from typing import Any

import gymnasium
import numpy as np
import psutil

import vecenv

EPISODE = 97
MAX_GROWTH_MB = 2.0


class Counter(gymnasium.Env):
    """Observes (its number, its steps so far, its last action), and now and then stalls."""

    observation_space = gymnasium.spaces.Box(0, 2**62, (3,), np.int64)
    action_space = gymnasium.spaces.Discrete(1000)

    def __init__(self, number: int) -> None:
        self.number, self.steps, self.pid = number, 0, os.getpid()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        return np.array([self.number, self.steps, 0]), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        if random.random() < 2e-4:
            time.sleep(random.random() * 0.005)  # some outlast the spin, so both waits are used
        self.steps += 1
        ended = self.steps % EPISODE == 0
        info = {"number": self.number} if ended else {}
        return np.array([self.number, self.steps, action]), float(action), ended, False, info


class Ledger:
    """Drives a pool, and knows what each row must say next."""

    def __init__(self, num_envs: int, num_workers: int, **kwargs: Any) -> None:
        self.envs = vecenv.make(
            Counter,
            num_envs,
            num_workers=num_workers,
            batch_size=2 * num_envs // num_workers,
            env_kwargs=[{"number": number} for number in range(num_envs)],
            **kwargs,
        )
        self.expected = np.zeros((num_envs, 3), np.int64)
        self.expected[:, 0] = np.arange(num_envs)
        self.rng = np.random.default_rng(0)
        self.steps = self.restarted_rows = 0
        self.batch = self.envs.reset(seed=0)

    def step(self) -> None:
        ids = self.batch.ids
        self.expected[ids, 1] += 1
        self.expected[ids, 2] = actions = self.rng.integers(1000, size=len(ids))
        self.batch = batch = self.envs.step(actions)
        self.steps += len(ids)
        if batch.restarted.any():
            lost = batch.ids[batch.restarted]
            require(
                (batch.final_obs[batch.restarted, 1] == self.expected[lost, 1] - 1).all(), batch
            )
            self.expected[lost, 1:] = 0
            self.restarted_rows += len(lost)
        expected = self.expected[batch.ids]
        ended = (expected[:, 1] % EPISODE == 0) & (expected[:, 1] > 0)
        infos = {at: {"number": batch.ids[at]} for at in np.flatnonzero(ended).tolist()}
        require(
            np.array_equal(np.where(ended[:, None], batch.final_obs, batch.obs), expected), batch
        )
        require(np.array_equal(batch.rewards, expected[:, 2]), batch)
        require(np.array_equal(batch.terminated, ended) and batch.final_infos == infos, batch)
        require(np.array_equal(batch.truncated, batch.restarted), batch)


def require(condition: Any, evidence: object) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {evidence}")


def memory_mb() -> float:
    """Resident memory. The proportional size would move whenever other programs start or end."""
    me = psutil.Process()
    return sum(p.memory_info().rss for p in [me, *me.children()]) / 2**20


def long_run(steps: int) -> None:
    ledger, memory, started = Ledger(1024, 8), [], time.perf_counter()
    with ledger.envs as envs:
        for tenth in range(1, 11):
            while ledger.steps < steps * tenth // 10:
                ledger.step()
            memory.append(memory_mb())
        require(sum(envs.get_attr("steps")) == ledger.steps, "the envs counted other steps")
    print(
        f"{ledger.steps:,} steps in {time.perf_counter() - started:.0f} s, none lost, repeated or "
        f"misrouted; memory {memory[0]:.1f} MB after a tenth, {memory[-1]:.1f} MB at the end"
    )
    require(max(memory) - memory[0] < MAX_GROWTH_MB, f"memory grew: {memory}")


def killing_run(kills: int) -> None:
    warnings.filterwarnings("ignore", ".*replacing it")
    me = psutil.Process()
    descriptors, ledger, seen = me.num_fds(), Ledger(16, 4, max_restarts=kills), set()
    with ledger.envs as envs:
        for kill in range(1, kills + 1):
            pids = envs.get_attr("pid")
            seen.update(pids)
            for _ in range(random.randrange(1, 50)):
                ledger.step()
            os.kill(random.choice(pids), signal.SIGKILL)  # stepping or idle, as chance has it
            while ledger.restarted_rows < kill * envs.agents_per_worker:
                ledger.step()
        seen.update(envs.get_attr("pid"))
    left = [pid for pid in seen if psutil.pid_exists(pid)] + me.children(recursive=True)
    print(
        f"{kills} kills and restarts over {ledger.steps:,} steps; "
        f"{len(left)} of {len(seen)} processes left"
    )
    require(not left and me.num_fds() == descriptors, "processes or descriptors are left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000_000)
    parser.add_argument("--kills", type=int, default=100)
    args = parser.parse_args()
    long_run(args.steps)
    killing_run(args.kills)


if __name__ == "__main__":
    main()
