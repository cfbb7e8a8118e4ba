"""Padded sequences: how a layer takes `(x, lengths)`, and how containers bring it the lengths.

A layer says by an attribute what it does with them:

- `takes_lengths`: it needs them to leave the padding out, as attention does.
- `_passes_lengths`: it treats each step alone, and returns `Padded(y, lengths)`.
- `_first_layers`: it is a container that gives its input to these, with `run_child`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.layers._adapters import LoRA
from purenet.layers._checks import float_input, integer_input, is_padded, known_values
from purenet.layers._layer import Function, Layer, Scope


class Padded(NamedTuple):
    """Sequences and their lengths, as a layer hands them on."""

    x: Any
    lengths: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Carried:
    """Sequences from a layer that returns no lengths, such as attention. Containers keep those."""

    x: Any
    lengths: Any
    steps: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """The shape (batch, steps) that the lengths belong to."""


def passes_lengths(forward: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Lets the `forward` of a layer that treats each step alone take and give `(x, lengths)`."""

    @functools.wraps(forward)
    def with_lengths(self: Any, scope: Any, x: Any) -> Any:
        if not is_padded(x):
            return forward(self, scope, x)
        return Padded(forward(self, scope, padded_sequences(*x)[0]), x[1])

    return with_lengths


def padded_tokens(tokens: Any, lengths: Any) -> tuple[jax.Array, jax.Array]:
    """As `padded_sequences`, for (batch, time) indices. -1, which `Embed` refuses, marks NaN."""
    tokens = integer_input("indices", tokens).astype(int)
    marks, real = padded_sequences(jnp.zeros((*tokens.shape, 1)), lengths)
    assert real is not None
    return jnp.where(jnp.isnan(marks[..., 0]), -1, jnp.where(real, tokens, 0)), real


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


def run_child(scope: Scope, name: str, layer: Layer, x: Any, first: Layer | None = None) -> Any:
    """`scope.run` that keeps x's lengths. A fused layer takes what the `first` of its layers does.

    A plain pair counts as `(x, lengths)` only where a layer takes it so, since it may be any two
    inputs. A `Padded` goes to every layer but a function, so one that would read padding raises.
    """
    own = _unwrapped(first or layer)
    if isinstance(x, Carried):
        if hasattr(own, "_first_layers"):
            y = scope.run(name, layer, x)
        elif is_padded(pair := (x.x, x.lengths)) and getattr(own, "takes_lengths", False):
            y = scope.run(name, layer, pair)
            y = y[0] if is_padded(y) else y
        else:
            y = scope.run(name, layer, x.x)
        return carried(y, x.lengths, x.steps)
    if isinstance(x, Mapping) and _expects_lengths(own):
        y = scope.run(name, layer, x)
        if "x" in x and x.get("lengths") is not None:
            return carried(y, x["lengths"], jnp.shape(x["x"])[:2])
        if "attention_mask" not in x:
            return y
        # No length tells where other padding is, so a layer that asks gets an impossible one.
        mask = jnp.asarray(x["attention_mask"])
        is_at_the_end = (mask[:, 1:] <= mask[:, :-1]).all(1)
        return carried(y, jnp.where(is_at_the_end, (mask != 0).sum(1), -1), mask.shape)
    if not has_lengths(own, x):
        return scope.run(name, layer, x)
    is_function, steps = isinstance(own, Function), x[0].shape[:2]
    y = scope.run(name, layer, x[0] if is_function else x)
    if is_function and getattr(y, "shape", ())[:-1] == steps:
        return Padded(y, x[1])
    return Padded(*y) if is_padded(y) else carried(y, x[1], steps)


def has_lengths(layer: Layer, x: Any) -> bool:
    """Whether x is `(x, lengths)` to this layer."""
    return isinstance(x, Padded) or (is_padded(x) and _expects_lengths(layer))


def carried(y: Any, lengths: Any, steps: tuple[int, ...]) -> Any:
    """y with the lengths, if one of its arrays still has those steps and it brings no others."""
    has_steps = any(jnp.shape(leaf)[:-1] == steps for leaf in jax.tree.leaves(y))
    return Carried(y, lengths, steps) if has_steps and not is_padded(y) else y


def bare(x: Any) -> Any:
    return x.x if isinstance(x, Padded | Carried) else x


def _unwrapped(layer: Any) -> Any:
    if isinstance(layer, LoRA):
        return _unwrapped(layer.model)
    return _unwrapped(layer._shown) if hasattr(layer, "_shown") else layer


def _expects_lengths(layer: Any) -> bool:
    """Whether a pair can be nothing but `(x, lengths)` to it."""
    layer = _unwrapped(layer)
    if hasattr(layer, "_first_layers"):
        return any(map(_expects_lengths, layer._first_layers))
    return getattr(layer, "takes_lengths", False) or hasattr(layer, "_passes_lengths")
