"""Which convolutions the GPU kernels can compute, which of those "auto" gives them, and how.

There are four families of kernels, each in the file `gpu_<family>.py` with the functions `convolve`
and `weight_gradients`. An op takes the first family that serves it:

    depthwise   one group for each channel; float32 multiply-adds on any card
    direct      up to 4 input channels, but not their gradient; float32 multiply-adds on any card
    resident    3 or 5 taps a side, stride 1 and up to 64 channels; Hopper's tensor cores
    stepping    the rest; Hopper's tensor cores, and in bfloat16 those of any card

The thresholds of `objection` lie between the cases that were measured on an H100, and are not
tuned. `FEW_PRODUCTS` assumes that so short an op spends its time on launches; it has not been
timed, and nor have the depthwise kernels.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax.typing import DTypeLike

from purenet.kernels._op import round_up
from purenet.kernels._settings import Card
from purenet.kernels.convolution.reference import Geometry

# A resident block makes two rows of the result, for a few images and a strip of pairs of columns.
IMAGES = 8
PAIRS = 8  # With the images, they are the 64 rows of a product.
GROUPS = 4  # Warpgroups in a block: one for each cell of a 2x2 window.
_LEAST_PAIRS = 4  # With 8 channels made at a time, Hopper has room for so many of any band.
_SLACK = 1024  # Bytes for a barrier and for alignment.

DIRECT_CHANNELS = 4  # Up to here, input channels take multiply-adds and not the tensor cores.
RESIDENT_CHANNELS, RESIDENT_TAPS = 64, {3, 5}
DEPTHWISE_REACH, DEPTHWISE_STRIDE = 7, 2  # Registers hold the rows under a window.
DEPTHWISE_ROWS = (16, 32)  # The most that a block walks down.
MOST_WIDTH = 11  # A weight gradient holds one row of the kernel.
MOST_POOL_CELLS = 9  # A block holds the convolution's result for a whole pool window.
FEW_WEIGHTS = 3 * 3 * 32 * 64  # Up to here, memory and launches decide, and not arithmetic.
FEW_PRODUCTS = 2**30  # The same for the multiplications of a whole resident 3x3 op.
SMALL_PATCH = 5 * 5 * 3  # The same for the values under a window, without tensor cores.
LEAST_BATCH = 8  # A smaller batch would leave most of a tile's images as padding.


@dataclasses.dataclass(frozen=True)
class Band:
    """What a resident block of the forward pass or the input gradient holds in shared memory."""

    dtype: DTypeLike  # In which it multiplies.
    size: tuple[int, ...]  # The taps along each axis.
    pairs: int  # The pairs of columns in a strip.
    depth: int  # The channels that it sums over.
    outs: int  # The channels that it makes.
    run: int  # As many of those as pass through shared memory at a time.

    @property
    def pitch(self) -> int:
        """The positions of one parity in a row of the band."""
        return self.pairs + self.size[1] // 2

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """The shapes of the band, the weights and the results. Products read past a short strip.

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
    memory: int, dtype: DTypeLike, size: tuple[int, ...], width: int, depth: int, outs: int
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


@dataclasses.dataclass(frozen=True)
class Plan:
    """The sizes of one op, which `makes_x` or `makes_kernel` if it is a gradient."""

    card: Card
    geometry: Geometry
    dtype: DTypeLike
    batch: int
    ins: int  # The input channels.
    outs: int
    makes_x: bool
    makes_kernel: bool
    with_winners: bool
    family: str = ""  # The file of its kernel. `kernels` fills in this and the tile.
    tile: int = 0  # A block's images at one position, or the rows that a depthwise one walks down.

    @property
    def depthwise(self) -> bool:
        return 1 < self.geometry.groups == self.ins == self.outs

    @property
    def direct(self) -> bool:
        return not self.makes_x and self.ins <= DIRECT_CHANNELS

    @property
    def resident(self) -> bool:
        window, pool = self.geometry.window, self.geometry.pool
        slides = {*window.strides, *window.dilation} == {1} and set(window.size) <= RESIDENT_TAPS
        pools = not pool or (
            {*pool.size, *pool.strides} in ({1}, {2}) and not any(map(any, pool.padding))
        )
        channels = not self.direct and max(self.ins, self.outs) <= RESIDENT_CHANNELS
        return self.card.has_wgmma and slides and pools and channels

    def refusal(self) -> str | None:
        """Why no kernel can compute it, if none can."""
        window, pool = self.geometry.window, self.geometry.pool
        if window.rank != 2 or not (self.geometry.groups == 1 or self.depthwise):
            return (
                "the kernels take two spatial axes, "
                "and one group or one for each channel in and out"
            )
        if self.depthwise:
            return self._depthwise_refusal()
        if max(window.size) > MOST_WIDTH:
            return f"the kernels take up to {MOST_WIDTH}x{MOST_WIDTH} taps"
        if pool and pool.cells > MOST_POOL_CELLS:
            return f"the fused kernels take pools of up to {MOST_POOL_CELLS} cells"
        if self.dtype != jnp.float32 or self.direct:
            return None
        if self.geometry.exact:
            return "the tensor cores would round float32 to tf32, and the precision forbids that"
        if not self.card.has_wgmma:
            return "float32 runs on the tensor cores only on Hopper; bfloat16 does on any card"
        return None

    def _depthwise_refusal(self) -> str | None:
        window, pool = self.geometry.window, self.geometry.pool
        if max(window.reach) > DEPTHWISE_REACH or max(window.strides) > DEPTHWISE_STRIDE:
            return (
                f"the depthwise kernels take windows that span up to {DEPTHWISE_REACH}x"
                f"{DEPTHWISE_REACH}, and strides up to {DEPTHWISE_STRIDE}"
            )
        if self.ins % 8:
            return "the depthwise kernels take channels in multiples of 8"
        if pool and {*pool.size, *pool.strides} != {1}:
            return "the depthwise kernels fuse no pool"
        return None

    def objection(self) -> str | None:
        """Why "auto" leaves it to XLA although a kernel fits, if it does."""
        window = self.geometry.window
        if self.batch < LEAST_BATCH and not self.geometry.pool:
            return f"with under {LEAST_BATCH} images, most of each tile would be padding"
        if self.depthwise:
            return None
        patch = window.cells * self.ins
        products = self.batch * math.prod(window.output) * patch * self.outs
        is_brief = self.resident and window.size == (3, 3) and products <= FEW_PRODUCTS
        is_small = is_brief or patch * self.outs <= FEW_WEIGHTS
        if not is_small or (self.direct and patch > SMALL_PATCH):
            return (
                "arithmetic decides its speed, and no measurement has shown our kernel to be faster"
            )
        if not self.direct and (set(window.strides) != {1} or window.cells == 1):
            return "with strides or a single tap, XLA is faster than our tensor-core kernels"
        return None

    def kernels(self) -> list["Plan"]:
        """The plan of each kernel that can compute it, with the default first."""
        window, pool = self.geometry.window, self.geometry.pool
        if self.depthwise:
            rows = DEPTHWISE_ROWS if window.input[0] > DEPTHWISE_ROWS[0] else DEPTHWISE_ROWS[:1]
            return [dataclasses.replace(self, family="gpu_depthwise", tile=tile) for tile in rows]
        tiles = [16, 32] if self.direct and self.makes_kernel else [32, 16]
        if self.batch % 32 or (pool and pool.cells > 4) or max(window.size) > 5:
            tiles = [16]
        family = "gpu_direct" if self.direct else "gpu_stepping"
        plans = [dataclasses.replace(self, family=family, tile=tile) for tile in tiles]
        if self.resident:
            plans.insert(0, dataclasses.replace(self, family="gpu_resident", tile=IMAGES))
        return plans
