"""Data sets as NumPy arrays: float32 NHWC images in [0, 1], and int32 labels."""

from purenet.core import cache_folder
from purenet.data import augment
from purenet.data._dataset import Dataset, LazyPictures, pad, split
from purenet.data._load import load, mnist, mnist_sample
from purenet.data._normalization import Normalization
from purenet.data._options import DataError, DataUnavailableError
from purenet.data.augment._transforms import augmented, changes_targets, for_loss, label_checks
from purenet.data.readers._images import read_mask, read_picture

# The manual's names. The others above are for `train`.
__all__ = [
    "DataError",
    "DataUnavailableError",
    "Dataset",
    "LazyPictures",
    "Normalization",
    "augment",
    "cache_folder",
    "load",
    "mnist",
    "mnist_sample",
    "pad",
    "read_mask",
    "read_picture",
    "split",
]
