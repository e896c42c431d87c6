"""Turns the command line into a mode's options and the settings that the user gave."""

import argparse
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import tyro

from vecenv.config.presets import PRESETS
from vecenv.config.settings import Config, configure, read_toml
from vecenv.errors import InputError, suggest


@dataclass(frozen=True)
class Command:
    mode: Literal["train", "eval", "check", "autotune", "sweep"] = "train"
    """Train an agent, evaluate one, check an env, tune the engine, or search hyperparameters."""
    config: Path | None = None
    """A TOML file of settings. It overrides the preset, and flags override it."""
    run_dir: Path | None = None
    """train, sweep: the folder to write; None makes a new one under runs/."""
    resume: bool = False
    """train, sweep: continue the run in --run-dir. `--resume FOLDER` says both."""
    checkpoint: Path | None = None
    """eval: a checkpoint file or a run folder."""
    episodes: int = 100
    """eval: how many episodes to play."""
    deterministic: bool = False
    """eval: take the likeliest action instead of sampling."""
    gif: Path | None = None
    """eval: save a few episodes to this file."""
    json: bool = False
    """eval, check, autotune: print one JSON object."""
    trials: int = 20
    """sweep: how many trials, in all."""
    seconds: float = 20.0
    """autotune: the time to spend."""
    max_memory_mb: float | None = None
    """autotune: the most that the engine may take; None is four fifths of what is free."""


_MODES_OF = {
    "run_dir": ("train", "sweep"),
    "resume": ("train", "sweep"),
    "json": ("eval", "check", "autotune"),
    **dict.fromkeys(("seconds", "max_memory_mb"), ("autotune",)),
    "trials": ("sweep",),
    **dict.fromkeys(("checkpoint", "episodes", "deterministic", "gif"), ("eval",)),
}
_SETTINGS = [field.name for field in fields(Config)]


@dataclass(frozen=True)
class _Flags(Config):
    def __post_init__(self) -> None:
        """Checked later, where the error is one line and not a box of tyro's."""


@dataclass(frozen=True)
class _Arguments:
    command: Command
    settings: _Flags


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    """The settings are only those in the config file or on the command line."""
    argv = _with_resume_folder([part for word in argv for part in _split(word)])
    named = _flag_names(argv)
    # The preset and the file supply the defaults, which --help shows, so they are read first.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--env", nargs="?")
    early.add_argument("--config", nargs="?")
    early.add_argument("--native", action=argparse.BooleanOptionalAction)
    known, _ = early.parse_known_args(argv)
    given = read_toml(known.config) if known.config else {}
    chosen = {"env": known.env, "native": known.native}
    defaults = configure(given | {name: x for name, x in chosen.items() if x is not None})
    parsed = tyro.cli(
        _Arguments,
        args=argv,
        default=_Arguments(Command(), _Flags(**vars(defaults))),
        description=f"Train and evaluate recurrent PPO agents. Presets: {', '.join(PRESETS)}.",
        config=(tyro.conf.OmitArgPrefixes,),
        registry=_json_tables(),
    )
    command = parsed.command
    for name in named:
        if command.mode not in _MODES_OF.get(name, (command.mode,)):
            raise InputError(f"{_flag(name)} is for --mode {' or '.join(_MODES_OF[name])}")
    return command, given | {
        name: getattr(parsed.settings, name) for name in named if name in _SETTINGS
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]


def _flag_names(argv: Sequence[str]) -> list[str]:
    """The fields that flags name. Refuses an unknown flag in one line, with its near matches."""
    every = fields(Command) + fields(Config)
    known = {_flag(field.name): field.name for field in every} | {"--help": "help"}
    known |= {_flag(f"no_{field.name}"): field.name for field in every if field.type is bool}
    flags = [word.replace("_", "-") for word in argv if word.startswith("--")]
    for flag in flags:
        if flag not in known:
            raise InputError(
                f"there is no flag {flag}.{suggest(flag, known)} --help lists them all"
            )
    return [known[flag] for flag in flags]


def _with_resume_folder(argv: list[str]) -> list[str]:
    for at, (word, following) in enumerate(itertools.pairwise(argv)):
        if word == "--resume" and not following.startswith("-"):
            return [*argv[: at + 1], "--run-dir", *argv[at + 1 :]]
    return argv


def _json_tables() -> tyro.constructors.ConstructorRegistry:
    """Has a dict setting written as one JSON object."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if info.type != dict[str, Any]:
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar="JSON",
            instance_from_str=lambda words: json.loads(words[0]),
            is_instance=lambda value: isinstance(value, dict),
            str_from_instance=lambda value: [json.dumps(value)],
        )

    return registry
