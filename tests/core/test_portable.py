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
        (lambda x: (x * 1j) @ (x + 1j), ["dot_general"]),
        (lambda x: (x[0, :9] * 1j).sum(), ["reduce_sum"]),
        (lambda x: x.astype(jnp.bfloat16), ["bfloat16"]),
    ],
)
def test_an_op_outside_the_promise_is_named(function, names):
    assert left_open(portable_jit(function), arrays((64, 64))) == names


def test_a_model_still_initializes_inside_the_callers_jit():
    model, key, x = pn.Dense(2), jax.random.key(0), np.ones((1, 3), np.float32)
    inside = jax.jit(lambda: model.init(key, x)[0])()
    np.testing.assert_allclose(inside["kernel"], model.init(key, x)[0]["kernel"], rtol=1e-6)


def test_a_reduction_whose_step_only_begins_with_an_addition_is_no_sum():
    def compounded(rates):
        return jax.lax.reduce(rates, 0.0, lambda a, b: a + b + a * b, (0, 1))

    rates = np.full((64, 64), 1e-3, np.float32)
    np.testing.assert_allclose(portable_jit(compounded)(rates), 1.001**4096 - 1, rtol=1e-4)


def test_a_reduction_that_drops_its_addition_is_no_sum():
    last = portable_jit(lambda x: jax.lax.reduce(x, 1.0, lambda a, b: (a + b, b)[1], (0, 1)))
    assert last(np.ones((64, 64), np.float32)) == 1


def test_rewritten_sums_agree_with_numpy_at_the_edges():
    def sums(np, empty, long, spoiled, small):
        return [
            *(empty.sum(0), empty.sum(1), empty @ empty.T, empty.T @ empty),
            *(long.sum((0, 2)), long.sum((0, 1)), np.vdot(long, long)),
            *(spoiled.sum((2, 0)), spoiled.T.sum(0), spoiled[0].cumsum(0)),
            np.einsum("abcd,dcae->aeb", small, small.reshape(3, 2, 2, 3)),
        ]

    operands = [np.rint(x) for x in arrays((0, 3), (1, 5000, 1), (17, 17, 17), (2, 3, 2, 3))]
    operands[2][0, :2, 0] = np.nan, np.inf
    found = portable_jit(lambda *operands: sums(jnp, *operands))(*operands)
    jax.tree.map(np.testing.assert_array_equal, found, sums(np, *operands))


def test_a_product_that_rounds_its_operands_keeps_a_float32_result():
    x = np.float32([[1, 2**-10], [1, 1]])
    square = portable_jit(lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"))
    np.testing.assert_array_equal(square(x), x @ x)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
@pytest.mark.parametrize("name", ["predict", "evaluate", "generate"])
def test_what_gives_numpy_values_says_so_under_a_transform(name, transform):
    model, x = pn.Dense(1), np.ones((1, 1), np.int32)
    calls = {
        "predict": lambda params: pn.predict(model, params, x),
        "evaluate": lambda params: pn.evaluate(model, params, (x, x), metrics={"a": jnp.add}),
        "generate": lambda params: pn.generate(model, params, x, 1),
    }
    with pytest.raises(TypeError, match=f"{name} gives NumPy values.*under jit, grad or vmap"):
        transform(calls[name])({"kernel": np.ones((1, 1), np.float32)})
