"""Noise that comes from no key would be the same at every step, and is refused."""
# ruff: noqa: NPY002

import contextlib
import random
import threading

import jax
import numpy as np
import pytest

import purenet as pn
from tests.train.line import LINE, PARAMS, SGD, X, Y, fit_line, followed_by, weight

OWN = np.random.default_rng(0)
NOISES = {
    "NumPy's global": lambda x: x + np.random.normal(size=x.shape),
    "Python's global": lambda x: x + random.gauss(0, 1),
    "NumPy's global generator": lambda x: 0 * x if np.random.rand() < 1e-9 else x,
    "Python's global generator": lambda x: 0 * x if random.random() < 1e-9 else x,
    "other numbers each time": lambda x: x * OWN.uniform(),
}
NOISE = NOISES["NumPy's global"]
SQUARED = pn.losses.squared_error


@contextlib.contextmanager
def beside_a_thread_that_draws():
    """It gives a layer that waits for the thread to draw, unless that is held up."""
    asked, drawn, done = threading.Event(), threading.Event(), threading.Event()

    def draw():
        while asked.wait() and not done.is_set():
            asked.clear()
            random.random(), np.random.rand()
            drawn.set()

    def waiting(x):
        drawn.clear()
        asked.set()
        drawn.wait(0.05)
        return x

    (thread := threading.Thread(target=draw)).start()
    try:
        yield waiting
    finally:
        done.set()
        asked.set()
        thread.join()


@pytest.mark.parametrize("cause", NOISES)
def test_a_layer_that_draws_without_a_key_is_refused(cause):
    with beside_a_thread_that_draws(), pytest.raises(ValueError, match=rf"{cause}.*scope\.key\(\)"):
        fit_line(**followed_by(NOISES[cause]))


def noisy_loss(outputs, targets):
    return SQUARED(NOISE(outputs), targets)


def noisy_step(carry, batch, key):
    return carry, {"loss": NOISE(batch).sum()}


def one_step(model):
    start = pn.init_train_state(model, SGD, X, seed=0)
    return pn.train_step(model, SQUARED, SGD, start, (X, Y))


@pytest.mark.parametrize(
    ("what", "call"),
    [
        ("loss", lambda: fit_line(loss=noisy_loss)),
        ("augment", lambda: fit_line(augment=lambda key, x: NOISE(x))),
        ("model", lambda: fit_line(**followed_by(jax.jit(NOISE)))),
        ("model", lambda: fit_line(**followed_by(pn.Remat(NOISE)))),
        ("model", lambda: jax.eval_shape(lambda: one_step(NOISE))),
        ("model", lambda: pn.predict(NOISE, {}, X)),
        ("model", lambda: pn.predict(jax.jit(NOISE), {}, X)),
        ("mine", lambda: pn.evaluate(LINE, PARAMS, (X, Y), metrics={"mine": noisy_loss})),
        ("step", lambda: pn.train_loop(noisy_step, 0.0, X, batch_size=4, steps=1)),
    ],
)
def test_so_is_any_other_traced_function(what, call):
    with pytest.raises(ValueError, match=rf"{what}.* draws from NumPy's.*scope\.key\(\)"):
        call()


def test_the_checks_trace_a_loss_at_most_four_times_for_each_set():
    traces = []

    def loss(outputs, targets):
        traces.append(outputs.shape)
        return SQUARED(outputs, targets)

    fit_line(loss=loss, validation=(X, Y))
    assert len(traces) <= 8


def test_another_thread_may_draw():
    with beside_a_thread_that_draws() as waiting:
        assert weight(fit_line(**followed_by(waiting))) == pytest.approx(0.8)


def test_a_source_may_draw_and_the_generators_go_on_from_its_draws_alone():
    class Source:
        def __len__(self):
            return 4

        def __getitem__(self, number):
            draws.append((np.random.rand(), random.random()))
            return X[number], Y[number]

    draws, numpys, pythons = [], np.random.RandomState(), random.Random()
    numpys.set_state(np.random.get_state())
    pythons.setstate(random.getstate())
    assert weight(fit_line(data=Source(), validation=Source())) == pytest.approx(0.8)
    Source()[0]
    assert draws == [(numpys.rand(), pythons.random()) for _ in draws]


def test_a_constant_from_a_seed_of_its_own_is_no_noise():
    def shifted(x):
        return x + 0 * np.random.default_rng(0).normal(size=x.shape)

    assert weight(fit_line(**followed_by(shifted))) == pytest.approx(0.8)
