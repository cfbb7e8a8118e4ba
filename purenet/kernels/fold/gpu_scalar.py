"""Applies a function of scalars to whole tiles, in the few forms that Mosaic GPU compiles."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from purenet.core import jaxpr_of
from purenet.kernels.mosaic.registers import Tile


def apply(
    function: Callable[..., Sequence[jax.Array]], tile: Tile, values: Sequence[jax.Array]
) -> list[jax.Array]:
    scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * len(values)
    return _evaluate(jaxpr_of(jax.make_jaxpr(function)(*scalars)), tile, values)


def _evaluate(jaxpr: Any, tile: Tile, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> jax.Array:
        return tile.full(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

    for equation in jaxpr.eqns:
        operands, primitive = list(map(read, equation.invars)), equation.primitive
        if called := list(core.jaxprs_in_params(equation.params)):  # `jit` and `custom_jvp`
            results = _evaluate(called[0], tile, operands)
        elif primitive.name == "add_any":
            results = [operands[0] + operands[1]]
        elif primitive.name == "integer_pow":
            results = [_power(tile, operands[0], equation.params["y"])]
        else:
            results = [primitive.bind(*operands, **equation.params)]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _power(tile: Tile, base: jax.Array, exponent: int) -> jax.Array:
    if exponent < 0:
        return tile.full(1) / _power(tile, base, -exponent)
    return base**exponent if exponent > 1 else base if exponent else tile.full(1)
