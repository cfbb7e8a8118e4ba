"""Ops on many devices. XLA would gather a kernel's operands, so kernels run in `shard_map`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from purenet.kernels._mapped import Mapped
from purenet.kernels._op import Arrays, Op, plain


class Shares(NamedTuple):
    """How devices share an op that each can compute alone; `summed` names the axes to add over."""

    operands: tuple[PartitionSpec, ...]
    result: PartitionSpec
    summed: Any


def prepared(op: Op, bind: Callable[..., Arrays], arrays: Arrays) -> Arrays:
    """Calls `bind` with the batch sharded alike in all operands, or else on automatic mesh axes."""
    types = [jax.typeof(array) for array in arrays]
    mesh = next((t.sharding.mesh for t in types if any(t.sharding.spec)), None)
    if mesh is None:
        return bind(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        if found := shares(op, types):
            return bind(*jax.sharding.reshard(arrays, found.operands))
        results = jax.eval_shape(op.reference, *plain(arrays))
        placed = (_result_spec(op, types, mesh, results[0].shape),) * len(results)
        return jax.sharding.auto_axes(bind, axes=mesh.explicit_axes, out_sharding=placed)(*arrays)


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = [t.sharding.mesh for t in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def shares(op: Op, types: Sequence[Any]) -> Shares | None:
    """The shares on a mesh of explicit axes, if it splits only the batch and `vmap`'s axes."""
    mesh = mesh_of(types)
    if mesh.empty or not mesh.are_all_axes_explicit:
        return None
    specs, shapes = [tuple(t.sharding.spec) for t in types], list(plain(types))
    wanted: list[list[Any]] = [[] for _ in types]
    leading = []
    while True:  # Takes off the axis of each `vmap`, and then the batch.
        split = op.split_operands(*shapes)
        having = [n for n, has in enumerate(split) if has]
        leading.append(next((specs[n][0] for n in having if specs[n][0]), None))
        for n in having:
            wanted[n].append(leading[-1])
            specs[n] = specs[n][1:]
        if not isinstance(op, Mapped):
            break
        shapes = op.members(shapes)
        op = op.op
    names = [name for entry in leading for name in _names(entry)]
    if any(map(any, specs)) or len(set(names)) < len(names):
        return None
    summed = leading.pop() if op.sums_batch else None
    return Shares(tuple(PartitionSpec(*spec) for spec in wanted), PartitionSpec(*leading), summed)


def local(types: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """What one device holds of each operand."""
    return tuple(
        jax.ShapeDtypeStruct(
            t.sharding.shard_shape(t.shape) if any(t.sharding.spec) else t.shape, t.dtype
        )
        for t in types
    )


def on_each_device(
    function: Callable[..., Arrays], mesh: Any, how: Shares
) -> Callable[..., Arrays]:
    def on_one(*arrays: jax.Array) -> Arrays:
        results = function(*arrays)
        return jax.lax.psum(results, how.summed) if how.summed else results

    def on_all(*arrays: jax.Array) -> Arrays:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                on_one, mesh=mesh, in_specs=how.operands, out_specs=how.result, check_vma=False
            )(*arrays)

    return on_all


def _names(entry: Any) -> set[str]:
    return {entry} if isinstance(entry, str) else set(entry or ())


def _result_spec(op: Op, types: Sequence[Any], mesh: Any, shape: tuple[int, ...]) -> PartitionSpec:
    """Splits each axis of the result as the operands split it, where its size allows that."""
    specs = [t.sharding.spec for t in types]
    sources = list(specs) if op.elementwise else [specs[op.split_operands(*types).index(True)]]
    if op.channel_source:
        operand, axis = op.channel_source
        sources.insert(0, (*[None] * (len(shape) - 1), specs[operand][axis]))
    entries: list[Any] = [None] * len(shape)
    used: set[str] = set()
    for spec in sources:
        for axis, entry in enumerate(spec[: len(shape)]):
            names = _names(entry)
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
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def is_partitioned(axis_context: Any) -> bool:
    """Whether XLA, and not a `shard_map`, is left to split the program being lowered."""
    if hasattr(axis_context, "manual_axes"):
        sizes = axis_context.mesh.shape
        return any(sizes[name] > 1 for name in sizes if name not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1) > 1
