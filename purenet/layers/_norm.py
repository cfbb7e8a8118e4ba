"""Batch normalization."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import ones, zeros

from purenet.core import check_share, wide_type
from purenet.core.jaxprs import SingleValueStatistics, noted
from purenet.layers._checks import check_epsilon, float_input
from purenet.layers._layer import Layer, Scope
from purenet.layers._statistics import statistics


class BatchNorm(Layer):
    """Normalizes each channel. `momentum` weighs the old value: PyTorch's 0.1 is 0.9 here.

    Training uses the batch's mean and biased variance and updates the running `mean` and `var`,
    which inference and a frozen layer use. A batch with a single value a channel updates nothing.

    x: (batch, ..., channels). params: scale, bias. state: mean, var. Each is (channels,).
    """

    _: dataclasses.KW_ONLY
    momentum: float = 0.9
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_share("BatchNorm's momentum", self.momentum)
        check_epsilon("BatchNorm's epsilon", self.epsilon)

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        if x.ndim < 2:
            raise ValueError(
                f"expected input of shape (batch, ..., channels), got {x.shape}; "
                "use x[:, None] for one channel"
            )
        channels, wide = x.shape[-1:], x.astype(wide_type(x))

        def per_channel(values: jax.Array) -> jax.Array:
            return jax.lax.broadcast_to_rank(values.astype(wide.dtype), x.ndim)

        scale, bias = scope.param("scale", channels, ones), scope.param("bias", channels, zeros)
        old_mean, old_var = scope.state("mean", channels, zeros), scope.state("var", channels, ones)
        if scope.train and not scope.frozen:
            averaged = functools.partial(jnp.mean, axis=tuple(range(x.ndim - 1)), keepdims=True)
            batch = statistics(wide, averaged)
            mean, var = batch.mean.ravel(), batch.var.ravel()
            if math.prod(x.shape[:-1]) > 1:
                for name, old, new in (("mean", old_mean, mean), ("var", old_var, var)):
                    kept = float(self.momentum)
                    scope.update(name, kept * old + (1 - kept) * new.astype(old.dtype))
            else:
                with noted(SingleValueStatistics()):
                    var = jnp.copy(var)
        else:
            batch, var = None, old_var.astype(wide.dtype)
        gain = per_channel(scale.astype(wide.dtype) * jax.lax.rsqrt(var + float(self.epsilon)))
        if batch:
            return batch.centered(wide, gain, per_channel(bias)).astype(x.dtype)
        return ((wide - per_channel(old_mean)) * gain + per_channel(bias)).astype(x.dtype)
