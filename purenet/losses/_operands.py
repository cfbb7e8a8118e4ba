"""What every loss does with its two arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from purenet.core import for_device

Function = TypeVar("Function", bound=Callable[..., Any])


def checked_by(check: Callable[[Any, Any], None]) -> Callable[[Function], Function]:
    """Gives a loss its `check` attribute."""

    def attach(function: Function) -> Function:
        function.check = check  # type: ignore[attr-defined]
        return function

    return attach


def shape_of(what: str, value: Any) -> tuple[int, ...]:
    if not hasattr(value, "shape"):
        raise TypeError(
            f"{what} must be one array, got {type(value).__name__}; "
            "for several, write a loss that picks or adds them"
        )
    return tuple(value.shape)


def widened(value: Any) -> jax.Array:
    """As float32, or float64 where it is that already. Integers then cannot wrap around."""
    array = jnp.asarray(for_device("an operand", value))
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def check_same_shape(outputs: Any, targets: Any) -> None:
    shape, target_shape = shape_of("outputs", outputs), shape_of("targets", targets)
    if shape not in (target_shape, (*target_shape, 1)) and (*shape, 1) != target_shape:
        raise ValueError(
            f"outputs of shape {shape} need targets of that shape, got {target_shape}; "
            "they are never broadcast, so turn class numbers into rows with jax.nn.one_hot"
        )


def paired(outputs: Any, targets: Any) -> tuple[jax.Array, jax.Array]:
    """Both widened, at the shape of `outputs`. They may differ by a last axis of 1 and no more."""
    check_same_shape(outputs, targets)
    return widened(outputs), widened(targets).reshape(outputs.shape)


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    """NaN where a target is not valid. No gradient comes back from there, so it can be masked."""
    return jnp.where(valid, values, jnp.nan)


def example_means(values: jax.Array) -> jax.Array:
    return values.mean(tuple(range(1, values.ndim)))


def weighted_surprise(weights: jax.Array, log_probabilities: jax.Array) -> jax.Array:
    """`-weights * log_probabilities`, where an impossible outcome of no weight gives 0, not NaN."""
    ruled_out = (weights == 0) & jnp.isneginf(log_probabilities)
    return -weights * jnp.where(ruled_out, 0, log_probabilities)
