"""An elementwise function of many arrays, in one trip through memory.

A block loads one tile of each operand, repeats a row, a column or a scalar in registers, and stores
one tile of each result. Smaller tiles cover a ragged end, so nothing is padded. All operands are
live at once, which is why `combine` cuts a long fold into pieces.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purenet.kernels._op import Arrays
from purenet.kernels.fold import gpu_scalar
from purenet.kernels.fold.matrix_view import matrix_view
from purenet.kernels.mosaic.blocks import Index, Ref, Runs, launch
from purenet.kernels.mosaic.registers import Tile, rows_for, store, width_for


def elementwise(
    name: str,
    elements: int,
    compute: Callable[..., Sequence[jax.Array]],
    arrays: Arrays,
    results: Sequence[jax.ShapeDtypeStruct],
) -> Arrays:
    """`compute(*arrays)`, shaped and typed as `results`, in tiles of about `elements`."""
    if matrix_view([array.shape for array in arrays]) is None:
        arrays = tuple(a if a.size == 1 else jnp.broadcast_to(a, results[0].shape) for a in arrays)
    view = matrix_view([array.shape for array in arrays])
    assert view is not None
    if view.rows == 1:
        rows, columns = Runs(1, [1]), Runs(view.columns, [elements, 32, 1])
    else:
        width = width_for(view.columns)
        rows, columns = Runs(view.rows, rows_for(width, elements)), Runs(view.columns, [width])

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], _: Any) -> None:
        def visit(these_rows: Index, height: int, these_columns: Index, width: int) -> None:
            tile = Tile(height, width)

            def load(ref: Ref) -> jax.Array:
                if ref.shape == (view.rows, view.columns):
                    return tile.load(ref.at[these_rows, these_columns])
                if ref.shape == (1, 1):
                    return tile.full(ref[0, 0], ref.dtype)
                if ref.shape[0] == 1:
                    return tile.load_along(1, ref.at[0, these_columns])
                return tile.load_along(0, ref.at[these_rows, 0])

            values = gpu_scalar.apply(
                compute, tile, [load(ref).astype(jnp.float32) for ref in inputs]
            )
            for output, value in zip(outputs, values, strict=True):
                store(output.at[these_rows, these_columns], value)

        rows.visit(block[0], lambda *row: columns.visit(block[1], functools.partial(visit, *row)))

    matrices = [array.reshape(shape) for array, shape in zip(arrays, view.shapes, strict=True)]
    outputs = [jax.ShapeDtypeStruct((view.rows, view.columns), y.dtype) for y in results]
    flat = launch(name, body, (rows.count, columns.count), matrices, outputs)
    return tuple(y.reshape(result.shape) for y, result in zip(flat, results, strict=True))
