"""Tables with a whole image in one cell: the name of its file or, as in FER2013, its pixels."""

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
from purenet.data.readers._csv import (
    LABEL_NAMES,
    Line,
    Row,
    bare_name,
    blocks_of_lines,
    is_number,
    rows_of,
    sample_of,
)
from purenet.data.readers._files import File, opened
from purenet.data.readers._names import split_of
from purenet.data.readers._pixel_table import INDEX_NAMES, columns_named

_SAMPLE_LINES = 200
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
    table: "Table"
    line: int
    image: str
    label: Any  # Text, a row of zeros and ones, or None.
    split: str | None  # Where a column tells.

    @property
    def place(self) -> str:
        return f"{self.table.file}, line {self.line:,}"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Table:
    """One way to read a file as a table with an image, or its name, in each row."""

    file: File
    delimiter: str
    header: list[str]  # Empty names, if it has none.
    column: int  # Of the images, from 0.
    first_line: int
    sample: list[list[str]]  # The first examples.
    rivals: list[int] = dataclasses.field(default_factory=list)  # Columns that are as likely.

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.sample]

    def titles(self, columns: list[int]) -> str:
        return listed(quoted(self.header[c]) if self.header[c] else str(c + 1) for c in columns)

    def named(self, wanted: str) -> list[int]:
        return columns_named(wanted, self.header, self._filled, self._filled)

    @functools.cached_property
    def _filled(self) -> list[int]:
        return [c for c, name in enumerate(self.header) if name or any(self.cells(c))]

    @functools.cached_property
    def _free(self) -> list[int]:
        ignored = {c for wanted in self.file.options.ignore for c in self.named(wanted)}
        return [c for c in self._filled if c != self.column and c not in ignored]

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
        with opened(self.file) as stream:
            for block in blocks_of_lines(stream):
                lines = [line for line in block if line[0] >= self.first_line]
                for line, cells in rows_of(lines, self.delimiter, strict=True):
                    yield self._record(line, cells, labels)

    def _record(self, line: int, cells: list[str], labels: list[int]) -> Record:
        width, place = len(self.header), f"{self.file}, line {line:,}"
        if any(cells[width:]):
            raise DataError(f"{place}: has {len(cells):,} cells, but the other rows {width:,}.")
        cells, split = _padded(cells, width), None
        if (at := self.split_column) is not None and not (split := _split_in(cells[at])):
            raise DataError(
                f"{place}: the split {quoted(cells[at])} is none of train, val and test. "
                f'`ignore="{self.header[at] or at + 1}"` leaves that column out.'
            )
        label: Any = cells[labels[0]] if labels else None
        if labels[1:]:
            label = [_YES_OR_NO.get(cells[c].lower()) for c in labels]
            if None in label:
                odd = quoted(cells[labels[label.index(None)]])
                raise DataError(f"{place}: with a column a class, each is 0 or 1, not {odd}.")
        return Record(self, line, cells[self.column], label, split)


def first_lines(file: File) -> list[Line]:
    with opened(file) as stream:
        return sample_of(next(blocks_of_lines(stream), [])[:_SAMPLE_LINES], _SAMPLE_LINES)


def readings(file: File, is_image: Callable[[str], object]) -> Iterator[Table]:
    """Yields the file as a table, for each separator and column that give a cell with an image."""
    lines = first_lines(file)
    for delimiter in ",\t;| ":
        if delimiter != "," and not any(delimiter in text for _, text in lines[-3:]):
            continue
        try:
            rows = list(rows_of(lines, delimiter, strict=False))
        except ValueError:
            continue
        firsts: dict[int, int] = {}
        for at, (_, cells) in enumerate(rows):
            for column, cell in enumerate(cells[:_MOST_COLUMNS_TRIED]):
                if column not in firsts and is_image(cell):
                    firsts[column] = at
        for column, first in firsts.items():
            header, examples = _header_and_examples(rows, first, column, file.options.header)
            if examples:
                yield Table(
                    file=file,
                    delimiter=delimiter,
                    header=header,
                    column=column,
                    first_line=examples[0][0],
                    sample=[_padded(cells, len(header)) for _, cells in examples],
                )


def as_split(records: list[Record], images: np.ndarray, labels: list[int], name: str) -> RawSplit:
    """`labels`: their columns in the first record's table."""
    table, places = records[0].table, [(record.table.file, record.line) for record in records]
    if odd := next((r for r in records if np.shape(r.label) != np.shape(records[0].label)), None):
        raise DataError(f"{odd.place}: has other columns of labels than {table.file}.")

    def cell(example: int, pixel: int | None) -> str:
        file, line = places[example]
        inside = "" if str(file) == name else f"{file.path}, "
        return f"{inside}line {line:,}" + ("" if pixel is None else f", pixel {pixel + 1:,}")

    names = tuple(table.header[c] for c in labels)
    found = np.array([r.label for r in records], np.uint8 if labels[1:] else object)
    note = f"labels from column {table.titles(labels)} of {table.file.path}"
    return RawSplit(
        images=images,
        labels=found if labels else None,
        name=name,
        classes=names if labels[1:] and all(names) else None,
        notes=(note,) if labels else (),
        cell=cell,
    )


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


def find_packed(file: File) -> Table | None:
    """Returns the file as a table with all of an image's pixels in one cell, if it is one."""
    if not any(_PACKED_ROW.search(text) for _, text in first_lines(file)[-3:]):
        return None
    for table in readings(file, re.compile(_FOUR_NUMBERS).match):
        others = (cell for row in table.sample for c, cell in enumerate(row) if c != table.column)
        # Decimal commas would cut such a table's rows into several runs of numbers.
        is_alone = not any(" " in cell and all(map(is_number, cell.split())) for cell in others)
        if is_alone and _pixel_count(table) >= max(4, len(table.header)):
            return table
    return None


def read_packed(table: Table, split: str, *, may_lack_labels: bool) -> Splits:
    """`split` is that of the rows, unless a column tells."""
    labels, count = table.label_columns([], may_lack=may_lack_labels), _pixel_count(table)
    values: dict[str, bytearray] = defaultdict(bytearray)
    records: dict[str, list[Record]] = defaultdict(list)
    for number, record in enumerate(table.records(labels), 1):
        what = f"{record.place}: as float32, the pixels up to there take"
        table.file.options.check_bytes(4 * count * number, what)
        values[record.split or split] += _pixels(record, count).data
        records[record.split or split].append(record._replace(image=""))
    images = {key: np.frombuffer(own, np.float32).reshape(-1, count) for key, own in values.items()}
    return {key: as_split(records[key], images[key], labels, str(table.file)) for key in records}


def _pixel_count(table: Table) -> int:
    return statistics.mode(len(cell.split()) for cell in table.cells(table.column))


def _pixels(record: Record, count: int) -> np.ndarray:
    pixels = np.empty(0)
    try:
        if record.image:
            pixels = np.loadtxt([record.image], np.float32, comments=None, ndmin=1)
    except ValueError:
        odd = next((word for word in record.image.split() if not is_number(word)), record.image)
        raise DataError(f"{record.place}: the pixel {quoted(odd)} is not a number.") from None
    if len(pixels) != count:
        raise DataError(
            f"{record.place}: has {len(pixels):,} pixels, but the other rows {count:,}."
        )
    return pixels
