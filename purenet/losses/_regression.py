"""Squared, absolute and Huber error."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.losses._operands import check_same_shape, checked_by, example_means, nan_unless, paired
from purenet.losses._settings import number


@checked_by(check_same_shape)
def squared_error(outputs: Any, targets: Any) -> jax.Array:
    """The mean over each example's features of `(outputs - targets) ** 2`, with no factor 1/2.

    outputs: (batch, ...) -> (batch,). targets have the same shape, give or take a last axis of 1.
    """
    return example_means(jnp.square(_error(outputs, targets)))


@checked_by(check_same_shape)
def absolute_error(outputs: Any, targets: Any) -> jax.Array:
    """The mean of `abs(outputs - targets)`. Shapes are as in `squared_error`."""
    error = _error(outputs, targets)
    return example_means(error * jnp.sign(error))  # Not abs, whose gradient at 0 is 1.


@dataclasses.dataclass(frozen=True)
class HuberError:
    """The mean of `error ** 2 / 2` up to `delta`, and of `delta * (abs(error) - delta / 2)` beyond.

    Shapes are as in `squared_error`.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", number("delta", self.delta))
        if not 0 < self.delta < math.inf:
            raise ValueError(f"delta must be finite and above 0, got {self.delta}")

    def __call__(self, outputs: Any, targets: Any) -> jax.Array:
        return example_means(optax.losses.huber_loss(_error(outputs, targets), delta=self.delta))

    def check(self, outputs: Any, targets: Any) -> None:
        check_same_shape(outputs, targets)


@checked_by(check_same_shape)
def huber_error(outputs: Any, targets: Any) -> jax.Array:
    """`HuberError` with a `delta` of 1."""
    return HuberError()(outputs, targets)


def _error(outputs: Any, targets: Any) -> jax.Array:
    outputs, targets = paired(outputs, targets)
    return nan_unless(~jnp.isnan(targets), outputs - targets)
