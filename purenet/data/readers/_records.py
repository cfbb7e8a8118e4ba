"""Tables with a whole image in one cell: the name of its file or, as in FER2013, its pixels."""

import contextlib
import dataclasses
import functools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from purenet.data._dataset import RawSplit, Splits
from purenet.data._options import DataError, listed, quoted
from purenet.data.readers import _csv
from purenet.data.readers._csv import INDEX_NAMES, LABEL_NAMES, Row, Table, bare_name, is_number
from purenet.data.readers._files import File
from purenet.data.readers._names import split_of

_MOST_COLUMNS_TRIED = 64
_LABEL_NAMES = {*LABEL_NAMES, "emotion"}
_SPLIT_COLUMNS = ("usage", "split")
_SPLIT_COLUMNS_IF_FIT = ("set", "subset", "dataset", "partition", "phase", "")
_KAGGLE_SPLITS = {"publictest": "validation", "privatetest": "test"}
_YES_OR_NO = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_FOUR_NUMBERS = r"(?:[0-9][0-9.eE+-]{0,30} +){3}[0-9]"
# The numbers are in quotes or beside a separator, unlike a table's whose separator is a space.
_PACKED_ROW = re.compile(rf'(?:[,;\t|"] *{_FOUR_NUMBERS}|^{_FOUR_NUMBERS}[^,;\t|]*[,;\t|])')


class Record(NamedTuple):
    table: "RecordTable"
    line: int
    image: str
    label: Any  # Text, a row of zeros and ones, or None.
    split: str | None  # Where a column tells.

    @property
    def place(self) -> str:
        return f"{self.table.file}, line {self.line:,}"


@dataclasses.dataclass(kw_only=True, eq=False)
class RecordTable(Table):
    """A table with an image, or its name, in each row."""

    column: int  # Of the images.
    rival: int | None = None  # Another column that is as likely.

    def titles(self, columns: list[int]) -> str:
        return listed(quoted(self.header[c]) if self.header[c] else str(c + 1) for c in columns)

    @functools.cached_property
    def _free(self) -> list[int]:
        ignored = {c for wanted in self.file.options.ignore for c in self.named(wanted)}
        return [c for c in self.filled if c != self.column and c not in ignored]

    @functools.cached_property
    def split_column(self) -> int | None:
        for c in self._free:
            name = bare_name(self.header[c])
            fits = name in _SPLIT_COLUMNS_IF_FIT and (name or self._free[1:])
            if name in _SPLIT_COLUMNS or (fits and all(map(_split_in, self.cells(c)))):
                return c
        return None

    @functools.cached_property
    def named_labels(self) -> list[int]:
        return [c for c in self._free if bare_name(self.header[c]) in _LABEL_NAMES]

    def label_columns(self, trained: list[str], *, may_lack: bool) -> list[int]:
        """Finds one column, or one for each class. `trained` names those of the training table."""
        wanted, header = self.file.options.label, self.header
        if self.file.options.without_labels:
            return []
        if wanted or (any(trained) and any(header)):
            names = trained if not wanted else [wanted] if self.named(wanted) else wanted.split(",")
            found = [self.named(name.strip()) for name in names]
            if all(len(columns) == 1 for columns in found):
                return [columns[0] for columns in found]
            if may_lack and not any(found):
                return [] if wanted else self.named_labels[:1]
        else:
            free = [c for c in self._free if c != self.split_column]
            if any(header):
                free = [c for c in free if bare_name(header[c]) not in INDEX_NAMES]
            words = [c for c in free if not any(header) and not all(map(is_number, self.cells(c)))]
            for choice in (self.named_labels, free, words):
                if len(choice) == 1:
                    return choice
            if all(cell.lower() in _YES_OR_NO for c in free for cell in self.cells(c)):
                return free
        reason = f", as no single one is {wanted!r}" if wanted else ""
        raise DataError(
            f"{self.file}: cannot tell which column holds the labels{reason}. Name one of "
            f"{self.titles(self._free)} with `label=`, or leave the file out with `ignore=`."
        )

    def records(self, labels: list[int]) -> Iterator[Record]:
        file, width, at = self.file, len(self.header), self.split_column
        blocks = _csv.blocks_of_lines(file, self.first_line)
        rows = (row for lines in blocks for row in _csv.rows_of(file, lines, self.delimiter, True))
        for line, cells in rows:
            place, cells, split = f"{file}, line {line:,}", _padded(cells, width), None
            if any(cells[width:]):
                raise DataError(f"{place}: has {len(cells):,} cells, but the other rows {width:,}.")
            if at is not None and not (split := _split_in(cells[at])):
                raise DataError(
                    f"{place}: the split {quoted(cells[at])} is none of train, val and test. "
                    f'`ignore="{self.header[at] or at + 1}"` leaves that column out.'
                )
            label: Any = cells[labels[0]] if labels else None
            if labels[1:] and None in (label := [_YES_OR_NO.get(cells[c].lower()) for c in labels]):
                odd = quoted(cells[labels[label.index(None)]])
                raise DataError(f"{place}: with a column a class, each is 0 or 1, not {odd}.")
            yield Record(self, line, cells[self.column], label, split)


def readings(file: File, is_image: Callable[[str], object]) -> Iterator[RecordTable]:
    """Yields the file as a table, for each separator and column that give a cell with an image."""
    lines = _csv.first_lines(file)
    for delimiter in ",\t;| ":
        rows = []
        if delimiter == "," or any(delimiter in text for _, text in lines[-3:]):
            with contextlib.suppress(DataError):
                rows = list(_csv.rows_of(file, lines, delimiter))
        firsts: dict[int, int] = {}
        for at, (_, cells) in enumerate(rows):
            for column, cell in enumerate(cells[:_MOST_COLUMNS_TRIED]):
                if column not in firsts and is_image(cell):
                    firsts[column] = at
        for column, first in firsts.items():
            header, examples = _header_and_examples(rows, first, column, file.options.header)
            if sample := [_padded(cells, len(header)) for _, cells in examples]:
                yield RecordTable(file, delimiter, header, examples[0][0], sample, column=column)


def as_split(records: list[Record], images: np.ndarray, labels: list[int], name: str) -> RawSplit:
    """`labels`: their columns in the first record's table."""
    table, places = records[0].table, [(record.table.file, record.line) for record in records]
    if odd := next((r for r in records if np.shape(r.label) != np.shape(records[0].label)), None):
        raise DataError(f"{odd.place}: has other columns of labels than {table.file}.")

    def cell(example: int, pixel: int | None) -> str:
        file, line = places[example]
        inside = "" if str(file) == name else f"{file.path}, "
        return f"{inside}line {line:,}" + ("" if pixel is None else f", pixel {pixel + 1:,}")

    raw = RawSplit(images, None, name, cell=cell)
    if labels:
        raw.labels = np.array([r.label for r in records], np.uint8 if labels[1:] else object)
        raw.notes = (f"labels from column {table.titles(labels)} of {table.file.path}",)
    if labels[1:] and all(names := tuple(table.header[c] for c in labels)):
        raw.classes = names
    return raw


def _header_and_examples(
    rows: list[Row], first: int, column: int, header: bool | None
) -> tuple[list[str], list[Row]]:
    """`first`: the first row with an image. Above it may be titles, a header or faulty rows."""
    width = max(statistics.mode(len(cells) for _, cells in rows[first:]), column + 1)
    seen: dict[int, set[str]] = defaultdict(set)
    for _, cells in rows[first:]:
        for at in filter(cells.__getitem__, range(len(cells))):
            seen[at].add(cells[at])

    def is_example(cells: Iterable[str]) -> bool:
        return any(cell in seen.get(at, ()) for at, cell in enumerate(cells))

    known = (_LABEL_NAMES | INDEX_NAMES) - {""}
    named = [
        at
        for at, (_, cells) in enumerate(rows[:first])
        if len(cells) >= width - 1 and known.intersection(map(bare_name, cells))
    ]
    while not named and first and is_example(rows[first - 1][1]):
        first -= 1
    above = named[-1] if named else first - 1
    names = rows[above][1] if above >= 0 else []
    # A title fills only the first column.
    has_header = any(_padded(names, width)[at] for at in sorted(seen)[1:] or seen if at < width)
    if header is not None and header != has_header:
        above += 1 if header else -1
        has_header, names = header, rows[above][1]
    if not has_header:
        names = []
    elif len(names) == width - 1 and width - 1 in seen:  # R leaves its row names nameless.
        names = ["", *names]
    return _padded(names, width), rows[above + 1 :]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _split_in(cell: str) -> str | None:
    return _KAGGLE_SPLITS.get(bare_name(cell)) or split_of(cell)


def read_packed(file: File, split: str, may_lack_labels: bool) -> Splits | None:
    """Reads the file if a cell holds all of an image's pixels. A column may overrule `split`."""
    if not any(_PACKED_ROW.search(text) for _, text in _csv.first_lines(file)[-3:]):
        return None
    for table in readings(file, re.compile(_FOUR_NUMBERS).match):
        others = (cell for row in table.sample for c, cell in enumerate(row) if c != table.column)
        # Decimal commas would cut such a table's rows into several runs of numbers.
        is_alone = not any(" " in cell and all(map(is_number, cell.split())) for cell in others)
        count = statistics.mode(len(cell.split()) for cell in table.cells(table.column))
        if is_alone and count >= max(4, len(table.header)):
            break
    else:
        return None
    labels = table.label_columns([], may_lack=may_lack_labels)
    values: dict[str, bytearray] = defaultdict(bytearray)
    records: dict[str, list[Record]] = defaultdict(list)
    for number, record in enumerate(table.records(labels), 1):
        place, text = record.place, record.image
        file.options.check_bytes(4 * count * number, f"{place}: as float32, the pixels so far take")
        try:
            pixels = np.loadtxt([text], np.float32, comments=None, ndmin=1) if text else np.empty(0)
        except ValueError:
            odd = next((word for word in text.split() if not is_number(word)), text)
            raise DataError(f"{place}: the pixel {quoted(odd)} is not a number.") from None
        if len(pixels) != count:
            raise DataError(f"{place}: has {len(pixels):,} pixels, but the other rows {count:,}.")
        values[record.split or split] += pixels.data
        records[record.split or split].append(record._replace(image=""))
    images = {key: np.frombuffer(own, np.float32).reshape(-1, count) for key, own in values.items()}
    return {key: as_split(records[key], images[key], labels, str(file)) for key in records}
