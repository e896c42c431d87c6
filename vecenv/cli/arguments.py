"""Turns the command line into a mode's options and the settings that the user gave."""

import argparse
import ast
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

from vecenv.config.fields import field_type, require_utf8, setting
from vecenv.config.files import read_config_file
from vecenv.config.names import env_list
from vecenv.config.settings import Config, configure
from vecenv.config.trust import check_names
from vecenv.config.workers import backend_for
from vecenv.errors import InputError, suggest
from vecenv.presets.tasks import TASKS


@dataclass(frozen=True)
class Options:
    """The flags that are not settings of a run."""

    mode: Literal["train", "eval", "check", "autotune", "sweep", "compare", "export", "record"] = (
        setting(
            "train",
            "Train an agent, evaluate one, check an env, tune the engine, search hyperparameters, "
            "compare runs, export an agent to ONNX, or record its episodes as a Minari dataset.",
        )
    )
    config: Path | None = setting(
        None, "A TOML file of settings. It overrides a preset and a named task; flags override it."
    )
    run_dir: Path | None = setting(None, "The folder to write; None makes a new one under runs/.")
    resume: bool = setting(False, "Continue the run in --run-dir. --resume FOLDER says both.")
    resume_or_start: bool = setting(
        False, "Resume --run-dir if it holds a run, and otherwise start one there."
    )
    seeds: tuple[int, ...] = setting(
        (), "Make a run for each of these seeds, side by side, and then compare them."
    )
    jobs: int | None = setting(
        None, "How many runs or trials go at once; None is a seed for each core, or one trial."
    )
    trust: bool = setting(
        False, "Let a checkpoint or a config file name any factory. Only for files that you trust."
    )
    checkpoint: Path | None = setting(None, "A checkpoint file or a run folder.")
    episodes: int = setting(100, "How many episodes to play.")
    deterministic: bool = setting(False, "Take the likeliest action instead of sampling.")
    opponent: str | None = setting(
        None, "Who plays the other seats: random, or a checkpoint. After self-play, random."
    )
    seat: str | None = setting(
        None, "The agent's name, or the start of several, to play as; None takes each in turn."
    )
    render: bool = setting(False, "Watch the episodes in the env's own window.")
    video: Path | None = setting(
        None, "Save a few episodes to this file, in the format of its name: .mp4, .webm, .gif, ..."
    )
    gif: Path | None = setting(None, "Save a few episodes as a GIF.")
    runs: tuple[Path, ...] = setting((), "Run folders, or folders that hold them.")
    metric: str = setting("recent_return", "The metric to draw and to tabulate.")
    output: tuple[Path, ...] = setting(
        (),
        "What to write: an .onnx file, a dataset's folder, or any .png, .pdf, "
        ".svg, .csv and .json files of a comparison.",
    )
    team: str | None = setting(None, "The team whose policy, or whose episodes, to write.")
    probabilities: bool = setting(False, "Give the file an output of each choice's probability.")
    json: bool = setting(False, "Print the result as JSON.")
    trials: int = setting(20, "How many trials, in all.")
    seconds: float = setting(20.0, "The time to spend.")
    max_memory_mb: float | None = setting(
        None, "The most that the engine may take; None is four fifths of what is free."
    )


@dataclass(frozen=True)
class Command(Options):
    set_by_file: frozenset[str] = frozenset()  # the settings that --config gave, and no flag did
    repeated: frozenset[str] = frozenset()  # the same, if a run or a sweep wrote that file


# The options that only some modes take.
MODES_OF = {
    "run_dir": ("train", "sweep"),
    **dict.fromkeys(("resume", "resume_or_start", "jobs"), ("train", "sweep")),
    "seeds": ("train",),
    "json": ("eval", "check", "autotune", "compare"),
    **dict.fromkeys(("seconds", "max_memory_mb"), ("autotune",)),
    "trials": ("sweep",),
    "probabilities": ("export",),
    "checkpoint": ("eval", "export", "record"),
    **dict.fromkeys(("episodes", "deterministic"), ("eval", "record")),
    **dict.fromkeys(("render", "video", "gif", "opponent", "seat"), ("eval",)),
    "team": ("export", "record"),
    **dict.fromkeys(("runs", "metric"), ("compare",)),
    "output": ("compare", "export", "record"),
}
# The settings that the modes which train nothing use.
_ENGINE_SETTINGS = (
    *("env", "preset", "wrappers", "env_kwargs", "native", "drop_keys", "text_bytes", "max_items"),
    *("vec", "num_envs", "num_workers", "env_batch_size", "timeout", "max_restarts"),
)
_SETTINGS_OF = {"autotune": _ENGINE_SETTINGS, "check": (*_ENGINE_SETTINGS, "seed", "teams")}
_JSON_WORDS = {"true": True, "false": False, "null": None}


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    """The settings are only those in the config file or on the command line."""
    parser = _Parser()
    namespace, unknown = parser.parse_known_args([part for word in argv for part in _split(word)])
    if unknown:
        raise InputError(
            f"there is no flag {unknown[0]}.{suggest(unknown[0], parser.flags)} "
            "--help lists them all"
        )
    given = vars(namespace)
    wants_help = given.pop("help", False)
    if isinstance(given.get("resume"), Path):
        given |= {"resume": True, "run_dir": given["resume"]}
    options = {f.name: given.pop(f.name) for f in fields(Options) if f.name in given}
    for name, value in options.items():
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path | str):
                require_utf8(flag(name), path)
    file = options.get("config")
    from_file, is_of_a_run = read_config_file(file) if file else ({}, False)
    if is_of_a_run:
        from_file |= backend_for(vars(Config()) | from_file, given)
    settings, set_by_file = from_file | given, frozenset(from_file.keys() - given.keys())
    repeated = set_by_file if is_of_a_run else frozenset()
    command = Command(**options, set_by_file=set_by_file, repeated=repeated)
    config = Config().updated(settings)  # this checks them; the mode adds a task's and a preset's
    if wants_help:
        parser.print_help_with(vars(Command()) | vars(configure(settings)))
        parser.exit()
    for name in options:
        if command.mode not in MODES_OF.get(name, (command.mode,)):
            raise InputError(f"{flag(name)} is for --mode {' or '.join(MODES_OF[name])}")
    if command.mode in _SETTINGS_OF:
        if env_list(config.env):
            raise InputError(f"--mode {command.mode} takes one env, but env is a list")
        # A config file may serve training too, so only flags are warned of.
        for name in sorted(given.keys() - _SETTINGS_OF[command.mode]):
            warnings.warn(f"{flag(name)} has no effect on --mode {command.mode}", stacklevel=1)
    if file:
        check_names(config, file, own=vars(config).keys() - set_by_file, trust=command.trust)
    return command, {name: getattr(config, name) for name in settings}


def require_no_settings(command: Command, settings: dict[str, Any]) -> None:
    if settings:
        raise InputError(f"{flag(next(iter(settings)))} has no effect on --mode {command.mode}")


def one_output(command: Command, what: str) -> Path:
    if len(command.output) != 1:
        raise InputError(f"--mode {command.mode} needs one --output {what}")
    return command.output[0]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(word: str) -> list[str]:
    """`--num_envs=4` means `--num-envs 4`."""
    if not word.startswith("--"):
        return [word]
    name, *value = word.removeprefix("--").split("=", 1)
    return [flag(name), *value]


class _Parser(argparse.ArgumentParser):
    """A flag for each field of Options and Config. A flag that is not given sets nothing."""

    def __init__(self) -> None:
        super().__init__(
            usage="%(prog)s [--mode MODE] [--env ENV] [flags]",
            description=f"Train and evaluate recurrent PPO. Named tasks: {', '.join(TASKS)}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            add_help=False,
        )
        self.add_argument("-h", "--help", action="store_true", help="Show this, and exit.")
        self.add_argument("--no-resume", dest="resume", action="store_false", help="The default.")
        settings = self.add_argument_group("settings (defaults follow --env and --preset)")
        self.fields = [
            group.add_argument(flag(field.name), help=_help(field), **_syntax(field))
            for group, owner in ((self, Options), (settings, Config))
            for field in fields(owner)
        ]
        self.flags = [name for action in self.fields for name in action.option_strings]

    def print_help_with(self, defaults: dict[str, Any]) -> None:
        for action in self.fields:
            action.help = f"{action.help} (default: {defaults[action.dest]})".replace("%", "%%")
        self.print_help()

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _help(field: Field[Any]) -> str:
    modes = f"{', '.join(MODES_OF[field.name])}: " if field.name in MODES_OF else ""
    return f"{modes}{field.metadata['help']}"


def _syntax(field: Field[Any]) -> dict[str, Any]:
    """How a field is written, as arguments of `add_argument`. Config checks a setting's value."""
    kind = field_type(field)
    if field.name == "resume":
        return {"nargs": "?", "const": True, "type": Path, "metavar": "FOLDER"}
    if kind.origin is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.name == "wrappers":
        return {"nargs": "*", "type": _name_or_json, "metavar": "MODULE:NAME"}
    if field.name == "runs":
        return {"nargs": "+", "type": Path, "metavar": "FOLDER"}
    if field.name == "output":
        return {"nargs": "+", "type": Path, "metavar": "PATH"}
    if field.name == "seeds":
        return {"nargs": "+", "type": int, "metavar": "SEED"}
    if kind.origin is tuple:
        return {"nargs": "*", "metavar": {"teams": "PREFIX", "feed": "WHAT"}.get(field.name, "KEY")}
    if kind.origin is dict:
        return {"type": _json, "metavar": "JSON"}
    if kind.choices:
        return {"choices": kind.choices}
    convert = _or_none(kind.base) if kind.optional else kind.base
    return {"type": convert, "metavar": kind.base.__name__.upper()}


def _json(word: str) -> Any:
    """JSON, or else a Python literal, which can hold tuples and keys that are not strings."""
    try:
        return json.loads(word)
    except (ValueError, RecursionError) as error:
        fault = error
    try:
        return ast.literal_eval(_JsonWords().visit(ast.parse(word.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        message = f"{word!r} is not JSON ({fault}), nor a Python literal"
        raise argparse.ArgumentTypeError(message) from None


class _JsonWords(ast.NodeTransformer):
    """Lets a tuple be added to JSON that holds true, false or null."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _name_or_json(word: str) -> Any:
    return _json(word) if word.lstrip().startswith("{") else word


def _or_none(kind: type) -> Callable[[str], Any]:
    def convert(word: str) -> Any:
        return None if word == "None" else kind(word)

    convert.__name__ = kind.__name__  # which argparse names when it refuses a word
    return convert
