"""`attention`, and its two halves for the layer, which adds dropout and a cache.

The forward pass, the gradient and the tangent each take the first path that fits:

    cudnn    on a GPU, in bfloat16 or float16, with no mask, bias or dropout (`cudnn.py`)
    cpu      a generated kernel, for all but few queries and small matrices (`native.py`)
    blocks   plain JAX, for long sequences (`blocks.py`)
    cpu      short sequences on a CPU: the same code, with one block
    xla      short sequences on a GPU (`reference.py`)

The first three take memory linear in the length. The whole matrix is held by the other two, by
second derivatives, by an export with a symbolic length, and for the gradient of a full bias.
"""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purenet.core import wide_type
from purenet.kernels import _settings
from purenet.kernels._primitive import run
from purenet.kernels._window import floats
from purenet.kernels.dot_attention.ops import Attend
from purenet.kernels.dot_attention.reference import quarantined as quarantined


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """`softmax(scale * query @ key.T + bias) @ value` for each head.

    The result has the shape of `query`, with the size of `value`. A query that sees no key gives
    zeros. A hidden key and its value may hold anything, NaN too, and change no result and no
    gradient. Higher derivatives are shielded too, while their tangents stay finite. A query that
    sees a key or a value that is not finite gives NaN. Prefer `causal` and lengths to a mask that
    says the same: they take no memory, and let faster paths run.

        y = pn.kernels.attention(query, key, value, causal=True)

    Args:
        query: floats, (batch, queries, heads, size).
        key: (batch, keys, key heads, size). With fewer heads than `query`, each serves a run of
            `heads // key heads` of the query's.
        value: like `key`, with any size. All three are promoted to one type, and the softmax is in
            float32 or wider.
        causal: a query sees the keys up to its own place. It needs a key for each query.
        lengths: integers, (batch,). The queries past them are never read, and give zeros.
        key_lengths: the same for keys and values; padded self-attention needs both. A length that
            is out of range raises, or under `jit` makes its example NaN.
        mask: booleans, true where a query may see a key. It broadcasts to
            (batch, heads, queries, keys).
        bias: floats that broadcast to the same shape. -inf hides a key.
        scale: a number, by default `size ** -0.5`.
    """
    query, key, value = _sequences(query, key, value)
    if causal or mask is not None or bias is not None:
        key, value = quarantined(key, value)
    limits: Any = {"lengths": lengths, "key_lengths": key_lengths, "mask": mask, "bias": bias}
    return attend(query, key, value, causal=causal, scale=scale, **limits)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    dropout: jax.Array | None = None,
) -> jax.Array:
    """`attention` to keys and values that are `quarantined` if any can be hidden.

    A cache does that once for each step. `dropout` is shaped as a bias, and multiplies the weights.
    """
    query, key, value = _sequences(query, key, value)
    (batch, queries, heads, size), keys = query.shape, key.shape[1]
    if causal and queries != keys:
        raise ValueError(
            f"attention: causal needs a key for each query, got {queries} queries and {keys} "
            "keys; pass a mask that says how they line up"
        )
    given, shape = {}, (batch, heads, queries, keys)
    if lengths is not None or key_lengths is not None:
        given["lengths"], [query] = _padded("lengths", lengths, query)
        given["key_lengths"], [key, value] = _padded("key_lengths", key_lengths, key, value)
    if mask is not None:
        given["mask"] = _matrix("mask", _booleans(mask), shape)
    if bias is not None:
        bias = floats("attention", "bias", bias).astype(wide_type(query))
        given["bias"] = _matrix("bias", bias, shape)
    if dropout is not None:
        given["dropout"] = _matrix("dropout", dropout, shape)
    if scale is not None and (factor := jnp.shape(scale)):
        raise ValueError(f"attention: scale must be one number, but it has shape {factor}")
    if 0 in (*query.shape, *value.shape):
        return jnp.zeros((batch, queries, heads, value.shape[3]), query.dtype)
    if scale is None:
        scale = 1 / math.sqrt(size)
    elif not isinstance(scale, numbers.Real):  # An array, which may be learned.
        query, scale = (query.astype(wide_type(query)) * scale).astype(query.dtype), 1
    op = Attend(bool(causal), float(scale), tuple(given), _settings.current().deterministic)
    if value.shape[3] == size:
        return run(op, query, key, value, *given.values())[0]
    gaps = ((x, max(size, value.shape[3]) - x.shape[3]) for x in (query, key, value))
    widened = (jnp.pad(x, [(0, 0)] * 3 + [(0, gap)]) for x, gap in gaps)
    return run(op, *widened, *given.values())[0][..., : value.shape[3]]


def _sequences(*arrays: ArrayLike) -> list[jax.Array]:
    named = zip(("query", "key", "value"), arrays, strict=True)
    query, key, value = sequences = [floats("attention", name, x) for name, x in named]
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if any(x.ndim != 4 for x in sequences):
        raise ValueError(
            f"attention: each array must be (batch, steps, heads, size), {shapes}; x[None] adds a "
            "batch axis, and x[:, :, None] one head"
        )
    if key.shape[:3] != value.shape[:3] or query.shape[::3] != key.shape[::3]:
        raise ValueError(
            "attention: key must have the batch and the size of query, and value the batch, the "
            f"steps and the heads of key, {shapes}"
        )
    if key.shape[2] == 0 or query.shape[2] % key.shape[2]:
        raise ValueError(
            f"attention: the key's {key.shape[2]} heads must divide the query's {query.shape[2]}, "
            f"{shapes}; the axes are (batch, steps, heads, size)"
        )
    return [x.astype(jnp.result_type(*sequences)) for x in sequences]


def _padded(name: str, given: Any, *sequences: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """The lengths, and the sequences with zeros past them, so that NaN there reaches nothing."""
    batch, steps = sequences[0].shape[:2]
    if given is None:
        return jnp.full(batch, steps, "int32"), list(sequences)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    lengths: Any = jnp.asarray(given) if traced else np.asarray(given)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(
            f"attention: {name} must hold integers, one for each example, but it is "
            f"{lengths.dtype}; for booleans that mark the real steps, pass their sum(1)"
        )
    if lengths.shape != (batch,):
        raise ValueError(f"attention: {name} must have shape {(batch,)}, got {lengths.shape}")
    if not traced and (bad := lengths[(lengths < 0) | (lengths > steps)]).size:
        raise ValueError(f"attention: {name} must be from 0 to the {steps} steps, got {bad[0]}")
    lengths = jnp.asarray(lengths).astype("int32")
    impossible = (lengths < 0) | (lengths > steps)
    lengths = jnp.where(impossible, steps, lengths)
    real = (jnp.arange(steps, dtype="int32")[None] < lengths[:, None])[..., None, None]
    spoiled = impossible[:, None, None, None]
    return lengths, [jnp.where(spoiled, jnp.nan, jnp.where(real, x, 0)) for x in sequences]


def _booleans(given: ArrayLike) -> jax.Array:
    mask = jnp.asarray(given)
    if mask.dtype != bool:
        raise TypeError(
            "attention: mask must be boolean, and true where a query may see a key, but it is "
            f"{mask.dtype}; write mask != 0 for ones and zeros, or pass what is added as bias"
        )
    return mask


def _matrix(name: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    full = (1,) * (4 - array.ndim) + array.shape
    if len(full) != 4 or any(size not in (1, n) for size, n in zip(full, shape, strict=True)):
        raise ValueError(
            f"attention: {name} must broadcast to (batch, heads, queries, keys) = {shape}, got "
            f"{array.shape}; write {name}[:, None] for (batch, queries, keys), or "
            f"{name}[:, None, None] for (batch, keys)"
        )
    return array.reshape(full)
