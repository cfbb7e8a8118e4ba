"""The cache of arrays, which spares every later load the download and tfds's slow reading."""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from purenet.core import cache_folder, write_atomically
from purenet.data._errors import DataError
from purenet.data.download._array_file import FORMAT_VERSION, read_arrays

# Writes a file of arrays into the empty folder that it is given, and returns that file.
Maker = Callable[[Path], Path]
# Returns the arrays in such a file, or raises `DataError`.
Reader = Callable[[Path], dict[str, Any]]


def cache_path(name: str) -> Path:
    # With the format in the name, two versions of purenet never replace each other's files.
    return cache_folder() / "data" / f"{name}-v{FORMAT_VERSION}.npz"


def read_cache(path: Path, read: Reader = read_arrays) -> dict[str, Any] | None:
    """Returns None where there is no usable file. Needs no lock, since writes are atomic."""
    if not os.path.exists(path):
        return None
    try:
        return read(path)
    except DataError as error:
        warnings.warn(f"Ignoring a damaged cache. {error}", stacklevel=3)
        return None


def fill_cache(path: Path, make: Maker, read: Reader = read_arrays) -> dict[str, Any]:
    """Puts what `make` writes at `path`, unless another process gets there first."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            with contextlib.suppress(DataError):
                return read(path)
            workspace = stack.enter_context(_fresh_workspace(path))
        except OSError as error:
            warnings.warn(
                f"Cannot write the cache ({error}), so the next load will be as slow as this. "
                "Set PURENET_CACHE to a folder that can be written.",
                stacklevel=3,
            )
            return read(make(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        made = make(Path(workspace))
        splits = read(made)
        write_atomically(path, made.read_bytes())
        return splits


def _fresh_workspace(path: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder beside `path`, where the next run finds what a killed one left. Hold the lock."""
    prefix = f"{path.stem}.partial-"
    for left_by_killed_run in path.parent.glob(f"{prefix}*"):
        shutil.rmtree(left_by_killed_run, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent, ignore_cleanup_errors=True)
