"""Automatic mesh axes, whose shardings no type shows. `explain` is held to the program."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from purenet import kernels
from tests.kernels import oracles
from tests.kernels.cases import error

pytestmark = pytest.mark.usefixtures("on_the_cpu")
UNSTATED = object()


def on(*spec, shape=(2,), names=("batch",)):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, names), P(*spec))


def floats(shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)


def kernel_gradient(kernel, x, conv=kernels.conv):
    return jax.grad(lambda kernel: conv(x, kernel).sum())(kernel) * kernel


def path_of(function, *args, stated=UNSTATED):
    """The one path that `explain` names. Only the reference's kernel gradient is a convolution."""
    with contextlib.nullcontext() if stated is UNSTATED else kernels.batch_axis(stated):
        [path] = {choice.path for choice in kernels.explain(function, *args)}
        lowered = (function if hasattr(function, "lower") else jax.jit(function)).lower(*args)
    assert ("stablehlo.convolution" in lowered.as_text()) == (path == "xla")
    assert "all-gather" not in lowered.compile().as_text()
    return path


KERNEL, X = (1, 2, 2, 3), (4, 6, 4, 2)
TWO_AXES = {"shape": (2, 2), "names": ("batch", "model")}


@pytest.mark.parametrize(
    ("kernel", "x", "stated", "path"),
    [
        (P(), P("batch"), UNSTATED, "cpu"),
        (P(), P(None, "batch"), UNSTATED, "xla"),
        (P(), P(None, None, None, "batch"), UNSTATED, "xla"),
        (P(), P(), UNSTATED, "xla"),
        (P(None, "batch"), P("batch"), UNSTATED, "xla"),
        (P(), P("batch"), "batch", "cpu"),
        (P(), P(), None, "cpu"),
    ],
)
def test_the_path_follows_the_arguments_or_the_statement(kernel, x, stated, path):
    arguments = floats(KERNEL, on(*kernel)), floats(X, on(*x))
    assert path_of(kernel_gradient, *arguments, stated=stated) == path


@pytest.mark.parametrize(
    ("x", "stated", "path"),
    [
        (P(("batch", "model")), UNSTATED, "cpu"),
        (P("batch"), UNSTATED, "xla"),
        (P("batch"), "batch", "cpu"),
        (P(("batch", "model")), ("batch", "model"), "cpu"),
    ],
)
def test_a_mesh_axis_that_the_batch_leaves_free_needs_a_statement(x, stated, path):
    arguments = floats(KERNEL, on(**TWO_AXES)), floats(X, on(*x, **TWO_AXES))
    assert path_of(kernel_gradient, *arguments, stated=stated) == path


def test_an_axis_that_only_has_the_size_of_the_batch_is_not_taken_for_it():
    square = floats((4, 4, 4, 2), on(None, "batch"))
    assert path_of(kernel_gradient, floats(KERNEL, on()), square) == "xla"
    weights = floats((4, 1, 2, 3), on("batch")), floats(X, on())
    [choice] = kernels.explain(lambda kernel, x: kernels.conv(x, kernel), *weights)
    assert choice.path == "xla"


def test_a_jit_s_own_shardings_count():
    def jitted(*spec):
        return jax.jit(kernel_gradient, in_shardings=(on(), on(*spec)))

    assert path_of(jitted("batch"), floats(KERNEL), floats(X)) == "cpu"
    assert path_of(jitted(None, "batch"), floats(KERNEL), floats(X)) == "xla"


@pytest.mark.parametrize(("stated", "path"), [(UNSTATED, "xla"), ("batch", "cpu")])
def test_a_batch_that_a_constraint_splits_needs_a_statement(stated, path):
    def constrained(kernel, x):
        return kernel_gradient(kernel, lax.with_sharding_constraint(x, on("batch")))

    assert path_of(constrained, floats(KERNEL), floats(X), stated=stated) == path


@pytest.mark.parametrize("stated", [UNSTATED, "batch"])
def test_gradients_by_example_split_the_mapped_axis(stated):
    by_example = jax.vmap(lambda kernel, x: kernel_gradient(kernel, x[None]), (None, 0))
    assert path_of(by_example, floats(KERNEL, on()), floats(X, on("batch")), stated=stated) == "cpu"


def test_a_loop_over_split_batches_and_an_odd_last_one_gives_the_right_sum():
    def total(kernel, batches, last, conv=kernels.conv):
        def add(step, total):
            return total + kernel_gradient(kernel, batches[step], conv)

        return lax.fori_loop(0, len(batches), add, kernel_gradient(kernel, last, conv))

    shapes = (3, 3, 16, 16), (2, 8, 16, 16, 16), (3, 16, 16, 16)
    arrays = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]
    placed = jax.device_put(arrays, [on(), on(None, "batch"), on()])
    with kernels.batch_axis("batch"):
        choices = kernels.explain(total, *placed)
        compiled = jax.jit(total).lower(*placed).compile()
    assert [(c.path, c.op.rsplit("[")[-1]) for c in choices] == [
        ("cpu", "3,16,16,16]"),
        ("cpu", "4,16,16,16]"),
    ]
    assert "all-gather" not in compiled.as_text()
    assert " convolution(" not in compiled.as_text()
    with jax.enable_x64(True):
        expected = jax.jit(lambda *a: total(*a, oracles.conv))(*(a.astype(float) for a in arrays))
    assert error(compiled(*placed), expected) <= 1e-5
    assert [choice.path for choice in kernels.explain(total, *placed)] == ["xla", "cpu"]


def test_a_split_program_can_be_exported():
    kernel, x = jax.device_put([jnp.ones(KERNEL), jnp.ones(X)], [on(), on("batch")])
    exported = jax.export.export(jax.jit(kernel_gradient))(kernel, x)
    assert "stablehlo.convolution" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(kernel, x)[0, :, 0, 0], [4 * 6 * 4, 4 * 6 * 3])


def test_an_explicit_sharding_of_another_axis_overrules_the_statement():
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x = floats(X, NamedSharding(mesh, P(None, "batch")))
    kernel = floats(KERNEL, NamedSharding(mesh, P()))
    assert path_of(kernel_gradient, kernel, x, stated="batch") == "xla"


def test_a_statement_changes_nothing_on_one_device_or_in_a_printed_jaxpr():
    arguments = floats(KERNEL), floats(X)
    assert path_of(kernel_gradient, *arguments, stated="absent") == "cpu"
    before = str(jax.make_jaxpr(kernel_gradient)(*arguments))
    with kernels.batch_axis("batch"):
        assert str(jax.make_jaxpr(kernel_gradient)(*arguments)) == before


def test_a_wrong_statement_is_refused():
    with pytest.raises(ValueError, match="names 'data', but the axes of the mesh are 'batch'"):
        path_of(kernel_gradient, floats(KERNEL, on()), floats(X, on("batch")), stated="data")
    for wrong in (0, ["batch"], ("batch", "batch"), ("batch", None)):
        with pytest.raises(TypeError, match="the name of a mesh axis"):
            kernels.batch_axis(wrong)
