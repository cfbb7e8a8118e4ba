"""What every loss does with its two arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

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
    array = jnp.asarray(value)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)
