import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn

KEY = jax.random.key(0)


def train(layer, x):
    return jax.jit(lambda x: layer.apply(*layer.init(KEY, x), x, train=True))(x)


def test_values_far_from_zero_keep_their_precision():
    y, _ = train(pn.BatchNorm(), np.float32([[10000], [10001], [10002]]))
    np.testing.assert_allclose(y.ravel(), [-1.2247357, 0, 1.2247357], atol=1e-6)


def test_a_mean_that_float32_cannot_hold_is_still_removed():
    x = np.float32([[1e7], [1e7], [1e7 + 1]])
    exact = x.astype(np.float64)
    expected = (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5)
    np.testing.assert_allclose(train(pn.BatchNorm(), x)[0], expected, rtol=1e-5)


def test_momentum_weighs_the_old_value_and_the_variance_is_biased():
    _, state = train(pn.BatchNorm(momentum=0.75), np.float32([[2], [6]]))
    assert (state["mean"], state["var"]) == (0.25 * 4, 0.75 + 0.25 * 4)


def test_inference_uses_the_running_statistics_and_leaves_them():
    params = {"scale": np.float32([2]), "bias": np.float32([1])}
    state = {"mean": np.float32([3]), "var": np.float32([12])}
    y, after = pn.BatchNorm(epsilon=4).apply(params, state, np.float32([[7], [11]]), train=False)
    np.testing.assert_allclose(y, [[3], [5]], rtol=1e-6)
    assert after == state


def test_a_single_value_a_channel_updates_nothing():
    y, state = train(pn.Sequential([pn.Dense(1), pn.BatchNorm()]), np.ones((1, 3), np.float32))
    assert y == 0
    assert state == {"batch_norm_0": {"mean": 0, "var": 1}}


def test_a_single_image_does_update():
    _, state = train(pn.BatchNorm(momentum=0), np.float32([[[2], [6]]]))
    assert state == {"mean": 4, "var": 4}


def test_statistics_of_bfloat16_are_kept_in_float32():
    x = np.tile([[256], [258]], (500, 1)).astype(jnp.bfloat16)
    _, state = train(pn.BatchNorm(momentum=0), x)
    assert state["mean"][0] == pytest.approx(257, abs=1e-4)
    assert state["var"][0] == pytest.approx(1, abs=1e-4)


def test_a_frozen_path_that_matches_nothing_is_refused_with_the_near_ones():
    model, x = pn.Sequential([pn.BatchNorm(name="norm")]), np.ones((2, 3), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    with pytest.raises(ValueError, match=r"frozen names 'nrom'.*nearest: norm"):
        model.apply(*variables, x, train=True, frozen=["nrom"])


def test_an_epsilon_that_is_text_is_refused():
    with pytest.raises(TypeError, match="BatchNorm's epsilon must be a number, got '1e-5'"):
        pn.BatchNorm(epsilon="1e-5")


@pytest.mark.parametrize("batch", [1, 16], ids=["apart", "folded"])
def test_a_convolution_its_norm_and_a_relu_give_at_inference_what_they_give_alone(batch):
    layers = [pn.Conv(5, (3, 3), strides=2), pn.BatchNorm(), jax.nn.relu]
    random = np.random.default_rng(0)
    x = random.normal(size=(batch, 6, 6, 2)).astype("float32")
    shapes = jax.eval_shape(pn.Sequential(layers).init, jax.random.key(0), x)
    params, state = jax.tree.map(lambda a: random.uniform(0.5, 1.5, a.shape).astype("f"), shapes)
    apart = pn.Sequential([*layers[:2], lambda y: jax.nn.relu(y)])
    found, expected = (jax.jit(m)(params, x, state=state) for m in (pn.Sequential(layers), apart))
    assert 0 < np.count_nonzero(expected) < expected.size
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "norm",
    [pn.BatchNorm(), pytest.param(pn.GroupNorm(group_size=1), marks=pytest.mark.slow)],
    ids=str,
)
def test_a_constant_channel_passes_no_gradient_through_a_relu(norm):
    """At a size that takes the CPU's kernel, and with the multiply-adds that XLA fuses."""
    random, model = np.random.default_rng(0), pn.Sequential([norm, jax.nn.relu])
    x, cotangent = random.normal(size=(2, 3, 27, 27, 32)).astype("float32")
    x[..., :16] = random.normal(size=16)
    params, state = model.init(jax.random.key(0), x)

    def both(x):
        y, pull_back = jax.vjp(lambda x: model.apply(params, state, x, train=True)[0], x)
        return y, *pull_back(cotangent)

    for array in jax.jit(both, compiler_options={"xla_backend_optimization_level": 3})(x):
        assert not np.any(array[..., :16])
        assert np.any(array[..., 16:])
