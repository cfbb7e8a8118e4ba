"""Pictures beside tables of their names and labels.

A name is looked up among the source's own files and never opened as a path.
"""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict

import numpy as np

from purenet.data._errors import DataError, listed, quoted
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data.readers._files import File
from purenet.data.readers._names import name_of, split_of, two_readings, warn_of_skipped
from purenet.data.readers._picture import SUFFIXES
from purenet.data.readers._picture_folder import read_picture_folder
from purenet.data.readers._shards import label_files, with_labels
from purenet.data.readers._table._layout import LABEL_NAMES, bare_name, is_number
from purenet.data.readers._table._records import Record, Table, as_part, first_lines, readings

_NAME_COLUMN = re.compile(r"(.*(id|idx|name|path|file|image|img|picture|photo)s?|id.*|img.*|im)")


class Pictures:
    """A source's picture files, by the end of their paths, with or without the extension."""

    def __init__(self, files: list[File], source: str) -> None:
        self.files, self.source = files, source
        self._top = os.path.basename(os.path.abspath(source))
        self._deepest = max((len(file.parts) for file in files), default=0) + 1
        self._by_depth: dict[int, dict[str, list[File]]] = {}

    def named(self, name: str, folder: tuple[str, ...]) -> list[File]:
        """Those that a table in `folder` could mean."""
        name = re.sub(r"^([0-9]+)\.0$", r"\1", name)  # As pandas saves ids beside an empty cell.
        parts = tuple(part for part in re.split(r"[/\\]", name) if part not in ("", "."))
        return (self._ending((self._top, *folder, *parts)) or self._ending(parts)) if parts else []

    def _ending(self, parts: tuple[str, ...]) -> list[File]:
        if (depth := len(parts)) > self._deepest:
            return []
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for file in self.files:
                if len(whole := (self._top, *file.parts)) >= depth:
                    for key in {path := _key(whole[-depth:]), os.path.splitext(path)[0]}:
                        index[key].append(file)
        return self._by_depth[depth].get(_key(parts), [])


def find_tables(others: list[File], pictures: Pictures, options: Options) -> list[Table]:
    """Those of `others` that name the pictures."""
    if options.without_labels or not pictures.files:
        return []
    texts = (file for file in others if file.suffix in (".csv", ".tsv", ".txt"))
    return [table for file in texts if (table := _as_table(file, pictures, options))]


def read_pictures(
    pictures: Pictures, tables: list[Table], others: list[File], options: Options
) -> dict[str, Part]:
    """Classes come from `.cls` files or folders where there are any, and else from `tables`."""
    if not tables and not options.without_labels and (labels := label_files(others)):
        return _read_with_label_files(pictures, labels, others, options)
    by_folders, doubt = {}, None
    try:
        by_folders = read_picture_folder(pictures.files, pictures.source, options)
    except DataError as error:
        if error.option != "classes":
            raise
        doubt = error
    classes = {
        file: label
        for part in by_folders.values()
        if part.labels is not None and not options.label
        for file, label in zip(part.images, part.labels, strict=True)
    }
    splits = {
        file: split
        for split, part in by_folders.items()
        if len(by_folders) > 1
        for file in part.images
    }
    tables = [table for table in tables if not _is_notes(table, pictures, classes, splits)]
    parts = _read_tables(tables, pictures, splits)
    if all(part.labels is None for part in parts.values()):  # Mere lists of names.
        if doubt:
            raise doubt
        parts, tables = by_folders, []
        for file in [] if classes or options.without_labels else others:
            if file.suffix in (".csv", ".tsv"):
                _check_holds_no_labels(file, pictures, options)
    else:
        named = {file for part in parts.values() for file in part.images}
        for split, part in by_folders.items():
            rest = [at for at, file in enumerate(part.images) if file not in named]
            if rest and split not in parts and (splits or classes):
                own = None if part.labels is None else part.labels[rest]
                parts[split] = Part(
                    images=part.images[rest], labels=own, name=part.name, has_folders=True
                )
            elif rest and part.images[rest[0]] in classes and splits:
                raise two_readings(part.images[rest[0]], tables[0].file)
    read = {*(file for part in parts.values() for file in part.images), *(t.file for t in tables)}
    warn_of_skipped([f for f in others if f not in read], "not named as pictures")
    where = "that no table names" if tables else "outside the folders of the splits and classes"
    warn_of_skipped([file for file in pictures.files if file not in read], where)
    return parts


def _read_with_label_files(
    pictures: Pictures, labels: dict[tuple[str, ...], File], others: list[File], options: Options
) -> dict[str, Part]:
    """Folders and archives only give the splits."""
    parts = read_picture_folder(pictures.files, pictures.source, options, has_classes=False)
    read = {file for part in parts.values() for file in part.images}
    warn_of_skipped([file for file in others if file.suffix != ".cls"], "not named as pictures")
    warn_of_skipped([file for file in pictures.files if file not in read], "outside the splits")
    parts = {split: with_labels(part, labels, options) for split, part in parts.items()}
    if all(part.labels is None for part in parts.values()):
        raise DataError(
            f"{next(iter(labels.values()))}: no image beside it has its name. Name each label "
            'file after its image, or leave them out with `ignore="*.cls"`.'
        )
    return parts


def _check_holds_no_labels(file: File, pictures: Pictures, options: Options) -> None:
    """Pictures must not come without labels just because their table is damaged or does not fit."""
    titles = [re.split(r"[,;\t|]", text) for _, text in first_lines(file, options)[:1]]
    is_titled = any(bare_name(title) in LABEL_NAMES for row in titles for title in row)
    if is_titled or options.label or name_of(file.parts[-1]).contents == "labels":
        raise DataError(
            f"{file}: has no rows with a label and the name of a picture, such as "
            f'{quoted(pictures.files[0].parts[-1])}. `label="none"` loads the pictures alone.'
        )


def _as_table(file: File, pictures: Pictures, options: Options) -> Table | None:
    def is_picture(cell: str) -> bool:
        return _has_suffix(cell) or bool(pictures.named(cell, file.parts[:-1]))

    def rank(table: Table) -> tuple[int, ...]:
        names, title = set(table.cells(table.column)), bare_name(table.header[table.column])
        found = [name for name in names if pictures.named(name, file.parts[:-1])]
        is_titled = bool(_NAME_COLUMN.fullmatch(title))
        # Epochs and class numbers are not names, though there is a 1.png.
        is_name = is_titled or not title or not all(map(is_number, found)) or options.inputs
        is_enough = 2 * sum(map(is_picture, names)) >= min(len(table.sample), len(pictures.files))
        return (
            bool(is_name and is_enough),
            bool(found),
            any(map(_has_suffix, names)),
            is_titled,
            len(found),
            len(table.header) > 1,
        )

    found = []
    with contextlib.suppress(DataError):
        found = list(readings(file, is_picture, options))
    ranks = {t: rank(t) for t in found if not options.inputs or t.column in t.named(options.inputs)}
    if not (best := max(ranks, key=ranks.__getitem__, default=None)) or not ranks[best][0]:
        return None
    for other in ranks:
        if other.delimiter == best.delimiter and other is not best and ranks[other] == ranks[best]:
            best.rivals.append(other.column)
    return best


def _is_notes(
    table: Table, pictures: Pictures, classes: dict[File, str], splits: dict[File, str]
) -> bool:
    """Whether folders give its pictures their classes, and it does not contradict them."""
    named = (pictures.named(name, table.file.parts[:-1]) for name in table.cells(table.column))
    if not classes or not all(file in classes for files in named for file in files):
        return False
    pairs = set()
    with contextlib.suppress(DataError):
        for record in table.records(table.named_labels[:1]) if table.named_labels else ():
            pairs.add((classes.get(_file_of(record, pictures, splits)), record.label))
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise DataError(
            f"{table.file}: its labels differ from the pictures' folders. Take them with "
            f'`label="{table.header[table.named_labels[0]]}"`, or the folders\' with '
            f'`ignore="{"/".join(table.file.parts)}"`.'
        )
    return True


def _read_tables(
    tables: list[Table], pictures: Pictures, splits: dict[File, str]
) -> dict[str, Part]:
    found: dict[str, dict[File, Record]] = defaultdict(dict)
    first_rows: dict[File, Record] = {}
    givers: dict[tuple[str, ...], Table] = {}
    labels: dict[Table, list[int]] = {}
    trained: list[str] = []
    for table in sorted(tables, key=lambda table: name_of(table.file).split not in (None, "train")):
        own = name_of(table.file).split
        labels[table] = table.label_columns(trained, may_lack=own == "test")
        trained = trained or [table.header[column] for column in labels[table]]
        for record in table.records(labels[table]):
            file = _file_of(record, pictures, splits)
            split = record.split or own or splits.get(file, "train")
            if (giver := givers.setdefault((split, *table.file.parts[:-1]), table)) is not table:
                raise two_readings(giver.file, table.file)
            if (first := first_rows.setdefault(file, record)) is not record:
                raise DataError(
                    f"{record.place}: {quoted(record.picture)} is also named in {first.place}. "
                    + (
                        "Give each picture one row."
                        if first.table is table
                        else "Leave one of the tables out with `ignore=`."
                    )
                )
            found[split][file] = record
    parts = {}
    for split, rows in found.items():
        files, records = np.array(list(rows), object), list(rows.values())
        parts[split] = as_part(records, files, labels[records[0].table], pictures.source)
    return parts


def _file_of(record: Record, pictures: Pictures, splits: dict[File, str]) -> File:
    name, table = record.picture, record.table
    if table.rivals:
        raise DataError(
            f"{table.file}: columns {table.column + 1} and {table.rivals[0] + 1} could each name "
            "the pictures. Choose one, by its name or number, with `inputs=`."
        )
    if re.search(r"^([/\\]|[A-Za-z]:[/\\])|(^|[/\\])\.\.([/\\]|$)", name):
        raise DataError(
            f"{record.place}: {quoted(name)} points outside the folder. "
            "Name each picture by its path inside it."
        )
    files = every = pictures.named(name, table.file.parts[:-1])
    if len(files) > 1:
        files = [
            f for f in files if f.parts[: len(table.file.parts) - 1] == table.file.parts[:-1]
        ] or files
    if len(files) > 1:  # As train/1.png and test/1.png.
        split = record.split or name_of(table.file).split or "train"
        files = [f for f in files if (splits.get(f) or split_of(" ".join(f.parts[:-1]))) == split]
    if not every:
        raise DataError(f"{record.place}: there is no picture {quoted(name)}.")
    if len(files) != 1:
        raise DataError(
            f"{record.place}: {quoted(name)} could be any of {listed(map(str, every), 3)}. "
            "Give its whole path, or leave the others out with `ignore=`."
        )
    return files[0]


def _has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def _key(parts: tuple[str, ...]) -> str:
    """macOS and Linux spell an accent differently, and an extension's letter case often drifts."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", "/".join(parts)))
    return stem + (suffix.lower() if suffix.lower() in SUFFIXES else suffix)
