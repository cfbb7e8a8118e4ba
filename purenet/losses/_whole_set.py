"""Metrics of the whole set, which no mean over examples gives: F1, IoU, AUC, a confusion matrix."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import slices
from purenet.core.jaxprs import TakesLogits, noted
from purenet.losses._classification import OfLabels, class_mask, label_weights, labelled_class
from purenet.losses._elementwise import check_binary_labels, check_same_shape, paired
from purenet.losses._protocol import Tally, shape_of, widened

_AVERAGES = ("macro", "micro", "weighted", "binary", None)
_SMALL_MATRIX, _LOGITS_AT_ONCE = 2**16, 2**18
_NO_LABEL = "no label counts, so there is no score; look at ignore_label"


class _Decisions(NamedTuple):
    """Each is (batch, ..., classes)."""

    logits: jax.Array
    guessed: jax.Array
    actual: jax.Array
    counts: jax.Array
    """Where the label is not ignored."""
    invalid: jax.Array
    """NaN if a label that counts names no class or has a NaN logit, and else 0."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OfDecisions(OfLabels):
    ignore_label: int | None = None
    multilabel: ClassVar[bool] = False

    def check(self, logits: Any, labels: Any) -> None:
        if not self._is_yes_or_no(logits):
            return super().check(logits, labels)
        check_same_shape(logits, labels)
        check_binary_labels(logits, np.where(np.asarray(labels) == self.ignore_label, 0, labels))

    def _is_yes_or_no(self, logits: Any) -> bool:
        shape = shape_of("logits", logits)
        return self.multilabel or len(shape) == 1 or shape[-1:] == (1,)

    def _decisions(self, logits: Any, labels: Any) -> _Decisions:
        """A lone logit is that of class 1, against 0 for class 0."""
        label = self.ignore_label
        if not self._is_yes_or_no(logits):
            actual = labelled_class(logits, labels)
            counts = True if label is None else label_weights(logits, labels, label)[..., None] != 0
            logits, valid = widened(logits), actual.any(-1, keepdims=True)
            guessed = class_mask(logits.shape, jnp.argmax(logits, -1))
        else:
            logits, labels = paired(logits, labels)
            if logits.ndim == 1:
                logits, labels = logits[:, None], labels[:, None]
            counts = True if label is None else labels != label
            valid = (labels >= 0) & (labels <= 1)
            guessed, actual = self._is_yes(logits), labels > 0.5
            if not self.multilabel:
                logits = jnp.concatenate([jnp.zeros_like(logits), logits], -1)
                guessed, actual = (jnp.concatenate([~a, a], -1) for a in (guessed, actual))
        counts = jnp.broadcast_to(counts, logits.shape)
        invalid = jnp.where((counts & (~valid | jnp.isnan(logits))).any(), jnp.nan, 0)
        return _Decisions(logits, guessed & counts, actual & counts, counts, invalid)

    def _is_yes(self, logits: jax.Array) -> jax.Array:
        with noted(TakesLogits()):
            return logits > 0


@dataclasses.dataclass(frozen=True)
class _Overlap(_OfDecisions):
    average: str | None = "macro"
    multilabel: bool = dataclasses.field(default=False, kw_only=True)  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average not in _AVERAGES:
            raise ValueError(f"average must be one of {_AVERAGES}, got {self.average!r}")

    def __call__(self, logits: Any, labels: Any) -> Tally:
        _, guessed, actual, counts, invalid = self._decisions(logits, labels)
        if self.average == "binary" and (self.multilabel or actual.shape[-1] != 2):
            raise ValueError(
                f'average="binary" scores class 1 of two, but the outputs have shape {logits.shape}'
                '; use average="macro", or None for a score a class'
            )
        masks = {"hits": guessed & actual, "guessed": guessed, "actual": actual}
        sums = {name: mask.sum(tuple(range(mask.ndim - 1))) for name, mask in masks.items()}
        if self.multilabel and self.ignore_label is not None:  # All labels may be 0, and count.
            sums["counted"] = counts.sum()
        return Tally(self._score, sums=sums | {"invalid": invalid})

    def _score(self, hits: Any, guessed: Any, actual: Any, invalid: Any, counted: Any = 1) -> Any:
        if np.isnan(invalid):
            return math.nan if self.average else np.full(len(hits), math.nan)
        if not (counted if self.multilabel else actual.any()):
            raise ValueError(_NO_LABEL)
        both = guessed + actual
        if self.average == "micro":
            return self._ratio(hits.sum(), max(both.sum(), 1))
        each = self._ratio(hits, np.maximum(both, 1))
        if self.average == "weighted":
            return each @ actual / max(actual.sum(), 1)
        if self.average == "macro":
            # An ignored class has no labels, so one guess of it would add a 0 to the mean.
            occurs = (both > 0) & (np.arange(len(both)) != self.ignore_label)
            return each.mean(where=self.multilabel | occurs)
        return each[1] if self.average == "binary" else each

    def _ratio(self, hits: Any, both: Any) -> Any:
        raise NotImplementedError


class F1(_Overlap):
    """The F1 score of the whole set, as scikit-learn's `f1_score`. On masks, it is the Dice score.

    Shapes are as in `accuracy`, or a lone logit decides between the classes 0 and 1. A NaN logit
    gives NaN.

        metrics = {"f1": pn.losses.F1(average="macro")}

    Args:
        average: "macro", over the classes that occur among the labels or the guesses; "micro";
            "weighted", by the number of labels; "binary", for class 1 of two; or None, for an array
            with a score for each class, which is 0 for one that never occurs.
        multilabel: whether each logit decides on a yes-or-no label of its own.
        ignore_label: a label that does not count. If it is a class, a guess of it is a miss of the
            true class, and "macro" leaves it out.
    """

    def _ratio(self, hits: Any, both: Any) -> Any:
        return 2 * hits / both


class IoU(_Overlap):
    """Intersection over union in the whole set, as scikit-learn's `jaccard_score`.

    Shapes and options are as in `F1`, so by default it is the mean IoU of the classes.

        metrics = {"iou": pn.losses.IoU(ignore_label=255)}
    """

    def _ratio(self, hits: Any, both: Any) -> Any:
        return hits / (both - hits)


class ConfusionMatrix(_OfDecisions):
    """The counts of the whole set, with a row for each label and a column for each guess.

    Shapes and `ignore_label` are as in `F1`. A NaN logit makes all of it NaN.
    """

    def __call__(self, logits: Any, labels: Any) -> Tally:
        _, guessed, actual, counts, invalid = self._decisions(logits, labels)
        classes, labels, guesses = actual.shape[-1], actual.argmax(-1), guessed.argmax(-1)
        # A batch hands on its labels or a matrix, whichever is small. A mask has many labels.
        if classes**2 > max(_SMALL_MATRIX, 16 * math.prod(labels.shape[1:])):
            rows = {"labels": labels, "guesses": guesses, "counts": counts[..., 0]}
            score = functools.partial(self._of_rows, classes)
            return Tally(score, sums={"invalid": invalid}, rows=rows)
        matrix = jnp.zeros((classes, classes), int)
        matrix = matrix.at[labels, guesses].add(counts[..., 0].astype(int))
        return Tally(self._score, sums={"matrix": matrix, "invalid": invalid})

    def _score(self, matrix: np.ndarray, invalid: Any) -> np.ndarray:
        if np.isnan(invalid):
            return np.full(matrix.shape, math.nan)
        if not matrix.any():
            raise ValueError(_NO_LABEL)
        return matrix

    def _of_rows(
        self, classes: int, labels: Any, guesses: Any, counts: Any, invalid: Any
    ) -> np.ndarray:
        matrix = np.zeros((classes, classes), np.int64)
        np.add.at(matrix, (labels[counts], guesses[counts]), 1)
        return self._score(matrix, invalid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AUC(_OfDecisions):
    """The area under the ROC curve of the whole set, as scikit-learn's `roc_auc_score`.

    It is exact, and a tie counts half; so it keeps all logits, on the host. Shapes and options are
    as in `F1`. With more than two classes, each one's softmax probability is ranked against the
    rest. The mean is over the classes, or labels of `multilabel`, that have examples on both sides.
    """

    multilabel: bool = False  # type: ignore[misc]

    def __call__(self, logits: Any, labels: Any) -> Tally:
        logits, _, actual, counts, invalid = self._decisions(logits, labels)
        if not self.multilabel and logits.shape[-1] > 2:
            with noted(TakesLogits()):
                logits = jnp.copy(logits)
        rows = {"logits": logits, "actual": actual, "counts": counts}
        return Tally(self._score, sums={"invalid": invalid}, rows=rows)

    def _is_yes(self, logits: jax.Array) -> jax.Array:
        return logits > 0  # Probabilities rank as their logits do.

    def _score(self, logits: Any, actual: Any, counts: Any, invalid: Any) -> float:
        if np.isnan(invalid):
            return math.nan
        scores, actual, counts = (a.reshape(-1, a.shape[-1]) for a in (logits, actual, counts))
        if not counts.any():
            raise ValueError(_NO_LABEL)
        columns: Any = np.flatnonzero(actual.any(0))  # The other classes have no area.
        if self.multilabel:
            scores = scores[:, columns]
        elif scores.shape[1] == 2:  # A softmax would round the confident ones into ties.
            scores, columns = np.diff(_bounded(scores)), [1]
        else:
            pieces = slices(len(scores), max(_LOGITS_AT_ONCE // scores.shape[1], 1))
            scores = np.concatenate([_softmax(scores[rows])[:, columns] for rows in pieces])
        actual, counts = actual[:, columns], counts[:, columns]
        sides = zip(scores.T, actual.T, (counts & ~actual).T, strict=True)
        areas = [_area(own[yes], own[no]) for own, yes, no in sides if yes.any() and no.any()]
        if not areas:
            raise ValueError("AUC needs labels of two classes or more, but all are of one")
        return float(np.mean(areas))


def _bounded(logits: np.ndarray) -> np.ndarray:
    """So that two infinities can be subtracted."""
    return np.clip(logits.astype(np.float64), -1e300, 1e300)


def _softmax(logits: np.ndarray) -> np.ndarray:
    logits = _bounded(logits)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _area(yes: np.ndarray, no: np.ndarray) -> float:
    """The share of pairs in the right order."""
    yes, no = np.sort(yes), np.sort(no)
    below, not_above = np.searchsorted(no, yes, "left"), np.searchsorted(no, yes, "right")
    return int(below.sum() + not_above.sum()) / (2 * len(yes) * len(no))
