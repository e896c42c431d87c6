"""Each trainer, set up on CartPole as compiled code. JAX's venv imports this, and has no vecenv."""

import ast
import configparser
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.contenders import OURS, Contender, Timer, timed

JAX, PUFFERLIB = "JAX", "PufferLib"


class Shape(NamedTuple):
    envs: int
    steps: int
    minibatch: int
    epochs: int
    width: int = 64
    lstm: bool = True

    @property
    def batch(self) -> int:
        return self.envs * self.steps

    @property
    def flops(self) -> int:
        """In the matrix products of one sample: once forward to act, then back too each epoch."""
        weights = self.width * (4 + (10 if self.lstm else 2) * self.width + 3)
        return 2 * weights * (1 + 3 * self.epochs)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "env": "CartPole-v1",
            "native": True,
            "vec": "serial",
            "num_envs": self.envs,
            "segment_length": self.steps,
            "minibatch_size": self.minibatch,
            "update_epochs": self.epochs,
            "hidden_size": self.width,
            "lstm_layers": int(self.lstm),
        }

    def __str__(self) -> str:
        memory = "LSTM" if self.lstm else "no memory"
        return f"{memory} {self.width}; {self.envs} x {self.steps}, {self.minibatch}, {self.epochs}"


class EnoughError(Exception):
    """Raised in `on_update`, to end a run."""


def train_for(settings: dict[str, Any], seconds: float) -> float:
    """Steps a second of a new run by the clock, logging included, from its first update's end."""
    from vecenv.train import train

    marks: list[tuple[int, float]] = []

    def note(metrics: dict[str, Any]) -> None:
        marks.append((metrics["step"], time.perf_counter()))
        if marks[-1][1] - marks[0][1] > seconds:
            raise EnoughError

    with contextlib.suppress(EnoughError):
        train(quiet=True, on_update=note, total_timesteps=10**9, **{"device": "cpu"} | settings)
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def ours(settings: dict[str, Any], cores: int, setting: str = "") -> Contender:
    return Contender(OURS, setting, lambda: partial(train_for, settings), threads=cores)


def jax(shape: Shape, cores: int, python: Path, platform: str = "cpu") -> Contender:
    def open_() -> Timer:
        os.environ.update(JAX_PLATFORMS=platform, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        from bench.jax_ppo import trainer

        return trainer(shape)

    return Contender(JAX, f"one jitted program, {platform}", open_, threads=cores, python=python)


class _AsPufferVector:
    """Our native envs behind the calls that PufferLib's trainer makes, so that both step alike."""

    def __init__(self, count: int) -> None:
        import vecenv

        self.envs = vecenv.make("CartPole-v1", count, backend="serial", native=True, copy=False)
        self.num_agents = self.agents_per_batch = count
        self.single_observation_space = self.observation_space = self.envs.single_observation_space
        self.single_action_space = self.envs.single_action_space
        self.send = self.envs.send

    def async_reset(self, seed: int) -> None:
        self.envs.async_reset(seed=seed)

    def recv(self) -> tuple[Any, ...]:
        b = self.envs.recv()
        return b.obs, b.rewards.astype(np.float32), b.terminated, b.truncated, [], b.ids, b.mask


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _pufferlib(shape: Shape) -> Timer:
    """Its own default network, which lacks our hidden layer, and its defaults but for these."""
    from pufferlib import models, pufferl

    defaults = configparser.ConfigParser()
    defaults.read(Path(pufferl.__file__).with_name("config") / "default.ini")
    config = {name: _literal(value) for name, value in defaults["train"].items()} | {
        "env": "CartPole",
        "device": "cpu",
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "total_timesteps": 10**9,
        "checkpoint_interval": 10**9,
        "use_rnn": shape.lstm,
        "bptt_horizon": shape.steps,
        "minibatch_size": shape.minibatch,
        "update_epochs": shape.epochs,
    }
    envs = _AsPufferVector(shape.envs)
    policy = models.Default(envs, shape.width)
    if shape.lstm:
        policy = models.LSTMWrapper(envs, policy, shape.width, shape.width)
    trainer = pufferl.PuffeRL(config, envs, policy)

    def update() -> float:
        trainer.evaluate()
        trainer.train()
        return shape.batch

    return timed(update)


def pufferlib(shape: Shape, threads: int) -> Contender:
    return Contender(PUFFERLIB, f"Adam, {threads} threads", partial(_pufferlib, shape), threads)


def matrix_products(library: str, cores: int, size: int = 1024) -> Contender:
    """Its rate is in GFLOPS."""

    def open_() -> Timer:
        a: Any = np.random.default_rng(0).random((size, size), np.float32)
        multiply: Callable[..., Any] = np.matmul
        if library == "torch":
            import torch

            a, multiply = torch.from_numpy(a), torch.mm
        b, product = a + 1, a + 2

        def step() -> float:
            multiply(a, b, out=product)
            return 2 * size**3 / 1e9

        return timed(step)

    return Contender(library, f"{size} x {size} float32", open_, cores)
