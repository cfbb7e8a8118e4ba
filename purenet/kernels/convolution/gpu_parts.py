"""What the direct and the tensor-core convolutions share.

Both work on tiles of (images, channels) at one position. Strides, dilation and padding are then
scalar arithmetic, and a pool is an elementwise maximum of tiles. The price is that the batch is
padded to whole tiles.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from purenet.kernels._window import Window
from purenet.kernels.mosaic.blocks import Index, Ref, clamp, unravel
from purenet.kernels.mosaic.registers import Tile, store
from purenet.kernels.mosaic.windows import Position, cell_of, first_maximum, routed

PIXELS = 4  # Positions a block computes where no pool groups them.
CHANNELS = 64  # The most channels of the result a block computes.
BLOCKS = 256  # Blocks a weight gradient aims at. Not the card's count: that would change the bits.


def channel_tile(channels: int, multiple: int, most: int = CHANNELS) -> int:
    """The largest tile that divides `channels`, once they are padded to `multiple`."""
    padded = -(-channels // multiple) * multiple
    return max(size for size in range(multiple, most + 1, multiple) if padded % size == 0)


def shares(work: int, other_blocks: int) -> tuple[int, int]:
    """Splits a sum of `work` terms: (blocks that share it, terms for each)."""
    steps = pl.cdiv(work, max(1, BLOCKS // other_blocks))
    return pl.cdiv(work, steps), steps


class Pixels:
    """Deals the positions of a result to blocks, and finishes and stores what they compute.

    With a pool, a block gets the cells of one window; else a few neighbours.
    """

    def __init__(self, shape: tuple[int, ...], pool: Window | None) -> None:
        self._shape = shape
        self._pool = pool if pool and pool.cells > 1 else None
        self.stored = pool.output if pool else shape
        self._strided = pool if pool and not self._pool else None
        self.count = self._pool.cells if self._pool else PIXELS
        self.groups = pl.cdiv(math.prod(self.stored), 1 if self._pool else PIXELS)

    def positions(self, group: Index) -> list[tuple[Position, Index]]:
        """The positions of a group, each with whether it exists."""
        if self._pool:
            output = unravel(group, self.stored)
            wanted = [cell_of(self._pool, output, cell) for cell in range(self.count)]
        else:
            wanted = [unravel(group * PIXELS + n, self.stored) for n in range(PIXELS)]
            if self._strided:
                wanted = [cell_of(self._strided, output, 0) for output in wanted]
        return [clamp(position, self._shape) for position in wanted]

    def outputs(self, batch: int, channels: int, dtypes: Sequence[Any]) -> list[Any]:
        return [jax.ShapeDtypeStruct((batch, *self.stored, channels), dtype) for dtype in dtypes]

    def finish(
        self,
        tile: Tile,
        values: Sequence[jax.Array],
        at: tuple[Index, Index, Index],
        bias: Sequence[Ref],
        outputs: Sequence[Ref],
    ) -> None:
        """Stores `values`, one for each position of `at = (images, group, channels)`.

        With a bias they are pooled and rectified first, and a second output takes the winners.
        """
        images, group, channels = at
        inside = [exists for _, exists in self.positions(group)]
        shift = tile.load_along(1, bias[0].at[channels]) if bias else None

        def put(number: Index, exists: Index, value: jax.Array, winner: jax.Array) -> None:
            results = [value]
            if shift is not None:
                value += shift
                results = [
                    jnp.where(value < 0, tile.full(0), value),
                    jnp.where(value > 0, winner, tile.full(-1, jnp.int32)),
                ]

            @pl.when(exists)
            def _() -> None:
                for output, result in zip(outputs, results, strict=False):
                    store(output.at[(images, *unravel(number, self.stored), channels)], result)

        if self._pool:
            put(group, True, *first_maximum(tile, zip(values, inside, strict=True)))
        else:
            for n, value in enumerate(values):
                put(group * PIXELS + n, inside[n], value, tile.full(0, jnp.int32))


def load_padded(tile: Tile, x: Ref, at: tuple[Index, Position, Index]) -> jax.Array:
    """`x` at `(images, position, channels)`, with zeros outside the picture."""
    images, position, channels = at
    nearest, inside = clamp(position, x.shape[1:-1])
    return tile.keep(inside, tile.load(x.at[(images, *nearest, channels)]))


def load_gradient(
    pool: Window | None, tile: Tile, refs: Sequence[Ref], at: tuple[Index, Position, Index]
) -> jax.Array:
    """The gradient of the convolution's output, from `(gradient,)` or `(pooled, winners)`."""
    if pool:
        return routed(pool, tile, refs[0], refs[1], at)
    images, position, channels = at
    return tile.load(refs[0].at[(images, *position, channels)])
