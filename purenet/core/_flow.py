"""Following values through a traced program."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core

MOVING = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "dynamic_slice", "gather"),
    *("rev", "convert_element_type", "copy", "name", "stop_gradient", "select_n", "max", "min"),
}
"""The primitives that hand on the values of their operands."""


def jaxpr_of(program: Any) -> Any:
    """The `Jaxpr` in a `Traced` or a `ClosedJaxpr`. Newer JAX has merged the latter with it."""
    return program if isinstance(program, core.Jaxpr) else jaxpr_of(program.jaxpr)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Each of a program's equations, with those in its calls, loops and conditionals."""
    for equation in jaxpr_of(jaxpr).eqns:
        yield equation
        for body in core.jaxprs_in_params(equation.params):
            yield from equations(body)


def flow(jaxpr: Any, marks: Sequence[Any], rule: Callable[[Any, list[Any]], Any]) -> list[Any]:
    """The marks of a program's results, given those of its last arguments. None is no mark.

    `rule(equation, marks of its operands)` gives the mark of each equation's results. It also sees
    calls, loops and conditionals; where it gives them no mark, their bodies decide.
    """
    jaxpr = jaxpr_of(jaxpr)
    known = dict(zip(reversed(jaxpr.invars), reversed(marks), strict=False))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [None if isinstance(v, core.Literal) else known.get(v) for v in variables]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        results = [rule(equation, operands)] * len(equation.outvars)
        for body in core.jaxprs_in_params(equation.params):
            if len(inner := flow(body, operands, rule)) == len(results):
                results = [own or other for own, other in zip(results, inner, strict=True)]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
