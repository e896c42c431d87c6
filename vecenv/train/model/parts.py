"""The parts of a run that a user may supply, each as an object or as the name of its factory."""

import copy
import inspect
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from vecenv.adapters.factories import imported
from vecenv.config.names import is_imported, is_unnamed
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows.spaces import Space


@dataclass(frozen=True)
class Parts:
    """What was passed from Python, under the name of its setting. The config names the rest."""

    encoder: Any = None
    core: Any = None
    extra_loss: Any = None

    def has_encoder(self, config: Config) -> bool:
        return self.encoder is not None or config.encoder is not None

    def for_a_team(self) -> "Parts":
        """Each team's policy has weights of its own, so it gets copies of the instances."""
        modules = {name: x for name, x in vars(self).items() if isinstance(x, nn.Module)}
        return replace(self, **copy.deepcopy(modules))

    def build_encoder(self, config: Config, space: Space) -> Any:
        """A factory that needs an argument gets the observation space."""
        if (found := self._find("encoder", config)) is None or isinstance(found, nn.Module):
            return found
        return _built("encoder", found, space)

    def build_core(self, config: Config) -> Any:
        found = self._find("core", config)
        return found if isinstance(found, nn.Module) else _built("core", found, config.hidden_size)

    def build_extra_loss(self, config: Config) -> Any:
        found = self._find("extra_loss", config)
        return _built("extra_loss", found, config.hidden_size) if isinstance(found, type) else found

    def _find(self, setting: str, config: Config) -> Any:
        given, name = getattr(self, setting), getattr(config, setting)
        if given is None and is_unnamed(name):
            raise InputError(
                f"the run has your own {setting}, {name}, which cannot be rebuilt from a name: "
                f"pass a new one from Python, as {setting}=, or give --{setting.replace('_', '-')} "
                "module:factory"
            )
        return imported(name, setting) if given is None and is_imported(name) else given


def _built(setting: str, factory: Any, argument: object) -> Any:
    """Call the factory with `argument` or with nothing, whichever its signature allows."""
    signature = inspect.signature(factory)
    # If it allows both, an encoder's gets nothing, but the others still get the width.
    attempts = [(), (argument,)] if setting == "encoder" else [(argument,), ()]
    for arguments in attempts:
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return factory(*arguments)
    takes = "the observation space, or nothing" if setting == "encoder" else "the width"
    raise InputError(
        f"{setting} must be an nn.Module instance, or a factory that takes {takes}, but "
        f"{getattr(factory, '__name__', factory)} takes {signature}"
    )
