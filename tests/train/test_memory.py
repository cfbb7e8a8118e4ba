"""A large state exists once, and yet no array that somebody holds is overwritten."""

import gc

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from purenet.train import _dispatch
from tests.train.problems import after_each_dispatch, bits

WIDTH = 37  # No other test has arrays of this shape.
MODEL, LOSS = pn.Sequential([pn.Dense(WIDTH), pn.Dense(2)]), pn.losses.cross_entropy
X = np.float32(np.sin(np.arange(12 * WIDTH) ** 2).reshape(12, WIDTH))
DATA, ADAM = (X, np.arange(12) % 2), optax.adam(1e-2)


def fit(optimizer=ADAM, **options):
    options = {"batch_size": 4, "epochs": 3, "steps_per_dispatch": 1} | options
    return pn.fit(MODEL, LOSS, optimizer, DATA, **options)


@pytest.fixture
def large(monkeypatch):
    """From then on, every state counts as large."""
    return lambda: monkeypatch.setattr(_dispatch, "_MOST_KEPT_BYTES", 0)


@pytest.mark.parametrize("on_epoch", [None, lambda end: None], ids=["alone", "with on_epoch"])
def test_the_loop_holds_the_weights_and_their_moments_once(on_epoch, large, monkeypatch, tmp_path):
    def count():
        kernels = (a for a in jax.live_arrays() if a.shape == (WIDTH, WIDTH))
        return len({a.unsafe_buffer_pointer() for a in kernels})

    large()
    gc.collect()
    before, counts = count(), []
    after_each_dispatch(monkeypatch, lambda _: counts.append(count() - before))
    fit(on_epoch=on_epoch, run_dir=tmp_path)
    assert counts == [3] * 9


def test_the_callers_arrays_and_what_on_epoch_keeps_stay_as_they_were(large):
    params, _ = MODEL.init(jax.random.key(1), X)

    def run():
        kept = []
        result = fit(params=params, on_epoch=lambda end: kept.append(end.train_state.params))
        return bits(result), [pn.weights_sha256(each, {}) for each in (params, *kept)]

    expected = run()
    large()
    assert run() == expected


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, 2])
def test_a_ladder_goes_back_to_its_best_weights_after_a_plateau_and_a_nan(devices, large):
    ladder = [optax.sgd(0.1, 0.9), optax.sgd(np.inf), ADAM]
    mesh = devices and jax.make_mesh((devices,), ("data",), devices=jax.devices("cpu")[:devices])
    options = {"validation": DATA, "stop": pn.Stop(patience=1, min_improvement=9.0), "mesh": mesh}
    expected = fit(ladder, epochs=6, average=0.5, shard_params=bool(devices), **options)
    assert len(expected.turns) == 2
    large()
    found = fit(ladder, epochs=6, average=0.5, shard_params=bool(devices), **options)
    assert bits(found) == bits(expected)
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(r.opt_state)) for r in (found, expected))
    )


def test_a_carry_that_validate_keeps_or_that_has_one_array_twice_is_safe(large):
    def step(carry, batch, key):
        return (carry[0] + 1, carry[1] + 2), {"loss": carry[0]}

    large()
    zero, kept = jax.numpy.zeros(()), []
    options = {"batch_size": 6, "epochs": 2, "validate": lambda carry: kept.append(carry) or {}}
    pn.train_loop(step, (zero, zero), X, **options)
    assert jax.device_get([zero, *kept]) == [0, (2, 4), (4, 8)]
