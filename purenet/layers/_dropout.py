"""Dropout, with masks from a keyed hash. The masks are API: golden files pin them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from purenet.layers._checks import check_share, float_input, wide_type
from purenet.layers._layer import Layer
from purenet.layers._scope import Scope

_LEVELS = 2**16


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
        dropped = min(round(float(self.rate) * _LEVELS), _LEVELS - 1)
        scaled = (x.astype(wide_type(x)) * (_LEVELS / (_LEVELS - dropped))).astype(x.dtype)
        return jnp.where(_random_levels(scope.key(), x.shape) >= dropped, scaled, 0)


def _random_levels(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform integers in [0, 2**16): a keyed hash of each element's flat index.

    Four multiplications an element, against Threefry's twenty rounds, and XLA fuses them into
    their consumer. Being elementwise on uint32, they give the same bits on every device and
    sharding. A round is Chris Wellons's public-domain "lowbias32" finaliser.
    """
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    for word in jax.random.key_data(key):
        bits ^= word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D)
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
        bits ^= bits >> 16
    return bits >> 16
