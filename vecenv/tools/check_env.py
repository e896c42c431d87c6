"""Plays an env at random for a moment, and reports its layout, its costs and its faults."""

import functools
import random
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.adapters.attributes import has_attr
from vecenv.adapters.factories import Factory
from vecenv.adapters.last_rewards import DISAGREEMENT
from vecenv.engine.make import make_with
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, MismatchError, WorkerError
from vecenv.jit.env import JitEnv, build_uncompiled
from vecenv.rows.batch import Batch
from vecenv.rows.infos import encode_infos, read_infos
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import TextLeaf
from vecenv.rows.spaces import discrete_range
from vecenv.rows.spec import EnvKind
from vecenv.rows.teams import split_batch
from vecenv.rows.variable import presence
from vecenv.tools.check_port import check_port
from vecenv.tools.random_actions import random_actions

_SECONDS, _MOST_STEPS, _RESETS = 1.0, 2000, 3
ENOUGH_STEPS = 50  # with fewer, finding no fault says little
_FEWEST_STEPS = 5
_PATIENCE_SECONDS = 10.0  # for an env whose steps stay slow
_REPLAY_SECONDS = 2.0
_TIMEOUT = 30.0
_PAIRED_STEPS = 300
_ROUNDING = 1e-4  # by which a JitEnv's two forms may drift apart


@dataclass
class Report:
    env: str
    agents_per_env: int = 0
    observation_space: str = ""
    action_space: str = ""
    row_bytes: int = 0
    layout: list[str] = field(default_factory=list)
    action_masks: bool = False
    steps: int = 0
    step_us: float = 0.0
    reset_us: float = 0.0
    info_us: float = 0.0
    info_bytes: float = 0.0
    seed_reproduces: bool = False
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def check_env(name: str, factory: Factory, seed: int, arguments: dict[str, Any]) -> Report:
    """Examine one env, in an engine made with `make_with`'s `arguments`.

    In a worker process, an env that crashes or hangs is reported like any other fault.
    """
    report = Report(name)
    plain = factory if arguments["native"] else _ResetRecorder(factory)
    timeout = arguments["timeout"] or (None if arguments["backend"] == "serial" else _TIMEOUT)
    own_workers = arguments["backend"] != "serial" and arguments["num_workers"]
    apart = own_workers and own_workers >= arguments["num_envs"]
    arguments = arguments | {"num_envs": 1, "num_workers": 1, "batch_size": None}
    arguments |= {"max_restarts": 0, "info_keys": None, "timeout": timeout, "copy": True}
    try:
        with make_with(plain, arguments) as envs:
            checksums = _examine(envs, seed, report)
            (is_jit,) = engine_of(envs).apply(isinstance, {0: (JitEnv,)})
    except (WorkerError, InputError) as error:
        report.faults.append(str(error))
        return report
    if is_jit:  # JitEnvs share nothing, so two of them need not be tried side by side
        _compare_forms(factory, arguments["env_kwargs"], seed, report)
        return report
    comparable = report.seed_reproduces and not arguments["native"]
    if comparable and (mixing := _mixing(factory, arguments, seed, checksums[:_PAIRED_STEPS])):
        (report.notes if apart else report.faults).append(
            "two envs in one process disturb each other, as when a simulator is global to the "
            f"process: {mixing}. Use a worker for each env (--num-workers equal to --num-envs, "
            "and not --vec serial), or give each its own simulator"
        )
    return report


def _compare_forms(factory: Factory, kwargs: Any, seed: int, report: Report) -> None:
    uncompiled = functools.partial(build_uncompiled, factory)
    steps = min(report.steps, _PAIRED_STEPS)
    try:
        check_port(
            uncompiled, factory, seeds=[seed], steps=steps, tolerance=_ROUNDING, env_kwargs=kwargs
        )
    except MismatchError as error:
        report.faults.append(
            f"as_python, the original here, differs from the compiled env: {error}"
        )
    except WorkerError as error:
        report.faults.append(f"as_python fails: {error}")
    except InputError as error:
        report.notes.append(f"as_python was not compared with the compiled env: {error}")


def _mixing(factory: Factory, arguments: dict[str, Any], seed: int, alone: list[int]) -> str | None:
    """How an env that has a neighbour in its worker departs from what it did alone."""
    pair: list[Factory] = [factory, functools.partial(_neighbour, factory)]
    found = _departure(pair, arguments, seed, alone)
    # An env whose constructor draws at random departs with no neighbour too.
    return found if found and not _departure([factory], arguments, seed, alone) else None


def _departure(
    factories: list[Factory], arguments: dict[str, Any], seed: int, expected: list[int]
) -> str | None:
    arguments = arguments | {"num_envs": len(factories)}
    try:
        with make_with(factories, arguments) as envs:
            played = zip(expected, _play(envs, seed), strict=False)
            for step, (checksum, (batch, _)) in enumerate(played):
                if _checksum(batch, envs.num_agents // envs.num_envs) != checksum:
                    return f"beside another, an env gave other results at step {step}"
    except (WorkerError, InputError) as error:
        return str(error).partition("\n")[0]
    return None


def _neighbour(factory: Factory, /, **kwargs: Any) -> Any:
    """An env that leaves the global generators as it found them: sharing those does no harm."""

    def unnoticed(method: Callable[..., Any], /, *args: Any, **given: Any) -> Any:
        torch = sys.modules.get("torch")
        states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
        try:
            return method(*args, **given)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            if torch:
                torch.set_rng_state(states[2])

    env = factory(**kwargs)
    for name in ("reset", "step"):
        if hasattr(env, name):  # a native env has neither
            setattr(env, name, functools.partial(unnoticed, getattr(env, name)))
    return env


class _ResetRecorder:
    """A factory whose Gymnasium envs keep the raw observation of their last reset."""

    def __init__(self, factory: Factory) -> None:
        self.factory = factory

    def __call__(self, **kwargs: Any) -> Any:
        env = self.factory(**kwargs)
        if isinstance(env, gymnasium.Env) and not has_attr(env, "single_observation_space"):
            reset = env.reset

            def recording_reset(**given: Any) -> Any:
                result = vars(env)["vecenv_last_reset"] = reset(**given)
                return result

            env.reset = recording_reset  # type: ignore[method-assign]
        return env


def _play_for_a_while(envs: VecEnv, seed: int) -> Iterator[tuple[Batch, float]]:
    """`_play` for about `_SECONDS`, of which a slow step uses only a small share.

    The first reset and steps may take far longer than the rest, as when Numba compiles them.
    """
    share = _SECONDS / ENOUGH_STEPS
    used = waited = 0.0
    previous = time.perf_counter()
    for step, (batch, took) in enumerate(_play(envs, seed)):
        yield batch, took
        now = time.perf_counter()
        if step > 1:
            used += min(now - previous, share)  # with the caller's work on the batch
            waited += took
        previous = now
        stays_slow = step >= _FEWEST_STEPS and waited > _PATIENCE_SECONDS and took > share
        if step >= _MOST_STEPS or used > _SECONDS or stays_slow:
            return


def _examine(envs: VecEnv, seed: int, report: Report) -> list[int]:
    """Returns the checksums of the first batches: as many as there is time to replay."""
    spec = engine_of(envs).spec
    teams = [(f"{team.name}: ", team.spec) for team in spec.teams] or [("", spec)]
    report.agents_per_env = envs.num_agents
    report.observation_space = "; ".join(f"{name}{own.observation_space}" for name, own in teams)
    report.action_space = "; ".join(f"{name}{own.action_space}" for name, own in teams)
    report.row_bytes = spec.obs.nbytes
    report.layout = [
        f"{name}at {leaf.offset}: {leaf.name}, {leaf.dtype} {leaf.shape}, {leaf.nbytes:,} bytes"
        for name, own in teams
        for leaf in own.obs.leaves
    ]

    reported: set[tuple[str, bool]] = set()
    checksums, seconds, info_costs, episodes = [], [], [], 0
    for batch, took in _play_for_a_while(envs, seed):
        checksums.append(_checksum(batch))
        seconds.append(took)
        info_costs.append(_info_cost(batch))
        episodes += int((batch.terminated | batch.truncated).sum())
        report.action_masks |= batch.action_mask is not None
        for (team, own), share in zip(teams, split_batch(spec, batch), strict=True):
            for name, is_fault, text in _findings(own.obs, share):
                if (team + name, is_fault) not in reported:
                    reported.add((team + name, is_fault))
                    said = report.faults if is_fault else report.notes
                    said.append(f"{team}{text}, at step {len(checksums) - 1}")
    steps, step_seconds = len(checksums) - 1, statistics.median(seconds[1:])
    report.faults += _reward_faults(envs)

    del checksums[1 + max(2, int(_REPLAY_SECONDS / step_seconds)) :]
    replay = zip(checksums, _play(envs, seed), strict=False)
    differs_at = next(
        (n for n, (was, (now, _)) in enumerate(replay) if was != _checksum(now)), None
    )
    if differs_at is not None:
        remedy = (
            "Call super().reset(seed=seed), draw from self.np_random, and keep nothing "
            "across resets"
        )
        if engine_of(envs).is_native:
            remedy = "In reset, set every part of the state that an episode can change"
        report.faults.append(
            f"the same seed and actions gave other results at step {differs_at}. {remedy}"
        )
    report.seed_reproduces = differs_at is None
    report.reset_us = 1e6 * statistics.median(next(_play(envs, n))[1] for n in range(_RESETS))
    report.step_us = 1e6 * step_seconds
    report.info_us, report.info_bytes = np.mean(info_costs[1:], axis=0).tolist()
    report.steps = steps
    if steps < ENOUGH_STEPS:
        report.notes.append(f"the env is so slow that only {steps} steps were played")
    report.notes += _conversions(envs, spec.obs)
    if not episodes:
        report.notes.append(f"no episode ended in {report.steps:,} steps")
    return checksums


def _play(envs: VecEnv, seed: int) -> Iterator[tuple[Batch, float]]:
    """The reset's batch and then each step's, with the seconds that it took."""
    spec = engine_of(envs).spec
    count = spec.agents_per_env
    # A generator for each env, so that env 0 acts alike with and without a neighbour.
    rngs = [np.random.default_rng(seed + env) for env in range(envs.num_envs)]
    started = time.perf_counter()
    batch = envs.reset(seed=seed)
    while True:
        yield batch, time.perf_counter() - started
        each = []
        for env, rng in enumerate(rngs):
            masks = batch.action_mask
            masks = np.ones((envs.num_agents, spec.mask_size), np.bool_) if masks is None else masks
            own = masks[env * count : (env + 1) * count] if spec.mask_size else None
            each.append(spec.actions.flatten(random_actions(spec, count, own, rng)))
        chosen = spec.actions.nest(map(np.concatenate, zip(*each, strict=True)))
        started = time.perf_counter()
        batch = envs.step(chosen)


def _checksum(batch: Batch, rows: int | None = None) -> int:
    arrays = (batch.obs, batch.final_obs, batch.rewards, batch.terminated, batch.truncated)
    return zlib.crc32(b"".join(array[:rows].tobytes() for array in arrays))


def _info_cost(batch: Batch) -> tuple[float, int]:
    """The microseconds to encode and decode this batch's infos, and their bytes."""
    if not batch.infos and not batch.final_infos:
        return 0.0, 0
    started = time.perf_counter()
    message = encode_infos(batch.infos, batch.final_infos) or b""
    read_infos(message, 0, {}, {})
    return 1e6 * (time.perf_counter() - started), len(message)


def _findings(layout: Layout, batch: Batch) -> Iterator[tuple[str, bool, str]]:
    """Values outside their spaces: what each is about, whether it is a fault, and its text."""
    if not np.isfinite(batch.rewards).all():
        yield "reward", True, f"a reward is {batch.rewards[~np.isfinite(batch.rewards)][0]}"
    rows = np.concatenate(
        [batch.obs[batch.mask], batch.final_obs[batch.terminated | batch.truncated]]
    )
    present = dict(presence(layout.root, layout.unpack(rows), np.ones(len(rows), np.bool_)))
    for leaf in layout.leaves:
        if isinstance(leaf, TextLeaf):
            continue
        values, space = (leaf.view(rows) if layout.packed else rows)[present[leaf.path]], leaf.space
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else discrete_range(space)
        assert bounds
        if (wrong := ~((values >= bounds[0]) & (values <= bounds[1]) & np.isfinite(values))).any():
            far = wrong & ~_within_rounding(values, *bounds)
            if far.any():
                yield (
                    leaf.name,
                    True,
                    f"{leaf.name} holds {values[far][0]}, outside its space {space}",
                )
            else:
                text = f"{leaf.name} holds {values[wrong][0]}, a rounding error past its bound"
                yield leaf.name, False, text


@np.errstate(all="ignore")
def _within_rounding(values: NDArray[Any], low: Any, high: Any) -> NDArray[np.bool_]:
    """By float32's precision at least, as a float64 is often made from one."""
    if values.dtype.kind != "f":
        return np.zeros(values.shape, np.bool_)
    precision = float(max(np.finfo(values.dtype).eps, np.finfo(np.float32).eps))
    low, high = low.astype(np.float64), high.astype(np.float64)
    width = np.minimum(high - low, 1)  # the scale of a bound that is 0
    below, above = (2 * precision * np.maximum(np.abs(bound), width) for bound in (low, high))
    return (values >= low - below) & (values <= high + above) & np.isfinite(values)  # type: ignore[no-any-return]


def _reward_faults(envs: VecEnv) -> list[str]:
    """Whether a turn-based env's two ways of showing rewards have disagreed."""
    if engine_of(envs).spec.kind is not EnvKind.TURN_BASED:
        return []
    (disagreement,) = engine_of(envs).apply(getattr, {0: (DISAGREEMENT, None)})
    if disagreement is None:
        return []
    return [
        f"{disagreement}. Only `rewards` is paid from then on. In step(), set the mover's "
        "_cumulative_rewards to 0, set `rewards` to this move's, and call _accumulate_rewards()"
    ]


def _conversions(envs: VecEnv, layout: Layout) -> list[str]:
    """Arrays that the env returns in another dtype than it declares."""
    try:
        ((obs, _),) = envs.get_attr("vecenv_last_reset")
    except (AttributeError, RuntimeError):
        return []
    notes = []
    for leaf in () if layout.varies else layout.leaves:
        value = obs
        for key in leaf.path:
            value = value[key]
        if isinstance(value, np.ndarray) and value.dtype != leaf.dtype:
            notes.append(
                f"{leaf.name} is declared {leaf.dtype} but comes as {value.dtype}; "
                "it is converted by value"
            )
    return notes
