"""The shipped ports behind the engine's contract."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.oracle import compare

NEW_GYMNASIUM = not gymnasium.__version__.startswith("0.")
LAVA, DOOR = "MiniGrid-LavaGapS7-v0", "MiniGrid-DoorKey-5x5-v0"


@pytest.mark.parametrize(
    ("name", "kwargs", "options"),
    [
        ("CartPole-v1", {}, None),
        (
            "CartPole-v1",
            {"sutton_barto_reward": True} if NEW_GYMNASIUM else {},
            {"low": -0.1, "high": 0.2},
        ),
        ("Acrobot-v1", {"max_episode_steps": 200}, None),
        ("Acrobot-v1", {"max_episode_steps": 200}, {"low": -3, "high": 3}),
        ("MountainCar-v0", {}, None),
        ("MountainCarContinuous-v0", {"max_episode_steps": 200}, {"low": -1.1, "high": 0}),
        ("Pendulum-v1", {}, None),
        ("Pendulum-v1", {"g": 9.81, "max_episode_steps": 30}, {"x_init": 0.5}),
    ],
)
def test_classic_control_agrees_to_float32_rounding(seeds, name, kwargs, options):
    settings = {"env_kwargs": kwargs, "options": options, "tolerance": np.finfo(np.float32).eps}
    assert vecenv.check_port(name, seeds=seeds, steps=410, **settings) >= 2 * len(seeds)


def test_a_balanced_pole_is_truncated_with_the_original():
    def balance(env):
        return int(np.dot(env.unwrapped.state, [0.05, 0.3, 5, 1]) > 0)

    assert vecenv.check_port("CartPole-v1", seeds=[1], policy=balance, tolerance=1e-6) == 1


@pytest.mark.parametrize(
    ("name", "kwargs", "back", "forth"),
    [
        ("Acrobot-v1", {}, 0, 2),
        ("MountainCar-v0", {}, 0, 2),
        ("MountainCar-v0", {"goal_velocity": 0.02}, 0, 2),
        ("MountainCarContinuous-v0", {}, [-0.9], [0.8]),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.02}, [-3.0], [1.0]),
    ],
)
def test_swinging_reaches_the_goal_with_the_original(seeds, name, kwargs, back, forth):
    def swing(env):
        return forth if env.unwrapped.state[-1] > 0 else back

    settings = {"env_kwargs": kwargs, "policy": swing, "tolerance": np.finfo(np.float32).eps}
    # No time limit is as short as 199 steps, so these episodes ended at the goal.
    assert vecenv.check_port(name, seeds=seeds, steps=199, **settings) >= 0.9 * len(seeds)


def test_acrobot_squares_as_python_does():
    """With x * x for x**2, this seed's last bits grow to 2e-7 by step 187."""

    def swing(env):
        return 2 if env.unwrapped.state[-1] > 0 else 0

    eps = np.finfo(np.float32).eps
    ended = vecenv.check_port("Acrobot-v1", seeds=[170], steps=499, policy=swing, tolerance=eps)
    assert ended >= 1


def test_a_torque_beyond_its_bounds_is_clipped_alike():
    assert vecenv.check_port("Pendulum-v1", seeds=[1], policy=lambda _: [7.0], tolerance=1e-6) == 2


@pytest.mark.parametrize("drop_keys", [[], ["mission"], ["image"]])
def test_a_port_gives_what_a_plain_loop_over_the_original_gives(make, start, drop_keys):
    settings = {"num_workers": 2, "drop_keys": drop_keys, "env_kwargs": {"max_steps": 12}}
    envs = make(LAVA, 6, native=True, batch_size=3, **settings)
    assert compare(envs, partial(gymnasium.make, LAVA, max_steps=12), steps=80) > 10
    python = start(LAVA, 6, backend="serial", **settings)
    assert envs.single_observation_space == python.single_observation_space
    assert envs.buffers.obs.shape == python.buffers.obs.shape


def test_resets_and_keywords_for_each_env_follow_the_original(start):
    each = [{"max_steps": 2}, {"max_steps": 3, "size": 9}, {}]
    pair = [start(DOOR, 3, backend="serial", native=n, env_kwargs=each) for n in (False, True)]
    for call in (
        lambda envs: envs.reset(seed=2**70),
        *[lambda envs: envs.step([0, 2, 1])] * 2,
        lambda envs: envs.reset(env_ids=[0]),
        *[lambda envs: envs.step([2, 2, 2])] * 3,
        lambda envs: envs.reset(),
    ):
        python, native = map(call, pair)
        for field in ("obs", "final_obs", "truncated", "first", "episode_lengths"):
            assert np.array_equal(getattr(python, field), getattr(native, field))


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        (DOOR, [3, 1, 2, 3]),
        ("MiniGrid-KeyCorridorS3R2-v0", [0, 5, 2, 3]),
        ("Acrobot-v1", [2]),
        ("CartPole-v1", [1, 1]),
        ("MountainCar-v0", [2]),
        ("MountainCarContinuous-v0", [[1.0]]),
        ("Pendulum-v1", [[1.5]]),
    ],
)
@pytest.mark.sampled(3)
def test_a_port_renders_the_originals_frames(start, name, actions):
    drawn = {"backend": "serial", "env_kwargs": {"render_mode": "rgb_array"}}
    pair = [start(name, 2, native=native, **drawn) for native in (False, True)]
    for envs in pair:
        envs.reset(seed=1)
    for action in actions * 2:
        assert np.array_equal(*(envs.render() for envs in pair))
        for envs in pair:
            envs.step([action] * 2)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        (
            "FrozenLake-v1",
            {},
            "FrozenLake-v1 has no native port.*CartPole-v1.*each MiniGrid- id",
        ),
        (lambda: None, {}, "needs the id of an env.*Pendulum-v1"),
        (LAVA, {"numObjs": 5}, "no keyword 'numObjs'.*It has: size, obstacle_type, max_steps"),
        (LAVA, {"render_mode": "human"}, "only be 'rgb_array'"),
        (LAVA, {"size": 32}, "size must be at most 31"),
        (LAVA, {"size": 4}, "too small"),
        (LAVA, {"max_steps": 0}, "max_steps must be"),
        ("MiniGrid-Empty-5x5-v0", {"agent_start_pos": (4, 1)}, "inside the walls"),
        ("Pendulum-v1", {"g": "ten"}, "'g' must be a finite number"),
    ],
)
def test_what_a_port_lacks_is_refused_with_what_exists(start, env, kwargs, message):
    with pytest.raises(ValueError, match=message):
        start(env, backend="serial", native=True, env_kwargs=kwargs)


def test_nothing_is_silently_ignored(make):
    envs = make("CartPole-v1", native=True)
    with pytest.raises(vecenv.VecEnvError, match="cannot set 'gravity' on a native env"):
        envs.set_attr("gravity", 1)
    assert envs.get_attr("spec")[0].id == "CartPole-v1"
    with pytest.raises(vecenv.WorkerError, match=r"no option 'lo'.*It has: low, high"):
        envs.reset(options={"lo": 0})
    with pytest.raises(vecenv.InputError, match="text_bytes=47"):
        make(LAVA, native=True, text_bytes=8)
