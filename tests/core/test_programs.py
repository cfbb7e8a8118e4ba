"""Compiled programs are found by what they compute."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.line import LINE, PARAMS, X, Y, fit_line, followed_by, weight
from tests.train.problems import counting_compilations, stripes

FACTOR = 1


def scaled_loss(outputs, targets):
    return FACTOR * pn.losses.squared_error(outputs, targets)


JITTED_LOSS = jax.jit(scaled_loss)


def scaled(x):
    return FACTOR * x


def scaled_body(_, x):
    return scaled(x)


class Remat(pn.Layer):
    cell: pn.Layer

    def forward(self, scope, x):
        return jax.checkpoint(self.cell)({}, x)


class Scaled(pn.Layer):
    def forward(self, scope, x):
        return x * scope.param("scale", (), lambda key, shape, dtype: jnp.full(shape, FACTOR))


@jax.custom_vjp
def scaled_backward(x):
    return x


scaled_backward.defvjp(lambda x: (x, None), lambda _, gradient: (FACTOR * gradient,))


@pytest.mark.parametrize(
    "value",
    [
        lambda: fit_line(loss=scaled_loss).history[0]["loss"],
        lambda: fit_line(metrics={"m": scaled_loss}).history[0]["m"],
        lambda: (
            fit_line(loss=scaled_loss, validation=(X, Y + 1.8), optimizer=optax.sgd(0)).history[0][
                "validation_loss"
            ]
            / 0.64
        ),
        lambda: fit_line(augment=lambda key, x: scaled(x)).history[0]["loss"] ** 0.5,
        lambda: (1 - weight(fit_line(**followed_by(scaled_backward)))) / 0.2,
        lambda: fit_line(loss=JITTED_LOSS).history[0]["loss"],
        lambda: pn.predict(lambda x: jax.checkpoint(scaled)(x), {}, X)[0, 0],
        lambda: pn.predict(lambda x: jax.lax.fori_loop(0, 1, scaled_body, x), {}, X)[0, 0],
        lambda: fit_line(**followed_by(Remat(pn.Sequential([scaled])))).history[0]["loss"] ** 0.5,
        lambda: pn.predict(scaled, {}, X)[0, 0],
        lambda: pn.activations(pn.Sequential([scaled]), {}, X)["scaled_0"].item(0),
        lambda: Scaled().init(jax.random.key(0), X)[0]["scale"],
    ],
)
def test_a_changed_global_is_seen(value, monkeypatch):
    for factor in (1, 3, 1):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert value() == pytest.approx(factor, rel=1e-5)


def test_a_changed_attribute_and_an_array_changed_in_place_are_seen():
    class Loss:
        factor, table = 1, np.ones(500, np.float32)

        def __call__(self, outputs, targets):
            return self.factor * outputs * jnp.asarray(self.table).max()

    def value():
        return pn.evaluate(LINE, PARAMS, (X, Y), metrics={"loss": loss})["loss"]

    loss = Loss()
    assert value() == 1
    loss.table[250] = 5
    assert value() == 5
    loss.table = np.ones(500, np.float32)
    assert value() == 1
    loss.factor = 3
    assert value() == 3


def test_another_callback_is_another_program():
    def model(factor):
        return lambda x: jax.pure_callback(lambda a: np.asarray(a) * factor, x, x)

    assert [pn.predict(model(factor), {}, X)[0, 0] for factor in (2, 3)] == [2, 3]


@pytest.mark.slow
def test_equal_but_new_functions_compile_nothing_and_another_rate_does():
    def fit(rate):
        model = pn.Sequential([pn.Flatten(), pn.Dense(2), lambda x: x * 2])
        data = stripes(8)
        loss = pn.losses.CrossEntropy(class_weights=np.array([1, 2]))
        with counting_compilations() as names:
            result = pn.fit(
                model, loss, optax.adam(rate), data, batch_size=8, epochs=1, validation=data
            )
            pn.predict(model, result.params, data[0], state=result.state)
        return names

    fit(0.0123)
    assert fit(0.0123) == []
    assert len(fit(0.0124)) == 1


@pytest.mark.slow
def test_old_programs_are_freed(monkeypatch):
    def live_after(factors):
        for factor in factors:
            fit_line(optax.sgd(1 / factor))
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr("purenet.core._programs._MOST_PROGRAMS", 2)
    monkeypatch.setattr("purenet.core._programs._shared", {})
    assert live_after(range(100, 103)) == live_after(range(103, 107))


@pytest.mark.slow
def test_init_compiles_nothing_more_for_more_layers_of_a_kind():
    def weights(count):
        return pn.Sequential([pn.Dense(3)] * count).init(jax.random.key(0), np.ones((1, 3)))[0]

    few = weights(20)
    with counting_compilations() as compiled:
        many = weights(30)
    assert not compiled
    for other in (few, weights(2)):  # So short a model is one program.
        np.testing.assert_array_equal(many["dense_1"]["kernel"], other["dense_1"]["kernel"])
    assert len({np.asarray(layer["kernel"]).tobytes() for layer in many.values()}) == 30


def test_an_initializer_may_use_earlier_weights_and_draw_keys():
    class Normed(pn.Layer):
        def forward(self, scope, x):
            direction = scope.param("direction", (4,), jax.nn.initializers.normal(1.0))
            norm = jnp.linalg.norm(direction)
            scope.param("noise", (), lambda *_: jax.random.uniform(scope.key(), minval=1, maxval=2))
            scope.param("fixed", (), lambda *_: 3.0)
            return x * scope.param("length", (), lambda *_: norm)

    params = pn.Sequential([Normed()] * 20).init(jax.random.key(0), X)[0]["normed_19"]
    assert params["length"] == pytest.approx(np.linalg.norm(params["direction"]))
    assert 1 <= params["noise"] < 2
    assert (params["fixed"], jax.typeof(params["fixed"]).weak_type) == (3, False)


def test_init_works_under_the_callers_transforms():
    keys = jax.random.split(jax.random.key(0), 2)
    mapped = jax.vmap(lambda key: LINE.init(key, X)[0]["kernel"])(keys)
    assert mapped[1] == pytest.approx(LINE.init(keys[1], X)[0]["kernel"])

    def kernel(value):
        layer = pn.Dense(1, kernel_init=lambda key, shape, dtype: jnp.full(shape, value))
        return layer.init(keys[0], X)[0]["kernel"].sum()

    assert jax.grad(kernel)(2.0) == 1
