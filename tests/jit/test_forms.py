"""A JitEnv's compiled form against its Python form, and each in the rest of the product."""

import copy
import json
import math
import pickle
import subprocess
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test
from PIL import Image

import vecenv
from examples.jit_envs import CartPole, Forage, Maze
from tests.jit.envs import Corridor, Duel, Nested, Nim
from vecenv.cli import main
from vecenv.engine.vec_env import engine_of
from vecenv.jit import structs
from vecenv.tools.random_actions import random_actions
from vecenv.train import evaluate, train

ENVS = [Corridor, Nested, CartPole, Maze, Forage, Nim, Duel]
FIELDS = (
    *("obs", "rewards", "terminated", "truncated", "final_obs", "episode_returns"),
    *("episode_lengths", "mask", "first", "action_mask", "acting", "game_over"),
)


def assert_same_batch(expected, got):
    for name in FIELDS:
        assert np.array_equal(getattr(expected, name), getattr(got, name)), name
    assert expected.final_infos == got.final_infos


def assert_same_play(python, compiled, steps=120):
    rng, spec, ended = np.random.default_rng(0), engine_of(python).spec, 0
    expected, got = python.reset(seed=3), compiled.reset(seed=3)
    for _ in range(steps):
        assert_same_batch(expected, got)
        actions = random_actions(spec, python.num_agents, expected.action_mask, rng)
        expected, got = python.step(actions), compiled.step(actions)
        ended += np.count_nonzero(got.episode_lengths)
    assert ended


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.sampled(3)
def test_both_forms_give_the_same_batches(start, make, env):
    assert_same_play(start(env.as_python, 5, backend="serial"), make(env, 5, num_workers=2))


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        (Nested, {"drop_keys": ["action_mask", ("inner", 1, "bits")]}),
        (Nested, {"env_kwargs": [{"is_short": True}, {"wind": [1, 0], "max_episode_steps": 3}]}),
        (Nim, {"env_kwargs": {"players": 2, "max_episode_steps": 1}}),
    ],
)
def test_both_forms_take_the_same_arguments(start, env, arguments):
    forms = (
        start(x, 2, backend="serial", num_workers=1, **arguments) for x in (env.as_python, env)
    )
    assert_same_play(*forms)


def test_check_port_compares_the_two_forms_or_an_original():
    assert vecenv.check_port(Nim, steps=50) > 0
    assert vecenv.check_port("CartPole-v1", CartPole, steps=100) > 0


@pytest.mark.filterwarnings("ignore::UserWarning")  # their advice on spaces and on agents' names
@pytest.mark.parametrize("env", ENVS)
def test_the_python_form_passes_its_librarys_own_checks(env):
    if not env.agents:
        check_env(env.as_python(render_mode="rgb_array" if hasattr(env, "render") else None))
    else:
        (api_test if hasattr(env, "whose_turn") else parallel_api_test)(env.as_python(), 200)


def test_the_python_form_can_be_copied_and_registered():
    gymnasium.register("JitCorridor-v0", Corridor.as_python, kwargs={"length": 5})
    env = gymnasium.make("JitCorridor-v0").unwrapped
    del gymnasium.registry["JitCorridor-v0"]
    env.reset(seed=1)
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        before = env.place
        while not twin.step(1)[2]:
            pass
        assert (twin.place, twin.jit_env.length, env.place) == (5, 5, before)


@pytest.mark.parametrize("form", [Corridor, Corridor.as_python])
def test_set_attr_changes_a_parameter_of_each_env(make, form):
    envs = make(form, 2, env_kwargs={"length": 4})
    envs.set_attr("length", [1, 50])
    assert envs.get_attr("length") == (1, 50)
    batch = envs.reset(seed=1)
    assert envs.get_attr("place") == tuple(batch.obs[:, 0])
    ends = sum(envs.step([1, 0]).terminated.astype(int) for _ in range(20))
    assert ends[0] > 10 and not ends[1]
    with pytest.raises(vecenv.CallError, match=r"whole number, as its default is, got 2\.5"):
        envs.set_attr("length", 2.5)


def test_a_misspelt_parameter_is_refused(start):
    with pytest.raises(ValueError, match=r"no parameter 'lenght'\. Did you mean 'length'"):
        start(Corridor, backend="serial", env_kwargs={"lenght": 3})
    with pytest.raises(vecenv.CallError, match="Did you mean 'length'"):
        start(Corridor, backend="serial").set_attr("lenght", 3)
    with pytest.raises(ValueError, match=r"wrap Corridor\.as_python"):
        start(Corridor, backend="serial", wrappers=[gymnasium.wrappers.ClipReward])


def test_a_pool_gives_each_env_its_own_steps(start, make):
    pool, plain = make(Corridor, 4, batch_size=2), start(Corridor.as_python, 4, backend="serial")
    expected = [plain.reset(seed=1).obs] + [plain.step([1] * 4).obs for _ in range(40)]
    batch, steps = pool.reset(seed=1), np.zeros(4, int)
    for _ in range(40):
        assert np.array_equal(batch.obs, np.array(expected)[steps[batch.ids], batch.ids])
        steps[batch.ids] += 1
        batch = pool.step([1, 1])


def test_the_structs_are_those_of_the_header():
    fields = {
        "vecenv_batch": structs.BATCH,
        "vecenv_array": structs.ARRAY,
        "vecenv_rng": structs.RNG,
    }
    fields["vecenv_port"] = [name for name, _ in structs.Port._fields_]
    lines = ["#include <vecenv.h>", f'_Static_assert(VECENV_ABI == {structs.ABI}, "");']
    for struct, names in fields.items():
        lines.append(f'_Static_assert(sizeof({struct}) == {8 * len(names)}, "");')
        for at, name in enumerate(names):
            member = "states.stride" if name == "state_stride" else name
            lines.append(f'_Static_assert(offsetof({struct}, {member}) == {8 * at}, "");')
    Path("check.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", "-I", vecenv.get_include(), "check.c"], check=True)


def test_it_is_checked_trained_evaluated_filmed_and_resumed_from_the_command_line(capsys):
    env = ["--env", "tests.jit.envs:Corridor"]
    main([*env, "--mode", "check"])
    out = capsys.readouterr().out
    assert "no faults found" in out and "as_python" not in out
    settings = ["--total-timesteps", "20000", "--hidden-size", "16", "--log-infos", "slips"]
    main([*env, "--run-dir", "run", "--env-kwargs", '{"length": 6}', *settings])
    assert "native envs in this process (serial)" in capsys.readouterr().out
    main(["--resume", "run", "--total-timesteps", "24000"])
    assert "new episodes" not in capsys.readouterr().out
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["episode_return"] == 1 and last["episode_length"] < 6
    assert last["info/slips"] == pytest.approx(0.1 * last["episode_length"], rel=0.4)
    main(["--mode", "eval", "--checkpoint", "run", "--gif", "run.gif"])
    with Image.open("run.gif") as film:
        places = []
        for frame in range(film.n_frames):
            film.seek(frame)
            places.append(np.asarray(film.convert("L"))[0].argmax())
    assert places.count(6) == 5  # each episode's last frame


def test_check_finds_a_field_that_reset_forgets(capsys):
    with pytest.raises(SystemExit):
        main(["--env", "tests.jit.test_forms:forgetful", "--mode", "check", "--vec", "serial"])
    assert "In reset, set every part of the state" in capsys.readouterr().out


def test_check_finds_that_the_two_forms_differ(capsys):
    with pytest.raises(SystemExit):
        main(["--env", "tests.jit.test_forms:Rooted", "--mode", "check", "--vec", "serial"])
    assert "as_python fails: env 0 raised in reset: ValueError" in capsys.readouterr().out


class Rooted(Corridor):
    def observe(self, obs):
        obs[0] = math.sqrt(self.place - 50) > 0


class Forgetful(Corridor):
    def observe(self, obs):
        obs[0] = self.seen.sum()


forgetful = partial(Forgetful, length=50)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Forage, {"log_infos": ["eaten"]}),
        (Forage, {"teams": ["red", "blue"], "log_infos": ["eaten"]}),
        (Duel, {"self_play": True, "snapshot_every": 200}),
        (Nested, {"log_infos": ["heat"]}),
    ],
)
@pytest.mark.sampled(3)
def test_both_forms_train_to_the_same_weights(env, settings):
    runs, logs = [], ([], [])
    small = {"num_envs": 6, "segment_length": 8, "hidden_size": 16, "total_timesteps": 3000}
    for form, log in zip((env, env.as_python), logs, strict=True):
        runs.append(
            train(form, vec="serial", quiet=True, on_update=log.append, **small, **settings)
        )
    for compiled, python in zip(*logs, strict=True):
        names = [x for x in python if x.startswith(("info/", "episode", "return/"))]
        assert {x: compiled[x] for x in names} == pytest.approx({x: python[x] for x in names})
        assert compiled["policy_loss"] == python["policy_loss"]
    assert logs[0][-1]["episodes"]
    assert len({evaluate(run.agent, episodes=8, vec="serial").mean_return for run in runs}) == 1
