"""Small made-up IDX files, written without the code under test."""

import gzip
import struct

import numpy as np

TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"


def made_up_arrays(train_count=6, test_count=3):
    random = np.random.default_rng(0)
    return {
        TRAIN_IMAGES: random.integers(0, 256, (train_count, 28, 28), np.uint8),
        TRAIN_LABELS: random.integers(0, 10, train_count, np.uint8),
        TEST_IMAGES: random.integers(0, 256, (test_count, 28, 28), np.uint8),
        TEST_LABELS: random.integers(0, 10, test_count, np.uint8),
    }


def idx_header(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


def idx_bytes(array):
    return idx_header(*array.shape) + array.tobytes()


def packed(array):
    return gzip.compress(idx_bytes(array), compresslevel=1)


def write_folder(folder, arrays, *, rename=str, encode=packed):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        (folder / rename(name)).write_bytes(encode(array))
    return folder


def assert_holds(data, arrays):
    for (images, labels), pixels, digits in [
        (data.train, arrays[TRAIN_IMAGES], arrays[TRAIN_LABELS]),
        (data.test, arrays[TEST_IMAGES], arrays[TEST_LABELS]),
    ]:
        expected = (pixels[..., None] / 255.0).astype(np.float32)
        np.testing.assert_array_equal(images, expected, strict=True)
        np.testing.assert_array_equal(labels, digits.astype(np.int32), strict=True)
