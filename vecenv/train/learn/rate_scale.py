"""Keeps PPO's steps small after cloning.

A clone is far surer of its actions than a new policy, so the usual learning rate moves it much
further, and its critic has yet to see the clone's own mistakes. A few such updates can undo it.
"""

from dataclasses import dataclass

_FIRST_SCALE, _LEAST_SCALE = 0.02, 0.001
_SMALL_KL, _LARGE_KL = 0.004, 0.012


@dataclass
class LearningRateScale:
    scale: float = _FIRST_SCALE  # of the learning rate

    def follow(self, approx_kl: float) -> None:
        """Call this after each update. The scale grows slowly, and falls at once."""
        if approx_kl > _LARGE_KL:
            self.scale = max(_LEAST_SCALE, self.scale / 2)
        elif approx_kl < _SMALL_KL:
            self.scale = min(1.0, self.scale * 1.1)
