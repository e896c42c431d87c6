"""What a benchmark found: its scores and its targets, as JSON, as tables and as a chart."""

import importlib.metadata
import json
import math
import platform
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bench.arena import Score
from bench.contenders import ENVPOOL, LIMIT, OURS
from vecenv.machine import usable_cores

_PACKAGES = (
    *("numpy", "torch", "gymnasium", "minigrid", "stable-baselines3", "sb3-contrib"),
    *("pufferlib", "envpool", "supersuit", "ray"),
)


def machine() -> str:
    """The hardware and versions to print beside a figure."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    installed = {
        d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    cpu = next(names, platform.machine())
    return f"{cpu}, {usable_cores()} cores, Python {platform.python_version()}, {versions}"


def best(scores: list[Score], *families: str) -> Score:
    """Among the settings that ran longest: a median of a few early runs may be luck."""
    chosen = (score for score in scores if score.family in families)
    return max(chosen, key=lambda score: (len(score.rates), score.median))


def default(scores: list[Score], family: str) -> Score | None:
    """That engine's score with its default settings, if it ran with them."""
    return next((s for s in scores if s.family == family and s.is_default), None)


def ratio(score: Score, other: Score) -> float:
    """The median of each round's ratio: runs of one round share the machine's mood."""
    return statistics.median(a / b for a, b in zip(score.rates, other.rates, strict=False))


def best_peer(scores: list[Score]) -> Score:
    """The one that we lead by least, which on a noisy machine may not have the highest median.

    EnvPool is left out, as it steps a C++ version of its own.
    """
    ours, families = best(scores, OURS), {score.family for score in scores}
    peers = (best(scores, family) for family in sorted(families - {OURS, LIMIT, ENVPOOL}))
    return min(peers, key=lambda peer: ratio(ours, peer))


@dataclass
class Target:
    name: str
    measured: float
    at_least: float = 0.0
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return self.at_least <= self.measured <= (self.at_most or math.inf)

    def __str__(self) -> str:
        aim = f"at most {self.at_most:g}" if self.at_most else f"at least {self.at_least:g}"
        return f"| {self.name} | {aim} | {self.measured:.2f}{'' if self.met else ' (missed)'} |"


@dataclass
class Report:
    throughput: dict[str, list[Score]] = field(default_factory=dict)
    others: dict[str, list[Score]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def add(self, title: str, scores: list[Score], *, chart: bool = False) -> list[Score]:
        results = self.throughput if chart else self.others
        if title in results:
            raise ValueError(f"the report already has results called {title!r}")
        results[title] = scores
        print(f"\n{title}")
        for score in scores:
            memory = f"  {score.memory_mb:,.0f} MB" if score.memory_mb else ""
            print(f"  {score.family:<10}{score.setting:<50}{score!s:>38}{memory}", flush=True)
        return scores

    def aim(self, name: str, measured: float, **bounds: float) -> None:
        self.targets.append(Target(name, measured, **bounds))
        print(f"  {self.targets[-1]}", flush=True)

    def tables(self) -> str:
        lines = [
            "Steps a second: the median, and the range.",
            "",
            "| workload | engine | with its defaults | at its best | that setting |",
            "| --- | --- | --- | --- | --- |",
        ]
        for title, scores in self.throughput.items():
            for place, family in enumerate(dict.fromkeys(score.family for score in scores)):
                cells = ["" if place else title, family, default(scores, family) or "", "", ""]
                if not all(score.is_default for score in scores):
                    top = best(scores, family)
                    cells[-2:] = top, top.setting
                lines.append(f"| {' | '.join(map(str, cells))} |")
        lines += [
            "",
            "| ratio | target | measured |",
            "| --- | --- | --- |",
            *map(str, self.targets),
        ]
        return "\n".join(lines) + "\n"

    def finish(self, folder: Path, name: str, *, chart: bool = True) -> None:
        """Write the results, and exit with 1 if a target was missed."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(
            json.dumps({"machine": machine(), **asdict(self)}, indent=1)
        )
        (folder / f"{name}.md").write_text(f"{machine()}\n\n{self.tables()}")
        if chart and self.throughput:
            self._draw(folder / f"{name}.png")
        missed = [target.name for target in self.targets if not target.met]
        print(f"\nWrote {folder / name}.*" + "".join(f"\nMissed: {name}" for name in missed))
        raise SystemExit(bool(missed))

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        colours = {
            OURS: "#1f6feb",
            "Gymnasium": "#e08a1e",
            "SB3": "#8a8f98",
            "PufferLib": "#2f9e66",
        }
        colours["SuperSuit"] = "#b07cc6"
        figure = Figure(figsize=(10, 3.4), dpi=100, layout="constrained")
        axes, bars = figure.subplots(), {}
        for place, scores in enumerate(self.throughput.values()):
            families = [name for name in colours if any(s.family == name for s in scores)]
            for slot, family in enumerate(families):
                height = ratio(best(scores, family), best_peer(scores))
                x = place + 0.21 * (slot - (len(families) - 1) / 2)
                bars[family] = axes.bar(x, height, 0.2, color=colours[family])
                if family == OURS:
                    axes.bar_label(bars[family], fmt="%.1fx")
        axes.set_xticks(range(len(self.throughput)), self.throughput, parse_math=False)
        axes.set(ylabel="steps/s over the best peer's", ymargin=0.1)
        axes.set_title(f"The same Python envs on {machine().split(', Python')[0]}", fontsize=10)
        axes.legend(bars.values(), bars, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path)
