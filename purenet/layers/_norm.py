"""The norms: of each channel over the batch, and of each example by its own statistics."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import ones, zeros

from purenet.core import Initializer, check_count, check_number, check_share, wide_type
from purenet.core.jaxprs import SingleValueStatistics, noted
from purenet.layers._checks import float_input, is_padded
from purenet.layers._layer import Layer, Scope
from purenet.layers._padding import Padded, padded_sequences
from purenet.layers._simple import biased
from purenet.layers._statistics import ChannelNorm, RowNorm, batch_means, statistics


class BatchNorm(Layer):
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

    def forward(self, scope: Scope, x: Any, *, rectifies: bool = False) -> Any:
        given, (x, real) = x, padded_sequences(*x) if is_padded(x) else (float_input(x), None)
        if x.ndim < 2:
            raise ValueError(
                f"expected input of shape (batch, ..., channels), got {x.shape}; "
                "use x[:, None] for one channel"
            )
        wide = x.astype(wide_type(x))
        scale, bias, old_mean, old_var = self._variables(scope, x.shape[-1])

        def update(mean: jax.Array, var: jax.Array, where: jax.Array | None = None) -> None:
            for name, old, new in (("mean", old_mean, mean), ("var", old_var, var)):
                kept = float(self.momentum)
                new = kept * old + (1 - kept) * new.astype(old.dtype)
                scope.update(name, new if where is None else jnp.where(where, new, old))

        def per_channel(values: jax.Array) -> jax.Array:
            return jax.lax.broadcast_to_rank(values.astype(wide.dtype), x.ndim)

        def gain(var: jax.Array) -> jax.Array:
            return per_channel(scale.astype(wide.dtype) * jax.lax.rsqrt(var + float(self.epsilon)))

        routine = ChannelNorm(None, float(self.epsilon), rectifies)
        if not scope.train or scope.frozen:
            factor = gain(old_var.astype(wide.dtype))
            y = (wide - per_channel(old_mean)) * factor + per_channel(bias)
        elif real is not None:
            mean, var = _moments(wide, real[..., None], (0, 1))
            update(mean.ravel(), var.ravel(), where=real.sum() > 1)
            y = (wide - mean) * gain(var.ravel()) + per_channel(bias)
        elif routine.applies(x):
            y, mean, var = routine(x, scale, bias)
            update(mean.ravel(), var.ravel())
            return y
        else:
            batch = statistics(wide, batch_means)
            mean, var = batch.mean.ravel(), batch.var.ravel()
            if math.prod(x.shape[:-1]) > 1:
                update(mean, var)
            else:
                with noted(SingleValueStatistics()):
                    var = jnp.copy(var)
            y = batch.centered(wide, gain(var), per_channel(bias))
        y = jax.nn.relu(y.astype(x.dtype)) if rectifies else y.astype(x.dtype)
        return y if real is None else Padded(y, given[1])

    def _variables(self, scope: Scope, channels: int) -> tuple[jax.Array, ...]:
        shape = (channels,)
        params = scope.param("scale", shape, ones), scope.param("bias", shape, zeros)
        return *params, scope.state("mean", shape, zeros), scope.state("var", shape, ones)


def _moments(x: jax.Array, real: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance of the real values. With none, both are 0."""
    count = jnp.maximum(jnp.broadcast_to(real, x.shape).sum(axes, keepdims=True), 1).astype(x.dtype)
    mean = x.sum(axes, where=real, keepdims=True) / count
    return mean, jnp.square(x - mean).sum(axes, where=real, keepdims=True) / count


class Unstated(float):
    """A default, which `load_torch` must tell from the same number written out."""


class _Scaled(Layer):
    _: dataclasses.KW_ONLY
    epsilon: float = Unstated(1e-6)
    use_scale: bool = True
    scale_init: Initializer = dataclasses.field(default=ones, repr=False)

    def __post_init__(self) -> None:
        check_number(f"{type(self).__name__}'s epsilon", self.epsilon, least=0)

    def forward(self, scope: Scope, x: Any, *, rectifies: bool = False) -> Any:
        given, (x, real) = x, padded_sequences(*x) if is_padded(x) else (float_input(x), None)
        if x.ndim == 0:
            raise ValueError("expected input of shape (..., features), got a scalar; use x[None]")
        routine = self._routine(x, rectifies)
        shape = x.shape[-routine.axes if isinstance(routine, RowNorm) else -1 :]
        wide, scale, bias = x.astype(wide_type(x)), None, None
        if self.use_scale:
            scale = scope.param("scale", shape, self.scale_init).astype(wide.dtype)
            scale = jax.lax.broadcast_to_rank(scale, x.ndim)
        if isinstance(self, _Centered) and self.use_bias:
            bias = scope.param("bias", shape, self.bias_init)
        if real is not None and isinstance(routine, ChannelNorm):
            groups = wide.reshape(*x.shape[:2], routine.groups, -1)
            mean, var = _moments(groups, real[..., None, None], (1, 3))
            y = ((groups - mean) * jax.lax.rsqrt(var + routine.epsilon)).reshape(x.shape)
            y = biased(y if scale is None else y * scale, bias).astype(x.dtype)
        elif real is not None and len(shape) > 1:
            raise ValueError("a norm over the steps too cannot leave padding out; use axes=1")
        elif routine.applies(x):
            scale = jnp.ones(shape, wide.dtype) if scale is None else scale.reshape(shape)
            y = routine(x, scale, jnp.zeros_like(scale) if bias is None else bias)[0]
            rectifies = False  # The routine has done it.
        else:
            y = routine.normalized(wide, scale, bias).astype(x.dtype)
        y = jax.nn.relu(y) if rectifies else y
        return y if real is None else Padded(y, given[1])

    def _routine(self, x: jax.Array, rectifies: bool) -> ChannelNorm | RowNorm:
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

    def _routine(self, x: jax.Array, rectifies: bool) -> RowNorm:
        if self.axes > 1 and x.ndim <= self.axes:
            raise ValueError(
                f"a norm over {self.axes} axes expects a batch axis before them, got shape "
                f"{x.shape}; lower axes=, or use x[None] for one example"
            )
        return RowNorm(self.axes, isinstance(self, _Centered), float(self.epsilon))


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
            check_count("GroupNorm's num_groups", groups)
            object.__setattr__(self, "num_groups", groups)
        elif self.num_groups is None:
            check_count("GroupNorm's group_size", self.group_size)
        else:
            raise ValueError("GroupNorm takes num_groups or group_size, not both")

    def _routine(self, x: jax.Array, rectifies: bool) -> ChannelNorm:
        channels, setting = x.shape[-1], "num_groups" if self.num_groups else "group_size"
        if x.ndim < 2 or channels % getattr(self, setting):
            raise ValueError(
                f"expected input of shape (batch, ..., channels) with a multiple of {setting} "
                f"({getattr(self, setting)}) as channels, got {x.shape}; channels come last"
            )
        groups = self.num_groups or channels // getattr(self, setting)
        return ChannelNorm(groups, float(self.epsilon), rectifies)
