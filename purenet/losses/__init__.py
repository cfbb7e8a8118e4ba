"""Losses and metrics: `f(outputs, targets)`, with one value for each example.

Each carries `check(output_shapes, targets)`, by which `fit` and `evaluate` refuse bad targets
before they start.
"""

from purenet.losses._classification import accuracy, cross_entropy
from purenet.losses._regression import squared_error

__all__ = ["accuracy", "cross_entropy", "squared_error"]
