"""Reading traced programs: one walk, one flow of marks, and one table of JAX's primitives.

Under `jax_remat3`, `jax_scan3`, `jax_custom_jvp3` and `jax_custom_vjp3`, JAX hides those calls in
one opaque primitive. Every function here hands out such an equation under its classic name and
params, so a reader that takes its equations from here needs to know only one form.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core

Equation = core.JaxprEqn
_Mark = TypeVar("_Mark")

ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt
    max min mul name ne neg nextafter not one_minus_square or polygamma population_count pow real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor zeta
    """.split()  # noqa: SIM905
)
"""Each element of the result depends on the operands' elements at the same place alone."""

REDUCTIONS = frozenset(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or"))
"""They remove the axes in `params["axes"]`."""

MOVING = frozenset(
    """
    broadcast_in_dim convert_element_type copy dynamic_slice gather max min name reshape rev
    select_n slice squeeze stop_gradient transpose
    """.split()  # noqa: SIM905
)
"""They hand on values of their operands, and compute no new ones."""

CALLS = frozenset(
    """
    call checkpoint closed_call custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr jit
    remat remat2
    """.split()  # noqa: SIM905
)
"""They run their one body once, on their operands."""

_CLASSIC_NAMES = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
    "Scan3": "scan",
}
_stand_in = functools.cache(core.Primitive)
_analysed: Any = jax.make_user_context(False)  # It is part of the key of every JAX cache.
_notes: dict[str, "Note"] = {}


def analysing(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Marks what is traced in the block as a program that is read, and whose outputs nobody gets.

    Layers and ops then take their plain form, which is the same on every device.
    """
    return _analysed(enabled)


def is_analysed() -> bool:
    """Whether the code that is being traced is inside `analysing`."""
    return _analysed.value


def analysed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Traces under `analysing`. Returns the closed jaxpr and the shapes of the results."""
    with analysing():  # The lambda is new to JAX, which would else answer with an earlier trace.
        return jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)


def jaxpr_of(program: Any) -> core.Jaxpr:
    """The `Jaxpr` in a `Traced` or a `ClosedJaxpr`. Newer JAX has merged the latter with it."""
    return program if isinstance(program, core.Jaxpr) else jaxpr_of(program.jaxpr)


def own_equations(program: Any) -> Iterator[Equation]:
    """The equations at a program's top level."""
    return map(_classic, jaxpr_of(program).eqns)


def bodies(equation: Equation) -> list[core.Jaxpr]:
    """The programs that a call, a loop or a conditional runs. Other equations have none."""
    return list(core.jaxprs_in_params(equation.params))


def equations(program: Any) -> Iterator[Equation]:
    """Each of a program's equations, followed by those in its bodies."""
    for equation in own_equations(program):
        yield equation
        for body in bodies(equation):
            yield from equations(body)


class Visit(NamedTuple):
    """An equation, with what the equations around it say of it."""

    equation: Equation
    scope: str  # The `named_scope`s, which are the names of layers, joined by slashes.
    times: int  # The product of the lengths of the scans.
    uncertain: bool  # Whether a while loop or a conditional decides how often it runs.


def walk(program: Any, scope: str = "", times: int = 1, uncertain: bool = False) -> Iterator[Visit]:
    """`equations`, each with its place in the program."""
    for equation in own_equations(program):
        name, own_scope = equation.primitive.name, f"{scope}/{equation.source_info.name_stack}"
        yield (visit := Visit(equation, own_scope.strip("/"), times, uncertain))
        repeats = times * equation.params["length"] if name == "scan" else times
        for body in bodies(equation):
            yield from walk(body, visit.scope, repeats, uncertain or name in ("while", "cond"))


def _classic(equation: Equation) -> Equation:
    """The equation as JAX writes it without its `*3` flags. It is for reading, not for binding."""
    hidden = equation.params.get("_prim")
    if hidden is None or (name := _CLASSIC_NAMES.get(type(hidden).__name__)) is None:
        return equation
    params = dict(hidden.params)
    if "traced" in params:
        params["call_jaxpr"] = params["traced"].jaxpr
    return equation.replace(primitive=_stand_in(name), params=params)


def flow(
    program: Any,
    marks: Sequence[_Mark | None],
    rule: Callable[[Equation, list[_Mark | None]], _Mark | None],
) -> list[_Mark | None]:
    """The marks of a program's results, given those of its last arguments. None is no mark.

    `rule(equation, marks of its operands)` gives the mark of each equation's results. It also sees
    calls, loops and conditionals; where it gives them no mark, their bodies decide.
    """
    jaxpr = jaxpr_of(program)
    known = dict(zip(reversed(jaxpr.invars), reversed(marks), strict=False))

    def read(variables: Sequence[Any]) -> list[_Mark | None]:
        return [None if isinstance(v, core.Literal) else known.get(v) for v in variables]

    for equation in own_equations(jaxpr):
        operands = read(equation.invars)
        results = [rule(equation, operands)] * len(equation.outvars)
        for body in bodies(equation):
            if len(inner := flow(body, operands, rule)) == len(results):
                results = [own or other for own, other in zip(results, inner, strict=True)]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def depends(equation: Equation, marks: list[bool | None]) -> bool:
    """The rule for `flow` that marks all that is computed from a marked value."""
    return any(marks) and not bodies(equation)


@dataclasses.dataclass(frozen=True)
class Note:
    """A fact that a layer, a loss or an augmentation states for `fit`'s checks."""


class TakesLogits(Note):
    """The operands must be logits, so `fit` refuses probabilities here."""


@dataclasses.dataclass(frozen=True)
class MovesImages(Note):
    """Images of this size move while their targets stay, so `fit` refuses masks as targets."""

    height: int
    width: int


class SingleValueStatistics(Note):
    """BatchNorm takes the statistics of a single value, which turns that value into 0."""


def noted(note: Note) -> contextlib.AbstractContextManager[None]:
    """Attaches the note to the equations that are traced in the block.

    It travels as the name of a scope, which changes no program and survives JAX's caches of traces.
    """
    _notes[repr(note)] = note
    return jax.named_scope(repr(note))


def notes_on(equation: Equation) -> list[Note]:
    scope = str(equation.source_info.name_stack)
    return [note for name, note in list(_notes.items()) if name in scope]


def notes_in(program: Any) -> set[Note]:
    return {note for equation in equations(program) for note in notes_on(equation)}
