"""Writes the files that are made from the source: `python docs/generate.py`."""

import inspect
import json
import re
from dataclasses import fields
from pathlib import Path

import vecenv
import vecenv.train
from vecenv.cli.arguments import MODES_OF, Options, flag
from vecenv.config.fields import field_type
from vecenv.config.settings import EVALUATION_SETTINGS, Config

NOTICE = "<!-- Written by docs/generate.py. Edit the source, and run that again. -->"


def signature(function):
    """Without annotations, which the docstring's words replace."""
    found = inspect.signature(function)
    kept = [
        p.replace(annotation=p.empty)
        for p in found.parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(kept))


def markdown(docstring):
    """Sections such as `Args:` become lists."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring))
    text = re.sub(
        r"^Returns:\n((?: {4}.*\n?)+)", lambda m: f"**Returns:** {unwrap(m[1])}\n", text, flags=re.M
    )
    text = re.sub(r"^(Args|Attributes|Raises):$", r"**\1:**\n", text, flags=re.M)
    return re.sub(r"^ {4}([\w.]+):", r"- `\1`:", text, flags=re.M).rstrip()


def unwrap(lines):
    return " ".join(lines.split())


def entry(name, value):
    if inspect.isfunction(value):
        return [f"### `{name}{signature(value)}`", markdown(value.__doc__)]
    takes = signature(value) if "Args:" in value.__doc__ else ""
    parts = [f"### `{name}{takes}`", markdown(value.__doc__)]
    if issubclass(value, Exception):
        parts.append(f"**Bases:** {', '.join(f'`{base.__name__}`' for base in value.__bases__)}")
    for member_name, member in vars(value).items():
        member = member.__func__ if isinstance(member, classmethod) else member
        if not member_name.startswith("_") and (
            inspect.isfunction(member) or isinstance(member, property)
        ):
            takes = signature(member) if inspect.isfunction(member) else ""
            parts += [f"#### `{name}.{member_name}{takes}`", markdown(member.__doc__)]
    return parts


def api():
    parts = [
        "# API reference",
        NOTICE,
        "These are all the public names. Everything else is private.",
    ]
    for module in (vecenv, vecenv.train, vecenv.compat):
        parts.append(f"## `{module.__name__}`")
        values = {name: getattr(module, name) for name in module.__all__ if name != "compat"}
        for name in sorted(
            values, key=lambda name: (inspect.isclass(values[name]), "Error" in name)
        ):
            parts += entry(name, values[name])
    return "\n\n".join(parts) + "\n"


def table(owner, heading, third_column):
    rows = [f"| flag | default | {heading} | meaning |", "| --- | --- | --- | --- |"]
    for field in fields(owner):
        default = f"`{getattr(owner(), field.name)}`"
        cells = (f"`{flag(field.name)}`", default, third_column(field), field.metadata["help"])
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def values_of(field):
    kind = field_type(field)
    if field.metadata["convert"]:
        return "a string, or a list" if field.name in ("env", "eval_env") else "a list"
    words = kind.choices or [kind.description, *(limit.description for limit in kind.limits)]
    if words[0] == "a string" and kind.limits:  # whose limit lists them
        words = words[1:]
    return ", ".join(dict.fromkeys(words))


def settings():
    parts = [
        "# Settings",
        NOTICE,
        "Each setting is a flag and, with underscores, a keyword of `train` and a key of a\n"
        "[config file](files.md#config-files). A true-or-false flag has a `--no-` form. A named\n"
        "task or a preset changes these defaults: add `--help` to a command to see its own.",
        table(Config, "values", values_of),
        "## Options of the command line alone",
        table(Options, "modes", lambda field: ", ".join(MODES_OF.get(field.name, ["all"]))),
    ]
    return "\n\n".join(parts) + "\n"


# Where a keyword takes more than the type in which its setting is saved.
KEYWORD_TYPES = {
    "env_kwargs": "Mapping[str, Any]",
    "wrappers": "Sequence[str | Callable[..., Any] | Mapping[str, Any]]",
    "init_from": "str | os.PathLike[str] | None",
    "demos": "str | os.PathLike[str] | None",
    "eval_env": "str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None",
    "search": "Mapping[str, Any]",
    "core": "str | Callable[..., Any]",
    "encoders": "Mapping[str, str]",
    "extra_loss": "str | Callable[..., Any] | None",
}


def keyword(field):
    kind = field_type(field)
    if kind.choices:
        annotation = f"Literal{json.dumps(kind.choices)}"
    else:
        annotation = "Sequence[str]" if kind.origin is tuple else kind.origin.__name__
    annotation += " | None" if kind.optional else ""
    return f"    {field.name}: {KEYWORD_TYPES.get(field.name, annotation)}\n"


def wrapped(line):
    """As ruff formats an annotation that is too long for its line."""
    name, _, annotation = line.rstrip().partition(": ")
    return line if len(line.rstrip()) <= 100 else f"{name}: (\n        {annotation}\n    )\n"


def keywords():
    by_name = {field.name: wrapped(keyword(field)) for field in fields(Config)}
    del by_name["env"], by_name["encoder"]  # which `train` names itself
    for_evaluation = "".join(by_name.pop(name) for name in EVALUATION_SETTINGS)
    return (
        '"""The settings as typed keywords, for editors. docs/generate.py writes this file."""\n\n'
        "import os\n"
        "from collections.abc import Callable, Mapping, Sequence\n"
        "from typing import Any, Literal, TypedDict\n\n\n"
        f"class EvalKeywords(TypedDict, total=False):\n{for_evaluation}\n\n"
        f"class TrainKeywords(EvalKeywords, total=False):\n{''.join(by_name.values())}"
    )


FILES = {
    "docs/reference/api.md": api,
    "docs/reference/settings.md": settings,
    "vecenv/config/keywords.py": keywords,
}

if __name__ == "__main__":
    for name, write in FILES.items():
        (Path(__file__).parents[1] / name).write_text(write(), encoding="utf-8")
