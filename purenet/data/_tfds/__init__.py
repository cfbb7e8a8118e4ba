"""Sets of tensorflow-datasets, by name."""

from purenet.data._tfds._source import read_tfds

__all__ = ["read_tfds"]
