"""The CPU's kernels for pools and their gradients. The convolutions use two of their stages too."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.native import bridge, walk
from purenet.kernels.native.loops import Array, Block, Kernel, Value, Variable
from purenet.kernels.pooling import reference

WIDTH = 4  # The most vectors at a time. Each takes a register for its maximum and for its winner.
TASK_VALUES = 2**16

Stage = Callable[..., Sequence[Sequence[Value]]]
"""(k, region, block, channels, *operands at a pixel's first tap) -> the vectors of each result."""


def maximum(pool: Window, x: jax.Array, *, with_winners: bool) -> Arrays:
    dtypes = result_types(pool, with_winners)
    y, *winners = _each_pixel(best_cells, pool, dtypes, x.astype(np.float32), transposed=False)
    return y.astype(x.dtype), *winners


def scatter(pool: Window, values: jax.Array, winners: jax.Array) -> jax.Array:
    """Adds each of `values` to the input cell that won its window."""
    wide = values.astype(np.float32)
    [x] = _each_pixel(won_values, pool, [np.float32], wide, winners, transposed=True)
    return x.astype(values.dtype)


def average(pool: Window, x: jax.Array) -> jax.Array:
    [y] = _each_pixel(_mean, pool, [np.float32], x.astype(np.float32), transposed=False)
    return y.astype(x.dtype)


def average_gradient(pool: Window, gradient: jax.Array) -> jax.Array:
    shares = gradient.astype(np.float32) / reference.counts(pool).astype(np.float32)
    [x] = _each_pixel(_total, pool, [np.float32], shares, transposed=True)
    return x.astype(gradient.dtype)


def result_types(pool: Window, with_winners: bool) -> list[Any]:
    return [np.float32, reference.winner_dtype(pool)] if with_winners else [np.float32]


def best_cells(
    k: Kernel, region: walk.Region, block: Block, channels: int, x: Array
) -> tuple[list[Variable], list[Variable]]:
    """A window's maxima, and the first cells that hold them. NaN beats any number."""
    maxima = [Variable(k, k.splat(-math.inf)) for _ in block.offsets]
    winners = [Variable(k, k.splat(region.first_tap)) for _ in block.offsets]
    for distance, cell in region.taps():
        values, number = block.load(x.at(distance * channels)), k.splat(cell)
        for value, best, winner in zip(values, maxima, winners, strict=True):
            beats = ~(value <= best) & best.equals(best)
            winner.set(k.where(beats, number, winner))
            best.set(k.where(beats, value, best))
    return maxima, winners


def won_values(
    k: Kernel, region: walk.Region, block: Block, channels: int, values: Array, winners: Array
) -> tuple[list[Variable]]:
    """For an input cell, the sum of the values of the windows that it has won."""
    totals = k.zeros(block.width)
    for distance, cell in region.taps():
        pooled = (block.load(array.at(distance * channels)) for array in (values, winners))
        number = k.splat(cell)
        for total, value, winner in zip(totals, *pooled, strict=True):
            total.set(total + k.where(winner.equals(number), value, 0.0))
    return (totals,)


def _total(
    k: Kernel, region: walk.Region, block: Block, channels: int, x: Array
) -> tuple[list[Variable]]:
    """Line by line, so that a large window's rounding stays small."""
    totals = k.zeros(block.width)
    for distance, _ in region.taps(by_lines=True):
        line = k.zeros(block.width)
        for tap in k.range(region.line_taps):
            values = block.load(x.at((distance + tap * region.line_gap) * channels))
            for part, value in zip(line, values, strict=True):
                part.set(part + value)
        for total, part in zip(totals, line, strict=True):
            total.set(total + part)
    return (totals,)


def _mean(k: Kernel, region: walk.Region, block: Block, channels: int, x: Array) -> Any:
    count = k.as_floats(k.splat(math.prod(run.taps for run in region.runs)))
    return ([total / count for total in _total(k, region, block, channels, x)[0]],)


def _each_pixel(
    stage: Stage, pool: Window, dtypes: Sequence[Any], *operands: jax.Array, transposed: bool
) -> Arrays:
    """Runs a stage for each of the pool's outputs, or if `transposed` for each of its inputs."""
    batch, channels = operands[0].shape[0], operands[0].shape[-1]
    size, taps = (pool.input, math.prod(pool.overlap)) if transposed else (pool.output, pool.cells)
    boxes = walk.Boxes.of(batch, size, TASK_VALUES // (channels * taps))

    def pooling(k: Kernel, *arrays: Array) -> None:
        sources, results = arrays[: len(operands)], arrays[len(operands) :]
        for region in walk.regions(k, pool, boxes.box(k, k.task), transposed=transposed):
            for source, target in region.pixels():
                for block in k.blocks(channels, k.processor.width(channels, WIDTH)):
                    under = (array.at(source * channels) for array in sources)
                    found = stage(k, region, block, channels, *under)
                    for result, vectors in zip(results, found, strict=False):
                        block.store(result.at(target * channels), vectors)

    types = [jax.ShapeDtypeStruct((batch, *size, channels), dtype) for dtype in dtypes]
    return bridge.launch(pooling, boxes.count, types, *operands)
