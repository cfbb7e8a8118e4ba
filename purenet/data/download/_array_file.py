"""Our file of arrays, for the cache and the bundled sample: a versioned `.npz` with no pickle."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from purenet.data._dataset import SPLIT_NAMES, Splits, StoredSplit
from purenet.data._errors import DataError

FORMAT_VERSION = 1


def write_arrays(file: BinaryIO, splits: Splits, *, compress: bool = False) -> None:
    arrays: dict[str, Any] = {"format_version": np.int32(FORMAT_VERSION)}
    for name, split in splits.items():
        arrays |= {f"{name}_images": split.images, f"{name}_labels": split.labels}
    (np.savez_compressed if compress else np.savez)(file, **arrays)


def read_arrays(path: Path) -> Splits:
    with opened_arrays(path) as arrays:
        return {
            name: _checked(arrays[f"{name}_images"], arrays[f"{name}_labels"])
            for name in SPLIT_NAMES
        }


@contextlib.contextmanager
def opened_arrays(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"])) != FORMAT_VERSION:
                raise ValueError(f"it has format {version}; this purenet reads {FORMAT_VERSION}")
            yield arrays  # The zip's own CRC-32 is what notices a changed byte.
    except MemoryError:
        raise
    except Exception as error:  # On damage, zipfile and NumPy raise a dozen unrelated types.
        raise DataError(f"{path} cannot be used: {error}") from error


def _checked(images: np.ndarray, labels: np.ndarray) -> StoredSplit:
    are_bytes = images.dtype == labels.dtype == np.uint8
    if not are_bytes or images.ndim != 4 or labels.shape != images.shape[:1]:
        raise ValueError("its arrays are not pictures with a label each")
    return StoredSplit(images, labels)
