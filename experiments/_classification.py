"""How the experiments that sort pictures into classes follow their recipes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import special

import purenet as pn
from experiments._recipe import Recipe
from purenet.program import UsageError, facts, find_run, record_printer, say
from purenet.program.pictures import Pictures, PictureSettings

_PREDICTIONS_SHOWN = 5
_METRICS = {"accuracy": pn.losses.accuracy}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierSettings(PictureSettings):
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
    earlier, notes = run["run_dir"] and find_run(run["run_dir"]), run["notes"] or {"flags": {}}
    pictures = Pictures.load(settings, notes, mixed=not recipe.shuffle or bool(recipe.stop))
    recipe = dataclasses.replace(
        recipe.fitted_to(pictures.profile),
        batch_size=settings.batch_size or recipe.batch_size,
        epochs=settings.epochs or recipe.epochs,
    )
    if earlier and recipe.fixed_epochs and earlier.flags["epochs"] not in (None, recipe.epochs):
        raise UsageError(
            f"the run had --epochs {earlier.flags['epochs']}, and {settings.recipe} plans its "
            "learning rate over all its epochs; leave off --epochs, or start a new run"
        )
    lengths: Any = {"batch_size": recipe.batch_size, "epochs": recipe.epochs}
    if "grid" not in notes:  # So that the run resumes as it was, should the recipe change.
        notes["flags"] |= lengths
    parts = _parts(recipe, pictures)
    optimizer = recipe.optimizer(recipe, _steps_an_epoch(recipe, len(parts["train"][1])))
    _introduce(
        recipe,
        pictures,
        parts,
        in_full=run["seed"] in (notes["flags"].get("seeds") or [run["seed"]])[:1],
    )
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
    details = pictures.details | {f"{name}_examples": len(part[1]) for name, part in parts.items()}
    details |= {
        "learning_rate": recipe.learning_rate,
        "predictions": _guess(recipe, result, pictures),
    }
    return pn.Outcome(
        result,
        test_scores=scores,
        details=details,
        model=recipe.model,
        data=pictures.test,
        classes=pictures.profile.classes,
        inputs=recipe.inputs,
        logits=recipe.logits,
    )


def _parts(recipe: Recipe, pictures: Pictures) -> dict[str, tuple[Any, Any]]:
    """The examples to train, perhaps to validate, and to test, as the model takes them."""
    parts = {"train": pictures.train}
    if recipe.validation_share is not None:
        (x, y), count = pictures.train, len(pictures.train[1])
        if (cut := count - max(round(recipe.validation_share * count), 1)) < 1:
            raise UsageError("this recipe needs at least 2 training examples: one must validate")
        parts = {"train": (x[:cut], y[:cut]), "validation": (x[cut:], y[cut:])}
    classes = np.arange(len(pictures.profile.classes))
    return {
        name: (recipe.inputs(x), np.float32(y[:, None] == classes) if recipe.one_hot else y)
        for name, (x, y) in (parts | {"test": pictures.test}).items()
    }


def _steps_an_epoch(recipe: Recipe, count: int) -> int:
    if recipe.drop_remainder and count < recipe.batch_size:
        raise UsageError(
            f"this recipe drops a short last batch, and the {count} training examples do not fill "
            f"one of {recipe.batch_size}; lower --batch-size"
        )
    return (math.floor if recipe.drop_remainder else math.ceil)(count / recipe.batch_size)


def _introduce(recipe: Recipe, pictures: Pictures, parts: dict[str, Any], in_full: bool) -> None:
    try:
        summary = pn.summary(recipe.model, jax.tree.map(lambda a: a[:1], parts["train"][0]))
    except ValueError as error:
        raise UsageError(
            f"the model does not fit pictures of shape {pictures.profile.shape}: {error}. "
            "--size resizes the pictures"
        ) from None
    counts = (f"{len(y):,} to {name.replace('ion', 'e')}" for name, (_, y) in parts.items())
    lines: dict[str, Any] = {
        "epochs": recipe.epochs or "until the stop rule ends it",
        "batch size": recipe.batch_size,
    }
    lines |= {
        "learning rate": recipe.learning_rate,
        "data": pictures.source,
        "examples": ", ".join(counts),
    }
    remark = "The validation scores are the test set's; nothing is chosen by them."
    if "validation" in parts:
        remark = "The end of the training set validates; the test set is scored once, afterwards."
    if in_full:
        say(f"{facts(lines)}\n\n{summary}\n\n{remark}")


def _guess(recipe: Recipe, result: pn.Result, pictures: Pictures) -> list[dict[str, Any]]:
    """Prints and returns the answers for the first test pictures."""
    (x, labels), names = (
        (part[:_PREDICTIONS_SHOWN] for part in pictures.test),
        pictures.profile.classes,
    )
    logits = pn.predict(recipe.classifier, result.params, x, state=result.state)
    guesses = [
        {"label": names[label], "predicted": names[row.argmax()], "confidence": float(row.max())}
        for row, label in zip(special.softmax(logits.astype(np.float64), -1), labels, strict=True)
    ]
    rows = [
        (
            n,
            g["label"],
            g["predicted"],
            f"{g['confidence']:.2%}",
            "wrong" * (g["label"] != g["predicted"]),
        )
        for n, g in enumerate(guesses)
    ]
    header = "test image", "label", "predicted", "confidence", ""
    say("\n".join(["", *pn.text.aligned([header, *rows], right=range(4))]))
    return guesses
