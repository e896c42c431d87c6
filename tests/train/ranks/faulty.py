"""The command line, on a rank that signals itself in its third update if FAULT names it.

FAULT is RANK:SIGNAL. It happens only once in a folder. With APART, ranks act as if on two machines.
"""

import os
import signal
from pathlib import Path

from tests.loopback import require_loopback
from vecenv.cli import main
from vecenv.train.learn import ppo
from vecenv.train.ranks import group, watch

require_loopback()
rank, _, name = os.environ["FAULT"].partition(":")
update, updates = ppo.Learner.update, []


def update_or_fail(learner, *args):
    updates.append(None)
    # Only now, so that a rank that is slow to start is not taken for a frozen one.
    if len(updates) == 2 and name == "SIGSTOP" and os.environ["RANK"] != rank:
        watch.SILENT_TICKS, watch.GRACE_TICKS = 12, 4
    if len(updates) != 3 or os.environ["RANK"] != rank or Path("failed").exists():
        return update(learner, *args)
    Path("failed").touch()
    if name != "SIGINT":
        os.kill(os.getpid(), signal.Signals[name])
    metrics = update(learner, *args)  # by its end, every rank has begun this update
    if name == "SIGINT":
        os.kill(os.getppid(), signal.SIGINT)  # torchrun passes it on to each rank
    return metrics


ppo.Learner.update = update_or_fail
if "APART" in os.environ:
    group._Place.process = lambda place: (
        None if place.pid != os.getpid() else group.psutil.Process()
    )
main()
