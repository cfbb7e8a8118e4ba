"""A folder of four IDX files: the images and the labels of two splits."""

import re
from pathlib import Path

import numpy as np

from purenet.data._dataset import Splits, StoredSplit
from purenet.data._errors import DataError
from purenet.data._files import file_at
from purenet.data._idx import read_idx
from purenet.data._options import Options

FILE_NAMES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}


def read_idx_folder(folder: Path, *, class_count: int) -> Splits:
    try:
        files = sorted(entry for entry in folder.iterdir() if entry.is_file())
    except OSError as error:
        raise DataError(
            f"{folder}: {error.strerror}. Expected the folder that holds the four IDX files."
        ) from error
    found = {name: _find(files, name) for names in FILE_NAMES.values() for name in names}
    paths = {name: path for name, path in found.items() if path}
    if missing := [name for name in found if name not in paths]:
        raise DataError(f"{folder} lacks {', '.join(missing)} (packed or unpacked).")
    splits = {
        split: read_idx_split(paths[images], paths[labels], class_count=class_count)
        for split, (images, labels) in FILE_NAMES.items()
    }
    train_size, test_size = (split.images.shape[1:3] for split in splits.values())
    if train_size != test_size:
        raise DataError(
            f"{paths[FILE_NAMES['test'][0]]}: its pictures have size {test_size}, "
            f"but the training pictures have size {train_size}."
        )
    return splits


def read_idx_split(images_path: Path, labels_path: Path, *, class_count: int) -> StoredSplit:
    images = read_idx(file_at(images_path), "images", Options())
    labels = read_idx(file_at(labels_path), "labels", Options())
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} holds {len(images):,} images, "
            f"but {labels_path} holds {len(labels):,} labels."
        )
    if labels.max() >= class_count:
        index = int(np.argmax(labels >= class_count))
        raise DataError(
            f"{labels_path}: example {index:,} has label {labels[index]}, "
            f"but the classes are 0 to {class_count - 1}."
        )
    # EMNIST stores its pictures transposed, and only the file's name tells.
    if images_path.name.lower().startswith("emnist-"):
        images = np.ascontiguousarray(images.transpose(0, 2, 1))
    return StoredSplit(images[..., None], labels)


def _find(files: list[Path], name: str) -> Path | None:
    matches = [file for file in files if _usual_name(file) == name]
    if len({_stem(file) for file in matches}) > 1:
        raise DataError(
            f"{' and '.join(map(str, matches))} could each be {name}. Keep one set in a folder."
        )
    # Of a file and its packed twin, the shorter name is the unpacked one, which reads faster.
    return min(matches, key=lambda file: len(file.name), default=None)


def _stem(file: Path) -> str:
    return file.name.lower().removesuffix(".gz").replace(".idx", "-idx")


def _usual_name(file: Path) -> str:
    return re.sub(r"^emnist-[a-z]+-", "", _stem(file)).replace("test-", "t10k-") + ".gz"
