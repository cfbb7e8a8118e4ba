"""Finds the runs of layers that one op can compute."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from purenet import kernels
from purenet.kernels.routine import Kernels, Routine, is_on_a_cpu
from purenet.layers._conv import Conv, MaxPool
from purenet.layers._layer import Function, Layer, Scope
from purenet.layers._norm import BatchNorm, GroupNorm
from purenet.layers._simple import Dropout

# By exact type: a subclass may compute something else.
_ROLES = {Conv: "conv", MaxPool: "pool", BatchNorm: "batch norm", GroupNorm: "group norm"}


def fused(children: dict[str, Layer], scope: Scope) -> Iterator[tuple[str, Layer]]:
    """The children in order. A run that can be fused is one layer, under its first name."""
    names = tuple(children)
    while names:
        length, layer = _first_run({name: children[name] for name in names[:4]}, scope)
        yield names[0], layer
        names = names[length:]


def _first_run(children: dict[str, Any], scope: Scope) -> tuple[int, Layer]:
    """How many of the first children one layer stands for, and that layer."""
    names, layers = tuple(children), tuple(children.values())
    roles = list(map(_role, layers))
    match roles:
        # ReLU never changes which value is largest, so it commutes with the pool.
        case ["conv", "relu", "pool", *_] | ["conv", "pool", "relu", *_]:
            length = 3
        case ["conv", "relu", *_]:
            length = 2
        case ["conv", "batch norm", "relu", *_] if is_on_a_cpu() and not scope.train:
            return 3, ConvNormRelu(layers[0], layers[1], names[1])
        case ["batch norm" | "group norm", "relu", *_] if is_on_a_cpu():
            return 2, NormRelu(layers[0])
        case ["activation", *_] if is_on_a_cpu():
            return 1, Function(_Activation(layers[0].function).of)
        case _:
            return 1, layers[0]
    if scope.train and scope._call.key is not None and roles[length : length + 1] == ["dropout"]:
        length += 1
    named = dict(zip(roles, names[:length], strict=False))
    parts: Any = {role: children[named[role]] for role in named if role != "relu"}
    return length, ConvReluPool(names[:length], named.get("pool"), **parts)


def _role(layer: Layer) -> str | None:
    if isinstance(layer, Function) and layer.function is jax.nn.relu:
        return "relu"
    if isinstance(layer, Function):
        function = layer.function
        inner = function.func if isinstance(function, functools.partial) else function
        return "activation" if inner is jax.nn.gelu or function is jax.nn.silu else None
    if type(layer) is Dropout and 0 < layer.rate < 1:
        return "dropout"
    if isinstance(layer, MaxPool) and (layer.ceil_mode or layer.dilation != 1):
        return None
    return _ROLES.get(type(layer))


class ConvReluPool(Layer):
    """A Conv and a ReLU, perhaps with a MaxPool and a Dropout. `names` has those of all."""

    names: tuple[str, ...]
    pool_name: str | None
    conv: Conv
    pool: MaxPool | None = None
    dropout: Dropout | None = None

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        operands, options = self.conv._operands(scope, x), self.conv._geometry
        if self.dropout is not None:
            options["dropout"] = self.dropout.rate, _sibling(scope, self.names[-1]).key()
        if self.pool is None:
            return kernels.conv_relu_pool(*operands, None, **options)
        options |= {"pool_strides": self.pool.strides, "pool_padding": self.pool.padding}
        try:
            return kernels.conv_relu_pool(*operands, self.pool.window, **options)
        except (ValueError, TypeError) as error:
            error.args = (f"{error} (this layer is fused with {self.pool_name})",)
            raise


class NormRelu(Layer):
    """A norm over channels and a ReLU."""

    norm: BatchNorm | GroupNorm

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        return self.norm.forward(scope, x, rectifies=True)


class ConvNormRelu(Layer):
    """A Conv, a BatchNorm and a ReLU at inference."""

    conv: Conv
    norm: BatchNorm
    norm_name: str

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        (x, kernel, bias), other = self.conv._operands(scope, x), _sibling(scope, self.norm_name)
        # Scaling the kernel saves a pass over the output, so that must be the larger one.
        if x.dtype != jnp.float32 or x.size // x.shape[-1] < 16 * math.prod(kernel.shape[:-1]):
            return self.norm.forward(other, self.conv.forward(scope, x), rectifies=True)
        variables = self.norm._variables(other, self.conv.features)
        scale, shift, mean, var = (values.astype(x.dtype) for values in variables)
        gain = scale * jax.lax.rsqrt(var + float(self.norm.epsilon))
        shift += gain * (-mean if bias is None else bias.astype(x.dtype) - mean)
        kernel = kernel.astype(x.dtype) * jax.lax.broadcast_to_rank(gain, kernel.ndim)
        return kernels.conv_relu_pool(x, kernel, shift, None, **self.conv._geometry)


def _sibling(scope: Scope, name: str) -> Scope:
    return Scope(scope._call, (*scope._path[:-1], name))


@dataclasses.dataclass(frozen=True)
class _Activation(Routine):
    """XLA would store the function's intermediate values for its gradient."""

    function: Callable[[jax.Array], jax.Array]

    name = "activation"

    def plain(self, x: jax.Array) -> tuple[jax.Array]:
        return (self.function(x),)

    def is_large(self, x: jax.Array) -> bool:
        return x.size >= 2**17

    def kernels(self) -> Kernels:
        from purenet.kernels.native.elementwise import Activation, exact_gelu

        is_exact = not getattr(self.function, "keywords", {}).get("approximate", True)
        return Activation(exact_gelu if is_exact else self.function)

    def of(self, x: Any) -> jax.Array:
        return self(x)[0] if self.applies(x) else self.function(x)
