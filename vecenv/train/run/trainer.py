"""What each policy of a run has to itself: a network, a storage and a learner.

A run has one policy, or one for each team.
"""

from dataclasses import asdict
from typing import Any

import torch

from vecenv.config.formats import RUN_FORMAT
from vecenv.config.settings import Config
from vecenv.engine.core import Engine
from vecenv.errors import InputError, suggest
from vecenv.machine import usable_cores
from vecenv.presets.preprocessing import ENDING_INFOS
from vecenv.rows import masks
from vecenv.rows.dropping import declared_paths
from vecenv.rows.spaces import children
from vecenv.rows.spec import EnvKind, Group, SpaceSpec, Team
from vecenv.train.collect.actor import Actor
from vecenv.train.collect.central import CentralInputs, central_spaces
from vecenv.train.collect.exploration import Exploration
from vecenv.train.collect.gpu import DeviceActor, DeviceStorage
from vecenv.train.collect.lag import LagLimit
from vecenv.train.collect.noise import RowNoise
from vecenv.train.collect.storage import LockstepStorage, Storage
from vecenv.train.collect.transitions import TransitionWriter
from vecenv.train.collect.turns import OpenSteps
from vecenv.train.learn.extra_loss import ExtraLoss
from vecenv.train.learn.ppo import Learner
from vecenv.train.learn.rate_scale import LearningRateScale
from vecenv.train.learn.shape import batch_shape
from vecenv.train.metrics.names import SampleCounts
from vecenv.train.model.compiled_network import CompiledNetwork, why_not_compiled
from vecenv.train.model.description import Description
from vecenv.train.model.features import leaf_key
from vecenv.train.model.network import LossNotFiniteError, Network
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import MaskUse, Policy, slots_of
from vecenv.train.model.reader import is_under
from vecenv.train.model.reward_scale import Lull
from vecenv.train.model.segments import Segments
from vecenv.train.model.torch_network import TorchNetwork
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.job import require_same, threads_were_capped
from vecenv.train.ranks.sums import copy_state
from vecenv.train.run.imitation import Imitation
from vecenv.train.run.memory_needs import require_room_to_train
from vecenv.train.runtime.isolation import initialising, program_threads, torch_threads
from vecenv.train.runtime.seeds import derived_seed
from vecenv.train.runtime.transfer import download
from vecenv.train.saving.checkpoint import Checkpoint

_WORK_PER_THREAD = 16_000_000  # parameters times samples in a minibatch


class PolicyTrainer:
    """Until `build` it knows only its sizes, from which the session chooses a device."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        group: Group,
        parts: Parts,
        ranks: Ranks,
        saved: Checkpoint | None,
    ) -> None:
        self.engine, self.spec, self.ranks = engine, group.spec, ranks
        self.team = group if isinstance(group, Team) else None
        central, self.central_inputs = {}, None
        if config.central_critic:
            central = central_spaces(
                engine.spec, group, saved.policy_of(self.team).central if saved else None
            )
            self.central_inputs = CentralInputs(engine.spec, group, central, config)
        if self.team:
            config, parts = _for_team(config, engine.spec, self.team), parts.for_a_team()
        self.config, self.parts = config, parts
        self.rows = engine.plan.num_envs * self.spec.agents_per_env
        self.learning_rows = ranks.count * self.rows // (2 if config.self_play else 1)
        own_encoder = parts.has_encoder(config)
        self.description = Description(
            config, self.spec.obs, self.spec.actions, own_encoder, central
        )
        self.shape, self.note = batch_shape(config, self.rows)

    def build(
        self,
        device: torch.device,
        saved: Checkpoint | None,
        resume: bool,
        seed: int,
        imitation: Imitation | None = None,
    ) -> None:
        """`seed` is for sampling and minibatches. Without `resume`, `saved` gives only weights."""
        config, ranks = self.config, self.ranks
        if self.team:
            seed = derived_seed(seed, self.team.slots[0])
        self.check_batch = require_room_to_train(self.description, self.rows, self.shape, device)
        self.policy = policy = self._saved_policy(saved, resume) if saved else self._new_policy()
        shapes = [tuple(parameter.shape) for parameter in policy.parameters()]
        require_same(ranks, {"the number of agents": self.rows, "the weights' shapes": shapes})
        copy_state(ranks, policy)
        policy.to(device).train()
        extra_loss = None
        if config.extra_loss:
            with initialising(config.seed, True, policy.origin.run_format):
                extra_loss = ExtraLoss(self.parts.build_extra_loss(config), policy)
            copy_state(ranks, extra_loss.module)

        self.why_not_compiled = why_not_compiled(policy)
        require_same(ranks, {"the path": "torch" if self.why_not_compiled else "compiled"})
        self.act_threads, self.update_threads = self._thread_counts()
        team_name = self.team.name if self.team else None
        self.has_cloned = imitation is not None and imitation.is_for(team_name)
        if imitation and self.has_cloned:
            with torch_threads(self.update_threads if self.why_not_compiled else 1):
                imitation.teach(self._new_network(), team_name)
        self.network = self._new_network()
        minibatch = self.shape.minibatch
        self.learner = Learner(
            self.network, config, minibatch, derived_seed(seed), extra_loss, ranks
        )
        if saved and resume:
            with saved.resuming():
                self.learner.load_state_dict(saved.learner_state(self.team))
        elif self.has_cloned or (saved and not saved.config.total_timesteps):
            # The weights are a clone's, from this run or from one that did nothing else.
            self.learner.rate_scale = LearningRateScale()
        self.writer = self._writer(seed)
        self.storage = self.writer.storage
        self.exploration = Exploration(config, self.rows, self.network.threads)

    def _new_network(self) -> Network:
        if self.why_not_compiled:
            return TorchNetwork(self.policy)
        return CompiledNetwork(self.policy, self.update_threads, self.act_threads)

    def _new_policy(self) -> Policy:
        with initialising(self.config.seed, self.description.has_own_modules):
            return Policy(self.description, self.parts, slots_of(self.spec))

    def _saved_policy(self, saved: Checkpoint, resume: bool) -> Policy:
        policy = saved.policy_to_train(self.config, self.parts, self.team)
        policy.require_spaces(self.spec)
        policy.slots = tuple(slots_of(self.spec))
        # It has no masks until these envs give one.
        policy.mask_use = MaskUse(False, policy.mask_use.only_padding or not resume)
        if not resume:
            policy.set_origin(policy.origin._replace(run_format=RUN_FORMAT))
            policy.critic.rewards.start_afresh()
            if policy.feed:
                policy.feed.reward_unit.start_afresh()
        return policy

    def _writer(self, seed: int) -> TransitionWriter:
        config, plan, rows = self.config, self.engine.plan, self.rows
        sizes = (rows, self.shape.segments, config.segment_length)
        is_pool = plan.workers_per_batch < plan.num_workers
        storage: Storage
        if self.policy.device.type == "cpu":
            always_live = self.engine.is_native and not self.spec.agents
            in_lockstep = always_live and not (is_pool or config.max_restarts)
            if in_lockstep and self.shape.segments == rows:
                storage = LockstepStorage(self.policy, rows, config.segment_length)
            else:
                storage = Storage(self.policy, *sizes)
            actor = Actor(self.network, self.spec, rows, RowNoise(seed, rows, self.policy.actions))
        else:
            storage = DeviceStorage(self.policy, *sizes)
            generator = torch.Generator(self.policy.device).manual_seed(seed)
            actor = DeviceActor(self.network, self.spec, generator, storage)
        actor.give_critic_its_inputs(self.central_inputs)
        if is_pool:
            storage.lag_limit = LagLimit(config.max_lag, self.spec, rows)
        only_some_act = self.team or config.self_play or self.spec.kind is EnvKind.TURN_BASED
        open_steps = OpenSteps(rows, config.self_play) if only_some_act else None
        return TransitionWriter(actor, storage, open_steps, ENDING_INFOS.get(config.preset, ()))

    def _thread_counts(self) -> tuple[int, int]:
        """The most threads for acting, and for an update."""
        # Torch's rounding follows its threads, and the ranks' steps must be equal.
        capped = self.ranks.count > 1 and threads_were_capped()
        allowed = usable_cores() if capped else program_threads()
        most = min(self.ranks.gather(min(allowed, usable_cores())))
        if not self.why_not_compiled:
            # While the policy acts, the rest of a pool steps. During an update all workers wait.
            plan, has_processes = self.engine.plan, self.config.vec == "multiprocessing"
            stepping = plan.num_workers - plan.workers_per_batch if has_processes else 0
            return max(1, min(most, usable_cores() - stepping)), most
        # Torch's counts must not depend on the backend, as that would change a run's results. Its
        # threads share the cores with the workers, so only a CNN acts with more than one.
        if self.policy.device.type != "cpu":
            return 1, 1
        description = self.policy.description
        if description.has_images:
            return most, most
        if description.has_own_modules or description.features.varies:
            return 1, most
        # A small update gains little from a second thread, and is far slower if that core is busy.
        work = (self.policy.num_parameters + description.convolution_work) * self.shape.minibatch
        return 1, max(1, min(most, work // _WORK_PER_THREAD))

    def take_batch(self, done: float) -> Segments[Any]:
        """The segments for an update. `done` is the share of the run that is over."""
        clip = self.config.reward_clip
        if self.network.awaits_first_rewards:
            rewards, next_values = self.storage.complete_outcomes()
            rewards = rewards.clip(-clip, clip) if clip else rewards
            self.storage.multiply_values(self.network.start_critic(rewards, next_values))
        segments = self.storage.take()
        if self.policy.feed and "reward" in self.config.feed:  # which is fed unclipped
            self.policy.feed.reward_unit.add(segments.rewards[segments.live], self.ranks)
        if clip:
            segments.rewards.clip(-clip, clip, out=segments.rewards)
        self.exploration.add_bonus(self.description.as_observed(segments), done)
        return segments

    def finish_collecting(self, taken: Segments[Any] | None) -> SampleCounts:
        """Call this before each update of any policy, with this one's batch if it has one."""
        self.policy.mask_use = self.writer.mask_use
        return self.storage.count_samples(taken)

    def update(self, segments: Segments[Any], learning_rate: float) -> dict[str, float]:
        if self.check_batch:
            self.check_batch(segments)
        try:
            terms = self.learner.update(segments, learning_rate)
        except LossNotFiniteError:
            inputs = download(*segments.inputs)
            raise self.writer.not_finite("the loss is", inputs, segments.rows) from None
        if (factor := self.network.shrink_stale_values(self.learning_rows)) != 1:
            self.storage.multiply_values(factor)
        return terms

    def state_dict(self) -> dict[str, Any]:
        """What only an exact resume needs. The collector has the storage's and the actor's."""
        visits = self.exploration.visits
        return {
            "updates": self.learner.updates,
            "lull": asdict(self.policy.critic.rewards.lull),
            "visits": visits and visits.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.updates = state["updates"]
        self.policy.critic.rewards.lull = Lull(**state["lull"])
        if self.exploration.visits and state["visits"]:
            self.exploration.visits.load_state_dict(state["visits"])


def _for_team(config: Config, spec: SpaceSpec, team: Team) -> Config:
    """With a seed of its own, and only the `encoders` of the keys that it has."""
    keys = {x.name: [leaf_key(leaf) for leaf in x.spec.obs.leaves] for x in spec.teams}

    def is_central(key: str) -> bool:
        return config.central_critic and key.startswith("central.")

    known = [key for own in keys.values() for key in own]
    for key in config.encoders:
        if key not in known and not is_central(key):
            raise InputError(f"encoders: no key {key!r} among {keys}.{suggest(key, known)}")
    encoders = {
        key: kind
        for key, kind in config.encoders.items()
        if key in keys[team.name] or is_central(key)
    }
    return config.updated({"encoders": encoders, "seed": derived_seed(config.seed, team.slots[0])})


def check_critic_keys(keys: tuple[str, ...], spec: SpaceSpec) -> None:
    """With teams, a key need only be some team's."""
    layouts = [group.spec.obs for group in spec.groups]
    known = list(dict.fromkeys(leaf.key for x in layouts for leaf in x.leaves if leaf.key))
    for key in keys:
        if not any(declared_paths([key], layout.space) for layout in layouts):
            has_keys = any(children(layout.space) for layout in layouts)
            remedy = f"Its keys are {known}" if has_keys else "Make it a Dict, in a wrapper"
            raise InputError(
                f"critic_keys: the observation has no key {key!r}.{suggest(key, known)} {remedy}"
            )
    if not keys:
        return
    for group in spec.groups:
        layout, paths = group.spec.obs, declared_paths(keys, group.spec.obs.space)
        if (masks.KEY,) in paths and masks.mask_in_observation(layout.space, group.spec.mask_size):
            raise InputError(f"critic_keys cannot have {masks.KEY!r}, which the actor must obey")
        if all(is_under(leaf, paths) for leaf in layout.leaves):
            raise InputError(f"critic_keys={list(keys)} leaves the actor nothing to observe")
