"""A convolution of few channels and its 2x2 pool, as one convolution with stride 2.

The kernel is spread to each of the pool's four cells, and the copies stand side by side as output
channels. That takes more multiplications, by zeros, but a quarter of the windows and a product four
times as wide. With few channels those decide the time.

The zeros change no sum that is taken in order, so a pool's ties stay ties.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.kernels._window import Window
from purenet.kernels.convolution import reference
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.pooling.reference import join_strides

CELLS = ((0, 0), (0, 1), (1, 0), (1, 1))
LARGEST_SIDE = 5
MOST_OUTPUTS = 32  # More make a product that is wide enough as it is.
LEAST_OUTPUTS = 8  # XLA may sum a narrower product out of order.
SHORTEST_PRODUCT = 16  # With fewer terms in a sum, the zeros cost more than is saved.
MOST_INPUTS_FORWARD, MOST_INPUTS_KERNEL, MOST_INPUTS_BACK = 4, 15, 16


def suits_forward(geometry: Geometry, kernel: jax.Array) -> bool:
    ins, outs = kernel.shape[-2:]
    return (
        _suits(geometry, ins, outs, MOST_INPUTS_FORWARD)
        and outs >= LEAST_OUTPUTS
        and kernel.dtype == jnp.float32
    )


def suits_kernel_gradient(geometry: Geometry, ins: int, outs: int) -> bool:
    return _suits(geometry, ins, outs, MOST_INPUTS_KERNEL)


def suits_input_gradient(geometry: Geometry, ins: int, outs: int) -> bool:
    return _suits(geometry, ins, outs, MOST_INPUTS_BACK)


def strided(window: Window) -> Window:
    """The window of the spread kernel."""
    size = tuple(side + 1 for side in window.size)
    return Window(window.input, size, (2, 2), window.padding, (1, 1))


def cells(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
    """The convolution at each cell of every pool window. x must be finite: 0 * inf is NaN."""
    y = reference.forward(Geometry(strided(geometry.window)), x, barrier(_spread(kernel)))
    return jnp.split(y, len(CELLS), -1)


def side_by_side(gradient: jax.Array, winners: jax.Array) -> jax.Array:
    """The gradient of the strided convolution: (batch, rows, columns, 4 * channels)."""
    numbers = np.arange(len(CELLS), dtype=winners.dtype).reshape(1, 1, 1, -1, 1)
    apart = jnp.where(winners[..., None, :] == numbers, gradient[..., None, :], 0)
    return lax.collapse(barrier(apart), 3)


def gathered(spread: jax.Array) -> jax.Array:
    """The kernel's gradient, from the spread kernel's."""
    height, width = (side - 1 for side in spread.shape[:2])
    copies = zip(CELLS, jnp.split(spread, len(CELLS), -1), strict=True)
    return jnp.stack([copy[y : y + height, x : x + width] for (y, x), copy in copies]).sum(0)


def input_gradient(geometry: Geometry, kernel: jax.Array, *gradient: jax.Array) -> jax.Array:
    """A pool window reaches into a few 2x2 blocks of x, and each of those is one product.

    With a kernel of even size, the blocks reach past the window, so the gradient must be finite.
    """
    window, ins, outs = strided(geometry.window), kernel.shape[-2], 4 * kernel.shape[-1]
    (down, across), wide = window.overlap, side_by_side(*gradient)
    to_even = [*((0, side % 2) for side in window.size), (0, 0), (0, 0)]
    blocks = jnp.pad(_spread(kernel), to_even).reshape(down, 2, across, 2 * ins, outs)
    blocks = barrier(blocks.transpose(0, 2, 4, 1, 3).reshape(down, across, outs, 4 * ins))
    total = sum(
        jnp.pad(wide @ blocks[y, x], [(0, 0), (y, down - 1 - y), (x, across - 1 - x), (0, 0)])
        for y, x in itertools.product(range(down), range(across))
    )
    places = barrier(total).reshape(*jnp.shape(total)[:3], 2, 2, ins)
    return join_strides(window, barrier(places.transpose(0, 1, 3, 2, 4, 5)))


def _suits(geometry: Geometry, ins: int, outs: int, most_ins: int) -> bool:
    window = geometry.window
    return (
        geometry.pool == Window(window.output, (2, 2), (2, 2), ((0, 0), (0, 0)), (1, 1))
        and (window.strides, window.dilation, geometry.groups) == ((1, 1), (1, 1), 1)
        and 1 < min(window.size) <= max(window.size) <= LARGEST_SIDE
        and window.cells * ins >= SHORTEST_PRODUCT
        and ins <= most_ins
        and outs <= MOST_OUTPUTS
    )


def _spread(kernel: jax.Array) -> jax.Array:
    """(height, width, in, out) -> (height + 1, width + 1, in, 4 * out)."""
    copies = [jnp.pad(kernel, [(y, 1 - y), (x, 1 - x), (0, 0), (0, 0)]) for y, x in CELLS]
    return jnp.concatenate(copies, -1)
