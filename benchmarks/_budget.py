"""Shares a time limit among parts of the run, so that a slow one cannot starve the rest."""

import math
import time
from collections.abc import Callable, Iterator, Mapping

_MARGIN = 0.05  # Of the limit: for the imports before the clock starts, and for ending workers.


def end_of(limit_seconds: float, started: float) -> float:
    """The last deadline. A limit of 0 is none."""
    return started + limit_seconds * (1 - _MARGIN) if limit_seconds else math.inf


def deadlines(
    weights: Mapping[str, float], end: float, clock: Callable[[], float] = time.monotonic
) -> Iterator[tuple[str, float]]:
    """Each part with its deadline, set when it begins: time left over goes to later ones."""
    weight_left = sum(weights.values())
    for name, weight in weights.items():
        now = clock()
        yield name, now + (end - now) * weight / weight_left
        weight_left -= weight
