"""LSTM and GRU."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.core import Initializer, check_count, lecun_normal, orthogonal, wide_type
from purenet.layers._checks import float_input
from purenet.layers._layer import Layer, Scope
from purenet.layers._padding import named_inputs, padded_sequences
from purenet.layers._recurrence import (
    GRU_CELL,
    LSTM_CELL,
    Carry,
    Cell,
    Gates,
    Weights,
    product_of_all_steps,
    recur,
)
from purenet.layers._simple import biased


class _Recurrent(Layer):
    features: int
    _: dataclasses.KW_ONLY
    reverse: bool = False
    bidirectional: bool = False
    return_carry: bool = False
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    recurrent_kernel_init: Initializer = dataclasses.field(default=orthogonal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    takes_lengths = True
    _gates: ClassVar[int]
    _carried: ClassVar[tuple[str, ...]]
    _cell: ClassVar[Cell]

    def __post_init__(self) -> None:
        kind = type(self).__name__
        check_count(f"{kind}'s features", self.features)
        if self.reverse and self.bidirectional:
            raise ValueError(f"a bidirectional {kind} reads both ways already; leave reverse out")

    def forward(self, scope: Scope, x: Any) -> Any:
        run = self._both_ways if self.bidirectional else self._one_way
        carry, outputs = run(scope, named_inputs(x, "carry"))
        return (carry, outputs) if self.return_carry else outputs

    def _both_ways(self, scope: Scope, inputs: dict[str, Any]) -> tuple[Any, jax.Array]:
        carries = (None, None) if inputs["carry"] is None else inputs["carry"]
        if not isinstance(carries, tuple | list) or len(carries) != 2:
            raise TypeError("a bidirectional layer's carry is a pair: (forward's, backward's)")
        ahead = dataclasses.replace(self, bidirectional=False, return_carry=True, name=None)
        halves = {"forward": ahead, "backward": dataclasses.replace(ahead, reverse=True)}
        results = [
            scope.run(name, half, inputs | {"carry": carry})
            for (name, half), carry in zip(halves.items(), carries, strict=True)
        ]
        carries, outputs = zip(*results, strict=True)
        return carries, jnp.concatenate(outputs, -1)

    def _one_way(self, scope: Scope, inputs: dict[str, Any]) -> tuple[Any, jax.Array]:
        x, real = padded_sequences(inputs["x"], inputs["lengths"])
        kernel = self._fused(scope, "kernel", x.shape[-1:], self.kernel_init)
        recurrent = self._fused(
            scope, "recurrent_kernel", (self.features,), self.recurrent_kernel_init
        )
        bias = self._fused(scope, "bias", (), self.bias_init)
        weights = Weights(
            kernel.astype(x.dtype), recurrent.astype(x.dtype), bias.astype(wide_type(x))
        )
        carry = self._first_carry(inputs["carry"], x)
        x, real = x.swapaxes(0, 1), None if real is None else real.T[..., None]  # Time first.
        weights, extras = self._arranged(scope, weights, x)
        carry, outputs = recur(self._cell, self.reverse, weights, carry, x, extras, real)
        outputs = outputs if real is None else jnp.where(real, outputs, 0)
        last = carry if len(carry) > 1 else carry[0]  # A GRU's is one array, not a tuple.
        return last, outputs.astype(x.dtype).swapaxes(0, 1)

    def _fused(self, scope: Scope, name: str, rows: Sequence[int], init: Initializer) -> jax.Array:
        """The gates' parameters side by side. Each is drawn apart, at its own shape, as in Flax."""

        def draw(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
            def gate(number: jax.Array) -> jax.Array:
                return init(jax.random.fold_in(key, number), (*rows, self.features), dtype)

            return jnp.concatenate(list(jax.vmap(gate)(jnp.arange(self._gates))), -1)

        return scope.param(name, (*rows, self._gates * self.features), draw)

    def _first_carry(self, given: Any, x: jax.Array) -> Carry:
        shape, dtype = (x.shape[0], self.features), wide_type(x)
        if given is None:
            # Derived from x, so that it is sharded as x is.
            zeros = jnp.zeros_like(x[:, 0, :1], dtype) + jnp.zeros((1, self.features), dtype)
            return (zeros,) * len(self._carried)
        parts = given if isinstance(given, tuple | list) else (given,)
        if [getattr(part, "shape", None) for part in parts] != [shape] * len(self._carried):
            raise ValueError(
                f"the carry must be {' and '.join(self._carried)} of shape {shape}, got "
                f"{jax.tree.map(jnp.shape, given)}; return_carry=True gives one that fits"
            )
        return tuple(float_input(part).astype(dtype) for part in parts)

    def _arranged(self, scope: Scope, weights: Weights, x: jax.Array) -> tuple[Weights, Gates]:
        """The weights of the gates' sums, and what else the cell needs at each step."""
        return weights, []


class LSTM(_Recurrent):
    """Long short-term memory. It returns every step's output; the carry is `(c, h)`, as in Flax.

    x: (batch, time, inputs) -> (batch, time, features), or `(carry, outputs)` with `return_carry`.
    The input is x, `(x, lengths)`, or a dict with "x" and any of "lengths" and "carry". Steps past
    a length are never read, leave the carry alone and give zeros. The first carry is zeros by
    default. Each of its parts is (batch, features), in float32 or wider; PyTorch's is `(h, c)`.

    kernel: (inputs, 4 * features). recurrent_kernel: (features, 4 * features).
    bias: (4 * features,), the sum of PyTorch's two. The gates lie side by side in the order input,
    forget, cell, output.

        pn.Sequential([pn.LSTM(128), lambda outputs: outputs[:, -1], pn.Dense(10)])

    Args:
        features: the size of the carry and of each output.
        reverse: it starts at each sequence's last real step. Outputs stay in the inputs' order.
        bidirectional: it runs the children `forward` and `backward`, concatenates their outputs
            and pairs their carries.
        return_carry: it returns `(carry, outputs)`, with the carry after each sequence's end.
        kernel_init: by default LeCun normal. Like the next two, it is called for each gate.
        recurrent_kernel_init: by default orthogonal.
        bias_init: by default zeros.
    """

    _gates = 4
    _carried = ("c", "h")
    _cell = LSTM_CELL


class GRU(_Recurrent):
    """Gated recurrent unit, with the reset applied after the product, as in Flax and PyTorch.

    Inputs, outputs and options are those of `LSTM`. The carry is one array, `h`.

    kernel: (inputs, 3 * features). recurrent_kernel: (features, 3 * features).
    bias: (3 * features,). The gates are in the order reset, update, candidate.
    recurrent_bias: (features,), the candidate's second bias, which the reset gate scales.
    """

    _gates = 3
    _carried = ("h",)
    _cell = GRU_CELL

    def _arranged(self, scope: Scope, weights: Weights, x: jax.Array) -> tuple[Weights, Gates]:
        # The input's share of the candidate stays out of the sums, where the reset would scale it.
        kernel, own_kernel = jnp.split(weights.kernel, [2 * self.features], -1)
        bias, own_bias = jnp.split(weights.bias, [2 * self.features])
        recurrent_bias = scope.param("recurrent_bias", (self.features,), self.bias_init)
        weights = weights._replace(
            kernel=jnp.concatenate([kernel, jnp.zeros_like(own_kernel)], -1),
            bias=jnp.concatenate([bias, recurrent_bias.astype(bias.dtype)]),
        )
        return weights, [biased(product_of_all_steps(x, own_kernel), own_bias)]
