"""Loops over a batch in slices, so that what a form copies out stays in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def summed(function: Callable[..., jax.Array], most: int, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, where it sums over the examples. A slice has at most `most`."""
    size = _size(arrays[0], most)
    if size == arrays[0].shape[0]:
        return function(*arrays)

    def part(start: int | jax.Array, count: int) -> jax.Array:
        return function(*(lax.dynamic_slice_in_dim(array, start, count) for array in arrays))

    whole, rest = divmod(len(arrays[0]), size)
    first = part(whole * size, rest) if rest else jnp.zeros_like(jax.eval_shape(function, *arrays))
    return lax.fori_loop(0, whole, lambda number, total: total + part(number * size, size), first)


def _size(x: jax.Array, most: int) -> int:
    """The size of slices that are as even as they can be."""
    batch = x.shape[0]
    if not isinstance(batch, int) or batch <= max(most, 1):  # An export's may be symbolic.
        return batch
    count = -(-batch // max(most, 1))
    return -(-batch // count)
