"""How the experiments that sort images into classes follow their recipes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

import purenet as pn
from experiments._images import Images, ImageSettings
from experiments._printing import is_first_seed, record_printer
from experiments._recipe import Recipe
from purenet.program import UsageError, facts, find_run, say

_PREDICTIONS_SHOWN = 5
_PURPOSES = {"train": "to train", "validation": "to validate", "test": "to test"}
_METRICS = {"accuracy": pn.losses.accuracy}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierSettings(ImageSettings):
    recipe: str
    epochs: int | None = dataclasses.field(default=None, repr=False)
    """Passes over the training set, in place of the recipe's."""
    batch_size: int | None = dataclasses.field(default=None, repr=False)
    """Examples a step, in place of the recipe's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("epochs", "batch_size")


def classify(
    recipe: Recipe,
    settings: ClassifierSettings,
    *,
    epochs_a_line: int | None = None,
    preface: Callable[[Recipe, Any, int], str] | None = None,
    **run: Any,
) -> pn.Outcome:
    """`preface` says something of the recipe, its data and the seed, before a new run trains."""
    earlier, notes = run["run_dir"] and find_run(run["run_dir"]), run["notes"]
    share = recipe.validation_share
    images = Images.load(settings, notes, shuffled=recipe.shuffle, validation_share=share)
    recipe = dataclasses.replace(
        recipe.fitted_to(images.profile),
        batch_size=settings.batch_size or recipe.batch_size,
        epochs=settings.epochs or recipe.epochs,
    )
    if earlier and recipe.fixed_epochs and earlier.flags["epochs"] not in (None, recipe.epochs):
        raise UsageError(
            f"the run had --epochs {earlier.flags['epochs']}, and {settings.recipe} plans its "
            "learning rate over all its epochs; leave off --epochs, or start a new run"
        )
    lengths: Any = {"batch_size": recipe.batch_size, "epochs": recipe.epochs}
    # The run stores both, so that it resumes as it was if the recipe changes.
    if notes and "grid" not in notes:
        notes["flags"] |= lengths
    classes = np.arange(len(images.profile.classes))
    parts: dict[str, Any] = {
        name: (recipe.inputs(x), np.float32(y[:, None] == classes) if recipe.one_hot else y)
        for name, (x, y) in images.parts.items()
    }
    optimizer = recipe.optimizer(recipe, _steps_an_epoch(recipe, len(parts["train"][1])))
    if is_first_seed(run):
        say(_introduction(recipe, images))
    if preface and not earlier:
        say(f"\n{preface(recipe, parts['train'], run['seed'])}\n")

    result = pn.fit(
        recipe.model,
        recipe.loss,
        optimizer,
        parts["train"],
        validation=parts.get("validation", parts["test"]),
        metrics=_METRICS,
        shuffle=recipe.shuffle,
        drop_remainder=recipe.drop_remainder,
        augment=recipe.augment,
        average=recipe.average,
        stop=recipe.stop,
        progress=epochs_a_line is None,
        on_epoch=record_printer(epochs_a_line, recipe.epochs) if epochs_a_line else None,
        **lengths,
        **run,
    )

    metrics = {**_METRICS, "loss": recipe.loss}
    if "validation" in parts:
        scores = pn.evaluate(
            recipe.model, result.params, parts["test"], state=result.state, metrics=metrics
        )
    else:
        scores = {name: result.scores[f"validation_{name}"] for name in metrics}
    own = {"learning_rate": recipe.learning_rate, "predictions": _guess(recipe, result, images)}
    return pn.Outcome(
        result,
        test_scores=scores,
        details=images.details | own,
        model=recipe.model,
        data=images.parts["test"],
        classes=images.profile.classes,
        inputs=recipe.inputs,
        logits=recipe.logits,
    )


def _steps_an_epoch(recipe: Recipe, count: int) -> int:
    if recipe.drop_remainder and count < recipe.batch_size:
        raise UsageError(
            f"this recipe drops a short last batch, and the {count} training examples do not fill "
            f"one of {recipe.batch_size}; lower --batch-size"
        )
    return (math.floor if recipe.drop_remainder else math.ceil)(count / recipe.batch_size)


def _introduction(recipe: Recipe, images: Images) -> str:
    try:
        summary = pn.summary(recipe.model, recipe.inputs(images.parts["train"][0][:1]))
    except ValueError as error:
        raise UsageError(
            f"the model does not fit pictures of shape {images.profile.shape}: {error}. "
            "--size resizes the pictures"
        ) from None
    lines = {
        "epochs": recipe.epochs or "until the stop rule ends it",
        "batch size": recipe.batch_size,
        "learning rate": recipe.learning_rate,
        "data": images.details["data"],
        "examples": ", ".join(f"{len(y):,} {_PURPOSES[n]}" for n, (_, y) in images.parts.items()),
    }
    remark = "The validation scores are the test set's; nothing is chosen by them."
    if "validation" in images.parts:
        remark = "The end of the training set validates; the test set is scored once, afterwards."
    return f"{facts(lines)}\n\n{summary}\n\n{remark}"


def _guess(recipe: Recipe, result: pn.Result, images: Images) -> list[dict[str, Any]]:
    """Prints and returns the answers for the first test images."""
    x, labels = (part[:_PREDICTIONS_SHOWN] for part in images.parts["test"])
    logits = pn.predict(recipe.classifier, result.params, x, state=result.state)
    guesses, rows = [], [["test image", "label", "predicted", "confidence", ""]]
    for index, shares in enumerate(special.softmax(logits.astype(np.float64), -1)):
        label, guess = (images.profile.classes[n] for n in (labels[index], shares.argmax()))
        guesses.append({"label": label, "predicted": guess, "confidence": float(shares.max())})
        verdict = "" if label == guess else "wrong"
        rows.append([str(index), label, guess, f"{shares.max():.2%}", verdict])
    say("\n".join(["", *pn.text.aligned(rows, right=range(4))]))
    return guesses
