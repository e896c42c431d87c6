"""Trains each task on several seeds, evaluates it, and writes the tables and curves of the docs.

python -m bench.learning [TASK ...]

Run it again after an interruption: finished runs are kept, and the others resume.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.learning_tables import Outcome, Results, met, number, popgym_table, tables
from bench.learning_tasks import BABYAI_TASKS, MINIGRID_TASKS, POPGYM_TASKS, TASKS, Task
from bench.report import machine
from vecenv.config.files import read_toml
from vecenv.config.settings import Config, configure
from vecenv.machine import usable_cores
from vecenv.train.saving.folder import write_atomically

DOCS = Path(__file__).parent.parent / "docs"
_CURVE_POINTS = 60
_WINDOW = 65_536  # steps: the batch over which POPGym's baselines take each mean


def config_of(task: Task, seed: int) -> Config:
    """On one core, with the serial backend, so that runs can go side by side."""
    own = {"env": task.env, "vec": "serial", "device": "cpu", "seed": seed}
    return configure(own | task.settings)


def saved_outcome(task: Task, seed: int, folder: Path) -> Outcome | None:
    """A result from other settings does not count."""
    file = folder / "outcome.json"
    if file.exists() and _has_settings(folder, config_of(task, seed)):
        return Outcome(**json.loads(file.read_text()))
    return None


def _has_settings(folder: Path, config: Config) -> bool:
    file = folder / "config.toml"
    return file.exists() and configure(read_toml(file)) == config


def run(task: Task, seed: int, folder: Path) -> Outcome:
    from vecenv.train import evaluate, train

    config = config_of(task, seed)
    resume = _has_settings(folder, config)
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    started = time.process_time()
    agent = train(run_dir=folder, resume=resume, quiet=True, **asdict(config)).agent
    cpu_seconds = None if resume else time.process_time() - started
    # Always on the Python env, whichever one it was trained on.
    played = evaluate(agent, episodes=task.episodes, native=False)
    score = (
        statistics.fmean(x > 0 for x in played.returns) if task.counts_wins else played.mean_return
    )
    log = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    returns = ((m["step"], m["recent_return"]) for m in log)
    curve = [(step, mean) for step, mean in returns if mean is not None]
    steps, seconds, episodes = (log[-1][name] for name in ("step", "seconds", "episodes"))
    outcome = Outcome(score, steps, seconds, curve, best_return(log), cpu_seconds, episodes)
    write_atomically(folder / "outcome.json", json.dumps(asdict(outcome)).encode())
    return outcome


def best_return(log: list[dict[str, Any]]) -> float | None:
    """The best mean of `episode_return` over a window of steps. A shorter one would reward luck."""
    windows: dict[int, list[float]] = {}
    for line in log:
        if line["episode_return"] is not None:
            windows.setdefault((line["step"] - 1) // _WINDOW, []).append(line["episode_return"])
    windows.pop(log[-1]["step"] // _WINDOW, None)  # which is not whole
    return max(map(statistics.fmean, windows.values()), default=None)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in results if TASKS[name].drawn] or list(results)
    rows = math.ceil(len(names) / 4)
    figure = Figure(figsize=(11, 2.3 * rows + 0.4), dpi=90, layout="constrained")
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, min(4, len(names)), place + 1, title=name)
        for outcome in results[name]:
            steps, returns = ([point[k] for point in outcome.curve] for k in (0, 1))
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1.2)
        if math.isfinite(TASKS[name].mean):
            axes.axhline(TASKS[name].mean, color="black", linestyle="--", linewidth=0.8)
        if random := results.get(f"{name}-random"):
            axes.axhline(random[0].score, color="grey", linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Training return by million steps. Dashed: the target. Dotted: random play.")
    figure.savefig(path)


def _saved(outcome: Outcome) -> dict[str, object]:
    """With its curve thinned, from the last point back, to keep the file small."""
    stride = max(1, math.ceil(len(outcome.curve) / _CURVE_POINTS))
    kept = reversed(outcome.curve[::-stride])
    return asdict(outcome) | {"curve": [(step, float(f"{mean:.4g}")) for step, mean in kept]}


def write(results: Results, data: Path, picture: Path) -> None:
    lines = (f'"{name}": {json.dumps(list(map(_saved, found)))}' for name, found in results.items())
    data.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draw(results, picture)


def publish(results: Results) -> None:
    """The docs keep their results for the other tasks."""
    data, page = DOCS / "reference/learning.json", DOCS / "reference/learning.md"
    kept = json.loads(data.read_text()) if data.exists() else {}
    known = {name: [Outcome(**x) for x in found] for name, found in kept.items()} | results
    ordered = {name: known[name] for name in TASKS if name in known}
    write(ordered, data, DOCS / "images/learning.png")
    text = tables(ordered, targets=False)
    if missing := [f"`{name}`" for name in TASKS if name not in known | POPGYM_TASKS]:
        text += f"\nNot measured: {', '.join(missing)}.\n"
    content = page.read_text()
    for mark, new in (("", text), (" --popgym", popgym_table(ordered, targets=False))):
        block = rf"(?<=<!-- bench.learning{mark} -->\n).*?(?=<!-- end -->)"
        content = re.sub(block, new.replace("\\", r"\\"), content, count=1, flags=re.DOTALL)
    page.write_text(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--minigrid", action="store_true", help="the tasks of --preset minigrid")
    parser.add_argument("--babyai", action="store_true", help="those of --preset babyai")
    parser.add_argument("--popgym", action="store_true", help="those of --preset popgym, by core")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each task's own")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument(
        "--publish", action="store_true", help="put these tasks in docs/reference/learning.md"
    )
    args = parser.parse_args()
    if args.minigrid or args.babyai or args.popgym:
        args.tasks = [
            *(MINIGRID_TASKS if args.minigrid else ()),
            *(BABYAI_TASKS if args.babyai else ()),
            *(POPGYM_TASKS if args.popgym else ()),
        ]
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    if args.publish and args.seeds:
        parser.error("--publish is for the usual seeds")
    print(machine(), flush=True)
    runs = {
        (name, seed): (TASKS[name], seed, args.out / "learning" / f"{name}-{seed}")
        for name in args.tasks
        for seed in args.seeds or TASKS[name].seeds
    }
    outcomes = {key: saved_outcome(*job) for key, job in runs.items()}
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes below
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(run, *runs[key]): key for key in runs if not outcomes[key]}
        try:
            for future in as_completed(futures):
                name, seed = futures[future]
                outcomes[name, seed] = outcome = future.result()
                print(f"{name}, seed {seed}: {number(outcome.score)}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    results = {name: [outcomes[key] for key in runs if key[0] == name] for name in args.tasks}
    write(results, args.out / "learning.json", args.out / "learning.png")
    print(text := f"{tables(results, targets=True)}\n{popgym_table(results, targets=True)}")
    (args.out / "learning.md").write_text(f"{machine()}\n\n{text}")
    if args.publish:
        publish(results)
    raise SystemExit(not all(met(TASKS[name], found) for name, found in results.items()))


if __name__ == "__main__":
    main()
