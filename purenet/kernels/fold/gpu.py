"""An elementwise function of many arrays, in one trip through memory.

A block loads one tile of each operand, repeats a row, a column or a scalar in registers, and stores
one tile of each result. Smaller tiles cover a ragged end, so nothing is padded. All operands are
live at once, which is why `combine` cuts a long fold into pieces. "auto" never takes this kernel,
since XLA's fusion was faster on an H100.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core.jaxprs import bodies, jaxpr_of, own_equations
from purenet.kernels import mosaic
from purenet.kernels._op import Arrays
from purenet.kernels.mosaic import Index, Position, Ref, Refs, Runs, Tile


def elementwise(
    name: str,
    elements: int,
    compute: Callable[..., Sequence[jax.Array]],
    arrays: Arrays,
    results: Sequence[jax.ShapeDtypeStruct],
) -> Arrays:
    """`compute(*arrays)`, shaped and typed as `results`, in tiles of about `elements`."""
    if (shapes := _as_matrices(arrays)) is None:
        arrays = tuple(a if a.size == 1 else jnp.broadcast_to(a, results[0].shape) for a in arrays)
        shapes = [(1, array.size) for array in arrays]
    full = np.broadcast_shapes(*shapes)
    if full[0] == 1:
        rows, columns = Runs(1, [1]), Runs(full[1], [elements, 32, 1])
    else:
        width = mosaic.width_for(full[1])
        rows, columns = Runs(full[0], mosaic.rows_for(width, elements)), Runs(full[1], [width])

    def body(block: Position, inputs: Refs, outputs: Refs, _: Refs) -> None:
        def visit(these_rows: Index, height: int, these_columns: Index, width: int) -> None:
            tile = Tile(height, width)

            def load(ref: Ref) -> jax.Array:
                if ref.shape == full:
                    return tile.load(ref.at[these_rows, these_columns])
                if ref.shape == (1, 1):
                    return tile.full(ref[0, 0], ref.dtype)
                if ref.shape[0] == 1:
                    return tile.load_along(1, ref.at[0, these_columns])
                return tile.load_along(0, ref.at[these_rows, 0])

            loaded = [load(ref).astype(jnp.float32) for ref in inputs]
            scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * len(loaded)
            values = _evaluate(jax.make_jaxpr(compute)(*scalars), tile, loaded)
            for output, value in zip(outputs, values, strict=True):
                mosaic.store(output.at[these_rows, these_columns], value)

        rows.visit(block[0], lambda *row: columns.visit(block[1], functools.partial(visit, *row)))

    matrices = [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]
    outputs = [jax.ShapeDtypeStruct(full, y.dtype) for y in results]
    flat = mosaic.launch(name, body, (rows.count, columns.count), matrices, outputs)
    return tuple(y.reshape(result.shape) for y, result in zip(flat, results, strict=True))


def _as_matrices(arrays: Arrays) -> list[tuple[int, int]] | None:
    """The operands' shapes as matrices, rows, columns and scalars, if they can be seen so.

    It splits the axes in two, as early as possible, so that no operand repeats within a part.
    """
    full = np.broadcast_shapes(*(array.shape for array in arrays))
    for cut in range(len(full) + 1):
        rows, columns = math.prod(full[:cut]), math.prod(full[cut:])
        shapes = [(math.prod(a.shape[:cut]), math.prod(a.shape[cut:])) for a in arrays]
        if all(height in (1, rows) and width in (1, columns) for height, width in shapes):
            return shapes
    return None


def _evaluate(program: Any, tile: Tile, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """Applies a program of scalars to whole tiles, in the few forms that Mosaic GPU compiles."""
    jaxpr = jaxpr_of(program)
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> jax.Array:
        return tile.full(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

    for equation in own_equations(jaxpr):
        operands, primitive = list(map(read, equation.invars)), equation.primitive
        if called := bodies(equation):  # `jit` and `custom_jvp`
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
