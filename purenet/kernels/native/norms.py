"""The CPU's kernels for the norms.

Far from zero, a mean is off by a rounding that can rival the deviation. So the sums are taken
around a rough mean, and they measure its error too.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._op import Arrays, Tangents
from purenet.kernels.native import bridge
from purenet.kernels.native.loops import Array, Block, Kernel, Value
from purenet.kernels.native.sums import column_sums, sum_of_rows

SAMPLE = 16  # The mean of every 16th value is at most 4 deviations from that of all.
ROW_LANES = 32  # A row is summed in so many lanes, whatever the processor's vectors hold.
TASK_VALUES, MOST_TASK_ROWS = 2**15, 256


@dataclasses.dataclass(frozen=True)
class ChannelNorm:
    """Normalizes each of an example's `groups` of channels; with none, each channel of the batch.

    It takes x, scale and bias, and gives y and each channel's mean and variance. The kernels make
    the sums. XLA makes the passes that follow them, since it fuses those with the layers around.
    """

    groups: int | None
    epsilon: float
    rectifies: bool

    def forward(self, operands: Arrays, keeps: bool) -> Arrays:
        x, *weights = operands
        rows = self._rows(x)
        every = SAMPLE if rows.shape[1] >= SAMPLE**2 else 1
        sums = column_sums(lambda x: [x], rows, every=every)
        # Without the barrier, XLA would fuse the mean's last product into a sum, and not round it.
        [rough] = jax.lax.optimization_barrier(self._means(sums, -(-rows.shape[1] // every)))
        sums = column_sums(lambda x, mean: [x - mean, (x - mean) ** 2], rows, rough)
        error, mean_square = self._means(sums, rows.shape[1])
        var = jnp.maximum(mean_square - error**2, 0)
        mean = rough + error
        # What the rounded mean lacks. It must be exactly 0 for a constant channel, whose large gain
        # would else open the ReLU.
        lacking = (rough - mean) + error
        lacking = jnp.where(abs(lacking) <= 2**-20 * abs(error), 0, lacking)
        y = _affine(rows, mean, *self._gain_and_offset(*weights, lacking, var))
        y = jnp.maximum(y, 0) if self.rectifies else y
        return y.reshape(x.shape), mean, var, var, mean, lacking

    def backward(self, known: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Tangents:
        x, scale, bias, var, mean, error = known
        rows, gradient = self._rows(x), self._rows(cotangents[0])
        gain, offset = self._gain_and_offset(scale, bias, error, var)

        def passed(x: Any, gradient: Any, mean: Any, gain: Any, offset: Any) -> Any:
            """The kernel and XLA must agree, so no sum follows the product for XLA to fuse."""
            is_open = (x - mean) * gain > -offset
            return jnp.where(is_open, gradient, 0) if self.rectifies else gradient

        def terms(x: Any, gradient: Any, *affine: Any) -> list[Any]:
            gradient = passed(x, gradient, *affine)
            return [gradient, gradient * (x - affine[0])]

        of_bias, products = column_sums(terms, rows, gradient, mean, gain, offset)[:, :, None]
        inverse = self._inverse_deviation(var)
        of_scale = (products - error * of_bias) * inverse
        of_mean = cotangents[1] - gain * of_bias
        of_var = cotangents[2] - gain * inverse * of_scale / 2
        shift, slope = self._means(jnp.stack([of_mean, 2 * of_var])[:, :, 0], rows.shape[1])
        of_x = passed(rows, gradient, mean, gain, offset) * gain
        of_x += _affine(rows, mean, slope, shift - error * slope)
        of_weights = (sum_of_rows(g[:, 0]) if len(g) > 1 else g[0, 0] for g in (of_scale, of_bias))
        return [of_x.reshape(x.shape), *of_weights]

    def _rows(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x) if self.groups else 1, -1, x.shape[-1]).astype(np.float32)

    def _means(self, sums: jax.Array, rows: int) -> jax.Array:
        """(values, examples, channels) -> the mean of each channel's group, in one row."""
        if self.groups and (size := sums.shape[-1] // self.groups) > 1:
            grouped = sums.reshape(*sums.shape[:2], self.groups, size)
            sums = jnp.repeat(grouped.sum(-1) / size, size, -1)
        return sums[:, :, None] / rows

    def _inverse_deviation(self, var: jax.Array) -> jax.Array:
        return jax.lax.rsqrt(var + self.epsilon)

    def _gain_and_offset(self, *arrays: jax.Array) -> Arrays:
        scale, bias, error, var = bridge.widened(*arrays)
        gain = scale[None, None] * self._inverse_deviation(var)
        return gain, bias[None, None] - error * gain


def _affine(x: Any, mean: Any, gain: Any, offset: Any) -> Any:
    return (x - mean) * gain + offset


@dataclasses.dataclass(frozen=True)
class RowNorm:
    """Normalizes x over the last axes, which scale and bias have. A row stays in the cache."""

    centers: bool
    epsilon: float

    def forward(self, operands: Arrays, keeps: bool) -> Arrays:
        x, scale, bias = operands
        size, (rows, band) = scale.size, _bands(x, scale)

        def row_norm(k: Kernel, x: Array, scale: Array, bias: Array, y: Array) -> None:
            for row in k.range(k.task * band, k.minimum((k.task + 1) * band, rows)):
                normalized, _ = self._normalizer(k, size, x.at(row * size))
                for block in k.peeled_blocks(size, 1):
                    [value] = normalized(block)
                    [factor], [shift] = block.load(scale), block.load(bias)
                    block.store(y.at(row * size), [shift.plus_product(value, factor)])

        y = jax.ShapeDtypeStruct(x.shape, np.float32)
        return bridge.launch(row_norm, -(-rows // band), [y], *bridge.widened(x, scale, bias))

    def backward(self, known: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Tangents:
        x, scale = known[:2]
        size, (rows, band) = scale.size, _bands(x, scale)

        def row_norm_gradient(
            k: Kernel, x: Array, scale: Array, gradient: Array, of_x: Array, of_weights: Array
        ) -> None:
            start, sums = k.task * band, of_weights.at(k.task * (2 * size))
            for row in k.range(start, k.minimum(start + band, rows)):
                normalized, inverse = self._normalizer(k, size, x.at(row * size))
                own = gradient.at(row * size)

                def terms(block: Block, own: Array = own, normalized: Any = normalized) -> Any:
                    scaled = _products(block.load(own), block.load(scale))
                    return scaled, _products(scaled, normalized(block))

                mean, slope = _row_means(k, size, terms)
                for block in k.peeled_blocks(size, 1):
                    [value], [g], [factor] = normalized(block), block.load(own), block.load(scale)
                    rest = g * factor - mean if self.centers else g * factor
                    block.store(of_x.at(row * size), [(rest - value * slope) * inverse])
                    block.add_to(sums, [g * value], start.equals(row))
                    block.add_to(sums.at(size), [g], start.equals(row))

        tasks = -(-rows // band)
        results = [jax.ShapeDtypeStruct(s, np.float32) for s in (x.shape, (tasks, 2 * size))]
        operands = bridge.widened(x, scale, cotangents[0])
        of_x, each = bridge.launch(row_norm_gradient, tasks, results, *operands)
        return [of_x, *sum_of_rows(each).reshape(2, *scale.shape)]

    def _normalizer(
        self, k: Kernel, size: int, row: Array
    ) -> tuple[Callable[[Block], list[Value]], Value]:
        """What loads a block of the row normalized, and the inverse of its deviation."""
        rough = _row_means(k, size, lambda block: [block.load(row)])[0] if self.centers else 0.0

        def moments(block: Block) -> list[list[Value]]:
            centered = [value - rough for value in block.load(row)]
            return [centered, _products(centered, centered)]

        error, mean_square = _row_means(k, size, moments)
        error = error if self.centers else k.splat(0.0)
        var = mean_square - error * error
        var = k.where(var < 0.0, 0.0, var) + self.epsilon
        inverse = k.splat(1.0) / k.intrinsic(f"sqrt.v{k.lanes}f32", var.ir.type, var)
        return lambda block: [(x - rough - error) * inverse for x in block.load(row)], inverse


def _bands(x: jax.Array, scale: jax.Array) -> tuple[int, int]:
    """The rows, and how many of them a task does."""
    return x.size // scale.size, min(max(TASK_VALUES // scale.size, 8), MOST_TASK_ROWS)


def _products(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    return list(map(operator.mul, first, second))


def _row_means(
    k: Kernel, size: int, terms: Callable[[Block], Sequence[Sequence[Value]]]
) -> list[Value]:
    """The means along a row of one or two kinds of terms, in every lane."""
    width = ROW_LANES // k.lanes
    sums = [k.zeros(width) for _ in range(2)]
    for block in k.peeled_blocks(size, width):
        for totals, vectors in zip(sums, terms(block), strict=False):
            for total, term in zip(totals, block.zeroed(vectors), strict=True):
                total.set(total + term)
    return [_halved(k, totals) / float(size) for totals in sums]


def _halved(k: Kernel, vectors: Sequence[Value]) -> Value:
    """Adds the upper half of the lanes to the lower, until each lane has the sum of all."""
    while half := len(vectors) // 2:
        vectors = list(map(operator.add, vectors[:half], vectors[half:]))
    gaps = (k.lanes >> n for n in range(1, k.lanes.bit_length()))
    return functools.reduce(
        lambda v, gap: v + k.shuffled(v, v, [n ^ gap for n in range(k.lanes)]), gaps, vectors[0]
    )
