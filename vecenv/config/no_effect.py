"""Warns of settings that the user asked for, but that have no effect beside the others."""

import warnings
from collections.abc import Collection, Iterable, Iterator

from vecenv.config.settings import Config

Reason = tuple[str, str]  # a setting, and why it has no effect

_DEFAULTS = Config()


def warn_of_no_effect(
    config: Config, asked: Collection[str], more: Iterable[Reason] = (), stacklevel: int = 4
) -> None:
    """`more` are the reasons that the settings alone do not show. Each setting gets one warning."""
    warned = set[str]()
    for name, reason in (*_reasons(config), *more):
        value = getattr(config, name)
        # A default value asks for nothing, except where that value turns something on.
        is_request = value is True or value != getattr(_DEFAULTS, name)
        if name in asked and is_request and name not in warned:
            warnings.warn(
                f"{name}={value!r} has no effect, because {reason}", stacklevel=stacklevel
            )
            warned.add(name)


def without_effect(config: Config) -> set[str]:
    return {name for name, _ in _reasons(config)}


def _reasons(config: Config) -> Iterator[Reason]:
    if config.vec == "serial":
        # A serial pool still takes its envs a worker's share at a time.
        for name in ("max_restarts",) if config.is_pool else ("num_workers", "max_restarts"):
            yield name, "vec is 'serial', which runs every env in this process"
    if not config.is_pool:
        yield "max_lag", "there is no pool: env_batch_size is not below num_envs"
    if not config.eval_every:
        for name in ("eval_episodes", "eval_env"):
            yield name, "eval_every is not set"
    if config.demos is None:
        yield "clone_epochs", "there are no demos"
    yield "search", "only --mode sweep searches"
    if not config.self_play:
        yield "snapshot_every", "self_play is off"

    if config.has_own_core:
        for name in ("lstm_layers", "forget_bias"):
            yield name, "the core is your own"
    elif not config.lstm_layers:
        for name in ("core", "forget_bias"):
            yield name, "lstm_layers is 0, so the network has no memory: set lstm_layers to 1"
    elif config.core != "lstm":
        yield "forget_bias", f"the core is the {config.core.upper()}, and only the LSTM takes it"
    if config.needs_whole_segments:
        yield "whole_segments", "with memory or an extra_loss, segments are always whole"
    if config.encoder is not None:
        yield "condition_on_text", "your own encoder reads the observations"
    if config.encoder is not None and not (config.critic_keys or config.central_critic):
        for name in ("encoders", "convolve_boards", "center_images", "scale_rare_ids"):
            yield name, "your own encoder reads the observations"

    if config.gamma == 0:
        yield "gae_lambda", "gamma is 0"
    if config.segment_length == 1:
        yield "gae_lambda", "segment_length is 1, so an advantage looks only one step ahead"
