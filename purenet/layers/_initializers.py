"""The default initializers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Initializer = Callable[[jax.Array, Any, Any], Any]
"""`init(key, shape, dtype) -> array`, as in `jax.nn.initializers`."""

_MASS = math.erf(math.sqrt(2))  # Of a standard normal within two deviations.
_DEVIATION = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _MASS)  # Of that part.


def lecun_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A normal cut at two deviations and scaled to variance 1 / fan-in, as Flax's default is."""
    fan_in = max(math.prod(shape[:-1]), 1)
    scale = math.sqrt(2 / fan_in) / _DEVIATION
    return (jax.lax.erf_inv(_uniform(key, shape) * _MASS) * scale).astype(dtype)


def embedding_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A normal of variance 1 / features, as Flax's default for embeddings is."""
    return (jax.lax.erf_inv(_uniform(key, shape)) * math.sqrt(2 / shape[-1])).astype(dtype)


def orthogonal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A square orthogonal matrix, each as likely as any other."""
    q, r = jnp.linalg.qr(jax.lax.erf_inv(_uniform(key, shape)))
    # QR leaves each column's sign open, and the library's choice is not a fair one.
    return jnp.where(jnp.diagonal(r)[None] < 0, -q, q).astype(dtype)


def _uniform(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The odd multiples of 2**-24 in (-1, 1): symmetric, and exact in float32.

    It starts from raw bits because JAX has flags that change how bits become floats, and a seed
    must keep its weights when their defaults move.
    """
    bits = jax.random.bits(key, tuple(shape), jnp.uint32)
    return (((bits >> 7) | 1).astype(jnp.int32) - 2**24).astype(jnp.float32) * 2.0**-24
