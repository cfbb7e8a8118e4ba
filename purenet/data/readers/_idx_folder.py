"""A folder of four IDX files: the images and the labels of two splits."""

from pathlib import Path

import numpy as np

from purenet.data._dataset import Splits, StoredSplit
from purenet.data._errors import DataError, listed
from purenet.data._options import Options
from purenet.data.readers._files import file_at
from purenet.data.readers._idx import read_idx
from purenet.data.readers._names import kind_by_name, name_of, pair_up

FILE_NAMES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}


def read_idx_folder(folder: Path, *, class_count: int) -> Splits:
    try:
        files = [file_at(path) for path in sorted(folder.iterdir()) if path.is_file()]
    except OSError as error:
        raise DataError(f"{folder}: {error.strerror}. Expected the folder of IDX files.") from error
    files = [file for file in files if kind_by_name(file) == "IDX" and file.parts[0][0] != "."]
    if len({name_of(file).set for file in files}) > 1:
        raise DataError(f"{folder} holds {listed(map(str, files))}. Keep one set in a folder.")
    found = pair_up(files, Options())
    splits = {}
    for split, names in FILE_NAMES.items():
        pair = [found.get(split, {}).get(contents) for contents in ("images", "labels")]
        if missing := [name for name, file in zip(names, pair, strict=True) if not file]:
            raise DataError(f"{folder} lacks {', '.join(missing)} (packed or unpacked).")
        splits[split] = read_idx_split(*(Path(str(file)) for file in pair), class_count=class_count)
    train_size, test_size = (split.images.shape[1:3] for split in splits.values())
    if train_size != test_size:
        raise DataError(
            f"{found['test']['images']}: its pictures have size {test_size}, "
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
