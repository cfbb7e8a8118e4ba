"""The CPU's kernel for the sums down the columns of an elementwise function's values."""

from collections.abc import Callable, Sequence

import jax

from purenet.kernels.native import bridge
from purenet.kernels.native.elementwise import evaluated
from purenet.kernels.native.loops import Array, Kernel
from purenet.kernels.native.walk import evened

BOX_VALUES = 2**12  # A box of rows is summed in registers, and then added to its part's sums.
LEAST_ROWS, MOST_ROWS = 8, 128
MOST_PARTS, PART_VALUES = 8, 2**15


def sum_of_rows(matrix: jax.Array) -> jax.Array:
    """`matrix.sum(0)` in float32, in an order that the shape alone decides."""
    return column_sums(lambda value: [value], matrix[None])[0, 0]


def column_sums(
    function: Callable[..., Sequence[jax.Array]], *operands: jax.Array, every: int = 1
) -> jax.Array:
    """Sums each of the function's values over `every` so many rows: (values, batch, columns).

    The first operand is (batch, rows, columns). Each other is the same, or (batch, 1, columns).
    """
    batch, all_rows, columns = operands[0].shape
    rows, values = -(-all_rows // every), len(jax.eval_shape(function, *[0.0] * len(operands)))
    box = min(max(BOX_VALUES // columns, LEAST_ROWS), MOST_ROWS)
    part = evened(rows, max(-(-rows // -(-MOST_PARTS // batch)), PART_VALUES // columns))
    parts = -(-rows // part)

    def column_sums(k: Kernel, *arrays: Array) -> None:
        example, start = k.task % batch, k.task // batch * part
        sums, end = arrays[-1].at(k.task * (values * columns)), k.minimum(start + part, rows)
        for first in k.range(start, end, box):
            for block in k.peeled_blocks(columns, k.processor.width(columns, 4 // values)):
                totals = [k.zeros(values) for _ in block.offsets]
                for row in k.range(first, k.minimum(first + box, end)):
                    places = (
                        example * all_rows + row * every if a.shape[1] > 1 else example
                        for a in operands
                    )
                    loaded = [
                        block.load(a.at(n * columns)) for a, n in zip(arrays, places, strict=False)
                    ]
                    for own, *vectors in zip(totals, *loaded, strict=True):
                        for total, term in zip(own, evaluated(k, function, *vectors), strict=True):
                            total.set(total + term)
                for n, terms in enumerate(zip(*totals, strict=True)):
                    block.add_to(sums.at(n * columns), terms, start.equals(first))

    shape = parts, batch, values, columns
    sums = bridge.summed(column_sums, parts * batch, shape, *bridge.widened(*operands))
    return sums.swapaxes(0, 1)
