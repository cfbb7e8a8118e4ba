"""Losses that compare each output with a target of its own: yes-or-no questions, and regression."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet.core import check_number, check_share, is_real
from purenet.core.jaxprs import TakesLogits, noted
from purenet.losses._protocol import (
    checked_by,
    class_factors,
    nan_unless,
    shape_of,
    weighted_surprise,
    widened,
)


def check_same_shape(outputs: Any, targets: Any) -> None:
    shape, target_shape = shape_of("outputs", outputs), shape_of("targets", targets)
    if shape not in (target_shape, (*target_shape, 1)) and (*shape, 1) != target_shape:
        raise ValueError(
            f"outputs of shape {shape} need targets of that shape, got {target_shape}; "
            "they are never broadcast, so turn class numbers into rows with jax.nn.one_hot"
        )


def paired(outputs: Any, targets: Any) -> tuple[jax.Array, jax.Array]:
    """Both widened, at the shape of `outputs`. They may differ by a last axis of 1 and no more."""
    check_same_shape(outputs, targets)
    return widened(outputs), widened(targets).reshape(outputs.shape)


def check_binary_labels(logits: Any, labels: Any) -> None:
    check_same_shape(logits, labels)
    values = np.atleast_1d(labels)
    if not (good := (values >= 0) & (values <= 1)).all():
        first = tuple(np.argwhere(~good)[0])
        raise ValueError(
            f"binary labels must be from 0 to 1, but example {first[0]} has {values[first]!s}; "
            "write labels > 0 for labels of -1 and 1, and use cross_entropy for class numbers"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy:
    """`binary_cross_entropy` with options.

        pn.losses.BinaryCrossEntropy(positive_weight=3.0)

    Args:
        label_smoothing: the share of each label that moves to 1/2.
        positive_weight: multiplies the term of the label 1. It is one number, or one for each entry
            of the last axis.
    """

    label_smoothing: float = 0.0
    positive_weight: Any = 1.0

    def __post_init__(self) -> None:
        given = self.positive_weight
        each = class_factors("positive_weight", [given] if np.ndim(given) == 0 else given)
        object.__setattr__(self, "positive_weight", each if len(each) > 1 else each[0])
        smoothing = check_share("label_smoothing", self.label_smoothing)
        object.__setattr__(self, "label_smoothing", smoothing)

    def __call__(self, logits: Any, labels: Any) -> jax.Array:
        logits, labels = paired(logits, labels)
        self._check_weights(logits)
        weight = jnp.broadcast_to(jnp.asarray(self.positive_weight, logits.dtype), logits.shape)
        valid = _are_valid(labels)
        smooth = jnp.where(valid, labels, 0) * (1 - self.label_smoothing) + self.label_smoothing / 2
        # Not optax's, which gives NaN for an infinite logit even on the right side.
        yes = weighted_surprise(weight * smooth, jax.nn.log_sigmoid(logits))
        no = weighted_surprise(1 - smooth, jax.nn.log_sigmoid(-logits))
        return _example_means(nan_unless(valid, yes + no))

    def check(self, logits: Any, labels: Any) -> None:
        check_binary_labels(logits, labels)
        self._check_weights(logits)

    def _check_weights(self, logits: Any) -> None:
        shape = np.shape(self.positive_weight)
        if shape and logits.shape[1:][-1:] != shape:
            raise ValueError(
                f"positive_weight has {shape[0]} values, so logits must have shape "
                f"(batch, ..., {shape[0]}), got {logits.shape}"
            )


@checked_by(check_binary_labels)
def binary_cross_entropy(logits: Any, labels: Any) -> jax.Array:
    """Sigmoid cross-entropy of logits, averaged over an example.

    logits: (batch, ...) -> (batch,). labels have the same shape, give or take a last axis of 1, and
    hold booleans or numbers from 0 to 1. Any other label gives NaN. Logits may be infinite.
    """
    return BinaryCrossEntropy()(logits, labels)


@checked_by(check_binary_labels)
def binary_accuracy(logits: Any, labels: Any) -> jax.Array:
    """The share of an example's logits that are above 0 just where the label is above 1/2.

    Shapes are as in `binary_cross_entropy`. NaN logits and labels outside [0, 1] give NaN.
    """
    logits, labels = paired(logits, labels)
    with noted(TakesLogits()):
        yes = logits > 0
    right = (yes == (labels > 0.5)).astype(jnp.float32)
    return _example_means(nan_unless(_are_valid(labels) & ~jnp.isnan(logits), right))


def _are_valid(labels: jax.Array) -> jax.Array:
    return (labels >= 0) & (labels <= 1)


@checked_by(check_same_shape)
def squared_error(outputs: Any, targets: Any) -> jax.Array:
    """The mean over each example's features of `(outputs - targets) ** 2`, with no factor 1/2.

    outputs: (batch, ...) -> (batch,). targets have the same shape, give or take a last axis of 1.
    """
    return _example_means(jnp.square(_error(outputs, targets)))


@checked_by(check_same_shape)
def absolute_error(outputs: Any, targets: Any) -> jax.Array:
    """The mean of `abs(outputs - targets)`, shaped as `squared_error`. At 0 its gradient is 0."""
    error = _error(outputs, targets)
    return _example_means(error * jnp.sign(error))  # The gradient of abs at 0 is 1.


@dataclasses.dataclass(frozen=True)
class HuberError:
    """The mean of `error ** 2 / 2` up to `delta`, and of `delta * (abs(error) - delta / 2)` beyond.

    Shapes are as in `squared_error`.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        if is_real(self.delta) and not 0 < self.delta < math.inf:
            raise ValueError(f"delta must be finite and above 0, got {self.delta}")
        object.__setattr__(self, "delta", check_number("delta", self.delta))

    def __call__(self, outputs: Any, targets: Any) -> jax.Array:
        return _example_means(optax.losses.huber_loss(_error(outputs, targets), delta=self.delta))

    def check(self, outputs: Any, targets: Any) -> None:
        check_same_shape(outputs, targets)


@checked_by(check_same_shape)
def huber_error(outputs: Any, targets: Any) -> jax.Array:
    """`HuberError` with a `delta` of 1."""
    return HuberError()(outputs, targets)


def _error(outputs: Any, targets: Any) -> jax.Array:
    outputs, targets = paired(outputs, targets)
    return nan_unless(~jnp.isnan(targets), outputs - targets)


def _example_means(values: jax.Array) -> jax.Array:
    return values.mean(tuple(range(1, values.ndim)))
