"""Whether each device computes its share of an op alone, or XLA is left to split it.

Explicit mesh axes are in the operands' types. XLA settles automatic ones only after the path is
chosen, so there the batch's axis is the one that the caller states, or that the program's arguments
show. `custom_partitioning` would see the real shardings, but it cannot hand an op back to XLA, it
loses the interpreter's callbacks, and it puts an address into programs that are cached or exported.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from purenet.core import unsharded
from purenet.kernels import _sharding
from purenet.kernels._op import Op, Shaped
from purenet.kernels._program import Argument, Program
from purenet.kernels._settings import Settings


class Placement(NamedTuple):
    """`arrays` are the operands as a path sees them; `partitioned` leaves the splitting to XLA."""

    arrays: tuple[Shaped, ...]
    shares: _sharding.Shares | None = None
    partitioned: bool = False


def place(op: Op, types: Sequence[Any], settings: Settings, program: Program) -> Placement:
    """Explicit axes decide first, then `batch_axis`, then what the program's arguments show."""
    mesh, arrays = _sharding.mesh_of(types), unsharded(types)
    mesh = program.mesh if mesh.empty else mesh
    shares = _sharding.shares(op, types)
    if not shares and mesh.size > 1 and mesh.are_all_axes_auto and not settings.left_to_xla:
        if settings.batch_axes is None:
            shares = _inferred(op, arrays, mesh, program)
        else:
            shares = _stated(op, arrays, mesh, settings.batch_axes)
    if not shares:
        return Placement(arrays, partitioned=program.partitioned)
    local = (
        jax.ShapeDtypeStruct(jax.NamedSharding(mesh, spec).shard_shape(a.shape), a.dtype)
        for a, spec in zip(arrays, shares.operands, strict=True)
    )
    return Placement(tuple(local), shares)


def _stated(
    op: Op, arrays: Sequence[Shaped], mesh: Any, names: tuple[str, ...]
) -> _sharding.Shares | None:
    """Splits the batch, or else the innermost axis of a `vmap` that divides, or else nothing."""
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(
            f"kernels.batch_axis names {', '.join(map(repr, names))}, but the axes of the mesh are "
            f"{', '.join(map(repr, mesh.axis_names))}; name the ones that split the batch"
        )
    sizes = [axis.size for axis in _sharding.leading_axes(op, arrays)]
    if not all(isinstance(size, int) for size in sizes):  # An export with a symbolic batch.
        return None
    devices = math.prod(mesh.shape[name] for name in names)
    dividing = [n for n, size in enumerate(sizes) if names and size % devices == 0]
    entries = [names if n in dividing[-1:] else None for n in range(len(sizes))]
    return _sharding.split(op, arrays, mesh, entries)


def _inferred(
    op: Op, arrays: Sequence[Shaped], mesh: Any, program: Program
) -> _sharding.Shares | None:
    """The shares, if the program's arguments leave no doubt that only this op's batch is split.

    A wrong guess would still give right values, but XLA would move arrays between devices.
    """
    split = [argument for argument in program.arguments if argument.split_axes]
    batches = set(map(_batch_of, split))
    if len(batches) != 1 or (batch := batches.pop()) is None:
        return None
    size, names = batch
    if math.prod(mesh.shape.get(name, 0) for name in names) != mesh.size:
        return None  # Constraints inside the program may split anything along the other axes.
    axes = _sharding.leading_axes(op, arrays)
    matching = [axis for axis in axes if axis.size == size]
    if len(matching) != 1:
        return None
    weights = {_squeezed(a.shape) for n, a in enumerate(arrays) if n not in matching[0].operands}
    if any(_squeezed(argument.shape) in weights for argument in split):
        return None
    return _sharding.split(op, arrays, mesh, [names if a.size == size else None for a in axes])


def _batch_of(argument: Argument) -> tuple[int, tuple[str, ...]] | None:
    """The size and mesh axes of an argument's batch, if it is a split batch or a stack of them."""
    shape, axes = argument.shape, argument.split_axes
    if axes == [0] or (axes == [1] and shape[0] != shape[1]):
        return shape[axes[0]], argument.spec[axes[0]]
    return None


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
