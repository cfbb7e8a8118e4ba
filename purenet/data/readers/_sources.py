"""Hands a file, a folder or an archive to the reader for what it holds."""

import contextlib
import dataclasses
import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._options import DataError, Options, listed
from purenet.data._published import KMNIST, mark_if_emnist, recognised
from purenet.data.readers import _arrays, _files, _names
from purenet.data.readers._csv import LABEL_NAMES, bare_name
from purenet.data.readers._files import ARCHIVES, File, file_at, opened
from purenet.data.readers._image_sets import read_images
from purenet.data.readers._names import could_be_data, name_of, two_readings, without_documents
from purenet.data.readers._pixel_table import read_table
from purenet.data.readers._records import find_tables, read_packed

Reader = Callable[[list[File], str, Options], Found]
_PEEKED_BYTES = 2**20  # Of a tar that lies beside the data.
_OTHER_ARCHIVES = (".7z", ".rar", ".bz2", ".xz", ".zst")
_OTHER_IMAGES = (
    *(".arw", ".cr2", ".cr3", ".dds", ".dng", ".exr", ".fits", ".hdr", ".nef", ".nii", ".pcx"),
    *(".psd", ".qoi", ".sgi", ".tga"),
)
# With the formats that cannot be read: HEIC, AVIF, JPEG 2000, JPEG XL and DICOM.
_IMAGE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|P[1-6]\r?\n"
    rb"|....ftyp(hei|mif|avi)|\0\0\0\x0c(jP|JXL)|\xff\x0a|.{128}DICM",
    re.DOTALL,
)


def read_path(source: str, options: Options, closing: contextlib.ExitStack) -> Found:
    """Reads a file, a folder or an archive. The description has the path as it was typed."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        files = list(_files.files_in_folder(path, options))
        for suffixes in (ARCHIVES[:1], ARCHIVES[1:]):
            if not any(f.kind for f in without_documents(_without_ignored(files, options)[0])):
                files = _with_members(files, suffixes, closing)
    elif (kind := _kind_by_bytes(file := file_at(path, options))) in ("zip", "tar"):
        files = _members(file, closing)
        if file.suffix == ".npz" and len(files) == 1:  # As KMNIST's, with labels beside it.
            files = _with_its_labels(path, file)
    elif kind == "CIFAR":
        lists = (path.with_name(name) for name in _arrays.CLASS_FILES.values())
        files = [file, *(file_at(other, options) for other in lists if other.is_file())]
        return _arrays.read_cifar(files, source, options)
    elif kind == "images":
        return read_images([file], [], source, options, [])
    else:
        files = _with_its_labels(path, file) if kind in ("IDX", "arrays") else [file]
        return _READERS[kind](files, source, options)
    files, options = _without_ignored(files, options)
    wanted = without_documents(files)
    if not any(file.kind for file in wanted):
        if any(file.parts in (("xl", "workbook.xml"), ("content.xml",)) for file in files):
            raise DataError(f"{source}: is a spreadsheet's own file. Save it as CSV.")
        if any(file.parts[-1] in ("batches.meta", "meta") for file in files):
            raise DataError(
                f"{source}: holds pickles, which could run code. Get CIFAR's binary version."
            )
        held = f"only {listed(file.path for file in files)}" if files else "no files"
        raise DataError(f"{source}: has no IDX, NumPy, CSV or picture files; it holds {held}.")
    _names.check_no_data_is_left_out(files, wanted, has_labels=True)
    if options.subset is None:  # Else the user has chosen among the data.
        _check_unread(wanted, path, closing)
    splits, description = _read_folder(_with_members(wanted, (".npz",), closing), source, options)
    if all(raw.labels is None for raw in splits.values()):
        _names.check_no_data_is_left_out(files, wanted, has_labels=False)
    return splits, description


def _check_unread(files: list[File], source: Path, closing: contextlib.ExitStack) -> None:
    """Refuses the files that no reader takes if they may hold more examples.

    An archive may lie beside what was unpacked from it, or hold something else, such as a model.
    """
    known = {file.parts: file.size for file in files if file.kind}
    images = {file.parts for file in files if file.kind == "images"}
    folders = {path[:-1] for path in images}
    parents = {folder[:-1] for folder in folders if folder and len(folders) > 1}
    names = {name for path in folders or known for name in path}
    unpacked = {source.resolve().name, *names, *map(_stem, names)}

    def holds_more(file: File) -> bool:
        folder, stem = file.folder, _stem(file.parts[-1])
        if file.suffix in _OTHER_IMAGES or (file.suffix == ".npy" and folder in folders):
            is_copy = any((*folder, stem + end) in known for end in (".png", ".jpg", ".JPG"))
            return bool(folder) and folder[:-1] in parents and not is_copy  # In a class's folder.
        if stem in unpacked:
            return False
        if file.suffix not in ARCHIVES:
            is_split = file.suffix == ".parquet" and not images and _names.split_of(stem)
            return bool(is_split) or file.suffix in _OTHER_ARCHIVES
        members = without_documents(_members(file, closing, _PEEKED_BYTES))
        new = (member for member in members if known.get((*folder, *member.parts)) != member.size)
        return any(member.kind and could_be_data(member) for member in new)

    if file := next((f for f in files if f.parts not in images and holds_more(f)), None):
        raise DataError(
            f"{file}: may hold more examples, but cannot be read with the rest. Unpack or convert "
            f'it, or leave it out, as in `ignore="{file.path}"`.'
        )


def _stem(name: str) -> str:
    return re.sub(r"(?i)(\.tar|\.csv)?\.\w+$", "", name)


def _kind_by_bytes(file: File) -> str:
    """Returns "zip", "tar" or one of the values of `File.kind`."""
    if (start := _files.first_bytes(file, 262)).startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start[257:] == b"ustar" or file.suffix in (".tar", ".tgz"):
        return "tar"
    if file.kind == "CIFAR":  # Its first bytes may be anything.
        return "CIFAR"
    if start.startswith(b"\x93NUMPY"):
        return "arrays"
    if re.match(rb"\0\0[\x08-\x0e][\x01-\x04]", start):
        return "IDX"
    # A damaged file goes to the reader that its name asks for, whose message will fit best.
    return file.kind or ("images" if _IMAGE_START.match(start) else "table")


def _without_ignored(files: list[File], options: Options) -> tuple[list[File], Options]:
    """Drops the files that `ignore` matches. What matches none is left to name columns."""
    if not options.ignore:
        return files, options
    columns = []
    for name in options.ignore:
        pattern = re.compile(re.escape(name.rstrip("/")).replace(r"\*", ".*") + "(/|$)")
        kept = [file for file in files if not pattern.match(file.path)]
        if kept == files:
            columns.append(name)
        files = kept
    options = dataclasses.replace(options, ignore=tuple(columns))
    return [dataclasses.replace(file, options=options) for file in files], options


def _read_folder(files: list[File], source: str, options: Options) -> Found:
    """Tables come with a few previews, and images with a table of notes, but not both as data."""
    images = [file for file in files if file.kind == "images"]
    others = [file for file in files if file.kind != "images"]
    data = [file for file in others if file.kind]
    outweigh = sum(file.size for file in images) > sum(file.size for file in data)
    are_most = len(images) > len(data) * (1 if outweigh else 10)
    folders = {"/".join(file.folder): file for file in images if file.parts[1:]}
    tables = [] if options.without_labels else find_tables(images, others, source)
    if data and (not (are_most or tables) or _if_readable(_read_forms, others, source, options)):
        in_splits = [file for folder, file in folders.items() if _names.split_of(folder)]
        if in_splits or len(folders) > 1 or len(images) > 10 * len(data):
            raise two_readings(data[0], (in_splits or images)[-1])
        return _read_forms(others, source, options)
    # An image under another name is read, or refused: without it a class might be missing.
    unnamed = {file for file in others if _kind_by_bytes(file) == "images"}
    others = [file for file in others if file not in unnamed]
    return read_images([*images, *unnamed], others, source, options, tables)


def _read_forms(files: list[File], source: str, options: Options) -> Found:
    """Kaggle offers one set in several forms at once. They must agree, since one may be stale."""
    forms = {k: [f for f in files if f.kind == k] for k in _READERS}
    named = {kind: {name_of(file).split for file in forms[kind]} for kind in forms}
    contents = {kind: {name_of(file).contents for file in forms[kind]} for kind in forms}
    kinds = [kind for kind in forms if forms[kind]]
    if kinds[1:] and not any(could_be_data(file) for file in forms["table"]):
        kinds = [kind for kind in kinds if kind != "table"]  # A list of classes, or a log.
    has_rival = kinds[1:] and "CIFAR" in kinds
    if has_rival and not _if_readable(_arrays.read_cifar, files, source, options):
        kinds.remove("CIFAR")  # Tokens and weights are saved as train.bin too.
    forms["CIFAR"] += [file for file in files if file.parts[-1] in _arrays.CLASS_FILES.values()]
    spare: list[File] = []  # Arrays that are no labelled set, beside a form to train on.
    is_trained = any(named[kind] & {None, "train"} for kind in kinds if kind != "arrays")
    if is_trained and named["arrays"] == {None} and not {"images", "labels"} <= contents["arrays"]:
        found = _if_readable(_arrays.read_array_files, forms["arrays"], source, options)
        raw = found[0]["train"] if found else None
        if raw is None or raw.labels is None or raw.labels.shape[:1] != raw.images.shape[:1]:
            kinds.remove("arrays")
            spare = forms["arrays"]
    # The form with a training split and the most splits is read. The others must agree with it.
    rank = {k: (bool(named[k] & {None, "train"}), len(named[k] - {None})) for k in kinds}
    kind, *others = sorted(kinds, key=rank.__getitem__, reverse=True)
    _names.check_no_split_is_lost([f for f in files if not f.kind], forms[kind])
    splits, description = _READERS[kind](forms[kind], source, options)
    if not options.without_labels and all(raw.labels is None for raw in splits.values()):
        others += [k for k in forms if k != kind and "labels" in contents[k]]
    for other in others:
        again = _if_readable(_READERS[other], forms[other], source, options)
        if not again or not all(_agree(raw, splits.get(split)) for split, raw in again[0].items()):
            pair = forms[kind][0], forms[other][0]  # Of two equals, arrays are the likelier copy.
            is_copy = kind == "arrays" and rank[kind] == rank.get(other)
            raise two_readings(*(pair[::-1] if is_copy else pair))
    _arrays.check_spare_arrays(spare, splits, forms[kind][0])
    return splits, description


def _if_readable(read: Reader, files: list[File], source: str, options: Options) -> Found | None:
    with contextlib.suppress(DataError):
        return read(files, source, options)
    return None


def _agree(one: RawSplit, other: RawSplit | None) -> bool:
    if other is None or not np.array_equal(one.images.ravel(), other.images.ravel()):
        return False
    return np.array_equal(np.array(one.labels, str).ravel(), np.array(other.labels, str).ravel())


def _read_idx_files(files: list[File], source: str, options: Options) -> Found:
    splits = {}
    for split, pair in pair_up(files, source).items():
        splits[split] = _arrays.read_idx_pair(pair, needs_labels=len(files) > 1)
        mark_if_emnist(splits[split], pair["images"].parts[-1])
    both = [splits[split] for split in ("train", "test") if split in splits]
    labels = [raw.labels for raw in both if raw.labels is not None]
    is_kmnist = labels and "kmnist" in map(str.lower, Path(both[0].name).parts[-3:])
    classes = KMNIST if is_kmnist and all(a.max() < len(KMNIST) for a in labels) else None
    preset = recognised(splits)
    for raw in both:
        raw.classes = raw.classes or (preset.classes if preset else classes)
    title = f"{preset.title}, from " if preset else ""
    return splits, f"{title}IDX files in {source}"


def _read_tables(files: list[File], source: str, options: Options) -> Found:
    splits: Splits = {}
    pairs = pair_up(files, source)
    for split, pair in pairs.items():
        if len(pair) > 1:
            raise DataError(
                f"{pair['labels']}: labels must be a column of the table of pixels, not a file of "
                "their own. Join the two, or load the one file that holds both."
            )
        [file] = pair.values()  # A lone table holds pixels, even if its name says "labels".
        is_further = split != "train" and len(pairs) > 1
        if own := read_packed(file, split, is_further):
            if len(pairs) > 1 and set(own) != {split}:
                raise DataError(f"{file}: holds several splits. Load it by itself.")
            splits |= own
        else:
            splits[split] = read_table(file, is_further)
            mark_if_emnist(splits[split], file.parts[-1])
    trained = splits["train"].label_columns if "train" in splits and not options.label else ()
    for raw in splits.values():
        own = list(map(bare_name, raw.label_columns))
        if trained and own != list(map(bare_name, trained)) and not LABEL_NAMES.issuperset(own):
            raise DataError(
                f"{raw.name}: its labels would come from {listed(raw.label_columns)}, but the "
                f'training table\'s from {listed(trained)}. Pass `label="{",".join(trained)}"`.'
            )
    names = listed(file.path for pair in pairs.values() for file in pair.values())
    return splits, source if names == Path(source).name else f"{names} in {source}"


_READERS: dict[str, Reader] = {
    "IDX": _read_idx_files,
    "arrays": _arrays.read_array_files,
    "table": _read_tables,
    "CIFAR": _arrays.read_cifar,
}


def pair_up(files: list[File], source: str) -> dict[str, dict[str, File]]:
    """Sorts the files of one set into {split: {"images": file, "labels": file}}."""
    if len(files) == 1:
        return {name_of(files[0]).split or "train": {"images": files[0]}}
    files = _names.choose_set(files, source, files[0].options.subset)
    splits: dict[str, dict[str, File]] = defaultdict(dict)
    # Of a file and its packed twin, the shorter name is the unpacked one, which reads faster.
    for file in sorted(files, key=lambda file: len(file.parts[-1])):
        name = name_of(file)
        split, contents = name.split or "train", name.contents or "images"
        first = splits[split].setdefault(contents, file)
        if first is not file and _digest(first) != _digest(file):
            raise two_readings(first, file)
    return dict(splits)


def _digest(file: File) -> bytes:
    """Downloads hold a file packed and unpacked, under two spellings, or again in a folder."""
    if file.kind == "IDX" and name_of(file).contents == "labels":  # QMNIST has two forms.
        return _arrays.read_idx(file, "labels").tobytes()
    with opened(file) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _members(file: File, closing: contextlib.ExitStack, enough: float = math.inf) -> list[File]:
    if file.suffix != ".npz" and _kind_by_bytes(file) == "tar":
        return _files.files_in_tar(file, enough)
    members = list(_files.files_in_zip(file, closing))
    if enough == math.inf:
        _files.check_unpacked(sum(member.size for member in members), file)
    return members


def _with_members(
    files: list[File], suffixes: tuple[str, ...], closing: contextlib.ExitStack
) -> list[File]:
    """Puts its members in the place of each archive."""
    result = [file for file in files if file.suffix not in suffixes]
    for file in (file for file in files if file.suffix in suffixes):
        for member in (members := _members(file, closing)):
            # NumPy's name for a nameless array says nothing, but the archive's may.
            inner = () if len(members) == 1 and member.parts == ("arr_0.npy",) else member.parts
            result.append(dataclasses.replace(member, parts=(*file.parts, *inner)))
    return result


def _with_its_labels(path: Path, file: File) -> list[File]:
    """Returns `file`, and the files beside it whose names differ only in saying "labels"."""
    wanted = name_of(file)._replace(contents="labels")
    beside = (p for p in sorted(path.parent.glob("[!.]*")) if name_of(p.name) == wanted)
    found = (file_at(p, file.options) for p in beside if p.is_file() and p.name != path.name)
    return [file, *(other for other in found if other.kind == file.kind)]
