"""One run: its policy, collector and learner, and what hangs on the hooks of ppo.py's loop."""

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import nn

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.machine import usable_cores
from vecenv.train import checkpoint, ppo
from vecenv.train.compiled.network import CompiledNetwork, obstacle
from vecenv.train.folder import shown, write_atomically
from vecenv.train.isolation import initialising, program_threads, torch_threads
from vecenv.train.memory import require_room_to_train
from vecenv.train.model.features import Features
from vecenv.train.model.policy import Policy, slots_of
from vecenv.train.progress import Progress
from vecenv.train.rollout import Collector
from vecenv.train.run.display import Display
from vecenv.train.run.interrupts import Interrupts
from vecenv.train.run.loggers import MetricsLog, TensorBoardLog
from vecenv.train.storage import Storage, batch_shape

_WORK_PER_THREAD = 16_000_000  # parameters times samples in a minibatch


class Session:
    """Builds a run's parts, new or from a checkpoint, and runs them."""

    def __init__(
        self,
        config: Config,
        envs: VecEnv,
        device: torch.device,
        encoder: nn.Module | None = None,
        saved: checkpoint.Checkpoint | None = None,
    ) -> None:
        self.config = config
        self.envs = envs
        self.shape, note = batch_shape(config, envs.num_agents)
        self.notes = [note]
        spec, seed = engine_of(envs).spec, config.seed
        self.resumed, own_encoder = saved is not None, encoder is not None
        features = Features.choose(spec.obs, config.encoders, own_encoder)
        on_cpu = device.type == "cpu"
        require_room_to_train(config, features, spec.actions, envs.num_agents, self.shape, on_cpu)
        if saved:
            self.policy = saved.policy(encoder)
            self.policy.require_spaces(spec)
            self.policy.slots = tuple(slots_of(spec))
            self.progress = Progress(**saved.training["progress"])
            # Envs cannot be saved. They begin new episodes, from seeds that the run has not used.
            seed = _derived_seed(seed, self.progress.update)
        else:
            with initialising(seed, own_encoder):
                self.policy = Policy(config, spec.obs, spec.actions, encoder, slots_of(spec))
            self.progress = Progress()
        self.policy.to(device)
        self.obstacle = obstacle(self.policy) if config.compiled else "--no-compiled was given"
        self.rollout_threads, self.update_threads = self._thread_counts()
        self.compiled = None
        if not self.obstacle:
            self.compiled = CompiledNetwork(self.policy, self.update_threads, self.rollout_threads)
        self.learner = ppo.Learner(
            self.policy, config, self.shape.minibatch, _derived_seed(seed), self.compiled
        )
        if saved:
            self.learner.optimizer.load_state_dict(saved.training["optimizer"])
        storage = Storage(self.policy, config, envs.num_agents, self.shape.batch)
        self.collector = Collector(
            config, envs, self.policy, storage, self.progress, seed, self.compiled
        )

    def run(
        self, folder: Path, log_file: IO[bytes], display: Display, hooks: Sequence[ppo.Hook]
    ) -> None:
        """Train to the end, in a folder that is locked. The user's `hooks` follow the run's own.

        A resumed run changes no checkpoint, log or config until it has made an update.
        """
        config = self.config
        if self.progress.step >= config.total_timesteps:
            display.finish_at_once(shown(folder), self.progress.step)
            return
        with contextlib.ExitStack() as stack:
            log = MetricsLog(folder, log_file, self.progress.update)
            saver = _Saver(folder, config, self.learner, self.progress)
            recorders = [saver.after_update, log.add, saver.save_if_due]
            interrupts = stack.enter_context(Interrupts())
            if not self.resumed:
                saver.save_first()
            if config.tensorboard:
                board = TensorBoardLog(folder, self.progress.step)
                recorders.append(stack.enter_context(contextlib.closing(board)).add)
            stack.enter_context(torch_threads(1 if self.compiled else self.rollout_threads))
            stack.callback(display.stop)

            # Ctrl-C waits from the start of an update until that update has been recorded.
            def before_update() -> None:
                interrupts.hold()
                saver.before_update()
                self._set_torch_threads(self.update_threads)

            def after_recording(_: ppo.Metrics) -> None:
                self._set_torch_threads(self.rollout_threads)
                interrupts.release()
                interrupts.raise_if_swallowed()

            display.start(self._summary(shown(folder)))
            after_update = [*recorders, after_recording, display.show, *hooks]
            try:
                ppo.loop(config, self.collector, self.learner, before_update, after_update)
            finally:
                interrupts.hold()
                saver.save()
                log.draw_curve(config.env)
                display.finish(shown(folder), saver.step >= config.total_timesteps)
                interrupts.release()

    def _set_torch_threads(self, count: int) -> None:
        if not self.compiled:
            torch.set_num_threads(count)

    def _thread_counts(self) -> tuple[int, int]:
        """The most threads for (rollout, update)."""
        most = min(program_threads(), usable_cores())
        if self.obstacle:
            return self._torch_thread_counts(most)
        # While the policy acts, the rest of a pool is stepping. During an update all workers wait.
        plan = engine_of(self.envs).plan
        stepping = plan.num_workers - plan.workers_per_batch
        if self.config.vec != "multiprocessing":
            stepping = 0
        return max(1, min(most, usable_cores() - stepping)), most

    def _torch_thread_counts(self, most: int) -> tuple[int, int]:
        """They must not depend on the backend, because torch's count changes float results.

        The threads share the cores with the workers, so only a CNN acts with more than one. A small
        update gains little from a second, and is many times slower if that core is busy.
        """
        kinds = set(self.policy.features.kinds.values())
        if any(kind.startswith("image") for kind in kinds):
            return most, most
        if "own" in kinds:
            return 1, most
        work = self.policy.num_parameters * self.shape.minibatch * self.config.segment_length
        return 1, max(1, min(most, work // _WORK_PER_THREAD))

    def _summary(self, folder: Path) -> list[str]:
        config, envs, policy = self.config, self.envs, self.policy
        length, block = config.segment_length, envs.buffers.obs.shape
        kind = "native envs" if config.native else "envs"
        reading = ", ".join(f"{key} as {kind}" for key, kind in policy.features.kinds.items())
        memory = f"LSTM {config.lstm_layers} x {config.hidden_size}"
        if not config.lstm_layers:
            memory = "no memory"
        resumed = f", resumed at step {self.progress.step:,}" if self.progress.step else ""
        path = f"torch, not compiled, because {self.obstacle}"
        if self.compiled:
            threads = f"{self.update_threads} thread{'s' if self.update_threads > 1 else ''}"
            path = f"compiled for {self.compiled.instruction_set}, on {threads}"
        lines = [
            f"{config.env}: {envs.num_envs} {kind} on {envs.num_workers} workers ({config.vec}), "
            f"block {block}, policy input {(envs.agents_per_batch, *block[2:])}",
            f"policy: {reading}; {memory}; {policy.num_parameters:,} parameters on {policy.device}",
            f"network: {path}",
            f"update: {self.shape.batch * length:,} samples in minibatches of "
            f"{self.shape.minibatch * length:,}",
            f"run: {folder}{resumed}",
        ]
        return lines + [f"note: {note}" for note in self.notes if note]


class _Saver:
    """Writes the run's checkpoint, always as of the last complete update."""

    def __init__(
        self, folder: Path, config: Config, learner: ppo.Learner, progress: Progress
    ) -> None:
        self.path = folder / checkpoint.FILE_NAME
        self.config = config
        self.learner = learner
        self.progress = progress
        self.counters = progress.to_dict()  # `progress` moves on while the next batch is collected
        self.mid_update = False
        self.saved_update = progress.update
        self.saved_at = -math.inf
        self.wrote_config = False

    @property
    def step(self) -> int:
        return int(self.counters["step"])

    def before_update(self) -> None:
        self.mid_update = True

    def after_update(self, _: ppo.Metrics) -> None:
        self.counters, self.mid_update = self.progress.to_dict(), False

    def save_if_due(self, _: ppo.Metrics) -> None:
        if time.perf_counter() - self.saved_at >= self.config.checkpoint_seconds:
            self.save()

    def save_first(self) -> None:
        """If this fails, it leaves the folder fit for another try."""
        try:
            self._write()
        except OSError:
            self.path.unlink(missing_ok=True)
            raise

    def save(self) -> None:
        """An update that was cut short has spoilt the weights, so the last checkpoint is kept."""
        if not self.mid_update and self.counters["update"] > self.saved_update:
            self._write()

    def _write(self) -> None:
        self.saved_at = time.perf_counter()
        training = {"optimizer": self.learner.optimizer.state_dict(), "progress": self.counters}
        checkpoint.save(self.path, self.config, self.learner.policy, training)
        self.saved_update = self.counters["update"]
        if not self.wrote_config:
            write_atomically(self.path.with_name("config.toml"), self.config.to_toml().encode())
            self.wrote_config = True


def _derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)
