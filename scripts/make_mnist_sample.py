"""Makes the bundled sample from MNIST's IDX files: python -m scripts.make_mnist_sample FOLDER."""

import argparse
from pathlib import Path

import numpy as np

from purenet.data._dataset import StoredSplit
from purenet.data._mnist import DIGITS, SAMPLE_PATH, published_title
from purenet.data.download._array_file import write_arrays
from purenet.data.readers._idx_folder import read_idx_folder

PICTURES_A_DIGIT = {"train": 800, "test": 200}


def balanced_sample(split: StoredSplit, pictures_a_digit: int) -> StoredSplit:
    """Takes each digit's pictures at even steps, since the test set's first half is harder."""
    chosen = []
    for digit in range(len(DIGITS)):
        rows = np.flatnonzero(split.labels == digit)
        chosen.append(rows[np.arange(pictures_a_digit) * len(rows) // pictures_a_digit])
    rows = np.sort(np.concatenate(chosen))
    return StoredSplit(split.images[rows], split.labels[rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST's four IDX files")
    folder = parser.parse_args().folder
    splits = read_idx_folder(folder, class_count=len(DIGITS))
    if published_title(splits) != "MNIST":
        parser.error(f"the files in {folder} are not the published MNIST")
    sample = {name: balanced_sample(splits[name], n) for name, n in PICTURES_A_DIGIT.items()}
    with SAMPLE_PATH.open("wb") as file:
        write_arrays(file, sample, compress=True)
    print(f"Wrote {SAMPLE_PATH} ({SAMPLE_PATH.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
