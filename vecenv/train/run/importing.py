"""Importing the trainer, and with it torch, which takes seconds."""

import gc
import importlib
import sys

from vecenv.config.packages import needing_torch


def import_trainer() -> None:
    """The garbage collector would scan torch's objects again and again as they are made."""
    if "vecenv.train.run.session" in sys.modules:
        return
    collecting = gc.isenabled()
    gc.disable()
    try:
        with needing_torch():
            importlib.import_module("vecenv.train.run.session")
        if not gc.get_freeze_count():
            gc.freeze()  # these two move them to the oldest generation, unscanned
            gc.unfreeze()
    finally:
        if collecting:
            gc.enable()
