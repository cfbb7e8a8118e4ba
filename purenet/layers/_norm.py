"""Batch normalization."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import ones, zeros

from purenet.core import check_share, wide_type
from purenet.layers._checks import check_epsilon, float_input
from purenet.layers._layer import Layer, Scope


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

        def spread(values: jax.Array) -> jax.Array:
            return jnp.broadcast_to(values.astype(wide.dtype), x.shape)

        scale, bias = scope.param("scale", channels, ones), scope.param("bias", channels, zeros)
        old_mean, old_var = scope.state("mean", channels, zeros), scope.state("var", channels, ones)
        if scope.train and not scope.frozen:
            centered, mean, var = statistics(wide, tuple(range(x.ndim - 1)))
            mean, var = mean.ravel(), var.ravel()
            if math.prod(x.shape[:-1]) > 1:
                for name, old, new in (("mean", old_mean, mean), ("var", old_var, var)):
                    kept = float(self.momentum)
                    scope.update(name, kept * old + (1 - kept) * new.astype(old.dtype))
            else:
                with jax.named_scope("statistics of a single value"):  # `fit` looks for this name.
                    var = jnp.copy(var)
        else:
            centered, var = wide - spread(old_mean), old_var.astype(wide.dtype)
        gain = scale.astype(wide.dtype) * jax.lax.rsqrt(var + float(self.epsilon))
        return (centered * spread(gain) + spread(bias)).astype(x.dtype)


def statistics(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x less its mean, and the mean and biased variance over `axes`, which keep a size of 1.

    Far from zero, the first pass's mean is off by a rounding that can rival the deviation, so the
    second pass measures that error too. The results do not depend on the first mean, which
    therefore needs no gradient.
    """
    rough_mean = jax.lax.stop_gradient(x.mean(axes, keepdims=True))
    shifted = x - rough_mean
    error = shifted.mean(axes, keepdims=True)
    var = jnp.square(shifted).mean(axes, keepdims=True) - jnp.square(error)
    return shifted - error, rough_mean + error, jnp.where(var < 0, 0, var)
