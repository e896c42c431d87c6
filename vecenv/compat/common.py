"""What both drop-ins ask of the engine. adapters/drop_in.py is the workers' side of it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.adapters.base import DropIn
from vecenv.adapters.drop_in import REWARD_ROWS, fits_a_row, give_action, is_scalar_box
from vecenv.adapters.factories import Factory, env_factories, resolve
from vecenv.compat.views import EnvView
from vecenv.engine.core import State
from vecenv.engine.make import start
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, WorkerError, also_instance_of
from vecenv.rows.batch import Batch
from vecenv.rows.nodes import TextLeaf
from vecenv.rows.recycling import is_large, recycled
from vecenv.rows.spaces import Space
from vecenv.validation import describe


class Driver:
    """An engine, with the slower routes for what fits in no row.

    Its batches are views of the block, which a drop-in copies as its library expects.
    """

    def __init__(self, env_fns: Iterable[Factory], drop_in: DropIn, **arguments: Any) -> None:
        if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
            raise InputError(f"env_fns must be a list of factories, got {describe(env_fns)}")
        self.env_fns = list(env_fns)
        factories = env_factories(self.env_fns, None, None, resolve)
        self.envs = envs = VecEnv(start(factories, copy=False, drop_in=drop_in, **arguments))
        self.engine = engine_of(envs)
        self.layout = self.engine.spec.obs
        large = is_large(envs.num_envs * self.layout.nbytes)
        self._copy: Callable[[Any], Any] = recycled(np.ndarray.copy) if large else np.ndarray.copy
        try:
            self.observation_space = self._own_space("observation", drop_in.same_bounds)
            self.action_space = self._own_space("action", all_equal=True)
        except BaseException:
            envs.close()
            raise
        self.obs_fits = fits_a_row(self.observation_space)
        self.action_fits = fits_a_row(self.action_space)
        self.scalar_action = is_scalar_box(self.action_space)
        self.direct = False  # actions can go straight to `engine.send`. Set in the first step
        self.raw_obs: list[Any] = [None] * envs.num_envs  # each env's last, if they do not fit

    def _own_space(self, role: str, all_equal: bool) -> Space:
        space: Space = getattr(self.envs, f"single_{role}_space")
        if space != spaces.Discrete(1):  # which stands in for one that fits no row
            return space
        first, *others = self.envs.get_attr(f"{role}_space")
        for env, other in enumerate(others, 1):
            if type(other) is not type(first) or (all_equal and other != first):
                message = f"env {env}: its {role} space is {other}, but env 0's is {first}"
                raise also_instance_of(InputError(message), RuntimeError)
        return first  # type: ignore[no-any-return]

    def views(self) -> list[EnvView]:
        return [EnvView(self.engine, env) for env in range(self.envs.num_envs)]

    def first_attribute(self, name: str, default: Any) -> Any:
        """Env 0's attribute."""
        return self.engine.apply(getattr, {0: (name, default)})[0]

    def skip_reset_if_new(self) -> None:
        if self.engine.state is State.NEW:
            self.engine.skip_reset()
        self.direct = self.action_fits and not (
            self.scalar_action or self.engine.spec.actions.packed
        )

    def send(self, actions: Any) -> None:
        """Start a step with actions that fit a row."""
        are_scalars = self.scalar_action and np.shape(actions) == (self.envs.num_envs,)
        if are_scalars and np.asarray(actions).dtype != self.action_space.dtype:
            self.send_each(actions)
        else:
            self.engine.send(actions)

    def send_each(self, actions: Sequence[Any]) -> None:
        """Start a step with an action for each env, which gets it as it is."""
        count = self.envs.num_envs
        if len(actions) != count:
            raise InputError(f"expected an action for each of {count} envs, got {len(actions)}")
        self.engine.apply(give_action, {env: (action,) for env, action in enumerate(actions)})
        self.engine.send(np.zeros(count, np.int64))

    def recv(self) -> tuple[Batch, NDArray[np.float64]]:
        """The batch, with the envs' own infos, and its rewards."""
        batch = self.engine.recv()
        rewards = batch.rewards
        if batch.infos and max(batch.infos) >= REWARD_ROWS:
            rewards = _with_diverted_rewards(batch)
        if not self.obs_fits:
            for env, both in batch.infos.items():
                self.raw_obs[env], batch.infos[env] = both["obs"], both["info"]
            for env, ending in batch.final_infos.items():
                both = ending["final_info"]
                batch.final_infos[env] = {"final_obs": both["obs"], "final_info": both["info"]}
        return batch, rewards

    def observations(self, rows: NDArray[Any], copy: bool) -> Any:
        """Nested like the space: an array for each leaf, and a tuple of str for a string."""
        layout = self.layout
        if not layout.packed:
            return self._copy(rows) if copy else rows
        leaves = []
        for leaf in layout.leaves:
            values: Any = leaf.view(rows)
            if isinstance(leaf, TextLeaf):
                values = tuple(text.decode() for text in values.tolist())
            elif copy:
                values = self._copy(values)
            leaves.append(values)
        return layout.nest(leaves)


def _with_diverted_rewards(batch: Batch) -> NDArray[np.float64]:
    """(num_envs, *shape). An env that gave one number, as for a reset, has it in each place."""
    rows = [row for row in batch.infos if row >= REWARD_ROWS]
    diverted = {row - REWARD_ROWS: batch.infos.pop(row)["reward"] for row in rows}
    first = next(iter(diverted))
    shape = diverted[first].shape
    rewards = np.multiply.outer(batch.rewards, np.ones(shape))
    for env, reward in diverted.items():
        if reward.shape != shape:
            message = f"env {env}'s reward has the shape {reward.shape}, but env {first}'s {shape}"
            raise also_instance_of(WorkerError(message, env), ValueError)
        rewards[env] = reward
    return rewards
