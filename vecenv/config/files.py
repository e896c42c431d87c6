"""Reads the settings in a config file."""

import codecs
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vecenv.config import toml
from vecenv.config.formats import RUN_FORMAT
from vecenv.config.saved import (
    FIRST_STATED_FORMAT,
    completed,
    completed_in_format,
    is_of_a_saved_run,
)
from vecenv.config.settings import Config
from vecenv.errors import InputError

MAX_FILE_BYTES = 1 << 20


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a file, checked."""
    return read_config_file(path)[0]


def read_config_file(path: str | os.PathLike[str]) -> tuple[dict[str, Any], bool]:
    """The settings in a file, and whether a run or a sweep wrote it."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"a config may have at most {MAX_FILE_BYTES:,} bytes")
        # Notepad and PowerShell write a byte-order mark, the latter often with UTF-16.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        table = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
        settings = settings_in(table)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (at byte {error.start}): save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    return settings, "format" in table or is_of_a_saved_run(table)


def settings_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the TOML table of a config file stands for, checked."""
    settings = dict(table)
    stated = settings.pop("format", None)
    if stated is not None and (type(stated) is not int or stated < FIRST_STATED_FORMAT):
        raise InputError(
            f"format must be a whole number, {FIRST_STATED_FORMAT} or more, got {stated!r}. A "
            "file that you write yourself needs none"
        )
    if stated is not None and stated > RUN_FORMAT:
        raise InputError(
            f"it has format {stated}, newer than this vecenv's {RUN_FORMAT}: upgrade vecenv"
        )
    settings = {name: toml.decoded(value) for name, value in settings.items()}
    Config().updated(settings)
    return completed(settings) if stated is None else completed_in_format(settings, stated)
