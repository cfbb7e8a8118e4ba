"""Measures the training pictures, for recipes and for `predict`."""

from collections.abc import Sequence

import numpy as np

import purenet as pn
from experiments._recipe import Profile

_PICTURES_JUDGED = 2000


def of(pictures: np.ndarray, classes: Sequence[str]) -> Profile:
    height, width, channels = pictures.shape[1:]
    statistics = pn.data.Normalization.fit(pictures)
    return Profile(
        shape=(height, width, channels),
        classes=tuple(classes),
        mean=statistics.mean,
        deviation=statistics.deviation,
        mnist_form=have_mnist_form(pictures),
    )


def have_mnist_form(pictures: np.ndarray) -> bool:
    """True of MNIST's strokes, and false of Fashion-MNIST's clothes, which reach the edge."""
    if pictures.shape[1:] != (28, 28, 1):
        return False
    some = pictures[:: max(len(pictures) // _PICTURES_JUDGED, 1), :, :, 0]
    edge = np.ones((28, 28), bool)
    edge[1:-1, 1:-1] = False
    if some[:, edge].mean() > 0.005 or not 0.02 < some.mean() < 0.25:
        return False
    ink, places = np.maximum(some.sum((1, 2)), 1e-6), np.arange(28) - 13.5
    off_centre = np.hypot(some.sum(2) @ places / ink, some.sum(1) @ places / ink)
    return bool(np.median(off_centre) < 2.5 and np.median(some.max((1, 2))) > 0.5)
