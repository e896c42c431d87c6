"""Random numbers for what an env holds but the env's own `reset` does not seed: a trained Agent."""

import numpy as np

# Sets this stream apart from `default_rng(seed)` and its children, which are the env's own.
_SPAWN_KEY = (0x6167656E, 0)


class EnvStream:
    """One env's stream. It depends only on the env's last seed, not on its number or worker.

    Few envs ever draw from it, so the generator is built at the first draw.
    """

    __slots__ = ("_generator", "_seed")

    def __init__(self) -> None:
        self._seed: int | None = None  # as for the env itself, no seed means an unpredictable one
        self._generator: np.random.Generator | None = None

    def restart(self, seed: int) -> None:
        self._seed, self._generator = seed, None

    def next_seed(self) -> int:
        """A seed for another library's generator."""
        if self._generator is None:
            sequence = np.random.SeedSequence(self._seed, spawn_key=_SPAWN_KEY)
            self._generator = np.random.default_rng(sequence)
        return int(self._generator.integers(2**63))
