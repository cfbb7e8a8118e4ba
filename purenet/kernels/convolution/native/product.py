"""The CPU's kernel for a convolution and for its transpose.

A tile of sums stays in registers: some pixels of one region, by one block of output channels. For
each tap and input channel in turn, it gains the product of each pixel's value with the block's
weights. A task does one box of pixels for one panel of blocks, whose weights it first copies side
by side.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from purenet.kernels._window import Window
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.native import bridge, walk
from purenet.kernels.native.loops import Array, Block, Index, Kernel, Variable
from purenet.kernels.native.matrices import Tile, add_products, pairs, uses_pairs

PANEL_WEIGHTS = 2**15  # These stay in a core's second cache, beside a box of pixels.
PANEL_CHANNELS = 128
BOX_PIXELS = 1024
AHEAD = 18  # The pixels by which a result's memory is fetched before it is written.
LEAST_PRODUCTS = 2**19  # A smaller task ends before another thread has woken.

Sum = tuple[Index, Block, Index, list[Variable]]
"""A block's place in its panel, the block, a pixel's number, and the pixel's sums in that block."""


@dataclasses.dataclass(frozen=True)
class Channels:
    """How target channels are cut into blocks of `width` vectors. No block spans two groups.

    Each reads `depth` of the `sources`. A depthwise convolution counts as one group of depth 1,
    whose lanes each read their own source.
    """

    sources: int
    targets: int
    groups: int
    depth: int
    rows: int
    width: int
    size: int
    of_pairs: bool

    @classmethod
    def of(
        cls, sources: int, targets: int, groups: int, *, most_rows: int = 8, of_pairs: bool = False
    ) -> "Channels":
        depth, groups = sources // groups, 1 if groups == sources == targets else groups
        return cls(
            sources, targets, groups, depth, *Tile.of(targets // groups, most_rows), of_pairs
        )

    @property
    def is_depthwise(self) -> bool:
        return self.groups * self.depth < self.sources

    @property
    def blocks(self) -> int:
        return self.groups * self._blocks_a_group

    def group(self, number: Index) -> Index:
        return number // self._blocks_a_group if self.groups > 1 else 0

    def block(self, k: Kernel, number: Index) -> Block:
        each, within = self.targets // self.groups, number % self._blocks_a_group * self.size
        count = each - within if each % self.size else None
        return Block(k, self.group(number) * each + within, self.width, count)

    def staged(self, k: Kernel, place: Index) -> Block:
        """The block at this place in scratch memory, where every block is whole."""
        return Block(k, place * self.size, self.width)

    def add_products(
        self,
        tile: list[list[Variable]],
        block: Block,
        sources: Iterable[Array],
        staged: Array,
        place: Index,
    ) -> None:
        """Each row of the tile gains its source's value times the staged block at `place`."""
        k = staged.k
        load = block.load if self.is_depthwise else lambda one: [k.splat(one[0])] * self.width
        factors = self.staged(k, place).load(staged)
        add_products(tile, map(load, sources), factors, of_pairs=self.of_pairs)

    def panels(self, most_blocks: int) -> "Panels":
        count = -(-self.blocks // max(most_blocks, 1))
        return Panels(self, count, -(-self.blocks // count))

    @property
    def _blocks_a_group(self) -> int:
        return -(-self.targets // self.groups // self.size)


@dataclasses.dataclass(frozen=True)
class Panels:
    """The blocks, in `count` panels of up to so many `blocks`."""

    channels: Channels
    count: int
    blocks: int

    @property
    def size(self) -> int:
        return self.blocks * self.channels.size

    def each_block(self, k: Kernel, panel: Index) -> Iterator[tuple[Index, Index, Block]]:
        """A loop over a panel: each block's place in it, its group, and the block."""
        first = panel * self.blocks if self.count > 1 else 0
        is_even = self.count * self.blocks == self.channels.blocks
        count = self.blocks if is_even else k.minimum(self.blocks, self.channels.blocks - first)
        for place in k.range(count):
            yield place, self.channels.group(first + place), self.channels.block(k, first + place)


def convolved(product: "Product", x: jax.Array, kernel: jax.Array) -> jax.Array:
    """x: (batch, *sources), kernel: (*size, ins / groups, outs) -> (batch, *targets)."""
    boxes = walk.Boxes.of(len(x), product.size, product.box_pixels(len(x)))
    targets = product.channels.targets

    def conv(k: Kernel, x: Array, kernel: Array, y: Array) -> None:
        box, pixels = boxes.box(k, k.task % boxes.count), boxes.most_pixels
        for _, block, pixel, totals in product.task_sums(k, x, kernel, boxes.count, box, pixels):
            block.store(y.at(pixel * targets), totals)
            y.at((pixel + AHEAD) * targets + block.first).prefetch()

    y = jax.ShapeDtypeStruct((len(x), *product.size, targets), np.float32)
    return bridge.launch(conv, product.panels.count * boxes.count, [y], x, kernel)[0]


@dataclasses.dataclass(frozen=True)
class Product:
    """The sums of a convolution or of its transpose."""

    window: Window
    channels: Channels
    is_transposed: bool

    @classmethod
    def of(
        cls, geometry: Geometry, x: jax.Array, kernel: jax.Array, *, transposed: bool
    ) -> tuple["Product", jax.Array, jax.Array]:
        """It comes with x and the kernel as it reads them."""
        depth = x.shape[-1] // geometry.groups
        if of_pairs := uses_pairs(x) and depth > 2 and depth % 2 == 0:
            x, kernel = pairs(x, -1), pairs(kernel, -1 if transposed else -2)
        ins, outs = kernel.shape[-2] * geometry.groups, kernel.shape[-1]
        sources, targets = (outs, ins) if transposed else (ins, outs)
        channels = Channels.of(sources, targets, geometry.groups, of_pairs=of_pairs)
        x, kernel = bridge.widened(x, kernel)
        return cls(geometry.window, channels, transposed), x, kernel

    @property
    def size(self) -> tuple[int, ...]:
        return self.window.input if self.is_transposed else self.window.output

    @property
    def panels(self) -> Panels:
        most = min(PANEL_WEIGHTS // self._block_weights, PANEL_CHANNELS // self.channels.size)
        return self.channels.panels(most)

    def box_pixels(self, batch: int) -> int:
        tasks = bridge.TASKS_A_THREAD * bridge.MOST_THREADS
        shared = batch * math.prod(self.size) * self.panels.count // tasks
        least = LEAST_PRODUCTS // (self.panels.blocks * self._block_weights)
        return min(max(shared, least, 8 * self.channels.rows), BOX_PIXELS)

    def task_sums(
        self, k: Kernel, x: Array, kernel: Array, boxes: int, box: walk.Box, most_pixels: int
    ) -> Iterator[Sum]:
        """The `sums` of a task's box and panel. The tasks go through the `boxes` of each panel."""
        panel = k.task // boxes
        packed = k.scratch(self.panels.blocks * self._block_weights)
        for _ in k.when(k.starts_run(boxes)):
            for place, group, block in self.panels.each_block(k, panel):
                self.pack(k, kernel, group, block, packed.at(place * self._block_weights))
        return self.sums(k, x, packed, box, most_pixels, lambda: self.panels.each_block(k, panel))

    def sums(
        self,
        k: Kernel,
        x: Array,
        packed: Array,
        box: walk.Box,
        most_pixels: int,
        each_block: Callable[[], Iterable[tuple[Index, Index, Block]]],
    ) -> Iterator[Sum]:
        """A loop over a box's pixels, and over the blocks whose weights are `packed`."""
        channels = self.channels
        sources, targets = (k.scratch(most_pixels + channels.rows, np.int64) for _ in range(2))
        for region in walk.regions(k, self.window, box, transposed=self.is_transposed):
            count = Variable(k, 0)
            for source, target in region.pixels():
                sources[count], targets[count] = source * channels.sources, target
                count.set(count + 1)
            last = k.maximum(count - 1, 0)
            for n in range(channels.rows - 1):  # The last tile repeats the last pixel.
                sources[count + n], targets[count + n] = sources[last], targets[last]
            for place, group, block in each_block():
                own, weights = x.at(group * channels.depth), packed.at(place * self._block_weights)
                for first in k.range(0, count, channels.rows):
                    corners = [own.at(sources[first + n]) for n in range(channels.rows)]
                    for n, totals in enumerate(self._tile(k, region, block, corners, weights)):
                        yield place, block, targets[first + n], totals

    def _tile(
        self, k: Kernel, region: walk.Region, block: Block, corners: list[Array], weights: Array
    ) -> list[list[Variable]]:
        channels = self.channels
        tile = [k.zeros(channels.width) for _ in corners]
        # The values under a line of taps are then neighbours, and so are their weights.
        by_lines = channels.depth == channels.sources and self.window.dilation[-1] == 1
        by_lines &= not self.is_transposed
        depth = channels.depth * (region.line_taps if by_lines else 1)
        for distance, tap in region.taps(by_lines=by_lines):
            under = [corner.at(distance * channels.sources) for corner in corners]
            own = weights.at(tap * (channels.depth * channels.size))
            for c in k.range(depth):
                channels.add_products(tile, block, (pixel.at(c) for pixel in under), own, c)
        return tile

    def pack(self, k: Kernel, kernel: Array, group: Index, block: Block, packed: Array) -> None:
        """Copies a block's weights to (taps, depth, the block's channels)."""
        channels, depth = self.channels, self.channels.depth
        if channels.is_depthwise or not self.is_transposed:
            for row in k.range(self.window.cells * depth):
                weights = block.load(kernel.at(row * channels.targets))
                channels.staged(k, row).store(packed, weights)
            return
        ins = channels.targets // channels.groups
        own = kernel.at((block.first - group * ins) * channels.sources + group * depth)
        for tap in k.range(self.window.cells):
            for lane in k.range(block.count):
                weights_in = own.at((tap * ins + lane) * channels.sources)
                column = packed.at(tap * (depth * channels.size) + lane)
                for c in k.range(depth):
                    column[c * channels.size] = weights_in[c]

    @property
    def _block_weights(self) -> int:
        return self.window.cells * self.channels.depth * self.channels.size
