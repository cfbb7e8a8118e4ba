"""`combine`, the binary functions that it folds, and its ops with their derivatives.

Each op is one elementwise function, on every path. The gradient of all inputs takes one pass
forward for the prefixes and one back, with no division. Operands have one rank and broadcast; every
result has the full shape.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from purenet.core import wide
from purenet.core.jaxprs import equations
from purenet.kernels import _op, _settings
from purenet.kernels._explain import listed_as
from purenet.kernels._op import Arrays, Form, Op, Shaped, Tangents, Target
from purenet.kernels._primitive import Linear, describe, refuse, run

Binary = Callable[[jax.Array, jax.Array], jax.Array]

PIECE = 16  # The most inputs of one op: a kernel holds them all in registers.
RECOMPUTED = 4  # The most steps of a fold that a CPU may compute again for each gradient.
# The elements in a tile, by the most operands. A kernel holds all of those in registers at once.
TILES = {6: (1024, 512, 2048), PIECE + 1: (512, 256), 2 * PIECE: (256,)}

# Elementwise primitives that Mosaic GPU compiles, and whose derivatives it compiles.
IN_KERNELS = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow"),
    *("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "logistic", "one_minus_square"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "custom_jvp_call", "jit"),
}
# A function of these becomes an op. A longer list would change the programs of stored runs.
ELEMENTWISE = IN_KERNELS | {
    *("pow", "rem", "cbrt", "exp2", "expm1", "log1p", "tan", "atan2", "erf"),
    *("floor", "ceil", "round", "sign", "clamp", "is_finite", "xor", "stop_gradient"),
}


def combine(op: str | Binary, *xs: ArrayLike) -> jax.Array:
    """Folds `op` over the arrays from the left, so "sub" gives `a - b - c`.

    Shapes broadcast and types promote as in `jax.numpy`. "max" and "min" pass NaN on, and give the
    whole gradient to the first of tied inputs. The gradient of a product is right at zeros.

        y = pn.kernels.combine("mul", x, gate, x.sum(-1, keepdims=True))

    Args:
        op: "add", "sub", "mul", "div", "max", "min", or a binary JAX function. A function that is
            not elementwise, closes over arrays or reads their dtype is simply applied in turn.
        xs: one or more arrays or numbers. Booleans, unsigned integers and those under 32 bits are
            refused, since they overflow easily.
    """
    if not callable(op) and op not in tuple(NAMED):
        names = ", ".join(map(repr, NAMED))
        raise ValueError(f"combine: op must be one of {names} or a binary function, but got {op!r}")
    arrays = _checked(xs)
    shape, dtype = jnp.broadcast_shapes(*(x.shape for x in arrays)), jnp.result_type(*arrays)
    if len(arrays) == 1:
        return arrays[0]
    # Python's numbers give a number, which will not widen the arrays that it meets.
    if not shape and all(jax.typeof(x).weak_type for x in arrays):
        return _in_turn(op, arrays, "xla", "its inputs are Python numbers")

    step: Step | str = f"the kernels take floats, not {dtype}"
    if jnp.issubdtype(dtype, jnp.floating):
        step = _from_function(op, dtype, shape) if callable(op) else NAMED[op]
    if isinstance(step, str):
        if _settings.current_implementation() == "pallas":
            refuse("this combine", step, _settings.current())
            return _in_turn(op, arrays, "refused", step)
        return _in_turn(op, arrays, "xla", step)

    result, *rest = (x.astype(dtype)[(None,) * (len(shape) - x.ndim)] for x in arrays)
    for start in range(0, len(rest), PIECE - 1):
        end = start + PIECE - 1
        fold = Fold(step, (wide(dtype) if end < len(rest) else dtype).name)  # Round only once.
        [result] = run(fold, result, *rest[start:end])
    return result


def _in_turn(op: str | Binary, arrays: list[jax.Array], path: str, reason: str) -> jax.Array:
    """The fold as plain JAX, which `explain` lists with this path and reason."""
    name = getattr(op, "__name__", "function") if callable(op) else op
    with listed_as(describe(f"combine ({name}; as plain JAX)", arrays), path, reason):
        return functools.reduce(op if callable(op) else NAMED[op].function, arrays)


def _checked(xs: tuple[Any, ...]) -> list[jax.Array]:
    if not xs:
        raise ValueError("combine: it needs at least one array, as in combine('add', a, b)")
    if any(isinstance(x, list | tuple | dict) for x in xs):
        raise TypeError("combine: pass each array as its own argument, as in combine(op, *arrays)")
    arrays = [jnp.asarray(x) for x in xs]
    shapes = [x.shape for x in arrays]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"combine: the shapes {', '.join(map(str, shapes))} do not broadcast; counted from "
            "the last axis, sizes must be equal or 1"
        ) from None
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact) and (dtype.kind != "i" or dtype.itemsize < 4):
        raise TypeError(
            f"combine: {dtype} values could wrap around; convert them first, "
            "as in x.astype('float32')"
        )
    return arrays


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
def _divide_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule squares the divisor, which overflows long before the quotient does.
    quotient = _divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def _first_winner(extreme: Binary) -> Binary:
    """`extreme`, with all the gradient for the first of tied inputs; JAX would share it."""
    step = jax.custom_jvp(lambda a, b: extreme(a, b))

    @step.defjvp
    def _(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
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


def _from_function(function: Binary, dtype: DTypeLike, shape: tuple[int, ...]) -> Step | str:
    """The step that a user's function is now, or else why it is none.

    The function is traced at once, because what it closes over may change before it is compiled.
    A step computes on scalars of the wide dtype, so it must not read its inputs' shape or dtype.
    """

    def trace(function: Callable[..., Any], count: int, like: Shaped) -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.make_jaxpr(lambda *operands: function(*operands))(*[like] * count)

    def apply(a: jax.Array, b: jax.Array) -> jax.Array:
        [result] = core.jaxpr_as_fun(scalar)(a, b)
        return result

    number = jax.ShapeDtypeStruct((), wide(dtype))
    try:
        whole = trace(function, 2, number.update(shape=shape))
        scalar = trace(function, 2, number)
        # Two functions may differ in their custom derivatives alone.
        first = trace(_tangent(apply), 4, number)
        second = trace(_tangent(_tangent(apply)), 8, number)
        with np.errstate(over="ignore"):
            narrow = trace(function, 2, number.update(dtype=dtype))
            reads_dtype = _constants(narrow, dtype) != _constants(scalar, dtype)
    except (TypeError, ValueError, IndexError, NotImplementedError):  # It needs its own shapes.
        return "the function is not elementwise, or has no forward derivative"
    if any(traced.consts for traced in (whole, first, second)):
        return "the function closes over an array"
    if (
        [(aval.shape, aval.dtype) for aval in whole.out_avals] != [(shape, number.dtype)]
        or not {name for name, _ in _operations(whole)} <= ELEMENTWISE
        or _operations(scalar) != _operations(whole)
        or _constants(scalar, np.float64) != _constants(whole, np.float64)
    ):
        return "the function is not elementwise, or its result has another type"
    if reads_dtype:
        return "the function depends on its inputs' dtype, as through jnp.finfo"

    unfit = sorted({name for name, _ in _operations(first)} - IN_KERNELS)
    digest = hashlib.sha256(f"{scalar}{first}{second}".encode()).hexdigest()[:12]
    return Step(
        f"{getattr(function, '__name__', 'function')} {digest}",
        jnp.vectorize(apply),
        f"the kernels cannot compute {', '.join(unfit)}" if unfit else None,
    )


def _tangent(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A function of the arguments and then their tangents."""
    return lambda *both: jax.jvp(function, both[: len(both) // 2], both[len(both) // 2 :])[1]


def _operations(jaxpr: Any) -> list[tuple[str, int | None]]:
    """The primitives but for broadcasts, with the exponents of `integer_pow`."""
    named = ((equation.primitive.name, equation.params.get("y")) for equation in equations(jaxpr))
    return [(name, exponent) for name, exponent in named if name != "broadcast_in_dim"]


def _constants(jaxpr: Any, dtype: DTypeLike) -> list[bytes]:
    """The literals, rounded to `dtype`."""
    operands = (operand for equation in equations(jaxpr) for operand in equation.invars)
    literals = (np.asarray(atom.val).real for atom in operands if isinstance(atom, core.Literal))
    return sorted(literal.astype(dtype).tobytes() for literal in literals)


@dataclasses.dataclass(frozen=True)
class Elementwise(Op):
    """`dtype` names the type of the fold's result; the operands may have others."""

    step: Step
    dtype: str
    elementwise = True

    def compute(self, *values: jax.Array) -> Arrays:
        """The results, from values of one shape and a wide type. Here they are the fold's."""
        return (functools.reduce(self.step.function, values),)

    def reference(self, *arrays: jax.Array) -> Arrays:
        values = jnp.broadcast_arrays(*(array.astype(wide(self.dtype)) for array in arrays))
        results = self.compute(*values)
        if isinstance(self, Gradient):
            return tuple(y.astype(arrays[n].dtype) for y, n in zip(results, self.live, strict=True))
        return (results[0].astype(self.dtype),)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.fold import gpu

        results = jax.eval_shape(self.reference, *arrays)
        return gpu.elementwise(type(self).__name__.lower(), tile, self.compute, arrays, results)

    def cpu(self, *arrays: jax.Array) -> Arrays:
        return self.reference(*arrays)

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        if target.name == "cpu":
            return _op.generated(target, arrays, None, otherwise=self.cpu)
        if refusal := _op.pallas_refusal(self, target, arrays) or self.step.refusal:
            return [Form("pallas", self.reference, refusal=refusal)]
        tiles = next(tiles for most, tiles in TILES.items() if len(arrays) <= most)
        objection = "XLA fuses a fold into the ops around it, and is faster even without them"
        return _op.pallas({tile: functools.partial(self.gpu, tile) for tile in tiles}, objection)

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return tuple(array.shape[:1] not in ((), (1,)) for array in arrays)


class Fold(Elementwise):
    """The inputs -> their left fold."""

    def __str__(self) -> str:
        return f"combine ({self.step.name}; to {self.dtype})"

    def cpu(self, *arrays: jax.Array) -> Arrays:
        results = self.reference(*arrays)
        # Else XLA computes each later piece's gradient from the very first input again.
        return lax.optimization_barrier(results) if len(arrays) == PIECE else results

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        live = tuple(n for n, tangent in enumerate(tangents) if tangent is not None)
        moving = [tangent for tangent in tangents if tangent is not None]
        return run(self, *primals), run(Tangent(self.step, self.dtype, live), *primals, *moving)

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        live = tuple(n for n, operand in enumerate(operands) if operand is None)
        linear = {"add": True, "sub": True, "mul": len(live) == 1, "div": live == (0,)}
        if not linear.get(self.step.name):
            return super().transpose(cotangents, operands)
        zero = jnp.zeros((1,) * cotangents[0].ndim, self.dtype)
        inputs = [zero if operand is None else operand for operand in operands]
        gradients = iter(run(Gradient(self.step, self.dtype, live), *inputs, *cotangents))
        return [next(gradients) if operand is None else None for operand in operands]


@dataclasses.dataclass(frozen=True)
class Derivative(Elementwise, Linear):
    """A derivative by the inputs whose numbers are `live`."""

    live: tuple[int, ...]

    def __str__(self) -> str:
        kind, live = type(self).__name__.lower(), ",".join(map(str, self.live))
        return f"combine {kind} ({self.step.name}; by inputs {live})"

    @property
    def linear(self) -> slice:
        return slice(-len(self.live) if isinstance(self, Tangent) else -1, None)

    def _by_live(self, values: Arrays) -> tuple[Any, list[jax.Array]]:
        inputs = values[: self.linear.start]
        return _op.of_some(super().compute, inputs, [n in self.live for n in range(len(inputs))])


class Tangent(Derivative):
    """The inputs, the live ones' tangents -> the result's tangent."""

    def compute(self, *values: jax.Array) -> Arrays:
        return jax.jvp(*self._by_live(values), list(values[self.linear]))[1]


class Gradient(Derivative, transposes=Tangent):
    """The inputs, the result's gradient -> the live inputs' gradients."""

    def compute(self, *values: jax.Array) -> Arrays:
        fold, live = self._by_live(values)
        return jax.vjp(fold, *live)[1](values[self.linear])

    def cpu(self, *arrays: jax.Array) -> Arrays:
        """XLA gives each gradient a loop of its own, which would compute all the prefixes again.

        Barriers make it store every few of them, and of the products on the way back.
        """
        if self.step.name in ("add", "sub"):
            return self.reference(*arrays)
        steps = itertools.count(1)

        def stored_now_and_then(a: jax.Array, b: jax.Array) -> jax.Array:
            stored = next(steps) % RECOMPUTED == 0
            return self.step.function(lax.optimization_barrier(a) if stored else a, b)

        step = dataclasses.replace(self.step, function=stored_now_and_then)
        return dataclasses.replace(self, step=step).reference(*arrays)
