"""The pictures in the files that `predict` is given."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import purenet as pn
from experiments._command import warn
from experiments._data_options import _Reading, in_flags
from experiments._verdicts import visible

_PICTURE_NAME = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgpn]m|hei[cf]|avif)$", re.I)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingOptions(_Reading):
    """How to read a table or an array. Labels in it are passed over."""

    # The run decides these.
    classes: tyro.conf.Suppress[None] = None
    subset: tyro.conf.Suppress[None] = None
    size: tyro.conf.Suppress[None] = None
    channels: tyro.conf.Suppress[None] = None


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    """One picture to classify. `row` counts from 1 in a table, and is None for a picture file."""

    file: str
    row: int | None
    picture: np.ndarray

    def __str__(self) -> str:
        return self.file if self.row is None else f"{self.file}, row {self.row}"


def questions_in(
    files: Sequence[str], shape: tuple[int, int, int], options: ReadingOptions, faults: list[str]
) -> Iterator[Question]:
    """Adds to `faults` for each file that cannot be read, and goes on with the next."""
    for given in files:
        for file in _pictures_under(_path(given), faults) if _path(given).is_dir() else [given]:
            try:
                if _PICTURE_NAME.search(file):
                    picture = pn.data.read_picture(_path(file), max_pixels=options.max_pixels)
                    yield Question(file, None, picture)
                else:
                    pictures = _rows(_path(file), shape, options)
                    yield from (Question(file, row, p) for row, p in enumerate(pictures, 1))
            except pn.data.DataError as error:
                faults.append(in_flags(str(error)))


def _path(name: str) -> Path:
    """A tilde that names no home, as in `~scan.png`, is part of the file's name."""
    path = Path(os.path.expanduser(name))
    return path.absolute() if str(path).startswith("~") else path


def _pictures_under(folder: Path, faults: list[str]) -> list[str]:
    files = [
        str(path)
        for path in sorted(folder.rglob("*"))
        if not path.is_dir() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]
    pictures = list(filter(_PICTURE_NAME.search, files))
    if not pictures:
        faults.append(f"{folder}: holds no pictures; name a table by its own file")
    elif others := len(files) - len(pictures):
        warn(f"{visible(str(folder))}: passed over {others:,} of its files, not named as pictures")
    return pictures


def _rows(path: Path, shape: tuple[int, int, int], options: ReadingOptions) -> np.ndarray:
    reading: dict[str, Any] = dataclasses.asdict(options) | {"label": options.label or "none"}
    data = None
    if options.shape is None:  # A flat row is likeliest to be a picture of the run's own shape.
        with contextlib.suppress(pn.data.DataError):
            data = pn.data.load(path, **dict[str, Any](reading, shape=shape))
    data = data or pn.data.load(path, **reading)
    if data.test is not None or data.unlabelled is not None:
        raise pn.data.DataError(f"{path}: holds several splits. Save the one to predict by itself.")
    return data.train[0]
