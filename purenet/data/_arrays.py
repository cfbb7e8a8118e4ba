"""NumPy arrays: which of several hold the pictures and the labels of which split."""

import dataclasses
import math
from collections import Counter, defaultdict

from purenet.data._errors import DataError, listed
from purenet.data._files import File
from purenet.data._names import choose_set, name_of, warn_of_skipped
from purenet.data._npy import npy_shape, read_npy
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._pixels import long_axes

Shapes = dict[File, tuple[int, ...]]
_CLASS_NAMES = {"classes", "class_names", "label_names", "target_names"}


def read_array_files(files: list[File], source: str, options: Options) -> dict[str, Part]:
    shapes = {file: npy_shape(file, options) for file in files}
    files = [file for file in files if shapes[file]] or files  # A lone number is a version or so.
    classes = None
    for file in [file for file in files if _key(file).lower() in _CLASS_NAMES and len(files) > 2]:
        names = read_npy(file, options).ravel().tolist()
        names = [n.decode(errors="replace") if isinstance(n, bytes) else n for n in names]
        if isinstance(names[0], str) and len(set(names)) == len(names):
            classes = tuple(names)
            files.remove(file)
    pairs = _pairs(files, shapes, source, options)
    parts = {split: _read(pair, options) for split, pair in pairs.items()}
    return {split: dataclasses.replace(part, classes=classes) for split, part in parts.items()}


def _key(file: File) -> str:
    """The array's name, as `numpy.load` gives it."""
    return file.parts[-1].removesuffix(".npy")


def _has(files: list[File], key: str) -> bool:
    return any(_key(file) == key for file in files)


def _pairs(
    files: list[File], shapes: Shapes, source: str, options: Options
) -> dict[str, dict[str, File]]:
    """{split: {"images": file, "labels": file}}."""
    is_named = options.inputs or (options.label and not options.without_labels)
    splits = Counter(name_of(file).split for file in files)
    if options.subset or (not is_named and any(splits) and max(splits.values()) > 2):
        files = choose_set(files, source, options.subset)
    groups: dict[str, list[File]] = defaultdict(list)
    for file in files:
        groups[name_of(file).split or "train"].append(file)
    if is_named:  # A name such as x_train picks its split too.
        wanted = options.inputs or options.label or ""
        found = {split: group for split, group in groups.items() if _has(group, wanted)}
        if len(found) < 2:
            return {"train": _pair(next(iter(found.values()), files), shapes, source, options)}
    return {split: _pair(group, shapes, source, options) for split, group in groups.items()}


def _pair(files: list[File], shapes: Shapes, source: str, options: Options) -> dict[str, File]:
    """One split's "images" and, if it has any, "labels": by option, else by name, else by shape."""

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
            f"one with `{option}=`: {listed(f'{_key(file)} {shapes[file]}' for file in files)}.",
            option=option,
        )

    def named(contents: str, among: list[File]) -> list[File]:
        return [file for file in among if name_of(file).contents == contents]

    pictures = [file for file in files if math.prod(shapes[file][1:]) > 1]
    deep = [file for file in files if len(shapes[file]) > 2]
    images = choose("inputs", options.inputs, named("images", files), pictures, deep, files)
    pair = {"images": images}
    others = [file for file in files if file is not images]
    flat = [file for file in others if file not in deep]
    if not options.without_labels and (options.label or flat or named("labels", others)):
        pair["labels"] = choose("label", options.label, named("labels", others), flat)
    if options.inputs is None and options.label is None:
        warn_of_skipped([file for file in files if file not in pair.values()], "of other arrays")
    return pair


def _read(pair: dict[str, File], options: Options) -> Part:
    file, labels_file = pair["images"], None if options.without_labels else pair.get("labels")
    images = read_npy(file, options)
    if images.ndim < 2 or images.dtype.kind in "US":
        raise DataError(
            f"{file}: holds {images.dtype} of shape {images.shape}, not pictures. "
            "Are the pictures and the labels swapped? `inputs=` names the array of pictures.",
            option="inputs",
        )
    if labels_file is not None:
        labels = read_npy(labels_file, options)
        return Part(images=images, labels=labels, name=str(file), labels_name=str(labels_file))
    if options.shape and long_axes(images.shape) == long_axes(options.shape):
        images = images[None]
    elif not options.shape and (
        images.shape == images.shape[:1] * 2 or (images.ndim == 3 and images.shape[2] in (1, 3))
    ):
        raise DataError(
            f"{file}: its shape {images.shape} could be one picture or many. Pass the shape of "
            f"one picture: `shape={images.shape}` if the array is just one.",
            option="shape",
        )
    return Part(images=images, labels=None, name=str(file))
