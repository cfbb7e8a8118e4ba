"""The one way in for users' numbers and arrays, whatever their library, layout and dtype.

`True` is no number here, and no value wraps or overflows on its way to a device.
"""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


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
        return _narrowed(what + jax.tree_util.keystr(path), leaf) if _is_foreign(leaf) else leaf

    return jax.tree.map_with_path(convert, tree)


def shapes_of(what: str, tree: Any) -> Any:
    """The tree with each array that is not JAX's as its shape and type on the device."""

    def shape(array: Any) -> jax.ShapeDtypeStruct:
        first = array[:1] if array.shape else array
        return jax.ShapeDtypeStruct(array.shape, for_device(what, first).dtype)

    return jax.tree.map(lambda a: shape(as_array(what, a)) if _is_foreign(a) else a, tree)


def shapes_at(tree: Any, count: int) -> Any:
    """The shapes and types of `count` examples, from JAX's arrays or from shapes."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), tree)


def _is_foreign(leaf: Any) -> bool:
    return not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and is_array(leaf)


def _narrowed(what: str, leaf: Any) -> np.ndarray:
    array = as_values(what, leaf)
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


def _holds_numbers(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSTUMm" and array.dtype.names is None


def wide(dtype: Any) -> Any:
    """The type for sums and statistics of values of `dtype`: float32 or wider."""
    with jax.numpy_dtype_promotion("standard"):  # The user may have made it strict.
        return jnp.promote_types(dtype, jnp.float32)


def wide_type(x: jax.Array) -> jnp.dtype:
    return wide(x.dtype)


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def widened(leaf: jax.Array) -> jax.Array:
    """Converts a narrower float to float32, and leaves anything else."""
    return leaf.astype(wide(leaf.dtype)) if is_float(leaf) else leaf


def unsharded(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Shapes and types alone, with no sharding."""
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(leaf: Any) -> np.ndarray:
    """A NumPy array in row-major order. A typed key gives its bits."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")


def raw_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def is_split(leaf: Any) -> bool:
    """Whether it is an array of numbers of which each device of a mesh holds only a part."""
    on_mesh = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)
    return on_mesh and leaf.size > 0 and not (leaf.is_fully_replicated or is_key(leaf))


def away_from_other_meshes(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Weights that `fit` has split are on its mesh, and JAX refuses them under the caller's."""
    meshes = {a.sharding.mesh.abstract_mesh for a in jax.tree.leaves(tree) if is_split(a)}
    is_other = meshes and jax.sharding.get_abstract_mesh() not in meshes
    return jax.set_mesh(None) if is_other else contextlib.nullcontext()
