"""The CPU's kernels for attention and its gradient. No matrix of logits leaves the cache.

A task holds the logits of a block of queries transposed, with a row for each key. So a query is one
lane, and its maximum and its total are taken down the rows. Keys go in chunks, and those that no
query of the block can see are left out. The gradient computes the weights again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._op import Arrays
from purenet.kernels.dot_attention.reference import Attended, Inputs
from purenet.kernels.native import bridge
from purenet.kernels.native.elementwise import exp
from purenet.kernels.native.loops import Array, Index, Kernel, Value, Variable
from purenet.kernels.native.matrices import Matrix, Tile, copy, multiply

QUERIES, KEYS = 48, 96  # In a block and in a chunk. Each processor's tiles divide both.
LOWEST = float(np.finfo(np.float32).min)


def attend(inputs: Inputs) -> Attended:
    (batch, queries, heads, size), keys = inputs.query.shape, inputs.key.shape[1]
    operands, blocks = _operands(inputs), -(-queries // QUERIES)

    def attention(k: Kernel, *arrays: Array) -> None:
        given = dict(zip([*operands, "result", "top", "total"], arrays, strict=True))
        example, head = k.task // blocks // heads, k.task // blocks % heads
        first = (blocks - 1 - k.task % blocks) * QUERIES  # Under `causal`, the longest first.
        block = _Queries(k, inputs, given, example, head, first)
        weights, sums = Matrix.scratch(k, keys, QUERIES, block.across), block.scratch(QUERIES)
        values, top, total = block.scratch(KEYS), block.lanes(LOWEST), block.lanes(0.0)
        for start, count in block.chunks():
            block.logits(weights.at(start), start, count)
            for lanes in block.vectors():
                highest = Variable(k, top.load(lanes))
                for key in k.range(start, start + count):
                    highest.set(k.maximum(weights.place(key).load(lanes), highest))
                top.store(lanes, highest)
        _fill(sums, QUERIES)
        for start, count in block.chunks():
            chunk, dropout = weights.at(start), block.matrix("dropout", start, count)
            for lanes in block.vectors():
                [part], most = k.zeros(1), top.load(lanes)
                for key in k.range(count):
                    weight = exp(chunk.place(key).load(lanes) - most)
                    part.set(part + weight)
                    chunk.place(key).store(lanes, _dropped(weight, dropout, key, lanes))
                total.store(lanes, total.load(lanes) + part)
            copy(values, block.of_keys("value").at(start), count, size)
            block.accumulate(sums, chunk.transposed, values, block.count, count)
        for n in k.range(block.count):
            divisor = k.where(total[n].equals(0.0), 1.0, total[n])
            block.of_queries("top").place(n)[0] = top[n]
            block.of_queries("total").place(n)[0] = divisor
            for features in k.peeled_blocks(size, 1):
                [vector] = features.load(sums.place(n))
                features.store(block.of_queries("result").place(n), [vector / k.splat(divisor)])

    results = [_floats(batch, queries, heads, width) for width in (size, 1, 1)]
    result, *rest = bridge.launch(attention, batch * heads * blocks, results, *operands.values())
    return Attended(result.astype(inputs.query.dtype), *rest)


def gradient(inputs: Inputs, attended: Attended, cotangent: jax.Array) -> Arrays:
    """A query whose cotangent is zero adds nothing, even if its logits overflowed."""
    (batch, queries, heads, size), (_, keys, key_heads, _) = inputs.query.shape, inputs.key.shape
    names, group = (*Attended._fields, "cotangent"), heads // key_heads
    operands = _operands(inputs)
    operands.update(zip(names, bridge.widened(*attended, cotangent), strict=True))

    def attention_gradient(k: Kernel, *arrays: Array) -> None:
        given = dict(zip([*operands, "of query", "of key", "of value"], arrays, strict=True))
        example, key_head = k.task // key_heads, k.task % key_heads
        along = Tile.of(size)
        of_keys = [Matrix.scratch(k, keys, size, along) for _ in range(2)]
        for matrix in of_keys:
            _fill(matrix, keys)
        for head in k.range(key_head * group, (key_head + 1) * group):
            for first in k.range(0, queries, QUERIES):
                _add_gradients(_Queries(k, inputs, given, example, head, first), *of_keys)
        for name, matrix in zip(("of key", "of value"), of_keys, strict=True):
            _store(_rows(given[name], inputs.key.shape, example, key_head), matrix, keys)

    results = [_floats(*x.shape) for x in (inputs.query, inputs.key, inputs.value)]
    found = bridge.launch(attention_gradient, batch * key_heads, results, *operands.values())
    return tuple(result.astype(inputs.query.dtype) for result in found)


def _add_gradients(block: "_Queries", of_key: Matrix, of_value: Matrix) -> None:
    """Stores the block's gradient, and adds its shares to those of the keys and values."""
    k, size, own = block.k, block.size, block.count
    query, cotangent, of_query = (block.scratch(QUERIES) for _ in range(3))
    weights, of_logits = (Matrix.scratch(k, KEYS, QUERIES, block.across) for _ in range(2))
    finite_keys = block.scratch(KEYS)
    copy(query, block.of_queries("query"), own, size, _finite)
    columns, top, mean = _cotangent_columns(block)
    copy(cotangent, columns.transposed, own, size)
    _fill(of_query, QUERIES)
    for start, count in block.chunks():
        block.logits(weights, start, count)
        values = block.of_keys("value").at(start)
        multiply(of_logits, values, columns, (count, size, own), block.across)
        dropout = block.matrix("dropout", start, count)
        for lanes in block.vectors():
            highest, average = top.load(lanes), mean.load(lanes)
            for key in k.range(count):
                weight = exp(weights.place(key).load(lanes) - highest)
                weight = k.where(highest.equals(math.inf), 0.0, weight)
                change = _dropped(of_logits.place(key).load(lanes), dropout, key, lanes) - average
                change = k.where(weight.equals(0.0), 0.0, weight * change * block.inputs.scale)
                of_logits.place(key).store(lanes, change)
                weights.place(key).store(lanes, _dropped(weight, dropout, key, lanes))
        copy(finite_keys, block.of_keys("key").at(start), count, size, _finite)
        block.accumulate(of_query, of_logits.transposed, finite_keys, own, count)
        block.accumulate(of_key.at(start), of_logits, query, count, own)
        block.accumulate(of_value.at(start), weights, cotangent, count, own)
    _store(block.of_queries("of query"), of_query, own)


def _cotangent_columns(block: "_Queries") -> tuple[Matrix, Array, Array]:
    """The cotangent over the total, transposed; each query's top; and its weights' mean cotangent.

    The top of a query whose cotangent is zero is infinite. One whose total is NaN has a top of 0.
    """
    k, top, total, mean = block.k, block.lanes(0.0), block.lanes(1.0), block.lanes(0.0)
    columns, results = block.columns("cotangent"), block.columns("result")
    for n in k.range(block.count):
        top[n], total[n] = (block.of_queries(name).place(n)[0] for name in ("top", "total"))
    for lanes in block.vectors():
        is_zero, [products] = Variable(k, k.splat(0.0).equals(0.0)), k.zeros(1)
        for n in k.range(block.size):
            is_zero.set(is_zero & columns.place(n).load(lanes).equals(0.0))
        divisor, highest = k.where(is_zero, 1.0, total.load(lanes)), top.load(lanes)
        for n in k.range(block.size):
            share = columns.place(n).load(lanes) / divisor
            columns.place(n).store(lanes, share)
            products.set(products.plus_product(share, results.place(n).load(lanes)))
        mean.store(lanes, products)
        top.store(lanes, k.where(is_zero, math.inf, k.where(divisor.equals(divisor), highest, 0.0)))
    return columns, top, mean


class _Queries:
    """A block of one head's queries, from `first` on."""

    def __init__(
        self,
        k: Kernel,
        inputs: Inputs,
        arrays: dict[str, Array],
        example: Index,
        head: Index,
        first: Index,
    ) -> None:
        self.k, self.inputs, self._arrays, self._place = k, inputs, arrays, (example, head, first)
        _, queries, _, self.size = inputs.query.shape
        self.count = k.minimum(queries - k.fixed(first), QUERIES)
        self.across, self.along = Tile.of(QUERIES), Tile.of(self.size)
        self._columns = self.columns("query")
        self._queries, self._keys = queries, inputs.key.shape[1]
        if inputs.lengths is not None:
            self._queries, self._keys = arrays["lengths"][example], arrays["key_lengths"][example]
        if inputs.causal:
            self._keys = k.minimum(self.count + first, self._keys)

    def of_queries(self, name: str) -> Matrix:
        example, head, first = self._place
        shape = *self.inputs.query.shape[:3], 1 if name in ("top", "total") else self.size
        return _rows(self._arrays[name], shape, example, head).at(first)

    def of_keys(self, name: str) -> Matrix:
        (example, head, _), shape = self._place, self.inputs.key.shape
        group = self.inputs.query.shape[2] // shape[2]
        return _rows(self._arrays[name], shape, example, head // group)

    def columns(self, name: str) -> Matrix:
        """A transposed copy of the block's rows."""
        columns = Matrix.scratch(self.k, self.size, QUERIES, self.across)
        copy(columns, self.of_queries(name).transposed, self.size, self.count)
        return columns

    def matrix(self, name: str, start: Index, count: Index) -> Matrix | None:
        """A transposed copy of a chunk of the mask, the bias or the dropout, if there is one."""
        if name not in self._arrays:
            return None
        shape, number = (*getattr(self.inputs, name).shape[:3], self.inputs.key.shape[1]), 0
        for place, length in zip(self._place, shape, strict=False):
            number = number * length + (place if length > 1 else 0)
        row_step = shape[3] if shape[2] > 1 else 0
        rows = Matrix(self._arrays[name].at(number * shape[3]), shape[3], row_step)
        columns = Matrix.scratch(self.k, KEYS, QUERIES)
        copy(columns, rows.transposed.at(start), count, self.count)
        return columns

    def scratch(self, rows: int) -> Matrix:
        return Matrix.scratch(self.k, rows, self.size, self.along)

    def accumulate(self, sums: Matrix, a: Matrix, b: Matrix, rows: Index, depth: Index) -> None:
        """`sums += a @ b`, where the columns are the head's features."""
        multiply(sums, a, b, (rows, depth, self.size), self.along, addend=sums)

    def lanes(self, value: float) -> Array:
        """Memory with this value for each query."""
        array = self.k.scratch(QUERIES)
        for lanes in range(0, QUERIES, self.k.lanes):
            array.store(lanes, self.k.splat(value))
        return array

    def vectors(self) -> Iterator[Index]:
        return self.k.range(0, self.count, self.k.lanes)

    def chunks(self) -> Iterator[tuple[Index, Index]]:
        """A loop over the keys that the block may see: a chunk's first, and how many it has."""
        for start in self.k.range(0, self._keys, KEYS):
            yield start, self.k.minimum(self._keys - start, KEYS)

    def logits(self, logits: Matrix, start: Index, count: Index) -> None:
        """Stores those of a chunk of keys, as `reference.logits` defines them."""
        k, keys = self.k, self.of_keys("key").at(start)
        multiply(logits, keys, self._columns, (count, self.size, self.count), self.across)
        mask, bias = (self.matrix(name, start, count) for name in ("mask", "bias"))
        for lanes in self.vectors():
            query = k.lane_numbers() + k.splat(self._place[2] + lanes)
            seen = query + 1 if self.inputs.causal else k.splat(self._keys)
            seen = k.where(query < k.splat(self._queries), seen, 0)
            for key in k.range(count):
                logit = logits.place(key).load(lanes) * self.inputs.scale
                is_seen = k.splat(start + key) < seen
                if mask is not None:
                    is_seen &= mask.place(key).load(lanes) > 0.0
                if bias is not None:
                    logit += (term := bias.place(key).load(lanes))
                    is_seen &= ~term.equals(-math.inf)
                logits.place(key).store(lanes, k.where(is_seen, logit, -math.inf))


def _operands(inputs: Inputs) -> dict[str, jax.Array]:
    """The arrays that are given, in float32 but for the lengths. Each matrix has all keys."""
    given = {name: x for name, x in inputs._asdict().items() if hasattr(x, "ndim")}
    for name in given.keys() & {"mask", "bias", "dropout"}:
        given[name] = jnp.broadcast_to(given[name], (*given[name].shape[:3], inputs.key.shape[1]))
    return {name: x if x.ndim == 1 else x.astype(np.float32) for name, x in given.items()}


def _rows(array: Array, shape: Sequence[int], example: Index, head: Index) -> Matrix:
    """One head of one example of an array of (batch, steps, heads, size)."""
    _, steps, heads, size = shape
    return Matrix(array.at((example * (steps * heads) + head) * size), size, heads * size)


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _finite(value: Value) -> Value:
    return value.k.where((value - value).equals(0.0), value, 0.0)


def _dropped(value: Value, dropout: Matrix | None, key: Index, lanes: Index) -> Value:
    return value if dropout is None else value * dropout.place(key).load(lanes)


def _fill(matrix: Matrix, rows: int) -> None:
    """Fills scratch memory with zeros."""
    k = matrix.array.k
    for first in k.range(0, rows * matrix.row_step, k.lanes):
        matrix.array.store(first, k.splat(0.0))


def _store(target: Matrix, source: Matrix, rows: Index) -> None:
    k = target.array.k
    for row in k.range(rows):
        for block in k.peeled_blocks(target.columns, 1):
            block.store(target.place(row), block.load(source.place(row)))
