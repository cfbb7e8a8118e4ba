"""The binary functions that a fold applies: the named ones, and a user's."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

Binary = Callable[[jax.Array, jax.Array], jax.Array]

# Elementwise primitives that Mosaic GPU compiles, and whose derivatives it compiles.
IN_KERNELS = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow"),
    *("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "logistic", "one_minus_square"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "custom_jvp_call", "jit"),
}
ELEMENTWISE = IN_KERNELS | {
    *("pow", "rem", "cbrt", "exp2", "expm1", "log1p", "tan", "atan2", "erf"),
    *("floor", "ceil", "round", "sign", "clamp", "is_finite", "xor", "stop_gradient"),
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A binary function of arrays of one shape. Steps with the same name compute the same."""

    name: str
    function: Binary = dataclasses.field(compare=False)
    refusal: str | None = None


@jax.custom_jvp
def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    return a / b


@_divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule squares the divisor, which overflows long before the quotient does.
    quotient = _divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def _first_winner(extreme: Binary) -> Binary:
    """`extreme`, with all the gradient for the first of tied inputs; JAX would share it."""
    step = jax.custom_jvp(lambda a, b: extreme(a, b))

    @step.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result, first = step(*primals), primals[0]
        return result, jnp.where((result == first) | (first != first), tangents[0], tangents[1])

    return step


NAMED = {
    step.name: step
    for step in (
        Step("add", jnp.add),
        Step("sub", jnp.subtract),
        Step("mul", jnp.multiply),
        Step("div", _divide),
        Step("max", _first_winner(jnp.maximum)),
        Step("min", _first_winner(jnp.minimum)),
    )
}


def from_function(function: Binary, dtype: Any, shape: tuple[int, ...]) -> Step | None:
    """The step that a user's function is now, if it is elementwise and closes over no array.

    The function is traced at once, because what it closes over may change before it is compiled.
    """

    def trace(shape: tuple[int, ...]) -> Any:
        operand = jax.ShapeDtypeStruct(shape, dtype)
        return jax.make_jaxpr(lambda a, b: function(a, b), return_shape=True)(operand, operand)

    whole, result = trace(shape)
    names = set(_primitives(whole.jaxpr))
    same_type = (getattr(result, "shape", None), getattr(result, "dtype", None)) == (shape, dtype)
    if whole.consts or not same_type or not names <= ELEMENTWISE:
        return None
    try:
        scalar, _ = trace(())
    except (TypeError, ValueError, IndexError):  # It reads the shape of its arguments.
        return None
    if _arithmetic(scalar.jaxpr) != _arithmetic(whole.jaxpr):
        return None

    unfit = sorted(names - IN_KERNELS)
    digest = hashlib.sha256(str(scalar).encode()).hexdigest()[:12]
    return Step(
        f"{getattr(function, '__name__', 'function')} {digest}",
        jnp.vectorize(lambda a, b: core.jaxpr_as_fun(scalar)(a, b)[0]),
        f"the kernels cannot compute {', '.join(unfit)}" if unfit else None,
    )


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _primitives(jaxpr: Any) -> Iterator[str]:
    return (equation.primitive.name for equation in _equations(jaxpr))


def _arithmetic(jaxpr: Any) -> tuple[list[str], list[str]]:
    """What a function computes, less its shapes: its operations and its constants."""
    operations = [name for name in _primitives(jaxpr) if name != "broadcast_in_dim"]
    operands = (operand for equation in _equations(jaxpr) for operand in equation.invars)
    return operations, sorted(str(o.val) for o in operands if isinstance(o, core.Literal))
