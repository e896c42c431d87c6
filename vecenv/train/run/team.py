"""What each team of a run has to itself: a policy, a storage and a learner."""

import numpy as np
import torch

from vecenv.config.settings import Config
from vecenv.engine.core import Engine
from vecenv.errors import InputError, suggest
from vecenv.machine import usable_cores
from vecenv.rows.spec import SpaceSpec, Team
from vecenv.train import checkpoint, ppo
from vecenv.train.compiled.network import CompiledNetwork, obstacle
from vecenv.train.extra_loss import ExtraLoss
from vecenv.train.isolation import initialising, program_threads
from vecenv.train.memory import require_room_to_train
from vecenv.train.model.features import STRUCTURE, Features, leaf_key
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy, slots_of
from vecenv.train.recorder import Recorder
from vecenv.train.storage import Storage, batch_shape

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
        seed: int,
    ) -> None:
        """Only the network comes from `saved`. `seed` is for its sampling and its minibatches."""
        self.name, self.plan, spec = team.name, engine.plan, team.spec
        if team.name:
            config, parts = _for_team(config, engine.spec, team), parts.for_a_team()
            seed = derived_seed(seed, team.slots[0])
        self.config = config
        rows = engine.plan.num_envs * spec.agents_per_env
        self.shape, self.note = batch_shape(config, rows)
        features = Features.choose(spec.obs, config.encoders, parts.has_encoder(config))
        on_cpu = device.type == "cpu"
        require_room_to_train(config, features, spec.actions, rows, self.shape, on_cpu)
        if saved:
            self.policy = saved.policy(config, parts, team.name)
            self.policy.require_spaces(spec)
            self.policy.slots = tuple(slots_of(spec))
            self.policy.has_masks = False  # until these envs give one
        else:
            with initialising(config.seed, parts.any_own(config)):
                self.policy = Policy(config, spec.obs, spec.actions, parts, slots_of(spec))
        self.policy.to(device).train()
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
            self.policy, config, self.shape.minibatch, derived_seed(seed), self.compiled, extra_loss
        )
        storage = Storage(self.policy, config, rows, self.shape.batch)
        self.recorder = Recorder(config, self.policy, spec, storage, seed, self.compiled)

    def _thread_counts(self) -> tuple[int, int]:
        """The most threads for (rollout, update)."""
        most = min(program_threads(), usable_cores())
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
        kinds = set(self.policy.features.kinds.values())
        if any(kind.startswith("image") for kind in kinds):
            return most, most
        if "own" in kinds or STRUCTURE in kinds or self.config.core not in ("lstm", "gru"):
            return 1, most
        work = self.policy.num_parameters * self.shape.minibatch * self.config.segment_length
        return 1, max(1, min(most, work // _WORK_PER_THREAD))

    def summary(self) -> list[str]:
        config, policy, length = self.config, self.policy, self.config.segment_length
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


def _for_team(config: Config, spec: SpaceSpec, team: Team) -> Config:
    """With a seed of its own, and only the `encoders` of the keys that it has."""
    keys = {x.name: [leaf_key(leaf) for leaf in x.spec.obs.leaves] for x in spec.teams}
    known = [key for own in keys.values() for key in own]
    for key in config.encoders:
        if key not in known:
            raise InputError(f"encoders: no key {key!r} among {keys}.{suggest(key, known)}")
    encoders = {key: kind for key, kind in config.encoders.items() if key in keys[team.name]}
    return config.updated({"encoders": encoders, "seed": derived_seed(config.seed, team.slots[0])})


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)
