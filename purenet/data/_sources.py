"""Tells what a file, folder or zip holds, and hands it to the reader for that."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path

from purenet.data import _npy, _picture
from purenet.data._arrays import read_array_files
from purenet.data._errors import DataError, listed
from purenet.data._files import File, file_at, files_in_folder, files_in_zip
from purenet.data._idx import read_idx
from purenet.data._names import choose_set, name_of, pair_up, warn_of_skipped
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._picture_folder import read_picture_folder
from purenet.data._published import KMNIST, emnist_set, mark_as_emnist, recognised
from purenet.data._stream import check_ratio, opened
from purenet.data._table import read_table

_PICTURE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|P[1-6]\r?\n", re.DOTALL
)
_PAPERS = re.compile(r"readme|licen[cs]e|notice|citation", re.IGNORECASE)
Found = tuple[dict[str, Part], str]  # The splits, and a description.


def read_path(path: Path, options: Options) -> Found:
    with contextlib.ExitStack() as closing:
        if os.path.isdir(path):
            files = list(files_in_folder(path))
            if not any(map(_kind_by_name, files)):
                files = _with_members(files, ".zip", closing, options) or files
        elif (kind := _kind_by_bytes(file := file_at(path), options)) == "zip":
            files = _members(file, closing, options)
            if file.suffix == ".npz" and len(files) == 1:  # As KMNIST's, with labels beside it.
                files = _with_members(_with_its_labels(path, file), ".npz", closing, options)
        else:
            files = _with_its_labels(path, file) if kind in ("IDX", "arrays") else [file]
            return _read(kind, files, path, options)
        kind = _main_kind(files, path)
        if kind == "pictures":
            others = [file for file in files if _kind_by_name(file) != kind]
            warn_of_skipped(
                [file for file in others if not _PAPERS.match(file.parts[-1])],
                "not named as pictures",
            )
        files = [file for file in files if _kind_by_name(file) == kind]
        return _read(kind, _with_members(files, ".npz", closing, options), path, options)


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
        if kind == "IDX":
            parts[split] = _read_idx_pair(pair, options, needs_labels=len(files) > 1)
        elif "labels" in pair:
            raise DataError(
                f"{pair['labels']}: labels must be a column of the table of pixels, not a file of "
                "their own. Join the two, or load the one file that holds both."
            )
        else:
            parts[split] = read_table(pair["images"], options, may_lack_labels=split != "train")
        if which := emnist_set(pair["images"].parts[-1]):
            mark_as_emnist(parts[split], which)
            parts[split].notes += (f"EMNIST {which}",)
    if kind == "IDX":
        return parts, _name_idx_set(parts) + f"IDX files in {path}"
    names = listed("/".join(pair["images"].parts) for pair in pairs.values())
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


def _kind_by_name(file: File) -> str | None:
    if file.suffix in _picture.SUFFIXES:
        return "pictures"
    if file.suffix in (".npy", ".npz"):
        return "arrays"
    if file.suffix in (".csv", ".tsv"):
        return "table"
    is_idx = re.search(r"(ubyte|[-._]idx\d?)(\.gz)?$", file.parts[-1].lower())
    return "IDX" if is_idx else None


def _kind_by_bytes(file: File, options: Options) -> str:
    with opened(file, options) as stream:
        start = stream.read(16)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start.startswith(_npy.MAGIC):
        return "arrays"
    if re.match(rb"\0\0[\x08-\x0e][\x01-\x04]", start):
        return "IDX"
    # A damaged file goes to the reader that its name asks for, whose message will fit best.
    return "pictures" if _PICTURE_START.match(start) else _kind_by_name(file) or "table"


def _main_kind(files: list[File], path: Path) -> str:
    kinds = [kind for kind in map(_kind_by_name, files) if kind]
    if not kinds:
        if any(file.parts in (("xl", "workbook.xml"), ("content.xml",)) for file in files):
            raise DataError(f"{path}: is a spreadsheet's own file. Save it as CSV.")
        held = f"only {listed('/'.join(file.parts) for file in files)}" if files else "no files"
        raise DataError(f"{path}: has no IDX, NumPy, CSV or picture files; it holds {held}.")
    # Pictures come with a table of notes, and tables with a preview.
    if 2 * kinds.count("pictures") > len(kinds) and "IDX" not in kinds:
        return "pictures"
    # Kaggle offers one set in several forms at once; this is the order of their speed.
    splits = {_kind_by_name(file) for file in files if name_of(file).split} - {None, "pictures"}
    return next(kind for kind in ("IDX", "arrays", "table") if kind in (splits or kinds))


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
            same_kind = _kind_by_name(beside) == _kind_by_name(file) is not None
            if same_kind and name_of(beside) == wanted != name_of(file) and other.is_file():
                return [file, file_at(other)]
    return [file]
