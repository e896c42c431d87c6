"""What bench.learning trains, with its targets and the published figures."""

import math
from collections.abc import Mapping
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
    median: float = -math.inf
    seeds: range = range(201, 204)  # settings are tuned on seeds 1 to 99
    episodes: int = 100
    published: Mapping[str, str] = {}  # by source. Tasks with the same sources share a table
    drawn: bool = False


_ONE, FIVE_SEEDS = range(202, 203), range(201, 206)


def _baseline(env: str, mean: float, cleanrl: str, zoo: str, **settings: Any) -> Task:
    return Task(env, settings, mean, published={"CleanRL": cleanrl, "Zoo": zoo}, drawn=True)


def _retuned(task: Task) -> Task:
    """Its settings were tuned on the usual seeds too, so it is scored on others."""
    return task._replace(seeds=range(401, 404))


def _mujoco(env: str, mean: float, cleanrl: str, zoo: str) -> Task:
    return _retuned(_baseline(env, mean, cleanrl, zoo, preset="mujoco"))


def _scaled(scale: float) -> Task:
    wrapper = {"name": f"{__name__}:ScaledReward", "scale": scale}
    settings = {"total_timesteps": 300_000, "wrappers": [wrapper]}
    return Task("CartPole-v1", settings, 490 * scale, published={"CleanRL": "", "Zoo": ""})


def _random(env: str, episodes: int = 100) -> Task:
    """An untrained policy picks its actions at random."""
    return Task(env, {"learning_rate": 0, "total_timesteps": 1}, seeds=_ONE, episodes=episodes)


_NATIVE, _NO_LSTM = {"native": True}, {"lstm_layers": 0}


def _minigrid(level: str, median: float = -math.inf, zoo: str = "", **settings: Any) -> Task:
    settings = {"preset": "minigrid"} | _NATIVE | settings
    return Task(
        f"MiniGrid-{level}-v0", settings, median=median, episodes=400, published={"Zoo": zoo}
    )


MINIGRID_TASKS = {
    "Unlock": _minigrid("Unlock", 0.96, "0.963 (100k)"),
    "KeyCorridorS3R1": _minigrid("KeyCorridorS3R1", 0.94, "0.949 (500k)"),
    "RedBlueDoors-6x6": _minigrid("RedBlueDoors-6x6", 0.86, "0.860 (1M)"),
    "FourRooms": _minigrid("FourRooms", 0.57, "0.573 (5M)"),
    "GoToDoor-5x5": _minigrid("GoToDoor-5x5", 0.52, "0.525 (5M)"),
    "PutNear-6x6-N2": _minigrid("PutNear-6x6-N2", 0.61, "0.612 (10M)"),
    "MultiRoom-N4-S5": _minigrid("MultiRoom-N4-S5", 0.5, "0 (10M)"),
    "ObstructedMaze-2Dlh": _minigrid("ObstructedMaze-2Dlh", zoo="0 (10M)"),
    "LockedRoom": _minigrid("LockedRoom", zoo="0 (10M)"),
    "MemoryS13": _minigrid("MemoryS13", 0.85),
    "MemoryS13-without-lstm": _minigrid("MemoryS13", **_NO_LSTM),
}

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
    **MINIGRID_TASKS,
    "minigrid": Task("minigrid", {}, each=0.90, seeds=FIVE_SEEDS),
    "minigrid-native": Task("minigrid", _NATIVE, each=0.90, seeds=FIVE_SEEDS),
    "doorkey-native": Task("doorkey", _NATIVE, each=0.90, seeds=FIVE_SEEDS),
    "hallway-native": Task("hallway", _NATIVE, each=0.85, seeds=FIVE_SEEDS),
    "hallway-native-without-lstm": Task("hallway", _NATIVE | _NO_LSTM),
    "cartpole": Task("cartpole", {}, each=475),
    "pendulum": Task("pendulum", {}, each=-200),
    "memory": Task("memory", {}, each=0.9),
    "memory-without-lstm": Task("memory", _NO_LSTM, below=0),
    "spread": Task("spread", {}, each=-21),
    "spread-random": _random("spread"),
}
