"""Attention one tile of its matrix at a time, so that memory is linear in the length.

A tile pairs a block of queries with a block of keys, for all examples and heads. One loop visits
the tiles, and under `causal` leaves out those above the diagonal. The forward pass keeps a running
softmax, and the gradient computes each tile's weights again from its statistics.

Every product has the form (..., m, k) @ (..., k, n), for XLA copies a batched operand that is in
any other order. So no tile is transposed: only queries, keys and values are, once, before the loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purenet.core import wide_type
from purenet.kernels._op import Arrays, round_up
from purenet.kernels.dot_attention import reference
from purenet.kernels.dot_attention.reference import Attended, Inputs

ALIGNMENT = 8  # Of a block's size, for whole vectors.


def attend(inputs: Inputs, block: int | None) -> Attended:
    """`block` is the most queries or keys in a tile; None makes the whole matrix one tile."""
    tiles = _Tiles(inputs, block)
    values = tiles.keys.split(inputs.value)

    def step(i: Any, j: Any, state: Arrays) -> Arrays:
        scores = tiles.logits(i, j)
        sums, top, total = (_at(x, i) for x in state)
        higher = lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
        weights = jnp.exp(scores - higher)
        new_sums = _product(tiles.dropped(weights, i, j), _at(values, j))
        new_total = weights.sum(-1, keepdims=True)
        if tiles.count > 1:
            fade = jnp.exp(top - higher)
            new_sums, new_total = new_sums + fade * sums, new_total + fade * total
        updates = zip(state, (new_sums, higher, new_total), strict=True)
        return tuple(_replaced(x, i, new) for x, new in updates)

    zeros = jnp.zeros(tiles.query.shape, tiles.wide)
    lowest = jnp.full_like(zeros[..., :1], jnp.finfo(tiles.wide).min)
    sums, top, total = tiles.visit(step, (zeros, lowest, zeros[..., :1]))
    total = reference.nonzero(total)
    result = (sums / total).astype(inputs.query.dtype)
    return Attended(*map(tiles.queries.join, (result, top, total)))


def gradient(
    inputs: Inputs, block: int | None, attended: Attended, cotangent: jax.Array, of_bias: bool
) -> Arrays:
    """The cotangents of query, key and value, and if `of_bias` each example's for the bias.

    A query whose cotangent is zero adds nothing, even if its logits overflowed. The logits come
    from the operands as they are, so that with one tile XLA can reuse those of the forward pass.
    """
    tiles = _Tiles(inputs, block)
    queries, keys, factor = tiles.queries, tiles.keys, tiles.query.dtype
    counts = (cotangent != 0).any(-1, keepdims=True)
    # Dividing the cotangent by the total saves dividing each weight.
    cotangent = jnp.where(counts, cotangent.astype(tiles.wide) / attended.total, 0).astype(factor)
    mean = (cotangent.astype(tiles.wide) * attended.result.astype(tiles.wide)).sum(-1)
    top, mean, cotangent = map(queries.split, (attended.top, mean[..., None], cotangent))
    counts = queries.split(counts.astype(tiles.wide)) != 0
    cotangent_columns, query_columns = cotangent.mT, reference.finite(tiles.query).mT
    key, value_columns = reference.finite(keys.split(inputs.key)), keys.columns(inputs.value)

    def step(i: Any, j: Any, state: Arrays) -> Arrays:
        weights = jnp.where(_at(counts, i), jnp.exp(tiles.logits(i, j) - _at(top, i)), 0)
        of_weights = tiles.dropped(_product(_at(cotangent, i), _at(value_columns, j)), i, j)
        change = of_weights - _at(mean, i)
        of_logits = jnp.where(weights == 0, 0, weights * change)  # A weight of 0 cancels a NaN.
        narrow, kept = of_logits.astype(factor), tiles.dropped(weights, i, j).astype(factor)
        return (
            _added(state[0], i, _product(narrow, _at(key, j))),
            _added(state[1], j, _product(_at(query_columns, i), narrow)),
            _added(state[2], j, _product(_at(cotangent_columns, i), kept)),
            *(tiles.with_part_added(bias, i, j, of_logits) for bias in state[3:]),
        )

    shapes = [tiles.query.shape, value_columns.shape, value_columns.shape]
    if of_bias:
        shapes.append((inputs.query.shape[0], *tiles.inputs.bias.shape[1:]))
    query, key, value, *bias = tiles.visit(step, tuple(jnp.zeros(s, tiles.wide) for s in shapes))
    results = (
        queries.join(query * inputs.scale),
        keys.join(key.mT * tiles.inputs.scale),
        keys.join(value.mT),
    )
    return (
        *(result.astype(inputs.query.dtype) for result in results),
        *(b[:, :, : inputs.bias.shape[2], : inputs.bias.shape[3]] for b in bias),
    )


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """`length` steps in `count` blocks of `size`. The heads of a `group` share their keys."""

    length: int
    count: int
    size: int
    group: int

    @classmethod
    def of(cls, length: int, most: int | None, group: int = 1) -> "_Blocks":
        if most is None or length <= most:
            return cls(length, 1, length, group)
        count = -(-length // most)
        return cls(length, count, min(most, round_up(-(-length // count), ALIGNMENT)), group)

    @property
    def padding(self) -> int:
        return self.count * self.size - self.length

    def split(self, x: jax.Array) -> jax.Array:
        """(batch, length, heads, width) -> (count, batch, key heads, group * size, width)."""
        batch, _, heads, width = x.shape
        x = self._transposed(x, 0, 2, 1, 3)
        return x.reshape(self.count, batch, heads // self.group, self.group * self.size, width)

    def columns(self, x: jax.Array) -> jax.Array:
        """`split(x).mT`, for keys and values."""
        return self._transposed(x, 0, 2, 3, 1)

    def join(self, x: jax.Array) -> jax.Array:
        """Undoes `split`."""
        _, batch, key_heads, _, width = x.shape
        heads = key_heads * self.group
        if self.count == 1:
            return x.reshape(batch, heads, self.size, width).swapaxes(1, 2)
        x = x.reshape(self.count, batch, heads, self.size, width).transpose(1, 0, 3, 2, 4)
        return x.reshape(batch, self.count * self.size, heads, width)[:, : self.length]

    def _transposed(self, x: jax.Array, *order: int) -> jax.Array:
        """The blocks, each with its axes in this order."""
        x = x.astype(reference.factor_type(x))
        if self.count == 1:  # With a reshape first, XLA would copy a decoder's cache in every step.
            return x.transpose(order)[None]
        x = jnp.pad(x, ((0, 0), (0, self.padding), (0, 0), (0, 0)))
        x = x.reshape(x.shape[0], self.count, self.size, *x.shape[2:])
        return x.transpose(1, *(axis + (axis > 0) for axis in order))


class _Tiles:
    """Tile (i, j) pairs block i of the queries with block j of the keys."""

    def __init__(self, inputs: Inputs, block: int | None) -> None:
        batch, queries, heads, _ = inputs.query.shape
        _, keys, key_heads, _ = inputs.key.shape
        self.queries = _Blocks.of(queries, block, heads // key_heads)
        self.keys = _Blocks.of(keys, block)
        self.count, self.wide = self.queries.count * self.keys.count, wide_type(inputs.query)
        self.query = self.queries.split(inputs.query)
        self.key_columns = self.keys.columns(inputs.key)
        if self.query.dtype == self.wide:  # Saves a pass over each tile, where it rounds little.
            self.query, inputs = self.query * inputs.scale, inputs._replace(scale=1.0)
        if inputs.lengths is None and (self.queries.padding or self.keys.padding):
            lengths, key_lengths = (jnp.full(batch, n, "int32") for n in (queries, keys))
            inputs = inputs._replace(lengths=lengths, key_lengths=key_lengths)
        mask, bias, dropout = map(self._padded, (inputs.mask, inputs.bias, inputs.dropout))
        self.inputs = inputs._replace(mask=mask, bias=bias, dropout=dropout)

    def visit(self, step: Callable[[Any, Any, Arrays], Arrays], state: Arrays) -> Arrays:
        if self.count == 1:
            return step(0, 0, state)
        wanted = np.ones((self.queries.count, self.keys.count))
        pairs = np.argwhere(np.tril(wanted) if self.inputs.causal else wanted).astype(np.int32)
        return lax.scan(lambda state, pair: (step(pair[0], pair[1], state), None), state, pairs)[0]

    def logits(self, i: Any, j: Any) -> jax.Array:
        """(batch, key heads, group * queries, keys)."""
        products = _product(_at(self.query, i), _at(self.key_columns, j))
        mask, bias = (self.part(x, i, j) for x in (self.inputs.mask, self.inputs.bias))
        inputs = self.inputs._replace(mask=mask, bias=bias)
        first_query, first_key = i * self.queries.size, j * self.keys.size
        scores = reference.logits(inputs, self.by_head(products), first_query, first_key)
        return scores.reshape(products.shape)

    def dropped(self, tile: jax.Array, i: Any, j: Any) -> jax.Array:
        """The tile times dropout's factors, if there are any."""
        if self.inputs.dropout is None:
            return tile
        return (self.by_head(tile) * self.part(self.inputs.dropout, i, j)).reshape(tile.shape)

    def by_head(self, tile: jax.Array) -> jax.Array:
        """(batch, heads, queries, keys)."""
        heads = self.inputs.query.shape[2]
        return tile.reshape(tile.shape[0], heads, self.queries.size, self.keys.size)

    def _padded(self, matrix: Any) -> Any:
        """A matrix of the inputs, with whole blocks along the axes that it does not broadcast."""
        if matrix is None:
            return None
        axes = zip(matrix.shape[2:], (self.queries, self.keys), strict=True)
        return jnp.pad(matrix, [(0, 0), (0, 0), *((0, b.padding * (n != 1)) for n, b in axes)])

    def part(self, matrix: Any, i: Any, j: Any) -> Any:
        """What a padded matrix holds for one tile."""
        return None if matrix is None else lax.dynamic_slice(matrix, *self._window(matrix, i, j))

    def with_part_added(self, matrix: jax.Array, i: Any, j: Any, tile: jax.Array) -> jax.Array:
        """The transpose of `part` and its broadcast."""
        starts, sizes = self._window(matrix, i, j)
        summed = self.by_head(tile).sum([n for n in (1, 2, 3) if sizes[n] == 1], keepdims=True)
        return lax.dynamic_update_slice(matrix, self.part(matrix, i, j) + summed, starts)

    def _window(self, matrix: jax.Array, i: Any, j: Any) -> tuple[list[Any], list[int]]:
        rows, columns = map(min, matrix.shape[2:], (self.queries.size, self.keys.size))
        starts = 0, 0, i * rows, j * columns  # On an axis that broadcasts, XLA clamps them to 0.
        return [jnp.asarray(start, "int32") for start in starts], [*matrix.shape[:2], rows, columns]


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return reference.product("bhmk,bhkn->bhmn", left, right)


def _at(blocks: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(blocks, index, keepdims=False, allow_negative_indices=False)


def _added(blocks: jax.Array, index: Any, term: jax.Array) -> jax.Array:
    return _replaced(blocks, index, _at(blocks, index) + term)


def _replaced(blocks: jax.Array, index: Any, block: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(blocks, block, index, 0, allow_negative_indices=False)
