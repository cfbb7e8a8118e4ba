"""Checks of the numbers that users pass as settings."""

import numbers
from typing import Any


def check_count(what: str, value: Any) -> None:
    """Refuses all but a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{what} must be at least 1, got {value}")


def check_share(what: str, value: Any) -> None:
    """Refuses all but a number in [0, 1]."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number in [0, 1], got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{what} must be in [0, 1], got {value}")
