"""Reading a run's folder."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import DamagedFileError, TreeFile, Variables, joined, load, weights_to_keep
from purenet.runs._checkpoint import Checkpoint, joined_losses
from purenet.runs._folder import Folder, RunError, whole_lines
from purenet.runs._shards import has_its_shards, with_shards


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A run on disk: finished, broken off, or still training."""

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
        """The values of every step, by name: of `fit`, the loss alone.

        Until the run has finished, they end with the last record of its newest checkpoint.
        """
        if not self.finished:
            found = Checkpoint.newest(Folder(self.folder))
            return joined_losses(found.entries if found else [])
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
        tree = self._kept("params", "use carry()").tree()
        average = tree.get("average")
        averaged = average and (average["params"], average["state"])
        weights = weights_to_keep(tree["params"], tree["state"], tree.get("opt_state"), averaged)
        if any(leaf is None for leaf in jax.tree.leaves(weights, lambda node: node is None)):
            frozen = with_shards(read_frozen(Folder(self.folder), self.manifest)).tree()
            return joined(weights, (frozen["params"], frozen["state"]))
        return weights

    def carry(self, *, like: Any = None) -> Any:
        """The carry of `train_loop`, chosen as `weights` are. `like` is as in `pn.load`."""
        file = self._kept("carry", "use weights()").under("carry")
        return file.tree() if like is None else file.like(like)

    def _kept(self, part: str, advice: str) -> TreeFile:
        folder = Folder(self.folder)
        if self.finished_steps:
            file = with_shards(_whole(folder.weights))
        elif found := Checkpoint.newest(folder, with_history=False):
            file = with_shards(found.file)
            file = file.under("best" if file.notes["ledger"]["best_epoch"] else "train_state")
        else:
            raise RunError(f"the run in {self.folder} has no checkpoint yet; resume it first")
        if part not in dict(file.structure["dict"]):
            raise RunError(f"the run in {self.folder} has no {part}; {advice}")
        return file


def read_frozen(folder: Folder, head: Mapping[str, Any]) -> TreeFile:
    """The frozen weights that a manifest or a checkpoint goes with."""
    with contextlib.suppress(FileNotFoundError, DamagedFileError):
        file = _whole(folder.frozen)
        digest = (file.notes or {}).get("weights_sha256")
        # A manifest that was written just before that file does not know it yet.
        if digest and digest == (head.get("frozen") or file.notes)["weights_sha256"]:
            return file
    raise RunError(
        f"{folder.frozen}, which holds the run's frozen weights, is missing, damaged or another "
        "run's; copy it again, or resume the run with the weights that it began with"
    )


def _whole(path: Path) -> TreeFile:
    if not has_its_shards(file := TreeFile.decode(path.read_bytes(), str(path))):
        raise DamagedFileError(
            f"the folder of shards beside {path} is missing or damaged; copy it again, or resume "
            "the run, which writes it anew"
        )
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
