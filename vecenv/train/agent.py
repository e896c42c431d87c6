"""A trained policy, acting on the raw observations of one ordinary env."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from vecenv.config.launch import dropped_paths
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import mask_size
from vecenv.train import checkpoint
from vecenv.train.model.policy import Policy


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device is cuda, but torch {torch.__version__} finds no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class Agent:
    """A trained policy, made by `train` or `load_agent`. Its normalisers are frozen."""

    def __init__(self, config: Config, policy: Policy) -> None:
        self._config = config
        self._policy = policy.eval()
        self._generator = torch.Generator(policy.device).manual_seed(config.seed)
        space, actions = policy.features.layout.space, policy.actor.layout
        self._layout = Layout(space, "observation", config.text_bytes, dropped_paths(config))
        self._features = policy.features.for_layout(self._layout)
        self._obs_codec, self._action_codec = self._layout.codec(), actions.codec()
        self._mask_size = mask_size(actions.space)
        self._mask_codec = masks.mask_codec(actions.space, self._mask_size)
        self._mask_in_obs = masks.mask_in_observation(space, self._mask_size) or (
            masks.KEY in config.drop_keys
        )

    @torch.no_grad()
    def act(
        self,
        obs: Any,
        state: torch.Tensor | None = None,
        *,
        action_mask: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, torch.Tensor]:
        """Choose the action for one observation.

        Args:
            obs: What the env's `reset` or `step` returned, with no batch axis.
            state: None at the start of each episode; after that, what the last call returned.
            action_mask: The legal actions, from the info or from `action_masks()`. A mask in the
                observation is found without this.
            deterministic: Take the likeliest action instead of sampling.

        Returns:
            The action, ready for the env's `step`, and the recurrent state for the next call.

        Raises:
            InputError: `obs`, `state` or `action_mask` does not fit the agent's spaces.
            ObservationError: `obs` is not finite, or holds a category outside its space.
        """
        policy, layout = self._policy, self._layout
        row = np.zeros((1, *layout.shape), layout.dtype)
        self._obs_codec.pack(obs, row, 0)
        if action_mask is None and self._mask_in_obs and isinstance(obs, Mapping):
            action_mask = obs.get(masks.KEY)
        mask_row = None
        if action_mask is not None:
            mask_row = np.zeros((1, self._mask_size), np.bool_)
            self._mask_codec.pack(action_mask, mask_row, 0)
        initial, first = policy.initial_state(1), np.array([state is None])
        if state is None:
            state = initial
        elif getattr(state, "shape", None) != initial.shape:
            raise InputError("state must be None, or what the last call of act returned")
        inputs = self._features(row, np.ones(1, np.bool_))
        generator = None if deterministic else self._generator
        decision = policy.act(inputs, state, first, mask_row, generator)
        actions = policy.actor.layout
        batch = policy.actor.for_env(decision.discrete, decision.continuous)
        # Through a row, so that the action has the very types that the engine gives an env.
        packed = np.zeros((1, actions.nbytes), np.uint8)
        self._action_codec.pack(actions.nest(x[0] for x in actions.flatten(batch)), packed, 0)
        return self._action_codec.build(packed, 0), decision.next_state


def parts_of(agent: Agent) -> tuple[Config, Policy]:
    """A function, so that these are not among an Agent's public names."""
    return agent._config, agent._policy  # noqa: SLF001


def load_agent(
    path: str | os.PathLike[str], *, encoder: nn.Module | None = None, device: str = "cpu"
) -> Agent:
    """Load a trained agent, from this release or an earlier one.

    Args:
        path: A checkpoint file or a run folder.
        encoder: A new instance of your own module, if the run had one. It gets the saved weights.
        device: "cpu", "cuda" or "auto".

    Returns:
        The agent.

    Raises:
        InputError: The file is missing, damaged or from a newer release, or `encoder` does not fit.
    """
    saved = checkpoint.load(path)
    config = saved.config.updated({"device": device})
    return Agent(config, saved.policy(encoder).to(pick_device(config.device)))
