"""The job of every experiment that sorts pictures into classes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import purenet as pn
from experiments import _profile, _source
from experiments._command import UsageError
from experiments._data_options import DataOptions
from experiments._job import Job
from experiments._recipe import Recipe

_PREDICTIONS_SHOWN = 5


class Classification(Job):
    """A subclass names itself and its recipes."""

    recipes: ClassVar[Mapping[str, Recipe]]

    def __init__(self, options: DataOptions, earlier_notes: dict[str, Any]) -> None:
        recipe = self.recipes[options.recipe]
        if recipe.fixed_epochs and earlier_notes:
            _require_same_epochs(options, earlier_notes["flags"]["epochs"])
        loaded = _source.load(options)
        train, validation, source = loaded.train, None, loaded.source
        if recipe.validation_share is not None or not recipe.shuffle:
            train, source = _source.mixed(loaded, options.split_seed)
        if recipe.validation_share is not None:
            train, validation = _split_off_the_end(train, recipe.validation_share)
        typed = options.data
        if typed and typed == earlier_notes.get("flags", {}).get("data"):
            # The flag that a run keeps is absolute, so that it serves from any working folder.
            typed = earlier_notes.get("data_as_typed") or typed
            source = source.replace(loaded.flag, typed)

        self.profile, self.pictures = _profile.of(train[0], loaded.classes), loaded.test
        self.recipe = recipe = dataclasses.replace(
            recipe.fitted_to(self.profile),
            batch_size=options.batch_size or recipe.batch_size,
            epochs=options.epochs or recipe.epochs,
        )
        super().__init__(
            options,
            model=recipe.model,
            loss=recipe.loss,
            optimizer=recipe.optimizer(recipe, _steps_per_epoch(recipe, len(train[1]))),
            learning_rate=recipe.learning_rate,
            data=self._for_the_model(train),
            test=self._for_the_model(loaded.test),
            validation=None if validation is None else self._for_the_model(validation),
            source=source,
            batch_size=recipe.batch_size,
            epochs=recipe.epochs,
            metrics={"accuracy": pn.losses.accuracy},
            shuffle=recipe.shuffle,
            drop_remainder=recipe.drop_remainder,
            augment=recipe.augment,
            average=recipe.average,
            stop=recipe.stop,
        )
        self.flags["data"] = loaded.flag
        self.notes["data_as_typed"] = typed
        self.notes["pictures"] = dataclasses.asdict(self.profile)
        self.notes["scale"] = loaded.scale
        self.notes["data_fallback"] = loaded.fallback
        if loaded.flag == "sample" and not loaded.fallback:
            self.notes["data_fallback"] = earlier_notes.get("data_fallback")

    def summary(self) -> str:
        try:
            return super().summary()
        except ValueError as error:
            raise UsageError(
                f"the model does not fit pictures of shape {self.profile.shape}: {error}. "
                "--size resizes the pictures"
            ) from None

    def assess(self, result: pn.Result) -> dict[str, Any]:
        pictures, labels = (part[:_PREDICTIONS_SHOWN] for part in self.pictures)
        logits = pn.predict(self.recipe.classifier, result.params, pictures, state=result.state)
        guesses = predictions(logits, labels, self.profile.classes)
        return super().assess(result) | {"classes": self.profile.classes, "predictions": guesses}

    def write_report(self, folder: Path, title: str) -> None:
        pn.write_report(
            folder,
            self.model,
            self.pictures,
            classes=self.profile.classes,
            title=title,
            inputs=self.recipe.inputs,
            logits=self.recipe.logits,
        )

    def _for_the_model(self, examples: _source.Examples) -> tuple[Any, Any]:
        pictures, labels = examples
        if self.recipe.one_hot:
            labels = (labels[:, None] == np.arange(len(self.profile.classes))).astype("float32")
        return self.recipe.inputs(pictures), labels


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def predictions(logits: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> list[Any]:
    return [
        {
            "label": classes[label],
            "predicted": classes[row.argmax()],
            "confidence": float(row.max()),
        }
        for row, label in zip(softmax(logits), labels, strict=True)
    ]


def _require_same_epochs(options: DataOptions, had: int) -> None:
    if options.epochs != had:
        raise UsageError(
            f"the run had --epochs {had}, and {options.recipe} plans its learning rate over "
            f"all its epochs; leave off --epochs, or start a new run with --epochs {options.epochs}"
        )


def _split_off_the_end(
    examples: _source.Examples, share: float
) -> tuple[_source.Examples, _source.Examples]:
    pictures, labels = examples
    cut = len(labels) - max(round(share * len(labels)), 1)
    if cut < 1:
        raise UsageError("this recipe needs at least 2 training examples, since one must validate")
    return (pictures[:cut], labels[:cut]), (pictures[cut:], labels[cut:])


def _steps_per_epoch(recipe: Recipe, count: int) -> int:
    if not recipe.drop_remainder:
        return math.ceil(count / recipe.batch_size)
    if count < recipe.batch_size:
        raise UsageError(
            f"this recipe drops a short last batch, and the {count} training examples do not fill "
            f"one of {recipe.batch_size}; lower --batch-size"
        )
    return count // recipe.batch_size
