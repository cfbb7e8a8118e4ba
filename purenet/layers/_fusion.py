"""Finds the runs of layers that one op can compute."""

from collections.abc import Iterator
from typing import Any

import jax

from purenet import kernels
from purenet.layers._conv import Conv
from purenet.layers._layer import Function, Layer
from purenet.layers._pool import MaxPool
from purenet.layers._scope import Scope


class ConvReluPool(Layer):
    """A Conv, a ReLU and perhaps a MaxPool. It runs under the Conv's name, with its params."""

    conv: Conv
    names: tuple[str, ...]  # Of the layers that it stands for.
    pool: MaxPool | None = None
    pool_name: str | None = None

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        operands, geometry, pool = self.conv._operands(scope, x), self.conv._geometry, self.pool
        if pool is None:
            return kernels.conv_relu_pool(*operands, None, **geometry)
        try:
            return kernels.conv_relu_pool(
                *operands,
                pool.window,
                pool_strides=pool.strides,
                pool_padding=pool.padding,
                **geometry,
            )
        except (ValueError, TypeError) as error:
            error.args = (f"{error} (this layer is fused with {self.pool_name})",)
            raise


def fused(children: dict[str, Layer]) -> Iterator[tuple[str, Layer]]:
    """The children in order, with each run that can be fused replaced by one layer."""
    names, layers = list(children), list(children.values())
    start = 0
    while start < len(layers):
        layer: Any = layers[start]
        length, ahead = 1, tuple(names[start : start + 3])
        match [_role(children[name]) for name in ahead]:
            # ReLU never changes which value is largest, so it commutes with the pool.
            case ["conv", "relu", "pool"] | ["conv", "pool", "relu"] as roles:
                pool_name = names[start + roles.index("pool")]
                pool: Any = children[pool_name]
                layer, length = ConvReluPool(layer, ahead, pool, pool_name), 3
            case ["conv", "relu", *_]:
                layer, length = ConvReluPool(layer, ahead[:2]), 2
        yield names[start], layer
        start += length


def _role(layer: Layer) -> str | None:
    if isinstance(layer, Function) and layer.function is jax.nn.relu:
        return "relu"
    # By exact type: a subclass may compute something else.
    return {Conv: "conv", MaxPool: "pool"}.get(type(layer))
