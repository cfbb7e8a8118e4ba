"""Examples by their numbers, from arrays, memory maps, random-access sources or functions."""

import dataclasses
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from purenet.core._arrays import (
    as_array,
    as_values,
    for_device,
    is_array,
    is_float,
    shapes_at,
    shapes_of,
    too_close_for_float32,
)
from purenet.core.jaxprs import MOVING, Equation, analysed, flow

_MOST_FIELDS = 4
_SAMPLE_ROWS, _SAMPLE_BYTES, _RUN = (16, 256), 2**20, 4
_KEEP_ALL_VALUES = MOVING - {"slice", "dynamic_slice", "gather"} | {"concatenate", "stack"}


@dataclasses.dataclass(frozen=True)
class Arrays:
    """A pytree of arrays with the examples first, wherever they lie."""

    what: str
    tree: Any
    count: int
    columns: Mapping[Any, list[Any]] = dataclasses.field(default_factory=dict)
    """By their paths, the names of the columns of the leaves that came as data frames."""

    def shapes(self, count: int) -> Any:
        return shapes_at(shapes_of(self.what, self.tree), count)

    def values(self, rows: Any) -> Any:
        """Gives the examples in their own dtypes. rows: a slice, or an array of numbers."""
        return jax.tree.map(lambda leaf: _rows_of(self.what, leaf, rows), self.tree)

    def read(self, rows: Any) -> Any:
        """Gives the examples in the dtypes that the device takes."""
        return for_device(self.what, self.values(rows))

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
    pick: Callable[[str, Any], Any]
    """From an item, the pytree that is wanted of it."""
    first: Any
    """The first example, as a batch of one."""
    check: Callable[[Any, int], None] | None = None
    """Refuses bad targets. It runs at each read, as a source may be too slow to read twice."""
    in_memory = False

    def shapes(self, count: int) -> Any:
        return shapes_at(shapes_of(self.what, self.first), count)

    def values(self, rows: Any) -> Any:
        numbers = self._numbers(rows)
        firsts, structure = jax.tree.flatten(self.first)
        batch = [np.empty((len(numbers), *a.shape[1:]), _batch_dtype(a.dtype)) for a in firsts]
        for place, (number, item) in enumerate(zip(numbers, self._items(numbers), strict=True)):
            example = _as_example(f"{self.what}[{number}]", item, self.pick)
            flat: tuple[list[Any], Any] = jax.tree.flatten(example)
            leaves, own_structure = flat
            if own_structure != structure or any(map(_unlike, leaves, firsts)):
                for leaf in leaves:  # Text has a better message.
                    for_device(f"{self.what}[{number}]", leaf)
                raise ValueError(
                    f"{self.what}[{number}] is {_describe(example)}, but {self.what}[0] is "
                    f"{_describe(self.first)}; give all items one shape and type, as pn.data.pad "
                    "does for rows of unequal length"
                )
            for whole, leaf in zip(batch, leaves, strict=True):
                whole[place] = leaf[0]
        return jax.tree.unflatten(structure, batch)

    def read(self, rows: Any) -> Any:
        return self._checked(self.values(rows), self._numbers(rows))

    def repeats(self) -> bool:
        """Whether the first item is the same when it is read again."""
        return _bytes(self.first) == _bytes(self.values(slice(1)))

    def _numbers(self, rows: Any) -> list[int]:
        return list(range(self.count)[rows]) if isinstance(rows, slice) else rows.tolist()

    def _items(self, numbers: list[int]) -> Any:
        # `__getitems__` is PyTorch's name for reading many at once. An inherited one knows nothing
        # of what a subclass does in `__getitem__`.
        names = {"__getitem__", "__getitems__"}
        owner: Any = next((vars(c) for c in type(self.items).__mro__ if names & vars(c).keys()), {})
        if "__getitems__" in owner and callable(self.items.__getitems__):
            return self.items.__getitems__(list(numbers))
        return (self.items[number] for number in numbers)

    def _checked(self, values: Any, numbers: list[int]) -> Any:
        try:
            if self.check is not None:
                self.check(values[1], len(numbers))
            return for_device(self.what, values)
        except ValueError as error:
            if len(numbers) == 1:
                error.args = (f"{error} (this example is {self.what}[{numbers[0]}])",)
                raise
            for place, number in enumerate(numbers):  # To name the item.
                self._checked(take(values, slice(place, place + 1)), [number])
            raise


@dataclasses.dataclass(frozen=True)
class Batches:
    """A function from a step's number to its batch.

    The examples of step n have the numbers from `n * count` on. So whatever reads `count` examples
    to learn about the data gets the first batch.
    """

    what: str
    function: Callable[[int], Any]
    first: Any
    count: int
    columns: Mapping[Any, list[Any]]
    """As in `Arrays`."""
    check: Callable[[Any, int], None] | None = None
    newest: list[tuple[int, Any]] = dataclasses.field(default_factory=list)
    """The step that was read last, with its batch."""
    in_memory = False

    def shapes(self, count: int) -> Any:
        return shapes_at(shapes_of(self.what, self.first), count)

    def values(self, rows: Any) -> Any:
        """rows: a slice of the first batch, or numbers from one batch."""
        step = self._step(rows)
        batch = self._batch(step) if step else self.first
        if (found := _describe(batch, 0)) != (expected := _describe(self.first, 0)):
            raise ValueError(
                f"{self.what}({step}) is {found}, but {self.what}(0) is {expected}; give all "
                "batches one shape and type, by padding if need be"
            )
        self.newest[:] = [(step, batch)]
        return take(batch, rows if isinstance(rows, slice) else rows % self.count)

    def read(self, rows: Any) -> Any:
        values = self.values(rows)
        try:
            if self.check is not None:
                self.check(values[1], count_examples(self.what, values))
            return for_device(self.what, values)
        except ValueError as error:
            error.args = (f"{error} (this batch is {self.what}({self._step(rows)}))",)
            raise

    def repeats(self) -> bool:
        return _bytes(self.first) == _bytes(self._batch(0))

    def _batch(self, step: int) -> Any:
        return _copied(in_column_order(self, _arrays(f"{self.what}({step})", self.function(step))))

    def _step(self, rows: Any) -> int:
        return 0 if isinstance(rows, slice) else int(rows[0]) // self.count


Examples = Arrays | Source | Batches


def as_data(data: Any, *, pairs: bool) -> Examples:
    """What a run trains on: `(inputs, targets)` or any pytree, from wherever it comes."""
    if callable(data) and not hasattr(data, "__getitem__"):
        arrays = _arrays("data(0)", data(0))
        first = _copied(arrays)
        count = (count_pairs if pairs else count_examples)("data(0)", first)
        return Batches("data", data, first, count, arrays.columns)
    if isinstance(data, Iterator):
        raise TypeError(
            "data is an iterator, which a run cannot resume; pass arrays, a source with __len__ "
            "and __getitem__, or a function from the step's number to its batch"
        )
    if pairs:
        return as_examples("data", data)
    is_listed = isinstance(data, list) and len(data) > 2
    if _is_source(data) or (is_listed and isinstance(data[0], Mapping | tuple)):
        return _source("data", data, lambda _, item: item)
    if is_listed and len(data) > _MOST_FIELDS:
        raise TypeError(
            f"data is a list of {len(data)} items; join examples with np.stack, or pass a tuple "
            "if each item has all the examples"
        )
    return _arrays("data", data)


def as_examples(what: str, data: Any) -> Examples:
    """`(inputs, targets)`: a pair is arrays, and anything else with items is a source of pairs."""
    if _is_source(data):
        return _source(what, data, _pair)
    _check_pair(what, data)
    return _arrays(what, tuple(data))


def as_inputs(what: str, inputs: Any) -> Examples:
    """Inputs alone: a pytree of arrays, or a source, whose targets are left out if it has any."""
    if not _is_source(inputs):
        return _arrays(what, inputs)
    return _source(what, inputs, lambda at, item: _pair(at, item)[0] if _is_pair(item) else item)


def count_examples(what: str, tree: Any) -> int:
    """The length that all leaves share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        where = what + jax.tree_util.keystr(path)
        if not getattr(leaf, "shape", ()):
            got = "a scalar" if hasattr(leaf, "shape") else type(leaf).__name__
            advice = "convert a list with np.asarray, or rows of unequal length with pn.data.pad"
            raise TypeError(
                f"{where} must be an array with the examples on its first axis, got {got}; "
                f"{'convert it with dict(...)' if isinstance(leaf, Mapping) else advice}"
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
    _check_pair(what, data)
    return count_examples(what, data)


def in_column_order(first: Examples, examples: Examples) -> Examples:
    """`examples`, with each data frame's columns in the order of the same frame in `first`."""
    if isinstance(first, Source) or not isinstance(examples, Arrays):
        return examples
    columns = examples.columns

    def ordered(path: Any, leaf: Any) -> Any:
        wanted, found = first.columns.get(path), columns.get(path)
        if wanted is None or found is None or wanted == found:
            return leaf
        places = {name: place for place, name in enumerate(found)}
        if len(places) == len(found) == len(wanted) and places.keys() == set(wanted):
            return leaf[:, [places[name] for name in wanted]]
        if any(names == list(range(len(names))) for names in (wanted, found)):
            return leaf  # One of the frames has no names.
        where = jax.tree_util.keystr(path)
        raise ValueError(
            f"{examples.what}{where} has the columns {found!r:.200}, but {first.what}{where} has "
            f"{wanted!r:.200}; give both the same columns, or pass .to_numpy() to go by position"
        )

    return Arrays(examples.what, jax.tree.map_with_path(ordered, examples.tree), examples.count)


def check_precision(
    examples: Examples, use: Callable[[Any], Any] | None = None, batch_size: int = 1
) -> None:
    """Refuses values, such as timestamps, whose differences float32 would round away.

    Float64 becomes float32 on its way to the device. Integers stay exact, so they are refused only
    if `use(batch)` converts the whole array to floats. It is traced only for such integers.
    """
    given = examples.tree if isinstance(examples, Arrays) else examples.first
    if jax.config.values["jax_enable_x64"] or not any(map(_may_round, jax.tree.leaves(given))):
        return
    # Short runs of rows from all over the data show both its range and the steps of a series.
    count = _SAMPLE_BYTES // max(example_bytes(examples), 1) if examples.in_memory else 0
    starts = np.linspace(0, examples.count - _RUN, np.clip(count, *_SAMPLE_ROWS) // _RUN)
    rows = (starts.astype(int)[:, None] + np.arange(_RUN)).clip(0, examples.count - 1)
    sample = jax.tree.leaves_with_path(examples.values(np.unique(rows)))
    for place, (path, leaf) in enumerate(sample):
        if not (crowd := too_close_for_float32(leaf)).size:
            continue
        if leaf.dtype == np.float64 or (use and _converts(use, examples.shapes(batch_size), place)):
            raise ValueError(
                f"{examples.what}{jax.tree_util.keystr(path)} has values that lie within "
                f"{np.ptp(crowd):.3g} of {crowd[0]:.10g}, where JAX's float32 has steps of "
                f"{np.spacing(np.float32(abs(crowd[0]))):g}; subtract an offset first, or pass "
                "them as float32 if so small a difference does not matter"
            )


def _may_round(leaf: Any) -> bool:
    """Whether a sample is worth reading. Labels and tokens are told by a few of their rows."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.itemsize >= 4:
        return bool((np.abs(leaf[:: len(leaf) // 8 + 1]) > 2**24).any())
    return jax.dtypes.issubdtype(leaf.dtype, np.float64)


def _converts(function: Callable[[Any], Any], shapes: Any, place: int) -> bool:
    """Whether the function converts all of its argument's leaf number `place` to floats."""
    conversions = []

    def rule(equation: Equation, marks: list[bool | None]) -> bool:
        if not any(marks) or equation.primitive.name not in _KEEP_ALL_VALUES:
            return False
        result: Any = equation.outvars[0].aval
        conversions.append(is_float(result))
        return bool(result.dtype.kind in "iu")

    marks = [number == place for number in range(len(jax.tree.leaves(shapes)))]
    flow(analysed(function, shapes)[0], marks, rule)
    return any(conversions)


def example_bytes(examples: Examples) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(examples.shapes(1)))


def take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def slices(count: int, batch_size: int) -> Iterator[slice]:
    for start in range(0, count, batch_size):
        yield slice(start, min(start + batch_size, count))


def _arrays(what: str, given: Any) -> Arrays:
    tree = jax.tree.map_with_path(
        lambda path, leaf: as_array(what + jax.tree_util.keystr(path), leaf), given
    )
    # An Arrow table has its names in `column_names`, and its values in `columns`.
    columns = {
        path: list(leaf.column_names if hasattr(type(leaf), "column_names") else leaf.columns)
        for path, leaf in jax.tree.leaves_with_path(given)
        if hasattr(type(leaf), "columns")
    }
    return Arrays(what, tree, count_examples(what, tree), columns)


def _source(what: str, items: Any, pick: Callable[[str, Any], Any]) -> Source:
    if len(items) == 0:
        raise ValueError(f"{what} has no examples")
    return Source(what, items, len(items), pick, _as_example(f"{what}[0]", items[0], pick))


def _copied(batch: Examples) -> Any:
    """Copies a batch, since the function that gave it may fill its buffers again."""
    return jax.tree.map(np.array, batch.values(slice(None)))


def _bytes(tree: Any) -> list[bytes]:
    return [leaf.tobytes() for leaf in jax.tree.leaves(tree)]


def _check_pair(what: str, data: Any) -> None:
    if not isinstance(data, tuple | list) or len(data) != 2:
        size = f" of {len(data)}" if isinstance(data, tuple | list) else ""
        raise TypeError(
            f"{what} must be a pair (inputs, targets), such as a data set's .train or .test, "
            f"got {type(data).__name__}{size}"
        )


def _rows_of(what: str, leaf: Any, rows: Any) -> Any:
    if isinstance(leaf, np.ndarray | jax.Array) or isinstance(rows, slice):
        values = as_values(what, leaf[rows])
    else:  # HDF5 wants sorted rows.
        values = np.stack([as_values(what, leaf[row]) for row in rows.tolist()])
    if (mapped := _map_of(leaf)) is not None:
        values = values.copy() if isinstance(rows, slice) else values
        # The pages stay in the system's cache, but stop counting as this process's memory.
        if hasattr(mmap, "MADV_DONTNEED") and mapped.mode != "c":
            mapped.base.madvise(mmap.MADV_DONTNEED)
    return values


def _map_of(leaf: Any) -> Any:
    """The memory map that `leaf` is a view of, if it is one."""
    while isinstance(leaf, np.ndarray):
        if isinstance(leaf, np.memmap) and isinstance(leaf.base, mmap.mmap):
            return leaf
        leaf = leaf.base
    return None


def _is_source(data: Any) -> bool:
    if isinstance(data, list):
        return len(data) != 2 and all(map(_is_pair, data[:1]))
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexed and not is_array(data) and not isinstance(data, tuple | Mapping | str)


def _is_pair(item: Any) -> bool:
    if isinstance(item, Mapping):
        return "image" in item and "label" in item
    return isinstance(item, tuple | list) and len(item) == 2


def _pair(what: str, item: Any) -> Any:
    if not _is_pair(item):
        got = f"a dict of {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise TypeError(
            f"{what} must be a pair (input, target), or a dict with 'image' and 'label', got "
            f"{got}; wrap the source in a class whose __getitem__ returns the pair"
        )
    return (item["image"], item["label"]) if isinstance(item, Mapping) else tuple(item)


def _as_example(what: str, item: Any, pick: Callable[[str, Any], Any]) -> Any:
    """An item as a batch of one. A list inside it is an array, as tokenizers give them."""
    return jax.tree.map(
        lambda leaf: np.array(as_values(what, leaf))[None],  # A source may fill the buffer again.
        pick(what, item),
        is_leaf=lambda node: isinstance(node, list),
    )


def _batch_dtype(dtype: np.dtype) -> np.dtype:
    """Strings, which only `split` takes, differ in length, so a batch holds them as objects."""
    return np.dtype(object) if dtype.kind in "SU" else dtype


def _unlike(leaf: np.ndarray, first: np.ndarray) -> bool:
    return leaf.shape != first.shape or _batch_dtype(leaf.dtype) != _batch_dtype(first.dtype)


def _describe(tree: Any, first_axis: int = 1) -> str:
    shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape[first_axis:])}", tree)
    return str(shapes).replace("'", "")
