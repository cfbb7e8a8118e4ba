"""Whether two runs gave the same bits, and if not, where they part and what else differs."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from purenet.core import check_count
from purenet.runs._identity import compare_programs, differences
from purenet.runs._run import Run, read_run
from purenet.text import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """Print it."""

    epochs: int
    """How many epochs agree, in the weights and in every score."""
    cause: str | None
    """How the next one differs; None if the runs are identical."""
    differences: list[str]
    """What differs in the settings, data, programs, environment and kernels."""
    unit: str = "epoch"
    """What `epochs` counts: "record" for a run that counts steps."""

    @property
    def identical(self) -> bool:
        """Whether both have the same epochs, with the same weights and scores after each."""
        return self.cause is None

    @property
    def first_epoch(self) -> int | None:
        """The first epoch that differs."""
        return None if self.identical else self.epochs + 1

    def __str__(self) -> str:
        if self.identical:
            head = f"identical: the same weights and scores after every {self.unit} ({self.epochs})"
            lead = ", although:" if self.differences else ""
        else:
            head = f"different from {self.unit} {self.first_epoch} on: {self.cause}"
            lead = ". What else differs:" if self.differences else ". The manifests agree otherwise"
        lines = [head + lead, *(f"  {clause}" for clause in self.differences)]
        return "\n".join(printable(line, sys.stdout) for line in lines)


def compare_runs(
    run_dir: str | os.PathLike[str], other: str | os.PathLike[str], *, epochs: int | None = None
) -> Comparison:
    """Compares the folders of two runs, such as a run and its replay, or their first `epochs`."""
    if epochs is not None:
        check_count("epochs", epochs)
    first, second = read_run(run_dir), read_run(other)
    if epochs is not None:
        first, second = _cut(first, second, epochs), _cut(second, first, epochs)
    causes = itertools.starmap(_cause, itertools.zip_longest(_epochs(first), _epochs(second)))
    agreeing = next(((n, cause) for n, cause in enumerate(causes) if cause), None)
    count, cause = agreeing or (len(first.history), None)
    if cause is None and not first.history:
        cause = "neither run has finished it"
    found, unit = list(_differences(first, second)), "record" if first.counts_steps else "epoch"
    return Comparison(epochs=count, cause=cause, differences=found, unit=unit)


def _cut(run: Run, other: Run, epochs: int) -> Run:
    history = run.history[:epochs]
    if len(run.history) == epochs <= len(other.history):
        # A run validates its last epoch even where a longer one, between two checks, does not.
        theirs = other.history[epochs - 1]
        history[-1] = {
            name: value
            for name, value in history[-1].items()
            if name in theirs or not name.startswith("validation_")
        }
    return dataclasses.replace(run, history=history)


def _epochs(run: Run) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each record with its digests, by their kind.

    Before version 3 of the format, a record's digest took frozen and trained weights as one. Now
    only the result's does.
    """
    digests = [entry["weights_sha256"] for entry in run.manifest["epochs"]]
    kinds = [{"apart" if "-" in (digest or "") else "whole": digest} for digest in digests]
    if result := run.manifest["result"]:
        kinds[(result["best_epoch"] or 0) - 1].setdefault("whole", result["weights_sha256"])
    return list(zip(kinds, run.history, strict=False))


def _cause(first: Any, second: Any) -> str | None:
    if first is None or second is None:
        return f"the {'first' if first is None else 'second'} run ends before it"
    # As text, NaN equals itself.
    was, now = ({name: repr(value) for name, value in run[1].items()} for run in (first, second))
    clauses = [clause.replace("'", "") for clause in differences(was, now)]
    differ = any(second[0].get(kind, digest) != digest for kind, digest in first[0].items())
    return "; ".join(["the weights differ"] * differ + clauses[:1]) or None


def _begin_alike(first: Run, second: Run) -> bool:
    was, now = first.step_values, second.step_values
    pairs = (zip(was[name][:3], now[name], strict=False) for name in was if name in now)
    return all(np.isclose(*pair, rtol=1e-3) for pair in itertools.chain(*pairs))


def _differences(first: Run, second: Run) -> Iterator[str]:
    old, new = first.manifest, second.manifest
    for part in ("settings", "data"):
        yield from differences(old[part], new[part])
    changed, doubtful = compare_programs(old, new)
    yield from changed
    # Another version traces the same code otherwise, so only the losses can tell of a change.
    if doubtful and not changed and not _begin_alike(first, second):
        yield f"the {' or the '.join(doubtful)} may have changed, or be traced otherwise"
    yield from differences(old["environment"], new["environment"])
    was, now = (
        {c.op: c.path + (f" at tile {c.tile}" if c.tile else "") for c in run.choices}
        for run in (first, second)
    )
    yield from differences(
        {op: was[op] for op in was if op in now}, {o: now[o] for o in now if o in was}
    )
    for which, run in (("first", first), ("second", second)):
        for resume in run.manifest["resumes"]:
            if changed := resume["environment"]:
                yield f"the {which} run resumed at step {resume['step']} with {changed}"
