"""Small inputs on which other libraries have gone wrong, on every path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from purenet import kernels
from tests.kernels.cases import PATHS

NAN, INF = np.nan, np.inf


@pytest.fixture(params=PATHS, autouse=True)
def _path(request):
    with kernels.implementation(request.param):
        yield


def picture(values):
    return np.asarray(values, "float32")[None, ..., None]


@functools.cache
def program_of(function, **options):
    function = functools.partial(function, **options)

    @jax.jit
    def program(x):
        y, pull_back = jax.vjp(function, x)
        forward = jax.jacfwd(lambda x: function(x).sum())(x)
        return function(x), y, *pull_back(jnp.ones_like(y)), forward

    return program


def results(function, x, **options):
    """The result, and the gradient of its sum in reverse and in forward mode."""
    program = program_of(function, **options)
    y, beside_gradient, *gradients = map(np.ravel, jax.device_get(program(x)))
    assert_array_equal(beside_gradient, y)
    return y, gradients


def fold(xs, op):
    return kernels.combine(op, *xs)


@pytest.mark.parametrize(
    ("x", "options", "y", "gradient"),
    [
        ([[3, 7], [7, 7]], {}, [7], [0, 1, 0, 0]),
        ([[0, 0], [0, 0]], {}, [0], [1, 0, 0, 0]),
        ([[1, NAN], [5, 2]], {}, [NAN], [0, 1, 0, 0]),
        ([[1, 9], [NAN, NAN]], {}, [NAN], [0, 0, 1, 0]),
        ([1, 9, 4, 6, 2], {"strides": 1}, [9, 9, 6, 6], [0, 2, 0, 2, 0]),
        ([-4, -2, -6], {"padding": "SAME"}, [-2, -6], [0, 1, 1]),
        ([-INF, -INF, 1], {"padding": ((1, 0),)}, [-INF, 1], [1, 0, 1]),
    ],
)
def test_max_pool_gives_the_gradient_to_the_first_real_winner(x, options, y, gradient):
    found, gradients = results(kernels.max_pool, picture(x), window=(2,) * np.ndim(x), **options)
    assert_array_equal(found, y)
    assert_array_equal(gradients, [gradient] * 2)


def test_the_fused_op_passes_nan_on_and_breaks_ties_as_the_pool_does():
    def fused(x):
        return kernels.conv_relu_pool(x, jnp.ones((1, 1, 1, 1)), None, (2, 2))

    x = picture([[3, 7, 1, NAN, -1, 0], [7, 7, 5, 2, -2, -3]])
    assert_array_equal(jax.jit(fused)(x), picture([[7, NAN, 0]]))
    gradient = jax.jit(jax.grad(lambda x: fused(x).sum()))(x)
    assert_array_equal(np.ravel(gradient), [0, 1] + [0] * 10)


def test_avg_pool_leaves_padding_out():
    y, gradients = results(kernels.avg_pool, picture([2, 4, 9]), window=(2,), padding="SAME")
    assert_array_equal(y, [3, 9])
    assert_array_equal(gradients, [[0.5, 0.5, 1]] * 2)


@pytest.mark.parametrize(
    ("taps", "stride", "y"), [([1, 10, 100], 2, [321, 43]), ([1, 10], 1, [21, 32, 43, 4])]
)
def test_same_padding_puts_the_odd_cell_at_the_end(taps, stride, y):
    x, kernel = picture([[1, 2, 3, 4]]), np.asarray(taps, "float32").reshape(1, -1, 1, 1)
    assert_array_equal(kernels.conv(x, kernel, strides=stride).ravel(), y)
    if kernels.current_implementation() != "pallas":
        assert_array_equal(kernels.conv(x[:, 0], kernel[0], strides=stride).ravel(), y)


@pytest.mark.parametrize(
    ("op", "xs", "y", "gradient"),
    [
        ("mul", [2, 3, 5, 7], 210, [105, 70, 42, 30]),
        ("mul", [3, 0, 5], 0, [0, 15, 0]),
        ("mul", [0, 0, 5], 0, [0, 0, 0]),
        ("sub", [5, 2, 1], 2, [1, -1, -1]),
        ("div", [0, 3], 0, [1 / 3, 0]),
        ("div", [1e-25, 1e-25], 1, [1e25, -1e25]),
        ("max", [2, 2, 2], 2, [1, 0, 0]),
        ("min", [3, 2, 2], 2, [0, 1, 0]),
        ("max", [1, NAN, 5], NAN, [0, 1, 0]),
        ("min", [1, NAN, 0], NAN, [0, 1, 0]),
    ],
)
def test_a_fold_and_its_gradient(op, xs, y, gradient):
    found, gradients = results(fold, np.float32(xs), op=op)
    assert_allclose(found, y, rtol=1e-6)
    assert_allclose(gradients, [gradient] * 2, rtol=1e-6)


def test_a_product_with_two_zeros_has_a_second_derivative():
    hessian = jax.jit(jax.hessian(lambda xs: kernels.combine("mul", *xs)))(np.float32([0, 0, 5]))
    assert_array_equal(hessian, [[0, 5, 0], [5, 0, 0], [0, 0, 0]])


def test_one_array_can_be_several_inputs():
    def twice_over_once(a):
        return kernels.combine("div", kernels.combine("add", a, a), a)

    y, gradients = results(twice_over_once, np.arange(1, 9, dtype="float32"))
    assert_allclose(y, np.full(8, 2), rtol=1e-6)
    assert_allclose(gradients, np.zeros((2, 8)), atol=1e-6)


def test_a_broadcast_input_sums_its_gradient_and_an_unused_one_gets_zeros():
    def first(x, unused):
        return kernels.combine("mul", x, x.sum(-1, keepdims=True))[0, 0]

    used, unused = jax.jit(jax.grad(first, (0, 1)))(np.float32([[1, 2, 3]]), np.ones(2))
    assert_array_equal(used, [[7, 1, 1]])
    assert_array_equal(unused, [0, 0])
