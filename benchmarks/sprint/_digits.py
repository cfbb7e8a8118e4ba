"""The one file from which both contenders read their digits."""

from pathlib import Path

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]


def write(path: Path, train: Pair, test: Pair) -> None:
    """In the form of Keras's `mnist.npz`, not compressed."""
    x_train, x_test = (np.rint(x[..., 0] * 255).astype(np.uint8) for x, _ in (train, test))
    np.savez(path, x_train=x_train, y_train=train[1], x_test=x_test, y_test=test[1])


def read(path: str) -> list[Pair]:
    """The training and the test pair, with float32 images: (count, height, width, 1)."""
    with np.load(path) as file:
        return [
            (file[f"x_{split}"][..., None] / np.float32(255), file[f"y_{split}"])
            for split in ("train", "test")
        ]


def seed_of(turn: int) -> int:
    """The timed turns, which follow the one that compiles, have seeds 0, 1, 2, ..."""
    return max(turn - 1, 0)
