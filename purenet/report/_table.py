"""Means over seeds, with their 95% intervals."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from purenet.text import aligned

CAPTION = "means over seeds, +/- their 95% intervals"


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean over seeds, with Student's 95% interval for it. One seed gives NaN bounds."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        from scipy import special  # Late: importing purenet loads only jax, numpy and optax.

        mean, count, half = float(np.mean(values)), len(values), math.nan
        if count > 1:
            error = np.std(values, ddof=1) / math.sqrt(count)
            half = float(special.stdtrit(count - 1, 0.975) * error)
        return cls(mean, mean - half, mean + half)

    def __str__(self) -> str:
        half = self.high - self.mean
        return f"{self.mean:#.4g}" + ("" if math.isnan(half) else f" +/- {half:#.2g}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One combination of hyper-parameters. Members that failed are counted, and left out."""

    hyperparams: dict[str, Any]
    labels: dict[str, str]
    """The hyper-parameters as text."""
    count: int
    failed: int
    scores: dict[str, Interval]


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header, and then the rows."""
    names = list(dict.fromkeys(name for row in rows for name in row.scores))
    return [[*rows[0].labels, "seeds", *names]] + [
        [
            *row.labels.values(),
            f"{row.count}" + (f" of {row.count + row.failed}" if row.failed else ""),
            *(str(row.scores.get(name, "")) for name in names),
        ]
        for row in rows
    ]


def table_text(rows: Sequence[Row], failures: Mapping[str, str]) -> str:
    """`failures` has the error of each member that has one, by its title."""
    failed = (
        line
        for title, error in failures.items()
        for line in aligned([[f"{title} failed: {error}"]])
    )
    return "\n".join([*aligned(cells(rows)), f"({CAPTION})", *failed])
