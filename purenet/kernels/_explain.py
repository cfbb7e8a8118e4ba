"""`explain`: which path each op of a function takes, and why."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from purenet.core import equations, jaxpr_of
from purenet.kernels import _dispatch, _placement, _program, _settings, _sharding
from purenet.kernels._cards import card_named, default_device
from purenet.kernels._choices import Choice, Choices
from purenet.kernels._op import Op, Shaped, Target
from purenet.kernels._plain import mark
from purenet.kernels._primitive import primitive


class Call(NamedTuple):
    op: Op
    arrays: tuple[Shaped, ...]
    settings: _settings.Settings
    partitioned: bool


def explain(function: Callable[..., Any], /, *args: Any, card: str | None = None) -> Choices:
    """Says which path each op in `function(*args)` takes, and why. The function is only traced.

    To see the backward pass too, explain the gradient. A call that the implementation "pallas"
    would raise for is listed as "refused".

        print(pn.kernels.explain(jax.grad(loss), params, batch, card="sm_90"))

    Args:
        function: anything that `jax.jit` accepts.
        args: its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        card: an architecture such as "sm_90" to ask about, in place of the device at hand. The
            answer then lacks what only that card can tell: its checks and its tuned table.
    """
    found, program = _trace(function, args)

    def choice(equation: Any, wait: bool) -> Choice:
        params, settings = equation.params, equation.params["settings"]
        if card is None:
            target = Target.of(default_device().platform, settings)
        else:
            target = Target(card_named(card).architecture, card_named(card))
        if equation.primitive is mark:
            name = _dispatch.describe(params["name"], params["arrays"])
            path = "refused" if params["refused"] else "xla"
            return Choice(name, target.name, path, params["reason"])
        op, arrays, _, partitioned = _call(equation, program)
        form = _dispatch.choose(op, arrays, target, settings, partitioned=partitioned, wait=wait)
        name = _dispatch.describe(op, arrays)
        return Choice(name, target.name, form.path, form.reason, form.tile)

    for equation in found:  # So that the kernels are checked side by side.
        choice(equation, wait=False)
    return Choices(tuple(choice(equation, wait=True) for equation in found))


def checks_kernels() -> bool:
    """Whether an op that is compiled now may have to wait for its kernel's check."""
    settings = _settings.current()
    target = Target.of(default_device().platform, settings)
    return settings.implementation == "auto" and target.card is not None


def calls(function: Callable[..., Any], *args: Any) -> Iterator[Call]:
    """The ops whose results `function(*args)` needs, in order."""
    found, program = _trace(function, args)
    return (_call(equation, program) for equation in found if equation.primitive is primitive)


def trace_for_both(function: Any, *args: Any) -> Any:
    """`function.trace(*args)`, in the form that `explain` will find in JAX's cache, if it can run.

    It cannot where it holds a mark, or an op whose refusal would be listed and not raised.
    """
    if _settings.current().implementation != "pallas":
        with _settings.explaining():
            traced = function.trace(*args)
        if all(
            equation.primitive is primitive
            and equation.params["settings"].implementation != "pallas"
            for equation in _ours(traced)
        ):
            return traced
    return function.trace(*args)


def _call(equation: Any, program: _program.Program) -> Call:
    op, settings = equation.params["op"], equation.params["settings"]
    types = [variable.aval for variable in equation.invars]
    if not (mesh := _sharding.mesh_of(types)).empty:  # In `shard_map`, or under `jax.set_mesh`.
        program = program._replace(partitioned=_program.is_left_to_xla(mesh, mesh.manual_axes))
    arrays, _, partitioned = _placement.place(op, types, settings, program)
    return Call(op, arrays, settings, partitioned)


def _trace(function: Callable[..., Any], args: Any) -> tuple[list[Any], _program.Program]:
    """The equations of the ops and marks that the results need, and the program around them."""
    with _settings.explaining():
        jaxpr = jaxpr_of(jax.make_jaxpr(lambda *args: function(*args))(*args))
    needed, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    shardings = {
        variable: getattr(leaf, "sharding", None)
        for variable, leaf in zip(jaxpr.invars, jax.tree.leaves(args), strict=True)
    }
    if isinstance(function, jax.stages.Wrapped):  # Its `in_shardings` place the arguments.
        for equation in jaxpr.eqns:
            given = zip(equation.invars, equation.params.get("in_shardings", ()), strict=False)
            for variable, sharding in given:
                if isinstance(sharding, jax.NamedSharding) and variable in jaxpr.invars:
                    shardings[variable] = sharding
    return _ours(needed), _program.traced(jaxpr, list(shardings.values()), used)


def _ours(program: Any) -> list[Any]:
    return [equation for equation in equations(program) if equation.primitive in (primitive, mark)]
