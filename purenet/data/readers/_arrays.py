"""Binary files of arrays: NumPy's `.npy` and `.npz`, IDX, and CIFAR's records."""

import io
import math
import re
import struct
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._labels import natural_key
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data._pixels import long_axes
from purenet.data._published import KMNIST, mark_if_emnist, recognised
from purenet.data.readers import _files
from purenet.data.readers._csv import FEW_ROWS, blocks_of_lines
from purenet.data.readers._files import CIFAR_PIXELS, File, describe, first_bytes, read_array
from purenet.data.readers._names import choose_set, digest, name_of, pair_up, two_readings

_CLASS_NAMES = {"classes", "class_names", "label_names", "target_names"}
_IDS = re.compile(r"(?i)(id|idx|index|indice|name|file|path)s?$")
_LONGEST_HEADER = 10_000
_QMNIST_COLUMNS = 8  # The class, then the writer and more.
# By the code of the dtype, and the number of axes. The last form is QMNIST's.
_IDX_FORMS = {
    (0x08, 1): ("labels", "u1"),
    (0x08, 3): ("images", "u1"),
    (0x0C, 2): ("labels", ">i4"),
}
# By the number of label bytes, and which of them is read.
CLASS_FILES = {
    (1, 0): "batches.meta.txt",
    (2, 0): "coarse_label_names.txt",
    (2, 1): "fine_label_names.txt",
}


def read_array_files(files: list[File], options: Options) -> Found:
    """Works out which of NumPy's arrays hold the images and the labels of which split."""
    shapes = {file: _npy_header(file)[0] for file in files}
    files = [file for file in files if shapes[file]] or files  # A lone number is a version or so.
    classes = None
    for file in [file for file in files if _key(file).lower() in _CLASS_NAMES and len(files) > 2]:
        names = read_npy(file).ravel().tolist()
        names = [n.decode(errors="replace") if isinstance(n, bytes) else n for n in names]
        if isinstance(names[0], str) and len(set(names)) == len(names):
            classes = tuple(names)
            files.remove(file)
    read = [file for file in shapes if file not in files]  # Lone numbers, and the classes' names.
    wanted = options.inputs or (None if options.without_labels else options.label)
    counts = Counter(name_of(file).split for file in files)
    if options.subset or (not wanted and any(counts) and max(counts.values()) > 2):
        files = choose_set(files)
    groups: dict[str, list[File]] = defaultdict(list)
    for file in files:
        groups[name_of(file).split or "train"].append(file)
    found = [group for group in groups.values() if any(_key(f) == wanted for f in group)]
    if wanted and len(found) < 2:  # A name such as x_train picks its split too.
        groups = {"train": found[0] if found else files}
    pairs = {split: _choose_pair(group, shapes, options) for split, group in groups.items()}
    splits = {split: _read_pair(classes, *pair) for split, pair in pairs.items()}
    if not (options.inputs or options.label):  # Else the user has passed the others over.
        files = [file for pair in pairs.values() for file in pair]
    return Found(splits, f"arrays in {options.source}", files + read)


def _key(file: File) -> str:
    """Returns the array's name, as `numpy.load` gives it."""
    return file.parts[-1].removesuffix(".npy")


def _choose_pair(files: list[File], shapes: dict[File, tuple], options: Options) -> list[File]:
    """Chooses a split's images and any labels: by option, else by name, else by shape."""

    def choose(option: str, contents: str, among: list[File], *fitting: list[File]) -> File:
        choices = [[file for file in among if name_of(file).contents == contents], *fitting]
        if (wanted := getattr(options, option)) is not None:
            choices = [[file for file in files if wanted in (_key(file), file.parts[-1])]]
        for choice in choices:
            if len(choice) == 1:
                return choice[0]
        problem = "cannot tell which array" if wanted is None else f"no array {wanted!r}"
        raise DataError(
            f"{options.source}: {problem} holds the {contents}. Name one with `{option}=`: "
            f"{listed(f'{_key(file)} {shapes[file]}' for file in files)}."
        )

    wide = [file for file in files if math.prod(shapes[file][1:]) > 1]
    deep = [file for file in files if len(shapes[file]) > 2]
    images = choose("inputs", "images", files, wide, deep, files)
    others = [file for file in files if file is not images]
    flat = [file for file in others if file not in deep]
    if not options.without_labels and (options.label or flat or (others and not options.inputs)):
        return [images, choose("label", "labels", others, flat)]
    return [images]


def _read_pair(classes: tuple[str, ...] | None, file: File, labels: File | None = None) -> RawSplit:
    options = file.options
    raw = RawSplit(read_npy(file), None, str(file), classes=classes)
    if len(shape := raw.images.shape) < 2 or raw.images.dtype.kind in "US":
        raise DataError(
            f"{file}: holds {raw.images.dtype} of shape {shape}, not pictures. "
            "Are the pictures and the labels swapped? `inputs=` names the array of pictures."
        )
    if labels:
        raw.labels, raw.labels_name = read_npy(labels), str(labels)
        is_named_as_ids = not options.label and _IDS.search(_key(labels))
        if is_named_as_ids and len(np.unique(raw.labels)) == raw.labels.size > FEW_ROWS:
            raise DataError(
                f"{labels}: differs in every row, like an index. If it holds the labels, "
                'name it with `label=`; else pass `label="none"`, or leave it out with `ignore=`.'
            )
    elif options.shape and long_axes(shape) == long_axes(options.shape):
        raw.images = raw.images[None]
    elif not options.shape and (shape == shape[:1] * 2 or shape[2:] in ((1,), (3,))):
        raise DataError(
            f"{file}: its shape {shape} could be one picture or many. Pass the shape of "
            f"one picture: `shape={shape}` if the array is just one."
        )
    return raw


def _npy_header(file: File) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Returns the shape, whether the order is Fortran's, the dtype, and where the values start."""
    if not (start := first_bytes(file, _LONGEST_HEADER)).startswith(b"\x93NUMPY"):
        raise DataError(f"{file}: not a NumPy file: {describe(start)}.")
    header, forms = io.BytesIO(start), np.lib.format
    try:
        is_first_version = forms.read_magic(header) == (1, 0)
        parse = forms.read_array_header_1_0 if is_first_version else forms.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = parse(header)
    except Exception as error:  # The header is Python source, so a parser's errors come through.
        raise DataError(f"{file}: its header, from byte 8, is damaged ({error!s:.100}).") from None
    return tuple(map(int, shape)), is_fortran, dtype, header.tell()


def read_npy(file: File) -> np.ndarray:
    """NumPy parses only the header; `numpy.load` would allocate whatever that promises."""
    shape, is_fortran, dtype, start = _npy_header(file)
    if dtype.hasobject:
        raise DataError(
            f"{file}: holds pickled Python objects, which could run code. "
            "Save arrays of numbers or text: numpy.stack(pictures), labels.astype(str)."
        )
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise DataError(f"{file}: its values have type {dtype}, not plain numbers or text.")
    if min(shape, default=1) <= 0:
        raise DataError(f"{file}: holds nothing: its shape is {shape}.")
    values = read_array(file, start, shape, dtype)
    if dtype.kind == "U" and values.view(dtype.str[0] + "u4").max() > 0x10FFFF:
        raise DataError(f"{file}: its text is damaged: it is not Unicode.")
    return values.reshape(shape, order="F" if is_fortran else "C")


def read_idx_files(files: list[File], options: Options) -> Found:
    splits: Splits = {}
    needs_labels = len(files) > 1 and not options.without_labels
    for split, pair in idx_pairs(files := choose_set(files)).items():
        splits[split] = raw = read_idx_pair(pair)
        if needs_labels and raw.labels is None:
            advice = '`label="none"` loads the images alone'
            raise DataError(f"{raw.name}: the file of its labels is missing. {advice}.")
        mark_if_emnist(raw, pair["images"].parts[-1])
    preset = recognised(splits)
    is_kmnist = "kmnist" in map(str.lower, Path(files[0].name).parts[-3:])
    is_kmnist &= all(raw.labels is None or raw.labels.max() < 10 for raw in splits.values())
    classes = KMNIST if is_kmnist else None
    for raw in splits.values():
        raw.classes = raw.classes or (preset.classes if preset else classes)
    title = f"{preset.title}, from " if preset else ""
    return Found(splits, f"{title}IDX files in {options.source}", files)


def idx_pairs(files: list[File]) -> dict[str, dict[str, File]]:
    """Files are compared by their values, since QMNIST has its labels in two forms."""
    return pair_up(
        files, lambda file: _read_idx(file, name_of(file).contents or "images").tobytes()
    )


def read_idx_pair(pair: dict[str, File]) -> RawSplit:
    if not (images := pair.get("images")):
        raise DataError(f"{pair['labels']} holds labels, but the file of their images is missing.")
    raw = RawSplit(_read_idx(images, "images"), None, str(images), scale=255)
    if (labels := pair.get("labels")) and not images.options.without_labels:
        raw.labels, raw.labels_name = _read_idx(labels, "labels"), str(labels)
    return raw


def _read_idx(file: File, contents: str) -> np.ndarray:
    """Reads "images" (count, height, width) or "labels" (count,), as bytes.

    The format is two zero bytes, a dtype, a rank, a big-endian size an axis, then the values.
    """
    if len(start := first_bytes(file, 64)) < 4 or start[:2] != b"\0\0":
        raise DataError(f"{file}: not an IDX file: {describe(start)}.")
    code, rank = start[2:4]
    if (code, rank) not in _IDX_FORMS:
        raise DataError(
            f"{file}: has {rank} axes of IDX type {code:#04x}, but labels have 1 and images 3, "
            "of type 0x08 (unsigned bytes)."
        )
    held, dtype = _IDX_FORMS[code, rank]
    if held != contents:
        raise DataError(f"{file}: holds {held}, not {contents}. Are the two files swapped?")
    if len(start) < 4 + 4 * rank:
        raise DataError(f"{file}: cut short inside its header. Get it again.")
    if 0 in (shape := struct.unpack_from(f">{rank}I", start, 4)):
        raise DataError(f"{file}: holds no {contents}: its shape is {shape}.")
    if rank == 2 and shape[1] != _QMNIST_COLUMNS:  # Its first column may be anything.
        raise DataError(f"{file}: has {shape[1]:,} columns of labels, where QMNIST's files have 8.")
    values = read_array(file, 4 + 4 * rank, shape, np.dtype(dtype)).reshape(shape)
    if rank != 2:
        return values
    labels = values[:, 0]
    if (is_odd := (labels < 0) | (labels > 255)).any():
        at = int(is_odd.argmax())
        raise DataError(f"{file}: example {at:,} has the label {labels[at]}, not 0 to 255.")
    return labels.astype(np.uint8)


def read_cifar(files: list[File], options: Options) -> Found:
    """Reads CIFAR's records: a label byte (two in CIFAR-100), then 32 x 32 bytes for each colour.

    `files` may include the lists of the classes' names.
    """
    lists = {file.parts[-1]: file for file in files if file.kind != "CIFAR"}
    files = sorted((f for f in files if f.kind == "CIFAR"), key=lambda f: natural_key(f.parts[-1]))
    found: dict[str, dict[File, np.ndarray]] = defaultdict(dict)
    seen: dict[tuple[str, str], File] = {}
    width = total = 0
    for file in files:
        split, records = name_of(file).split or "train", _cifar_records(file, lists)
        width = width or records.shape[1]
        twin = seen.setdefault((split, file.parts[-1].removesuffix(".gz")), file)
        if records.shape[1] != width or (twin is not file and digest(twin) != digest(file)):
            raise two_readings(files[0] if twin is file else twin, file)
        if twin is file:
            found[split][file], total = records, total + records.size
            options.check_bytes(total, f"{file}: with the files before it, it holds")
    count, kind = width - CIFAR_PIXELS, (options.label or "").lower().removesuffix("_label")
    if kind not in ("", "none") and (count == 1 or kind not in ("coarse", "fine")):
        advice = 'is "fine" or "coarse"' if count == 2 else "is not needed: a record has one label"
        raise DataError(f"{files[0]}: `label=` {advice}, but it is {options.label!r}.")
    at = 0 if kind == "coarse" else count - 1
    classes = None
    if names := lists.get(CLASS_FILES[count, at]):
        classes = tuple(text.strip() for block in blocks_of_lines(names) for _, text in block)
        if twice := [name for name, uses in Counter(classes).items() if uses > 1]:
            raise DataError(f"{names}: names two classes {quoted(twice[0])}.")
    splits = {}
    for split, held in found.items():
        records, name = np.concatenate(list(held.values())), listed(map(str, held), 1)
        images = records[:, count:].reshape(-1, 3, 32, 32)
        labels = None if options.without_labels else records[:, at]
        splits[split] = RawSplit(images, labels, name, scale=255, classes=classes)
    title = f"CIFAR's binary files {listed(file.parts[-1] for file in files)}"
    return Found(splits, f"{title} in {options.source}", [*files, *lists.values()])


def _cifar_records(file: File, lists: dict[str, File]) -> np.ndarray:
    with _files.opened(file) as stream:
        if problem := _files.failed_download(stream.peek(300)[:300]):
            raise ValueError(f"not one of CIFAR's files: {problem}.")
        values = np.frombuffer(stream.read(), np.uint8)
    counts = {count for (count, _), name in CLASS_FILES.items() if name in lists} or {1, 2}
    counts = {1} if re.match(_files.CIFAR_10, file.parts[-1]) else counts
    widths = [count + CIFAR_PIXELS for count in sorted(counts)]
    if not (fitting := [width for width in widths if not len(values) % width]):
        raise DataError(
            f"{file}: its {len(values):,} bytes are no whole number of CIFAR's records, of "
            f"{' or '.join(f'{w:,}' for w in widths)} bytes. It may be cut short; get it again."
        )
    if fitting[1:]:
        raise DataError(
            f"{file}: could be CIFAR-10's or CIFAR-100's. Put the set's file of class names beside "
            f"it: {CLASS_FILES[1, 0]} or {CLASS_FILES[2, 1]}."
        )
    return values.reshape(-1, fitting[0])
