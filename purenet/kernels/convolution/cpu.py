"""A convolution's gradients in plain XLA, for a CPU program that cannot have generated kernels.

Inside a loop XLA has a fast convolution for one layout only, channels-last with an HWIO kernel, and
autodiff's gradients have others. So each is rewritten as that convolution or as matrix products.
The barriers stop XLA from folding the transposes back in.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.kernels._window import Window
from purenet.kernels.convolution import reference
from purenet.kernels.convolution.geometry import Geometry


def input_gradient(geometry: Geometry, kernel: jax.Array, gradient: jax.Array) -> jax.Array:
    """The turned kernel's convolution with the gradient, spread by the strides."""
    window, rank = geometry.window, geometry.window.rank
    axes = zip(
        window.input, window.output, window.reach, window.strides, window.padding, strict=True
    )
    widths = [
        (reach - 1 - low, length + low - 1 - (count - 1) * stride, stride - 1)
        for length, count, reach, stride, (low, _) in axes
    ]
    spread = lax.pad(gradient, np.zeros((), gradient.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    back = Window(spread.shape[1:-1], window.size, (1,) * rank, ((0, 0),) * rank, window.dilation)
    operands = barrier((spread, reference.turned(kernel, geometry.groups)))
    return reference.forward(Geometry(back, geometry.groups), *operands)


def kernel_gradient(geometry: Geometry, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """A loop with a matrix product for each tap, which holds one shifted copy of x."""
    window, groups = geometry.window, geometry.groups
    ins, outs = x.shape[-1] // groups, gradient.shape[-1]
    widths = [(0, 0, 0), *((*pair, 0) for pair in window.padding), (0, 0, 0)]
    padded = barrier(lax.pad(x, np.zeros((), x.dtype), widths))
    extent = [size - reach + 1 for size, reach in zip(window.padded, window.reach, strict=True)]

    def by_groups(array: jax.Array) -> jax.Array:
        rows = lax.collapse(array, 0, -1)
        return rows.reshape(rows.shape[0], groups, rows.shape[1] // groups)

    def product(offsets: jax.Array) -> jax.Array:
        tap = padded
        for axis, (size, stride) in enumerate(zip(extent, window.strides, strict=True)):
            tap = lax.dynamic_slice_in_dim(tap, offsets[axis], size, axis + 1)
            tap = lax.slice_in_dim(tap, 0, size, stride, axis + 1)
        return jnp.einsum("pgi,pgo->igo", by_groups(barrier(tap)), by_groups(gradient))

    taps = np.indices(window.size, np.int32).reshape(window.rank, -1).T
    sums = lax.map(product, taps * np.array(window.dilation, np.int32))
    return sums.reshape(*window.size, ins, outs)
