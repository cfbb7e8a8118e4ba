"""`write_report`: from a run's folder to its page."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from purenet.core import as_examples, write_atomically
from purenet.layers import Layer
from purenet.layers.extend import as_layer
from purenet.train.report._answers import NotAClassifierError, answers_of
from purenet.train.report._classes import confusion_section, mistakes_section
from purenet.train.report._history import curves_section
from purenet.train.report._manifest import manifest_section
from purenet.train.report._markup import note
from purenet.train.report._page import headline, page
from purenet.train.runs import RunError, read_run
from purenet.train.runs._identity import is_another_model


def write_report(
    run_dir: str | os.PathLike[str],
    model: Layer,
    data: Any,
    *,
    classes: Sequence[str] | None = None,
    title: str | None = None,
    path: str | os.PathLike[str] | None = None,
    inputs: Callable[[Any], Any] = lambda x: x,
    logits: Callable[[Any], Any] = lambda y: y,
) -> Path:
    """Writes one self-contained page about a run, to `path` or `run_dir/report.html`.

    It has the curves and the manifest. A classifier's also has the confusion matrix and the most
    confident mistakes of the run's weights on `data`, a pair or a source as `evaluate` takes it.
    `model` must be the one that was trained. `inputs` makes its inputs from a batch of `data`'s,
    and `logits` makes logits from its outputs.

        pn.write_report("runs/first", model, data.test, classes=data.classes)
    """
    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of names, one a class, got the text {classes!r}")
    if path is not None and Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"path must name a file that ends in .html, got {os.fspath(path)!r}")
    names = None if classes is None else [str(name) for name in classes]
    run, answers = read_run(run_dir), None
    sections = [curves_section(run.history, run.step_losses)]
    if data is not None:
        examples, layer, weights = as_examples("data", data), as_layer(model), run.weights()
        shapes = jax.eval_shape(inputs, examples.shapes(1)[0])
        if is_another_model(run.manifest, layer, weights, shapes):
            raise RunError(
                f"this model computes something else than the one that was trained in {run.folder}"
                "; pass that one, and any steps around it as inputs= and logits="
            )

        def classifier(params: Any, state: Any, x: Any) -> Any:
            return logits(layer(params, inputs(x), state=state))

        try:
            answers = answers_of(classifier, weights, examples, names)
        except NotAClassifierError as error:
            if names is not None:
                raise ValueError(f"classes is for a classifier, but {error}") from None
            sections.append(note(f"There is no confusion matrix, since {error}."))
        else:
            sections += [confusion_section(answers), mistakes_section(answers, examples)]
    sections = [headline(run, answers), *sections, manifest_section(run.manifest)]
    target = run.folder / "report.html" if path is None else Path(path).expanduser()
    write_atomically(target, page(str(title or run.folder.resolve().name), sections))
    return target
