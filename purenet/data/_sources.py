"""Hands a file, a folder or a zip to the reader for what it holds."""

import contextlib
import dataclasses
import os
from pathlib import Path

from purenet.data._arrays import read_array_files
from purenet.data._errors import DataError, listed
from purenet.data._files import File, file_at, files_in_folder, files_in_zip
from purenet.data._idx import read_idx
from purenet.data._kinds import kind_by_bytes, kind_by_name, main_kind, without_documents
from purenet.data._names import choose_set, name_of, pair_up, warn_of_skipped
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._picture_folder import read_picture_folder
from purenet.data._published import KMNIST, emnist_set, mark_as_emnist, recognised
from purenet.data._stream import check_ratio
from purenet.data._table import read_table

Found = tuple[dict[str, Part], str]  # The splits, and a description.


def read_path(path: Path, options: Options) -> Found:
    with contextlib.ExitStack() as closing:
        if os.path.isdir(path):
            files = without_documents(files_in_folder(path))
            if not any(map(kind_by_name, files)):
                files = _with_members(files, ".zip", closing, options)
        elif (kind := kind_by_bytes(file := file_at(path), options)) == "zip":
            files = _members(file, closing, options)
            if file.suffix == ".npz" and len(files) == 1:  # As KMNIST's, with labels beside it.
                files = _with_its_labels(path, file)
        else:
            files = _with_its_labels(path, file) if kind in ("IDX", "arrays") else [file]
            return _read(kind, files, path, options)
        kind = main_kind(files := without_documents(files), path)
        others = [file for file in files if kind_by_name(file) != kind]
        files = [file for file in files if kind_by_name(file) == kind]
        files = _with_members(files, ".npz", closing, options)
        if kind == "pictures":
            warn_of_skipped(others, "not named as pictures")
        else:
            warn_of_skipped(_of_missing_splits(others, files), "of a split in another form")
        return _read(kind, files, path, options)


def _of_missing_splits(others: list[File], chosen: list[File]) -> list[File]:
    """Those of `others` that are not the chosen data again in another form."""
    held = {None, *(name_of(file).split or "train" for file in chosen)}
    data = (file for file in others if kind_by_name(file) or file.suffix == ".zip")
    return [file for file in data if name_of(file).split not in held]


def _read(kind: str, files: list[File], path: Path, options: Options) -> Found:
    if kind == "pictures":
        return read_picture_folder(files, str(path), options), f"pictures in {path}"
    if kind == "arrays":
        return read_array_files(files, str(path), options), f"arrays in {path}"
    if len(files) == 1:
        pairs = {"train": {"images": files[0]}}
    else:
        pairs = pair_up(choose_set(files, path, options.subset))
    parts = {}
    for split, pair in pairs.items():
        file = pair.get("images") or pair["labels"]  # A table may be "with labels".
        if kind == "IDX":
            parts[split] = _read_idx_pair(pair, options, needs_labels=len(files) > 1)
        elif len(pair) > 1:
            raise DataError(
                f"{pair['labels']}: labels must be a column of the table of pixels, not a file of "
                "their own. Join the two, or load the one file that holds both."
            )
        else:
            parts[split] = read_table(file, options, may_lack_labels=split != "train")
        if which := emnist_set(file.parts[-1]):
            mark_as_emnist(parts[split], which)
            parts[split].notes += (f"EMNIST {which}",)
    if kind == "IDX":
        return parts, _name_idx_set(parts) + f"IDX files in {path}"
    names = listed("/".join(file.parts) for pair in pairs.values() for file in pair.values())
    return parts, str(path) if names == path.name else f"{names} in {path}"


def _read_idx_pair(pair: dict[str, File], options: Options, *, needs_labels: bool) -> Part:
    if "images" not in pair:
        raise DataError(f"{pair['labels']} holds labels, but the file of their images is missing.")
    images, labels = pair["images"], None if options.without_labels else pair.get("labels")
    if needs_labels and labels is None and not options.without_labels:
        raise DataError(
            f'{images}: the file of its labels is missing. `label="none"` loads the images alone.',
            option="label",
        )
    return Part(
        images=read_idx(images, "images", options),
        labels=None if labels is None else read_idx(labels, "labels", options),
        name=str(images),
        labels_name=str(labels),
        white=255,
    )


def _name_idx_set(parts: dict[str, Part]) -> str:
    """Gives a published set its classes. Several sets use the same file names."""
    both = [parts[split] for split in ("train", "test") if split in parts]
    arrays = [array for part in both for array in (part.images, part.labels) if array is not None]
    name, classes = recognised(arrays)
    labels = [part.labels for part in both if part.labels is not None]
    if labels and max(array.max() for array in labels) < len(KMNIST) and not name:
        classes = KMNIST if "kmnist" in map(str.lower, Path(both[0].name).parts[-3:]) else None
    for part in both:
        part.classes = part.classes or classes
    return f"{name}, from " if name else ""


def _members(file: File, closing: contextlib.ExitStack, options: Options) -> list[File]:
    members = files_in_zip(file, closing)
    size = sum(member.size for member in members)
    options.check_bytes(size, f"{file}: it unpacks to")
    check_ratio(size, file.stored_size, file, options)
    return members


def _with_members(
    files: list[File], suffix: str, closing: contextlib.ExitStack, options: Options
) -> list[File]:
    """Puts its members in the place of each archive."""
    result = []
    for file in files:
        if file.suffix != suffix:
            result.append(file)
            continue
        members = _members(file, closing, options)
        for member in members:
            # NumPy's name for a nameless array says nothing, but the archive's may.
            inner = () if len(members) == 1 and member.parts == ("arr_0.npy",) else member.parts
            result.append(dataclasses.replace(member, parts=(*file.parts, *inner)))
    return result


def _with_its_labels(path: Path, file: File) -> list[File]:
    """`file`, and the file beside it whose name differs only in saying "labels"."""
    wanted = name_of(file)._replace(contents="labels")
    with contextlib.suppress(OSError):
        for other in sorted(path.parent.iterdir()):
            beside = dataclasses.replace(file, parts=(other.name,))
            same_kind = kind_by_name(beside) == kind_by_name(file) is not None
            if same_kind and name_of(beside) == wanted != name_of(file) and other.is_file():
                return [file, file_at(other)]
    return [file]
