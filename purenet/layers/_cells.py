"""The elementwise parts of an LSTM's and a GRU's step, each with its tangent.

Gates are named for what they do: an LSTM's input, forget and output gates are `write`, `keep` and
`show`, and a GRU's update gate is `keep`. `x_dot` is the tangent of `x`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from purenet.layers._recurrence import Carry, Cell


def _lstm_step(carry: Carry, sums: jax.Array, extra: None) -> tuple[Carry, Any]:
    write, keep, candidate, show = jnp.split(sums, 4, -1)
    write, keep, show = map(jax.nn.sigmoid, (write, keep, show))
    candidate = jnp.tanh(candidate)
    c = keep * carry[0] + write * candidate
    return (c, show * jnp.tanh(c)), (write, keep, candidate, show, carry[0])


def _lstm_tangent(kept: Any, carry_dot: Carry, sums_dot: jax.Array, extra_dot: None) -> Carry:
    write, keep, candidate, show, old = kept
    write_dot, keep_dot, candidate_dot, show_dot = jnp.split(sums_dot, 4, -1)
    squashed = jnp.tanh(keep * old + write * candidate)
    c_dot = (
        keep * carry_dot[0]
        + old * _sigmoid_slope(keep) * keep_dot
        + candidate * _sigmoid_slope(write) * write_dot
        + write * _tanh_slope(candidate) * candidate_dot
    )
    return c_dot, squashed * _sigmoid_slope(show) * show_dot + show * _tanh_slope(squashed) * c_dot


def _gru_step(carry: Carry, sums: jax.Array, projected: jax.Array) -> tuple[Carry, Any]:
    """`projected` is the input's share of the candidate, which the reset gate does not scale."""
    reset, keep, recalled = jnp.split(sums, 3, -1)
    reset, keep = jax.nn.sigmoid(reset), jax.nn.sigmoid(keep)
    candidate = jnp.tanh(projected + reset * recalled)
    h = (1 - keep) * candidate + keep * carry[0]
    return (h,), (reset, keep, recalled, candidate, carry[0])


def _gru_tangent(kept: Any, carry_dot: Carry, sums_dot: jax.Array, projected_dot: Any) -> Carry:
    reset, keep, recalled, candidate, old = kept
    reset_dot, keep_dot, recalled_dot = jnp.split(sums_dot, 3, -1)
    inner_dot = projected_dot + recalled * _sigmoid_slope(reset) * reset_dot + reset * recalled_dot
    return (
        keep * carry_dot[0]
        + (old - candidate) * _sigmoid_slope(keep) * keep_dot
        + (1 - keep) * _tanh_slope(candidate) * inner_dot,
    )


def _sigmoid_slope(value: jax.Array) -> jax.Array:
    return value * (1 - value)


def _tanh_slope(value: jax.Array) -> jax.Array:
    return (1 - value) * (1 + value)


LSTM_CELL = Cell(_lstm_step, _lstm_tangent)
GRU_CELL = Cell(_gru_step, _gru_tangent)
