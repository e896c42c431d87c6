"""Gymnasium's CartPole and Pendulum."""

import math
from typing import Any

import numpy as np

from vecenv.native.base import Shipped


class CartPole(Shipped):
    symbol = "vecenv_cartpole"
    keywords = ("sutton_barto_reward",)

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"sutton_barto_reward": bool(kwargs.get("sutton_barto_reward"))}

    def _copy_state_to(self, original: Any) -> None:
        original.state = self.state[:32].view(np.float64)


class Pendulum(Shipped):
    symbol = "vecenv_pendulum"
    keywords = ("g",)

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"g": original.g, "single": (3.0 * np.float32(1)).dtype == np.float32}

    def _copy_state_to(self, original: Any) -> None:
        *original.state, torque = self.state[:24].view(np.float64).tolist()
        original.last_u = None if math.isnan(torque) else torque
