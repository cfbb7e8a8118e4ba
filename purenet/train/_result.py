"""What `fit` hands back, at the end and after each epoch."""

import dataclasses
from typing import Any

import numpy as np

from purenet.core import Variables
from purenet.train._step import TrainState


class NonFiniteLossError(FloatingPointError):
    """A loss, a validation score or a weight is NaN or infinite. Steps count from 1."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What `fit` returns. All but the times repeats bit for bit."""

    params: Variables = dataclasses.field(repr=False)
    state: Variables = dataclasses.field(repr=False)
    history: list[dict[str, Any]]
    """A dict an epoch: `epoch`, `step`, `loss`, each metric, and `validation_loss` and so on."""
    step_losses: np.ndarray = dataclasses.field(repr=False)
    """The loss of every batch, in order."""
    compile_seconds: float
    """Wall time of tracing and compiling the training step."""
    epoch_seconds: list[float]
    """Wall time of each epoch: shuffling and steps, without compilation or validation."""
    best_epoch: int | None = None
    """With `stop`, the epoch that the weights are from."""
    reason: str = "epochs"
    """Why the run ended: "epochs", "plateau" or "target"."""
    turns: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Each move down the ladder: the new `stage`, its first `epoch`, and the `reason`."""

    @property
    def train_seconds(self) -> float:
        """Wall time of all epochs."""
        return sum(self.epoch_seconds)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EpochEnd:
    """What `on_epoch` receives. It stays valid after the call."""

    record: dict[str, Any]
    """This epoch's entry in the history."""
    train_state: TrainState = dataclasses.field(repr=False)
    seconds: float
    """This epoch's entry in `Result.epoch_seconds`."""
