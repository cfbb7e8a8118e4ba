"""Averaged weights, against sums in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import (
    ONE,
    TEN,
    Clock,
    Interruption,
    bits,
    fit_clock,
    interrupt_after,
    output_as_loss,
)

MODEL = pn.Sequential([pn.Dense(3), pn.BatchNorm(), pn.Dense(1)])
X = np.random.default_rng(0).normal(3, 1, (8, 2)).astype(np.float32)
DATA, LOSS, SGD = (X, X[:, :1]), pn.losses.squared_error, optax.sgd(0.1)


def fit(**options):
    """One step an epoch."""
    return pn.fit(MODEL, LOSS, SGD, DATA, **{"batch_size": 8, "epochs": 4} | options)


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


@pytest.fixture(scope="module")
def without_average():
    ends = []
    return fit(on_epoch=ends.append), [end.train_state.weights for end in ends]


@pytest.mark.parametrize("decay", [0, 0.5, 0.999999])
def test_the_result_is_the_weighted_mean_of_the_weights_after_each_step(decay, without_average):
    (plain, weights), averaged = without_average, fit(average=decay, validation=DATA)
    expected = jax.tree.map(
        lambda *leaves: np.average(np.float64(leaves), 0, [decay**k for k in (3, 2, 1, 0)]),
        *weights,
    )
    assert_close((averaged.params, averaged.state), expected)
    assert averaged.step_losses == pytest.approx(plain.step_losses, rel=1e-5)
    loss = np.mean((pn.predict(MODEL, averaged.params, X, state=averaged.state) - DATA[1]) ** 2)
    assert averaged.history[-1]["validation_loss"] == pytest.approx(float(loss), rel=1e-5)


def test_frozen_weights_keep_their_bits():
    params, state = MODEL.init(jax.random.key(0), X)
    params["dense_0"]["bias"] = jnp.float32([-0.0, 0.1, 3])
    kept = fit(average=0.9, params=params, state=state, frozen="dense_0").params["dense_0"]
    assert pn.weights_sha256(kept, {}) == pn.weights_sha256(params["dense_0"], {})


def test_a_killed_run_shows_its_average_and_resumes_to_the_same_bits(tmp_path):
    with pytest.raises(Interruption):
        fit(average=0.5, run_dir=tmp_path, on_epoch=interrupt_after(2))
    so_far = fit(average=0.5, epochs=2)
    assert_close(pn.read_run(tmp_path).weights(), (so_far.params, so_far.state))
    with pytest.raises(pn.RunError, match=r"average was 0\.5 and is 0\.6"):
        fit(average=0.6, run_dir=tmp_path, resume=True)
    assert bits(fit(average=0.5, run_dir=tmp_path, resume=True)) == bits(fit(average=0.5))


def test_a_move_down_the_ladder_starts_a_new_average_from_the_best():
    ends, stop = [], pn.Stop(patience=1)
    fit_clock((1.0, *[2.0] * 20), stop, [ONE, TEN], average=0.5, epochs=4, on_epoch=ends.append)
    # The second epoch's average, 5 / 3, scores no better than the first. Ten more is 11.
    times = [float(end.train_state.weights[0]["time"]) for end in ends]
    assert times == pytest.approx([1, 5 / 3, 11])


def test_bfloat16_weights_are_averaged_in_float32():
    model, x = Clock((0.0,)), np.zeros(1, np.float32)
    start = {"time": jnp.bfloat16(0)}
    state = pn.init_train_state(model, ONE, x, seed=0, params=start, average=0.9)
    for _ in range(2):
        state, _ = pn.train_step(model, output_as_loss, ONE, state, (x, None))
    assert float(state.average.params["time"]) == pytest.approx(2.9 / 1.9, rel=1e-6)
    assert state.weights[0]["time"].dtype == jnp.float32


@pytest.mark.slow
def test_members_of_a_vectorized_sweep_have_their_averages():
    options = {"batch_size": 8, "epochs": 4, "average": 0.5, "vectorize": True}
    member = pn.sweep(MODEL, LOSS, lambda: SGD, DATA, seeds=[1, 0], **options).members[1]
    assert_close(member.result.params, fit(average=0.5).params)


@pytest.mark.parametrize(
    ("decay", "error"),
    [(True, TypeError), ("0.9", TypeError), (1, ValueError), (np.nan, ValueError)],
)
def test_a_bad_decay_is_refused(decay, error):
    with pytest.raises(error, match="average must be"):
        fit(average=decay)
