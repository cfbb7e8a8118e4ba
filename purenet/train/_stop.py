"""`Stop`: when a run, or one stage of its ladder, has gone on long enough."""

import dataclasses
import math
import numbers
from typing import Any, Literal

from purenet.core import check_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stop:
    """A rule on the validation scores. With it, `fit` returns the best epoch's weights.

        pn.Stop(patience=3)
        pn.Stop(target=0.99, metric="accuracy", mode="max")

    Where a run counts steps, the epochs here are the records of its history.

    Attributes:
        patience: a plateau is this many epochs (not checks) after the last improvement.
        min_improvement: a gain of this much or less does not restart the patience.
        target: a score at least this good ends the run.
        min_epochs: neither fires before this epoch.
        every: validate after every so many epochs.
        metric: "loss", one of `fit`'s metrics, or a name that `train_loop`'s `validate` returns.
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
        if not isinstance(self.min_epochs, numbers.Integral) or self.min_epochs < 0:
            raise ValueError(f"Stop's min_epochs must be 0 or more, got {self.min_epochs!r}")
        if not _is_finite(self.min_improvement) or self.min_improvement < 0:
            raise ValueError(
                f"Stop's min_improvement must be 0 or more, got {self.min_improvement!r}"
            )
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

    def is_reached(self, score: float | None) -> bool:
        if self.target is None or score is None:
            return False
        return not self.beats(self.target, score)


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)
