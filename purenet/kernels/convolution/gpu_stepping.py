"""Any convolution and both of its gradients on the tensor cores of any card, a tap at a time.

Forward and for the input gradient, a product's rows are some images at each of a few positions,
its columns are channels of the result, and each step adds one tap for one run of channels. For the
weight gradient the rows are output channels, the columns are the input channels of each tap in one
row of the kernel, and each step adds some images at one position.

Shared memory holds one step's operands and the result. Behind a pool, the gradient is routed from
the winners as it is loaded, and never exists at full size. Limits: two spatial axes and one group;
channels are padded to multiples of 32 bytes.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from purenet.kernels import mosaic
from purenet.kernels._op import Arrays, round_up
from purenet.kernels._settings import Card
from purenet.kernels._window import Window
from purenet.kernels.convolution import gpu_parts
from purenet.kernels.convolution.gpu_parts import Batch, Patches, Result, channel_tile, load_cells
from purenet.kernels.convolution.plan import Plan
from purenet.kernels.convolution.reference import bias_gradient
from purenet.kernels.mosaic import ROWS, At, Index, Position, Ref, Refs, Tile

DEPTH = 32  # The most channels that one step contracts.
# The most columns in a weight gradient's product. `mma` takes half, as a margin against spills: all
# of them fit where that was tried, but take up to 70 more registers.
COLUMNS = 128
BLOCKS = 256  # What a kernel's gradient aims at.

Fetch = Callable[[Index], Sequence[tuple[Ref, jax.Array]]]


def convolve(plan: Plan, source: Arrays, kernel: jax.Array, *fused: jax.Array) -> Arrays:
    """Sums `source[position, tap] @ kernel[tap]` over taps; the kernel's `kept_axis` remains."""
    card, images, geometry = plan.card, plan.tile, plan.geometry
    kept_axis, summed_axis = (-2, -1) if plan.makes_x else (-1, -2)
    result = Result(plan, fused)
    batch, patches = Batch(plan.batch, images), Patches(result.unpooled, result.pool)
    least_depth = 32 // kernel.dtype.itemsize
    depth = math.gcd(round_up(kernel.shape[summed_axis], least_depth), DEPTH)
    columns, rows = channel_tile(result.shape[-1], 8), round_up(len(patches.offsets) * images, ROWS)
    scratch = _scratch(kernel.dtype, rows, columns, depth)

    sources = [batch.padded(array, depth) for array in source]
    kernel = mosaic.pad_to(
        kernel.reshape(-1, *kernel.shape[-2:]), {summed_axis: depth, kept_axis: columns}
    )
    channels = kernel.shape[kept_axis]
    runs = kernel.shape[summed_axis] // depth

    def under(tile: Tile, refs: Refs, at: At, tap: Index) -> jax.Array:
        if not plan.makes_x:
            position = mosaic.cell_of(geometry.window, at[1], tap)
            return load_cells(tile, refs, (at[0], position, at[2]))(0)
        output, exists = mosaic.window_with(geometry.window, at[1], tap)
        return tile.keep(exists, _load_gradient(geometry.pool, tile, refs, (at[0], output, at[2])))

    def body(block: Position, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        these, patch, kept = batch.span(block[0]), block[1], mosaic.span(block[2], columns)
        weights, refs = inputs[0], inputs[1 : 1 + len(sources)]
        left, right, sums = scratch
        positions = patches.positions(patch)

        def fetch(step: Index) -> list[tuple[Ref, jax.Array]]:
            tap, run = mosaic.divide(step, runs)
            summed, tile = mosaic.span(run, depth), Tile(images, depth)
            parts = [
                (left.at[mosaic.span(n, images)], under(tile, refs, (these, at, summed), tap))
                for n, (at, _) in enumerate(positions)
            ]
            if plan.makes_x:
                return [*parts, (right, Tile(columns, depth).load(weights.at[tap, kept, summed]))]
            turned = Tile(columns, depth, transposed=True).load(weights.at[tap, summed, kept])
            return [*parts, (right, turned)]

        mosaic.store(sums, _sum_of_products(card, len(kernel) * runs, fetch, left, right))
        put = result.writer(batch, block[0], kept, inputs[1 + len(sources) :], outputs)
        values = [sums.at[mosaic.span(n, images)] for n in range(len(positions))]
        for position, cells in patches.by_window(patch, values):
            put(position, cells)

    grid = (batch.tiles, patches.count, channels // columns)
    return result.launch("conv", body, grid, [kernel, *sources], columns, scratch)


def weight_gradients(plan: Plan, x: jax.Array, gradient: Sequence[jax.Array]) -> Arrays:
    card, images, geometry = plan.card, plan.tile, plan.geometry
    window, pool, batch = geometry.window, geometry.pool, Batch(len(x), images)
    shape = (*window.size, x.shape[-1], gradient[0].shape[-1])
    height, width = window.size
    ins = channel_tile(shape[-2], 8, max(8, (COLUMNS if card.has_wgmma else COLUMNS // 2) // width))
    outs = channel_tile(shape[-1], 8)
    scratch = _scratch(x.dtype, ROWS, width * ins, images)

    x = batch.padded(x, ins)
    padded = [batch.padded(array, outs) for array in gradient]
    channels = x.shape[-1], padded[0].shape[-1]
    tiles = (height, channels[0] // ins, channels[1] // outs)
    terms = (batch.tiles, *window.output)
    parts, steps = gpu_parts.shares(math.prod(terms), BLOCKS // math.prod(tiles))

    def body(block: Position, inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        part, row = block[:2]
        these_ins, these_outs = mosaic.span(block[2], ins), mosaic.span(block[3], outs)
        left, right, result = scratch
        x_tile = Tile(ins, images, transposed=True)
        gradient_tile = Tile(outs, images, transposed=True)

        def fetch(step: Index) -> list[tuple[Ref, jax.Array]]:
            (image_tile, *at), exists = mosaic.locate(part * steps + step, terms)
            these = batch.span(image_tile)
            value = _load_gradient(pool, gradient_tile, inputs[1:], (these, at, these_outs))
            value = batch.once(image_tile, gradient_tile, 1, value)
            fetched = [(left.at[pl.ds(0, outs)], gradient_tile.keep(exists, value))]
            for column in range(width):
                position = mosaic.cell_of(window, at, row * width + column)
                value = load_cells(x_tile, inputs[:1], (these, position, these_ins))(0)
                fetched.append((right.at[mosaic.span(column, ins)], x_tile.keep(exists, value)))
            return fetched

        mosaic.store(result, _sum_of_products(card, steps, fetch, left, right))
        tile = Tile(ins, outs, transposed=True)
        for column in range(width):
            value = tile.load(result.at[pl.ds(0, outs), mosaic.span(column, ins)])
            mosaic.store(outputs[0].at[part, row, column, these_ins, these_outs], value)

    output = jax.ShapeDtypeStruct((parts, *window.size, *channels), jnp.float32)
    name, inputs = "conv_kernel_gradient", [x, *padded]
    [partial] = mosaic.launch(name, body, (parts, *tiles), inputs, [output], scratch)
    kernel = mosaic.crop(partial.sum(0), shape)
    return (kernel, bias_gradient(*gradient)) if pool else (kernel,)


def _load_gradient(pool: Window | None, tile: Tile, refs: Refs, at: At) -> jax.Array:
    """The gradient of the convolution's output, from `(gradient,)` or `(pooled, winners)`."""
    if pool:
        return mosaic.routed(pool, tile, refs, at)
    images, position, channels = at
    return tile.load(refs[0].at[(images, *position, channels)])


def _scratch(dtype: DTypeLike, rows: int, columns: int, depth: int) -> Refs:
    """Shared memory for both operands, whose rows have 32 to 128 bytes, and the float32 result."""
    left, right = (mosaic.swizzled((count, depth), dtype) for count in (rows, columns))
    return left, right, plgpu.SMEM((rows, columns), jnp.float32)


def _sum_of_products(card: Card, steps: int, fetch: Fetch, left: Ref, right: Ref) -> jax.Array:
    """The sum of `left @ right.T` over the steps, in their order.

    `fetch(step)` gives pairs of a part of `left` or `right` and the value for it. A row of `left`
    that it never fills spoils only that row of the result.
    """
    dtype, shape, layouts = left.dtype, (left.shape[0], right.shape[0]), plgpu.Layout

    def with_wgmma(total: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: Index) -> None:
            parts = [(part, mosaic.as_operand(card, value, dtype)) for part, value in fetch(step)]
            plgpu.wgmma_wait(0)  # The loads have overlapped the last product, which reads both.
            for part, value in parts:
                part[...] = value
            plgpu.commit_smem()
            mosaic.add_product(card, total, left, right)

        return total[...]

    def with_mma(step: Index, total: jax.Array) -> jax.Array:
        for part, value in fetch(step):
            part[...] = value.astype(dtype)
        a = plgpu.load(left, layout=layouts.MMA_LHS(dtype), optimized=False)
        b = plgpu.load(right.transpose((1, 0)), layout=layouts.MMA_RHS(dtype), optimized=False)
        return plgpu.mma(total, a, b)

    if card.has_wgmma:
        return pl.run_scoped(with_wgmma, plgpu.ACC(shape, jnp.float32))
    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layouts.MMA_ACC(dtype))
    count = mosaic.unknown_to_compiler(steps, lax.axis_index("block"))
    return lax.fori_loop(0, count, with_mma, zeros)
