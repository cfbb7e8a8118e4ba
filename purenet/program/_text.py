"""What an experiment prints before, during and after training."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from purenet.program._console import say
from purenet.program._folder import CURVES_FILE, REPORT_FILE, RESULT_FILE
from purenet.text import aligned, printable, without_url_secrets
from purenet.train import EpochEnd, Sweep

_ENDINGS = {
    "epochs": "its limit of epochs",
    "steps": "its limit of steps",
    "plateau": "a plateau at the last learning rate",
    "target": "its target",
}


def facts(values: Mapping[str, Any]) -> str:
    """A line for each value that is not None, after its name, as an experiment prints its own."""
    width = max([14, *(len(name) for name, value in values.items() if value is not None)])
    lines = (f"{name:<{width}} {value}" for name, value in values.items() if value is not None)
    return "\n".join(printable(without_url_secrets(line), sys.stdout) for line in lines)


def is_first_seed(run: Mapping[str, Any]) -> bool:
    """Of what `train` gets as `**run`. What holds for all seeds need be printed only then."""
    seeds = run["notes"] and run["notes"]["flags"]["seeds"]
    return not seeds or run["seed"] == seeds[0]


def record_printer(every: int, epochs: int | None) -> Callable[[EpochEnd], None]:
    """An `on_epoch` that prints a line for every so many epochs, where those are many and short."""

    def show(end: EpochEnd) -> None:
        if (epoch := end.record["epoch"]) % every == 0:
            scores = (
                f"{name} {value:#.4g}" if isinstance(value, float) else f"{name} {value}"
                for name, value in end.record.items()
                if name not in ("epoch", "step")
            )
            say("  ".join([f"epoch {epoch}" + (f"/{epochs}" if epochs else ""), *scores]))

    return show


def title(record: Mapping[str, Any]) -> str:
    name = " ".join(str(record[key]) for key in ("experiment", "recipe") if record.get(key))
    trained = f", trained on {n:,} examples" if (n := record.get("train_examples")) else ""
    scores = [f": {k} {v}{_tested_on(record)}" for k, v in list(_test_scores(record).items())[:1]]
    return "".join([f"{name}, seed {record['seed']}{trained}", *scores])


def outcome(record: Mapping[str, Any], scores: Mapping[str, float], folder: Path) -> str:
    unit, totals = "epoch" if record["epochs"] else "record", {}
    for turn in record["turns"]:
        totals[f"stage {turn['stage']}"] = f"from {unit} {turn['epoch']}: {turn['reason']}"
    if record["best_epoch"] is not None:
        totals["ended"] = f"after {unit} {len(record['history'])}, at {_ENDINGS[record['reason']]}"
        totals["weights"] = f"of {unit} {record['best_epoch']}, the best on validation"
    tested = {name: text + _tested_on(record) for name, text in _test_scores(record).items()}
    totals |= tested or {name.replace("_", " "): _score(name, v) for name, v in scores.items()}
    totals |= {
        "training": f"{record['train_seconds']:.1f} s",
        "compiling": f"{record['compile_seconds']:.1f} s",
        "weights sha256": record["weights_sha256"],
        "result": str(folder / RESULT_FILE),
        "curves": str(folder / CURVES_FILE),
        "report": str(folder / REPORT_FILE),
    }
    return facts(totals)


def grid_outcome(sweep: Sweep, record: Mapping[str, Any], folder: Path) -> str:
    first = next((member for member in sweep.members if member.result), sweep.members[0])
    held_out = [name for name in first.scores if name.startswith("validation_")]
    names, totals = [*first.test_scores, *held_out, *first.scores][:1], {}
    runs = [["seed", *(name.replace("_", " ") for name in names), "run"]] + [
        [m.seed, *(_score(n, m.scores[n]) if n in m.scores else "failed" for n in names), m.folder]
        for m in sweep.members
    ]
    for name in names:
        if bounds := record.get(f"{name}_interval"):
            mean = f"{_score(name, record[name])}{_tested_on(record)}, the mean of the seeds"
            totals[name.replace("_", " ")] = mean
            totals["95% interval"] = " to ".join(
                _score(name, bound, record[name]) for bound in bounds
            )
    totals["training"] = f"{record['train_seconds']:.1f} s"
    totals |= {"result": str(folder / RESULT_FILE), "report": str(folder / REPORT_FILE)}
    return "\n".join(
        [*aligned(runs, right=range(1 + len(names))), "", repr(sweep), "", facts(totals)]
    )


def _test_scores(record: Mapping[str, Any]) -> dict[str, str]:
    found = {k: v for k, v in record.items() if k.startswith("test_") and isinstance(v, float)}
    return {name.replace("_", " "): _score(name, value) for name, value in found.items()}


def _score(name: str, value: float, like: float | None = None) -> str:
    is_share = name.endswith("accuracy") and (value if like is None else like) <= 1
    return f"{value:.2%}" if is_share else f"{value:.3g}"


def _tested_on(record: Mapping[str, Any]) -> str:
    caveat = " of the bundled SAMPLE, not of full MNIST" if record.get("data_fallback") else ""
    return f" on {count:,} examples{caveat}" if (count := record.get("test_examples")) else ""
