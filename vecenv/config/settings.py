"""Every setting of a run. Each field is also a command-line flag, and a key of a config file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from vecenv.config import toml
from vecenv.config.fields import (
    Count,
    Device,
    Finite,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    at_least,
    at_most,
    setting,
    validate,
)
from vecenv.config.formats import RUN_FORMAT
from vecenv.config.names import BUILT_IN_CORES, as_env, env_list, is_imported, is_unnamed
from vecenv.config.search import search_space
from vecenv.config.workers import asks_for_workers
from vecenv.config.wrappers import Entry, as_entries, name_of
from vecenv.errors import InputError, suggest
from vecenv.presets.hyperparameters import PRESETS
from vecenv.presets.missions import leaves_no_keys, mission_settings
from vecenv.presets.tasks import TASKS
from vecenv.rows.plan import MAX_ENVS
from vecenv.rows.spaces import MAX_ITEMS

# Past these limits a run would overflow, or hang before it could say that it lacks the memory.
Large = Annotated[Count, at_most(10**30)]
Samples = Annotated[Count, at_most(2**40)]
Weight = Annotated[NonNegative, at_most(1e6)]


_FEEDS = ("action", "reward")


def _as_feed(given: Any) -> tuple[str, ...]:
    """In one order, so that two runs that are fed the same have equal settings."""
    if not isinstance(given, list | tuple):
        raise InputError(f"feed must be a list such as {list(_FEEDS)}, got {given!r}")
    for name in given:
        if not isinstance(name, str) or name not in _FEEDS:
            raise InputError(f"feed takes action and reward, not {name!r}.{suggest(name, _FEEDS)}")
    return tuple(name for name in _FEEDS if name in given)


def _as_eval_env(given: Any) -> str | None:
    return None if given is None else as_env(given, "eval_env")


@dataclass(frozen=True)
class Config:
    """Checkpoints and config files hold these fields by name, so none may be renamed."""

    env: str = setting(
        "minigrid",
        "A named task, a Gymnasium id, or module:factory. It may also be a list of ids and "
        "factories, which as a flag is JSON.",
        as_env,
    )
    preset: (
        Literal["atari", "babyai", "carracing", "minatar", "minigrid", "mujoco", "popgym"] | None
    ) = setting(None, "Settings and preprocessing that suit any env of that suite.")
    wrappers: tuple[Entry, ...] = setting(
        (),
        "Applied to each env in order, after the preset's: module:Name, or a table of name and "
        "keyword arguments, which as a flag is JSON.",
        as_entries,
    )
    env_kwargs: dict[str, Any] = setting(
        {},
        "Keyword arguments for the env; as a flag, JSON or a Python dict, which can hold tuples.",
    )
    native: bool = setting(False, "Run the env's C port in place of the Python original.")
    drop_keys: tuple[str, ...] = setting(
        (), "Observation keys to leave out; a nested one as outer.inner."
    )
    text_bytes: Count = setting(256, "Width of a string observation whose space states no length.")
    max_items: Count = setting(
        MAX_ITEMS, "The most items of a Sequence observation, and nodes or edges of a Graph."
    )
    vec: Literal["serial", "multiprocessing", "ray"] = setting(
        "multiprocessing",
        "Where the envs run. Native envs are serial unless you give this, num_workers, "
        "env_batch_size, timeout or max_restarts.",
    )
    num_envs: Annotated[Count, at_most(MAX_ENVS)] = setting(16, "How many envs run at once.")
    num_workers: Large | None = setting(
        None, "At most this many workers; None fits them to the cores."
    )
    env_batch_size: Count | None = setting(
        None, "Envs the policy acts on at a time. Fewer than all makes a first-ready pool."
    )
    timeout: Positive | None = setting(None, "Seconds that a worker may take to answer.")
    max_restarts: Annotated[NonNegativeInt, at_most(10**30)] = setting(
        0, "How many dead or timed-out workers to replace."
    )

    seed: Annotated[NonNegativeInt, at_most(2**32 - 1)] = setting(
        1, "Seeds the envs, the network and its sampling."
    )
    total_timesteps: Annotated[NonNegativeInt, at_most(10**30)] = setting(
        1_000_000,
        "Agent steps to train for. The update under way is finished. With demos, 0 only clones.",
    )
    target_return: Finite | None = setting(
        None, "Stop once recent_return reaches this, or with eval_every, once eval_return does."
    )
    init_from: str | None = setting(
        None, "A checkpoint or run folder whose weights and normalisers a new run starts from."
    )
    demos: str | None = setting(
        None, "A Minari dataset's folder or local id, which a new run learns to imitate before PPO."
    )
    clone_epochs: Annotated[Count, at_most(100_000)] | None = setting(
        None, "Passes over the demos; None is about 3,000 gradient steps, and 10 to 1,000 passes."
    )
    device: Device = setting(
        "auto", "Where the network runs; auto takes CUDA for a network that is faster there."
    )
    compiled: bool = setting(
        True, "On a CPU, run the built-in network in C. --no-compiled runs it in torch."
    )
    checkpoint_seconds: NonNegative = setting(
        60.0, "Time between checkpoints. One is also saved at the end, and when a signal stops it."
    )
    eval_every: Large | None = setting(
        None, "Steps between evaluations, which log eval_return and keep best.pt."
    )
    eval_episodes: Annotated[Count, at_most(10**6)] = setting(
        20, "Episodes in each of those evaluations."
    )
    eval_env: str | None = setting(
        None, "The env of those evaluations, named as env is; None is the run's own.", _as_eval_env
    )
    log_infos: tuple[str, ...] = setting(
        (), "Keys of an episode's last info to average, as info/KEY; a nested one as outer.inner."
    )
    tensorboard: bool = setting(False, "Also write TensorBoard events to the run folder.")
    wandb: bool = setting(False, "Also log to Weights & Biases.")
    search: dict[str, Any] = setting(
        {},
        "What a sweep searches: for each setting a list of choices, or a table of low, high and "
        "log. As a flag, JSON.",
    )

    teams: tuple[str, ...] = setting(
        (), "A policy for the agents whose names start with each of these."
    )
    self_play: bool = setting(
        False, "In a two-player game, one seat is played by earlier snapshots of the policy."
    )
    snapshot_every: Large = setting(10_000, "Steps between the snapshots of self-play.")

    hidden_size: Annotated[Count, at_most(8192)] = setting(
        128, "Width of the network's layers and of its core."
    )
    core: str = setting(
        "lstm", "The recurrent core: lstm, gru, lru, or module:factory for your own."
    )
    lstm_layers: Annotated[NonNegativeInt, at_most(64)] = setting(
        1, "Depth of the LSTM, GRU or LRU; 0 for no memory."
    )
    forget_bias: Annotated[Finite, at_least(-1000), at_most(1000)] = setting(
        0.0, "The first bias of the LSTM's forget gates. At 2, a new network remembers for longer."
    )
    feed: tuple[str, ...] = setting(
        (), "What the network also reads of its previous step: action, reward, or both.", _as_feed
    )
    critic_keys: tuple[str, ...] = setting(
        (), "Observation keys that only the critic reads; a nested one as outer.inner."
    )
    central_critic: bool = setting(
        False, "The critic also reads the env's state(), or else all its agents' observations."
    )
    encoder: str | None = setting(
        None, "module:factory for your own network from raw observations to features."
    )
    encoders: dict[str, Any] = setting(
        {},
        "Overrides how observation keys are read: vector, category, grid, grid-chw, grid-stack, "
        "board, board-hwc, board-chw, image, image-hwc or image-chw. A lone array's key is obs. "
        "As a flag, JSON.",
    )
    convolve_boards: bool = setting(
        True, "Read planes of integer 0s and 1s, with a side of 5 to 31, as a board."
    )
    condition_on_text: bool = setting(
        False, "A text in the observation chooses what the encoder of each grid looks for."
    )
    center_images: bool = setting(True, "Subtract the mean image before the convolutions.")
    scale_rare_ids: bool = setting(
        False,
        "Start the embedding of each id in a grid, and of each word, larger the rarer it is in "
        "the first batch.",
    )
    extra_loss: str | None = setting(
        None, "module:name of a function, or of a module's class, that adds terms to the loss."
    )

    segment_length: Samples = setting(
        32, "Consecutive steps of one agent that are learnt from together."
    )
    batch_size: Samples | None = setting(
        None, "Samples in an update; None is one segment from each agent."
    )
    minibatch_size: Large = setting(
        256,
        "Samples in a gradient step. Moved, with a note, to a size that divides the batch.",
    )
    whole_segments: bool = setting(
        False,
        "Make minibatches of whole segments even without memory. With memory or an extra_loss "
        "they always are.",
    )
    update_epochs: Annotated[Count, at_most(10_000)] = setting(4, "Passes over each batch.")
    learning_rate: Annotated[NonNegative, at_most(1e30)] = setting(1e-3, "Adam's step size.")
    anneal_lr: bool = setting(True, "Lower the learning rate linearly to zero.")
    gamma: Fraction = setting(0.995, "Discount.")
    gae_lambda: Fraction = setting(0.95, "Decay of the advantage estimate.")
    clip_coef: Annotated[Positive, at_most(1e38)] = setting(
        0.2, "How far the probability ratio may move from 1."
    )
    ent_coef: Weight = setting(0.01, "Weight of the entropy bonus.")
    vf_coef: Weight = setting(
        0.5, "Weight of the value loss, which is measured in standard deviations of the returns."
    )
    max_grad_norm: Positive = setting(0.5, "Gradients are scaled down to this norm.")
    value_init: Literal["rewards", "zero"] = setting(
        "rewards", "The critic's first prediction: what the first batch's rewards imply, or zero."
    )
    min_return_std: Annotated[Positive, at_least(1e-30), at_most(1e30)] | None = setting(
        None,
        "Returns are taken to have at least this standard deviation; None is a tenth of the "
        "typical reward.",
    )
    reward_clip: Annotated[Positive, at_least(1e-30), at_most(1e38)] | None = setting(
        None, "Learn from rewards clipped to this either way. Reported returns are not clipped."
    )
    exploration_bonus: Weight = setting(
        0.0,
        "Size of a reward for rare observations, which falls to zero over the first half of the "
        "run. Reported returns leave it out.",
    )
    episodic_bonus: Weight = setting(
        0.0,
        "Size of a reward for observations that are new in their episode, and rare in the run. It "
        "too ends halfway, and reported returns leave it out.",
    )
    max_lag: Large = setting(
        4,
        "Only in a pool (see env_batch_size): samples drawn more than this many updates ago give "
        "no loss.",
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, validate(field, getattr(self, field.name)))
        for name, plain in (("core", BUILT_IN_CORES), ("encoder", ()), ("extra_loss", ())):
            value = getattr(self, name)
            if value not in (*plain, None) and not is_imported(value) and not is_unnamed(value):
                allowed = " or ".join([*plain, "module:name"])
                raise InputError(f"{name} must be {allowed}, got {value!r}.{suggest(value, plain)}")
        if "" in self.teams or len(set(self.teams)) < len(self.teams):
            raise InputError(f"teams must be distinct prefixes, none empty, got {list(self.teams)}")
        if self.teams and self.self_play:
            raise InputError("self_play has one policy for both seats, so it cannot have teams")
        if not self.total_timesteps and self.demos is None:
            raise InputError("total_timesteps must be above 0, unless there are demos to clone")
        if both := set(self.critic_keys) & set(self.drop_keys):
            raise InputError(f"{min(both)!r} is in critic_keys, but drop_keys leaves it out")
        if self.search:
            search_space(self.search, fields(self))

    @property
    def has_own_core(self) -> bool:
        return self.core not in BUILT_IN_CORES

    @property
    def is_pool(self) -> bool:
        return self.env_batch_size not in (None, self.num_envs)

    @property
    def needs_whole_segments(self) -> bool:
        """Memory reads a segment's steps in order, and an extra loss may."""
        return self.has_own_core or self.lstm_layers > 0 or self.extra_loss is not None

    @property
    def keeps_segments_whole(self) -> bool:
        return self.whole_segments or self.needs_whole_segments

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        for name in settings:
            if name not in vars(self):
                raise InputError(f"there is no setting {name!r}.{suggest(name, vars(self))}")
        return replace(self, **settings)

    def to_toml(self) -> str:
        """The file's format, and then a line for each setting that is not None."""
        lines = [f"format = {RUN_FORMAT}\n"]
        for name, value in (vars(self) | {"env": env_list(self.env) or self.env}).items():
            if value is not None:
                plain = list(value) if isinstance(value, tuple) else value
                lines.append(f"{name} = {toml.inline(plain)}\n")
        return "".join(lines)


# What `evaluate` takes beside the env.
EVALUATION_SETTINGS = (
    *("env_kwargs", "wrappers", "native", "max_items", "vec", "num_envs", "num_workers"),
    *("env_batch_size", "timeout", "max_restarts", "seed", "log_infos"),
)


def configure(settings: Mapping[str, Any]) -> Config:
    """Each overrides the last: the defaults, the named task, the preset, and `settings`."""
    given = Config().updated(settings)
    chosen: dict[str, Any] = {}
    if task := TASKS.get(given.env):
        chosen = task.settings | (task.native_settings if given.native else {})
        if settings.get("lstm_layers") or given.has_own_core:
            chosen |= task.memory_settings
    if given.preset and given.preset != chosen.get("preset"):
        chosen |= PRESETS[given.preset]
    wrapper_names = [name_of(entry) for entry in given.wrappers]
    if leaves_no_keys(wrapper_names):
        chosen |= {"drop_keys": ()}
    if given.preset == "minigrid" and not {"drop_keys", "text_bytes"} <= settings.keys():
        chosen |= mission_settings(given.env, wrapper_names)
    if given.critic_keys:  # a task or a preset may drop one, such as a mission
        kept = (key for key in chosen.get("drop_keys", ()) if key not in given.critic_keys)
        chosen |= {"drop_keys": tuple(kept)}
    if given.native and not asks_for_workers(settings):
        chosen |= {"vec": "serial"}
    if entries := env_list(given.env):
        return Config().updated(chosen | {"num_envs": len(entries)} | dict(settings))
    config = Config().updated(chosen | dict(settings))
    if config.batch_size and "num_envs" not in settings:
        # A batch holds a segment from each env, so a task's count gives way, down to the default.
        fitting = max(config.batch_size // config.segment_length, given.num_envs)
        if fitting < config.num_envs:
            return replace(config, num_envs=fitting)
    return config
