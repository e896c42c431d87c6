"""The training loop: collect, update, and report, until the run is over."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from vecenv.config.settings import Config
from vecenv.train.collect.collector import Collector
from vecenv.train.metrics.infos import as_metrics
from vecenv.train.metrics.names import Metrics, SampleCounts
from vecenv.train.metrics.progress import Progress
from vecenv.train.run.trainer import PolicyTrainer


def count_learning_rows(trainers: Sequence[PolicyTrainer]) -> int:
    """The first episodes to end are the shortest, so a mean needs at least this many."""
    return sum(trainer.learning_rows for trainer in trainers)


def updates(
    config: Config,
    collector: Collector,
    trainers: Sequence[PolicyTrainer],
    progress: Progress,
    before_update: Callable[[list[SampleCounts]], list[SampleCounts]],
) -> Iterator[Metrics]:
    """Train until `total_timesteps`, and yield the metrics of each update.

    `before_update` gets this rank's counts of samples, and returns every rank's. Once it has run,
    `progress` is that of all the ranks.
    """
    ranks = trainers[0].ranks
    learning_rows = count_learning_rows(trainers)
    started = time.perf_counter()
    while progress.step < config.total_timesteps:
        first_step = progress.step
        done = first_step / config.total_timesteps
        learning_rate = config.learning_rate * (1 - done if config.anneal_lr else 1)

        collecting = time.perf_counter()
        ready = collector.collect()
        if len(trainers) > 1:  # a team learns if it has a batch on any rank
            ready = [any(by_rank) for by_rank in zip(*ranks.gather(ready), strict=True)]
        batches = {x: x.take_batch(done) for x, has in zip(trainers, ready, strict=True) if has}
        collected = time.perf_counter()

        counts = before_update([x.finish_collecting(batches.get(x)) for x in trainers])
        loss_terms = {x: x.update(segments, learning_rate) for x, segments in batches.items()}
        ended = time.perf_counter()

        progress.finish_update(learning_rows)
        progress.seconds += ended - started
        yield {
            "update": progress.update,
            "step": progress.step,
            "seconds": progress.seconds,
            "sps": (progress.step - first_step) / (ended - started),
            "episodes": progress.episodes,
            "episode_return": progress.episode_return,
            "recent_return": progress.recent_return,
            "episode_length": progress.episode_length,
            **as_metrics(progress.recent_infos, config.log_infos),
            **{f"return/{team}": progress.team_return(team) for team in config.teams},
            **_sample_metrics(counts),
            "ranks": ranks.count,
            "learning_agents": learning_rows,
            **_loss_metrics(loss_terms),
            "learning_rate": learning_rate,
            "lag": max(x.storage.lag(segments) for x, segments in batches.items()),
            "env_seconds": collector.env_seconds,
            "act_seconds": collected - collecting - collector.env_seconds,
            "learn_seconds": ended - collected,
        }
        started = ended


def _sample_metrics(counts: Sequence[SampleCounts]) -> Metrics:
    total = counts[0]
    if len(counts) > 1:
        total = SampleCounts._make(sum(column) for column in zip(*counts, strict=True))
    dropped = total.dropped_stale + total.dropped_lost
    return total._asdict() | {"dropped_share": dropped / (dropped + total.samples)}


def _loss_metrics(terms: Mapping[PolicyTrainer, Mapping[str, float]]) -> dict[str, float]:
    """Each term's mean over the policies that were updated, and each team's own as TERM/TEAM."""
    metrics: dict[str, float] = {}
    for own in terms.values():
        for name, value in own.items():
            metrics[name] = metrics.get(name, 0) + value / sum(name in x for x in terms.values())
    for trainer, own in terms.items():
        if trainer.team:
            metrics |= {f"{name}/{trainer.team.name}": value for name, value in own.items()}
    return metrics
