"""Losses and metrics: `f(outputs, targets)`, with one value for each example.

Each carries `check(output_shapes, targets)`, by which `fit` and `evaluate` refuse bad targets
before they start. Those with options are classes, whose instances are equal when their options are.
"""

from purenet.losses._binary import BinaryCrossEntropy, binary_accuracy, binary_cross_entropy
from purenet.losses._classification import CrossEntropy, TopKAccuracy, accuracy, cross_entropy
from purenet.losses._regression import HuberError, absolute_error, huber_error, squared_error

__all__ = [
    "BinaryCrossEntropy",
    "CrossEntropy",
    "HuberError",
    "TopKAccuracy",
    "absolute_error",
    "accuracy",
    "binary_accuracy",
    "binary_cross_entropy",
    "cross_entropy",
    "huber_error",
    "squared_error",
]
