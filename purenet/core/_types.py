"""The types of arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def wide(dtype: Any) -> Any:
    """The type for sums and statistics of values of `dtype`: float32 or wider."""
    return jnp.promote_types(dtype, jnp.float32)


def wide_type(x: jax.Array) -> jnp.dtype:
    """The `wide` type of an array, for its sums and statistics: float32 or wider."""
    return wide(x.dtype)


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def widened(leaf: jax.Array) -> jax.Array:
    """In float32, if it is a narrower float."""
    return leaf.astype(wide(leaf.dtype)) if is_float(leaf) else leaf


def unsharded(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Shapes and types alone, with no sharding."""
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
