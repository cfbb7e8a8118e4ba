"""The CPU's generated kernels for convolutions. All return float32.

A `gradient` is the output's, or behind a pool the pooled one and the winners. The shapes alone
choose among the kernels, so float32's bits do not depend on the processor. Narrower operands are
widened, but for bfloat16 on a processor that multiplies pairs of them. There the direct kernels
take pairs along the axis that they sum over, and that is faster than Winograd's method.
"""

import jax

from purenet.kernels.convolution.native import weights, winners, winograd
from purenet.kernels.convolution.native.fused import rectified_pool
from purenet.kernels.convolution.native.product import Product, convolved
from purenet.kernels.convolution.native.weights import bias_gradient
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.native.bridge import widened
from purenet.kernels.native.matrices import pairs, uses_pairs
from purenet.kernels.pooling import native as pooling

__all__ = [
    "bias_gradient",
    "forward",
    "fuses",
    "input_gradient",
    "kernel_gradient",
    "rectified_pool",
]


def fuses(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> bool:
    """Whether to take `rectified_pool`. Winograd's method is faster, but breaks a pool's ties."""
    return (
        geometry.pools or uses_pairs(x) or not winograd.suits(geometry, len(x), *kernel.shape[-2:])
    )


def forward(geometry: Geometry, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _convolved(geometry, x, kernel, transposed=False)


def input_gradient(geometry: Geometry, kernel: jax.Array, *gradient: jax.Array) -> jax.Array:
    if winners.suits(geometry, kernel.shape[-2]):
        return winners.input_gradient(geometry, *widened(kernel, gradient[0]), *gradient[1:])
    return _convolved(geometry, _unpooled(geometry, *gradient), kernel, transposed=True)


def kernel_gradient(geometry: Geometry, x: jax.Array, *gradient: jax.Array) -> jax.Array:
    if winners.suits(geometry, x.shape[-1]):
        return winners.kernel_gradient(geometry, *widened(x, gradient[0]), *gradient[1:])
    if uses_pairs(x) and len(x) > 1:
        paired = pairs(x, 0), pairs(_unpooled(geometry, *gradient), 0)
        return weights.kernel_gradient(
            Geometry(geometry.window, geometry.groups), *paired, of_pairs=True
        )
    x, values = widened(x, gradient[0])
    if winograd.suits(geometry, len(x), x.shape[-1], values.shape[-1]):
        return winograd.kernel_gradient(
            geometry.window, x, _unpooled(geometry, values, *gradient[1:])
        )
    return weights.kernel_gradient(geometry, x, values, *gradient[1:])


def _convolved(geometry: Geometry, x: jax.Array, kernel: jax.Array, transposed: bool) -> jax.Array:
    product, x, kernel = Product.of(geometry, x, kernel, transposed=transposed)
    channels = product.channels
    if not channels.of_pairs and winograd.suits(
        geometry, len(x), channels.sources, channels.targets
    ):
        return winograd.convolved(product, x, kernel)
    return convolved(product, x, kernel)


def _unpooled(geometry: Geometry, gradient: jax.Array, *cells: jax.Array) -> jax.Array:
    return pooling.scatter(geometry.pool, gradient, *cells) if geometry.pool else gradient
