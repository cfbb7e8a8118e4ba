"""A sum of matrix products on the tensor cores: `wgmma` on Hopper, `mma` on the other cards.

Both operands are staged in shared memory with the contracted axis innermost, the only form that
tf32 accepts. They get there through registers, which lets a kernel mask, route and transpose them
on the way and works on every card. On Hopper one step's loads overlap the previous step's product.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from purenet.kernels._settings import Card
from purenet.kernels.mosaic import Index, Ref, store, unknown_to_compiler

ROWS = 64  # A product's rows come in multiples of this.
SWIZZLE_ROWS = 8
TF32_STEP = 1 << 13  # The distance between tf32 numbers, in the bits of a float32.

Fetch = Callable[[Index], Sequence[tuple[Ref, jax.Array]]]


def nearest_tf32(value: jax.Array) -> jax.Array:
    """Rounds. The tensor cores would truncate, which shrinks every product a little."""
    bits = (lax.bitcast_convert_type(value, jnp.int32) + TF32_STEP // 2) & -TF32_STEP
    return jnp.where(value == value, lax.bitcast_convert_type(bits, jnp.float32), value)


def as_operand(card: Card, value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`value` as the tensor cores are to get it."""
    rounds = not card.interpreted and value.dtype == dtype == jnp.float32
    return nearest_tf32(value) if rounds else value.astype(dtype)


def add_product(card: Card, total: Ref, left: Ref, right: Ref) -> None:
    """Starts `total += left @ right.T` on Hopper."""
    if card.interpreted:  # Its `wgmma` hides these reads from the search for races.
        _ = left[...], right[...]
    plgpu.wgmma(total, left, right.transpose((1, 0)))


def swizzled(shape: tuple[int, int], dtype: DTypeLike) -> Any:
    """Shared memory that the tensor cores can read, for rows of a multiple of 32 bytes."""
    size = jnp.dtype(dtype).itemsize
    width = math.gcd(shape[1], 128 // size)
    transforms = (
        plgpu.TilingTransform((SWIZZLE_ROWS, width)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(width * size),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


@dataclasses.dataclass(frozen=True)
class Product:
    """`left @ right.T`, for left (rows, depth) and right (columns, depth) of 32 to 128 bytes."""

    card: Card
    dtype: DTypeLike
    rows: int
    columns: int
    depth: int

    @property
    def scratch(self) -> tuple[Any, ...]:
        """Shared memory for left, right and the float32 result."""
        return (
            swizzled((self.rows, self.depth), self.dtype),
            swizzled((self.columns, self.depth), self.dtype),
            plgpu.SMEM((self.rows, self.columns), jnp.float32),
        )

    def sum(self, steps: int, fetch: Fetch, left: Ref, right: Ref, result: Ref) -> None:
        """Writes the sum of `steps` products to `result`, in the order of the steps.

        `fetch(step)` gives pairs of a part of `left` or `right` and the value for it. A row of
        `left` that it never fills spoils only that row of the result.
        """
        add_up = self._with_wgmma if self.card.has_wgmma else self._with_mma
        store(result, add_up(steps, fetch, left, right))

    def _with_wgmma(self, steps: int, fetch: Fetch, left: Ref, right: Ref) -> jax.Array:
        def accumulate(accumulator: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: Index) -> None:
                parts = [(part, as_operand(self.card, v, self.dtype)) for part, v in fetch(step)]
                plgpu.wgmma_wait(0)  # The previous product still reads both operands.
                for part, value in parts:
                    part[...] = value
                plgpu.commit_smem()
                add_product(self.card, accumulator, left, right)

            return accumulator[...]

        return pl.run_scoped(accumulate, plgpu.ACC((self.rows, self.columns), jnp.float32))

    def _with_mma(self, steps: int, fetch: Fetch, left: Ref, right: Ref) -> jax.Array:
        layouts = plgpu.Layout

        def accumulate(step: Index, total: jax.Array) -> jax.Array:
            for part, value in fetch(step):
                part[...] = value.astype(self.dtype)
            a = plgpu.load(left, layout=layouts.MMA_LHS(self.dtype), optimized=False)
            b = plgpu.load(
                right.transpose((1, 0)), layout=layouts.MMA_RHS(self.dtype), optimized=False
            )
            return plgpu.mma(total, a, b)

        zeros = jnp.zeros((self.rows, self.columns), jnp.float32)
        zeros = plgpu.layout_cast(zeros, layouts.MMA_ACC(self.dtype))
        count = unknown_to_compiler(steps, lax.axis_index("block"))
        return lax.fori_loop(0, count, accumulate, zeros)
