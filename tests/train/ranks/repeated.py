"""A rank with no torchrun, which trains a run in each folder that it is given.

After each run, rank 0 stays busy until rank 1 has come to meet it again, as if it alone evaluated.
"""

import gc
import os
import sys
from pathlib import Path

import torch.distributed as dist

from tests.loopback import require_loopback
from tests.processes import eventually
from vecenv.train import train

require_loopback()
SMALL = {"vec": "serial", "num_envs": 2, "segment_length": 8, "hidden_size": 8, "device": "cpu"}
NEXT = {"a": "b", "b": "c"}
rendezvous = dist.rendezvous


def rendezvous_and_say_so(*args, **kwargs):
    for found in rendezvous(*args, **kwargs):
        Path(f"rank-{os.environ['RANK']}-came-for-{folder}").touch()
        yield found


dist.rendezvous = rendezvous_and_say_so
for folder in sys.argv[1:]:
    train("CartPole-v1", run_dir=folder, total_timesteps=32, quiet=True, **SMALL)
    if os.environ["RANK"] == "0" and folder in NEXT:
        gc.collect()
        assert eventually(Path(f"rank-1-came-for-{NEXT[folder]}").exists)
