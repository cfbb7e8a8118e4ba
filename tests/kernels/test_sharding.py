"""Ops on two devices: right, on the path that they should take, and with nothing gathered."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from purenet import kernels
from tests.kernels.cases import PATHS, case, error

CASES = [
    case("conv", (2, 2, 2, 6), (2, 2, 6, 4)),
    case("conv_transpose", (2, 1, 2, 2), (2, 2, 2, 2), strides=2),
    case("conv_relu_pool", (2, 2, 4, 2), (1, 2, 2, 4), (4,), window=(2, 2)),
    case("max_pool", (2, 4, 2, 4), window=(2, 2)),
    case("avg_pool", (2, 4, 2, 4), window=(2, 2)),
    case("combine", (2, 4, 3), (3,), (), op="mul"),
]
each_op = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(kind):
    return jax.make_mesh((2,), ("devices",), (kind,), devices=jax.devices("cpu"))


def gradient(function):
    return jax.value_and_grad(lambda arrays: (function(*arrays) ** 2).sum())


def paths_taken(case, path, mesh, spec, wrap=lambda function: function):
    """Checks the sharded gradient against the one on one device, and returns the ops' paths."""
    first, *rest = arrays = [jnp.asarray(array, "float32") for array in case.arrays()]
    expected = jax.jit(gradient(case.function()))(arrays)
    placed = [jax.device_put(first, NamedSharding(mesh, spec))]
    placed += jax.device_put(rest, NamedSharding(mesh, P()))
    with kernels.implementation(path):
        function = gradient(wrap(case.function()))
        compiled = jax.jit(function).lower(placed).compile()
        paths = {choice.path for choice in kernels.explain(function, placed)}
    for result, wanted in zip(*map(jax.tree.leaves, (compiled(placed), expected)), strict=True):
        assert error(result, wanted) <= 1e-5
    assert "all-gather" not in compiled.as_text()
    assert ("callback" in compiled.as_text()) == ("pallas" in paths)
    return paths


@each_op
@pytest.mark.parametrize("path", PATHS)
def test_a_sharded_batch_keeps_the_path_on_each_device(case, path):
    paths = paths_taken(case, path, mesh_of(AxisType.Explicit), P("devices"))
    assert paths == {path.replace("auto", "cpu")}


@each_op
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("checked", [True, False])
def test_shard_map_keeps_the_path_on_each_device(case, path, checked):
    mesh, specs = mesh_of(AxisType.Auto), (P("devices"), *[P()] * (len(case.shapes) - 1))
    wrap = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("devices"), check_vma=checked)
    assert paths_taken(case, path, mesh, P("devices"), wrap) == {path.replace("auto", "cpu")}


@each_op
@pytest.mark.parametrize("path", PATHS[1:])
def test_xla_computes_what_it_shards_itself(case, path):
    assert paths_taken(case, path, mesh_of(AxisType.Auto), P("devices")) == {"xla"}


@each_op
@pytest.mark.parametrize("path", PATHS[1:])
def test_xla_computes_what_is_sharded_along_another_axis(case, path):
    spec = P(None, None, "devices") if case.op.startswith("conv") else P(None, "devices")
    assert paths_taken(case, path, mesh_of(AxisType.Explicit), spec) == {"xla"}


def test_vmap_over_a_sharded_axis_keeps_the_path():
    members = case("conv", (2, 2, 3, 3, 2), (2, 2, 2, 4))
    mesh = mesh_of(AxisType.Explicit)
    x, kernel = (jnp.asarray(array, "float32") for array in members.arrays())
    function = gradient(jax.vmap(kernels.conv, (0, None)))
    placed = jax.device_put(
        (x, kernel), (NamedSharding(mesh, P("devices")), NamedSharding(mesh, P()))
    )
    with jax.set_mesh(mesh):
        results = jax.jit(function)(placed)
        assert {choice.path for choice in kernels.explain(function, placed)} == {"cpu"}
    for result, wanted in zip(*map(jax.tree.leaves, (results, function((x, kernel)))), strict=True):
        assert error(result, wanted) <= 1e-5
