"""Convolution of a few input channels and its weights' gradients, on plain multiply-adds.

So few channels cannot fill a tensor core. Each tap and channel instead adds an outer product, of
some images' values at one position and the tap's weights, in full float32. Everything stays in
registers, and up to 5x5 taps all loads of a channel start before the first product.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from purenet.kernels import mosaic
from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution import gpu_parts
from purenet.kernels.convolution.gpu_parts import Batch, Patches, Result, channel_tile, load_cells
from purenet.kernels.convolution.plan import Plan
from purenet.kernels.mosaic import At, Index, Position, Ref, Refs, Tile

CHANNELS = 32  # The most output channels a block computes.
TAPS = 25  # The most that are taken at once. Of a larger window, one row is.
REGISTERS = 100  # Of a lane's 255: the most for a gradient's sums, and again for its loads.
BLOCKS = 400  # What a gradient aims at. They are light, so three fit a multiprocessor.


def convolve(plan: Plan, source: Arrays, kernel: jax.Array, *fused: jax.Array) -> Arrays:
    [x], window, images = source, plan.geometry.window, plan.tile
    result = Result(plan, fused)
    (height, width), ins = window.size, x.shape[-1]
    batch, patches = Batch(len(x), images), Patches(window.output, result.pool)
    outs = channel_tile(kernel.shape[-1], 8, CHANNELS)
    rows = height if window.cells <= TAPS else 1
    kernel = mosaic.pad_to(kernel, {-1: outs})

    def body(block: Position, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        these, patch, channels = batch.span(block[0]), block[1], mosaic.span(block[2], outs)
        tile = Tile(images, outs)
        put = result.writer(batch, block[0], channels, inputs[2:], outputs)

        def add_taps(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            channel, part = mosaic.unravel(step, (ins, height // rows))
            corner = mosaic.cell_of(window, patches.origin(patch), part * rows * width)
            under = _load_patch(tile, inputs[0], (these, corner, channel), window, patches, rows)
            taps = [(part * rows + row, column) for row in range(rows) for column in range(width)]
            weights = [tile.load_along(1, inputs[1].at[(*tap, channel, channels)]) for tap in taps]
            for pixels, weight in zip(under(), weights, strict=True):
                wide = weight.astype(jnp.float32)
                totals = [total + pixel * wide for total, pixel in zip(totals, pixels, strict=True)]
            return totals

        zeros = [tile.full(0)] * len(patches.offsets)
        values = lax.fori_loop(0, ins * height // rows, add_taps, zeros)
        for ref, value in zip(scratch, values, strict=False):
            mosaic.store(ref, value)
        for position, cells in patches.by_window(patch, scratch or values):
            put(position, cells)

    grid = (batch.tiles, patches.count, kernel.shape[-1] // outs)
    # Only through shared memory can a tile be cut down to its own images.
    scratch = [plgpu.SMEM((images, outs), jnp.float32) for _ in patches.offsets if batch.rest]
    return result.launch("direct_conv", body, grid, [batch.padded(x), kernel], outs, scratch)


def weight_gradients(plan: Plan, x: jax.Array, gradient: Sequence[jax.Array]) -> Arrays:
    geometry, images = plan.geometry, plan.tile
    window, (height, width), ins = geometry.window, geometry.window.size, x.shape[-1]
    batch, patches = Batch(len(x), images), Patches(window.output, geometry.pool)
    count = gradient[0].shape[-1]
    outs = channel_tile(count, 8, CHANNELS)
    gradient = [batch.padded(array, outs) for array in gradient]
    registers = Tile(images, outs).registers
    rows = height if window.cells <= min(TAPS, REGISTERS // registers) else 1
    tiles = (ins, height // rows, gradient[0].shape[-1] // outs)
    terms = (batch.tiles, patches.count)
    _, each = gpu_parts.shares(math.prod(terms), BLOCKS // math.prod(tiles))
    pixels = len({at for tap in _offsets(window, patches, rows) for at in tap})
    loaded = pixels * images // 16 + len(patches.stored(0)) * (registers + 1)
    together = min(each, max(1, REGISTERS // loaded))  # Patches whose loads share one wait.
    steps = pl.cdiv(each, together)
    parts = pl.cdiv(math.prod(terms), steps * together)

    def body(block: Position, inputs: Refs, outputs: Refs, _: Refs) -> None:
        part, channel, first_tap = block[0], block[1], block[2] * rows * width
        tile, channels = Tile(images, outs), mosaic.span(block[3], outs)

        def load(term: Index) -> Callable[[list[jax.Array]], list[jax.Array]]:
            (number, patch), exists = mosaic.locate(term, terms)
            these = batch.span(number)
            corner = mosaic.cell_of(window, patches.origin(patch), first_tap)
            under = _load_patch(tile, inputs[0], (these, corner, channel), window, patches, rows)
            windows = [
                (load_cells(tile, inputs[1:], (these, position, channels)), cells)
                for position, cells in patches.by_window(patch, patches.offsets)
            ]

            def add(totals: list[jax.Array]) -> list[jax.Array]:
                values = [
                    batch.once(number, tile, 0, tile.keep(exists & inside, reaching(cell)))
                    for reaching, cells in windows
                    for cell, (_, inside) in enumerate(cells)
                ]
                for n, value in enumerate(value.astype(jnp.float32) for value in values):
                    products = [*(pixels[n] * value for pixels in under()), value]
                    totals = list(map(jnp.add, totals, products))
                return totals

            return add

        def add_patches(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            for add in [load((part * steps + step) * together + n) for n in range(together)]:
                totals = add(totals)
            return totals

        *sums, bias = lax.fori_loop(0, steps, add_patches, [tile.full(0)] * (rows * width + 1))
        for tap, total in enumerate(sums):
            row = outputs[0].at[part, (first_tap + tap) * ins + channel, channels]
            mosaic.store(row, total.sum(0))

        last_row = outputs[0].at[part, window.cells * ins, channels]
        pl.when(block[1] + block[2] == 0)(lambda: mosaic.store(last_row, bias.sum(0)))

    shape = (parts, window.cells * ins + 1, gradient[0].shape[-1])
    inputs, output = [batch.padded(x), *gradient], jax.ShapeDtypeStruct(shape, jnp.float32)
    name = "direct_conv_weight_gradients"
    [partial] = mosaic.launch(name, body, (parts, *tiles), inputs, [output])
    total = gpu_parts.sum_of_parts(partial)[:, :count]
    return total[:-1].reshape(height, width, ins, count), total[-1]


def _offsets(window: Window, patches: Patches, rows: int) -> list[list[tuple[int, int]]]:
    """For each tap in `rows` rows, how far from its corner each position of a patch meets x."""
    (down, right), (row_gap, column_gap) = window.strides, window.dilation
    return [
        [(r * down + row * row_gap, c * right + column * column_gap) for r, c in patches.offsets]
        for row in range(rows)
        for column in range(window.size[1])
    ]


def _load_patch(
    tile: Tile, x: Ref, at: At, window: Window, patches: Patches, rows: int
) -> Callable[[], list[list[jax.Array]]]:
    """Starts to load one channel at the `_offsets`, each pixel once. The result waits for them."""
    (images, (top, left), channel), taps = at, _offsets(window, patches, rows)
    loaded = {}
    for row, column in sorted({offset for tap in taps for offset in tap}):
        nearest, inside = mosaic.clamp((top + row, left + column), x.shape[1:-1])
        loaded[row, column] = inside, tile.load_along(0, x.at[(images, *nearest, channel)])

    @functools.cache
    def under() -> list[list[jax.Array]]:
        pixels = {
            at: tile.keep(inside, v.astype(jnp.float32)) for at, (inside, v) in loaded.items()
        }
        return [[pixels[offset] for offset in tap] for tap in taps]

    return under
