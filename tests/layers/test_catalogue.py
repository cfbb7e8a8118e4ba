"""Every float layer, against Flax and in every float type."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 6, 5, 4)).astype(np.float32)

TWINS = {
    "dense": (pn.Dense(3), nn.Dense(3)),
    "dense without bias": (pn.Dense(3, use_bias=False), nn.Dense(3, use_bias=False)),
    "conv": (pn.Conv(2, (3, 3)), nn.Conv(2, (3, 3))),
    "conv with every option": (
        pn.Conv(6, (2, 3), strides=(2, 1), padding=[(0, 1), (2, 1)], dilation=(1, 2), groups=2),
        nn.Conv(6, (2, 3), (2, 1), [(0, 1), (2, 1)], kernel_dilation=(1, 2), feature_group_count=2),
    ),
    "max pool": (pn.MaxPool((2, 2)), lambda x: nn.max_pool(x, (2, 2), (2, 2))),
    "average pool": (
        pn.AvgPool((3, 2), strides=1, padding="SAME"),
        lambda x: nn.avg_pool(x, (3, 2), (1, 1), "SAME", count_include_pad=False),
    ),
    "batch norm": (pn.BatchNorm(), nn.BatchNorm(use_running_average=False, momentum=0.9)),
}
LAYERS = {name: ours for name, (ours, _) in TWINS.items()} | {
    "dropout": pn.Dropout(0.3),
    "fused": pn.Sequential([pn.Conv(2, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2))]),
}


def perturbed(params):
    """So that zero biases and unit scales hide nothing."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda a: np.float32(a + random.normal(size=a.shape) / 4), params)


@pytest.mark.parametrize("name", TWINS)
def test_outputs_state_and_gradients_equal_flaxs_from_the_same_weights(name):
    layer, twin = TWINS[name]
    params, state = layer.init(KEY, X)

    def ours(params, x):
        return layer.apply(params, state, x, train=True)

    def theirs(params, x):
        if not isinstance(twin, nn.Module):
            return twin(x), {}
        y, changed = twin.apply({"params": params, "batch_stats": state}, x, mutable="batch_stats")
        return y, changed.get("batch_stats", {})

    def results(function):
        def run(params, x):
            y, backward, state = jax.vjp(function, params, x, has_aux=True)
            return y, state, backward(jnp.cos(y))

        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(jax.jit(run)(perturbed(params), X))

    for got, expected in zip(results(ours), results(theirs), strict=True):
        assert got.shape == expected.shape
        assert np.linalg.norm(got - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", LAYERS)
def test_computation_follows_the_input_while_variables_stay_float32(name):
    layer, outputs = LAYERS[name], {}
    params, state = layer.init(KEY, X.astype(jnp.bfloat16))
    apply = jax.jit(layer.apply, static_argnames="train")
    for dtype in (jnp.bfloat16, jnp.float64):
        with jax.enable_x64(dtype == jnp.float64):
            y, new_state = apply(params, state, X.astype(dtype), train=True, key=KEY)
        assert y.dtype == dtype
        assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((params, new_state)))
        outputs[dtype] = np.asarray(y).astype(np.float64)
    exact = outputs[jnp.float64]
    assert np.linalg.norm(outputs[jnp.bfloat16] - exact) <= 2e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", LAYERS)
def test_integer_input_is_refused_with_the_fix(name):
    with pytest.raises(TypeError, match=r"got uint8; convert it with x\.astype"):
        LAYERS[name].init(KEY, np.full(X.shape, 200, np.uint8))


def test_flatten_keeps_the_batch_even_when_it_is_empty():
    np.testing.assert_array_equal(pn.Flatten()({}, X), X.reshape(3, 120))
    assert pn.Flatten()({}, X[:0]).shape == (0, 120)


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
