"""Each engine, set up to step a workload. A contender is opened in a process of its own.

Opening one gives a function that runs it for some seconds and returns its real env steps a second.
Every engine gets the same kind of ready-made random actions. It also gets its no-copy mode if it
has one, except in `default_settings`.
"""

import importlib.util
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from bench.workloads import Workload

Timer = Callable[[float], float]

OURS, LIMIT, ENVPOOL = "vecenv", "limit", "EnvPool"
DEFAULTS = "defaults"  # begins the setting of an engine that was given only its envs


class Contender(NamedTuple):
    family: str
    setting: str
    open: Callable[[], Timer]
    threads: int = 1  # for its maths libraries
    python: Path | None = None  # if not the one that runs the race


def timed(step: Callable[[], float]) -> Timer:
    """`step` makes one call of an engine and returns the env steps that it came to."""

    def run(seconds: float) -> float:
        step()  # wakes whatever has gone to sleep
        steps, started = 0.0, time.perf_counter()
        while (took := time.perf_counter() - started) < seconds:
            steps += step()
        return steps / took

    return run


def random_actions(space: gymnasium.Space, rows: int) -> Iterator[Any]:
    """Windows on one long sample, so that the actions add next to nothing to an engine's memory."""
    batched = batch_space(space, rows + 211)
    batched.seed(0)
    sample = batched.sample()

    def window(part: Any, at: int) -> Any:
        if isinstance(part, dict):
            return {key: window(inner, at) for key, inner in part.items()}
        nested = isinstance(part, tuple) and not isinstance(part[0], str)
        return tuple(window(inner, at) for inner in part) if nested else part[at : at + rows]

    return itertools.cycle([window(sample, at) for at in range(211)])


def _less_fillers(work: Workload, envs: Any, actions: Iterator[Any], rows: int) -> Timer:
    """For engines in which an env that has ended spends the next call on its reset."""

    def step() -> float:
        _, _, terminated, truncated, _ = envs.step(next(actions))
        ended = 0 if work.endless else np.count_nonzero(terminated | truncated)
        return (rows - ended) / work.agents

    return timed(step)


def _all_real(envs: Any, actions: Iterator[Any], count: int) -> Timer:
    def step() -> float:
        envs.step(next(actions))
        return count

    return timed(step)


def _vecenv(work: Workload, count: int, **settings: Any) -> Timer:
    import vecenv

    envs = vecenv.make(work.factory, count, **settings)
    envs.reset(seed=0)
    actions = random_actions(envs.single_action_space, envs.agents_per_batch)
    return _all_real(envs, actions, settings.get("batch_size") or count)


def ours(work: Workload, count: int, **settings: Any) -> Contender:
    opener = partial(_vecenv, work, count, **{"copy": False} | settings)
    return Contender(OURS, _words(settings), opener)


def _vector_class(library: Any, kind: str) -> Any:
    """One of a library's own classes, or our drop-in for them."""
    if hasattr(library, kind):
        return getattr(library, kind)
    from vecenv import compat

    return getattr(compat, kind)


def _gymnasium(work: Workload, count: int, kind: str, **settings: Any) -> Timer:
    envs = _vector_class(gymnasium.vector, kind)([work.factory] * count, **settings)
    envs.reset(seed=0)
    return _less_fillers(work, envs, random_actions(envs.single_action_space, count), count)


def _sb3(work: Workload, count: int, kind: str) -> Timer:
    from stable_baselines3.common import vec_env

    def factory() -> Any:
        env = work.factory()
        space = env.observation_space
        parts = space.values() if isinstance(space, gymnasium.spaces.Dict) else ()
        # SB3 refuses a Dict inside a Dict, and its documentation advises flattening.
        deep = any(isinstance(part, gymnasium.spaces.Dict) for part in parts)
        return gymnasium.wrappers.FlattenObservation(env) if deep else env

    # Forking shares the most memory, and spares each worker an import of torch.
    options = {"start_method": "fork"} if kind == "SubprocVecEnv" else {}
    envs = _vector_class(vec_env, kind)([factory] * count, **options)
    envs.reset()
    return _all_real(envs, random_actions(envs.action_space, count), count)


def puffer(work: Workload, count: int, **settings: Any) -> Contender:
    def open_() -> Timer:
        from pufferlib import emulation, vector

        wrapper = emulation.PettingZooPufferEnv if work.agents > 1 else emulation.GymnasiumPufferEnv
        envs = vector.make(
            lambda buf=None, seed=0: wrapper(work.factory(), buf=buf),
            num_envs=count,
            **settings | ({"overwork": True} if "num_workers" in settings else {}),
        )
        envs.reset(seed=0)
        rows = envs.agents_per_batch
        return _less_fillers(work, envs, random_actions(envs.single_action_space, rows), rows)

    return Contender("PufferLib", _words(settings), open_)


def _supersuit(work: Workload, count: int, cpus: int) -> Timer:
    import supersuit

    one = supersuit.pettingzoo_env_to_vec_env_v1(work.factory())
    envs = supersuit.concat_vec_envs_v1(one, count, num_cpus=cpus, base_class="gymnasium")
    envs.reset(seed=0)
    return _all_real(envs, random_actions(one.action_space, count * work.agents), count)


def _envpool(work: Workload, count: int, batch: int) -> Timer:
    from envpool import make_gymnasium

    assert work.envpool
    name, kwargs = work.envpool
    envs = make_gymnasium(name, num_envs=count, batch_size=batch, **kwargs)
    actions = random_actions(envs.action_space, batch)
    envs.async_reset()

    def step() -> float:
        _, _, terminated, truncated, info = envs.recv()
        envs.send(next(actions), info["env_id"])
        return batch - np.count_nonzero(terminated | truncated)

    return timed(step)


def _bare_loop(work: Workload, count: int) -> Timer:
    envs = [work.factory() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    agents = envs[0].possible_agents if work.agents > 1 else None
    space = envs[0].action_space(agents[0]) if agents else envs[0].action_space
    choices = [
        {a: space.sample() for a in agents} if agents else space.sample() for _ in range(1009)
    ]
    actions = itertools.cycle(choices)

    def step() -> float:
        for env, action in zip(envs, actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if not env.agents if agents else terminated or truncated:
                env.reset()
        return count

    return timed(step)


def limit(work: Workload, count: int, cores: int) -> Contender:
    """A process a core, each stepping its share of the envs in a bare loop, sharing nothing."""

    def serve(pipe: Any) -> None:
        run = _bare_loop(work, max(1, count // cores))
        while True:
            pipe.send(run(pipe.recv()))

    def open_() -> Timer:
        context = multiprocessing.get_context("fork")
        pipes = [context.Pipe() for _ in range(cores)]
        for _, theirs in pipes:
            context.Process(target=serve, args=(theirs,), daemon=True).start()

        def run(seconds: float) -> float:
            for pipe, _ in pipes:
                pipe.send(seconds)
            return sum(pipe.recv() for pipe, _ in pipes)

        return run

    return Contender(LIMIT, f"{cores} bare loops", open_)


def _words(settings: dict[str, Any]) -> str:
    return " ".join(str(v) if k == "backend" else f"{k}={v}" for k, v in settings.items())


def _splits(count: int, cores: int) -> list[dict[str, int]]:
    """Synchronous and pooled settings, tried alike for vecenv and PufferLib."""
    limits = (max(1, cores // 2), max(1, cores - 1), cores, 2 * cores)
    workers = sorted({max(w for w in range(1, most + 1) if count % w == 0) for most in limits})
    return [{"num_workers": w} for w in workers if w <= cores] + [
        {"num_workers": w, "batch_size": count // 2} for w in workers if w % 2 == 0
    ]


def our_settings(work: Workload, count: int, cores: int) -> list[Contender]:
    splits = _splits(count, cores) or [{}]
    return [ours(work, count, backend="serial", num_workers=1)] + [
        ours(work, count, backend="multiprocessing", **split) for split in splits
    ]


def peer_settings(work: Workload, count: int, cores: int) -> list[Contender]:
    """Every setting of every installed peer that can run this workload."""
    found = []
    if work.agents == 1:
        for kind in ("SyncVectorEnv", "AsyncVectorEnv"):
            opener = partial(_gymnasium, work, count, kind, copy=False)
            found.append(Contender("Gymnasium", kind, opener))
        for kind in ("DummyVecEnv", "SubprocVecEnv") * _installed("stable_baselines3"):
            found.append(Contender("SB3", kind, partial(_sb3, work, count, kind)))
    elif _installed("supersuit"):
        for cpus in (0, cores):
            found.append(
                Contender("SuperSuit", f"num_cpus={cpus}", partial(_supersuit, work, count, cpus))
            )
    if _installed("pufferlib"):
        found.append(puffer(work, count, backend="Serial"))
        found += [
            puffer(work, count, backend="Multiprocessing", **s) for s in _splits(count, cores)
        ]
    if work.envpool and _installed("envpool"):
        found += [envpool(work, count, batch) for batch in (count, max(1, count // 2))]
    return found


def default_settings(work: Workload, count: int) -> list[Contender]:
    """Each installed engine as a new user starts it: with the envs, and no other argument.

    For Gymnasium and SB3 that is the class that `make_vec` and `make_vec_env` give a Python env.
    """
    found = [Contender(OURS, DEFAULTS, partial(_vecenv, work, count))]
    if work.agents == 1:
        opener = partial(_gymnasium, work, count, "SyncVectorEnv")
        found.append(Contender("Gymnasium", f"{DEFAULTS} (SyncVectorEnv)", opener))
        if _installed("stable_baselines3"):
            opener = partial(_sb3, work, count, "DummyVecEnv")
            found.append(Contender("SB3", f"{DEFAULTS} (DummyVecEnv)", opener))
    elif _installed("supersuit"):
        found.append(Contender("SuperSuit", DEFAULTS, partial(_supersuit, work, count, 0)))
    if _installed("pufferlib"):
        # Its default backend takes only its own kind of env, and Serial needs no other argument.
        serial = puffer(work, count, backend="Serial")
        found.append(serial._replace(setting=f"{DEFAULTS} (Serial)"))
    if work.envpool and _installed("envpool"):
        found.append(envpool(work, count, count)._replace(setting=DEFAULTS))
    return found


def drop_ins(work: Workload, count: int) -> list[Contender]:
    """In the same modes as `peer_settings` gives the classes that they stand in for."""
    openers = {"GymnasiumVectorEnv": partial(_gymnasium, copy=False), "SB3VecEnv": _sb3}
    return [
        Contender(OURS, kind, partial(opener, work, count, kind))
        for kind, opener in openers.items()
    ]


def envpool(work: Workload, count: int, batch: int) -> Contender:
    return Contender(
        ENVPOOL, f"{count} envs, batch_size={batch}", partial(_envpool, work, count, batch)
    )


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
