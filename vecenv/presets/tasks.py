"""Named envs, and families of envs, with settings that suit them."""

import importlib.util
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from vecenv.adapters.factories import Factory, resolve
from vecenv.config.names import env_list, is_unnamed
from vecenv.errors import InputError, suggest


@dataclass(frozen=True)
class Preset:
    env: str
    settings: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, str] | None = None  # an optional module, and what pip calls it
    native_settings: dict[str, Any] = field(default_factory=dict)  # what changes with the C port


_BOX2D = ("Box2D", "'gymnasium[box2d]'")
_NO_MEMORY = {"lstm_layers": 0, "ent_coef": 0.0}
# MiniGrid's rewards are rare and at most 1, and these presets were tuned with a fixed scale.
_MINIGRID = {"drop_keys": ("mission",), "value_init": "zero", "min_return_std": 0.1}
# A C env steps faster than a worker can be signalled, and new samples cost less than more epochs.
_NATIVE = {"vec": "serial", "num_envs": 256, "update_epochs": 1}
_MAZE = _MINIGRID | {
    "num_envs": 256,
    "segment_length": 16,
    "minibatch_size": 1024,
    "update_epochs": 1,
}

# Random play almost never reaches the goal.
_HILL = _NO_MEMORY | {
    "num_envs": 32,
    "segment_length": 64,
    "hidden_size": 64,
    "gamma": 0.99,
    "gae_lambda": 0.98,
    "exploration_bonus": 0.1,
}

_PETTINGZOO = ("pettingzoo", "'pettingzoo[classic]'")
# Much entropy keeps self-play meeting the odd positions that a weak opponent leads to.
_BOARD = {
    "self_play": True,
    "lstm_layers": 0,
    "num_envs": 128,
    "update_epochs": 8,
    "ent_coef": 0.08,
}

# What --preset names. preprocessing.py has what they do to the env.
FAMILIES: dict[str, dict[str, Any]] = {
    "atari": {
        "preset": "atari",
        "total_timesteps": 10_000_000,
        "num_envs": 8,
        "segment_length": 64,
        "minibatch_size": 128,
        "update_epochs": 3,
        "hidden_size": 256,
        "lstm_layers": 0,
        "learning_rate": 5e-4,
        "gamma": 0.99,
        "clip_coef": 0.15,
        "reward_clip": 1.0,
    },
    "carracing": _NO_MEMORY
    | {
        "preset": "carracing",
        "total_timesteps": 60_000,
        "num_envs": 8,
        "segment_length": 64,
        "minibatch_size": 64,
        "update_epochs": 5,
        "hidden_size": 256,
        "learning_rate": 3e-4,
        "gamma": 0.97,
        "gae_lambda": 0.9,
    },
    # missions.py adds what depends on the env.
    "minigrid": {
        "preset": "minigrid",
        "total_timesteps": 16_000_000,
        "num_envs": 256,
        "segment_length": 32,
        "minibatch_size": 1024,
        "update_epochs": 1,
        "hidden_size": 64,
        "learning_rate": 3e-3,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip_coef": 0.2,
        "ent_coef": 0.02,
        "value_init": "zero",
        "min_return_std": 0.1,
        "forget_bias": 2.0,
        "scale_rare_ids": True,
        "episodic_bonus": 0.03,
    },
    "mujoco": {
        "preset": "mujoco",
        "lstm_layers": 0,
        "num_envs": 16,
        "segment_length": 128,
        "minibatch_size": 256,
        "update_epochs": 10,
        "learning_rate": 5e-4,
        "gamma": 0.995,
        "vf_coef": 2.0,
        "ent_coef": 0.005,
    },
}

PRESETS = {
    "minigrid": Preset(
        "MiniGrid-LavaGapS7-v0",
        _MINIGRID
        | {
            "num_envs": 48,
            "total_timesteps": 100_000,
            "segment_length": 16,
            "minibatch_size": 192,
            "update_epochs": 4,
            "hidden_size": 64,
            "learning_rate": 4e-3,
            "gamma": 0.85,
            "gae_lambda": 0.85,
            "clip_coef": 0.3,
            "ent_coef": 0.06,
            "scale_rare_ids": True,  # two ranks make half the updates, and must learn as surely
        },
        native_settings=_NATIVE
        | {
            "total_timesteps": 450_000,
            "segment_length": 8,
            "minibatch_size": 512,
            "learning_rate": 4.5e-3,
            "gamma": 0.9,
            "ent_coef": 0.05,
        },
    ),
    "doorkey": Preset(
        "MiniGrid-DoorKey-8x8-v0",
        _MAZE
        | {
            "total_timesteps": 2_000_000,
            "hidden_size": 64,
            "learning_rate": 3.5e-3,
            "gamma": 0.99,
            "gae_lambda": 0.9,
            "ent_coef": 0.004,
        },
        native_settings=_NATIVE,
    ),
    "hallway": Preset(
        "MiniGrid-MemoryS7-v0",
        _MAZE
        | {
            "total_timesteps": 4_000_000,
            "segment_length": 32,
            "minibatch_size": 512,
            "hidden_size": 128,
            "learning_rate": 3e-3,
            "gamma": 0.99,
            "ent_coef": 0.1,  # high, so that it explores as far as the cue
        },
        native_settings=_NATIVE,
    ),
    "cartpole": Preset("CartPole-v1", {"total_timesteps": 200_000, "hidden_size": 64}),
    "pendulum": Preset(
        "Pendulum-v1",
        _NO_MEMORY
        | {
            "num_envs": 32,
            "total_timesteps": 300_000,
            "segment_length": 64,
            "update_epochs": 8,
            "hidden_size": 64,
            "gamma": 0.95,
        },
    ),
    "mountaincar": Preset("MountainCar-v0", _HILL, native_settings={"vec": "serial"}),
    "mountaincar-continuous": Preset(
        "MountainCarContinuous-v0",
        _HILL | {"total_timesteps": 300_000},
        native_settings={"vec": "serial"},
    ),
    "bipedal": Preset(
        "BipedalWalker-v3",
        _NO_MEMORY
        | {
            "total_timesteps": 5_000_000,
            "num_envs": 128,
            "segment_length": 64,
            "minibatch_size": 512,
            "update_epochs": 7,
            "learning_rate": 5e-4,
            "gamma": 0.99,
            "ent_coef": 0.002,
            "reward_clip": 5.0,  # a fall's -100 would drown every other advantage
        },
        _BOX2D,
    ),
    "carracing": Preset("CarRacing-v3", FAMILIES["carracing"], _BOX2D),
    "pong": Preset("PongNoFrameskip-v4", FAMILIES["atari"], ("ale_py", "ale-py")),
    "spread": Preset(
        "mpe2.simple_spread_v4:parallel_env",
        {"total_timesteps": 150_000, "segment_length": 25, "minibatch_size": 400, "gamma": 0.9},
        ("mpe2", "mpe2"),
    ),
    "tag": Preset(
        "mpe2.simple_tag_v4:parallel_env",
        _NO_MEMORY
        | {
            "teams": ("adversary", "agent"),
            "total_timesteps": 1_200_000,
            "num_envs": 32,
            "segment_length": 25,
            "minibatch_size": 400,
            "update_epochs": 8,
            "gamma": 0.95,
            "ent_coef": 0.02,
        },
        ("mpe2", "mpe2"),
    ),
    "tictactoe": Preset(
        "pettingzoo.classic.tictactoe.tictactoe:env",
        _BOARD | {"total_timesteps": 600_000, "segment_length": 4, "gamma": 0.97},
        _PETTINGZOO,
    ),
    "connect-four": Preset(
        "pettingzoo.classic.connect_four.connect_four:env",
        _BOARD
        | {
            "total_timesteps": 1_200_000,
            "segment_length": 8,
            "gamma": 0.8,
            "ent_coef": 0.06,
            "snapshot_every": 40_000,
        },
        _PETTINGZOO,
    ),
    "memory": Preset(
        "popgym-RepeatPreviousEasy-v0",
        {"total_timesteps": 80_000, "hidden_size": 64, "gamma": 0.5, "learning_rate": 3e-3},
        ("popgym", "popgym"),
    ),
}


def factory_for(env: str) -> Factory:
    """The factory for a preset's name, a Gymnasium id or `module:name`; of a list, the first."""
    if entries := env_list(env):
        return resolve(entries[0])
    if preset := PRESETS.get(env):
        if preset.needs and importlib.util.find_spec(preset.needs[0]) is None:
            raise InputError(f"the preset {env!r} needs a package: pip install {preset.needs[1]}")
        return resolve(preset.env)
    if is_unnamed(env):
        raise InputError(
            f"the run's env was {env}, which cannot be imported: name it with --env, or pass env="
        )
    try:
        return resolve(env)
    except InputError as error:
        if ":" in env or error.__cause__:
            raise
        raise InputError(
            f"{env!r} is neither a preset nor a registered env."
            f"{suggest(env, [*PRESETS, *gymnasium.registry])} The presets are "
            f"{', '.join(PRESETS)}; your own env is named as module:factory"
        ) from None
