"""Each rank of a job of test_ranks.py runs all of these, since starting one is slow."""

import contextlib
import copy
import json
import os
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import vecenv
from tests.envs import Counter, Sampler, on
from tests.games import Duel, Either, Table
from tests.loopback import require_rank_settings
from tests.processes import eventually
from tests.train.runtime.gpu.cases import CASES, NUMBERS, POOL
from vecenv.machine import usable_cores
from vecenv.train import train
from vecenv.train.learn import ppo
from vecenv.train.ranks import shared
from vecenv.train.ranks.base import ALONE
from vecenv.train.ranks.group import joined
from vecenv.train.ranks.sums import pooled
from vecenv.train.saving import checkpoint

RANK, COUNT = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SMALL = {
    "vec": "serial",
    "num_envs": 4,
    "hidden_size": 16,
    "segment_length": 4,
    "quiet": True,
    "minibatch_size": 8,
    "update_epochs": 2,
    "device": os.environ.get("DEVICE", "cpu"),
}
PATHS = [{"compiled": True}, {"compiled": False}]
DYING = partial(Table, leaving=[0.05, 0.4][RANK % 2])
update, minibatches = ppo.Learner.update, ppo.Learner._minibatches


def on_cpu(value):
    return value.cpu().numpy() if torch.is_tensor(value) else value


def twin_of(learner):
    """A lone learner in the same state."""
    network = type(learner.network)(copy.deepcopy(learner.network.policy))
    twin = ppo.Learner(network, learner.config, 1, 0, None, ALONE)
    network.policy.load_weights(learner.network.policy.state_dict())  # as it was before that
    twin.load_state_dict(copy.deepcopy(learner.state_dict()))
    return twin


def checked_run(env, twinned=True, updates=5, **settings):
    """Every update must leave the ranks alike, and as one learner with all their samples would be.

    Returns the result, and how many segments each rank had in each update.
    """
    sizes = []

    def checked_update(learner, segments, learning_rate):
        twin, order = twinned and twin_of(learner), minibatches(learner, segments.live)
        with mock.patch.object(learner, "_minibatches", lambda _: order):
            metrics = update(learner, segments, learning_rate)
        modules = nn.ModuleList([policy := learner.network.policy, learner.network.own_modules])
        state = {name: on_cpu(x) for name, x in modules.state_dict().items()}
        for other in learner.ranks.gather((state, metrics)):
            np.testing.assert_equal(other, (state, metrics))
        parts, orders = zip(*learner.ranks.gather((segments.map(on_cpu), order)), strict=True)
        sizes.append([len(part.live) for part in parts])
        if twin:
            whole = segments.with_arrays(
                list(map(np.concatenate, zip(*(x.arrays() for x in parts), strict=True)))
            )
            starts = np.cumsum([0, *sizes[-1]]) * (whole.live.shape[1] if order.by_sample else 1)
            members = [x + at for (x, _), at in zip(orders, starts, strict=False) if len(x)]
            twin._minibatches = lambda _: order._replace(members=np.hstack(members))
            assert update(twin, whole, learning_rate) == pytest.approx(metrics, rel=1e-4, abs=1e-5)
            # This is the median of the ranks' own medians, which only estimates the whole's.
            twin.network.policy.critic.rewards.usual = policy.critic.rewards.usual
            torch.testing.assert_close(
                twin.network.policy.state_dict(), policy.state_dict(), rtol=1e-5, atol=5e-6
            )
        return metrics

    def stop_on_last_rank(run):
        if run.rank == COUNT - 1 and run.metrics["update"] == updates:
            run.stop()

    with mock.patch.object(ppo.Learner, "update", checked_update):
        result = train(env, callback=stop_on_last_rank, **SMALL | settings)
    assert len(sizes) >= updates
    return result, sizes


def pools_and_agents_that_die():
    for path in PATHS:
        checked_run(DYING, **POOL | path)
        checked_run(CASES["agents that die"][0], **POOL | path, lstm_layers=0)
    delay = [0.0, 0.004][RANK % 2]
    checked_run(partial(Counter, delay), vec="multiprocessing", num_workers=2, env_batch_size=2)


def a_team_whose_batch_is_ready_on_only_one_rank():
    for path in PATHS:
        _, sizes = checked_run(DYING, teams=["north", "east", "south"], updates=6, **path)
        assert any(0 in each for each in sizes)


def other_networks():
    checked_run(CASES["images and mixed actions"][0], updates=2)
    checked_run("MiniGrid-Empty-5x5-v0", scale_rare_ids=True, episodic_bonus=0.1, updates=2)
    if hasattr(spaces, "OneOf"):
        checked_run(Either, minibatch_size=2, segment_length=1)  # some weights get no gradient
    checked_run(Duel, self_play=True, snapshot_every=30)
    torch.manual_seed(RANK)
    encoder = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    numbers = partial(Sampler, spaces.Box(-1, 1, (3,)), spaces.Discrete(2))
    with mock.patch.object(
        encoder[1], "forward", lambda x, f=encoder[1].forward: f(x.repeat(2, 1))[: len(x)]
    ):
        checked_run(numbers, False, encoder=encoder, extra_loss="tests.train.parts:ValueCopy")


def totals_are_over_all_the_ranks():
    class Far(Counter):
        """Ends on every second step, and pays its rank."""

        observation_space = spaces.Box(0, 1e10, (1,), np.float64)

        def observe(self, _):
            seen.append(1e5 + RANK + self.np_random.random())
            return np.array(seen[-1:]), {}

        def step(self, action):
            self.t += 1
            obs = np.zeros(1) if self.t == 2 else self.observe(action)[0]
            return obs, float(RANK), self.t == 2, False, {"is_success": RANK == 0}

    seen, log = [], []
    settings = SMALL | {"total_timesteps": 3 * 16 * COUNT, "run_dir": "totals"}
    result = train(Far, on_update=log.append, **settings)
    with joined() as ranks:
        everything = np.concatenate(ranks.gather(seen))
    assert len(np.unique(everything.round(6) % 1)) > 0.9 * len(everything)  # the seeds differ
    moments = result.agent._policies[0].normalizers[0].moments[:, 0]
    np.testing.assert_allclose(
        moments, [len(everything), everything.mean(), everything.var()], 1e-5
    )
    assert [(x["step"], x["episodes"]) for x in log] == [
        (16 * COUNT * n, 8 * COUNT * n) for n in (1, 2, 3)
    ]
    assert log[-1]["episode_return"] == pytest.approx(COUNT - 1)
    assert log[-1]["success_rate"] == pytest.approx(1 / COUNT, abs=0.06)
    assert len(Path("totals/metrics.jsonl").read_text().splitlines()) == 3


def only_rank_0_needs_the_folder():
    """The others name one that does not exist, and resume what was trained by one rank."""
    folder, log = "alone" if RANK == 0 else "elsewhere", []
    if RANK == 0:
        with mock.patch.dict(os.environ, WORLD_SIZE="1"):
            train("cartpole", run_dir=folder, total_timesteps=32, **SMALL)
    more = {"total_timesteps": 33 + 16 * COUNT, "eval_every": 10, "eval_episodes": 2}
    saving = {"callback": lambda run: run.save(f"rank-{run.rank}"), "on_update": log.append}
    result = train(run_dir=folder, resume=True, quiet=True, **more, **saving)
    assert [x["step"] for x in log] == [32 + 16 * COUNT, 32 + 32 * COUNT]
    assert not Path("elsewhere").exists()
    assert {x.name for x in result.run_dir.glob("*.pt")} == {
        "best.pt",
        "checkpoint.pt",
        "rank-0.pt",
    }
    logged = json.loads((result.run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert logged["eval_return"] == log[-1]["eval_return"]
    assert checkpoint.load(result.run_dir).training["progress"]["update"] == 4


def ranks_that_disagree_are_refused_or_train_apart():
    short = SMALL | {"total_timesteps": 16, "seed": RANK}
    with pytest.raises(vecenv.InputError, match="seed is 0 on rank 0 and 1 on rank 1"):
        train("cartpole", **short)
    result = train("cartpole", run_dir=f"own-{RANK}", **short)
    assert checkpoint.load(result.run_dir).training["progress"]["step"] == 16
    wider = partial(Sampler, spaces.Box(0, 1, (2 + RANK,)), spaces.Discrete(2))
    with pytest.raises(vecenv.InputError, match="the weights' shapes"):
        train(wider, **SMALL)


def an_error_on_one_rank_reaches_the_others():
    env = partial(Counter, hook=on("step", lambda: 1 / (RANK - 1), 7))
    kind = vecenv.WorkerError if RANK == 1 else vecenv.RankError
    with pytest.raises(kind, match=r"(rank 1 failed: |^)env 0 raised in step: ZeroDivisionError"):
        train(env, **SMALL)


def gloo_and_shared_memory_agree():
    cores = usable_cores()
    every = np.random.default_rng(0).random((COUNT, 2 * shared.SLOT_BYTES // 4 + 3), np.float32)
    for folder in (shared._FOLDER, "/proc"):  # no file can be made in the second
        with mock.patch.object(shared, "_FOLDER", folder):
            with joined() as ranks:
                assert (ranks.shared is None) == (folder == "/proc")
                assert (ranks.local_rank, usable_cores()) == (RANK, max(1, cores // COUNT))
                for size in (1, 1000, every.shape[1]):
                    ranks.sum(own := torch.tensor(every[RANK, :size]))
                    np.testing.assert_allclose(own, every[:, :size].sum(0), 1e-6)
                    parts = ranks.gather(every[RANK, RANK:size])
                    np.testing.assert_equal(parts, [x[at:size] for at, x in enumerate(every)])
            checked_run(NUMBERS, updates=2)
    assert pooled([(0, 0, 1), (0, 0, 1)]) == (0, 0, 1)


def no_thread_of_gloos_outlives_its_group():
    def gloo_threads():
        names = {}
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # it has just ended
                names[task.name] = (task / "comm").read_text()
        return {task for task, name in names.items() if "gloo" in name}

    before = gloo_threads()
    with joined() as ranks:
        assert eventually(lambda: gloo_threads() - before)
    assert eventually(lambda: not gloo_threads() - before), ranks


if __name__ == "__main__":
    require_rank_settings()
    torch.backends.cudnn.allow_tf32 = False
    pools_and_agents_that_die()
    a_team_whose_batch_is_ready_on_only_one_rank()
    other_networks()
    totals_are_over_all_the_ranks()
    only_rank_0_needs_the_folder()
    ranks_that_disagree_are_refused_or_train_apart()
    an_error_on_one_rank_reaches_the_others()
    gloo_and_shared_memory_agree()
    no_thread_of_gloos_outlives_its_group()
    print(f"rank {RANK} agrees")
