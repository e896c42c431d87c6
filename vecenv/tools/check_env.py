"""Plays an env at random for a moment, and reports its layout, its costs and its faults."""

import functools
import random
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from vecenv.rows.spec import EnvKind, SpaceSpec
from vecenv.rows.teams import split_batch
from vecenv.rows.variable import presence
from vecenv.tools.check_port import check_port
from vecenv.tools.random_actions import random_actions

_PLAY_SECONDS = 1.0
_MOST_STEPS = 2000
_TIMED_RESETS = 3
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


class _Played(NamedTuple):
    checksums: list[int]  # of the reset's batch, and then of each step's
    step_seconds: float  # the median
    info_us: float  # the mean for a step
    info_bytes: float  # the mean for a step
    episodes: int  # that ended


def check_env(name: str, factory: Factory, seed: int, arguments: dict[str, Any]) -> Report:
    """Examine one env, in an engine made with `make_with`'s `arguments`.

    In a worker process, an env that crashes or hangs is reported like any other fault.
    """
    report = Report(name)
    recording = factory if arguments["native"] else _ResetRecorder(factory)
    timeout = arguments["timeout"] or (None if arguments["backend"] == "serial" else _TIMEOUT)
    processes = None if arguments["backend"] == "serial" else arguments["num_workers"]
    has_worker_each = bool(processes) and processes >= arguments["num_envs"]
    arguments = arguments | {"num_envs": 1, "num_workers": 1, "batch_size": None}
    arguments |= {"max_restarts": 0, "info_keys": None, "timeout": timeout, "copy": True}
    try:
        with make_with(recording, arguments) as envs:
            checksums = _examine(envs, seed, report)
            (is_jit,) = engine_of(envs).apply(isinstance, {0: (JitEnv,)})
    except (WorkerError, InputError) as error:
        report.faults.append(str(error))
        return report
    if is_jit:  # JitEnvs share nothing, so two of them need not be tried side by side
        _compare_forms(factory, arguments["env_kwargs"], seed, report)
        return report
    comparable = report.seed_reproduces and not arguments["native"]
    if comparable and (
        interference := _interference(factory, arguments, seed, checksums[:_PAIRED_STEPS])
    ):
        section = report.notes if has_worker_each else report.faults
        section.append(
            "two envs in one process disturb each other, as when a simulator is global to the "
            f"process: {interference}. Use a worker for each env (--num-workers equal to "
            "--num-envs, and not --vec serial), or give each its own simulator"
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


def _interference(
    factory: Factory, arguments: dict[str, Any], seed: int, alone: list[int]
) -> str | None:
    """How an env with a neighbour in its worker differs from its checksums when `alone`."""
    pair: list[Factory] = [factory, functools.partial(_neighbour, factory)]
    found = _replay_difference(pair, arguments, seed, alone)
    # An env whose constructor draws at random differs with no neighbour too.
    return found if found and not _replay_difference([factory], arguments, seed, alone) else None


def _replay_difference(
    factories: list[Factory], arguments: dict[str, Any], seed: int, expected: list[int]
) -> str | None:
    arguments = arguments | {"num_envs": len(factories)}
    try:
        with make_with(factories, arguments) as envs:
            step = _first_differing_step(envs, seed, expected)
    except (WorkerError, InputError) as error:
        return str(error).partition("\n")[0]
    return None if step is None else f"beside another, an env gave other results at step {step}"


def _neighbour(factory: Factory, /, **kwargs: Any) -> Any:
    """An env that leaves the global generators as it found them: sharing those does no harm."""

    def keeping_generators(method: Callable[..., Any], /, *args: Any, **given: Any) -> Any:
        torch = sys.modules.get("torch")
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch_state = torch.get_rng_state() if torch else None
        try:
            return method(*args, **given)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if torch:
                torch.set_rng_state(torch_state)

    env = factory(**kwargs)
    for name in ("reset", "step"):
        if hasattr(env, name):  # a native env has neither
            setattr(env, name, functools.partial(keeping_generators, getattr(env, name)))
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
    """`_play` for about `_PLAY_SECONDS`, of which a slow step uses only a small share.

    The first reset and steps may take far longer than the rest, as when Numba compiles them.
    """
    share = _PLAY_SECONDS / ENOUGH_STEPS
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
        if step >= _MOST_STEPS or used > _PLAY_SECONDS or stays_slow:
            return


def _examine(envs: VecEnv, seed: int, report: Report) -> list[int]:
    """Fill in the report. Returns the checksums of as many batches as there is time to replay."""
    spec = engine_of(envs).spec
    _report_spaces(spec, report)
    played = _report_play(envs, seed, report)
    report.faults += _reward_faults(envs)

    replayed_steps = max(2, int(_REPLAY_SECONDS / played.step_seconds))
    checksums = played.checksums[: 1 + replayed_steps]
    _report_replay(envs, seed, checksums, report)

    reset_seconds = [next(_play(envs, reset_seed))[1] for reset_seed in range(_TIMED_RESETS)]
    report.reset_us = 1e6 * statistics.median(reset_seconds)
    report.step_us = 1e6 * played.step_seconds
    report.info_us, report.info_bytes = played.info_us, played.info_bytes
    report.steps = len(played.checksums) - 1
    if report.steps < ENOUGH_STEPS:
        report.notes.append(f"the env is so slow that only {report.steps} steps were played")
    report.notes += _conversions(envs, spec.obs)
    if not played.episodes:
        report.notes.append(f"no episode ended in {report.steps:,} steps")
    return checksums


def _teams(spec: SpaceSpec) -> list[tuple[str, SpaceSpec]]:
    """Each team's prefix in the report, and its spec. An env without teams counts as one."""
    return [(f"{team.name}: ", team.spec) for team in spec.teams] or [("", spec)]


def _report_spaces(spec: SpaceSpec, report: Report) -> None:
    teams = _teams(spec)
    report.agents_per_env = spec.agents_per_env
    report.observation_space = "; ".join(f"{name}{own.observation_space}" for name, own in teams)
    report.action_space = "; ".join(f"{name}{own.action_space}" for name, own in teams)
    report.row_bytes = spec.obs.nbytes
    report.layout = [
        f"{name}at {leaf.offset}: {leaf.name}, {leaf.dtype} {leaf.shape}, {leaf.nbytes:,} bytes"
        for name, own in teams
        for leaf in own.obs.leaves
    ]


def _report_play(envs: VecEnv, seed: int, report: Report) -> _Played:
    """Play for a while, and report each kind of wrong value the first time that it is seen."""
    spec = engine_of(envs).spec
    teams = _teams(spec)
    reported: set[tuple[str, bool]] = set()
    checksums, seconds, info_costs = [], [], []
    episodes = 0
    for step, (batch, took) in enumerate(_play_for_a_while(envs, seed)):
        checksums.append(_checksum(batch))
        seconds.append(took)
        info_costs.append(_info_cost(batch))
        episodes += int((batch.terminated | batch.truncated).sum())
        report.action_masks |= batch.action_mask is not None
        for (team, own), share in zip(teams, split_batch(spec, batch), strict=True):
            for name, is_fault, text in _findings(own.obs, share):
                if (team + name, is_fault) not in reported:
                    reported.add((team + name, is_fault))
                    section = report.faults if is_fault else report.notes
                    section.append(f"{team}{text}, at step {step}")
    info_us, info_bytes = np.mean(info_costs[1:], axis=0).tolist()
    return _Played(checksums, statistics.median(seconds[1:]), info_us, info_bytes, episodes)


def _report_replay(envs: VecEnv, seed: int, checksums: list[int], report: Report) -> None:
    step = _first_differing_step(envs, seed, checksums)
    report.seed_reproduces = step is None
    if report.seed_reproduces:
        return
    if engine_of(envs).is_native:
        remedy = "In reset, set every part of the state that an episode can change"
    else:
        remedy = (
            "Call super().reset(seed=seed), draw from self.np_random, and keep nothing "
            "across resets"
        )
    report.faults.append(f"the same seed and actions gave other results at step {step}. {remedy}")


def _first_differing_step(envs: VecEnv, seed: int, checksums: list[int]) -> int | None:
    """Play again, and find the first step at which env 0 does not give these checksums."""
    rows = engine_of(envs).spec.agents_per_env
    for step, (checksum, (batch, _)) in enumerate(zip(checksums, _play(envs, seed), strict=False)):
        if _checksum(batch, rows) != checksum:
            return step
    return None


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
        masks = batch.action_mask
        if masks is None:
            masks = np.ones((envs.num_agents, spec.mask_size), np.bool_)
        each = []
        for env, rng in enumerate(rngs):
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
        values = (leaf.view(rows) if layout.packed else rows)[present[leaf.path]]
        space = leaf.space
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else discrete_range(space)
        assert bounds
        low, high = bounds
        outside = ~((values >= low) & (values <= high) & np.isfinite(values))
        if not outside.any():
            continue
        if (far := outside & ~_within_rounding(values, low, high)).any():
            yield leaf.name, True, f"{leaf.name} holds {values[far][0]}, outside its space {space}"
        else:
            text = f"{leaf.name} holds {values[outside][0]}, a rounding error past its bound"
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
    if layout.varies:
        return []
    notes = []
    for leaf in layout.leaves:
        value = obs
        for key in leaf.path:
            value = value[key]
        if isinstance(value, np.ndarray) and value.dtype != leaf.dtype:
            notes.append(
                f"{leaf.name} is declared {leaf.dtype} but comes as {value.dtype}; "
                "it is converted by value"
            )
    return notes
