"""Convolution and its gradients in the forms that XLA runs fast on a CPU.

Inside a loop XLA has a fast convolution for one layout only, channels-last with an HWIO kernel, and
autodiff's gradients have others. So each gradient is rewritten as that convolution or as a matrix
product. The barriers stop XLA from folding the transposes back in.

All functions take and return float32 or wider, since a CPU has no faster arithmetic.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution import cpu_spread, cpu_winograd, reference
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.pooling import cpu as pooling
from purenet.kernels.pooling.reference import join_strides

FEW_CHANNELS = 4  # So few input channels are too narrow a side for a product.
MOST_PATCH_CELLS = 128  # Copying out larger windows would take too much memory.


def pooled(
    geometry: Geometry, x: jax.Array, kernel: jax.Array, pool: Callable[[jax.Array], Arrays]
) -> Arrays:
    """`pool` of the convolution: the maximum, and perhaps the winners."""

    def directly() -> Arrays:
        return tuple(pool(reference.forward(geometry, x, kernel)))

    def spread() -> Arrays:
        assert geometry.pool is not None
        both = pooling.best_of_cells(geometry.pool, cpu_spread.cells(geometry, x, kernel))
        return both[: len(jax.eval_shape(directly))]

    if not cpu_spread.suits_forward(geometry, kernel):
        return directly()
    return lax.cond(jnp.isfinite(x.sum()), spread, directly)


def input_gradient(geometry: Geometry, kernel: jax.Array, *gradient: jax.Array) -> jax.Array:
    """`gradient` is the output's, or behind a pool the pooled one and the winners."""
    window, groups = geometry.window, geometry.groups
    if cpu_spread.suits_input_gradient(geometry, *kernel.shape[-2:]):
        return cpu_spread.input_gradient(geometry, kernel, *gradient)
    full = _unpooled(geometry, *gradient)
    strided = set(window.strides) != {1} and set(window.dilation) == {1}
    if strided and groups == 1 and kernel.shape[-2] <= FEW_CHANNELS:
        return _by_phases(window, kernel, full)
    axes = zip(
        window.input, window.output, window.reach, window.strides, window.padding, strict=True
    )
    padding = [
        (reach - 1 - low, length + low - 1 - (count - 1) * stride)
        for length, count, reach, stride, (low, _) in axes
    ]
    return lax.conv_general_dilated(
        full,
        barrier(reference.turned(kernel, groups)),
        (1,) * window.rank,
        padding,
        window.strides,
        window.dilation,
        reference.channels_last(window.rank),
        groups,
    )


def kernel_gradient(geometry: Geometry, x: jax.Array, *gradient: jax.Array) -> jax.Array:
    """`gradient` is the output's, or behind a pool the pooled one and the winners."""
    window, groups = geometry.window, geometry.groups
    if cpu_winograd.suits(geometry, x.shape, gradient[0].shape[-1]):
        return cpu_winograd.kernel_gradient(geometry, x, *gradient)
    if cpu_spread.suits_kernel_gradient(geometry, x.shape[-1], gradient[0].shape[-1]):
        window, wide = cpu_spread.strided(window), cpu_spread.side_by_side(*gradient)
        by_window = _by_patches if x.shape[-1] <= FEW_CHANNELS else _by_rows
        spread = by_window(window, x, wide).reshape(*window.size, x.shape[-1], wide.shape[-1])
        return cpu_spread.gathered(spread)
    full = _unpooled(geometry, *gradient)
    shape = (*window.size, x.shape[-1] // groups, full.shape[-1])
    if groups == 1 and x.shape[-1] <= FEW_CHANNELS and window.cells <= MOST_PATCH_CELLS:
        return _by_patches(window, x, full).reshape(shape)
    return _by_taps(window, groups, x, full).reshape(shape)


def _unpooled(geometry: Geometry, gradient: jax.Array, *winners: jax.Array) -> jax.Array:
    return pooling.scatter(geometry.pool, gradient, *winners) if geometry.pool else gradient


def _by_phases(window: Window, kernel: jax.Array, gradient: jax.Array) -> jax.Array:
    """A strided input gradient with a wider product than its few channels would give.

    Positions at the same place within their stride meet the same taps. So one convolution computes
    all places as channels, and a transpose interleaves them.
    """
    rank, (ins, outs) = window.rank, kernel.shape[-2:]
    axes = list(zip(window.overlap, window.strides, window.size, strict=True))
    kernel = jnp.pad(
        kernel, [*((0, n * stride - size) for n, stride, size in axes), (0, 0), (0, 0)]
    )
    kernel = kernel.reshape(*np.ravel([window.overlap, window.strides], "F"), ins, outs)
    kernel = kernel.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), -2, -1)
    kernel = reference.turned(kernel.reshape(*window.overlap, -1, outs), 1)
    ones, padding = (1,) * rank, tuple((n - 1, n - 1) for n in window.overlap)
    dense = Geometry(Window(window.output, window.overlap, ones, padding, ones))
    y = reference.forward(dense, gradient, barrier(kernel))
    y = y.reshape(*y.shape[:-1], *window.strides, ins)
    order = np.ravel([range(1, rank + 1), range(rank + 1, 2 * rank + 1)], "F")
    return join_strides(window, barrier(y.transpose(0, *order, -1)))


def _by_taps(window: Window, groups: int, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """One product for each tap and group, in a loop that holds one shifted copy of x."""
    ins, outs = x.shape[-1] // groups, gradient.shape[-1] // groups
    rows = math.prod(gradient.shape[:-1])
    x = pooling.padded(window, x, 0)
    extent = [size - reach + 1 for size, reach in zip(window.padded, window.reach, strict=True)]

    def product(offsets: jax.Array) -> jax.Array:
        tap = x
        for axis, (size, stride) in enumerate(zip(extent, window.strides, strict=True)):
            tap = lax.dynamic_slice_in_dim(tap, offsets[axis], size, axis + 1)
            tap = lax.slice_in_dim(tap, 0, size, stride, axis + 1)
        if ins == outs == 1:
            return (tap * gradient).sum(range(x.ndim - 1))[None]
        tap = barrier(tap).reshape(rows, groups, ins)
        return jnp.einsum("ngi,ngo->igo", tap, gradient.reshape(rows, groups, outs))

    offsets = np.indices(window.size, np.int32).reshape(window.rank, -1).T * np.array(
        window.dilation
    )
    return lax.map(product, offsets)


def _by_patches(window: Window, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """One product an image, which XLA shares among the cores better than one long product."""
    batch, positions = x.shape[0], math.prod(window.output)
    taps = [jnp.moveaxis(tap, -1, 1) for tap in pooling.cells(window, x, 0)]
    patches = jnp.concatenate(taps, 1).reshape(batch, window.cells * x.shape[-1], positions)
    # XLA's fusion of the product with the sum is slower than the two apart.
    return barrier(patches @ gradient.reshape(batch, positions, gradient.shape[-1])).sum(0)


def _by_rows(window: Window, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """One long product, with a row for each window. Its copies move whole runs of channels."""
    rows = barrier(jnp.concatenate(list(pooling.cells(window, x, 0)), -1))
    return lax.collapse(rows, 0, -1).T @ lax.collapse(gradient, 0, -1)
