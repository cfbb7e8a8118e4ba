"""Sets of image files, whose labels come from their folders, from tables or from `.cls` files.

A set may be cut into numbered archives (shards). A name in a table is looked up among the source's
own files, and never opened as a path.
"""

import contextlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._labels import natural_key
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data.readers import _names
from purenet.data.readers._csv import LABEL_NAMES, bare_name, first_lines, is_number
from purenet.data.readers._files import IMAGE_SUFFIXES, File, opened
from purenet.data.readers._names import is_role, name_of, pairing_words, split_of, two_readings
from purenet.data.readers._records import Record, RecordTable, as_split, readings

Parts = tuple[str, ...]
Labels = dict[Parts, File]  # The `.cls` files, by their paths without the extension.
_LONGEST_LABEL = 1024
_NAME_COLUMN = re.compile(r"(.*(id|idx|name|path|file|image|img|picture|photo)s?|id.*|img.*|im)")
# Each image's folders, outermost first. Wrappers and splits are taken off until a class is left.
Folders = dict[File, Parts]
_ARCHIVE = re.compile(r"(?i)(.*)\.(?:zip|tar|tgz)(?:\.gz)?")
_NUMBER = re.compile(r"(?i)[0-9]+(?:[-_ ]?of[-_ ]?[0-9]+)?")
_SHARD = re.compile(
    r"(?i)(?<![a-z])(?:shard|part|chunk|batch|vol|volume)"
    r"(?:[\W_]*(?=[0-9])|[\W_]+[a-z]$|(?-i:[A-Z])$)"
)
_UNPACKED = re.compile(r"(?i)(?:shard|chunk)[\W_]*[0-9]+$")  # The folder of an unpacked one.
_CLASS = re.compile(r"(?i)n[0-9]{8}|(?:class|label|digit)[\W_]*[0-9]+")  # The first is ImageNet's.


class _ImageIndex:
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
        if (depth := len(parts)) > self._deepest:
            return []
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for file in self.files:
                if len(whole := (self._top, *file.parts)) >= depth:
                    for key in {path := _key(whole[-depth:]), os.path.splitext(path)[0]}:
                        index[key].append(file)
        return self._by_depth[depth].get(_key(parts), [])


def find_tables(images: list[File], others: list[File], source: str) -> list[RecordTable]:
    """Returns those of `others` that name the images."""
    index = _ImageIndex(images, source)
    texts = [file for file in others if images and file.suffix in (".csv", ".tsv", ".txt")]
    return [table for file in texts if (table := _as_table(file, index))]


def _as_table(file: File, images: _ImageIndex) -> RecordTable | None:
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
        tables = list(readings(file, lambda c: _has_suffix(c) or images.named(c, file.folder)))
    ranks = {t: rank(t) for t in tables if not inputs or t.column in t.named(inputs)}
    if not (best := max(ranks, key=ranks.__getitem__, default=None)) or not ranks[best][0]:
        return None
    equals = [t for t in ranks if (t.delimiter, ranks[t]) == (best.delimiter, ranks[best])]
    best.rival = equals[1].column if equals[1:] else None
    return best


def _has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def read_images(
    files: list[File], others: list[File], source: str, options: Options, tables: list[RecordTable]
) -> Found:
    """Classes come from folders or `.cls` files where there are any, and else from `tables`."""
    labels = {_without_suffix(file): file for file in others if file.suffix == ".cls"}
    labels = {} if tables or options.without_labels else labels
    splits, doubt = {}, None
    try:
        splits = _read_folders(files, source, options, has_classes=not labels)
    except DataError as error:
        if error.option != "classes":
            raise
        doubt = error  # A table may settle it.
    images = _ImageIndex(files, source)
    classes: dict[File, str] = {}
    if len(splits) > 1:
        images.splits = {file: split for split, raw in splits.items() for file in raw.images}
    for raw in splits.values():
        if raw.labels is not None and not options.label:
            classes.update(zip(raw.images, raw.labels, strict=True))
    tables = [table for table in tables if not _is_notes(table, images, classes)]
    by_table = _read_tables(tables, images)
    if any(raw.labels is not None for raw in by_table.values()):
        named = {file for raw in by_table.values() for file in raw.images}
        for split, raw in splits.items():
            rest = [at for at, file in enumerate(raw.images) if file not in named]
            if rest and split not in by_table and (images.splits or classes):
                own = None if raw.labels is None else raw.labels[rest]
                by_table[split] = RawSplit(raw.images[rest], own, raw.name, has_folders=True)
            elif rest and raw.images[rest[0]] in classes and images.splits:
                raise two_readings(raw.images[rest[0]], tables[0].file)
        splits = by_table
    elif doubt:
        raise doubt
    elif labels:
        splits = {split: _with_labels(raw, labels) for split, raw in splits.items()}
        if all(raw.labels is None for raw in splits.values()):
            raise DataError(
                f"{next(iter(labels.values()))}: no image beside it has its name. Name each label "
                'file after its image, or leave them out with `ignore="*.cls"`.'
            )
    else:
        tables = []  # Mere lists of names.
        for file in others:
            if file.kind == "table" and not classes and not options.without_labels:
                _check_holds_no_labels(file, files[0])
    read = {file for raw in splits.values() for file in raw.images}
    read |= {*labels.values(), *(table.file for table in tables)}
    unread = [file for file in files if file not in read]
    if not tables:
        _check_no_examples_are_lost(unread, splits, labels)
    _names.warn_of_skipped([file for file in others if file not in read], "not named as pictures")
    where = "that no table names" if tables else "outside the folders of the splits and classes"
    _names.warn_of_skipped(unread, where)
    return splits, f"pictures in {source}"


def _check_no_examples_are_lost(unread: list[File], splits: Splits, labels: Labels) -> None:
    """Refuses images beside the splits that have a label, or that are too many for previews."""
    classes = {name for raw in splits.values() if raw.labels is not None for name in raw.labels}
    folders = [raw.images[0].folder for raw in splits.values()]
    lost = [file for file in unread if classes.intersection(file.folder) or _label_of(file, labels)]
    loose = [file for file in unread if all(f[: len(file.folder)] == file.folder for f in folders)]
    if len(splits) > 1 and len(loose) > min(len(raw.images) for raw in splits.values()):
        lost += [file for file in loose if not file.options.classes]
    if lost:
        outer = [n for n, part in enumerate(lost[0].folder) if all(part not in f for f in folders)]
        path = "/".join(lost[0].parts[: outer[0] + 1]) if outer else lost[0].path
        raise DataError(
            f"{listed(map(str, lost), 3)}: could be examples, but lie in no split's folder. Move "
            f'them into one, or leave them out, as in `ignore="{path}"`.'
        )


def _check_holds_no_labels(file: File, image: File) -> None:
    """Images must not come without labels just because their table is damaged or does not fit."""
    titles = [title for _, text in first_lines(file)[:1] for title in re.split(r"[,;\t|]", text)]
    is_titled = LABEL_NAMES.intersection(map(bare_name, titles))
    if is_titled or file.options.label or name_of(file.parts[-1]).contents == "labels":
        raise DataError(
            f"{file}: has no rows with a label and the name of a picture, such as "
            f'{quoted(image.parts[-1])}. `label="none"` loads the pictures alone.'
        )


def _is_notes(table: RecordTable, images: _ImageIndex, classes: dict[File, str]) -> bool:
    """Whether folders give its images their classes, and it does not contradict them."""
    named = (images.named(name, table.file.folder) for name in table.cells(table.column))
    if not classes or not all(file in classes for files in named for file in files):
        return False
    pairs = set()
    if label := table.named_labels[:1]:
        with contextlib.suppress(DataError):
            for record in table.records(label):
                pairs.add((classes.get(images.file_of(record)), record.label))
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise DataError(
            f"{table.file}: its labels differ from the pictures' folders. Take them with "
            f'`label="{table.header[label[0]]}"`, or the folders\' with '
            f'`ignore="{table.file.path}"`.'
        )
    return True


def _read_tables(tables: list[RecordTable], images: _ImageIndex) -> Splits:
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
        splits[split] = as_split(records, files, labels[records[0].table], images.source)
    return splits


def _key(parts: Parts) -> str:
    """macOS and Linux spell an accent differently, and an extension's letter case often drifts."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", "/".join(parts)))
    return stem + (suffix.lower() if suffix.lower() in IMAGE_SUFFIXES else suffix)


def _label_of(image: File, labels: Labels) -> File | None:
    """WebDataset's own key ends at the first dot, so `7.cls` also serves `7.rgb.png`."""
    short = (*image.folder, image.parts[-1].partition(".")[0])
    return labels.get(_without_suffix(image)) or labels.get(short)


def _without_suffix(file: File) -> Parts:
    return (*file.folder, os.path.splitext(file.parts[-1])[0])


def _with_labels(raw: RawSplit, labels: Labels) -> RawSplit:
    """Gives each image the label in its `.cls` file. A whole split may lack them."""
    if not any(_label_of(image, labels) for image in raw.images):
        return raw
    paths, texts = [], []
    for image in raw.images:
        if not (file := _label_of(image, labels)):
            raise DataError(
                f"{image}: has no .cls file with its label, as the other images have. "
                "Add one, or leave the image out with `ignore=`."
            )
        with opened(file) as stream:
            text = stream.read(_LONGEST_LABEL + 1).decode(file.options.encoding or "utf-8-sig")
        if len((text := text.strip()).splitlines()) > 1 or len(text) >= _LONGEST_LABEL:
            raise DataError(f"{file}: must hold one label, but it holds {quoted(text)}.")
        paths.append(file.path)
        texts.append(text)
    raw.labels, raw.has_folders = np.array(texts, object), False
    raw.notes, raw.cell = ("labels from its .cls files",), lambda example, _: paths[example]
    return raw


def _read_folders(files: list[File], source: str, options: Options, has_classes: bool) -> Splits:
    if options.scale:
        raise DataError(f"{source}: pictures state their white. Drop `scale=`, and multiply them.")
    files = sorted(files, key=lambda file: natural_key(file.path))
    # macOS and Linux spell an accent differently in a folder's name.
    folders = {f: tuple(unicodedata.normalize("NFC", name) for name in f.folder) for f in files}
    joined = _without_shards(set(folders.values()), options.classes or ())
    folders = _unwrapped({file: joined[path] for file, path in folders.items()})
    by_split: dict[str, Folders] = {"train": dict.fromkeys(files, ())}
    if not options.without_labels and len(_by_top(folders)) > 1:
        by_split = _by_split(folders, source, options)
    trained, splits = _by_top(_unwrapped(by_split.get("train", {}))), {}
    for split, inside in by_split.items():
        if has_classes:
            inside = _in_class_folders(_unwrapped(inside, trained), source, options)
        names = [path[0] for path in inside.values() if path and has_classes]
        labels = np.array(names, object) if names else None
        name = source if len(by_split) == 1 else f"{source} ({split})"
        splits[split] = RawSplit(np.array(list(inside), object), labels, name, has_folders=True)
    return splits


def _by_top(folders: Folders) -> dict[str, Folders]:
    """Groups the images by their outermost folder."""
    tops: dict[str, Folders] = defaultdict(dict)
    for file, path in folders.items():
        if path:
            tops[path[0]][file] = path[1:]
    return tops


def _unwrapped(folders: Folders, classes: Collection[str] = ()) -> Folders:
    """Takes off each folder that holds all the others, unless it is one of `classes`."""
    while len(tops := _by_top(folders)) == 1 and max(map(len, folders.values())) > 1:
        if next(iter(tops)) in classes:
            break
        folders = {file: path[1:] for file, path in folders.items()}
    return folders


def _by_split(folders: Folders, source: str, options: Options) -> dict[str, Folders]:
    """Takes off the folder of the split, from train/cat or cat/train. With none, all is train."""
    paths = set(folders.values()) - {()}
    is_second = all(len(path) > 1 and split_of(path[1]) for path in paths)
    if is_second and not all(split_of(path[0]) for path in paths):
        folders = {file: (*path[1:2], *path[:1], *path[2:]) for file, path in folders.items()}
    elif {path[0] for path in paths} <= set(options.classes or ()):
        return {"train": folders}
    tops = _by_top(folders)
    named = {top: split for top in tops if (split := split_of(top))}
    by_split = {split: tops[top] for top, split in named.items()}
    sets = {name_of(top).set for top in named}  # seg_train and seg_test are of one set.
    if any(len(_by_top(_unwrapped(inside))) > 1 for inside in by_split.values()):
        # They hold classes. Beside two splits, another folder is an extra; beside one, who knows.
        is_clear = len(sets - {()}) < 2 and (len(by_split) > 1 or len(named) == len(tops))
    elif len(by_split) < 2 or (len(sets) > 1 and len(named) < len(tops)):
        return {"train": folders}  # Such as "train" beside "car" and "ship".
    else:
        is_clear = len(sets) == 1 and len(named) == len(tops)
    if not is_clear or len(by_split) < len(named):  # Or two folders name one split.
        raise DataError(
            f"{source}: cannot tell which of the folders {listed(tops)} are splits, and which "
            "classes. If all are classes, list them in `classes=`. Else name the splits train, "
            "val and test, and leave other folders out with `ignore=`."
        )
    return by_split


def _in_class_folders(folders: Folders, source: str, options: Options) -> Folders:
    """Keeps the images that are in a class's folder. If none is, it keeps all, with no folder."""
    tops = _by_top(folders)
    # The one folder of test/test/, test/images/ or test/unknown/ is no class.
    strange = [top for top in tops if is_role(top) or top.lower().startswith(("unknown", "unlab"))]
    if len(tops) == len(strange) < 2 and not set(tops) & set(options.classes or ()):
        return dict.fromkeys(folders, ())
    loose = [file for file, path in folders.items() if not path]
    if not options.classes and (doubt := _doubt_about(tops, loose)):
        message = f"{source}: {doubt}. If {listed(tops)} are the classes, list them in `classes=`."
        raise DataError(f"{message} `ignore=` leaves files and folders out.", option="classes")
    return {file: path for file, path in folders.items() if path}


def _doubt_about(tops: dict[str, Folders], loose: list[File]) -> str | None:
    """Says why these folders might not be the classes."""
    if len(loose) > min(map(len, tops.values())):  # Too many for previews.
        return f"{listed(map(str, loose), 3)} lie in no class's folder"
    for top, inside in tops.items():
        inner = _by_top(_unwrapped(inside))
        if len(inner) > 1 or (() in inside.values() and any(map(is_role, inner))):
            return f"the folder {top!r} may be no single class, since it holds {listed(inner, 3)}"
    if _in_a_series(tops):
        return 'its numbered parts may be shards of one set, which `label="none"` loads as one'
    below = Counter(name for inside in tops.values() for name in _by_top(_unwrapped(inside)))
    if shared := [name for name in below if 1 < below[name] < len(tops) and not is_role(name)]:
        return f"the classes may be the inner folders, since several hold {shared[0]!r}"
    roles = {top for top in tops if is_role(top) and not split_of(top)}
    # A word that several folders share tells classes apart, as in "mask" and "no_mask".
    names = [top.lower() for top in tops]
    marked = {t for t in tops if any(sum(w in n for n in names) == 1 for w in pairing_words(t))}
    is_few = len(tops) <= 3 * len(marked) + 1  # Among many folders, "mask" is a class.
    stems = {top: set(map(_bare_stem, tops[top])) for top in tops if is_few}
    both = [(stems[one], stems[other]) for one in marked for other in stems if other != one]
    are_paired = len(roles & marked) > 1 or any(len(a & b) > 3 * len(a ^ b) for a, b in both)
    if roles == set(tops) or (is_few and are_paired):
        return (
            "its folders seem to hold pairs, such as pictures and masks; read those with "
            "`read_picture` and `read_mask`, and give `fit` the arrays"
        )
    return None


def _bare_stem(file: File) -> str:
    """Gives the same for `7.jpg`, `img_7.png` and `7_mask.png`."""
    return " ".join(w for w in re.split(r"[\W_]", file.parts[-1])[:-1] if not pairing_words(w))


def _without_shards(paths: Collection[Parts], classes: Collection[str]) -> dict[Parts, Parts]:
    """Takes the numbers off the shards among images' folders, so that a set's shards become one.

    `pets-train-007.tar` becomes `pets-train`, and nothing is left of `part7.zip`.
    """
    numbered = _in_a_series({name for path in paths for name in path})
    inner = {path[at + 1 :] for path in paths for at, name in enumerate(path) if name in numbered}

    def joined(path: Parts) -> Parts:
        kept: list[str] = []
        for depth, name in enumerate(path):
            stem = "" if name in classes else _archive_stem(name)
            is_named = name in numbered and not all(map(is_role, path[depth + 1 :]))
            holds_classes = is_named and len(inner) > 1
            is_split = _NUMBER.search(stem) and split_of(stem)
            if not (stem and (is_split or holds_classes or _SHARD.search(stem))):
                kept.append(name)
            elif not (is_split and any(map(split_of, kept))):
                kept.append(_NUMBER.sub("", _SHARD.sub("", stem)).strip("-_. "))
        return tuple(filter(None, kept))

    return {path: joined(path) for path in paths}


def _in_a_series(names: Collection[str]) -> set[str]:
    """Finds the archives whose names differ only in their numbers, unless those name classes."""
    stems = {name: name if _UNPACKED.search(name) else _archive_stem(name) for name in names}
    stems = {name: stem for name, stem in stems.items() if stem and not _CLASS.fullmatch(stem)}
    counts = Counter(_NUMBER.sub("0", stem) for stem in stems.values())
    return {name for name, stem in stems.items() if counts[_NUMBER.sub("0", stem)] > 1}


def _archive_stem(name: str) -> str:
    return found[1] if (found := _ARCHIVE.fullmatch(name)) else ""
