"""What defines a convolution, and its forms in plain XLA. Its gradients are JAX's transposes."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.core import Drop, wide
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


Forward = Callable[[Geometry, jax.Array, jax.Array], jax.Array]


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


def forward_by_taps(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`forward` as a loop with a matrix product for each tap.

    Its transposes are the gradients on a CPU that cannot have generated kernels. Those of `forward`
    have layouts for which XLA, inside a loop, has only an extremely slow convolution.
    """
    window, groups = geometry.window, geometry.groups
    ins, outs = kernel.shape[-2], kernel.shape[-1] // groups
    x, rows = padded(x, window.padding), x.shape[0] * math.prod(window.output)

    def add_tap(total: jax.Array, tap: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        (offsets, weights), under = tap, x
        for axis, (count, stride) in enumerate(zip(window.output, window.strides, strict=True)):
            extent = (count - 1) * stride + 1
            under = lax.dynamic_slice_in_dim(under, offsets[axis], extent, axis + 1)
            under = lax.slice_in_dim(under, 0, extent, stride, axis + 1)
        return total + jnp.einsum("pgi,igo->pgo", under.reshape(rows, groups, ins), weights), None

    taps = np.indices(window.size).reshape(window.rank, -1).T * window.dilation
    each = jnp.asarray(taps, np.int32), kernel.reshape(window.cells, ins, groups, outs)
    total, _ = lax.scan(add_tap, jnp.zeros((rows, groups, outs), x.dtype), each)
    return total.reshape(x.shape[0], *window.output, groups * outs)


def input_gradient(
    convolve: Forward, geometry: Geometry, kernel: jax.Array, *pooled: jax.Array
) -> jax.Array:
    gradient = _unpooled(geometry, *pooled)
    shape = (gradient.shape[0], *geometry.window.input, kernel.shape[-2] * geometry.groups)
    return transposed(lambda x: convolve(geometry, x, kernel), shape, gradient)


def kernel_gradient(
    convolve: Forward, geometry: Geometry, x: jax.Array, *pooled: jax.Array
) -> jax.Array:
    gradient = _unpooled(geometry, *pooled)
    shape = (*geometry.window.size, x.shape[-1] // geometry.groups, gradient.shape[-1])
    return transposed(lambda kernel: convolve(geometry, x, kernel), shape, gradient)


def _unpooled(geometry: Geometry, gradient: jax.Array, *winners: jax.Array) -> jax.Array:
    """The gradient of the convolution's result. Behind a pool it comes pooled, with the winners."""
    return scatter(geometry.pool, gradient, *winners) if geometry.pool else gradient


def bias_gradient(gradient: jax.Array, winners: jax.Array) -> jax.Array:
    passed = jnp.where(winners >= 0, gradient.astype(wide(gradient.dtype)), 0)
    return passed.sum(range(gradient.ndim - 1))
