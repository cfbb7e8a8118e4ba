"""A digest of what a function computes. Closures cannot be compared, but their programs can."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from purenet import kernels
from purenet.core import arrays_sha256, jaxpr_of, on_host, up_to_date

# These say what an op is called, or where and how it runs, but not what it computes.
_IGNORED = re.compile(r"name|settings|debug\w*|\w*(sharding|layout|mesh)s?")
_FLOAT = "float "
_EVERYDAY_FLOATS = (0, 0.5, 1, 2)


def fingerprint(function: Callable[..., Any], *shapes: Any) -> str:
    """Two digests with a hyphen between: of the whole program, and of its float constants.

    Another version of a library may trace the same code to other ops, but seldom to other floats.
    """
    with kernels.implementation("xla"):
        lines = list(_lines(up_to_date(jax.make_jaxpr(function), *shapes)))
    floats = sorted({line.partition("\0")[0] for line in lines if line.startswith(_FLOAT)})
    parts = (hashlib.sha256("\n".join(part).encode()).hexdigest() for part in (lines, floats))
    return "-".join(part[:32] for part in parts)


def have_same_floats(first: str, second: str) -> bool:
    return first.partition("-")[2] == second.partition("-")[2]


def _lines(value: Any) -> Iterator[str]:
    if hasattr(value, "consts"):
        yield from map(_constant, value.consts)
        value = jaxpr_of(value)
    if isinstance(value, core.Jaxpr):
        yield from _program(value)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} values"
        for inner in value:
            yield from _lines(inner)
    elif isinstance(value, np.ndarray | jax.Array):
        yield _constant(value)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif not callable(value) or isinstance(value, type):  # A callable here is a derivative rule.
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _program(jaxpr: Any) -> Iterator[str]:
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
    for equation in jaxpr.eqns:
        yield f"{names(equation.outvars)} = {equation.primitive.name} {names(equation.invars)}"
        yield from literals(equation.invars)
        for name in sorted(equation.params):
            if not _IGNORED.fullmatch(name):
                yield name
                yield from _lines(equation.params[name])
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
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"
