"""A large state exists once, and yet no array that somebody holds is overwritten."""

import gc

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import after_each_dispatch

# Three such kernels pass 16 MiB, which counts as large. No other test has arrays of this shape.
WIDTH = 1202
MODEL, LOSS = pn.Sequential([pn.Dense(WIDTH), pn.Dense(2)]), pn.losses.cross_entropy
X = np.float32(np.sin(np.arange(12 * WIDTH) ** 2).reshape(12, WIDTH))
DATA, ADAM = (X, np.arange(12) % 2), optax.adam(1e-2)


def fit(optimizer=ADAM, **options):
    options = {"batch_size": 4, "epochs": 3, "steps_per_dispatch": 1} | options
    return pn.fit(MODEL, LOSS, optimizer, DATA, **options)


@pytest.mark.parametrize("on_epoch", [None, lambda end: None], ids=["alone", "with on_epoch"])
def test_the_loop_holds_the_weights_and_their_moments_once(on_epoch, monkeypatch, tmp_path):
    def count():
        kernels = (a for a in jax.live_arrays() if a.shape == (WIDTH, WIDTH))
        return len({a.unsafe_buffer_pointer() for a in kernels})

    gc.collect()
    before, counts = count(), []
    after_each_dispatch(monkeypatch, lambda _: counts.append(count() - before))
    fit(on_epoch=on_epoch, epochs=2, run_dir=None if on_epoch else tmp_path)
    assert counts == [3] * 6


def test_the_callers_arrays_and_what_on_epoch_keeps_stay_as_they_were():
    def keep(params):
        kept.append(params)
        digests.append(pn.weights_sha256(params, {}))

    kept, digests = [], []
    keep(MODEL.init(jax.random.key(1), X)[0])
    fit(params=kept[0], epochs=2, on_epoch=lambda end: keep(end.train_state.params))
    assert [pn.weights_sha256(params, {}) for params in kept] == digests
    assert len(set(digests)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("devices", [None, 2])
def test_a_ladder_goes_back_to_its_best_weights_after_a_plateau_and_a_nan(devices):
    def digest(weights, opt_state):
        return pn.weights_sha256(*weights), [np.array(a) for a in jax.tree.leaves(opt_state)]

    ladder, seen = [optax.sgd(1e-4, 0.9), optax.sgd(np.inf, 0.9), optax.adam(0.0)], []
    mesh = devices and jax.make_mesh((devices,), ("data",), devices=jax.devices("cpu")[:devices])
    result = fit(
        ladder,
        epochs=6,
        validation=DATA,
        stop=pn.Stop(patience=1, min_improvement=9.0),
        average=0.5,
        mesh=mesh,
        shard_params=bool(devices),
        on_epoch=lambda end: seen.append(
            digest(end.train_state.weights, end.train_state.opt_state)
        ),
    )
    assert len(result.turns) == 2
    found = digest((result.params, result.state), result.opt_state)
    np.testing.assert_equal(found, seen[result.best_epoch - 1])
    assert seen[-1][0] == found[0]  # The last optimizer began with them, and moved nothing.


def test_a_carry_that_validate_keeps_or_that_has_one_array_twice_is_safe():
    def step(carry, batch, key):
        return (carry[0] + 1, carry[1] + 2), {"loss": carry[0][0]}

    zero, kept = jax.numpy.zeros(2**21 + 1), []
    options = {"batch_size": 6, "epochs": 2, "validate": lambda carry: kept.append(carry) or {}}
    pn.train_loop(step, (zero, zero), X, **options)
    assert jax.tree.map(lambda a: np.asarray(a)[-1], [zero, *kept]) == [0, (2, 4), (4, 8)]
