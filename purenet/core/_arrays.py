"""The one way in for users' arrays, whatever their library, layout and type."""

from typing import Any

import jax
import numpy as np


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
        got = f"the type {array.dtype}" if odd is None else f"{_plain(odd)!r:.40}"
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


def _holds_numbers(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSTUMm" and array.dtype.names is None


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.str_ | np.bytes_) else value
