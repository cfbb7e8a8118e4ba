"""LSTM and GRU, on one loop that has a derivative of its own.

JAX's derivative of a scan adds a small product to each weight's gradient at every step, and keeps
every intermediate value of the cell. Here the weights' tangents enter before the loop, so their
gradients are one large product after it, and a cell keeps only its gates. The rule is a
`custom_jvp` that JAX transposes, so forward mode and higher orders work too.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from purenet.core import Initializer, check_count, lecun_normal, orthogonal, wide, wide_type
from purenet.kernels.routine import Kernels, Routine
from purenet.layers._inputs import float_input, named_inputs, padded_sequences
from purenet.layers._layer import Layer, Scope
from purenet.layers._simple import biased

Carry = tuple[jax.Array, ...]
"""What one step hands to the next, each (batch, features). The last is the step's output."""
Gates = Sequence[jax.Array]


class _Operands(NamedTuple):
    """A step's sums are `x @ kernel + carry[-1] @ recurrent_kernel + bias`."""

    kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array
    carry: Carry
    x: jax.Array  # (time, batch, inputs), in the kernels' type.
    extras: Gates  # Further inputs of the cell, time first.
    real: jax.Array | None  # (time, batch, 1), and false at the steps that leave the carry alone.


@dataclasses.dataclass(frozen=True)
class _Loop(Routine):
    """Weights, x, `real` as floats, carry and extras -> the last carry and the outputs."""

    step: Callable[..., tuple[Carry, Gates]]
    """The cell: `(carry, each gate's sums, *extras) -> (new carry, what the tangent needs)`."""
    tangent: Callable[..., Carry]
    """From what `step` kept and the tangents of its arguments, the new carry's tangent."""
    carried: int
    reverse: bool

    name = "recurrence"

    @property
    def results(self) -> int:
        return self.carried + 1

    def plain(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.tree.leaves(_recur(self, self._operands(*arrays))))

    def keeping(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.tree.leaves(_scan(self, self._operands(*arrays))))

    def is_large(self, x: jax.Array, *weights: jax.Array) -> bool:
        return len(x) >= 4 and x.shape[0] * x.shape[1] * weights[1].size >= 2**20

    def kernels(self) -> Kernels:
        from purenet.kernels.native.recurrence import Recurrence

        return Recurrence(self.step, self.tangent, self.carried, self.reverse)

    def _operands(self, *arrays: jax.Array) -> _Operands:
        kernel, recurrent_kernel, bias, x, real, *rest = arrays
        carry, extras = tuple(rest[: self.carried]), rest[self.carried :]
        return _Operands(kernel, recurrent_kernel, bias, carry, x, extras, real > 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recur(loop: _Loop, operands: _Operands) -> tuple[Carry, jax.Array]:
    """The last carry, and every step's output: (time, batch, features)."""
    return _scan(loop, operands)[0]


def _scan(loop: _Loop, operands: _Operands) -> tuple[Any, Any]:
    """The results of `_recur`; and for each step, the output before it and what its cell kept."""
    kernel, recurrent_kernel, bias, carry, x, extras, real = operands
    # Wide inputs are projected beforehand, in one product. For narrow ones, storing and reading
    # that projection costs more than it saves, so they join the recurrent product.
    joined = len(kernel) <= len(recurrent_kernel)
    matrix = jnp.concatenate([kernel, recurrent_kernel]) if joined else recurrent_kernel

    def step(carry: Carry, now: Any) -> tuple[Carry, Any]:
        given, extra, real = now
        before = carry[-1].astype(matrix.dtype)
        if joined:
            sums = _product(jnp.concatenate([given, before], -1), matrix)
        else:
            sums = given + _product(before, matrix)
        new, kept = loop.step(carry, _gates(sums + bias[None], carry), *extra)
        new = _where(real, new, carry)
        return new, (new[-1], (before, kept))

    sequences = x if joined else _product(x, kernel), extras, real
    last, (outputs, residuals) = jax.lax.scan(step, carry, sequences, reverse=loop.reverse)
    return (last, outputs), residuals


@_recur.defjvp
def _recur_jvp(loop: _Loop, primals: Any, tangents: Any) -> tuple[Any, Any]:
    [given], [dot] = primals, tangents
    results, (before, kept) = _scan(loop, given)
    rows = jnp.concatenate([given.x, before, jnp.ones_like(before[..., :1])], -1)
    bias_dot = dot.bias[None].astype(given.x.dtype)
    matrix_dot = jnp.concatenate([dot.kernel, dot.recurrent_kernel, bias_dot])
    sums_dot = _product_of_all_steps(rows, matrix_dot) + _product(dot.x, given.kernel)
    turned = given.recurrent_kernel.T  # As the backward loop reads it fastest.

    # Without the checkpoint, JAX would work out the cell's slopes beforehand and store them all.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry_dot: Carry, now: Any) -> tuple[Carry, jax.Array]:
        kept, sums_dot, extra_dot, real = now
        sums_dot += _product(carry_dot[-1], turned, axis=1)
        new_dot = loop.tangent(kept, carry_dot, _gates(sums_dot, carry_dot), *extra_dot)
        new_dot = _where(real, new_dot, carry_dot)
        return new_dot, new_dot[-1]

    sequences = kept, sums_dot, dot.extras, given.real
    return results, jax.lax.scan(step, dot.carry, sequences, reverse=loop.reverse)


def _product_of_all_steps(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows @ matrix` with time and batch joined, since XLA would else transpose the cotangent."""
    # On a mesh the batch goes first, to stay split between the devices. That costs a copy.
    mesh = jax.typeof(rows).sharding.mesh
    order = (0, 1, 2) if mesh.empty or mesh.are_all_axes_manual else (1, 0, 2)
    rows = rows.transpose(order)
    flat = _product(jax.lax.collapse(rows, 0, 2), matrix)
    return flat.reshape(*rows.shape[:2], matrix.shape[1]).transpose(order)


def _product(x: jax.Array, matrix: jax.Array, axis: int = 0) -> jax.Array:
    """x times the matrix's `axis`: multiplied in the matrix's type, and summed in the wide one."""
    axes, dtype = (((x.ndim - 1,), (axis,)), ((), ())), matrix.dtype
    return jax.lax.dot_general(x.astype(dtype), matrix, axes, preferred_element_type=wide(dtype))


def _gates(sums: jax.Array, carry: Carry) -> Gates:
    return jnp.split(sums, sums.shape[-1] // carry[-1].shape[-1], -1)


def _where(real: jax.Array | None, new: Carry, old: Carry) -> Carry:
    return new if real is None else jax.tree.map(functools.partial(jnp.where, real), new, old)


# Gates are named for what they do: an LSTM's input, forget and output gates are `write`, `keep` and
# `show`, and a GRU's update gate is `keep`. `x_dot` is the tangent of `x`.


def _lstm_step(carry: Carry, sums: Gates) -> tuple[Carry, Gates]:
    write, keep, candidate, show = sums
    write, keep, show = map(jax.nn.sigmoid, (write, keep, show))
    candidate = jnp.tanh(candidate)
    c = keep * carry[0] + write * candidate
    return (c, show * jnp.tanh(c)), (write, keep, candidate, show, carry[0])


def _lstm_tangent(kept: Gates, carry_dot: Carry, sums_dot: Gates) -> Carry:
    write, keep, candidate, show, old = kept
    write_dot, keep_dot, candidate_dot, show_dot = sums_dot
    squashed = jnp.tanh(keep * old + write * candidate)
    c_dot = (
        keep * carry_dot[0]
        + old * _sigmoid_slope(keep) * keep_dot
        + candidate * _sigmoid_slope(write) * write_dot
        + write * _tanh_slope(candidate) * candidate_dot
    )
    return c_dot, squashed * _sigmoid_slope(show) * show_dot + show * _tanh_slope(squashed) * c_dot


def _gru_step(carry: Carry, sums: Gates, projected: jax.Array) -> tuple[Carry, Gates]:
    """`projected` is the input's share of the candidate, which the reset gate does not scale."""
    reset, keep, recalled = sums
    reset, keep = jax.nn.sigmoid(reset), jax.nn.sigmoid(keep)
    candidate = jnp.tanh(projected + reset * recalled)
    h = (1 - keep) * candidate + keep * carry[0]
    return (h,), (reset, keep, recalled, candidate, carry[0])


def _gru_tangent(kept: Gates, carry_dot: Carry, sums_dot: Gates, projected_dot: jax.Array) -> Carry:
    reset, keep, recalled, candidate, old = kept
    reset_dot, keep_dot, recalled_dot = sums_dot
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
    _cell: ClassVar[
        tuple[Callable[..., Any], Callable[..., Any]]
    ]  # `_Loop`'s `step` and `tangent`.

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
        back = dataclasses.replace(ahead, reverse=True)
        carry, outputs = scope.run("forward", ahead, inputs | {"carry": carries[0]})
        back_carry, back_outputs = scope.run("backward", back, inputs | {"carry": carries[1]})
        return (carry, back_carry), jnp.concatenate([outputs, back_outputs], -1)

    def _one_way(self, scope: Scope, inputs: dict[str, Any]) -> tuple[Any, jax.Array]:
        x, real = padded_sequences(inputs["x"], inputs["lengths"])
        kernel = self._fused(scope, "kernel", self.kernel_init, x.shape[-1])
        square = self._fused(scope, "recurrent_kernel", self.recurrent_kernel_init, self.features)
        bias = self._fused(scope, "bias", self.bias_init)
        weights = kernel.astype(x.dtype), square.astype(x.dtype), bias.astype(wide_type(x))
        carry = self._first_carry(inputs["carry"], x)
        x = x.swapaxes(0, 1)  # Time first.
        real = None if real is None else real.T[..., None]
        given = self._arranged(scope, _Operands(*weights, carry, x, [], real))
        loop = _Loop(*self._cell, len(carry), self.reverse)
        if loop.applies(x, *given[:3]):
            flags = jnp.ones((*x.shape[:2], 1), bool) if real is None else real
            results = loop(*given[:3], x, flags.astype(jnp.float32), *carry, *given.extras)
            carry, outputs = tuple(results[:-1]), results[-1]
        else:
            carry, outputs = _recur(loop, given)
        outputs = outputs if real is None else jnp.where(real, outputs, 0)
        last = carry if len(carry) > 1 else carry[0]  # A GRU's is one array, not a tuple.
        return last, outputs.astype(x.dtype).swapaxes(0, 1)

    def _fused(self, scope: Scope, name: str, init: Initializer, *rows: int) -> jax.Array:
        """The gates' parameters side by side. Each is drawn apart, at its own shape, as in Flax."""

        def draw(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
            def gate(number: jax.Array) -> jax.Array:
                return init(jax.random.fold_in(key, number), (*rows, self.features), dtype)

            return jnp.concatenate(list(jax.vmap(gate)(jnp.arange(self._gates))), -1)

        return scope.param(name, (*rows, self._gates * self.features), draw)

    def _first_carry(self, given: Any, x: jax.Array) -> Carry:
        shape, dtype = (x.shape[0], self.features), wide_type(x)
        if given is None:  # Derived from x, so that it is sharded as x is.
            zeros = jnp.zeros_like(x[:, 0, :1], dtype) + jnp.zeros((1, self.features), dtype)
            return (zeros,) * len(self._carried)
        parts = given if isinstance(given, tuple | list) else (given,)
        if [getattr(part, "shape", None) for part in parts] != [shape] * len(self._carried):
            raise ValueError(
                f"the carry must be {' and '.join(self._carried)} of shape {shape}, got "
                f"{jax.tree.map(jnp.shape, given)}; return_carry=True gives one that fits"
            )
        return tuple(float_input(part).astype(dtype) for part in parts)

    def _arranged(self, scope: Scope, given: _Operands) -> _Operands:
        """The operands as the cell needs them."""
        return given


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
    _cell = (_lstm_step, _lstm_tangent)


class GRU(_Recurrent):
    """Gated recurrent unit, with the reset applied after the product, as in Flax and PyTorch.

    Inputs, outputs and options are those of `LSTM`. The carry is one array, `h`.

    kernel: (inputs, 3 * features). recurrent_kernel: (features, 3 * features).
    bias: (3 * features,). The gates are in the order reset, update, candidate.
    recurrent_bias: (features,), the candidate's second bias, which the reset gate scales.
    """

    _gates = 3
    _carried = ("h",)
    _cell = (_gru_step, _gru_tangent)

    def _arranged(self, scope: Scope, given: _Operands) -> _Operands:
        # The input's share of the candidate stays out of the sums, where the reset would scale it.
        kernel, own_kernel = jnp.split(given.kernel, [2 * self.features], -1)
        bias, own_bias = jnp.split(given.bias, [2 * self.features])
        recurrent_bias = scope.param("recurrent_bias", (self.features,), self.bias_init)
        return given._replace(
            kernel=jnp.concatenate([kernel, jnp.zeros_like(own_kernel)], -1),
            bias=jnp.concatenate([bias, recurrent_bias.astype(bias.dtype)]),
            extras=[biased(_product_of_all_steps(given.x, own_kernel), own_bias)],
        )
