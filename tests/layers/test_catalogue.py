"""Every layer: under every transform, in every float type, and against Flax."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from tests.layers.catalogue import CATALOGUE, IMAGES, normal
from tests.layers.programs import KEY, quickly, random_params, shapes_by_path

GOLDEN = Path(__file__).with_name("golden_names.json")
SLOW = ("dilated pools that round up", "norms over several axes", "rotary grouped attention")


def entries(quick):
    """All entries, of which the quick suite takes this slice."""
    names = [name for name in CATALOGUE if name not in SLOW][quick]
    return pytest.mark.parametrize(
        "name", [n if n in names else pytest.param(n, marks=pytest.mark.slow) for n in CATALOGUE]
    )


each_entry = entries(slice(None))


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def on_floats(function, tree):
    return jax.tree.map(lambda a: function(a) if is_float(a) else a, tree)


def layer_in(dtype, name):
    """Embed and Cast are told their type; the others follow their input."""
    layer = CATALOGUE[name].layer
    return dataclasses.replace(layer, dtype=dtype) if hasattr(layer, "dtype") else layer


def training(layer):
    return functools.partial(layer.apply, train=True, key=KEY)


@functools.cache
def operands(name):
    """(params, state, x)"""
    entry = CATALOGUE[name]
    params, state = jax.eval_shape(entry.layer.init, KEY, entry.x)
    return random_params(params), jax.tree.map(np.abs, random_params(state)), entry.x


def score(y):
    return sum((leaf * normal(*leaf.shape, seed=3)).sum() for leaf in jax.tree.leaves(y))


def results(apply, params, state, x):
    """The output, the new state, and the gradients of `score` by params and by x's floats."""

    def run(params, x):
        y, new_state = apply(params, state, x)
        return score(y), (y, new_state)

    gradients, (y, state) = jax.grad(run, (0, 1), has_aux=True, allow_int=True)(params, x)
    by_x = [leaf for leaf in jax.tree.leaves(gradients[1]) if leaf.dtype != jax.dtypes.float0]
    return {"y": y, "state": state, "by params": gradients[0], "by x": by_x}


@functools.cache
def in_float64(name):
    """A compiled function from operands to `results`."""
    compiled = quickly(functools.partial(results, training(layer_in("float64", name))))

    def run(*operands):
        with jax.enable_x64(True):
            return jax.device_get(compiled(*on_floats(np.float64, operands)))

    return run


def assert_close(got, expected, tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        where = jax.tree_util.keystr(path)
        assert a.shape == b.shape, where
        # A key's bias shifts all of a query's logits alike, so its gradient is only rounding.
        scale = expected["by params"]["key"]["kernel"] if where.endswith("['key']['bias']") else b
        error = np.asarray(a).astype(np.float64) - b
        assert np.linalg.norm(error) <= tolerance * np.linalg.norm(scale), where


def test_every_exported_layer_is_in_the_catalogue():
    def kinds(layer):
        return {type(layer)}.union(*map(kinds, getattr(layer, "children", {}).values()))

    exported = [getattr(pn, name) for name in pn.__all__]
    layers = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, pn.Layer)}
    assert layers.difference(*(kinds(entry.layer) for entry in CATALOGUE.values())) == {pn.Layer}


def test_names_and_shapes_of_variables_are_pinned():
    got = {name: shapes_by_path(*operands(name)[:2]) for name in CATALOGUE}
    assert got == json.loads(GOLDEN.read_text())


@each_entry
def test_float64_gradients_equal_finite_differences(name):
    params, state, x = on_floats(np.float64, operands(name))
    run, step = in_float64(name), 1e-7  # Any float32 on the way would drown such a step.
    direction = functools.partial(on_floats, lambda a: a * normal(*a.shape, seed=4))

    def moved(size):
        ends = jax.tree.map(
            lambda a, d: a + size * d if is_float(a) else a, (params, x), direction((params, x))
        )
        return score(run(ends[0], state, ends[1])["y"])

    got = run(params, state, x)
    gradients = jax.tree.leaves((got["by params"], got["by x"]))
    directions = filter(is_float, jax.tree.leaves(direction((params, x))))
    slope = sum(np.vdot(*pair) for pair in zip(gradients, directions, strict=True))
    assert slope == pytest.approx((moved(step) - moved(-step)) / (2 * step), rel=1e-6)


@entries(slice(0, None, 4))
def test_float32_under_vmap_gives_each_input_its_own_outputs_and_gradients(name):
    params, state, x = operands(name)
    other = jax.tree.map(lambda a: a[::-1], x)
    mapped = jax.vmap(functools.partial(results, training(CATALOGUE[name].layer)), (None, None, 0))
    with jax.default_matmul_precision("highest"):
        got = quickly(mapped)(params, state, jax.tree.map(lambda *a: np.stack(a), x, other))
    exact = [in_float64(name)(params, state, each) for each in (x, other)]
    assert_close(got, jax.tree.map(lambda *a: np.stack(a), *exact), 1e-5)


@entries(slice(1, None, 4))
def test_bfloat16_outputs_and_gradients_are_near_the_exact_ones(name):
    params, state, x = operands(name)
    run = quickly(functools.partial(results, training(layer_in("bfloat16", name))))
    got = run(params, state, on_floats(lambda a: a.astype(jnp.bfloat16), x))
    assert_close(got, in_float64(name)(params, state, x), 2e-2)
    assert jax.tree.leaves(got["y"])[-1].dtype == jnp.bfloat16  # A carry comes first, and is wide.
    assert all(a.dtype == jnp.float32 for a in jax.tree.leaves((got["by params"], got["state"])))


@entries(slice(0, None, 2))
def test_variables_stay_float32_whatever_the_input(name):
    layer, x = layer_in("float64", name), on_floats(np.float64, CATALOGUE[name].x)
    with jax.enable_x64(True):
        variables = jax.eval_shape(layer.init, KEY, x)
        y, state = jax.eval_shape(training(layer), *variables, x)
    assert all(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(y))
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((variables, state)))


@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.twin])
def test_outputs_state_and_gradients_equal_flaxs_from_the_same_weights(name):
    with jax.default_matmul_precision("highest"):
        theirs = quickly(functools.partial(results, CATALOGUE[name].twin))(*operands(name))
    assert_close(theirs, in_float64(name)(*operands(name)), 1e-5)


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name not in ("embed", "shapes")])
def test_integer_input_is_refused_with_the_fix(name):
    entry = CATALOGUE[name]
    with pytest.raises(TypeError, match=r"got uint8; convert it with x\.astype"):
        entry.layer.init(KEY, on_floats(lambda a: np.full(a.shape, 200, np.uint8), entry.x))


def test_flatten_keeps_the_batch_even_when_it_is_empty():
    np.testing.assert_array_equal(pn.Flatten()({}, IMAGES), IMAGES.reshape(3, 120))
    assert pn.Flatten()({}, IMAGES[:0]).shape == (0, 120)


@pytest.mark.slow
def test_default_kernels_have_the_distribution_of_jaxs_lecun_normal():
    params, _ = pn.Conv(500, (5, 4)).init(KEY, jax.ShapeDtypeStruct((1, 5, 5, 20), jnp.float32))
    theirs = jax.nn.initializers.lecun_normal()(jax.random.key(1), (5, 4, 20, 500))
    levels = np.linspace(0, 1, 21)
    deviation = (5 * 4 * 20) ** -0.5
    np.testing.assert_allclose(
        np.quantile(params["kernel"], levels), np.quantile(theirs, levels), atol=0.02 * deviation
    )
    assert np.std(params["kernel"]) == pytest.approx(deviation, rel=0.005)
    assert not params["bias"].any()


@pytest.mark.parametrize(
    ("layer", "params", "x", "y", "gradient"),
    [
        (pn.MaxPool((2,), strides=1), {}, [1, 9, 4, 6, 2], [9, 9, 6, 6], [0, 2, 0, 2, 0]),
        (pn.MaxPool((2,), padding="SAME"), {}, [-4, -2, -6], [-2, -6], [0, 1, 1]),
        (pn.MaxPool((2,), ceil_mode=True), {}, [-4, -2, -6], [-2, -6], [0, 1, 1]),
        (pn.MaxPool((2,), strides=1, dilation=2), {}, [1, 9, 4, 6], [4, 9], [0, 1, 1, 0]),
        (
            pn.AvgPool((3,), strides=2, padding=[(1, 0)], ceil_mode=True, count_padding=True),
            {},
            [3, 6, 8],
            [3, 7],
            [1 / 3, 5 / 6, 1 / 2],
        ),
        (pn.AvgPool((2,), padding="SAME"), {}, [2, 4, 9], [3, 9], [0.5, 0.5, 1]),
        (
            pn.Conv(1, (3,), strides=2, use_bias=False),
            {"kernel": np.float32([1, 10, 100]).reshape(3, 1, 1)},
            [1, 2, 3, 4],
            [321, 43],
            [1, 10, 101, 10],
        ),
    ],
)
def test_windows_over_sequences_give_known_values(layer, params, x, y, gradient):
    got, backward = jax.vjp(jax.jit(lambda x: layer(params, x[None, :, None])), np.float32(x))
    np.testing.assert_allclose(got.ravel(), y)
    np.testing.assert_allclose(backward(jnp.ones_like(got))[0], gradient)
