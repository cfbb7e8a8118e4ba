import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purenet.losses import BinaryCrossEntropy, CrossEntropy, HuberError, TopKAccuracy

LOGITS, LABELS = np.zeros((3, 3), np.float32), np.arange(3)


@pytest.mark.parametrize("one_hot", [False, True])
def test_smoothed_and_weighted_cross_entropy_equals_numpys(one_hot):
    random, weights = np.random.default_rng(0), np.array([1, 0, 2.5, 4])
    logits, labels = np.float32(random.normal(size=(2, 3, 4)) * 5), random.integers(0, 4, (2, 3))
    odds, rows = np.exp(np.float64(logits)), np.eye(4)[labels]
    expected = -(weights * (0.8 * rows + 0.05) * np.log(odds / odds.sum(-1)[..., None])).sum(-1)
    loss = jax.jit(CrossEntropy(label_smoothing=0.2, class_weights=weights))
    np.testing.assert_allclose(loss(logits, rows if one_hot else labels), expected, rtol=1e-5)


def test_smoothing_gives_nothing_to_a_class_that_is_ruled_out():
    loss, logits = CrossEntropy(label_smoothing=0.2), np.float32([[0, np.log(3), -np.inf]])
    value, gradient = jax.jit(jax.value_and_grad(lambda x: loss(x, np.array([1]))[0]))(logits)
    assert value == pytest.approx(-0.1 * np.log(0.25) - 0.9 * np.log(0.75), rel=1e-6)
    np.testing.assert_allclose(gradient, [[0.15, -0.15, 0]], atol=1e-7)


@pytest.mark.parametrize("k", [1, 3])
def test_top_k_accuracy_equals_a_stable_sorts(k):
    random = np.random.default_rng(0)
    logits = random.choice(np.float32([-np.inf, -1, 0, 2, np.inf]), (200, 5))  # With many ties.
    labels = random.integers(0, 5, 200)
    expected = (np.argsort(-logits, kind="stable")[:, :k] == labels[:, None]).any(1)
    np.testing.assert_array_equal(jax.jit(TopKAccuracy(k))(logits, labels), expected)


@pytest.mark.parametrize("function", [CrossEntropy(class_weights=[1, 0, 1]), TopKAccuracy(2)])
def test_a_label_that_is_no_class_fails_the_check_and_is_nan_under_jit(function):
    labels = np.array([3, 1, -1])
    with pytest.raises(ValueError, match="example 0 has label 3"):
        function.check(LOGITS, labels)
    assert np.isnan(jax.jit(function)(LOGITS, labels)).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("make", "same", "other"),
    [
        (lambda a: CrossEntropy(class_weights=a), ([1, 2], np.float32([1, 2])), (2, 1)),
        (lambda a: CrossEntropy(label_smoothing=a), (0.5, np.array(0.5)), 0.25),
        (lambda a: BinaryCrossEntropy(positive_weight=a), (2, np.float32([2])), [2, 2]),
        (HuberError, (2, np.array(2.0)), 1),
        (TopKAccuracy, (2, np.int64(2)), 1),
    ],
)
def test_equal_options_share_a_program_and_others_do_not(make, same, other):
    traced = []
    program = jax.jit(lambda loss: traced.append(loss), static_argnums=0)
    for option in (*same, other):
        program.trace(make(option))
    assert traced == [make(same[0]), make(other)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: CrossEntropy(label_smoothing=10), r"in \[0, 1\], got 10"),
        (lambda: CrossEntropy(label_smoothing="0.1"), "must be a number"),
        (lambda: CrossEntropy(class_weights={0: 1, 1: 2}), "a list with a number for each class"),
        (lambda: CrossEntropy(class_weights=jnp.array([1, np.inf])), "number 1 is inf"),
        (lambda: CrossEntropy(class_weights=[1]).check(LOGITS, LABELS), "1 values.*3 outputs"),
        (lambda: BinaryCrossEntropy(positive_weight=-1), ">= 0"),
        (lambda: BinaryCrossEntropy(positive_weight=[1, 2, 3])(LABELS, LABELS), r"got \(3,\)"),
        (lambda: HuberError(0), "above 0"),
        (lambda: TopKAccuracy(0), "at least 1"),
        (lambda: TopKAccuracy().check(LOGITS, LABELS), "k is 5.*only 3 outputs"),
    ],
)
def test_options_that_make_no_sense_are_refused(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
