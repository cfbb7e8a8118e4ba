"""Convolution and both of its gradients on the tensor cores, as products that are never stored.

Forward and for the input gradient, a product's rows are some images at each of a few positions,
its columns are channels of the result, and each step adds one tap for one run of channels. For the
weight gradient the rows are output channels, the columns are the input channels of each tap in one
row of the kernel, and each step adds some images at one position. Blocks that share that sum write
one part each, and XLA adds the parts, so there are no atomics.

Shared memory holds one step's operands and the result. Behind a pool, the gradient is routed from
the winners as it is loaded, and never exists at full size. Limits: two spatial axes and one group;
channels are padded to multiples of 32 bytes and the batch to whole tiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution.gpu_parts import (
    Pixels,
    channel_tile,
    load_gradient,
    load_padded,
    shares,
)
from purenet.kernels.mosaic.blocks import (
    Index,
    Ref,
    clamp,
    crop,
    divide,
    launch,
    pad_to,
    round_up,
    span,
    unravel,
)
from purenet.kernels.mosaic.product import ROWS, Product
from purenet.kernels.mosaic.registers import Tile, store
from purenet.kernels.mosaic.windows import Position, cell_of, window_with

DEPTH = 32  # The most channels that one step contracts.
# The most columns in a weight gradient's product. `mma` takes half, as a margin against spills: all
# of them fit where that was tried, but take up to 70 more registers.
COLUMNS = 128

Source = Callable[[Tile, Sequence[Ref], tuple[Index, Position, Index], Index], jax.Array]


def forward(
    card: Card,
    images: int,
    window: Window,
    pool: Window | None,
    operands: Arrays,
    dtypes: Sequence[Any],
) -> Arrays:
    """operands: x (batch, height, width, in), kernel (rows, columns, in, out), and maybe a bias."""
    x, kernel, *bias = operands

    def source(tile: Tile, refs: Sequence[Ref], at: Any, tap: Index) -> jax.Array:
        return load_padded(tile, refs[0], (at[0], cell_of(window, at[1], tap), at[2]))

    pixels = Pixels(window.output, pool)
    return _gather("conv", card, images, pixels, source, [x], kernel, -1, bias, dtypes)


def input_gradient(
    card: Card, images: int, window: Window, pool: Window | None, operands: Arrays
) -> Arrays:
    """operands: kernel, the output's gradient, and behind a pool the winners."""
    kernel, *gradient = operands

    def source(tile: Tile, refs: Sequence[Ref], at: Any, tap: Index) -> jax.Array:
        output, exists = window_with(window, at[1], tap)
        return tile.keep(exists, load_gradient(pool, tile, refs, (at[0], output, at[2])))

    name, pixels = "conv_input_gradient", Pixels(window.input, None)
    return _gather(name, card, images, pixels, source, gradient, kernel, -2, [], [kernel.dtype])


def _gather(
    name: str,
    card: Card,
    images: int,
    pixels: Pixels,
    source: Source,
    sources: Sequence[jax.Array],
    kernel: jax.Array,
    kept_axis: int,
    bias: Sequence[jax.Array],
    dtypes: Sequence[Any],
) -> Arrays:
    """Sums `source(position, tap) @ kernel[tap]` over taps; the kernel's `kept_axis` remains."""
    summed_axis = -3 - kept_axis
    shape = (len(sources[0]), *pixels.stored, kernel.shape[kept_axis])
    least_depth = 32 // kernel.dtype.itemsize
    depth = math.gcd(round_up(kernel.shape[summed_axis], least_depth), DEPTH)
    columns = channel_tile(shape[-1], 8)
    product = Product(card, kernel.dtype, round_up(pixels.count * images, ROWS), columns, depth)

    sources = [pad_to(array, {0: images, -1: depth}) for array in sources]
    kernel = pad_to(
        kernel.reshape(-1, *kernel.shape[-2:]), {summed_axis: depth, kept_axis: columns}
    )
    bias = [pad_to(array, {0: columns}) for array in bias]
    batch, channels = len(sources[0]), kernel.shape[kept_axis]
    runs = kernel.shape[summed_axis] // depth

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], scratch: Any) -> None:
        these, group, kept = span(block[0], images), block[1], span(block[2], columns)
        weights, source_refs = inputs[0], inputs[1 : 1 + len(sources)]
        left, right, result = scratch
        positions = pixels.positions(group)

        def fetch(step: Index) -> list[tuple[Ref, jax.Array]]:
            tap, run = divide(step, runs)
            summed, tile = span(run, depth), Tile(images, depth)
            parts = [
                (left.at[span(n, images)], source(tile, source_refs, (these, at, summed), tap))
                for n, (at, _) in enumerate(positions)
            ]
            if kept_axis == -2:
                return [*parts, (right, Tile(columns, depth).load(weights.at[tap, kept, summed]))]
            turned = Tile(columns, depth, transposed=True).load(weights.at[tap, summed, kept])
            return [*parts, (right, turned)]

        product.sum(len(kernel) * runs, fetch, left, right, result)
        tile = Tile(images, columns)
        values = [tile.load(result.at[span(n, images)]) for n in range(pixels.count)]
        pixels.finish(tile, values, (these, group, kept), inputs[1 + len(sources) :], outputs)

    grid = (batch // images, pixels.groups, channels // columns)
    outputs = pixels.outputs(batch, channels, dtypes)
    results = launch(name, body, grid, [kernel, *sources, *bias], outputs, product.scratch)
    return tuple(crop(result, shape) for result in results)


def kernel_gradient(
    card: Card, images: int, window: Window, pool: Window | None, operands: Arrays
) -> Arrays:
    """operands: x, the output's gradient, and behind a pool the winners."""
    x, *gradient = operands
    shape = (*window.size, x.shape[-1], gradient[0].shape[-1])
    height, width = window.size
    ins = channel_tile(shape[-2], 8, max(8, (COLUMNS if card.has_wgmma else COLUMNS // 2) // width))
    outs = channel_tile(shape[-1], 8)
    product = Product(card, x.dtype, ROWS, width * ins, images)

    x = pad_to(x, {0: images, -1: ins})
    gradient = [pad_to(array, {0: images, -1: outs}) for array in gradient]
    channels = x.shape[-1], gradient[0].shape[-1]
    tiles = (height, channels[0] // ins, channels[1] // outs)
    terms = (len(x) // images, *window.output)
    parts, steps = shares(math.prod(terms), math.prod(tiles))

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], scratch: Any) -> None:
        part, row = block[:2]
        these_ins, these_outs = span(block[2], ins), span(block[3], outs)
        left, right, result = scratch
        x_tile = Tile(ins, images, transposed=True)
        gradient_tile = Tile(outs, images, transposed=True)

        def fetch(step: Index) -> list[tuple[Ref, jax.Array]]:
            (image_tile, *at), exists = clamp(unravel(part * steps + step, terms), terms)
            these = span(image_tile, images)
            value = load_gradient(pool, gradient_tile, inputs[1:], (these, at, these_outs))
            fetched = [(left.at[pl.ds(0, outs)], gradient_tile.keep(exists, value))]
            for column in range(width):
                position = cell_of(window, at, row * width + column)
                value = load_padded(x_tile, inputs[0], (these, position, these_ins))
                fetched.append((right.at[span(column, ins)], x_tile.keep(exists, value)))
            return fetched

        product.sum(steps, fetch, left, right, result)
        tile = Tile(ins, outs, transposed=True)
        for column in range(width):
            value = tile.load(result.at[pl.ds(0, outs), span(column, ins)])
            store(outputs[0].at[part, row, column, these_ins, these_outs], value)

    output = jax.ShapeDtypeStruct((parts, *window.size, *channels), jnp.float32)
    [partial] = launch(
        "conv_kernel_gradient", body, (parts, *tiles), [x, *gradient], [output], product.scratch
    )
    return (crop(partial.sum(0), shape).astype(x.dtype),)
