"""Convolution in plain XLA; the gradients are JAX's own transposes of it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from purenet.kernels._window import Window
from purenet.kernels.convolution.geometry import Geometry


def channels_last(rank: int) -> tuple[str, str, str]:
    spatial = "DHW"[-rank:]
    return f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"


def forward(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    window: Window = geometry.window
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=channels_last(window.rank),
        feature_group_count=geometry.groups,
        precision=lax.Precision.HIGHEST if geometry.exact else lax.Precision.DEFAULT,
    )


def input_gradient(geometry: Geometry, kernel: jax.Array, gradient: jax.Array) -> jax.Array:
    shape = (gradient.shape[0], *geometry.window.input, kernel.shape[-2] * geometry.groups)
    x = jax.ShapeDtypeStruct(shape, gradient.dtype)
    return jax.linear_transpose(lambda x: forward(geometry, x, kernel), x)(gradient)[0]


def kernel_gradient(geometry: Geometry, x: jax.Array, gradient: jax.Array) -> jax.Array:
    shape = (*geometry.window.size, x.shape[-1] // geometry.groups, gradient.shape[-1])
    kernel = jax.ShapeDtypeStruct(shape, gradient.dtype)
    return jax.linear_transpose(functools.partial(forward, geometry, x), kernel)(gradient)[0]


def rectify(bias: jax.Array, best: jax.Array, *winners: jax.Array) -> tuple[jax.Array, ...]:
    """Bias and ReLU commute with the maximum, so they run after it, on fewer values.

    A window that ReLU turns off loses its winner, and so passes no gradient.
    """
    y = best + bias
    return jnp.maximum(y, 0).astype(best.dtype), *(jnp.where(y > 0, w, -1) for w in winners)
