"""Max and average pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from purenet import kernels
from purenet.layers._checks import check_window, spatial_input
from purenet.layers._layer import Layer
from purenet.layers._scope import Scope


class _Pool(Layer):
    window: tuple[int, ...]
    _: dataclasses.KW_ONLY
    strides: int | Sequence[int] | None = None
    padding: str | int | Sequence[tuple[int, int]] = "VALID"

    def __post_init__(self) -> None:
        check_window(f"{type(self).__name__}'s window", self.window)


class MaxPool(_Pool):
    """The largest value of each window. Strides default to the window, not to 1.

    The first winner takes the gradient, and NaN passes on. x: (batch, *spatial, channels).
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = spatial_input(x, self.window)
        return kernels.max_pool(x, self.window, strides=self.strides, padding=self.padding)


class AvgPool(_Pool):
    """The mean of each window, padding left out. Strides default to the window, not to 1.

    x: (batch, *spatial, channels).
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = spatial_input(x, self.window)
        return kernels.avg_pool(x, self.window, strides=self.strides, padding=self.padding)
