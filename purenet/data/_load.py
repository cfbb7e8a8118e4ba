"""`load`, and its presets `mnist` and `mnist_sample`.

A reader returns each split as a `RawSplit`, with the values as they are stored. `_assemble` then
converts the labels and the pixels of all splits to one form.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from purenet.data._dataset import Dataset, Found, LazyPictures, RawSplit
from purenet.data._labels import to_labels
from purenet.data._normalization import Normalization
from purenet.data._options import DataError, Options, checked_options
from purenet.data._pixels import to_images
from purenet.data._published import DIGITS
from purenet.data._tfds import read_arrays, read_preset, read_tfds
from purenet.data.readers._images import decode_splits
from purenet.data.readers._sources import read_path

SAMPLE_PATH = Path(__file__).parent / "sample" / "mnist.npz"


def load(
    source: str | os.PathLike[str],
    *,
    label: str | int | None = None,
    inputs: str | None = None,
    ignore: str | Sequence[str | int] | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    encoding: str | None = None,
    classes: str | Sequence[str] | None = None,
    subset: str | None = None,
    shape: str | Sequence[int] | None = None,
    transpose: bool | None = None,
    scale: float | None = None,
    size: str | int | Sequence[int] | None = None,
    crop: float | None = None,
    interpolation: str | None = None,
    channels: int | None = None,
    normalization: Normalization | None = None,
    lazy: bool = False,
    max_bytes: int | None = None,
    max_ratio: float | None = None,
    max_pixels: int | None = None,
) -> Dataset:
    """Loads images and labels from a file, a folder, an archive or `"tfds:NAME[:SPLIT]"`.

    It holds nothing out: `.test` is None unless the source has a test split. Most sources need no
    option, and the error for an ambiguous one names the option that settles it. Archives are read
    in place (a tar into memory), and pickles are never read.

        data = pn.data.load("digit-recognizer.zip")
        data = pn.data.load("scans", size=28, channels=1)
        data = pn.data.load("photos", size=224, crop=0.875, interpolation="bicubic", lazy=True)

    Args:
        source: IDX or CIFAR files, `.npy` or `.npz`, a CSV or TSV, images in a folder a class or
            beside a table of their names, or a set of tensorflow-datasets.
        label: The column (its name, its number from 1, "first" or "last"), array or tfds feature
            that holds the labels; CIFAR-100's "fine" or "coarse". "none" loads the images alone.
        inputs: The array or tfds feature that holds the images, or the column that names them.
        ignore: Columns to leave out, by name or number; or files and folders, as "raw" or "*.txt".
        header: Whether a table's first row names its columns, where it could be either.
        skip_lines: How many lines to skip at the top of a table.
        encoding: A table's encoding, if it is not UTF-8, UTF-16 or UTF-32.
        classes: The labels that may occur, in the order in which to number them; or names for the
            labels 0, 1, 2 and so on; or the tags that a label may list.
        subset: Which of several sets of tables or arrays to read, such as EMNIST's "letters".
        shape: How one example is stored: (height, width), (height, width, channels) or
            (channels, height, width). A flat row is otherwise a grey square.
        transpose: Whether to swap rows and columns in a table or array. By default, only EMNIST is
            transposed.
        scale: The pixel scale of a table or array: the value of white, which becomes 1.0. By
            default it is 255, or 1 if no value is larger. Image files state their own.
        size: Stretches every image to this side, or (height, width).
        crop: Keeps an image's proportions: resizes its shorter side to `size / crop`, and cuts
            `size` out of the centre. With this or `interpolation`, 8-bit images get exactly the
            pixels that timm and torchvision give.
        interpolation: "nearest", "bilinear" (the default), "bicubic" or "lanczos", as in Pillow.
        channels: Converts every image to grey (1) or colour (3).
        normalization: Is applied last, so the pixels leave [0, 1]. One of three channels makes
            grey images colour.
        lazy: Whether each split is a `LazyPictures`, which decodes images as they are read. For a
            large grey set, pass `channels=1`: else `load` decodes every file in search of a colour.
        max_bytes: The limit on a file once unpacked, and on the images as float32: 16 GiB. One
            line of a table may take 1/1024 of it.
        max_ratio: The limit on how many times larger a file unpacks, past 64 MiB: 200.
        max_pixels: The limit on one image file: 150 million.

    Raises:
        DataError: The source is missing, damaged, ambiguous or past a limit.
        DataUnavailableError: A tfds set is not on this machine and cannot be downloaded.
    """
    options = checked_options(**locals())
    try:
        with ExitStack() as closing:
            if isinstance(source, str) and source.startswith("tfds:"):
                return _assemble(read_tfds(options), options, closing)
            if not options.source or "://" in options.source:
                raise DataError(f"{source!r} is no path. Give a file or a folder on this machine.")
            return _assemble(read_path(options, closing), options, closing)
    except MemoryError:
        raise DataError(f"{source}: too large for this machine's free memory.") from None


def mnist(path: str | os.PathLike[str] | None = None) -> Dataset:
    """Loads MNIST: 60,000 training and 10,000 test digits, in their published order.

    It takes the first of: the IDX files in the folder `path` or `$PURENET_DATA/mnist`; the cache of
    an earlier download; a download through tfds, which `PURENET_OFFLINE=1` forbids. It never falls
    back to other data. The download (11.6 MB) is verified by SHA-256 and honours `HTTPS_PROXY` and
    `REQUESTS_CA_BUNDLE`. It retries a busy server, and gives up after 7 s of silence.

        images, labels = pn.data.mnist().train  # (60000, 28, 28, 1) float32, (60000,) int32

    Args:
        path: A folder with the four IDX files, gzipped or not. If they hold another set of ten
            classes, `source` says that it is not MNIST.

    Raises:
        DataError: A file is missing, damaged or of the wrong kind.
        DataUnavailableError: MNIST is not on this machine and cannot be downloaded.
    """
    hint = "pn.data.mnist_sample() is a smaller set of real digits that needs no download."
    splits, origin = read_preset("mnist", path, hint)
    source = origin.removeprefix("from ") if splits["train"].notes else f"MNIST, {origin}"
    return _assemble(Found(splits, source), Options(classes=DIGITS))


def mnist_sample() -> Dataset:
    """Loads the bundled sample of MNIST: 800 training and 200 test images of each digit.

    Its accuracies are not comparable with those on the full set. It needs no network.

        images, labels = pn.data.mnist_sample().train  # (8000, 28, 28, 1) float32, (8000,) int32
    """
    source = "the bundled sample of MNIST (8,000 training and 2,000 test digits)"
    return _assemble(Found(read_arrays(SAMPLE_PATH), source), Options(classes=DIGITS))


def _assemble(found: Found, options: Options, closing: ExitStack | None = None) -> Dataset:
    """Gives each split its field of the `Dataset`, and converts its labels and pixels."""
    splits, description, _ = found
    if len(splits) > 1 and "train" not in splits:
        raise DataError(f"{description}: has two splits, but none to train on. Load one by itself.")
    ordered = [splits[split] for split in ("train", "test", "validation") if split in splits]
    fields = {"train": ordered[0]}
    for raw in ordered[1:]:
        next_field = "validation" if "test" in fields else "test"
        field = "unlabelled" if raw.labels is None else next_field
        if field in fields or (field != "unlabelled" and ordered[0].labels is None):
            raise DataError(
                f"{ordered[0].name if field not in fields else raw.name}: has no labels, and only "
                "a test split may lack them. Say where they are with `label=`, or load one split."
            )
        fields[field] = raw

    labels, classes = to_labels(ordered, options)
    if closing and ordered[0].images.dtype == object:
        images, scale = decode_splits(fields, options, closing), 255.0
    else:
        images, scale = to_images(fields, options)
    notes = list(dict.fromkeys(note for raw in ordered for note in raw.notes))
    if "test" in fields and fields["test"] is splits.get("validation"):
        notes.append("its validation split is the test split")
    if "unlabelled" in fields and ordered[0].labels is not None:
        notes.append(f"{len(fields['unlabelled'].images):,} more pictures have no labels")
    examples = {
        field: _examples(images[field], labels.get(raw), raw, options)
        for field, raw in fields.items()
    }
    unlabelled = examples.get("unlabelled")
    return Dataset(
        train=examples["train"],
        test=examples.get("test"),
        validation=examples.get("validation"),
        unlabelled=unlabelled if options.lazy else unlabelled and unlabelled[0],
        classes=classes,
        scale=scale,
        source=description + (f" ({'; '.join(notes)})" if notes else ""),
    )


def _examples(images: Any, labels: Any, raw: RawSplit, options: Options) -> Any:
    def normalized(batch: np.ndarray) -> np.ndarray:
        if normalization := options.normalization:
            if len(normalization.mean) != batch.shape[3]:
                raise DataError(
                    f"{raw.name}: the pictures have {batch.shape[3]} channels, but the "
                    f"normalization has {len(normalization.mean)}. `channels=` converts them."
                )
            batch -= np.array(normalization.mean, np.float32)
            batch /= np.array(normalization.deviation, np.float32)
        return batch

    if not options.lazy:
        return normalized(images), labels
    rows = np.arange(len(raw.images))
    normalized(images(rows[:0]))  # To refuse other channels now, and not at the first read.
    return LazyPictures(lambda rows: normalized(images(rows)), rows, labels)
