"""Winograd's method F(4x4, 3x3) for padded 3x3 convolutions: 36 products where 144 were needed.

A tile of 6x6 inputs and the kernel are each turned into their values at 36 points. At each point
the channels are summed as in a matrix product, and the 36 sums are turned into 4x4 outputs. A task
keeps all of that in scratch memory.

The method mixes a tile's values, so an output's rounding follows the largest value of its tile,
not of its window. So a box of tiles is computed directly if, in one of its tiles, the largest
magnitude is huge or NaN, or is far above that of some window. So is every box if a weight is 0, as
under a mask. The shapes alone decide the boxes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from purenet.kernels._window import Window
from purenet.kernels.convolution.native import weights
from purenet.kernels.convolution.native.product import Channels, Panels, Product
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.native import bridge, walk
from purenet.kernels.native.loops import Array, Index, Kernel, Value, Variable
from purenet.kernels.native.matrices import odd_lines

BOX_TILES = 48
LEAST_CHANNELS = 16
MOST_OCTAVES = 4  # By which a tile's largest magnitude may exceed that of one of its windows.
_OCTAVE, _MAGNITUDE = 0x00800000, 0x7FFFFFFF  # In the bits of a float32.
_HUGE = int(np.float32(1e30).view(np.int32))  # From here on, a transform might overflow.


def _powers(count: int) -> np.ndarray:
    """Of five points that keep the rounding small, and of infinity."""
    points = 0, 2 / 3, -2 / 3, 3 / 2, -3 / 2
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


# The two points of a pair share their even and their odd terms. So each transform along an axis is
# a sparse matrix, and then a sum and a difference for each pair.
_PAIRS = np.eye(6)
_PAIRS[1:3, 1:3] = _PAIRS[3:5, 3:5] = [[1, 1], [1, -1]]
_INTERPOLATION = np.linalg.inv(_powers(6)).T
_SCALES = np.diag(_INTERPOLATION[range(6), [4, 4, 4, 4, 4, 5]])  # The kernel's side takes these.
_OF_INPUT, _OF_KERNEL, _OF_OUTPUT = (
    (np.linalg.solve(_PAIRS, matrix), _PAIRS)
    for matrix in (np.linalg.solve(_SCALES, _INTERPOLATION), _SCALES @ _powers(3), _powers(4))
)
_TO_KERNEL, _TO_OUTPUT = ((second.T, first.T) for first, second in (_OF_KERNEL, _OF_OUTPUT))


def suits(geometry: Geometry, batch: int, sources: int, targets: int) -> bool:
    """Whether it is clearly cheaper. Other padding may be there to keep later pixels out."""
    window = geometry.window
    padded_3x3 = Window(window.input, (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    if window != padded_3x3 or geometry.groups > 1 or min(sources, targets) < LEAST_CHANNELS:
        return False
    boxes = _Tiles.of(window, batch, sources).boxes
    transforms = 8 / boxes.most_pixels + 12 / targets + 8 / sources
    direct = math.prod(3 * size - 2 for size in window.input)
    return 36 * math.prod(boxes.size) * (1 + transforms) < 0.8 * direct


def convolved(product: Product, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if product.is_transposed:  # Then it is a plain convolution, and often one that is compiled.
        product, kernel = dataclasses.replace(product, is_transposed=False), kernel[::-1, ::-1].mT
    channels, tiles = product.channels, _Tiles.of(product.window, len(x), x.shape[-1])
    panels, depth = _panels(channels, tiles.boxes.count), channels.depth

    def winograd(k: Kernel, x: Array, kernel: Array, has_zero: Array, y: Array) -> None:
        panel, box = k.task % panels.count, tiles.boxes.box(k, k.task // panels.count)
        is_direct = (has_zero[0] > 0) | tiles.is_uneven(k, x, box)
        inputs, packed = tiles.planes(k, channels), k.scratch(9 * depth * channels.size)
        factors, sums = (_Planes.of(k, n, channels.size) for n in (depth, inputs.rows))
        for _ in k.when(~is_direct):
            tiles.transform(k, x, box, inputs)
        for _, _, block in panels.each_block(k, panel):
            product.pack(k, kernel, 0, block, packed)
            for _ in k.when(is_direct):
                how = tiles.pixel_box(k, box), tiles.most_pixels, lambda b=block: [(0, 0, b)]
                for _, _, pixel, totals in product.sums(k, x, packed, *how):
                    block.store(y.at(pixel * channels.targets), totals)
            for _ in k.when(~is_direct):
                for at in k.range(0, depth * channels.size, k.lanes):
                    taps = [packed.load(tap * depth * channels.size + at) for tap in range(9)]
                    factors.store(at, _transformed(_OF_KERNEL, taps))
                count = tiles.count(box)
                _multiply(k, channels, inputs, factors, sums, count, depth, by_columns=False)
                for row, outputs, _ in tiles.each(k, box, y, channels.targets, margin=0):
                    for offset, vector in block.each_vector():
                        results = _transformed(_TO_OUTPUT, sums.load(row * channels.size + offset))
                        for output, result in zip(outputs, results, strict=True):
                            vector.store(output, [result])

    has_zero = (kernel == 0).any().astype(np.int32)
    y = jax.ShapeDtypeStruct((*x.shape[:-1], channels.targets), np.float32)
    return bridge.launch(winograd, tiles.boxes.count * panels.count, [y], x, kernel, has_zero)[0]


def kernel_gradient(window: Window, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """The transpose of `convolved`, with the tiles summed at each point."""
    ins, outs = x.shape[-1], gradient.shape[-1]
    channels, tiles = Channels.of(ins, outs, 1), _Tiles.of(window, len(x), ins)
    parts = weights.Parts.of(tiles.boxes, 9 * ins * outs)
    panels = _panels(channels, parts.count)

    def winograd_kernel_gradient(k: Kernel, x: Array, gradient: Array, results: Array) -> None:
        part, panel = k.task // panels.count, k.task % panels.count
        own, inputs = results.at(part * (9 * ins * outs)), tiles.planes(k, channels)
        factors, sums = (_Planes.of(k, n, channels.size) for n in (inputs.rows, inputs.stride))
        for box, is_first in parts.each_box(k, part):
            of_gradient = dataclasses.replace(tiles, channels=outs)
            is_direct = tiles.is_uneven(k, x, box) | of_gradient.is_uneven(k, gradient, box)
            for _ in k.when(~is_direct):
                tiles.transform(k, x, box, inputs)
            for _, _, block in panels.each_block(k, panel):
                for _ in k.when(is_direct):
                    pixels = tiles.pixel_box(k, box)
                    how = channels, pixels, tiles.most_pixels, block, [gradient]
                    staged = weights.stage(k, Geometry(window), *how)
                    found = weights.box_sums(k, window, channels, pixels, block, x, staged)
                    for row, totals in found:
                        block.add_to(own.at(row * outs), totals, is_first)
                for _ in k.when(~is_direct):
                    for row, outputs, _ in tiles.each(k, box, gradient, outs, margin=0):
                        for offset, vector in block.each_vector():
                            values = [vector.load(pixel)[0] for pixel in outputs]
                            factors.store(
                                row * channels.size + offset, _transformed(_OF_OUTPUT, values)
                            )
                    count = tiles.count(box)
                    _multiply(k, channels, inputs, factors, sums, ins, count, by_columns=True)
                    for c in k.range(ins):
                        for offset, vector in block.each_vector():
                            taps = _transformed(_TO_KERNEL, sums.load(c * channels.size + offset))
                            for tap, total in enumerate(taps):
                                so_far = own.at((tap * ins + c) * outs)
                                vector.add_to(so_far, [total], is_first)

    tasks, shape = parts.count * panels.count, (parts.count, 3, 3, ins, outs)
    return bridge.summed(winograd_kernel_gradient, tasks, shape, x, gradient)


def _panels(channels: Channels, shares: int) -> Panels:
    """Each panel transforms the inputs again, so there are only as many as the threads need."""
    return channels.panels(-(-channels.blocks // -(-2 * bridge.MOST_THREADS // shares)))


@dataclasses.dataclass(frozen=True)
class _Planes:
    """Scratch memory with a matrix for each of the 36 points."""

    memory: Array
    rows: int
    stride: int
    size: int

    @classmethod
    def of(cls, k: Kernel, rows: int, stride: int) -> "_Planes":
        size = odd_lines(rows * stride)
        return cls(k.scratch(36 * size), rows, stride, size)

    def load(self, at: Index) -> list[Value]:
        return [self.memory.at(at).load(point * self.size) for point in range(36)]

    def store(self, at: Index, values: Sequence[Value]) -> None:
        for point, value in enumerate(values):
            self.memory.at(at).store(point * self.size, value)


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The batch as tiles of 4x4 outputs. Its `boxes` count tiles where others count pixels."""

    size: tuple[int, ...]
    channels: int
    boxes: walk.Boxes

    @classmethod
    def of(cls, window: Window, batch: int, channels: int) -> "_Tiles":
        grid = tuple(-(-size // 4) for size in window.input)
        return cls(window.input, channels, walk.Boxes.of(batch, grid, BOX_TILES))

    @property
    def most_pixels(self) -> int:
        return 16 * self.boxes.most_pixels

    def count(self, box: walk.Box) -> Index:
        first, end = box.pixels(self.boxes.size)
        return end - first

    def pixel_box(self, k: Kernel, box: walk.Box, margin: int = 0) -> walk.Box:
        first, end = (4 * row for row in box.rows)
        rows = k.maximum(first - margin, 0), k.minimum(end + margin, self.size[0])
        return box._replace(rows=rows)

    def planes(self, k: Kernel, channels: Channels) -> _Planes:
        """A row for each tile. Both sides have room for the spare rows of a register tile."""
        stride = odd_lines(self.channels + channels.rows)
        return _Planes.of(k, self.boxes.most_pixels + channels.rows, stride)

    def each(
        self, k: Kernel, box: walk.Box, array: Array, channels: int, *, margin: int
    ) -> Iterator[tuple[Index, list[Array], list[Value]]]:
        """A loop over the tiles: the number in the box, the pixels, and which are inside the image.

        For a pixel outside it gives a spare one, which holds zeros unless it is written.
        """
        (high, wide), (rows, columns) = self.size, self.boxes.size
        spare, steps = k.scratch(channels, array.dtype), range(-margin, 4 + margin)
        for c in k.range(channels):
            spare[c] = 0
        first, end = box.pixels(self.boxes.size)
        for tile in map(k.fixed, k.range(first, end)):
            top, left = tile // columns % rows * 4, tile % columns * 4
            down = [(top + i >= 0) & (top + i < high) for i in steps]
            across = [(left + j >= 0) & (left + j < wide) for j in steps]
            inside = [i & j for i in down for j in across]
            corner = array.at(((tile // (rows * columns) * high + top) * wide + left) * channels)
            pixels = (corner.at((i * wide + j) * channels) for i in steps for j in steps)
            yield tile - first, [spare.unless(*p) for p in zip(inside, pixels, strict=True)], inside

    def transform(self, k: Kernel, x: Array, box: walk.Box, planes: _Planes) -> None:
        for row, pixels, _ in self.each(k, box, x, self.channels, margin=1):
            for vector in k.blocks(self.channels, 1):
                values = _transformed(_OF_INPUT, [vector.load(pixel)[0] for pixel in pixels])
                planes.store(row * planes.stride + vector.first, values)

    def is_uneven(self, k: Kernel, x: Array, box: walk.Box) -> Value:
        """Magnitudes are compared by their bits, among which NaN is the largest."""
        first, end = self.pixel_box(k, box, margin=1).pixels(self.size)
        largest = k.scratch(self.most_pixels + 2 * self.size[1], np.int32).at(0 - first)
        for pixel in k.range(first, end):
            most = Variable(k, k.splat(0))
            for vector in k.blocks(self.channels, 1):
                [value] = vector.load(x.at(pixel * self.channels))
                most.set(k.maximum(most, k.as_integers(value) & _MAGNITUDE))
            largest[pixel] = k.largest_lane(most)
        excess, greatest = Variable(k, 0), functools.partial(functools.reduce, k.maximum)
        for _, pixels, inside in self.each(k, box, largest, 1, margin=1):
            cells = [pixel[0] for pixel in pixels]
            lines = [greatest(cells[6 * i + j : 6 * i + j + 3]) for i in range(6) for j in range(4)]
            windows = [greatest(lines[n : n + 9 : 4]) for n in range(16)]
            most = greatest(windows)
            have_outputs = [inside[6 * i + j] for i in range(1, 5) for j in range(1, 5)]
            real = (k.where(*pair, most) for pair in zip(have_outputs, windows, strict=True))
            least = functools.reduce(k.minimum, real)
            excess.set(k.maximum(excess, k.where(most >= _HUGE, _MAGNITUDE, most - least)))
        return excess > MOST_OCTAVES * _OCTAVE


def _multiply(
    k: Kernel,
    channels: Channels,
    inputs: _Planes,
    factors: _Planes,
    sums: _Planes,
    rows: Index,
    depth: Index,
    *,
    by_columns: bool,
) -> None:
    """At each point, `sums = inputs @ factors`; with `by_columns`, `inputs.T @ factors`."""
    row_step, depth_step = (1, inputs.stride) if by_columns else (inputs.stride, 1)
    for point in k.range(36):
        left, right, result = (p.memory.at(point * p.size) for p in (inputs, factors, sums))
        for first in k.range(0, rows, channels.rows):
            tile = [k.zeros(channels.width) for _ in range(channels.rows)]
            for d in k.range(depth):
                column = left.at(first * row_step + d * depth_step)
                values = (column.at(n * row_step) for n in range(channels.rows))
                channels.add_products(tile, channels.staged(k, 0), values, right, d)
            for n, totals in enumerate(tile):
                channels.staged(k, first + n).store(result, totals)


def _transformed(matrices: Sequence[np.ndarray], values: Sequence[Value]) -> list[Value]:
    """Applies the matrices in turn, along both axes of a square of values."""
    for _ in range(2):
        count = len(values) // matrices[0].shape[1]
        columns = [values[n::count] for n in range(count)]
        for matrix in matrices:
            columns = [[_weighted(row, column) for row in matrix] for column in columns]
        values = list(itertools.chain(*columns))
    return list(values)


def _weighted(factors: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [
        (float(np.float32(f)), v) for f, v in zip(factors, values, strict=True) if abs(f) > 1e-9
    ]
    (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = total.plus_product(value, total.k.splat(factor))
    return total
