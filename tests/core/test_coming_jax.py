"""What reads traced programs gives the same under the flags that JAX will turn on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn

FLAGS = ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")
X = np.arange(12, dtype="float32").reshape(4, 3)


@pytest.fixture
def turn_on():
    before = {}

    def turn_on(*flags):
        for flag in flags:
            if flag not in jax.config.values:
                pytest.skip(f"this JAX has no {flag}")
            before[flag] = jax.config.values[flag]
            jax.config.update(flag, True)

    yield turn_on
    for flag, value in before.items():
        jax.config.update(flag, value)


def test_probabilities_from_inside_a_remat_are_refused_as_logits(turn_on):
    turn_on(*FLAGS)
    model = pn.Remat(pn.Sequential([pn.Dense(3), jax.nn.sigmoid]))
    loss, data = pn.losses.binary_cross_entropy, (X, X > 5)
    with pytest.raises(ValueError, match="takes logits"):
        pn.fit(model, loss, optax.sgd(0.1), data, batch_size=4, epochs=1)


def test_a_summary_counts_the_products_in_a_scan_and_a_remat(turn_on):
    turn_on(*FLAGS, "jax_scan3")
    model = pn.Repeat(pn.Remat(pn.Sequential([pn.Dense(3), jax.nn.relu])), 5)
    assert pn.summary(model, X).flops == 5 * 2 * 4 * 3 * 3


@pytest.mark.parametrize("wrap", [jax.checkpoint, jax.custom_jvp])
def test_a_changed_constant_under_a_transform_gives_new_predictions(turn_on, wrap):
    turn_on(*FLAGS)
    held = {}
    scaled = wrap(lambda x: x * held["factors"])
    if wrap is jax.custom_jvp:
        scaled.defjvp(lambda x, tangents: (scaled(*x), tangents[0]))
    for factor in (2, 3):
        held["factors"] = jnp.full((1, 3), factor, "float32")
        np.testing.assert_array_equal(pn.predict(pn.Sequential([scaled]), {}, X), X * factor)


def test_a_model_with_a_remat_keeps_its_cache(turn_on):
    turn_on(*FLAGS)
    model = pn.Remat(pn.Sequential([pn.MultiHeadAttention(1, causal=True), jax.nn.relu]))
    params, _ = jax.eval_shape(model.init, jax.random.key(0), X[None])
    assert jax.tree.leaves(pn.models.init_cache(model, params, X[None], 8))
