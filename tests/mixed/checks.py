"""Compares what a run learnt from, logged and evaluated with its envs' ledgers."""

import math
from collections import Counter
from statistics import fmean, stdev

import minari
import pytest

from tests.mixed.envs import PLAYERS
from tests.mixed.ledger import step_id

BONUS_AT_MOST = 0.1  # with the sizes in the table; rewards differ by quarters
NEVER_AN_OUTLIER = 25  # a hundred of the smallest rewards; the critic may tame larger ones


def assert_close(found, expected, where):
    """Of two dicts, for the names that are expected. None is for a mean of nothing."""
    wrong = {
        name: f"{found.get(name)}, but the ledger says {value}"
        for name, value in expected.items()
        if found.get(name) != (None if value is None else pytest.approx(value, rel=1e-6, abs=1e-6))
    }
    assert not wrong, f"{where}: {wrong}"


def check_steps(draw, ranks, histories, lines, first_step):
    """Each step is learnt from once an epoch, with its own reward, or is in a logged count.

    There is a history for each of the `ranks`, and `lines` are those of this call of train.
    """
    moves = [move for history in histories for move in history.moves]
    assert len({move.id for move in moves}) == len(moves), "two envs played the same steps"
    learnt_in, passed_over = {}, 0
    for rank, history in zip(ranks, histories, strict=True):
        learnt_in |= (own := _learnt(draw, rank.learnt, history.moves))
        passed_over += _passed_over(history.moves, own)

    taken = Counter(move.update for move in moves)
    lost = Counter(move.lost_in for move in moves)
    learnt = Counter(learnt_in.values())
    step, waiting = first_step, 0
    for update, line in enumerate(lines):
        step += taken[update]
        waiting += taken[update] - learnt[update] - lost[update] - line["dropped_stale"]
        dropped = lost[update] + line["dropped_stale"]
        expected = {
            "step": step,
            "samples": learnt[update],
            "dropped_lost": lost[update],
            "waiting": waiting,
            "dropped_share": dropped / (dropped + learnt[update]),
            "ranks": draw.ranks,
        }
        assert_close(line, expected, f"update {line['update']}")
        # Each row has an open segment and may just have filled one. Each team awaits a batch.
        rows, teams = draw.envs * (draw.agents or 1), len(draw.teams or [""])
        assert 0 <= waiting <= draw.ranks * (2 * rows * draw.segment_length + teams * draw.samples)

    stale = sum(line["dropped_stale"] for line in lines)
    assert draw.is_pool or not stale, "steps were dropped as stale without a pool"
    assert passed_over <= stale, "steps never reached the loss, and no count in the log has them"


def _learnt(draw, learnt, moves):
    """The update that learnt from each step, by its id."""
    by_id, learnt_in = {move.id: move for move in moves}, {}
    for update, samples in learnt:
        size, rest = divmod(len(samples), draw.update_epochs)
        epochs = [sorted(samples[i * size : (i + 1) * size]) for i in range(draw.update_epochs)]
        assert not rest and all(epoch == epochs[0] for epoch in epochs), "the epochs differ"
        for sample in epochs[0]:
            assert sample.id in by_id, "the loss got a step that the learner never took"
            assert sample.id not in learnt_in, f"{by_id[sample.id]} reached the loss twice"
            learnt_in[sample.id] = update
            _check_sample(draw, sample, by_id[sample.id])
    return learnt_in


def _check_sample(draw, sample, move):
    assert move.closed and move.lost_in is None, f"{move} was learnt from without its result"
    clip = draw.reward_clip or math.inf
    reward = max(-clip, min(clip, move.reward))
    has_bonus = draw.exploration_bonus or draw.episodic_bonus
    assert abs(sample.reward - reward) <= (BONUS_AT_MOST if has_bonus else 1e-5), (sample, move)
    assert sample.done == move.done, (sample, move)
    if move.terminated and not has_bonus and abs(reward) <= NEVER_AN_OUTLIER:
        assert abs(sample.target - reward) <= 1e-2, (sample, move)


def _passed_over(moves, learnt_in):
    """How many steps were not learnt from, though a later one of the same agent was."""
    count, has_later = 0, set()
    for move in reversed(moves):
        if move.id in learnt_in:
            has_later.add((move.env, move.slot))
        elif move.lost_in is None:
            count += (move.env, move.slot) in has_later
    return count


def check_returns(draw, histories, lines, earlier=()):
    """The log's means are those of the ledgers' episodes, over the documented updates.

    Returns the games of each update so far, which are the `earlier` ones of a resumed run.
    """
    rows = draw.learning_rows * draw.ranks
    updates = list(earlier)
    for update, line in enumerate(lines):
        updates.append([x for history in histories for x in history.games if x.update == update])
        kept = _latest(updates, max(200, rows), steps=0)
        recent = _latest(kept, max(10, rows), line["step"] / 20)
        recent_games = [game for games in recent for game in games]
        infos = _info_means(draw, _episodes(kept)) | _info_means(draw, _episodes(recent))
        expected = {
            "episodes": len(_episodes(updates)),
            "episode_return": _mean(x.total for x in _episodes(kept)),
            "episode_length": _mean(x.length for x in _episodes(kept)),
            "recent_return": _mean(x.total for x in _episodes(recent)),
            **_info_metrics(draw, infos),
        }
        for team in draw.teams or ():
            means = (_mean(_team_returns(game.episodes, team)) for game in recent_games)
            expected[f"return/{team}"] = _mean(mean for mean in means if mean is not None)
        assert_close(line, expected, f"update {line['update']}")
    return updates


def _latest(updates, episodes, steps):
    """The fewest latest updates that hold that many episodes and steps, or all of them."""
    for start in reversed(range(len(updates))):
        held = _episodes(updates[start:])
        if len(held) >= episodes and sum(episode.length for episode in held) >= steps:
            return updates[start:]
    return updates


def _episodes(updates):
    return [episode for games in updates for game in games for episode in game.episodes]


def _mean(values):
    values = list(values)
    return fmean(values) if values else None


def _team_returns(episodes, team):
    return [episode.total for episode in episodes if PLAYERS[episode.slot].startswith(team)]


def _info_means(draw, episodes):
    keys = {key for episode in episodes for key in episode.infos}
    means = {
        key: fmean(episode.infos[key] for episode in episodes if key in episode.infos)
        for key in keys & {"is_success", *(draw.log_infos or ())}
    }
    if draw.wrappers and episodes:  # RecordEpisodeStatistics puts the return in the info
        means["episode.r"] = fmean(episode.total for episode in episodes)
    return means


def _info_metrics(draw, means):
    asked = {f"info/{key}": means.get(key) for key in draw.log_infos or ()}
    return asked | {"success_rate": means.get("is_success"), "score": means.get("episode.r")}


def evaluated(draw, plays, histories, episodes):
    """The fields of the Evaluation that these ledgers imply. Self-play has one for each seat."""
    counted = []
    for seat, (play, history) in enumerate(zip(plays, histories, strict=True)):
        slots = [seat] if draw.self_play else range(play.agents_per_env)
        counted += _first_episodes(draw, play, history, math.ceil(episodes / len(plays)), slots)
    returns = [episode.total for episode in counted]
    return {
        "episodes": len(counted),
        "mean_return": fmean(returns),
        "std_return": stdev(returns) if len(returns) > 1 else 0.0,
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": fmean(episode.length for episode in counted),
        "infos": _info_means(draw, counted),
        "teams": {team: fmean(_team_returns(counted, team)) for team in draw.teams or ()},
    }


def _first_episodes(draw, play, history, episodes, slots):
    """Each env's, or each row's, share is fixed beforehand. A game counts whole."""
    rounds = math.ceil(episodes / len(slots))  # in each of which every agent plays once
    left = {}
    for env in range(play.num_envs):
        for slot in slots:
            if draw.kind == "vector":
                row, rows = env * play.agents_per_env + slot, play.num_envs * play.agents_per_env
                left[env, slot] = len(range(row, episodes, rows))
            else:
                left[env, slot] = len(range(env, rounds, play.num_envs))
    counted = []
    for game in history.games:
        for episode in game.episodes:
            if left.get((game.env, episode.slot)):
                left[game.env, episode.slot] -= 1
                counted.append(episode)
    assert not any(left.values()), "the evaluation stopped before every env had played its share"
    return counted


def check_logged_evaluation(draw, expected, line):
    metrics = {
        "eval_return": expected["mean_return"],
        **{f"eval_return/{team}": mean for team, mean in expected["teams"].items()},
        **{f"eval_{name}": x for name, x in _info_metrics(draw, expected["infos"]).items()},
    }
    assert_close(line, metrics, f"update {line['update']}")


def check_dataset(draw, history, folder, episodes):
    """Minari reads back whole episodes of the ledger, with each step's own reward."""
    moves = {move.id: move for move in history.moves}
    played = {x.last_move.id: x for game in history.games for x in game.episodes if x.last_move}
    dataset = minari.MinariDataset(f"{folder}/data")
    assert len(dataset) >= episodes if draw.is_game else len(dataset) == episodes
    for episode in dataset:
        obs = episode.observations
        steps = [moves[step_id(x)] for x in (obs["a"] if isinstance(obs, dict) else obs)[:-1]]
        assert episode.rewards.tolist() == pytest.approx([step.reward for step in steps])
        assert (episode.terminations | episode.truncations).tolist() == [x.done for x in steps]
        assert episode.terminations[-1] == steps[-1].terminated
        assert steps[-1].id not in played or played[steps[-1].id].length == len(steps)
        assert not draw.teams or PLAYERS[steps[0].slot].startswith(draw.teams[0])
