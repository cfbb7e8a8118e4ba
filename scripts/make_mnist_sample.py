"""Makes the bundled sample from MNIST's IDX files: python -m scripts.make_mnist_sample FOLDER."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from purenet.data._load import SAMPLE_PATH
from purenet.data._published import PRESETS, recognised
from purenet.data._tfds import FORMAT_VERSION, read_preset_folder

IMAGES_A_DIGIT = {"train": 800, "test": 200}


def balanced_rows(labels: np.ndarray, images_a_digit: int) -> np.ndarray:
    """Takes each digit's images at even steps, since the test set's first half is harder."""
    chosen = []
    for digit in np.unique(labels):
        rows = np.flatnonzero(labels == digit)
        chosen.append(rows[np.arange(images_a_digit) * len(rows) // images_a_digit])
    return np.sort(np.concatenate(chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST's four IDX files")
    folder = parser.parse_args().folder
    splits = read_preset_folder(folder, PRESETS["mnist"])
    if recognised(splits) is not PRESETS["mnist"]:
        parser.error(f"the files in {folder} are not the published MNIST")
    arrays: dict[str, Any] = {"format_version": np.int32(FORMAT_VERSION)}
    for split, count in IMAGES_A_DIGIT.items():
        images, labels = splits[split].images, np.asarray(splits[split].labels)
        rows = balanced_rows(labels, count)
        arrays |= {f"{split}_images": images[rows], f"{split}_labels": labels[rows]}
    np.savez_compressed(SAMPLE_PATH, **arrays)
    print(f"Wrote {SAMPLE_PATH} ({SAMPLE_PATH.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
