"""The CPU's kernel for the gradient of a convolution's weights.

A tile of sums stays in registers: for one tap, some input channels by one block of output channels.
It gains a product for each pixel of a box, and is then added to the gradient. The boxes are shared
among a few parts, each with a gradient of its own, and those are added up in order. The shapes
alone decide the boxes and the parts, and with them the order of every sum.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from purenet.kernels._window import Window
from purenet.kernels.convolution.native.product import Channels
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.native import bridge, walk
from purenet.kernels.native.loops import Array, Block, Index, Kernel, Value, Variable
from purenet.kernels.pooling import native as pooling

BOX_PIXELS = 256  # A block of their gradients stays in a core's first cache.
MOST_PARTS = 16
PART_WEIGHTS = 2**19  # In all parts together. A larger kernel has enough blocks for all threads.
PANEL_CHANNELS = 64


@dataclasses.dataclass(frozen=True)
class Parts:
    """The boxes of a batch, shared among `count` parts."""

    boxes: walk.Boxes
    count: int

    @classmethod
    def of(cls, boxes: walk.Boxes, weights: int) -> "Parts":
        return cls(boxes, max(min(boxes.count, MOST_PARTS, PART_WEIGHTS // weights), 1))

    def each_box(self, k: Kernel, part: Value) -> Iterator[tuple[walk.Box, Value]]:
        """A loop over a part's boxes, each with whether it is the first."""
        first, end = (n * self.boxes.count // self.count for n in (part, part + 1))
        for number in k.range(first, end):
            yield self.boxes.box(k, number), first.equals(number)


def kernel_gradient(
    geometry: Geometry, x: jax.Array, *gradient: jax.Array, of_pairs: bool = False
) -> jax.Array:
    """`gradient` is the output's, or behind a pool the pooled one and the winners."""
    window, outs = geometry.window, gradient[0].shape[-1]
    depth = x.shape[-1] // geometry.groups
    # A tile of so few channels would load a vector for each product, so its rows are taps too.
    by_taps = depth <= 2 and window.cells >= (9 if geometry.groups == 1 else 25)
    rows = walk.evened(window.cells * depth, 7) if by_taps else depth
    channels = Channels.of(x.shape[-1], outs, geometry.groups, most_rows=rows, of_pairs=of_pairs)
    if by_taps:
        x = jax.lax.pad(
            x, np.float32(0), [(*pair, 0) for pair in ((0, 0), *window.padding, (0, 0))]
        )
    sums_of = _sums_by_taps if by_taps else box_sums
    shape = (*window.size, channels.depth, outs)
    parts = Parts.of(walk.Boxes.of(len(x), window.output, BOX_PIXELS), math.prod(shape))
    shared = parts.count * channels.blocks // (4 * bridge.MOST_THREADS)
    panels = channels.panels(min(PANEL_CHANNELS // channels.size, shared))

    def conv_kernel_gradient(k: Kernel, x: Array, *rest: Array) -> None:
        part, panel = k.task // panels.count, k.task % panels.count
        sums = rest[-1].at(part * math.prod(shape))
        for box, is_first in parts.each_box(k, part):
            for _, group, block in panels.each_block(k, panel):
                staged = stage(
                    k, geometry, channels, box, parts.boxes.most_pixels, block, rest[:-1]
                )
                own = x.at(group * channels.depth)
                for row, totals in sums_of(k, window, channels, box, block, own, staged):
                    block.add_to(sums.at(row * outs), totals, is_first)

    tasks = parts.count * panels.count
    return bridge.summed(conv_kernel_gradient, tasks, (parts.count, *shape), x, *gradient)


def bias_gradient(gradient: jax.Array, winners: jax.Array) -> jax.Array:
    """Each channel's sum over the pixels that have a winner."""
    size, outs = gradient.shape[1:-1], gradient.shape[-1]
    parts = Parts.of(walk.Boxes.of(len(gradient), size, BOX_PIXELS), outs)

    def conv_bias_gradient(k: Kernel, gradient: Array, winners: Array, sums: Array) -> None:
        for box, is_first in parts.each_box(k, k.task):
            for block in k.blocks(outs, k.processor.width(outs, 8)):
                totals = k.zeros(block.width)
                for pixel in k.range(*box.pixels(size)):
                    loaded = (block.load(array.at(pixel * outs)) for array in (gradient, winners))
                    for total, value, winner in zip(totals, *loaded, strict=True):
                        total.set(total + k.where(winner >= 0, value, 0.0))
                block.add_to(sums.at(k.task * outs), totals, is_first)

    operands = gradient.astype(np.float32), winners
    return bridge.summed(conv_bias_gradient, parts.count, (parts.count, outs), *operands)


def stage(
    k: Kernel,
    geometry: Geometry,
    channels: Channels,
    box: walk.Box,
    most_pixels: int,
    block: Block,
    gradient: Sequence[Array],
) -> Array:
    """A block of the box's gradient, copied side by side. It undoes the pool on the way."""
    (first, end), outs = box.pixels(geometry.window.output), channels.targets
    staged = k.scratch(most_pixels * channels.size).at(first * -channels.size)
    if geometry.pool is None:
        for pixel in k.range(first, end):
            channels.staged(k, pixel).store(staged, block.load(gradient[0].at(pixel * outs)))
        return staged
    for region in walk.regions(k, geometry.pool, box, transposed=True):
        for source, target in region.pixels():
            values, winners = (array.at(source * outs) for array in gradient)
            [unpooled] = pooling.won_values(k, region, block, outs, values, winners)
            channels.staged(k, target).store(staged, unpooled)
    return staged


def box_sums(
    k: Kernel,
    window: Window,
    channels: Channels,
    box: walk.Box,
    block: Block,
    x: Array,
    staged: Array,
) -> Iterator[tuple[Index, list[Variable]]]:
    """A loop over the kernel's taps and input channels: the row's number, and its sums."""
    for first, rows in _row_tiles(k, channels.depth, channels.rows):
        for tap in walk.taps(k, window, box):
            tile = [k.zeros(channels.width) for _ in range(rows)]
            for source, target in tap.pixels():
                pixel = x.at(source * channels.sources + first)
                channels.add_products(tile, block, map(pixel.at, range(rows)), staged, target)
            for n, totals in enumerate(tile):
                yield tap.number * channels.depth + first + n, totals


def _sums_by_taps(
    k: Kernel,
    window: Window,
    channels: Channels,
    box: walk.Box,
    block: Block,
    x: Array,
    staged: Array,
) -> Iterator[tuple[Index, list[Variable]]]:
    """As `box_sums`, for an x that is padded. So all taps have the same pixels."""
    padded = dataclasses.replace(window, input=window.padded, padding=((0, 0),) * window.rank)
    places = np.indices(window.size).reshape(window.rank, -1) * np.array(window.dilation)[:, None]
    distances = np.ravel_multi_index(places, window.padded)[:, None] * channels.sources
    offsets = k.table((distances + np.arange(channels.depth)).ravel())
    for first, rows in _row_tiles(k, window.cells * channels.depth, channels.rows):
        corners = [x.at(offsets[first + n]) for n in range(rows)]
        tile = [k.zeros(channels.width) for _ in corners]
        for region in walk.regions(k, padded, box):
            for source, target in region.pixels():
                under = (corner.at(source * channels.sources) for corner in corners)
                channels.add_products(tile, block, under, staged, target)
        yield from ((first + n, totals) for n, totals in enumerate(tile))


def _row_tiles(k: Kernel, depth: int, rows: int) -> Iterator[tuple[Index, int]]:
    """A loop over the whole tiles of input channels, and then the rest: the first, and how many."""
    whole = depth - depth % rows
    for first in k.range(0, whole, rows):
        yield first, rows
    if whole < depth:
        yield whole, depth - whole
