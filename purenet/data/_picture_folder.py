"""Folders of pictures: one a class, with or without a folder for each split above them."""

import itertools
import math
import unicodedata
import warnings
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from purenet.data._errors import DataError, listed
from purenet.data._files import File
from purenet.data._labels import in_natural_order
from purenet.data._names import split_of, warn_of_skipped
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._picture import read_picture_file
from purenet.data._pixels import with_channels

# Each picture's folders, outermost first. Wrappers and splits are taken off until a class is left.
Folders = dict[File, tuple[str, ...]]


def read_picture_folder(files: list[File], source: str, options: Options) -> dict[str, Part]:
    by_path: dict[str, list[File]] = defaultdict(list)
    for file in files:
        by_path["/".join(file.parts)].append(file)
    folders = {
        file: file.parts[:-1] for path in in_natural_order(set(by_path)) for file in by_path[path]
    }
    if options.without_labels:
        splits: dict[str, Folders] = {"train": dict.fromkeys(folders, ())}
    else:
        splits = _by_split(_without_previews(_without_wrappers(folders, keep=0)))
        trained = {path[0] for path in splits.get("train", {}).values() if path}
        splits = {split: _in_class_folders(inside, trained) for split, inside in splits.items()}
        _warn_of_untrained(splits, source)
    classes = in_natural_order(
        {path[0] for inside in splits.values() for path in inside.values() if path}
    )
    pictures = stacked([file for inside in splits.values() for file in inside], options)
    # The folders' names are the classes as they stand, even where they look like numbers.
    indices = {name: index for index, name in enumerate(classes)}
    parts, start = {}, 0
    for split, inside in splits.items():
        labels = [indices[path[0]] for path in inside.values() if path]
        parts[split] = Part(
            images=pictures[start : start + len(inside)],
            labels=np.array(labels) if labels else None,
            name=source,
            white=1,
            classes=classes,
        )
        start += len(inside)
    return parts


def stacked(files: list[File], options: Options) -> NDArray[np.float32]:
    """The files' pictures as (count, height, width, channels).

    They are in colour if all the files are stored so, or if any shows a colour; else grey.
    """
    pictures = np.empty((0, 0, 0, 0), np.float32)
    all_have_colours = True
    for index, file in enumerate(files):
        picture = read_picture_file(file, options)
        if index and picture.shape[:2] != pictures.shape[1:3]:
            raise DataError(
                f"{file} has size {picture.shape[:2]}, but {files[0]} has {pictures.shape[1:3]}. "
                f"Give one size for all, as in `size={pictures.shape[1:3]}`.",
                option="size",
            )
        all_have_colours &= picture.shape[2] == 3
        shows_colour = (picture != picture[..., :1]).any()
        is_colour = shows_colour or (all_have_colours and index == len(files) - 1)
        channels = options.channels or (3 if is_colour else 1)
        if channels > pictures.shape[3]:  # The first picture, or the first in colour.
            shape = (len(files), *picture.shape[:2], channels)
            what = f"{file}: unless `size=` shrinks them, {len(files):,} such pictures take"
            options.check_bytes(4 * math.prod(shape), what)
            earlier, pictures = pictures[:index], np.empty(shape, np.float32)
            if index:
                pictures[:index] = earlier
        pictures[index] = with_channels(picture, pictures.shape[3])
    return pictures


def _without_wrappers(folders: Folders, *, keep: int) -> Folders:
    """Drops the folders that hold everything, but leaves each picture at least `keep`."""
    levels = [set(names) for names in zip(*set(folders.values()), strict=False)]
    shared = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
    shared = max(0, min(shared, len(levels) - keep))
    return {file: path[shared:] for file, path in folders.items()}


def _without_previews(folders: Folders) -> Folders:
    """A picture beside the one folder that holds the set must not make that folder a class."""
    inner = {file: path for file, path in folders.items() if path}
    paths = set(inner.values())
    is_one_set = len({path[0] for path in paths}) == 1 and max(map(len, paths)) > 1
    if len(inner) == len(folders) or not is_one_set:
        return folders
    warn_of_skipped([file for file in folders if file not in inner], "in no class's folder")
    return _without_previews(_without_wrappers(inner, keep=0))


def _by_split(folders: Folders) -> dict[str, Folders]:
    """Takes off the folder of the split, from train/cat or cat/train. With none, all is train."""
    paths = set(folders.values())
    if all(len(path) > 1 and split_of(path[1]) and not split_of(path[0]) for path in paths):
        folders = {file: (path[1], path[0], *path[2:]) for file, path in folders.items()}
        paths = set(folders.values())
    tops = {path[0]: split_of(path[0]) for path in paths if path}
    # A folder "train" with pictures in it, beside "car" and "ship", is a class.
    has_classes = any(len(path) > 1 and tops[path[0]] == "train" for path in paths)
    if not has_classes and not (all(tops.values()) and len(set(tops.values())) > 1):
        return {"train": folders}
    names: dict[str, str] = {}
    for top, split in sorted(tops.items()):
        if split and names.setdefault(split, top) != top:
            file = next(file for file, path in folders.items() if path[:1] == (top,))
            raise DataError(
                f"{file}: the folders {names[split]!r} and {top!r} could each be the {split} "
                "split. Rename or merge them."
            )
    outside = [file for file, path in folders.items() if not path or not tops[path[0]]]
    warn_of_skipped(outside, "outside the folders of the splits")
    return {
        split: _without_wrappers(
            {file: path[1:] for file, path in folders.items() if path[:1] == (top,)}, keep=1
        )
        for split, top in names.items()
    }


def _in_class_folders(folders: Folders, trained: set[str]) -> Folders:
    """Leaves each picture its class alone, or nothing where the split has no labels."""
    names = {path[0] for path in folders.values() if path}
    # The one folder of test/test/ or test/unknown/ is no class.
    if len(names) < 2 and all(
        name not in trained or (split_of(name) and len(trained) == 1) for name in names
    ):
        return dict.fromkeys(folders, ())
    warn_of_skipped([file for file, path in folders.items() if not path], "in no class's folder")
    _warn_of_merged(folders)
    # macOS and Linux spell an accent differently in a folder's name.
    return {
        file: (unicodedata.normalize("NFC", path[0]),) for file, path in folders.items() if path
    }


def _warn_of_merged(folders: Folders) -> None:
    """The folders in a class's folder may be batches, or else the classes that were meant."""
    inner: dict[str, dict[str, File]] = defaultdict(dict)
    for file, path in folders.items():
        if len(path) > 1:
            inner[path[0]].setdefault("/".join(path[1:]), file)
    for name, files in inner.items():
        if len(files) > 1:
            warnings.warn(
                f"{next(iter(files.values()))}: took {name!r} as one class, with its folders "
                f"{listed(files, 3)}. If those are the classes, load the folder that holds them.",
                stacklevel=2,
            )
            return


def _warn_of_untrained(splits: dict[str, Folders], source: str) -> None:
    """`test/Cat` beside `train/cat` would score nothing, and move the other classes' numbers."""
    names = {
        split: {path[0] for path in inside.values() if path} for split, inside in splits.items()
    }
    if (trained := names.get("train")) and (others := set().union(*names.values()) - trained):
        warnings.warn(
            f"{source}: the training split has no folder for {listed(in_natural_order(others))}. "
            f"If they stand for its classes ({listed(in_natural_order(trained))}), rename them.",
            stacklevel=2,
        )
