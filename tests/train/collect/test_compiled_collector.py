"""The compiled collector stores what the Python one does, bit for bit, on any threads."""

import copy
import os
import signal
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from examples.jit_envs import Forage
from tests.envs import Counter, Village
from tests.games import Duel
from tests.random_spaces import random_space
from tests.train.collect.ports import plain_port, random_port
from tests.versions import NEEDS_GAMES, needs
from vecenv.config.launch import make_envs
from vecenv.config.settings import configure
from vecenv.rows.spaces import mask_size
from vecenv.train.collect.compiled import CompiledCollector
from vecenv.train.run import session as session_module
from vecenv.train.run.session import Session
from vecenv.train.run.trainer import PolicyTrainer

ONE_WORKER = {"vec": "serial", "num_workers": 1}


@pytest.fixture
def start(monkeypatch):
    """A Session on this many threads, or with 0 one that collects in Python."""
    engines = []

    def build(env, threads, **settings):
        name = env if isinstance(env, str) else "unnamed"
        config = configure(ONE_WORKER | {"env": name, "device": "cpu"} | settings)
        engines.append(make_envs(config, None if isinstance(env, str) else env))
        with monkeypatch.context() as patch:
            patch.setattr(PolicyTrainer, "_thread_counts", lambda _: (max(threads, 1),) * 2)
            if not threads:
                patch.setattr(session_module, "can_compile", lambda _: False)
            return Session(config, engines[-1])

    yield build
    for envs in engines:
        envs.close()


def history(session, updates=3):
    """All that a few updates stored, counted and learnt."""
    (trainer,), progress, found = session.trainers, session.progress, []
    for _ in range(updates):
        session.collector.collect()
        segments = trainer.take_batch(done=0)
        counts = trainer.finish_collecting(segments)
        stored = [array.tobytes() for array in segments.arrays()]
        losses = trainer.update(segments, learning_rate=0.01)
        moments = [x.moments.tobytes() for x in trainer.policy.features.normalizers]
        progress.finish_update(trainer.rows)
        episodes = (progress.episodes, progress.episode_length, progress.episode_return)
        found.append((stored, counts, losses, moments, progress.step, episodes))
    return found, trainer.policy.mask_use, trainer.policy.flat_weights.tobytes()


def assert_same(actual, expected):
    """Only the returns are summed in another order."""
    for got, wanted in zip(actual[0], expected[0], strict=True):
        assert got[:-1] == wanted[:-1]
        assert got[-1] == pytest.approx(wanted[-1], abs=1e-12)
    assert actual[1:] == expected[1:]


def usual_space(rng, without=()):
    while True:
        space = random_space(rng, 2)
        if not any(name in repr(space) for name in ("float16", "uint64", *without)):
            return space


def random_run(seed):
    rng = np.random.default_rng(seed)
    actions = usual_space(rng, without=["Text"])
    grid = spaces.Box(rng.integers(2), rng.choice([5, 255]), (2, 3, 4), np.uint8)
    parts = {"a": usual_space(rng), "grid": grid, "words": spaces.Text(9, charset="ab ,\t")}
    if mask_size(actions) in range(1, 50) and seed % 2:
        dtype = [np.int8, np.float32, np.int64][seed % 3]
        parts["action_mask"] = spaces.Box(0, 1, (mask_size(actions),), dtype)
    lone = seed % 5 == 0
    observations = usual_space(rng, without=["Text"]) if lone else spaces.Dict(parts)
    env = random_port(observations, actions, max_episode_steps=int(rng.choice([1, 5, 100])))
    rows, length = int(rng.choice([1, 6, 37, 130])), int(rng.choice([1, 5, 12]))
    settings = {
        "seed": seed,
        "num_envs": rows,
        "segment_length": length,
        "batch_size": length * int(rng.choice([rows, rows, rows + 3, 2 * rows])),
        "minibatch_size": 64,
        "update_epochs": 1,
        "hidden_size": int(rng.choice([5, 48])),
        "lstm_layers": int(rng.choice([0, 1, 2])),
        "value_init": str(rng.choice(["zero", "rewards"])),
        "episodic_bonus": float(rng.choice([0, 0.1])),
        "core": ["lstm", "gru", "lru"][seed % 3],
        "feed": [["action", "reward"], [], ["action"], ["action", "reward"], ["reward"], [], []][
            seed % 7
        ],
    }
    if not lone:
        settings["drop_keys"] = [key for key in list(parts)[1:] if rng.random() < 0.3]
        if "grid" not in settings["drop_keys"]:
            settings["encoders"] = {"grid": str(rng.choice(["grid", "grid-chw", "vector"]))}
    return env, settings


@pytest.mark.parametrize(
    "seed", [*range(11), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(11, 24))]
)
def test_no_bit_of_native_envs_segments_depends_on_the_collector_or_its_threads(start, seed):
    env, settings = random_run(seed)
    expected = history(start(env, 0, **settings))
    for threads in (1, [2, 3, 16, 64][seed % 4]):
        session = start(env, threads, **settings)
        assert session.collector.native
        assert_same(history(session), expected)
    two_workers = start(env, 3, **settings | {"num_workers": 2})
    assert isinstance(two_workers.collector, CompiledCollector)
    assert_same(history(two_workers), expected)


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (spaces.Box(0, 255, (17, 20, 3), np.uint8), "image-hwc"),
        (spaces.Box(-1, 1, (2, 4, 5), np.float32), "board-chw"),
        (spaces.Box(2, 9, (2, 4, 5), np.int64), "board-chw"),
    ],
)
def test_both_collectors_store_the_same_images_and_boards(start, space, kind):
    env = random_port(space, spaces.Discrete(3), max_episode_steps=5)
    settings = {"num_envs": 6, "segment_length": 4, "minibatch_size": 12, "hidden_size": 5}
    python, compiled = (start(env, n, encoders={"obs": kind}, **settings) for n in (0, 3))
    assert isinstance(compiled.collector, CompiledCollector)
    assert_same(history(compiled), history(python))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_both_collectors_store_the_same_from_multiprocessing(start, seed):
    env, settings = random_run(seed)
    expected = history(start(env, 2, **settings))
    for threads in (0, 2):
        in_workers = settings | {"vec": "multiprocessing", "num_workers": 2}
        assert_same(history(start(env, threads, **in_workers)), expected)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"num_envs": 200, "lstm_layers": 0}),
        ("Pendulum-v1", {"num_envs": 9, "env_kwargs": {"max_episode_steps": 7}}),
        pytest.param(
            "spread", {"num_envs": 21, "env_kwargs": {"max_cycles": 7}}, marks=NEEDS_GAMES
        ),
        pytest.param(
            "mpe2.simple_tag_v4:parallel_env",
            {"num_envs": 2, "env_kwargs": {"num_adversaries": 29}},
            marks=NEEDS_GAMES,
        ),
        ("MiniGrid-PutNear-6x6-N2", {"preset": "minigrid", "num_envs": 70}),
    ],
)
def test_no_bit_of_a_shipped_ports_segments_depends_on_the_collector(start, env, settings):
    settings = settings | {"native": True, "hidden_size": 32, "segment_length": 16}
    expected = history(start(env, 0, **settings), updates=2)
    assert_same(history(start(env, 16, **settings), updates=2), expected)


@pytest.mark.parametrize("threads", [1, 16])
def test_both_collectors_count_the_same_games_where_agents_die(start, threads):
    env = partial(Forage, stamina=5)
    settings = {"num_envs": 37, "segment_length": 4, "hidden_size": 8, "log_infos": ["eaten"]}
    compiled, plain = start(env, threads, **settings), start(env, 0, **settings)
    assert compiled.collector.native
    assert_same(history(compiled, 8), history(plain, 8))
    assert compiled.progress.recent_infos == pytest.approx(plain.progress.recent_infos)


def test_both_collectors_store_the_same_in_a_pool(start):
    env, settings = random_run(1)
    settings |= {"num_envs": 12, "env_batch_size": 4, "num_workers": 3, "batch_size": None}
    assert_same(history(start(env, 2, **settings), 6), history(start(env, 0, **settings), 6))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Village, {"lstm_layers": 0}),
        (Village, {"num_workers": 2, "env_batch_size": 2}),
        (Counter, {"log_infos": ["t"]}),
        pytest.param(
            partial(gymnasium.make_vec, "CartPole-v1", 3, "sync", max_episode_steps=9),
            {},
            marks=needs("gymnasium", 1, 0),
        ),
    ],
    ids=["agents that die", "those in a pool", "infos", "a vector env's reset steps"],
)
def test_both_collectors_store_the_same_from_python_envs(start, env, settings):
    settings = settings | {"num_envs": 4, "segment_length": 7, "hidden_size": 8}
    compiled, plain = start(env, 2, **settings), start(env, 0, **settings)
    assert isinstance(compiled.collector, CompiledCollector)
    assert_same(history(compiled, 6), history(plain, 6))
    assert compiled.progress.recent_infos == plain.progress.recent_infos


@pytest.mark.parametrize("rows", [1, 4, 16])
def test_a_large_dropped_leaf_is_written_where_nobody_reads(start, rows):
    # Its memory often lies just after the block's, within one of its own rows.
    env = random_port(
        spaces.Dict(a=spaces.Box(-1, 1, (2,)), z=spaces.Text(21_000)), spaces.Discrete(2)
    )
    settings = {"num_envs": rows, "drop_keys": ["z"], "hidden_size": 8, "segment_length": 4}
    assert_same(history(start(env, 2, **settings)), history(start(env, 0, **settings)))


class Halves(Counter):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-1, 1, (1,), np.float16)


def test_what_c_cannot_collect_takes_the_python_collector(start):
    for env, settings in ((Halves, {}), (Duel, {}), (Counter, {"compiled": False})):
        assert not isinstance(start(env, 1, **settings).collector, CompiledCollector)
    assert isinstance(start(Counter, 1).collector, CompiledCollector)


FAULTS = {
    "batch->rewards[env] = NAN": "in env 21, the reward is nan",
    "batch->rewards[env] = 1e31": "in env 21, the reward is 1e\\+31, past the limit",
    "*VECENV_AT(float, batch->obs[0], env) = INFINITY; batch->terminated[env] = 0": (
        "in env 21, observation\\['place'\\] holds inf"
    ),
    "*VECENV_AT(float, batch->obs[0], env) = NAN; batch->terminated[env] = 0; "
    "batch->truncated[env] = 1": "in env 21, observation\\['place'\\] holds nan",
    "*VECENV_AT(int64_t, batch->obs[1], env) = 3; batch->terminated[env] = 0": (
        "in env 21, observation\\['tool'\\] holds 3, outside Discrete"
    ),
}


def marked(env, *which):
    """40 envs. Those of `which` go wrong at their step 11, and env 0 at its step 12."""
    marks = [11 if index in which else 12 if index == 0 else 0 for index in range(40)]
    return [partial(env, parameters={"mark": mark}) for mark in marks]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_wrong_value_names_its_env(start, fault):
    envs = marked(plain_port(f"if (state->steps == state->mark) {{ {fault}; }}"), 21, 33)
    for threads, workers in ((0, 1), (1, 1), (5, 1), (2, 2)):
        session = start(envs, threads, num_envs=40, num_workers=workers, value_init="zero")
        with pytest.raises(vecenv.NotFiniteError, match=FAULTS[fault]):
            session.collector.collect()


def test_a_ports_own_error_reaches_the_user(start):
    envs = marked(plain_port('if (state->steps == state->mark) return "the floor is lava";'), 30)
    with pytest.raises(vecenv.WorkerError, match=r"raised in step.*the floor is lava"):
        start(envs, 3, num_envs=40).collector.collect()


def test_ctrl_c_ends_a_long_pass_of_collecting(start):
    slow = plain_port("for (volatile long k = state->steps > 8 ? 2000000 : 0; k--;) {}")
    session = start(slow, 2, num_envs=8, segment_length=200_000, hidden_size=4, lstm_layers=0)
    session.collector.is_warming_up = False  # so that the whole segment is one call
    threads = session.trainers[0].network.threads

    def interrupt():
        busy_for = 0
        while busy_for < 3:
            time.sleep(0.02)
            try:
                threads.times()
                busy_for = 0
            except RuntimeError:
                busy_for += 1
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        session.collector.collect()
    assert not len(session.trainers[0].storage.complete)


def test_threads_take_turns_in_a_port_that_is_not_said_to_be_thread_safe(start):
    counting = """static volatile int inside;
        inside++;
        for (volatile int k = 3000; k--;) {}
        batch->rewards[env] = inside--;"""
    port = plain_port(counting)
    as_in_release_2 = partial(port.func, *port.args)
    session = start(as_in_release_2, 4, num_envs=64, segment_length=64)
    session.collector.collect()
    assert (session.trainers[0].take_batch(done=1).rewards == 1).all()


def test_an_env_keeps_its_subnormal_numbers_on_every_thread(start):
    tiny = plain_port("volatile double small = 1e-300; batch->rewards[env] = small * 1e-20 > 0;")
    session = start(tiny, 3, num_envs=64, segment_length=16)
    session.collector.collect()
    assert session.trainers[0].take_batch(done=1).rewards.all()


def test_a_row_with_no_place_in_the_storage_is_refused(start):
    session = start(plain_port(), 1, num_envs=4, segment_length=8)
    session.collector.collect()
    kernel, storage = session.collector.kernel, session.trainers[0].storage
    before = copy.deepcopy(storage.data.arrays())
    with pytest.raises(IndexError, match="no place"):
        kernel.play(9, 0)
    storage.starts[2] = storage.data.live.size
    with pytest.raises(IndexError, match="no place"):
        kernel.move(0)
    assert all(map(np.array_equal, before, storage.data.arrays()))
