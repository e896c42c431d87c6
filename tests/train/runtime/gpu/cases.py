"""Runs that between them take every branch of the code that is on a device."""

from functools import partial

import numpy as np
from gymnasium import spaces

from tests.envs import Sampler, Village
from tests.games import Table

PICTURES = spaces.Dict(
    colour=spaces.Box(0, 255, (40, 40, 3), np.uint8),
    depth=spaces.Box(0, 65535, (40, 40), np.uint16),
    ids=spaces.MultiDiscrete([300, 4]),
    words=spaces.Text(9),
)
MIXED = spaces.Dict(a=spaces.MultiDiscrete([2, 5]), b=spaces.Box(-1, 1, (2,)))
NUMBERS = partial(Sampler, spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)))
POOL = {"num_envs": 6, "num_workers": 3, "env_batch_size": 2}
FEED = ["action", "reward"]

CASES = {
    "a grid": ("MiniGrid-LavaGapS5-v0", {"env_kwargs": {"max_steps": 5}, "scale_rare_ids": True}),
    "two layers in a pool": (NUMBERS, {"lstm_layers": 2, "feed": FEED} | POOL),
    "no memory": (NUMBERS, {"lstm_layers": 0}),
    "masks and a GRU": ("Taxi", {"core": "gru", "env_kwargs": {"max_episode_steps": 6}}),
    "images and mixed actions": (partial(Sampler, PICTURES, MIXED), {}),
    "agents that die": (Village, {}),
    "turns": (Table, {"core": "lru", "feed": FEED}),
    "own parts": (
        NUMBERS,
        {
            "encoder": "tests.train.parts:encoder",
            "core": "examples.attention_core:Attention",
            "extra_loss": "tests.train.parts:ValueCopy",
        },
    ),
}
