"""Trains each task on several seeds, evaluates it, and writes the tables and curves of the docs.

python -m bench.learning [TASK ...]

Run it again after an interruption: finished runs are kept, and the others resume.
"""

import argparse
import importlib.metadata
import json
import math
import multiprocessing
import os
import re
import shlex
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.learning_tasks import MINIGRID_TASKS, TASKS, Task
from bench.report import machine
from vecenv.config.settings import Config, configure, read_toml
from vecenv.machine import usable_cores
from vecenv.train.saving.folder import write_atomically

ENV_PACKAGES = ("gymnasium", "mujoco", "box2d", "ale-py", "minigrid", "popgym", "mpe2")
DOCS = Path(__file__).parent.parent / "docs"
_CURVE_POINTS = 60


@dataclass
class Outcome:
    score: float
    steps: int
    seconds: float
    curve: list[tuple[int, float]]  # the mean return of recent training episodes, by step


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
    agent = train(run_dir=folder, resume=resume, quiet=True, **asdict(config)).agent
    # Always on the Python env, whichever one it was trained on.
    score = evaluate(agent, episodes=task.episodes, native=False).mean_return
    log = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    returns = ((m["step"], m["recent_return"]) for m in log)
    curve = [(step, mean) for step, mean in returns if mean is not None]
    outcome = Outcome(score, log[-1]["step"], log[-1]["seconds"], curve)
    write_atomically(folder / "outcome.json", json.dumps(asdict(outcome)).encode())
    return outcome


def met(task: Task, outcomes: list[Outcome]) -> bool:
    scores = [outcome.score for outcome in outcomes]
    typical = statistics.fmean(scores) >= task.mean and statistics.median(scores) >= task.median
    return typical and all(task.each <= score < task.below for score in scores)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _flags(task: Task) -> str:
    words = ["--env", task.env]
    for name, value in task.settings.items():
        if name not in ("total_timesteps", "wrappers"):
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    scales = (f", rewards times {x['scale']:g}" for x in task.settings.get("wrappers", ()))
    return f"`{shlex.join(words)}`{''.join(scales)}"


def _row(task: Task, outcomes: list[Outcome], targets: bool) -> list[str]:
    bounds = {"mean": task.mean, "median": task.median, "each": task.each, "each below": task.below}
    target = ", ".join(f"{name} {_number(x)}" for name, x in bounds.items() if math.isfinite(x))
    steps = outcomes[0].steps
    return [
        _flags(task),
        f"{steps / 1e6:.2g}M" if steps >= 999_000 else f"{steps / 1e3:.0f}k",
        f"**{_number(statistics.fmean(outcome.score for outcome in outcomes))}**",
        ", ".join(_number(outcome.score) for outcome in outcomes),
        ", ".join(f"{outcome.seconds:,.0f}" for outcome in outcomes),
        *([target + ("" if met(task, outcomes) else " (missed)")] if targets else []),
        *task.published.values(),
    ]


def tables(results: dict[str, list[Outcome]], targets: bool) -> str:
    installed = {d.name.lower().replace("_", "-"): d for d in importlib.metadata.distributions()}
    versions = (f"{name} {installed[name].version}" for name in ENV_PACKAGES if name in installed)
    columns = ["run", "steps", "mean", "each seed", "seconds", *(["target"] if targets else [])]
    lines = [f"The envs are those of {', '.join(versions)}."]
    for sources in dict.fromkeys(tuple(TASKS[name].published) for name in results):
        names = [name for name in results if tuple(TASKS[name].published) == sources]
        heading = [*columns, *sources]
        rows = [heading, ["---"] * len(heading)]
        rows += [_row(TASKS[name], results[name], targets) for name in names]
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def draw(results: dict[str, list[Outcome]], path: Path) -> None:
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


def write(results: dict[str, list[Outcome]], data: Path, picture: Path) -> None:
    lines = (f'"{name}": {json.dumps(list(map(_saved, found)))}' for name, found in results.items())
    data.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draw(results, picture)


def publish(results: dict[str, list[Outcome]]) -> None:
    """The docs keep their results for the other tasks."""
    data, page = DOCS / "reference/learning.json", DOCS / "reference/learning.md"
    kept = json.loads(data.read_text()) if data.exists() else {}
    known = {name: [Outcome(**x) for x in found] for name, found in kept.items()} | results
    ordered = {name: known[name] for name in TASKS if name in known}
    write(ordered, data, DOCS / "images/learning.png")
    text = tables(ordered, targets=False)
    if missing := [f"`{name}`" for name in TASKS if name not in known]:
        text += f"\nNot measured: {', '.join(missing)}.\n"
    block = r"(?<=<!-- bench.learning -->\n).*(?=<!-- end -->)"
    page.write_text(re.sub(block, lambda _: text, page.read_text(), flags=re.DOTALL))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--minigrid", action="store_true", help="the tasks of --preset minigrid")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each task's own")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument(
        "--publish", action="store_true", help="put these tasks in docs/reference/learning.md"
    )
    args = parser.parse_args()
    if args.minigrid:
        args.tasks = list(MINIGRID_TASKS)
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
                print(f"{name}, seed {seed}: {_number(outcome.score)}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    results = {name: [outcomes[key] for key in runs if key[0] == name] for name in args.tasks}
    write(results, args.out / "learning.json", args.out / "learning.png")
    print(text := tables(results, targets=True))
    (args.out / "learning.md").write_text(f"{machine()}\n\n{text}")
    if args.publish:
        publish(results)
    raise SystemExit(not all(met(TASKS[name], found) for name, found in results.items()))


if __name__ == "__main__":
    main()
