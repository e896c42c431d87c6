"""Finds a Minari dataset on this machine. It imports neither Minari nor torch."""

import importlib.util
import os
from pathlib import Path

from vecenv.errors import InputError


def require_minari(what: str) -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise InputError(f'{what} needs a package: pip install "minari[hdf5]"')


def datasets_folder() -> Path:
    """Where Minari keeps datasets by their ids. Its own function would make the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def find_data(name: str) -> Path:
    """The folder with the metadata of a dataset's folder, or of a local dataset's id."""
    for folder in (Path(name) / "data", Path(name), datasets_folder() / name / "data"):
        if os.path.isfile(folder / "metadata.json"):
            return folder
    raise InputError(
        f"demos: {name!r} is neither a Minari dataset's folder nor the id of one in "
        f"{datasets_folder()}. An id ends in its version, such as -v0. vecenv downloads nothing: "
        "for a published one, run `minari download`"
    )
