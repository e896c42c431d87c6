"""What each team of a run has to itself: a policy, a storage and a learner."""

from dataclasses import replace

import torch

from vecenv.config.formats import RUN_FORMAT
from vecenv.config.settings import Config
from vecenv.engine.core import Engine
from vecenv.errors import InputError, suggest
from vecenv.machine import usable_cores
from vecenv.rows.spec import SpaceSpec, Team
from vecenv.rows.teams import teams_of
from vecenv.train.collect.device_actor import DeviceRecorder
from vecenv.train.collect.device_storage import DeviceStorage
from vecenv.train.collect.lag import LagLimit
from vecenv.train.collect.recorder import Recorder
from vecenv.train.collect.storage import Storage, batch_shape
from vecenv.train.learn import ppo
from vecenv.train.learn.extra_loss import ExtraLoss
from vecenv.train.model.compiled_network import CompiledNetwork, obstacle
from vecenv.train.model.features import STRUCTURE, Features, leaf_key
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy, slots_of
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.job import require_same, threads_were_capped
from vecenv.train.ranks.sums import copy_state
from vecenv.train.runtime.device import gains_from_gpu, pick_device
from vecenv.train.runtime.isolation import initialising, program_threads
from vecenv.train.runtime.memory_check import require_room_to_train
from vecenv.train.runtime.seeds import derived_seed
from vecenv.train.saving import checkpoint

_WORK_PER_THREAD = 16_000_000  # parameters times samples in a minibatch


class TeamTrainer:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        team: Team,
        device: torch.device,
        parts: Parts,
        saved: checkpoint.Checkpoint | None,
        resume: bool,
        seed: int,
        ranks: Ranks,
    ) -> None:
        """Without `resume`, only the network comes from `saved`.

        `seed` is for the team's sampling and its minibatches.
        """
        self.name, self.plan, spec = team.name, engine.plan, team.spec
        config, features, rows = _outline(config, engine, team, parts)
        if team.name:
            parts, seed = parts.for_a_team(), derived_seed(seed, team.slots[0])
        self.config = config
        self.shape, self.note = batch_shape(config, rows)
        check_batch = require_room_to_train(
            config, features, spec.actions, rows, self.shape, device
        )
        if saved:
            self.policy = _with_team_seed(saved, team).policy(config, parts, team.name)
            self.policy.require_spaces(spec)
            self.policy.slots = tuple(slots_of(spec))
            self.policy.has_masks = False  # until these envs give one
            if not resume:
                self.policy.set_origin(self.policy.origin._replace(run_format=RUN_FORMAT))
                self.policy.critic.rewards.start_afresh()
                self.policy.masks_only_pad = True
        else:
            with initialising(config.seed, parts.any_own(config)):
                self.policy = Policy(config, spec.obs, spec.actions, parts, slots_of(spec))
        shapes = [tuple(parameter.shape) for parameter in self.policy.parameters()]
        require_same(ranks, {"the number of agents": rows, "the weights' shapes": shapes})
        copy_state(ranks, self.policy)
        self.policy.to(device).train()
        extra_loss = None
        if config.extra_loss:
            with initialising(config.seed, True, self.policy.origin.run_format):
                extra_loss = ExtraLoss(parts.build_extra_loss(config), self.policy, ppo.METRICS)
            copy_state(ranks, extra_loss.module)
        self.obstacle = "there is an extra loss" if extra_loss else obstacle(self.policy)
        if not config.compiled:
            self.obstacle = "--no-compiled was given"
        require_same(ranks, {"the path": "torch" if self.obstacle else "compiled"})
        # Torch's rounding follows its threads, and the ranks' steps must be equal.
        capped = ranks.count > 1 and threads_were_capped()
        allowed = usable_cores() if capped else program_threads()
        most = min(ranks.gather(min(allowed, usable_cores())))
        self.rollout_threads, self.update_threads = self._thread_counts(most)
        self.compiled = None
        if not self.obstacle:
            self.compiled = CompiledNetwork(self.policy, self.update_threads, self.rollout_threads)
        minibatch, sizes = self.shape.minibatch, (rows, self.shape.batch)
        self.learner = ppo.Learner(
            self.policy,
            config,
            minibatch,
            derived_seed(seed),
            self.compiled,
            extra_loss,
            ranks,
            check_batch,
        )
        if saved and resume:
            with saved.resuming():
                self.learner.load_state_dict(checkpoint.of_team(saved.training, team.name))
        if device.type == "cpu":
            storage = Storage(self.policy, config, *sizes)
            self.recorder = Recorder(config, self.policy, spec, storage, seed, ranks, self.compiled)
        else:
            storage = DeviceStorage(self.policy, config, *sizes)
            self.recorder = DeviceRecorder(config, self.policy, spec, storage, seed, ranks)
        if self.plan.workers_per_batch < self.plan.num_workers:
            storage.lag_limit = LagLimit(config.max_lag, spec, rows)

    def _thread_counts(self, most: int) -> tuple[int, int]:
        """The most threads for (rollout, update)."""
        if self.obstacle:
            return self._torch_thread_counts(most)
        # While the policy acts, the rest of a pool is stepping. During an update all workers wait.
        plan = self.plan
        stepping = plan.num_workers - plan.workers_per_batch
        if self.config.vec != "multiprocessing":
            stepping = 0
        return max(1, min(most, usable_cores() - stepping)), most

    def _torch_thread_counts(self, most: int) -> tuple[int, int]:
        """They must not depend on the backend, because torch's count changes float results.

        The threads share the cores with the workers, so only a CNN acts with more than one. A small
        update gains little from a second, and is many times slower if that core is busy.
        """
        if self.policy.device.type != "cpu":
            return 1, 1
        kinds = set(self.policy.features.kinds.values())
        if any(kind.startswith("image") for kind in kinds):
            return most, most
        if "own" in kinds or STRUCTURE in kinds or self.config.core not in ("lstm", "gru"):
            return 1, most
        work = self.policy.num_parameters * self.shape.minibatch * self.config.segment_length
        return 1, max(1, min(most, work // _WORK_PER_THREAD))

    def summary(self) -> list[str]:
        config, policy = self.config, self.policy
        length = config.segment_length * self.learner.ranks.count
        kinds = policy.features.kinds.items()
        reading = ", ".join(f"{key} as {kind}" for key, kind in kinds if kind != STRUCTURE)
        memory = f"{config.core.upper()} {config.lstm_layers} x {config.hidden_size}"
        if config.core not in ("lstm", "gru"):
            memory = f"core {config.core}"
        elif not config.lstm_layers:
            memory = "no memory"
        path = f"torch, not compiled, because {self.obstacle}"
        if self.compiled:
            threads = f"{self.update_threads} thread{'s' if self.update_threads > 1 else ''}"
            path = f"compiled for {self.compiled.instruction_set}, on {threads}"
        lines = [
            f"policy: {reading}; {memory}; {policy.num_parameters:,} parameters on {policy.device}",
            f"network: {path}",
            f"update: {self.shape.batch * length:,} samples in minibatches of "
            f"{self.shape.minibatch * length:,}",
        ]
        if not self.name:
            return lines
        agents = ", ".join(self.recorder.spec.agent_names)
        return [f"team {self.name}: {agents}", *(f"  {line}" for line in lines)]


def choose_device(config: Config, engine: Engine, parts: Parts, ranks: Ranks) -> torch.device:
    """One for all the teams. Where any rank would gain from a GPU, all take one."""
    gains = []
    for team in teams_of(engine.spec):
        own, features, rows = _outline(config, engine, team, parts)
        samples = batch_shape(own, rows)[0].minibatch * own.segment_length
        gains.append(gains_from_gpu(own, features, team.spec.actions, samples))
    device = pick_device(config.device, any(ranks.gather(any(gains))), ranks.local_rank)
    require_same(ranks, {"the kind of device": device.type})
    ranks.use(device)
    return device


def _outline(
    config: Config, engine: Engine, team: Team, parts: Parts
) -> tuple[Config, Features, int]:
    """A team's settings, how it reads its observations, and how many rows it has."""
    if team.name:
        config = _for_team(config, engine.spec, team)
    features = Features.choose(team.spec.obs, config.encoders, parts.has_encoder(config))
    return config, features, engine.plan.num_envs * team.spec.agents_per_env


def _with_team_seed(saved: checkpoint.Checkpoint, team: Team) -> checkpoint.Checkpoint:
    """Format 4 built a team's modules from the team's own seed, but saved only the run's."""
    own = saved.policies[team.name]
    if not team.name or own.origin.built_in_format >= 5 or own.origin.seed != saved.config.seed:
        return saved
    origin = own.origin._replace(seed=derived_seed(own.origin.seed, team.slots[0]))
    return replace(saved, policies={team.name: replace(own, origin=origin)})


def _for_team(config: Config, spec: SpaceSpec, team: Team) -> Config:
    """With a seed of its own, and only the `encoders` of the keys that it has."""
    keys = {x.name: [leaf_key(leaf) for leaf in x.spec.obs.leaves] for x in spec.teams}
    known = [key for own in keys.values() for key in own]
    for key in config.encoders:
        if key not in known:
            raise InputError(f"encoders: no key {key!r} among {keys}.{suggest(key, known)}")
    encoders = {key: kind for key, kind in config.encoders.items() if key in keys[team.name]}
    return config.updated({"encoders": encoders, "seed": derived_seed(config.seed, team.slots[0])})
