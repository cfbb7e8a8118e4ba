"""Attention in plain JAX, with its whole matrix. This defines the result.

`logits` alone says which keys are hidden, on every path. A hidden key's logit is replaced by -inf,
so its weight is exactly 0 whatever the key and the bias hold.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from purenet.core import wide_type


class Inputs(NamedTuple):
    """A call's arrays, and its static `causal` and `scale`.

    query: (batch, queries, heads, size). key, value: (batch, keys, key heads, size).
    lengths, key_lengths: int32 (batch,), both or neither. The steps past them hold zeros.
    mask, bias, dropout: (batch, heads, queries, keys), where any size may be 1. `dropout` holds a
    factor for each weight.
    """

    causal: bool
    scale: float
    query: Any
    key: Any
    value: Any
    lengths: Any = None
    key_lengths: Any = None
    mask: Any = None
    bias: Any = None
    dropout: Any = None


class Attended(NamedTuple):
    """The result, and each query's statistics: a weight is `exp(logit - top) / total`.

    They are not joined into one logarithm, in which a top of -1e9 would swallow the total.
    result: (batch, queries, heads, size). top, total: (batch, queries, heads, 1), in the wide type.
    """

    result: jax.Array
    top: jax.Array
    total: jax.Array


def attend(inputs: Inputs) -> Attended:
    (batch, queries, heads, size), (_, keys, key_heads, _) = inputs.query.shape, inputs.key.shape
    grouped = (batch, key_heads, heads // key_heads, queries)
    query = inputs.query.reshape(batch, queries, *grouped[1:3], size)
    products = product("bqhgd,bkhd->bhgqk", query, inputs.key)
    scores = logits(inputs, products.reshape(batch, heads, queries, keys))
    top = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min))
    weights = jnp.exp(scores - top)
    total = nonzero(weights.sum(-1, keepdims=True))
    weights = jnp.where(weights == 0, 0, weights / total)  # No gradient passes a weight of 0.
    weights = weights if inputs.dropout is None else weights * inputs.dropout
    result = product("bhgqk,bkhd->bqhgd", weights.reshape(*grouped, keys), inputs.value)
    result = result.reshape(inputs.query.shape).astype(inputs.query.dtype)
    return Attended(result, top.swapaxes(1, 2), total.swapaxes(1, 2))


def logits(
    inputs: Inputs, products: jax.Array, first_query: Any = 0, first_key: Any = 0
) -> jax.Array:
    """Scales and biases the products (batch, heads, queries, keys); -inf where a key is hidden."""
    query = first_query + lax.broadcasted_iota("int32", (1, 1, products.shape[2], 1), 2)
    key = first_key + lax.broadcasted_iota("int32", (1, 1, 1, products.shape[3]), 3)
    conditions = [] if inputs.mask is None else [inputs.mask]
    if inputs.causal:
        conditions.append(key <= query)
    if inputs.lengths is not None:
        conditions.append(query < inputs.lengths[:, None, None, None])
        conditions.append(key < inputs.key_lengths[:, None, None, None])
    scores = products * inputs.scale
    if inputs.bias is not None:
        scores += inputs.bias
        conditions.append(inputs.bias != -jnp.inf)
    for condition in conditions:
        scores = jnp.where(condition, scores, -jnp.inf)
    return scores


def product(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum that sums in the wide type."""
    factor = factor_type(right)
    return jnp.einsum(
        axes, left.astype(factor), right.astype(factor), preferred_element_type=wide_type(right)
    )


def factor_type(x: jax.Array) -> jnp.dtype:
    """Float16 is widened: CPUs lack its product, and small weights would underflow in it."""
    return x.dtype if x.dtype == jnp.bfloat16 else wide_type(x)


def quarantined(key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Makes each key NaN that is not finite or whose value is not, and the values finite.

    A weight of 0 cannot cancel a NaN in a value, but a hidden key's logit is replaced. So after
    this, the NaN reaches just the queries that see its key.
    """
    sound = jnp.isfinite(key).all(-1, keepdims=True) & jnp.isfinite(value).all(-1, keepdims=True)
    return key + jnp.where(sound, 0, jnp.nan).astype(key.dtype), finite(value)


def finite(x: jax.Array) -> jax.Array:
    """x with zeros for its NaNs and infinities, which a weight of 0 would not cancel."""
    return jnp.where(jnp.isfinite(x), x, 0)


def nonzero(total: jax.Array) -> jax.Array:
    """A query that sees no key has weights of 0, and so a result and gradients of 0."""
    return jnp.where(total == 0, 1, total)
