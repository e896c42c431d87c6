"""`train`: from its arguments to a finished run.

Importing torch takes seconds, so this module does it late, while the workers are starting.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from vecenv.adapters.factories import Factory
from vecenv.config.keywords import TrainKeywords
from vecenv.config.launch import env_factory, make_envs
from vecenv.config.names import name_of, split_parts
from vecenv.config.settings import Config, configure
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import CallError, InputError
from vecenv.machine import reserve_standard_streams
from vecenv.native import has_port
from vecenv.train.folder import LOG_NAME, locked, new_folder, require_unused, shown
from vecenv.train.run.job import RestartNote, has_many_ranks, job_ranks

if TYPE_CHECKING:
    from torch import nn

    from vecenv.train.agent import Agent
    from vecenv.train.checkpoint import Checkpoint
    from vecenv.train.ppo import Metrics
    from vecenv.train.run.live import Run

_PACKAGES = ("tensorboard", "wandb")  # that the settings of these names need


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        run_dir: The run's folder.
        agent: The trained agent.
        episode_return: The mean of the last 200 episodes; None if none ended.
        recent_return: The mean of those that ended in the last twentieth of the steps, and of at
            least 10.
    """

    run_dir: Path
    agent: Agent
    episode_return: float | None
    recent_return: float | None = None


def train(
    env: str | Factory | list[Factory] | None = None,
    *,
    encoder: nn.Module | Callable[..., nn.Module] | str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_update: Callable[[Metrics], object] | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Result:
    """Train a recurrent PPO agent. Ctrl-C and SIGTERM save a checkpoint before they end the run.

    Under torchrun, every rank must call this with the same settings, and they train one policy.

    Args:
        env: A preset, a Gymnasium id, "module:name", a factory, or a list with one for each env.
        encoder: Your own module from a batch of raw observations to (rows, features), or its
            factory.
        run_dir: The run's folder; by default a new one under runs/.
        resume: Continue the run in `run_dir`, with its settings unless others are given.
        on_update: Called with each update's metrics. If it raises, the run is saved and stops.
        callback: Called with the live Run after each update, before that is logged. If it raises,
            the run is saved and stops.
        quiet: Print no summary or progress.
        settings: Any command-line setting, such as total_timesteps=100_000. `core` and
            `extra_loss` also take the objects themselves.

    Returns:
        The run's folder, the agent and its last mean return.

    Raises:
        InputError: A setting, the env's spaces or the folder cannot be used.
        NotFiniteError: An env or the loss gave a value that cannot be learnt from.
        RankError: Another rank failed or died.
        WorkerError: An env raised, or its worker died.
    """
    factory = None if env is None or isinstance(env, str) else env
    given, objects = split_parts({**settings, **({} if encoder is None else {"encoder": encoder})})
    if env is not None:
        given["env"] = env if isinstance(env, str) else name_of(env)
    if isinstance(env, list):
        given.setdefault("num_envs", len(env))
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the run, got {callback!r}")
    reserve_standard_streams()
    start = Path.cwd()  # an env or a callback may leave it
    wanted = None if run_dir is None else start / run_dir
    with contextlib.ExitStack() as stack:
        if has_many_ranks():
            _import_trainer()
        ranks = stack.enter_context(job_ranks(given | {"resume": resume}, wanted))
        note = RestartNote()
        if earlier := note.run_to_continue(ranks, wanted):
            wanted, resume = earlier, True
        # Rank 0 reads and writes for all, so the others need no shared file system.
        folder = log_file = None
        if resume and not ranks.rank:
            folder = _folder_to_resume(wanted)
            log_file = stack.enter_context(locked(folder / LOG_NAME))  # before anything is read
        found: Any = None if ranks.rank else _checked_config(given, wanted, resume)
        config, saved = ranks.broadcast(found)
        if ranks.rank and "device" in given:
            config = config.updated({"device": given["device"]})
        envs = stack.enter_context(make_envs(config, factory, meanwhile=_import_trainer))
        from vecenv.train.agent import Agent
        from vecenv.train.model.parts import Parts
        from vecenv.train.run.display import Display, choose_display
        from vecenv.train.run.session import Session

        display = Display() if quiet or ranks.rank else choose_display(config, _films(envs))
        session = Session(config, envs, Parts(**objects), saved, resume, ranks)
        if factory is None and not config.native and has_port(env_factory(config)):
            session.notes.append("this env has a faster C port that plays the same: add --native")
        if not ranks.rank and not resume:
            folder = new_folder(config.env, wanted, start)
            log_file = stack.enter_context(locked(folder / LOG_NAME))
            require_unused(folder)  # another run may have come and gone since the first look
        folder = ranks.broadcast(folder)
        assert folder
        note.write(folder)
        session.run(folder, log_file, display, factory, callback, on_update)
    progress = session.progress
    place = folder if run_dir and Path(run_dir).is_absolute() else shown(folder)
    agent = Agent(config, {team: policy.eval() for team, policy in session.policies.items()})
    return Result(place, agent, progress.episode_return, progress.recent_return)


def _folder_to_resume(wanted: Path | None) -> Path:
    if wanted is None:
        raise InputError("resuming needs the run's folder: --resume FOLDER, or run_dir=")
    _import_trainer()
    from vecenv.train import checkpoint

    return checkpoint.find(shown(wanted)).absolute().parent


def _checked_config(
    settings: dict[str, Any], wanted: Path | None, resume: bool
) -> tuple[Config, Checkpoint | None]:
    """With the checkpoint to start from. It refuses what it can before any work is done."""
    found: tuple[Config, Checkpoint | None]
    if wanted and resume:
        from vecenv.train.run.inheritance import to_resume

        found = to_resume(shown(wanted), settings)
    else:
        found = new_config(settings)
        if wanted:
            require_unused(wanted)
    found[0].to_toml()
    for name in _PACKAGES:
        if getattr(found[0], name) and not _is_installed(name):
            raise InputError(f"--{name} needs a package: pip install {name}")
    return found


def new_config(settings: dict[str, Any]) -> tuple[Config, Checkpoint | None]:
    """That of a run that is not resumed, and the checkpoint of its `init_from`."""
    if (config := configure(settings)).init_from is None:
        return config, None
    _import_trainer()
    from vecenv.train.run.inheritance import to_start_from

    return to_start_from(settings)


def _is_installed(package: str) -> bool:
    """A folder named wandb, which that package leaves behind, is found too, but has no origin."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _films(envs: VecEnv) -> bool:
    with contextlib.suppress(CallError):
        (metadata,) = engine_of(envs).apply(getattr, {0: ("metadata", None)})
        return isinstance(metadata, dict) and "rgb_array" in (metadata.get("render_modes") or ())
    return False


def _import_trainer() -> None:
    """The garbage collector would scan torch's objects again and again as they are made."""
    if "vecenv.train.run.session" in sys.modules:
        return
    collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("vecenv.train.run.session")
        if not gc.get_freeze_count():
            gc.freeze()  # these two move them to the oldest generation, unscanned
            gc.unfreeze()
    finally:
        if collecting:
            gc.enable()
