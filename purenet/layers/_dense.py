"""Dense, and Flatten, which prepares images for it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import Initializer, check_count, lecun_normal
from purenet.layers._adapters import times_kernel
from purenet.layers._checks import array_input, float_input
from purenet.layers._layer import Layer, Scope


class Dense(Layer):
    """`x @ kernel + bias` over the last axis only: put `Flatten()` first for images.

    x: (..., inputs) -> (..., features). kernel: (inputs, features). bias: (features,).
    """

    features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    def __post_init__(self) -> None:
        check_count("Dense's features", self.features)

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        if x.ndim == 0:
            raise ValueError("expected input of shape (..., inputs), got a scalar; use x[None]")
        y = times_kernel(scope, x, (x.shape[-1], self.features), self.kernel_init)
        if self.use_bias:
            bias = scope.param("bias", (self.features,), self.bias_init)
            y += jnp.broadcast_to(bias.astype(y.dtype), y.shape)
        return y.astype(x.dtype)


class Flatten(Layer):
    """Keeps the first axis and joins the rest, row-major: (batch, ...) -> (batch, size)."""

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = array_input(x)
        if x.ndim == 0:
            raise ValueError("expected input of shape (batch, ...), got a scalar; use x[None]")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
