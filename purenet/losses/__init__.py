"""Losses and metrics: `f(outputs, targets)`, with one value for each example or a `Tally`.

Each carries `check(output_shapes, targets)`, by which `fit` and `evaluate` refuse bad targets
before they start. Those with options are classes, whose instances are equal when their options are.
"""

from purenet.losses._classification import (
    Accuracy,
    CrossEntropy,
    TopKAccuracy,
    accuracy,
    cross_entropy,
)
from purenet.losses._elementwise import (
    BinaryCrossEntropy,
    HuberError,
    absolute_error,
    binary_accuracy,
    binary_cross_entropy,
    huber_error,
    squared_error,
)
from purenet.losses._protocol import OfBatch, Tally, Weighted
from purenet.losses._slices import Head, note_head, slicing, without_gradient
from purenet.losses._whole_set import AUC, F1, ConfusionMatrix, IoU

__all__ = [
    "AUC",
    "F1",
    "Accuracy",
    "BinaryCrossEntropy",
    "ConfusionMatrix",
    "CrossEntropy",
    "HuberError",
    "IoU",
    "OfBatch",
    "Tally",
    "TopKAccuracy",
    "Weighted",
    "absolute_error",
    "accuracy",
    "binary_accuracy",
    "binary_cross_entropy",
    "cross_entropy",
    "huber_error",
    "squared_error",
]
