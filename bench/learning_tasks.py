"""What bench.learning trains, with its targets and the published figures."""

import math
from typing import Any, NamedTuple

import gymnasium


class ScaledReward(gymnasium.RewardWrapper):
    def __init__(self, env: gymnasium.Env, scale: float) -> None:
        super().__init__(env)
        self.scale = scale

    def reward(self, reward: float) -> float:
        return self.scale * reward


class Task(NamedTuple):
    env: str
    settings: dict[str, Any]
    mean: float = -math.inf  # the least that the mean of the seeds may be
    each: float = -math.inf  # and that any seed may be
    below: float = math.inf
    seeds: range = range(201, 204)  # settings are tuned on seeds 1 to 99
    episodes: int = 100
    published: tuple[str, str] | None = None  # by CleanRL and by the RL Baselines3 Zoo
    drawn: bool = False


_ONE, _FIVE = range(202, 203), range(201, 206)


def _baseline(env: str, mean: float, cleanrl: str, zoo: str, **settings: Any) -> Task:
    return Task(env, settings, mean, published=(cleanrl, zoo), drawn=True)


def _retuned(task: Task) -> Task:
    """Its preset was changed after a miss on the usual seeds, so those are no longer unseen."""
    return task._replace(seeds=range(401, 404))


def _mujoco(env: str, mean: float, cleanrl: str, zoo: str) -> Task:
    return _retuned(_baseline(env, mean, cleanrl, zoo, preset="mujoco"))


def _scaled(scale: float) -> Task:
    wrapper = {"name": f"{__name__}:ScaledReward", "scale": scale}
    settings = {"total_timesteps": 300_000, "wrappers": [wrapper]}
    return Task("CartPole-v1", settings, 490 * scale, published=("", ""))


def _random(env: str, episodes: int = 100) -> Task:
    """An untrained policy picks its actions at random."""
    return Task(env, {"learning_rate": 0, "total_timesteps": 1}, seeds=_ONE, episodes=episodes)


_NATIVE, _NO_LSTM = {"native": True}, {"lstm_layers": 0}

TASKS = {
    "CartPole": _baseline("CartPole-v1", 490, "490 (500k)", "500 (100k)", total_timesteps=300_000),
    "CartPole-small-rewards": _scaled(1e-4),
    "CartPole-large-rewards": _scaled(1e4),
    "Acrobot": _baseline(
        "Acrobot-v1", -86, "-86 (500k)", "-74 (1M)", total_timesteps=500_000
    )._replace(each=-100),
    "LunarLander": _baseline("LunarLander-v3", 242, "", "242 (1M)"),
    "MountainCar": _baseline("mountaincar", -110, "-200 (500k)", "-110 (1M)"),
    "MountainCarContinuous": _baseline("mountaincar-continuous", 88, "", "88 (20k)"),
    "HalfCheetah": _mujoco("HalfCheetah-v5", 4000, "1,443 (1M)", "5,819 (1M)"),
    "Hopper": _mujoco("Hopper-v5", 2400, "2,383 (1M)", "2,410 (1M)"),
    "Walker2d": _mujoco("Walker2d-v5", 2300, "2,288 (1M)", "3,479 (1M)"),
    "BipedalWalker": _retuned(_baseline("bipedal", 288, "", "288 (5M)")),
    # These two stop well within 45 minutes on one core. Their targets are far above random play.
    "CarRacing": Task("carracing", {}, 100, seeds=_ONE, drawn=True),
    "CarRacing-random": _random("carracing", episodes=16),
    "Pong": Task(
        "PongNoFrameskip-v4",
        {"preset": "atari", "total_timesteps": 400_000},
        -15,
        seeds=range(401, 402),
        drawn=True,
    ),
    "Pong-random": _random("pong", episodes=16),
    "minigrid": Task("minigrid", {}, each=0.90, seeds=_FIVE),
    "minigrid-native": Task("minigrid", _NATIVE, each=0.90, seeds=_FIVE),
    "doorkey-native": Task("doorkey", _NATIVE, each=0.90, seeds=_FIVE),
    "hallway-native": Task("hallway", _NATIVE, each=0.85, seeds=_FIVE),
    "hallway-native-without-lstm": Task("hallway", _NATIVE | _NO_LSTM),
    "cartpole": Task("cartpole", {}, each=475),
    "pendulum": Task("pendulum", {}, each=-200),
    "memory": Task("memory", {}, each=0.9),
    "memory-without-lstm": Task("memory", _NO_LSTM, below=0),
    "spread": Task("spread", {}, each=-21),
    "spread-random": _random("spread"),
}
