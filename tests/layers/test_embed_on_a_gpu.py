"""The gradient that `Embed` takes on a GPU. It is plain JAX, so a CPU can compute it."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.layers.programs import quickly

ROWS = 6
TABLE = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("float32")


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    card = types.SimpleNamespace(platform="gpu")
    monkeypatch.setattr("purenet.layers._simple.default_device", lambda: card)


def look_up(table, indices):
    return pn.Embed(ROWS, 3)({"embedding": table}, indices)


def gradient(indices, slopes, table=TABLE):
    return jax.vjp(lambda table: look_up(table, indices), table)[1](slopes)[0]


def summed(indices, slopes):
    return np.array([slopes[indices == row].sum(0, np.float64) for row in range(ROWS)])


def drawn(*shape):
    """Row 2 is never looked up, and some indices are out of range."""
    random = np.random.default_rng(1)
    indices = random.choice(np.int32([0, 0, 0, 1, 3, 5, -1, ROWS]), shape)
    return indices, random.normal(size=(*shape, 3)).astype("float32")


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 7)])
def test_each_row_gets_the_sum_of_its_uses(shape):
    arrays = drawn(*shape)
    np.testing.assert_allclose(quickly(gradient)(*arrays), summed(*arrays), atol=1e-6)


def test_no_floats_are_scattered():
    assert "scatter-add" not in str(jax.make_jaxpr(gradient)(*drawn(3, 7)))


def test_a_nan_stays_in_its_own_row():
    slopes = np.ones((4, 3), "float32")
    slopes[2] = np.nan
    indices = np.int32([3, 0, 1, 3])
    np.testing.assert_array_equal(quickly(gradient)(indices, slopes), summed(indices, slopes))


def test_it_works_under_vmap_and_in_forward_mode():
    def curvature(indices):
        slope = jax.grad(lambda table: jnp.square(look_up(table, indices)).sum() / 2)
        return jax.jvp(slope, (TABLE,), (TABLE + 1,))[1]

    indices = np.int32([[4, 0, 4], [1, 1, 1]])
    expected = [np.bincount(each, minlength=ROWS)[:, None] * (TABLE + 1) for each in indices]
    np.testing.assert_allclose(quickly(jax.vmap(curvature))(indices), expected, rtol=1e-6)


@pytest.mark.parametrize("axis", ["Auto", "Explicit", "Manual"])
def test_only_the_indices_of_one_device_are_sorted_together(axis):
    count, kind = jax.device_count(), "Auto" if axis == "Manual" else axis
    mesh = jax.make_mesh((count,), ("batch",), (getattr(jax.sharding.AxisType, kind),))
    arrays, function = drawn(count, 3), gradient
    if axis == "Manual":
        function = jax.shard_map(gradient, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P())
    with jax.set_mesh(mesh):
        split = jax.device_put(arrays, jax.P("batch"))
        sorts = "argsort" in str(jax.make_jaxpr(function)(*split))
        np.testing.assert_allclose(quickly(function)(*split), summed(*arrays), atol=1e-6)
    assert sorts == (axis == "Manual" or count == 1)
