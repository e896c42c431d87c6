"""The command line: `python demo.py` and the installed `vecenv` command."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from vecenv.cli.arguments import parse
from vecenv.config.packages import needing_torch
from vecenv.errors import InputError, VecEnvError
from vecenv.machine import reserve_standard_streams


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a fault in an env, with 2 for bad input, or with 130 on Ctrl-C."""
    reserve_standard_streams()
    # As `python script.py` would, so that module:factory finds a file in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    atexit.register(gc.freeze)  # or the exit spends a third of a second scanning torch's objects
    try:
        command, settings = parse(sys.argv[1:] if argv is None else argv)
        # By name, so that checking an env does not wait for torch to load.
        with needing_torch():
            importlib.import_module(f"vecenv.cli.{command.mode}").run(command, settings)
    except (VecEnvError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
