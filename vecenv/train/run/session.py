"""One run: its teams and its collector, and what hangs on the hooks of ppo.py's loop."""

import contextlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import torch

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.spec import EnvKind
from vecenv.rows.teams import teams_of
from vecenv.train.collect.collector import Collector
from vecenv.train.collect.self_play import Opponents, require_two_players
from vecenv.train.collect.storage import SampleCounts
from vecenv.train.collect.turns import TurnCollector
from vecenv.train.inference.agent import Agent
from vecenv.train.learn import ppo
from vecenv.train.metrics.episodes import Scorekeeper
from vecenv.train.metrics.progress import FEWEST_RECENT, Progress
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy
from vecenv.train.ranks.base import ALONE, Ranks
from vecenv.train.run.display import Display
from vecenv.train.run.evaluator import Evaluator
from vecenv.train.run.interrupts import Interrupts
from vecenv.train.run.live import Run, is_stopping
from vecenv.train.run.loggers import MetricsLog, NoLog, TensorBoardLog, WandbLog
from vecenv.train.run.saver import Saver
from vecenv.train.run.team import TeamTrainer, choose_device
from vecenv.train.run.totals import Totals
from vecenv.train.runtime.isolation import torch_threads
from vecenv.train.runtime.seeds import derived_seed, training_seed
from vecenv.train.saving import checkpoint
from vecenv.train.saving.folder import shown
from vecenv.train.saving.wrapper_check import warn_of_running_statistics

Hook = Callable[[Run], object]

_INFO_PATIENCE = 100  # episodes without a key of log_infos, before a warning


class Session:
    """Builds a run's parts, new or from a checkpoint, and runs them."""

    def __init__(
        self,
        config: Config,
        envs: VecEnv,
        parts: Parts | None = None,
        saved: checkpoint.Checkpoint | None = None,
        resume: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        """Without `resume`, only the network comes from `saved`."""
        self.config = config
        self.envs, self.ranks = envs, ranks
        self.resumed = resume
        engine, seed, parts = engine_of(envs), config.seed, parts or Parts()
        if config.self_play:
            require_two_players(engine.spec)
        warn_of_running_statistics(envs)
        resumed = saved if resume else None
        self.progress = resumed.progress() if resumed else Progress()
        # Envs cannot be saved. After a resume they begin new episodes, from seeds not yet used.
        env_seed = training_seed(seed, self.progress.env_seeds + ranks.rank * envs.num_agents)
        self.progress.env_seeds += ranks.count * envs.num_agents
        if resumed:
            seed = derived_seed(seed, self.progress.update)
        if ranks.rank:
            seed = derived_seed(seed, 0, ranks.rank)
        device = choose_device(config, engine, parts, ranks)
        self.teams = {
            team.name: TeamTrainer(config, engine, team, device, parts, saved, resume, seed, ranks)
            for team in teams_of(engine.spec)
        }
        self.notes = [team.note for team in self.teams.values()]
        in_torch = [team for team in self.teams.values() if not team.compiled]
        self.uses_torch = bool(in_torch)
        self.rollout_threads = max((team.rollout_threads for team in in_torch), default=1)
        self.update_threads = max((team.update_threads for team in in_torch), default=1)

        recorders = {name: team.recorder for name, team in self.teams.items()}
        self.totals = Totals(ranks, self.progress, self.policies.values())
        scores = Scorekeeper(engine, self.totals.own, config.log_infos, config.self_play)
        self.opponents = None
        if config.self_play:
            with resumed.resuming() if resumed else contextlib.nullcontext():
                was_self_play = resumed and resumed.config.self_play
                snapshots = resumed.training["snapshots"] if resumed and was_self_play else ()
                self.opponents = Opponents(engine, recorders[""], seed, snapshots)
        self.snapshot_step = self.progress.step
        self.collector: Collector | TurnCollector
        if config.teams or config.self_play or engine.spec.kind is EnvKind.TURN_BASED:
            self.collector = TurnCollector(envs, recorders, scores, env_seed, self.opponents)
        else:
            self.collector = Collector(envs, recorders[""], scores, env_seed)
        self.reached_target = False

    @property
    def policies(self) -> dict[str, Policy]:
        return {name: team.policy for name, team in self.teams.items()}

    def run(
        self,
        folder: Path,
        log_file: IO[bytes] | None,
        display: Display,
        env: Any,
        callback: Hook | None,
        on_update: Callable[[ppo.Metrics], object] | None,
    ) -> None:
        """Train to the end, in a folder that is locked. `env` is as for `make_envs`.

        A resumed run changes no checkpoint, log or config until it has made an update. Only rank 0
        has the `log_file`, and writes anything.
        """
        config, ranks = self.config, self.ranks
        if self.progress.step >= config.total_timesteps:
            display.finish_at_once(shown(folder), self.progress.step)
            return
        with contextlib.ExitStack() as stack:
            log = MetricsLog(folder, log_file, self.progress.update) if log_file else NoLog()
            learners = {name: team.learner for name, team in self.teams.items()}
            saver = Saver(folder, config, learners, self.progress, self.opponents, not ranks.rank)
            run = Run(self.envs, Agent(config, self.policies), saver.save_as, ranks.rank)

            # These may add to the metrics, so they come before the logs.
            steering: list[Hook] = []
            if config.eval_every:
                evaluator = Evaluator(config, env, saver, ranks)
                steering.append(stack.enter_context(closing(evaluator)))
            if config.target_return is not None:
                steering.append(self._stop_at_target)
            if config.log_infos:
                steering.append(self._check_infos)
            if callback:
                steering.append(callback)
            records: list[Hook] = [log.flush]
            if config.wandb and log_file:
                records.append(stack.enter_context(closing(WandbLog(folder, config))).add)
            interrupts = stack.enter_context(Interrupts())
            if not self.resumed:
                saver.save_first()
            if config.tensorboard and log_file:
                board = TensorBoardLog(folder, self.progress.step)
                records.append(stack.enter_context(closing(board)).add)
            records.append(saver.save_if_due)  # last, so that every log has what is saved
            stack.enter_context(torch_threads(self.rollout_threads))
            stack.callback(display.stop)

            # Ctrl-C waits for an update, and for the writing of its records.
            def before_update(counts: list[SampleCounts]) -> list[SampleCounts]:
                interrupts.hold()
                counts = self.totals.join(counts)
                saver.before_update()
                self._set_torch_threads(self.update_threads)
                return counts

            def release(_: Run) -> None:
                self._set_torch_threads(self.rollout_threads)
                interrupts.release()
                interrupts.raise_if_swallowed()

            if steering:
                steering = [release, *steering, lambda _: interrupts.hold()]
            hooks = [saver.after_update, log.begin, *steering, *records, release, display.show]
            if self.opponents:
                hooks.insert(0, self._snapshot_if_due)
            if on_update:
                hooks.append(lambda run: on_update(run.metrics))

            any_callback = any(ranks.gather(callback is not None))

            def after_update(metrics: ppo.Metrics) -> bool:
                run.metrics, run.step = metrics, metrics["step"]
                for hook in hooks:
                    hook(run)
                # All else that stops a run follows from what the ranks already share.
                return any(ranks.gather(is_stopping(run))) if any_callback else is_stopping(run)

            display.start(self._summary(shown(folder)))
            try:
                ppo.loop(
                    config, self.collector, self.progress, learners, before_update, after_update
                )
            finally:
                interrupts.hold()
                log.flush()
                saver.save()
                log.draw_curve(config.env)
                complete = self.reached_target or saver.step >= config.total_timesteps
                display.finish(shown(folder), complete)
                interrupts.release()
            self.collector.scores.infos.warn_of_missing()

    def _snapshot_if_due(self, run: Run) -> None:
        every = self.config.snapshot_every
        if self.opponents and run.step // every > self.snapshot_step // every:
            self.opponents.add_snapshot()
            self.snapshot_step = run.step

    def _stop_at_target(self, run: Run) -> None:
        """The first episodes to end are the shortest, so each agent must have had its turn."""
        config = self.config
        mean = run.metrics.get("eval_return" if config.eval_every else "recent_return")
        agents = self.envs.num_agents * self.ranks.count
        enough = self.progress.episodes >= max(FEWEST_RECENT, agents)
        if mean is not None and mean >= config.target_return and (enough or config.eval_every):
            self.reached_target = True
            run.stop()

    def _check_infos(self, _: Run) -> None:
        if self.progress.episodes >= _INFO_PATIENCE:
            self.collector.scores.infos.warn_of_missing()

    def _set_torch_threads(self, count: int) -> None:
        if self.uses_torch:
            torch.set_num_threads(count)

    def _summary(self, folder: Path) -> list[str]:
        config, envs = self.config, self.envs
        block = envs.buffers.obs.shape
        kind = "native envs" if config.native else "envs"
        if engine_of(envs).spec.kind is EnvKind.VECTOR:
            kind = f"vector envs of {envs.num_agents // envs.num_envs}"
        resumed = f", resumed at step {self.progress.step:,}" if self.progress.step else ""
        if config.init_from and not self.resumed:
            resumed = f", from the weights of {config.init_from}"
        workers = f"{envs.num_workers} worker{'s' if envs.num_workers > 1 else ''}"
        where = "in this process" if config.vec == "serial" else f"on {workers}"
        return [
            f"{config.env}: {envs.num_envs} {kind} {where} ({config.vec}), "
            f"block {block}, policy input {(envs.agents_per_batch, *block[2:])}",
            *([f"ranks: {count}, each with such envs"] if (count := self.ranks.count) > 1 else []),
            *(line for team in self.teams.values() for line in team.summary()),
            f"run: {folder}{resumed}",
            *(f"note: {note}" for note in self.notes if note),
        ]
