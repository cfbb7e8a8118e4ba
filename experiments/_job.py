"""`Job`: what an experiment hands to the runner."""

from pathlib import Path
from typing import Any, ClassVar

import jax

import purenet as pn
from experiments._options import RunOptions


class Job:
    """A model, its data and its training. A subclass is made from `(options, earlier_notes)`."""

    name: ClassVar[str]
    """That of the module under `experiments`."""
    epochs_a_line: ClassVar[int | None] = None
    """Where epochs are many and short, how many of them get one line of progress."""

    def __init__(
        self,
        options: RunOptions,
        *,
        model: pn.Layer,
        loss: Any,
        optimizer: Any,
        learning_rate: float,
        data: tuple[Any, Any],
        test: tuple[Any, Any],
        source: str,
        batch_size: int,
        epochs: int | None,
        validation: tuple[Any, Any] | None = None,
        **fit_options: Any,
    ) -> None:
        """Without `validation`, the test set is scored after each epoch, for the curves only."""
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.data, self.test, self.validation, self.source = data, test, validation, source
        self.batch_size, self.epochs, self.learning_rate = batch_size, epochs, learning_rate
        self.fit_options: dict[str, Any] = fit_options | {
            "batch_size": batch_size,
            "epochs": epochs,
            "validation": test if validation is None else validation,
        }
        self.flags: dict[str, Any] = options.stored() | {"batch_size": batch_size, "epochs": epochs}
        """What makes this job again, whatever the defaults and the working folder are by then."""
        self.notes: dict[str, Any] = {"data": source, "data_fallback": None}
        """What else the run's manifest keeps."""

    @property
    def counts(self) -> dict[str, int]:
        parts = {"train": self.data, "validation": self.validation, "test": self.test}
        return {name: len(pair[1]) for name, pair in parts.items() if pair is not None}

    def summary(self) -> str:
        example = jax.tree.map(lambda part: part[:1], self.data[0])
        return str(pn.summary(self.model, example))

    def preface(self, seed: int) -> str:
        """What is printed before a new run trains."""
        return ""

    def assess(self, result: pn.Result) -> dict[str, Any]:
        """What result.json says of the final weights."""
        metrics = {"loss": self.loss, **self.fit_options.get("metrics", {})}
        if self.validation is None:
            scores = {name: result.history[-1][f"validation_{name}"] for name in metrics}
        else:
            scores = pn.evaluate(
                self.model, result.params, self.test, state=result.state, metrics=metrics
            )
        return {f"test_{name}": scores[name] for name in sorted(metrics)}

    def write_report(self, folder: Path, title: str) -> None:
        pn.write_report(folder, self.model, self.test, title=title)
