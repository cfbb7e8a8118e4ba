import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purenet.losses import BinaryCrossEntropy, binary_accuracy, binary_cross_entropy


def test_losses_and_accuracy_equal_numpys():
    random = np.random.default_rng(0)
    logits, labels = np.float32(random.normal(size=(5, 3)) * 4), random.random((5, 3))
    p, weight = 1 / (1 + np.exp(-np.float64(logits))), np.array([1, 0, 2.5])
    configured = BinaryCrossEntropy(label_smoothing=0.2, positive_weight=weight)
    functions = binary_cross_entropy, configured, binary_accuracy
    plain, weighted, right = jax.jit(lambda *a: [f(*a) for f in functions])(logits, labels)
    for got, y, w in ((plain, labels, 1), (weighted, 0.8 * labels + 0.1, weight)):
        expected = -(w * y * np.log(p) + (1 - y) * np.log(1 - p)).mean(1)
        np.testing.assert_allclose(got, expected, rtol=1e-5)
    np.testing.assert_allclose(right, (p.round() == labels.round()).mean(1), rtol=1e-6)


def test_extreme_logits_give_exact_values_and_gradients_and_a_column_is_not_broadcast():
    logits = np.array([[np.inf], [-np.inf], [-256], [0]], jnp.bfloat16)
    labels = np.array([True, False, True, True])
    binary_cross_entropy.check(logits, labels)
    loss, backward = jax.vjp(jax.jit(lambda x: binary_cross_entropy(x, labels)), logits)
    np.testing.assert_allclose(loss, [0, 0, 256, np.log(2)], rtol=1e-6)
    assert backward(np.ones(4, np.float32))[0].tolist() == [[0], [0], [-1], [-0.5]]


@pytest.mark.parametrize("function", [BinaryCrossEntropy(label_smoothing=0.9), binary_accuracy])
@pytest.mark.parametrize("label", [-1.0, 2.0, np.nan])
def test_a_label_outside_0_to_1_fails_the_check_and_is_nan_under_jit(function, label):
    logits, labels = np.zeros((2, 1), np.float32), np.array([1, label])
    with pytest.raises(ValueError, match=f"from 0 to 1, but example 1 has {label}"):
        function.check(logits, labels)
    assert np.isnan(jax.jit(function)(logits, labels)).tolist() == [False, True]


def test_a_nan_logit_is_no_score():
    assert np.isnan(jax.jit(binary_accuracy)(np.float32([np.nan]), np.int32([0])))
