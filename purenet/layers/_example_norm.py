"""Normalization of each example by its own statistics, the same in training and at inference."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import Initializer, check_count, wide_type
from purenet.layers._checks import check_epsilon, float_input
from purenet.layers._layer import Layer, Scope
from purenet.layers._simple import biased
from purenet.layers._statistics import statistics


class Unstated(float):
    """A default, which `load_torch` must tell from the same number written out."""


class _Scaled(Layer):
    _: dataclasses.KW_ONLY
    epsilon: float = Unstated(1e-6)
    use_scale: bool = True
    scale_init: Initializer = dataclasses.field(default=jax.nn.initializers.ones, repr=False)

    def __post_init__(self) -> None:
        check_epsilon(f"{type(self).__name__}'s epsilon", self.epsilon)

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        if x.ndim == 0:
            raise ValueError("expected input of shape (..., features), got a scalar; use x[None]")
        shape = self._variables_shape(x)
        wide, scale = x.astype(wide_type(x)), None
        if self.use_scale:
            scale = scope.param("scale", shape, self.scale_init).astype(wide.dtype)
            scale = jax.lax.broadcast_to_rank(scale, x.ndim)
        return self._normalized(wide, scale, self._bias(scope, shape)).astype(x.dtype)

    def _variables_shape(self, x: jax.Array) -> tuple[int, ...]:
        return x.shape[-1:]

    def _normalized(self, x: jax.Array, scale: Any, bias: Any) -> jax.Array:
        """`scale` has the rank of x. It and `bias` may be None."""
        raise NotImplementedError

    def _bias(self, scope: Scope, shape: tuple[int, ...]) -> jax.Array | None:
        return None


class _Centered(_Scaled):
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    def _bias(self, scope: Scope, shape: tuple[int, ...]) -> jax.Array | None:
        return scope.param("bias", shape, self.bias_init) if self.use_bias else None


class _OverLastAxes(_Scaled):
    _: dataclasses.KW_ONLY
    axes: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = type(self).__name__
        check_count(f"{kind}'s axes, the number of last axes that it spans,", self.axes)

    def _variables_shape(self, x: jax.Array) -> tuple[int, ...]:
        if self.axes > 1 and x.ndim <= self.axes:
            raise ValueError(
                f"a norm over {self.axes} axes expects a batch axis before them, got shape "
                f"{x.shape}; lower axes=, or use x[None] for one example"
            )
        return x.shape[-self.axes :]


class RMSNorm(_OverLastAxes):
    """Divides by the root mean square over the last `axes` axes, whose shape `scale` has."""

    def _normalized(self, x: jax.Array, scale: Any, bias: Any) -> jax.Array:
        mean_square = jnp.square(x).mean(tuple(range(-self.axes, 0)), keepdims=True)
        return _scaled(x * jax.lax.rsqrt(mean_square + float(self.epsilon)), scale)


class LayerNorm(_OverLastAxes, _Centered):
    """Normalizes over the last `axes` axes. `epsilon` is Flax's 1e-6, where PyTorch has 1e-5.

    `scale` and `bias` have the shape of those axes.

        pn.LayerNorm(axes=3)  # Each image as a whole.
    """

    def _normalized(self, x: jax.Array, scale: Any, bias: Any) -> jax.Array:
        axes = tuple(range(-self.axes, 0))
        own = statistics(x, functools.partial(jnp.mean, axis=axes, keepdims=True))
        y = own.centered(x, jax.lax.rsqrt(own.var + float(self.epsilon)), None)
        return biased(_scaled(y, scale), bias)


class GroupNorm(_Centered):
    """Normalizes each group of neighbouring channels, over all positions of one example.

    Give `num_groups` or `group_size`; with neither there are 32 groups. `group_size=1` is
    instance normalization. x: (batch, ..., channels). scale, bias: (channels,).

        pn.GroupNorm(8)
    """

    num_groups: int | None = None
    _: dataclasses.KW_ONLY
    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size is None:
            groups = 32 if self.num_groups is None else self.num_groups
            check_count("GroupNorm's num_groups", groups)
            object.__setattr__(self, "num_groups", groups)
        elif self.num_groups is None:
            check_count("GroupNorm's group_size", self.group_size)
        else:
            raise ValueError("GroupNorm takes num_groups or group_size, not both")

    def _normalized(self, x: jax.Array, scale: Any, bias: Any) -> jax.Array:
        channels, setting = x.shape[-1], "num_groups" if self.num_groups else "group_size"
        if x.ndim < 2 or channels % getattr(self, setting):
            raise ValueError(
                f"expected input of shape (batch, ..., channels) with a multiple of {setting} "
                f"({getattr(self, setting)}) as channels, got {x.shape}; channels come last"
            )
        groups = self.num_groups or channels // getattr(self, setting)
        own = statistics(x, functools.partial(_group_means, groups))
        gain = _scaled(jax.lax.rsqrt(own.var + float(self.epsilon)), scale)
        if bias is not None:
            bias = jax.lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)
        return own.centered(x, gain, bias)


def _group_means(groups: int, x: jax.Array) -> jax.Array:
    """Each channel's group's mean. Positions go first, as XLA sums a few channels slowly."""
    sums = jax.lax.optimization_barrier(x.sum(range(1, x.ndim - 1), keepdims=True))
    size = x.shape[-1] // groups
    means = sums.reshape(*sums.shape[:-1], groups, size).sum(-1) / (math.prod(x.shape[1:-1]) * size)
    return jax.lax.optimization_barrier(jnp.repeat(means, size, -1))


def _scaled(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    return x if scale is None else x * scale
