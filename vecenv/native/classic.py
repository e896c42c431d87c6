"""Gymnasium's classic control envs."""

import math
from typing import Any

import numpy as np

from vecenv.native.base import Shipped

# From NumPy 2 on, a Python float times a float32 is a float32. The originals' rounding follows.
_SINGLE = (3.0 * np.float32(1)).dtype == np.float32


class Acrobot(Shipped):
    symbol = "vecenv_acrobot"
    keywords = ()

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self.state[:32].view(np.float64)


class CartPole(Shipped):
    symbol = "vecenv_cartpole"
    keywords = ("sutton_barto_reward",)

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"sutton_barto_reward": bool(kwargs.get("sutton_barto_reward"))}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self.state[:32].view(np.float64)


class MountainCar(Shipped):
    symbol = "vecenv_mountain_car"
    keywords = ("goal_velocity",)

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"goal_velocity": original.goal_velocity, "single": _SINGLE}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self.state[:16].view(np.float64)


class MountainCarContinuous(MountainCar):
    symbol = "vecenv_mountain_car_continuous"


class Pendulum(Shipped):
    symbol = "vecenv_pendulum"
    keywords = ("g",)

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"g": original.g, "single": _SINGLE}

    def _copy_state_to(self, original: Any) -> None:
        *original.state, torque = self.state[:24].view(np.float64).tolist()
        original.last_u = None if math.isnan(torque) else torque
