"""Checks of the settings and inputs that several layers share."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import as_values, check_count, for_device, is_array, is_float, is_whole


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"a name must be a non-empty string without '/', got {name!r}")


def float_type(what: str, dtype: Any) -> str:
    """The name of a float type, so that equal types make equal layers however they are given."""
    with contextlib.suppress(TypeError):
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype).name
    raise TypeError(f"{what} must be a float type, such as 'bfloat16' or 'float32', got {dtype!r}")


def check_window(what: str, window: Any) -> None:
    if not isinstance(window, tuple) or not window:
        size = window if isinstance(window, int) else 3
        raise TypeError(
            f"{what} must be a tuple with a size for each spatial axis, got {window!r}; "
            f"write ({size}, {size}) for images or ({size},) for sequences"
        )
    for size in window:
        check_count(f"each size in {what}", size)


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
    if not jnp.issubdtype(array.dtype, jnp.floating):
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


def known_values(x: Any) -> np.ndarray | None:
    """x's values, or None if they are no integers, or a JAX transform hides them."""
    if isinstance(x, jax.core.Tracer) or not (is_array(x) or isinstance(x, int)):
        return None
    values = np.asarray(as_values("the input", x))
    return values if values.dtype.kind in "iu" else None


def spatial_input(x: Any, window: tuple[int, ...]) -> jax.Array:
    """x: (batch, one axis for each size in the window, channels)."""
    array = float_input(x)
    if array.ndim != len(window) + 2:
        axes = {1: "length", 2: "height, width"}.get(len(window), f"{len(window)} spatial axes")
        fix = (
            "add the missing axis: x[..., None] for one channel, x[None] for one example"
            if array.ndim < len(window) + 2
            else "give the window a size for each spatial axis"
        )
        raise ValueError(
            f"a window of {window} expects input of shape (batch, {axes}, channels), "
            f"got {array.shape}; {fix}"
        )
    return array


def is_padded(x: Any) -> bool:
    """Whether x has the form of `(sequences, lengths)`: floats with steps, or tokens."""
    if not isinstance(x, tuple | list) or len(x) != 2 or not hasattr(x[0], "dtype"):
        return False
    if isinstance(x[1], tuple | list):
        has_lengths = all(map(is_whole, x[1]))
    else:
        has_lengths = getattr(x[1], "ndim", 0) == 1 and not is_float(x[1])
    return has_lengths and x[0].ndim == (3 if is_float(x[0]) else 2)
