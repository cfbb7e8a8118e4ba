"""What a finished run or grid leaves and prints: result.json, curves, a report and a summary."""

import contextlib
import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet import report
from purenet.core import write_atomically
from purenet.layers import Layer
from purenet.program._command import facts
from purenet.program._folders import CURVES_FILE, REPORT_FILE, RESULT_FILE, run_folders, settings_in
from purenet.report import Member, Sweep
from purenet.runs import Folder, Run, RunError, as_json, json_text, read_run
from purenet.text import aligned, as_text, classes_in, printable, sharing
from purenet.train import MEMBER_FILE, BaseResult, LoopResult, Result, labels_of, write_report

FORMAT_VERSION = 1
"""Goes up when a key of result.json is removed or changes its meaning."""
_ENDINGS = {
    "epochs": "its limit of epochs",
    "steps": "its limit of steps",
    "plateau": "a plateau at the last learning rate",
    "target": "its target",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `train` returns where it has more than the result.

        return pn.Outcome(result, test_scores=pn.evaluate(...), model=model, data=data.test)

    Attributes:
        result: what `fit` or `train_loop` returned.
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
        test_scores_of(self)  # So that a refusal points to the line that made it.


def test_scores_of(outcome: Outcome) -> dict[str, Any]:
    try:
        return {
            f"test_{n.removeprefix('test_')}": np.asarray(v).tolist() if np.ndim(v) else float(v)
            for n, v in outcome.test_scores.items()
        }
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            "test_scores must be numbers or arrays by name, such as {'accuracy': 0.9}; anything "
            "else goes in details"
        ) from None


def write_results(outcome: Outcome, run: Run) -> dict[str, Any]:
    """Writes the three files, and returns what result.json holds."""
    folder, result, settings = run.folder, outcome.result, settings_in(run.notes)
    head = {
        "format_version": FORMAT_VERSION,
        "experiment": run.notes["experiment"],
        **({"recipe": settings["recipe"]} if "recipe" in settings else {}),
        "settings": settings,
        **{name: run.manifest["settings"][name] for name in ("batch_size", "kernels")},
        "device": jax.devices()[0].device_kind,
        "jax_version": jax.__version__,
    }
    own = {
        "seed": result.seed,
        **test_scores_of(outcome),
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
    record, stored = head | as_json(outcome.details) | own, _stored(folder)
    if stored.get("weights_sha256") == record["weights_sha256"]:  # Nothing was trained here.
        record |= {key: stored[key] for key in ("device", "jax_version") if key in stored}
    _write(folder, record, () if outcome.classes is None else map(str, outcome.classes))
    title = _title(record)
    source = f"\n{record['data']}" if isinstance(record.get("data"), str) else ""
    write_atomically(folder / CURVES_FILE, report.curves_png(run, title + source))
    names = "model", "data", "classes", "inputs", "logits", "pictures"
    write_report(folder, title=title, **{name: getattr(outcome, name) for name in names})
    return record


def write_grid_results(sweep: Sweep, name: str, folder: Path) -> dict[str, Any]:
    """Writes the result.json and the page of a grid, from those of its runs."""
    members, rows = sweep.members, sweep.table
    paths = {member: Path(str(member.folder)) for member in members}
    records = [_stored(paths[member]) if member.result else {} for member in members]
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
        record["epochs"] = read_run(paths[members[0]]).manifest["settings"]["epochs"]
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
        {**member.scores, "folder": paths[member].name, "seed": member.seed, "error": member.error}
        | {key: own.get(key) for key in ("settings", "weights_sha256")}
        for member, own in zip(members, records, strict=True)
    ]
    _write(folder, record)
    title = f"{name}: {', '.join([*members[0].labels, 'seeds'])}"
    write_atomically(folder / REPORT_FILE, report.comparison_page(title, sweep, REPORT_FILE))
    return record


def read_study(folder: str | os.PathLike[str]) -> Sweep:
    """Reads the finished grid that `study`, `experiment` or `sweep` has left in the folder.

        frame = pn.read_study("runs/widths").to_frame()

    It changes nothing, and needs none of the code that trained. The settings come as they are
    stored, so an enum is its name. No weights are loaded: `pn.read_run(member.folder)` has them.

    Of a study or an experiment it gives the last grid that finished, and warns of other runs in
    the folder. Of a sweep it gives all runs, which must share their data and `fit`'s options.
    """
    path = Path(folder).expanduser()
    runs, record = run_folders(path), _stored(path)
    if not runs:
        raise RunError(f"{path} holds no runs; name the run_dir or the --out of a grid")
    if runs == [path]:
        raise RunError(f"{path} holds a single run; read it with pn.read_run")
    if "members" in record:  # Its table has a row for each stretch of seeds.
        rows = record.get("table", [{"settings": {}}])  # In purenet 0.1 only the seeds varied.
        labels = [row["settings"] for row in rows for _ in record["seeds"]]
        entries = [
            (path / entry["folder"], entry | {"labels": own})
            for entry, own in zip(record["members"], labels, strict=True)
        ]
    else:
        entries = [(run, _stored(run, MEMBER_FILE)) for run in runs]
        entries.sort(key=lambda pair: pair[1].get("place", 0))
    if (record or entries[0][1]).get("format_version", 0) > FORMAT_VERSION:
        raise RunError(f"{path} is from a newer version; upgrade purenet")
    members = [_read_member(run, entry) for run, entry in entries]
    if "members" not in record:
        _check_one_sweep(path, members, runs)
    if others := len(runs) - len(members):
        message = (
            f"{path} also holds runs of an earlier or an unfinished grid ({others}), which are "
            "left out; to have them too, run the grid with all of its settings and seeds"
        )
        warnings.warn(printable(message), stacklevel=2)
    # In result.json, the labels of secrets are all `***`, and purenet 0.2 spelled them out.
    hidden = {n for m in members for n, label in m.labels.items() if "***" in as_text(label, n)}
    anew = labels_of([{name: m.hyperparams[name] for name in hidden} for m in members])
    for member, own in zip(members, anew, strict=True):
        member.labels.update({name: printable(label) for name, label in own.items()})
    return Sweep(members)


def _check_one_sweep(folder: Path, members: list[Member], runs: list[Path]) -> None:
    """Several calls of `sweep` may fill one folder, and a mean must not mix unlike runs."""
    if len({tuple(member.labels) for member in members}) > 1:
        raise RunError(f"{folder} holds sweeps over different hyper-parameters; give each a folder")
    if len({member.title for member in members}) < len(members):
        raise RunError(f"{folder} holds one run twice; move the copy out of it")
    first, *others = (m["settings"] | m["data"] for m in (Folder(r).read_manifest() for r in runs))
    names = {n for other in others for n in first | other if other.get(n) != first.get(n)}
    if unlike := sorted(names - {"seed", "kernels"}):
        raise RunError(
            f"the runs in {folder} differ in {', '.join(unlike)}; give each sweep a folder, or "
            "resume one with all the seeds and values"
        )


def _read_member(folder: Path, entry: Mapping[str, Any]) -> Member:
    """`entry` is what the grid's result.json, or a sweep's member.json, says of this run."""
    unfinished = RunError(
        f"the grid in {folder.parent} has not finished, has lost files, or is a sweep of purenet "
        "0.2; resume it with the command or the call that began it, which trains only what is "
        "missing"
    )
    if not entry or not Folder(folder).manifest.exists():
        raise unfinished
    manifest, is_of_sweep = Folder(folder).read_manifest(), "place" in entry
    own = entry if is_of_sweep else _stored(folder)
    settings = entry["settings"] if is_of_sweep else settings_in(manifest["notes"])
    member = Member(
        seed=entry["seed"],
        hyperparams={name: settings.get(name) for name in entry["labels"]},
        labels=dict(entry["labels"]),
        stored_settings=settings,
        folder=folder,
        error=entry.get("error"),
    )
    if member.error:
        return member
    end, run = manifest["result"], read_run(folder)
    if not end or len(own.get("epoch_seconds", ())) != len(run.history):
        raise unfinished
    if entry.get("weights_sha256") not in (None, end["weights_sha256"]):  # It has trained on.
        raise unfinished
    result = BaseResult(
        seed=member.seed,
        history=run.history,
        step_values=run.step_values,
        **{name: own[name] for name in ("compile_seconds", "epoch_seconds")},
        **{name: end[name] for name in ("best_epoch", "reason", "turns")},
    )
    # JSON has a score that is not finite as text.
    scores = {name: float(value) for name, value in entry.items() if name.startswith("test_")}
    return dataclasses.replace(member, result=result, test_scores=scores)


def _bounds(interval: report.Interval) -> list[float] | None:
    return None if math.isnan(interval.low) else [interval.low, interval.high]


def _stored(folder: Path, name: str = RESULT_FILE) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / name).read_bytes()))
    return {}


def _write(folder: Path, record: dict[str, Any], classes: Iterable[str] = ()) -> None:
    """The file is passed on like the report, so it holds no secret and no absolute path."""
    shared = sharing([*classes, *classes_in(record)])(record)
    write_atomically(folder / RESULT_FILE, f"{json_text(shared)}\n".encode())


def _title(record: Mapping[str, Any]) -> str:
    name = " ".join(str(record[key]) for key in ("experiment", "recipe") if record.get(key))
    trained = f", trained on {n:,} examples" if (n := record.get("train_examples")) else ""
    title, scores = f"{name}, seed {record['seed']}{trained}", _test_scores(record)
    return next((f"{title}: {name} {text}" for name, text in scores.items()), title)


def summary(record: Mapping[str, Any], scores: Mapping[str, float], folder: Path) -> str:
    """Returns the text that ends a single run's output."""
    unit, totals = "epoch" if record["epochs"] else "record", {}
    for turn in record["turns"]:
        totals[f"stage {turn['stage']}"] = f"from {unit} {turn['epoch']}: {turn['reason']}"
    if record["best_epoch"] is not None:
        totals["ended"] = f"after {unit} {len(record['history'])}, at {_ENDINGS[record['reason']]}"
        totals["weights"] = f"of {unit} {record['best_epoch']}, the best on validation"
    totals |= _test_scores(record) or {n.replace("_", " "): _score(n, v) for n, v in scores.items()}
    totals |= {
        "training": f"{record['train_seconds']:.1f} s",
        "compiling": f"{record['compile_seconds']:.1f} s",
        "weights sha256": record["weights_sha256"],
        "result": str(folder / RESULT_FILE),
        "curves": str(folder / CURVES_FILE),
        "report": str(folder / REPORT_FILE),
    }
    return facts(totals)


def grid_summary(sweep: Sweep, record: Mapping[str, Any], folder: Path) -> str:
    """Returns the text that ends a grid's output: each run's main score, and the means."""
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
    return {
        name.replace("_", " "): _score(name, v) + _tested_on(record) for name, v in found.items()
    }


def _score(name: str, value: float, like: float | None = None) -> str:
    is_share = name.endswith("accuracy") and (value if like is None else like) <= 1
    return f"{value:.2%}" if is_share else f"{value:.3g}"


def _tested_on(record: Mapping[str, Any]) -> str:
    caveat = " of the bundled SAMPLE, not of full MNIST" if record.get("data_fallback") else ""
    return f" on {count:,} examples{caveat}" if (count := record.get("test_examples")) else ""
