"""Tables with a whole image in one cell: the name of its file or, as in FER2013, its pixels.

A name in a table is looked up among the source's own files, and never opened as a path.
"""

import contextlib
import dataclasses
import functools
import os
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from purenet.data._dataset import RawSplit, Splits
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data.readers import _csv
from purenet.data.readers._csv import INDEX_NAMES, LABEL_NAMES, Row, Table, bare_name, is_number
from purenet.data.readers._files import IMAGE_SUFFIXES, File, Parts
from purenet.data.readers._names import name_of, split_of, two_readings

TEXTS = (".csv", ".tsv", ".txt")
_MOST_COLUMNS_TRIED = 64
_FEWEST_PIXELS = 64  # Of a table that counts as data before it is read.
_NAME_COLUMN = re.compile(r"(.*(id|idx|name|path|file|image|img|picture|photo)s?|id.*|img.*|im)")
_LABEL_NAMES = {*LABEL_NAMES, "emotion"}
_SPLIT_COLUMNS_IF_FIT = ("set", "subset", "dataset", "partition", "phase", "")
_KAGGLE_SPLITS = {"publictest": "validation", "privatetest": "test"}
_BITS: dict[object, int] = {0: 0, 1: 1, "false": 0, "true": 1}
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
        return [c for c in self.filled if c != self.column and c not in self.ignored]

    @functools.cached_property
    def split_column(self) -> int | None:
        for c in self._free:
            name = bare_name(self.header[c])
            fits = name in _SPLIT_COLUMNS_IF_FIT and (name or self._free[1:])
            if name in _csv.SPLIT_COLUMNS or (fits and all(map(_split_in, self.cells(c)))):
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
            # A column for each class, if three quarters of each one's cells are 0 or 1.
            faults = (sum(_bit(cell) is None for cell in self.cells(c)) for c in free)
            if 4 * max(faults, default=0) <= len(self.sample):  # `records` tells a fault's line.
                return free
        reason = f", as no single one is {wanted!r}" if wanted else ""
        raise DataError(
            f"{self.file}: cannot tell which column holds the labels{reason}. Name one of "
            f"{self.titles(self._free)} with `label=`, or leave the file out with `ignore=`."
        )

    def records(self, labels: list[int]) -> Iterator[Record]:
        width, at = len(self.header), self.split_column
        for line, cells in self.rows():
            place, cells, split = f"{self.file}, line {line:,}", _padded(cells, width), None
            if any(cells[width:]):
                raise DataError(f"{place}: has {len(cells):,} cells, but the other rows {width:,}.")
            if at is not None and not (split := _split_in(cells[at])):
                raise DataError(
                    f"{place}: the split {quoted(cells[at])} is none of train, val and test. "
                    f'`ignore="{self.header[at] or at + 1}"` leaves that column out.'
                )
            label: Any = cells[labels[0]] if labels else None
            if labels[1:] and None in (label := [_bit(cells[c]) for c in labels]):
                raise DataError(
                    f"{place}: with a column a class, each is 0 or 1, not "
                    f"{quoted(cells[labels[label.index(None)]])}. `label=` names other columns."
                )
            yield Record(self, line, cells[self.column], label, split)


def _readings(file: File, is_image: Callable[[str], object]) -> Iterator[RecordTable]:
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


def _as_split(records: list[Record], images: np.ndarray, labels: list[int], name: str) -> RawSplit:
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
    if all(names := tuple(table.header[c] for c in labels)):
        raw.label_columns, raw.classes = names, names if labels[1:] else None
    return raw


def _header_and_examples(
    rows: list[Row], first: int, column: int, header: bool | None
) -> tuple[list[str], list[Row]]:
    """`first`: the first row with an image. Above it may be titles, a header or faulty rows."""
    width = max(statistics.mode(len(cells) for _, cells in rows[first:]), column + 1)
    seen = {(at, cell) for _, cells in rows[first:] for at, cell in enumerate(cells) if cell}
    filled = sorted({at for at, _ in seen})
    known = (_LABEL_NAMES | INDEX_NAMES) - {""}
    named = [
        at
        for at, (_, cells) in enumerate(rows[:first])
        if len(cells) >= width - 1 and known.intersection(map(bare_name, cells))
    ]
    while not named and first and seen.intersection(enumerate(rows[first - 1][1])):
        first -= 1
    above = named[-1] if named else first - 1
    names = rows[above][1] if above >= 0 else []
    # A title fills only the first column.
    has_header = any(_padded(names, width)[at] for at in filled[1:] or filled if at < width)
    if header is not None and header != has_header:
        above += 1 if header else -1
        has_header, names = header, rows[above][1]
    if not has_header:
        names = []
    elif len(names) == width - 1 and width - 1 in filled:  # R leaves its row names nameless.
        names = ["", *names]
    return _padded(names, width), rows[above + 1 :]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _bit(cell: str) -> int | None:
    """Reads a class's column: 0 or 1 in any spelling, or else None."""
    value = float(cell.replace(",", ".")) if is_number(cell) else cell.lower()
    return _BITS.get(value)


def _split_in(cell: str) -> str | None:
    return _KAGGLE_SPLITS.get(bare_name(cell)) or split_of(cell)


def has_long_packed_rows(file: File) -> bool:
    """Whether rows hold equally many numbers in one cell, and too many for a box or a note."""
    texts = [text for _, text in _csv.first_lines(file)[1:][-3:]]  # The first may be a header.
    counts = {len(text.split()) for text in texts}
    are_long_and_equal = len(counts) == 1 and min(counts) >= _FEWEST_PIXELS
    return are_long_and_equal and all(map(_PACKED_ROW.search, texts))


def read_packed(file: File, split: str, may_lack_labels: bool) -> Splits | None:
    """Reads the file if a cell holds all of an image's pixels. A column may overrule `split`."""
    if not any(_PACKED_ROW.search(text) for _, text in _csv.first_lines(file)[-3:]):
        return None
    for table in _readings(file, re.compile(_FOUR_NUMBERS).match):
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
    return {key: _as_split(records[key], images[key], labels, str(file)) for key in records}


class ImageIndex:
    """A source's image files, by the end of their paths, with or without the extension."""

    def __init__(self, files: list[File], source: str) -> None:
        self.files, self.source = files, source
        self.splits: dict[File, str] = {}  # Where the folders name splits.
        self._top = os.path.basename(os.path.abspath(source))
        self._deepest = max((len(file.parts) for file in files), default=0) + 1
        self._by_depth: dict[int, dict[str, list[File]]] = {}

    def named(self, name: str, folder: Parts) -> list[File]:
        """Returns the files that a table in `folder` could mean."""
        name = re.sub(r"^([0-9]+)\.0$", r"\1", name)  # As pandas saves ids beside an empty cell.
        parts = tuple(part for part in re.split(r"[/\\]", name) if part not in ("", "."))
        return (self._ending((self._top, *folder, *parts)) or self._ending(parts)) if parts else []

    def file_of(self, record: Record) -> File:
        name, table, folder = record.image, record.table, record.table.file.folder
        if table.rival is not None:
            raise DataError(
                f"{table.file}: columns {table.column + 1} and {table.rival + 1} could each name "
                "the pictures. Choose one, by its name or number, with `inputs=`."
            )
        if re.search(r"^([/\\]|[A-Za-z]:[/\\])|(^|[/\\])\.\.([/\\]|$)", name):
            advice = "Name each picture by its path inside it"
            raise DataError(f"{record.place}: {quoted(name)} points outside the folder. {advice}.")
        if not (every := self.named(name, folder)):
            raise DataError(f"{record.place}: there is no picture {quoted(name)}.")
        files = [f for f in every if f.parts[: len(folder)] == folder] or every
        if files[1:]:  # As train/1.png and test/1.png.
            own = record.split or name_of(table.file).split or "train"
            files = [f for f in files if self.splits.get(f, split_of(" ".join(f.folder))) == own]
        if len(files) != 1:
            raise DataError(
                f"{record.place}: {quoted(name)} could be any of {listed(map(str, every), 3)}. "
                "Give its whole path, or leave the others out with `ignore=`."
            )
        return files[0]

    def _ending(self, parts: Parts) -> list[File]:
        if (depth := len(parts)) > self._deepest:  # Each new depth costs a pass over the files.
            return []
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for file in self.files:
                if len(whole := (self._top, *file.parts)) >= depth:
                    for key in {path := _key(whole[-depth:]), os.path.splitext(path)[0]}:
                        index[key].append(file)
        return self._by_depth[depth].get(_key(parts), [])


def find_tables(images: list[File], others: list[File], options: Options) -> list[RecordTable]:
    """Returns those of `others` that name the images."""
    index = ImageIndex(images, options.source)
    texts = [f for f in others if images and f.suffix in TEXTS and not options.without_labels]
    return [table for file in texts if (table := _as_table(file, index))]


def _as_table(file: File, images: ImageIndex) -> RecordTable | None:
    """Returns the likeliest way to read `file` as a table that names the images, if any."""

    def rank(table: RecordTable) -> tuple[int, ...]:
        names, title = set(table.cells(table.column)), bare_name(table.header[table.column])
        found = [name for name in names if images.named(name, file.folder)]
        suffixed = set(filter(_has_suffix, names))
        is_titled = bool(_NAME_COLUMN.fullmatch(title))
        # Epochs and class numbers are not names, though there is a 1.png.
        is_name = is_titled or not title or not all(map(is_number, found)) or bool(inputs)
        is_enough = 2 * len(suffixed.union(found)) >= min(len(table.sample), len(images.files))
        signs = bool(found), bool(suffixed), is_titled, len(found), len(table.header) > 1
        return is_name and is_enough, *signs

    inputs, tables = file.options.inputs, []
    with contextlib.suppress(DataError):
        tables = list(_readings(file, lambda c: _has_suffix(c) or images.named(c, file.folder)))
    ranks = {t: rank(t) for t in tables if not inputs or t.column in t.named(inputs)}
    if not (best := max(ranks, key=ranks.__getitem__, default=None)) or not ranks[best][0]:
        return None
    equals = [t for t in ranks if (t.delimiter, ranks[t]) == (best.delimiter, ranks[best])]
    best.rival = equals[1].column if equals[1:] else None
    return best


def _has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_notes(table: RecordTable, images: ImageIndex, classes: dict[File, str]) -> bool:
    """Whether folders give its images their classes, and it does not contradict them."""
    named = (images.named(name, table.file.folder) for name in table.cells(table.column))
    if not classes or not all(file in classes for files in named for file in files):
        return False
    pairs = set()  # Of an image's folder and its label.
    columns = table.named_labels[:1]
    with contextlib.suppress(DataError):
        columns = columns or table.label_columns([], may_lack=False)
        for record in table.records(columns[:1]):
            pairs.add((classes.get(images.file_of(record)), record.label))
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs}
    # Any column may label one folder, as `images` beside `extra`. Across folders it may be a note.
    if (table.named_labels or len(folders) == 1) and min(len(folders), len(labels)) < len(pairs):
        label = ",".join(table.header[c] or str(c + 1) for c in columns)
        raise DataError(
            f"{table.file}: its labels differ from the pictures' folders. Take them with "
            f'`label="{label}"`, or the folders\' with `ignore="{table.file.path}"`.'
        )
    return True


def read_tables(tables: list[RecordTable], images: ImageIndex) -> Splits:
    found: dict[str, dict[File, Record]] = defaultdict(dict)
    first_rows: dict[File, Record] = {}
    givers: dict[tuple[str, ...], RecordTable] = {}
    labels: dict[RecordTable, list[int]] = {}
    trained: list[str] = []
    for table in sorted(tables, key=lambda table: name_of(table.file).split not in (None, "train")):
        own = name_of(table.file).split
        labels[table] = table.label_columns(trained, may_lack=own == "test")
        trained = trained or [table.header[column] for column in labels[table]]
        for record in table.records(labels[table]):
            file = images.file_of(record)
            split = record.split or own or images.splits.get(file, "train")
            if (giver := givers.setdefault((split, *table.file.folder), table)) is not table:
                raise two_readings(giver.file, table.file)
            if (first := first_rows.setdefault(file, record)) is not record:
                advice = "Leave one of the tables out with `ignore=`."
                advice = "Give each picture one row." if first.table is table else advice
                problem = f"{quoted(record.image)} is also named in {first.place}"
                raise DataError(f"{record.place}: {problem}. {advice}")
            found[split][file] = record
    splits = {}
    for split, rows in found.items():
        files, records = np.array(list(rows), object), list(rows.values())
        splits[split] = _as_split(records, files, labels[records[0].table], images.source)
    return splits


def _key(parts: Parts) -> str:
    """macOS and Linux spell an accent differently, and an extension's letter case often drifts."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", "/".join(parts)))
    return stem + (suffix.lower() if suffix.lower() in IMAGE_SUFFIXES else suffix)
