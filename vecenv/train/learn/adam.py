"""Adam on the compiled network's flat arrays. Its saved state is that of `torch.optim.Adam`.

Making a torch optimiser imports the compiler stack, which takes as long as importing torch did.
"""

from typing import Any

import torch

from vecenv.train.model.compiled_network import CompiledNetwork

_BETAS = (0.9, 0.999)
_CLIP_EPSILON = 1e-6  # as in clip_grad_norm_


class CompiledAdam:
    def __init__(self, network: CompiledNetwork, eps: float) -> None:
        self.network = network
        self.count = 0
        self.moments = [
            {
                "exp_avg": network.view(network.adam_mean, parameter),
                "exp_avg_sq": network.view(network.adam_square, parameter),
            }
            for parameter in network.policy.parameters()
        ]
        self.param_groups: list[dict[str, Any]] = [
            {
                "lr": 0.0,
                "betas": _BETAS,
                "eps": eps,
                "weight_decay": 0,
                "amsgrad": False,
                "fused": True,
                "params": list(range(len(self.moments))),
            }
        ]

    def step(self, norm: float, max_norm: float) -> None:
        """Scale the network's gradient, which has this norm, down to `max_norm`, and follow it."""
        (group,) = self.param_groups
        scale = min(1.0, max_norm / (norm + _CLIP_EPSILON))
        self.count += 1
        self.network.kernel.step(scale, group["lr"], self.count, _BETAS, group["eps"])

    def state_dict(self) -> dict[str, Any]:
        state = {
            index: {"step": torch.tensor(float(self.count), dtype=torch.float32), **moments}
            for index, moments in enumerate(self.moments if self.count else ())
        }
        return {"state": state, "param_groups": self.param_groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for index, state in saved["state"].items():
            self.count = int(state["step"])
            for name, view in self.moments[index].items():
                view.copy_(state[name])
