"""Gymnasium's classic control envs."""

import math
from typing import Any

import numpy as np

from vecenv.native.base import Shipped

# From NumPy 2 on, a Python float times a float32 is a float32. The originals' rounding follows.
_SINGLE = (3.0 * np.float32(1)).dtype == np.float32


class Acrobot(Shipped):
    symbol, fields = "vecenv_acrobot", "vecenv_acrobot_fields"
    keywords = ()

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self._read_state("angle", "spin")


class CartPole(Shipped):
    symbol, fields = "vecenv_cartpole", "vecenv_cartpole_fields"
    keywords = ("sutton_barto_reward",)

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"sutton_barto_reward": bool(kwargs.get("sutton_barto_reward"))}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self._read_state("x", "speed", "angle", "spin")


class MountainCar(Shipped):
    symbol, fields = "vecenv_mountain_car", "vecenv_mountain_car_fields"
    keywords = ("goal_velocity",)

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"goal_velocity": env.unwrapped.goal_velocity, "single": _SINGLE}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self._read_state("x", "speed")


class MountainCarContinuous(MountainCar):
    symbol = "vecenv_mountain_car_continuous"


class Pendulum(Shipped):
    symbol, fields = "vecenv_pendulum", "vecenv_pendulum_fields"
    keywords = ("g",)

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"g": env.unwrapped.g, "single": _SINGLE}

    def _copy_state_to(self, original: Any) -> None:
        *original.state, torque = self._read_state("angle", "spin", "torque").tolist()
        original.last_u = None if math.isnan(torque) else torque
