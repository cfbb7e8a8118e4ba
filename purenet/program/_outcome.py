"""What a finished run leaves beside the loop's own files: result.json, curves and a report."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet import report
from purenet.core import write_atomically
from purenet.layers import Layer
from purenet.program import _text
from purenet.program._folder import CURVES_FILE, REPORT_FILE, RESULT_FILE
from purenet.program._settings import RUN_FLAGS
from purenet.runs import Run, as_json, json_text, read_run
from purenet.text import classes_in, sharing
from purenet.train import LoopResult, Result, Sweep, write_report

FORMAT_VERSION = 1
"""Goes up when a key of result.json is removed or changes its meaning."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `train` returns where it has more than the result.

        return pn.Outcome(result, test_scores=pn.evaluate(...), model=model, data=data.test)

    Attributes:
        test_scores: numbers by name. Tables and result.json have them as `test_accuracy` and so on.
            An array, such as a confusion matrix, is only in result.json.
        details: anything else for result.json.
        model, data, classes, inputs, logits, pictures: for the report, as in `write_report`.
    """

    result: Result | LoopResult
    _: dataclasses.KW_ONLY
    test_scores: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model: Layer | None = None
    data: Any = None
    classes: Sequence[str] | None = None
    inputs: Callable[[Any], Any] = lambda x: x
    logits: Callable[[Any], Any] = lambda y: y
    pictures: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.result, Result | LoopResult):
            raise TypeError(
                "train must return what pn.fit or pn.train_loop returns, or a pn.Outcome that "
                f"holds it; got {type(self.result).__name__}"
            )


def named_test_scores(outcome: Outcome) -> dict[str, float]:
    """Those that are one number."""
    return {name: v for name, v in _test_scores(outcome).items() if isinstance(v, float)}


def _test_scores(outcome: Outcome) -> dict[str, Any]:
    return {
        f"test_{name.removeprefix('test_')}": np.asarray(v).tolist() if np.ndim(v) else float(v)
        for name, v in outcome.test_scores.items()
    }


def keep(outcome: Outcome, run: Run) -> dict[str, Any]:
    """Writes the three files, and returns what result.json holds."""
    folder, result = run.folder, outcome.result
    own = {
        "seed": result.seed,
        **_test_scores(outcome),
        "train_seconds": result.train_seconds,
        "epoch_seconds": result.epoch_seconds,
        "compile_seconds": result.compile_seconds,
        "weights_sha256": run.manifest["result"]["weights_sha256"],
        "epochs": None if run.counts_steps else len(result.history),
        "steps": result.history[-1]["step"],
        "best_epoch": result.best_epoch,
        "reason": result.reason,
        "turns": result.turns,
        "history": result.history,
    }
    record, stored = _head(run) | as_json(outcome.details) | own, _stored(folder)
    if stored.get("weights_sha256") == record["weights_sha256"]:  # Nothing was trained here.
        record |= {key: stored[key] for key in ("device", "jax_version") if key in stored}
    _write(folder, record, () if outcome.classes is None else map(str, outcome.classes))
    title = _text.title(record)
    source = f"\n{record['data']}" if isinstance(record.get("data"), str) else ""
    write_atomically(folder / CURVES_FILE, report.curves_png(run, title + source))
    names = "model", "data", "classes", "inputs", "logits", "pictures"
    write_report(folder, title=title, **{name: getattr(outcome, name) for name in names})
    return record


def keep_all(sweep: Sweep, name: str, folder: Path) -> dict[str, Any]:
    """Writes the result.json and the page of a grid, from those of its runs."""
    members, rows = sweep.members, sweep.table
    records = [_stored(m.folder) if m.folder and m.result else {} for m in members]
    done = [own for own in records if own] or [{}]
    apart = {"seed", "weights_sha256", "history", "epoch_seconds"}.union(
        *(m.scores for m in members)
    )
    record = {"format_version": FORMAT_VERSION, "experiment": name} | {
        key: value
        for key, value in done[0].items()
        if key not in apart and all(own.get(key) == value for own in done)
    }
    record["seeds"] = list(dict.fromkeys(member.seed for member in members))
    if len(rows) == 1 and not rows[0].failed:
        record["epochs"] = read_run(folder / _name(members[0])).manifest["settings"]["epochs"]
        for score, interval in rows[0].scores.items():
            if score.startswith(("test_", "validation_")):
                record |= {score: interval.mean, f"{score}_interval": _bounds(interval)}
    for time in ("train_seconds", "compile_seconds"):
        record[time] = sum(own.get(time, 0) for own in records)
    record["table"] = [
        {"settings": row.labels, "count": row.count, "failed": row.failed}
        | {"scores": {n: {"mean": i.mean, "interval": _bounds(i)} for n, i in row.scores.items()}}
        for row in rows
    ]
    record["members"] = [
        {**member.scores, "folder": _name(member), "seed": member.seed, "error": member.error}
        | {key: own.get(key) for key in ("settings", "weights_sha256")}
        for member, own in zip(members, records, strict=True)
    ]
    _write(folder, record)
    trials = [
        report.Trial(
            title=member.title,
            labels=member.labels,
            history=member.result.history if member.result else [],
            scores=member.scores,
            error=member.error,
            report=f"{_name(member)}/{REPORT_FILE}",
        )
        for member in members
    ]
    title = f"{name}: {', '.join([*members[0].labels, 'seeds'])}"
    write_atomically(folder / REPORT_FILE, report.comparison_page(title, rows, trials))
    return record


def _head(run: Run) -> dict[str, Any]:
    flags, settings = run.notes["flags"], run.manifest["settings"]
    return {
        "format_version": FORMAT_VERSION,
        "experiment": run.notes["experiment"],
        **({"recipe": flags["recipe"]} if "recipe" in flags else {}),
        "settings": {name: value for name, value in flags.items() if name not in RUN_FLAGS},
        "batch_size": settings["batch_size"],
        "kernels": settings["kernels"],
        "device": jax.devices()[0].device_kind,
        "jax_version": jax.__version__,
    }


def _name(member: Any) -> str:
    return member.folder.name


def _bounds(interval: report.Interval) -> list[float] | None:
    return None if math.isnan(interval.low) else [interval.low, interval.high]


def _stored(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / RESULT_FILE).read_bytes()))
    return {}


def _write(folder: Path, record: dict[str, Any], classes: Iterable[str] = ()) -> None:
    """The file is passed on like the report, so it holds no secret and no absolute path."""
    shared = sharing([*classes, *classes_in(record)])(record)
    write_atomically(folder / RESULT_FILE, f"{json_text(shared)}\n".encode())
