"""The conditions of a run: all that its folder says of what it learnt from, except its seed."""

import itertools
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vecenv.config.files import read_toml
from vecenv.config.names import PARTS, is_unnamed
from vecenv.config.settings import Config, configure
from vecenv.train.saving.history import UNKNOWN, Event, as_text, number, read_events, write_events

Log = Sequence[dict[str, Any]]

# These change what a run records, but not what it learns.
_ONLY_RECORDING = ("checkpoint_seconds", "tensorboard", "wandb", "log_infos", "search")
# How `name_of` names a class or function at the top level of a script or a notebook, or a class
# inside such a class. Unlike a lambda, a closure or an instance, it has no arguments of its own.
_IN_A_SCRIPT = re.compile(r"<\w+(\.[A-Z]\w*)* in (.+\.py|__main__|<stdin>)>")
# Where agents come and go, two seeds' updates differ in size, but by less than this ratio.
_MOST_SIZE_RATIO = 1.4
_NAMED = ("env", "eval_env", *PARTS)  # the settings that save only the name of an object


@dataclass(frozen=True)
class Conditions:
    seed: int
    known: dict[str, str]  # the settings, and what else shaped the run
    doubts: list[str]  # why a run with the same `known` may yet be another experiment
    ranks_were_logged: bool
    update_size: float  # the typical number of steps in an update, which grows with the ranks
    updates_are_equal: bool
    call: str | None  # the token of `note_one_call`

    @property
    def env(self) -> str:
        return self.known["env"]

    def may_have_other_ranks(self, other: "Conditions") -> bool:
        """Release 2 did not log the number of ranks, so only the updates' size can show it."""
        if self.ranks_were_logged and other.ranks_were_logged:
            return False
        small, large = sorted((self.update_size, other.update_size))
        exact = self.updates_are_equal and other.updates_are_equal
        return large > small * (1 if exact else _MOST_SIZE_RATIO)


def read_conditions(folder: Path, log: Log, metric: str) -> Conditions:
    config = configure(read_toml(folder / "config.toml"))
    ignored = {*_ONLY_RECORDING}
    if config.target_return is None and not metric.startswith("eval_"):
        ignored |= {"eval_every", "eval_episodes", "eval_env"}
    known = _settings_as_text(config, ignored)
    names = [(name, getattr(config, name)) for name in _NAMED if name not in ignored]
    doubts, call = [], None

    for event in read_events(folder):
        if event.kind == "resume":
            if event.value == UNKNOWN:
                doubts.append(_branched(event.step))
            elif event.name not in ignored and _matters(event.name, config):
                known[f"{event.name} until step {event.step:,}"] = event.value
                if event.name in _NAMED:
                    names.append((event.name, event.value))
        elif event.kind == "demos":  # the data, by whatever path it was named
            known["demos"] = event.value
        elif event.kind == "seeds":
            call = event.value
        else:
            known[f"{event.kind} {event.name}"] = event.value
    if call is None:
        doubts += [_unnamed(setting, name) for setting, name in names if _is_ambiguous(name)]

    if log[0].get("update", 1) != 1:
        doubts.append(_branched(log[0]["step"]))
    # Older logs lack the number of ranks, and a callback may have logged something else as that.
    logged = [line for line in log if type(line.get("ranks")) is int]
    known["ranks"] = _ranks(logged)
    known |= _earlier_schedule(config, [line for line in log if "ranks" not in line])
    steps = [0, *(line["step"] for line in log)]
    sizes = [after - before for before, after in itertools.pairwise(steps)]
    return Conditions(
        seed=config.seed,
        known=known,
        doubts=doubts,
        ranks_were_logged=len(logged) == len(log),
        update_size=statistics.median(sizes[:10]),  # before learning changes how long agents live
        updates_are_equal=len(sizes) > 1 and len(set(sizes)) == 1,
        call=call,
    )


def note_one_call(folder: Path, token: str) -> None:
    """Runs with the same token got the same objects, even where those are lambdas or instances."""
    config = configure(read_toml(folder / "config.toml"))
    if any(_is_ambiguous(getattr(config, name)) for name in _NAMED):
        others = [event for event in read_events(folder) if event.kind != "seeds"]
        write_events(folder, [*others, Event(0, "seeds", "call", token)])


def _settings_as_text(config: Config, ignored: set[str]) -> dict[str, str]:
    """A setting that has no effect in this config gets a fixed value, so it splits no group."""
    known = {k: as_text(v) for k, v in asdict(config).items() if k not in ("seed", *ignored)}
    if not config.has_own_core and not config.lstm_layers:
        known["core"] = "none"
    if config.needs_whole_segments:
        known["whole_segments"] = as_text(False)
    del known["convolve_boards"]  # where it changed the network, an event says so
    return known


def _matters(setting: str, config: Config) -> bool:
    """Whether changing it at a resume makes a run differ from one that had it from the start."""
    if setting == "total_timesteps":  # only schedules depend on it
        return bool(config.anneal_lr or config.exploration_bonus or config.episodic_bonus)
    return setting != "convolve_boards"


def _is_ambiguous(name: str | None) -> bool:
    return name is not None and is_unnamed(name) and not _IN_A_SCRIPT.fullmatch(name)


def _unnamed(setting: str, name: str) -> str:
    remedy = ", with its arguments in env_kwargs" if setting == "env" else ""
    return (
        f"their {setting} is saved only as {name}, which may be another in each. Pass a class or "
        f"function from the top level of a module or script{remedy}"
    )


def _branched(step: int) -> str:
    return (
        f"the settings before step {step:,} are not known, as a run was resumed from a copy of a "
        "checkpoint. Copy the run's whole folder instead"
    )


def _ranks(log: Log) -> str:
    """Such as "2", or "1 until step 640, then 2"."""
    changes = [
        f"{before['ranks']} until step {before['step']:,}, then "
        for before, after in itertools.pairwise(log)
        if before["ranks"] != after["ranks"]
    ]
    return "".join(changes) + str(log[-1]["ranks"] if log else 1)


def _earlier_schedule(config: Config, log: Log) -> dict[str, str]:
    """Earlier releases did not record a change at a resume, but the learning rate may show one."""
    first_rate, last_update, first_step = None, None, 0
    for line in log:
        done = first_step / config.total_timesteps if config.anneal_lr else 0
        rate, first_step = number(line, "learning_rate"), line["step"]
        first_rate = rate if first_rate is None else first_rate
        if rate is not None and not math.isclose(rate, config.learning_rate * (1 - done)):
            last_update = line.get("update")
    if last_update is None:
        return {}
    return {f"learning_rate until update {last_update}": f"{first_rate:g} on another schedule"}
