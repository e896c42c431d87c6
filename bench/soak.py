"""A long run through a pool with random delays, whose workers are killed again and again.

Every row of every batch is checked. Workers die while they step, reset, restart and close.

    python -m bench.soak
"""

import argparse
import collections
import os
import random
import signal
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil

import vecenv

EPISODE = 97
NUM_ENVS, NUM_WORKERS = 1024, 8
MAX_GROWTH_MB = 4.0
MOMENTS = ("step", "reset", "restart", "step", "close")


class Counter(gymnasium.Env):
    """Observes (its number, its steps so far, its last action), and now and then stalls."""

    observation_space = gymnasium.spaces.Box(0, 2**62, (3,), np.int64)
    action_space = gymnasium.spaces.Discrete(1000)

    def __init__(self, number: int = 0, close_seconds: float = 0) -> None:
        self.number, self.steps, self.close_seconds = number, 0, close_seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        if options:
            time.sleep(0.001)  # long enough to be killed in
        return np.array([self.number, self.steps, 0]), {"asked": self.number} if options else {}

    def step(self, action: Any) -> tuple[Any, ...]:
        if random.random() < 2e-5:
            time.sleep(random.random() * 0.005)  # some outlast the spin, so both waits are used
        self.steps += 1
        ended = self.steps % EPISODE == 0
        info = {"number": self.number} if ended else {}
        return np.array([self.number, self.steps, action]), float(action), ended, False, info

    def pid(self) -> int:
        return os.getpid()

    def close(self) -> None:
        time.sleep(self.close_seconds)


class Ledger:
    """Drives a pool, and knows what each row must say next."""

    def __init__(self, max_restarts: int) -> None:
        self.envs = vecenv.make(
            Counter,
            NUM_ENVS,
            num_workers=NUM_WORKERS,
            batch_size=2 * NUM_ENVS // NUM_WORKERS,
            env_kwargs=[{"number": number} for number in range(NUM_ENVS)],
            max_restarts=max_restarts,
        )
        self.expected = np.zeros((NUM_ENVS, 3), np.int64)
        self.expected[:, 0] = np.arange(NUM_ENVS)
        # Since its last batch, a row has been sent an action, or has been reset.
        self.acted, self.asked = np.zeros((2, NUM_ENVS), np.bool_)
        self.rng = np.random.default_rng(0)
        self.steps = self.restarted_rows = 0
        self.batch = self.envs.reset(seed=0)

    def send(self) -> None:
        ids = self.batch.ids
        self.expected[ids, 1] += 1
        self.expected[ids, 2] = actions = self.rng.integers(1000, size=len(ids))
        self.acted[ids] = True
        self.steps += len(ids)
        self.envs.send(actions)

    def start_reset(self) -> None:
        ids = np.flatnonzero(self.rng.random(NUM_ENVS) < 0.2)
        self.envs.async_reset(env_ids=ids, options={"asked": True})
        self.acted[ids], self.asked[ids], self.expected[ids, 2] = False, True, 0

    def receive(self) -> None:
        self.batch = batch = self.envs.recv()
        ids, lost = batch.ids, batch.restarted
        asked = self.asked[ids]
        require(np.array_equal(batch.truncated, lost & ~asked), batch)
        if lost.any():
            # The step in flight, if there was one, may or may not have been finished.
            cut = batch.truncated
            behind = self.expected[ids[cut], 1] - batch.final_obs[cut, 1]
            require(((behind == 0) | ((behind == 1) & self.acted[ids[cut]])).all(), batch)
            self.expected[ids[lost], 1:], self.acted[ids[lost]] = 0, False
            self.restarted_rows += int(lost.sum())
        expected, acted = self.expected[ids], self.acted[ids]
        ended = acted & (expected[:, 1] % EPISODE == 0)
        shown = np.where(ended[:, None], batch.final_obs, batch.obs)
        require(np.array_equal(shown, expected), batch)
        require(np.array_equal(batch.rewards, expected[:, 2] * acted), batch)
        require(np.array_equal(batch.terminated, ended), batch)
        for infos, key, rows in (
            (batch.final_infos, "number", ended),
            (batch.infos, "asked", asked),
        ):
            require(infos == {at: {key: ids[at]} for at in np.flatnonzero(rows).tolist()}, batch)
        self.expected[ids[ended], 2] = 0
        self.acted[ids] = self.asked[ids] = False

    def step(self) -> None:
        self.send()
        self.receive()

    def kill_during(self, moment: str) -> int:
        """Kill a worker, and play on until it is back. Returns how many processes were killed."""
        before, goal = workers(), self.restarted_rows + self.envs.agents_per_worker
        victim = random.choice(sorted(before))
        self.send()
        if moment == "reset":
            self.start_reset()
        time.sleep(random.random() * 0.002)
        os.kill(victim, signal.SIGKILL)
        self.receive()
        kills = 1
        while self.restarted_rows < goal:
            if moment == "restart" and kills == 1 and (new := workers() - before):
                time.sleep(random.random() * 0.1)  # importing, or building its envs
                os.kill(new.pop(), signal.SIGKILL)
                kills = 2
            self.step()
        self.envs.call("pid")  # so that no death is left to be found
        for _ in range(2 * NUM_WORKERS):
            self.step()
        return kills


def workers() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def kill_during_a_close() -> int:
    envs = vecenv.make(Counter, 4, num_workers=2, env_kwargs={"close_seconds": 0.02})
    envs.async_reset()
    pids = envs.call("pid")
    victim = psutil.Process(random.choice(pids))
    killer = threading.Timer(random.random() * 0.03, victim.kill)
    killer.start()
    envs.close()
    killer.join()
    require(not any(map(psutil.pid_exists, pids)), "a worker outlived its engine")
    return 1


def require(condition: Any, evidence: object) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {evidence}")


def memory_mb() -> float:
    """Resident memory. The proportional size would move whenever other programs start or end."""
    me = psutil.Process()
    return sum(p.memory_info().rss for p in [me, *me.children()]) / 2**20


def held() -> tuple[Any, ...]:
    me = psutil.Process()
    maps = [entry.path for entry in me.memory_maps(grouped=False) if "vecenv-" in entry.path]
    return (
        me.children(recursive=True),
        me.num_fds(),
        maps,
        sorted(Path("/dev/shm").glob("*vecenv*")),
    )


def soak(steps: int, kills: int) -> tuple[int, collections.Counter[str], list[float]]:
    """Returns the steps taken, the kills at each moment, and the memory after each tenth."""
    ledger, killed, memory = Ledger(kills + 1), collections.Counter[str](), []
    with ledger.envs as envs:
        for turn in range(1, 2**62):
            moment = MOMENTS[turn % len(MOMENTS)]
            if killed.total() < kills:
                count = kill_during_a_close() if moment == "close" else ledger.kill_during(moment)
                killed[moment] += count
            share = min(1, killed.total() / kills)
            while ledger.steps < share * steps:
                ledger.step()
            if share >= (len(memory) + 1) / 10:
                memory.append(memory_mb())
            if share == 1:
                break
        counted = np.array(envs.get_attr("steps"))
        require(np.array_equal(counted, ledger.expected[:, 1]), "the envs counted other steps")
    return ledger.steps, killed, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000_000)
    parser.add_argument("--kills", type=int, default=1000)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*replacing it")
    random.seed(0)
    before, started = held(), time.perf_counter()
    steps, killed, memory = soak(args.steps, args.kills)
    print(
        f"{steps:,} steps in {time.perf_counter() - started:.0f} s, none lost, repeated or "
        f"misrouted; {killed.total():,} workers killed, at {dict(killed)}; memory in MB: "
        + ", ".join(f"{size:.1f}" for size in memory)
    )
    require(max(memory) - memory[0] < MAX_GROWTH_MB, "memory grew")
    require(held() == before, f"processes, descriptors or memory are left: {held()}")
    print("no process, descriptor or shared memory is left")


if __name__ == "__main__":
    main()
