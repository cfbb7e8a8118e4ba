"""The loop under the recurrent layers, with a derivative of its own.

JAX's derivative of a scan adds a small product to the kernel's gradient at every step, and keeps
every intermediate value of the cell. Here the kernel's tangent enters before the loop, so its
gradient is one large product after the loop, and only the gates' sums and the carries are kept.
The rule is a `custom_jvp` that JAX transposes, so forward mode and higher orders work too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purenet.kernels._op import wide

Carry = tuple[jax.Array, ...]
"""What one step hands to the next, each (batch, features). The last is the step's output."""

Cell = Callable[[Carry, jax.Array, Any], Carry]
"""`cell(carry, sums, extra) -> carry`: the elementwise part of a step."""


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, multiplied in the kernel's type and summed in float32 or wider."""
    return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=wide(kernel.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def recur(
    cell: Cell,
    reverse: bool,
    kernel: jax.Array,
    carry: Carry,
    offsets: jax.Array,
    extras: Any,
    real: jax.Array | None,
) -> tuple[Carry, jax.Array]:
    """Runs `carry = cell(carry, offsets[t] + carry[-1] @ kernel, extras[t])` for every t.

    offsets: (time, batch, gates * features). real: (time, batch, 1), false at the steps that
    leave the carry alone. Returns the last carry and the outputs, (time, batch, features).
    """
    return _scan(cell, reverse, kernel, carry, offsets, extras, real)[0]


def _scan(
    cell: Cell, reverse: bool, kernel: jax.Array, carry: Carry, *sequences: Any
) -> tuple[tuple[Carry, jax.Array], tuple[Carry, jax.Array]]:
    """The results of `recur`, and the carry and sums that each step's cell was given."""

    def step(carry: Carry, now: Any) -> tuple[Carry, Any]:
        offset, extra, real = now
        sums = offset + product(carry[-1], kernel)
        new = _advance(cell, real, carry, sums, extra)
        return new, (new[-1], (carry, sums))

    last, (outputs, given) = jax.lax.scan(step, carry, sequences, reverse=reverse)
    return (last, outputs), given


def _advance(cell: Cell, real: Any, carry: Carry, sums: jax.Array, extra: Any) -> Carry:
    new = cell(carry, sums, extra)
    return new if real is None else jax.tree.map(functools.partial(jnp.where, real), new, carry)


@recur.defjvp
def _recur_jvp(cell: Cell, reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    kernel, _, _, extras, real = primals
    kernel_dot, carry_dot, offsets_dot, extras_dot, _ = tangents
    results, (carries, sums) = _scan(cell, reverse, *primals)

    # Without the checkpoint, JAX would work out the cell's slopes beforehand and store them all.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry_dot: Carry, now: Any) -> tuple[Carry, jax.Array]:
        real, given, offset_dot, extra_dot = now
        dots = carry_dot, offset_dot + product(carry_dot[-1], kernel), extra_dot
        _, new_dot = jax.jvp(functools.partial(_advance, cell, real), given, dots)
        return new_dot, new_dot[-1]

    offsets_dot += product(carries[-1], kernel_dot)
    sequences = real, (carries, sums, extras), offsets_dot, extras_dot
    return results, jax.lax.scan(step, carry_dot, sequences, reverse=reverse)
