"""The engine's public face."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from numpy.typing import NDArray

from vecenv.adapters import attributes
from vecenv.engine.core import Engine
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spaces import Space
from vecenv.validation import describe

Options = Mapping[str, Any] | None


@dataclass(eq=False)
class Buffers:
    obs: NDArray[Any]


class VecEnv:
    """Many envs stepped as one. Made by `vecenv.make`; use it from one thread at a time.

    A row is one agent of one env. Any method that reaches the envs raises WorkerError if one of
    them fails, after which only `close` works, and StateError if it is called out of order.

    Attributes:
        num_envs: How many envs there are.
        num_workers: How many workers share them.
        num_agents: The rows of all the envs.
        agents_per_worker: The rows of one worker's slice of the block.
        agents_per_batch: The rows of a Batch.
        single_observation_space: One agent's, less `drop_keys`.
        single_action_space: One agent's.
        possible_agents: The name of each of an env's rows, if its agents have names; else None.
    """

    num_envs: int
    num_workers: int
    num_agents: int
    agents_per_worker: int
    agents_per_batch: int
    single_observation_space: Space
    single_action_space: Space
    possible_agents: list[Any] | None

    def __init__(self, engine: Engine) -> None:
        plan, spec = engine.plan, engine.spec
        self.num_envs = plan.num_envs
        self.num_workers = plan.num_workers
        self.num_agents = plan.num_envs * spec.agents_per_env
        self.agents_per_worker = plan.envs_per_worker * spec.agents_per_env
        self.agents_per_batch = plan.batch_size * spec.agents_per_env
        self.single_observation_space = spec.observation_space
        self.single_action_space = spec.action_space
        self.possible_agents = list(spec.agents) or None
        self._engine = engine
        self._buffers: Buffers | None = Buffers(engine.pool.block.obs)

    @property
    def buffers(self) -> Buffers:
        """The shared block: `buffers.obs` has the shape (num_workers, agents_per_worker, *obs)."""
        if self._buffers is None:
            raise self._engine.refusal("buffers")
        return self._buffers

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: Options | Sequence[Options] = None,
        env_ids: Sequence[int] | None = None,
    ) -> Batch:
        """`async_reset` with these arguments, then `recv`.

        Returns:
            The first batch, of `agents_per_batch` rows.
        """
        self.async_reset(seed=seed, options=options, env_ids=env_ids)
        return self.recv()

    def async_reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: Options | Sequence[Options] = None,
        env_ids: Sequence[int] | None = None,
    ) -> None:
        """Wait for any steps in flight, then start a reset. `recv` gives its result.

        Args:
            seed: Env i gets `seed + i`. A list has an entry for each env that is reset. A vector
                env of n members gets `seed + i * n`, so that no two members share a seed.
            options: For each env's `reset`: one dict, or a list like that of `seed`.
            env_ids: Reset only these. The other envs keep their observations, and act next in
                the batches that follow.

        Raises:
            InputError: An argument is wrong. No env has been reset.
        """
        self._engine.async_reset(seed, options, env_ids)

    def step(self, actions: Any) -> Batch:
        """`send` these actions, then `recv`.

        Returns:
            The next batch. In a pool its rows may be other than those that were sent actions.
        """
        self._engine.send(actions)
        return self._engine.recv()

    def send(self, actions: Any) -> None:
        """Start a step for the rows of the last batch, and return at once.

        Args:
            actions: Of shape (agents_per_batch, *action shape), or a Dict's or Tuple's nesting of
                such arrays. Those of rows whose `acting` is false are ignored.

        Raises:
            InputError: An action has the wrong shape or value. No env has moved; send again.
        """
        self._engine.send(actions)

    def recv(self) -> Batch:
        """Wait for the first `batch_size` envs that are ready.

        Returns:
            Their `agents_per_batch` rows, in order. `ids` says which they are.
        """
        return self._engine.recv()

    def unpack(self, obs: NDArray[Any]) -> Any:
        """View packed observations in the structure of their space, without copying.

        Args:
            obs: A batch's `obs` or `final_obs`, with any leading axes.

        Returns:
            An array of shape (..., *shape) for each leaf, nested like the space. A string is
            UTF-8 bytes. If the space is a lone array, `obs` itself. A Sequence is
            {"items": (..., max_items, *shape), "length": (...)}, with zeros past the length.

        Raises:
            InputError: `obs` does not hold rows of this space.
        """
        return self._engine.spec.obs.unpack(obs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of every env with `args` and `kwargs`.

        An attribute that is not callable is just read. Steps in flight are finished and kept.

        Returns:
            One result for each env.

        Raises:
            CallError: An env raised, or its result cannot be pickled. The engine is still usable.
            InputError: `name` is `reset`, `step` or `close`.
        """
        attributes.require_callable_name(_require_str(name))
        each = dict.fromkeys(range(self.num_envs), (name, args, kwargs))
        return self._engine.apply(attributes.call, each)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read the attribute `name` of every env, from the outermost wrapper that has it.

        Returns:
            One value for each env.

        Raises:
            MissingAttributeError: No layer of some env has it.
        """
        each = dict.fromkeys(range(self.num_envs), (_require_str(name),))
        return self._engine.apply(attributes.get_attr, each)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute on the wrapper that has it, or else on the innermost env.

        Args:
            name: The attribute's.
            values: One value for all the envs, or a list or tuple with one for each.

        Raises:
            InputError: A list has the wrong length.
            CallError: An env refused the value.
        """
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(
                f"set_attr({name!r}) got {len(values)} values for {self.num_envs} envs. "
                "To give every env the same list, pass [value] * num_envs"
            )
        each = {env: (_require_str(name), value) for env, value in enumerate(values)}
        self._engine.apply(attributes.set_attr, each)

    def render(self) -> tuple[Any, ...]:
        """`call("render")`. Give the envs their `render_mode` in `env_kwargs`.

        Returns:
            What each env's `render` returns.
        """
        return self.call("render")

    def snapshot(self) -> dict[str, Any]:
        """Save every native or JIT env as of the last batch: its state, generator and totals.

        In a pool, steps in flight are finished and saved too.

        Returns:
            A dict of bytes, strings and numbers, for `restore`. It can be pickled and kept.

        Raises:
            InputError: The envs are neither native nor JIT.
        """
        return self._engine.snapshot()

    def restore(self, snapshot: Mapping[str, Any]) -> Batch:
        """Put every env back as it was, so that the same actions give the same steps again.

        The engine may be another one, on any backend and with any workers. It needs no reset first.

        Args:
            snapshot: What `snapshot` returned. It can be restored any number of times.

        Returns:
            The batch that was the last when the snapshot was taken.

        Raises:
            InputError: The snapshot is of another env, number of envs or build, or is damaged. No
                env has changed.
        """
        self._engine.async_restore(snapshot)
        return self._engine.recv()

    def close(self) -> None:
        """Close every env and end the workers. Views of the block stay readable."""
        self._buffers = None
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"VecEnv(num_envs={self.num_envs}, num_workers={self.num_workers})"


def engine_of(envs: VecEnv) -> Engine:
    """The inner interface. A function, so that it is not among a VecEnv's public names."""
    return envs._engine  # noqa: SLF001


def _require_str(name: Any) -> str:
    if not isinstance(name, str):
        raise InputError(f"the name must be a str, got {describe(name)}")
    return name
