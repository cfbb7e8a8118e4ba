import jax
import numpy as np
import pytest

from purenet.losses import HuberError, absolute_error, huber_error, squared_error


def test_it_is_the_mean_over_an_examples_features():
    outputs, targets = np.random.default_rng(0).normal(size=(2, 5, 3, 2))
    expected = ((outputs - targets) ** 2).mean((1, 2))
    np.testing.assert_allclose(squared_error(outputs, targets), expected, rtol=1e-5)


def test_a_column_and_a_vector_are_compared_row_by_row():
    vector = np.float32([1, 2, 3])
    assert squared_error(vector[:, None], vector).tolist() == [0, 0, 0]
    assert squared_error(vector, vector[:, None] + 2).tolist() == [4, 4, 4]


def test_uint8_never_wraps():
    assert squared_error(np.uint8([[0, 200]]), np.uint8([[200, 100]])).tolist() == [25_000]


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3), (9,)])
def test_other_shapes_are_never_broadcast(shape):
    for function in (squared_error, squared_error.check):
        with pytest.raises(ValueError, match="never broadcast"):
            function(np.zeros((3, 3)), np.zeros(shape))


@pytest.mark.parametrize(
    ("loss", "values", "slopes"),
    [
        (absolute_error, [3, 1, 0, 0.5, 2], [-1, -1, 0, 1, 1]),
        (huber_error, [2.5, 0.5, 0, 0.125, 1.5], [-1, -1, 0, 0.5, 1]),
        (HuberError(2), [4, 0.5, 0, 0.125, 2], [-2, -1, 0, 0.5, 2]),
    ],
)
def test_absolute_and_huber_error_give_known_values_and_slopes(loss, values, slopes):
    outputs, targets = np.float32([[0], [2], [3], [3.5], [5]]), np.uint8([3] * 5)
    got, backward = jax.vjp(jax.jit(lambda outputs: loss(outputs, targets)), outputs)
    assert got.tolist() == values
    assert np.ravel(backward(np.ones(5, np.float32))).tolist() == slopes
    for function in (loss, loss.check):
        with pytest.raises(ValueError, match="never broadcast"):
            function(np.zeros((3, 3)), np.zeros(3))
