"""The weight gradient of a 3x3 convolution by Winograd's F(2x2, 3x3), in slices that fit the cache.

A 2x2 tile of the gradient and the 4x4 patch of x under it each become 16 values, and 16 products
stand for the direct method's 36. The transforms only add and halve, so float32 keeps its accuracy.
The forward pass stays direct: the transforms would round equal windows differently, and so break
a pool's ties.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.kernels._window import Window
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.pooling import cpu as pooling

FROM_X = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
FROM_GRADIENT = np.array([[1, 0], [1, 1], [1, -1], [0, -1]])
TO_KERNEL = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])

SLICE_TILES = 800  # Tiles a slice: enough for an efficient product, few enough for the cache.
LEAST_CHANNELS = 16  # With fewer, the transforms cost more than they save.
LEAST_TILES = 256  # With fewer, so does the 16-fold result.


def suits(geometry: Geometry, x_shape: tuple[int, ...], outs: int) -> bool:
    window = geometry.window
    return (
        (window.size, window.strides, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and geometry.groups == 1
        and min(x_shape[-1], outs) >= LEAST_CHANNELS
        and isinstance(x_shape[0], int)  # Not so in an export with a symbolic batch size.
        and x_shape[0] * math.prod(_tiles(window)) >= LEAST_TILES
    )


def kernel_gradient(geometry: Geometry, x: jax.Array, *gradient: jax.Array) -> jax.Array:
    """`gradient` is the output's, or behind a pool the pooled one and the winners."""
    images = min(len(x), max(1, SLICE_TILES // math.prod(_tiles(geometry.window))))

    def products(start: int | jax.Array, count: int) -> jax.Array:
        x_part, *parts = (lax.dynamic_slice_in_dim(a, start, count) for a in (x, *gradient))
        left = barrier(_transformed_x(geometry.window, x_part))
        right = barrier(_mix(np.kron(FROM_GRADIENT, FROM_GRADIENT), _corners(geometry, *parts)))
        left, right = left.reshape(16, -1, left.shape[-1]), right.reshape(16, -1, right.shape[-1])
        return jnp.einsum("pti,pto->pio", left, right)

    whole, rest = divmod(len(x), images)
    total = jnp.zeros((16, x.shape[-1], gradient[0].shape[-1]), x.dtype)
    total = lax.fori_loop(0, whole, lambda n, total: total + products(n * images, images), total)
    if rest:
        total += products(whole * images, rest)
    to_kernel = np.kron(TO_KERNEL, TO_KERNEL).T.astype(x.dtype)
    return (to_kernel @ total.reshape(16, -1)).reshape(3, 3, *total.shape[1:])


def _tiles(window: Window) -> tuple[int, ...]:
    return tuple((size + 1) // 2 for size in window.output)


def _mix(matrix: np.ndarray, values: Sequence[jax.Array]) -> jax.Array:
    """`matrix @ stack(values)` as one elementwise loop; XLA would copy to stack."""
    columns = matrix.T.astype(values[0].dtype).reshape(*matrix.T.shape, *[1] * values[0].ndim)
    return functools.reduce(
        operator.add, (c * v[None] for c, v in zip(columns, values, strict=True))
    )


def _transformed_x(window: Window, x: jax.Array) -> jax.Array:
    """(images, height, width, channels) -> (4, 4, images, tile rows, tile columns, channels)."""
    tiles = _tiles(window)
    axes = zip(window.input, window.padding, tiles, strict=True)
    widths = [(low, 2 * count + 2 - length - low, 0) for length, (low, _), count in axes]
    x = barrier(lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)]))
    # Each pass adds an axis in front, so axis 2 is columns, then rows.
    for count in reversed(tiles):
        lines = [lax.slice_in_dim(x, n, n + 2 * count - 1, 2, 2) for n in range(4)]
        x = barrier(_mix(FROM_X, lines))
    return x


def _corners(geometry: Geometry, gradient: jax.Array, *winners: jax.Array) -> list[jax.Array]:
    """The gradient at each of the four corners of every tile."""
    window, pool = geometry.window, geometry.pool
    odd = tuple((0, size % 2) for size in window.output)
    tiling = Window(window.output, (2, 2), (2, 2), odd, (1, 1))
    if pool == tiling:
        return [jnp.where(winners[0] == corner, gradient, 0) for corner in range(4)]
    if pool:
        gradient = pooling.scatter(pool, gradient, *winners)
    # Fused with the slice of the batch, the strided reads would leave the loop scalar.
    return list(pooling.cells(tiling, barrier(gradient), 0))
