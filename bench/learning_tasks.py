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


class WithoutVelocity(gymnasium.ObservationWrapper):
    """Pendulum's angle alone."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(-1, 1, (2,))

    def observation(self, observation: Any) -> Any:
        return observation[:2]


class Task(NamedTuple):
    env: str
    settings: dict[str, Any]
    mean: float = -math.inf  # the least that the mean of the seeds may be
    each: float = -math.inf  # and that any seed may be
    below: float = math.inf
    median: float = -math.inf
    best: float = -math.inf  # the least that the mean of their best returns in training may be
    seeds: range = range(201, 204)  # settings are tuned on seeds 1 to 99
    episodes: int = 100
    published: Mapping[str, str] = {}  # by source. Tasks with the same sources share a table
    drawn: bool = False
    counts_wins: bool = False  # the score is the share of episodes with a return above 0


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
    version = "" if level.startswith("PutNear") else "-v0"  # MiniGrid 3.4 retired PutNear's v0
    return Task(
        f"MiniGrid-{level}{version}", settings, median=median, episodes=400, published={"Zoo": zoo}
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


def _babyai(level: str, median: float, thousands: str, **settings: Any) -> Task:
    """`thousands` are the episodes that BabyAI 1.1's PPO takes to succeed in 99%."""
    return Task(
        f"BabyAI-{level}-v0",
        {"preset": "babyai"} | _NATIVE | settings,
        median=median,
        seeds=range(401, 404),
        episodes=1000,
        published={"BabyAI 1.1's episodes": f"{thousands}k"},
        counts_wins=True,
    )


BABYAI_TASKS = {
    "GoToRedBall": _babyai("GoToRedBall", 0.99, "179"),
    "GoToLocal": _babyai("GoToLocal", 0.99, "437"),
    "PickupLoc": _babyai("PickupLoc", 0.95, "710"),
    "PutNextLocal": _babyai("PutNextLocal", 0.95, "1,009"),
    "GoTo": _babyai("GoTo", -math.inf, "813"),
    "GoToLocal-unconditioned": _babyai(
        "GoToLocal", -math.inf, "437", condition_on_text=False
    )._replace(seeds=range(401, 402)),
}

# Our target; then the paper's GRU, and the best of its 13 models (Morad et al., 2023, table 3).
POPGYM_LEVELS = {
    "RepeatPreviousMedium": (0.98, "-0.315", "0.789"),
    "RepeatPreviousHard": (0.98, "-0.428", "0.191"),
    "RepeatFirstHard": (0.94, "0.940", "0.969"),
    "CountRecallEasy": (0.9, "0.177", "0.509"),
    "AutoencodeEasy": (0.3, "-0.283", "-0.283"),
    "HigherLowerEasy": (0.509, "0.529", "0.529"),
    "MineSweeperEasy": (0.673, "0.693", "0.693"),
    "MultiarmedBanditEasy": (0.611, "0.619", "0.631"),
    "PositionOnlyCartPoleEasy": (0.98, "1.000", "1.000"),
    "NoisyPositionOnlyCartPoleEasy": (0.975, "0.995", "0.995"),
}
POPGYM_CORES = ("lru", "gru", "lstm")  # the preset's own first


def _popgym(level: str, core: str) -> Task:
    task = Task(f"popgym-{level}-v0", {"preset": "popgym"}, episodes=1000)
    if core == POPGYM_CORES[0]:
        return task._replace(best=POPGYM_LEVELS[level][0], seeds=range(401, 403))
    return task._replace(settings=task.settings | {"core": core}, seeds=range(401, 402))


POPGYM_TASKS = {
    f"{level}-{core}": _popgym(level, core) for core in POPGYM_CORES for level in POPGYM_LEVELS
}


def _minatar(game: str, gymnax: float | None) -> Task:
    """gymnax's games have no sticky actions. Without its score, the game keeps them."""
    task = Task(f"MinAtar/{game}-v1", {"preset": "minatar"}, seeds=range(401, 403))
    if gymnax is None:
        return task._replace(published={"gymnax": ""})
    settings = task.settings | {"env_kwargs": {"sticky_action_prob": 0}}
    return task._replace(settings=settings, mean=gymnax, published={"gymnax": f"{gymnax} (10M)"})


_MEMORY, _TEN_SEEDS = {"lstm_layers": 1}, range(201, 211)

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
    "BipedalWalker-lstm": Task(
        "bipedal", _MEMORY, 288, seeds=range(401, 402), published={"CleanRL": "", "Zoo": "288 (5M)"}
    ),
    "CarRacing": Task("carracing", {}, 100, seeds=_ONE, drawn=True),
    "CarRacing-lstm": Task("carracing", _MEMORY, 471, seeds=_ONE),  # release 2, with no memory
    "CarRacing-random": _random("carracing", episodes=16),
    "Pong": Task(
        "PongNoFrameskip-v4",
        {"preset": "atari", "total_timesteps": 400_000},
        18,
        seeds=range(401, 402),
        drawn=True,
    ),
    "Pong-random": _random("pong", episodes=16),
    "Asterix": _minatar("Asterix", 15),
    "Breakout": _minatar("Breakout", 28),
    "Freeway": _minatar("Freeway", 58),
    "SpaceInvaders": _minatar("SpaceInvaders", 131),
    "Breakout-sticky": _minatar("Breakout", None),
    **MINIGRID_TASKS,
    **BABYAI_TASKS,
    **POPGYM_TASKS,
    "minigrid": Task("minigrid", {}, each=0.90, seeds=FIVE_SEEDS),
    "minigrid-native": Task("minigrid", _NATIVE, each=0.90, seeds=FIVE_SEEDS),
    "doorkey-native": Task("doorkey", _NATIVE, each=0.90, seeds=FIVE_SEEDS),
    "hallway-native": Task("hallway", _NATIVE, each=0.85, seeds=FIVE_SEEDS),
    "hallway-native-without-lstm": Task("hallway", _NATIVE | _NO_LSTM),
    "cartpole": Task("cartpole", {}, each=475),
    "pendulum": Task("pendulum", {}, each=-200),
    "pendulum-lstm": Task("pendulum", _MEMORY, each=-200, seeds=_TEN_SEEDS),
    "pendulum-lstm-hidden": Task(
        "pendulum",
        _MEMORY | {"wrappers": [f"{__name__}:WithoutVelocity"]},
        each=-200,
        seeds=_TEN_SEEDS,
    ),
    "memory": Task("memory", {}, each=0.9),
    "memory-without-lstm": Task("memory", _NO_LSTM, below=0),
    "spread": Task("spread", {}, each=-21),
    "spread-random": _random("spread"),
}
