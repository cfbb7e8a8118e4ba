"""Reading examples by their numbers, from arrays, memory maps or random-access sources."""

import dataclasses
import hashlib
import mmap
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from purenet.train._devices import off_mesh
from purenet.train._digests import arrays_sha256, leaf_name, on_host, raw_bytes
from purenet.train._examples import count_pairs, shapes_at, slices, take

_DIGEST_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Arrays:
    """`(inputs, targets)` as pytrees of arrays, wherever they lie."""

    tree: Any
    count: int

    def shapes(self, count: int) -> Any:
        return shapes_at(self.tree, count)

    def read(self, rows: Any) -> Any:
        """rows: a slice, or an array of numbers."""
        return jax.tree.map(lambda leaf: _rows_of(leaf, rows), self.tree)

    @property
    def in_memory(self) -> bool:
        leaves = jax.tree.leaves(self.tree)
        return all(isinstance(a, np.ndarray | jax.Array) and _map_of(a) is None for a in leaves)


@dataclasses.dataclass(frozen=True)
class Source:
    """An object with `__len__` and `__getitem__`. Each item must be shaped like the first."""

    what: str
    items: Any
    count: int
    first: Any
    """The first example, as a batch of one."""
    check: Callable[[Any, int], None] | None = None
    """Refuses bad targets. It runs at each read, as a source may be too slow to read twice."""
    in_memory = False

    def shapes(self, count: int) -> Any:
        return shapes_at(self.first, count)

    def read(self, rows: Any) -> Any:
        numbers = range(self.count)[rows] if isinstance(rows, slice) else rows.tolist()
        if hasattr(self.items, "__getitems__"):  # PyTorch's name for reading many at once.
            items = self.items.__getitems__(list(numbers))
        else:
            items = (self.items[number] for number in numbers)
        firsts, structure = jax.tree.leaves(self.first), _structure(self.first)
        batch = [np.empty((len(numbers), *a.shape[1:]), a.dtype) for a in firsts]
        for place, (number, item) in enumerate(zip(numbers, items, strict=True)):
            example = _as_example(f"{self.what}[{number}]", item)
            leaves = jax.tree.leaves(example)
            if _structure(example) != structure or any(map(_unlike, leaves, firsts)):
                raise ValueError(
                    f"{self.what}[{number}] is {_describe(example)}, but {self.what}[0] is "
                    f"{_describe(self.first)}; give all items one shape and type"
                )
            for whole, leaf in zip(batch, leaves, strict=True):
                whole[place] = leaf[0]
        return self._checked(structure.unflatten(batch), numbers)

    def _checked(self, batch: Any, numbers: Any) -> Any:
        if self.check is not None:
            try:
                self.check(batch[1], len(numbers))
            except ValueError as error:
                if len(numbers) == 1:
                    error.args = (f"{error} (this example is {self.what}[{numbers[0]}])",)
                    raise
                for place, number in enumerate(numbers):  # To name the item.
                    self._checked(take(batch, slice(place, place + 1)), [number])
                raise
        return batch


Examples = Arrays | Source


def as_examples(what: str, data: Any) -> Examples:
    """A pair is arrays; anything else with a length and items is a source."""
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if isinstance(data, list):
        indexed = len(data) != 2 and all(map(_is_item, data[:1]))
    if not indexed or isinstance(data, tuple | Mapping | str | np.ndarray | jax.Array):
        count = count_pairs(what, data)
        tree = jax.tree.map(lambda a: np.asarray(a) if hasattr(a, "numpy") else a, tuple(data))
        return Arrays(off_mesh(tree), count)
    if len(data) == 0:
        raise ValueError(f"{what} has no examples")
    first, again = (_as_example(f"{what}[0]", data[0]) for _ in range(2))
    if arrays_sha256(_named(first)) != arrays_sha256(_named(again)):
        warnings.warn(
            f"{what}[0] differs each time it is read, so the run can be neither repeated nor "
            "resumed; move the source's random changes to fit's augment",
            stacklevel=4,
        )
    return Source(what, data, len(data), first)


def example_bytes(examples: Examples) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(examples.shapes(1)))


def examples_sha256(examples: Examples) -> str:
    """A digest of the values that the device gets: equal for arrays and a source of their rows."""
    shapes = jax.tree.leaves_with_path(examples.shapes(examples.count))
    digests = [hashlib.sha256(f"{leaf_name(p)} {s.dtype} {s.shape}".encode()) for p, s in shapes]
    for rows in slices(examples.count, max(1, _DIGEST_BYTES // max(1, example_bytes(examples)))):
        for digest, leaf in zip(digests, jax.tree.leaves(examples.read(rows)), strict=True):
            array = on_host(leaf)
            array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
            digest.update(raw_bytes(array))
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


def _rows_of(leaf: Any, rows: Any) -> Any:
    if (mapped := _map_of(leaf)) is not None:
        copy = np.array(leaf[rows]) if isinstance(rows, slice) else np.asarray(leaf[rows])
        # The pages stay in the system's cache, but stop counting as this process's memory.
        if hasattr(mmap, "MADV_DONTNEED") and mapped.mode != "c":
            mapped.base.madvise(mmap.MADV_DONTNEED)
        return copy
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf[rows]
    if isinstance(rows, slice):
        return np.asarray(leaf[rows])
    return np.stack([np.asarray(leaf[row]) for row in rows.tolist()])  # HDF5 wants sorted rows.


def _map_of(leaf: Any) -> Any:
    """The memory map that `leaf` is a view of, if it is one."""
    while isinstance(leaf, np.ndarray):
        if isinstance(leaf, np.memmap) and isinstance(leaf.base, mmap.mmap):
            return leaf
        leaf = leaf.base
    return None


def _is_item(item: Any) -> bool:
    if isinstance(item, Mapping):
        return "image" in item and "label" in item
    return isinstance(item, tuple | list) and len(item) == 2


def _as_example(what: str, item: Any) -> Any:
    """An item as a batch of one. A list inside it is an array, as tokenizers give them."""
    if not _is_item(item):
        got = f"a dict of {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise TypeError(
            f"{what} must be a pair (input, target), or a dict with 'image' and 'label', got "
            f"{got}; wrap the source in a class whose __getitem__ returns the pair"
        )
    pair = (item["image"], item["label"]) if isinstance(item, Mapping) else tuple(item)

    def batch_of_one(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind in "OSU":
            raise TypeError(f"{what} holds {leaf!r:.40}, which is no number; encode it as one")
        return array[None].copy()  # A source may fill the same buffer again.

    return jax.tree.map(batch_of_one, pair, is_leaf=lambda node: isinstance(node, list))


def _named(tree: Any) -> list[tuple[str, Any]]:
    return [("", leaf) for leaf in jax.tree.leaves(tree)]


def _structure(tree: Any) -> Any:
    return jax.tree.structure(tree)


def _unlike(leaf: np.ndarray, first: np.ndarray) -> bool:
    return leaf.shape != first.shape or leaf.dtype != first.dtype


def _describe(example: Any) -> str:
    return str(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape[1:])}", example)).replace("'", "")
