"""Pytrees of arrays whose first axis counts examples."""

from collections.abc import Iterator
from typing import Any

import jax


def count_examples(what: str, tree: Any) -> int:
    """The length that all leaves share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        where = what + jax.tree_util.keystr(path)
        if not getattr(leaf, "shape", ()):
            got = "a scalar" if hasattr(leaf, "shape") else type(leaf).__name__
            raise TypeError(
                f"{where} must be an array with the examples on its first axis, got {got}; "
                "convert a list with np.asarray"
            )
        lengths[where] = leaf.shape[0]
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{where} has {length}" for where, length in lengths.items())
        raise ValueError(f"all arrays in {what} must have as many examples, but {found}")
    if not any(lengths.values()):
        raise ValueError(f"{what} has no examples")
    return next(iter(lengths.values()))


def count_pairs(what: str, data: Any) -> int:
    """The number of examples in `(inputs, targets)`."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        size = f" of {len(data)}" if isinstance(data, tuple | list) else ""
        raise TypeError(
            f"{what} must be a pair (inputs, targets), such as a data set's .train or .test, "
            f"got {type(data).__name__}{size}"
        )
    return count_examples(what, data)


def shapes_at(tree: Any, count: int) -> Any:
    """The shapes and types of `count` examples."""

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct((count, *leaf.shape[1:]), dtype)

    return jax.tree.map(shape, tree)


def take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def slices(count: int, batch_size: int) -> Iterator[slice]:
    for start in range(0, count, batch_size):
        yield slice(start, min(start + batch_size, count))
