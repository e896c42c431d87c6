"""What a run takes from a checkpoint: all of it to resume, or its network with `init_from`."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vecenv.config.names import BUILT_IN_CORES, NETWORK_PARTS, is_imported, is_unnamed
from vecenv.config.settings import Config, configure
from vecenv.config.trust import check_names
from vecenv.config.workers import backend_for
from vecenv.errors import InputError
from vecenv.presets.hyperparameters import PRESETS
from vecenv.train.model.kinds import keys_of_planes
from vecenv.train.saving import checkpoint
from vecenv.train.saving.checkpoint import Checkpoint
from vecenv.train.saving.folder import CHECKPOINT_NAME

# The saved weights depend on these, and on the parts, which a user may name in another way.
_NETWORK = (
    *("hidden_size", "lstm_layers", "feed", "encoders", "convolve_boards", "center_images"),
    *("drop_keys", "text_bytes", "teams", "critic_keys", "central_critic", "condition_on_text"),
)


def to_resume(
    path: Path, settings: Mapping[str, Any], objects: Collection[str], trust: bool
) -> tuple[Config, Checkpoint]:
    """`objects` are the parts that were passed as objects, whose names are never imported."""
    saved = _load_to_resume(path)
    settings = _with_saved_names(settings, saved)
    config = saved.config.updated(backend_for(vars(saved.config), settings) | settings)
    for name in ("preset", *_differences(config, saved)):
        if getattr(config, name) != (before := getattr(saved.config, name)):
            raise InputError(f"a resumed run cannot change {name}, which is {before!r}")
    check_names(config, saved.path, own=[*settings, *objects], trust=trust)
    return config, saved


def to_start_from(
    settings: Mapping[str, Any], objects: Collection[str], trust: bool
) -> tuple[Config, Checkpoint]:
    """With no `env`, every setting starts as the old run's. Otherwise only its network's do."""
    saved = checkpoint.load(settings["init_from"])
    old = asdict(saved.config) | backend_for(vars(saved.config), settings)
    # Its weights already hold what it cloned, and a run that only cloned has no steps to repeat.
    old |= {"demos": None, "clone_epochs": None}
    if not old["total_timesteps"]:
        del old["total_timesteps"]
    if "env" in settings:
        old = {name: old[name] for name in (*_NETWORK, *NETWORK_PARTS)}
    settings = _with_saved_names(settings, saved)
    config = configure(old | settings)
    if differing := _differences(config, saved):
        both = (
            f"{name} is {getattr(saved.config, name)!r} there, and {getattr(config, name)!r} here"
            for name in differing
        )
        raise InputError(f"cannot start from {saved.path}: {'; '.join(both)}")
    _warn_of_unused_preset(config, settings)
    inherited = old.keys() - settings.keys() - set(objects)
    check_names(config, saved.path, own=vars(config).keys() - inherited, trust=trust)
    return config, saved


def _warn_of_unused_preset(config: Config, settings: Mapping[str, Any]) -> None:
    preset = PRESETS.get(settings.get("preset") or "", {})
    names = [
        name
        for name in ("core", "feed", "condition_on_text", "drop_keys", "text_bytes")
        if name in preset and name not in settings and preset[name] != getattr(config, name)
    ]
    if names:
        warnings.warn(
            f"init_from keeps the old run's network, so the preset's {' and '.join(names)} will "
            "not be used",
            stacklevel=2,
        )


def _with_saved_names(settings: Mapping[str, Any], saved: Checkpoint) -> dict[str, Any]:
    """Passing an instance does not make a run forget the name that rebuilds it."""
    old = vars(saved.config)
    return {
        name: value
        for name, value in settings.items()
        if not (name in NETWORK_PARTS and is_unnamed(value) and is_imported(old[name]))
    }


def _has_planes(saved: Checkpoint) -> bool:
    config = saved.config
    return any(keys_of_planes(x.observations(config), config) for x in saved.policies)


def _differences(config: Config, saved: Checkpoint) -> list[str]:
    """The settings in which `config` describes another network than the saved one."""
    before = saved.config
    names = [name for name in _NETWORK if getattr(config, name) != getattr(before, name)]
    if "convolve_boards" in names and not _has_planes(saved):
        names.remove("convolve_boards")
    built_in = {config.core, before.core} & set(BUILT_IN_CORES)
    return [*names, "core"] if built_in and config.core != before.core else names


def _load_to_resume(path: Path) -> Checkpoint:
    """Load a file to resume, unless the run would then overwrite a later checkpoint.pt."""
    saved = checkpoint.load(path)
    own = saved.path.with_name(CHECKPOINT_NAME)
    if saved.path == own:
        return saved
    try:
        present = checkpoint.load(own)
    except InputError:
        return saved
    steps = [file.progress().step for file in (saved, present)]
    same_run = (saved.config.env, saved.config.seed) == (present.config.env, present.config.seed)
    if not same_run or steps[0] < steps[1]:
        raise InputError(
            f"resuming {saved.path}, at step {steps[0]:,}, would overwrite {own}, "
            f"{'which is' if same_run else 'of another run'} at step {steps[1]:,}. Copy it to a "
            "new folder, and resume it there"
        )
    return saved
