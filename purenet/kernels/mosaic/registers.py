"""How a two-dimensional tile is spread over the registers of a block's 128 lanes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from purenet.kernels.mosaic.blocks import Ref

LANES, WARPS = 32, 4
VECTOR = 4  # Elements a lane moves at once: 16 bytes of float32.
SECTOR = 8  # Elements of float32 in the 32 bytes that memory serves at once.


class Tile:
    """A shape of (rows, columns) with a layout; any shape will do.

    Neighbouring lanes take neighbouring columns, so memory is read in whole sectors. Lanes that
    the shape has no factor of two left for hold copies. The compiler does not check alignment: in
    memory, a tile must start at a multiple of its own width.

    A `transposed` tile is loaded from memory of shape (columns, rows). A warp holds 8 rows by 4
    columns of single elements: whole sectors there, and 32 different banks of swizzled memory.
    With `whole_rows` no warps share a row, so that a sum along it needs no shared memory.
    """

    def __init__(
        self, rows: int, columns: int, *, transposed: bool = False, whole_rows: bool = False
    ) -> None:
        self.shape, self._transposed = (rows, columns), transposed
        left = [rows, columns]

        def take(axis: int, most: int) -> int:
            factor = math.gcd(left[axis], most)
            left[axis] //= factor
            return factor

        spare = max(1, rows * columns // (LANES * WARPS))
        vector = take(1, 1 if transposed else math.gcd(VECTOR, spare))
        lane_columns = take(1, LANES // SECTOR if transposed else LANES)
        lane_rows = take(0, LANES // lane_columns)
        warp_rows = take(0, WARPS)
        warp_columns = take(1, 1 if whole_rows else WARPS // warp_rows)
        self.vectors, self.registers = math.prod(left), vector * math.prod(left)  # In each lane.

        warp = lane_rows, lane_columns * vector
        tiling = ((warp_rows * warp[0], warp_columns * warp[1]), warp, (1, vector))
        layout = mgpu.TiledLayout(
            plgpu.Tiling(tiling),
            warp_dims=(*_copies(WARPS // (warp_rows * warp_columns)), -6, -5),
            lane_dims=(*_copies(LANES // (lane_rows * lane_columns)), -4, -3),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        self.layout = plgpu.Layout.TILED(
            layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim
        )

    def load(self, ref: Ref) -> jax.Array:
        if self.shape == (1, 1):
            return self.full(ref[0, 0], ref.dtype)
        ref = ref.transpose((1, 0)) if self._transposed else ref
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def load_along(self, axis: int, ref: Ref) -> jax.Array:
        """Loads a vector that runs along `axis`, and repeats it along the other."""
        if self.shape[axis] == 1:
            return self.full(ref[0], ref.dtype)
        vector = plgpu.load(ref, layout=self.layout.reduce(1 - axis), optimized=False)
        return self._cast(lax.broadcast_in_dim(vector, self.shape, (axis,)))

    def full(self, value: Any, dtype: Any = jnp.float32) -> jax.Array:
        return self._cast(jnp.full(self.shape, value, dtype))

    def iota(self, axis: int) -> jax.Array:
        return self._cast(plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout))

    def _cast(self, value: jax.Array) -> jax.Array:
        # A single element stays a scalar: jax 0.11 can store it in no other layout.
        return value if self.shape == (1, 1) else plgpu.layout_cast(value, self.layout)

    def keep(self, condition: Any, value: jax.Array) -> jax.Array:
        """`value` if the scalar `condition` holds, else zeros."""
        return jnp.where(self.full(condition, bool), value, self.full(0, value.dtype))


def store(ref: Ref, value: jax.Array) -> None:
    """Stores a tile in any layout."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:  # Before jax 0.12, assignment did the same.
        ref[...] = value.astype(ref.dtype)


def width_for(columns: int) -> int:
    """The widest tile that divides `columns` and leaves each lane few elements of a row."""
    even = math.gcd(columns, LANES * VECTOR)
    odd = [n for n in (1, 3, 5, 7) if columns % n == 0 and (n == 1 or even < LANES)]
    return even * odd[-1]


def powers_of_two(length: int) -> list[tuple[int, int]]:
    """(start, size) of pieces that cover `length`. Odd factors would leave lanes holding copies."""
    sizes = [1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1]
    return [(sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _copies(count: int) -> tuple[Any, ...]:
    return (plgpu.Replicated(count),) if count > 1 else ()


def rows_for(width: int, elements: int) -> tuple[int, ...]:
    """Falling heights for tiles of `width`, down to 1; the first gives about `elements` a tile."""
    lanes_in_a_row = math.gcd(width, LANES * VECTOR)
    rows = max(1, 1 << (elements // width).bit_length() >> 1, LANES * WARPS // lanes_in_a_row)
    return tuple(sorted({rows, max(1, rows // 8), 1}, reverse=True))
