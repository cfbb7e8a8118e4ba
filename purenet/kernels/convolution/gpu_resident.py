"""Convolution and its gradients on Hopper's tensor cores, from a band that is loaded once.

A block starts all loads of the band that two rows of the result need, stores it in shared memory,
waits once, and issues all its products. The band lies there with the images of each position side
by side, so what a tap meets is an aligned slice of it. If shared memory cannot hold the band and
all the weights, several blocks load that band, and each computes some of the channels.

A pooled gradient is routed to its winners on the way in. Pallas's own barriers are off: `sync` is
all that orders the warpgroups.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from purenet.kernels import mosaic
from purenet.kernels._op import Arrays
from purenet.kernels._settings import Card
from purenet.kernels._window import Window
from purenet.kernels.convolution import gpu_parts
from purenet.kernels.convolution.gpu_parts import Batch, Result, channel_tile, load_cells, shares
from purenet.kernels.convolution.plan import GROUPS, IMAGES, PAIRS, Plan, band_within, even_strip
from purenet.kernels.mosaic import ROWS, At, Index, Position, Ref, Refs, Tile

BLOCKS = 132  # What a gradient of the weights aims at: an H100 runs so many at once.
COLUMNS = 96  # The most in the product that makes it, whose sums stay in registers.
LANE_REGISTERS = 512  # What the lanes of one number in all warpgroups share.
SPARE_REGISTERS = 44  # What a lane needs for addresses and masks.

# A load under way: the registers that it holds, and what stores it in shared memory.
Load = tuple[int, Callable[[], None]]


def convolve(plan: Plan, source: Arrays, kernel: jax.Array, *fused: jax.Array) -> Arrays:
    """Slides the kernel over `source`, from `before` its corner. For a gradient it is turned.

    The band is [row][parity of the column][pair][image][channel]. So each warpgroup's product has
    one cell of 8 neighbouring 2x2 windows, and a pool is the maximum of the four products.
    """
    card, window, turned = plan.card, plan.geometry.window, plan.makes_x
    (height, width), result = window.size, Result(plan, fused)
    before = [low for low, _ in window.padding]
    if turned:
        before = [size - 1 - low for size, low in zip(window.size, before, strict=True)]
    sizes = result.unpooled[1], source[0].shape[-1], result.shape[-1]
    band = band_within(card.shared_memory, plan.dtype, window.size, *sizes)
    batch = Batch(plan.batch, IMAGES)
    side, pooled = _pool_side(plan.geometry.pool) if turned else 1, _pool_side(result.pool) > 1
    kernel = mosaic.pad_to(kernel.reshape(-1, *kernel.shape[-2:]), {1: 8, 2: 8})
    channels = kernel.shape[1 if turned else 2]

    def body(block: Position, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        pixels, weights, products, barrier = scratch
        sources, last = inputs[1 : 1 + len(source)], inputs[1 + len(source) :]
        group, these = lax.axis_index("group"), batch.span(block[0])
        top, first_pair, first_out = 2 * block[1], block[2] * band.pairs, block[3] * band.outs

        def at(row: Index, column: Index) -> Index:
            pair, parity = mosaic.divide(column, 2)
            return ((2 * row + parity) * band.pitch + pair) * IMAGES

        def row_of_pixels(row: Index) -> Iterator[Load]:
            wanted, tile = top + row - before[0], Tile(IMAGES, band.depth)
            stored, lower = (wanted >> 1, wanted & 1) if side > 1 else (wanted, 0)
            columns = range(2 * band.pitch)
            for offset, alike in itertools.groupby(columns, lambda c: (c - before[1]) // side):
                position = stored, first_pair * (2 // side) + offset
                places = [
                    (2 * lower + (c - before[1]) % side, pixels.at[pl.ds(at(row, c), IMAGES)])
                    for c in alike
                ]
                yield _load(card, tile, sources, (these, position, slice(None)), places)

        def share_of_weights() -> Iterator[Load]:
            tile, eighths = Tile(8, band.depth, transposed=not turned), band.outs // 8
            for first in range(0, weights.shape[0] // 8, GROUPS):
                piece = jnp.minimum(first + group, len(kernel) * eighths - 1)
                tap, eighth = mosaic.divide(piece, eighths)
                outs = pl.ds(first_out + 8 * eighth, 8)
                place = weights.at[mosaic.span(first + group, 8)]
                index = (len(kernel) - 1 - tap, outs) if turned else (tap, slice(None), outs)
                value = tile.load(inputs[0].at[index])
                yield tile.registers, functools.partial(_put_away, card, place, value)

        _stage(itertools.chain(share_of_weights(), row_of_pixels(group)), GROUPS)
        if height >= GROUPS:
            pl.when(group + GROUPS <= height)(lambda: _stage(row_of_pixels(group + GROUPS), GROUPS))
        plgpu.commit_smem()
        puts = {
            start: result.writer(batch, block[0], pl.ds(first_out + start, band.run), last, outputs)
            for start in range(0, band.outs, band.run)
        }
        mosaic.sync(barrier)
        lower, right = mosaic.divide(group, 2)

        def multiply(total: Ref) -> jax.Array:
            for tap, (row, column) in enumerate(itertools.product(range(height), range(width))):
                under = pixels.at[pl.ds(at(lower + row, right + column), ROWS)]
                mosaic.add_product(card, total, under, weights.at[mosaic.span(tap, band.outs)])
            return total[...]

        def cell(number: Index, pair: Index) -> tuple[Ref, bool]:
            return products.at[mosaic.span(number * PAIRS + pair, IMAGES), : band.run], True

        total = pl.run_scoped(multiply, plgpu.ACC((ROWS, band.outs), jnp.float32))
        for start, put in puts.items():
            if start:
                mosaic.sync(barrier)
            own_rows = products.at[mosaic.span(group, ROWS), : band.run]
            mosaic.store(own_rows, total[:, start : start + band.run])
            mosaic.sync(barrier)
            if pooled:
                for own in (group + first for first in range(0, band.pairs, GROUPS)):
                    column = jnp.where(own < band.pairs, first_pair + own, -1)
                    put((block[1], column), [cell(number, own) for number in range(GROUPS)])
            else:
                for pair in range(band.pairs):
                    put((top + lower, 2 * (first_pair + pair) + right), [cell(group, pair)])

    rows, pairs = result.shape[1:3] if pooled else (pl.cdiv(n, 2) for n in result.shape[1:3])
    grid = (batch.tiles, rows, pl.cdiv(pairs, band.pairs), channels // band.outs)
    inputs = [kernel, *(batch.padded(array, 8) for array in source)]
    *operands, sums = band.shapes
    scratch = [mosaic.swizzled(shape, band.dtype) for shape in operands]
    scratch.append(plgpu.SMEM(sums, jnp.float32))
    return result.launch("resident_conv", body, grid, inputs, 8, scratch)


def weight_gradients(plan: Plan, x: jax.Array, gradient: Sequence[jax.Array]) -> Arrays:
    """A product sums over the images at one position, and each warpgroup has a row of the kernel.

    The band is [row][column][channel][image], so that the taps of a row are one slice. Blocks write
    one part of the sum each, with the bias's share below the kernel's, and XLA adds the parts.
    """
    card, window, side = plan.card, plan.geometry.window, _pool_side(plan.geometry.pool)
    (height, width), (above, beside) = window.size, (low for low, _ in window.padding)
    shape = (height, width, x.shape[-1], gradient[0].shape[-1])
    batch, ins = Batch(len(x), IMAGES), channel_tile(shape[2], 8, COLUMNS // width)
    x, *gradient = (batch.padded(array, 8) for array in (x, *gradient))
    outs, tiles = gradient[0].shape[-1], x.shape[-1] // ins
    rows, columns = (side * size for size in gradient[0].shape[1:3])
    pairs = even_strip(columns)
    own_pairs, own_columns = pl.cdiv(pairs, height), pl.cdiv(2 * pairs + width - 1, height)
    terms = (batch.tiles, pl.cdiv(rows, 2), pl.cdiv(columns, 2 * pairs))
    parts, steps = shares(math.prod(terms), BLOCKS // tiles)

    def body(block: Position, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        pixels, routed, barrier = scratch
        group, these_ins = lax.axis_index("group"), mosaic.span(block[1], ins)
        x_tile, pieces = Tile(ins, IMAGES, transposed=True), mosaic.powers_of_two(outs)
        tile_at = {at: Tile(size, IMAGES, transposed=True, whole_rows=True) for at, size in pieces}

        def pixel(row: Index, column: Index) -> Index:
            return (row * height * own_columns + column) * ins

        def cell(number: int, pair: Index) -> Index:
            return (number * height * own_pairs + pair) * outs

        def own_pixels(group: Index, these: Any, row: Index, strip: Index) -> Iterator[Load]:
            for r, c in itertools.product(range(height + 1), range(own_columns)):
                column = group * own_columns + c
                position = 2 * row + r - above, 2 * strip * pairs + column - beside
                places = [(0, pixels.at[pl.ds(pixel(r, column), ins)])]
                yield _load(card, x_tile, inputs[:1], (these, position, these_ins), places)

        def own_gradients(
            group: Index, these: Any, row: Index, strip: Index, counted: Any
        ) -> Iterator[Load]:
            for n, r, c in itertools.product(range(own_pairs), *[range(2 // side)] * 2):
                pair = group * own_pairs + n
                first = jnp.where(pair < pairs, strip * pairs + pair, -1)
                position = row * (2 // side) + r, first * (2 // side) + c
                for start, size in pieces:
                    rows = [cell(2 * r + c + k, pair) + start for k in range(side * side)]
                    places = [(k, routed.at[pl.ds(at, size)]) for k, at in enumerate(rows)]
                    where = these, position, pl.ds(start, size)
                    count = functools.partial(counted, start)
                    yield _load(card, tile_at[start], inputs[1:], where, places, count)

        def add_band(total: Ref, step: Index, bias: dict[int, jax.Array]) -> Any:
            (number, row, strip), exists = mosaic.locate(block[0] * steps + step, terms)
            zero = mosaic.unknown_to_compiler(0, step) if steps > 1 else 0
            # A step past the last term loads from above the image, and so adds zeros.
            at = group + zero, batch.span(number), jnp.where(exists, row, -height), strip

            def counted(start: int, value: jax.Array) -> jax.Array:
                value = batch.once(number, tile_at[start], 1, value)
                bias[start] += value.astype(jnp.float32)
                return value

            if steps > 1:
                plgpu.wgmma_wait(0)
                mosaic.sync(barrier)
            loads = itertools.chain(own_pixels(*at), own_gradients(*at, counted))
            # Across steps a lane keeps its sums, and for each piece a bias and some addresses.
            _stage(loads, height, held=(width * ins // 2 + 12 * len(pieces)) * (steps > 1))
            plgpu.commit_smem()
            mosaic.sync(barrier)
            for place, pair in itertools.product(range(4), range(pairs)):
                first = pixel(at[0] + place // 2, 2 * pair + place % 2)
                gradients = routed.at[pl.ds(cell(place, pair + zero), ROWS)]
                mosaic.add_product(card, total, gradients, pixels.at[pl.ds(first, width * ins)])
            return bias

        def add_up(total: Ref) -> Any:
            zeros = {start: tile.full(0) for start, tile in tile_at.items()}
            bias = lax.fori_loop(0, steps, functools.partial(add_band, total), zeros)
            return total[...], bias

        total, bias = pl.run_scoped(add_up, plgpu.ACC((ROWS, width * ins), jnp.float32))
        part, turned = outputs[0].at[block], plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        mosaic.store(part.at[mosaic.span(group, width * ins)].transpose((1, 0)), turned)
        for start, size in pieces:
            row = part.at[window.cells * ins + group, pl.ds(start, size)]
            mosaic.store(row, bias[start].sum(1))

    # A product has 64 rows, so with fewer channels it reads on, and makes rows that are cut off.
    sizes = (height + 1) * height * own_columns * ins, 4 * height * own_pairs * outs + ROWS - outs
    scratch = [mosaic.swizzled((size, IMAGES), jnp.float32) for size in sizes]
    output = jax.ShapeDtypeStruct((parts, tiles, window.cells * ins + height, ROWS), jnp.float32)
    name, inputs = "resident_conv_weight_gradients", [x, *gradient]
    [partial] = mosaic.launch(name, body, (parts, tiles), inputs, [output], scratch, height)
    total = gpu_parts.sum_of_parts(partial)
    kernel = jnp.moveaxis(total[:, :-height].reshape(tiles, height, width, ins, ROWS), 0, 2)
    bias = functools.reduce(jnp.add, total[0, -height:])  # As a reduction, it would be a launch.
    return mosaic.crop(kernel.reshape(height, width, -1, ROWS), shape), bias[: shape[-1]]


def _pool_side(pool: Window | None) -> int:
    return pool.size[0] if pool else 1


def _load(
    card: Card,
    tile: Tile,
    refs: Refs,
    at: At,
    places: Sequence[tuple[Index, Ref]],
    on_the_way: Callable[[jax.Array], jax.Array] = lambda value: value,
) -> Load:
    """Starts `load_cells`, for some cells of the window, each with its place."""
    reaching = load_cells(tile, refs, at)

    def finish() -> None:
        for cell, place in places:
            _put_away(card, place, on_the_way(reaching(cell)))

    return tile.registers + sum(tile.vectors for _ in refs[1:]), finish


def _put_away(card: Card, place: Ref, value: jax.Array) -> None:
    place[...] = mosaic.as_operand(card, value, place.dtype)


def _stage(loads: Iterable[Load], groups: int, held: int = 0) -> None:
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
