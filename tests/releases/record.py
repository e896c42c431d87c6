"""Records what a release promises, through its public interface alone.

At a release's commit: `python -m tests.releases.record tests/fixtures/release-N`
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch

import vecenv
import vecenv.compat
import vecenv.train
from tests.processes import ROOT
from vecenv.cli import main

SMALL = {"vec": "serial", "num_envs": 4, "segment_length": 8, "total_timesteps": 96}
# name -> (Gymnasium id, settings). A width of 16 takes the LSTM's C kernel, and 4 takes torch's.
RUNS = {
    "grid": (
        "MiniGrid-Empty-Random-5x5-v0",
        {"drop_keys": ["mission"], "hidden_size": 4, "native": True},
    ),
    "continuous": ("Pendulum-v1", {"hidden_size": 16}),
    "masked": ("Taxi-v4", {"hidden_size": 4, "lstm_layers": 2, "anneal_lr": False}),
    "own-encoder": ("CartPole-v1", {"hidden_size": 4, "lstm_layers": 0}),
}
# What release 1 could not do.
LATER_RUNS = {
    "gru-image": (
        "MiniGrid-Empty-Random-5x5-v0",
        {
            "drop_keys": ["mission"],
            "hidden_size": 2,
            "core": "gru",
            "encoders": {"image": "image-hwc"},
            "wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"],
        },
    ),
    "conditioned": (
        "BabyAI-GoToLocal-v0",
        {"hidden_size": 2, "condition_on_text": True, "text_bytes": 22},
    ),
    "gru": ("Pendulum-v1", {"hidden_size": 5, "core": "gru", "lstm_layers": 2}),
    "fed-lru": ("Pendulum-v1", {"hidden_size": 5, "core": "lru", "feed": ["action", "reward"]}),
}
# Envs whose observations `play` cannot feed, so they are recorded by `games`.
GAMES = {
    "teams": ("tests.games:Unlike", {"teams": ["cat", "mouse"]}),
    "self-play": ("tests.games:Duel", {"self_play": True, "snapshot_every": 2}),
    "sequence": ("tests.games:Needle", {"max_items": 6}),
    "graph": ("tests.games:Neighbours", {"max_items": 8}),
    "constant-feature": ("tests.releases.envs:Shifted", {}),
    "stacks": ("tests.releases.envs:Stacks", {}),
    "image": (
        "tests.releases.envs:Screen",
        {"encoders": {"obs": "image-chw"}, "hidden_size": 4, "learning_rate": 0.002},
    ),
    "central-critic": ("tests.games:Unlike", {"teams": ["cat", "mouse"], "central_critic": True}),
    "own-generator": ("tests.releases.envs:Shifted", {"encoder": "tests.releases.envs:Projection"}),
}


def encoder_for(name):
    return torch.nn.Linear(4, 3) if name == "own-encoder" else None


def parameters(function):
    """Each parameter as [name, kind, default], with None for the default of a required one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe_class(cls):
    """The public members that vecenv defines, each with its parameters if it is a method."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("vecenv"):
            members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    # Users receive these from `make`, `train` and `load_agent`, and never construct them.
    constructible = cls.__name__ not in ("VecEnv", "Agent")
    return {
        name: parameters(member) if inspect.isfunction(member) else None
        for name, member in members.items()
        if not name.startswith("_") or (name == "__init__" and constructible)
    }


def interface():
    names = {}
    for module in (vecenv, vecenv.compat, vecenv.train):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                names[f"{module.__name__}.{name}"] = describe_class(value)
            elif inspect.isfunction(value):
                names[f"{module.__name__}.{name}"] = {"__call__": parameters(value)}
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(["--help"])
    return {
        "names": names,
        "flags": sorted(set(re.findall(r"--[a-z][a-z-]*[a-z]", out.getvalue()))),
    }


def play(agent, env_id, deterministic):
    """The actions and recurrent states of a few steps in a seeded env."""
    env = gymnasium.make(env_id)
    (obs, info), state, steps, fed = env.reset(seed=0), None, [], {}
    for _ in range(6):
        mask = info.get("action_mask")
        action, state = agent.act(obs, state, action_mask=mask, deterministic=deterministic, **fed)
        steps.append([*np.ravel(action).tolist(), *state.flatten()[:8].tolist()])
        obs, reward, *_, info = env.step(action)
        fed = {"reward": reward} if "reward" in inspect.signature(agent.act).parameters else {}
    return steps


def behaviour(folder, name):
    """What the agent of the run `name`, saved in `folder`, does."""
    agent, env_id = (
        vecenv.train.load_agent(folder, encoder=encoder_for(name)),
        (RUNS | LATER_RUNS)[name][0],
    )
    evaluation = vecenv.train.evaluate(agent, episodes=2)
    return {
        "deterministic": play(agent, env_id, deterministic=True),
        "sampled": play(agent, env_id, deterministic=False),
        "evaluation": list(dataclasses.astuple(evaluation)[:6]),
    }


def record_run(folder, name):
    env_id, settings = (RUNS | LATER_RUNS)[name]
    settings = SMALL | settings | {"learning_rate": 0.01, "env_kwargs": {"max_episode_steps": 12}}
    vecenv.train.train(env_id, encoder=encoder_for(name), run_dir=folder, quiet=True, **settings)
    (folder / "behaviour.json").write_text(json.dumps(behaviour(folder, name)) + "\n")


def games(folder):
    """The returns of seeded evaluations, which follow from each action taken."""
    agent = vecenv.train.load_agent(folder)
    moved = {"env_kwargs": {"shift": 0.001}} if folder.name == "constant-feature" else {}
    return [
        vecenv.train.evaluate(agent, episodes=60, deterministic=greedy, **moved).mean_return
        for greedy in (False, True)
    ]


def record_games(folder, name):
    env, settings = GAMES[name]
    settings = SMALL | {"hidden_size": 2, "learning_rate": 0.05} | settings
    vecenv.train.train(env, run_dir=folder, quiet=True, **settings)
    (folder / "games.json").write_text(json.dumps(games(folder)) + "\n")


def record(folder):
    (folder / "port").mkdir(parents=True, exist_ok=True)
    (folder / "interface.json").write_text(json.dumps(interface()) + "\n")
    shutil.copy(Path(vecenv.get_include(), "vecenv.h"), folder / "port")
    shutil.copy(ROOT / "examples/native_env/corridor.c", folder / "port")
    for name in RUNS | LATER_RUNS:
        record_run(folder / "runs" / name, name)
    for name in GAMES:
        record_games(folder / "runs" / name, name)
    flags = "--env cartpole --vec serial --num-envs 4 --hidden-size 2 --total-timesteps 512"
    main([*flags.split(), "--mode=sweep", "--gamma=0.9", "--trials=2", f"--run-dir={folder}/sweep"])
    for curve in folder.rglob("curve.png"):  # nothing reads them
        curve.unlink()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
