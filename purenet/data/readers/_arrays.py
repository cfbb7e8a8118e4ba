"""Binary files of arrays: NumPy's `.npy` and `.npz`, IDX, and CIFAR's records."""

import io
import math
import re
import struct
import warnings
from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._labels import natural_key
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data._pixels import long_axes
from purenet.data.readers import _files
from purenet.data.readers._csv import FEW_ROWS, blocks_of_lines
from purenet.data.readers._files import CIFAR_PIXELS, File, describe, first_bytes, read_array
from purenet.data.readers._names import choose_set, name_of, two_readings, warn_of_skipped

_CLASS_NAMES = {"classes", "class_names", "label_names", "target_names"}
_IDS = re.compile(r"(?i)(id|idx|index|indice|name|file|path)s?$")
_LONGEST_HEADER = 10_000
_UNSIGNED_BYTE, _INT32 = 0x08, 0x0C
_QMNIST_COLUMNS = 8  # The class, then the writer and more.
_CONTENTS = {1: "labels", 3: "images"}  # By the number of axes.
# By the number of label bytes, and which of them is read.
CLASS_FILES = {
    (1, 0): "batches.meta.txt",
    (2, 0): "coarse_label_names.txt",
    (2, 1): "fine_label_names.txt",
}


def read_array_files(files: list[File], source: str, options: Options) -> Found:
    """Works out which of NumPy's arrays hold the images and the labels of which split."""
    shapes = {file: _npy_header(file)[0] for file in files}
    files = [file for file in files if shapes[file]] or files  # A lone number is a version or so.
    classes = None
    for file in [file for file in files if _key(file).lower() in _CLASS_NAMES and len(files) > 2]:
        names = _read_npy(file).ravel().tolist()
        names = [n.decode(errors="replace") if isinstance(n, bytes) else n for n in names]
        if isinstance(names[0], str) and len(set(names)) == len(names):
            classes = tuple(names)
            files.remove(file)
    wanted = options.inputs or (None if options.without_labels else options.label)
    counts = Counter(name_of(file).split for file in files)
    if options.subset or (not wanted and any(counts) and max(counts.values()) > 2):
        files = choose_set(files, source, options.subset)
    groups: dict[str, list[File]] = defaultdict(list)
    for file in files:
        groups[name_of(file).split or "train"].append(file)
    found = [group for group in groups.values() if any(_key(f) == wanted for f in group)]
    if wanted and len(found) < 2:  # A name such as x_train picks its split too.
        groups = {"train": found[0] if found else files}
    splits = {split: _read_split(group, shapes, source, options) for split, group in groups.items()}
    for raw in splits.values():
        raw.classes = classes
    return splits, f"arrays in {source}"


def check_spare_arrays(files: list[File], splits: Splits, read: File) -> None:
    """Refuses arrays of further images beside `splits`, which come from `read` and its like.

    A mean image, a list of classes and a copy of a split's images need no word. The others, such as
    weights, get a warning.
    """
    size, skipped = next(iter(splits.values())).images[0].size, []
    for file in files:
        try:
            values = _read_npy(file)
        except DataError:
            skipped.append(file)
            continue
        is_copy = any(np.array_equal(values.ravel(), raw.images.ravel()) for raw in splits.values())
        if is_copy or values.size == size or values.dtype.kind in "US":
            continue
        if (values.ndim > 2 or values.shape[1:] == (size,)) and values.min() >= 0:
            raise two_readings(read, file)
        skipped.append(file)
    warn_of_skipped(skipped, "of other arrays")


def _key(file: File) -> str:
    """Returns the array's name, as `numpy.load` gives it."""
    return file.parts[-1].removesuffix(".npy")


def _read_split(
    files: list[File], shapes: dict[File, tuple], source: str, options: Options
) -> RawSplit:
    """Chooses a split's images and labels: by option, else by name, else by shape."""

    def choose(option: str, wanted: str | None, *choices: list[File]) -> File:
        """Returns the file that is `wanted`, or else the first of `choices` that holds just one."""
        if wanted is not None:
            choices = ([file for file in files if wanted in (_key(file), file.parts[-1])],)
        for choice in choices:
            if len(choice) == 1:
                return choice[0]
        problem = "cannot tell which array" if wanted is None else f"no array {wanted!r}"
        raise DataError(
            f"{source}: {problem} holds the {'labels' if option == 'label' else 'pictures'}. Name "
            f"one with `{option}=`: {listed(f'{_key(file)} {shapes[file]}' for file in files)}."
        )

    def named(contents: str, among: list[File]) -> list[File]:
        return [file for file in among if name_of(file).contents == contents]

    wide = [file for file in files if math.prod(shapes[file][1:]) > 1]
    deep = [file for file in files if len(shapes[file]) > 2]
    file = choose("inputs", options.inputs, named("images", files), wide, deep, files)
    others = [other for other in files if other is not file]
    flat = [other for other in others if other not in deep]
    labels_file = None
    if not options.without_labels and (options.label or flat or (others and not options.inputs)):
        labels_file = choose("label", options.label, named("labels", others), flat)
    if options.inputs is None and options.label is None:
        warn_of_skipped([other for other in others if other is not labels_file], "of other arrays")
    images = _read_npy(file)
    if images.ndim < 2 or images.dtype.kind in "US":
        raise DataError(
            f"{file}: holds {images.dtype} of shape {images.shape}, not pictures. "
            "Are the pictures and the labels swapped? `inputs=` names the array of pictures."
        )
    if labels_file is not None:
        labels = _read_npy(labels_file)
        is_named_as_ids = not options.label and _IDS.search(_key(labels_file))
        if is_named_as_ids and len(np.unique(labels)) == labels.size > FEW_ROWS:
            raise DataError(
                f"{labels_file}: differs in every row, like an index. If it holds the labels, "
                'name it with `label=`; else pass `label="none"`, or leave it out with `ignore=`.'
            )
        return RawSplit(images, labels, str(file), str(labels_file))
    if options.shape and long_axes(images.shape) == long_axes(options.shape):
        images = images[None]
    elif not options.shape and (
        images.shape == images.shape[:1] * 2 or (images.ndim == 3 and images.shape[2] in (1, 3))
    ):
        raise DataError(
            f"{file}: its shape {images.shape} could be one picture or many. Pass the shape of "
            f"one picture: `shape={images.shape}` if the array is just one."
        )
    return RawSplit(images, None, str(file))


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


def _read_npy(file: File) -> np.ndarray:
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


def read_idx_pair(pair: dict[str, File], *, needs_labels: bool = True) -> RawSplit:
    """Reads one split, from {"images": file, "labels": file}."""
    if not (images := pair.get("images")):
        raise DataError(f"{pair['labels']} holds labels, but the file of their images is missing.")
    raw = RawSplit(read_idx(images, "images"), None, str(images), scale=255)
    if images.options.without_labels:
        return raw
    if labels := pair.get("labels"):
        raw.labels, raw.labels_name = read_idx(labels, "labels"), str(labels)
    elif needs_labels:
        advice = '`label="none"` loads the images alone'
        raise DataError(f"{images}: the file of its labels is missing. {advice}.")
    return raw


def read_idx(file: File, contents: str) -> NDArray[np.uint8]:
    """Reads "images" (count, height, width) or "labels" (count,), packed or not.

    The format is two zero bytes, a dtype, a rank, a big-endian size an axis, then the values.
    """
    if len(start := first_bytes(file, 64)) < 4 or start[:2] != b"\0\0":
        raise DataError(f"{file}: not an IDX file: {describe(start)}.")
    kind, rank = start[2:4]
    is_qmnist = (kind, rank, contents) == (_INT32, 2, "labels")
    if not is_qmnist and kind != _UNSIGNED_BYTE:
        raise DataError(f"{file}: its values have IDX type {kind:#04x}, not 0x08 (unsigned bytes).")
    if not is_qmnist and rank not in _CONTENTS:
        raise DataError(f"{file}: has {rank} axes, but labels have 1 and images 3.")
    if (held := _CONTENTS.get(rank, contents)) != contents:
        raise DataError(f"{file}: holds {held}, not {contents}. Are the two files swapped?")
    if len(start) < 4 + 4 * rank:
        raise DataError(f"{file}: cut short inside its header. Get it again.")
    if 0 in (shape := struct.unpack_from(f">{rank}I", start, 4)):
        raise DataError(f"{file}: holds no {contents}: its shape is {shape}.")
    if not is_qmnist:
        return read_array(file, 4 + 4 * rank, shape, np.dtype(np.uint8)).reshape(shape)
    if shape[1] != _QMNIST_COLUMNS:
        raise DataError(f"{file}: has {shape[1]:,} columns of labels, where QMNIST's files have 8.")
    labels = read_array(file, 4 + 4 * rank, shape, np.dtype(">i4"))[::_QMNIST_COLUMNS]
    if (is_odd := (labels < 0) | (labels > 255))[at := int(is_odd.argmax())]:
        raise DataError(f"{file}: example {at:,} has the label {labels[at]}, not 0 to 255.")
    return labels.astype(np.uint8)


def read_cifar(files: list[File], source: str, options: Options) -> Found:
    """Reads CIFAR's records: a label byte (two in CIFAR-100), then 32 x 32 bytes for each colour.

    `files` may include the lists of the classes' names.
    """
    lists = {file.parts[-1]: file for file in files if file.parts[-1] in CLASS_FILES.values()}
    files = [file for file in files if file.kind == "CIFAR"]
    description = f"CIFAR's binary files {listed(file.parts[-1] for file in files)} in {source}"
    found: dict[str, dict[File, np.ndarray]] = defaultdict(dict)
    seen: dict[tuple[str, str], File] = {}
    width = total = 0
    for file in (files := sorted(files, key=lambda file: natural_key(file.parts[-1]))):
        split, records = name_of(file).split or "train", _cifar_records(file, lists)
        width = width or records.shape[1]
        twin = seen.setdefault((split, file.parts[-1].removesuffix(".gz")), file)
        if records.shape[1] != width:
            raise two_readings(files[0], file)
        if twin is file:
            found[split][file], total = records, total + records.size
            options.check_bytes(total, f"{file}: with the files before it, it holds")
        elif not np.array_equal(records, found[split][twin]):
            raise two_readings(twin, file)
    count, kind = width - CIFAR_PIXELS, (options.label or "").lower().removesuffix("_label")
    if kind not in ("", "none") and (count == 1 or kind not in ("coarse", "fine")):
        advice = 'is "fine" or "coarse"' if count == 2 else "is not needed: a record has one label"
        raise DataError(f"{files[0]}: `label=` {advice}, but it is {options.label!r}.")
    at, classes = 0 if kind == "coarse" else count - 1, None
    if names := lists.get(CLASS_FILES[count, at]):
        classes = tuple(text.strip() for block in blocks_of_lines(names) for _, text in block)
        if twice := [name for name, uses in Counter(classes).items() if uses > 1]:
            raise DataError(f"{names}: names two classes {quoted(min(twice))}.")
    splits = {}
    for split, held in found.items():
        records, name = np.concatenate(list(held.values())), listed(map(str, held), 1)
        images = records[:, count:].reshape(-1, 3, 32, 32)
        labels = None if options.without_labels else records[:, at]
        splits[split] = RawSplit(images, labels, name, scale=255, classes=classes)
    return splits, description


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
