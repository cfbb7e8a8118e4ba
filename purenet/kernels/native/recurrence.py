"""The CPU's kernels for a recurrent layer's whole sequence, with any cell.

A task takes some examples through all steps, so threads never wait for each other. At each step it
multiplies, and then runs the cell on sums that are still in the cache. The backward kernel leaves
the gradients of all steps' sums, from which the weights' follow as single products.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._op import Arrays, Tangents
from purenet.kernels.native import bridge, dense, matrices
from purenet.kernels.native.elementwise import evaluated
from purenet.kernels.native.loops import Array, Block, Index, Kernel, Value
from purenet.kernels.native.matrices import Matrix, Tile
from purenet.kernels.native.sums import sum_of_rows

MOST_EXAMPLES = 72  # In a task.


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The operands are kernel, recurrent kernel, bias, x, real, the first carry and the extras.

    x, real and the extras have time first. The results are the last carry and every step's output;
    and if they are kept, each step's output before it and what its cell keeps.
    """

    step: Callable[..., Any]
    tangent: Callable[..., Any]
    carried: int
    reverse: bool

    def forward(self, operands: Arrays, keeps: bool) -> Arrays:
        kernel, recurrent, bias, x, real, *rest = bridge.widened(*operands)
        (inputs, all_sums), size, carried = kernel.shape, len(recurrent), self.carried
        plan, gates = _Plan.of(x, size, all_sums, self.reverse), range(0, all_sums, size)
        shapes = [0.0] * carried, [0.0] * len(gates), *[0.0] * len(rest[carried:])
        kept = 1 + len(jax.eval_shape(self.step, *shapes)[1]) if keeps else 0

        def recurrence(k: Kernel, *given: Array) -> None:
            kernel, recurrent, bias, x, real, *arrays = given
            first_carry, extras = arrays[:carried], arrays[carried : len(rest)]
            carry, histories = arrays[len(rest) :][:carried], arrays[len(rest) + carried :]
            first, _ = plan.examples(k)
            plan.start(k, carry, first_carry)
            sums = Matrix.scratch(k, plan.band, all_sums, plan.tile)
            copied_bias = Matrix.scratch(k, 1, all_sums, plan.tile)
            matrices.copy(copied_bias, Matrix(bias, all_sums, 0), 1, all_sums)
            biases = dataclasses.replace(copied_bias, row_step=0)
            for row in plan.steps(k, backward=False):
                plan.multiply(sums, Matrix(x, inputs, inputs).at(row), kernel, all_sums, biases)
                outputs = Matrix(carry[-1], size, size).at(first)
                plan.multiply(sums, outputs, recurrent, all_sums, sums)
                for n, block in plan.vectors(k):
                    own, now = (first + n) * size, (row + n) * size
                    old = _loaded(block, carry, own)
                    totals = [block.load(sums.place(n, gate))[0] for gate in gates]
                    new, saved = evaluated(k, self.step, old, totals, *_loaded(block, extras, now))
                    is_real = k.splat(real[row + n]) > 0.0
                    new = [k.where(is_real, *pair) for pair in zip(new, old, strict=True)]
                    _store(block, carry, own, new)
                    _store(block, histories, now, [new[-1], old[-1], *saved][: len(histories)])

        history = jax.ShapeDtypeStruct((*x.shape[:2], size), np.float32)
        last = jax.ShapeDtypeStruct(history.shape[1:], np.float32)
        results = [last] * carried + [history] * (1 + kept)
        weights = (matrices.packed(matrix, plan.tile) for matrix in (kernel, recurrent))
        return bridge.launch(recurrence, plan.tasks, results, *weights, bias, x, real, *rest)

    def backward(self, known: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Tangents:
        (kernel, recurrent, _, x, real), carried = known[:5], self.carried
        before, *kept = known[len(wanted) :]
        (size, all_sums), extras = recurrent.shape, len(wanted) - 5 - carried
        plan, gates = _Plan.of(x, size, size, self.reverse), range(0, all_sums, size)

        def pulled_back(kept: Any, of_new: Any, real: jax.Array) -> Any:
            """The cotangents of the old carry, the sums and the extras."""

            def tangent(carry: Any, *others: Any) -> list[jax.Array]:
                pairs = zip(self.tangent(kept, carry, *others), carry, strict=True)
                return [jnp.where(real > 0, new, old) for new, old in pairs]

            _, pull_back = jax.vjp(tangent, [real] * carried, [real] * len(gates), *[real] * extras)
            return pull_back(of_new)

        def recurrence_gradient(k: Kernel, recurrent: Array, real: Array, *arrays: Array) -> None:
            of_last, of_outputs = arrays[:carried], arrays[carried]
            saved = arrays[carried + 1 :][: len(kept)]
            of_sums, *results = arrays[carried + 1 + len(kept) :]
            of_carry, of_extras = results[:carried], results[carried:]
            first, _ = plan.examples(k)
            plan.start(k, of_carry, of_last)
            for row in plan.steps(k, backward=True):
                for n, block in plan.vectors(k):
                    own, now = (first + n) * size, (row + n) * size
                    of_new = _loaded(block, of_carry, own)
                    of_new[-1] += block.load(of_outputs.at(now))[0]
                    arguments = _loaded(block, saved, now), of_new, k.splat(real[row + n])
                    of_old, of_gates, *of_extra = evaluated(k, pulled_back, *arguments)
                    _store(block, of_carry, own, of_old)
                    each_gate = [of_sums.at(gate) for gate in gates]
                    _store(block, each_gate, (row + n) * all_sums, of_gates)
                    _store(block, of_extras, now, of_extra)
                left = Matrix(of_sums, all_sums, all_sums).at(row)
                result = Matrix(of_carry[-1], size, size).at(first)
                plan.multiply(result, left, recurrent, size, result)

        shapes = [
            (x.size // x.shape[2], all_sums),
            *[before.shape[1:]] * carried,
            *[before.shape] * extras,
        ]
        of_sums, *others = bridge.launch(
            recurrence_gradient,
            plan.tasks,
            [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes],
            *bridge.widened(matrices.packed(recurrent.T, plan.tile), real, *cotangents, *kept),
        )
        narrow = of_sums.astype(x.dtype)
        return [
            dense.product(jax.lax.collapse(x, 0, 2), narrow, (0, 0)) if wanted[0] else None,
            dense.product(jax.lax.collapse(before, 0, 2), narrow, (0, 0)) if wanted[1] else None,
            sum_of_rows(of_sums) if wanted[2] else None,
            dense.product(narrow, kernel, (1, 1)).reshape(x.shape) if wanted[3] else None,
            None,
            *others,
        ]


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A task has a `band` of the batch. A row is one example at one step."""

    length: int
    batch: int
    size: int
    reverse: bool
    band: int
    tile: Tile

    @classmethod
    def of(cls, x: jax.Array, size: int, columns: int, reverse: bool) -> "_Plan":
        length, batch = x.shape[:2]
        tile = Tile.of(columns, -(-batch // bridge.MOST_THREADS))

        def cost(band: int) -> int:
            """Of the slowest thread. Reading the weights takes as long as two examples."""
            return -(-batch // (band * bridge.MOST_THREADS)) * (band + 2)

        band = min(range(tile.rows, MOST_EXAMPLES + 1, tile.rows), key=cost)
        return cls(length, batch, size, reverse, band, tile)

    @property
    def tasks(self) -> int:
        return -(-self.batch // self.band)

    def examples(self, k: Kernel) -> tuple[Value, Value]:
        """The task's first, and how many it has."""
        return k.task * self.band, k.minimum(self.batch - k.task * self.band, self.band)

    def steps(self, k: Kernel, *, backward: bool) -> Iterator[Value]:
        """A loop over time: the task's first row."""
        for n in k.range(self.length):
            step = self.length - 1 - n if self.reverse != backward else n
            yield self.examples(k)[0] + step * self.batch

    def vectors(self, k: Kernel) -> Iterator[tuple[Index, Block]]:
        """A loop over the task's examples, and over the features of each."""
        for n in k.range(self.examples(k)[1]):
            for block in k.peeled_blocks(self.size, 1):
                yield n, block

    def multiply(
        self, result: Matrix, left: Matrix, weights: Array, columns: int, addend: Matrix
    ) -> None:
        """`result = addend + left @ weights` for the task's examples. The weights are packed."""
        right = Matrix.packed(weights, left.columns, columns, self.tile)
        shape = self.examples(weights.k)[1], left.columns, columns
        matrices.multiply(result, left, right, shape, self.tile, addend=addend)

    def start(self, k: Kernel, carry: Sequence[Array], given: Sequence[Array]) -> None:
        """Copies the task's part of a carry to the results in which it changes."""
        for n, block in self.vectors(k):
            own = (self.examples(k)[0] + n) * self.size
            _store(block, carry, own, _loaded(block, given, own))


def _loaded(block: Block, arrays: Sequence[Array], start: Index) -> list[Value]:
    return [block.load(array.at(start))[0] for array in arrays]


def _store(block: Block, arrays: Sequence[Array], start: Index, values: Sequence[Value]) -> None:
    for array, value in zip(arrays, values, strict=True):
        block.store(array.at(start), [value])
