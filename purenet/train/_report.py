"""`write_report`: runs a trained classifier on some data, and writes the page about its run."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Examples, Variables, as_examples, key_from_seed, slices, write_atomically
from purenet.layers import Layer, as_layer
from purenet.report import NO_ANSWER, Answers, run_page
from purenet.runs import RunError, read_run
from purenet.train._device_loop import program
from purenet.train._devices import examples_off_mesh
from purenet.train._identity import is_another_model

Classifier = Callable[[Variables, Variables, Any], Any]
"""`f(params, state, inputs) -> scores`."""
_MOST_PICTURES = 1000
_SUM_TOLERANCE = 1e-2  # As in the losses: bfloat16 probabilities miss 1 by up to 2**-8.


def write_report(
    run_dir: str | os.PathLike[str],
    model: Layer | None = None,
    data: Any = None,
    *,
    classes: Sequence[str] | None = None,
    title: str | None = None,
    path: str | os.PathLike[str] | None = None,
    inputs: Callable[[Any], Any] = lambda x: x,
    logits: Callable[[Any], Any] = lambda y: y,
    pictures: Mapping[str, Any] | None = None,
) -> Path:
    """Writes one self-contained page about a run, to `path` or `run_dir/report.html`.

    The page has the curves of every score, and the manifest. It needs no script and no network.
    It holds no absolute path and no secret, as `pn.text.without_secrets` defines one.

    A classifier's page also judges `pn.read_run(run_dir).weights()` on `data`. It has the
    confusion matrix (a table up to 26 classes, a heat map up to 1,000, and then only the most
    confused pairs), each class's recall and precision, and the 24 most confident mistakes. That
    needs outputs of shape (batch, classes), and targets that are class numbers or one-hot rows.
    Confidence is the outputs' softmax or sigmoid, unless they are probabilities already. An
    example whose outputs hold NaN counts as wrong.

        pn.write_report("runs/first", model, data.test, classes=data.classes)

    Args:
        run_dir: a folder that `fit` or `train_loop` wrote. The run need not have finished.
        model: the one that was trained. One with another traced program is refused; after an
            upgrade, only if its layers' settings or functions differ too. A run of purenet 0.2
            has stored some of its model's outputs, which are compared. One of 0.1 has none, nor
            has one with `shard_params`, so another model may pass until the run is resumed.
        data: the examples to judge it on, as `evaluate` takes them.
        classes: a name for each output; by default, its number. Two names make a model with one
            output a binary classifier. It is refused for a model that is no classifier.
        title: by default, the folder's name.
        path: a file that ends in .html. It is replaced atomically.
        inputs: makes the model's inputs from a batch of `data`'s.
        logits: makes logits from the model's outputs.
        pictures: batches of images to show, by their headings: `{"Samples": batch}`. A batch is
            (up to 1,000, height, width, 1, 3 or 4).
    """
    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of names, one a class, got the text {classes!r}")
    if path is not None and Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"path must name a file that ends in .html, got {os.fspath(path)!r}")
    if not isinstance(pictures, Mapping | None):
        raise TypeError("pictures must be a dict, such as {'Samples': batch}")
    shown = {str(name): np.asarray(batch) for name, batch in (pictures or {}).items()}
    for name, batch in shown.items():
        has_channels = batch.shape[3:] in ((1,), (3,), (4,))
        if not (has_channels and batch.size and len(batch) <= _MOST_PICTURES):
            raise ValueError(
                f"pictures[{name!r}] has shape {batch.shape}, but needs (count, height, width, "
                f"channels), with 1 to {_MOST_PICTURES} pictures of 1, 3 or 4 channels"
            )
    names = None if classes is None else [str(name) for name in classes]
    run = read_run(run_dir)
    answers: Answers | str | None = None
    if data is not None:
        if model is None:
            raise TypeError("data needs the model that was trained, to judge it")
        examples, layer, weights = as_examples("data", data), as_layer(model), run.weights()
        shapes = jax.eval_shape(inputs, examples.shapes(1)[0])
        if is_another_model(run.manifest, layer, weights, shapes):
            raise RunError(
                f"this model computes something else than the one that was trained in {run.folder}"
                "; pass that one, and any steps around it as inputs= and logits="
            )

        def classifier(params: Variables, state: Variables, x: Any) -> Any:
            key = key_from_seed(run.manifest["settings"]["seed"])  # For a model that draws.
            return logits(layer.apply(params, state, inputs(x), train=False, key=key)[0])

        try:
            answers = _answers(classifier, weights, examples, names)
        except _NotAClassifierError as error:
            if names is not None:
                raise ValueError(f"classes is for a classifier, but {error}") from None
            answers = str(error)
    target = run.folder / "report.html" if path is None else Path(path).expanduser()
    write_atomically(target, run_page(run, str(title or run.folder.resolve().name), answers, shown))
    return target


class _NotAClassifierError(ValueError):
    """The outputs and targets are not one class an example. The message says why."""


def _answers(
    classifier: Classifier,
    weights: tuple[Variables, Variables],
    examples: Examples,
    classes: Sequence[str] | None,
) -> Answers:
    inputs, targets = examples.shapes(1)
    outputs = jax.eval_shape(classifier, *weights, inputs)
    if len(getattr(outputs, "shape", ())) != 2 or not hasattr(targets, "shape"):
        raise _NotAClassifierError("the model does not give one row of scores for one label")
    # A lone output is more often a regression than a logit, so only two names make it one.
    binary = outputs.shape[1] == 1 and classes is not None and len(classes) == 2
    count = 2 if binary else outputs.shape[1]
    if count < 2:
        raise _NotAClassifierError("the model has one output")
    if classes is not None and len(classes) != count:
        raise ValueError(f"classes has {len(classes)} names, but the model has {count} outputs")

    labels, ranked_as_logits, ranked_as_shares = [], [], []
    forward, weights = program(classifier, deterministic=True), jax.device_put(weights)
    for inputs, targets in map(examples_off_mesh(examples).read, slices(examples.count, 256)):
        labels.append(_labels(np.asarray(targets, np.float64), count))
        scores = np.asarray(forward(*weights, inputs), np.float64)
        logits = np.hstack([np.zeros_like(scores), scores]) if binary else scores
        ranked_as_logits.append(_ranked(logits))
        shares = np.hstack([1 - scores, scores]) if binary else scores
        if _are_probabilities(shares[~np.isnan(shares).any(1)]):
            with np.errstate(divide="ignore"):
                ranked_as_shares.append(_ranked(np.log(shares)))
    are_shares = len(ranked_as_shares) == len(labels)
    if are_shares and binary:  # Small logits lie in [0, 1] too, and their threshold is 0.
        are_shares = _is_bounded(forward, *weights, inputs)
    ranked = ranked_as_shares if are_shares else ranked_as_logits
    predictions, log_odds = map(np.concatenate, zip(*ranked, strict=True))
    return Answers(
        examples=examples,
        classes=tuple(map(str, range(count)) if classes is None else classes),
        labels=np.concatenate(labels),
        predictions=predictions,
        log_odds=log_odds,
    )


def _labels(targets: np.ndarray, count: int) -> np.ndarray:
    if targets.shape[1:] == (count,) and _are_probabilities(targets):
        return targets.argmax(1)
    if targets.shape[1:] in ((), (1,)) and np.isin(targets, np.arange(count)).all():
        return targets.reshape(-1).astype(np.int64)
    raise _NotAClassifierError(
        f"the targets are neither class numbers from 0 to {count - 1} nor one-hot rows"
    )


def _are_probabilities(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all() and (np.abs(rows.sum(1) - 1) <= _SUM_TOLERANCE).all())


def _is_bounded(classifier: Classifier, params: Variables, state: Variables, inputs: Any) -> bool:
    """Whether the output stays in [0, 1] under far other weights, as a sigmoid's does."""

    def outputs(shift: int) -> np.ndarray:
        moved = jax.tree.map(
            lambda a: a + shift if jnp.issubdtype(a.dtype, jnp.floating) else a, params
        )
        return np.asarray(classifier(moved, state, inputs), np.float32)

    return not any((np.abs(outputs(shift) - 0.5) > 0.5).any() for shift in (-3, 3))


def _ranked(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's most likely class, and its log odds."""
    ordered = np.sort(np.nan_to_num(logits, posinf=1e300, neginf=-1e300), axis=1)
    predictions = np.where(np.isnan(logits).any(1), NO_ANSWER, logits.argmax(1))
    return predictions, ordered[:, -1] - np.logaddexp.reduce(ordered[:, :-1], axis=1)
