"""`write_report`: from a run's folder to its page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purenet._files import write_atomically
from purenet.core import as_examples
from purenet.layers import Layer
from purenet.layers._layer import as_layer
from purenet.train.report._answers import NotAClassifierError, answers_of
from purenet.train.report._classes import confusion_section, mistakes_section
from purenet.train.report._history import curves_section
from purenet.train.report._manifest import manifest_section
from purenet.train.report._markup import note
from purenet.train.report._page import headline, page
from purenet.train.runs import read_run


def write_report(
    run_dir: str | os.PathLike[str],
    model: Layer,
    data: Any,
    *,
    classes: Sequence[str] | None = None,
    title: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes one self-contained page about a run, to `path` or `run_dir/report.html`.

    It has the curves and the manifest. A classifier's also has the confusion matrix and the most
    confident mistakes of the run's weights on `data`, a pair or a source as `evaluate` takes it.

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
        examples = as_examples("data", data)
        try:
            answers = answers_of(as_layer(model), run.weights(), examples, names)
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
