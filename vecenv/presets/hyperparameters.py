"""What --preset takes: one set of settings for a whole suite of envs.

preprocessing.py has what a preset does to the env itself.
"""

from typing import Any

from vecenv.native.babyai import LONGEST_MISSION

NO_MEMORY = {"lstm_layers": 0, "ent_coef": 0.0}

# A preset with whole_segments was tuned and scored with them.
PRESETS: dict[str, dict[str, Any]] = {
    "atari": {
        "preset": "atari",
        "total_timesteps": 10_000_000,
        "num_envs": 8,
        "segment_length": 64,
        "minibatch_size": 128,
        "whole_segments": True,
        "update_epochs": 3,
        "hidden_size": 256,
        "lstm_layers": 0,
        "learning_rate": 5e-4,
        "gamma": 0.99,
        "clip_coef": 0.15,
        "reward_clip": 1.0,
    },
    # Random play hardly ever wins PutNextLocal. The bonus has the agent move things about, and is
    # small enough that winning still pays better than going on collecting it.
    "babyai": {
        "preset": "babyai",
        "total_timesteps": 6_000_000,
        "drop_keys": (),
        "text_bytes": LONGEST_MISSION,
        "condition_on_text": True,
        "scale_rare_ids": True,
        "core": "gru",
        "lstm_layers": 1,
        "hidden_size": 64,
        "num_envs": 256,
        "segment_length": 32,
        "minibatch_size": 2048,
        "update_epochs": 1,
        "learning_rate": 1.2e-3,
        "max_grad_norm": 5.0,
        "gamma": 0.95,
        "gae_lambda": 0.95,
        "ent_coef": 0.01,
        "value_init": "zero",
        "min_return_std": 0.1,
        "episodic_bonus": 0.004,
    },
    "carracing": NO_MEMORY
    | {
        "preset": "carracing",
        "total_timesteps": 60_000,
        "num_envs": 8,
        "segment_length": 64,
        "minibatch_size": 64,
        "whole_segments": True,
        "update_epochs": 5,
        "hidden_size": 256,
        "learning_rate": 3e-4,
        "gamma": 0.97,
        "gae_lambda": 0.9,
    },
    "minatar": {
        "preset": "minatar",
        "total_timesteps": 4_000_000,
        "lstm_layers": 0,
        "hidden_size": 128,
        "num_envs": 64,
        "segment_length": 64,
        "minibatch_size": 512,
        "update_epochs": 2,
        "learning_rate": 2e-3,
        "gamma": 0.99,
        "gae_lambda": 0.9,
        "ent_coef": 0.02,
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
    # With smaller batches, fewer epochs or a lower vf_coef, HalfCheetah settles in a slow gait.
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
        "ent_coef": 0.005,  # with none, Hopper may level off early
    },
    # POPGym pays at once for most answers, so an advantage need not look far ahead. With half this
    # entropy bonus, CountRecall never tries its rarer answers. As in the suite's own baselines, the
    # reward is not fed: it would give answers away.
    "popgym": {
        "preset": "popgym",
        "total_timesteps": 5_000_000,
        "core": "lru",
        "lstm_layers": 1,
        "feed": ("action",),
        "hidden_size": 128,
        "num_envs": 64,
        "segment_length": 128,
        "minibatch_size": 1024,
        "update_epochs": 2,
        "learning_rate": 2e-3,
        "gamma": 0.98,
        "gae_lambda": 0.5,
        "ent_coef": 0.04,
        "vf_coef": 0.3,
    },
}
