"""How layers check their inputs: arrays, and padded sequences with their lengths.

A layer says by an attribute what it does with `(x, lengths)`:

- `takes_lengths`: it needs them to leave the padding out, as attention does.
- `_passes_lengths`: it treats each step alone, and returns `Padded(y, lengths)`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import as_values, for_device, is_array, is_float, is_whole


def float_type(what: str, dtype: Any) -> str:
    """The name of a float type, so that equal types make equal layers however they are given."""
    with contextlib.suppress(TypeError):
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype).name
    raise TypeError(f"{what} must be a float type, such as 'bfloat16' or 'float32', got {dtype!r}")


def array_input(x: Any) -> jax.Array:
    if is_padded(x):
        raise TypeError(
            "expected one array, got a pair that looks like (x, lengths). This layer cannot leave "
            "padding out, as attention, recurrent layers, norms, Dense and GlobalAvgPool can; give "
            "it x alone, or for two inputs give each its own layer with Parallel"
        )
    if isinstance(x, tuple | list | dict):
        raise TypeError(
            f"expected one array, got a {type(x).__name__} of {len(x)}; "
            "merge the inputs with Combine, or give each its own layer with Parallel"
        )
    if not (is_array(x) or isinstance(x, float | int)):
        raise TypeError(f"expected an array, got {type(x).__name__}; convert it with jnp.asarray")
    return jnp.asarray(for_device("the input", x))


def float_input(x: Any) -> jax.Array:
    array = array_input(x)
    if not is_float(array):
        raise TypeError(
            f"expected floating-point input, got {array.dtype}; "
            "convert it with x.astype('float32'), and divide 8-bit pixels by 255"
        )
    return array


def integer_input(what: str, x: Any) -> jax.Array:
    array = array_input(x)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{what} must be integers, got {array.dtype}; convert them with astype('int32')"
        )
    return array


def check_shape(x: jax.Array, fits: bool, expected: str, fix: str) -> None:
    if not fits:
        raise ValueError(f"expected input of shape {expected}, got {x.shape or 'a scalar'}; {fix}")


def spanned_shape(what: str, x: jax.Array, axes: int) -> tuple[int, ...]:
    """The shape of x's last `axes` axes, which must not reach the batch."""
    if x.ndim <= axes:
        raise ValueError(
            f"{what} over {axes} axes expects a batch axis before them, got shape {x.shape}; "
            "lower axes=, or use x[None] for one example"
        )
    return x.shape[-axes:]


def out_of_range(x: Any, stop: int) -> list[int]:
    """The integers of x that are not in `range(stop)`. A JAX transform hides them."""
    if isinstance(x, jax.core.Tracer) or not (is_array(x) or isinstance(x, int)):
        return []
    values = np.asarray(as_values("the input", x))
    return values[(values < 0) | (values >= stop)].tolist() if values.dtype.kind in "iu" else []


class Padded(NamedTuple):
    """Sequences and their lengths, as a layer hands them on."""

    x: Any
    lengths: Any


def is_padded(x: Any) -> bool:
    """Whether x has the form of `(sequences, lengths)`: floats with steps, or tokens."""
    if not isinstance(x, tuple | list) or len(x) != 2 or not hasattr(x[0], "dtype"):
        return False
    if isinstance(x[1], tuple | list):
        has_lengths = all(map(is_whole, x[1]))
    else:
        has_lengths = getattr(x[1], "ndim", 0) == 1 and not is_float(x[1])
    return has_lengths and x[0].ndim == (3 if is_float(x[0]) else 2)


def passes_lengths(forward: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Gives a `forward` that treats each step alone its floats, and hands any lengths on."""

    @functools.wraps(forward)
    def with_lengths(self: Any, scope: Any, x: Any) -> Any:
        if not is_padded(x):
            return forward(self, scope, float_input(x))
        return Padded(forward(self, scope, padded_sequences(*x)[0]), x[1])

    return with_lengths


def named_inputs(x: Any, *optional: str) -> dict[str, Any]:
    """An array, a pair `(x, lengths)` or a dict, as a dict of "x", "lengths" and `optional`."""
    names = ("x", "lengths", *optional)
    if isinstance(x, tuple | list):
        is_pair = len(x) == 2 and getattr(x[1], "ndim", 1) < 2
        given = {"x": x[0], "lengths": x[1]} if is_pair else {}
    else:
        given = dict(x) if isinstance(x, Mapping) else {"x": x}
    if "x" not in given or not set(given) <= set(names):
        got = f"the keys {list(given)}" if given else f"shapes {jax.tree.map(np.shape, x)}"
        raise TypeError(
            "expected an array, a pair (x, lengths) with one length an example, or a dict with "
            f"'x' and any of {list(names[1:])}, got {got}"
        )
    return dict.fromkeys(names) | given


def padded_sequences(x: Any, lengths: Any) -> tuple[jax.Array, Any]:
    """x with zeros in its padding, and which steps are real: (batch, time), or None for all.

    A length that x cannot have raises. Where only its shape is known, the example becomes NaN.
    """
    x = float_input(x)
    if x.ndim != 3 or x.shape[1] == 0:
        raise ValueError(
            f"expected sequences of shape (batch, time, inputs) with a step or more, got {x.shape}"
            "; x[None] adds a batch axis, x[..., None] an axis of one input, and Reshape joins axes"
        )
    if lengths is None:
        return x, None
    given = jnp.asarray(lengths) if isinstance(lengths, tuple | list) else lengths
    steps, lengths = x.shape[1], integer_input("lengths", given)
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"lengths must have shape {x.shape[:1]}, got {lengths.shape}")
    if bad := out_of_range(given, steps + 1):
        raise ValueError(
            f"lengths must be from 0 to the {steps} steps given, got {bad[0]}; if they come from "
            "an attention_mask, pad at the end"
        )
    lengths = lengths.astype(int)[:, None]
    impossible = (lengths < 0) | (lengths > steps)
    real = (jnp.arange(steps)[None] < lengths) | impossible
    # A select and not a product, so that NaN in the padding reaches no value and no gradient.
    x = jnp.where(real[..., None], x, 0)
    return jnp.where(impossible[..., None], jnp.nan, x), real


def padded_tokens(tokens: Any, lengths: Any) -> tuple[jax.Array, jax.Array]:
    """As `padded_sequences`, for (batch, time) indices. -1, which `Embed` refuses, marks NaN."""
    tokens = integer_input("indices", tokens).astype(int)
    marks, real = padded_sequences(jnp.zeros((*tokens.shape, 1)), lengths)
    return jnp.where(jnp.isnan(marks[..., 0]), -1, jnp.where(real, tokens, 0)), real
