"""The settings of a saved run. Those that its release did not have keep the old behaviour."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from vecenv.config.fields import field_type
from vecenv.config.settings import Config, configure
from vecenv.rows.spaces import MAX_ITEMS

# Settings that old files lack, at the values that do what runs did without them, unless None does.
_BEFORE_THEY_EXISTED = {
    "native": False,
    "compiled": True,
    "wrappers": (),
    "value_init": "zero",
    "min_return_std": 0.1,
    "exploration_bonus": 0.0,
    "eval_episodes": 20,
    "log_infos": (),
    "wandb": False,
    "core": "lstm",
    "center_images": False,
    "max_items": MAX_ITEMS,
    "teams": (),
    "self_play": False,
    "snapshot_every": 10_000,
    "forget_bias": 0.0,
    "scale_rare_ids": False,
    "episodic_bonus": 0.0,
    "whole_segments": True,
    "feed": (),
    "convolve_boards": False,
    "critic_keys": (),
    "central_critic": False,
    "search": {},
    "condition_on_text": False,
}
_OPTIONAL = [field.name for field in fields(Config) if field_type(field).optional]
_ALWAYS_SAVED = vars(Config()).keys() - _OPTIONAL - _BEFORE_THEY_EXISTED.keys()
FIRST_STATED_FORMAT = 5
# The settings that came after that format, and the format that each came in.
_ADDED_IN_FORMAT = {"whole_segments": 6, "feed": 8, "convolve_boards": 8}
_ADDED_IN_FORMAT |= dict.fromkeys(("critic_keys", "central_critic", "search"), 9)
_ADDED_IN_FORMAT |= {"condition_on_text": 10}
_MOST_DELETED_LINES = 3


def has_every_saved_setting(settings: Mapping[str, Any]) -> bool:
    """Whether it has all that a run of any release saves."""
    return settings.keys() >= _ALWAYS_SAVED


def is_of_a_saved_run(settings: Mapping[str, Any]) -> bool:
    """For a file that states no format. Nobody writes nearly every setting by hand."""
    missing = _ALWAYS_SAVED - settings.keys()
    rarely_by_hand = {"drop_keys", "encoders", "text_bytes"}
    return len(missing) <= _MOST_DELETED_LINES and not rarely_by_hand <= missing


def completed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Where `settings` are all those of a saved run, add what it left out or did not yet know.

    Neither a new default nor a retuned task or preset can then change that run.
    """
    if not is_of_a_saved_run(settings):
        return dict(settings)
    # TOML has no None. A file that has `value_init` knew of `min_return_std`, which came with it.
    # So did one that has nearly all the later settings, if its `value_init` was deleted.
    lacking = _BEFORE_THEY_EXISTED.keys() - settings.keys() - {"min_return_std", *_ADDED_IN_FORMAT}
    is_recent = len(lacking) <= _MOST_DELETED_LINES
    unset = {"min_return_std": None} if "value_init" in settings or is_recent else {}
    return dict.fromkeys(_OPTIONAL) | _BEFORE_THEY_EXISTED | unset | dict(settings)


def completed_in_format(settings: Mapping[str, Any], stated: int) -> dict[str, Any]:
    """The same for a file that states its format, which says what the file could have held."""
    later = {
        name: _BEFORE_THEY_EXISTED[name]
        for name, added_in in _ADDED_IN_FORMAT.items()
        if stated < added_in
    }
    return dict.fromkeys(_OPTIONAL) | later | dict(settings)


def chosen_by_someone(config: Config) -> set[str]:
    """The settings that are no task's or preset's, and no default of this or an earlier release."""
    names = ("env", "preset", "native", "drop_keys", "text_bytes")
    task = {name: getattr(config, name) for name in names}
    usual = vars(configure(task))
    with_memory = vars(configure(task | {"lstm_layers": 1})) if config.lstm_layers else usual
    return {
        name
        for name, value in vars(config).items()
        if value
        not in (usual[name], with_memory[name], _BEFORE_THEY_EXISTED.get(name, usual[name]))
    }
