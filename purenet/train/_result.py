"""What `fit` and `train_loop` hand back, at the end and after each record, and when they stop."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from purenet.core import Variables, check_count, is_real, is_whole
from purenet.report import result_html


class NonFiniteLossError(FloatingPointError):
    """A loss, a validation score or a weight is NaN or infinite. Steps count from 1."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.cause = cause
        """The message without its advice."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BaseResult:
    """What all results have. Where a run counts steps, its epochs here are its records."""

    seed: int
    history: list[dict[str, Any]]
    """The records: `epoch` (from 1), `step`, a ladder's `stage` (from 0), the mean of each value in
    training, and `validation_loss` and so on. A score that is an array is a nested list. A training
    score for which no label has counted is NaN."""
    step_values: dict[str, np.ndarray] = dataclasses.field(repr=False)
    """The values of every step, by name: of `fit`, the loss and those of `log`."""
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
        """The scores of the record that the weights are from."""
        record = self.history[(self.best_epoch or len(self.history)) - 1]
        return {name: value for name, value in record.items() if isinstance(value, float)}

    def _repr_html_(self) -> str:
        return result_html(self.history, self.step_values, self.scores)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result(BaseResult):
    """What `fit` returns. All but the times repeats bit for bit."""

    params: Variables = dataclasses.field(repr=False)
    """The weights after the last epoch, the frozen ones too; with `stop`, after the best."""
    state: Variables = dataclasses.field(repr=False)
    opt_state: Any = dataclasses.field(repr=False)
    """The optimizer's state at those weights, for a second `fit`. A frozen weight has None."""

    @property
    def step_losses(self) -> np.ndarray:
        """The loss of every batch, in order."""
        return self.step_values["loss"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LoopResult(BaseResult):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stop:
    """Early stopping, by a validation score. With it, `fit` returns the best epoch's weights.

        pn.Stop(patience=3)
        pn.Stop(target=0.99, metric="accuracy", mode="max")

    Where a run counts steps, the epochs here are the records of its history.

    Args:
        patience: a plateau is this many epochs (not checks) after the last improvement.
        min_improvement: a gain of this much or less can be the best, but restarts no patience.
        target: a score at least this good ends the run.
        min_epochs: neither fires before this epoch.
        every: validate only after every so many epochs, and after the last.
        metric: "loss", a part of it, a metric of `fit` that is one number, or a name that
            `validate` returns.
        mode: "min" or "max". Any metric but the loss needs it.
    """

    patience: int | None = None
    min_improvement: float = 0.0
    target: float | None = None
    min_epochs: int = 0
    every: int = 1
    metric: str = "loss"
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        check_count("Stop's every", self.every)
        if self.patience is not None:
            check_count("Stop's patience", self.patience)
        if not is_whole(self.min_epochs) or self.min_epochs < 0:
            raise ValueError(f"Stop's min_epochs must be 0 or more, got {self.min_epochs!r}")
        if not _is_finite(gain := self.min_improvement) or gain < 0:
            raise ValueError(f"Stop's min_improvement must be 0 or more, got {gain!r}")
        if self.target is not None and not _is_finite(self.target):
            raise ValueError(f"Stop's target must be a finite number, got {self.target!r}")
        if self.mode not in ("min", "max") and (self.mode, self.metric) != (None, "loss"):
            raise ValueError(
                f'Stop needs mode="max" if a higher {self.metric} is better, or mode="min" if a '
                f"lower one is; got {self.mode!r}"
            )

    def beats(self, score: float, other: float | None, margin: float = 0.0) -> bool:
        """Whether `score` is better by more than `margin`. NaN beats nothing, not even None."""
        if other is None:
            return not math.isnan(score)
        return (score - other if self.mode == "max" else other - score) > margin


def _is_finite(value: Any) -> bool:
    return is_real(value) and math.isfinite(value)


def check_watched(stop: Stop | None, scores: Mapping[str, Any]) -> None:
    """Refuses a rule whose metric is not one number among `fit`'s scores."""
    if stop is None:
        return
    if stop.metric not in scores:
        raise ValueError(
            f"stop watches {stop.metric!r}, but the scores are {list(scores)}; name one of "
            "those, or add it to metrics"
        )
    if shape := np.shape(scores[stop.metric]):
        raise ValueError(
            f"stop watches {stop.metric!r}, which has shape {shape}; name a score that is one "
            "number"
        )
