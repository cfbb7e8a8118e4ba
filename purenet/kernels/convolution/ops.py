"""The convolution ops.

The number <conv(x, kernel), y> is linear in each of its three arrays. `Conv`, `InputGradient` and
`KernelGradient` each take two of them and return the third, so each is a transpose of the others.
That stays true with a pool's winners (its argmax indices) as a last, constant operand, which gives
the fused op gradients that start from the pooled one. A dropped value has no winner, so of dropout
they need only the scale. `Affine` and `WeightGradients` are the same pair with a bias as well.
"""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.core import widened
from purenet.kernels import _op, pooling
from purenet.kernels._op import Arrays, Form, Function, Op, Shaped, Tangents, Target
from purenet.kernels._primitive import run
from purenet.kernels._window import times
from purenet.kernels.convolution import reference
from purenet.kernels.convolution.plan import Plan
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.pooling.reference import select

X, KERNEL, Y = range(3)


@dataclasses.dataclass(frozen=True)
class Convolution(Op):
    """What the ops share. `given` says which of x, kernel and y the first two operands are."""

    geometry: Geometry
    given: ClassVar[tuple[int, int]] = (X, KERNEL)
    channel_source = (1, -1)

    @property
    def named_by(self) -> slice:
        return slice(3)

    @property
    def pool_cells(self) -> int:
        return self.geometry.pool.cells if self.geometry.pool else 1

    def cpu(self, *arrays: jax.Array) -> Arrays:
        """The form in XLA's ops for a CPU. Like `native`, it may return a wider dtype."""
        return self.reference(*arrays)

    def native(self, *arrays: jax.Array) -> Arrays:
        raise NotImplementedError

    def gpu(self, plan: Plan, *arrays: jax.Array) -> Arrays:
        raise NotImplementedError

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        if target.name == "cpu":
            native, cpu = partial(_narrowed, self.native), partial(_narrowed, self.cpu)
            return _op.generated(target, arrays, native, otherwise=cpu)
        if refusal := _op.pallas_refusal(self, target, arrays):
            return [Form("pallas", self.reference, refusal=refusal)]
        plan = self._plan(target, arrays)
        if refusal := plan.refusal():
            return [Form("pallas", self.reference, refusal=refusal)]
        kernels = {each.tile: partial(self.gpu, each) for each in plan.kernels()}
        return _op.pallas(kernels, plan.objection())

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return *(role != KERNEL for role in self.given), *(True for _ in arrays[2:])

    def _scaled(self, y: jax.Array) -> jax.Array:
        return self.geometry.drop.scaled(y) if self.geometry.drop else y

    def _plan(self, target: Target, arrays: tuple[Shaped, ...]) -> Plan:
        assert target.card is not None
        shapes = {role: array.shape for role, array in zip(self.given, arrays, strict=False)}
        return Plan(
            target.card,
            self.geometry,
            arrays[0].dtype,
            batch=shapes[X if X in shapes else Y][0],
            ins=shapes[X][-1] if X in shapes else shapes[KERNEL][-2] * self.geometry.groups,
            outs=shapes[Y if Y in shapes else KERNEL][-1],
            makes_x=X not in shapes,
            makes_kernel=KERNEL not in shapes,
            with_winners=isinstance(self, ConvReluPool) and self.with_winners,
        )


class Bilinear(Convolution):
    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        return run(self, *primals), [self.tangent(primals, tangents)]

    def tangent(self, primals: Arrays, tangents: Tangents) -> jax.Array | None:
        first, second, *winners = primals
        by_first = None if tangents[0] is None else run(self, tangents[0], second, *winners)[0]
        by_second = None if tangents[1] is None else run(self, first, tangents[1], *winners)[0]
        return _total(by_first, by_second)

    def transpose(self, cotangents: Arrays, operands: Sequence[Any]) -> Tangents:
        linear = 0 if operands[0] is None else 1
        [result_role] = {X, KERNEL, Y} - set(self.given)
        known = {self.given[1 - linear]: operands[1 - linear], result_role: cotangents[0]}
        other = (InputGradient, KernelGradient, Conv)[self.given[linear]](self.geometry)
        [cotangent] = run(other, *(known[role] for role in other.given), *operands[2:])
        return [cotangent if n == linear else None for n in range(len(operands))]


class Conv(Bilinear):
    """x, kernel -> y; with winners, only the cells of y that they name."""

    def __str__(self) -> str:
        return f"{'conv_relu_pool tangent' if self.geometry.pool else 'conv'} ({self.geometry})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return self._finished(reference.forward(self.geometry, *arrays[:2]), arrays)

    def cpu(self, *arrays: jax.Array) -> Arrays:
        return self.reference(*map(widened, arrays))

    def native(self, *arrays: jax.Array) -> Arrays:
        return self._finished(_module("native").forward(self.geometry, *arrays[:2]), arrays)

    def gpu(self, plan: Plan, *arrays: jax.Array) -> Arrays:
        [y] = _module(plan.family).convolve(plan, arrays[:1], arrays[1])
        return self._finished(y, arrays, on_gpu=True)

    def _finished(self, y: jax.Array, arrays: Arrays, on_gpu: bool = False) -> Arrays:
        """Takes the winners' cells of the plain convolution y, and applies any bias and scale."""
        if pool := self.geometry.pool:
            op, winners = pooling.Select(pool), arrays[2]
            y = op.gpu(op.tiles[0], y, winners)[0] if on_gpu else select(pool, y, winners)
        if isinstance(self, Affine):
            y += _where_won(*arrays[2:]).astype(y.dtype)
        return (self._scaled(y),)


class Affine(Conv):
    """x, kernel, winners, bias -> y. It is linear in the kernel and the bias together."""

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return True, False, True, False

    def tangent(self, primals: Arrays, tangents: Tangents) -> jax.Array | None:
        (x, kernel, winners, _), (by_x, by_kernel, _, by_bias) = primals, tangents
        if by_kernel is not None and by_bias is not None:
            [by_weights] = run(self, x, by_kernel, winners, by_bias)
            return _total(Conv(self.geometry).tangent(primals[:3], (by_x, None)), by_weights)
        if by_bias is not None:
            by_bias = self._scaled(_where_won(winners, by_bias).astype(x.dtype))
        return _total(Conv(self.geometry).tangent((x, kernel, winners), tangents), by_bias)

    def transpose(self, cotangents: Arrays, operands: Sequence[Any]) -> Tangents:
        x, kernel, winners, bias = operands
        to_kernel, to_bias = run(WeightGradients(self.geometry), x, cotangents[0], winners)
        return None, to_kernel if kernel is None else None, None, to_bias if bias is None else None


class Gradient(Bilinear):
    function: ClassVar[str]  # Its name in `native/`, and the stem of its two in `reference.py`.

    def reference(self, *arrays: jax.Array) -> Arrays:
        """It scales last, so that a check's sums stay exact."""
        return (self._scaled(getattr(reference, self.function)(self.geometry, *arrays)),)

    def cpu(self, *arrays: jax.Array) -> Arrays:
        return self._scaled_first(getattr(reference, f"{self.function}_on_cpu"), arrays)

    def native(self, *arrays: jax.Array) -> Arrays:
        return self._scaled_first(getattr(_module("native"), self.function), arrays)

    def _scaled_first(self, form: Callable[..., jax.Array], arrays: Arrays) -> Arrays:
        """In this order, the gradient has the bits of a Dropout that is not fused."""
        return (form(self.geometry, arrays[0], self._scaled(arrays[1]), *arrays[2:]),)


class InputGradient(Gradient):
    """kernel, y's gradient[, winners] -> x's gradient. It is also the transposed convolution."""

    given = (KERNEL, Y)
    channel_source = (0, -2)
    function = "input_gradient"

    def __str__(self) -> str:
        fused = "_relu_pool" if self.geometry.pool else ""
        sizes = times(self.geometry.window.input)
        return f"conv{fused} input gradient ({self.geometry}; to {sizes})"

    def gpu(self, plan: Plan, *arrays: jax.Array) -> Arrays:
        return _module(plan.family).convolve(plan, arrays[1:], arrays[0])


class KernelGradient(Gradient):
    """x, y's gradient[, winners] -> the kernel's gradient."""

    given = (X, Y)
    sums_batch = True
    function = "kernel_gradient"

    def __str__(self) -> str:
        return f"conv{'_relu_pool' if self.geometry.pool else ''} kernel gradient ({self.geometry})"

    def gpu(self, plan: Plan, *arrays: jax.Array) -> Arrays:
        sums = _module(plan.family).weight_gradients(plan, arrays[0], arrays[1:])
        kernel, *bias = map(self._scaled, sums)
        return kernel.astype(plan.dtype), *(bias if isinstance(self, WeightGradients) else ())


class WeightGradients(KernelGradient):
    """x, y's gradient, winners -> the kernel's gradient, and the bias's in float32 or wider."""

    def reference(self, *arrays: jax.Array) -> Arrays:
        return *super().reference(*arrays), self._scaled(reference.bias_gradient(*arrays[1:]))

    def cpu(self, *arrays: jax.Array) -> Arrays:
        return *super().cpu(*arrays), reference.bias_gradient(self._scaled(arrays[1]), arrays[2])

    def native(self, *arrays: jax.Array) -> Arrays:
        of_bias = _module("native").bias_gradient(self._scaled(arrays[1]), arrays[2])
        return *super().native(*arrays), of_bias

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        by_x = KernelGradient(self.geometry).tangent(primals, (tangents[0], None))
        if tangents[1] is None:
            return run(self, *primals), (by_x, None)
        of_kernel, of_bias = run(self, primals[0], tangents[1], primals[2])
        return run(self, *primals), (_total(by_x, of_kernel), of_bias)

    def transpose(self, cotangents: Arrays, operands: Sequence[Any]) -> Tangents:
        x, _, winners = operands
        return None, *run(Affine(self.geometry), x, cotangents[0], winners, cotangents[1]), None


@dataclasses.dataclass(frozen=True)
class ConvReluPool(Convolution):
    """x, kernel, bias[, dropout's draws] -> y, and for derivatives the winners."""

    with_winners: bool = False

    def __str__(self) -> str:
        return f"conv_relu_pool{' with winners' if self.with_winners else ''} ({self.geometry})"

    def reference(self, *arrays: jax.Array) -> Arrays:
        assert self.geometry.pool is not None
        # Rounding before a pool would make ties, and send gradients to the wrong cells.
        factors = map(widened, arrays[:2]) if self.pool_cells > 1 else arrays[:2]
        y = reference.forward(self.geometry, *factors)
        pool = pooling.MaxPool(self.geometry.pool, self.with_winners)
        return self._rectified(arrays, *pool.reference(y))

    def native(self, *arrays: jax.Array) -> Arrays:
        x, kernel, bias, *draws = arrays
        native = _module("native")
        if not native.fuses(self.geometry, x, kernel):
            y = native.forward(self.geometry, x, kernel)
            cells = [jnp.zeros(y.shape, jnp.int8)] if self.with_winners else []
            return self._rectified(arrays, y, *cells)
        operands = self.geometry, x, kernel, bias.astype(jnp.float32)
        if x.dtype == jnp.float32:
            return native.rectified_pool(*operands, *draws, with_winners=self.with_winners)
        # Dropout scales a value that has been rounded, as it does where it is not fused.
        y, *winners = native.rectified_pool(*operands, with_winners=self.with_winners)
        return self._dropped(arrays, y.astype(x.dtype), *winners)

    def gpu(self, plan: Plan, *arrays: jax.Array) -> Arrays:
        return _module(plan.family).convolve(plan, arrays[:1], *arrays[1:])

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return (True, False, False, True)[: len(arrays)]

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        y, winners = run(ConvReluPool(self.geometry, with_winners=True), *primals)
        operands = *primals[:2], winners, primals[2]
        tangent = Affine(self.geometry).tangent(operands, (*tangents[:2], None, tangents[2]))
        return ((y, winners), (tangent, None)) if self.with_winners else ((y,), (tangent,))

    def _rectified(self, arrays: Arrays, best: jax.Array, *cells: jax.Array) -> Arrays:
        """Bias and ReLU commute with the maximum, so they run after it, on fewer values.

        A window that ReLU turns off loses its winner, and so passes no gradient.
        """
        y = best + jnp.broadcast_to(arrays[2], best.shape)
        rectified = jnp.maximum(y, 0).astype(arrays[0].dtype)
        return self._dropped(arrays, rectified, *(jnp.where(y > 0, c, -1) for c in cells))

    def _dropped(self, arrays: Arrays, y: jax.Array, *winners: jax.Array) -> Arrays:
        if not (drop := self.geometry.drop):
            return y, *winners
        dropped = jnp.where(drop.mask(arrays[3], y.shape), drop.scaled(y), 0)
        # Behind the barrier, the winners follow from y, and the mask is computed only once.
        y = jax.lax.optimization_barrier(dropped)
        return y, *(jnp.where(y > 0, winner, -1) for winner in winners)


def _module(name: str) -> Any:
    """The kernels' files load llvmlite or Pallas, so they are imported on first use."""
    return importlib.import_module(f"purenet.kernels.convolution.{name}")


def _narrowed(function: Function, *arrays: jax.Array) -> Arrays:
    """Rounds the first result to the operands' dtype. A bias's gradient stays wide."""
    result, *rest = function(*arrays)
    return result.astype(arrays[0].dtype), *rest


def _total(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    """The sum of two tangents, where None stands for zeros."""
    if first is None:
        return second
    return first if second is None else first + second


def _where_won(winners: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(winners >= 0, jax.lax.broadcast_to_rank(values, winners.ndim), 0)
