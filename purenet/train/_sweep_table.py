"""What `sweep` returns: its members, and their means with 95% intervals."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from purenet.text import printable
from purenet.train._result import Result


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Member:
    """One run of a sweep. `pn.fit(..., member.optimizer, ..., seed=member.seed)` repeats it."""

    seed: int
    hyperparams: dict[str, Any]
    labels: dict[str, str] = dataclasses.field(repr=False)
    """The hyper-parameters as text."""
    optimizer: Any = dataclasses.field(repr=False)
    folder: Path | None = None
    result: Result | None = dataclasses.field(default=None, repr=False)
    error: str | None = None
    """Where its loss stopped being finite, if it has no result."""

    @property
    def title(self) -> str:
        named = {**self.labels, "seed": self.seed}
        return ", ".join(f"{name} {label}" for name, label in named.items())

    @property
    def scores(self) -> dict[str, float]:
        """Those of the epoch that the result's weights are from."""
        if self.result is None:
            return {}
        record = self.result.history[(self.result.best_epoch or len(self.result.history)) - 1]
        return {k: v for k, v in record.items() if isinstance(v, float)}


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean over seeds, with Student's 95% interval for it. One seed gives NaN bounds."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        half = self.high - self.mean
        return f"{self.mean:#.4g}" + ("" if math.isnan(half) else f" +/- {half:#.2g}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One combination of hyper-parameters. Members that failed are counted, and left out."""

    hyperparams: dict[str, Any]
    labels: dict[str, str]
    count: int
    failed: int
    scores: dict[str, Interval]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The members of a sweep. Print it for a table of their means over the seeds."""

    members: list[Member]
    """In the order of the grid, with the seeds changing fastest."""

    @property
    def table(self) -> list[Row]:
        """A row for each combination of hyper-parameters."""
        groups = itertools.groupby(self.members, lambda member: member.labels)
        return [_row(list(members)) for _, members in groups]

    def __repr__(self) -> str:
        rows = self.table
        names = list(dict.fromkeys(name for row in rows for name in row.scores))
        lines = [[*rows[0].hyperparams, "seeds", *names]] + [
            [
                *row.labels.values(),
                f"{row.count}" + (f" of {row.count + row.failed}" if row.failed else ""),
                *(str(row.scores.get(name, "")) for name in names),
            ]
            for row in rows
        ]
        lines = [[printable(cell, sys.stdout) for cell in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        failed = (f"{m.title} failed: {m.error}" for m in self.members if m.error)
        failures = [printable(line, sys.stdout) for line in failed]
        return "\n".join([*table, "(means over seeds, +/- their 95% intervals)", *failures])


def _row(members: Sequence[Member]) -> Row:
    scores = [member.scores for member in members if member.result is not None]
    return Row(
        hyperparams=members[0].hyperparams,
        labels=members[0].labels,
        count=len(scores),
        failed=len(members) - len(scores),
        scores={
            name: _interval([s[name] for s in scores]) for name in (scores[0] if scores else ())
        },
    )


def _interval(values: Sequence[float]) -> Interval:
    from scipy import special  # Late: importing purenet loads only jax, numpy and optax.

    mean, count, half = float(np.mean(values)), len(values), math.nan
    if count > 1:
        half = float(special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))
    return Interval(mean, mean - half, mean + half)
