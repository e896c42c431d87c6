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
    """Made by `train` or `load_agent`. Its normalisers are frozen."""

    def __init__(self, config: Config, policy: Policy) -> None:
        self._config = config
        self._policy = policy.eval()
        self._generator = torch.Generator(policy.device).manual_seed(config.seed)
        space, actions = policy.features.layout.space, policy.actor.layout
        self._layout = Layout(space, "observation", config.text_bytes, dropped_paths(config))
        self._features = policy.features.following(self._layout)
        self._obs_codec, self._action_codec = self._layout.codec(), actions.codec()
        self._choices = mask_size(actions.space)
        self._mask_codec = masks.mask_codec(actions.space, self._choices)
        self._mask_in_obs = masks.mask_in_observation(space, self._choices) or (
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
        """The action for one observation, and the state to pass with the next.

        Pass `state=None` at the start of each episode. A mask in the observation is found by
        itself; pass one from the info or from `action_masks()` as `action_mask`.
        """
        policy, layout = self._policy, self._layout
        row = np.zeros((1, *layout.shape), layout.dtype)
        self._obs_codec.pack(obs, row, 0)
        if action_mask is None and self._mask_in_obs and isinstance(obs, Mapping):
            action_mask = obs.get(masks.KEY)
        mask_row = None
        if action_mask is not None:
            mask_row = np.zeros((1, self._choices), np.bool_)
            self._mask_codec.pack(action_mask, mask_row, 0)
        fresh = policy.lstm.initial_state(1)
        if state is not None and getattr(state, "shape", None) != fresh.shape:
            raise InputError("state must be None, or what the last call of act returned")
        inputs = self._features(row, np.ones(1, np.bool_))
        distribution, _, state = policy.step(inputs, fresh if state is None else state, mask_row)
        action = distribution.sample(None if deterministic else self._generator)
        actions = policy.actor.layout
        batch = policy.actor.for_env(action.discrete.cpu().numpy(), action.continuous.cpu().numpy())
        # Through a row, so that the action has the very types that the engine gives an env.
        packed = np.zeros((1, actions.nbytes), np.uint8)
        self._action_codec.pack(actions.nest(x[0] for x in actions.flatten(batch)), packed, 0)
        return self._action_codec.build(packed, 0), state


def load_agent(
    path: str | os.PathLike[str], *, encoder: nn.Module | None = None, device: str = "cpu"
) -> Agent:
    """Load a checkpoint file or a run folder. Pass a new `encoder` if the run had one of yours."""
    saved = checkpoint.load(path)
    config = saved.config.updated({"device": device})
    return Agent(config, saved.policy(encoder).to(pick_device(config.device)))
