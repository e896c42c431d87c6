"""The table that each draw is made from, and the draws that CI runs.

To add a setting, add a row to TABLE under its name in Config. To add a kind of env, write it in
envs.py and add it to KINDS. CI's draws are chosen from the table, so they follow by themselves.
"""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from tests.mixed import envs, jit_envs
from tests.mixed.spaces import ACTIONS, DICTS, IMAGES, VARIABLE
from vecenv.config.names import BUILT_IN_CORES
from vecenv.config.settings import Config
from vecenv.rows.spec import EnvKind

EXEMPT_SETTINGS = {
    "preset": "It wraps a family's own envs, which keep no ledger, and sets what is drawn here.",
    "search": "Only a sweep reads it, and each trial is a run with other settings.",
    "wandb": "It may start only inside tests/loopback.py, and it only copies the log.",
}
EXEMPT_ENV_KINDS = {}


class Kind(NamedTuple):
    weight: float
    env_kind: EnvKind
    env: Callable[["Draw"], Any]  # the argument of train


def _named(name, module=envs):
    return lambda d: f"{module.__name__}:{name}"


def _unlike_names(d):
    return [f"{envs.__name__}:{('Single', 'generous')[i % 2]}" for i in range(d.envs)]


def _unlike_factories(d):
    return [functools.partial(envs.Single, wage=i % 7) for i in range(d.envs)]


def _port(d):
    return "Pendulum-v1" if d.actions == "box" else "CartPole-v1"


KINDS = {
    "gymnasium": Kind(3, EnvKind.SIMULTANEOUS, _named("Single")),
    "list_of_names": Kind(1, EnvKind.SIMULTANEOUS, _unlike_names),
    "list_of_factories": Kind(1, EnvKind.SIMULTANEOUS, _unlike_factories),
    "vector": Kind(2, EnvKind.VECTOR, _named("Vector")),
    "batched": Kind(2, EnvKind.SIMULTANEOUS, _named("Batched")),
    "parallel": Kind(4, EnvKind.SIMULTANEOUS, _named("Parallel")),
    "turn_based": Kind(5, EnvKind.TURN_BASED, _named("TurnBased")),
    "native": Kind(1, EnvKind.SIMULTANEOUS, _port),
    "jit": Kind(0.5, EnvKind.SIMULTANEOUS, _named("Single", jit_envs)),
    "jit_parallel": Kind(1, EnvKind.SIMULTANEOUS, _named("Parallel", jit_envs)),
    "jit_turn_based": Kind(1, EnvKind.TURN_BASED, _named("TurnBased", jit_envs)),
}
CROWD = 216  # rows, which is more than the 200 episodes of episode_return
CRASH_STEP = 6  # of env 0, where the draw allows a restart


@dataclass(frozen=True)
class Row:
    """`values` maps each value to its weight, or lists values that are equally likely.

    The row is drawn only `when` it applies, and only among the values that it `allows`. Both may
    read the rows above. For a row of Config, `setting` turns the draw into what train is given.
    """

    values: dict | list
    when: Callable[["Draw"], Any] = lambda d: True
    allows: Callable[["Draw", Any], Any] = lambda d, value: True
    setting: Callable[["Draw"], Any] | None = None


def follows(setting):
    """A row that is not drawn, as the other rows decide it."""
    return Row(["follows"], setting=setting)


def chance(probability):
    return {False: 1 - probability, True: probability}


def _observations_fit(d, observations):
    if d.is_compiled or d.crowd:
        return observations == "vector"
    if observations in (*IMAGES, *VARIABLE) and d.long_games:
        return False  # too slow
    return d.kind not in ("vector", "batched") or observations not in ("text", *VARIABLE)


def _actions_fit(d, actions):
    return not d.is_compiled or actions == "discrete" or (actions == "box" and not d.is_jit)


def _masks_fit(d, masks):
    if masks == "observation":
        return d.observations in DICTS and d.kind != "batched"
    return {None: True, "info": d.kind != "batched", "method": not d.is_game}[masks]


def _updates_fit(d, updates):
    """The longest runs are for a rare mover, whose segment takes many updates to fill."""
    if d.crowd or d.observations in IMAGES:
        return updates == 2
    return updates < 30 or (d.rare_mover and d.observations not in VARIABLE)


def _can_be_unequal(d):
    """Agents that share a policy can differ only in spaces that can be padded."""
    can_be_padded = d.observations == "vector" and d.actions in ("discrete", "box")
    return d.is_game and not d.is_jit and (d.teams or can_be_padded)


def _env_kwargs(d):
    lengths = (3, 3) if d.crowd else (40, 90) if d.long_games else (1, 12)
    if d.kind == "native":
        return {"max_episode_steps": lengths[1]}
    if d.is_jit:
        game = {"agents": d.agents, "deaths": d.deaths} if d.is_game else {}
        return game | {"max_episode_steps": lengths[1], "ending": 1 / lengths[1]}
    always = {"observations": d.observations, "actions": d.actions, "masks": d.masks or ""}
    own = {name: vars(d)[name] for name in ("agents", "autoreset", "deaths", "rare_mover")}
    if d.is_game:
        own |= {"unequal": bool(d.unequal), "has_state": d.has_state}
    given = {name: value for name, value in own.items() if value is not None}
    return always | given | {"lengths": lengths, "truncation": d.truncation}


def _encoders(d):
    if d.encoders == "as a board":
        return {"obs" if d.observations == "grid" else "seen.board": "board"}
    return {"obs": "vector"} if d.observations == "grid" else {"seen.kind": "vector"}


def _critic_keys(d):
    keys = {"nested": ("seen.kind", "stack"), "text": ("mission",), "sequence": ("items",)}
    return (
        (keys | {"graph": ("map",), "one_of": ("tool",)})[d.observations] if d.critic_keys else ()
    )


def _can_be_cloned(d):
    """Minari has no spaces that vary in size, and an episode does not say whose bounds it has."""
    has_unequal_bounds = d.unequal and d.actions == "box" and not d.teams
    return d.observations not in VARIABLE and not has_unequal_bounds


_STATISTICS = "gymnasium.wrappers:RecordEpisodeStatistics"
_WRAPPERS = {"by name": _STATISTICS, "as a table": {"name": _STATISTICS, "buffer_length": 5}}
_PARTS = "tests.train.parts"

# Values that take long have small weights, so that the mean draw stays quick.
TABLE = {
    # The env
    "kind": Row({name: kind.weight for name, kind in KINDS.items()}),
    "agents": Row([2, 3], lambda d: d.is_game or d.kind in ("vector", "batched")),
    "crowd": Row(chance(0.04), lambda d: not d.kind.endswith("turn_based")),
    "long_games": Row(chance(0.3), lambda d: d.is_game and not d.crowd),
    "rare_mover": Row([False, True], lambda d: d.kind == "turn_based"),
    "deaths": Row([0.0, 0.03, 0.2], lambda d: d.is_game),
    "autoreset": Row(["NextStep", "SameStep", "Disabled"], lambda d: d.kind == "vector"),
    "truncation": Row([0.0, 0.4, 1.0], lambda d: not d.is_compiled),
    "observations": Row(
        {"vector": 12, "nested": 4, "grid": 2, "planes": 2, "categories": 2, "text": 1}
        | dict.fromkeys((*IMAGES, *VARIABLE), 0.6),
        allows=_observations_fit,
    ),
    "actions": Row(
        dict.fromkeys(ACTIONS, 1) | {"discrete": 3},
        allows=_actions_fit,
    ),
    "masks": Row(
        [None, "info", "observation", "method"],
        lambda d: not d.is_compiled and "discrete" in d.actions,
        _masks_fit,
    ),
    "self_play": Row(chance(0.5), lambda d: d.is_game and d.agents == 2),
    "teams": Row([(), ("red", "blue")], lambda d: d.is_game and not d.self_play),
    "unequal": Row([False, True], _can_be_unequal),
    "has_state": Row([False, True], lambda d: d.kind in ("parallel", "turn_based")),
    "env": follows(lambda d: KINDS[d.kind].env(d)),
    "native": follows(lambda d: d.kind == "native"),
    "env_kwargs": follows(_env_kwargs),
    "wrappers": Row(
        [None, *_WRAPPERS],
        lambda d: d.kind == "gymnasium" or d.is_list,
        setting=lambda d: [_WRAPPERS[d.wrappers]],
    ),
    "drop_keys": Row(
        [(), ("view", "seen.board")], lambda d: d.observations == "nested" and d.kind != "batched"
    ),
    "text_bytes": Row([16, 40], lambda d: d.observations == "text"),
    "max_items": Row([3, 5], lambda d: d.observations in ("sequence", "graph")),
    # The engine. Ray is left out, as it may start only inside tests/loopback.py.
    "vec": Row({"serial": 49, "multiprocessing": 1}),
    "num_envs": Row({1: 1, 2: 3, 3: 1, 4: 3}, setting=lambda d: d.envs),
    "env_batch_size": Row(
        {None: 2, "half": 1}, lambda d: d.envs % 2 == 0, setting=lambda d: d.envs // 2
    ),
    "num_workers": Row(
        [None, 1, 2], lambda d: d.vec != "serial", lambda d, n: n != 1 or not d.is_pool
    ),
    "timeout": Row([None, 100.0], lambda d: d.vec != "serial"),
    "max_restarts": Row([0, 1], lambda d: d.vec != "serial" and not d.is_compiled),
    "max_lag": Row([1, 4], lambda d: d.is_pool),
    # The run
    "ranks": Row({1: 14, 2: 2, 3: 0.5}, allows=lambda d, n: n == 1 or d.vec == "serial"),
    "seed": Row([0, 1, 2, 77, 2**32 - 1]),
    "total_timesteps": Row(
        {2: 4, 5: 3, 14: 1, 30: 2},  # in updates
        allows=_updates_fit,
        setting=lambda d: d.total_timesteps * d.samples * d.ranks,
    ),
    "target_return": Row({None: 10, -1e6: 1, 1e6: 1}),
    "init_from": Row({None: 4, "neighbour": 1}),  # the folder of the run with the next seed
    "demos": Row({None: 5, "recorded": 1}, _can_be_cloned),  # that run's episodes
    "clone_epochs": Row([2], lambda d: d.demos),
    "export": Row(chance(0.02)),
    "device": Row(["cpu", "auto"]),
    "compiled": Row(chance(0.85)),
    "checkpoint_seconds": Row({60.0: 9, 0.0: 1}),
    "eval_every": Row({None: 4, "twice": 1}, setting=lambda d: d.steps // 2),
    "eval_episodes": Row(
        [1, 5], lambda d: d.eval_every, setting=lambda d: d.episodes(d.eval_episodes)
    ),
    "eval_env": Row(
        [None, f"{envs.__name__}:generous"], lambda d: d.eval_every and d.kind == "gymnasium"
    ),
    "log_infos": Row(
        [(), ("stats.coins",), ("stats.coins", "sometimes")],
        lambda d: not d.is_compiled,
    ),
    "tensorboard": Row(chance(0.03)),
    "snapshot_every": Row([20, 10_000], lambda d: d.self_play),
    # The network
    "hidden_size": Row([4, 8]),
    "core": Row({"lstm": 7, "gru": 3, "lru": 3, f"{_PARTS}:Leaky": 1}),
    "lstm_layers": Row(
        {0: 2, 1: 3, 2: 1}, lambda d: d.core in BUILT_IN_CORES, lambda d, n: n or d.core == "lstm"
    ),
    "forget_bias": Row(
        [0.0, 2.0], lambda d: d.core == "lstm" and d.lstm_layers and not d.init_from
    ),
    "feed": Row({(): 3, ("action",): 1, ("reward",): 1, ("action", "reward"): 2}),
    "critic_keys": Row({(): 1, "some": 2}, lambda d: d.observations in DICTS, setting=_critic_keys),
    "central_critic": Row(chance(0.3), lambda d: d.is_game or d.kind == "batched"),
    "encoder": Row({None: 9, f"{_PARTS}:encoder": 1}, lambda d: d.observations == "vector"),
    "encoders": Row(
        [None, "as a vector", "as a board"],
        lambda d: d.observations in ("grid", "nested"),
        setting=_encoders,
    ),
    "convolve_boards": Row([False, True], lambda d: d.observations == "planes"),
    "condition_on_text": Row(
        [False, True], lambda d: d.observations == "text" and not d.critic_keys
    ),
    "center_images": Row([False, True], lambda d: d.observations in IMAGES),
    "scale_rare_ids": Row(
        [False, True],
        lambda d: (
            d.observations in ("grid", "text") and not (d.encoders == "as a vector" or d.init_from)
        ),
    ),
    "extra_loss": Row({None: 19, f"{_PARTS}:ValueCopy": 1}),
    # The update
    "segment_length": Row([1, 4, 7], allows=lambda d, n: n == 4 or not d.crowd),
    "batch_size": Row(
        {None: 3, 2: 1},  # in segments for each row
        lambda d: not d.crowd,
        setting=lambda d: d.samples,
    ),
    "minibatch_size": Row(
        {1: 3, 2: 2, 3: 1, 8: 0.5},  # in minibatches for each batch
        setting=lambda d: math.ceil(d.samples / d.minibatch_size),
    ),
    "whole_segments": Row(chance(0.3), lambda d: d.lstm_layers == 0 and not d.extra_loss),
    "update_epochs": Row({1: 3, 2: 2, 3: 1}),
    "learning_rate": Row([1e-3, 1e-2]),
    "anneal_lr": Row([False, True]),
    "gamma": Row([0.9, 1.0]),
    "gae_lambda": Row([0.0, 0.95], lambda d: d.segment_length > 1),
    "clip_coef": Row([0.1, 0.3]),
    "ent_coef": Row([0.0, 0.01]),
    "vf_coef": Row([0.5, 1.0]),
    "max_grad_norm": Row([0.5, 10.0]),
    "value_init": Row(["rewards", "zero"], lambda d: not d.init_from),
    "min_return_std": Row([None, 0.1]),
    "reward_clip": Row({None: 3, 1.5: 1}),
    # These are far smaller than the gaps between rewards, so a step's own can still be told.
    "exploration_bonus": Row({0.0: 4, 1e-3: 1}),
    "episodic_bonus": Row({0.0: 4, 1e-3: 1}),
}


class Draw:
    """It has an attribute for each row of TABLE, which is None where the row does not apply."""

    def __init__(self, number):
        self.number, self.drawn = number, {}
        rng = random.Random(number)
        for name, row in TABLE.items():
            value = None
            if row.when(self):
                values = [value for value in row.values if row.allows(self, value)]
                weights = [row.values[x] for x in values] if isinstance(row.values, dict) else None
                (value,) = rng.choices(values, weights)
                self.drawn[name] = value
            setattr(self, name, value)

    @property
    def is_game(self):
        return self.kind.endswith(("parallel", "turn_based"))

    @property
    def is_jit(self):
        return self.kind.startswith("jit")

    @property
    def is_compiled(self):
        return self.is_jit or self.kind == "native"

    @property
    def resumes_exactly(self):
        return self.is_compiled and not self.is_pool

    @property
    def is_list(self):
        return self.kind in ("list_of_names", "list_of_factories")

    @property
    def is_pool(self):
        return self.env_batch_size is not None

    @property
    def can_export(self):
        return self.observations not in VARIABLE or bool(self.critic_keys)

    @property
    def envs(self):
        """Of each rank. In self-play only one of an env's rows learns."""
        learning = 1 if self.self_play else self.agents or 1
        return CROWD // learning if self.crowd else self.num_envs

    @property
    def learning_rows(self):
        return self.envs * (1 if self.self_play else self.agents or 1)

    @property
    def samples(self):
        """About as many as one rank learns from in an update."""
        return self.learning_rows * self.segment_length * (self.batch_size or 1)

    @property
    def steps(self):
        return TABLE["total_timesteps"].setting(self)

    def episodes(self, count):
        """For an evaluation. In a list of unlike envs, each must play as many."""
        return math.ceil(count / self.envs) * self.envs if self.is_list else count

    def settings(self):
        """The arguments of train."""
        names = {field.name for field in fields(Config)}
        return {
            name: TABLE[name].setting(self) if TABLE[name].setting else value
            for name, value in self.drawn.items()
            if name in names and value is not None
        }

    def covers(self):
        """Its value of each row, and the mixes of SITUATIONS that it is an example of."""
        return {*self.drawn.items(), *(name for name, has in SITUATIONS.items() if has(self))}


def _is_long(d):
    return d.total_timesteps >= 14 and d.target_return is None


def _outlasts_the_crash(d):
    return d.total_timesteps * d.segment_length > 2 * CRASH_STEP and d.target_return is None


def _has_rare_mover(d):
    waits = d.rare_mover and d.segment_length > 1 and not (d.teams or d.self_play or d.batch_size)
    return waits and d.total_timesteps == 30 and d.target_return is None


def _is_on_compiled_path(d):
    plain = d.core in BUILT_IN_CORES and not d.encoder and not d.extra_loss
    return d.compiled and plain and d.observations not in VARIABLE


# The mixes that CI must draw, beside each value of each row.
SITUATIONS = {
    "a rare mover without a pool": lambda d: _has_rare_mover(d) and not d.is_pool,
    "a rare mover in a pool": lambda d: _has_rare_mover(d) and d.is_pool,
    "long games of self-play": lambda d: d.self_play and d.long_games and _is_long(d),
    "a crowd of envs": lambda d: d.crowd and not d.agents,
    "a crowd of games": lambda d: d.crowd and d.is_game,
    "a restart in a game": lambda d: d.max_restarts and d.is_game and _outlasts_the_crash(d),
    "a pool of processes": lambda d: d.is_pool and d.vec != "serial",
    "teams on several ranks": lambda d: d.teams and d.ranks > 1,
    "ranks on the compiled path": lambda d: d.ranks > 1 and _is_on_compiled_path(d),
    "ranks on the torch path": lambda d: d.ranks > 1 and not d.compiled,
    "an exact resume of ranks": lambda d: d.resumes_exactly and d.ranks > 1,
    "an exact resume of teams": lambda d: d.resumes_exactly and d.teams,
    "an exact resume of self-play": lambda d: d.resumes_exactly and d.self_play and _is_long(d),
    "evaluations of self-play": lambda d: d.self_play and d.eval_every,
    "an export with masks": lambda d: d.export and d.masks and d.can_export,
    "an export with feed": lambda d: d.export and len(d.feed) == 2 and d.can_export,
    "feed after a restart": lambda d: d.feed and d.max_restarts and _outlasts_the_crash(d),
    "fed rewards on several ranks": lambda d: "reward" in d.feed and d.ranks > 1,
    "feed across turns": lambda d: len(d.feed) == 2 and d.kind == "turn_based",
    "an export of words": lambda d: d.export and d.observations == "text" and not d.critic_keys,
    "conditioning on the compiled path": lambda d: d.condition_on_text and _is_on_compiled_path(d),
    "an export without the critic's keys": lambda d: d.export and d.critic_keys,
    "the critic's keys in the compiled collector": lambda d: (
        d.critic_keys and _is_on_compiled_path(d) and d.kind == "gymnasium"
    ),
    "a critic of the state after a restart": lambda d: (
        d.central_critic and d.has_state and d.max_restarts and _outlasts_the_crash(d)
    ),
    "a central critic of teams": lambda d: d.central_critic and d.teams,
    "an exact resume of a central critic": lambda d: d.central_critic and d.resumes_exactly,
    "cloning on several ranks": lambda d: d.demos and d.ranks > 1,
    "cloning with masks and turns": lambda d: d.demos and d.masks and d.kind == "turn_based",
    "an export of a team": lambda d: d.export and d.teams and d.can_export,
} | {
    f"self-play in a {kind} game": lambda d, kind=kind: d.self_play and d.kind == kind
    for kind in ("parallel", "turn_based")
}


def all_to_cover():
    return {(name, value) for name, row in TABLE.items() for value in row.values} | {*SITUATIONS}


@functools.cache
def ci_draws(count=30):
    """The numbers of a few draws that between them cover everything, and then the first others."""
    missing, covers, unseen = all_to_cover(), [], all_to_cover()
    while unseen and len(covers) < 20_000:  # past that, a test says what is missing
        covers.append(Draw(len(covers)).covers())
        unseen -= covers[-1]
    chosen = []
    while missing - unseen:
        chosen.append(max(range(len(covers)), key=lambda number: len(covers[number] & missing)))
        missing -= covers[chosen[-1]]
    others = [number for number in range(count) if number not in chosen]
    return sorted(chosen + others[: max(0, count - len(chosen))])
