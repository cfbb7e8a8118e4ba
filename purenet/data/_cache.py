"""The cache of arrays, which spares every later load the download and tfds's slow reading.

A cache file is a versioned `.npz` with no pickle, as the bundled sample is. It holds `SPLIT_images`
and `SPLIT_labels`. The file of a prepared tfds set adds `classes`, `notes` and `SPLIT_white`, which
is the pixel scale of decoded images and else 0.
"""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from purenet.core import cache_folder, write_atomically
from purenet.data._dataset import SPLIT_NAMES, RawSplit, Splits
from purenet.data._options import DataError

FORMAT_VERSION = 1


def cache_path(name: str) -> Path:
    # With the format in the name, two versions of purenet never replace each other's files.
    return cache_folder() / "data" / f"{name}-v{FORMAT_VERSION}.npz"


def read_cache(path: Path) -> Splits | None:
    """Returns None where there is no usable file. It needs no lock, since writes are atomic."""
    if not os.path.exists(path):
        return None
    try:
        return read_arrays(path)
    except DataError as error:
        warnings.warn(f"Ignoring a damaged cache. {error}", stacklevel=3)
        return None


def fill_cache(path: Path, make: Callable[[Path], Path]) -> Splits:
    """Stores the file that `make(empty_folder)` returns, unless another process is faster."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            with contextlib.suppress(DataError):
                return read_arrays(path)
            workspace = stack.enter_context(_fresh_workspace(path))
        except OSError as error:
            warnings.warn(
                f"Cannot write the cache ({error}), so the next load will be as slow as this. "
                "Set PURENET_CACHE to a folder that can be written.",
                stacklevel=3,
            )
            return read_arrays(make(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        made = make(Path(workspace))
        splits = read_arrays(made)
        write_atomically(path, made.read_bytes())
        return splits


def _fresh_workspace(path: Path) -> tempfile.TemporaryDirectory[str]:
    """Makes a folder beside `path`, and removes those that killed runs left. Hold the lock."""
    prefix = f"{path.stem}.partial-"
    for left_by_killed_run in path.parent.glob(f"{prefix}*"):
        shutil.rmtree(left_by_killed_run, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent, ignore_cleanup_errors=True)


def read_arrays(path: Path) -> Splits:
    """Reads a cache file. The zip's own CRC-32 is what notices a changed byte."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"])) != FORMAT_VERSION:
                raise ValueError(f"it has format {version}; this purenet reads {FORMAT_VERSION}")
            if "classes" not in arrays:
                return {split: _preset_split(arrays, split) for split in ("train", "test")}
            return {s: _prepared_split(arrays, s) for s in SPLIT_NAMES if f"{s}_images" in arrays}
    except MemoryError:
        raise
    except Exception as error:  # On damage, zipfile and NumPy raise a dozen unrelated types.
        raise DataError(f"{path} cannot be used: {error}") from error


def _preset_split(arrays: Mapping[str, np.ndarray], split: str) -> RawSplit:
    images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
    are_bytes = images.dtype == labels.dtype == np.uint8
    if not are_bytes or images.ndim != 4 or labels.shape != images.shape[:1]:
        raise ValueError("its arrays are not pictures with a label each")
    return RawSplit(images=images, labels=labels, name=split, scale=255)


def _prepared_split(arrays: Mapping[str, np.ndarray], split: str) -> RawSplit:
    scale = float(arrays[f"{split}_white"])
    return RawSplit(
        images=arrays[f"{split}_images"],
        labels=arrays.get(f"{split}_labels"),
        name=split,
        scale=scale or None,
        is_cropped=bool(scale),  # The job has decoded them, to `size`.
        classes=tuple(arrays["classes"].tolist()) or None,
        notes=tuple(arrays["notes"].tolist()),
    )
