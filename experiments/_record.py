"""What a finished run leaves beside fit's own files: result.json, curves.png and report.html."""

import contextlib
import json
import math
import statistics
from pathlib import Path
from typing import Any

import jax

import purenet as pn
from experiments import _curves, _folder, _text
from experiments._job import Job

FORMAT_VERSION = 1
"""Goes up when a key of result.json is removed or changes its meaning."""


def keep(job: Job, seed: int, result: pn.Result, folder: Path) -> dict[str, Any]:
    """Writes the three files, and returns what result.json holds."""
    record = {
        **_settings(job, {"seed": seed}),
        **job.assess(result),
        "train_seconds": result.train_seconds,
        "epoch_seconds": result.epoch_seconds,
        "compile_seconds": result.compile_seconds,
        "weights_sha256": pn.weights_sha256(result.params, result.state),
        "epochs": len(result.history),
        "best_epoch": result.best_epoch,
        "reason": result.reason,
        "turns": result.turns,
        "history": result.history,
    }
    stored = _stored(folder)
    if all(stored.get(key) == record[key] for key in ("weights_sha256", "history")):
        record = record | stored  # Nothing was left to train, so the run's own account stands.
    _write(folder, record)
    title, held_out = _text.title(record), "test" if job.validation is None else "validation"
    source = pn.text.printable(pn.text.without_absolute_paths(job.source))
    curves = _curves.draw(result, f"{title}\n{source}", held_out)
    _folder.write(folder / _folder.CURVES_FILE, curves)
    job.write_report(folder, title)
    return record


def keep_sweep(job: Job, by_folder: dict[str, dict[str, Any]], folder: Path) -> dict[str, Any]:
    """Writes the result.json of several seeds, from that of each."""
    records = list(by_folder.values())
    record = _settings(job, {"seeds": [own["seed"] for own in records]})
    scores = [name for name in ("test_accuracy", "test_loss") if name in records[0]]
    for name in scores:
        mean, reach = _mean_and_reach([own[name] for own in records])
        record |= {name: mean, f"{name}_interval": [mean - reach, mean + reach]}
    for time in ("train_seconds", "compile_seconds"):
        record[time] = sum(own[time] for own in records)
    record["members"] = [
        {"folder": name} | {key: own[key] for key in ("seed", *scores, "weights_sha256")}
        for name, own in by_folder.items()
    ]
    _write(folder, record)
    return record


def _settings(job: Job, seeds: dict[str, Any]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "experiment": job.name,
        **({"recipe": job.flags["recipe"]} if "recipe" in job.flags else {}),
        **seeds,
        "epochs": job.epochs,
        "batch_size": job.batch_size,
        "learning_rate": job.learning_rate,
        "kernels": job.flags["kernels"],
        "device": jax.devices()[0].device_kind,
        "jax_version": jax.__version__,
        "data": job.source,
        "data_fallback": job.notes["data_fallback"],
        **{f"{part}_examples": count for part, count in job.counts.items()},
    }


def _mean_and_reach(values: list[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval by Student's t."""
    from scipy import special  # jax depends on it.

    error = statistics.stdev(values) / math.sqrt(len(values))
    return statistics.fmean(values), float(special.stdtrit(len(values) - 1, 0.975)) * error


def _stored(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / _folder.RESULT_FILE).read_bytes()))
    return {}


def _write(folder: Path, record: dict[str, Any]) -> None:
    """The file is passed on like the report, so it says nothing of this machine's folders."""
    places = {key: record[key] for key in ("data", "data_fallback") if record[key]}
    record = record | {key: pn.text.without_absolute_paths(text) for key, text in places.items()}
    _folder.write(folder / _folder.RESULT_FILE, (json.dumps(record, indent=2) + "\n").encode())
