"""The settings as typed keywords, for editors. docs/generate.py writes this file."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict


class EvalKeywords(TypedDict, total=False):
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[str | Callable[..., Any] | Mapping[str, Any]]
    native: bool
    max_items: int
    vec: Literal["serial", "multiprocessing", "ray"]
    num_envs: int
    num_workers: int | None
    env_batch_size: int | None
    timeout: float | None
    max_restarts: int
    seed: int
    log_infos: Sequence[str]


class TrainKeywords(EvalKeywords, total=False):
    preset: (
        Literal["atari", "babyai", "carracing", "minatar", "minigrid", "mujoco", "popgym"] | None
    )
    drop_keys: Sequence[str]
    text_bytes: int
    total_timesteps: int
    target_return: float | None
    init_from: str | os.PathLike[str] | None
    demos: str | os.PathLike[str] | None
    clone_epochs: int | None
    device: str
    compiled: bool
    checkpoint_seconds: float
    eval_every: int | None
    eval_episodes: int
    eval_env: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None
    tensorboard: bool
    wandb: bool
    search: Mapping[str, Any]
    teams: Sequence[str]
    self_play: bool
    snapshot_every: int
    hidden_size: int
    core: str | Callable[..., Any]
    lstm_layers: int
    forget_bias: float
    feed: Sequence[str]
    critic_keys: Sequence[str]
    central_critic: bool
    encoders: Mapping[str, str]
    convolve_boards: bool
    condition_on_text: bool
    center_images: bool
    scale_rare_ids: bool
    extra_loss: str | Callable[..., Any] | None
    segment_length: int
    batch_size: int | None
    minibatch_size: int
    whole_segments: bool
    update_epochs: int
    learning_rate: float
    anneal_lr: bool
    gamma: float
    gae_lambda: float
    clip_coef: float
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    value_init: Literal["rewards", "zero"]
    min_return_std: float | None
    reward_clip: float | None
    exploration_bonus: float
    episodic_bonus: float
    max_lag: int
