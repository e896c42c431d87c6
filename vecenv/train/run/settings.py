"""From the settings that a user gave to the run's Config. It refuses what it can before any work.

This imports torch only for a run that needs a checkpoint or a GPU.
"""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecenv.config.files import MAX_FILE_BYTES
from vecenv.config.saved import chosen_by_someone
from vecenv.config.settings import Config, configure
from vecenv.errors import InputError
from vecenv.train.demos.finding import find_data, require_minari
from vecenv.train.run.importing import import_trainer
from vecenv.train.saving.folder import require_unused, shown

if TYPE_CHECKING:
    from vecenv.train.saving.checkpoint import Checkpoint


def resolve_config(
    settings: dict[str, Any],
    objects: Collection[str],
    folder: Path | None,
    resume: bool,
    trust: bool,
) -> tuple[Config, Checkpoint | None]:
    """The config, and any checkpoint to start from. `objects` names the parts given as objects."""
    saved: Checkpoint | None
    if folder and resume:
        from vecenv.train.run.resume import to_resume

        config, saved = to_resume(shown(folder), settings, objects, trust)
        _require_loggers(config)
    else:
        config, saved = new_config(settings, objects, trust)
        if folder:
            require_unused(folder)
    return config, saved


def _require_loggers(config: Config) -> None:
    for name in ("tensorboard", "wandb"):  # each setting has its package's name
        if getattr(config, name) and not _is_installed(name):
            raise InputError(f"--{name} needs a package: pip install {name}")


def new_config(
    settings: dict[str, Any], objects: Collection[str], trust: bool
) -> tuple[Config, Checkpoint | None]:
    """That of a run that is not resumed, and the checkpoint of its `init_from`."""
    if settings.get("init_from") is None:
        config, saved = configure(settings), None
    else:
        Config().updated(settings)  # refuse a wrong one before the file is read
        import_trainer()
        from vecenv.train.run.resume import to_start_from

        config, saved = to_start_from(settings, objects, trust)
    if len(config.to_toml().encode()) > MAX_FILE_BYTES:
        raise InputError(
            f"env, env_kwargs and wrappers come to more than the {MAX_FILE_BYTES:,} bytes that "
            "config.toml may have: pass the large values in a factory"
        )
    _require_loggers(config)
    if config.demos is not None:
        require_minari("--demos")
        find_data(config.demos)
    return config, saved


def on_a_present_device(config: Config) -> Config:
    """An earlier run's device may be missing from this machine."""
    if config.device in ("auto", "cpu"):
        return config
    import_trainer()
    from vecenv.train.runtime.device import is_available

    if is_available(config.device):
        return config
    warnings.warn(
        f"the run was saved with device={config.device!r}, which this machine does not have, so "
        "it goes on with device='auto'",
        stacklevel=2,
    )
    return config.updated({"device": "auto"})


def _is_installed(package: str) -> bool:
    """A folder named wandb, which that package leaves behind, is found too, but has no origin."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def newly_asked(
    config: Config, given: Mapping[str, Any], asked: Collection[str], resumed: Config | None
) -> list[str]:
    """The settings that somebody chose for this run, and so expects to have an effect.

    The `given` ones that are not `asked` repeat an earlier run, as its config.toml does.
    """
    if resumed:  # what only repeats the checkpoint, as a restarted job does, asks for nothing
        return [name for name in asked if getattr(resumed, name) != getattr(config, name)]
    repeated = given.keys() - set(asked)  # that file may have been edited since
    return [*asked, *(repeated & chosen_by_someone(config))] if repeated else list(asked)
