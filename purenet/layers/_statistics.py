"""What the norms compute: in plain JAX with derivatives in closed form, or in a CPU's kernels.

A gradient takes two sums and one pass over x, and keeps only x. XLA would store `x - mean` if two
operations shared it, so each subtracts a copy of the mean of its own, which a barrier keeps apart.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purenet.core import wide_type
from purenet.kernels.routine import Kernels, Routine
from purenet.layers._simple import biased

LEAST_VALUES = 2**16  # For a kernel.

Average = Callable[[jax.Array], jax.Array]
"""A linear function of an array, whose result has its rank and broadcasts to it."""


class Statistics(NamedTuple):
    rough_means: tuple[jax.Array, ...]  # Two copies.
    error: jax.Array
    var: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.rough_means[0] + self.error

    def centered(self, x: jax.Array, gain: jax.Array, bias: jax.Array | None) -> jax.Array:
        """`(x - mean) * gain + bias`."""
        offset = -self.error * gain if bias is None else bias - self.error * gain
        return _affine(x, self.rough_means, gain, offset)


def statistics(x: jax.Array, average: Average) -> Statistics:
    """The mean and the biased variance.

    Far from zero, the first pass's mean is off by a rounding that can rival the deviation, so the
    second pass measures that error too. The results do not depend on the first mean, which
    therefore needs no gradient.
    """
    copies = jax.lax.optimization_barrier((jax.lax.stop_gradient(average(x)),) * 5)
    error, mean_square = _moments(average, x, copies[:3])
    var = mean_square - jnp.square(error)
    return Statistics(copies[3:], error, jnp.where(var < 0, 0, var))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moments(average: Average, x: jax.Array, means: Any) -> tuple[jax.Array, jax.Array]:
    return average(x - means[0]), average(jnp.square(x - means[1]))


@_moments.defjvp
def _moments_jvp(average: Average, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x, means), x_dot = primals, tangents[0]
    return _moments(average, x, means), (average(x_dot), 2 * average((x - means[2]) * x_dot))


@jax.custom_jvp
def _affine(x: jax.Array, means: Any, gain: jax.Array, offset: jax.Array) -> jax.Array:
    return (x - means[0]) * gain + offset


@_affine.defjvp
def _affine_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, means, gain, _), (x_dot, _, gain_dot, offset_dot) = primals, tangents
    return _affine(*primals), x_dot * gain + (x - means[1]) * gain_dot + offset_dot


def batch_means(x: jax.Array) -> jax.Array:
    return jnp.mean(x, tuple(range(x.ndim - 1)), keepdims=True)


def _group_means(groups: int, x: jax.Array) -> jax.Array:
    """Each channel's group's mean. Positions go first, as XLA sums a few channels slowly."""
    sums = jax.lax.optimization_barrier(x.sum(range(1, x.ndim - 1), keepdims=True))
    size = x.shape[-1] // groups
    means = sums.reshape(*sums.shape[:-1], groups, size).sum(-1) / (math.prod(x.shape[1:-1]) * size)
    return jax.lax.optimization_barrier(jnp.repeat(means, size, -1))


@dataclasses.dataclass(frozen=True)
class ChannelNorm(Routine):
    """Normalizes each of an example's `groups` of channels, or with none each channel of the batch.

    x, scale, bias -> y, perhaps through a ReLU; and mean and variance: (examples, 1, channels).
    """

    groups: int | None
    epsilon: float
    rectifies: bool

    name = "channel norm"

    @property
    def results(self) -> int:
        return 3

    def normalized(
        self, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
    ) -> jax.Array:
        """`scale` has the rank of x."""
        return self._with_statistics(x, scale, bias)[0]

    def plain(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, ...]:
        wide = x.astype(wide_type(x))
        scale = jax.lax.broadcast_to_rank(scale.astype(wide.dtype), x.ndim)
        y, own = self._with_statistics(wide, scale, bias)
        y = jax.nn.relu(y.astype(x.dtype)) if self.rectifies else y.astype(x.dtype)
        return y, *(values.reshape(-1, 1, x.shape[-1]) for values in (own.mean, own.var))

    def keeping(self, *operands: jax.Array) -> tuple[jax.Array, ...]:
        """The variance, a rough mean and that one's error."""
        y, mean, var = self.plain(*operands)
        return y, mean, var, var, mean, jnp.zeros_like(mean)

    def is_large(self, x: jax.Array) -> bool:
        """Its kernel sums over an example's or the batch's positions."""
        positions = math.prod(x.shape[1 if self.groups else 0 : -1])
        return x.size >= LEAST_VALUES and positions >= 16

    def kernels(self) -> Kernels:
        from purenet.kernels.native import norms

        return norms.ChannelNorm(self.groups, self.epsilon, self.rectifies)

    def _with_statistics(
        self, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
    ) -> tuple[jax.Array, Statistics]:
        own = statistics(
            x, functools.partial(_group_means, self.groups) if self.groups else batch_means
        )
        gain = jax.lax.rsqrt(own.var + self.epsilon)
        gain = gain if scale is None else gain * scale
        if bias is not None:
            bias = jax.lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)
        return own.centered(x, gain, bias), own


@dataclasses.dataclass(frozen=True)
class RowNorm(Routine):
    """x, scale, bias -> x, normalized over its last `axes` axes. RMSNorm never `centers`."""

    axes: int
    centers: bool
    epsilon: float

    name = "row norm"

    def normalized(
        self, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
    ) -> jax.Array:
        """`scale` has the rank of x."""
        means = functools.partial(jnp.mean, axis=tuple(range(-self.axes, 0)), keepdims=True)
        if self.centers:
            own = statistics(x, means)
            y = own.centered(x, jax.lax.rsqrt(own.var + self.epsilon), None)
        else:
            y = x * jax.lax.rsqrt(means(jnp.square(x)) + self.epsilon)
        return biased(y if scale is None else y * scale, bias)

    def plain(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array]:
        scale = jax.lax.broadcast_to_rank(scale, x.ndim)
        return (self.normalized(x.astype(scale.dtype), scale, bias).astype(x.dtype),)

    def is_large(self, x: jax.Array) -> bool:
        """A longer row would leave the cache, and its sums would have many terms in a lane."""
        return x.size >= LEAST_VALUES and 16 <= math.prod(x.shape[-self.axes :]) <= 2**14

    def kernels(self) -> Kernels:
        from purenet.kernels.native import norms

        return norms.RowNorm(self.centers, self.epsilon)
