"""The parts of all GPU kernels: their launch, indices, tiles in registers, windows and products.

The kernels are written in Pallas for Mosaic GPU. Importing this loads Pallas, so ops do it late. No
kernel uses atomics, and only the shapes and the tile size decide the order of its sums, so its bits
repeat.

A warpgroup is 128 lanes in 4 warps, and most blocks are one. All indices here are scalars, equal in
every lane of a warpgroup.

The tensor cores (`wgmma` on Hopper, `mma` elsewhere) get both operands from shared memory, with the
contracted axis innermost, the only form that tf32 accepts. Operands get there through registers,
which lets a kernel mask, route and transpose them on the way, and works on every card.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from purenet.kernels._settings import Card
from purenet.kernels._window import Window

Index = Any  # A Python or a traced integer.
Ref = Any
Refs = Sequence[Any]
Position = Sequence[Index]
At = tuple[Index, Position, Index]  # images, position, channels
Body = Callable[[Position, Refs, Refs, Refs], None]

LANES, WARPS = 32, 4
VECTOR = 4  # Elements a lane moves at once: 16 bytes of float32.
SECTOR = 8  # Elements of float32 in the 32 bytes that memory serves at once.
NO_CELL = -2  # Equal to no winner, not even to the -1 that marks a window with none.
ROWS = 64  # A product's rows come in multiples of this.
SWIZZLE_ROWS = 8
TF32_STEP = 1 << 13  # The distance between tf32 numbers, in the bits of a float32.


def launch(
    name: str,
    body: Body,
    grid: Sequence[int],
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any] = (),
    groups: int = 1,
) -> tuple[jax.Array, ...]:
    """Runs `body(block, inputs, outputs, scratch)` for each index `block` of `grid`.

    Each of several `groups` runs it, and has its number in the axis "group". Then Pallas adds no
    barriers, and the scratch ends with one for `sync`.
    """
    team: dict[str, Any] = {"num_threads": groups, "thread_name": "group"} if groups > 1 else {}

    def kernel(*refs: Ref) -> None:
        first, second = len(inputs), len(inputs) + len(outputs)
        block = unravel(lax.axis_index("block"), grid)
        body(block, refs[:first], refs[first:second], refs[second:])

    call = plgpu.kernel(
        kernel,
        out_type=tuple(outputs),
        scratch_types=(*scratch, plgpu.Barrier(num_arrivals=groups)) if team else tuple(scratch),
        grid=(math.prod(grid),),  # Only CUDA's first grid axis may pass 65,535.
        grid_names=("block",),
        kernel_name=f"purenet_{name}",
        # Lane semantics take our layouts as they are, where the default would infer its own.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=groups > 1
        ),
        **team,
    )
    return tuple(call(*inputs))


def sync(barrier: Ref) -> None:
    """Waits until every lane of the block is here."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def unknown_to_compiler(value: Index, index: Index) -> Index:
    """`value`, which now seems to depend on a block's or a step's index.

    So ptxas cannot unroll a loop up to it, nor lift what follows from it out of a loop. Either
    would spill registers.
    """
    hidden = lax.optimization_barrier(index)  # LLVM knows the index's range.
    return value + lax.div(hidden, 2**30)  # No index is so large.


def divide(index: Index, size: int) -> tuple[Index, Index]:
    """`divmod` for an index that is not negative."""
    if size == 1:
        return index, 0
    if isinstance(index, int):
        return divmod(index, size)
    return lax.div(index, size), lax.rem(index, size)


def unravel(index: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The row-major coordinates of `index`. Past the end, the first one leaves its range."""
    coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = divide(index, size)
        coordinates.append(coordinate)
    return (index, *reversed(coordinates))


def span(tile: Index, size: int) -> Any:
    """The slice that tile number `tile` covers."""
    return pl.ds(tile * size, size)


def clamp(position: Sequence[Index], shape: Sequence[int]) -> tuple[tuple[Index, ...], Index]:
    """The nearest position within `shape`, and whether `position` was within it.

    Loads have no mask, so a kernel reads the nearest cell and then discards what it read.
    """
    nearest = tuple(
        jnp.minimum(jnp.maximum(p, 0), n - 1) for p, n in zip(position, shape, strict=True)
    )
    return nearest, every([a == b for a, b in zip(nearest, position, strict=True)])


def locate(index: Index, shape: Sequence[int]) -> tuple[tuple[Index, ...], Index]:
    """The coordinates of `index`, clamped to `shape`, and whether it lies before the end."""
    return clamp(unravel(index, shape), shape)


def every(conditions: Sequence[Index]) -> Index:
    return functools.reduce(jnp.logical_and, conditions)


def pad_to(array: jax.Array, multiples: dict[int, int]) -> jax.Array:
    """Pads axes with zeros to multiples. Where they already are, nothing is copied."""
    widths = [(0, 0)] * array.ndim
    for axis, multiple in multiples.items():
        widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths) if any(high for _, high in widths) else array


def crop(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    return array[tuple(map(slice, shape))]


class Runs:
    """Covers a range of any length exactly, with runs of falling sizes, the last of them 1."""

    def __init__(self, length: int, sizes: Sequence[int]) -> None:
        self._groups = []
        self.count = start = 0
        for size in sizes:
            if count := (length - start) // size:
                self._groups.append((size, start, self.count, count))
                start, self.count = start + count * size, self.count + count

    def visit(self, run: Index, body: Callable[[Any, int], None]) -> None:
        """Calls `body(slice, size)` for run number `run`."""
        for size, start, first, count in self._groups:
            rows = pl.ds(start + (run - first) * size, size)
            pl.when((run >= first) & (run < first + count))(functools.partial(body, rows, size))


class Tile:
    """How an array of (rows, columns), of any shape, is spread over the registers of 128 lanes.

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


def cell_of(window: Window, output: Position, cell: Index) -> Position:
    """The input position of cell number `cell` in the window at `output`. It may be padding."""
    offsets = unravel(cell, window.size)
    axes = zip(output, offsets, window.strides, window.dilation, window.padding, strict=True)
    return [at * stride + offset * gap - low for at, offset, stride, gap, (low, _) in axes]


def window_with(window: Window, position: Position, cell: Index) -> tuple[Position, Index]:
    """The window whose cell number `cell` is at `position`, and whether there is one."""
    output, conditions = [], []
    for axis, offset in enumerate(unravel(cell, window.size)):
        start = position[axis] + window.padding[axis][0] - offset * window.dilation[axis]
        at, rest = divide(jnp.maximum(start, 0), window.strides[axis])
        output.append(at)
        conditions += [start >= 0, rest == 0]
    nearest, inside = clamp(output, window.output)
    return nearest, every([inside, *conditions])


def windows_over(pool: Window, position: Position) -> Iterator[tuple[Position, Index]]:
    """Each window of a pool that may hold `position`, with its cell number there or `NO_CELL`."""
    for back in itertools.product(*map(range, pool.overlap)):
        output, conditions, cell = [], [], 0
        for axis, steps in enumerate(back):
            last, offset = divide(position[axis] + pool.padding[axis][0], pool.strides[axis])
            offset += steps * pool.strides[axis]
            output.append(last - steps)
            conditions.append(offset < pool.size[axis])
            cell = cell * pool.size[axis] + offset
        nearest, inside = clamp(output, pool.output)
        yield nearest, jnp.where(every([inside, *conditions]), cell, NO_CELL)


def routed(pool: Window, tile: Tile, refs: Refs, at: At) -> jax.Array:
    """The gradient that reaches one position of a pool, from `(pooled gradient, winners)`."""
    (gradient, winners), (images, position, channels) = refs, at
    total = tile.full(0)
    for output, cell in windows_over(pool, position):
        index = (images, *output, channels)
        won = tile.load(winners.at[index]).astype(jnp.int32) == tile.full(cell, jnp.int32)
        total += jnp.where(won, tile.load(gradient.at[index]).astype(jnp.float32), tile.full(0))
    return total


def first_maximum(
    tile: Tile, cells: Iterable[tuple[jax.Array, Index]]
) -> tuple[jax.Array, jax.Array]:
    """The maximum of `(value, is not padding)` pairs and its first cell. NaN beats any number."""
    best, winner = tile.full(-jnp.inf), tile.full(-1, jnp.int32)
    for cell, (value, inside) in enumerate(cells):
        beats = (value > best) | ((value != value) & (best == best)) | (winner < 0)
        beats &= tile.full(inside, bool)
        best = jnp.where(beats, value, best)
        winner = jnp.where(beats, tile.full(cell, jnp.int32), winner)
    return best, winner


def nearest_tf32(value: jax.Array) -> jax.Array:
    """Rounds to tf32. The tensor cores would truncate, which shrinks every product a little."""
    bits = (lax.bitcast_convert_type(value, jnp.int32) + TF32_STEP // 2) & -TF32_STEP
    return jnp.where(value == value, lax.bitcast_convert_type(bits, jnp.float32), value)


def as_operand(card: Card, value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`value` as the tensor cores are to get it."""
    rounds = not card.interpreted and value.dtype == dtype == jnp.float32
    return nearest_tf32(value) if rounds else value.astype(dtype)


def add_product(card: Card, total: Ref, left: Ref, right: Ref) -> None:
    """Starts `total += left @ right.T` on Hopper."""
    if card.interpreted:  # Its `wgmma` hides these reads from the search for races.
        _ = left[...], right[...]
    plgpu.wgmma(total, left, right.transpose((1, 0)))


def swizzled(shape: tuple[int, int], dtype: DTypeLike) -> Any:
    """Shared memory that the tensor cores can read, for rows of a multiple of 32 bytes."""
    size = jnp.dtype(dtype).itemsize
    width = math.gcd(shape[1], 128 // size)
    transforms = (
        plgpu.TilingTransform((SWIZZLE_ROWS, width)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(width * size),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)
