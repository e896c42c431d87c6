"""The command line, on a rank that signals itself in its third update if FAULT names it.

FAULT is RANK:SIGNAL. It happens only once in a folder. With APART, ranks act as if on two machines.
"""

import os
import signal
from pathlib import Path

from tests.loopback import require_loopback
from vecenv.cli import main
from vecenv.train import ppo
from vecenv.train.ranks import group, watch

require_loopback()
rank, _, name = os.environ["FAULT"].partition(":")
update, updates = ppo.Learner.update, []


def update_or_fail(learner, *args):
    updates.append(None)
    if len(updates) == 3 and os.environ["RANK"] == rank and not Path("failed").exists():
        Path("failed").touch()
        os.kill(os.getppid() if name == "SIGINT" else os.getpid(), signal.Signals[name])
    return update(learner, *args)


ppo.Learner.update = update_or_fail
if "APART" in os.environ:
    group._Place.process = lambda place: (
        None if place.pid != os.getpid() else group.psutil.Process()
    )
if name == "SIGSTOP":
    watch.SILENT_TICKS, watch.GRACE_TICKS = 12, 4
main()
