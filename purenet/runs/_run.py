"""Reading a run's folder, and comparing two runs. Nothing here writes or takes a lock."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from purenet import kernels
from purenet.core import TreeFile, Variables, check_count, joined, load, weights_to_keep
from purenet.runs._folder import Folder, RunError, joined_losses, whole_lines
from purenet.runs._identity import changes_of_bits, compare_programs, differences
from purenet.runs._shards import read_whole, with_shards
from purenet.text import printable


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A run on disk, from `read_run`: finished, broken off, or still training.

    Attributes:
        manifest: what ran, on what, and the digest of the weights after each epoch.
        history: the records so far, as in a `Result`.
    """

    folder: Path
    manifest: dict[str, Any] = dataclasses.field(repr=False)
    history: list[dict[str, Any]] = dataclasses.field(repr=False)

    @property
    def finished(self) -> bool:
        """Whether it has a result. A run that is made longer has none until its new end."""
        return self.manifest["result"] is not None

    @property
    def counts_steps(self) -> bool:
        """Whether its records come every so many steps, and not after each epoch."""
        return self.manifest["settings"]["records"] == "by step"

    @property
    def finished_steps(self) -> int | None:
        """How many steps it had when it last finished; None if it never has."""
        return self.history[-1]["step"] if self.finished else Folder(self.folder).finished_steps()

    @property
    def finished_epochs(self) -> int | None:
        """How many records it had when it last finished; None if it never has."""
        steps = self.finished_steps
        return steps and sum(record["step"] <= steps for record in self.history)

    @property
    def notes(self) -> dict[str, Any]:
        """What it was given as `notes`."""
        return self.manifest["notes"]

    @property
    def choices(self) -> kernels.Choices:
        """The path that each op of the step took, for `pn.kernels.pin`."""
        return kernels.Choices(tuple(kernels.Choice(**entry) for entry in self.manifest["kernels"]))

    @property
    def step_values(self) -> dict[str, np.ndarray]:
        """The values of every step, by name: of `fit`, the loss and those of `log`.

        Until the run has finished, they end with the last record of its newest checkpoint.
        """
        if not self.finished:
            found = Folder(self.folder).newest_checkpoint()
            return joined_losses(found.entries() if found else [])
        stored = load(Folder(self.folder).step_losses)
        return stored["step_values"] if "step_values" in stored else {"loss": stored["step_losses"]}

    @property
    def step_losses(self) -> np.ndarray:
        """The loss of every batch, from `step_values`."""
        return self.step_values.get("loss", np.zeros(0))

    def weights(self) -> tuple[Variables, Variables]:
        """The `(params, state)` with which `fit` last finished, even if it has trained on since.

        For a run that has never finished: the best so far, else the newest. Frozen weights are
        among them, and those that were split over devices come whole, as NumPy arrays.
        """
        tree = self._result_file("params", "use carry()").tree()
        average = tree.get("average")
        averaged = average and (average["params"], average["state"])
        weights = weights_to_keep(tree["params"], tree["state"], tree.get("opt_state"), averaged)
        if any(leaf is None for leaf in jax.tree.leaves(weights, lambda node: node is None)):
            frozen = with_shards(Folder(self.folder).read_frozen(self.manifest)).tree()
            return joined(weights, (frozen["params"], frozen["state"]))
        return weights

    def carry(self, *, like: Any = None) -> Any:
        """The carry of `train_loop`, chosen as `weights` are. `like` is as in `pn.load`."""
        file = self._result_file("carry", "use weights()").under("carry")
        return file.tree() if like is None else file.like(like)

    def _result_file(self, part: str, advice: str) -> TreeFile:
        folder = Folder(self.folder)
        if self.finished_steps:
            file = with_shards(read_whole(folder.weights))
        elif found := next(folder.whole_checkpoints(), None):
            file = with_shards(found)
            file = file.under("best" if file.notes["ledger"]["best_epoch"] else "train_state")
        else:
            raise RunError(f"the run in {self.folder} has no checkpoint yet; resume it first")
        if part not in dict(file.structure["dict"]):
            raise RunError(f"the run in {self.folder} has no {part}; {advice}")
        return file


def read_run(run_dir: str | os.PathLike[str]) -> Run:
    """Reads the folder that `fit` or `train_loop` wrote. It changes nothing, and takes no lock."""
    folder = Folder(Path(run_dir).expanduser())
    manifest, history = folder.read_manifest(), folder.records()
    epochs = manifest["epochs"]
    if len(history) < len(epochs):
        raise RunError(f"{folder.metrics} is missing or damaged; resuming the run writes it again")
    if manifest["result"] is None:  # While it trains, only the journal and the metrics grow.
        digests = [line["weights_sha256"] for line in whole_lines(folder.journal)]
        for index in range(len(epochs), len(history)):
            digest = digests[index] if index < len(digests) else None
            epochs.append({"epoch": index + 1, "weights_sha256": digest})
    return Run(folder=folder.path, manifest=manifest, history=history[: len(epochs)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """Whether two runs gave the same bits, and if not, where they diverge. Print it."""

    epochs: int
    """How many epochs agree, in the weights and in every score."""
    cause: str | None
    """How the next one differs; None if the runs are identical."""
    differences: list[str]
    """What differs in the settings, data, programs, kernels and, where it matters, environment."""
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
    """Compares the folders of two runs, such as a run and its replay, bit for bit.

    To replay a run, repeat its call in a new folder under `pn.kernels.pin(run.choices)`. Across an
    upgrade, a program is named as a difference only if the first losses differ too.

    Args:
        epochs: compare only the first so many.
    """
    if epochs is not None:
        check_count("epochs", epochs)
    first, second = read_run(run_dir), read_run(other)
    pairs = itertools.zip_longest(_epochs(first, second, epochs), _epochs(second, first, epochs))
    causes = list(itertools.starmap(_cause, pairs)) or ["neither run has finished it"]
    cause = next(filter(None, causes), None)
    return Comparison(
        epochs=causes.index(cause) if cause else len(causes),
        cause=cause,
        differences=list(_differences(first, second)),
        unit="record" if first.counts_steps else "epoch",
    )


class _Epoch(NamedTuple):
    digests: dict[str, str | None]
    """By kind. Frozen and trained weights are apart, except in the result and before version 3."""
    record: dict[str, Any]


def _epochs(run: Run, other: Run, count: int | None) -> list[_Epoch]:
    """The first `count` epochs of `run`, as they can be held against those of `other`."""
    digests = [entry["weights_sha256"] for entry in run.manifest["epochs"]]
    kinds = [{"apart" if "-" in (digest or "") else "whole": digest} for digest in digests]
    if result := run.manifest["result"]:
        kinds[(result["best_epoch"] or 0) - 1].setdefault("whole", result["weights_sha256"])
    records = run.history[:count]
    if count and len(run.history) == count <= len(other.history):
        # A run validates its last epoch even where a longer one, between two checks, does not.
        own = records[-1].keys() - other.history[count - 1].keys()
        extra = {name for name in own if name.startswith("validation_")}
        records[-1] = {name: value for name, value in records[-1].items() if name not in extra}
    return list(map(_Epoch, kinds, records))


def _cause(first: _Epoch | None, second: _Epoch | None) -> str | None:
    if first is None or second is None:
        return f"the {'first' if first is None else 'second'} run ends before it"
    # As text, NaN equals itself.
    was, now = ({name: repr(v) for name, v in each.record.items()} for each in (first, second))
    clauses = [clause.replace("'", "") for clause in differences(was, now)]
    differ = any(second.digests.get(kind, sha) != sha for kind, sha in first.digests.items())
    return "; ".join(["the weights differ", *clauses[:1]] if differ else clauses[:1]) or None


def _begin_alike(first: Run, second: Run) -> bool:
    """Whether the values of the first three steps agree."""
    was, now = first.step_values, second.step_values
    pairs = (zip(was[name][:3], now[name], strict=False) for name in was if name in now)
    return all(np.isclose(*pair, rtol=1e-3) for pair in itertools.chain(*pairs))


def _differences(first: Run, second: Run) -> Iterator[str]:
    old, new = first.manifest, second.manifest
    yield from differences(old["settings"] | old["data"], new["settings"] | new["data"])
    changed, doubtful = compare_programs(old, new)
    yield from changed
    # Another version traces the same code otherwise, so only the losses can tell of a change.
    if doubtful and not changed and not _begin_alike(first, second):
        yield f"the {' or the '.join(doubtful)} may have changed, or be traced otherwise"
    yield from changes_of_bits(old["environment"], new["environment"], [old, new])
    ours, theirs = (
        {c.op: c.path + (f" at tile {c.tile}" if c.tile else "") for c in run.choices}
        for run in (first, second)
    )
    yield from differences(theirs | ours, ours | theirs)  # Only ops that both have can differ.
    for which, manifest in (("first", old), ("second", new)):
        start = manifest["environment"]
        for resume in manifest["resumes"]:
            changes = resume["environment"]
            if changes_of_bits(start, start | changes, [manifest]):
                yield f"the {which} run resumed at step {resume['step']} with {changes}"
