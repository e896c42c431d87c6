"""Writes a comparison in the format that each file's name says."""

from collections.abc import Sequence
from pathlib import Path

from vecenv.errors import InputError
from vecenv.train.experiments.comparison import Comparison
from vecenv.train.experiments.tables import as_csv, as_json
from vecenv.train.saving.folder import write_atomically

_TABLES = {".csv": as_csv, ".json": as_json}
_SUFFIXES = (".png", ".pdf", ".svg", *_TABLES)


def require_writable(files: Sequence[Path]) -> None:
    for file in files:
        if file.suffix.lower() not in _SUFFIXES or not file.parent.is_dir():
            raise InputError(
                f"cannot save {file}: it must be a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} "
                "file in a folder that exists"
            )


def write_comparison(comparison: Comparison, files: Sequence[Path]) -> None:
    for file in files:
        if (suffix := file.suffix.lower()) in _TABLES:
            write_atomically(file, _TABLES[suffix](comparison).encode())
        else:
            from vecenv.train.experiments.figure import draw  # matplotlib is slow to import

            write_atomically(file, draw(comparison, suffix.removeprefix(".")))
