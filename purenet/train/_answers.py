"""What a classifier answers to each example."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Examples, slices
from purenet.report import NO_ANSWER, Answers
from purenet.train._compile import program
from purenet.train._devices import examples_off_mesh

Classifier = Callable[[Any, Any, Any], Any]
"""`f(params, state, inputs) -> scores`."""

_SUM_TOLERANCE = 1e-2  # As in the losses: bfloat16 probabilities miss 1 by up to 2**-8.


class NotAClassifierError(ValueError):
    """The outputs and targets are not one class an example. The message says why."""


def answers_of(
    classifier: Classifier,
    weights: tuple[Any, Any],
    examples: Examples,
    classes: Sequence[str] | None,
) -> Answers:
    inputs, targets = examples.shapes(1)
    outputs = jax.eval_shape(classifier, *weights, inputs)
    if len(getattr(outputs, "shape", ())) != 2 or not hasattr(targets, "shape"):
        raise NotAClassifierError("the model does not give one row of scores for one label")
    # A lone output is more often a regression than a logit, so only two names make it one.
    binary = outputs.shape[1] == 1 and classes is not None and len(classes) == 2
    count = 2 if binary else outputs.shape[1]
    if count < 2:
        raise NotAClassifierError("the model has one output")
    if classes is not None and len(classes) != count:
        raise ValueError(f"classes has {len(classes)} names, but the model has {count} outputs")

    labels, guesses, odds_if_logits, odds_if_probabilities = [], [], [], []
    forward, weights = program(classifier, deterministic=True), jax.device_put(weights)
    for inputs, targets in map(examples_off_mesh(examples).read, slices(examples.count, 256)):
        labels.append(_labels(np.asarray(targets, np.float64), count))
        scores = np.asarray(forward(*weights, inputs), np.float64)
        logits = np.hstack([np.zeros_like(scores), scores]) if binary else scores
        shares = np.hstack([1 - scores, scores]) if binary else scores
        guesses.append(np.stack([_guesses(logits), _guesses(shares)]))
        odds_if_logits.append(_log_odds(logits))
        if _are_probabilities(shares[~np.isnan(shares).any(1)]):
            with np.errstate(divide="ignore"):
                odds_if_probabilities.append(_log_odds(np.log(shares)))
    probabilities = len(odds_if_probabilities) == len(odds_if_logits)
    if probabilities and binary:  # Small logits lie in [0, 1] too, and their threshold is 0.
        probabilities = _is_bounded(forward, *weights, inputs)
    return Answers(
        examples=examples,
        classes=tuple(map(str, range(count)) if classes is None else classes),
        labels=np.concatenate(labels),
        guesses=np.hstack(guesses)[int(probabilities)],
        log_odds=np.concatenate(odds_if_probabilities if probabilities else odds_if_logits),
    )


def _labels(targets: np.ndarray, count: int) -> np.ndarray:
    if targets.shape[1:] == (count,) and _are_probabilities(targets):
        return targets.argmax(1)
    if targets.shape[1:] in ((), (1,)) and np.isin(targets, np.arange(count)).all():
        return targets.reshape(-1).astype(np.int64)
    raise NotAClassifierError(
        f"the targets are neither class numbers from 0 to {count - 1} nor one-hot rows"
    )


def _are_probabilities(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all() and (np.abs(rows.sum(1) - 1) <= _SUM_TOLERANCE).all())


def _is_bounded(classifier: Classifier, params: Any, state: Any, inputs: Any) -> bool:
    """Whether the output stays in [0, 1] under far other weights, as a sigmoid's does."""

    def outputs(shift: int) -> np.ndarray:
        moved = jax.tree.map(
            lambda a: a + shift if jnp.issubdtype(a.dtype, jnp.floating) else a, params
        )
        return np.asarray(classifier(moved, state, inputs), np.float32)

    return not any((np.abs(outputs(shift) - 0.5) > 0.5).any() for shift in (-3, 3))


def _guesses(scores: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores).any(1), NO_ANSWER, scores.argmax(1))


def _log_odds(logits: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.nan_to_num(logits, posinf=1e300, neginf=-1e300), axis=1)
    return ordered[:, -1] - np.logaddexp.reduce(ordered[:, :-1], axis=1)
