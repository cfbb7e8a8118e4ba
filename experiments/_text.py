"""What an experiment prints before, during and after training."""

import sys
from pathlib import Path
from typing import Any

import jax

import purenet as pn
from experiments._folder import CURVES_FILE, REPORT_FILE, RESULT_FILE
from experiments._job import Job

_ENDINGS = {
    "epochs": "its limit of epochs",
    "plateau": "a plateau at the last learning rate",
    "target": "its target",
}
_PURPOSES = {"train": "to train", "validation": "to validate", "test": "to test"}


def heading(job: Job, folder: Path, action: str) -> str:
    seeds = job.flags["seeds"]
    return _pairs(
        {
            "run": f"{folder} ({action})",
            "recipe": job.flags.get("recipe"),
            "seeds" if seeds else "seed": " ".join(map(str, seeds or [job.flags["seed"]])),
            "epochs": job.epochs or "until the stop rule ends it",
            "batch size": job.batch_size,
            "learning rate": job.learning_rate,
            "kernels": job.flags["kernels"],
            "device": jax.devices()[0].device_kind,
            "data": job.source,
            "examples": ", ".join(f"{n:,} {_PURPOSES[part]}" for part, n in job.counts.items()),
        }
    )


def validation_note(job: Job) -> str:
    if job.validation is None:
        return "The validation scores are the test set's; nothing is chosen by them."
    return "The end of the training set validates; the test set is scored once, afterwards."


def epoch_line(record: dict[str, Any], epochs: int | None) -> str:
    scores = (
        f"{name} {value}" if name == "stage" else f"{name} {value:#.4g}"
        for name, value in record.items()
        if name not in ("epoch", "step")
    )
    return "  ".join([f"epoch {record['epoch']}" + (f"/{epochs}" if epochs else ""), *scores])


def title(record: dict[str, Any]) -> str:
    name = " ".join(filter(None, [record["experiment"], record.get("recipe")]))
    score = f"a loss of {record['test_loss']:.3g}"
    if "test_accuracy" in record:
        score = f"{record['test_accuracy']:.2%} right"
    return (
        f"{name}, seed {record['seed']}, trained on {record['train_examples']:,} examples: "
        f"{score} on {record['test_examples']:,} test examples"
    )


def outcome(record: dict[str, Any], folder: Path) -> str:
    totals: dict[str, Any] = {}
    for turn in record["turns"]:
        totals[f"stage {turn['stage']}"] = f"from epoch {turn['epoch']}: {turn['reason']}"
    if record["best_epoch"] is not None:
        totals["ended"] = f"after epoch {record['epochs']}, at {_ENDINGS[record['reason']]}"
        totals["weights"] = f"of epoch {record['best_epoch']}, the best on validation"
    name = _main_score(record)
    totals |= {
        name.replace("_", " "): f"{_score(name, record[name])} {_tested_on(record)}",
        "training": f"{record['train_seconds']:.1f} s",
        "compiling": f"{record['compile_seconds']:.1f} s",
        "weights sha256": record["weights_sha256"],
        "result": folder / RESULT_FILE,
        "curves": folder / CURVES_FILE,
        "report": folder / REPORT_FILE,
    }
    return _guesses(record.get("predictions")) + _pairs(totals)


def sweep_outcome(record: dict[str, Any], folder: Path) -> str:
    name = _main_score(record)
    label, (low, high) = name.replace("_", " "), record[f"{name}_interval"]
    lines = [f"{'seed':>10}  {label:>13}  run"]
    for own in record["members"]:
        lines.append(f"{own['seed']:>10}  {_score(name, own[name]):>13}  {folder / own['folder']}")
    totals = {
        label: f"{_score(name, record[name])} {_tested_on(record)}, the mean of the seeds",
        "95% interval": f"{_score(name, low)} to {_score(name, high)}",
        "training": f"{record['train_seconds']:.1f} s",
        "result": folder / RESULT_FILE,
    }
    return "\n".join([*lines, "", _pairs(totals)])


def _guesses(guesses: list[dict[str, Any]] | None) -> str:
    if not guesses:
        return ""
    rows = [("test image", "label", "predicted", "confidence", "")]
    for index, guess in enumerate(guesses):
        label, predicted = guess["label"], guess["predicted"]
        mark = "" if predicted == label else "wrong"
        rows.append(
            (str(index), _cell(label), _cell(predicted), f"{guess['confidence']:.2%}", mark)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows) + "\n\n"


def _main_score(record: dict[str, Any]) -> str:
    return "test_accuracy" if "test_accuracy" in record else "test_loss"


def _score(name: str, value: float) -> str:
    return f"{value:.2%}" if name == "test_accuracy" else f"{value:.3g}"


def _tested_on(record: dict[str, Any]) -> str:
    caveat = " of the bundled SAMPLE, not of full MNIST" if record["data_fallback"] else ""
    return f"on {record['test_examples']:,} examples{caveat}"


def _pairs(values: dict[str, Any]) -> str:
    lines = (f"{name:<15}{_cell(value)}" for name, value in values.items() if value is not None)
    return "\n".join(lines)


def _cell(value: Any) -> str:
    return pn.text.printable(str(value), sys.stdout)
