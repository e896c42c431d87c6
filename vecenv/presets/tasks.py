"""The named tasks that --env takes: each is an env, with settings that are known to learn it."""

from dataclasses import dataclass, field
from typing import Any

from vecenv.presets.hyperparameters import NO_MEMORY, PRESETS


@dataclass(frozen=True)
class Task:
    env: str
    settings: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, str] | None = None  # an optional module, and what pip calls it
    native_settings: dict[str, Any] = field(default_factory=dict)  # what changes with the C port
    # What changes if the task has no memory, and the user asks for some.
    memory_settings: dict[str, Any] = field(default_factory=dict)


_BOX2D = ("Box2D", "'gymnasium[box2d]'")
# MiniGrid's rewards are rare and at most 1, and these tasks were tuned with a fixed scale.
_MINIGRID = {"drop_keys": ("mission",), "value_init": "zero", "min_return_std": 0.1}
# With a C env, new samples cost less than more epochs.
_NATIVE = {"num_envs": 256, "update_epochs": 1}
_MAZE = _MINIGRID | {
    "num_envs": 256,
    "segment_length": 16,
    "minibatch_size": 1024,
    "update_epochs": 1,
}

# Random play almost never reaches the goal.
_HILL = NO_MEMORY | {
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
_NATIVE_BOARD = {"num_envs": 1024, "hidden_size": 64, "learning_rate": 2e-3}

TASKS = {
    "minigrid": Task(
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
    "doorkey": Task(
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
    "hallway": Task(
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
    "cartpole": Task("CartPole-v1", {"total_timesteps": 200_000, "hidden_size": 64}),
    "pendulum": Task(
        "Pendulum-v1",
        NO_MEMORY
        | {
            "num_envs": 32,
            "total_timesteps": 300_000,
            "segment_length": 64,
            "update_epochs": 8,
            "hidden_size": 64,
            "gamma": 0.95,
        },
        # With the settings above, a network with memory often settles on a slow way to swing up.
        memory_settings={
            "feed": ("action",),
            "total_timesteps": 1_000_000,
            "num_envs": 64,
            "segment_length": 32,
            "minibatch_size": 512,
            "update_epochs": 4,
            "learning_rate": 2e-3,
            "gamma": 0.97,
            "gae_lambda": 0.8,
            "ent_coef": 0.01,
        },
    ),
    "mountaincar": Task("MountainCar-v0", _HILL),
    "mountaincar-continuous": Task(
        "MountainCarContinuous-v0",
        _HILL | {"total_timesteps": 300_000},
    ),
    "bipedal": Task(
        "BipedalWalker-v3",
        NO_MEMORY
        | {
            "total_timesteps": 5_000_000,
            "num_envs": 128,
            "segment_length": 64,
            "minibatch_size": 512,
            "whole_segments": True,
            "update_epochs": 4,
            "learning_rate": 4e-4,
            "gamma": 0.996,
            "ent_coef": 0.002,
            # A fall's whole -100 would drown every other advantage. With a clip of 5 and a gamma of
            # 0.99, the agent learns to sprint, and often falls.
            "reward_clip": 20.0,
        },
        _BOX2D,
    ),
    "carracing": Task("CarRacing-v3", PRESETS["carracing"], _BOX2D),
    "pong": Task("PongNoFrameskip-v4", PRESETS["atari"], ("ale_py", "ale-py")),
    "spread": Task(
        "mpe2.simple_spread_v4:parallel_env",
        {"total_timesteps": 150_000, "segment_length": 25, "minibatch_size": 400, "gamma": 0.9},
        ("mpe2", "mpe2"),
        native_settings={
            "total_timesteps": 400_000,
            "num_envs": 64,
            "minibatch_size": 600,
            "update_epochs": 2,
            "hidden_size": 64,
            "lstm_layers": 0,
            "learning_rate": 3e-3,
        },
    ),
    "tag": Task(
        "mpe2.simple_tag_v4:parallel_env",
        NO_MEMORY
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
    "tictactoe": Task(
        "pettingzoo.classic.tictactoe.tictactoe:env",
        _BOARD | {"total_timesteps": 600_000, "segment_length": 4, "gamma": 0.97},
        _PETTINGZOO,
        native_settings=_NATIVE_BOARD
        | {
            "total_timesteps": 1_600_000,
            "minibatch_size": 512,
            "update_epochs": 3,
            "snapshot_every": 30_000,
        },
    ),
    "connect-four": Task(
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
        native_settings=_NATIVE_BOARD
        | {
            "total_timesteps": 1_500_000,
            "minibatch_size": 1024,
            "update_epochs": 2,
            "snapshot_every": 43_000,
        },
    ),
    "memory": Task(
        "popgym-RepeatPreviousEasy-v0",
        {"total_timesteps": 80_000, "hidden_size": 64, "gamma": 0.5, "learning_rate": 3e-3},
        ("popgym", "popgym"),
    ),
}
