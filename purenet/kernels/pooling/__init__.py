"""`max_pool`, `avg_pool` and their ops.

A max pool's "winners" are its argmax indices: the row-major number of the maximum's cell in each
window, or -1 for none. Given them the pool is the linear `Select`, whose transpose is `Scatter`.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from purenet.kernels import _op, _window
from purenet.kernels._op import Arrays, Form, Op, Shaped, Tangents, Target
from purenet.kernels._primitive import Linear, run
from purenet.kernels._window import Padding, Sizes, Window, per_axis, sliding, times, window_over
from purenet.kernels.pooling import reference

MOST_CELLS = 64  # A kernel unrolls its window.
LEAST_TILE = 128  # Elements at one position that give each of a block's lanes some work.


def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> jax.Array:
    """The maximum of each window.

    Of tied cells, only the first (row-major) gets the gradient. Padding never wins, and NaN always
    does.

        y = pn.kernels.max_pool(x, (3, 3), strides=2, padding="SAME")

    Args:
        x: floats, (batch, *spatial, channels).
        window: a size for each of the 1 to 3 spatial axes.
        strides: one for all axes or one for each; by default the window's sizes.
        padding: "VALID", "SAME", an integer, or a (low, high) pair for each axis.
        dilation: the distance between a window's cells.
        ceil_mode: keeps a last window that reaches past the padding, if it starts before the
            input's end, as PyTorch does.
    """
    x, pool = _checked("max_pool", x, window, strides, padding, dilation, ceil_mode)
    return run(MaxPool(pool), x)[0]


def avg_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> jax.Array:
    """The mean of each window. Padding is left out of the count, unlike in Flax and PyTorch.

        y = pn.kernels.avg_pool(x, (2, 2))  # (8, 28, 28, 3) -> (8, 14, 14, 3)

    Args:
        x, window, strides, padding, dilation, ceil_mode: as in `max_pool`.
        count_padding: counts the padding as zeros, but never what `ceil_mode` adds.
    """
    x, pool = _checked("avg_pool", x, window, strides, padding, dilation, ceil_mode)
    if count_padding:
        zeros = window_over("avg_pool", pool.input, pool.size, pool.strides, padding, dilation)
        x = jnp.pad(x, ((0, 0), *zeros.padding, (0, 0)))
        beyond = tuple((0, a - b) for a, b in zip(pool.padded, zeros.padded, strict=True))
        pool = dataclasses.replace(pool, input=zeros.padded, padding=beyond)
    return run(Average(pool), x)[0]


def pool_window(
    op: str,
    spatial: tuple[int, ...],
    window: Sequence[int],
    strides: Sizes | None,
    padding: Padding,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Window:
    """Checks a pool's arguments, and returns its window over an input of size `spatial`."""
    size = per_axis(op, "window", _as_tuple(op, window), len(spatial))
    strides = size if strides is None else strides
    if ceil_mode:
        pool = window_over(op, spatial, size, strides, padding, dilation)
        padding = tuple(map(_padding_to_round_up, spatial, pool.reach, pool.strides, pool.padding))
    pool = sliding(op, spatial, size, strides, padding, dilation)
    if not all(along.all() for along in reference.counts_by_axis(pool)):
        raise ValueError(
            f"{op}: with padding {pool.padding}, a {times(pool.size)} window over a "
            f"{times(spatial)} input would hold nothing but padding; pad by less than the "
            "window's size"
        )
    return pool


def _padding_to_round_up(
    length: int, extent: int, stride: int, padding: tuple[int, int]
) -> tuple[int, int]:
    low, high = padding
    missing = (extent - low - length - high) % stride
    last_start = length + high + missing - extent
    return low, high + missing * (last_start < length)


def _checked(
    op: str, x: ArrayLike, window: Sequence[int], *options: Any
) -> tuple[jax.Array, Window]:
    """x and its pool. The `options` are those of `pool_window`."""
    x = _window.channels_last(op, x, len(_as_tuple(op, window)), f"the window {tuple(window)}")
    return x, pool_window(op, x.shape[1:-1], window, *options)


def _as_tuple(op: str, window: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(window, Sequence):
        raise TypeError(
            f"{op}: window must be a tuple with a size for each spatial axis, "
            f"such as (2, 2), but got {window!r}"
        )
    return tuple(window)


@dataclasses.dataclass(frozen=True)
class Pool(Op):
    """`function` names it in `reference.py` and `native.py`, and `kernel` in `gpu.py`."""

    name: ClassVar[str]
    function: ClassVar[str]
    kernel: ClassVar[str]

    pool: Window

    def __str__(self) -> str:
        return f"{self.name} ({self.pool})"

    @property
    def pool_cells(self) -> int:
        return self.pool.cells

    @property
    def tiles(self) -> tuple[int, ...]:
        """The elements in a tile of the GPU kernel, with the default first."""
        return (1024, 512, 2048) if self.pool.cells <= 9 else (128, 256)

    def reference(self, *arrays: jax.Array) -> Arrays:
        return (getattr(reference, self.function)(self.pool, *arrays),)

    def native(self, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.pooling import native

        if isinstance(self, MaxPool):
            return native.maximum(self.pool, *arrays, with_winners=self.with_winners)
        return (getattr(native, self.function)(self.pool, *arrays),)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.pooling import gpu

        results = jax.eval_shape(self.reference, *arrays)
        return gpu.launch(getattr(gpu, self.kernel), tile, self.pool, arrays, results)

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        if target.name == "cpu":
            kernel = None if isinstance(self, Select) else self.native
            return _op.generated(target, arrays, kernel, otherwise=self.reference)
        refusal = _op.pallas_refusal(self, target, arrays)
        if self.pool.cells > MOST_CELLS or self.pool.reach != self.pool.size:
            refusal = refusal or f"the kernels take up to {MOST_CELLS} cells, and no dilation"
        if refusal:
            return [Form("pallas", self.reference, refusal=refusal)]
        batch, *_, channels = arrays[0].shape
        objection = None
        if channels % 8 or batch * channels < LEAST_TILE:
            objection = "so few images or such a number of channels would leave most lanes idle"
        return _op.pallas({tile: partial(self.gpu, tile) for tile in self.tiles}, objection)


@dataclasses.dataclass(frozen=True)
class MaxPool(Pool):
    """x -> the maxima, and if `with_winners` (which only derivatives need) the winners."""

    function, kernel = "maximum", "max_pool"

    with_winners: bool = False

    def __str__(self) -> str:
        return f"max_pool{' with winners' if self.with_winners else ''} ({self.pool})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        if self.with_winners:
            return reference.maximum_and_winners(self.pool, *arrays)
        return super().reference(*arrays)

    def jvp(self, primals: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, Tangents]:
        y, winners = run(MaxPool(self.pool, with_winners=True), *primals)
        [tangent] = run(Select(self.pool), tangents[0], winners)
        return ((y, winners), (tangent, None)) if self.with_winners else ((y,), (tangent,))


class LinearPool(Pool, Linear):
    def jvp(self, primals: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, Tangents]:
        return run(self, *primals), run(self, tangents[0], *primals[1:])


class Select(LinearPool):
    """x, winners -> each window's winning cell."""

    name, function, kernel = "max_pool tangent", "select", "pool_select"


class Scatter(LinearPool, transposes=Select):
    """The pooled gradient, winners -> the input's gradient."""

    name, function, kernel = "max_pool gradient", "scatter", "max_pool_gradient"


class Average(LinearPool):
    name, function, kernel = "avg_pool", "average", "avg_pool"


class AverageGradient(LinearPool, transposes=Average):
    name, function, kernel = "avg_pool gradient", "average_gradient", "avg_pool_gradient"
