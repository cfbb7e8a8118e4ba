"""What `fit` and `train_loop` hand back, at the end and after each record."""

import dataclasses
from typing import Any

import numpy as np

from purenet.core import Variables


class NonFiniteLossError(FloatingPointError):
    """A loss, a validation score or a weight is NaN or infinite. Steps count from 1."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.cause = cause
        """The message without its advice."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Course:
    """What all results have. Where a run counts steps, its epochs here are its records."""

    seed: int
    history: list[dict[str, Any]]
    """The records: `epoch`, `step`, the mean of each value, and `validation_loss` and so on."""
    step_values: dict[str, np.ndarray] = dataclasses.field(repr=False)
    """The values of every step, by name: of `fit`, the loss alone."""
    compile_seconds: float
    """Wall time of tracing and compiling the training step."""
    epoch_seconds: list[float]
    """Wall time of each epoch: shuffling and steps, without compilation or validation."""
    best_epoch: int | None = None
    """With `stop`, the epoch that the weights are from."""
    reason: str = "epochs"
    """Why the run ended: "epochs", "steps", "plateau" or "target"."""
    turns: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Each move down the ladder: the new `stage`, its first `epoch`, and the `reason`."""

    @property
    def train_seconds(self) -> float:
        """Wall time of all epochs."""
        return sum(self.epoch_seconds)

    @property
    def scores(self) -> dict[str, float]:
        """Those of the record that the weights are from."""
        record = self.history[(self.best_epoch or len(self.history)) - 1]
        return {name: value for name, value in record.items() if isinstance(value, float)}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result(Course):
    """What `fit` returns. All but the times repeats bit for bit."""

    params: Variables = dataclasses.field(repr=False)
    state: Variables = dataclasses.field(repr=False)
    opt_state: Any = dataclasses.field(repr=False)
    """The optimizer's state that goes with those weights, for a second `fit` to go on with."""

    @property
    def step_losses(self) -> np.ndarray:
        """The loss of every batch, in order."""
        return self.step_values["loss"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LoopResult(Course):
    """What `train_loop` returns. All but the times repeats bit for bit."""

    carry: Any = dataclasses.field(repr=False)
    """After the last step; with `stop`, at the best record."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EpochEnd:
    """What `on_epoch` receives after each record. It stays valid after the call."""

    record: dict[str, Any]
    """The newest entry of the history."""
    seconds: float
    """Its entry in `epoch_seconds`."""
    train_state: Any = dataclasses.field(default=None, repr=False)
    """From `fit`, the `TrainState`."""
    carry: Any = dataclasses.field(default=None, repr=False)
    """From `train_loop`, the carry."""
