"""A strided input gradient with no multiplication by the zeros between the strides.

Positions at the same place within their stride meet the same taps. So each such phase is a
convolution with stride 1, and the result interleaves them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier

from purenet.kernels._window import Pairs, Window
from purenet.kernels.convolution import cpu_windows, reference
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.pooling.reference import join_strides

Convolve = Callable[[Geometry, jax.Array, jax.Array], jax.Array]


def one_by_one(
    turned: Convolve, geometry: Geometry, kernel: jax.Array, gradient: jax.Array
) -> jax.Array:
    """`turned` convolves with the turned kernel. There must be no dilation."""
    window, groups, ones = geometry.window, geometry.groups, (1,) * geometry.window.rank
    counts = [-(-size // step) for size, step in zip(window.input, window.strides, strict=True)]

    def places(axis: int) -> Iterator[tuple[slice, tuple[int, int]]]:
        """Each one's taps and padding."""
        stride, low = window.strides[axis], window.padding[axis][0]
        for place in range(low, low + stride):
            taps, skipped = len(range(place % stride, window.size[axis], stride)), place // stride
            padding = taps - 1 - skipped, counts[axis] - window.output[axis] + skipped
            yield slice(place % stride, None, stride), padding

    def phase(taps: tuple[slice, ...], padding: Pairs) -> jax.Array:
        if not (part := kernel[taps]).size:
            return jnp.zeros((gradient.shape[0], *counts, kernel.shape[-2] * groups), kernel.dtype)
        dense = Window(window.output, part.shape[:-2], ones, padding, ones)
        return turned(Geometry(dense, groups), gradient, part)

    each = itertools.product(*map(places, range(window.rank)))
    phases = barrier([phase(*zip(*axes, strict=True)) for axes in each])
    x = cpu_windows.stacked(phases, range(2, 2 * window.rank + 1, 2), window.strides)
    return join_strides(dataclasses.replace(window, padding=((0, 0),) * window.rank), x)


def as_channels(
    convolve: Convolve, window: Window, kernel: jax.Array, gradient: jax.Array
) -> jax.Array:
    """One convolution computes all phases, for a wider product. There must be one group.

    Unless the strides divide the kernel's size, the gradient must be finite.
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
    y = convolve(dense, gradient, barrier(kernel))
    y = y.reshape(*y.shape[:-1], *window.strides, ins)
    order = np.ravel([range(1, rank + 1), range(rank + 1, 2 * rank + 1)], "F")
    return join_strides(window, barrier(y.transpose(0, *order, -1)))
