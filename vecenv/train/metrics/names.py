"""The metrics that every run logs after each update."""

from typing import Any, NamedTuple

from vecenv.train.model.network import LOSS_TERMS

Metrics = dict[str, Any]


class SampleCounts(NamedTuple):
    """What has become of the steps that were taken. Each is a metric of that name."""

    samples: int  # that this update learns from
    dropped_stale: int  # since the last update, for being older than max_lag
    dropped_lost: int  # since the last update, because a worker's restart lost their result
    waiting: int  # for a later update


METRICS = frozenset(
    {"update", "step", "seconds", "sps", "env_seconds", "act_seconds", "learn_seconds"}
    | {"episodes", "episode_return", "recent_return", "episode_length"}
    | {*LOSS_TERMS, "explained_variance", "learning_rate", "lag"}
)
# These came after release 2, so a user's own metric may have such a name, and then replaces ours.
BOOKKEEPING = frozenset(
    {*SampleCounts._fields, "dropped_share", "ranks", "learning_agents", "learning_rate_scale"}
)
