"""Convolution and its gradients in the forms that XLA runs fast on a CPU.

Inside a loop XLA has a fast convolution for one layout only, channels-last with an HWIO kernel, and
autodiff's gradients have others. So each gradient is rewritten as that convolution or as a matrix
product. The barriers stop XLA from folding the transposes back in.

A value reaches only the results whose windows hold it. A form that multiplies others by zeros would
spread a NaN or an infinity, so it runs under `_if_finite`.

All functions take and return float32 or wider, since a CPU has no faster arithmetic.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution import cpu_groups, cpu_phases, cpu_spread, cpu_windows, reference
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.pooling import cpu as pooling

MOST_PHASES = 9  # More would each be too small a convolution, and slow to compile.


def forward(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if not 1 < geometry.groups < x.shape[-1]:
        return _directly(geometry, x, kernel)
    dense = functools.partial(_directly, Geometry(geometry.window))
    bundled = functools.partial(cpu_groups.forward, dense, geometry.groups, x, kernel)
    return _if_finite(x, bundled, lambda: _directly(geometry, x, kernel))


def pooled(
    geometry: Geometry, x: jax.Array, kernel: jax.Array, pool: Callable[[jax.Array], Arrays]
) -> Arrays:
    """`pool` of the convolution: the maximum, and perhaps the winners."""

    def directly() -> Arrays:
        return tuple(pool(_directly(geometry, x, kernel)))

    def spread() -> Arrays:
        assert geometry.pool is not None
        both = pooling.best_of_cells(geometry.pool, cpu_spread.cells(geometry, x, kernel))
        return both[: len(jax.eval_shape(directly))]

    if not cpu_spread.suits_forward(geometry, kernel):
        return directly()
    return _if_finite(x, spread, directly)


def input_gradient(geometry: Geometry, kernel: jax.Array, *gradient: jax.Array) -> jax.Array:
    """`gradient` is the output's, or behind a pool the pooled one and the winners."""

    def directly() -> jax.Array:
        full = _unpooled(geometry, *gradient)
        return _transposed(Geometry(geometry.window, geometry.groups), kernel, full)

    if not cpu_spread.suits_input_gradient(geometry, *kernel.shape[-2:]):
        return directly()
    spread = functools.partial(cpu_spread.input_gradient, geometry, kernel, *gradient)
    if all(side % 2 for side in geometry.window.size):  # Then its blocks fill a pool's window.
        return spread()
    return _if_finite(gradient[0], spread, directly)


def kernel_gradient(geometry: Geometry, x: jax.Array, *gradient: jax.Array) -> jax.Array:
    """`gradient` is the output's, or behind a pool the pooled one and the winners."""
    window, groups = geometry.window, geometry.groups
    ins, outs = x.shape[-1], gradient[0].shape[-1]
    if cpu_spread.suits_kernel_gradient(geometry, ins, outs):
        window, wide = cpu_spread.strided(window), cpu_spread.side_by_side(*gradient)
        return cpu_spread.gathered(cpu_windows.kernel_gradient(window, x, wide))
    full = _unpooled(geometry, *gradient)
    if 1 < groups < ins:
        dense = functools.partial(kernel_gradient, Geometry(window))
        return cpu_groups.kernel_gradient(dense, groups, x, full)
    if groups > 1:
        return cpu_windows.depthwise_gradient(window, x, full)
    if set(window.strides) == {1} and 2 * outs <= ins and window.cells > 1:
        # Copying out the gradient's windows is less work, and gives the turned kernel's gradient.
        return reference.turned(cpu_windows.kernel_gradient(_back(window), full, x), 1)
    return cpu_windows.kernel_gradient(window, x, full)


def _directly(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    window, groups = geometry.window, geometry.groups
    if groups == 1 and window.cells == 1:
        [cell] = pooling.cells(window, x, 0)
        return cell @ kernel.reshape(kernel.shape[-2:])
    if 1 < groups == x.shape[-1] and window.cells <= cpu_groups.MOST_TAPS:
        return cpu_groups.depthwise(window, x, kernel)
    return reference.forward(geometry, x, kernel)


def _transposed(geometry: Geometry, kernel: jax.Array, gradient: jax.Array) -> jax.Array:
    """The input gradient with no pool."""
    window, groups = geometry.window, geometry.groups
    phases = math.prod(window.strides)
    if phases == 1:
        return _turned(Geometry(_back(window), groups), gradient, kernel)
    dilated = functools.partial(_with_gaps, geometry, kernel, gradient)
    if set(window.dilation) != {1}:
        return dilated()
    one_by_one = functools.partial(cpu_phases.one_by_one, _turned, geometry, kernel, gradient)
    exact = one_by_one if phases <= MOST_PHASES else dilated
    narrow = kernel.shape[-2] <= cpu_windows.FEW_CHANNELS or phases > MOST_PHASES
    if groups > 1 or not (narrow or window.size == window.strides):
        return exact()
    as_channels = functools.partial(cpu_phases.as_channels, _directly, window, kernel, gradient)
    if any(map(operator.mod, window.size, window.strides)):  # It pads the kernel with zeros.
        return _if_finite(gradient, as_channels, exact)
    return as_channels()


def _with_gaps(geometry: Geometry, kernel: jax.Array, gradient: jax.Array) -> jax.Array:
    """The input gradient as one convolution, of a gradient with zeros between its strides."""
    window, padding = geometry.window, _back(geometry.window).padding
    if any(low < 0 for low, _ in padding):  # The reference keeps such padding away from XLA.
        return reference.input_gradient(geometry, kernel, gradient)
    return lax.conv_general_dilated(
        gradient,
        barrier(reference.turned(kernel, geometry.groups)),
        (1,) * window.rank,
        padding,
        window.strides,
        window.dilation,
        reference.channels_last(window.rank),
        geometry.groups,
    )


def _turned(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return forward(geometry, x, barrier(reference.turned(kernel, geometry.groups)))


def _if_finite(x: jax.Array, fast: Callable[[], Any], exact: Callable[[], Any]) -> Any:
    """`fast()` if all of x is finite, and else `exact()`."""
    return lax.cond(jnp.isfinite(x.sum()), fast, exact)


def _back(window: Window) -> Window:
    """The window in which the turned kernel takes a gradient, spread by the strides, back to x."""
    axes = zip(
        window.input, window.output, window.reach, window.strides, window.padding, strict=True
    )
    padding = tuple(
        (reach - 1 - low, length + low - 1 - (count - 1) * stride)
        for length, count, reach, stride, (low, _) in axes
    )
    return Window(window.output, window.size, (1,) * window.rank, padding, window.dilation)


def _unpooled(geometry: Geometry, gradient: jax.Array, *winners: jax.Array) -> jax.Array:
    return pooling.scatter(geometry.pool, gradient, *winners) if geometry.pool else gradient
