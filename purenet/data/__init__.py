"""Data sets as NumPy arrays: float32 NHWC pictures in [0, 1], and int32 labels."""

from purenet.data._dataset import Dataset
from purenet.data._errors import DataError, DataUnavailableError
from purenet.data._mnist import mnist, mnist_sample

__all__ = ["DataError", "DataUnavailableError", "Dataset", "mnist", "mnist_sample"]
