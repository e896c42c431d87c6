"""What a run shows: a live panel on a terminal, plain lines elsewhere."""

import datetime
import math
import shlex
import sys
import time
from collections import deque
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vecenv.config.names import NETWORK_PARTS, PARTS, is_unnamed
from vecenv.config.settings import Config
from vecenv.errors import printable
from vecenv.train.metrics.names import BOOKKEEPING, METRICS, Metrics
from vecenv.train.run.callbacks import Run, state_of
from vecenv.train.saving.history import number

_PHASES = {"envs": "env_seconds", "acting": "act_seconds", "learning": "learn_seconds"}
_NOT_SHOWN = METRICS | BOOKKEEPING


class Display:
    """Shows nothing; the others build on it."""

    def say(self, line: str) -> None:
        """Print a line before the run starts, as cloning does."""

    def start(self, summary: list[str]) -> None: ...

    def show(self, run: Run) -> None: ...

    def finish(self, folder: Path, complete: bool, learning_rows: int) -> None: ...

    def finish_at_once(self, folder: Path, step: int) -> None:
        """For a resumed run that has nothing left to train."""

    def stop(self) -> None: ...


class PlainDisplay(Display):
    interval = 5.0

    def __init__(self, config: Config, can_film: bool) -> None:
        self.config, self.can_film = config, can_film
        self.optional_metrics: Metrics = {}  # the latest of each that only some runs log
        self.recent: deque[Metrics] = deque(maxlen=20)
        self.step = 0
        self.best_name: str | None = None
        self.drawn_at = -self.interval
        self.stale = False  # whether an update has not been drawn

    def say(self, line: str) -> None:
        print(line, flush=True)

    def start(self, summary: list[str]) -> None:
        print(*summary, sep="\n", flush=True)

    def show(self, run: Run) -> None:
        self.step, self.best_name = run.step, state_of(run).best_name
        self.recent.append(metrics := run.metrics)
        if not _NOT_SHOWN.issuperset(metrics):
            self.optional_metrics |= {name: metrics[name] for name in metrics if _is_shown(name)}
        self.stale = time.monotonic() - self.drawn_at < self.interval
        if not self.stale:
            self.drawn_at = time.monotonic()
            self.draw(self.figures())

    def figures(self) -> dict[str, str]:
        """The latest figures as text. Rates are means over the last few updates.

        A callback may have replaced or removed any metric, so none is taken to be a number.
        """
        latest = self.recent[-1]
        spent = {name: sum(_amount(m, key) for m in self.recent) for name, key in _PHASES.items()}
        seconds = sum(spent.values()) or math.inf
        phases = _PHASES.values()
        steps = sum(_amount(m, "sps") * _amount(m, key) for m in self.recent for key in phases)
        rate = steps / seconds
        left = max(0, self.config.total_timesteps - self.step) / max(1e-3, rate)
        return {
            "step": f"{self.step:,}/{self.config.total_timesteps:,}",
            "left": str(datetime.timedelta(seconds=round(min(left, 1e9)))),
            "steps/s": f"{rate:,.0f}",
            "return": _figure(latest, "recent_return", ".3f"),
            "policy loss": _figure(latest, "policy_loss", ".4f"),
            "value loss": _figure(latest, "value_loss", ".4f"),
            "entropy": _figure(latest, "entropy", ".3f"),
            "KL": _figure(latest, "approx_kl", ".4f"),
            **{name: f"{value / seconds:.0%}" for name, value in spent.items()},
        } | self.optional_figures()

    def optional_figures(self) -> dict[str, str]:
        values = {
            printable(name): number(self.optional_metrics, name) for name in self.optional_metrics
        }
        return {name: f"{value:.4g}" for name, value in values.items() if value is not None}

    def draw(self, figures: dict[str, str]) -> None:
        print("  ".join(f"{name} {value}" for name, value in figures.items()), flush=True)

    def finish(self, folder: Path, complete: bool, learning_rows: int) -> None:
        if self.stale:
            self.draw(self.figures())
        self.stop()
        outcome = "Finished" if complete else "Stopped"
        if self.recent and (mean := number(self.recent[-1], "recent_return")) is not None:
            outcome += f" with a mean return of {mean:.3f}"
        if (rate := number(self.optional_metrics, "success_rate")) is not None:
            outcome += f" and a success rate of {rate:.2f}"
        print(f"{outcome}. The run is in {folder}")
        episodes = number(self.recent[-1], "episodes") if self.recent else None
        if episodes and episodes < learning_rows:
            print("  Some agents have yet to end an episode, so that mean is of the shortest ones.")
        resume, evaluate = self._commands(folder)
        if not complete:
            print(f"  continue it:  {resume}")
        print(f"  evaluate it:  {evaluate}")
        if self.best_name:
            print(f"  its best:     {folder / self.best_name}")
        if self.config.total_timesteps:
            print(f"  see it learn: {folder / 'curve.png'}", flush=True)

    def finish_at_once(self, folder: Path, step: int) -> None:
        if step < self.config.total_timesteps:
            print(f"{folder} has reached its target_return, so nothing was trained", flush=True)
            return
        print(
            f"{folder} is at step {step:,} of {self.config.total_timesteps:,}, so nothing was "
            "trained or changed. To go on, raise --total-timesteps",
            flush=True,
        )

    def _commands(self, folder: Path) -> tuple[str, str]:
        """How to resume and to evaluate: in Python, if the command line cannot rebuild the run."""
        unnamed = [name for name in ("env", *PARTS) if is_unnamed(getattr(self.config, name))]
        if unnamed:

            def passing(*names: str) -> str:
                return "".join(f", {name}=..." for name in names if name in unnamed)

            where = repr(str(folder))
            return (
                f"train(run_dir={where}, resume=True{passing(*unnamed)})",
                f"evaluate(load_agent({where}{passing(*NETWORK_PARTS)}){passing('env')})",
            )
        script = Path(sys.argv[0])
        program = f"python {shlex.quote(str(script))}" if script.name == "demo.py" else "vecenv"
        if script.parts[-2:] == ("vecenv", "__main__.py"):
            program = "python -m vecenv"
        where = shlex.quote(str(folder))
        gif = " --gif agent.gif" if self.can_film else ""
        return f"{program} --resume {where}", f"{program} --mode eval --checkpoint {where}{gif}"


class LiveDisplay(PlainDisplay):
    interval = 0.25

    def __init__(self, config: Config, can_film: bool) -> None:
        super().__init__(config, can_film)
        # Drawn from the training thread: a thread of its own would compete for the GIL.
        self.live = Live(console=Console(), auto_refresh=False)

    def start(self, summary: list[str]) -> None:
        super().start(summary)
        self.live.start()

    def draw(self, figures: dict[str, str]) -> None:
        columns = {
            "Progress": ("step", "left", "steps/s", "return"),
            "Losses": ("policy loss", "value loss", "entropy", "KL"),
            "Time": tuple(_PHASES),
        }
        tables = Table.grid(expand=True, padding=(0, 3))
        tables.add_row(*(_table(title, names, figures) for title, names in columns.items()))
        bar = ProgressBar(total=self.config.total_timesteps, completed=self.step)
        others = Text("   ".join(f"{k} {v}" for k, v in self.optional_figures().items()))
        parts: list[RenderableType] = [bar, Text(), tables, *([Text(), others] if others else [])]
        panel = Panel(Group(*parts), title=Text(self.config.env), width=78)
        self.live.update(panel, refresh=True)

    def stop(self) -> None:
        self.live.stop()


def _amount(metrics: Metrics, name: str) -> float:
    value = number(metrics, name)
    return value if value is not None and 0 < value < math.inf else 0.0


def _figure(metrics: Metrics, name: str, form: str) -> str:
    if (value := number(metrics, name)) is not None:
        return format(value, form)
    return "none yet" if metrics.get(name) is None else printable(metrics[name])


def _is_shown(name: str) -> bool:
    """Beside the usual figures. A team's own loss terms are only logged."""
    return str(name).partition("/")[0] not in _NOT_SHOWN


def _table(title: str, names: tuple[str, ...], figures: dict[str, str]) -> Table:
    table = Table(title, "", box=None, pad_edge=False, header_style="bold cyan")
    table.columns[1].justify = "right"
    for name in names:
        table.add_row(name, Text(figures[name]))
    return table


def choose_display(config: Config, can_film: bool) -> Display:
    """`can_film` says that the env can draw itself."""
    kind = LiveDisplay if sys.stdout and sys.stdout.isatty() else PlainDisplay
    return kind(config, can_film)
