"""The pooling ops. Given its winners a max pool is `Select`, whose transpose is `Scatter`."""

import dataclasses
import functools
from typing import Any

import jax

from purenet.kernels._op import (
    Arrays,
    Form,
    Op,
    Shaped,
    Tangents,
    Target,
    dtype_refusal,
    generated,
    pallas,
    pallas_refusal,
)
from purenet.kernels._primitive import run
from purenet.kernels._window import Window
from purenet.kernels.pooling import reference

MOST_CELLS = 64  # A kernel unrolls its window.
LEAST_TILE = 128  # Elements at one position that give each of a block's lanes some work.


def _gpu() -> Any:
    from purenet.kernels.pooling import gpu

    return gpu


def _native() -> Any:
    from purenet.kernels.pooling import native

    return native


@dataclasses.dataclass(frozen=True)
class Pool(Op):
    pool: Window

    @property
    def pool_cells(self) -> int:
        return self.pool.cells

    @property
    def tiles(self) -> tuple[int, ...]:
        """The elements in a tile of the GPU kernel, with the default first."""
        return (1024, 512, 2048) if self.pool.cells <= 9 else (128, 256)

    def native(self, *arrays: jax.Array) -> Arrays:
        raise NotImplementedError

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        raise NotImplementedError

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        if target.name == "cpu":
            kernel = None if isinstance(self, Select) else self.native
            return generated(target, arrays, kernel, otherwise=self.reference)
        if refusal := pallas_refusal(self, target, arrays) or self._refusal(arrays[0]):
            return [Form("pallas", self.reference, refusal=refusal)]
        (batch, *_, channels), objection = arrays[0].shape, None
        if channels % 8 or batch * channels < LEAST_TILE:
            objection = "so few images or such a number of channels would leave most lanes idle"
        return pallas({tile: functools.partial(self.gpu, tile) for tile in self.tiles}, objection)

    def _refusal(self, x: Shaped) -> str | None:
        if self.pool.cells > MOST_CELLS:
            return f"the kernels take windows of up to {MOST_CELLS} cells"
        if self.pool.reach != self.pool.size:
            return "the kernels take no dilation"
        return dtype_refusal(x.dtype)


class Linear(Pool):
    """A pool that is linear in its first operand."""

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        assert tangents[0] is not None
        return run(self, *primals), run(self, tangents[0], *primals[1:])

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        winners: Any = operands[1:]
        other = _TRANSPOSES[type(self)](self.pool)
        return [*run(other, *cotangents, *winners), *[None] * len(winners)]


@dataclasses.dataclass(frozen=True)
class MaxPool(Pool):
    """x -> the maxima, and if `with_winners` (which only derivatives need) the winners."""

    with_winners: bool = False

    def __str__(self) -> str:
        return f"max_pool{' with winners' * self.with_winners} ({self.pool})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        if self.with_winners:
            return reference.maximum_and_winners(self.pool, *arrays)
        return (reference.maximum(self.pool, *arrays),)

    def native(self, *arrays: jax.Array) -> Arrays:
        return _native().maximum(self.pool, *arrays, with_winners=self.with_winners)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        dtypes = [arrays[0].dtype, reference.winner_dtype(self.pool)][: 1 + self.with_winners]
        return _gpu().maximum(tile, self.pool, *arrays, dtypes)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        assert tangents[0] is not None
        y, winners = run(MaxPool(self.pool, with_winners=True), *primals)
        [tangent] = run(Select(self.pool), tangents[0], winners)
        return ((y, winners), (tangent, None)) if self.with_winners else ((y,), (tangent,))


class Select(Linear):
    """x, winners -> each window's winning cell."""

    def __str__(self) -> str:
        return f"max_pool tangent ({self.pool})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return (reference.select(self.pool, *arrays),)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        return _gpu().select(tile, self.pool, *arrays)


class Scatter(Linear):
    """The pooled gradient, winners -> the input's gradient."""

    def __str__(self) -> str:
        return f"max_pool gradient ({self.pool})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return (reference.scatter(self.pool, arrays[0], arrays[1]),)

    def native(self, *arrays: jax.Array) -> Arrays:
        return (_native().scatter(self.pool, *arrays),)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        return _gpu().scatter(tile, self.pool, *arrays)


class Average(Linear):
    def __str__(self) -> str:
        return f"avg_pool ({self.pool})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return (reference.average(self.pool, *arrays),)

    def native(self, *arrays: jax.Array) -> Arrays:
        return (_native().average(self.pool, *arrays),)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        return _gpu().average(tile, self.pool, *arrays)


class AverageGradient(Linear):
    def __str__(self) -> str:
        return f"avg_pool gradient ({self.pool})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return (reference.average_gradient(self.pool, *arrays),)

    def native(self, *arrays: jax.Array) -> Arrays:
        return (_native().average_gradient(self.pool, *arrays),)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        return _gpu().average_gradient(tile, self.pool, *arrays)


_TRANSPOSES: dict[type[Linear], type[Linear]] = {
    Select: Scatter,
    Scatter: Select,
    Average: AverageGradient,
    AverageGradient: Average,
}
