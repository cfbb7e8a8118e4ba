"""Dropout's masks, from a keyed hash of each element's flat index. Golden files pin them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.core._types import wide

LEVELS = 2**16


@dataclasses.dataclass(frozen=True)
class Drop:
    """Drops the elements whose hash is among the lowest `levels` of 2**16."""

    levels: int

    @classmethod
    def at(cls, rate: float) -> "Drop":
        return cls(min(round(float(rate) * LEVELS), LEVELS - 1))

    @property
    def scale(self) -> float:
        return LEVELS / (LEVELS - self.levels)

    def scaled(self, x: jax.Array) -> jax.Array:
        return (x.astype(wide(x.dtype)) * self.scale).astype(x.dtype)

    def keeps(self, index: Any, key_words: Sequence[Any]) -> Any:
        """Whether the elements with these flat indices stay.

        Four multiplications an element, against Threefry's twenty rounds. Being elementwise on
        uint32, they give the same bits on every device and sharding, in a kernel too. A round is
        Chris Wellons's public-domain "lowbias32" finaliser.
        """
        bits = index
        for word in key_words:
            bits ^= word
            bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
            bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
            bits ^= bits >> 16
        return bits >> 16 >= self.levels

    def mask(self, draws: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Which elements of an array of `shape` stay, given its `draws_for`."""
        first, *words = (draws[:, n : n + 1] for n in range(3))
        within = lax.iota(jnp.uint32, math.prod(shape[1:]))[None]
        return self.keeps(first + within, words).reshape(shape)


def draws_for(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """For each example, the flat index of its first element and the key's two words: (batch, 3).

    So an op that gets only some examples, as on one of many devices, still has their masks.
    """
    rows, column = (lax.broadcasted_iota(jnp.uint32, (shape[0], 3), axis) for axis in (0, 1))
    first = rows * jnp.asarray(math.prod(shape[1:]), jnp.uint32)
    # In this form XLA derives the keys of all layers in one launch.
    return jnp.where(column == 0, first, jnp.pad(jax.random.key_data(key), (1, 0))[None])
