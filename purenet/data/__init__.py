"""Data sets as NumPy arrays: float32 NHWC pictures in [0, 1], and int32 labels."""

from purenet.core import cache_folder
from purenet.data import augment
from purenet.data._dataset import Dataset
from purenet.data._errors import DataError, DataUnavailableError
from purenet.data._lazy import LazyPictures
from purenet.data._load import load
from purenet.data._mnist import mnist, mnist_sample
from purenet.data._normalization import Normalization
from purenet.data._split import split
from purenet.data.readers._mask import read_mask
from purenet.data.readers._picture import read_picture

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
    "read_mask",
    "read_picture",
    "split",
]
