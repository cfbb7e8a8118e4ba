"""`max_pool` and `avg_pool`."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from purenet.kernels._operands import channels_last
from purenet.kernels._primitive import run
from purenet.kernels._window import Padding, Sizes, Window, per_axis, sliding, times
from purenet.kernels.pooling import ops


def max_pool(
    x: ArrayLike, window: Sequence[int], *, strides: Sizes | None = None, padding: Padding = "VALID"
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
    """
    x, pool = _checked("max_pool", x, window, strides, padding)
    return run(ops.MaxPool(pool), x)[0]


def avg_pool(
    x: ArrayLike, window: Sequence[int], *, strides: Sizes | None = None, padding: Padding = "VALID"
) -> jax.Array:
    """The mean of each window. Padding is left out of the count, unlike in Flax and PyTorch.

    The arguments and shapes are those of `max_pool`.

        y = pn.kernels.avg_pool(x, (2, 2))  # (8, 28, 28, 3) -> (8, 14, 14, 3)
    """
    x, pool = _checked("avg_pool", x, window, strides, padding)
    return run(ops.Average(pool), x)[0]


def pool_window(
    op: str,
    spatial: tuple[int, ...],
    window: Sequence[int],
    strides: Sizes | None,
    padding: Padding,
) -> Window:
    """Checks a pool's arguments, and returns its window over an input of size `spatial`."""
    _require_sequence(op, window)
    size = per_axis(op, "window", window, len(spatial))
    pool = sliding(op, spatial, size, size if strides is None else strides, padding)
    axes = zip(pool.input, pool.size, pool.strides, pool.padding, pool.output, strict=True)
    first_or_last_is_empty = (
        low >= n or (count - 1) * step >= low + length for length, n, step, (low, _), count in axes
    )
    if any(first_or_last_is_empty):
        raise ValueError(
            f"{op}: with padding {pool.padding}, a {times(size)} window over a {times(spatial)} "
            "input would hold nothing but padding; pad by less than the window's size"
        )
    return pool


def _checked(
    op: str, x: ArrayLike, window: Sequence[int], strides: Sizes | None, padding: Padding
) -> tuple[jax.Array, Window]:
    _require_sequence(op, window)
    x = channels_last(op, x, len(window), f"the window {tuple(window)}")
    return x, pool_window(op, x.shape[1:-1], window, strides, padding)


def _require_sequence(op: str, window: Sequence[int]) -> None:
    if not isinstance(window, Sequence):
        raise TypeError(
            f"{op}: window must be a tuple with a size for each spatial axis, "
            f"such as (2, 2), but got {window!r}"
        )
