"""Pooling in plain XLA. A winner is a cell's row-major number in its window, or -1 for none."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from purenet.core import wide
from purenet.kernels._window import Window


def winner_dtype(pool: Window) -> DTypeLike:
    return jnp.int8 if pool.cells <= 128 else jnp.int32


def maximum(pool: Window, x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, _lowest(x.dtype), lax.max, *_geometry(pool))


def maximum_and_winners(pool: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def beats(challenger: jax.Array, holder: jax.Array) -> jax.Array:  # NaN beats any number.
        return (challenger > holder) | ((challenger != challenger) & (holder == holder))

    def better(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        takes = beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1]))
        return lax.select(takes, b[0], a[0]), lax.select(takes, b[1], a[1])

    count = math.prod(pool.input)
    numbers = jnp.broadcast_to(lax.iota("int32", count).reshape(*pool.input, 1), x.shape)
    padding = _lowest(x.dtype), np.int32(count)  # It loses even a tie with -inf.
    y, number = lax.reduce_window((x, numbers), padding, better, *_geometry(pool))
    winners: Any = 0
    for axis in range(pool.rank):
        position = number // math.prod(pool.input[axis + 1 :]) % pool.input[axis]
        start = lax.broadcasted_iota("int32", y.shape, axis + 1) * pool.strides[axis]
        offset = position - start + pool.padding[axis][0]
        winners = winners * pool.size[axis] + offset // pool.dilation[axis]
    return y, winners.astype(winner_dtype(pool))


def scatter(pool: Window, values: jax.Array, winners: jax.Array) -> jax.Array:
    """Adds each of `values` to the cell that won its window.

    Each input axis is written as (stride number, place in the stride), which needs no scattered
    writes. A window reaches into `overlap` strides along an axis, and each of those gives a term.
    """
    margins = [(0, 0), *((n - 1, n - 1) for n in pool.overlap), (0, 0)]
    if max(pool.overlap) > 1:
        values, winners = jnp.pad(values, margins), jnp.pad(winners, margins)
    places = range(2, 2 * pool.rank + 1, 2)
    terms = []
    for shift in itertools.product(*map(range, pool.overlap)):
        axes = zip(shift, pool.overlap, pool.output, strict=True)
        part = (slice(None), *(slice(n - 1 - s, count + 2 * n - 2 - s) for s, n, count in axes))
        cells = _cell_numbers(pool, shift)
        if (cells < 0).all():  # This stride lies in a gap of dilation.
            continue
        wanted = jnp.expand_dims(winners[part], places) == cells
        terms.append(jnp.where(wanted, jnp.expand_dims(values[part], places), 0))
    total = functools.reduce(operator.add, (term.astype(wide(values.dtype)) for term in terms))
    covered = [math.prod(total.shape[n - 1 : n + 1]) for n in places]
    x = total.astype(values.dtype).reshape(total.shape[0], *covered, total.shape[-1])
    sizes = zip(pool.input, covered, pool.padding, strict=True)
    return padded(x, [(-low, length + low - have) for length, have, (low, _) in sizes])


def select(pool: Window, x: jax.Array, winners: jax.Array) -> jax.Array:
    """The cell of each window that `winners` names; 0 where it names none."""
    return transposed(lambda values: scatter(pool, values, winners), winners.shape, x)


def average(pool: Window, x: jax.Array) -> jax.Array:
    sums = lax.reduce_window(x.astype(wide(x.dtype)), 0.0, lax.add, *_geometry(pool))
    return (sums / counts(pool).astype(sums.dtype)).astype(x.dtype)


def average_gradient(pool: Window, gradient: jax.Array) -> jax.Array:
    shape = gradient.shape[0], *pool.input, gradient.shape[-1]
    return transposed(functools.partial(average, pool), shape, gradient)


def transposed(linear: Callable[..., jax.Array], shape: Sequence[int], y: jax.Array) -> jax.Array:
    """Applies to y the transpose of a linear function of one array of `shape`."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, y.dtype))(y)[0]


def padded(x: jax.Array, pairs: Iterable[Sequence[int]]) -> jax.Array:
    """Pads each spatial axis with (low, high) zeros. A negative number crops."""
    widths = [(low, high, 0) for low, high in [(0, 0), *pairs, (0, 0)]]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def counts(pool: Window) -> np.ndarray:
    """The cells of each window that are not padding, shaped to broadcast with a result."""
    along = [n[:1] if (n == n[0]).all() else n for n in counts_by_axis(pool)]
    return functools.reduce(np.multiply.outer, along)[None, ..., None]


def counts_by_axis(pool: Window) -> Iterator[np.ndarray]:
    for axis, length in enumerate(pool.input):
        start = np.arange(pool.output[axis]) * pool.strides[axis] - pool.padding[axis][0]
        cells = np.arange(pool.size[axis]) * pool.dilation[axis]
        yield np.searchsorted(cells, length - start) - np.searchsorted(cells, -start)


def _lowest(dtype: DTypeLike) -> np.ndarray:
    """-inf, or the least value of an 8-bit float that has no infinity."""
    return np.fmin(np.array(-np.inf, dtype), jnp.finfo(dtype).min)


def _geometry(pool: Window) -> tuple[Any, ...]:
    padding = ((0, 0), *pool.padding, (0, 0))
    return (1, *pool.size, 1), (1, *pool.strides, 1), padding, None, (1, *pool.dilation, 1)


def _cell_numbers(pool: Window, shift: tuple[int, ...]) -> np.ndarray:
    """The cell at each place of a stride, `shift` strides into a window; -2 where none is."""
    numbers = np.full(np.multiply(pool.overlap, pool.strides), -2, winner_dtype(pool))
    cells = tuple(slice(0, *axis) for axis in zip(pool.reach, pool.dilation, strict=True))
    numbers[cells] = np.arange(pool.cells).reshape(pool.size)
    part = numbers[tuple(slice(s * n, s * n + n) for s, n in zip(shift, pool.strides, strict=True))]
    return np.expand_dims(part, (0, *range(1, 2 * pool.rank, 2), -1))
