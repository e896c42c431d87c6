"""--mode compare"""

import sys
from typing import Any

from vecenv.cli.arguments import Command, require_no_settings
from vecenv.errors import InputError, printable
from vecenv.train.experiments.comparison import compare
from vecenv.train.experiments.outputs import require_writable, write_comparison
from vecenv.train.experiments.tables import as_json, as_text


def run(command: Command, settings: dict[str, Any]) -> None:
    require_no_settings(command, settings)
    if not command.runs:
        raise InputError("--mode compare needs --runs, with run folders or folders that hold them")
    require_writable(command.output)
    comparison = compare(command.runs, command.metric)
    for note in comparison.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    print(as_json(comparison) if command.json else as_text(comparison))
    write_comparison(comparison, command.output)
    if not command.json:
        for file in command.output:
            print(f"saved {file}")
