"""The binary functions that a fold applies: the named ones, and a user's."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from purenet.core import equations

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


def from_function(function: Binary, dtype: Any, shape: tuple[int, ...]) -> Step | str:
    """The step that a user's function is now, or else why it is none.

    The function is traced at once, because what it closes over may change before it is compiled.
    """

    def trace(function: Callable[..., Any], shape: tuple[int, ...], count: int = 2) -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            operands = [jax.ShapeDtypeStruct(shape, dtype)] * count
            return jax.make_jaxpr(lambda *operands: function(*operands))(*operands)

    def apply(a: jax.Array, b: jax.Array) -> jax.Array:
        [result] = core.jaxpr_as_fun(scalar)(a, b)
        return result

    try:
        whole, scalar = trace(function, shape), trace(function, ())
        # Two functions may differ in their custom derivatives alone.
        first, second = trace(_tangent(apply), (), 4), trace(_tangent(_tangent(apply)), (), 8)
    except (TypeError, ValueError, IndexError, NotImplementedError):  # It needs its own shapes.
        return "the function is not elementwise, or has no forward derivative"
    if any(traced.consts for traced in (whole, first, second)):
        return "the function closes over an array"
    if (
        [(aval.shape, aval.dtype) for aval in whole.out_avals] != [(shape, dtype)]
        or not set(_primitives(whole)) <= ELEMENTWISE
        or _arithmetic(scalar) != _arithmetic(whole)
    ):
        return "the function is not elementwise, or its result has another type"

    unfit = sorted(set(_primitives(first)) - IN_KERNELS)
    digest = hashlib.sha256(f"{scalar}{first}{second}".encode()).hexdigest()[:12]
    return Step(
        f"{name_of(function)} {digest}",
        jnp.vectorize(apply),
        f"the kernels cannot compute {', '.join(unfit)}" if unfit else None,
    )


def name_of(function: Binary) -> str:
    return getattr(function, "__name__", "function")


def _tangent(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A function of the arguments and then their tangents."""
    return lambda *both: jax.jvp(function, both[: len(both) // 2], both[len(both) // 2 :])[1]


def _primitives(jaxpr: Any) -> Iterator[str]:
    return (equation.primitive.name for equation in equations(jaxpr))


def _arithmetic(jaxpr: Any) -> tuple[list[str], list[str]]:
    """What a function computes, less its shapes: its operations and its constants."""
    operations = [name for name in _primitives(jaxpr) if name != "broadcast_in_dim"]
    operands = (operand for equation in equations(jaxpr) for operand in equation.invars)
    return operations, sorted(str(o.val) for o in operands if isinstance(o, core.Literal))
