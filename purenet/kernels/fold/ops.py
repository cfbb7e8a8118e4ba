"""The fold and its derivatives. Each is one elementwise function, on every path.

The gradient of all inputs takes one pass forward for the prefixes and one back, with no division.
Operands have one rank and broadcast; every result has the full shape.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from purenet.core import wide
from purenet.kernels._op import (
    Arrays,
    Form,
    Op,
    Shaped,
    Tangents,
    Target,
    dtype_refusal,
    generated,
    pallas,
    pallas_refusal,
    plain_jvp,
    replaced,
)
from purenet.kernels._primitive import run
from purenet.kernels.fold.steps import Step

PIECE = 16  # The most inputs of one op: a kernel holds them all in registers.
RECOMPUTED = 4  # The most steps of a fold that a CPU may compute again for each gradient.
# The elements in a tile, by the most operands. A kernel holds all of those in registers at once.
TILES = {6: (1024, 512, 2048), PIECE + 1: (512, 256), 2 * PIECE: (256,)}


@dataclasses.dataclass(frozen=True)
class Elementwise(Op):
    """`dtype` names the type of the fold's result; the operands may have others."""

    step: Step
    dtype: str
    elementwise = True

    def compute(self, *values: jax.Array) -> Sequence[jax.Array]:
        """The results, from values of one shape and a wide type."""
        raise NotImplementedError

    def reference(self, *arrays: jax.Array) -> Arrays:
        values = jnp.broadcast_arrays(*(array.astype(wide(self.dtype)) for array in arrays))
        results = zip(self.compute(*values), self._result_dtypes(arrays), strict=True)
        return tuple(result.astype(dtype) for result, dtype in results)

    def gpu(self, tile: int, *arrays: jax.Array) -> Arrays:
        from purenet.kernels.fold import gpu

        results = jax.eval_shape(self.reference, *arrays)
        return gpu.elementwise(type(self).__name__.lower(), tile, self.compute, arrays, results)

    def cpu(self, *arrays: jax.Array) -> Arrays:
        return self.reference(*arrays)

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        if target.name == "cpu":
            return generated(target, arrays, None, otherwise=self.cpu)
        refusal = pallas_refusal(self, target, arrays) or self.step.refusal
        if refusal := refusal or dtype_refusal(arrays[-1].dtype):
            return [Form("pallas", self.reference, refusal=refusal)]
        tiles = next(tiles for most, tiles in TILES.items() if len(arrays) <= most)
        objection = "XLA fuses a fold into the ops around it, and is faster even without them"
        return pallas({tile: functools.partial(self.gpu, tile) for tile in tiles}, objection)

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return tuple(array.shape[:1] not in ((), (1,)) for array in arrays)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        """Second and higher derivatives are JAX's own, of the reference."""
        return plain_jvp(self.reference, primals, tangents)

    def _inputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """The operands that are the fold's own inputs, and not tangents or a gradient."""
        return arrays

    def _result_dtypes(self, arrays: Arrays) -> list[Any]:
        return [self.dtype]

    def _fold(self, values: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(self.step.function, values)


class Fold(Elementwise):
    """The inputs -> their left fold."""

    def __str__(self) -> str:
        return f"combine ({self.step.name}; to {self.dtype})"

    def compute(self, *values: jax.Array) -> Sequence[jax.Array]:
        return [self._fold(values)]

    def cpu(self, *arrays: jax.Array) -> Arrays:
        results = self.reference(*arrays)
        # Else XLA computes each later piece's gradient from the very first input again.
        return lax.optimization_barrier(results) if len(arrays) == PIECE else results

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        live = tuple(n for n, tangent in enumerate(tangents) if tangent is not None)
        moving = [tangent for tangent in tangents if tangent is not None]
        return run(self, *primals), run(Tangent(self.step, self.dtype, live), *primals, *moving)

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        live = tuple(n for n, operand in enumerate(operands) if operand is None)
        linear = {"add": True, "sub": True, "mul": len(live) == 1, "div": live == (0,)}
        if not linear.get(self.step.name):
            return super().transpose(cotangents, operands)
        zero = jnp.zeros((1,) * cotangents[0].ndim, self.dtype)
        inputs = [zero if operand is None else operand for operand in operands]
        gradients = run(Gradient(self.step, self.dtype, live), *inputs, *cotangents)
        return replaced([None] * len(operands), live, gradients)


@dataclasses.dataclass(frozen=True)
class Derivative(Elementwise):
    """A derivative by the inputs whose numbers are `live`."""

    live: tuple[int, ...]

    def _by_live(self, inputs: Sequence[jax.Array]) -> tuple[Any, list[jax.Array]]:
        def fold(*values: jax.Array) -> jax.Array:
            return self._fold(replaced(inputs, self.live, values))

        return fold, [inputs[n] for n in self.live]


class Tangent(Derivative):
    """The inputs, the live ones' tangents -> the result's tangent."""

    def __str__(self) -> str:
        return f"combine tangent ({self.step.name}; by inputs {','.join(map(str, self.live))})"

    def compute(self, *values: jax.Array) -> Sequence[jax.Array]:
        inputs = self._inputs(values)
        return [jax.jvp(*self._by_live(inputs), list(values[len(inputs) :]))[1]]

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        inputs = self._inputs(operands)
        gradients = run(Gradient(self.step, self.dtype, self.live), *inputs, *cotangents)
        wanted = zip(operands[len(inputs) :], gradients, strict=True)
        return [*[None] * len(inputs), *(g if known is None else None for known, g in wanted)]

    def _inputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return arrays[: -len(self.live)]


class Gradient(Derivative):
    """The inputs, the result's gradient -> the live inputs' gradients."""

    def __str__(self) -> str:
        return f"combine gradient ({self.step.name}; by inputs {','.join(map(str, self.live))})"

    def compute(self, *values: jax.Array) -> Sequence[jax.Array]:
        fold, live = self._by_live(values[:-1])
        return jax.vjp(fold, *live)[1](values[-1])

    def cpu(self, *arrays: jax.Array) -> Arrays:
        """XLA gives each gradient a loop of its own, which would compute all the prefixes again.

        Barriers make it store every few of them, and of the products on the way back.
        """
        if self.step.name in ("add", "sub"):
            return self.reference(*arrays)
        steps = itertools.count(1)

        def stored_now_and_then(a: jax.Array, b: jax.Array) -> jax.Array:
            stored = next(steps) % RECOMPUTED == 0
            return self.step.function(lax.optimization_barrier(a) if stored else a, b)

        step = dataclasses.replace(self.step, function=stored_now_and_then)
        return dataclasses.replace(self, step=step).reference(*arrays)

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        inputs = self._inputs(operands)
        return [
            *[None] * len(inputs),
            *run(Tangent(self.step, self.dtype, self.live), *inputs, *cotangents),
        ]

    def _inputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return arrays[:-1]

    def _result_dtypes(self, arrays: Arrays) -> list[Any]:
        return [arrays[n].dtype for n in self.live]
