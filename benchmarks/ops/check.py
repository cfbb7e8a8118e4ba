"""`--check`: every GPU kernel that `step` and `ops` use, forward and backward, in both types."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import purenet as pn
from benchmarks import _machine, _paths, _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks._worker import Turns
from benchmarks.networks._purenet import build
from benchmarks.networks.catalogue import Job
from benchmarks.networks.sections import make_job
from benchmarks.ops import _jax, cases
from benchmarks.ops.cases import Case

_MOST_WORKERS = 6  # Compiling takes most of the time, and each worker holds memory on the card.
_SMALL_BATCH = 3  # For the type that is not timed. It is odd, to leave ragged tiles.
_LEGEND = (
    'Paths are those of "auto", which checks each kernel that it chooses. The error is the largest '
    'relative distance of "pallas" from "xla", among the result and the gradients; a recipe, and '
    "a case that no kernel fits, have none."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    schedule = dataclasses.replace(schedule, rounds=1, settle_seconds=0, warms_up=False)
    count = max(1, min(_MOST_WORKERS, _machine.core_count() // 2))
    subjects, rows = _subjects(options), []
    names = list(subjects)
    with Processes() as processes:
        for start in range(0, len(names), count):
            _report.announce(f"the check of {names[start]}")
            workers = [
                Contender(
                    name=f"check {n}", library="purenet", module=__name__, settings=subjects[name]
                )
                for n, name in enumerate(names[start : start + count])
            ]
            rows += run_contest(workers, schedule, processes)
    cells, tables = [["Case", "Verdict", "Paths", "Error"]], []
    for name, row in zip(names, rows, strict=True):
        if row.status == "skipped":  # A kernel that hangs looks the same.
            row.failed_checks.append("to finish its check within the time limit")
        verdict = "failed" if row.status == "ok" and row.failed_checks else row.status
        error = "" if row.error is None else f"{row.error:.1e}"
        cells.append([name, verdict, row.paths or "", error])
        tables.append(_report.Table(name=name, rows=[row]))
    yield _report.page("The check of the kernels.", cells, tables, [_LEGEND])


def _subjects(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The timed type is checked at the timed sizes, so that `ops` finds the verdicts cached."""
    subjects: dict[str, dict[str, Any]] = {
        f"recipe {name}": dataclasses.asdict(make_job(name, options)) for name in options.recipes
    }
    [other] = set(cases.DTYPES) - {options.dtype}
    changes = {"dtype": other, "op_batch": options.op_batch or _SMALL_BATCH}
    for flags in (options, argparse.Namespace(**vars(options) | changes)):
        for case in cases.select(flags, with_long=False):
            subjects[f"{case.name}, {case.dtype}"] = dataclasses.asdict(case)
    return subjects


def run(turns: Turns, **settings: Any) -> None:
    """Checks a network's `Job` or an op's `Case` as it sets up, which workers do side by side."""
    if "network" in settings:
        job = Job(**settings)
        facts = _paths.of_model(build(job), job.random_data(job.batch_size)[0])
    else:
        facts = examine(Case(**settings))
    turns.start()
    while True:
        turns.report(turns.stop(), _machine.jax_facts("purenet") | facts)


def examine(case: Case) -> dict[str, Any]:
    """Facts for `_contest.Row`. Where a gradient has no kernel, the forward pass may have one."""
    arguments = _jax.arguments(case)
    if case.op == "conv_relu_pool":
        # Whole numbers round nowhere, so both paths choose the same argmax indices.
        arguments = [np.rint(array) for array in arguments]
    both = dataclasses.replace(case, backward=True)
    facts = _paths.of_function(_jax.program(_jax.through_purenet, both), *arguments)
    for attempt in (both, dataclasses.replace(case, backward=False)):
        try:
            results = _compute(attempt, "pallas", arguments)
        except pn.kernels.NoKernelError:
            continue
        distance = float(np.max(list(map(_distance, results, _reference(attempt, arguments)))))
        if not distance <= (allowed := tolerance(case)):
            facts["failed_checks"].append(
                f'{case.name}: "pallas" is {distance:.1e} from "xla", over {allowed:.0e}'
            )
        return facts | {"error": distance}
    return facts


def tolerance(case: Case) -> float:
    if case.dtype == "bfloat16":
        return 2e-2
    return 2e-3 if case.has_weights and jax.default_backend() == "gpu" else 1e-5  # For tf32.


def _reference(case: Case, arguments: list[np.ndarray]) -> list[np.ndarray]:
    device = jax.devices()[0]
    if case.op == "conv_relu_pool":
        with contextlib.suppress(RuntimeError):  # cuDNN's transforms would break the ties.
            device = jax.devices("cpu")[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        return _compute(case, "xla", [array.astype(np.float32, copy=False) for array in arguments])


def _compute(case: Case, implementation: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
    with pn.kernels.implementation(implementation):
        return jax.device_get(jax.jit(_jax.program(_jax.through_purenet, case))(*arguments))


def _distance(result: np.ndarray, wanted: np.ndarray) -> float:
    difference = result.astype(np.float32, copy=False) - wanted
    error, norm = (np.square(array).sum(dtype=np.float64) for array in (difference, wanted))
    return float(np.sqrt(error / (norm or 1)))
