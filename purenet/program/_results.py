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
from purenet.program._command import facts, program_name
from purenet.program._folders import CURVES_FILE, REPORT_FILE, RESULT_FILE, run_folders, settings_in
from purenet.report import Member, Sweep
from purenet.runs import Folder, Run, RunError, as_json, json_text, read_run
from purenet.text import aligned, as_text, classes_in, printable, sharing
from purenet.train import MEMBER_FILE, BaseResult, LoopResult, Result, labels_of, write_report

FORMAT_VERSION = 1
"""Goes up when a key of result.json is removed or changes its meaning."""
_TIMES = "epoch_seconds", "compile_seconds"
_END = "best_epoch", "reason", "turns"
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


def write_results(outcome: Outcome, run: Run) -> None:
    """Writes result.json, the curves and the report of one run."""
    folder, result = run.folder, outcome.result
    settings = settings_in(run.notes)
    digest = run.manifest["result"]["weights_sha256"]
    record = {
        "format_version": FORMAT_VERSION,
        "experiment": run.notes["experiment"],
        **({"recipe": settings["recipe"]} if "recipe" in settings else {}),
        "settings": settings,
        **{name: run.manifest["settings"][name] for name in ("batch_size", "kernels")},
        "device": jax.devices()[0].device_kind,
        "jax_version": jax.__version__,
        **as_json(outcome.details),
        "seed": result.seed,
        **test_scores_of(outcome),
        **{name: getattr(result, name) for name in ("train_seconds", *_TIMES)},
        "weights_sha256": digest,
        "epochs": None if run.counts_steps else len(result.history),
        "steps": result.history[-1]["step"],
        **{name: getattr(result, name) for name in (*_END, "history")},
    }
    earlier = _stored(folder)
    if earlier.get("weights_sha256") == digest:  # Nothing was trained here.
        record |= {key: earlier[key] for key in ("device", "jax_version") if key in earlier}
    _write(folder, record, () if outcome.classes is None else map(str, outcome.classes))
    name = " ".join(str(record[key]) for key in ("experiment", "recipe") if record.get(key))
    title = f"{name}, seed {result.seed}"
    if count := record.get("train_examples"):
        title += f", trained on {count:,} examples"
    if scores := _test_scores(record):
        first = next(iter(scores))
        title += f": {first} {scores[first]}"
    source = f"\n{record['data']}" if isinstance(record.get("data"), str) else ""
    curves = report.panels(run.history, run.step_values, title + source)
    write_atomically(folder / CURVES_FILE, curves)
    names = "model", "data", "classes", "inputs", "logits", "pictures"
    write_report(folder, title=title, **{name: getattr(outcome, name) for name in names})


def write_grid_results(sweep: Sweep, folder: Path) -> None:
    """Writes the result.json and the page of a grid, from those of its runs."""
    members, rows = sweep.members, sweep.table
    paths = {member: Path(str(member.folder)) for member in members}
    done = {member: _stored(paths[member]) for member in members if member.result}
    apart = {"seed", "weights_sha256", "history", "epoch_seconds"}.union(*(m.scores for m in done))
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "experiment": program_name()}
    for key, value in next(iter(done.values()), {}).items():
        if key not in apart and all(own.get(key) == value for own in done.values()):
            record[key] = value
    record["seeds"] = list(dict.fromkeys(member.seed for member in members))
    if len(rows) == 1 and not rows[0].failed:
        record["epochs"] = read_run(paths[members[0]]).manifest["settings"]["epochs"]
        for score, interval in rows[0].scores.items():
            if score.startswith(("test_", "validation_")):
                record |= {score: interval.mean, f"{score}_interval": _bounds(interval)}
    for time in ("train_seconds", "compile_seconds"):
        record[time] = sum(own[time] for own in done.values())
    record["table"] = [
        {"settings": row.labels, "count": row.count, "failed": row.failed}
        | {"scores": {n: {"mean": i.mean, "interval": _bounds(i)} for n, i in row.scores.items()}}
        for row in rows
    ]
    record["members"] = [
        {**member.scores, "folder": paths[member].name, "seed": member.seed, "error": member.error}
        | {key: done.get(member, {}).get(key) for key in ("settings", "weights_sha256")}
        for member in members
    ]
    _write(folder, record)
    title = f"{program_name()}: {', '.join([*members[0].labels, 'seeds'])}"
    write_atomically(folder / REPORT_FILE, report.comparison_page(title, sweep, REPORT_FILE))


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
    if (record or _stored(runs[0], MEMBER_FILE)).get("format_version", 0) > FORMAT_VERSION:
        raise RunError(f"{path} is from a newer version; upgrade purenet")
    if "members" in record:  # Its table has a row for each stretch of seeds.
        rows = record.get("table", [{"settings": {}}])  # In purenet 0.1 only the seeds varied.
        labels = (row["settings"] for row in rows for _ in record["seeds"])
        pairs = zip(record["members"], labels, strict=True)
        members = [_read_member(path / e["folder"], e | {"labels": own}) for e, own in pairs]
    else:
        entries = {run: _stored(run, MEMBER_FILE) for run in runs}
        runs.sort(key=lambda run: entries[run].get("place", 0))
        members = [_read_member(run, entries[run]) for run in runs]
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
    notes = Folder(folder).read_manifest()["notes"]
    is_of_sweep = "place" in entry
    settings = entry["settings"] if is_of_sweep else settings_in(notes)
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
    run = read_run(folder)
    end = run.manifest["result"]
    times = entry if is_of_sweep else _stored(folder)
    if not end or len(times.get("epoch_seconds", ())) != len(run.history):
        raise unfinished
    if entry.get("weights_sha256") not in (None, end["weights_sha256"]):  # It has trained on.
        raise unfinished
    result = BaseResult(
        seed=member.seed,
        history=run.history,
        step_values=run.step_values,
        **{name: times[name] for name in _TIMES},
        **{name: end[name] for name in _END},
    )
    tested = (name for name in entry if name.startswith("test_") and name not in result.scores)
    scores = {name: float(entry[name]) for name in tested}  # JSON has NaN and infinity as text.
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


def summary(member: Member, folder: Path) -> str:
    """Returns the text that ends a single run's output."""
    record = _stored(folder) | member.test_scores  # The file has NaN as text.
    result = member.result
    unit = "epoch" if record["epochs"] else "record"
    lines: dict[str, object] = {}
    for turn in result.turns:
        lines[f"stage {turn['stage']}"] = f"from {unit} {turn['epoch']}: {turn['reason']}"
    if result.best_epoch is not None:
        lines["ended"] = f"after {unit} {len(result.history)}, at {_ENDINGS[result.reason]}"
        lines["weights"] = f"of {unit} {result.best_epoch}, the best on validation"
    others = {name.replace("_", " "): _score(name, v) for name, v in member.scores.items()}
    lines |= _test_scores(record) or others
    lines["training"] = f"{result.train_seconds:.1f} s"
    lines["compiling"] = f"{result.compile_seconds:.1f} s"
    lines["weights sha256"] = record["weights_sha256"]
    return facts(lines | _files(folder, RESULT_FILE, CURVES_FILE, REPORT_FILE))


def grid_summary(sweep: Sweep, folder: Path) -> str:
    """Returns the text that ends a grid's output: each run's main score, and the means."""
    record = _stored(folder)
    lines: dict[str, object] = {}
    first = next((member for member in sweep.members if member.result), sweep.members[0])
    held_out = [name for name in first.scores if name.startswith("validation_")]
    name = next(iter([*first.test_scores, *held_out, *first.scores]), "loss")
    runs: list[list[object]] = [["seed", name.replace("_", " "), "run"]]
    for member in sweep.members:
        score = _score(name, member.scores[name]) if name in member.scores else "failed"
        runs.append([member.seed, score, member.folder])
    if bounds := record.get(f"{name}_interval"):
        mean = f"{_score(name, record[name])}{_tested_on(record)}, the mean of the seeds"
        interval = " to ".join(_score(name, bound, record[name]) for bound in bounds)
        lines = {name.replace("_", " "): mean, "95% interval": interval}
    lines["training"] = f"{record['train_seconds']:.1f} s"
    totals = facts(lines | _files(folder, RESULT_FILE, REPORT_FILE))
    return "\n".join([*aligned(runs, right=(0, 1)), "", repr(sweep), "", totals])


def _files(folder: Path, *names: str) -> dict[str, Path]:
    return {Path(name).stem: folder / name for name in names}


def _test_scores(record: Mapping[str, Any]) -> dict[str, str]:
    found = {k: v for k, v in record.items() if k.startswith("test_") and isinstance(v, float)}
    return {k.replace("_", " "): _score(k, v) + _tested_on(record) for k, v in found.items()}


def _score(name: str, value: float, like: float | None = None) -> str:
    is_share = name.endswith("accuracy") and (value if like is None else like) <= 1
    return f"{value:.2%}" if is_share else f"{value:.3g}"


def _tested_on(record: Mapping[str, Any]) -> str:
    caveat = " of the bundled SAMPLE, not of full MNIST" if record.get("data_fallback") else ""
    return f" on {count:,} examples{caveat}" if (count := record.get("test_examples")) else ""
