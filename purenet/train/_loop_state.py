"""Where a run stands: all that a checkpoint holds, and how a record's scores move it on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import is_split, leaf_name
from purenet.runs import Entry
from purenet.train._stop import Stop

FIRST_STEPS = 8
"""How many steps a resume runs again after an upgrade."""


@dataclasses.dataclass(kw_only=True)
class Ledger:
    """The part of a `LoopState` that JSON holds. Its epochs are the numbers of records."""

    open_seconds: float = 0.0
    """Spent on the steps since the last record."""
    compile_seconds: float = 0.0
    stage: int = 0
    turns: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    best_score: float | None = None
    mark: float | None = None
    """The score at the last improvement by more than `min_improvement`."""
    patience_from: int = 0
    reason: str | None = None
    """Why the stop rule has ended the run, if it has."""
    early_record: dict[str, Any] | None = None
    """That of a last step which falls between two records. Its steps stay open, so a run that is
    given more steps drops it, and goes on as if it had always had them."""
    first_values: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """By name, the values of the `FIRST_STEPS`, once the first record has closed those steps."""


@dataclasses.dataclass(kw_only=True)
class LoopState:
    train_state: Any
    best: dict[str, Any] | None
    """With a stop rule: the best record's weights, and the starting ones until there is one."""
    open_pieces: list[np.ndarray]
    """The `open_values` as they came. To join them at each dispatch would take quadratic time."""
    open_steps: int = 0
    beside_best: Any = None
    """What the task keeps beside those weights."""
    entries: list[Entry] = dataclasses.field(default_factory=list)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)

    @property
    def open_values(self) -> np.ndarray:
        """(steps, names) since the last record."""
        if len(self.open_pieces) > 1:
            self.open_pieces = [np.concatenate(self.open_pieces)]
        return self.open_pieces[0]

    def add(self, values: np.ndarray) -> None:
        self.open_pieces.append(values)
        self.open_steps += len(values)

    def clear(self) -> None:
        self.open_pieces, self.open_steps = [self.open_pieces[0][:0]], 0

    @property
    def steps_before(self) -> int:
        """The step of the last record."""
        return self.entries[-1].record["step"] if self.entries else 0

    @property
    def steps(self) -> int:
        return self.steps_before + self.open_steps

    def goes_on(self, steps: int | None) -> bool:
        has_ended = self.ledger.reason or self.ledger.early_record
        return not has_ended and (steps is None or self.steps_before < steps)

    def judge(self, stop: Stop, score: float, weights: dict[str, Any]) -> str | None:
        """Keeps the best weights, and says whether the last record is a "target" or a "plateau"."""
        ledger, number = self.ledger, len(self.entries)
        if stop.beats(score, ledger.best_score):
            self.best, ledger.best_epoch, ledger.best_score = weights, number, score
        if stop.beats(score, ledger.mark, stop.min_improvement):
            ledger.mark, ledger.patience_from = score, number
        if number < stop.min_epochs:
            return None
        if stop.is_reached(ledger.best_score):
            return "target"
        waited = stop.patience is not None and number - ledger.patience_from >= stop.patience
        return "plateau" if waited else None

    def turn(self, train_state: Any, reason: str) -> None:
        """Goes back to the last record, and on with the next stage."""
        ledger, number = self.ledger, len(self.entries)
        self.train_state = train_state
        self.clear()
        ledger.stage, ledger.patience_from = ledger.stage + 1, number
        ledger.turns.append({"stage": ledger.stage, "epoch": number + 1, "reason": reason})


def not_finite(weights: Any) -> dict[Any, Any]:
    """By path, the leaves that hold NaN or infinity."""
    return {
        path: leaf
        for path, leaf in jax.tree.leaves_with_path(weights)
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and not _numpy(leaf).isfinite(leaf).all()
    }


def blown_up(at_start: Mapping[Any, Any], now: Any) -> str | None:
    """A clause on the first weight that has become NaN or infinite.

    `at_start` is `not_finite` of the first weights, since a mask may start as -inf.
    """
    for path, leaf in not_finite(now).items():
        xp = _numpy(leaf)
        values, first = xp.asarray(leaf), xp.asarray(at_start.get(path, 0))
        kept = (values == first) | (xp.isnan(values) & xp.isnan(first))
        if (~xp.isfinite(values) & ~kept).any():
            return f"{leaf_name(path[1:] or path)!r} holds infinity or NaN"
    return None


def _numpy(leaf: Any) -> Any:
    """NumPy needs no compiling, but would gather a split array."""
    return jnp if is_split(leaf) else np
