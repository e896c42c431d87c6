"""Watches the engine and the learner. All that the mixed test knows of private names is here."""

import contextlib
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch

from tests.mixed import jit_envs
from tests.mixed.draws import CRASH_STEP, KINDS
from tests.mixed.envs import Twin
from tests.mixed.ledger import Ledger, Play, step_id
from vecenv import InputError, VecEnv
from vecenv.engine.vec_env import engine_of
from vecenv.train import train
from vecenv.train.learn import ppo
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.model import features
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.ranks.base import ALONE, Ranks
from vecenv.train.run import session, start


class Sample(NamedTuple):
    """A live sample, as a gradient step got it."""

    id: str
    reward: float
    done: bool
    target: float  # the critic's


@dataclass
class Seen:
    """What was seen of one rank, in one call of train or evaluate."""

    ranks: Ranks
    training: Play | None = None
    evaluations: list[Play] = field(default_factory=list)
    # For each call of a team's learner: the update, from 0, and its gradient steps' samples.
    learnt: list[tuple[int, list[Sample]]] = field(default_factory=list)


class Probes:
    def __init__(self, draw, monkeypatch):
        self.draw, self.files = draw, itertools.count()
        self.thread = threading.local()
        self.plays, self.twins = {}, {}  # by engine
        self.raw = {}  # observations, by their reader and what it normalised them to
        self._watch_engines(monkeypatch)
        self._watch_learners(monkeypatch)
        monkeypatch.setattr(start, "job_ranks", self._join_job)
        # Only the Python collector can be watched. A run that repeats one checks the compiled one.
        self.collects_in_c, can_compile = False, session.can_compile
        monkeypatch.setattr(session, "can_compile", lambda x: self.collects_in_c and can_compile(x))

    def train(self, **arguments):
        """Returns what was seen of each rank, and rank 0's result."""
        if self.draw.ranks == 1:
            seen, result = self._train(ALONE, arguments)
            return [seen], result
        count = self.draw.ranks
        barrier, places = threading.Barrier(count), [None] * count
        with ThreadPoolExecutor(count) as threads:
            ranks = [_ThreadRank(rank, barrier, places) for rank in range(count)]
            jobs = [threads.submit(self._train, own, arguments) for own in ranks]
            try:
                for job in jobs:  # the first error, and not another rank's wait for the failed one
                    if not isinstance(job.exception(), threading.BrokenBarrierError):
                        job.result()
            finally:
                barrier.abort()  # as after a timeout
        return [job.result()[0] for job in jobs], jobs[0].result()[1]

    def evaluate(self, function, *args, **kwargs):
        """Returns a Play for each seat that the agent took, and the result."""
        self.thread.seen, self.thread.trains = (seen := Seen(ALONE)), False
        return seen.evaluations, function(*args, **kwargs)

    def _train(self, ranks, arguments):
        self.thread.seen, self.thread.trains = (seen := Seen(ranks)), True

        def on_update(_):
            seen.training.updates.append(len(seen.training.batches))

        try:
            return seen, train(**arguments, on_update=on_update, quiet=True)
        except BaseException:
            if ranks is not ALONE:
                ranks.barrier.abort()
            raise

    def record(self, function, *args, **kwargs):
        """Returns the Play of a recording."""
        (play,), _ = self.evaluate(function, *args, **kwargs)
        return play

    def _join_job(self, *args, **kwargs):
        return contextlib.nullcontext(self.thread.seen.ranks)

    def _watch_engines(self, monkeypatch):
        """Give the envs ledgers at each reset, and note which envs each batch holds."""
        real_reset, real_send, real_recv = VecEnv.async_reset, VecEnv.send, VecEnv.recv

        def async_reset(envs, *, seed, **kwargs):
            self._begin_play(envs, seed)
            real_reset(envs, seed=seed, **kwargs)

        def send(envs, actions):
            if twins := self.twins.get(envs):
                in_batch = self.plays[envs].batches[-1]
                for env, own in zip(in_batch, np.split(actions, len(in_batch)), strict=True):
                    twins[env].step(own)
            real_send(envs, actions)

        def recv(envs):
            batch, play = real_recv(envs), self.plays[envs]
            count = play.agents_per_env
            numbers, restarted = batch.ids[::count] // count, batch.restarted[::count]
            play.batches.append(dict(zip(numbers.tolist(), restarted.tolist(), strict=True)))
            return batch

        def step(envs, actions):
            send(envs, actions)
            return recv(envs)

        def restore(envs, snapshot, real_restore=VecEnv.restore):
            """A ledger cannot begin within an episode. The run that repeats one needs none."""
            if not self.collects_in_c:
                raise InputError("the test watches this run")
            self._begin_play(envs, seed=0)
            del self.twins[envs]
            return real_restore(envs, snapshot)

        for method in (async_reset, send, recv, step, restore):
            monkeypatch.setattr(VecEnv, method.__name__, method)

    def _begin_play(self, envs, seed):
        draw, seen = self.draw, self.thread.seen
        assert engine_of(envs).spec.kind is KINDS[draw.kind].env_kind
        file = Path(f"ledger-{next(self.files)}").absolute()
        self.plays[envs] = play = Play(file, envs.num_envs, envs.num_agents // envs.num_envs)
        ledgers = [Ledger(file, env) for env in range(envs.num_envs)]
        if self.thread.trains and seen.training is None:
            seen.training = play
            ledgers[0].crash_at = CRASH_STEP if draw.max_restarts else None
        else:
            seen.evaluations.append(play)
        if draw.kind == "native":
            settings = draw.settings()
            originals = (gymnasium.make(settings["env"], **settings["env_kwargs"]) for _ in ledgers)
            pairs = enumerate(zip(originals, ledgers, strict=True))
            self.twins[envs] = [Twin(env, ledger, seed + i) for i, (env, ledger) in pairs]
        elif draw.is_jit:
            name, kwargs = draw.settings()["env"], draw.settings()["env_kwargs"]
            pairs = enumerate(ledgers)
            self.twins[envs] = [
                jit_envs.Twin(name, kwargs, ledger, seed + i) for i, ledger in pairs
            ]
        else:
            envs.set_attr("ledger", ledgers)

    def _watch_learners(self, monkeypatch):
        """Note the samples of each gradient step, in torch and in C."""
        real_read, real_update = features.Vector.__call__, ppo.Learner.update
        real_loss = PPOLoss.__call__

        def start_from(normalizer, *_):
            """From a variance of 1, as with none the first steps would all be read as zeros."""
            if normalizer.is_blank:
                normalizer.moments[0], normalizer.is_blank = 1, False

        def read(reader, values, live, ids):
            inputs = real_read(reader, values, live, ids)
            for row in () if ids is None else np.flatnonzero(live):
                self.raw[reader, inputs[row].tobytes()] = values[row].copy()
            return inputs

        def update(learner, segments, *args, **kwargs):
            seen = self.thread.seen
            check_fed_actions(learner.network.policy, segments)
            if feed := learner.network.policy.feed:
                assert len(set(seen.ranks.gather(feed.reward_unit.size))) == 1
            seen.learnt.append((len(seen.training.updates), []))
            if not isinstance(network := learner.network, CompiledNetwork):
                return real_update(learner, segments, *args, **kwargs)

            def note(samples, members):
                steps, inputs, _state, _first, live, *_, targets = samples
                arrays = (inputs[0], live, segments.rewards, segments.dones, targets)
                as_members = (x.reshape(live.size // steps, steps, *x.shape[2:]) for x in arrays)
                self._note(network.policy, *(array[members] for array in as_members))

            kernel = network.kernel
            network.kernel = _WatchedKernel(kernel, note)
            try:
                return real_update(learner, segments, *args, **kwargs)
            finally:
                network.kernel = kernel

        def loss(itself, policy, samples, *args):
            batch, _, targets = samples
            tensors = (batch.inputs[0], batch.live, batch.rewards, batch.dones, targets)
            self._note(policy, *(tensor.cpu().numpy() for tensor in tensors))
            return real_loss(itself, policy, samples, *args)

        monkeypatch.setattr(features.Normalizer, "start_from", start_from)
        monkeypatch.setattr(features.Vector, "__call__", read)
        monkeypatch.setattr(ppo.Learner, "update", update)
        monkeypatch.setattr(PPOLoss, "__call__", loss)

    def _note(self, policy, inputs, live, *outcomes):
        reader = features.item_of(policy.features.parts[0])
        ids = [step_id(self.raw.get((reader, row.tobytes()), row)) for row in inputs[live]]
        _, samples = self.thread.seen.learnt[-1]
        samples += map(Sample, ids, *(values[live].tolist() for values in outcomes))


def check_fed_actions(policy, segments):
    """Within a segment, a fed input is zero at a start, and else an action is the step before's."""
    names = policy.feed.names if policy.feed else ()
    first, live = segments.first, segments.live
    follows = live[:, 1:] & live[:, :-1] & ~first[:, 1:]
    for name, fed in zip(names, segments.inputs[len(policy.features.parts) :], strict=True):
        assert not fed[first & live].any()
        if name != "reward":
            drawn = getattr(segments, name)[:, :-1]
            expected = drawn + 1 if name == "discrete" else drawn.clip(*policy.feed.bounds)
            assert np.array_equal(fed[:, 1:][follows], expected[follows])


class _WatchedKernel:
    def __init__(self, kernel, note):
        self.kernel, self.note = kernel, note

    def gradient(self, samples, members, *args):
        self.note(samples, members)
        return self.kernel.gradient(samples, members, *args)

    def take_steps(self, samples, members, *args):
        self.note(samples, members.ravel())
        return self.kernel.take_steps(samples, members, *args)

    def __getattr__(self, name):
        return getattr(self.kernel, name)


class _ThreadRank(Ranks):
    """Ranks as threads, which start at once. tests/train/ranks tests the real ones' transport."""

    def __init__(self, rank, barrier, places):
        self.rank, self.count, self.barrier, self.places = rank, len(places), barrier, places

    def gather(self, value):
        self.places[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        sent = self.places.copy()
        self.barrier.wait()
        return [value if rank == self.rank else pickle.loads(x) for rank, x in enumerate(sent)]

    def broadcast(self, value):
        return self.gather(None if self.rank else value)[0]

    def sum(self, tensor, weight=1.0):
        tensor.copy_(torch.from_numpy(sum(self.gather((tensor * weight).cpu().numpy()))))
