"""Examples by their numbers, from arrays, memory maps, random-access sources or functions."""

import dataclasses
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from purenet.core._arrays import as_array, as_values, for_device, is_array, shapes_at, shapes_of
from purenet.core.jaxprs import MOVING, Equation, analysed, flow

_MOST_FIELDS = 4
_LARGE = 2**21  # Julian days are just above. Near smaller values, what float32 loses is noise.
_LARGE_FLOAT_PAIR = 2**24  # From here on, float32 lacks whole numbers.
_LARGE_INTEGER_PAIR = 10**9  # Unix times are above.
_SAMPLE_ROWS = 16, 256  # The least and the most.
_SAMPLE_BYTES = 2**20
_RUN = 4  # So many rows in a row are sampled.
_KEEP_ALL_VALUES = MOVING - {"slice", "dynamic_slice", "gather"} | {"concatenate", "stack"}


@dataclasses.dataclass(frozen=True)
class Examples:
    """`count` examples, shaped like those in `tree`. They are read by a slice or by numbers."""

    what: str
    tree: Any
    count: int
    columns: Mapping[Any, list[Any]] = dataclasses.field(default_factory=dict)
    """By their paths, the names of the columns of the leaves that came as data frames."""
    check: Callable[[Any, int], None] | None = None
    """Refuses bad targets at each read, for examples that may be too slow to read twice."""

    @property
    def in_memory(self) -> bool:
        leaves = jax.tree.leaves(self.tree)
        are_held = (isinstance(a, np.ndarray | jax.Array) and _map_of(a) is None for a in leaves)
        return isinstance(self, Arrays) and all(are_held)

    def shapes(self, count: int) -> Any:
        return shapes_at(shapes_of(self.what, self.tree), count)

    def values(self, rows: Any) -> Any:
        """Gives the examples in their own dtypes."""
        return jax.tree.map(lambda leaf: _rows_of(self.what, leaf, rows), self.tree)

    def read(self, rows: Any) -> Any:
        """Gives the examples in the dtypes that the device takes."""
        return self._checked(self.values(rows))

    def repeats(self) -> bool:
        """Whether the first example is the same when it is read again."""
        return _bytes(self.tree) == _bytes(self.values(slice(1)))

    def _checked(self, values: Any, origin: str = "") -> Any:
        try:
            if self.check is not None:
                self.check(values[1], count_examples(self.what, values))
            return for_device(self.what, values)
        except ValueError as error:
            error.args = (f"{error}{origin}",)
            raise


class Arrays(Examples):
    """A pytree of arrays with the examples first, wherever they lie. `tree` has them all."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Examples):
    """An object with `__len__` and `__getitem__`. `tree` is its first item, as a batch of one."""

    items: Any
    pick: Callable[[str, Any], Any]  # From an item, the pytree that is wanted of it.

    def values(self, rows: Any) -> Any:
        numbers, form = self._numbers(rows), _form(self.tree)
        batch = jax.tree.map(lambda a: np.empty((len(numbers), *a.shape[1:]), a.dtype), self.tree)
        for place, (number, item) in enumerate(zip(numbers, self._items(numbers), strict=True)):
            where = f"{self.what}[{number}]"
            example = _as_example(where, self.pick(where, item))
            if _form(example) != form:
                for leaf in jax.tree.leaves(example):  # Text has a better message.
                    for_device(where, leaf)
                raise ValueError(
                    f"{where} is {_describe(example)}, but {self.what}[0] is "
                    f"{_describe(self.tree)}; give all items one shape and type, as pn.data.pad "
                    "does for rows of unequal length"
                )
            for whole, leaf in zip(jax.tree.leaves(batch), jax.tree.leaves(example), strict=True):
                whole[place] = leaf[0]
        return batch

    def read(self, rows: Any) -> Any:
        values = self.values(rows)
        try:
            return self._checked(values)
        except ValueError:
            for place, number in enumerate(self._numbers(rows)):  # To name the item.
                example = take(values, slice(place, place + 1))
                self._checked(example, f" (this example is {self.what}[{number}])")
            raise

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batches(Examples):
    """A function from a step's number to its batch. `tree` is the first, which any slice is of.

    The examples of step n have the numbers from `n * count` on. So whatever reads `count` examples
    to learn about the data gets the first batch.
    """

    function: Callable[[int], Any]
    newest: list[tuple[int, Any]]  # The step that was read last, with its batch.

    def values(self, rows: Any) -> Any:
        step = self._step(rows)
        batch = self._batch(step) if step else self.tree
        if (found := _describe(batch, 0)) != (expected := _describe(self.tree, 0)):
            raise ValueError(
                f"{self.what}({step}) is {found}, but {self.what}(0) is {expected}; give all "
                "batches one shape and type, by padding if need be"
            )
        self.newest[:] = [(step, batch)]
        return take(batch, rows if isinstance(rows, slice) else rows % self.count)

    def read(self, rows: Any) -> Any:
        return self._checked(self.values(rows), f" (this batch is {self.what}({self._step(rows)}))")

    def repeats(self) -> bool:
        return _bytes(self.tree) == _bytes(self._batch(0))

    def _batch(self, step: int) -> Any:
        return _copied(in_column_order(self, _arrays(f"{self.what}({step})", self.function(step))))

    def _step(self, rows: Any) -> int:
        return 0 if isinstance(rows, slice) else int(rows[0]) // self.count


def as_data(data: Any, *, pairs: bool) -> Examples:
    """What a run trains on: `(inputs, targets)` or any pytree, from wherever it comes."""
    if callable(data) and not hasattr(data, "__getitem__"):
        arrays = _arrays("data(0)", data(0))
        count = count_pairs("data(0)", arrays.tree) if pairs else arrays.count
        return Batches("data", _copied(arrays), count, arrays.columns, function=data, newest=[])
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
    return _arrays(what, _checked_pair(what, data))


def as_inputs(what: str, inputs: Any) -> Examples:
    """Inputs alone: a pytree of arrays, or a source, whose targets are left out if it has any."""
    if not _is_source(inputs):
        return _arrays(what, inputs)
    return _source(what, inputs, lambda at, item: _pair(at, item)[0] if _is_pair(item) else item)


def count_examples(what: str, tree: Any) -> int:
    """The length that all leaves share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not getattr(leaf, "shape", ()):
            got = "a scalar" if hasattr(leaf, "shape") else type(leaf).__name__
            advice = "convert a list with np.asarray, or rows of unequal length with pn.data.pad"
            raise TypeError(
                f"{what}{keystr(path)} must be an array with the examples on its first axis, got "
                f"{got}; {'convert it with dict(...)' if isinstance(leaf, Mapping) else advice}"
            )
        lengths[what + keystr(path)] = leaf.shape[0]
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{where} has {length}" for where, length in lengths.items())
        raise ValueError(f"all arrays in {what} must have as many examples, but {found}")
    if not any(lengths.values()):
        raise ValueError(f"{what} has no examples")
    return next(iter(lengths.values()))


def count_pairs(what: str, data: Any) -> int:
    """The number of examples in `(inputs, targets)`."""
    return count_examples(what, _checked_pair(what, data))


def in_column_order(first: Examples, examples: Examples) -> Examples:
    """`examples`, with each data frame's columns in the order of the same frame in `first`."""

    def ordered(path: Any, leaf: Any) -> Any:
        wanted, found = first.columns.get(path), examples.columns.get(path)
        if wanted is None or found is None or wanted == found:
            return leaf
        places = {name: place for place, name in enumerate(found)}
        if len(places) == len(found) == len(wanted) and places.keys() == set(wanted):
            return leaf[:, [places[name] for name in wanted]]
        if any(names == list(range(len(names))) for names in (wanted, found)):
            return leaf  # One of the frames has no names.
        where = keystr(path)
        raise ValueError(
            f"{examples.what}{where} has the columns {found!r:.200}, but {first.what}{where} has "
            f"{wanted!r:.200}; give both the same columns, or pass .to_numpy() to go by position"
        )

    tree = jax.tree.map_with_path(ordered, examples.tree)
    return dataclasses.replace(examples, tree=tree, columns={})


def example_bytes(examples: Examples) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(examples.shapes(1)))


def take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def slices(count: int, batch_size: int) -> Iterator[slice]:
    return (slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size))


def _arrays(what: str, given: Any) -> Arrays:
    tree = jax.tree.map_with_path(lambda path, leaf: as_array(what + keystr(path), leaf), given)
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
    first = _as_example(f"{what}[0]", pick(f"{what}[0]", items[0]))
    return Source(what, first, len(items), items=items, pick=pick)


def _copied(batch: Examples) -> Any:
    """Copies a batch, since the function that gave it may fill its buffers again."""
    return jax.tree.map(np.array, batch.values(slice(None)))


def _bytes(tree: Any) -> list[bytes]:
    return [leaf.tobytes() for leaf in jax.tree.leaves(tree)]


def _checked_pair(what: str, data: Any) -> tuple[Any, ...]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        size = f" of {len(data)}" if isinstance(data, tuple | list) else ""
        raise TypeError(
            f"{what} must be a pair (inputs, targets), such as a data set's .train or .test, "
            f"got {type(data).__name__}{size}"
        )
    return tuple(data)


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
    if isinstance(leaf, np.memmap) and isinstance(leaf.base, mmap.mmap):
        return leaf
    return _map_of(leaf.base) if isinstance(leaf, np.ndarray) else None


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


def _as_example(what: str, item: Any) -> Any:
    """A copy of an item, as a batch of one. A list inside it is an array, as a tokenizer's is."""

    def batch(leaf: Any) -> np.ndarray:
        array = np.array(as_values(what, leaf))[None]
        # Strings, which only `split` takes, differ in length, so a batch holds them as objects.
        return array.astype(object) if array.dtype.kind in "SU" else array

    return jax.tree.map(batch, item, is_leaf=lambda node: isinstance(node, list))


def _form(tree: Any) -> tuple[Any, ...]:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _describe(tree: Any, first_axis: int = 1) -> str:
    shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape[first_axis:])}", tree)
    return str(shapes).replace("'", "")


def check_precision(
    examples: Examples, use: Callable[[Any], Any] | None = None, batch_size: int = 1
) -> None:
    """Refuses values, such as timestamps, whose differences float32 would round away.

    Float64 becomes float32 on its way to the device. Integers stay exact, so they are refused only
    if `use(batch)` converts the whole array to floats. It is traced only for such integers.
    """
    leaves = jax.tree.leaves(examples.tree)
    if jax.config.values["jax_enable_x64"] or not any(map(_may_round, leaves)):
        return
    # Short runs of rows from all over the data show both its range and the steps of a series.
    count = _SAMPLE_BYTES // max(example_bytes(examples), 1) if examples.in_memory else 0
    starts = np.linspace(0, examples.count - _RUN, np.clip(count, *_SAMPLE_ROWS) // _RUN)
    rows = (starts.astype(int)[:, None] + np.arange(_RUN)).clip(0, examples.count - 1)
    sample = jax.tree.leaves_with_path(examples.values(np.unique(rows)))
    for place, (path, leaf) in enumerate(sample):
        large_pair = _LARGE_FLOAT_PAIR if leaf.dtype == np.float64 else _LARGE_INTEGER_PAIR
        crowds = (_crowd(series, large_pair) for series in _large_series(leaf))
        if (crowd := next((found for found in crowds if found.size), None)) is None:
            continue
        if leaf.dtype == np.float64 or (use and _converts(use, examples.shapes(batch_size), place)):
            raise ValueError(
                f"{examples.what}{keystr(path)} has values that lie within "
                f"{np.ptp(crowd):.3g} of {crowd[0]:.10g}, where JAX's float32 has steps of "
                f"{np.spacing(np.float32(abs(crowd[0]))):g}; subtract an offset first, or pass "
                "them as float32 if so small a difference does not matter"
            )


def _may_round(leaf: Any) -> bool:
    """Whether a sample is worth reading. Labels and tokens are told by a few of their rows."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.itemsize >= 4:
        return bool((np.abs(leaf[:: len(leaf) // 8 + 1]) > 2**24).any())
    return jax.dtypes.issubdtype(leaf.dtype, np.float64)


def _large_series(array: np.ndarray | jax.Array) -> Iterator[np.ndarray]:
    """The large values down each column, and then those along the rows."""
    if isinstance(array, jax.core.Tracer):
        return
    if array.dtype in (np.float64, np.int32, np.uint32, np.int64, np.uint64):
        array = np.asarray(array, np.float64)
        is_large = (np.abs(array) >= _LARGE) & (np.abs(array) <= np.finfo(np.float32).max)
        if array.ndim > 1:
            columns = np.flatnonzero(is_large.any(tuple(range(array.ndim - 1))))
            yield from (array[..., column][is_large[..., column]] for column in columns)
        yield array[is_large]


def _crowd(series: np.ndarray, large_pair: int) -> np.ndarray:
    """Of the first 100 different values, those too close to another, if most of them are.

    It goes by neighbours and not by the range, which a placeholder or a long series would widen.
    Below `large_pair` it takes three values in a row, since a price of 2,999,999.99 may well stand
    beside one of 3,000,000.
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
    if 1 not in np.diff(close) and sizes[close].max() < large_pair:
        return values[:0]
    return values[np.union1d(close, close + 1)]


def _converts(function: Callable[[Any], Any], shapes: Any, place: int) -> bool:
    """Whether the function converts all of its argument's leaf number `place` to floats."""
    dtypes = []

    def rule(equation: Equation, marks: list[bool | None]) -> bool:
        if not any(marks) or equation.primitive.name not in _KEEP_ALL_VALUES:
            return False
        result: Any = equation.outvars[0].aval
        dtypes.append(result.dtype)
        return bool(result.dtype.kind in "iu")

    marks = [number == place for number in range(len(jax.tree.leaves(shapes)))]
    flow(analysed(function, shapes)[0], marks, rule)
    return any(jax.dtypes.issubdtype(dtype, np.floating) for dtype in dtypes)
