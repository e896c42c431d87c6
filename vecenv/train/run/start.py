"""`train`: from its arguments to a finished run.

Importing torch takes seconds, so this module does it late, while the workers are starting.
"""

from __future__ import annotations

import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecenv.adapters.factories import Factory
from vecenv.config.launch import make_envs
from vecenv.config.presets import factory_for
from vecenv.config.settings import Config, configure
from vecenv.errors import InputError
from vecenv.native import has_port
from vecenv.train.run.folder import new_folder, require_unused

if TYPE_CHECKING:
    from torch import nn

    from vecenv.train.agent import Agent
    from vecenv.train.ppo import Metrics

# What a resumed run cannot change, since the saved weights depend on it.
_FIXED = ("hidden_size", "lstm_layers", "encoders", "drop_keys", "text_bytes")


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        run_dir: The run's folder.
        agent: The trained agent.
        episode_return: The mean of the last 200 episodes; None if none ended.
    """

    run_dir: Path
    agent: Agent
    episode_return: float | None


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
        quiet: Print nothing.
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
    saved = None
    if resume:
        if run_dir is None:
            raise InputError("resuming needs the run's folder: --resume FOLDER, or run_dir=")
        _import_trainer()
        from vecenv.train import checkpoint

        saved = checkpoint.load(run_dir)
        config = _resumed_config(saved.config, settings)
    else:
        config = configure(settings)
        if run_dir is not None:
            require_unused(run_dir)
    config.to_toml()  # refuse what cannot be saved before any work is done
    if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs a package: pip install tensorboard")
    with make_envs(config, factory, meanwhile=_import_trainer) as envs:
        from vecenv.train.agent import Agent, pick_device
        from vecenv.train.run.display import Display, choose_display
        from vecenv.train.run.session import Session

        session = Session(config, envs, pick_device(config.device), encoder, saved)
        if factory is None and not config.native and has_port(factory_for(config.env)):
            session.notes.append("this env has a faster C port that plays the same: add --native")
        folder = saved.path.parent if saved else new_folder(config.env, run_dir)
        display = Display() if quiet else choose_display(config)
        session.run(folder, display, [on_update] if on_update else [])
    return Result(folder, Agent(config, session.policy), session.progress.episode_return)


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
    return f"<{name} in {module}>" if "<" in name or module == "__main__" else f"{module}:{name}"


def _resumed_config(before: Config, settings: dict[str, Any]) -> Config:
    config = before.updated(settings)
    for name in _FIXED:
        if getattr(config, name) != getattr(before, name):
            raise InputError(
                f"a resumed run cannot change {name}, which is {getattr(before, name)!r}"
            )
    return config
