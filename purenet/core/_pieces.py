"""A long program as many short ones. XLA's time grows faster than a program's length."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from purenet.core._programs import Program, up_to_date
from purenet.core.jaxprs import jaxpr_of

_FEW_PIECES = 32  # Up to here one program compiles sooner, since XLA shares it among the cores.


def run_in_pieces(function: Callable[[jax.Array], Any], key: jax.Array) -> Any:
    """`function(key)`, cut wherever it folds a number into a key.

    Pieces that differ only in their keys, as the initializers of like layers do, are compiled once.
    What the results do not need is left out.
    """
    program = Program(function)
    traced = up_to_date(program.jitted.trace, key)
    if isinstance(key, jax.core.Tracer) or len(traced.jaxpr.in_avals) > 1:
        return program.jitted(key)  # It is part of the caller's own transform.
    whole = jaxpr_of(traced)
    jaxpr, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.jaxpr.consts, key], strict=True))
    pieces = [list(piece) for _, piece in itertools.groupby(jaxpr.eqns, _folds)]
    if len(pieces) <= _FEW_PIECES:
        return program(key)
    needed = {*_variables(jaxpr.outvars), *(v for piece in pieces for v in _inputs(piece))}
    origin = jaxpr.debug_info.with_unknown_names()
    for piece in pieces:
        inputs, outputs = _inputs(piece), [v for e in piece for v in e.outvars if v in needed]
        effects = set().union(*(equation.effects for equation in piece))
        part = core.Jaxpr([], inputs, outputs, piece, effects, origin)
        run: Any = functools.partial(jax.core.eval_jaxpr, part, [])
        run = run if _folds(piece[0]) else Program(run)
        values.update(zip(outputs, run(*(values[v] for v in inputs)), strict=True))
    leaves = (v.val if isinstance(v, core.Literal) else values[v] for v in jaxpr.outvars)
    return traced.out_tree.unflatten(map(jax.numpy.asarray, leaves))


def _folds(equation: Any) -> bool:
    return equation.primitive.name == "random_fold_in"


def _inputs(piece: Sequence[Any]) -> list[Any]:
    made = {variable for equation in piece for variable in equation.outvars}
    read = (variable for equation in piece for variable in _variables(equation.invars))
    return [variable for variable in dict.fromkeys(read) if variable not in made]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
