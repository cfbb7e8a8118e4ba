import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from purenet.data import Normalization

NOISE = np.random.default_rng(0).normal(size=(50, 4, 5, 3))
PICTURES = np.float32(NOISE * [1, 10, 0.1] + [0, -5, 2])


def test_each_channel_gets_its_own_statistics():
    fitted, exact = Normalization.fit(PICTURES), PICTURES.astype(np.float64)
    np.testing.assert_allclose(fitted.mean, exact.mean((0, 1, 2)), rtol=1e-10)
    np.testing.assert_allclose(fitted.deviation, exact.std((0, 1, 2)), rtol=1e-10)
    result = np.asarray(jax.jit(fitted)(PICTURES))
    np.testing.assert_allclose(result.mean((0, 1, 2)), 0, atol=1e-5)
    np.testing.assert_allclose(result.std((0, 1, 2)), 1, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(fitted.inverse)(result), PICTURES, atol=1e-5)


def test_a_large_offset_or_8_bit_values_cost_no_precision():
    fitted = Normalization.fit(np.float32([[10000], [10001], [10002]]))
    assert (fitted.mean, fitted.deviation) == ((10001,), pytest.approx([(2 / 3) ** 0.5]))
    assert Normalization.fit(np.uint8([[250], [10]])) == Normalization(130, 120)


def test_a_file_larger_than_one_piece_counts_every_row(tmp_path):
    np.save(tmp_path / "rows.npy", np.repeat(np.uint8([0, 0, 0, 4]), 400_000).reshape(-1, 100, 1))
    fitted = Normalization.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    assert (fitted.mean, fitted.deviation) == ((1,), pytest.approx([3**0.5]))


def test_a_constant_channel_is_only_centred():
    assert Normalization.fit(np.full((7, 1), 0.1)) == Normalization(0.1, 1)


def test_it_is_a_layer_without_weights_that_its_repr_makes_again():
    fitted = Normalization.fit(PICTURES)
    model, again = pn.Sequential([fitted]), pn.Sequential([eval(repr(fitted))])
    assert len({model, again}) == 1
    assert list(model.children) == ["normalization_0"]
    assert model.init(jax.random.key(0), PICTURES) == ({}, {})
    np.testing.assert_array_equal(model({}, PICTURES), fitted(PICTURES))


def test_bfloat16_stays_bfloat16_but_the_statistics_are_not_rounded_to_it():
    result = jax.jit(Normalization(256.5, 0.5))(np.array([[256]], jnp.bfloat16))
    assert (result.dtype, result.item()) == (jnp.bfloat16, -1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normalization.fit((PICTURES, None)), r"data.train\[0\]"),
        (lambda: Normalization.fit(PICTURES[:0]), "has no examples"),
        (lambda: Normalization.fit(np.ones(5)), "for one channel"),
        (lambda: Normalization.fit(np.array([[1, np.inf], [2, 3]])), "channel 1 holds NaN"),
        (lambda: Normalization((0, 0), (1,)), "2 channels"),
        (lambda: Normalization(0, 0), "above 0"),
        (lambda: Normalization(np.nan, 1), "finite"),
        (lambda: Normalization(0, 1)(PICTURES), "last axis of 1"),
        (lambda: Normalization(0, 1)(np.ones((2, 1), np.uint8)), "floating-point"),
    ],
)
def test_bad_statistics_and_inputs_are_refused_with_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
