"""A convolution with its bias, ReLU, max pool and dropout, as one kernel.

A task's sums stay in the thread's scratch memory, and only their pool is stored. Bias and ReLU
commute with the maximum, so they run after it, on fewer values.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution.native.product import AHEAD, Product
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.native import bridge, walk
from purenet.kernels.native.loops import Array, Block, Index, Kernel, Value
from purenet.kernels.pooling import native as pooling


def rectified_pool(
    geometry: Geometry,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    *draws: jax.Array,
    with_winners: bool,
) -> Arrays:
    """The result, and perhaps the winners. It drops values if it is given dropout's `draws`."""
    product, x, kernel = Product.of(geometry, x, kernel, transposed=False)
    pool, batch = geometry.pool, len(x)
    assert pool is not None
    channels, panels, outs = product.channels, product.panels, kernel.shape[-1]
    boxes = walk.Boxes.of(batch, pool.output, product.box_pixels(batch) // math.prod(pool.strides))
    rows = (boxes.rows - 1) * pool.strides[0] + pool.reach[0]
    rows = pool.input[0] if boxes.images > 1 else min(rows, pool.input[0])
    most_pixels, span = boxes.images * rows * math.prod(pool.input[1:]), panels.size

    def conv_relu_pool(k: Kernel, x: Array, kernel: Array, bias: Array, *rest: Array) -> None:
        def finish(block: Block, pixel: Index, ys: Sequence[Value], cells: Sequence[Value]) -> None:
            shifted = (y + shift for y, shift in zip(ys, block.load(bias), strict=True))
            values = [k.where(y <= 0.0, 0.0, y) for y in shifted]
            if draws:
                values = _dropped(k, geometry, rest[0], pixel, outs, block, values)
            winners = [k.where(y > 0.0, n, -1) for y, n in zip(values, cells, strict=True)]
            for result, vectors in zip(rest[len(draws) :], (values, winners), strict=False):
                block.store(result.at(pixel * outs), vectors)

        panel, pooled = k.task // boxes.count, boxes.box(k, k.task % boxes.count)
        box = _box_under(k, pool, pooled)
        found = product.task_sums(k, x, kernel, boxes.count, box, most_pixels)
        if not geometry.pools and not draws:  # Dropout's code is too long to repeat for a tile.
            for _, block, pixel, totals in found:
                finish(block, pixel, totals, [k.splat(0)] * block.width)
                rest[0].at((pixel + AHEAD) * outs + block.first).prefetch()
            return
        sums = k.scratch(most_pixels * span).at(box.pixels(pool.input)[0] * -span)
        for place, _, pixel, totals in found:
            channels.staged(k, place).store(sums.at(pixel * span), totals)
        for region in walk.regions(k, pool, pooled):
            for place, _, block in panels.each_block(k, panel):
                staged = channels.staged(k, place)
                for source, target in region.pixels():
                    best = pooling.best_cells(k, region, staged, span, sums.at(source * span))
                    finish(block, target, *best)

    dtypes = pooling.result_types(pool, with_winners)
    types = [jax.ShapeDtypeStruct((batch, *pool.output, outs), dtype) for dtype in dtypes]
    words = (jax.lax.bitcast_convert_type(each, np.int32) for each in draws)
    return bridge.launch(conv_relu_pool, panels.count * boxes.count, types, x, kernel, bias, *words)


def _box_under(k: Kernel, pool: Window, pooled: walk.Box) -> walk.Box:
    """The pixels that a box of the pool's outputs reads."""
    first, last = (row * pool.strides[0] - pool.padding[0][0] for row in pooled.rows)
    end = last - pool.strides[0] + pool.reach[0]
    return pooled._replace(rows=(k.maximum(first, 0), k.minimum(end, pool.input[0])))


def _dropped(
    k: Kernel,
    geometry: Geometry,
    draws: Array,
    pixel: Index,
    outs: int,
    block: Block,
    values: list[Value],
) -> list[Value]:
    drop, pool = geometry.drop, geometry.pool
    assert drop is not None
    assert pool is not None
    image, within = pixel // math.prod(pool.output), pixel % math.prod(pool.output)
    start, *words = (draws[image * 3 + n] for n in range(3))
    indices = k.splat(start + within * outs + block.first) + k.lane_numbers()
    key = [k.splat(word) for word in words]
    return [
        k.where(drop.keeps(indices + offset, key), value * float(np.float32(drop.scale)), 0.0)
        for offset, value in zip(block.offsets, values, strict=True)
    ]
