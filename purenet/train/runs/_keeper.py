"""Keeps a run's folder up to date while it trains. Of many processes, only the first writes."""

import contextlib
import dataclasses
import importlib.util
import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from purenet import kernels
from purenet.core import Source, save, weights_sha256
from purenet.train._plan import Plan
from purenet.train._progress import Progress
from purenet.train._result import EpochEnd, Result
from purenet.train._standing import Standing, blown_up
from purenet.train.runs._checkpoint import checkpoint
from purenet.train.runs._folder import Folder
from purenet.train.runs._identity import as_json
from purenet.train.runs._opening import note_choices, opened
from purenet.train.runs._run import check_not_shortened
from purenet.train.runs._scores import Scores


@dataclasses.dataclass(frozen=True)
class Keeping:
    """`fit`'s arguments about its folder."""

    run_dir: str | os.PathLike[str] | None
    resume: bool
    checkpoint_seconds: float
    notes: Mapping[str, Any] | None
    tensorboard: bool

    def __post_init__(self) -> None:
        for name in ("resume", "notes", "tensorboard"):
            if getattr(self, name) and self.run_dir is None:
                raise ValueError(f"{name} needs run_dir, the folder that holds the run")
        if self.run_dir is not None and not (
            isinstance(self.run_dir, str | os.PathLike) and os.fspath(self.run_dir)
        ):
            raise TypeError(f"run_dir must be the path of a folder, got {self.run_dir!r}")
        seconds: Any = self.checkpoint_seconds
        if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
            raise ValueError(f"checkpoint_seconds must be 0 or more, got {seconds!r}")
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError("tensorboard=True needs it: pip install tensorboard")
        as_json(self.notes)


@dataclasses.dataclass(kw_only=True)
class Keeper:
    plan: Plan
    folder: Folder
    head: dict[str, Any]
    """The manifest without its epochs and result. Empty but in the process that writes."""
    seconds: float

    def __post_init__(self) -> None:
        self.saved_at = self.seen_at = time.monotonic()

    def begin(self, standing: Standing, files: contextlib.ExitStack, tensorboard: bool) -> None:
        """Brings the other files in line with the checkpoint. Final weights stay as they are."""
        check_not_shortened(self.folder, self.plan.epochs, len(self.plan.batch_sizes()))
        self.scores = Scores(self.folder, standing.ledger.history, tensorboard=tensorboard)
        files.callback(self.scores.close)
        if standing.goes_on(self.plan.epochs):
            self._write_manifest(standing, None)

    def note_kernels(self, choices: Callable[[], list[kernels.Choice]]) -> None:
        self.plan.devices.from_leader(lambda: note_choices(self.head, choices()))
        self.seen_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether the next dispatch, taking as long as this one, would end too late to save."""
        now = time.monotonic()
        due, self.seen_at = 2 * now - self.seen_at - self.saved_at >= self.seconds, now
        return due

    def save(self, standing: Standing) -> None:
        self.plan.devices.from_leader(lambda: self._save(standing))

    def after_epoch(self, standing: Standing, end: EpochEnd) -> None:
        def write() -> None:
            standing.ledger.digests.append(weights_sha256(*end.train_state.weights))
            self._save(standing)
            self.scores.add(end.record)
            self._write_manifest(standing, None)

        self.plan.devices.from_leader(write)

    def finish(self, standing: Standing, result: Result) -> None:
        def write() -> None:
            save(self.folder.weights, {"params": result.params, "state": result.state})
            save(self.folder.step_losses, {"step_losses": result.step_losses})
            outcome = {
                "reason": result.reason,
                "best_epoch": result.best_epoch,
                "turns": result.turns,
                "weights_sha256": weights_sha256(result.params, result.state),
            }
            self._write_manifest(standing, outcome)

        self.plan.devices.from_leader(write)

    def _write_manifest(self, standing: Standing, result: dict[str, Any] | None) -> None:
        digests = enumerate(standing.ledger.digests, 1)
        epochs = [{"epoch": epoch, "weights_sha256": digest} for epoch, digest in digests]
        self.folder.write_manifest({**self.head, "result": result, "epochs": epochs})

    def _save(self, standing: Standing) -> None:
        # Weights that have just blown up must not push out the last good checkpoint.
        if not blown_up(self.plan.start, (standing.train_state.params, standing.train_state.state)):
            self.folder.add_checkpoint(checkpoint(standing, self.head))
        self.saved_at = self.seen_at = time.monotonic()


@contextlib.contextmanager
def kept(
    keeping: Keeping, plan: Plan, start: Standing, display: Progress
) -> Iterator[tuple[Keeper | None, Standing]]:
    """Locks the folder, and yields its keeper with the standing to go on from."""
    _check_sources(plan, keeping)
    if keeping.run_dir is None:
        yield None, start
        return
    folder = Folder(Path(keeping.run_dir).expanduser().absolute())
    with contextlib.ExitStack() as files:
        notes = as_json(keeping.notes)
        head, standing = opened(folder, plan, start, files, resume=keeping.resume, notes=notes)
        if standing is not start:
            display.say(f"resuming {folder.path} after step {standing.steps}")
            _validate_if_last(plan, standing)
        keeper = Keeper(plan=plan, folder=folder, head=head, seconds=keeping.checkpoint_seconds)
        plan.devices.from_leader(lambda: keeper.begin(standing, files, keeping.tensorboard))
        yield keeper, standing


def _validate_if_last(plan: Plan, standing: Standing) -> None:
    """A run that is resumed with fewer epochs may now end between two checks."""
    history = standing.ledger.history
    if history and plan.validates(len(history)) and "validation_loss" not in history[-1]:
        history[-1] |= plan.validation_scores(*standing.weights)


def _check_sources(plan: Plan, keeping: Keeping) -> None:
    for examples in (plan.examples, plan.validation):
        if isinstance(examples, Source) and not examples.repeats():
            message = (
                f"{examples.what}[0] differs each time it is read, so the run can be neither "
                "repeated nor resumed; move the source's random changes to fit's augment"
            )
            if keeping.run_dir is not None:
                raise ValueError(message)
            warnings.warn(message, stacklevel=5)
