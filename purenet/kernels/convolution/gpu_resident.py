"""Convolution and its input gradient on Hopper's tensor cores, from a band that is loaded once.

A block starts all loads of the band that two rows of the result need, stores it in shared memory,
waits once, and issues all its products. The band lies there with the images of each position side
by side, so what a tap meets is an aligned slice of it. A pooled gradient is routed to its winners
on the way in. Pallas's own barriers are off: `sync` is all that orders the warpgroups.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays
from purenet.kernels.convolution.bands import GROUPS, IMAGES, PAIRS
from purenet.kernels.convolution.gpu_parts import (
    Batch,
    Result,
)
from purenet.kernels.convolution.gpu_staging import Load, load, pool_side, put_away, stage
from purenet.kernels.convolution.plan import Problem
from purenet.kernels.mosaic.blocks import (
    Index,
    Ref,
    crop,
    divide,
    launch,
    pad_to,
    span,
    sync,
)
from purenet.kernels.mosaic.product import ROWS, add_product, swizzled
from purenet.kernels.mosaic.registers import Tile, store


def forward(
    card: Card, problem: Problem, x: jax.Array, kernel: jax.Array, result: Result
) -> Arrays:
    before = [low for low, _ in problem.geometry.window.padding]
    return _slide("resident_conv", card, problem, [x], before, kernel, result)


def input_gradient(
    card: Card, problem: Problem, kernel: jax.Array, gradient: Sequence[jax.Array], result: Result
) -> Arrays:
    window = problem.geometry.window
    before = [size - 1 - low for size, (low, _) in zip(window.size, window.padding, strict=True)]
    return _slide("resident_conv_input_gradient", card, problem, gradient, before, kernel, result)


def _slide(
    name: str,
    card: Card,
    problem: Problem,
    source: Sequence[jax.Array],
    before: Sequence[int],
    kernel: jax.Array,
    result: Result,
) -> Arrays:
    """Slides the kernel over `source`, from `before` its corner; for a gradient, turned around.

    The band is [row][parity of the column][pair][image][channel]. So each warpgroup's product has
    one cell of 8 neighbouring 2x2 windows, and a pool is the maximum of the four products.
    """
    band, batch = problem.band(), Batch(problem.batch, IMAGES)
    (height, width), turned = band.size, problem.makes_x
    side, pooled = pool_side(problem.geometry) if turned else 1, pool_side(result) > 1
    kernel = pad_to(kernel.reshape(-1, *kernel.shape[-2:]), {1: 8, 2: 8})
    channels = kernel.shape[1 if turned else 2]

    def body(block: Any, inputs: Sequence[Ref], outputs: Sequence[Ref], scratch: Any) -> None:
        pixels, weights, products, barrier = scratch
        sources, fused = inputs[1 : 1 + len(source)], inputs[1 + len(source) :]
        group, these = lax.axis_index("group"), batch.span(block[0])
        top, first_pair, first_out = 2 * block[1], block[2] * band.pairs, block[3] * band.outs

        def at(row: Index, column: Index) -> Index:
            pair, parity = divide(column, 2)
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
                yield load(card, tile, sources, (these, position, slice(None)), places)

        def share_of_weights() -> Iterator[Load]:
            tile, eighths = Tile(8, band.depth, transposed=not turned), band.outs // 8
            for first in range(0, weights.shape[0] // 8, GROUPS):
                tap, eighth = divide(jnp.minimum(first + group, len(kernel) * eighths - 1), eighths)
                outs, place = pl.ds(first_out + 8 * eighth, 8), weights.at[span(first + group, 8)]
                index = (len(kernel) - 1 - tap, outs) if turned else (tap, slice(None), outs)
                value = tile.load(inputs[0].at[index])
                yield tile.registers, functools.partial(put_away, card, place, value)

        stage(itertools.chain(share_of_weights(), row_of_pixels(group)), GROUPS)
        if height >= GROUPS:
            pl.when(group + GROUPS <= height)(lambda: stage(row_of_pixels(group + GROUPS), GROUPS))
        plgpu.commit_smem()
        puts = {
            start: result.writer(
                batch, block[0], pl.ds(first_out + start, band.run), fused, outputs
            )
            for start in range(0, band.outs, band.run)
        }
        sync(barrier)
        lower, right = divide(group, 2)

        def multiply(total: Ref) -> jax.Array:
            for tap, (row, column) in enumerate(itertools.product(range(height), range(width))):
                under = pixels.at[pl.ds(at(lower + row, right + column), ROWS)]
                add_product(card, total, under, weights.at[span(tap, band.outs)])
            return total[...]

        def cell(number: Index, pair: Index) -> tuple[Ref, bool]:
            return products.at[span(number * PAIRS + pair, IMAGES), : band.run], True

        total = pl.run_scoped(multiply, plgpu.ACC((ROWS, band.outs), jnp.float32))
        for start, put in puts.items():
            if start:
                sync(barrier)
            store(products.at[span(group, ROWS), : band.run], total[:, start : start + band.run])
            sync(barrier)
            if pooled:
                for own in (group + first for first in range(0, band.pairs, GROUPS)):
                    column = jnp.where(own < band.pairs, first_pair + own, -1)
                    put((block[1], column), [cell(number, own) for number in range(GROUPS)])
            else:
                for pair in range(band.pairs):
                    put((top + lower, 2 * (first_pair + pair) + right), [cell(group, pair)])

    rows, pairs = result.shape[1:3] if pooled else (pl.cdiv(n, 2) for n in result.shape[1:3])
    grid = (batch.tiles, rows, pl.cdiv(pairs, band.pairs), channels // band.outs)
    inputs = [kernel, *(batch.padded(array, 8) for array in source), *result.inputs(batch, 8)]
    *operands, sums = band.shapes
    scratch = [*(swizzled(shape, band.dtype) for shape in operands), plgpu.SMEM(sums, jnp.float32)]
    results = launch(name, body, grid, inputs, result.outputs(batch, channels), scratch, GROUPS)
    return tuple(crop(array, result.shape) for array in results)
