"""A digest of what a function computes. Closures cannot be compared, but their programs can."""

import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from purenet.core import arrays_sha256, is_key, jaxprs, on_host, up_to_date

# These say what an op is called, or where and how it runs, but not what it computes.
_IGNORED = re.compile(r"name|settings|debug\w*|\w*(sharding|layout|mesh)s?")
_FLOAT, _OPTAX = "float ", os.path.join(optax.__path__[0], "")
_EVERYDAY_FLOATS = (0, 0.5, 1, 2)
_NEUTRAL = (0, 1, 2**31 - 1)  # The last is where optax's counters stop.
_dtype_name = functools.cache(str)  # NumPy's slow `str` would be much of the cost of a digest.


def trace(function: Callable[..., Any], *shapes: Any) -> tuple[Any, Any]:
    """The function's program, which is the same for every device, and the shapes of its results."""
    results = []

    def traced(*shapes: Any) -> Any:
        program, found = jaxprs.analysed(function, *shapes)
        results.append(found)
        return program

    return up_to_date(traced, *shapes), results[-1]


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Also gives the gradient by the first operand, in which derivative rules show."""

    def summed(*operands: Any) -> tuple[jax.Array, Any]:
        outputs = function(*operands)
        return total(outputs), outputs

    return jax.grad(summed, has_aux=True, allow_int=True)


def total(tree: Any) -> jax.Array:
    """The sum of all its floats."""
    floats = (a for a in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(a), jnp.floating))
    return sum((jnp.sum(a, dtype=jnp.float32) for a in floats), jnp.float32(0))


class Digest(NamedTuple):
    """A manifest stores these parts with hyphens between them."""

    program: str
    constants: str = ""
    """An upgrade may trace the same code to other ops, but it must keep these numbers."""
    operands: str = ""
    """Their shapes and dtypes, which other programs decide. Purenet 0.1 and 0.2 stored none."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.split("-"))


def fingerprint(*programs: Any, operands: Any = None, constants: Iterable[str] = ()) -> str:
    """Their `Digest`, as a manifest stores it. The operands are by default the first program's."""
    lines = (line for program in programs for line in _lines(program, {}))
    types = programs[0].in_avals if operands is None else jax.tree.leaves(operands)
    return "-".join(map(_digest, (lines, constants, map(_type, types))))


def has_released_floats(stored: Digest, program: Any, uncertain: Iterable[float] = ()) -> bool:
    """Whether purenet 0.1 or 0.2 digested the program's floats, give or take `uncertain` ones."""

    def floats(lines: Iterable[str]) -> set[str]:
        return {line.partition("\0")[0] for line in lines if line.startswith(_FLOAT)}

    own, others = floats(_lines(program, {})), floats(map(_constant, uncertain))
    if len(others) > 16:  # Too many to try.
        return True
    subsets = (s for size in range(len(others) + 1) for s in itertools.combinations(others, size))
    return any(_digest(sorted(own ^ set(subset))) == stored.constants for subset in subsets)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def all_constants(program: Any) -> list[str]:
    """The program's numbers without their signs, and then those of its ops on scalars, in order.

    A schedule consists of such ops. There a factor of 2 counts too, and so does the order.
    """
    anywhere: set[Any] = set()
    on_scalars: dict[Any, None] = {}
    tables = list(program.consts)
    for equation in jaxprs.equations(program):
        tables += (a for inner in equation.params.values() for a in getattr(inner, "consts", ()))
        anywhere.update(numbers := _magnitudes(equation))
        if not any(getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)):
            on_scalars |= dict.fromkeys(numbers)
    anywhere = {*anywhere, *map(_magnitude, tables)} - {*_NEUTRAL, *_EVERYDAY_FLOATS}
    return [*sorted(map(str, anywhere)), *map(str, on_scalars)]


def schedule_constants(program: Any) -> list[str]:
    """In their order, the numbers that act on a counter: an operand that is a single integer."""
    found: dict[Any, None] = {}

    def rule(equation: Any, marks: list[Any]) -> bool:
        types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if not any(marks) or any(getattr(t, "shape", None) != () or is_key(t) for t in types):
            return False
        found.update(dict.fromkeys(_magnitudes(equation)))
        return True

    counters = [t.shape == () and jnp.issubdtype(t.dtype, jnp.integer) for t in program.in_avals]
    if any(counters):
        jaxprs.flow(program, counters, rule)
    return list(map(str, found))


def optax_constants(program: Any) -> list[str]:
    """The numbers in the ops that optax made, such as a weight decay or a norm to clip at."""
    found: set[Any] = set()
    for equation in jaxprs.equations(program):
        numbers = set(_magnitudes(equation)) - found
        if numbers and any(code.co_filename.startswith(_OPTAX) for code in callers(equation)):
            found |= numbers
    return sorted(map(str, found - {*_EVERYDAY_FLOATS}))


def callers(equation: Any) -> list[Any]:
    """The code objects that were running when the equation was traced."""
    stack = equation.source_info.traceback
    return stack.raw_frames()[0] if stack else []


def _magnitudes(equation: Any) -> list[float | str]:
    numbers = (_magnitude(v.val) for v in equation.invars if isinstance(v, core.Literal))
    return [size for size in numbers if size not in _NEUTRAL]


def _magnitude(value: Any) -> float | str:
    """The same for 5 and -5.0, and for a float of any width. An array gives its digest."""
    array = on_host(value)
    if array.size != 1:
        return _constant(array)
    size = float(abs(array.item()))
    if not math.isfinite(size):
        return 0.0
    return size if size.is_integer() else float(f"{size:.6g}")


def _lines(value: Any, seen: dict[Any, list[str]]) -> Iterator[str]:
    """A program, or a parameter of an op, as text. `seen` has the inner programs' lines."""
    if hasattr(value, "consts"):
        yield from map(_constant, value.consts)
        value = jaxprs.jaxpr_of(value)
    if isinstance(value, core.Jaxpr):
        if value not in seen:
            seen[value] = list(_program(value, seen))
        yield from seen[value]
    elif isinstance(value, tuple | list):
        yield f"{len(value)} values"
        for inner in value:
            yield from _lines(inner, seen)
    elif isinstance(value, np.ndarray | jax.Array):
        yield _constant(value)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif not callable(value) or isinstance(value, type):  # A callable here is a derivative rule.
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _program(jaxpr: Any, seen: dict[Any, list[str]]) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def names(variables: Any) -> str:
        return " ".join(
            f"{'' if isinstance(v, core.Literal) else numbers.setdefault(v, len(numbers))}:"
            + _type(v.aval)
            for v in variables
        )

    def literals(variables: Any) -> list[str]:
        return [_constant(v.val) for v in variables if isinstance(v, core.Literal)]

    yield names([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxprs.own_equations(jaxpr):
        yield f"{names(equation.outvars)} = {equation.primitive.name} {names(equation.invars)}"
        yield from literals(equation.invars)
        for name in sorted(equation.params):
            if not _IGNORED.fullmatch(name):
                yield name
                yield from _lines(equation.params[name], seen)
    yield names(jaxpr.outvars)
    yield from literals(jaxpr.outvars)


def _constant(value: Any) -> str:
    array = on_host(value)
    if jnp.issubdtype(array.dtype, jnp.floating):
        if array.size != 1:
            return _FLOAT + arrays_sha256([("", array)])
        size = abs(float(array.item()))
        if math.isfinite(size) and size not in _EVERYDAY_FLOATS:
            return f"{_FLOAT}{size:.6g}\0{array.item()!r}"
    return arrays_sha256([("", array)])


def _type(aval: Any) -> str:
    return f"{_dtype_name(getattr(aval, 'dtype', ''))}{getattr(aval, 'shape', '')}"
