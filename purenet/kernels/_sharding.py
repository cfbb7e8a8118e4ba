"""Ops on many devices. XLA would gather a kernel's operands, so kernels run in `shard_map`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from purenet.core import unsharded
from purenet.kernels._op import Arrays, Mapped, Op, Shaped
from purenet.kernels._program import axis_names


class Shares(NamedTuple):
    """How devices share an op that each can compute alone; `summed` names the axes to add over."""

    mesh: Any
    operands: tuple[PartitionSpec, ...]
    result: PartitionSpec
    summed: Any


class LeadingAxis(NamedTuple):
    """The batch or an axis of `vmap`, and its place in each operand that has it."""

    size: int
    operands: dict[int, int]


def prepared(op: Op, bind: Callable[..., Arrays], arrays: Arrays) -> Arrays:
    """Calls `bind` with the batch sharded alike in all operands, or else on automatic mesh axes."""
    types = [jax.typeof(array) for array in arrays]
    mesh = next((t.sharding.mesh for t in types if any(t.sharding.spec)), None)
    if mesh is None:
        return bind(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        if found := shares(op, types):
            return bind(*jax.sharding.reshard(arrays, found.operands))
        results = jax.eval_shape(op.reference, *unsharded(arrays))
        placed = tuple(_result_spec(op, types, mesh, result.shape) for result in results)
        by_xla = functools.partial(bind, left_to_xla=True)
        return jax.sharding.auto_axes(by_xla, axes=mesh.explicit_axes, out_sharding=placed)(*arrays)


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = [t.sharding.mesh for t in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def leading_axes(op: Op, arrays: Sequence[Shaped]) -> list[LeadingAxis]:
    """The axis of each `vmap`, from the outermost, and then the batch."""
    shapes, axes = list(unsharded(arrays)), []
    while True:
        having = [n for n, has in enumerate(op.split_operands(*shapes)) if has]
        places = {n: len(arrays[n].shape) - len(shapes[n].shape) for n in having}
        axes.append(LeadingAxis(shapes[having[0]].shape[0] if having else 1, places))
        if not isinstance(op, Mapped):
            return axes
        shapes, op = op.members(shapes), op.op


def split(op: Op, arrays: Sequence[Shaped], mesh: Any, entries: Sequence[Any]) -> Shares:
    """The shares when each of the `leading_axes` is split by its entry's mesh axes."""
    axes = list(zip(leading_axes(op, arrays), entries, strict=True))
    operands = tuple(
        PartitionSpec(*(entry for axis, entry in axes if n in axis.operands))
        for n in range(len(arrays))
    )
    if op.unmapped.sums_batch:
        return Shares(mesh, operands, PartitionSpec(*entries[:-1]), entries[-1])
    return Shares(mesh, operands, PartitionSpec(*entries), None)


def shares(op: Op, types: Sequence[Any]) -> Shares | None:
    """The shares on a mesh of explicit axes, if it splits only the batch and `vmap`'s axes."""
    mesh = mesh_of(types)
    if mesh.empty or not mesh.are_all_axes_explicit:
        return None
    specs, axes = [tuple(t.sharding.spec) for t in types], leading_axes(op, types)
    entries = [
        next((specs[n][place] for n, place in axis.operands.items() if specs[n][place]), None)
        for axis in axes
    ]
    rest = [spec[sum(n in axis.operands for axis in axes) :] for n, spec in enumerate(specs)]
    names = [name for entry in entries for name in axis_names(entry)]
    if any(map(any, rest)) or len(set(names)) < len(names):
        return None
    return split(op, types, mesh, entries)


def on_each_device(function: Callable[..., Arrays], how: Shares) -> Callable[..., Arrays]:
    """`function` in a `shard_map`, with its results added up where the op sums over the batch."""

    def on_one(*arrays: jax.Array) -> Arrays:
        results = function(*arrays)
        return jax.lax.psum(results, how.summed) if how.summed else results

    def on_all(*arrays: jax.Array) -> Arrays:
        with jax.sharding.use_abstract_mesh(how.mesh):
            return jax.shard_map(
                on_one, mesh=how.mesh, in_specs=how.operands, out_specs=how.result, check_vma=False
            )(*arrays)

    return on_all


def _result_spec(op: Op, types: Sequence[Any], mesh: Any, shape: tuple[int, ...]) -> PartitionSpec:
    """Splits each axis of the result as the operands split it, where its size allows that."""
    specs = [t.sharding.spec for t in types]
    sources = list(specs) if op.elementwise else [specs[op.split_operands(*types).index(True)]]
    if op.sums_batch:
        sources = []
    if op.unmapped.channel_source:
        operand, axis = op.unmapped.channel_source
        sources.insert(0, (*[None] * (len(shape) - 1), specs[operand][axis]))
    entries: list[Any] = [None] * len(shape)
    used: set[str] = set()
    for spec in sources:
        for axis, entry in enumerate(spec[: len(shape)]):
            names = set(axis_names(entry))
            fits = shape[axis] % math.prod(mesh.shape[name] for name in names) == 0
            if names and fits and not entries[axis] and not names & used:
                entries[axis], used = entry, used | names
    return PartitionSpec(*entries)


def vary_alike(arrays: Arrays) -> Arrays:
    """Under `shard_map`, marks all operands as varying if one is.

    The transpose of that cast is the sum of a weight's gradient over the devices.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    everywhere = frozenset().union(*varying)
    return tuple(
        jax.lax.pcast(array, tuple(sorted(everywhere - own)), to="varying")
        if everywhere - own
        else array
        for array, own in zip(arrays, varying, strict=True)
    )


def placed(op: Op, operands: Sequence[Any], result: Any) -> Any:
    """The type of `result` on the operands' mesh, varying over the same axes."""
    found = shares(op, operands)
    sharding = jax.NamedSharding(mesh_of(operands), found.result if found else PartitionSpec())
    return operands[0].update(
        shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
    )


def unvarying(aval: Any) -> Any:
    """The type without its mesh, and without the axes that it varies over."""
    return jax.core.ShapedArray(aval.shape, aval.dtype)
