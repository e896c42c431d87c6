"""Plays a port beside its original, and finds where they first differ."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.factories import Factory, resolve, with_wrappers
from vecenv.engine.make import make
from vecenv.engine.vec_env import engine_of
from vecenv.errors import MismatchError
from vecenv.jit.env import is_jit_class
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind, SpaceSpec
from vecenv.tools.random_actions import random_actions
from vecenv.validation import require_int


def check_port(
    original: str | Factory,
    port: str | Factory | None = None,
    *,
    seeds: Iterable[int] = range(20),
    steps: int = 500,
    policy: Callable[[Any], Any] | None = None,
    tolerance: float = 0.0,
    env_kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[..., Any]] = (),
) -> int:
    """Play a port beside its original, with the same seeds and actions. Infos are not compared.

    Args:
        original: The Python env: an id or a factory. A JitEnv stands for its two forms.
        port: A factory of its port. By default, the one that vecenv ships for that id.
        seeds: One env of each kind is played for each.
        steps: For each seed, across automatic resets.
        policy: From an instance of the original to its next action, or in a parallel game to a
            dict of them by agent. By default, random actions.
        tolerance: How far floats may differ: this much, plus this share of the original's value.
        env_kwargs: For both envs' construction.
        options: For their first reset.
        wrappers: Around the original, and so reproduced by the port that vecenv ships.

    Returns:
        How many episodes ended.

    Raises:
        MismatchError: At the first difference.
    """
    seeds, steps = list(seeds), require_int("steps", steps)
    if port is None and is_jit_class(found := resolve(original)):
        original, port = found.as_python, found
    factory = with_wrappers(resolve(original), wrappers)
    instances: list[Any] = []

    def make_original(**kwargs: Any) -> Any:
        instances.append(factory(**kwargs))
        return instances[-1]

    common: dict[str, Any] = {"backend": "serial", "env_kwargs": env_kwargs, "info_keys": ()}
    count = require_int("the number of seeds", len(seeds))
    with (
        make(port or factory, count, native=port is None, **common) as ported,
        make(make_original, count, **common) as plain,
    ):
        spec, ported_spec = engine_of(plain).spec, engine_of(ported).spec
        if differs := spec.difference(ported_spec):
            raise MismatchError(f"the spaces differ: {differs}", None, None, "spaces")
        rng = np.random.default_rng(0)
        episodes = 0
        expected = plain.reset(seed=seeds, options=options)
        got = ported.reset(seed=seeds, options=options)
        for step in range(steps + 1):
            got_fields = dict(_fields(ported_spec, got))
            for field, values in _fields(spec, expected):
                if (at := _first_difference(values, got_fields[field], tolerance)) is not None:
                    seed = seeds[at[0] // spec.agents_per_env]
                    message = (
                        f"seed {seed}, step {step}, {field}{list(at[1:]) or ''}: the original "
                        f"gives {values[at]}, and the port {got_fields[field][at]}"
                    )
                    raise MismatchError(message, seed, step, field)
            episodes += int((expected.terminated | expected.truncated).sum())
            if step == steps:
                break
            if policy:
                actions = _stacked(spec, map(policy, instances))
            else:
                actions = random_actions(spec, len(expected.mask), expected.action_mask, rng)
            expected, got = plain.step(actions), ported.step(actions)
    return episodes


def _fields(spec: SpaceSpec, batch: Batch) -> Iterator[tuple[str, NDArray[Any]]]:
    """Causes come before their effects: a wrong flag also makes the observations differ."""
    layout, choices = spec.obs, spec.mask_size
    for name in ("terminated", "truncated", "rewards", "mask", "acting"):
        yield name, getattr(batch, name)
    for name in ("final_obs", "obs"):
        rows = getattr(batch, name)
        for leaf in layout.leaves:
            values = leaf.view(rows) if layout.packed else rows
            yield name + leaf.name.removeprefix("observation"), values
    mask = batch.action_mask
    yield "action_mask", np.ones((len(batch.mask), choices), np.bool_) if mask is None else mask


def _first_difference(
    expected: NDArray[Any], got: NDArray[Any], tolerance: float
) -> tuple[int, ...] | None:
    if expected.dtype.kind == "f":
        same = np.isclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        same = got == expected
    return None if same.all() else tuple(np.argwhere(~same)[0].tolist())


def _stacked(spec: SpaceSpec, by_env: Iterable[Any]) -> Any:
    """A batch of actions, from what the policy chose for each env."""
    rows = []
    for chosen in by_env:
        if spec.agents and spec.kind is not EnvKind.TURN_BASED:
            unused = next(iter(chosen.values()))  # for the agents that are not in the game
            rows += [chosen.get(agent, unused) for agent in spec.agents]
        else:
            rows += [chosen] * spec.agents_per_env
    columns = zip(*map(spec.actions.flatten, rows), strict=True)
    return spec.actions.nest(map(list, columns))
