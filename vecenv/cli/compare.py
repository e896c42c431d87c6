"""--mode compare"""

import json
import sys
from dataclasses import asdict
from typing import Any

from vecenv.cli.arguments import Command, require_no_settings
from vecenv.errors import InputError
from vecenv.train.experiments.comparison import Group, compare
from vecenv.train.metrics.chart import draw_chart
from vecenv.train.saving.folder import write_atomically


def run(command: Command, settings: dict[str, Any]) -> None:
    require_no_settings(command, settings)
    if not command.runs:
        raise InputError("--mode compare needs --runs, with run folders or folders that hold them")
    output = command.output
    if output and (output.suffix.lower() != ".png" or not output.parent.is_dir()):
        raise InputError(f"cannot save {output}: it must be a .png file in a folder that exists")
    groups, lines, notes = compare(command.runs, command.metric)
    for note in notes:
        print(f"note: {_printable(note)}", file=sys.stderr)
    print(json.dumps(list(map(asdict, groups))) if command.json else _table(groups))
    if output:
        title = f"{command.metric}: the mean of each group's runs, and their range"
        write_atomically(output, draw_chart(title, lines))
        if not command.json:
            print(f"saved {output}")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def _table(groups: list[Group]) -> str:
    rows = [["settings", "runs", "step", "mean", "std", "min", "max", "seconds"]]
    for group in groups:
        label = _printable(group.label)
        figures = (f"{x:.4g}" for x in (group.mean, group.std, group.min, group.max))
        rows.append(
            [label, str(len(group.runs)), f"{group.step:,}", *figures, f"{group.seconds:,.0f}"]
        )
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
