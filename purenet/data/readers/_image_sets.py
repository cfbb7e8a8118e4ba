"""Sets of image files, whose labels come from their folders, from tables or from `.cls` files.

A set may be cut into numbered archives (shards).
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._labels import natural_key
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data.readers import _names, _records
from purenet.data.readers._csv import LABEL_NAMES, bare_name, first_lines
from purenet.data.readers._files import File, Parts, opened
from purenet.data.readers._names import is_role, name_of, pairing_words, split_of, two_readings
from purenet.data.readers._records import ImageIndex, RecordTable

Labels = dict[Parts, File]  # The `.cls` files, by their paths without the extension.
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
    files: list[File], others: list[File], source: str, options: Options, tables: list[RecordTable]
) -> Found:
    """Classes come from folders or `.cls` files where there are any, and else from `tables`."""
    for option, problem in _NOT_FOR_IMAGES.items():
        if getattr(options, option):
            raise DataError(f"{source}: {problem}.")
    labels = {_without_suffix(file): file for file in others if file.suffix == ".cls"}
    labels = {} if tables or options.without_labels else labels
    splits, doubt = {}, None
    try:
        splits = _read_folders(files, source, options, has_classes=not labels)
    except DataError as error:
        if error.option != "classes":
            raise
        doubt = error  # A table may settle it.
    images = ImageIndex(files, source)
    classes: dict[File, str] = {}
    if len(splits) > 1:
        images.splits = {file: split for split, raw in splits.items() for file in raw.images}
    for raw in splits.values():
        if raw.labels is not None and not options.label:
            classes.update(zip(raw.images, raw.labels, strict=True))
    tables = [table for table in tables if not _records.is_notes(table, images, classes)]
    by_table = _records.read_tables(tables, images)
    if known := _class_sizes(by_table):
        named = {file for raw in by_table.values() for file in raw.images}
        for split, raw in splits.items():
            rest = [at for at, file in enumerate(raw.images) if file not in named]
            if rest and split not in by_table and (images.splits or classes):
                own = None if raw.labels is None else raw.labels[rest]
                by_table[split] = RawSplit(raw.images[rest], own, raw.name, has_folders=True)
                continue
            for file in raw.images[rest]:
                if file in classes and (images.splits or classes[file] in known):
                    raise two_readings(file, tables[0].file)
        splits = by_table
    elif doubt:
        raise doubt
    elif labels:
        splits = {split: _with_labels(raw, labels) for split, raw in splits.items()}
        if not _class_sizes(splits):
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
    if unread and not tables:
        _check_no_examples_are_lost(unread, splits, labels)
    _names.warn_of_skipped([file for file in others if file not in read], "not named as pictures")
    where = "that no table names" if tables else "outside the folders of the splits and classes"
    _names.warn_of_skipped(unread, where)
    return splits, f"pictures in {source}"


def _class_sizes(splits: Splits) -> Counter[object]:
    labels = (raw.labels for raw in splits.values() if raw.labels is not None)
    return Counter(name for own in labels for name in own.ravel().tolist())


def _check_no_examples_are_lost(unread: list[File], splits: Splits, labels: Labels) -> None:
    """Refuses images beside the splits that have a label, or that are too many for previews."""
    sizes, firsts = _class_sizes(splits), [raw.images[0].folder for raw in splits.values()]
    used = {name for folder in firsts for name in folder}
    extra = {file: [name for name in file.folder if name not in used] for file in unread}
    lost = [file for file in unread if sizes.keys() & file.folder or _label_of(file, labels)]
    # extra/eel may be a class that the splits lack, but pred/pred and new/images are none.
    nested = [f for f, own in extra.items() if any(map(_may_be_class, set(own) - set(own[:1])))]
    if sizes and len(nested) >= min(sizes.values()):
        lost += nested
    loose = [file for file in unread if all(f[: len(file.folder)] == file.folder for f in firsts)]
    if len(splits) > 1 and len(loose) > min(len(raw.images) for raw in splits.values()):
        lost += [file for file in loose if not file.options.classes]
    if lost:
        parts, own = lost[0].parts, extra[lost[0]]
        path = "/".join(parts[: parts.index(own[0]) + 1] if own else parts)
        raise DataError(
            f"{listed(map(str, lost), 3)}: could be examples, but lie in no split's folder. Move "
            f'them into one, or leave them out, as in `ignore="{path}"`.'
        )


def _may_be_class(folder: str) -> bool:
    """The one folder of test/test/, test/images/ or test/unknown/ is no class."""
    return not (is_role(folder) or folder.lower().startswith(("unknown", "unlab")))


def _check_holds_no_labels(file: File, image: File) -> None:
    """Images must not come without labels just because their table is damaged or does not fit."""
    titles = [title for _, text in first_lines(file)[:1] for title in re.split(r"[,;\t|]", text)]
    is_titled = LABEL_NAMES.intersection(map(bare_name, titles))
    if is_titled or file.options.label or name_of(file.parts[-1]).contents == "labels":
        raise DataError(
            f"{file}: has no rows with a label and the name of a picture, such as "
            f'{quoted(image.parts[-1])}. `label="none"` loads the pictures alone.'
        )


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
    """Finds each image's split and, with `has_classes`, its class, from its folders alone."""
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
        # They hold classes. Another folder is an extra beside two splits, and in doubt beside one.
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
    if len(tops) < 2 and not any(_may_be_class(t) or t in (options.classes or ()) for t in tops):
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
