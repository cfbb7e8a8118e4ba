"""Elementwise JAX functions inside a kernel, so that a formula is written once.

The function is traced on scalars, and each of its operations becomes one on vectors. The
exponential is our own, from additions and products, so it has the same bits on any processor.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from purenet.core import jaxprs
from purenet.kernels._op import Arrays, Tangents
from purenet.kernels.native import bridge
from purenet.kernels.native.bridge import widened
from purenet.kernels.native.loops import Array, Block, Kernel, Value

TASK_VALUES = 2**15
_ROUNDER = 1.5 * 2**23 + 127  # A sum with this is whole, and its low bits are a float's exponent.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375  # Small multiples of the first part are exact.
# Chebyshev's interpolation of erfc(x) * exp(x * x) / t in t = 2 / (x + 2), for x up to 10.
_ERFC = (
    0.28208268, 0.28244504, 0.24257289, 0.20485365, -0.03184176,
    0.2856977, -0.49386364, 0.2877683, -0.05971492,
)  # fmt: skip


def exp(x: Value) -> Value:
    """0 below about -87.7, and infinite above 88.4."""
    power, fraction = _exponential(x, -88.0, 89.0)
    return power * (fraction + 1.0)


def _tanh(x: Value) -> Value:
    power, fraction = _exponential(x + x, -20.0, 20.0)
    less_one = (power - 1.0).plus_product(power, fraction)
    return less_one / (less_one + 2.0)


def _erfc(x: Value) -> Value:
    size = x.k.where(x < 0.0, x * -1.0, x)
    t = x.k.splat(2.0) / (size + 2.0)
    tail = exp(size * size * -1.0) * t * _polynomial(_ERFC, t)
    return x.k.where(x < 0.0, 2.0 - tail, tail)


def _exponential(x: Value, least: float, most: float) -> tuple[Value, Value]:
    """A power of two and a fraction, with `exp(x) = power * (1 + fraction)`. NaN stays NaN."""
    k = x.k
    x = k.where(x > most, most, k.where(x < least, least, x))
    rounded = k.splat(_ROUNDER).plus_product(x, k.splat(1 / math.log(2)))
    for part in _LOG_2:
        x = x.plus_product(rounded - _ROUNDER, k.splat(-part))
    series = _polynomial([1 / math.factorial(order) for order in range(2, 8)], x)
    return k.from_bits(k.as_integers(rounded) << 23), x.plus_product(series, x * x)


def _polynomial(factors: Sequence[float], x: Value) -> Value:
    """The constant comes first."""
    *lower, highest = map(x.k.splat, factors)
    return functools.reduce(lambda rest, factor: factor.plus_product(rest, x), lower[::-1], highest)


def _same(x: Value, **params: Any) -> Value:
    return x


_RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "copy"), _same),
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
    "exp": lambda x, **_: exp(x),
    "erfc": lambda x, **_: _erfc(x),
    "logistic": lambda x, **_: x.k.splat(1.0) / (exp(x * -1.0) + 1.0),
    "tanh": lambda x, **_: _tanh(x),
}


def evaluated(k: Kernel, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with vectors of floats for the arrays in its pytrees."""
    scalars = jax.tree.map(lambda _: np.float32(0), arguments)
    with jax.enable_x64(False):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*scalars)
    found = _run(k, traced, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(results), found)


def _run(k: Kernel, program: Any, operands: Iterable[Value]) -> list[Value]:
    values = dict(zip(program.invars, operands, strict=True))

    def read(atom: Any) -> Value:
        return k.splat(float(atom.val)) if isinstance(atom, Literal) else values[atom]

    for equation in jaxprs.own_equations(program):
        name, inputs = equation.primitive.name, map(read, equation.invars)
        if name in jaxprs.CALLS:
            outputs = _run(k, jaxprs.bodies(equation)[0], inputs)
        elif name in _RULES:
            outputs = [_RULES[name](*inputs, **equation.params)]
        else:
            raise NotImplementedError(name)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, program.outvars))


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


@jax.custom_jvp
def exact_gelu(x: jax.Array) -> jax.Array:
    """JAX's derivative of `erfc` works on a float's bits, which no rule here follows."""
    return x * _normal_share(x)


exact_gelu.defjvps(
    lambda dot, _, x: (
        dot * (_normal_share(x) + x * jax.lax.exp(x * x * -0.5) * (2 * math.pi) ** -0.5)
    )
)


def _normal_share(x: jax.Array) -> jax.Array:
    return jax.lax.erfc(x * -math.sqrt(0.5)) * 0.5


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
