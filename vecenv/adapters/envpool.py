"""EnvPool's pools. They take a seed only when they are built, so a seeded reset builds another."""

from collections.abc import Iterator, Sequence
from typing import Any

from vecenv.adapters.attributes import layers
from vecenv.adapters.base import Binding
from vecenv.adapters.vector import VectorAdapter, asynchronous_error
from vecenv.errors import InputError
from vecenv.rows.spec import Agents


def is_envpool(env: Any) -> bool:
    return any(kind.__name__ == "EnvPoolMixin" for kind in type(env).__mro__)


class EnvPoolAdapter(VectorAdapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.first_env = binding.first_env
        self.unseeded = set(range(len(envs)))

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        pool = layers(env)[-1]
        if pool.is_async:
            raise asynchronous_error(pool)
        if pool.config["max_num_players"] > 1:
            raise InputError("an EnvPool task with several players is not supported")
        return VectorAdapter.spaces(env)

    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        return iter(())

    def reset_env(self, index: int, kwargs: dict[str, Any]) -> Any:
        if "seed" in kwargs:
            self._rebuild(index, kwargs["seed"])
        elif index in self.unseeded and (shift := (self.first_env + index) * self.count):
            # Pools from one factory would otherwise repeat each other.
            config, limit = layers(self.envs[index])[-1].config, 2**31 - self.count
            seed = max(config["env_seed"], default=config["seed"])
            self._rebuild(index, (seed + shift) % limit)
        self.unseeded.discard(index)
        return self.envs[index].reset(**{k: v for k, v in kwargs.items() if k != "seed"})

    def _rebuild(self, index: int, seed: int) -> None:
        *wrappers, old = layers(self.envs[index])
        config = old.spec.config._replace(seed=seed, env_seed=[])
        new = type(old)(type(old.spec)(config))
        for name, value in vars(old).items():  # how it renders, and what set_attr gave it
            is_own = name.startswith("_") or hasattr(new, name)
            if name.startswith("_render") or not is_own:
                setattr(new, name, value)
        if wrappers:
            wrappers[-1].env = new
        else:
            self.envs[index] = new  # type: ignore[index]  # the worker's own list
        old.close()
