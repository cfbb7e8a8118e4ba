"""Ops on several devices: right, on the path that they should take, and with nothing gathered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from purenet import kernels
from tests.covers import covered
from tests.kernels.cases import PATHS, case, error
from tests.kernels.transforms import eager_gradient, gradient_of_gradient, tangent_of_gradient

CASES = [
    case("conv", (2, 2, 2, 6), (2, 2, 6, 4)),
    case("conv_transpose", (2, 1, 2, 2), (2, 2, 2, 2), strides=2),
    case("conv_relu_pool", (2, 2, 4, 2), (1, 2, 2, 4), (4,), window=(2, 2)),
    case("max_pool", (2, 4, 2, 4), window=(2, 2)),
    case("avg_pool", (2, 4, 2, 4), window=(2, 2)),
    case("combine", (2, 4, 3), (3,), (), op="mul"),
]
OPS = [pytest.param(case, id=case.op) for case in CASES]
KINDS = [AxisType.Explicit, AxisType.Auto]
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def mesh_of(kind):
    return jax.make_mesh((2,), ("devices",), (kind,), devices=jax.devices("cpu")[:2])


def gradient(function):
    return jax.value_and_grad(lambda arrays: (function(*arrays) ** 2).sum())


@functools.cache
def on_one_device(case):
    arrays = [np.asarray(array, "float32") for array in case.arrays()]
    return arrays, jax.jit(gradient(case.function()))(arrays)


def paths_taken(case, path, mesh, spec, wrap=lambda function: function):
    """Checks the sharded gradient against the one on one device, and returns the ops' paths."""
    (first, *rest), expected = on_one_device(case)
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


@covered(1, case=OPS, path=[PATHS[1], PATHS[0], PATHS[2]], kind=KINDS)
def test_a_sharded_batch_keeps_the_path_on_each_device(case, path, kind):
    paths = paths_taken(case, path, mesh_of(kind), P("devices"))
    assert paths == {path.replace("auto", "cpu")}


@covered(1, path=PATHS, kind=KINDS)
def test_each_device_drops_by_its_share_of_the_whole_mask(path, kind):
    dropping = case("conv_relu_pool", *CASES[2].shapes, window=None, dropout=0.5)
    assert paths_taken(dropping, path, mesh_of(kind), P("devices")) == {path.replace("auto", "cpu")}


@covered(1, case=OPS, path=[PATHS[1], PATHS[0], PATHS[2]], checked=[True, False])
def test_shard_map_keeps_the_path_on_each_device(case, path, checked):
    mesh, specs = mesh_of(AxisType.Auto), (P("devices"), *[P()] * (len(case.shapes) - 1))
    wrap = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("devices"), check_vma=checked)
    assert paths_taken(case, path, mesh, P("devices"), wrap) == {path.replace("auto", "cpu")}


@covered(1, case=OPS, path=PATHS[1:], kind=KINDS)
def test_xla_computes_what_is_sharded_along_another_axis(case, path, kind):
    spec = P(None, None, "devices") if case.op.startswith("conv") else P(None, "devices")
    assert paths_taken(case, path, mesh_of(kind), spec) == {"xla"}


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


X, KERNELS = (2, 4, 3, 3, 2), (2, 2, 2, 2, 4)


@pytest.mark.parametrize(
    ("function", "operands", "path"),
    [
        (kernels.conv, {X[1:]: P("data"), KERNELS[1:]: P()}, "cpu"),
        (jax.vmap(lambda x: kernels.max_pool(x, (2, 2))), {X: P("model", "data")}, "cpu"),
        (jax.vmap(kernels.conv, (None, 0)), {X[1:]: P("data"), KERNELS: P("model")}, "cpu"),
        (lambda *a: kernels.combine(lambda a, b: a * b, *a), {(4, 3): P("data"), (3,): P()}, "cpu"),
        (
            lambda *a: kernels.combine("mul", *a),
            {(4, 1): P("data"), (1, 4): P(None, "model")},
            "xla",
        ),
        (kernels.conv, {X[1:]: P("data"), KERNELS[1:]: P(None, None, None, "model")}, "xla"),
    ],
)
def test_a_mesh_of_two_axes_gathers_nothing(function, operands, path):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    arrays = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in operands]
    expected = jax.jit(gradient(function))(arrays)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, list(operands.values()))
        compiled = jax.jit(gradient(function)).lower(placed).compile()
        assert {choice.path for choice in kernels.explain(gradient(function), placed)} == {path}
        results = jax.device_get(compiled(placed))
    assert "all-gather" not in compiled.as_text()
    assert max(map(error, jax.tree.leaves(results), jax.tree.leaves(expected))) <= 1e-5


@covered(
    1,
    case=[OPS[2], OPS[5]],
    transform=[tangent_of_gradient, eager_gradient, gradient_of_gradient],
    kind=KINDS,
)
def test_derivatives_of_any_order_work_on_a_sharded_batch(case, transform, kind):
    first, *rest = (jnp.asarray(array, "float32") for array in case.arrays())
    expected = jax.device_get(transform(case.function(), first, *rest))
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put(first, P("devices")), *jax.device_put(rest, P())
        results = jax.device_get(transform(case.function(), *placed))
    assert max(map(error, results, expected)) <= 1e-5
