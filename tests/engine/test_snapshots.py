"""`snapshot` and `restore`."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from examples.jit_envs import Forage
from tests.jit.envs import Corridor, Nested, Nim
from tests.jit.test_forms import assert_same_batch
from tests.native.test_interface import EXAMPLE, build, corridor
from tests.processes import kill
from tests.versions import NEEDS_BABYAI, NEEDS_GAMES
from vecenv.engine.vec_env import engine_of
from vecenv.presets.tasks import TASKS
from vecenv.tools.random_actions import random_actions

KINDS = [
    ("MiniGrid-Fetch-5x5-N2-v0", {"native": True}),
    pytest.param(
        "BabyAI-MiniBossLevel-v0",
        {"native": True, "env_kwargs": {"max_steps": 9}},
        marks=NEEDS_BABYAI,
    ),
    ("Pendulum-v1", {"native": True, "env_kwargs": {"max_episode_steps": 9}}),
    pytest.param(TASKS["tag"].env, {"native": True}, marks=NEEDS_GAMES),
    pytest.param(TASKS["tictactoe"].env, {"native": True}, marks=NEEDS_GAMES),
    (Nested, {"drop_keys": ["action_mask"]}),
    (Forage, {}),
    (Nim, {}),
]


def play(envs, batch, steps):
    rng, spec, batches = np.random.default_rng(0), engine_of(envs).spec, [batch]
    for _ in range(steps):
        batches.append(
            envs.step(random_actions(spec, len(batch.ids), batches[-1].action_mask, rng))
        )
    return batches


def assert_repeats(envs, snapshot, expected):
    got = play(envs, envs.restore(snapshot), len(expected) - 1)
    for pair in zip(expected, got, strict=True):
        assert np.array_equal(*(batch.ids for batch in pair))
        assert_same_batch(*pair)


@pytest.mark.parametrize(("env", "arguments"), KINDS)
@pytest.mark.sampled(3)
def test_restoring_repeats_the_steps_on_any_backend_and_workers(start, make, env, arguments):
    first = make(env, 5, num_workers=2, **arguments)
    batch = play(first, first.reset(seed=1), 17)[-1]
    while not (batch.terminated | batch.truncated).any():  # so that it has outcomes and infos too
        batch = play(first, batch, 1)[-1]
    snapshot = pickle.loads(pickle.dumps(first.snapshot()))
    expected = play(first, batch, 60)
    assert_repeats(first, snapshot, expected)
    assert_repeats(start(env, 5, backend="serial", num_workers=3, **arguments), snapshot, expected)


def test_a_pool_is_restored_with_the_steps_that_were_in_flight(start, make):
    pool = make(Corridor, 6, batch_size=2)
    batch = play(pool, pool.reset(seed=1), 20)[-1]
    snapshot = pool.snapshot()
    expected = play(pool, batch, 2)  # the other two workers, which were waiting
    assert_repeats(pool, snapshot, expected)
    assert_repeats(start(Corridor, 6, batch_size=2, backend="serial"), snapshot, expected)


def test_it_holds_the_parameters_which_a_replaced_worker_gets_too(start):
    envs = start(Corridor, 2, num_workers=1, max_restarts=1)
    envs.reset(seed=1)
    envs.set_attr("length", 20)
    snapshot = envs.snapshot()
    envs.set_attr("length", 30)
    envs.restore(snapshot)
    assert envs.get_attr("length") == (20, 20)
    kill(engine_of(envs).pool.backend.processes[0]._popen.pid)
    with pytest.warns(RuntimeWarning, match="replacing it"):
        assert envs.step([0, 0]).restarted.all()
    assert envs.get_attr("length") == (20, 20)


def test_a_snapshot_that_does_not_fit_is_refused_and_changes_nothing(start):
    make = partial(start, backend="serial", num_workers=1)
    source = EXAMPLE.read_text()
    library = build(source)
    taken = make(corridor(library), 2)
    taken.reset(seed=1)
    snapshot = taken.snapshot()
    damaged = snapshot | {"states": [bytes(len(state)) for state in snapshot["states"]]}
    for envs, given, message in [
        (make("CartPole-v1", 2, native=True), snapshot, "another env: corridor"),
        (make(corridor(library), 3), snapshot, "holds 2 envs, and there are 3"),
        (make(corridor(library, parameters={"length": 5}), 2), snapshot, "other arguments"),
        (make(corridor(library, max_episode_steps=5), 2), snapshot, "other arguments"),
        (make(corridor(build(source.replace("0.1", "0.2"), "new")), 2), snapshot, "another build"),
        (start(corridor(library), 2, backend="serial", batch_size=1), snapshot, "batch_size=2"),
        (taken, damaged, "damaged"),
        (taken, {"states": 3}, r"expected what snapshot\(\) gave"),
        (make("CartPole-v1", 2), snapshot, "needs native envs or a JitEnv"),
    ]:
        before = envs.reset(seed=2)
        with pytest.raises(vecenv.InputError, match=message):
            envs.restore(given)
        if envs.agents_per_batch == envs.num_agents:
            assert np.array_equal(envs.buffers.obs[0], before.obs)
        envs.step([0] * envs.agents_per_batch)


def test_it_needs_a_batch_that_has_been_received(start):
    envs = start("CartPole-v1", native=True, backend="serial")
    with pytest.raises(vecenv.StateError, match="have not been reset"):
        envs.snapshot()
    envs.async_reset()
    with pytest.raises(vecenv.StateError, match=r"call recv\(\) first"):
        envs.snapshot()


def test_a_state_that_holds_a_pointer_is_restored_only_in_its_own_engine(start):
    source = EXAMPLE.read_text().replace("place, length;", "place, length; const char *name;")
    source = source.replace(
        "(void)options;", '(void)options; VECENV_AT(Corridor, batch->states, env)->name = "x";'
    )
    factory = corridor(build(source), space=spaces.Discrete(10))
    envs = start(factory, max_restarts=1)
    envs.reset()
    envs.restore(snapshot := envs.snapshot())
    kill(engine_of(envs).pool.backend.processes[0]._popen.pid)
    with pytest.warns(RuntimeWarning, match="replacing it"):
        envs.step([0])
    for other in (envs, start(factory, backend="serial")):
        with pytest.raises(vecenv.InputError, match="holds pointers"):
            other.restore(snapshot)
