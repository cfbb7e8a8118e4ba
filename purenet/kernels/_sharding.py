"""Ops on many devices. XLA would gather a kernel's operands, so kernels run in `shard_map`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from purenet.kernels._op import Arrays, Op


def on_each_device(op: Op, function: Callable[..., Arrays], arrays: Arrays) -> Arrays:
    """Calls `function` on each device's share of a sharded batch; XLA splits any other sharding."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    sharded = [sharding for sharding in shardings if any(sharding.spec)]
    if not sharded:
        return function(*arrays)

    mesh, split = sharded[0].mesh, op.split_operands(*arrays)
    batch = next(
        (s.spec[0] for s, has in zip(shardings, split, strict=True) if has and any(s.spec[:1])),
        None,
    )
    specs = tuple(PartitionSpec(batch) if has else PartitionSpec() for has in split)
    only_batch = all(
        not any(sharding.spec[1 if has else 0 :])
        for sharding, has in zip(shardings, split, strict=True)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        if only_batch:
            arrays = tuple(
                array
                if sharding.spec[:1] == spec[:1] or not has
                else jax.sharding.reshard(array, spec)
                for array, sharding, spec, has in zip(arrays, shardings, specs, split, strict=True)
            )
            return jax.shard_map(
                function,
                mesh=mesh,
                in_specs=specs,
                out_specs=PartitionSpec(batch),
                axis_names=set(mesh.explicit_axes),
            )(*arrays)
        results = jax.eval_shape(
            op.reference, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays)
        )
        ordered = [
            s
            for wanted in (True, False)
            for s, has in zip(shardings, split, strict=True)
            if has == wanted
        ]
        placed = tuple(_inherited(ordered, result.shape, op.elementwise) for result in results)
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=placed)(
            *arrays
        )


def _inherited(
    shardings: Sequence[Any], shape: tuple[int, ...], elementwise: bool
) -> PartitionSpec:
    """A result is split as the data operand is, along the axes where its size allows that."""
    source = (
        next((s for s in shardings if any(s.spec)), shardings[0]) if elementwise else shardings[0]
    )
    entries = []
    for size, entry in zip(shape, source.spec, strict=False):
        names = (entry,) if isinstance(entry, str) else entry or ()
        entries.append(None if size % math.prod(source.mesh.shape[n] for n in names) else entry)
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


def placed_like(operand: Any, result: Any) -> Any:
    """The type of `result` on the mesh of `operand`, varying over the same axes."""
    sharding = operand.sharding.update(spec=PartitionSpec(*[None] * len(result.shape)))
    return operand.update(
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
