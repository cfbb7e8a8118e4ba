"""The options of losses, as plain numbers: equal options then make equal, hashable losses."""

import math
from typing import Any

import numpy as np


def number(what: str, value: Any) -> float:
    if np.ndim(value) or isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number, got {value!r}")
    return float(value)


def share(what: str, value: Any) -> float:
    if not 0 <= number(what, value) <= 1:
        raise ValueError(f"{what} must be in [0, 1], got {value}")
    return float(value)


def weights(what: str, values: Any) -> tuple[float, ...]:
    if np.ndim(values) != 1 or not len(values):
        raise TypeError(f"{what} must be a list with a number for each class, got {values!r}")
    each = tuple(number(f"each of {what}", value) for value in np.asarray(values).tolist())
    for index, value in enumerate(each):
        if not 0 <= value < math.inf:
            raise ValueError(f"{what} must be finite and >= 0, but number {index} is {value}")
    return each
