"""The optimizer of `sprint` and `accurate`: Muon for the inner kernels, and Adam for the rest."""

import dataclasses
from typing import Any

import jax
import optax

from experiments._recipe import Recipe

HEAD = "head"
"""The name of the last layer, which Adam trains."""
_WARM_UP, _DECAY_FROM = 0.05, 0.2  # Shares of all steps.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon:
    """Muon makes each kernel's update orthogonal, so that its weak directions learn as well.

    Both rates rise from a tenth, hold, and fall in a line to `last_share` of their peak.
    """

    momentum: float
    weight_decay: float
    adam_rate: float
    last_share: float = 0.0

    def __call__(self, recipe: Recipe, steps_per_epoch: int) -> optax.GradientTransformation:
        assert recipe.epochs is not None
        steps = recipe.epochs * steps_per_epoch
        return optax.contrib.muon(
            self._schedule(recipe.learning_rate, steps),
            beta=self.momentum,
            weight_decay=self.weight_decay,
            adam_learning_rate=self._schedule(self.adam_rate, steps),
            adam_b1=0.8,
            adam_b2=0.95,
            muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(_axes, params),
        )

    def _schedule(self, peak: float, steps: int) -> optax.Schedule:
        hold_until = int(steps * _DECAY_FROM)
        rise = optax.linear_schedule(peak / 10, peak, max(1, int(steps * _WARM_UP)))
        fall = optax.linear_schedule(peak, peak * self.last_share, steps - hold_until)
        return optax.join_schedules([rise, fall], [hold_until])


def _axes(path: Any, leaf: jax.Array) -> Any:
    """A kernel as a matrix from all its inputs to its outputs, or None for Adam's leaves."""
    if leaf.ndim < 2 or path[0].key == HEAD:
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1)
