"""Cross-entropy and accuracy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import check_share, for_device, is_whole
from purenet.losses._protocol import (
    Weighted,
    checked_by,
    class_factors,
    nan_unless,
    shape_of,
    weighted_surprise,
    widened,
)
from purenet.losses._slices import head_of

_SUM_TOLERANCE = 1e-2  # Probabilities stored as bfloat16 miss 1 by up to 2**-8.


def check_labels(logits: Any, labels: Any, ignore_label: int | None = None) -> None:
    """Refuses labels that name no class. It reads only the shape of `logits`."""
    distributions = _are_distributions(logits, labels, ignore_label)
    classes, values = logits.shape[-1], np.asarray(labels)
    if distributions:
        sums = values.sum(-1, dtype=np.float64)
        is_ignored = (sums == 0) & (ignore_label is not None)
        good = (values >= 0).all(-1) & ((np.abs(sums - 1) <= _SUM_TOLERANCE) | is_ignored)
        if not good.all():
            first = tuple(np.argwhere(~good)[0])
            raise ValueError(
                "one-hot labels must be non-negative and sum to 1, but those of example "
                f"{first[0]} sum to {sums[first]:g} and their least is {values[first].min()}; "
                "for several labels an example, use binary_cross_entropy, binary_accuracy, or a "
                "metric's multilabel=True"
            )
        return
    exact = values.astype(np.float64)
    good = (exact >= 0) & (exact < classes) & (exact == np.floor(exact))
    if ignore_label is not None:
        good |= exact == ignore_label
    if not good.all():
        first = tuple(np.argwhere(~good)[0])
        raise ValueError(
            f"the model has {classes} outputs, so labels must be whole numbers from 0 to "
            f"{classes - 1}, but example {first[0]} has label {values[first]!s}; "
            "number the classes from 0, and give the last layer one output a class; a label that "
            "stands for none needs ignore_label="
        )


class OfLabels:
    """A measure of classes, with the option `ignore_label`."""

    ignore_label: int | None

    def __post_init__(self) -> None:
        label = self.ignore_label
        if label is not None and not is_whole(label):
            raise TypeError(f"ignore_label must be a whole number, such as -100, got {label!r}")
        object.__setattr__(self, "ignore_label", None if label is None else int(label))

    def check(self, logits: Any, labels: Any) -> None:
        check_labels(logits, labels, self.ignore_label)
        self._check_options(logits.shape[-1])

    def _check_options(self, classes: int) -> None:
        """Refuses options that do not suit so many classes."""


@checked_by(check_labels)
def cross_entropy(logits: Any, labels: Any) -> jax.Array:
    """Softmax cross-entropy of logits.

    logits: (batch, ..., classes) -> (batch, ...). labels: class numbers of shape (batch, ...) or
    (batch, ..., 1), or one-hot rows or other probabilities shaped like the logits. A class number
    that names no class gives NaN. A logit of -inf rules its class out.

        loss = pn.losses.cross_entropy(model(params, images), labels).mean()
    """
    if head := head_of(logits, labels):
        return head.in_slices(cross_entropy, labels)
    distributions, logits = _are_distributions(logits, labels), widened(logits)
    if distributions:
        rows = widened(labels).astype(logits.dtype)
        known = ~jnp.isnan(rows)
        surprise = weighted_surprise(jnp.where(known, rows, 0), jax.nn.log_softmax(logits)).sum(-1)
        return nan_unless(known.all(-1), surprise)
    # A mask and not a gather, whose gradient is a scatter and which clamps bad labels.
    chosen = class_mask(logits.shape, labels)
    # The bits of `log_softmax`, whose gradient would sum over the classes once more.
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, initial=-jnp.inf, keepdims=True))
    surprise = jnp.log(jnp.exp(shifted).sum(-1)) - jnp.where(chosen, shifted, 0).sum(-1)
    return nan_unless(chosen.any(-1), surprise)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(OfLabels):
    """`cross_entropy` with options.

        pn.losses.CrossEntropy(label_smoothing=0.1)

    Args:
        label_smoothing: the share of each label that is spread evenly over the classes which no
            logit of -inf rules out.
        class_weights: a factor for each class's term. A batch's mean divides by the number of
            labels that count, where PyTorch's divides by the sum of their weights.
        ignore_label: the mean is over the other labels, and the result is a `Weighted`. Of rows of
            probabilities, one of zeros is ignored and each other counts by its sum.
    """

    label_smoothing: float = 0.0
    class_weights: Any = None
    ignore_label: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        smoothing = check_share("label_smoothing", self.label_smoothing)
        object.__setattr__(self, "label_smoothing", smoothing)
        if self.class_weights is not None:
            factors = class_factors("class_weights", self.class_weights)
            object.__setattr__(self, "class_weights", factors)

    def __call__(self, logits: Any, labels: Any) -> Any:
        by_rows = _are_distributions(logits, labels) or self.label_smoothing
        self._check_options(logits.shape[-1])
        loss = self._of_rows if by_rows else self._of_numbers
        return _ignoring(self.ignore_label, loss, logits, labels)

    def _of_numbers(self, logits: Any, labels: Any) -> jax.Array:
        logits, chosen = widened(logits), class_mask(logits.shape, labels)
        shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        own, others = jnp.where(chosen, shifted, 0), jnp.where(chosen, 0, jnp.exp(shifted))
        # The sum less 1, so that a small loss is not rounded to 0.
        surprise = jnp.log1p(others.sum(-1) + jnp.expm1(own.sum(-1))) - own.sum(-1)
        if self.class_weights is not None:
            each = jnp.broadcast_to(jnp.asarray(self.class_weights, logits.dtype), logits.shape)
            surprise = weighted_surprise(jnp.where(chosen, each, 0).sum(-1), -surprise)
        return nan_unless(chosen.any(-1), surprise)

    def _of_rows(self, logits: Any, labels: Any) -> jax.Array:
        logits = widened(logits)
        if _are_distributions(logits, labels):
            rows = widened(labels).astype(logits.dtype)
        else:
            chosen = class_mask(logits.shape, labels)
            rows = jnp.where(chosen.any(-1, keepdims=True), chosen.astype(logits.dtype), jnp.nan)
        if self.label_smoothing:
            possible = (~jnp.isneginf(logits)).astype(logits.dtype)
            even = possible / possible.sum(-1, keepdims=True)
            rows = (1 - self.label_smoothing) * rows + self.label_smoothing * even
        if self.class_weights is not None:
            rows *= jnp.broadcast_to(jnp.asarray(self.class_weights, rows.dtype), rows.shape)
        return cross_entropy(logits, rows)

    def _check_options(self, classes: int) -> None:
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise ValueError(
                f"class_weights has {len(self.class_weights)} values, but the model has {classes} "
                "outputs; give one weight a class"
            )


@checked_by(check_labels)
def accuracy(logits: Any, labels: Any) -> jax.Array:
    """1 where the first largest logit is the label's, else 0. Shapes are as in `cross_entropy`.

    NaN logits and class numbers that name no class give NaN, so they cannot pass for a score.

        pn.evaluate(model, params, data.test, metrics={"accuracy": pn.losses.accuracy})
    """
    if head := head_of(logits, labels):
        return head.in_slices(accuracy, labels)
    chosen = labelled_class(logits, labels)
    right = (chosen & class_mask(logits.shape, jnp.argmax(logits, -1))).any(-1)
    return _score(right, logits, chosen)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accuracy(OfLabels):
    """`accuracy` over the labels other than `ignore_label`.

    With that option, the result is a `Weighted`.

        metrics = {"accuracy": pn.losses.Accuracy(ignore_label=-100)}
    """

    ignore_label: int | None = None

    def __call__(self, logits: Any, labels: Any) -> Any:
        return _ignoring(self.ignore_label, accuracy, logits, labels)


@dataclasses.dataclass(frozen=True)
class TopKAccuracy(OfLabels):
    """1 where the label's logit is among the `k` largest, else 0. The rest is as in `Accuracy`.

    Ties go to the first classes, so equal logits cannot all pass.

        metrics = {"top_5": pn.losses.TopKAccuracy(5)}
    """

    k: int = 5
    ignore_label: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_whole(self.k) or self.k < 1:
            raise ValueError(f"k must be a whole number of at least 1, got {self.k!r}")

    def __call__(self, logits: Any, labels: Any) -> Any:
        return _ignoring(self.ignore_label, self._of_all, logits, labels)

    def _of_all(self, logits: Any, labels: Any) -> jax.Array:
        chosen = labelled_class(logits, labels)
        self._check_options(logits.shape[-1])
        logits = widened(logits)
        own = jnp.where(chosen, logits, 0).sum(-1, keepdims=True)
        classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        earlier = classes < jnp.argmax(chosen, -1, keepdims=True)
        ahead = jnp.where(earlier, logits >= own, logits > own)
        return _score(ahead.sum(-1) < self.k, logits, chosen)

    def _check_options(self, classes: int) -> None:
        if self.k > classes:
            raise ValueError(f"k is {self.k}, but the model has only {classes} outputs; lower k")


def _ignoring(label: int | None, measure: Callable[..., Any], logits: Any, labels: Any) -> Any:
    if head := head_of(logits, labels):
        return head.in_slices(functools.partial(_ignoring, label, measure), labels)
    if label is None:
        return measure(logits, labels)
    weights = label_weights(logits, labels, label)
    if np.shape(labels) == logits.shape:
        labels = labels / jnp.where(weights == 0, 1, weights)[..., None]
    # Padding may have NaN logits, whose gradient would be NaN too.
    values = measure(jnp.where(weights[..., None] == 0, 0, logits), labels)
    return Weighted(jnp.where(weights == 0, 0, values), weights)


def label_weights(logits: Any, labels: Any, ignore_label: int) -> jax.Array:
    """A row of probabilities counts by its sum: a mix leaves an ignored label's share out of it."""
    if _are_distributions(logits, labels, ignore_label):
        return widened(labels).sum(-1)
    return _numbers(labels, logits.shape[:-1]) != ignore_label


def _score(right: jax.Array, logits: Any, chosen: jax.Array) -> jax.Array:
    valid = chosen.any(-1) & ~jnp.isnan(logits).any(-1)
    return nan_unless(valid, right.astype(jnp.float32))


def labelled_class(logits: Any, labels: Any) -> jax.Array:
    """The `class_mask` of class numbers, or of each row's most likely class."""
    if _are_distributions(logits, labels):
        labels = jnp.argmax(widened(labels), -1)
    return class_mask(logits.shape, labels)


def class_mask(shape: tuple[int, ...], labels: Any) -> jax.Array:
    """True at each label's class; all false in a row whose label is no class."""
    labels = _numbers(labels, (*shape[:-1], 1))
    return labels == jax.lax.broadcasted_iota(labels.dtype, shape, len(shape) - 1)


def _numbers(labels: Any, shape: tuple[int, ...]) -> jax.Array:
    labels = jnp.asarray(for_device("labels", labels)).reshape(shape)
    return widened(labels) if jnp.issubdtype(labels.dtype, jnp.floating) else labels.astype(int)


def _are_distributions(logits: Any, labels: Any, ignore_label: int | None = None) -> bool:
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
    if label_shape == shape and ignore_label is not None and 0 <= ignore_label < shape[-1]:
        raise ValueError(
            f"ignore_label is the class {ignore_label}, which needs class numbers, but the labels "
            f"are rows of shape {shape}; ignore a number that is no class, such as -100"
        )
    return label_shape == shape
