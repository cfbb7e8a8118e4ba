"""Convolution in plain XLA; the gradients are JAX's own transposes of it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.core import wide
from purenet.kernels._window import Pairs, Window
from purenet.kernels.convolution.geometry import Geometry


def channels_last(rank: int) -> tuple[str, str, str]:
    spatial = "DHW"[-rank:]
    return f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"


def forward(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    window = geometry.window
    if x.dtype == jnp.float64 and geometry.groups > 1 and kernel.shape[-2] == 1:
        # XLA would make this a dense convolution, whose zeros carry a NaN to every channel.
        x = lax.pad(x, np.zeros((), x.dtype), [*[(0, 0, 0)] * (x.ndim - 1), (0, 1, 1)])
        kernel = jnp.pad(kernel, [*[(0, 0)] * window.rank, (0, 1), (0, 0)])
    x, padding = _with_safe_padding(window, x)
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=channels_last(window.rank),
        feature_group_count=geometry.groups,
        precision=lax.Precision.HIGHEST if geometry.exact else lax.Precision.DEFAULT,
    )


def _with_safe_padding(window: Window, x: jax.Array) -> tuple[jax.Array, Pairs]:
    """Pads or crops x along each axis where XLA must not, and returns the padding that is left.

    On a CPU, jax 0.11 reads past the input's end if a convolution's low padding is negative. That
    of the input gradient is negative if this one is longer than the window.
    """
    axes = zip(window.padding, window.reach, strict=True)
    left = tuple(pair if 0 <= pair[0] < reach else (0, 0) for pair, reach in axes)
    if left == window.padding:
        return x, left
    widths = [(low, high, 0) for low, high in np.subtract(window.padding, left).tolist()]
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)]), left


def input_gradient(geometry: Geometry, kernel: jax.Array, gradient: jax.Array) -> jax.Array:
    shape = (gradient.shape[0], *geometry.window.input, kernel.shape[-2] * geometry.groups)
    x = jax.ShapeDtypeStruct(shape, gradient.dtype)
    return jax.linear_transpose(lambda x: forward(geometry, x, kernel), x)(gradient)[0]


def kernel_gradient(geometry: Geometry, x: jax.Array, gradient: jax.Array) -> jax.Array:
    shape = (*geometry.window.size, x.shape[-1] // geometry.groups, gradient.shape[-1])
    kernel = jax.ShapeDtypeStruct(shape, gradient.dtype)
    return jax.linear_transpose(functools.partial(forward, geometry, x), kernel)(gradient)[0]


def bias_gradient(gradient: jax.Array, winners: jax.Array) -> jax.Array:
    passed = jnp.where(winners >= 0, gradient.astype(wide(gradient.dtype)), 0)
    return passed.sum(range(gradient.ndim - 1))


def turned(kernel: jax.Array, groups: int) -> jax.Array:
    """The kernel of the transposed convolution: flipped, with input and output channels swapped."""
    *size, ins, outs = kernel.shape
    grouped = jnp.flip(kernel, range(len(size))).reshape(*size, ins, groups, outs // groups)
    return jnp.swapaxes(grouped, -1, -3).reshape(*size, outs // groups, groups * ins)


def rectify(
    dtype: Any, bias: jax.Array, best: jax.Array, *winners: jax.Array
) -> tuple[jax.Array, ...]:
    """Bias and ReLU commute with the maximum, so they run after it, on fewer values.

    A window that ReLU turns off loses its winner, and so passes no gradient.
    """
    y = best + jnp.broadcast_to(bias, best.shape)
    return jnp.maximum(y, 0).astype(dtype), *(jnp.where(y > 0, w, -1) for w in winners)
