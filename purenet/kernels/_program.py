"""How the whole program around an op is laid out, read while it is lowered or from its jaxpr."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir.dialects import sdy

from purenet.core import equations


class Argument(NamedTuple):
    """`spec` has the mesh axes that split each axis, and `mesh` the size of every mesh axis."""

    shape: tuple[int, ...]
    spec: tuple[tuple[str, ...], ...]
    mesh: dict[str, int]

    @property
    def split_axes(self) -> list[int]:
        return [n for n, names in enumerate(self.spec) if any(self.mesh[m] > 1 for m in names)]


class Program(NamedTuple):
    """`partitioned` says that XLA, and not a `shard_map`, splits it between devices."""

    partitioned: bool
    arguments: Sequence[Argument] = ()

    @property
    def mesh(self) -> Any:
        """The arguments' mesh. Operands' types lack it where only `in_shardings` names it."""
        sizes = next((argument.mesh for argument in self.arguments if argument.mesh), {})
        automatic = (jax.sharding.AxisType.Auto,) * len(sizes)
        return jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), automatic)


def being_lowered(module_context: Any) -> Program:
    """The program around the op that JAX is lowering in this context."""
    axes = module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return Program(is_left_to_xla(axes.mesh, axes.manual_axes))
    if getattr(axes, "num_devices", 1) == 1:
        return Program(partitioned=False)
    return Program(True, list(_arguments_of_main(module_context.module)))


def traced(jaxpr: Any, shardings: Sequence[Any], used: Sequence[bool]) -> Program:
    """What `being_lowered` will find, given each argument's sharding and whether it is used."""
    if not any(map(_is_spread, (*shardings, *_shardings_inside(jaxpr)))):
        return Program(partitioned=False)
    arguments = [
        Argument(variable.aval.shape, tuple(map(axis_names, s.spec)), dict(s.mesh.shape))
        for variable, s, is_used in zip(jaxpr.invars, shardings, used, strict=True)
        if is_used and isinstance(s, jax.NamedSharding)
    ]
    return Program(True, arguments)


def is_left_to_xla(mesh: Any, manual_axes: Any) -> bool:
    """Whether the mesh has an axis of several devices that no `shard_map` has taken over."""
    return any(mesh.shape[name] > 1 for name in mesh.shape if name not in manual_axes)


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _arguments_of_main(module: Any) -> Iterator[Argument]:
    """JAX's lowering context lacks the arguments' shardings, but its module already has them."""
    for function in module.body.operations:
        attributes = function.attributes
        if "arg_attrs" in attributes and attributes["sym_name"].value == "main":
            for array, notes in zip(function.type.inputs, function.arg_attrs, strict=True):
                if "sdy.sharding" in notes:
                    yield _argument(array, sdy.TensorShardingAttr(notes["sdy.sharding"]))


def _argument(array: Any, sharding: Any) -> Argument:
    axes = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    spec = tuple(tuple(sdy.AxisRefAttr(name).name for name in axis.axes) for axis in axes)
    mesh = map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)
    return Argument(tuple(array.shape) if spec else (), spec, {a.name: a.size for a in mesh})


def _is_spread(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices > 1


def _shardings_inside(jaxpr: Any) -> Iterator[Any]:
    """Those of constraints, of inner `jit`s and of `shard_map`s; any one spreads the program."""
    for equation in equations(jaxpr):
        params = equation.params
        yield params.get("sharding")
        if equation.primitive.name == "jit":
            yield from (*params["in_shardings"], *params["out_shardings"])
        if equation.primitive.name == "shard_map":
            yield jax.NamedSharding(params["mesh"], jax.P())
