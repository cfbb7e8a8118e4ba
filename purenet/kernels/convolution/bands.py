"""How the resident kernels cut a convolution into bands that fit shared memory.

A block makes two rows of the result, for a few images and a strip of up to 8 pairs of columns.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from purenet.kernels._op import round_up

IMAGES = 8
PAIRS = 8  # With the images, they are the 64 rows of a product.
GROUPS = 4  # Warpgroups in a block: one for each cell of a 2x2 window.
_LEAST_PAIRS = 4  # With 8 channels made at a time, Hopper has room for so many of any band.
_SLACK = 1024  # Bytes for a barrier and for alignment.


@dataclasses.dataclass(frozen=True)
class Band:
    """What a block of the forward pass or the input gradient holds.

    Attributes:
        dtype: the type in which it multiplies.
        size: the taps along each axis.
        pairs: the pairs of columns in a strip.
        depth: the channels that it sums over.
        outs: the channels that it makes.
        run: as many of those as pass through shared memory at a time.
    """

    dtype: Any
    size: tuple[int, ...]
    pairs: int
    depth: int
    outs: int
    run: int

    @property
    def pitch(self) -> int:
        """The positions of one parity in a row of the band."""
        return self.pairs + self.size[1] // 2

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Of the band, the weights and the results. A product reads on past a short strip.

        The rows of the results have a margin, which puts neighbouring ones on different banks.
        """
        positions = 2 * (self.size[0] + 1) * self.pitch + PAIRS - self.pairs
        weights = round_up(math.prod(self.size) * self.outs, 8 * GROUPS)
        results = GROUPS * PAIRS * IMAGES, self.run + 8 * (self.run % 16 == 0)
        return (positions * IMAGES, self.depth), (weights, self.depth), results

    @property
    def bytes(self) -> int:
        sizes = (*[jnp.dtype(self.dtype).itemsize] * 2, 4)
        buffers = zip(map(math.prod, self.shapes), sizes, strict=True)
        return sum(round_up(count * size, _SLACK) for count, size in buffers) + _SLACK


def band_within(
    memory: int, dtype: Any, size: tuple[int, ...], width: int, depth: int, outs: int
) -> Band:
    """The largest band that fits, for a result of `width` columns and `outs` channels."""
    depth, outs = round_up(depth, 8), round_up(outs, 8)
    dtype = jnp.float32 if depth % 16 else dtype  # tf32 holds any bfloat16, and sums 8 at a time.
    bands = (
        Band(dtype, size, even_strip(width, most), depth, made, run)
        for made in _divisors(outs)
        for most in range(PAIRS, _LEAST_PAIRS - 1, -1)
        for run in _divisors(made)
    )
    return next(band for band in bands if band.bytes <= memory)


def even_strip(width: int, most: int = PAIRS) -> int:
    """The pairs in each of the fewest strips that cover `width` columns."""
    strips = math.ceil(width / (2 * most))
    return math.ceil(width / (2 * strips))


def _divisors(channels: int) -> Iterator[int]:
    return (n for n in range(channels, 0, -8) if channels % n == 0)
