"""Convolution of a few input channels and its weight gradient, on plain multiply-adds.

So few channels cannot fill a tensor core. Each tap and channel instead adds an outer product, of
some images' values at one position and the tap's weights, in full float32. Everything stays in
registers. Blocks that share a weight gradient's sum write one part each, and XLA adds the parts.
Limits: two spatial axes and one group; the batch is padded to whole tiles.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution.gpu_parts import Pixels, channel_tile, load_gradient, shares
from purenet.kernels.mosaic.blocks import Index, Ref, clamp, crop, launch, pad_to, span, unravel
from purenet.kernels.mosaic.registers import Tile, store
from purenet.kernels.mosaic.windows import Position, cell_of

CHANNELS = 32  # The most output channels a block computes.


def forward(
    images: int, window: Window, pool: Window | None, operands: Arrays, dtypes: Sequence[Any]
) -> Arrays:
    """operands: x (batch, height, width, in), kernel (rows, columns, in, out), and maybe a bias."""
    x, kernel, *bias = operands
    pixels = Pixels(window.output, pool)
    shape = (len(x), *pixels.stored, kernel.shape[-1])
    height, width, ins, _ = kernel.shape
    outs = channel_tile(shape[-1], 8, CHANNELS)
    x = pad_to(x, {0: images})
    kernel, *bias = (pad_to(array, {-1: outs}) for array in (kernel, *bias))

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], _: Any) -> None:
        these, group, channels = span(block[0], images), block[1], span(block[2], outs)
        tile, positions = Tile(images, outs), pixels.positions(group)

        def add_row(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            row, channel = unravel(step, (height, ins))
            for column in range(width):
                weights = tile.load_along(1, inputs[1].at[row, column, channel, channels])
                cells = [cell_of(window, at, row * width + column) for at, _ in positions]
                totals = [
                    total
                    + _pixel(tile, inputs[0], these, cell, channel) * weights.astype("float32")
                    for total, cell in zip(totals, cells, strict=True)
                ]
            return totals

        values = lax.fori_loop(0, height * ins, add_row, [tile.full(0)] * pixels.count)
        pixels.finish(tile, values, (these, group, channels), inputs[2:], outputs)

    grid = (len(x) // images, pixels.groups, kernel.shape[-1] // outs)
    outputs = pixels.outputs(len(x), kernel.shape[-1], dtypes)
    results = launch("direct_conv", body, grid, [x, kernel, *bias], outputs)
    return tuple(crop(result, shape) for result in results)


def kernel_gradient(images: int, window: Window, pool: Window | None, operands: Arrays) -> Arrays:
    """operands: x, the output's gradient, and behind a pool the winners."""
    x, *gradient = operands
    shape = (*window.size, x.shape[-1], gradient[0].shape[-1])
    height, width, ins, _ = shape
    outs = channel_tile(shape[-1], 8, CHANNELS)
    x = pad_to(x, {0: images})
    gradient = [pad_to(array, {0: images, -1: outs}) for array in gradient]
    channels = gradient[0].shape[-1]
    tiles = (height, ins, channels // outs)
    terms = (len(x) // images, *window.output)
    # These blocks are light, so several fit a multiprocessor: count only the channel tiles.
    parts, steps = shares(math.prod(terms), math.prod(tiles[1:]))

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], _: Any) -> None:
        part, row, channel = block[:3]
        tile, these_outs = Tile(images, outs), span(block[3], outs)

        def add_position(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            (image_tile, *at), exists = clamp(unravel(part * steps + step, terms), terms)
            these = span(image_tile, images)
            value = load_gradient(pool, tile, inputs[1:], (these, at, these_outs)).astype("float32")
            cells = [cell_of(window, at, row * width + column) for column in range(width)]
            return [
                total + tile.keep(exists, _pixel(tile, inputs[0], these, cell, channel) * value)
                for total, cell in zip(totals, cells, strict=True)
            ]

        totals = lax.fori_loop(0, steps, add_position, [tile.full(0)] * width)
        for column, total in enumerate(totals):
            store(outputs[0].at[part, row, column, channel, these_outs], total.sum(0))

    output = jax.ShapeDtypeStruct((parts, height, width, ins, channels), jnp.float32)
    [partial] = launch(
        "direct_conv_kernel_gradient", body, (parts, *tiles), [x, *gradient], [output]
    )
    return (crop(partial.sum(0), shape).astype(x.dtype),)


def _pixel(tile: Tile, x: Ref, images: Index, position: Position, channel: Index) -> jax.Array:
    """One channel of some images at one position, repeated along the tile's columns."""
    nearest, inside = clamp(position, x.shape[1:-1])
    value = tile.load_along(0, x.at[(images, *nearest, channel)])
    return tile.keep(inside, value.astype(jnp.float32))
