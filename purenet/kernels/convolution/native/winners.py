"""The CPU's kernels for the gradients of a convolution behind a max pool.

Of a pool's window only the winner has a gradient, and none has where the ReLU or the dropout turned
it off. So these kernels visit the winners alone, for a quarter of the products or less. Each
channel has its own winner, so vectors run along the input instead: over a line of the window, whose
taps and channels are neighbours in the padded input. That exists only in scratch memory.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from purenet.kernels._window import Window
from purenet.kernels.convolution.native.weights import Parts
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.native import bridge, walk
from purenet.kernels.native.loops import Array, Kernel, Value, Variable

LEAST_CELLS = 4
LEAST_LINE = 16  # Finding a winner costs more than the products of a shorter line.
BOX_VALUES = 2**13  # Of the input, which stay in a core's first cache.
FLAGS = 64  # The channels whose winners are compared at once.


def suits(geometry: Geometry, ins: int) -> bool:
    window, pool = geometry.window, geometry.pool
    return (
        pool is not None
        and LEAST_CELLS <= pool.cells <= np.iinfo(np.int8).max
        and math.prod(pool.strides) >= LEAST_CELLS
        and geometry.groups == window.dilation[-1] == 1
        and window.size[-1] * ins >= LEAST_LINE
    )


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Offsets of floats in one padded image of the input."""

    window: Window
    pool: Window
    ins: int

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """It has room for the cells in the pool's padding too, so no winner leads out of it."""
        extra = np.multiply(self.pool.padding, np.reshape(self.window.strides, (-1, 1)))
        return tuple((low, high) for low, high in (self.window.padding + extra).tolist())

    @property
    def padded(self) -> list[int]:
        return np.add(self.window.input, np.sum(self.padding, 1)).tolist()

    @property
    def image(self) -> int:
        return math.prod(self.padded) * self.ins

    @property
    def line(self) -> int:
        return self.window.size[-1] * self.ins

    @property
    def lines(self) -> np.ndarray:
        """Of each line of the window, from its corner."""
        return self._grid((*self.window.size[:-1], 1), self.window.dilation)

    @property
    def cells(self) -> np.ndarray:
        """Of the window of each of a pool's cells, from the first one's."""
        return self._grid(self.pool.size, np.multiply(self.pool.dilation, self.window.strides))

    def corner(self, pixel: walk.Index) -> walk.Index:
        """Of the window of a pooled pixel's first cell. The pixel is numbered through the batch."""
        offset: walk.Index = 0
        for axis in reversed(range(self.pool.rank)):
            size, step = self.pool.output[axis], self._steps[axis] * self.window.strides[axis]
            offset += pixel % size * (self.pool.strides[axis] * step)
            pixel //= size
        return offset + pixel * self.image

    def padded_rows(self, rows: walk.Index) -> walk.Index:
        """How many of them so many rows of the pool's outputs read."""
        outputs = (rows - 1) * self.pool.strides[0] + self.pool.reach[0]
        return (outputs - 1) * self.window.strides[0] + self.window.reach[0]

    def copy(self, k: Kernel, box: walk.Box, source: Array, target: Array, *, crops: bool) -> None:
        """Fills a box of the target with the source, which it pads with zeros or crops."""
        ones = (1,) * self.window.rank
        padding = Window(self.window.input, ones, ones, self.padding, ones)
        for region in walk.regions(k, padding, box, transposed=crops):
            for read, written in region.pixels():
                for block in k.blocks(self.ins, k.processor.width(self.ins, 4)):
                    values = k.zeros(block.width)
                    for _ in region.taps():
                        loaded = block.load(source.at(read * self.ins))
                        for value, own in zip(values, loaded, strict=True):
                            value.set(own)
                    block.store(target.at(written * self.ins), values)

    def width(self, k: Kernel) -> int:
        return k.processor.width(self.line, k.processor.registers - 4)

    @property
    def _steps(self) -> list[int]:
        return [math.prod(self.padded[axis + 1 :]) * self.ins for axis in range(self.pool.rank)]

    def _grid(self, size: tuple[int, ...], gaps: ArrayLike) -> np.ndarray:
        return np.indices(size).reshape(len(size), -1).T @ np.multiply(gaps, self._steps)


def kernel_gradient(
    geometry: Geometry, x: jax.Array, gradient: jax.Array, winners: jax.Array
) -> jax.Array:
    window, pool, ins, outs = geometry.window, geometry.pool, x.shape[-1], gradient.shape[-1]
    assert pool is not None
    layout, weights = _Layout(window, pool, ins), window.cells * ins
    pixels = max(BOX_VALUES // (ins * math.prod(pool.strides)), 48)
    parts = Parts.of(walk.Boxes.of(len(x), pool.output, pixels), weights * outs)
    rows = layout.padded[0] * (parts.boxes.images - 1) + layout.padded_rows(parts.boxes.rows)
    shares = -(-outs // FLAGS) if parts.count < 8 else 1

    def pooled_kernel_gradient(
        k: Kernel, unpadded: Array, gradient: Array, winners: Array, sums: Array
    ) -> None:
        part, share = k.task // shares, k.task % shares
        corners, places = (k.scratch(parts.boxes.most_pixels, np.int64) for _ in range(2))
        values = k.scratch(parts.boxes.most_pixels)
        any_winner = np.pad(layout.cells, (128, 128 - pool.cells))  # For each value of a byte.
        cells, lines = k.table(any_winner).at(128), k.table(layout.lines)
        for box, is_first in parts.each_box(k, part):
            top = box.rows[0] * (pool.strides[0] * window.strides[0])
            band = box._replace(rows=(top, top + layout.padded_rows(box.rows[1] - box.rows[0])))
            x = k.scratch(rows * layout.image // layout.padded[0])
            x = x.at(band.pixels(layout.padded)[0] * -ins)
            layout.copy(k, band, unpadded, x, crops=False)
            first, end = box.pixels(pool.output)
            for pixel in k.range(first, end):
                corners[pixel - first] = layout.corner(pixel)
            for channel in k.range(share * outs // shares, (share + 1) * outs // shares):
                count, own = Variable(k, 0), first * outs + channel
                for n in k.range(end - first):  # A branch here would be taken at random.
                    winner = winners[own + n * outs]
                    places[count] = corners[n] + cells[winner]
                    values[count] = gradient[own + n * outs]
                    count.set(count + k.where(winner >= 0, 1, 0))
                for line in k.range(len(layout.lines)):
                    row = sums.at((part * outs + channel) * weights + line * layout.line)
                    for block in k.blocks(layout.line, layout.width(k)):
                        totals = k.zeros(block.width)
                        for n in k.range(count):
                            value, under = k.splat(values[n]), x.at(lines[line]).at(places[n])
                            for total, factor in zip(totals, block.load(under), strict=True):
                                total.add_product(value, factor)
                        block.add_to(row, totals, is_first)

    tasks, shape = parts.count * shares, (parts.count, outs, *window.size, ins)
    sums = bridge.summed(pooled_kernel_gradient, tasks, shape, x, gradient, winners)
    return jnp.moveaxis(sums, 0, -1)


def input_gradient(
    geometry: Geometry, kernel: jax.Array, gradient: jax.Array, winners: jax.Array
) -> jax.Array:
    window, pool, (ins, outs) = geometry.window, geometry.pool, kernel.shape[-2:]
    assert pool is not None
    layout, pixels = _Layout(window, pool, ins), math.prod(pool.output)

    def pooled_input_gradient(
        k: Kernel, weights: Array, gradient: Array, winners: Array, result: Array
    ) -> None:
        x = k.scratch(layout.image).at(k.task * -layout.image)
        for block in k.blocks(layout.image, 1):
            block.store(x.at(k.task * layout.image), [k.splat(0.0)])
        cells, lines = k.table(layout.cells), k.table(layout.lines)
        for line in k.range(len(layout.lines)):
            for pixel in k.range(k.task * pixels, (k.task + 1) * pixels):
                corner = x.at(layout.corner(pixel) + lines[line])
                for first in k.range(0, outs, FLAGS):
                    exist = k.first_lanes(outs - first, FLAGS) if outs % FLAGS else None
                    cell_of = winners.load(pixel * outs + first, exist, FLAGS)
                    values = gradient.at(pixel * outs + first)
                    rows = weights.at((line * outs + first) * layout.line)
                    for cell in k.range(pool.cells):
                        flags = cell_of.equals(k.splat(cell, FLAGS, bits=8))
                        flags = flags if exist is None else flags & exist
                        for _ in k.when(k.any(flags)):
                            _add_rows(k, layout, flags, values, rows, corner.at(cells[cell]))
        image = walk.Box((k.task, k.task + 1), (0, window.input[0]))
        layout.copy(k, image, x, result, crops=True)

    by_lines = jnp.swapaxes(kernel.reshape(-1, layout.line, outs), 1, 2)
    x = jax.ShapeDtypeStruct((len(gradient), *window.input, ins), np.float32)
    return bridge.launch(pooled_input_gradient, len(gradient), [x], by_lines, gradient, winners)[0]


def _add_rows(
    k: Kernel, layout: _Layout, flags: Value, values: Array, rows: Array, line: Array
) -> None:
    """Adds the flagged channels' rows of weights, each times its value, to a line of the input."""
    for block in k.blocks(layout.line, layout.width(k)):
        totals = [Variable(k, before) for before in block.load(line)]
        for channel in k.set_bits(flags):
            value, factors = k.splat(values[channel]), block.load(rows.at(channel * layout.line))
            for total, factor in zip(totals, factors, strict=True):
                total.add_product(value, factor)
        block.store(line, totals)
