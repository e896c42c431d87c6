"""`train`: from its arguments to a finished run.

Importing torch takes seconds, so this module does it late, while the workers are starting.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from vecenv.adapters.factories import Factory
from vecenv.config.fields import require_utf8
from vecenv.config.keywords import TrainKeywords
from vecenv.config.launch import env_factory
from vecenv.config.names import PARTS, name_of_env, split_parts
from vecenv.config.no_effect import warn_of_no_effect
from vecenv.config.settings import completed, has_every_saved_setting, settings_in
from vecenv.config.trust import needing_trust
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import CallError, InputError
from vecenv.machine import reserve_standard_streams
from vecenv.native import has_port
from vecenv.train.ranks.job import has_many_ranks, job_ranks
from vecenv.train.run.envs import start_envs
from vecenv.train.run.importing import import_trainer
from vecenv.train.run.restart_note import RestartNote
from vecenv.train.run.settings import newly_asked, on_a_present_device, resolve_config
from vecenv.train.saving.folder import LOG_NAME, locked, new_folder, require_unused, shown

if TYPE_CHECKING:
    from torch import nn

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


def train(
    env: str | Factory | Sequence[str | Factory] | None = None,
    *,
    encoder: nn.Module | Callable[..., nn.Module] | str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_update: Callable[[Metrics], object] | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Result:
    """Train a recurrent PPO agent. Ctrl-C and SIGTERM save a checkpoint before they end the run.

    So do SIGHUP, SIGUSR1 and SIGUSR2, unless your program handles them.

    Under torchrun, every rank must call this with the same settings, and they train one policy.

    Args:
        env: A named task, a Gymnasium id, "module:name", a factory, or a list of one for each env.
        encoder: Your own module from a batch of raw observations to (rows, features), or its
            factory.
        run_dir: The run's folder; by default a new one under runs/.
        resume: Continue the run in `run_dir`, with its settings unless others are given.
        on_update: Called with each update's metrics. If it raises, the run is saved and stops.
        callback: Called with the live Run after each update, before that is logged. If it raises,
            the run is saved and stops.
        quiet: Print no summary or progress.
        trust: Let the checkpoint of `resume` or `init_from` name any factory. Use it only for a
            file whose author you trust.
        settings: Any command-line setting, such as total_timesteps=100_000. `core` and
            `extra_loss` also take the objects themselves. A setting that has no effect beside the
            others gives a warning.

    Returns:
        The run's folder, the agent and its last mean return.

    Raises:
        InputError: A setting, the env's spaces or the folder cannot be used.
        NotFiniteError: An env or the loss gave a value that cannot be learnt from.
        RankError: Another rank failed or died.
        WorkerError: An env raised, or its worker died.
    """
    given: dict[str, Any] = dict(settings)
    given |= {name: x for name, x in (("env", env), ("encoder", encoder)) if x is not None}
    if "format" in given:  # the table of a config.toml, passed as keywords
        objects = {k: given[k] for k in ("env", *PARTS) if not isinstance(given.get(k, ""), str)}
        given = settings_in({k: x for k, x in given.items() if k not in objects}) | objects
    elif has_every_saved_setting(given):  # the tables of releases 1 and 2 state no format
        given = completed(given)
    # All the settings at once repeat an earlier run, and are not requests for each of them.
    repeats = "format" in settings or given.keys() >= TrainKeywords.__annotations__.keys()
    asked = given.keys() & {"device"} if repeats else given.keys()
    return start_run(
        given,
        asked,
        run_dir=run_dir,
        resume=resume,
        trust=trust,
        on_update=on_update,
        callback=callback,
        quiet=quiet,
    )


def start_run(
    settings: Mapping[str, Any],
    asked: Collection[str],
    *,
    run_dir: str | os.PathLike[str] | None,
    resume: bool,
    trust: bool,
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
    if isinstance(env, list | tuple):
        given.setdefault("num_envs", len(env))
    if run_dir is not None:
        require_utf8("run_dir", run_dir)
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
        config, envs = start_envs(config, factory, may_move=not (resume or given.get("vec")))
        stack.enter_context(envs)
        from vecenv.train.inference.agent import Agent
        from vecenv.train.model.parts import Parts
        from vecenv.train.run.display import Display, choose_display
        from vecenv.train.run.no_effect import reasons_of
        from vecenv.train.run.session import Session

        display = Display() if quiet or ranks.rank else choose_display(config, _films(envs))
        session = Session(config, envs, Parts(**objects), saved, resume, ranks)
        if factory is None and not config.native and has_port(env_factory(config)):
            session.notes.append("this env has a faster C port that plays the same: add --native")
        if not ranks.rank:
            new = newly_asked(config, given, asked, saved.config if saved and resume else None)
            warn_of_no_effect(config, new, reasons_of(session, saved is not None))
        if not ranks.rank and not quiet:
            passed = [*objects, *([] if factory is None else ["env"])]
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
        session.run(folder, log_file, display, factory, callback, on_update)
    progress = session.progress
    place = folder if run_dir and Path(run_dir).is_absolute() else shown(folder)
    agent = Agent(config, [policy.eval() for policy in session.policies])
    return Result(place, agent, progress.episode_return, progress.recent_return)


def _folder_to_resume(wanted: Path | None) -> Path:
    if wanted is None:
        raise InputError("resuming needs the run's folder: --resume FOLDER, or run_dir=")
    import_trainer()
    from vecenv.train.saving import checkpoint

    return checkpoint.find(shown(wanted)).absolute().parent


def _films(envs: VecEnv) -> bool:
    with contextlib.suppress(CallError):
        (metadata,) = engine_of(envs).apply(getattr, {0: ("metadata", None)})
        return isinstance(metadata, dict) and "rgb_array" in (metadata.get("render_modes") or ())
    return False
