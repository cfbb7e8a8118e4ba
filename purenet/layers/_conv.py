"""Convolution, plain and transposed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from purenet import kernels
from purenet.core import check_count
from purenet.layers._bias import biased
from purenet.layers._checks import check_window, spatial_input
from purenet.layers._initializers import Initializer, lecun_normal
from purenet.layers._layer import Layer, Scope


class _Convolution(Layer):
    features: int
    kernel_size: tuple[int, ...]
    _: dataclasses.KW_ONLY
    strides: int | Sequence[int] = 1
    padding: str | int | Sequence[tuple[int, int]] = "SAME"
    dilation: int | Sequence[int] = 1
    groups: int = 1
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    def __post_init__(self) -> None:
        kind = type(self).__name__
        check_count(f"{kind}'s features", self.features)
        check_window(f"{kind}'s kernel_size", self.kernel_size)
        check_count(f"{kind}'s groups", self.groups)
        if self.features % self.groups:
            raise ValueError(
                f"{kind}'s features ({self.features}) must be a multiple of groups ({self.groups})"
            )

    @property
    def _geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("strides", "padding", "dilation", "groups")}

    def _operands(self, scope: Scope, x: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The checked input, the kernel and the bias."""
        x = spatial_input(x, self.kernel_size)
        channels = x.shape[-1]
        if channels % self.groups:
            raise ValueError(
                f"expected a multiple of groups ({self.groups}) as channels, got {channels} "
                f"in shape {x.shape}; channels come last"
            )
        shape = (*self.kernel_size, channels // self.groups, self.features)
        kernel = scope.param("kernel", shape, self.kernel_init)
        bias = scope.param("bias", (self.features,), self.bias_init) if self.use_bias else None
        return x, kernel, bias


class Conv(_Convolution):
    """Channels-last convolution. `kernel_size` is a tuple, and its length gives the rank.

    x: (batch, *spatial, channels) -> (batch, *spatial, features).
    kernel: (*kernel_size, channels // groups, features). bias: (features,).
    `padding` is "SAME", "VALID", an int, or a (low, high) pair for each spatial axis.

        pn.Conv(32, (3, 3), strides=2)
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x, kernel, bias = self._operands(scope, x)
        return biased(kernels.conv(x, kernel, **self._geometry), bias)


class ConvTranspose(_Convolution):
    """The convolution that enlarges by `strides`: "SAME" multiplies each size by its stride.

    As in Flax, the kernel is not flipped and more padding gives a larger result; PyTorch has both
    the other way. Arguments and parameters are those of `Conv`.

        pn.ConvTranspose(32, (4, 4), strides=2)
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x, kernel, bias = self._operands(scope, x)
        return biased(kernels.conv_transpose(x, kernel, **self._geometry), bias)
