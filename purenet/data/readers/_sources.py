"""Hands a file, a folder or an archive to the reader for what it holds."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from purenet.data._errors import DataError, listed
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._published import KMNIST, emnist_set, mark_as_emnist, recognised
from purenet.data.readers import _names
from purenet.data.readers._arrays import read_array_files
from purenet.data.readers._cifar import CLASS_FILES, read_cifar
from purenet.data.readers._files import ARCHIVES, File, file_at, files_in_folder, files_in_zip
from purenet.data.readers._idx import read_idx
from purenet.data.readers._names import kind_by_name, name_of, without_documents
from purenet.data.readers._picture_table import Pictures, find_tables, read_pictures
from purenet.data.readers._stream import check_unpacked, opened
from purenet.data.readers._table._packed import find_packed, read_packed
from purenet.data.readers._table._read import read_table
from purenet.data.readers._tar import files_in_tar

Found = tuple[dict[str, Part], str]  # The splits, and a description.
_FORMS = ("IDX", "arrays", "table", "CIFAR")
_PEEKED_BYTES = 2**20  # Of a tar that lies beside the data.
_OTHER_ARCHIVES = (".7z", ".rar", ".bz2", ".xz", ".zst")
_OTHER_IMAGES = (
    *(".arw", ".cr2", ".cr3", ".dds", ".dng", ".exr", ".fits", ".hdr", ".nef", ".nii", ".pcx"),
    *(".psd", ".qoi", ".sgi", ".tga"),
)
# With the formats that cannot be read: HEIC, AVIF, JPEG 2000, JPEG XL and DICOM.
_PICTURE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|P[1-6]\r?\n"
    rb"|....ftyp(hei|mif|avi)|\0\0\0\x0c(jP|JXL)|\xff\x0a|.{128}DICM",
    re.DOTALL,
)


def read_path(source: str, options: Options, closing: contextlib.ExitStack) -> Found:
    """The description has the path as it was typed, since reports show it."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        files = list(files_in_folder(path))
        for suffixes in (ARCHIVES[:1], ARCHIVES[1:]):
            if not any(map(kind_by_name, without_documents(files))):
                files = _with_members(files, suffixes, closing, options)
    elif (kind := _kind_by_bytes(file := file_at(path), options)) in ("zip", "tar"):
        files = _members(file, closing, options)
        if file.suffix == ".npz" and len(files) == 1:  # As KMNIST's, with labels beside it.
            files = _with_its_labels(path, file)
    elif kind == "CIFAR":
        lists = (path.with_name(name) for name in CLASS_FILES.values())
        return _read_cifar([file, *map(file_at, filter(Path.is_file, lists))], source, options)
    else:
        files = _with_its_labels(path, file) if kind in ("IDX", "arrays") else [file]
        return _read(kind, files, source, options)
    files, options = _without_ignored(files, options)
    wanted = without_documents(files)
    if not any(map(kind_by_name, wanted)):
        if any(file.parts in (("xl", "workbook.xml"), ("content.xml",)) for file in files):
            raise DataError(f"{source}: is a spreadsheet's own file. Save it as CSV.")
        if any(file.parts[-1] in ("batches.meta", "meta") for file in files):
            raise DataError(
                f"{source}: holds pickles, which could run code. Get CIFAR's binary version."
            )
        held = f"only {listed('/'.join(file.parts) for file in files)}" if files else "no files"
        raise DataError(f"{source}: has no IDX, NumPy, CSV or picture files; it holds {held}.")
    _names.check_no_data_is_left_out(files, wanted, options, has_labels=True)
    if options.subset is None:  # Else the user has chosen among the data.
        _check_unread(wanted, path, closing, options)
    parts, description = _read_folder(
        _with_members(wanted, (".npz",), closing, options), source, options
    )
    if all(part.labels is None for part in parts.values()):
        _names.check_no_data_is_left_out(files, wanted, options, has_labels=False)
    return parts, description


def _check_unread(
    files: list[File], source: Path, closing: contextlib.ExitStack, options: Options
) -> None:
    """Refuses the files that no reader takes if they may hold more examples.

    An archive may lie beside what was unpacked from it, or hold something else, such as a model.
    """
    known = {file.parts: file.size for file in files if kind_by_name(file)}
    pictures = {file.parts for file in files if kind_by_name(file) == "pictures"}
    folders = {path[:-1] for path in pictures}
    parents = {folder[:-1] for folder in folders if folder and len(folders) > 1}
    names = {name for path in folders or known for name in path}
    unpacked = {source.resolve().name, *names, *map(_stem, names)}

    def holds_more(file: File) -> bool:
        folder, stem = file.parts[:-1], _stem(file.parts[-1])
        if file.suffix in _OTHER_IMAGES or (file.suffix == ".npy" and folder in folders):
            is_copy = any((*folder, stem + end) in known for end in (".png", ".jpg", ".JPG"))
            return bool(folder) and folder[:-1] in parents and not is_copy  # In a class's folder.
        if stem in unpacked:
            return False
        if file.suffix not in ARCHIVES:
            is_split = file.suffix == ".parquet" and not pictures and _names.split_of(stem)
            return bool(is_split) or file.suffix in _OTHER_ARCHIVES
        members = without_documents(_members(file, closing, options, _PEEKED_BYTES))
        new = (member for member in members if known.get((*folder, *member.parts)) != member.size)
        return any(kind_by_name(member) and _names.could_be_data(member, options) for member in new)

    if file := next((f for f in files if f.parts not in pictures and holds_more(f)), None):
        raise DataError(
            f"{file}: may hold more examples, but cannot be read with the rest. Unpack or convert "
            f'it, or leave it out, as in `ignore="{"/".join(file.parts)}"`.'
        )


def _stem(name: str) -> str:
    return re.sub(r"(?i)(\.tar|\.csv)?\.\w+$", "", name)


def _kind_by_bytes(file: File, options: Options) -> str:
    with opened(file, options) as stream:
        start = stream.read(262)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start[257:] == b"ustar" or file.suffix in (".tar", ".tgz"):
        return "tar"
    if kind_by_name(file) == "CIFAR":  # Its first bytes may be anything.
        return "CIFAR"
    if start.startswith(b"\x93NUMPY"):
        return "arrays"
    if re.match(rb"\0\0[\x08-\x0e][\x01-\x04]", start):
        return "IDX"
    # A damaged file goes to the reader that its name asks for, whose message will fit best.
    return kind_by_name(file) or ("pictures" if _PICTURE_START.match(start) else "table")


def _without_ignored(files: list[File], options: Options) -> tuple[list[File], Options]:
    """What `ignore` does not match among the files and folders is left to name columns."""
    columns = []
    for name in options.ignore:
        is_ignored = re.compile(re.escape(name.rstrip("/")).replace(r"\*", ".*") + "(/|$)").match
        kept = [file for file in files if not is_ignored("/".join(file.parts))]
        columns += [name] * (kept == files)
        files = kept
    return files, dataclasses.replace(options, ignore=tuple(columns))


def _read_folder(files: list[File], source: str, options: Options) -> Found:
    """Tables come with a few previews, and pictures with a table of notes, but not both as data."""
    pictures = [file for file in files if kind_by_name(file) == "pictures"]
    others = [file for file in files if kind_by_name(file) != "pictures"]
    data = list(filter(kind_by_name, others))
    outweigh = sum(file.size for file in pictures) > sum(file.size for file in data)
    are_most = len(pictures) > len(data) * (1 if outweigh else 10)
    folders = {"/".join(file.parts[:-1]): file for file in pictures if file.parts[1:]}
    named = Pictures(pictures, source)
    tables = find_tables(others, named, options)
    are_most |= bool(tables)
    if data and (not are_most or _if_readable(_read_forms, others, source, options)):
        in_splits = [file for folder, file in folders.items() if _names.split_of(folder)]
        if in_splits or len(folders) > 1 or len(pictures) > 10 * len(data):
            raise _names.two_readings(data[0], (in_splits or pictures)[-1])
        return _read_forms(others, source, options)
    # A picture under another name is read, or refused: without it a class might be missing.
    unnamed = {file for file in others if _kind_by_bytes(file, options) == "pictures"}
    named = Pictures([*pictures, *unnamed], source) if unnamed else named
    others = [file for file in others if file not in unnamed]
    return read_pictures(named, tables, others, options), f"pictures in {source}"


def _read_cifar(files: list[File], source: str, options: Options) -> Found:
    own = [file for file in files if kind_by_name(file) == "CIFAR"]
    names = listed(file.parts[-1] for file in own)
    return read_cifar(own, files, options), f"CIFAR's binary files {names} in {source}"


def _read_forms(files: list[File], source: str, options: Options) -> Found:
    """Kaggle offers one set in several forms at once. They must agree, since one may be stale."""
    forms = {k: [f for f in files if kind_by_name(f) == k] for k in _FORMS}
    named = {kind: {name_of(file).split for file in forms[kind]} for kind in forms}
    contents = {kind: {name_of(file).contents for file in forms[kind]} for kind in forms}
    kinds = [kind for kind in forms if forms[kind]]
    if kinds[1:] and not any(_names.could_be_data(file, options) for file in forms["table"]):
        kinds = [kind for kind in kinds if kind != "table"]  # A list of classes, or a log.
    if kinds[1:] and "CIFAR" in kinds and not _if_readable(_read_cifar, files, source, options):
        kinds.remove("CIFAR")  # Another train.bin.
    forms["CIFAR"] += [file for file in files if file.parts[-1] in CLASS_FILES.values()]
    is_trained = any(named[kind] & {None, "train"} for kind in kinds if kind != "arrays")
    if is_trained and named["arrays"] == {None} and not {"images", "labels"} <= contents["arrays"]:
        found = _if_readable(_read, "arrays", forms["arrays"], source, options)
        part = found[0]["train"] if found else None
        if part is None or part.labels is None or part.labels.shape[:1] != part.images.shape[:1]:
            kinds.remove("arrays")  # A mean picture, or weights.
    rank = {k: (bool(named[k] & {None, "train"}), len(named[k] - {None})) for k in kinds}
    kind, *others = sorted(kinds, key=rank.__getitem__, reverse=True)
    _names.check_no_split_is_lost([f for f in files if not kind_by_name(f)], forms[kind], options)
    parts, description = _read(kind, forms[kind], source, options)
    if not options.without_labels and all(part.labels is None for part in parts.values()):
        others += [k for k in forms if k != kind and "labels" in contents[k]]
    for other in others:
        again = _if_readable(_read, other, forms[other], source, options)
        if not again or not all(_agree(part, parts.get(split)) for split, part in again[0].items()):
            pair = forms[kind][0], forms[other][0]  # Of two equals, arrays are the likelier copy.
            is_copy = kind == "arrays" and rank[kind] == rank.get(other)
            raise _names.two_readings(*(pair[::-1] if is_copy else pair))
    return parts, description


def _if_readable(read: Callable[..., Found], *arguments: object) -> Found | None:
    with contextlib.suppress(DataError):
        return read(*arguments)
    return None


def _agree(one: Part, other: Part | None) -> bool:
    if other is None or not np.array_equal(one.images.ravel(), other.images.ravel()):
        return False
    return np.array_equal(np.array(one.labels, str).ravel(), np.array(other.labels, str).ravel())


def _read(kind: str, files: list[File], source: str, options: Options) -> Found:
    if kind == "pictures":
        return read_pictures(Pictures(files, source), [], [], options), f"pictures in {source}"
    if kind == "CIFAR":
        return _read_cifar(files, source, options)
    if kind == "arrays":
        return read_array_files(files, source, options), f"arrays in {source}"
    pairs = {name_of(files[0]).split or "train": {"images": files[0]}}
    if len(files) > 1:
        pairs = _names.pair_up(_names.choose_set(files, source, options), options)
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
            is_further = split != "train" and len(pairs) > 1
            if table := find_packed(file, options):
                own = read_packed(table, split, may_lack_labels=is_further)
                if len(pairs) > 1 and set(own) != {split}:
                    raise DataError(f"{file}: holds several splits. Load it by itself.")
                parts |= own
                continue
            parts[split] = read_table(file, options, may_lack_labels=is_further)
        if which := emnist_set(file.parts[-1]):
            mark_as_emnist(parts[split], which)
            parts[split].notes += (f"EMNIST {which}",)
    if kind == "IDX":
        return parts, _name_idx_set(parts) + f"IDX files in {source}"
    names = listed("/".join(file.parts) for pair in pairs.values() for file in pair.values())
    return parts, source if names == Path(source).name else f"{names} in {source}"


def _read_idx_pair(pair: dict[str, File], options: Options, *, needs_labels: bool) -> Part:
    if "images" not in pair:
        raise DataError(f"{pair['labels']} holds labels, but the file of their images is missing.")
    images, labels = pair["images"], None if options.without_labels else pair.get("labels")
    if needs_labels and labels is None and not options.without_labels:
        raise DataError(
            f'{images}: the file of its labels is missing. `label="none"` loads the images alone.'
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


def _members(
    file: File, closing: contextlib.ExitStack, options: Options, enough: float = math.inf
) -> list[File]:
    if file.suffix != ".npz" and _kind_by_bytes(file, options) == "tar":
        return files_in_tar(file, options, enough)
    members = files_in_zip(file, closing)
    if enough == math.inf:
        check_unpacked(sum(member.size for member in members), file, options)
    return members


def _with_members(
    files: list[File], suffixes: tuple[str, ...], closing: contextlib.ExitStack, options: Options
) -> list[File]:
    """Puts its members in the place of each archive."""
    result = [file for file in files if file.suffix not in suffixes]
    for file in (file for file in files if file.suffix in suffixes):
        for member in (members := _members(file, closing, options)):
            # NumPy's name for a nameless array says nothing, but the archive's may.
            inner = () if len(members) == 1 and member.parts == ("arr_0.npy",) else member.parts
            result.append(dataclasses.replace(member, parts=(*file.parts, *inner)))
    return result


def _with_its_labels(path: Path, file: File) -> list[File]:
    """`file`, and the files beside it whose names differ only in saying "labels"."""
    wanted = name_of(file)._replace(contents="labels")
    beside = (p for p in sorted(path.parent.glob("[!.]*")) if name_of(p.name) == wanted)
    found = (file_at(other) for other in beside if other.is_file() and other.name != path.name)
    return [file, *(other for other in found if kind_by_name(other) == kind_by_name(file))]
