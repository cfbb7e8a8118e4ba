"""NumPy arrays: which of several hold the pictures and the labels of which split."""

import dataclasses

from purenet.data._errors import DataError, listed
from purenet.data._files import File
from purenet.data._names import choose_set, name_of, pair_up, warn_of_skipped
from purenet.data._npy import npy_shape, read_npy
from purenet.data._options import Options
from purenet.data._part import Part

_CLASS_NAMES = {"classes", "class_names", "label_names", "target_names"}


def read_array_files(files: list[File], source: str, options: Options) -> dict[str, Part]:
    shapes = {file: npy_shape(file, options) for file in files}
    files = [file for file in files if shapes[file]] or files  # A lone number is a version or so.
    classes = None
    for file in [file for file in files if _key(file).lower() in _CLASS_NAMES and len(files) > 2]:
        names = read_npy(file, options).ravel().tolist()
        if isinstance(names[0], str) and len(set(names)) == len(names):
            classes = tuple(names)
            files.remove(file)
    pairs = _pairs(files, shapes, source, options)
    parts = {split: _read(pair, options) for split, pair in pairs.items()}
    return {split: dataclasses.replace(part, classes=classes) for split, part in parts.items()}


def _key(file: File) -> str:
    return file.parts[-1].removesuffix(".npy")


def _pairs(
    files: list[File], shapes: dict[File, tuple[int, ...]], source: str, options: Options
) -> dict[str, dict[str, File]]:
    if len(files) == 1 and options.label is None and options.inputs is None:
        return {"train": {"images": files[0]}}
    is_named = options.inputs or (options.label and not options.without_labels)
    if not is_named and any(name_of(file).split for file in files):
        return pair_up(choose_set(files, source, options.subset))

    def choose(option: str, wanted: str | None, candidates: list[File]) -> File:
        contents = "labels" if option == "label" else "images"
        if wanted is not None:
            candidates = [file for file in files if wanted in (_key(file), file.parts[-1])]
        elif len(candidates) > 1:
            candidates = [file for file in candidates if name_of(file).contents == contents]
        if len(candidates) != 1:
            problem = "cannot tell which array" if wanted is None else f"no array {wanted!r}"
            arrays = listed(f"{_key(file)} {shapes[file]}" for file in files)
            message = (
                f"{source}: {problem} holds the {contents}. Name one with `{option}=`: {arrays}."
            )
            raise DataError(message, option=option)
        return candidates[0]

    images = choose("inputs", options.inputs, [file for file in files if len(shapes[file]) > 1])
    pair = {"images": images}
    others = [file for file in files if file is not images and len(shapes[file]) <= 2]
    if not options.without_labels and (others or options.label):
        pair["labels"] = choose("label", options.label, others)
    if options.inputs is None and options.label is None:
        warn_of_skipped([file for file in files if file not in pair.values()], "of other arrays")
    return {"train": pair}


def _read(pair: dict[str, File], options: Options) -> Part:
    if "images" not in pair:
        raise DataError(f"{pair['labels']} holds labels, but no array holds their pictures.")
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
    if images.shape == options.shape:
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
