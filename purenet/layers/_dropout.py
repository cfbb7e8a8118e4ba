"""Dropout."""

from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import Drop, check_share
from purenet.layers._checks import float_input
from purenet.layers._layer import Layer, Scope


class Dropout(Layer):
    """Zeroes the share `rate` of its input in training (`rate` is not the share kept).

    The rest is scaled up so that the mean stays; at inference nothing changes. The rate is
    rounded to a multiple of 2**-16, and the scale follows the rounded rate.
    """

    rate: float

    def __post_init__(self) -> None:
        check_share("Dropout's rate", self.rate)

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        if not scope.train or self.rate == 0:
            return x
        if self.rate == 1:
            return jnp.zeros_like(x)
        drop, index = Drop.at(self.rate), jax.lax.iota(jnp.uint32, x.size).reshape(x.shape)
        scaled = drop.scaled(x)
        return jnp.where(drop.keeps(index, list(jax.random.key_data(scope.key()))), scaled, 0)
