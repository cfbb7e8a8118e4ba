import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import SGD, output_as_loss

LINE = pn.Dense(1, use_bias=False)


def one_step(loss, optimizer, batch, params=None, **options):
    train_state = pn.init_train_state(LINE, optimizer, batch[0], seed=0, params=params)
    step = jax.jit(functools.partial(pn.train_step, LINE, loss, optimizer, **options))
    with jax.default_matmul_precision("highest"):
        return train_state, *step(train_state, batch)


def test_a_step_of_gradient_descent_equals_numpys():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(5, 3)), random.normal(size=(5, 1))
    metrics = {"output": output_as_loss}
    before, after, values = one_step(pn.losses.squared_error, SGD, (x, y), metrics=metrics)
    kernel = np.asarray(before.params["kernel"], np.float64)
    error = x @ kernel - y
    np.testing.assert_allclose(after.params["kernel"], kernel - 0.2 * x.T @ error / 5, rtol=1e-5)
    expected = {"loss": (error**2).mean(), "output": (x @ kernel).mean()}
    assert jax.tree.map(float, values) == pytest.approx(expected, rel=1e-5)
    assert (before.step, after.step) == (0, 1)


def test_rmsprop_with_epsilon_outside_the_root_gives_pytorchs_step():
    optimizer = optax.rmsprop(0.01, decay=0.99, eps=1e-8, eps_in_sqrt=False)
    params = {"kernel": np.ones((2, 1), np.float32)}
    _, after, _ = one_step(output_as_loss, optimizer, (np.float32([[2, 1e-4]]), None), params)
    np.testing.assert_allclose(after.params["kernel"].ravel(), [0.9, 0.9000999], rtol=1e-6)
    assert jax.tree.structure(after.opt_state) == jax.tree.structure(optimizer.init(params))


def test_a_line_search_gets_the_loss_and_its_function():
    optimizer = optax.chain(
        optax.sgd(8), optax.scale_by_backtracking_linesearch(9, decrease_factor=0.25)
    )
    batch, params = (np.float32([[1]]), np.float32([[1]])), {"kernel": np.float32([[0]])}
    _, after, _ = one_step(pn.losses.squared_error, optimizer, batch, params)
    assert after.params["kernel"] == 1  # Steps of 16 and 4 overshoot.


def test_a_seed_gives_the_weights_of_init_with_its_key():
    x, seed = np.ones((1, 3), np.float32), 2**32 - 1
    expected, _ = LINE.init(jax.random.key(seed), x)
    params = pn.init_train_state(LINE, SGD, x, seed=seed).params
    np.testing.assert_array_equal(params["kernel"], expected["kernel"])


def test_dropout_masks_at_two_steps_agree_on_half():
    model, x = pn.Dropout(0.5), np.ones((1, 10_000), np.float32)
    first = pn.init_train_state(model, SGD, x, seed=0)

    def mask(train_state):
        seen = []
        spy = {"spy": lambda outputs, _: seen.append(outputs) or outputs}
        pn.train_step(model, output_as_loss, SGD, train_state, (x, None), metrics=spy)
        return seen[0]

    second = dataclasses.replace(first, step=first.step + 1)
    assert (mask(first) == mask(second)).mean() == pytest.approx(0.5, abs=0.02)
    assert (mask(first) == mask(first)).all()


@pytest.mark.parametrize(
    ("loss", "got"),
    [
        (lambda y, _: y.mean(), "a scalar"),
        (lambda y, _: y.T, "shape"),
        (lambda y, _: (y,), "tuple"),
    ],
)
def test_a_loss_without_a_value_for_each_example_is_refused(loss, got):
    with pytest.raises(ValueError, match=f"loss must return a value for each example.* got {got}"):
        one_step(loss, SGD, (np.ones((4, 3), np.float32), None))
