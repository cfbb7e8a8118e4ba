"""Folders of pictures: one a class, with or without a folder for each split above them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from purenet.data._errors import DataError, listed
from purenet.data._labels import natural_key
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data.readers._files import File
from purenet.data.readers._names import is_role, name_of, pairing_words, split_of
from purenet.data.readers._shards import in_a_series, without_shards

# Each picture's folders, outermost first. Wrappers and splits are taken off until a class is left.
Folders = dict[File, tuple[str, ...]]


def read_picture_folder(
    files: list[File], source: str, options: Options, *, has_classes: bool = True
) -> dict[str, Part]:
    if options.scale:
        raise DataError(f"{source}: pictures state their white. Drop `scale=`, and multiply them.")
    files = sorted(files, key=lambda file: natural_key("/".join(file.parts)))
    # macOS and Linux spell an accent differently in a folder's name.
    folders = {f: tuple(unicodedata.normalize("NFC", name) for name in f.parts[:-1]) for f in files}
    joined = without_shards(set(folders.values()), options.classes or ())
    folders = _unwrapped({file: joined[path] for file, path in folders.items()})
    if options.without_labels or len(_by_top(folders)) < 2:
        splits: dict[str, Folders] = {"train": dict.fromkeys(files, ())}
    else:
        splits = _by_split(folders, source, options)
        trained = _by_top(_unwrapped(splits.get("train", {})))
        for split, inside in splits.items():
            if has_classes:
                splits[split] = _in_class_folders(_unwrapped(inside, trained), source, options)
    parts = {}
    for split, inside in splits.items():
        labels = [path[0] for path in inside.values() if path]
        parts[split] = Part(
            images=np.array(list(inside), object),
            labels=np.array(labels, object) if labels else None,
            name=source if len(splits) == 1 else f"{source} ({split})",
            has_folders=True,
        )
    return parts


def _by_top(folders: Folders) -> dict[str, Folders]:
    """What each outermost folder holds."""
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
    splits = {split: tops[top] for top, split in named.items()}
    sets = {name_of(top).set for top in named}  # seg_train and seg_test are of one set.
    if any(len(_by_top(_unwrapped(inside))) > 1 for inside in splits.values()):
        # They hold classes. Beside two splits, another folder is an extra; beside one, who knows.
        is_clear = len(sets - {()}) < 2 and (len(splits) > 1 or len(named) == len(tops))
    elif len(splits) < 2 or (len(sets) > 1 and len(named) < len(tops)):
        return {"train": folders}  # Such as "train" beside "car" and "ship".
    else:
        is_clear = len(sets) == 1 and len(named) == len(tops)
    if not is_clear or len(splits) < len(named):  # Or two folders name one split.
        raise DataError(
            f"{source}: cannot tell which of the folders {listed(tops)} are splits, and which "
            "classes. If all are classes, list them in `classes=`. Else name the splits train, "
            "val and test, and leave other folders out with `ignore=`."
        )
    return splits


def _in_class_folders(folders: Folders, source: str, options: Options) -> Folders:
    """The pictures that are in a class's folder; or, if none is, all of them with no folder."""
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
    """Why these folders might not be the classes."""
    if len(loose) > min(map(len, tops.values())):  # Too many for previews.
        return f"{listed(map(str, loose), 3)} lie in no class's folder"
    for top, inside in tops.items():
        inner = _by_top(_unwrapped(inside))
        if len(inner) > 1 or (() in inside.values() and any(map(is_role, inner))):
            return f"the folder {top!r} may be no single class, since it holds {listed(inner, 3)}"
    if in_a_series(tops):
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
    """The same for `7.jpg`, `img_7.png` and `7_mask.png`."""
    return " ".join(w for w in re.split(r"[\W_]", file.parts[-1])[:-1] if not pairing_words(w))
