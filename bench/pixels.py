"""Training on images and boards: beside release 2, SB3, torch, and NumPy's products alone.

python -m bench.pixels [SECTION ...]
"""

import contextlib
import math
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from bench import trainers
from bench.arena import race
from bench.command import options, run_sections
from bench.compare import build
from bench.contenders import OURS, Contender, Timer, timed
from bench.learners import RELEASE_2
from bench.report import Report, best, ratio
from vecenv.machine import usable_cores
from vecenv.presets.hyperparameters import PRESETS

GAMES = ("PongNoFrameskip-v4", "BreakoutNoFrameskip-v4")
SB3_VEC_ENVS = ("DummyVecEnv", "SubprocVecEnv")
BOARDS = {
    "10 x 10 x 4 flags": spaces.Box(0, 1, (10, 10, 4), np.bool_),
    "8 x 8 x 3 ids": spaces.Box(0, 10, (8, 8, 3), np.uint8),
}
LAVA_GAP = {"env": "minigrid", "wrappers": ["minigrid.wrappers:RGBImgPartialObsWrapper"]}
LAVA_GAP_RETURN = 0.9
# A task's settings, the key of its board, and the seconds of training that are compared.
ENCODER_TASKS: dict[str, tuple[dict[str, Any], str, tuple[int, ...]]] = {
    "Asterix": ({"env": "MinAtar/Asterix-v1", "preset": "minatar"}, "obs", (10, 30)),
    "Connect Four": ({"env": "connect-four", "native": True}, "observation", (4, 12)),
    "DoorKey-8x8, fully observed": (
        {"env": "MiniGrid-DoorKey-8x8-v0", "preset": "minigrid", "native": True, "lstm_layers": 0}
        | {"wrappers": ["minigrid.wrappers:FullyObsWrapper"]},
        "image",
        (2, 6),
    ),
}


def _sb3(game: str, vec_env: str) -> Timer:
    """Its usual Atari wrappers, with the preset's network."""
    import ale_py  # noqa: F401, which registers the games
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env as classes
    from stable_baselines3.common.env_util import make_atari_env

    preset = PRESETS["atari"]
    width, batch = preset["hidden_size"], preset["num_envs"] * preset["segment_length"]
    games = make_atari_env(
        f"ale_py:{game}", preset["num_envs"], vec_env_cls=getattr(classes, vec_env)
    )
    model = PPO(
        "CnnPolicy",
        classes.VecFrameStack(games, 4),
        n_steps=preset["segment_length"],
        batch_size=preset["minibatch_size"],
        n_epochs=preset["update_epochs"],
        policy_kwargs={"features_extractor_kwargs": {"features_dim": width}, "net_arch": [width]},
        device="cpu",
    )

    def update() -> float:
        model.learn(batch, reset_num_timesteps=False)
        return float(batch)

    return timed(update)


def atari(report: Report, args: Namespace) -> None:
    cores = usable_cores()
    with tempfile.TemporaryDirectory() as scratch:
        packages = [None, build(RELEASE_2, Path(scratch, "release")), None, None]
        for game in GAMES:
            settings = {"env": game, "preset": "atari"}
            contenders = [
                trainers.ours(settings, cores),
                trainers.ours(settings, cores, "release 2"),
                *(Contender("SB3", x, partial(_sb3, game, x), cores) for x in SB3_VEC_ENVS),
            ]
            found = race(contenders, args.seconds, args.repeats, packages=packages)
            new, old, *peers = report.add(game, found)
            report.aim(f"{game}: over release 2", ratio(new, old), at_least=1.8)
            report.aim(f"{game}: over SB3", ratio(new, best(peers, "SB3")), at_least=2)


class _Rehearsal:
    """A preset's network, acting on and learning from one batch of random observations."""

    def __init__(self, space: spaces.Box, settings: dict[str, Any]) -> None:
        from vecenv.config.settings import Config
        from vecenv.rows.layout import Layout
        from vecenv.train.learn.ppo import Learner
        from vecenv.train.model.compiled_network import CompiledNetwork
        from vecenv.train.model.description import Description
        from vecenv.train.model.policy import Policy
        from vecenv.train.model.segments import Segments
        from vecenv.train.model.torch_network import TorchNetwork

        self.config = config = Config(**settings)
        layouts = Layout(space, "observation", 0), Layout(spaces.Discrete(6), "action", 0)
        policy, cores = Policy(Description(config, *layouts)), usable_cores()
        self.network = (
            CompiledNetwork(policy, cores, cores)
            if config.compiled
            else TorchNetwork(policy, cores)
        )
        rng, shape = np.random.default_rng(0), (config.num_envs, config.segment_length)
        numbers = partial(rng.standard_normal, shape, np.float32)
        self.segments = Segments(
            inputs=[rng.integers(int(space.high.max()) + 1, size=shape + space.shape, dtype="u1")],
            state=self.network.initial_state(shape[0]),
            first=np.zeros(shape, np.bool_),
            live=np.ones(shape, np.bool_),
            action_mask=np.ones((*shape, 6), np.bool_),
            discrete=rng.integers(6, size=(*shape, 1)),
            continuous=np.zeros((*shape, 0), np.float32),
            log_probs=np.full(shape, -math.log(6), np.float32),
            values=numbers(),
            version=np.zeros(shape, np.int64),
            rewards=numbers(),
            dones=np.zeros(shape, np.bool_),
            next_values=numbers(),
            rows=np.arange(shape[0]),
        )
        self.samples = math.prod(shape)
        self.learner = Learner(self.network, config, config.minibatch_size, 0)

    def act(self) -> None:
        import torch

        s = self.segments
        with torch.no_grad():
            for step in range(s.live.shape[1]):
                inputs = [s.inputs[0][:, step].copy()]
                self.network.act(inputs, s.state, s.first[:, 0].copy(), None, None)

    def learn(self) -> None:
        self.learner.update(self.segments, 1e-5)


def _atari_learner() -> Timer:
    """In GFLOPS: those of its convolutions and its dense layer, over a whole update's time."""
    run = _Rehearsal(spaces.Box(0, 255, (4, 84, 84), np.uint8), PRESETS["atari"])
    (encoder,) = run.network.policy.description.encoders
    assert encoder.dense
    first_layer = encoder._replace(convolutions=encoder.convolutions[:1]).convolution_work
    # Each layer has three products, but no gradient goes back to the pixels.
    multiply_adds = 3 * (encoder.convolution_work + math.prod(encoder.dense)) - first_layer

    def update() -> float:
        run.learn()
        return 2e-9 * multiply_adds * run.samples * run.config.update_epochs

    return timed(update)


def products(report: Report, args: Namespace) -> None:
    cores = usable_cores()
    contenders = [
        Contender(OURS, "an update", _atari_learner, cores),
        trainers.matrix_products("numpy", cores),
    ]
    ours, numpy = report.add("GFLOPS", race(contenders, args.seconds, args.repeats))
    report.aim("the Atari learner over NumPy's products", ratio(ours, numpy), at_least=0.7)


def _board_trainer(name: str, compiled: bool) -> Timer:
    run = _Rehearsal(BOARDS[name], PRESETS["minatar"] | {"compiled": compiled})

    def update() -> float:
        run.act()
        run.learn()
        return run.samples

    return timed(update)


def boards(report: Report, args: Namespace) -> None:
    for name in BOARDS:
        contenders = [
            Contender(OURS, path, partial(_board_trainer, name, path == "compiled"), usable_cores())
            for path in ("compiled", "torch")
        ]
        compiled, torch = report.add(name, race(contenders, args.seconds, args.repeats))
        report.aim(f"{name}: compiled over torch", ratio(compiled, torch), at_least=2)


def _score_after(settings: dict[str, Any], steps: int) -> float:
    """The final agent's mean return. In a game, that is against random moves."""
    from vecenv.train import evaluate, train

    with tempfile.TemporaryDirectory() as folder:
        run = train(run_dir=folder, quiet=True, seed=201, total_timesteps=steps, **settings)
        opponent = "random" if settings["env"] == "connect-four" else None
        return evaluate(
            run.agent, episodes=2000 if opponent else 200, opponent=opponent
        ).mean_return


def grid_or_board(report: Report, args: Namespace) -> None:
    """Each run has as many steps as fit its seconds, so that its learning rate anneals in full."""
    for name, (task, key, budgets) in ENCODER_TASKS.items():
        for kind in ("grid", "board"):
            settings = task | {"encoders": {key: kind}, "device": "cpu"}
            rate = trainers.train_for(settings, args.seconds)
            scores = (f"{_score_after(settings, int(rate * x)):.3f} in {x} s" for x in budgets)
            print(f"{name} as a {kind}, {rate:,.0f} steps/s: {', '.join(scores)}", flush=True)


def _lava_gap(settings: dict[str, Any]) -> Timer:
    """Each call has the next seed. Its rate is runs a minute, from `train` to the target return.

    A run of release 2 that ends below the target counts as having reached it then.
    """
    from vecenv.train import train

    seeds = iter(range(201, 300))

    def check(metrics: dict[str, Any]) -> None:
        if (metrics["recent_return"] or 0) >= LAVA_GAP_RETURN:
            raise trainers.EnoughError

    def run(_: float) -> float:
        started = time.perf_counter()
        with contextlib.suppress(trainers.EnoughError):
            train(quiet=True, device="cpu", seed=next(seeds), on_update=check, **settings)
            if settings.get("native"):
                raise RuntimeError(f"a run ended below {LAVA_GAP_RETURN}")
        return 60 / (time.perf_counter() - started)

    return run


def lava_gap(report: Report, args: Namespace) -> None:
    contenders = [
        Contender(OURS, name, partial(_lava_gap, LAVA_GAP | extra), usable_cores())
        for name, extra in (("--native", {"native": True}), ("release 2", {}))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        packages = [None, build(RELEASE_2, Path(scratch, "release"))]
        found = race(contenders, 0, args.repeats, packages=packages)
    new, old = report.add("LavaGapS7 from pixels, runs a minute", found)
    report.aim("LavaGapS7 from pixels: over release 2", ratio(new, old), at_least=3)


if __name__ == "__main__":
    sections = atari, products, boards, grid_or_board, lava_gap
    run_sections("pixels", options(__doc__, seconds=2, repeats=5), *sections)
