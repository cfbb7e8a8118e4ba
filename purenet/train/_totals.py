"""From the batches' measures to the scores of a whole set, on the host."""

import collections
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from purenet.losses import Tally
from purenet.text import printable
from purenet.train._measures import (
    Means,
    Measured,
    no_label_counts,
    parts_of,
    weight_names,
    with_sums,
)

_MADE_UP_VALUES = 2**12


class Totals:
    def __init__(self) -> None:
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._weights: dict[str, float] = collections.defaultdict(float)
        self._sums: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        self._rows: dict[str, list[Mapping[str, Any]]] = collections.defaultdict(list)

    def add(self, batch: Measured) -> None:
        self._last = batch
        for name, (totals, weights) in parts_of(batch.means).items():
            self._totals[name] += float(totals.sum(dtype=np.float64))
            self._weights[name] += len(totals) if weights is None else float(weights.sum(None, "d"))
        for name, tally in batch.tallies.items():
            sums = self._sums[name]
            sums |= {key: sums.get(key, 0) + _wide(values) for key, values in tally.sums.items()}
            self._rows[name].append(tally.rows)

    def scores(self, what: str) -> dict[str, Any]:
        """`what` names the set."""
        means, tallies = self._last
        for name, parts in means.items():
            for part in parts:
                if not self._weights[part]:
                    raise no_label_counts(what, name, part)
        each = {name: total / self._weights[name] for name, total in self._totals.items()}
        scores = with_sums(means, each)
        for name, tally in tallies.items():
            rows = {k: np.concatenate([own[k] for own in self._rows[name]]) for k in tally.rows}
            try:
                scores[name] = Tally(tally.score, sums=self._sums[name], rows=rows).result()
            except Exception as error:
                error.add_note(f"in the metric {printable(name)}, of {what}")
                raise
        return scores


def record_means(
    means: Means, steps: Mapping[str, np.ndarray], plain: Mapping[str, float]
) -> dict[str, float]:
    """The scores of some steps, from their `step_values` and the means of those over examples."""
    weighted = {
        name: float((steps[name] * steps[weight]).sum() / (steps[weight].sum() or 1))
        for name, weight in weight_names(means).items()
    }
    return with_sums(means, {**plain, **weighted})


def made_up_score(shapes: Tally) -> Any:
    """What a tally's own Python makes of fixed values. None if it refuses them."""

    def filled(number: int, shape: tuple[int, ...], dtype: Any, most: int) -> np.ndarray:
        values = np.random.RandomState(number).randint(most + 1, size=shape)
        return _wide(values.astype(dtype)) if most > 1 else values.astype(dtype)

    sums = {k: filled(n, a.shape, a.dtype, 99) for n, (k, a) in enumerate(shapes.sums.items())}
    size = max((math.prod(a.shape[1:]) for a in shapes.rows.values()), default=1)
    count = min(max(_MADE_UP_VALUES // max(size, 1), 2), 64)
    rows = {
        key: filled(n, (count, *a.shape[1:]), a.dtype, 1)  # Any label may be 0 or 1.
        for n, (key, a) in enumerate(shapes.rows.items())
    }
    with warnings.catch_warnings(action="ignore"):
        try:
            return Tally(shapes.score, sums=sums, rows=rows).result()
        except Exception:
            return None


def _wide(values: np.ndarray) -> np.ndarray:
    is_whole = not jnp.issubdtype(values.dtype, jnp.inexact)
    return values.astype(np.int64 if is_whole else np.result_type(values, np.float64))
