"""Convolution, pooling and elementwise folds on bare, channels-last arrays.

Each op has a plain XLA reference, a tuned CPU path and Pallas GPU kernels, and works under every
JAX transform. Nothing here needs the rest of purenet, so Flax and Equinox models can call it.
"""

from purenet.kernels._choices import Choice, Choices
from purenet.kernels._explain import explain
from purenet.kernels._settings import (
    batch_axis,
    current_implementation,
    emulate,
    implementation,
    pin,
)
from purenet.kernels._tuning import tune
from purenet.kernels.convolution.api import conv, conv_relu_pool, conv_transpose
from purenet.kernels.fold.api import combine
from purenet.kernels.pooling.api import avg_pool, max_pool

__all__ = [
    "Choice",
    "Choices",
    "avg_pool",
    "batch_axis",
    "combine",
    "conv",
    "conv_relu_pool",
    "conv_transpose",
    "current_implementation",
    "emulate",
    "explain",
    "implementation",
    "max_pool",
    "pin",
    "tune",
]
