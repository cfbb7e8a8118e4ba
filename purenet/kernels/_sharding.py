"""Ops on many devices: each device computes its share of an op alone, or else XLA splits the op.

XLA cannot split a kernel, and would gather its operands on every device. So an op whose batch alone
is split runs inside a `shard_map`, and any other takes a form in XLA's own ops.

Explicit mesh axes are in the operands' types. XLA settles automatic ones only after the path is
chosen, so there the batch's axis is the one that the caller states, or that the program's arguments
show. `custom_partitioning` would see the real shardings, but it cannot hand an op back to XLA, it
loses the interpreter's callbacks, and it puts an address into programs that are cached or exported.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, PartitionSpec

from purenet.core import jaxprs, unsharded
from purenet.kernels._op import Arrays, Function, Mapped, Op, Shaped, result_types
from purenet.kernels._settings import Settings


class Shares(NamedTuple):
    """How devices share an op that each can compute alone; `summed` names the axes to add over."""

    mesh: AbstractMesh
    operands: tuple[PartitionSpec, ...]
    result: PartitionSpec
    summed: str | tuple[str, ...] | None

    def on_each_device(self, function: Function, *arrays: jax.Array) -> Arrays:
        def on_one(*arrays: jax.Array) -> Arrays:
            results = function(*arrays)
            return jax.lax.psum(results, self.summed) if self.summed else results

        with jax.sharding.use_abstract_mesh(self.mesh):
            return jax.shard_map(
                on_one,
                mesh=self.mesh,
                in_specs=self.operands,
                out_specs=self.result,
                check_vma=False,
            )(*arrays)


class Placement(NamedTuple):
    """Where one call of an op is computed."""

    arrays: Sequence[Shaped]  # The operands as a form sees them.
    shares: Shares | None  # If each device computes its own.
    partitioned: bool  # XLA is to split the op between devices.


class Argument(NamedTuple):
    """An argument of a program, and how it is sharded."""

    shape: tuple[int, ...]
    spec: tuple[tuple[str, ...], ...]  # The mesh axes that split each axis.
    mesh: dict[str, int]  # The size of every mesh axis.


class Program(NamedTuple):
    """What is known of the program around an op."""

    partitioned: bool  # XLA, and not a `shard_map`, splits it between devices.
    arguments: Sequence[Argument] = ()


class _LeadingAxes:
    """The axis of each `vmap` from the outermost, and then the batch: what devices can share.

    Each has one of `sizes`, and in `places` its place in every operand that has it.
    """

    def __init__(self, op: Op, arrays: Sequence[Shaped]) -> None:
        self._sums, self._count = op.unmapped.sums_batch, len(arrays)
        self.sizes: list[int] = []
        self.places: list[dict[int, int]] = []
        shapes = list(unsharded(arrays))
        while True:
            having = [n for n, has in enumerate(op.split_operands(*shapes)) if has]
            self.sizes.append(shapes[having[0]].shape[0] if having else 1)
            self.places.append({n: len(arrays[n].shape) - len(shapes[n].shape) for n in having})
            if not isinstance(op, Mapped):
                break
            shapes, op = op.members(shapes), op.op

    def split(self, mesh: AbstractMesh, entries: Sequence[Any]) -> Shares:
        """The shares when each axis is split by its entry's mesh axes."""
        axes = list(zip(self.places, entries, strict=True))
        operands = tuple(
            PartitionSpec(*(entry for places, entry in axes if n in places))
            for n in range(self._count)
        )
        if self._sums:
            return Shares(mesh, operands, PartitionSpec(*entries[:-1]), entries[-1])
        return Shares(mesh, operands, PartitionSpec(*entries), None)


def place(op: Op, types: Sequence[Any], settings: Settings, program: Program) -> Placement:
    """Explicit axes decide first, then `batch_axis`, then what the program's arguments show."""
    mesh, arrays = _mesh_of(types), unsharded(types)
    if mesh.empty:  # The operands' types lack it where only `in_shardings` names it.
        sizes = next((argument.mesh for argument in program.arguments if argument.mesh), {})
        automatic = (jax.sharding.AxisType.Auto,) * len(sizes)
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), automatic)
        partitioned = program.partitioned
    else:  # In `shard_map`, or under `jax.set_mesh`.
        partitioned = _is_left_to_xla(mesh, mesh.manual_axes)
    shares = _explicit(op, types)
    if not shares and mesh.size > 1 and mesh.are_all_axes_auto and not settings.left_to_xla:
        axes = _LeadingAxes(op, arrays)
        if settings.batch_axes is None:
            shares = _inferred(axes, arrays, mesh, program)
        else:
            shares = _stated(axes, mesh, settings.batch_axes)
    if not shares:
        return Placement(arrays, None, partitioned)
    local = tuple(
        jax.ShapeDtypeStruct(jax.NamedSharding(mesh, spec).shard_shape(a.shape), a.dtype)
        for a, spec in zip(arrays, shares.operands, strict=True)
    )
    return Placement(local, shares, partitioned=False)


# Explicit axes, and `shard_map`


def prepared(op: Op, bind: Function, arrays: Arrays) -> Arrays:
    """Calls `bind` with the batch sharded alike in all operands, or else on automatic mesh axes."""
    types = [jax.typeof(array) for array in arrays]
    mesh = next((t.sharding.mesh for t in types if any(t.sharding.spec)), None)
    if mesh is None:
        return bind(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        if found := _explicit(op, types):
            return bind(*jax.sharding.reshard(arrays, found.operands))
        results = result_types(op, unsharded(arrays))
        specs = tuple(_result_spec(op, types, mesh, result.shape) for result in results)
        by_xla = functools.partial(bind, left_to_xla=True)
        return jax.sharding.auto_axes(by_xla, axes=mesh.explicit_axes, out_sharding=specs)(*arrays)


def on_mesh(op: Op, operands: Sequence[Any], results: Sequence[Shaped]) -> list[Any]:
    """The types of the results on the operands' mesh, varying over the same axes."""
    found = _explicit(op, operands)
    sharding = jax.NamedSharding(_mesh_of(operands), found.result if found else PartitionSpec())
    like = functools.partial(operands[0].update, weak_type=False, sharding=sharding)
    return [like(shape=result.shape, dtype=result.dtype) for result in results]


def vary_alike(arrays: Arrays) -> Arrays:
    """Under `shard_map`, marks all operands as varying if one is.

    The transpose of that cast is the sum of a weight's gradient over the devices.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    pairs = zip(arrays, missing, strict=True)
    return tuple(jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs)


def _explicit(op: Op, types: Sequence[Any]) -> Shares | None:
    """The shares on a mesh of explicit axes, if it splits only the batch and `vmap`'s axes."""
    mesh = _mesh_of(types)
    if mesh.empty or not mesh.are_all_axes_explicit:
        return None
    specs, axes = [tuple(t.sharding.spec) for t in types], _LeadingAxes(op, types)
    entries = [next(filter(None, (specs[n][at[n]] for n in at)), None) for at in axes.places]
    rest = [spec[sum(n in places for places in axes.places) :] for n, spec in enumerate(specs)]
    names = [name for entry in entries for name in _axis_names(entry)]
    is_shared = not any(map(any, rest)) and len(set(names)) == len(names)
    return axes.split(mesh, entries) if is_shared else None


def _result_spec(
    op: Op, types: Sequence[Any], mesh: AbstractMesh, shape: tuple[int, ...]
) -> PartitionSpec:
    """Splits each axis of the result as the operands split it, where its size allows that."""
    specs = [t.sharding.spec for t in types]
    sources: list[Any] = []
    if op.unmapped.channel_source:
        operand, axis = op.unmapped.channel_source
        sources.append((*[None] * (len(shape) - 1), specs[operand][axis]))
    if not op.sums_batch:
        sources += specs if op.elementwise else [specs[op.split_operands(*types).index(True)]]
    entries: list[Any] = [None] * len(shape)
    used: set[str] = set()
    for spec in sources:
        for axis, entry in enumerate(spec[: len(shape)]):
            names = set(_axis_names(entry))
            fits = shape[axis] % math.prod(mesh.shape[name] for name in names) == 0
            if names and fits and not entries[axis] and not names & used:
                entries[axis], used = entry, used | names
    return PartitionSpec(*entries)


# Automatic axes


def _stated(axes: _LeadingAxes, mesh: AbstractMesh, names: tuple[str, ...]) -> Shares | None:
    """Splits the batch, or else the innermost axis of a `vmap` that divides, or else nothing."""
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(
            f"kernels.batch_axis names {', '.join(map(repr, names))}, but the axes of the mesh are "
            f"{', '.join(map(repr, mesh.axis_names))}; name the ones that split the batch"
        )
    if not all(isinstance(size, int) for size in axes.sizes):  # An export with a symbolic batch.
        return None
    devices = math.prod(mesh.shape[name] for name in names)
    dividing = [n for n, size in enumerate(axes.sizes) if names and size % devices == 0]
    return axes.split(mesh, [names if n in dividing[-1:] else None for n in range(len(axes.sizes))])


def _inferred(
    axes: _LeadingAxes, arrays: Sequence[Shaped], mesh: AbstractMesh, program: Program
) -> Shares | None:
    """Splits the batch, if the program's arguments leave no doubt that nothing else is split.

    A wrong guess would still give right values, but XLA would move arrays between devices.
    """
    batches, shapes = set(), set()
    for shape, spec, sizes in program.arguments:
        if split := [n for n, names in enumerate(spec) if any(sizes[m] > 1 for m in names)]:
            if split != [0] and (split != [1] or shape[0] == shape[1]):
                return None  # It is neither a batch nor a stack of them.
            batches.add((shape[split[0]], spec[split[0]]))
            shapes.add(_squeezed(shape))
    if len(batches) != 1:
        return None
    [(size, names)] = batches
    # Constraints inside the program may split anything along mesh axes that the batch leaves free.
    if axes.sizes.count(size) != 1 or math.prod(mesh.shape.get(m, 0) for m in names) != mesh.size:
        return None
    batched = axes.places[axes.sizes.index(size)]
    if any(_squeezed(a.shape) in shapes for n, a in enumerate(arrays) if n not in batched):
        return None  # The weights may be split.
    return axes.split(mesh, [names if each == size else None for each in axes.sizes])


# The program around an op


def being_lowered(module_context: Any) -> Program:
    """The program around the op that JAX is lowering in this context."""
    axes = module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return Program(_is_left_to_xla(axes.mesh, axes.manual_axes))
    if getattr(axes, "num_devices", 1) == 1:
        return Program(partitioned=False)
    return Program(True, list(_arguments_of_main(module_context.module)))


def _arguments_of_main(module: Any) -> Iterator[Argument]:
    """JAX's lowering context lacks the arguments' shardings, but its module already has them."""
    for function in module.body.operations:
        attributes = function.attributes
        if "arg_attrs" not in attributes or attributes["sym_name"].value != "main":
            continue
        for array, notes in zip(function.type.inputs, function.arg_attrs, strict=True):
            if "sdy.sharding" in notes:
                sharding = sdy.TensorShardingAttr(notes["sdy.sharding"])
                axes = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
                spec = tuple(tuple(sdy.AxisRefAttr(m).name for m in axis.axes) for axis in axes)
                mesh = map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)
                sizes = {axis.name: axis.size for axis in mesh}
                yield Argument(tuple(array.shape) if spec else (), spec, sizes)


def traced(jaxpr: Any, args: Sequence[Any], used: Sequence[bool], is_jitted: bool) -> Program:
    """What `being_lowered` will find in a function's trace, given which of its `args` are used."""
    leaves = zip(jaxpr.invars, jax.tree.leaves(args), strict=True)
    shardings: dict[Any, Any] = {v: getattr(leaf, "sharding", None) for v, leaf in leaves}
    if is_jitted:  # Its `in_shardings` place the arguments.
        for equation in jaxprs.own_equations(jaxpr):
            given = zip(equation.invars, equation.params.get("in_shardings", ()), strict=False)
            for variable, sharding in given:
                if isinstance(sharding, jax.NamedSharding) and variable in jaxpr.invars:
                    shardings[variable] = sharding
    found = list(shardings.values())  # A constraint, an inner `jit` or `shard_map` spreads it too.
    for equation in jaxprs.equations(jaxpr):
        params = equation.params
        found.append(params.get("sharding"))
        if equation.primitive.name == "jit":
            found += *params["in_shardings"], *params["out_shardings"]
        if equation.primitive.name == "shard_map":
            found.append(jax.NamedSharding(params["mesh"], jax.P()))
    if not any(isinstance(s, jax.sharding.Sharding) and s.num_devices > 1 for s in found):
        return Program(partitioned=False)
    arguments = [
        Argument(variable.aval.shape, tuple(map(_axis_names, s.spec)), dict(s.mesh.shape))
        for variable, s, is_used in zip(jaxpr.invars, shardings.values(), used, strict=True)
        if is_used and isinstance(s, jax.NamedSharding)
    ]
    return Program(True, arguments)


def _mesh_of(types: Sequence[Any]) -> AbstractMesh:
    meshes = [t.sharding.mesh for t in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _is_left_to_xla(mesh: AbstractMesh, manual_axes: Collection[str]) -> bool:
    """Whether the mesh has an axis of several devices that no `shard_map` has taken over."""
    return any(mesh.shape[name] > 1 for name in mesh.shape if name not in manual_axes)


def _axis_names(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
