"""NumPy arrays: which of several hold the pictures and the labels of which split."""

import dataclasses
import io
import math
import warnings
from collections import Counter, defaultdict

import numpy as np

from purenet.data._errors import DataError, listed
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._pixels import long_axes
from purenet.data.readers._files import File
from purenet.data.readers._names import choose_set, name_of, warn_of_skipped
from purenet.data.readers._stream import Stream, describe, opened

_CLASS_NAMES = {"classes", "class_names", "label_names", "target_names"}
_LONGEST_HEADER = 10_000


def read_array_files(files: list[File], source: str, options: Options) -> dict[str, Part]:
    shapes = {}
    for file in files:
        with opened(file, options) as stream:
            shapes[file] = _parse_header(stream)[0]
    files = [file for file in files if shapes[file]] or files  # A lone number is a version or so.
    classes = None
    for file in [file for file in files if _key(file).lower() in _CLASS_NAMES and len(files) > 2]:
        names = _read_npy(file, options).ravel().tolist()
        names = [n.decode(errors="replace") if isinstance(n, bytes) else n for n in names]
        if isinstance(names[0], str) and len(set(names)) == len(names):
            classes = tuple(names)
            files.remove(file)
    return {
        split: dataclasses.replace(_read(group, shapes, source, options), classes=classes)
        for split, group in _by_split(files, source, options).items()
    }


def _key(file: File) -> str:
    """The array's name, as `numpy.load` gives it."""
    return file.parts[-1].removesuffix(".npy")


def _by_split(files: list[File], source: str, options: Options) -> dict[str, list[File]]:
    is_named = options.inputs or (options.label and not options.without_labels)
    splits = Counter(name_of(file).split for file in files)
    if options.subset or (not is_named and any(splits) and max(splits.values()) > 2):
        files = choose_set(files, source, options)
    groups: dict[str, list[File]] = defaultdict(list)
    for file in files:
        groups[name_of(file).split or "train"].append(file)
    if is_named:  # A name such as x_train picks its split too.
        wanted = options.inputs or options.label or ""
        found = {split: group for split, group in groups.items() if wanted in map(_key, group)}
        if len(found) < 2:
            return {"train": next(iter(found.values()), files)}
    return groups


def _read(files: list[File], shapes: dict[File, tuple], source: str, options: Options) -> Part:
    """One split's pictures and, if it has any, labels: by option, else by name, else by shape."""

    def choose(option: str, wanted: str | None, *choices: list[File]) -> File:
        """The file that is `wanted`, or else the first of `choices` that holds just one."""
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

    pictures = [file for file in files if math.prod(shapes[file][1:]) > 1]
    deep = [file for file in files if len(shapes[file]) > 2]
    file = choose("inputs", options.inputs, named("images", files), pictures, deep, files)
    others = [other for other in files if other is not file]
    flat = [other for other in others if other not in deep]
    labels_file = None
    if not options.without_labels and (options.label or flat or (others and not options.inputs)):
        labels_file = choose("label", options.label, named("labels", others), flat)
    if options.inputs is None and options.label is None:
        warn_of_skipped([other for other in others if other is not labels_file], "of other arrays")
    images = _read_npy(file, options)
    if images.ndim < 2 or images.dtype.kind in "US":
        raise DataError(
            f"{file}: holds {images.dtype} of shape {images.shape}, not pictures. "
            "Are the pictures and the labels swapped? `inputs=` names the array of pictures."
        )
    if labels_file is not None:
        labels = _read_npy(labels_file, options)
        return Part(images=images, labels=labels, name=str(file), labels_name=str(labels_file))
    if options.shape and long_axes(images.shape) == long_axes(options.shape):
        images = images[None]
    elif not options.shape and (
        images.shape == images.shape[:1] * 2 or (images.ndim == 3 and images.shape[2] in (1, 3))
    ):
        raise DataError(
            f"{file}: its shape {images.shape} could be one picture or many. Pass the shape of "
            f"one picture: `shape={images.shape}` if the array is just one."
        )
    return Part(images=images, labels=None, name=str(file))


def _read_npy(file: File, options: Options) -> np.ndarray:
    """NumPy parses only the header; `numpy.load` would allocate whatever that promises."""
    with opened(file, options) as stream:
        shape, is_fortran, dtype = _parse_header(stream)
        if dtype.hasobject:
            raise ValueError(
                "holds pickled Python objects, which could run code. "
                "Save arrays of numbers or text: numpy.stack(pictures), labels.astype(str)."
            )
        if dtype.kind not in "biufUS" or not dtype.itemsize:
            raise ValueError(f"its values have type {dtype}, not plain numbers or text.")
        if min(shape, default=1) <= 0:
            raise ValueError(f"holds nothing: its shape is {shape}.")
        values = np.frombuffer(stream.read_rest(shape, dtype.itemsize), dtype)
        if dtype.kind == "U" and values.view(dtype.str[0] + "u4").max() > 0x10FFFF:
            raise ValueError("its text is damaged: it is not Unicode.")
        return values.reshape(shape, order="F" if is_fortran else "C")


def _parse_header(stream: Stream) -> tuple[tuple[int, ...], bool, np.dtype]:
    if not (start := stream.peek(_LONGEST_HEADER)[:_LONGEST_HEADER]).startswith(b"\x93NUMPY"):
        raise ValueError(f"not a NumPy file: {describe(start)}.")
    header, forms = io.BytesIO(start), np.lib.format
    try:
        is_first_version = forms.read_magic(header) == (1, 0)
        parse = forms.read_array_header_1_0 if is_first_version else forms.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = parse(header)
    except Exception as error:  # The header is Python source, so a parser's errors come through.
        raise ValueError(f"its header, from byte 8, is damaged ({str(error)[:100]}).") from error
    stream.read(header.tell())
    return tuple(map(int, shape)), is_fortran, dtype
