"""Images beside tables of their names and labels.

A name is looked up among the source's own files and never opened as a path.
"""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict

import numpy as np

from purenet.data._dataset import RawSplit, Splits
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data.readers._csv import LABEL_NAMES, bare_name, first_lines, is_number
from purenet.data.readers._files import IMAGE_SUFFIXES, File
from purenet.data.readers._image_folder import label_files, read_image_folder, with_labels
from purenet.data.readers._names import name_of, split_of, two_readings, warn_of_skipped
from purenet.data.readers._records import Record, RecordTable, as_split, readings

_NAME_COLUMN = re.compile(r"(.*(id|idx|name|path|file|image|img|picture|photo)s?|id.*|img.*|im)")


class ImageIndex:
    """A source's image files, by the end of their paths, with or without the extension."""

    def __init__(self, files: list[File], source: str) -> None:
        self.files, self.source = files, source
        self._top = os.path.basename(os.path.abspath(source))
        self._deepest = max((len(file.parts) for file in files), default=0) + 1
        self._by_depth: dict[int, dict[str, list[File]]] = {}

    def named(self, name: str, folder: tuple[str, ...]) -> list[File]:
        """Returns the files that a table in `folder` could mean."""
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


def find_tables(others: list[File], images: ImageIndex, options: Options) -> list[RecordTable]:
    """Returns those of `others` that name the images."""
    if options.without_labels or not images.files:
        return []
    texts = (file for file in others if file.suffix in (".csv", ".tsv", ".txt"))
    return [table for file in texts if (table := _as_table(file, images))]


def read_images(
    images: ImageIndex, tables: list[RecordTable], others: list[File], options: Options
) -> Splits:
    """Classes come from `.cls` files or folders where there are any, and else from `tables`."""
    if not tables and not options.without_labels and (labels := label_files(others)):
        return _read_with_label_files(images, labels, others, options)
    by_folders, doubt = {}, None
    try:
        by_folders = read_image_folder(images.files, images.source, options)
    except DataError as error:
        if error.option != "classes":
            raise
        doubt = error
    classes = {
        file: label
        for raw in by_folders.values()
        if raw.labels is not None and not options.label
        for file, label in zip(raw.images, raw.labels, strict=True)
    }
    folder_split = {file: split for split, raw in by_folders.items() for file in raw.images}
    if len(by_folders) < 2:  # The folders name no splits.
        folder_split = {}
    tables = [table for table in tables if not _is_notes(table, images, classes, folder_split)]
    splits = _read_tables(tables, images, folder_split)
    if all(raw.labels is None for raw in splits.values()):  # Mere lists of names.
        if doubt:
            raise doubt
        splits, tables = by_folders, []
        for file in others:
            if file.kind == "table" and not classes and not options.without_labels:
                _check_holds_no_labels(file, images)
    else:
        named = {file for raw in splits.values() for file in raw.images}
        for split, raw in by_folders.items():
            rest = [at for at, file in enumerate(raw.images) if file not in named]
            if rest and split not in splits and (folder_split or classes):
                own = None if raw.labels is None else raw.labels[rest]
                splits[split] = RawSplit(
                    images=raw.images[rest], labels=own, name=raw.name, has_folders=True
                )
            elif rest and raw.images[rest[0]] in classes and folder_split:
                raise two_readings(raw.images[rest[0]], tables[0].file)
    read = {*(file for raw in splits.values() for file in raw.images), *(t.file for t in tables)}
    warn_of_skipped([f for f in others if f not in read], "not named as pictures")
    where = "that no table names" if tables else "outside the folders of the splits and classes"
    warn_of_skipped([file for file in images.files if file not in read], where)
    return splits


def _read_with_label_files(
    images: ImageIndex, labels: dict[tuple[str, ...], File], others: list[File], options: Options
) -> Splits:
    """Folders and archives only give the splits."""
    splits = read_image_folder(images.files, images.source, options, has_classes=False)
    read = {file for raw in splits.values() for file in raw.images}
    warn_of_skipped([file for file in others if file.suffix != ".cls"], "not named as pictures")
    warn_of_skipped([file for file in images.files if file not in read], "outside the splits")
    splits = {split: with_labels(raw, labels) for split, raw in splits.items()}
    if all(raw.labels is None for raw in splits.values()):
        raise DataError(
            f"{next(iter(labels.values()))}: no image beside it has its name. Name each label "
            'file after its image, or leave them out with `ignore="*.cls"`.'
        )
    return splits


def _check_holds_no_labels(file: File, images: ImageIndex) -> None:
    """Images must not come without labels just because their table is damaged or does not fit."""
    titles = [re.split(r"[,;\t|]", text) for _, text in first_lines(file)[:1]]
    is_titled = any(bare_name(title) in LABEL_NAMES for row in titles for title in row)
    if is_titled or file.options.label or name_of(file.parts[-1]).contents == "labels":
        raise DataError(
            f"{file}: has no rows with a label and the name of a picture, such as "
            f'{quoted(images.files[0].parts[-1])}. `label="none"` loads the pictures alone.'
        )


def _as_table(file: File, images: ImageIndex) -> RecordTable | None:
    """Returns the likeliest way to read `file` as a table that names the images, if any."""
    inputs = file.options.inputs

    def is_image(cell: str) -> bool:
        return _has_suffix(cell) or bool(images.named(cell, file.folder))

    def rank(table: RecordTable) -> tuple[int, ...]:
        names, title = set(table.cells(table.column)), bare_name(table.header[table.column])
        found = [name for name in names if images.named(name, file.folder)]
        is_titled = bool(_NAME_COLUMN.fullmatch(title))
        # Epochs and class numbers are not names, though there is a 1.png.
        is_name = is_titled or not title or not all(map(is_number, found)) or inputs
        is_enough = 2 * sum(map(is_image, names)) >= min(len(table.sample), len(images.files))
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
        found = list(readings(file, is_image))
    ranks = {t: rank(t) for t in found if not inputs or t.column in t.named(inputs)}
    if not (best := max(ranks, key=ranks.__getitem__, default=None)) or not ranks[best][0]:
        return None
    for other in ranks:
        if other.delimiter == best.delimiter and other is not best and ranks[other] == ranks[best]:
            best.rival = other.column
    return best


def _is_notes(
    table: RecordTable, images: ImageIndex, classes: dict[File, str], folder_split: dict[File, str]
) -> bool:
    """Whether folders give its images their classes, and it does not contradict them."""
    named = (images.named(name, table.file.folder) for name in table.cells(table.column))
    if not classes or not all(file in classes for files in named for file in files):
        return False
    if not table.named_labels:
        return True
    pairs = set()
    with contextlib.suppress(DataError):
        for record in table.records(table.named_labels[:1]):
            pairs.add((classes.get(_file_of(record, images, folder_split)), record.label))
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise DataError(
            f"{table.file}: its labels differ from the pictures' folders. Take them with "
            f'`label="{table.header[table.named_labels[0]]}"`, or the folders\' with '
            f'`ignore="{table.file.path}"`.'
        )
    return True


def _read_tables(
    tables: list[RecordTable], images: ImageIndex, folder_split: dict[File, str]
) -> Splits:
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
            file = _file_of(record, images, folder_split)
            split = record.split or own or folder_split.get(file, "train")
            if (giver := givers.setdefault((split, *table.file.folder), table)) is not table:
                raise two_readings(giver.file, table.file)
            if (first := first_rows.setdefault(file, record)) is not record:
                advice = "Leave one of the tables out with `ignore=`."
                if first.table is table:
                    advice = "Give each picture one row."
                problem = f"{quoted(record.image)} is also named in {first.place}"
                raise DataError(f"{record.place}: {problem}. {advice}")
            found[split][file] = record
    splits = {}
    for split, rows in found.items():
        files, records = np.array(list(rows), object), list(rows.values())
        splits[split] = as_split(records, files, labels[records[0].table], images.source)
    return splits


def _file_of(record: Record, images: ImageIndex, folder_split: dict[File, str]) -> File:
    name, table, folder = record.image, record.table, record.table.file.folder
    if table.rival is not None:
        raise DataError(
            f"{table.file}: columns {table.column + 1} and {table.rival + 1} could each name "
            "the pictures. Choose one, by its name or number, with `inputs=`."
        )
    if re.search(r"^([/\\]|[A-Za-z]:[/\\])|(^|[/\\])\.\.([/\\]|$)", name):
        raise DataError(
            f"{record.place}: {quoted(name)} points outside the folder. "
            "Name each picture by its path inside it."
        )
    files = every = images.named(name, folder)
    if len(files) > 1:
        files = [f for f in files if f.parts[: len(folder)] == folder] or files
    if len(files) > 1:  # As train/1.png and test/1.png.
        split = record.split or name_of(table.file).split or "train"
        files = [f for f in files if (folder_split.get(f) or split_of(" ".join(f.folder))) == split]
    if not every:
        raise DataError(f"{record.place}: there is no picture {quoted(name)}.")
    if len(files) != 1:
        raise DataError(
            f"{record.place}: {quoted(name)} could be any of {listed(map(str, every), 3)}. "
            "Give its whole path, or leave the others out with `ignore=`."
        )
    return files[0]


def _has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def _key(parts: tuple[str, ...]) -> str:
    """macOS and Linux spell an accent differently, and an extension's letter case often drifts."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", "/".join(parts)))
    return stem + (suffix.lower() if suffix.lower() in IMAGE_SUFFIXES else suffix)
