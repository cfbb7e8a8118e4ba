"""The checks of the numbers that users pass as settings. `True` is no number in any of them."""

import math
import numbers
from typing import Any


def is_whole(value: object) -> bool:
    """Whether it is one of Python's or NumPy's integers."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    """Whether it is a single real number of any library. It may be infinite or NaN."""
    kind = getattr(getattr(value, "dtype", None), "kind", "f")
    is_scalar = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    return is_scalar and not isinstance(value, bool) and kind not in "bcSUMm"


def check_count(what: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """The value as an `int`. Refuses all but a whole number from `least` to `most`."""
    if not is_whole(value):
        raise TypeError(f"{what} must be a whole number, got {value!r}")
    if value < least:
        raise ValueError(f"{what} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{what} must be at most {most}, got {value}")
    return int(value)


def check_number(what: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """The value as a `float`. Refuses all but a finite number from `least` to `most`."""
    span = f" in [{least:g}, {most:g}]" if math.isfinite(most) else ""
    if not is_real(value):  # YAML reads 1e-5 as a string.
        raise TypeError(f"{what} must be a number{span}, got {value!r}")
    if not (math.isfinite(value) and least <= float(value) <= most):
        bound = f" and >= {least:g}" if math.isfinite(least) else ""
        raise ValueError(f"{what} must be{span or f' finite{bound}'}, got {value}")
    return float(value)


def check_share(what: str, value: Any) -> float:
    """The value as a `float`. Refuses all but a number in [0, 1]."""
    return check_number(what, value, 0, 1)


def check_seed(seed: Any) -> int:
    """The seed as an `int`. Refuses those that JAX would silently fold onto other seeds."""
    if not is_whole(seed):
        raise TypeError(f"seed must be a whole number in [0, 2**32), got {seed!r}")
    if not 0 <= int(seed) < 2**32:
        raise ValueError(f"seed must be in [0, 2**32), got {seed}")
    return int(seed)
