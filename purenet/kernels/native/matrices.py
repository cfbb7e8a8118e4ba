"""Matrix products inside a kernel's task, and the copies that lay their operands out.

A tile of sums stays in registers: some rows by one block of columns. For each step of the depth in
turn, it gains the product of each row's value with the block's vectors.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._op import round_up
from purenet.kernels.native import processor
from purenet.kernels.native.loops import Array, Block, Index, Kernel, Value, Variable


class Tile(NamedTuple):
    """So many rows of `width` vectors, which are `size` columns."""

    rows: int
    width: int
    size: int

    @classmethod
    def of(cls, columns: int, most_rows: int = 8) -> "Tile":
        host = processor.host()
        rows, width = host.tile(columns, most_rows)
        return cls(rows, width, width * host.lanes)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A view of an array. Its rows have room for `columns` floats.

    A packed matrix holds all rows of its first `block` columns, and `block_step` later the next.
    """

    array: Array
    columns: int
    row_step: Index
    column_step: Index = 1
    block: int = 0
    block_step: int = 0

    @classmethod
    def scratch(cls, k: Kernel, rows: int, columns: int, tile: Tile | None = None) -> "Matrix":
        """It has room for whole vectors along both axes, and for the tile's whole blocks."""
        columns = round_up(columns, tile.size if tile else k.lanes)
        row_step = odd_lines(columns)
        return cls(k.scratch(round_up(rows, k.lanes) * row_step), columns, row_step)

    @classmethod
    def packed(cls, array: Array, rows: int, columns: int, tile: Tile) -> "Matrix":
        """It takes a row more for each block, so that the blocks share no set of the cache."""
        step = (rows + 1) * tile.size
        return cls(array, round_up(columns, tile.size), tile.size, 1, tile.size, step)

    @property
    def transposed(self) -> "Matrix":
        """Only `copy` and the left side of a product read such a view."""
        return Matrix(self.array, 0, self.column_step, self.row_step)

    def place(self, row: Index, column: Index = 0) -> Array:
        if not self.block:
            return self.array.at(row * self.row_step + column * self.column_step)
        block, within = column // self.block, column % self.block
        return self.array.at(block * self.block_step + row * self.row_step + within)

    def at(self, row: Index, column: Index = 0) -> "Matrix":
        """The view that starts here. A column must be the first of a block."""
        return dataclasses.replace(self, array=self.place(row, column))

    def unless(self, condition: Value, other: "Matrix") -> "Matrix":
        """This view, or the other where the condition holds."""
        row_step = self.array.k.where(condition, other.row_step, self.row_step)
        return Matrix(self.array.unless(condition, other.array), self.columns, row_step)


def odd_lines(floats: int) -> int:
    """Rounds up to an odd number of cache lines. Rows that far apart share no set of the cache."""
    return round_up(floats, 16) | 16


def packed(matrix: jax.Array, tile: Tile) -> jax.Array:
    """The array under `Matrix.packed`, made by XLA."""
    padded = jnp.pad(matrix, [(0, 1), (0, -matrix.shape[1] % tile.size)])
    return padded.reshape(len(padded), -1, tile.size).swapaxes(0, 1)


def uses_pairs(array: jax.Array) -> bool:
    return array.dtype == jnp.bfloat16 and processor.host().multiplies_pairs


def pairs(array: jax.Array, axis: int) -> jax.Array:
    """Two bfloat16 from along an axis in the bits of each float32. A product sums over both."""
    axis, bits = axis % array.ndim, jax.lax.bitcast_convert_type(array, np.uint16)
    bits = jnp.pad(bits, [(0, size % 2 if n == axis else 0) for n, size in enumerate(bits.shape)])
    bits = bits.reshape(*bits.shape[:axis], -1, 2, *bits.shape[axis + 1 :]).astype(np.uint32)
    low, high = jnp.unstack(bits, axis=axis + 1)
    return jax.lax.bitcast_convert_type(low | high << 16, np.float32)


def add_products(
    tile: list[list[Variable]],
    rows: Iterable[list[Value]],
    factors: list[Value],
    *,
    of_pairs: bool = False,
) -> None:
    """Every product's innermost step: each row of the tile gains its values times `factors`."""
    plus = Value.plus_pair_products if of_pairs else Value.plus_product
    for totals, values in zip(tile, rows, strict=True):
        for total, value, factor in zip(totals, values, factors, strict=True):
            total.set(plus(total, value, factor))


def multiply(
    result: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[Index, Index, Index],
    tile: Tile,
    *,
    addend: Matrix | None = None,
    of_pairs: bool = False,
    before_tile: Callable[[], None] | None = None,
) -> None:
    """`result = addend + left @ right`, for (rows, depth, columns). `right` has whole blocks."""
    k, (rows, depth, columns) = result.array.k, shape
    for column in k.range(0, columns, tile.size):
        count = columns - column if result.columns % tile.size else None
        block, factors = Block(k, column, tile.width, count), right.at(0, column)
        for first in k.range(0, rows, tile.rows):
            # The last tile repeats the last row.
            numbers = [k.minimum(k.fixed(first) + n, rows - 1) for n in range(tile.rows)]
            lines, sums = [left.at(n) for n in numbers], [k.zeros(tile.width) for _ in numbers]
            if before_tile:
                before_tile()
            for n in numbers:
                result.place(n, column).prefetch()
            for step in k.range(depth):
                values = ([k.splat(line.place(0, step)[0])] * tile.width for line in lines)
                vectors = Block(k, 0, tile.width).load(factors.place(step))
                add_products(sums, values, vectors, of_pairs=of_pairs)
            if addend is not None:  # All are read first, so that a repeated row is added once.
                for n, totals in zip(numbers, sums, strict=True):
                    for total, term in zip(totals, block.load(addend.place(n)), strict=True):
                        total.set(total + term)
            for n, totals in zip(numbers, sums, strict=True):
                block.store(result.place(n), totals)


def copy(
    target: Matrix,
    source: Matrix,
    rows: Index,
    columns: Index,
    change: Callable[[Value], Value] = lambda value: value,
) -> None:
    """Copies to scratch memory, in whole vectors. What it puts past the matrix is arbitrary."""
    k = target.array.k
    if source.columns:
        for row in k.range(rows):
            for column in k.range(0, columns, k.lanes):
                mask = k.first_lanes(columns - column) if source.columns % k.lanes else None
                target.place(row, column).store(0, change(source.place(row, column).load(0, mask)))
        return
    for column in k.range(0, columns, k.lanes):
        lines = [source.at(0, k.minimum(k.fixed(column) + n, columns - 1)) for n in range(k.lanes)]
        for row in k.range(0, rows, k.lanes):
            square = [line.place(row).load(0, k.first_lanes(rows - row)) for line in lines]
            corner = target.at(row, column)
            for n, vector in enumerate(_transposed(k, square)):
                corner.place(n).store(0, change(vector))


def _transposed(k: Kernel, square: Sequence[Value]) -> list[Value]:
    """Each round swaps the blocks off the diagonal, from the largest to single values."""
    vectors, lanes, gap = list(square), range(k.lanes), k.lanes // 2
    while gap:
        lower = [n - gap + k.lanes if n & gap else n for n in lanes]
        upper = [n + k.lanes if n & gap else n + gap for n in lanes]
        for n in (n for n in lanes if not n & gap):
            both = vectors[n], vectors[n + gap]
            vectors[n], vectors[n + gap] = k.shuffled(*both, lower), k.shuffled(*both, upper)
        gap //= 2
    return vectors
