"""`explain`: which path each op of a function takes, and why."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from purenet.kernels import _dispatch, _settings, _sharding
from purenet.kernels._cards import card_named, default_device
from purenet.kernels._choices import Choices
from purenet.kernels._op import Op, Shaped
from purenet.kernels._primitive import primitive


class Call(NamedTuple):
    op: Op
    arrays: tuple[Shaped, ...]
    settings: _settings.Settings
    partitioned: bool


def explain(function: Callable[..., Any], /, *args: Any, card: str | None = None) -> Choices:
    """Says which path each op in `function(*args)` takes, and why. The function is only traced.

    To see the backward pass too, explain the gradient.

        print(pn.kernels.explain(jax.grad(loss), params, batch, card="sm_90"))

    Args:
        function: anything that `jax.jit` accepts.
        args: its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        card: an architecture such as "sm_90" to ask about, in place of the device at hand. The
            answer then lacks what only that card can tell: its checks and its tuned table.
    """
    choices = []
    for op, arrays, settings, partitioned in calls(function, *args):
        if card is None:
            target = _dispatch.Target.of(default_device().platform, settings)
        else:
            target = _dispatch.Target(card_named(card).architecture, card_named(card))
        choices.append(_dispatch.choose(op, arrays, target, settings, partitioned=partitioned))
    return Choices(tuple(choices))


def calls(function: Callable[..., Any], *args: Any) -> Iterator[Call]:
    """The ops whose results `function(*args)` needs, in order."""
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr
    needed, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)]
    return _walk(needed, any(s is not None and s.num_devices > 1 for s in shardings))


def _walk(jaxpr: Any, partitioned: bool) -> Iterator[Call]:
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive is primitive:
            avals = [variable.aval for variable in equation.invars]
            mesh, left_to_xla = _sharding.mesh_of(avals), partitioned
            if not mesh.empty:
                split = any(mesh.shape[n] > 1 for n in mesh.shape if n not in mesh.manual_axes)
                left_to_xla = split and not _sharding.shares(params["op"], avals)
            yield Call(params["op"], _sharding.local(avals), params["settings"], left_to_xla)
        for inner in core.jaxprs_in_params(params):
            yield from _walk(inner, partitioned)
