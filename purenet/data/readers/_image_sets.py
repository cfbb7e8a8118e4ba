"""Sets of image files, whose labels come from their folders, from tables or from `.cls` files.

A set may be cut into numbered archives (shards).
"""

import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._labels import natural_key
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data.readers import _names, _records
from purenet.data.readers._csv import LABEL_NAMES, bare_name, first_lines
from purenet.data.readers._files import File, Parts, opened
from purenet.data.readers._names import is_role, may_be_class, name_of, pairing_words, split_of
from purenet.data.readers._records import ImageIndex, RecordTable

_LONGEST_LABEL = 1024
_NOT_FOR_IMAGES = {
    "scale": "pictures state their white. Drop `scale=`, and multiply them",
    "transpose": "image files are read upright. Drop `transpose=`, and swap their axes",
    "subset": "its image files are one set. Drop `subset=`, and load the folder that you want",
}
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


def read_images(
    files: list[File], others: list[File], tables: list[RecordTable], options: Options
) -> Found:
    """Classes come from folders or `.cls` files where there are any, and else from `tables`."""
    for option, problem in _NOT_FOR_IMAGES.items():
        if getattr(options, option):
            raise DataError(f"{options.source}: {problem}.")
    if idle := [name for name in options.ignore if not any(t.named(name) for t in tables)]:
        warnings.warn(f"`ignore=` matches no file, folder or column: {listed(idle)}", stacklevel=5)
    label_files = [file for file in others if file.suffix == ".cls"]
    label_files = [] if tables or options.without_labels else label_files
    splits, doubt = {}, None
    try:
        splits = _read_folders(files, options, has_classes=not label_files)
    except DataError as error:
        doubt = error  # A table may settle it.
    if by_table := _from_tables(tables, splits, ImageIndex(files, options.source), options):
        splits, label_files = by_table
    elif doubt:
        raise doubt
    elif label_files:
        for raw in splits.values():
            _add_labels(raw, label_files)
        if all(raw.labels is None for raw in splits.values()):
            raise DataError(
                f"{label_files[0]}: no image beside it has its name. Name each label "
                'file after its image, or leave them out with `ignore="*.cls"`.'
            )
    elif all(raw.labels is None for raw in splits.values()) and not options.without_labels:
        for file in (file for file in others if file.kind == "table"):
            _check_holds_no_labels(file, files[0])
    if options.label and not (by_table or options.without_labels):
        problem = "no table there has labels beside the names of its images"
        raise DataError(f"{options.source}: {problem}. Drop `label=`, which names a column.")
    read = [file for raw in splits.values() for file in raw.images]
    return Found(splits, f"pictures in {options.source}", read + label_files)


def _from_tables(
    tables: list[RecordTable], by_folder: Splits, images: ImageIndex, options: Options
) -> tuple[Splits, list[File]] | None:
    """Returns the splits and the tables that give their labels, unless none does."""
    if len(by_folder) > 1:
        images.splits = {file: split for split, raw in by_folder.items() for file in raw.images}
    classes: dict[File, str] = {}
    for raw in by_folder.values():
        if raw.labels is not None and not options.label:
            classes.update(zip(raw.images, raw.labels, strict=True))
    tables = [table for table in tables if not _records.is_notes(table, images, classes)]
    splits = _records.read_tables(tables, images)
    known = {name for raw in splits.values() if raw.labels is not None for name in raw.labels.flat}
    if not known:
        return None
    named = {file for raw in splits.values() for file in raw.images}
    for split, raw in by_folder.items():
        rest = [at for at, file in enumerate(raw.images) if file not in named]
        if rest and split not in splits and (images.splits or classes):
            splits[split] = raw.taken(rest)
            continue
        for file in raw.images[rest]:
            if file in classes and (images.splits or classes[file] in known):
                raise _names.two_readings(file, tables[0].file)
    return splits, [table.file for table in tables]


def _check_holds_no_labels(file: File, image: File) -> None:
    """Images must not come without labels just because their table is damaged or does not fit."""
    titles = [title for _, text in first_lines(file)[:1] for title in re.split(r"[,;\t|]", text)]
    is_titled = LABEL_NAMES.intersection(map(bare_name, titles))
    if is_titled or file.options.label or name_of(file.parts[-1]).contents == "labels":
        raise DataError(
            f"{file}: has no rows with a label and the name of a picture, such as "
            f'{quoted(image.parts[-1])}. `label="none"` loads the pictures alone.'
        )


def _add_labels(raw: RawSplit, files: list[File]) -> None:
    """Gives each image the label in its `.cls` file. A whole split may lack them."""
    by_stem = {os.path.splitext(file.path)[0]: file for file in files}
    stems = (os.path.splitext(image.path)[0] for image in raw.images)
    # WebDataset's own key ends at the first dot, so `7.cls` also serves `7.rgb.png`.
    found = [by_stem.get(stem) or by_stem.get(re.sub(r"\.[^/]*$", "", stem)) for stem in stems]
    if not any(found):
        return
    paths, texts = [], []
    for image, file in zip(raw.images, found, strict=True):
        if not file:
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


def _read_folders(files: list[File], options: Options, has_classes: bool) -> Splits:
    """Finds each image's split and, with `has_classes`, its class, from its folders alone."""
    files = sorted(files, key=lambda file: natural_key(file.path))
    # macOS and Linux spell an accent differently in a folder's name.
    folders = {f: tuple(unicodedata.normalize("NFC", name) for name in f.folder) for f in files}
    joined = _without_shards(set(folders.values()), options.classes or ())
    folders = _unwrapped({file: joined[path] for file, path in folders.items()})
    by_split: dict[str, Folders] = {"train": dict.fromkeys(files, ())}
    if not options.without_labels and len(_by_top(folders)) > 1:
        by_split = _by_split(folders, options)
    trained, splits = _by_top(_unwrapped(by_split.get("train", {}))), {}
    for split, inside in by_split.items():
        if has_classes:
            inside = _in_class_folders(_unwrapped(inside, trained), options)
        names = [path[0] for path in inside.values() if path and has_classes]
        labels = np.array(names, object) if names else None
        name = options.source + (f" ({split})" if len(by_split) > 1 else "")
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


def _by_split(folders: Folders, options: Options) -> dict[str, Folders]:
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
        # They hold classes. Another folder is an extra beside two splits, and in doubt beside one.
        is_clear = len(sets - {()}) < 2 and (len(by_split) > 1 or len(named) == len(tops))
    elif len(by_split) < 2 or (len(sets) > 1 and len(named) < len(tops)):
        return {"train": folders}  # Such as "train" beside "car" and "ship".
    else:
        is_clear = len(sets) == 1 and len(named) == len(tops)
    if not is_clear or len(by_split) < len(named):  # Or two folders name one split.
        raise DataError(
            f"{options.source}: cannot tell which of the folders {listed(tops)} are splits, and "
            "which classes. If all are classes, list them in `classes=`. Else name the splits "
            "train, val and test, and leave other folders out with `ignore=`."
        )
    return by_split


def _in_class_folders(folders: Folders, options: Options) -> Folders:
    """Keeps the images that are in a class's folder. If none is, it keeps all, with no folder."""
    tops = _by_top(folders)
    if len(tops) < 2 and not any(may_be_class(t) or t in (options.classes or ()) for t in tops):
        return dict.fromkeys(folders, ())
    loose = [file for file, path in folders.items() if not path]
    if not options.classes and (doubt := _doubt_about(tops, loose)):
        raise DataError(
            f"{options.source}: {doubt}. If {listed(tops)} are the classes, list them in "
            "`classes=`. `ignore=` leaves files and folders out.",
            option="classes",
        )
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
