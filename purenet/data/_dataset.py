"""The forms of a data set, from a reader's `RawSplit` to the user's `Dataset`; `split`; `pad`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from purenet.core import as_examples, check_count, check_seed, is_real, permutation, take
from purenet.data._options import DataError

Pair = tuple[Any, Any]
# The labels are None where the source has none; `Any` spares all other callers that check.
Examples = tuple[NDArray[np.float32], NDArray[np.int32] | Any]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """Images and their labels, ready for `fit` and `evaluate`.

    With `load(lazy=True)`, each split is a `LazyPictures` in place of its arrays.

    Attributes:
        train: `(images, labels)`. images: (count, height, width, channels), float32 in [0, 1];
            labels: (count,), int32, or None if the source has none. Where an example may have
            several labels, they are (count, classes), zeros and ones.
        test: The same for the test split or, if no test split has labels, for the validation
            split. It is None if the source has neither.
        validation: The same, if the source has all three splits.
        unlabelled: The images of a test split that has no labels, as in Kaggle's contests.
        classes: The name of each class; a label is an index into it.
        scale: The stored value that became 1.0 in the training split; 255 for image files.
        source: Where the data came from, with any columns that were guessed or left out.
    """

    train: Examples = dataclasses.field(repr=False)
    test: Examples | None = dataclasses.field(repr=False)
    validation: Examples | None = dataclasses.field(default=None, repr=False)
    unlabelled: NDArray[np.float32] | None = dataclasses.field(default=None, repr=False)
    classes: tuple[str, ...]
    scale: float = 255
    source: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LazyPictures:
    """A split of `load(lazy=True)`: a source for `fit`, `evaluate`, `predict` and `split`.

    An item is `(image, label)`, and is decoded each time it is read; a damaged file raises a
    `DataError` then. A slice or an array of indices gives those examples as another `LazyPictures`.

    It keeps under 1 kB an image file, and decodes a batch of large files on up to eight threads.
    Tables, arrays and tars stay in memory as they are stored. `fit(run_dir=)` decodes the set once
    more at each start, for the digest that guards a resume.

    Attributes:
        labels: The labels of all its examples, or None.
    """

    _read: Callable[[np.ndarray], np.ndarray]
    _rows: np.ndarray
    labels: Any

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if np.ndim(rows := self._rows[index]) == 0:
            return self.__getitems__([index])[0]
        return LazyPictures(self._read, rows, None if self.labels is None else self.labels[index])

    def __getitems__(self, numbers: Sequence[int]) -> list[tuple[np.ndarray, Any]]:
        batch = self[list(numbers)]
        labels = [None] * len(batch) if batch.labels is None else batch.labels
        return list(zip(self._read(batch._rows), labels, strict=True))

    def __repr__(self) -> str:
        return f"<LazyPictures of {len(self):,} examples>"


@dataclasses.dataclass(eq=False)
class RawSplit:
    """One split, with the values as its files hold them."""

    images: np.ndarray  # Examples first, of any shape and dtype; or the images' `File`s.
    labels: np.ndarray | None  # Numbers or text.
    name: str  # Of the file of images, for messages.
    labels_name: str = ""  # Of the file of labels, if that is another.
    label_columns: tuple[str, ...] = ()  # Their names in a table's header.
    scale: float | None = None  # The pixel scale, where the format states it.
    classes: tuple[str, ...] | None = None  # Where the source names the classes of its numbers.
    has_folders: bool = False  # The labels name folders, and stand as they are spelt.
    is_transposed: bool = False
    is_cropped: bool = False  # The reader has applied any `crop`.
    notes: tuple[str, ...] = ()  # What the reader worked out, for `Dataset.source`.
    # Where a table holds an example's pixel or, given None, its label.
    cell: Callable[[int, int | None], str] | None = None

    def __post_init__(self) -> None:
        self.labels_name = self.labels_name or self.name

    def check_label_count(self) -> None:
        if (shape := np.asarray(self.labels).shape)[:1] != self.images.shape[:1]:
            raise DataError(
                f"{self.name} holds {len(self.images):,} images, "
                f"but {self.labels_name} holds {shape[0] if shape else 1:,} labels."
            )

    def taken(self, rows: Any) -> "RawSplit":
        labels = None if self.labels is None else self.labels[rows]
        return dataclasses.replace(self, images=self.images[rows], labels=labels)

    def place_of_label(self, example: int) -> str:
        place = self.cell(example, None) if self.cell else f"example {example:,}"
        return f"{self.labels_name}, {place}"


Splits = dict[str, RawSplit]


class Found(NamedTuple):
    splits: Splits
    description: str  # For `Dataset.source`.
    read: Sequence[Any] = ()  # The `File`s that the splits account for.

    @property
    def has_labels(self) -> bool:
        return any(raw.labels is not None for raw in self.splits.values())


def split(pair: Any, share: float, *, seed: int = 0, stratify: bool = False) -> tuple[Pair, Pair]:
    """Holds out a share of the examples, and returns `(rest, held_out)`.

    Both parts keep the examples' order and have at least one. They are pairs of arrays in memory,
    but `LazyPictures` stay lazy. The choice depends on the arguments alone, on any machine and any
    version of NumPy or JAX.

        train, validation = pn.data.split(data.train, 0.1, stratify=True)

    Args:
        pair: `(inputs, targets)`, each a pytree of arrays, or a source. The targets may be None.
        share: The part to hold out, between 0 and 1.
        seed: Decides which examples are held out.
        stratify: Whether each class gives its own share, to within one example, and never its
            last. The targets must be class numbers, names or one-hot rows.
    """
    examples = as_examples("pair", pair)
    if (count := examples.count) < 2:
        raise ValueError(f"split needs at least 2 examples, one for each part, got {count}")
    if not is_real(share):
        raise TypeError(f"share must be a number between 0 and 1, such as 0.1, got {share!r}")
    if not 0 < float(share) < 1:
        raise ValueError(f"share must lie between 0 and 1, such as 0.1 for a tenth, got {share}")
    seed = check_seed(seed)
    if not isinstance(stratify, bool | np.bool_):
        raise TypeError(
            f"stratify must be True or False, got {type(stratify).__name__}; "
            "the classes are read from the pair's targets"
        )

    wanted = min(max(math.floor(float(share) * count + 0.5), 1), count - 1)
    is_lazy = isinstance(pair, LazyPictures)
    whole = (None, pair.labels) if is_lazy else examples.values(slice(None))
    # Which examples a seed holds out is API: a golden test pins it.
    order = permutation(count, f"split/{seed}")
    held = np.zeros(count, bool)
    places = _by_class(_labels(whole[1])[order], wanted) if stratify else slice(wanted)
    held[order[places]] = True
    rest, held_out = (take(pair if is_lazy else whole, np.flatnonzero(s)) for s in (~held, held))
    return rest, held_out


def _by_class(labels: np.ndarray, wanted: int) -> np.ndarray:
    """Returns the places of the first few of each class, at most `wanted` in all.

    Each class gets its share rounded down, and those with the largest remainders get one more.
    """
    _, first, classes, sizes = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    quotas, remainders = np.divmod(sizes.astype(np.int64) * wanted, len(labels))
    claims = np.lexsort((first, -remainders))
    claims = claims[(remainders[claims] > 0) & (quotas[claims] + 1 < sizes[claims])]
    quotas[claims[: wanted - quotas.sum()]] += 1
    if not quotas.any():
        raise ValueError(
            "stratify=True holds out nothing here, since the classes have too few examples "
            f"({len(sizes)} classes in {len(labels)}); leave it out, or raise the share"
        )
    grouped = np.argsort(classes, kind="stable")
    rank_in_class = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return grouped[rank_in_class < np.repeat(quotas, sizes)]


def _labels(targets: Any) -> np.ndarray:
    """Returns one class an example, from class numbers, names or one-hot rows."""
    if not hasattr(targets, "shape"):
        got = "None" if targets is None else f"a {type(targets).__name__}"
        raise TypeError(f"stratify=True needs one array of labels as the targets, got {got}")
    labels = np.asarray(targets)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind in "OSU":
        if labels.ndim == 1:
            return labels
    elif labels.ndim == 1 and (labels % 1 == 0).all():
        return labels
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    raise ValueError(
        "stratify=True needs class numbers, names or one-hot rows as the targets, and these "
        f"{labels.dtype} values of shape {targets.shape} are none of them; leave it out"
    )


def pad(rows: Any, value: float = 0, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Rows of unequal length as `(array, lengths)`, which sequence layers and text models take.

    The array is (rows, length, ...), with the padding at the ends. The lengths are int32.

        tokens, lengths = pn.data.pad([[5, 7, 9], [4]])  # [[5, 7, 9], [4, 0, 0]] and [3, 1]

    Args:
        rows: lists of numbers, or arrays that differ only in their first axis.
        value: what fills the padding, such as -100 for labels. The dtype widens to hold it.
        length: by default that of the longest row. A longer row is refused, and never cut.
    """
    if not is_real(value):
        raise TypeError(f"value must be a number, got {value!r}")
    arrays = [np.asarray(row) for row in rows]
    if not arrays or any(not a.ndim or a.dtype.kind in "OSU" for a in arrays):
        raise TypeError(
            "rows must be one or more lists of numbers, such as tokenizer(texts)['input_ids']"
        )
    lengths = np.array([len(a) for a in arrays], np.int32)
    length = int(lengths.max()) if length is None else check_count("length", length, 0)
    if lengths.max() > length:
        raise ValueError(
            f"row {lengths.argmax()} has {lengths.max()} steps, but length is {length}; "
            f"raise length, or cut each row with row[:{length}]"
        )
    filled = [a for a in arrays if len(a)] or [np.array([value])]  # An empty list has no dtype.
    if len(shapes := {a.shape[1:] for a in filled}) > 1:
        raise ValueError(f"rows may differ only in length, but their steps have shapes {shapes}")
    dtype = np.result_type(*{a.dtype for a in filled})
    with np.errstate(invalid="ignore"):
        if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
            dtype = np.result_type(dtype, np.array(value))
    array = np.full((len(arrays), length, *shapes.pop()), value, dtype)
    for place, row in zip(array, arrays, strict=True):
        place[: len(row)] = row.reshape(len(row), *place.shape[1:])
    return array, lengths
