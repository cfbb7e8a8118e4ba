"""Reads the images in the files, folders and tables that `predict` is given."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from experiments._images import BUILT_IN, Reading, in_flags
from purenet.data import DataError, Dataset, load, read_picture
from purenet.program import StoredRun, warn
from purenet.text import printable

_IMAGE_NAME = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgpn]m|hei[cf]|avif)$", re.I)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingOptions(Reading):
    """How to read a table or an array. Labels in it are passed over."""

    # The run decides these.
    classes: tyro.conf.Suppress[None] = None
    subset: tyro.conf.Suppress[None] = None
    size: tyro.conf.Suppress[None] = None
    channels: tyro.conf.Suppress[None] = None


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    """One image to classify. `row` counts from 1 in a table, and is None for an image file."""

    file: str
    row: int | None
    image: np.ndarray

    def __str__(self) -> str:
        return self.file if self.row is None else f"{self.file}, row {self.row}"


def inputs_in(
    files: Sequence[str],
    shape: tuple[int, int, int],
    options: ReadingOptions,
    run: StoredRun,
    faults: list[str],
) -> Iterator[Input]:
    """Adds to `faults` for each file that cannot be read, and goes on with the next."""
    for given in files:
        for file in _images_under(_path(given), faults) if _path(given).is_dir() else [given]:
            try:
                if _IMAGE_NAME.search(file):
                    image = read_picture(_path(file), max_pixels=options.max_pixels)
                    yield Input(file, None, image)
                else:
                    images = _rows(_path(file), shape, options, run)
                    yield from (Input(file, row, p) for row, p in enumerate(images, 1))
            except DataError as error:
                faults.append(in_flags(str(error)))


def _path(name: str) -> Path:
    """A tilde that names no home, as in `~scan.png`, is part of the file's name."""
    path = Path(os.path.expanduser(name))
    return path.absolute() if str(path).startswith("~") else path


def _images_under(folder: Path, faults: list[str]) -> list[str]:
    files = list(map(str, _files_under(folder, (), faults)))
    images = list(filter(_IMAGE_NAME.search, files))
    if not images:
        faults.append(f"{folder}: holds no pictures; name a table by its own file")
    elif others := len(files) - len(images):
        warn(
            f"{printable(str(folder))}: passed over {others:,} of its files, not named as pictures"
        )
    return images


def _files_under(folder: Path, above: tuple[Path, ...], faults: list[str]) -> Iterator[Path]:
    """Follows links, except those back to a folder whose files are already being listed."""
    try:
        paths = [] if folder.resolve() in above else sorted(folder.iterdir())
    except OSError as error:
        faults.append(f"{folder}: cannot be read ({error.strerror})")
        return
    for path in (path for path in paths if not path.name.startswith(".")):
        if os.path.isdir(path):
            yield from _files_under(path, (*above, folder.resolve()), faults)
        else:
            yield path


def _rows(
    path: Path, shape: tuple[int, int, int], options: ReadingOptions, run: StoredRun
) -> np.ndarray:
    """Reads a table at the run's pixel scale, so that no row's answer depends on another row."""
    usual = 255 if run.flags.get("data") in BUILT_IN else None
    pixel_scale = options.scale or run.flags.get("scale") or run.notes.get("scale", usual)
    reading, data = _loaded(path, shape, dataclasses.replace(options, scale=pixel_scale), run.flags)
    if data.test is not None or data.unlabelled is not None:
        raise DataError(f"{path}: holds several splits. Save the one to predict by itself.")
    images, stored_one = data.train[0], np.divide(1, data.scale, dtype=np.float32)
    if options.scale or not 0 < images.max() <= stored_one:
        return images
    if ((images > 0) & (images < stored_one)).any():  # Fractions up to 1 state their own scale.
        return load(path, **dict[str, Any](reading, scale=1)).train[0]
    if pixel_scale is None:
        raise DataError(
            f"{path}: holds only zeros and ones, and the run does not say what its white was. "
            "Pass `scale=1` or `scale=255`."
        )
    return images


def _loaded(
    path: Path, shape: tuple[int, int, int], options: ReadingOptions, had: dict[str, Any]
) -> tuple[dict[str, Any], Dataset]:
    """Loads with the first options that fit: the run's columns or none, its shape or another."""
    typed = {key: value for key, value in dataclasses.asdict(options).items() if value is not None}
    layout = ["label", "ignore", "inputs", "encoding"]
    # What is skipped at the top of the run's own table might be an image in another.
    if os.path.realpath(path) == os.path.realpath(had.get("data") or ""):
        layout += ["header", "skip_lines"]
    # A flat row has the run's shape if it fits, but only --shape tells the order of its colours.
    is_known = shape[2] == 1 or _is_one_image(path, shape)
    shapes = dict.fromkeys([*filter(None, [had.get("shape"), is_known and shape]), None])
    errors = []
    for stored_shape, columns in itertools.product(shapes, (layout, [])):
        reading = {key: had.get(key) for key in ("transpose", *columns)} | {"shape": stored_shape}
        reading = _without_labels(reading | typed)
        try:
            return reading, load(path, **reading)
        except DataError as error:
            errors.append(error)
    # The others come of options that nobody gave for this file.
    raise next((error for error in errors[1::2] if error.option != "shape"), errors[-1])


def _is_one_image(path: Path, shape: tuple[int, int, int]) -> bool:
    try:
        return np.lib.format.open_memmap(path, "r").shape == shape
    except (OSError, ValueError):
        return False


def _without_labels(reading: dict[str, Any]) -> dict[str, Any]:
    """The column of labels is left out unread, since it may be empty or hold anything."""
    label = reading.get("label") or "none"
    left_out = [name for name in (reading.get("ignore"), label) if name and name.lower() != "none"]
    return reading | {"label": "none", "ignore": ",".join(left_out) or None}
