"""Elementwise JAX functions inside a kernel, so that a formula is written once.

The function is traced on scalars, and each of its operations becomes one on vectors. The
exponential is our own, from additions and products, so it has the same bits on any processor.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from purenet.kernels._op import Arrays, Tangents
from purenet.kernels.native import bridge
from purenet.kernels.native.bridge import widened
from purenet.kernels.native.loops import Array, Block, Kernel, Value

TASK_VALUES = 2**15
_ROUNDER = 1.5 * 2**23 + 127  # A sum with this is whole, and its low bits are a float's exponent.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375  # Small multiples of the first part are exact.


def exp(x: Value) -> Value:
    """0 below about -87.7, and infinite above 88.4."""
    power, fraction = _exponential(x, -88.0, 89.0)
    return power * (fraction + 1.0)


def _tanh(x: Value) -> Value:
    power, fraction = _exponential(x + x, -20.0, 20.0)
    less_one = (power - 1.0).plus_product(power, fraction)
    return less_one / (less_one + 2.0)


def _exponential(x: Value, least: float, most: float) -> tuple[Value, Value]:
    """A power of two and a fraction, with `exp(x) = power * (1 + fraction)`. NaN stays NaN."""
    k = x.k
    x = k.where(x > most, most, k.where(x < least, least, x))
    rounded = k.splat(_ROUNDER).plus_product(x, k.splat(1 / math.log(2)))
    for part in _LOG_2:
        x = x.plus_product(rounded - _ROUNDER, k.splat(-part))
    series = k.splat(1 / math.factorial(7))
    for order in range(6, 1, -1):
        series = k.splat(1 / math.factorial(order)).plus_product(series, x)
    return k.from_bits(k.as_integers(rounded) << 23), x.plus_product(series, x * x)


def _same(x: Value, **params: Any) -> Value:
    return x


_RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type"), _same),
    **dict.fromkeys(("add", "add_any"), lambda a, b, **_: a + b),
    "sub": lambda a, b, **_: a - b,
    "mul": lambda a, b, **_: a * b,
    "neg": lambda x, **_: x * -1.0,
    "integer_pow": lambda x, y, **_: (
        functools.reduce(operator.mul, [x] * y) if y else x.k.splat(1.0)
    ),
    "one_minus_square": lambda x, **_: (1.0 - x) * (1.0 + x),
    "gt": lambda a, b, **_: a > b,
    "select_n": lambda which, no, yes, **_: which.k.where(which, yes, no),
    "logistic": lambda x, **_: x.k.splat(1.0) / (exp(x * -1.0) + 1.0),
    "tanh": lambda x, **_: _tanh(x),
}


def evaluated(k: Kernel, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with vectors of floats for the arrays in its pytrees."""
    scalars = jax.tree.map(lambda _: np.float32(0), arguments)
    with jax.disable_jit(), jax.enable_x64(False):  # So no equation holds another program.
        traced, results = jax.make_jaxpr(function, return_shape=True)(*scalars)
    values = dict(zip(traced.invars, jax.tree.leaves(arguments), strict=True))

    def read(atom: Any) -> Value:
        return k.splat(float(atom.val)) if isinstance(atom, Literal) else values[atom]

    for equation in traced.eqns:
        if not (rule := _RULES.get(equation.primitive.name)):
            raise NotImplementedError(f"no kernel can hold {equation.primitive}")
        values[equation.outvars[0]] = rule(*map(read, equation.invars), **equation.params)
    return jax.tree.unflatten(jax.tree.structure(results), map(read, traced.outvars))


def mapped(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """`function(*operands)`, for arrays of one shape."""
    size = operands[0].size

    def elementwise(k: Kernel, *arrays: Array) -> None:
        def compute(block: Block) -> None:
            block.store(arrays[-1], [evaluated(k, function, *_loaded(block, arrays[:-1]))])

        whole, start = size - size % k.lanes, k.task * TASK_VALUES
        for first in k.range(start, k.minimum(start + TASK_VALUES, whole), k.lanes):
            compute(Block(k, first, 1))
        if whole < size:
            for _ in k.when(k.task.equals(0)):
                compute(Block(k, whole, 1, size - whole))

    result = jax.ShapeDtypeStruct(operands[0].shape, np.float32)
    return bridge.launch(elementwise, -(-size // TASK_VALUES), [result], *widened(*operands))[0]


def _loaded(block: Block, arrays: Sequence[Array]) -> list[Value]:
    return [block.load(array)[0] for array in arrays]


@dataclasses.dataclass(frozen=True)
class Activation:
    """The kernels of `y = function(x)`."""

    function: Callable[[jax.Array], jax.Array]

    def forward(self, operands: Arrays, keeps: bool) -> Arrays:
        return (mapped(self.function, *operands),)

    def backward(self, known: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Tangents:
        def pulled_back(x: jax.Array, cotangent: jax.Array) -> jax.Array:
            return jax.vjp(self.function, x)[1](cotangent)[0]

        return [mapped(pulled_back, known[0], cotangents[0])]
