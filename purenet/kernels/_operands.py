"""Checks of the arrays that users hand to convolutions and pools."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_SPATIAL_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def floats(op: str, name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: {name} must hold floats, but it is {array.dtype}; convert it first, "
            f"as in {name}.astype('float32') (and divide 8-bit pixels by 255)"
        )
    return array


def channels_last(op: str, value: ArrayLike, rank: int, source: str) -> jax.Array:
    """`value` as a float batch with `rank` spatial axes, the number that `source` asks for."""
    x = floats(op, "x", value)
    if rank not in _SPATIAL_AXES:
        raise ValueError(f"{op}: {source} must have 1, 2 or 3 spatial axes, but it has {rank}")
    if x.ndim != rank + 2:
        advice = "; x[None] adds a batch axis, x[..., None] a channel" * (x.ndim < rank + 2)
        raise ValueError(
            f"{op}: {source} needs x as (batch, {_SPATIAL_AXES[rank]}, channels), "
            f"but x has shape {x.shape}{advice}"
        )
    return x
