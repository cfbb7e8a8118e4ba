"""Cross-entropy and accuracy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.losses._operands import checked_by, shape_of, widened

_SUM_TOLERANCE = 1e-2  # Probabilities stored as bfloat16 miss 1 by up to 2**-8.


def _check_labels(logits: Any, labels: Any) -> None:
    """Refuses labels that name no class. It reads only the shape of `logits`."""
    distributions = _are_distributions(logits, labels)
    classes, values = logits.shape[-1], np.asarray(labels)
    if distributions:
        sums = values.sum(-1, dtype=np.float64)
        good = (values >= 0).all(-1) & (np.abs(sums - 1) <= _SUM_TOLERANCE)
        if not good.all():
            first = tuple(np.argwhere(~good)[0])
            raise ValueError(
                "one-hot labels must be non-negative and sum to 1, but those of example "
                f"{first[0]} sum to {sums[first]:g} and their least is {values[first].min()}"
            )
        return
    exact = values.astype(np.float64)
    good = (exact >= 0) & (exact < classes) & (exact == np.floor(exact))
    if not good.all():
        first = tuple(np.argwhere(~good)[0])
        raise ValueError(
            f"the model has {classes} outputs, so labels must be whole numbers from 0 to "
            f"{classes - 1}, but example {first[0]} has label {values[first]!s}; "
            "number the classes from 0, and give the last layer one output a class"
        )


@checked_by(_check_labels)
def cross_entropy(logits: Any, labels: Any) -> jax.Array:
    """Softmax cross-entropy. It takes logits: do not end the model with a softmax.

    logits: (batch, ..., classes) -> (batch, ...). labels: class numbers of shape (batch, ...) or
    (batch, ..., 1), or one-hot rows or other probabilities shaped like the logits. A class number
    that names no class gives NaN. A logit of -inf rules its class out.
    """
    distributions = _are_distributions(logits, labels)
    log_probabilities = jax.nn.log_softmax(widened(logits))
    if distributions:
        weights = widened(labels).astype(log_probabilities.dtype)
        ruled_out = (weights == 0) & jnp.isneginf(log_probabilities)  # 0 * -inf would be NaN.
        return -(weights * jnp.where(ruled_out, 0, log_probabilities)).sum(-1)
    # A mask and not a gather, whose gradient is a scatter and which clamps bad labels.
    chosen = _class_mask(logits.shape, labels)
    return jnp.where(chosen.any(-1), -jnp.where(chosen, log_probabilities, 0).sum(-1), jnp.nan)


@checked_by(_check_labels)
def accuracy(logits: Any, labels: Any) -> jax.Array:
    """1 where the first largest logit is the label's, else 0. Shapes are as in `cross_entropy`.

    NaN logits and class numbers that name no class give NaN, so they cannot pass for a score.
    """
    if _are_distributions(logits, labels):
        labels = jnp.argmax(jnp.asarray(labels), -1)
    chosen = _class_mask(logits.shape, labels)
    right = (chosen & _class_mask(logits.shape, jnp.argmax(logits, -1))).any(-1)
    valid = chosen.any(-1) & ~jnp.isnan(logits).any(-1)
    return jnp.where(valid, right.astype(jnp.float32), jnp.nan)


def _class_mask(shape: tuple[int, ...], labels: Any) -> jax.Array:
    """True at each label's class; all false in a row whose label is no class."""
    labels = jnp.asarray(labels).reshape(*shape[:-1], 1)
    labels = widened(labels) if jnp.issubdtype(labels.dtype, jnp.floating) else labels.astype(int)
    return labels == jax.lax.broadcasted_iota(labels.dtype, shape, len(shape) - 1)


def _are_distributions(logits: Any, labels: Any) -> bool:
    """Whether labels are rows of probabilities and not class numbers. Shapes alone decide."""
    shape = shape_of("logits", logits)
    label_shape = () if isinstance(labels, int) else shape_of("labels", labels)
    if not shape or shape[-1] < 2:
        raise ValueError(
            f"logits must have shape (batch, ..., classes) with 2 classes or more, got {shape}; "
            "give the last layer one output a class"
        )
    if label_shape not in (shape, shape[:-1], (*shape[:-1], 1)):
        raise ValueError(
            f"logits of shape {shape} need class numbers of shape {shape[:-1]} "
            f"or one-hot labels of shape {shape}, got {label_shape}"
        )
    return label_shape == shape
