"""An op under `vmap`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays, Op, Shaped, Tangents


@dataclasses.dataclass(frozen=True)
class Mapped(Op):
    """`op` over a new first axis, which the results and the `mapped` operands have."""

    op: Op
    mapped: tuple[bool, ...]

    def __str__(self) -> str:
        return f"vmap[{''.join(str(int(flag)) for flag in self.mapped[self.named_by])}] {self.op}"

    @property
    def has_pallas_kernel(self) -> bool:
        return self.op.has_pallas_kernel

    @property
    def has_native_kernel(self) -> bool:
        return self.op.has_native_kernel

    @property
    def named_by(self) -> slice:
        return self.op.named_by

    @property
    def variant(self) -> str:
        return f"{self.mapped} {self.op.variant}"

    @property
    def channel_source(self) -> tuple[int, int] | None:
        return self.op.channel_source

    @property
    def pool_cells(self) -> int:
        return self.op.pool_cells

    def reference(self, *arrays: jax.Array) -> Arrays:
        return jax.vmap(self.op.reference, self._axes)(*arrays)

    def cpu(self, *arrays: jax.Array) -> Arrays:
        # Mapped weights would make a grouped convolution, which XLA runs slowly on a CPU.
        return self._without_vmap(self.op.cpu, arrays)

    def native(self, *arrays: jax.Array) -> Arrays:
        return self._without_vmap(self.op.native, arrays)

    def gpu(self, card: Card, tile: int, *arrays: jax.Array) -> Arrays:
        kernel = functools.partial(self.op.gpu, card, tile)
        if self._extends_batch(arrays):
            return self._as_one_batch(kernel, arrays)
        return jax.vmap(kernel, self._axes)(*arrays)

    def refusal(self, card: Card, *arrays: Shaped) -> str | None:
        return self.op.refusal(card, *self._seen(arrays))

    def objection(self, card: Card, *arrays: Shaped) -> str | None:
        return self.op.objection(card, *self._seen(arrays))

    def tiles(self, card: Card, *arrays: Shaped) -> tuple[int, ...]:
        return self.op.tiles(card, *self._seen(arrays))

    def blocks(self, size: int | None, *arrays: jax.Array) -> Arrays:
        return self._without_vmap(functools.partial(self.op.blocks, size), arrays)

    def block(self, on_cpu: bool, *arrays: Shaped) -> int | None:
        return self.op.block(on_cpu, *self._seen(arrays))

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        return self._without_vmap(self.op.cudnn, arrays)

    def cudnn_refusal(self, card: Card, *arrays: Shaped) -> str | None:
        return self.op.cudnn_refusal(card, *self._seen(arrays))

    def trial(self, *arrays: Shaped) -> tuple[Op, Sequence[Shaped]]:
        return self.op.trial(*self._seen(arrays))

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return self.mapped

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        return jax.vmap(self.op.jvp, (self._axes, list(self._axes)))(primals, list(tangents))

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        each = jax.vmap(self.op.transpose, (0, list(self._axes)))(cotangents, list(operands))
        return [c if c is None or mapped else c.sum(0) for c, mapped in self._flagged(each)]

    @property
    def _axes(self) -> tuple[int | None, ...]:
        return tuple(0 if flag else None for flag in self.mapped)

    def _flagged(self, arrays: Sequence[Shaped]) -> list[tuple[Shaped, bool]]:
        return list(zip(arrays, self.mapped, strict=True))

    def _length(self, arrays: Sequence[Shaped]) -> int:
        return arrays[self.mapped.index(True)].shape[0]

    def members(self, arrays: Sequence[Shaped]) -> list[Shaped]:
        """The operands of one member of the map."""
        return [jax.ShapeDtypeStruct(a.shape[m:], a.dtype) for a, m in self._flagged(arrays)]

    def _extends_batch(self, arrays: Sequence[Shaped]) -> bool:
        """Whether the new axis only brings more examples, and no other weights."""
        return (
            not self.op.sums_batch and self.op.split_operands(*self.members(arrays)) == self.mapped
        )

    def _joined(self, *arrays: jax.Array) -> list[jax.Array]:
        return [lax.collapse(a, 0, 2) if mapped else a for a, mapped in self._flagged(arrays)]

    def _seen(self, arrays: Sequence[Shaped]) -> list[Shaped]:
        """The operands as the inner op's kernel gets them."""
        if self._extends_batch(arrays):
            return jax.eval_shape(self._joined, *arrays)
        return self.members(arrays)

    def _without_vmap(self, function: Callable[..., Arrays], arrays: Arrays) -> Arrays:
        """As one larger batch if it is that, and else one member after another."""
        if self._extends_batch(arrays):
            return self._as_one_batch(function, arrays)

        def one(index: jax.Array) -> Arrays:
            return function(*(a[index] if m else a for a, m in self._flagged(arrays)))

        return lax.map(one, lax.iota("int32", self._length(arrays)))

    def _as_one_batch(self, function: Callable[..., Arrays], arrays: Arrays) -> Arrays:
        leading = arrays[self.mapped.index(True)].shape[:2]
        return tuple(y.reshape(*leading, *y.shape[1:]) for y in function(*self._joined(*arrays)))
