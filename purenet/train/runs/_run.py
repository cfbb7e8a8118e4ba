"""Reading a run's folder."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from purenet import kernels
from purenet.core import DamagedFileError, TreeFile, Variables, load
from purenet.train._average import in_types_of
from purenet.train._update import to_evaluate
from purenet.train.runs._folder import Folder, RunError


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A run on disk: finished, broken off, or still training."""

    folder: Path
    manifest: dict[str, Any] = dataclasses.field(repr=False)
    history: list[dict[str, Any]] = dataclasses.field(repr=False)

    @property
    def finished(self) -> bool:
        """Whether it has a result. A run that is given more epochs has none until their end."""
        return self.manifest["result"] is not None

    @property
    def finished_epochs(self) -> int | None:
        """How many epochs it had when it last finished; None if it never has."""
        if self.finished:
            return len(self.history)
        steps = _finished_steps(Folder(self.folder))
        return steps // self.history[0]["step"] if steps and self.history else None

    @property
    def notes(self) -> dict[str, Any]:
        """What `fit` was given as `notes`."""
        return self.manifest["notes"]

    @property
    def choices(self) -> kernels.Choices:
        """The path that each op of the step took, for `pn.kernels.pin`."""
        return kernels.Choices(tuple(kernels.Choice(**entry) for entry in self.manifest["kernels"]))

    @property
    def step_losses(self) -> np.ndarray:
        """The loss of every batch; until the run has finished, up to the last saved epoch."""
        if self.finished:
            return load(Folder(self.folder).step_losses)["step_losses"]
        return self._checkpoint().leaves["step_losses"] if self.history else np.zeros(0)

    def weights(self) -> tuple[Variables, Variables]:
        """The `(params, state)` with which it last finished, even if it has trained on since.

        For a run that has never finished: the best so far, else the newest.
        """
        if self.finished or _finished_steps(Folder(self.folder)):
            tree = load(Folder(self.folder).weights)
        else:
            file = self._checkpoint()
            tree = file.tree()["best" if file.notes["ledger"]["best_epoch"] else "train_state"]
        weights = to_evaluate(tree["params"], tree.get("opt_state")), tree["state"]
        if average := tree.get("average"):
            return in_types_of(weights, (average["params"], average["state"]))
        return weights

    def _checkpoint(self) -> TreeFile:
        found = Folder(self.folder).whole_checkpoint()
        if found is None:
            raise RunError(f"the run in {self.folder} has no checkpoint yet; resume it first")
        return found


def read_run(run_dir: str | os.PathLike[str]) -> Run:
    """Reads the folder that `fit(run_dir=...)` wrote. It changes nothing, and takes no lock."""
    folder = Folder(Path(run_dir).expanduser())
    manifest = folder.read_manifest()
    try:
        # A line that is being written, or was cut by a crash, comes after those of these epochs.
        lines = folder.metrics.read_bytes().splitlines() if manifest["epochs"] else []
        history = [_record(lines[index]) for index in range(len(manifest["epochs"]))]
    except (FileNotFoundError, ValueError, IndexError):
        raise RunError(
            f"{folder.metrics} is missing or damaged; resuming the run writes it again"
        ) from None
    return Run(folder=folder.path, manifest=manifest, history=history)


def check_not_shortened(folder: Folder, epochs: int | None, steps_an_epoch: int) -> None:
    """With its newest checkpoint gone, a run could otherwise end before its final weights."""
    done = _finished_steps(folder) // steps_an_epoch
    if epochs is not None and epochs < done:
        raise RunError(
            f"cannot resume with {epochs} epochs, as the run has finished {done}; "
            "ask for that many or more"
        )


def _finished_steps(folder: Folder) -> int:
    """The steps behind the folder's final weights, or 0. Only a run's next end replaces those."""
    if folder.weights.exists():
        with contextlib.suppress(FileNotFoundError, DamagedFileError):  # A resume mends these.
            return len(load(folder.step_losses)["step_losses"])
    return 0


def _record(line: bytes) -> dict[str, Any]:
    entries = json.loads(line).items()
    return {k: float(v) if isinstance(v, str) else v for k, v in entries if k != "format_version"}
