"""Layers that change only a shape or a type."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purenet.core import check_count
from purenet.layers._checks import array_input, float_input, float_type
from purenet.layers._layer import Layer, Scope


class Reshape(Layer):
    """Gives each example `shape`, row-major. Leave the batch out of it. One size may be -1.

    x: (batch, ...) -> (batch, *shape).

        pn.Reshape((7, 7, -1))  # (8, 784) -> (8, 7, 7, 16)
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple):
            raise TypeError(f"Reshape takes a tuple such as (28, 28), got {self.shape!r}")
        if self.shape.count(-1) > 1:
            raise ValueError(f"only one size of Reshape's shape may be -1, got {self.shape}")
        for size in self.shape:
            if size != -1:
                check_count("each size in Reshape's shape but a -1", size)

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = array_input(x)
        size = math.prod(x.shape[1:])
        shape = [size // -math.prod(self.shape) if n == -1 else n for n in self.shape]
        if x.ndim == 0 or math.prod(shape) != size:
            raise ValueError(
                f"input of shape {x.shape} has {size} values an example, which do not fill "
                f"{self.shape}; leave the batch out of the shape"
            )
        return x.reshape(x.shape[0], *shape)


class Cast(Layer):
    """Converts the floats of its input, which may be any pytree. Lengths and masks pass unchanged.

    Layers compute in their input's type and keep float32 weights, so this is mixed precision:

        pn.Sequential([pn.Cast("bfloat16"), pn.Dense(256), jax.nn.relu, pn.Dense(10)])
    """

    dtype: DTypeLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", float_type("Cast's dtype", self.dtype))

    def forward(self, scope: Scope, x: Any) -> Any:
        x = jax.tree.map(array_input, x)
        arrays = jax.tree.leaves(x)
        if arrays and not any(map(_is_float, arrays)):
            float_input(arrays[0])  # Raises: with nothing to convert, this is a mistake.
        return jax.tree.map(lambda a: a.astype(self.dtype) if _is_float(a) else a, x)


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
