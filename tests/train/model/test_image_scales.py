"""Images and boards whose Box's bound does not suit their numbers are warned of."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces


class Planes(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, bounds, values):
        high = np.full((6, 6, 2), bounds, np.float32)
        self.observation_space = spaces.Box(np.zeros_like(high), high)
        self.obs = np.full_like(high, values)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("bounds", "values", "message"),
    [
        ((1, 100), (1, 60), "divided by 100, but a part ends at 1\\."),
        (65535, 1, "divided by 65535, but so far reaches only 1\\."),
        (1, 255, "reaches 255, past its Box's bound of 1"),
        (np.inf, 5000, "reaches 5000, and has no bound"),
    ],
)
def test_a_poor_scale_is_warned_of(fit, bounds, values, message):
    with pytest.warns(UserWarning, match=f"learn little from 'obs'.*{message}"):
        fit(lambda: Planes(bounds, values), encoders={"obs": "board"})


@pytest.mark.parametrize(("bounds", "values"), [((1, 9), 1), (255, (0, 80)), (np.inf, 3), (9, 0)])
def test_a_fair_scale_is_not(fit, bounds, values):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the convolutions may learn little")
        fit(lambda: Planes(bounds, values), encoders={"obs": "board"})
