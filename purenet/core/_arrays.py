"""The one way in for users' numbers and arrays, whatever their library, layout and dtype.

`True` is no number here, and no value wraps or overflows on its way to a device.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LARGE = 2**21  # Julian days are just above. Near smaller values, what float32 loses is noise.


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


def is_array(leaf: Any) -> bool:
    """Whether it is an array of any library, or a table that gives one."""
    return hasattr(leaf, "__array__") or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


def as_array(what: str, leaf: Any) -> Any:
    """An array whose rows go by position. One that lies on a disk stays there."""
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise ValueError(
            f"{what} has masked values, and JAX has no masks; drop those examples, or give the "
            "values with .filled(value)"
        )
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.memmap) or not is_array(leaf):
        return leaf
    if hasattr(leaf, "toarray"):
        raise TypeError(f"{what} is a sparse matrix; make it dense with .toarray()")
    if hasattr(leaf, "iloc"):  # pandas, which indexes by label.
        array = np.asarray(leaf)
        if array.dtype == object and array.ndim == 2:  # It finds no type for booleans and floats.
            columns = [np.asarray(column) for _, column in leaf.items()]
            return np.stack(columns, 1) if all(map(_holds_numbers, columns)) else array
        return array
    is_lazy = isinstance(getattr(leaf, "dtype", None), np.dtype) and hasattr(leaf, "__getitem__")
    return leaf if is_lazy and not isinstance(leaf, np.ndarray | np.generic) else np.asarray(leaf)


def as_values(what: str, leaf: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array in this machine's byte order."""
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(as_array(what, np.asanyarray(as_array(what, leaf))))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def for_device(what: str, tree: Any) -> Any:
    """The tree with its arrays in the types that JAX computes in. No value wraps or overflows."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or not is_array(leaf):
            return leaf
        where = what + jax.tree_util.keystr(path)
        return _narrowed(where, as_values(where, leaf))

    return jax.tree.map_with_path(convert, tree)


def shapes_of(what: str, tree: Any) -> Any:
    """The tree with each array that is not JAX's as its shape and type on the device."""

    def shape(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or not is_array(leaf):
            return leaf
        leaf = as_array(what, leaf)
        first = leaf[:1] if leaf.shape else leaf
        return jax.ShapeDtypeStruct(leaf.shape, for_device(what, first).dtype)

    return jax.tree.map(shape, tree)


def shapes_at(tree: Any, count: int) -> Any:
    """The shapes and types of `count` examples, from JAX's arrays or from shapes."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), tree)


def _narrowed(what: str, array: np.ndarray) -> np.ndarray:
    if not _holds_numbers(array):
        odd = next((v for v in array.flat if not isinstance(v, int | float | np.number)), None)
        odd = odd.item() if isinstance(odd, np.str_ | np.bytes_) else odd
        got = f"the type {array.dtype}" if odd is None else f"{odd!r:.40}"
        raise TypeError(
            f"{what} holds {got}, which is no number; encode it as one, and give the array a type "
            "such as float32 or int32"
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow)
    if lost.any() and (values := array[lost & np.isfinite(array)]).size:
        raise ValueError(
            f"{what} holds {values[0]}, which does not fit JAX's {dtype}; scale or renumber the "
            "values, or turn on 64 bits with jax.config.update('jax_enable_x64', True)"
        )
    return narrow


def too_close_for_float32(array: np.ndarray) -> np.ndarray:
    """Large values that float32 cannot keep apart: down a column, or along the rows. Often none."""
    if array.dtype not in (np.float64, np.int32, np.uint32, np.int64, np.uint64):
        return np.empty(0)
    array = np.asarray(array, np.float64)
    is_large = (np.abs(array) >= _LARGE) & (np.abs(array) <= np.finfo(np.float32).max)
    series = [array[is_large]]
    if array.ndim > 1:
        columns = np.flatnonzero(is_large.any(tuple(range(array.ndim - 1))))
        series = [array[..., n][is_large[..., n]] for n in columns] + series
    return next((crowd for crowd in map(_crowd, series) if crowd.size), np.empty(0))


def _crowd(series: np.ndarray) -> np.ndarray:
    """Of the first 100 different values, those too close to another, if most of them are.

    It goes by neighbours and not by the range, which a placeholder or a long series would widen.
    """
    firsts = np.sort(np.unique(series, return_index=True)[1])
    values = np.sort(series[firsts[:100]])
    steps, sizes = np.diff(values), np.abs(values[1:])
    is_step = steps >= 64 * np.spacing(sizes)  # A smaller one is float64's own rounding.
    count = max(int(is_step.sum()), 1)
    # So dense that float32 has under 100 numbers for all of them. A few may be close by chance.
    least = np.spacing(sizes.astype(np.float32)) * min(100 / count, count)
    close = np.flatnonzero(is_step & (steps < least))
    if 2 * len(close) < count or (values.astype(np.float32) == values).all():
        return values[:0]
    return values[np.union1d(close, close + 1)]


def _holds_numbers(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSTUMm" and array.dtype.names is None


def wide(dtype: Any) -> Any:
    """The type for sums and statistics of values of `dtype`: float32 or wider."""
    with jax.numpy_dtype_promotion("standard"):  # The user may have made it strict.
        return jnp.promote_types(dtype, jnp.float32)


def wide_type(x: jax.Array) -> jnp.dtype:
    """The `wide` type of an array, for its sums and statistics: float32 or wider."""
    return wide(x.dtype)


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def widened(leaf: jax.Array) -> jax.Array:
    """Converts a narrower float to float32, and leaves anything else."""
    return leaf.astype(wide(leaf.dtype)) if is_float(leaf) else leaf


def unsharded(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Shapes and types alone, with no sharding."""
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
