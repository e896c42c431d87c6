"""What an exported file says of itself, so that it can be used without its run's folder."""

import importlib.metadata
import json
import math
from typing import Any

from vecenv.config.settings import Config
from vecenv.train.model.features import VOCABULARY, Words, item_of
from vecenv.train.model.policy import Policy
from vecenv.train.saving.spaces import encode_space

_WORDS = (
    "Encode the string as UTF-8, put a space before each comma, and split it at ASCII whitespace "
    "into at most as many words as the input is wide, so that the last takes all that is left. A "
    f"word's id is 1 + crc32(word) % {VOCABULARY - 1}. Pad with zeros."
)


def metadata_of(config: Config, policy: Policy, team: str | None) -> dict[str, str]:
    """The version and the env are plain text, and the rest is JSON."""
    settings = ("env_kwargs", "preset", "wrappers", "drop_keys", "feed")
    entries = {name: getattr(config, name) for name in settings} | {
        "team": team,
        "observation_space": encode_space(policy.features.actor_space),
        "action_space": encode_space(policy.actions.layout.space),
    }
    metadata = {"vecenv_version": importlib.metadata.version("vecenv"), "env": config.env}
    metadata |= {name: json.dumps(_plain(value)) for name, value in entries.items()}
    if any(isinstance(item_of(x), Words) for x in policy.features.for_actor(policy.features.parts)):
        metadata["words"] = _WORDS
    return metadata


def _plain(value: Any) -> Any:
    """JSON has no infinity, and only strings as keys. Such values are written as Python's text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
