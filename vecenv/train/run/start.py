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
from typing import TYPE_CHECKING, Any

from vecenv.adapters.factories import Factory, attribute_at
from vecenv.config.launch import env_factory, make_envs
from vecenv.config.settings import Config, configure
from vecenv.config.trust import check_names
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import CallError, InputError
from vecenv.machine import reserve_standard_streams
from vecenv.native import has_port
from vecenv.train.folder import LOG_NAME, locked, new_folder, require_unused, shown

if TYPE_CHECKING:
    from torch import nn

    from vecenv.train.agent import Agent
    from vecenv.train.checkpoint import Checkpoint
    from vecenv.train.ppo import Metrics

# What a resumed run cannot change, since the saved weights depend on it.
_FIXED = ("preset", "hidden_size", "lstm_layers", "encoders", "drop_keys", "text_bytes")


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
    encoder: nn.Module | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_update: Callable[[Metrics], object] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train a recurrent PPO agent. Ctrl-C and SIGTERM save a checkpoint before they end the run.

    Args:
        env: A preset, a Gymnasium id, "module:name", a factory, or a list with one for each env.
        encoder: Your own module from a batch of raw observations to (rows, features).
        run_dir: The run's folder; by default a new one under runs/.
        resume: Continue the run in `run_dir`, with its settings unless others are given.
        on_update: Called with each update's metrics. If it raises, the run is saved and stops.
        quiet: Print no summary or progress.
        settings: Any command-line setting, such as total_timesteps=100_000.

    Returns:
        The run's folder, the agent and its last mean return.

    Raises:
        InputError: A setting, the env's spaces or the folder cannot be used.
        NotFiniteError: An env or the loss gave a value that cannot be learnt from.
        WorkerError: An env raised, or its worker died.
    """
    factory = None if env is None or isinstance(env, str) else env
    if env is not None:
        settings["env"] = env if isinstance(env, str) else _name_of(env)
    if isinstance(env, list):
        settings.setdefault("num_envs", len(env))
    reserve_standard_streams()
    start = Path.cwd()  # an env or a callback may leave it
    wanted = None if run_dir is None else start / run_dir
    with contextlib.ExitStack() as stack:
        saved = None
        if resume:
            if wanted is None:
                raise InputError("resuming needs the run's folder: --resume FOLDER, or run_dir=")
            _import_trainer()
            from vecenv.train import checkpoint

            folder = checkpoint.find(shown(wanted)).absolute().parent
            log_file = stack.enter_context(locked(folder / LOG_NAME))
            saved = _checkpoint_to_resume(shown(wanted))  # only now can no other run change it
            config = _resumed_config(saved.config, settings)
            check_names(config, saved.path, own=settings)
        else:
            config = configure(settings)
            if wanted is not None:
                require_unused(wanted)
        config.to_toml()  # refuse what cannot be saved before any work is done
        if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs a package: pip install tensorboard")
        envs = stack.enter_context(make_envs(config, factory, meanwhile=_import_trainer))
        from vecenv.train.agent import Agent, pick_device
        from vecenv.train.run.display import Display, choose_display
        from vecenv.train.run.session import Session

        display = Display() if quiet else choose_display(config, encoder is not None, _films(envs))
        session = Session(config, envs, pick_device(config.device), encoder, saved)
        if factory is None and not config.native and has_port(env_factory(config)):
            session.notes.append("this env has a faster C port that plays the same: add --native")
        if not saved:
            folder = new_folder(config.env, wanted, start)
            log_file = stack.enter_context(locked(folder / LOG_NAME))
            require_unused(folder)  # another run may have come and gone since the first look
        session.run(folder, log_file, display, [on_update] if on_update else [])
    progress = session.progress
    place = folder if run_dir and Path(run_dir).is_absolute() else shown(folder)
    agent = Agent(config, session.policy)
    return Result(place, agent, progress.episode_return, progress.recent_return)


def _checkpoint_to_resume(path: Path) -> Checkpoint:
    """A resumed run saves to its folder's checkpoint.pt, which must not lose by that."""
    from vecenv.train import checkpoint

    saved = checkpoint.load(path)
    own = saved.path.with_name(checkpoint.FILE_NAME)
    if saved.path == own:
        return saved
    try:
        present = checkpoint.load(own)
    except InputError:
        return saved
    steps = [file.training["progress"]["step"] for file in (saved, present)]
    same_run = (saved.config.env, saved.config.seed) == (present.config.env, present.config.seed)
    if not same_run or steps[0] < steps[1]:
        raise InputError(
            f"resuming {saved.path}, at step {steps[0]:,}, would overwrite {own}, "
            f"{'which is' if same_run else 'of another run'} at step {steps[1]:,}. Copy it to a "
            "new folder, and resume it there"
        )
    return saved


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


def _name_of(factory: object) -> str:
    """A name by which the factory may be found again; a lambda's is only for people to read."""
    module = getattr(factory, "__module__", None) or type(factory).__module__
    script = getattr(sys.modules["__main__"], "__file__", None)
    if module == "__main__" and script:
        # Importing a script runs it, so it is named in a form that is never imported.
        return f"<{getattr(factory, '__qualname__', 'factory')} in {Path(script).name}>"
    name = getattr(factory, "__qualname__", "<factory>")
    found = attribute_at(sys.modules.get(module), name)
    return (
        f"{module}:{name}" if found == factory and module != "__main__" else f"<{name} in {module}>"
    )


def _resumed_config(before: Config, settings: dict[str, Any]) -> Config:
    config = before.updated(settings)
    for name in _FIXED:
        if getattr(config, name) != getattr(before, name):
            raise InputError(
                f"a resumed run cannot change {name}, which is {getattr(before, name)!r}"
            )
    return config
