"""One run: its policy, collector and learner, and what hangs on the hooks of ppo.py's loop."""

import contextlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.machine import usable_cores
from vecenv.train import checkpoint, ppo
from vecenv.train.agent import Agent
from vecenv.train.compiled.network import CompiledNetwork, obstacle
from vecenv.train.extra_loss import ExtraLoss
from vecenv.train.folder import shown
from vecenv.train.isolation import initialising, program_threads, torch_threads
from vecenv.train.memory import require_room_to_train
from vecenv.train.model.features import Features
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy, slots_of
from vecenv.train.progress import FEWEST_RECENT, Progress
from vecenv.train.rollout import Collector
from vecenv.train.run.display import Display
from vecenv.train.run.evaluator import Evaluator
from vecenv.train.run.interrupts import Interrupts
from vecenv.train.run.live import Run, is_stopping
from vecenv.train.run.loggers import MetricsLog, TensorBoardLog, WandbLog
from vecenv.train.run.saver import Saver
from vecenv.train.storage import Storage, batch_shape

Hook = Callable[[Run], object]

_INFO_PATIENCE = 100  # episodes without a key of log_infos, before a warning
_WORK_PER_THREAD = 16_000_000  # parameters times samples in a minibatch


class Session:
    """Builds a run's parts, new or from a checkpoint, and runs them."""

    def __init__(
        self,
        config: Config,
        envs: VecEnv,
        device: torch.device,
        parts: Parts | None = None,
        saved: checkpoint.Checkpoint | None = None,
        resume: bool = False,
    ) -> None:
        """Without `resume`, only the network comes from `saved`."""
        self.config = config
        self.envs = envs
        self.resumed = resume
        self.shape, note = batch_shape(config, envs.num_agents)
        self.notes = [note]
        spec, seed, parts = engine_of(envs).spec, config.seed, parts or Parts()
        features = Features.choose(spec.obs, config.encoders, parts.has_encoder(config))
        on_cpu = device.type == "cpu"
        require_room_to_train(config, features, spec.actions, envs.num_agents, self.shape, on_cpu)
        if saved:
            self.policy = saved.policy(config, parts)
            self.policy.require_spaces(spec)
            self.policy.slots = tuple(slots_of(spec))
            self.policy.has_masks = False  # until these envs give one
        else:
            with initialising(seed, parts.any_own(config)):
                self.policy = Policy(config, spec.obs, spec.actions, parts, slots_of(spec))
        self.policy.to(device).train()
        self.progress = Progress()
        if saved and resume:
            self.progress = Progress(**saved.training["progress"])
            # Envs cannot be saved. They begin new episodes, from seeds that the run has not used.
            seed = _derived_seed(seed, self.progress.update)
        extra_loss = None
        if config.extra_loss:
            with initialising(config.seed, own_modules=True):
                extra_loss = ExtraLoss(parts.build_extra_loss(config), self.policy, ppo.METRICS)
        self.obstacle = "there is an extra loss" if extra_loss else obstacle(self.policy)
        if not config.compiled:
            self.obstacle = "--no-compiled was given"
        self.rollout_threads, self.update_threads = self._thread_counts()
        self.compiled = None
        if not self.obstacle:
            self.compiled = CompiledNetwork(self.policy, self.update_threads, self.rollout_threads)
        self.learner = ppo.Learner(
            self.policy,
            config,
            self.shape.minibatch,
            _derived_seed(seed),
            self.compiled,
            extra_loss,
        )
        if saved and resume:
            self.learner.load_state_dict(saved.training)
        storage = Storage(self.policy, config, envs.num_agents, self.shape.batch)
        self.collector = Collector(
            config, envs, self.policy, storage, self.progress, seed, self.compiled
        )
        self.reached_target = False

    def run(
        self,
        folder: Path,
        log_file: IO[bytes],
        display: Display,
        env: Any,
        callback: Hook | None,
        on_update: Callable[[ppo.Metrics], object] | None,
    ) -> None:
        """Train to the end, in a folder that is locked. `env` is as for `make_envs`.

        A resumed run changes no checkpoint, log or config until it has made an update.
        """
        config = self.config
        if self.progress.step >= config.total_timesteps:
            display.finish_at_once(shown(folder), self.progress.step)
            return
        with contextlib.ExitStack() as stack:
            log = MetricsLog(folder, log_file, self.progress.update)
            saver = Saver(folder, config, self.learner, self.progress)
            run = Run(self.envs, Agent(config, self.policy), saver.save_as)

            # These may add to the metrics, so they come before the logs.
            steering: list[Hook] = []
            if config.eval_every:
                steering.append(stack.enter_context(closing(Evaluator(config, env, saver))))
            if config.target_return is not None:
                steering.append(self._stop_at_target)
            if config.log_infos:
                steering.append(self._check_infos)
            if callback:
                steering.append(callback)
            records: list[Hook] = [log.flush, saver.save_if_due]
            if config.wandb:
                records.append(stack.enter_context(closing(WandbLog(folder, config))).add)
            interrupts = stack.enter_context(Interrupts())
            if not self.resumed:
                saver.save_first()
            if config.tensorboard:
                board = TensorBoardLog(folder, self.progress.step)
                records.append(stack.enter_context(closing(board)).add)
            stack.enter_context(torch_threads(1 if self.compiled else self.rollout_threads))
            stack.callback(display.stop)

            # Ctrl-C waits for an update, and for the writing of its records.
            def before_update() -> None:
                interrupts.hold()
                saver.before_update()
                self._set_torch_threads(self.update_threads)

            def release(_: Run) -> None:
                self._set_torch_threads(self.rollout_threads)
                interrupts.release()
                interrupts.raise_if_swallowed()

            if steering:
                steering = [release, *steering, lambda _: interrupts.hold()]
            hooks = [saver.after_update, log.begin, *steering, *records, release, display.show]
            if on_update:
                hooks.append(lambda run: on_update(run.metrics))

            def after_update(metrics: ppo.Metrics) -> bool:
                run.metrics, run.step = metrics, metrics["step"]
                for hook in hooks:
                    hook(run)
                return is_stopping(run)

            display.start(self._summary(shown(folder)))
            try:
                ppo.loop(config, self.collector, self.learner, before_update, after_update)
            finally:
                interrupts.hold()
                log.flush()
                saver.save()
                log.draw_curve(config.env)
                complete = self.reached_target or saver.step >= config.total_timesteps
                display.finish(shown(folder), complete)
                interrupts.release()
            self.collector.infos.warn_of_missing()

    def _stop_at_target(self, run: Run) -> None:
        """The first episodes to end are the shortest, so each agent must have had its turn."""
        config = self.config
        mean = run.metrics.get("eval_return" if config.eval_every else "recent_return")
        enough = self.progress.episodes >= max(FEWEST_RECENT, self.envs.num_agents)
        if mean is not None and mean >= config.target_return and (enough or config.eval_every):
            self.reached_target = True
            run.stop()

    def _check_infos(self, _: Run) -> None:
        if self.progress.episodes >= _INFO_PATIENCE:
            self.collector.infos.warn_of_missing()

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
        if "own" in kinds or self.config.core not in ("lstm", "gru"):
            return 1, most
        work = self.policy.num_parameters * self.shape.minibatch * self.config.segment_length
        return 1, max(1, min(most, work // _WORK_PER_THREAD))

    def _summary(self, folder: Path) -> list[str]:
        config, envs, policy = self.config, self.envs, self.policy
        length, block = config.segment_length, envs.buffers.obs.shape
        kind = "native envs" if config.native else "envs"
        reading = ", ".join(f"{key} as {kind}" for key, kind in policy.features.kinds.items())
        memory = f"{config.core.upper()} {config.lstm_layers} x {config.hidden_size}"
        if config.core not in ("lstm", "gru"):
            memory = f"core {config.core}"
        elif not config.lstm_layers:
            memory = "no memory"
        resumed = f", resumed at step {self.progress.step:,}" if self.progress.step else ""
        if config.init_from and not self.resumed:
            resumed = f", from the weights of {config.init_from}"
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


def _derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)
