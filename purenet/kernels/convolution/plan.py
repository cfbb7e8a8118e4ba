"""Which convolutions the GPU kernels can compute, and which of those "auto" gives them."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from purenet.kernels._cards import Card
from purenet.kernels._op import dtype_refusal
from purenet.kernels.convolution.bands import IMAGES, Band, band_within
from purenet.kernels.convolution.geometry import Geometry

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
class Problem:
    """The sizes of one op, which `makes_x` or `makes_kernel` if it is a gradient.

    `ins` and `outs` count the input and the output channels.
    """

    card: Card
    geometry: Geometry
    dtype: Any
    batch: int
    ins: int
    outs: int
    makes_x: bool
    makes_kernel: bool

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

    def band(self) -> Band:
        window, channels = self.geometry.window, (self.ins, self.outs)
        sizes = (
            (window.input[1], *channels[::-1]) if self.makes_x else (window.output[1], *channels)
        )
        return band_within(self.card.shared_memory, self.dtype, window.size, *sizes)

    def refusal(self) -> str | None:
        """Why no kernel can compute it, if none can."""
        geometry = self.geometry
        if geometry.window.rank != 2 or not (geometry.groups == 1 or self.depthwise):
            return (
                "the kernels take two spatial axes, "
                "and one group or one for each channel in and out"
            )
        if self.depthwise:
            return self._depthwise_refusal() or dtype_refusal(self.dtype)
        if max(geometry.window.size) > MOST_WIDTH:
            return f"the kernels take up to {MOST_WIDTH}x{MOST_WIDTH} taps"
        if geometry.pool and geometry.pool.cells > MOST_POOL_CELLS:
            return f"the fused kernels take pools of up to {MOST_POOL_CELLS} cells"
        if self.dtype == jnp.float32 and not self.direct:
            if geometry.exact:
                return (
                    "the tensor cores would round float32 to tf32, and the precision forbids that"
                )
            if not self.card.has_wgmma:
                return "float32 runs on the tensor cores only on Hopper; bfloat16 does on any card"
        return dtype_refusal(self.dtype)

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

    def plans(self) -> list["Plan"]:
        """Each kernel that can compute it, with the default first."""
        window, pool = self.geometry.window, self.geometry.pool
        if self.depthwise:
            rows = DEPTHWISE_ROWS if window.input[0] > DEPTHWISE_ROWS[0] else DEPTHWISE_ROWS[:1]
            return [Plan(**vars(self), family="depthwise", tile=tile) for tile in rows]
        tiles = [16, 32] if self.direct and self.makes_kernel else [32, 16]
        if self.batch % 32 or (pool and pool.cells > 4) or max(window.size) > 5:
            tiles = [16]
        family = "direct" if self.direct else "stepping"
        plans = [Plan(**vars(self), family=family, tile=tile) for tile in tiles]
        if self.resident:
            plans.insert(0, Plan(**vars(self), family="resident", tile=IMAGES))
        return plans


@dataclasses.dataclass(frozen=True)
class Plan(Problem):
    """A problem with its family of kernels.

    `tile` is the images that a block takes at one position, or the rows that a depthwise block
    walks down.
    """

    family: str
    tile: int
