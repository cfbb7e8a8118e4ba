"""The gradients of a kernel and a bias on Hopper, from bands that are loaded as in `gpu_resident`.

A product sums over the images at one position, and each warpgroup has a row of the kernel. The band
is [row][column][channel][image], so that the taps of a row are one slice. Blocks write one part of
the sum each, with the bias's share below the kernel's, and XLA adds the parts.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays
from purenet.kernels.convolution.bands import IMAGES, even_strip
from purenet.kernels.convolution.geometry import Geometry
from purenet.kernels.convolution.gpu_parts import (
    Batch,
    channel_tile,
    shares,
    sum_of_parts,
)
from purenet.kernels.convolution.gpu_staging import Load, load, pool_side, stage
from purenet.kernels.mosaic.blocks import (
    Index,
    Ref,
    clamp,
    crop,
    launch,
    span,
    sync,
    unknown_to_compiler,
    unravel,
)
from purenet.kernels.mosaic.product import ROWS, add_product, swizzled
from purenet.kernels.mosaic.registers import Tile, powers_of_two, store

BLOCKS = 132  # What a gradient of the weights aims at: an H100 runs so many at once.
COLUMNS = 96  # The most in the product that makes it, whose sums stay in registers.


def weight_gradients(
    card: Card, geometry: Geometry, x: jax.Array, gradient: Sequence[jax.Array]
) -> Arrays:
    window, side = geometry.window, pool_side(geometry)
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

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], scratch: Any) -> None:
        pixels, routed, barrier = scratch
        group, these_ins = lax.axis_index("group"), span(block[1], ins)
        x_tile, pieces = Tile(ins, IMAGES, transposed=True), powers_of_two(outs)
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
                yield load(card, x_tile, inputs[:1], (these, position, these_ins), places)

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
                    where, count = (
                        (these, position, pl.ds(start, size)),
                        functools.partial(counted, start),
                    )
                    yield load(card, tile_at[start], inputs[1:], where, places, count)

        def add_band(total: Ref, step: Index, bias: dict[int, jax.Array]) -> Any:
            (number, row, strip), exists = clamp(unravel(block[0] * steps + step, terms), terms)
            zero = unknown_to_compiler(0, step) if steps > 1 else 0
            # A step past the last term loads from above the picture, and so adds zeros.
            at = group + zero, batch.span(number), jnp.where(exists, row, -height), strip

            def counted(start: int, value: jax.Array) -> jax.Array:
                value = batch.once(number, tile_at[start], 1, value)
                bias[start] += value.astype(jnp.float32)
                return value

            if steps > 1:
                plgpu.wgmma_wait(0)
                sync(barrier)
            loads = itertools.chain(own_pixels(*at), own_gradients(*at, counted))
            # Across steps a lane keeps its sums, and for each piece a bias and some addresses.
            stage(loads, height, held=(width * ins // 2 + 12 * len(pieces)) * (steps > 1))
            plgpu.commit_smem()
            sync(barrier)
            for place, pair in itertools.product(range(4), range(pairs)):
                first = pixel(at[0] + place // 2, 2 * pair + place % 2)
                gradients = routed.at[pl.ds(cell(place, pair + zero), ROWS)]
                add_product(card, total, gradients, pixels.at[pl.ds(first, width * ins)])
            return bias

        def add_up(total: Ref) -> Any:
            zeros = {start: tile.full(0) for start, tile in tile_at.items()}
            bias = lax.fori_loop(0, steps, functools.partial(add_band, total), zeros)
            return total[...], bias

        total, bias = pl.run_scoped(add_up, plgpu.ACC((ROWS, width * ins), jnp.float32))
        part, turned = outputs[0].at[block], plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        store(part.at[span(group, width * ins)].transpose((1, 0)), turned)
        for start, size in pieces:
            store(part.at[window.cells * ins + group, pl.ds(start, size)], bias[start].sum(1))

    # A product has 64 rows, so with fewer channels it reads on, and makes rows that are cut off.
    sizes = (height + 1) * height * own_columns * ins, 4 * height * own_pairs * outs + ROWS - outs
    scratch = [swizzled((size, IMAGES), jnp.float32) for size in sizes]
    output = jax.ShapeDtypeStruct((parts, tiles, window.cells * ins + height, ROWS), jnp.float32)
    name, inputs = "resident_conv_weight_gradients", [x, *gradient]
    total = sum_of_parts(*launch(name, body, (parts, tiles), inputs, [output], scratch, height))
    kernel = jnp.moveaxis(total[:, :-height].reshape(tiles, height, width, ins, ROWS), 0, 2)
    bias = functools.reduce(jnp.add, total[0, -height:])  # As a reduction, it would be a launch.
    return crop(kernel.reshape(height, width, -1, ROWS), shape), bias[: shape[-1]]
