"""One training run from start to end: what surrounds the loop of ppo.py."""

import contextlib
import importlib.util
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vecenv.adapters.factories import Factory
from vecenv.config.launch import make_envs
from vecenv.config.presets import factory_for
from vecenv.config.settings import Config, configure
from vecenv.engine.vec_env import VecEnv
from vecenv.errors import InputError
from vecenv.machine import usable_cores
from vecenv.native import has_port
from vecenv.rows.layout import Layout
from vecenv.train import checkpoint, ppo
from vecenv.train.agent import Agent, pick_device
from vecenv.train.checkpoint import Checkpoint
from vecenv.train.model.policy import Policy
from vecenv.train.run.display import Display, choose_display
from vecenv.train.run.folder import Metrics, RunLog, new_folder, require_unused
from vecenv.train.run.interrupts import Interrupts
from vecenv.train.storage import Storage, batch_shape

# What a resumed run cannot change, since the saved weights depend on it.
_FIXED = ("hidden_size", "lstm_layers", "encoders", "drop_keys", "text_bytes")
_WORK_PER_THREAD = 16_000_000  # parameters times samples in a minibatch


@dataclass(frozen=True)
class Result:
    run_dir: Path
    agent: Agent
    episode_return: float | None
    """The mean of the last 200 episodes; None if none ended."""


def train(
    env: str | Factory | list[Factory] | None = None,
    *,
    encoder: nn.Module | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_update: Callable[[Metrics], object] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train a recurrent PPO agent. Ctrl-C and SIGTERM save a checkpoint before they end the run.

    Args:
        env: A preset, a Gymnasium id, "module:name", a factory, or a list with one for each env.
        encoder: Your own module from a batch of raw observations to (rows, features).
        run_dir: The run's folder; by default a new one under runs/.
        resume: Continue the run in `run_dir`, with its settings unless others are given.
        on_update: Called with each update's metrics. If it raises, the run is saved and stops.
        quiet: Print nothing.
        settings: Any command-line setting, such as total_timesteps=100_000.
    """
    factory = None if env is None or isinstance(env, str) else env
    if env is not None:
        settings["env"] = env if isinstance(env, str) else _name_of(env)
    if isinstance(env, list):
        settings.setdefault("num_envs", len(env))
    saved = None
    if resume:
        if run_dir is None:
            raise InputError("resuming needs the run's folder: --resume FOLDER, or run_dir=")
        saved = checkpoint.load(run_dir)
        config = _resumed_config(saved.config, settings)
    else:
        config = configure(settings)
        if run_dir is not None:
            require_unused(run_dir)
    config.to_toml()  # refuse what cannot be saved before any work is done
    if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs a package: pip install tensorboard")
    device = pick_device(config.device)
    with make_envs(config, factory) as envs:
        session = Session(config, envs, device, encoder, saved)
        if factory is None and not config.native and has_port(factory_for(config.env)):
            session.notes.append("this env has a faster C port that plays the same: add --native")
        folder = saved.path.parent if saved else new_folder(config.env, run_dir)
        session.run(folder, Display() if quiet else choose_display(config), on_update)
    return Result(folder, Agent(config, session.policy), _mean(session.progress.returns))


def _name_of(factory: object) -> str:
    """A name by which the factory may be found again; a lambda's is only for people to read."""
    module = getattr(factory, "__module__", None) or type(factory).__module__
    script = getattr(sys.modules["__main__"], "__file__", None)
    if module == "__main__" and script:
        # Importing a script runs it, so it is named in a form that is never imported.
        return f"<{getattr(factory, '__qualname__', 'factory')} in {Path(script).name}>"
    name = getattr(factory, "__qualname__", "<factory>")
    return f"<{name} in {module}>" if "<" in name or module == "__main__" else f"{module}:{name}"


def _resumed_config(before: Config, settings: dict[str, Any]) -> Config:
    config = before.updated(settings)
    for name in _FIXED:
        if getattr(config, name) != getattr(before, name):
            raise InputError(
                f"a resumed run cannot change {name}, which is {getattr(before, name)!r}"
            )
    return config


class Session:
    def __init__(
        self,
        config: Config,
        envs: VecEnv,
        device: torch.device,
        encoder: nn.Module | None = None,
        saved: Checkpoint | None = None,
    ) -> None:
        self.config = config
        self.envs = envs
        self.shape, note = batch_shape(config, envs.num_agents)
        self.notes = [note]
        observations = Layout(envs.single_observation_space, "observation", config.text_bytes)
        actions = Layout(envs.single_action_space, "action", config.text_bytes)
        if saved:
            self.policy = saved.policy(encoder)
            checkpoint.require_spaces(self.policy, observations.space, actions.space)
            self.policy.features = self.policy.features.following(observations)
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(config.seed)
                self.policy = Policy(config, observations, actions, encoder)
        self.policy.to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), eps=1e-5, fused=True)
        self.progress = ppo.Progress()
        seed = config.seed
        if saved:
            self._restore(saved.training)
            # Envs cannot be saved. They begin new episodes, from seeds that the run has not used.
            seed = int(
                np.random.SeedSequence([seed, self.progress.update]).generate_state(1)[0] >> 1
            )
        self.generator = torch.Generator(device).manual_seed(seed)
        self.storage = Storage(self.policy, config, envs.num_agents, self.shape.batch)
        self.batches = ppo.collect(envs, self.policy, self.storage, self.generator, self.progress)
        self.finished = self._counters()  # as they were after the last whole update
        self.mid_update = False
        envs.async_reset(seed=seed)

    def run(
        self, folder: Path, display: Display, on_update: Callable[[Metrics], object] | None
    ) -> None:
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(
                contextlib.closing(RunLog(folder, self.config, self.progress.update))
            )
            interrupts = stack.enter_context(Interrupts())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(display.stop)
            self._save(folder)
            display.start(self._summary(folder))
            try:
                self._loop(log, display, interrupts, on_update)
            finally:
                # Whatever stopped the run, the weights are good unless an update was cut short.
                with interrupts.held():
                    if not self.mid_update:
                        self._save(folder)
                    log.draw_curve()
                    display.finish(folder, self.finished["step"] >= self.config.total_timesteps)

    def _loop(
        self,
        log: RunLog,
        display: Display,
        interrupts: Interrupts,
        on_update: Callable[[Metrics], object] | None,
    ) -> None:
        config, progress = self.config, self.progress
        acting_threads, threads = self._threads()
        last_saved = ended = time.perf_counter()
        while progress.step < config.total_timesteps:
            remaining = 1 - progress.step / config.total_timesteps if config.anneal_lr else 1
            self.optimizer.param_groups[0]["lr"] = rate = config.learning_rate * remaining
            started, progress.env_seconds = ended, 0.0

            torch.set_num_threads(acting_threads)
            segments = next(self.batches)
            collected = time.perf_counter()

            with interrupts.held():
                torch.set_num_threads(threads)
                self.mid_update = True
                losses = ppo.update(
                    self.policy,
                    self.optimizer,
                    segments,
                    self.shape.minibatch,
                    config,
                    self.generator,
                )
                ended = time.perf_counter()
                progress.update += 1
                progress.seconds += ended - started
                metrics = {
                    "update": progress.update,
                    "step": progress.step,
                    "seconds": progress.seconds,
                    "sps": (progress.step - self.finished["step"]) / (ended - started),
                    "episodes": progress.episodes,
                    "episode_return": _mean(progress.returns),
                    "episode_length": _mean(progress.lengths),
                    **losses,
                    "learning_rate": rate,
                    "lag": self.storage.version - 1 - int(segments.version[segments.live].min()),
                    "env_seconds": progress.env_seconds,
                    "act_seconds": collected - started - progress.env_seconds,
                    "learn_seconds": ended - collected,
                }
                self.finished, self.mid_update = self._counters(), False
                log.add(metrics)
                if ended - last_saved >= config.checkpoint_seconds:
                    self._save(log.folder)
                    last_saved = ended
            interrupts.raise_if_swallowed()
            display.show(metrics)
            if on_update:
                on_update(metrics)

    def _threads(self) -> tuple[int, int]:
        """For acting and for learning. They change the rounding, so must not follow the backend.

        Torch's threads share the cores with the workers, so only a CNN acts with more than one. A
        small update gains little from a second, and is many times slower if that core is busy.
        """
        most = min(torch.get_num_threads(), usable_cores())
        kinds = set(self.policy.features.kinds.values())
        if any(kind.startswith("image") for kind in kinds):
            return most, most
        size = sum(parameter.numel() for parameter in self.policy.parameters())
        work = size * self.shape.minibatch * self.config.segment_length
        return 1, most if "own" in kinds else max(1, min(most, work // _WORK_PER_THREAD))

    def _counters(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, deque) else v for k, v in vars(self.progress).items()}

    def _save(self, folder: Path) -> None:
        training = {"optimizer": self.optimizer.state_dict(), "progress": self.finished}
        checkpoint.save(folder / checkpoint.FILE_NAME, self.config, self.policy, training)

    def _restore(self, training: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(training["optimizer"])
        for name, value in training["progress"].items():
            kept = deque(value, ppo.RECENT_EPISODES) if isinstance(value, list) else value
            setattr(self.progress, name, kept)

    def _summary(self, folder: Path) -> list[str]:
        config, envs, length = self.config, self.envs, self.config.segment_length
        reading = ", ".join(f"{key} as {kind}" for key, kind in self.policy.features.kinds.items())
        memory = (
            f"LSTM {config.lstm_layers} x {config.hidden_size}"
            if config.lstm_layers
            else "no memory"
        )
        size = sum(parameter.numel() for parameter in self.policy.parameters())
        lines = [
            f"{config.env}: {envs.num_envs} {'native ' * config.native}envs on "
            f"{envs.num_workers} workers ({config.vec}), "
            f"block {envs.buffers.obs.shape}, "
            f"policy input {(envs.agents_per_batch, *envs.buffers.obs.shape[2:])}",
            f"policy: {reading}; {memory}; {size:,} parameters on {self.policy.device}",
            f"update: {self.shape.batch * length:,} samples in minibatches of "
            f"{self.shape.minibatch * length:,}",
            f"run: {folder}"
            + (f", resumed at step {self.progress.step:,}" if self.progress.step else ""),
        ]
        return lines + [f"note: {note}" for note in self.notes if note]


def _mean(values: deque[Any]) -> float | None:
    return statistics.fmean(values) if values else None
