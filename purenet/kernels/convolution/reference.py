"""What defines a convolution, and its forms in plain XLA. Its gradients are JAX's transposes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier

from purenet.core import Drop, wide, widened
from purenet.kernels._window import Window
from purenet.kernels.pooling.reference import padded, scatter, transposed


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A convolution, and the pool and the dropout behind it if there are any.

    `exact` asks for full float32 products, where a GPU would otherwise round to tf32.
    """

    window: Window
    groups: int = 1
    exact: bool = False
    pool: Window | None = None
    drop: Drop | None = None

    @property
    def pools(self) -> bool:
        """Whether the pool changes anything. A ReLU alone comes with a pool of one cell."""
        pool = self.pool
        return pool is not None and (pool.cells > 1 or pool.output != pool.input)

    def __str__(self) -> str:
        parts = [str(self.window)]
        if self.groups > 1:
            parts.append(f"{self.groups} groups")
        if self.exact:
            parts.append("highest precision")
        if self.pools:
            parts.append(f"pool {self.pool}")
        return "; ".join(parts)


def forward(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    window = geometry.window
    if x.dtype == jnp.float64 and geometry.groups > 1 and kernel.shape[-2] == 1:
        # XLA would make this a dense convolution, whose zeros carry a NaN to every channel.
        x = lax.pad(x, np.zeros((), x.dtype), [*[(0, 0, 0)] * (x.ndim - 1), (0, 1, 1)])
        kernel = jnp.pad(kernel, [*[(0, 0)] * window.rank, (0, 1), (0, 0)])
    # On a CPU, jax 0.11 reads past the input's end if a convolution's low padding is negative. That
    # of the input gradient is negative if this one is longer than the window. So we pad such axes.
    axes = zip(window.padding, window.reach, strict=True)
    padding = tuple(pair if 0 <= pair[0] < reach else (0, 0) for pair, reach in axes)
    if padding != window.padding:
        x = padded(x, np.subtract(window.padding, padding).tolist())
    spatial = "DHW"[-window.rank :]
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=geometry.groups,
        precision=lax.Precision.HIGHEST if geometry.exact else lax.Precision.DEFAULT,
    )


def input_gradient(geometry: Geometry, kernel: jax.Array, *pooled: jax.Array) -> jax.Array:
    gradient = _unpooled(geometry, *pooled)
    shape = (gradient.shape[0], *geometry.window.input, kernel.shape[-2] * geometry.groups)
    return transposed(lambda x: forward(geometry, x, kernel), shape, gradient)


def kernel_gradient(geometry: Geometry, x: jax.Array, *pooled: jax.Array) -> jax.Array:
    gradient = _unpooled(geometry, *pooled)
    shape = (*geometry.window.size, x.shape[-1] // geometry.groups, gradient.shape[-1])
    return transposed(lambda kernel: forward(geometry, x, kernel), shape, gradient)


def _unpooled(geometry: Geometry, gradient: jax.Array, *winners: jax.Array) -> jax.Array:
    """The gradient of the convolution's result. Behind a pool it comes pooled, with the winners."""
    return scatter(geometry.pool, gradient, *winners) if geometry.pool else gradient


def bias_gradient(gradient: jax.Array, winners: jax.Array) -> jax.Array:
    passed = jnp.where(winners >= 0, gradient.astype(wide(gradient.dtype)), 0)
    return passed.sum(range(gradient.ndim - 1))


def turned(kernel: jax.Array, groups: int) -> jax.Array:
    """The kernel of the transposed convolution: flipped, with input and output channels swapped."""
    *size, ins, outs = kernel.shape
    grouped = jnp.flip(kernel, range(len(size))).reshape(*size, ins, groups, outs // groups)
    return jnp.swapaxes(grouped, -1, -3).reshape(*size, outs // groups, groups * ins)


# A CPU program that cannot have generated kernels takes the two gradients below. Inside a loop XLA
# has a fast convolution for one layout only, channels-last with an HWIO kernel, and autodiff's
# gradients have others. Both compute in float32 or wider, and their barriers stop XLA from folding
# the transposes back in.


def input_gradient_on_cpu(geometry: Geometry, kernel: jax.Array, *pooled: jax.Array) -> jax.Array:
    """The turned kernel's convolution with the gradient, spread by the strides."""
    kernel, gradient = widened(kernel), _unpooled(geometry, widened(pooled[0]), *pooled[1:])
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
    operands = barrier((spread, turned(kernel, geometry.groups)))
    return forward(Geometry(back, geometry.groups), *operands)


def kernel_gradient_on_cpu(geometry: Geometry, x: jax.Array, *pooled: jax.Array) -> jax.Array:
    """A loop with a matrix product for each tap, which holds one shifted copy of x.

    JAX's transpose of a forward loop over the taps would hold a copy for every tap.
    """
    x, gradient = widened(x), _unpooled(geometry, widened(pooled[0]), *pooled[1:])
    window, groups = geometry.window, geometry.groups
    ins, outs = x.shape[-1] // groups, gradient.shape[-1]
    x = barrier(padded(x, window.padding))
    extent = [size - reach + 1 for size, reach in zip(window.padded, window.reach, strict=True)]

    def by_groups(array: jax.Array) -> jax.Array:
        rows = lax.collapse(array, 0, -1)
        return rows.reshape(rows.shape[0], groups, rows.shape[1] // groups)

    def product(offsets: jax.Array) -> jax.Array:
        tap = x
        for axis, (size, stride) in enumerate(zip(extent, window.strides, strict=True)):
            tap = lax.dynamic_slice_in_dim(tap, offsets[axis], size, axis + 1)
            tap = lax.slice_in_dim(tap, 0, size, stride, axis + 1)
        return jnp.einsum("pgi,pgo->igo", by_groups(barrier(tap)), by_groups(gradient))

    taps = np.indices(window.size, np.int32).reshape(window.rank, -1).T
    sums = lax.map(product, taps * np.array(window.dilation, np.int32))
    return sums.reshape(*window.size, ins, outs)
