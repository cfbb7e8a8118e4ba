"""Hands a file, a folder or an archive to the reader for what it holds.

Each file is read, ignored or left over. One that is left over is refused if it may hold examples
that the result lacks, and gets a warning if it may matter.
"""

import contextlib
import dataclasses
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from purenet.data._dataset import Found, RawSplit
from purenet.data._options import DataError, Options, listed
from purenet.data.readers import _arrays, _files
from purenet.data.readers._csv import find_layout, numbered_series
from purenet.data.readers._files import ARCHIVES, File, file_at, kind_by_bytes
from purenet.data.readers._image_sets import read_images
from purenet.data.readers._names import digest, may_be_class, name_of, split_of, two_readings
from purenet.data.readers._pixel_table import read_pixel_tables
from purenet.data.readers._records import TEXTS, find_tables, has_long_packed_rows

_READERS: dict[str, Callable[[list[File], Options], Found]] = {
    "IDX": _arrays.read_idx_files,
    "table": read_pixel_tables,
    "CIFAR": _arrays.read_cifar,
    "arrays": _arrays.read_array_files,
}
_DOCUMENTS = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation)(\.txt|\.cff)?|.*\.(md|py|ipynb|r|sh|log|ya?ml)"
    r"|(?=.*sample).*submission.*\.csv(\..*)?"
)
_SUBMISSION = re.compile(r"(?i).*submission.*\.csv(\..*)?")
_OF_A_RUN = {"manifest.json", "metrics.jsonl", "result.json", "curves.png", "report.html"}
_OF_ANY_EXPORT = {"manifest.json", "result.json"}  # Tools for labelling write these too.
_OTHER_ARCHIVES = (".7z", ".rar", ".bz2", ".xz", ".zst")
_OTHER_DATA = (".parquet", ".h5", ".hdf5", ".mat", ".pkl", ".xls", ".xlsx")
_OTHER_IMAGES = re.compile(r"\.(arw|cr[23]|dds|dng|exr|fits|hdr|nef|nii|pcx|psd|qoi|sgi|tga)")
_PEEKED_BYTES = 2**20  # Of a tar that lies beside the data.
_PREVIEWS_A_FILE = 10  # More images than these beside a table or array are a set of their own.
_UNREADABLE = (
    "may hold more examples, but cannot be read with the rest. Unpack or convert such files"
)
_PREDICTIONS = (
    "is named like a submission to a contest, so it may hold predictions and no true labels. "
    "If it is data, take that word out of its name"
)
_IN_A_RUN = "could be data, but lies among the files of a training run. Move it or them"
_IN_NO_SPLIT = "could be examples, but lie in no split's folder. Move them into one"
_RIVAL = "could be data, but is not the same as {}, nor a split in its form. Make them alike"


def read_path(options: Options, closing: contextlib.ExitStack) -> Found:
    """Reads the file, folder or archive at `options.source`."""
    path = Path(os.path.expanduser(options.source))
    if os.path.isdir(path):
        files = list(_files.files_in_folder(path, options))
        for suffixes in (ARCHIVES[:1], ARCHIVES[1:]):  # Zips, then tars, if nothing is unpacked.
            if not any(f.kind for f in _without_documents(_without_ignored(files, options)[0])):
                files = _with_members(files, suffixes, closing)
    elif (kind := kind_by_bytes(file := file_at(path, options))) in ("zip", "tar"):
        files = _files.members(file, closing)
        if file.suffix == ".npz" and len(files) == 1:  # As KMNIST's, with labels beside it.
            files = _with_its_labels(path, file)
    elif kind == "images":
        return read_images([file], [], [], options)
    else:
        return _READERS[kind]([file] if kind == "table" else _with_its_labels(path, file), options)

    files, options = _without_ignored(files, options)
    wanted = _without_documents(files)
    if not any(file.kind for file in wanted):
        held = f"only {listed(file.path for file in files)}" if files else "no files"
        problem = f"has no IDX, NumPy, CSV or picture files; it holds {held}"
        if any(file.path in ("xl/workbook.xml", "content.xml") for file in files):
            problem = "is a spreadsheet's own file. Save it as CSV"
        elif any(file.parts[-1] in ("batches.meta", "meta") for file in files):
            problem = "holds pickles, which could run code. Get CIFAR's binary version"
        raise DataError(f"{options.source}: {problem}.")
    if options.subset is None:  # Else the user has chosen among the data.
        _refuse(_unreadable(wanted, path, closing), _UNREADABLE)
    offered = _with_members(wanted, (".npz",), closing)
    found = _read_folder(offered, options)
    _check_set_aside(files, wanted, found)
    read = set(found.read)
    are_files = isinstance(next(iter(found.splits.values())).images[0], File)
    check = _check_beside_images if are_files else _check_beside_arrays
    check([file for file in offered if file not in read], found, options)
    return found


def _unmatched(files: list[File], ignored: str) -> list[File]:
    pattern = re.compile(re.escape(ignored.rstrip("/")).replace(r"\*", ".*") + "(/|$)")
    return [file for file in files if not pattern.match(file.path)]


def _without_ignored(files: list[File], options: Options) -> tuple[list[File], Options]:
    """Drops the files that `ignore` matches. What matches none is left to name columns."""
    if not options.ignore:
        return files, options
    columns = []
    for name in options.ignore:
        if (kept := _unmatched(files, name)) == files:
            columns.append(name)
        files = kept
    options = dataclasses.replace(options, ignore=tuple(columns))
    return [dataclasses.replace(file, options=options) for file in files], options


def _read_folder(files: list[File], options: Options) -> Found:
    """Tables come with a few previews, and images with a table of notes."""
    images = [file for file in files if file.kind == "images"]
    others = [file for file in files if file.kind != "images"]
    tables = find_tables(images, others, options)
    if data := [file for file in others if file.kind]:
        outweigh = sum(file.size for file in images) > sum(file.size for file in data)
        if not tables and len(images) <= len(data) * (1 if outweigh else _PREVIEWS_A_FILE):
            return _read_forms(others, options)
        with contextlib.suppress(DataError):
            found = _read_forms(others, options)
            if found.has_labels or all(name_of(t.file).contents != "labels" for t in tables):
                return found
    # An image under another name is read, or refused: without it a class might be missing.
    unnamed = {file for file in others if kind_by_bytes(file) == "images"}
    others = [file for file in others if file not in unnamed]
    return read_images([*images, *unnamed], others, tables, options)


def _read_forms(files: list[File], options: Options) -> Found:
    """Reads the fullest form of a set, of which Kaggle offers several. One may be stale."""
    forms = {kind: own for kind in _READERS if (own := [f for f in files if f.kind == kind])}
    if len(forms) > 1:
        forms = {kind: own for kind, own in forms.items() if any(map(_is_a_form, own))} or forms
    lists = [file for file in files if file.parts[-1] in _arrays.CLASS_FILES.values()]

    def read(kind: str) -> Found:
        return _READERS[kind](forms[kind] + lists if kind == "CIFAR" else forms[kind], options)

    def fullness(kind: str) -> tuple[bool, int]:
        splits = {name_of(file).split for file in forms[kind]}
        return bool(splits & {None, "train"}), len(splits - {None})

    best, *others = sorted(forms, key=fullness, reverse=True)
    found = read(best)
    for kind in others:
        try:
            again = read(kind)
        except DataError:
            continue  # Its files are left over.
        if all(_agree(raw, found.splits.get(split)) for split, raw in again.splits.items()):
            # Arrays know more than a table: the images' shape, and perhaps the classes' names.
            is_whole = fullness(kind) == fullness(best) and len(again.splits) == len(found.splits)
            kept = again if best == "table" and is_whole else found
            found = kept._replace(read=(*found.read, *again.read))
        elif any(map(_has_a_label_each, again.splits.values())):
            raise two_readings(found.read[0], again.read[0])
    return found


def _is_a_form(file: File) -> bool:
    """Whether to read a file that lies beside data of another kind, and not take it for notes."""
    return _could_be_data(file) or (file.kind == "table" and has_long_packed_rows(file))


def _has_a_label_each(raw: RawSplit) -> bool:
    """Tells examples from two arrays of weights, which a reader pairs up too."""
    return raw.labels is not None and raw.labels.shape[:1] == raw.images.shape[:1]


def _agree(one: RawSplit, other: RawSplit | None) -> bool:
    if other is None or not np.array_equal(one.images.ravel(), other.images.ravel()):
        return False
    return np.array_equal(np.array(one.labels, str).ravel(), np.array(other.labels, str).ravel())


def _with_members(
    files: list[File], suffixes: tuple[str, ...], closing: contextlib.ExitStack
) -> list[File]:
    """Puts its members in the place of each archive."""
    result = [file for file in files if file.suffix not in suffixes]
    for file in (file for file in files if file.suffix in suffixes):
        for member in (members := _files.members(file, closing)):
            # NumPy's name for a nameless array says nothing, but the archive's may.
            inner = () if len(members) == 1 and member.parts == ("arr_0.npy",) else member.parts
            result.append(dataclasses.replace(member, parts=(*file.parts, *inner)))
    return result


def _with_its_labels(path: Path, file: File) -> list[File]:
    """Adds the files beside it whose names differ only in saying "labels", or CIFAR's lists."""
    beside = [p for p in sorted(path.parent.glob("[!.]*")) if p.name != path.name]
    if file.kind == "CIFAR":
        lists = (p for p in beside if p.name in _arrays.CLASS_FILES.values())
        return [file, *(file_at(p, file.options) for p in lists)]
    wanted = name_of(file)._replace(contents="labels")
    found = (file_at(p, file.options) for p in beside if name_of(p.name) == wanted and p.is_file())
    return [file, *(other for other in found if other.kind == file.kind)]


def _without_documents(files: list[File]) -> list[File]:
    """Leaves out READMEs, licences, code, a contest's submissions, and the folders of runs."""
    files = [file for file in files if not _DOCUMENTS.fullmatch(file.parts[-1])]
    submissions = {file for file in files if _SUBMISSION.fullmatch(file.parts[-1])}
    # Beside train_submissions.csv, that word is the name of the set.
    if not any(split_of(file.parts[-1]) == "train" for file in submissions):
        files = [file for file in files if file not in submissions]
    signs = defaultdict(set)
    for file in (file for file in files if file.folder and file.parts[-1] in _OF_A_RUN):
        signs[file.folder].add(file.parts[-1])
    own = {(*folder, name) for folder in signs if len(signs[folder]) > 1 for name in signs[folder]}
    runs = {path[:-1] for path in own if path[-1] not in _OF_ANY_EXPORT}
    return [file for file in files if file.parts not in own and file.folder not in runs]


def _could_be_data(file: File) -> bool:
    """Tells data from notes, logs and code. A table named just for a split counts unread."""
    if file.kind == "CIFAR":  # Tokens and weights are saved as train.bin too.
        return file.has_cifar_size or file.parts[-1] not in ("train.bin", "test.bin")
    if file.kind not in ("table", None) or file.suffix in ARCHIVES + _OTHER_ARCHIVES + _OTHER_DATA:
        return True
    if file.kind and name_of(file).split and not name_of(file).set:
        return True
    try:
        header = find_layout(file).header
    except DataError as error:
        return error.option != "skip_lines"  # Text with no rows of numbers gets that advice.
    is_series = not any(header) or 2 * len(numbered_series(header)) > len(header)
    return len(header) >= (4 if is_series or file.options.shape else 64)


def _refuse(lost: list[File], problem: str, read: Sequence[File] = ()) -> None:
    """Refuses any files that the result would lack, and says what `ignore=` leaves them out."""
    if not lost:
        return
    file = lost[0]
    path = file.path_to_ignore
    if file.kind == "images":  # The advice must cover the others too, but nothing that was read.
        folders = ("/".join(file.parts[:depth]) for depth in range(1, len(file.parts)))
        kept = [other for other in read if other.suffix != ".cls"]
        free = (p for p in (*folders, f"*{file.suffix}") if _unmatched(kept, p) == kept)
        path = next(free, path)
    advice = f'leave {"them" if lost[1:] else "it"} out, as in `ignore="{path}"`'
    raise DataError(f"{listed(map(str, lost), 3)}: {problem}, or {advice}.")


def _warn(files: list[File], which: str) -> None:
    if files:
        count = f"{len(files):,} files" if len(files) > 1 else "1 file"
        warnings.warn(f"Left out {count} {which}: {listed(map(str, files), 3)}", stacklevel=5)


def _check_beside_images(left: list[File], found: Found, options: Options) -> None:
    kinds = {file: file.kind or kind_by_bytes(file) for file in left}
    images = [file for file in left if kinds[file] == "images"]
    if any(file.suffix in TEXTS for file in found.read):
        _warn(images, "that no table names")
    else:
        lost = _beside_splits(_without_copies(images, found.read), found, options)
        _refuse(lost, _IN_NO_SPLIT, found.read)
        _warn(images, "outside the folders of the splits and classes")
    _warn([file for file in left if kinds[file] != "images"], "not named as pictures")


def _without_copies(images: list[File], read: Sequence[File]) -> list[File]:
    """Drops copies of what was read, as `sample/train/cat/` holds some of `train/cat/`."""
    originals = {file.parts[-3:]: file for file in read} if images else {}

    def is_copy(file: File) -> bool:
        original = originals.get(file.parts[-3:])
        return original is not None and digest(original) == digest(file)

    return [file for file in images if not is_copy(file)]


def _check_set_aside(files: list[File], wanted: list[File], found: Found) -> None:
    """Refuses what may be data among the files that were dropped for their name or folder."""
    kept = set(wanted)
    has_folders = any(file.folder and file.kind == "images" for file in wanted)
    for file in files:
        if file in kept or (name := file.parts[-1]) in _OF_A_RUN or _DOCUMENTS.fullmatch(name):
            continue
        if _SUBMISSION.fullmatch(name):
            said = name_of(name)
            is_usual = "submission" in said.set and not said.split and not said.contents
            if not (is_usual and found.has_labels) and not file.options.without_labels:
                _refuse([file], _PREDICTIONS)
        elif file.kind == "images":
            if has_folders:  # The run's folder may be a class's too.
                _refuse([file], _IN_A_RUN, found.read)
        elif file.kind and name_of(file).split and _could_be_data(file):
            _refuse([file], _IN_A_RUN, found.read)


def _unreadable(files: list[File], source: Path, closing: contextlib.ExitStack) -> list[File]:
    """An archive may lie beside what was unpacked from it, or hold something else, as a model."""
    known = {file.parts: file.size for file in files if file.kind}
    folders = {file.folder for file in files if file.kind == "images"}
    parents = {folder[:-1] for folder in folders if folder and len(folders) > 1}
    names = {name for path in folders or known for name in path}
    unpacked = {source.resolve().name, *names, *map(_stem, names)}

    def holds_more(file: File) -> bool:
        folder, stem = file.folder, _stem(file.parts[-1])
        if _OTHER_IMAGES.fullmatch(file.suffix) or (file.suffix == ".npy" and folder in folders):
            is_copy = any((*folder, stem + end) in known for end in (".png", ".jpg", ".JPG"))
            return bool(folder) and folder[:-1] in parents and not is_copy  # In a class's folder.
        if stem in unpacked:
            return False
        if file.suffix not in ARCHIVES:
            is_split = file.suffix == ".parquet" and not folders and split_of(stem)
            return bool(is_split) or file.suffix in _OTHER_ARCHIVES
        inside = _without_documents(_files.members(file, closing, _PEEKED_BYTES))
        new = (member for member in inside if known.get((*folder, *member.parts)) != member.size)
        return any(member.kind and _could_be_data(member) for member in new)

    return [file for file in files if file.kind != "images" and holds_more(file)]


def _stem(name: str) -> str:
    return re.sub(r"(?i)(\.tar|\.csv)?\.\w+$", "", name)


def _check_beside_arrays(left: list[File], found: Found, options: Options) -> None:
    """Beside tables or arrays of pixels, a few previews, notes and logs need no word."""
    images = [file for file in left if file.kind == "images"]
    others = [file for file in left if file.kind != "images"]
    lost = [file for file in images if split_of("/".join(file.folder))]
    most_previews = _PREVIEWS_A_FILE * sum(bool(file.kind) for file in (*found.read, *others))
    if len({file.folder for file in images} - {()}) > 1 or len(images) > most_previews:
        lost = lost or images

    kinds = {file.kind for file in found.read} - {None}
    names = set(map(name_of, found.read))
    stems = {_stem(name) for file in found.read for name in file.parts}
    held = {None, *(name.split or "train" for name in names)}
    lacks_labels = not (found.has_labels or options.without_labels)
    notable = []
    for file in others:
        if options.subset and file.kind in kinds:
            continue  # The user has chosen among these.
        name = name_of(file)
        is_other_form = file.kind and file.kind not in kinds
        is_loose_array = is_other_form and file.kind == "arrays" and not name.split
        is_twin = file.suffix == ".txt" and name in names  # It may be a table's newer form.
        is_rival = name.split not in held or is_twin or (is_other_form and not is_loose_array)
        has_the_labels = is_other_form and lacks_labels and name.contents == "labels"
        contents = _contents(file, found) if is_loose_array else None
        is_foreign = file.suffix in _OTHER_DATA and _stem(file.parts[-1]) not in stems
        if has_the_labels or contents == "images" or (is_rival and _could_be_data(file)):
            lost.append(file)
        elif is_foreign or contents == "other" or file.kind in kinds:
            notable.append(file)
    _refuse(lost, _RIVAL.format(found.read[0]), found.read)
    _warn(notable, "of other data")


def _contents(file: File, found: Found) -> str | None:
    """Says whether an array holds "images" or "other" values. A mean or a copy adds nothing."""
    try:
        values = _arrays.read_npy(file)
    except DataError:
        return "other"
    known = [raw.images for raw in found.splits.values()]
    is_copy = any(np.array_equal(values.ravel(), images.ravel()) for images in known)
    if is_copy or values.size == known[0][0].size or values.dtype.kind in "US":
        return None
    are_images = values.ndim > 2 or values.shape[1:] == (known[0][0].size,)
    return "images" if are_images and values.min() >= 0 else "other"


def _beside_splits(images: list[File], found: Found, options: Options) -> list[File]:
    """Finds the images beside the splits that have a label, or that are too many for previews."""
    splits = found.splits.values()
    sizes = Counter(name for raw in splits if raw.labels is not None for name in raw.labels)
    firsts = [raw.images[0].folder for raw in splits]
    used = {name for folder in firsts for name in folder}
    with_labels = {file.folder for file in found.read if file.suffix == ".cls"}
    lost = [file for file in images if sizes.keys() & file.folder or file.folder in with_labels]

    # extra/eel may be a class that the splits lack, but pred/pred and new/images are none.
    extra = {file: [name for name in file.folder if name not in used] for file in images}
    nested = [f for f, own in extra.items() if any(map(may_be_class, set(own) - set(own[:1])))]
    if sizes and len(nested) >= min(sizes.values()):
        lost += nested

    # A loose image lies in a folder above all the splits.
    loose = [file for file in images if all(f[: len(file.folder)] == file.folder for f in firsts)]
    are_many = len(splits) > 1 and len(loose) > min(len(raw.images) for raw in splits)
    if are_many and not options.classes:
        lost += loose
    return list(dict.fromkeys(lost))
