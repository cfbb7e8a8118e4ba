"""How the resident kernels fill shared memory: many loads start, and only then are stored."""

from collections.abc import Callable, Iterable, Sequence

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from purenet.kernels._cards import Card
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.convolution.gpu_parts import Result, load_cells
from purenet.kernels.mosaic.blocks import Index, Ref
from purenet.kernels.mosaic.product import as_operand
from purenet.kernels.mosaic.registers import Tile
from purenet.kernels.mosaic.windows import Position

LANE_REGISTERS = 512  # What the lanes of one number in all warpgroups share.
SPARE_REGISTERS = 44  # What a lane needs for addresses and masks.

# A load under way: the registers that it holds, and what stores it in shared memory.
Load = tuple[int, Callable[[], None]]


def pool_side(pooling: Geometry | Result) -> int:
    return pooling.pool.size[0] if pooling.pool else 1


def load(
    card: Card,
    tile: Tile,
    refs: Sequence[Ref],
    at: tuple[Index, Position, Index],
    places: Sequence[tuple[Index, Ref]],
    on_the_way: Callable[[jax.Array], jax.Array] = lambda value: value,
) -> Load:
    """Starts `load_cells`, for some cells of the window, each with its place."""
    reaching = load_cells(tile, refs, at)

    def finish() -> None:
        for cell, place in places:
            put_away(card, place, on_the_way(reaching(cell)))

    return tile.registers + sum(tile.vectors for _ in refs[1:]), finish


def put_away(card: Card, place: Ref, value: jax.Array) -> None:
    place[...] = as_operand(card, value, place.dtype)


def stage(loads: Iterable[Load], groups: int, held: int = 0) -> None:
    """Starts all loads before the first store, or else as many at a time as the registers hold."""
    room = LANE_REGISTERS // groups - SPARE_REGISTERS - held
    wave: list[Load] = []
    for started in loads:
        wave.append(started)
        if sum(registers for registers, _ in wave) > room:
            while wave:
                wave.pop(0)[1]()
            plgpu.commit_smem()  # Else ptxas would start the next loads early, and spill.
    for _, finish in wave:
        finish()
