"""The inputs of layers over sequences: several arrays under names, and padding."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.layers._checks import float_input, integer_input, known_values


def named_inputs(x: Any, *optional: str) -> dict[str, Any]:
    """An array, a pair `(x, lengths)` or a dict, as a dict of "x", "lengths" and `optional`."""
    names = ("x", "lengths", *optional)
    if isinstance(x, Mapping):
        given = dict(x)
    elif isinstance(x, tuple | list):
        is_pair = len(x) == 2 and getattr(x[1], "ndim", 1) < 2
        given = {"x": x[0], "lengths": x[1]} if is_pair else {}
    else:
        given = {"x": x}
    if "x" not in given or not set(given) <= set(names):
        got = (
            f"the keys {list(x)}"
            if isinstance(x, Mapping)
            else f"shapes {jax.tree.map(np.shape, x)}"
        )
        raise TypeError(
            "expected an array, a pair (x, lengths) with one length an example, or a dict with "
            f"'x' and any of {list(names[1:])}, got {got}"
        )
    return dict.fromkeys(names) | given


def padded_sequences(x: Any, lengths: Any) -> tuple[jax.Array, jax.Array | None]:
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
    lengths = jnp.asarray(lengths) if isinstance(lengths, tuple | list) else lengths
    steps, known = x.shape[1], known_values(lengths)
    lengths = integer_input("lengths", lengths)
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"lengths must have shape {x.shape[:1]}, got {lengths.shape}")
    if known is not None and (bad := known[(known < 0) | (known > steps)]).size:
        raise ValueError(f"lengths must be from 0 to the {steps} steps given, got {bad[0]}")
    lengths = lengths.astype(int)[:, None]
    impossible = (lengths < 0) | (lengths > steps)
    real = (jnp.arange(steps)[None] < lengths) | impossible
    # A select and not a product, so that NaN in the padding reaches no value and no gradient.
    x = jnp.where(real[..., None], x, 0)
    return jnp.where(impossible[..., None], jnp.nan, x), real
