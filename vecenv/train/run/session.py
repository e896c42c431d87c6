"""One run: its trainers and its collector, and the hooks that follow each update."""

import contextlib
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.spec import EnvKind
from vecenv.train.collect.collector import Collector
from vecenv.train.collect.compiled import CompiledCollector, can_compile
from vecenv.train.collect.self_play import Opponents, require_two_players
from vecenv.train.inference.agent import Agent
from vecenv.train.metrics.episodes import EpisodeCounter
from vecenv.train.metrics.infos import InfoReader
from vecenv.train.metrics.names import Metrics, SampleCounts
from vecenv.train.metrics.progress import FEWEST_RECENT, Progress
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import MaskUse, Policy
from vecenv.train.ranks.base import ALONE, Ranks
from vecenv.train.ranks.job import require_same
from vecenv.train.run import exact_resume
from vecenv.train.run.callbacks import Run, state_of
from vecenv.train.run.display import Display
from vecenv.train.run.evaluator import Evaluator
from vecenv.train.run.imitation import Imitation
from vecenv.train.run.interrupts import Interrupts
from vecenv.train.run.loggers import Logger, MetricsLog, NoLog, TensorBoardLog, WandbLog
from vecenv.train.run.loop import count_learning_rows, updates
from vecenv.train.run.port_faults import watching_ports
from vecenv.train.run.saver import Saver
from vecenv.train.run.summary import summary
from vecenv.train.run.totals import Totals
from vecenv.train.run.trainer import PolicyTrainer, check_critic_keys
from vecenv.train.runtime.device import pick_device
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
        say: Callable[[str], None] = print,
    ) -> None:
        """Without `resume`, only the network comes from `saved`, and any demos are cloned now."""
        self.config = config
        self.envs, self.ranks = envs, ranks
        self.resumed = resume
        engine, parts = engine_of(envs), parts or Parts()
        if config.self_play:
            require_two_players(engine.spec)
        check_critic_keys(config.critic_keys, engine.spec)
        warn_of_running_statistics(envs)
        resumed = saved if resume else None
        self.progress = resumed.progress() if resumed else Progress()
        groups = engine.spec.groups
        self.trainers = [
            PolicyTrainer(config, engine, group, parts, ranks, saved) for group in groups
        ]
        device = self._choose_device()
        self.notes = [trainer.note for trainer in self.trainers]
        why_not_exact = exact_resume.why_not_exact(envs, device)
        restored = self._restore_envs(resumed, why_not_exact)
        if resumed and restored:
            with resumed.resuming():
                seed, env_seed = int(restored.state["seed"]), None
        else:
            seed, env_seed = self._new_seeds()
        self.imitation = None
        if config.demos is not None and not resume:
            self.imitation = Imitation(config, [x.description for x in self.trainers], ranks, say)
        for trainer in self.trainers:
            trainer.build(device, saved, resume, seed, self.imitation)
        in_torch = [trainer for trainer in self.trainers if trainer.why_not_compiled]
        self.uses_torch = bool(in_torch)
        self.act_threads = max((trainer.act_threads for trainer in in_torch), default=1)
        self.update_threads = max((trainer.update_threads for trainer in in_torch), default=1)

        writers = [trainer.writer for trainer in self.trainers]
        self.totals = Totals(ranks, self.progress, self.policies)
        self.opponents = self._opponents(resumed, seed) if config.self_play else None
        self.infos = InfoReader(config.log_infos, self.progress.info_keys)
        counting = (self._episode_counter(), self.totals.own)
        self.collector: Collector
        if can_compile(writers[0]):
            self.collector = CompiledCollector(envs, writers[0], *counting, env_seed)
        else:
            self.collector = Collector(envs, writers, self.opponents, *counting, env_seed)
        if not (config.total_timesteps or resume):
            self._look_for_masks()
        self.collector_state = None
        if not why_not_exact:
            self.collector_state = exact_resume.CollectorState(
                self.collector, self.trainers, seed, ranks
            )
            if resumed and restored:
                with resumed.resuming():
                    self.collector_state.load(restored)
        self.reached_target = False

    def _restore_envs(
        self, resumed: checkpoint.Checkpoint | None, why_not_exact: str | None
    ) -> exact_resume.Restored | None:
        """Put a resumed run's envs back as they were saved, or else note why they start afresh."""
        if not (resumed and self.progress.update):
            return None
        found = why_not_exact or exact_resume.restore_envs(
            self.envs, self.config, resumed, self.ranks
        )
        if isinstance(found, exact_resume.Restored):
            return found
        self.notes.append(
            f"the envs begin new episodes, because {found}. They also lack anything that a "
            "callback had set"
        )
        return None

    def _opponents(self, resumed: checkpoint.Checkpoint | None, seed: int) -> Opponents:
        actor, step = self.trainers[0].writer.actor, self.progress.step
        if resumed and resumed.config.self_play:
            with resumed.resuming():
                snapshots = resumed.training["snapshots"]
                return Opponents(actor, seed, snapshots, step, self.config.snapshot_every)
        return Opponents(actor, seed, (), step, self.config.snapshot_every)

    def _look_for_masks(self) -> None:
        """A run that only clones takes no step, but its agent must know whether to expect masks."""
        has_masks = self.envs.recv().action_mask is not None
        for trainer in self.trainers:
            may_only_pad = trainer.writer.actor.own_choices is not None
            trainer.policy.mask_use = MaskUse(
                has_masks and trainer.spec.mask_size > 0, may_only_pad
            )

    def _new_seeds(self) -> tuple[int, int]:
        """For the trainers, and for the envs. A resumed run gets ones that it has not yet used."""
        progress, ranks = self.progress, self.ranks
        seed, rows = self.config.seed, self.envs.num_agents
        if not progress.update:
            progress.env_seeds = 0  # a run that has learnt nothing simply starts again
        env_seed = training_seed(seed, progress.env_seeds + ranks.rank * rows)
        progress.env_seeds += ranks.count * rows
        if progress.update:
            seed = derived_seed(seed, progress.update)
        if ranks.rank:
            seed = derived_seed(seed, 0, ranks.rank)
        return seed, env_seed

    @property
    def policies(self) -> list[Policy]:
        return [trainer.policy for trainer in self.trainers]

    def _choose_device(self) -> torch.device:
        """One for all the policies. Where any rank would gain from a GPU, all take one."""
        ranks = self.ranks
        gains = any(x.description.gains_from_gpu(x.shape.minibatch) for x in self.trainers)
        device = pick_device(self.config.device, any(ranks.gather(gains)), ranks.local_rank)
        require_same(ranks, {"the kind of device": device.type})
        ranks.set_device(device)
        return device

    def _episode_counter(self) -> EpisodeCounter:
        spec = engine_of(self.envs).spec
        if (size := spec.agents_per_env) == 1 or spec.kind is EnvKind.VECTOR or self.opponents:
            return EpisodeCounter(self.infos)
        # Where agents return again and again, the mean must not wait long for a game to end.
        return EpisodeCounter(self.infos, game_size=size, most_episodes=10 * size)

    def run(
        self,
        folder: Path,
        log_file: IO[bytes] | None,
        display: Display,
        eval_factory: Any,
        callback: Hook | None,
        on_update: Callable[[Metrics], object] | None,
    ) -> None:
        """Train to the end, in a folder that is locked. `eval_factory` is as for Evaluator.

        A resumed run changes no checkpoint, log or config until it has made an update. Only rank 0
        has the `log_file`, and writes anything.
        """
        config, ranks, collector, progress = self.config, self.ranks, self.collector, self.progress
        if self.resumed and (progress.step >= config.total_timesteps or self.reached_target):
            display.finish_at_once(shown(folder), self.progress.step)
            return
        with contextlib.ExitStack() as stack:
            log = MetricsLog(folder, log_file, self.progress.update) if log_file else NoLog()
            learners = [trainer.learner for trainer in self.trainers]
            saver = Saver(
                folder,
                config,
                learners,
                progress,
                self.opponents,
                self.collector_state,
                writes=not ranks.rank,
            )
            run = Run(self.envs, Agent(config, self.policies), saver.save_as, ranks.rank)

            if self.imitation:  # at once, so that no wrong eval_env or logger can lose the clone
                saver.events += self.imitation.events
                saver.save_first()
                self.imitation.write_log(folder)

            hooks = self._hooks(stack, saver, eval_factory, callback)
            loggers: list[Logger] = []
            if config.wandb and log_file:
                loggers.append(stack.enter_context(closing(WandbLog(folder, config))))
            interrupts = stack.enter_context(Interrupts())
            if engine_of(self.envs).is_native and config.vec == "serial":
                stack.enter_context(watching_ports(interrupts, collector))
            if not (self.resumed or self.imitation):
                saver.save_first()
            if config.tensorboard and log_file:
                loggers.append(stack.enter_context(closing(TensorBoardLog(folder, saver.step))))
            stack.enter_context(torch_threads(self.act_threads))
            stack.callback(display.stop)
            any_callback = any(ranks.gather(callback is not None))

            def before_update(counts: list[SampleCounts]) -> list[SampleCounts]:
                interrupts.hold()  # Ctrl-C waits for the update
                counts = self.totals.join(counts)
                saver.before_update()
                self._set_torch_threads(self.update_threads)
                return counts

            display.start(self._summary(shown(folder)))
            # A run can be resumed exactly only from between two updates, once the hooks have run.
            # So in such a run, a first signal waits until then.
            stops_anywhere = self.collector_state is None
            try:
                if not stops_anywhere:
                    interrupts.hold()
                for metrics in updates(config, collector, self.trainers, progress, before_update):
                    run.metrics, run.step = metrics, metrics["step"]
                    self._set_torch_threads(self.act_threads)
                    if self.opponents:
                        self.opponents.add_snapshot_if_due(run.step)
                    saver.after_update()
                    log.begin(run)
                    if hooks:
                        if stops_anywhere:
                            interrupts.raise_if_signalled()
                        for hook in hooks:
                            hook(run)
                        interrupts.hold()  # until the logs and the checkpoint are written
                        self._set_torch_threads(self.act_threads)  # a callback may change them
                    log.flush()
                    for logger in loggers:
                        logger.add(run)
                    # The checkpoint comes last, so that every log has what is saved.
                    is_last = run.step >= config.total_timesteps or state_of(run).stopping
                    saver.save_if_due(run, is_last or bool(interrupts.waiting))
                    interrupts.raise_if_signalled()
                    display.show(run)
                    if on_update:
                        on_update(run.metrics)
                    stopping = state_of(run).stopping
                    if any_callback:  # only a callback can stop one rank without the others knowing
                        stopping = any(ranks.gather(stopping))
                    if stopping:
                        break
                    if not stops_anywhere:
                        interrupts.hold()
            finally:
                interrupts.hold()
                log.flush()
                saver.save()
                log.draw_curve(config.env)
                complete = self.reached_target or saver.step >= config.total_timesteps
                display.finish(shown(folder), complete, count_learning_rows(self.trainers))
                interrupts.release()
            self.infos.warn_of_missing()

    def _hooks(
        self, stack: contextlib.ExitStack, saver: Saver, eval_factory: Any, callback: Hook | None
    ) -> list[Hook]:
        """What runs after each update. These may add to the metrics, so the logs come later."""
        config = self.config
        hooks: list[Hook] = []
        if config.eval_every:
            evaluator = Evaluator(config, eval_factory, saver, self.ranks)
            hooks.append(stack.enter_context(closing(evaluator)))
        if config.target_return is not None:
            hooks.append(partial(self._stop_at_target, saver))
        if config.log_infos:
            hooks.append(self._check_infos)
        if callback:
            hooks.append(callback)
        return hooks

    def _stop_at_target(self, saver: Saver, run: Run) -> None:
        config = self.config
        mean = run.metrics.get("eval_return" if config.eval_every else "recent_return")
        enough = self.progress.episodes >= max(FEWEST_RECENT, count_learning_rows(self.trainers))
        if mean is not None and mean >= config.target_return and (enough or config.eval_every):
            self.reached_target, saver.reached_target = True, config.target_return
            run.stop()

    def _check_infos(self, _: Run) -> None:
        if self.progress.episodes >= _INFO_PATIENCE:
            self.infos.warn_of_missing()

    def _set_torch_threads(self, count: int) -> None:
        if self.uses_torch:
            torch.set_num_threads(count)

    def _summary(self, folder: Path) -> list[str]:
        origin = f", resumed at step {self.progress.step:,}" if self.progress.step else ""
        if self.config.init_from and not self.resumed:
            origin = f", from the weights of {self.config.init_from}"
        return [
            *summary(self.config, self.envs, self.trainers),
            f"run: {folder}{origin}",
            *(f"note: {note}" for note in self.notes if note),
        ]
