"""Programs leave no sum's order to the processor, and name what they cannot vouch for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purenet as pn
from purenet.core import portable_jit, unportable_ops


def arrays(*shapes):
    return [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


def left_open(jitted, operands):
    return unportable_ops(jitted.lower(*operands).compile().as_text())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.sum(), [(4095,)]),
        (lambda x: x.cumsum(0), [(100, 50)]),
        (lambda x: x.mean((0, 2)), [(8, 3, 100)]),
        (lambda x: (x.T * x.T).mean(), [(500, 10)]),
        (lambda a, b: a @ b, [(70,), (70,)]),
        (lambda a, b: a @ b, [(3, 5, 6), (3, 6, 7)]),
    ],
)
def test_small_sums_and_products_get_a_fixed_order_and_keep_their_values(function, shapes):
    operands = arrays(*shapes)
    assert left_open(jax.jit(function), operands)
    assert left_open(portable_jit(function), operands) == []
    expected = function(*map(np.float64, operands))
    np.testing.assert_allclose(portable_jit(function)(*operands), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x @ x).sum(), []),
        (jnp.linalg.cholesky, ["cholesky"]),
        (lambda x: jnp.fft.fft(x).real, ["fft"]),
        (lambda x: x.astype(jnp.bfloat16), ["bfloat16"]),
    ],
)
def test_an_op_outside_the_promise_is_named(function, names):
    assert left_open(portable_jit(function), arrays((64, 64))) == names


def test_a_model_still_initializes_inside_the_callers_jit():
    model, key, x = pn.Dense(2), jax.random.key(0), np.ones((1, 3), np.float32)
    inside = jax.jit(lambda: model.init(key, x)[0])()
    np.testing.assert_allclose(inside["kernel"], model.init(key, x)[0]["kernel"], rtol=1e-6)
