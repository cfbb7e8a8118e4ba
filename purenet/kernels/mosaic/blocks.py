"""Launching a kernel, and the integer arithmetic that tells a block what to work on.

A warpgroup is 128 lanes in 4 warps, and most blocks are one. All indices here are scalars, equal in
every lane of a warpgroup.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Index = Any  # A Python or a traced integer.
Ref = Any


def launch(
    name: str,
    body: Callable[..., None],
    grid: Sequence[int],
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any] = (),
    groups: int = 1,
) -> tuple[jax.Array, ...]:
    """Runs `body(block, inputs, outputs, scratch)` for each index `block` of `grid`.

    Each of several `groups` runs it, and has its number in the axis "group". Then Pallas adds no
    barriers, and the scratch ends with one for `sync`.
    """
    team: dict[str, Any] = {"num_threads": groups, "thread_name": "group"} if groups > 1 else {}

    def kernel(*refs: Ref) -> None:
        first, second = len(inputs), len(inputs) + len(outputs)
        block = unravel(lax.axis_index("block"), grid)
        body(block, refs[:first], refs[first:second], refs[second:])

    call = plgpu.kernel(
        kernel,
        out_type=tuple(outputs),
        scratch_types=(*scratch, plgpu.Barrier(num_arrivals=groups)) if team else tuple(scratch),
        grid=(math.prod(grid),),  # Only CUDA's first grid axis may pass 65,535.
        grid_names=("block",),
        kernel_name=f"purenet_{name}",
        # Lane semantics take our layouts as they are, where the default would infer its own.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=groups > 1
        ),
        **team,
    )
    return tuple(call(*inputs))


def sync(barrier: Ref) -> None:
    """Waits until every lane of the block is here."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def unknown_to_compiler(value: Index, index: Index) -> Index:
    """`value`, which now seems to depend on a block's or a step's index.

    So ptxas cannot unroll a loop up to it, nor lift what follows from it out of a loop. Either
    would spill registers.
    """
    hidden = lax.optimization_barrier(index)  # LLVM knows the index's range.
    return value + lax.div(hidden, 2**30)  # No index is so large.


def divide(index: Index, size: int) -> tuple[Index, Index]:
    """`divmod` for an index that is not negative."""
    if size == 1:
        return index, 0
    if isinstance(index, int):
        return divmod(index, size)
    return lax.div(index, size), lax.rem(index, size)


def unravel(index: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The row-major coordinates of `index`. Past the end, the first one leaves its range."""
    coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = divide(index, size)
        coordinates.append(coordinate)
    return (index, *reversed(coordinates))


def span(tile: Index, size: int) -> Any:
    """The slice that tile number `tile` covers."""
    return pl.ds(tile * size, size)


def clamp(position: Sequence[Index], shape: Sequence[int]) -> tuple[tuple[Index, ...], Index]:
    """The nearest position within `shape`, and whether `position` was within it.

    Loads have no mask, so a kernel reads the nearest cell and then discards what it read.
    """
    nearest = tuple(
        jnp.minimum(jnp.maximum(p, 0), n - 1) for p, n in zip(position, shape, strict=True)
    )
    return nearest, every([a == b for a, b in zip(nearest, position, strict=True)])


def every(conditions: Sequence[Index]) -> Index:
    return functools.reduce(jnp.logical_and, conditions)


def pad_to(array: jax.Array, multiples: dict[int, int]) -> jax.Array:
    """Pads axes with zeros to multiples. Where they already are, nothing is copied."""
    widths = [(0, 0)] * array.ndim
    for axis, multiple in multiples.items():
        widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths) if any(high for _, high in widths) else array


def crop(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    return array[tuple(map(slice, shape))]


class Runs:
    """Covers a range of any length exactly, with runs of falling sizes, the last of them 1."""

    def __init__(self, length: int, sizes: Sequence[int]) -> None:
        self._groups = []
        self.count = start = 0
        for size in sizes:
            if count := (length - start) // size:
                self._groups.append((size, start, self.count, count))
                start, self.count = start + count * size, self.count + count

    def visit(self, run: Index, body: Callable[[Any, int], None]) -> None:
        """Calls `body(slice, size)` for run number `run`."""
        for size, start, first, count in self._groups:
            rows = pl.ds(start + (run - first) * size, size)
            pl.when((run >= first) & (run < first + count))(functools.partial(body, rows, size))
