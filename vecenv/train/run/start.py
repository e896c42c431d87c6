"""One run, from its settings to its result.

Importing torch takes seconds, so this module does it late, while the workers are starting.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecenv.config.fields import require_utf8
from vecenv.config.launch import env_factory
from vecenv.config.names import is_unnamed, name_of_env, split_parts
from vecenv.config.no_effect import warn_of_no_effect
from vecenv.config.trust import needing_trust
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import CallError, InputError
from vecenv.machine import reserve_standard_streams
from vecenv.native import has_port
from vecenv.train.ranks.job import has_many_ranks, job_ranks
from vecenv.train.run.envs import start_training_envs
from vecenv.train.run.importing import import_trainer
from vecenv.train.run.restart_note import RestartNote
from vecenv.train.run.settings import newly_asked, on_a_present_device, resolve_config
from vecenv.train.saving.folder import (
    CHECKPOINT_NAME,
    LOG_NAME,
    holds_seeds,
    locked,
    new_folder,
    require_unused,
    shown,
)

if TYPE_CHECKING:
    from vecenv.train.inference.agent import Agent
    from vecenv.train.metrics.names import Metrics
    from vecenv.train.run.callbacks import Run


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        run_dir: The run's folder.
        agent: The trained agent.
        episode_return: The mean return over the latest whole updates that hold at least 200
            episodes, and one for each agent. None if no episode ended.
        recent_return: The same over the last twentieth of the steps, with at least 10 episodes and
            one for each agent. It never reaches further back than `episode_return`.
    """

    run_dir: Path
    agent: Agent
    episode_return: float | None
    recent_return: float | None = None


def start_run(
    settings: Mapping[str, Any],
    asked: Collection[str],
    *,
    run_dir: str | os.PathLike[str] | None,
    resume: bool,
    trust: bool,
    resume_or_start: bool = False,
    on_update: Callable[[Metrics], object] | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
) -> Result:
    """`train`, where `asked` names the settings that the user chose now.

    The rest of `settings` repeat an earlier run, as those from its config.toml do.
    """
    given, objects = split_parts(settings)
    env = given.get("env")
    factory = None if isinstance(env, str) else env
    if factory is not None:
        given["env"] = name_of_env(factory)
    eval_factory = None
    if (eval_env := given.get("eval_env")) is not None:
        given["eval_env"] = name_of_env(eval_env)
        eval_factory = eval_env if is_unnamed(given["eval_env"]) else None
    if isinstance(env, list | tuple):
        given.setdefault("num_envs", len(env))
    if run_dir is not None:
        require_utf8("run_dir", run_dir)
    elif resume_or_start:
        raise InputError("resume_or_start needs the run's folder: --run-dir FOLDER, or run_dir=")
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the run, got {callback!r}")
    reserve_standard_streams()
    start = Path.cwd()  # an env or a callback may leave it
    wanted = None if run_dir is None else start / run_dir
    with contextlib.ExitStack() as stack:
        if has_many_ranks():
            import_trainer()
        ranks = stack.enter_context(job_ranks(given | {"resume": resume}, wanted))
        note = RestartNote()
        if earlier := note.run_to_continue(ranks, wanted):
            wanted, resume = earlier, True
        elif resume_or_start and wanted:
            resume = ranks.broadcast(wanted.is_file() or (wanted / CHECKPOINT_NAME).exists())

        # Rank 0 reads and writes for all, so the others need no shared file system.
        folder = log_file = None
        if resume and not ranks.rank:
            folder = _folder_to_resume(wanted)
            log_file = stack.enter_context(locked(folder / LOG_NAME))  # before anything is read
        found: Any = None
        if not ranks.rank:
            config, saved = resolve_config(given, objects, wanted, resume, trust)
            found = (config if "device" in asked else on_a_present_device(config)), saved
        config, saved = ranks.broadcast(found)
        if ranks.rank and "device" in asked:
            config = config.updated({"device": given["device"]})
        may_choose_backend = not (resume or given.get("vec"))
        config, envs = start_training_envs(config, factory, may_choose_backend)
        stack.enter_context(envs)

        # These import torch, which was loaded while the workers started.
        from vecenv.train.inference.agent import Agent
        from vecenv.train.model.parts import Parts
        from vecenv.train.run.display import Display, choose_display
        from vecenv.train.run.no_effect import reasons_of
        from vecenv.train.run.session import Session

        display = Display() if quiet or ranks.rank else choose_display(config, _can_film(envs))
        session = Session(config, envs, Parts(**objects), saved, resume, ranks, display.say)
        if resume_or_start and resume and config.target_return is not None:
            session.reached_target = saved.training.get("reached_target") == config.target_return
        if factory is None and not config.native and has_port(env_factory(config)):
            session.notes.append("this env has a faster C port that plays the same: add --native")
        if not ranks.rank:
            new = newly_asked(config, given, asked, saved.config if saved and resume else None)
            reasons = reasons_of(session, saved is not None)
            warn_of_no_effect(config, new, reasons, stacklevel=5)  # the line that called `train`
        if not ranks.rank and not quiet:
            factories = {"env": factory, "eval_env": eval_factory}
            passed = [*objects, *(name for name, x in factories.items() if x is not None)]
            session.notes += [
                f"evaluating or resuming this run will need --trust, because it names {name!r}"
                for name in needing_trust(config, passed)
            ]

        if not ranks.rank and not resume:
            folder = new_folder(config.env, wanted, start)
            log_file = stack.enter_context(locked(folder / LOG_NAME))
            require_unused(folder)  # another run may have come and gone since the first look
        folder = ranks.broadcast(folder)
        assert folder
        note.write(folder)
        if config.eval_env is None:
            eval_factory = factory
        session.run(folder, log_file, display, eval_factory, callback, on_update)
    progress = session.progress
    place = folder if run_dir and Path(run_dir).is_absolute() else shown(folder)
    agent = Agent(config, [policy.eval() for policy in session.policies])
    return Result(place, agent, progress.episode_return, progress.recent_return)


def _folder_to_resume(wanted: Path | None) -> Path:
    if wanted is None:
        raise InputError("resuming needs the run's folder: --resume FOLDER, or run_dir=")
    if not (wanted / CHECKPOINT_NAME).exists() and holds_seeds(wanted):
        raise InputError(f"{shown(wanted)} holds the runs of several seeds: give --seeds again")
    import_trainer()
    from vecenv.train.saving import checkpoint

    return checkpoint.find(shown(wanted)).absolute().parent


def _can_film(envs: VecEnv) -> bool:
    with contextlib.suppress(CallError):
        (metadata,) = engine_of(envs).apply(getattr, {0: ("metadata", None)})
        return isinstance(metadata, dict) and "rgb_array" in (metadata.get("render_modes") or ())
    return False
