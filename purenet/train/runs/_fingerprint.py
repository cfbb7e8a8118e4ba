"""A digest of what a function computes. Closures cannot be compared, but their programs can."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purenet import kernels
from purenet.train._digests import arrays_sha256

# These say what an op is called, or where and how it runs, but not what it computes.
_IGNORED = re.compile(r"name|settings|debug\w*|\w*(sharding|layout|mesh)s?")


def fingerprint(function: Callable[..., Any], *shapes: Any) -> str:
    """Covers each op with its settings, and every constant."""
    with kernels.implementation("xla"):
        program = jax.make_jaxpr(function)(*shapes)
    return hashlib.sha256("\n".join(_lines(program)).encode()).hexdigest()


def _lines(value: Any) -> Iterator[str]:
    if hasattr(value, "consts"):
        yield arrays_sha256(("constant", constant) for constant in value.consts)
        value = value.jaxpr
    if isinstance(value, core.Jaxpr):
        yield from _program(value)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} values"
        for inner in value:
            yield from _lines(inner)
    elif isinstance(value, np.ndarray | jax.Array):
        yield arrays_sha256([("array", value)])
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif not callable(value) or isinstance(value, type):  # A callable here is a derivative rule.
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _program(jaxpr: Any) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def names(variables: Any) -> str:
        return " ".join(
            arrays_sha256([(str(v.aval.dtype), v.val)])
            if isinstance(v, core.Literal)
            else f"{numbers.setdefault(v, len(numbers))}:{_type(v.aval)}"
            for v in variables
        )

    yield names([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield f"{names(equation.outvars)} = {equation.primitive.name} {names(equation.invars)}"
        for name in sorted(equation.params):
            if not _IGNORED.fullmatch(name):
                yield name
                yield from _lines(equation.params[name])
    yield names(jaxpr.outvars)


def _type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"
