"""Brings the contents of an older checkpoint to the present format, one format at a time."""

from typing import Any

import torch

from vecenv.config.saved import completed
from vecenv.train.metrics.progress import Progress


def _from_format_1(contents: dict[str, Any]) -> None:
    """Format 1 named no architecture, and kept the normalisers apart from the weights."""
    contents["architecture"] = "residual-lstm"
    weights = contents["weights"]
    for name in [name for name in weights if name.startswith("lstm.")]:
        weights["core." + name.removeprefix("lstm.")] = weights.pop(name)
    for index, moments in enumerate(contents.pop("normalisers").values()):
        weights[f"normalizers.{index}._extra_state"] = moments
    del contents["training"]["progress"]["env_seconds"]


def _from_format_2(contents: dict[str, Any]) -> None:
    """Format 2 knew only the padded spaces, and its agents learnt to act within those."""
    contents.update(slots=[], joint_bounds=True)


def _from_format_3(contents: dict[str, Any]) -> None:
    """Format 3 did not measure the rewards, or record whether its env gave action masks."""
    contents["has_masks"] = None
    contents["weights"]["critic.reward_moments"] = torch.zeros(2, dtype=torch.float64)


def _from_format_4(contents: dict[str, Any]) -> None:
    """Format 4 had no origin, never forgot a reward, and kept its last episodes one by one."""
    config, training = contents["config"], contents.get("training") or {}
    policies = list(contents["teams"].values()) if config.get("teams") else [contents]
    for policy in policies:
        policy.update(origin=[config["seed"], 4, 4], masks_only_pad=True)
    for weights in [*(x["weights"] for x in policies), *training.get("snapshots", ())]:
        number, squares = weights.pop("critic.reward_moments").tolist()
        if not number and completed(config)["min_return_std"] and weights["critic.moments"][0]:
            # Such a run did not measure its rewards. Its returns' spread is the nearest there is.
            number, squares = 1, weights["critic.std"].item() ** 2
        typical = (squares / number) ** 0.5 if number else 0.0
        scale = [number, squares, typical, typical]
        weights["critic.rewards._extra_state"] = torch.tensor(scale, dtype=torch.float64)
    if "returns" in (progress := training.get("progress") or {}):
        _sum_episodes(progress)


def _from_format_5(contents: dict[str, Any]) -> None:
    """Format 5 lacked the setting whole_segments."""
    contents["config"] = completed(contents["config"])


def _from_format_6(contents: dict[str, Any]) -> None:
    """Format 6 had no snapshot of the envs. A run resumes without one, with new episodes."""


def _from_format_7(contents: dict[str, Any]) -> None:
    """Format 7 lacked feed and convolve_boards. Loading adds any setting that a file lacks."""


def _from_format_8(contents: dict[str, Any]) -> None:
    """Format 8 had no central critic, and lacked the settings of format 9."""
    for policy in contents["teams"].values() if contents["config"].get("teams") else [contents]:
        policy["central"] = {}


def _from_format_9(contents: dict[str, Any]) -> None:
    """Format 9 lacked condition_on_text."""


def _sum_episodes(progress: dict[str, Any]) -> None:
    """Each of format 4's games, or lone episodes, becomes an update of its own."""
    returns, lengths = progress.pop("returns"), progress.pop("lengths")
    history, start = [], 0
    for size in progress.pop("games", None) or [1] * len(returns):
        own = slice(start, start := start + size)
        history.append({"return": (size, sum(returns[own])), "length": (size, sum(lengths[own]))})
    for prefix, old_name in (("info", "infos"), ("team", "teams")):
        for key, values in progress.pop(old_name, {}).items():
            for sums, value in zip(reversed(history), reversed(values), strict=False):
                sums[f"{prefix}/{key}"] = (1, value)
    recent = Progress(step=progress["step"], history=history).count_recent_updates(rows=0)
    progress.update(env_seeds=0, ended={}, history=history, recent_updates=recent)


# Each changes the contents of a checkpoint of this format into those of the next.
MIGRATIONS = {
    1: _from_format_1,
    2: _from_format_2,
    3: _from_format_3,
    4: _from_format_4,
    5: _from_format_5,
    6: _from_format_6,
    7: _from_format_7,
    8: _from_format_8,
    9: _from_format_9,
}
