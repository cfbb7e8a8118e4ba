import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purenet.losses import accuracy, cross_entropy

LOGITS = 2 * np.eye(3, dtype=np.float32)


@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4)])
def test_cross_entropy_and_accuracy_equal_numpys(shape):
    random = np.random.default_rng(0)
    logits, labels = np.float32(random.normal(size=shape) * 5), random.integers(0, 4, shape[:-1])
    soft, one_hot = random.dirichlet(np.ones(4), shape[:-1]), np.eye(4, dtype=int)[labels]
    odds = np.exp(logits.astype(np.float64))
    surprise = -np.log(odds / odds.sum(-1, keepdims=True))
    for given, rows in ((labels, one_hot), (one_hot, one_hot), (soft, soft)):
        loss, right = jax.jit(lambda *a: (cross_entropy(*a), accuracy(*a)))(logits, given)
        np.testing.assert_allclose(loss, (rows * surprise).sum(-1), rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(right, logits.argmax(-1) == rows.argmax(-1))


@pytest.mark.parametrize("labels", [np.array([1]), np.float32([[0, 1, 0]])])
def test_a_class_ruled_out_by_minus_infinity_gives_no_nan(labels):
    logits = np.float32([[0, np.log(3), -np.inf]])
    value, gradient = jax.jit(jax.value_and_grad(lambda x: cross_entropy(x, labels)[0]))(logits)
    assert value == pytest.approx(0.2876821, rel=1e-6)
    np.testing.assert_allclose(gradient, [[0.25, -0.25, 0]], atol=1e-7)


def test_the_gradient_by_a_zero_label_is_its_surprise():
    gradient = jax.grad(lambda rows: cross_entropy(np.zeros((1, 2)), rows)[0])(jnp.eye(2)[:1])
    np.testing.assert_allclose(gradient, [[np.log(2)] * 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [(np.float32([[4e7, 4e7, 4e7 + 4]]), 4.0359763), (np.zeros((1, 10), jnp.bfloat16), 2.3025851)],
)
def test_huge_and_bfloat16_logits_keep_float32_precision(logits, expected):
    loss = jax.jit(cross_entropy)(logits, np.array([0]))
    assert loss.dtype == jnp.float32
    assert loss[0] == pytest.approx(expected, rel=1e-6)


def test_float64_stays_float64():
    with jax.enable_x64(True):
        loss = cross_entropy(np.zeros((1, 10)), np.array([0]))
        assert float(loss[0]) == pytest.approx(np.log(10), rel=1e-14)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32])
def test_a_column_of_labels_is_not_broadcast(dtype):
    labels = np.arange(3, dtype=dtype)[:, None]
    cross_entropy.check(LOGITS, labels)
    assert cross_entropy(LOGITS, labels).tolist() == pytest.approx([0.2395448] * 3, rel=1e-6)
    assert accuracy(LOGITS, labels).tolist() == [1, 1, 1]


def test_narrow_labels_do_not_wrap_among_many_classes():
    loss = cross_entropy(np.zeros((1, 300), np.float32), np.uint8([1]))
    assert loss[0] == pytest.approx(np.log(300))


@pytest.mark.parametrize("function", [cross_entropy, accuracy])
@pytest.mark.parametrize("label", [3, -1, 1.7, np.nan])
def test_a_label_that_is_no_class_fails_the_check_and_is_nan_under_jit(function, label):
    labels = np.array([0, label, 2])
    with pytest.raises(ValueError, match=f"from 0 to 2, but example 1 has label {label}"):
        function.check(jax.ShapeDtypeStruct((3, 3), jnp.float32), labels)
    assert np.isnan(jax.jit(function)(LOGITS, labels)).tolist() == [False, True, False]


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 1, 0], [2, -1, 0], [np.nan, 1, 0]])
def test_rows_that_are_no_probabilities_fail_the_check(row):
    with pytest.raises(ValueError, match="example 2"):
        cross_entropy.check(LOGITS, np.array([[1, 0, 0], [0.5, 0.5, 0], row]))


def test_accuracy_gives_a_tie_to_the_first_class_and_nan_logits_to_none():
    logits = np.float32([[1, 1], [1, 1], [np.nan, 0]])
    np.testing.assert_array_equal(accuracy(logits, np.array([0, 1, 0])), [1, 0, np.nan])


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (LOGITS, np.zeros(2), r"\(3,\) or one-hot labels of shape \(3, 3\), got \(2,\)"),
        (LOGITS[:, :1], np.zeros(3), "2 classes or more"),
        ((LOGITS, LOGITS), np.zeros(3), "must be one array, got tuple"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(logits, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cross_entropy(logits, labels)
