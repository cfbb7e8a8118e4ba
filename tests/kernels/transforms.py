"""JAX's transforms and their combinations, each as `transform(function, *arrays)`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from tests.kernels.cases import value_and_gradient, weights


def _loss(function):
    def loss(*arrays):
        y = function(*arrays)
        return (y * y * weights(y)).sum(dtype=jnp.promote_types(y.dtype, "float32"))

    return loss


def _gradient(function):
    return lambda *arrays: jax.grad(_loss(function), range(len(arrays)))(*arrays)


def _tangent(function):
    return lambda *arrays: jax.jvp(function, arrays, tuple(a * 0 + weights(a) for a in arrays))[1]


def _twice(array):
    return jnp.stack([array, array * 2])


def eager_gradient(function, *arrays):
    return _gradient(function)(*arrays)


def gradient_of_jit(function, *arrays):
    return _gradient(jax.jit(function))(*arrays)


def gradient_by_the_last(function, *arrays):
    return jax.jit(jax.grad(_loss(function), len(arrays) - 1))(*arrays)


def tangent(function, *arrays):
    return jax.jit(_tangent(function))(*arrays)


def tangent_of_gradient(function, *arrays):
    return jax.jit(_tangent(_gradient(function)))(*arrays)


def gradient_of_tangent(function, *arrays):
    return jax.jit(_gradient(_tangent(function)))(*arrays)


def gradient_of_gradient(function, *arrays):
    return jax.jit(_gradient(lambda *arrays: _gradient(function)(*arrays)[0]))(*arrays)


def transpose_of_gradient(function, *arrays):
    def transposed(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return jax.linear_transpose(pull_back, y)(tuple(map(weights, arrays)))

    return jax.jit(transposed)(*arrays)


def gradients_by_example(function, first, *rest):
    return jax.jit(jax.vmap(_gradient(function), (0, *[None] * len(rest))))(_twice(first), *rest)


def gradient_of_nested_vmap(function, first, *rest):
    inner = jax.vmap(function, (None, *[-1] * len(rest)), axis_size=2)
    outer = jax.vmap(inner, (-1, *[None] * len(rest)))
    stacked = [jnp.moveaxis(_twice(array), 0, -1) for array in rest]
    return value_and_gradient(outer, jnp.moveaxis(_twice(first), 0, -1), *stacked)


def gradient_of_scan_with_remat(function, first, *rest):
    def scanned(firsts, *rest):
        return lax.map(lambda first: jax.checkpoint(function)(first, *rest), firsts)

    return value_and_gradient(scanned, _twice(first), *rest)


TRANSFORMS = [
    value_and_gradient,
    eager_gradient,
    gradient_of_jit,
    gradient_by_the_last,
    tangent,
    tangent_of_gradient,
    gradient_of_tangent,
    gradient_of_gradient,
    transpose_of_gradient,
    gradients_by_example,
    gradient_of_nested_vmap,
    gradient_of_scan_with_remat,
]
EAGER = [eager_gradient, gradient_of_jit]


@functools.cache
def together(*transforms):
    """One program for several transforms, which compiles much sooner than one for each."""

    def results(function, *arrays):
        return jax.jit(lambda *a: {t.__name__: t(function, *a) for t in transforms})(*arrays)

    return results
