"""The norms, in plain JAX with derivatives in closed form, or in a CPU's kernels.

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
from jax.lax import broadcast_to_rank, optimization_barrier, rsqrt
from jax.nn.initializers import ones, zeros

from purenet.core import Initializer, check_count, check_number, check_share, wide_type
from purenet.core.jaxprs import SingleValueStatistics, noted
from purenet.kernels.routine import Kernels, Routine
from purenet.layers import _inputs
from purenet.layers._layer import Layer, Scope
from purenet.layers._simple import biased

_LEAST_VALUES = 2**16  # For a kernel.

Average = Callable[[jax.Array], jax.Array]
"""A linear function of an array, whose result has its rank and broadcasts to it."""


class _Norm(Layer):
    """Takes x or `(x, lengths)`, and returns the same form."""

    def forward(self, scope: Scope, x: Any, *, rectifies: bool = False) -> Any:
        if not _inputs.is_padded(x):
            return self._normalized(scope, _inputs.float_input(x), None, rectifies)
        sequences, real = _inputs.padded_sequences(*x)
        return _inputs.Padded(self._normalized(scope, sequences, real, rectifies), x[1])

    def _normalized(
        self, scope: Scope, x: jax.Array, real: jax.Array | None, rectifies: bool
    ) -> jax.Array:
        """`real` marks the steps that are no padding, and `rectifies` adds a ReLU."""
        raise NotImplementedError


class BatchNorm(_Norm):
    """Batch normalization of each channel.

    Training uses the batch's mean and biased variance and updates the running `mean` and `var`,
    which inference and a frozen layer use. A batch with a single value a channel updates nothing
    and gives `bias`; `fit` allows that only for a short last batch.

    x: (batch, ..., channels), or `(x, lengths)`, whose padding it leaves out of the statistics.
    params: scale, bias. state: mean, var. Each is (channels,).

    Args:
        momentum: the weight of the old running value. PyTorch's 0.1 is 0.9 here; Flax has 0.99.
        epsilon: it is added to the variance.
    """

    _: dataclasses.KW_ONLY
    momentum: float = 0.9
    epsilon: float = 1e-5

    takes_lengths = True

    def __post_init__(self) -> None:
        check_share("BatchNorm's momentum", self.momentum)
        check_number("BatchNorm's epsilon", self.epsilon, least=0)

    def _normalized(
        self, scope: Scope, x: jax.Array, real: jax.Array | None, rectifies: bool
    ) -> jax.Array:
        fix = "use x[:, None] for one channel"
        _inputs.check_shape(x, x.ndim > 1, "(batch, ..., channels)", fix)
        wide = x.astype(wide_type(x))
        scale, bias, old_mean, old_var = self._variables(scope, x.shape[-1])

        def update(mean: jax.Array, var: jax.Array, where: jax.Array | None = None) -> None:
            for name, old, new in (("mean", old_mean, mean), ("var", old_var, var)):
                kept = float(self.momentum)
                new = kept * old + (1 - kept) * new.astype(old.dtype)
                scope.update(name, new if where is None else jnp.where(where, new, old))

        def gain(var: jax.Array) -> jax.Array:
            return _like(wide, scale.astype(wide.dtype) * rsqrt(var + float(self.epsilon)))

        routine = ChannelNorm(None, float(self.epsilon), rectifies)
        if not scope.train or scope.frozen:
            factor = gain(old_var.astype(wide.dtype))
            y = (wide - _like(wide, old_mean)) * factor + _like(wide, bias)
        elif real is not None:
            mean, var = _real_moments(wide, real[..., None], (0, 1))
            update(mean.ravel(), var.ravel(), where=real.sum() > 1)
            y = (wide - mean) * gain(var.ravel()) + _like(wide, bias)
        elif routine.applies(x):
            y, mean, var = routine(x, scale, bias)
            update(mean.ravel(), var.ravel())
            return y
        else:
            batch = _statistics(wide, routine.means)
            mean, var = batch.mean.ravel(), batch.var.ravel()
            if math.prod(x.shape[:-1]) > 1:
                update(mean, var)
            else:
                with noted(SingleValueStatistics()):
                    var = jnp.copy(var)
            y = batch.centered(wide, gain(var), _like(wide, bias))
        return _finished(y, x, rectifies)

    def _variables(self, scope: Scope, channels: int) -> tuple[jax.Array, ...]:
        shape = (channels,)
        params = scope.param("scale", shape, ones), scope.param("bias", shape, zeros)
        return *params, scope.state("mean", shape, zeros), scope.state("var", shape, ones)


class Unstated(float):
    """A default, which `load_torch` must tell from the same number written out."""


class _Scaled(_Norm):
    _: dataclasses.KW_ONLY
    epsilon: float = Unstated(1e-6)
    use_scale: bool = True
    scale_init: Initializer = dataclasses.field(default=ones, repr=False)

    def __post_init__(self) -> None:
        check_number(f"{type(self).__name__}'s epsilon", self.epsilon, least=0)

    def _normalized(
        self, scope: Scope, x: jax.Array, real: jax.Array | None, rectifies: bool
    ) -> jax.Array:
        _inputs.check_shape(x, x.ndim > 0, "(..., features)", "use x[None]")
        routine, shape = self._routine(x, rectifies)
        wide = x.astype(wide_type(x))
        scale = bias = None
        if self.use_scale:
            scale = _like(wide, scope.param("scale", shape, self.scale_init))
        if isinstance(self, _Centered) and self.use_bias:
            bias = scope.param("bias", shape, self.bias_init)
        if real is not None and isinstance(routine, ChannelNorm):
            groups = wide.reshape(*x.shape[:2], routine.groups, -1)
            mean, var = _real_moments(groups, real[..., None, None], (1, 3))
            y = ((groups - mean) * rsqrt(var + routine.epsilon)).reshape(x.shape)
            return _finished(biased(y if scale is None else y * scale, bias), x, rectifies)
        if real is not None and len(shape) > 1:
            raise ValueError("a norm over the steps too cannot leave padding out; use axes=1")
        if routine.applies(x):
            scale = jnp.ones(shape, wide.dtype) if scale is None else scale.reshape(shape)
            return routine(x, scale, jnp.zeros_like(scale) if bias is None else bias)[0]
        return _finished(routine.normalized(wide, scale, bias)[0], x, rectifies)

    def _routine(
        self, x: jax.Array, rectifies: bool
    ) -> tuple["ChannelNorm | RowNorm", tuple[int, ...]]:
        """What computes the norm, and the shape of its params."""
        raise NotImplementedError


class _Centered(_Scaled):
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    bias_init: Initializer = dataclasses.field(default=zeros, repr=False)


class _OverLastAxes(_Scaled):
    _: dataclasses.KW_ONLY
    axes: int = 1

    _passes_lengths = True

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = type(self).__name__
        check_count(f"{kind}'s axes, the number of last axes that it spans,", self.axes)

    def _routine(self, x: jax.Array, rectifies: bool) -> tuple["RowNorm", tuple[int, ...]]:
        shape = _inputs.spanned_shape("a norm", x, self.axes) if self.axes > 1 else x.shape[-1:]
        return RowNorm(self.axes, isinstance(self, _Centered), float(self.epsilon)), shape


class RMSNorm(_OverLastAxes):
    """Divides by the root mean square over the last `axes` axes, whose shape `scale` has.

    `axes`, `epsilon`, `use_scale` and `scale_init` are as in `LayerNorm`.
    """


class LayerNorm(_OverLastAxes, _Centered):
    """Layer normalization of each example, the same in training and at inference.

        pn.LayerNorm(axes=3)  # Each image as a whole.

    Args:
        axes: the number of last axes that it spans. `scale` and `bias` have their shape.
        epsilon: it is added to the variance. The default is Flax's 1e-6, where PyTorch has 1e-5.
        use_scale: whether it has a scale.
        use_bias: whether it has a bias.
        scale_init: by default ones.
        bias_init: by default zeros.
    """


class GroupNorm(_Centered):
    """Normalizes each group of neighbouring channels, over all positions of one example.

    x: (batch, ..., channels). scale, bias: (channels,). It takes `LayerNorm`'s options but `axes`.

    Args:
        num_groups: by default 32, unless `group_size` is given.
        group_size: the channels in a group. 1 is instance normalization.
    """

    num_groups: int | None = None
    _: dataclasses.KW_ONLY
    group_size: int | None = None

    takes_lengths = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size is None:
            groups = 32 if self.num_groups is None else self.num_groups
            object.__setattr__(self, "num_groups", check_count("GroupNorm's num_groups", groups))
        elif self.num_groups is None:
            check_count("GroupNorm's group_size", self.group_size)
        else:
            raise ValueError("GroupNorm takes num_groups or group_size, not both")

    def _routine(self, x: jax.Array, rectifies: bool) -> tuple["ChannelNorm", tuple[int, ...]]:
        setting = "num_groups" if self.num_groups else "group_size"
        channels, divisor = x.shape[-1], getattr(self, setting)
        expected = f"(batch, ..., channels) with a multiple of {setting} ({divisor}) as channels"
        fits = x.ndim > 1 and channels % divisor == 0
        _inputs.check_shape(x, fits, expected, "channels come last")
        groups = self.num_groups or channels // divisor
        return ChannelNorm(groups, float(self.epsilon), rectifies), (channels,)


@dataclasses.dataclass(frozen=True)
class ChannelNorm(Routine):
    """Normalizes each of an example's `groups` of channels, or with none each channel of the batch.

    x, scale, bias -> y, perhaps through a ReLU; and mean and variance: (examples, 1, channels).
    """

    groups: int | None
    epsilon: float
    rectifies: bool

    name = "channel norm"
    results = 3

    def means(self, x: jax.Array) -> jax.Array:
        """Each channel's, or its group's. Positions go first, as XLA sums a few channels slowly."""
        if not self.groups:
            return jnp.mean(x, tuple(range(x.ndim - 1)), keepdims=True)
        sums = optimization_barrier(x.sum(range(1, x.ndim - 1), keepdims=True))
        size = x.shape[-1] // self.groups
        sums = sums.reshape(*sums.shape[:-1], self.groups, size).sum(-1)
        return optimization_barrier(jnp.repeat(sums / (math.prod(x.shape[1:-1]) * size), size, -1))

    def normalized(
        self, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
    ) -> tuple[jax.Array, "_Statistics"]:
        """`scale` has the rank of x."""
        own = _statistics(x, self.means)
        gain = rsqrt(own.var + self.epsilon)
        gain = gain if scale is None else gain * scale
        return own.centered(x, gain, None if bias is None else _like(x, bias)), own

    def plain(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, ...]:
        wide = x.astype(wide_type(x))
        y, own = self.normalized(wide, _like(wide, scale), bias)
        y = _finished(y, x, self.rectifies)
        return y, *(values.reshape(-1, 1, x.shape[-1]) for values in (own.mean, own.var))

    def keeping(self, *operands: jax.Array) -> tuple[jax.Array, ...]:
        """The variance, a rough mean and that one's error."""
        y, mean, var = self.plain(*operands)
        return y, mean, var, var, mean, jnp.zeros_like(mean)

    def is_large(self, x: jax.Array) -> bool:
        """Its kernel sums over an example's or the batch's positions."""
        positions = math.prod(x.shape[1 if self.groups else 0 : -1])
        return x.size >= _LEAST_VALUES and positions >= 16

    def kernels(self) -> Kernels:
        from purenet.kernels.native import norms

        return norms.ChannelNorm(self.groups, self.epsilon, self.rectifies)


@dataclasses.dataclass(frozen=True)
class RowNorm(Routine):
    """x, scale, bias -> x, normalized over its last `axes` axes. RMSNorm never `centers`."""

    axes: int
    centers: bool
    epsilon: float

    name = "row norm"

    def normalized(
        self, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
    ) -> tuple[jax.Array]:
        """`scale` has the rank of x."""
        means = functools.partial(jnp.mean, axis=tuple(range(-self.axes, 0)), keepdims=True)
        if self.centers:
            own = _statistics(x, means)
            y = own.centered(x, rsqrt(own.var + self.epsilon), None)
        else:
            y = x * rsqrt(means(jnp.square(x)) + self.epsilon)
        return (biased(y if scale is None else y * scale, bias),)

    def plain(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array]:
        scale = broadcast_to_rank(scale, x.ndim)
        return (self.normalized(x.astype(scale.dtype), scale, bias)[0].astype(x.dtype),)

    def is_large(self, x: jax.Array) -> bool:
        """A longer row would leave the cache, and its sums would have many terms in a lane."""
        return x.size >= _LEAST_VALUES and 16 <= math.prod(x.shape[-self.axes :]) <= 2**14

    def kernels(self) -> Kernels:
        from purenet.kernels.native import norms

        return norms.RowNorm(self.centers, self.epsilon)


def _like(x: jax.Array, values: jax.Array) -> jax.Array:
    """The values with the dtype and the rank of x."""
    return broadcast_to_rank(values.astype(x.dtype), x.ndim)


def _finished(y: jax.Array, x: jax.Array, rectifies: bool) -> jax.Array:
    return jax.nn.relu(y.astype(x.dtype)) if rectifies else y.astype(x.dtype)


def _real_moments(
    x: jax.Array, real: jax.Array, axes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance of the real values. With none, both are 0."""
    count = jnp.maximum(jnp.broadcast_to(real, x.shape).sum(axes, keepdims=True), 1).astype(x.dtype)
    mean = x.sum(axes, where=real, keepdims=True) / count
    return mean, jnp.square(x - mean).sum(axes, where=real, keepdims=True) / count


class _Statistics(NamedTuple):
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


def _statistics(x: jax.Array, average: Average) -> _Statistics:
    """The mean and the biased variance.

    Far from zero, the first pass's mean is off by a rounding that can rival the deviation, so the
    second pass measures that error too. The results do not depend on the first mean, which
    therefore needs no gradient.
    """
    copies = optimization_barrier((jax.lax.stop_gradient(average(x)),) * 5)
    error, mean_square = _moments(average, x, copies[:3])
    var = mean_square - jnp.square(error)
    return _Statistics(copies[3:], error, jnp.where(var < 0, 0, var))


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
