"""Masks, which move with their pictures, and the values that fill both."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def each_mask(change: Callable[[Any], Any], targets: Any, shape: tuple[int, ...]) -> Any:
    """`change` gets each mask with one axis of channels. shape: (batch, height, width)."""

    def changed(mask: Any) -> jax.Array:
        if jnp.shape(mask)[:3] != shape:
            raise ValueError(
                f'with targets="mask", each target needs a label for each pixel: shape {shape}, '
                f"or that with channels last, got {jnp.shape(mask)}"
            )
        result = change(jnp.reshape(mask, (*shape, -1)))
        return result.reshape(*result.shape[:3], *mask.shape[3:])

    return jax.tree.map(changed, targets)


def check_fill(option: str, fill: float, what: str, dtype: Any) -> float:
    """`fill` as a number that leaves an array's type alone."""
    if jnp.issubdtype(dtype, jnp.floating):
        return fill
    if dtype == jnp.bool_ and fill in (0, 1):
        return bool(fill)
    integers = jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype)
    if not integers or fill % 1 or not integers.min <= fill <= integers.max:
        raise TypeError(
            f"augmentation with {option}={fill:g} cannot keep {what} of {dtype}; "
            f"convert them with x.astype('float32'), or give a {option} that they can hold"
        )
    return int(fill)
