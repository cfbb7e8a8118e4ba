"""Losses of a language model that never hold the logits of all tokens at once.

The model notes how its logits follow from its features. A loss that is given those very logits
computes them again, a slice of the steps at a time. Nothing then reads the whole array, so the
compiler drops it. Any other use of the logits gets them as they are, so no result depends on this.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import for_device

_MOST_WHOLE = 2**24  # Up to so many logits, a second pass through the head is not worth its time.
_MOST_IN_A_SLICE = 2**23


class Head(NamedTuple):
    """`logits` is `function(features)`, which treats each step of (batch, steps, width) alone."""

    logits: jax.Array
    function: Callable[[jax.Array], jax.Array]
    features: jax.Array

    def in_slices(self, measure: Callable[[Any, Any], Any], labels: Any) -> Any:
        """`measure(logits, labels)`, for a measure that gives a value for each step alone."""
        batch, steps, vocabulary = self.logits.shape
        count = -(-steps // max(_MOST_IN_A_SLICE // (batch * vocabulary), 1))
        size = -(-steps // count)

        def cut(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, 0), (0, count * size - steps), (0, 0)])
            return x.reshape(batch, count, size, x.shape[-1]).swapaxes(0, 1)

        @jax.checkpoint
        def of_slice(operands: tuple[jax.Array, jax.Array]) -> Any:
            return measure(self.function(operands[0]), operands[1])

        labels = jnp.asarray(for_device("labels", labels)).reshape(batch, steps, 1)
        values = jax.lax.map(of_slice, (cut(self.features), cut(labels)))
        return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(batch, -1)[:, :steps], values)


_heads = contextvars.ContextVar[list[Head] | None]("heads", default=None)


@contextlib.contextmanager
def slicing() -> Iterator[None]:
    """Goes around a model's pass and its measures. The notes hold tracers, so they end with it."""
    token = _heads.set([])
    try:
        yield
    finally:
        _heads.reset(token)


def note_head(head: Head) -> None:
    if (heads := _heads.get()) is not None and head.logits.size > _MOST_WHOLE:
        heads.append(head)


def head_of(logits: Any, labels: Any) -> Head | None:
    """The head that made these logits, if the labels are a class number for each step."""
    for head in _heads.get() or ():
        if head.logits is logits and hasattr(labels, "shape"):
            return head if np.shape(labels) in (logits.shape[:2], (*logits.shape[:2], 1)) else None
    return None


def without_gradient(outputs: Any) -> Any:
    """`stop_gradient`, whose result a metric can still take in slices."""
    stopped = jax.lax.stop_gradient(outputs)
    for head in [head for head in _heads.get() or () if head.logits is outputs]:
        note_head(head._replace(logits=stopped))
    return stopped
