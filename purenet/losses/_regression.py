"""Squared error."""

from typing import Any

import jax
import jax.numpy as jnp

from purenet.losses._operands import checked_by, shape_of, widened


def _check_shapes(outputs: Any, targets: Any) -> None:
    shape, target_shape = shape_of("outputs", outputs), shape_of("targets", targets)
    if shape not in (target_shape, (*target_shape, 1)) and (*shape, 1) != target_shape:
        raise ValueError(
            f"outputs of shape {shape} need targets of that shape, got {target_shape}; "
            "they are never broadcast, so turn class numbers into rows with jax.nn.one_hot"
        )


@checked_by(_check_shapes)
def squared_error(outputs: Any, targets: Any) -> jax.Array:
    """The mean over each example's features of `(outputs - targets) ** 2`, with no factor 1/2.

    outputs: (batch, ...) -> (batch,). targets have the same shape, give or take a last axis of 1.
    """
    _check_shapes(outputs, targets)
    error = widened(outputs) - widened(targets).reshape(outputs.shape)
    return jnp.square(error).mean(tuple(range(1, error.ndim)))
