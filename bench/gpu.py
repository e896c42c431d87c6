"""On a machine with a GPU: the tasks on it, which device is faster, and the peers on all cores.

python -m bench.gpu [SECTION ...]
"""

import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import trainers
from bench.arena import Score, race
from bench.command import add_jax_option, options, run_sections
from bench.contenders import LIMIT, OURS, limit, our_settings, peer_settings
from bench.report import Report, best, best_peer, ratio
from bench.trainers import Shape
from bench.workloads import WORKLOADS
from vecenv.machine import usable_cores
from vecenv.presets.tasks import TASKS
from vecenv.train import train

# These are short enough to finish, and must then have this return. The others must only run.
GOALS = {"minigrid": 0.93, "minigrid --native": 0.93, "cartpole": 450, "memory": 0.9}
SECONDS_TO_START, SECONDS_TO_FINISH, SECONDS_TO_RUN = 60, 150, 25

NETWORKS = {
    "minigrid --native": {"env": "minigrid", "native": True},
    **{
        str(shape): shape.settings
        for shape in (
            Shape(256, 16, 1024, 1),
            Shape(4096, 16, 16384, 1),
            Shape(16, 32, 256, 4, width=256),
            Shape(256, 16, 1024, 1, width=128),
            Shape(256, 16, 1024, 1, width=256),
            Shape(256, 16, 1024, 1, width=512),
            Shape(4096, 16, 16384, 1, width=256),
        )
    },
    "GRU 64; 256 x 16, 1024, 1": Shape(256, 16, 1024, 1).settings | {"core": "gru"},
    "pong": {"env": "pong"},
}


def train_task(flags: str) -> dict[str, float]:
    """Its last metrics. A run that outlasts its time is ended as by Ctrl-C."""
    with tempfile.TemporaryDirectory() as folder:
        own = ["--env", *flags.split(), "--device=cuda", "--num-workers=2", f"--run-dir={folder}"]
        run = subprocess.Popen([sys.executable, "-m", "vecenv", *own], stdout=subprocess.DEVNULL)
        log, deadline = Path(folder, "metrics.jsonl"), time.monotonic() + SECONDS_TO_START
        while not log.exists() and run.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        try:
            failed = run.wait(SECONDS_TO_FINISH if flags in GOALS else SECONDS_TO_RUN)
        except subprocess.TimeoutExpired:
            run.send_signal(signal.SIGINT)
            failed = run.wait() not in (0, 130)
        lines = [] if failed or not log.exists() else log.read_text().splitlines()
        return json.loads(lines[-1]) if lines else {"update": 0, "step": 0, "recent_return": None}


def tasks(report: Report, args: Namespace) -> None:
    """Several share the GPU at a time, so this measures no speed."""
    names = list(dict.fromkeys([*GOALS, *TASKS]))
    with ThreadPoolExecutor(max(1, usable_cores() // 2)) as pool:
        for name, last in zip(names, pool.map(train_task, names), strict=True):
            mean = -math.inf if last["recent_return"] is None else last["recent_return"]
            print(f"{name} on CUDA: a return of {mean:.3f} at step {last['step']:,}")
            report.aim(f"{name} on CUDA: updates", last["update"], at_least=1)
            if name in GOALS:
                report.aim(f"{name} on CUDA: return", mean, at_least=GOALS[name])


def choice_of_auto(settings: dict[str, object]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        agent = train(run_dir=folder, quiet=True, total_timesteps=1, **settings).agent
    return agent._policies[0].device.type


def devices(report: Report, args: Namespace) -> None:
    """In this process, since starting CUDA takes seconds."""
    for name, settings in NETWORKS.items():
        scores = {device: Score(OURS, device) for device in ("cpu", "cuda")}
        for _ in range(3):
            for device, score in scores.items():
                with tempfile.TemporaryDirectory() as folder:
                    own = {"device": device, "run_dir": folder}
                    score.rates.append(trainers.train_for(settings | own, args.seconds))
        report.add(f"{name}: steps/s", list(scores.values()))
        chosen = choice_of_auto(settings)
        share = ratio(scores[chosen], best(list(scores.values()), OURS))
        report.aim(f"{name}: auto's choice, {chosen}, over the better", share, at_least=0.7)


def engines(report: Report, args: Namespace) -> None:
    for name in ("no-op", "CartPole", "MiniGrid", "Pong", "HalfCheetah"):
        setup = (WORKLOADS[name], 4 * usable_cores(), usable_cores())
        contenders = [*our_settings(*setup), limit(*setup), *peer_settings(*setup)]
        scores = report.add(name, race(contenders, 0.06, args.repeats, screen=True), chart=True)
        top = best(scores, OURS)
        report.aim(f"{name}: over the best peer", ratio(top, best_peer(scores)), at_least=1)
        report.aim(f"{name}: over the limit", ratio(top, best(scores, LIMIT)))


def learners(report: Report, args: Namespace) -> None:
    cores, jax = usable_cores(), args.jax.absolute()
    probe = subprocess.run([jax, "-c", "import jax; jax.devices('cuda')"])
    has_cuda = probe.returncode == 0
    report.aim("JAX finds the GPU", has_cuda, at_least=1)
    platforms = ["cpu", "cuda"] if has_cuda else ["cpu"]
    for shape in (Shape(256, 16, 1024, 1), Shape(4096, 16, 16384, 1, width=256)):
        contenders = [
            *(trainers.ours(shape.settings | {"device": x}, cores, x) for x in ("cpu", "cuda")),
            *(trainers.jax(shape, cores, jax, platform) for platform in platforms),
            trainers.pufferlib(shape, cores),
        ]
        scores = report.add(str(shape), race(contenders, args.seconds, 5))
        on_cpu, on_gpu, jax_on_cpu = scores[:3]
        report.aim(f"{shape}: over JAX, both on the CPU", ratio(on_cpu, jax_on_cpu), at_least=1)
        if has_cuda:
            report.aim(f"{shape}: over JAX, both on the GPU", ratio(on_gpu, scores[3]))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device")
    print(torch.cuda.get_device_name())
    parser = options(__doc__, seconds=0.4, repeats=11)
    add_jax_option(parser)
    run_sections("gpu", parser, tasks, devices, engines, learners)
