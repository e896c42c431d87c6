"""The command line that the benchmarks share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.arena import ROOT
from bench.report import Report, machine


def options(description: str | None, seconds: float, repeats: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=seconds, help="of each run")
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    return parser


def add_jax_option(parser: argparse.ArgumentParser) -> None:
    default = ROOT / ".venv-jax/bin/python"
    parser.add_argument("--jax", type=Path, default=default, help="the Python that has JAX")


def run_sections(
    name: str, parser: argparse.ArgumentParser, *sections: Callable[[Report, Any], None]
) -> None:
    """The main function of a benchmark whose sections may be chosen by name."""
    known = {section.__name__: section for section in sections}
    parser.add_argument("sections", nargs="*", help=", ".join(known))
    args = parser.parse_args()
    if unknown := set(args.sections) - set(known):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(machine())
    report = Report()
    for chosen in dict.fromkeys(args.sections or known):
        known[chosen](report, args)
    report.finish(args.out, name)
