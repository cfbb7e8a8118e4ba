"""Plain JAX functions of the layers, for which a CPU has kernels of the value and the gradient.

A layer asks a `Routine` whether it `applies`, and else traces its plain code. So on a GPU, on a
mesh, for small arrays and for whatever reads the program, there is no op in it. Forward mode and
higher derivatives are JAX's own, of the plain function.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp

from purenet.core import unsharded
from purenet.kernels import _settings
from purenet.kernels._op import (
    Arrays,
    Form,
    Op,
    Shaped,
    Tangents,
    Target,
    generated,
    of_some,
    result_types,
)
from purenet.kernels._primitive import Linear, run
from purenet.kernels._settings import default_device

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class Kernels(Protocol):
    """They may return float32 where the plain function has a narrower dtype."""

    def forward(self, operands: Arrays, keeps: bool) -> Arrays:
        """The results, and if it `keeps` then what `backward` needs."""

    def backward(self, known: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Tangents:
        """The operands' cotangents. `known` is the operands, and what `forward` kept."""


@dataclasses.dataclass(frozen=True)
class Routine:
    """A function of arrays. Its fields are its settings, and `name` stands in `explain`."""

    name: ClassVar[str]

    @property
    def results(self) -> int:
        """How many arrays `plain` returns."""
        return 1

    def plain(self, *operands: Any) -> Arrays:
        raise NotImplementedError

    def keeping(self, *operands: Any) -> Arrays:
        """The results, and what else the kernel of the gradient reads."""
        return self.plain(*operands)

    def kernels(self) -> Kernels:
        """It imports them, and with them llvmlite."""
        raise NotImplementedError

    def is_large(self, *operands: Any) -> bool:
        """Whether the kernels save more time than it takes to compile them."""
        raise NotImplementedError

    def applies(self, *operands: Any) -> bool:
        return is_on_a_cpu() and all(map(_suits, operands)) and self.is_large(*operands)

    def __call__(self, *operands: jax.Array) -> Arrays:
        return run(_Value(self), *operands)


def is_on_a_cpu() -> bool:
    """Whether what is being traced may take generated kernels."""
    settings = _settings.current()
    return (
        settings.implementation == "auto"
        and settings.emulated is None
        and default_device().platform == "cpu"
    )


def _suits(operand: Any) -> bool:
    """On a mesh, XLA splits the plain code well, whatever is sharded."""
    if not isinstance(operand, jax.Array) or operand.dtype not in _DTYPES:
        return False
    mesh = jax.typeof(operand).sharding.mesh
    is_whole = _settings.current().batch_axes is None if mesh.empty else mesh.are_all_axes_manual
    return is_whole and all(isinstance(size, int) and size > 0 for size in operand.shape)


@dataclasses.dataclass(frozen=True)
class _RoutineOp(Op):
    routine: Routine

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return (False,) * len(arrays)

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        def kernel(*arrays: jax.Array) -> Arrays:
            try:
                found = self.native(*arrays)
            except NotImplementedError as error:
                warnings.warn(
                    f"jax {jax.__version__} traces {self} to an op that purenet's CPU kernels lack "
                    f"({error}), so it runs on XLA's ops, which are slower; upgrade purenet",
                    stacklevel=2,
                )
                return self.reference(*arrays)
            pairs = zip(found, result_types(self, unsharded(arrays)), strict=False)
            return tuple(result.astype(kind.dtype) for result, kind in pairs)

        return generated(target, arrays, kernel)

    def native(self, *arrays: jax.Array) -> Arrays:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _Value(_RoutineOp):
    keeps: bool = False

    def __str__(self) -> str:
        return self.routine.name

    def reference(self, *arrays: jax.Array) -> Arrays:
        return (self.routine.keeping if self.keeps else self.routine.plain)(*arrays)

    def native(self, *arrays: jax.Array) -> Arrays:
        return self.routine.kernels().forward(arrays, self.keeps)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        results = run(_Value(self.routine, keeps=True), *primals)
        wanted = tuple(tangent is not None for tangent in tangents)
        kept = results[self.routine.results :]
        op = _Tangent(self.routine, wanted, len(primals) + len(kept))
        found = run(op, *primals, *kept, *(t for t in tangents if t is not None))
        if self.keeps:
            return results, [*found, *[None] * len(kept)]
        return results[: len(found)], found


@dataclasses.dataclass(frozen=True)
class _Derivative(_RoutineOp, Linear):
    """It takes so many `known` arrays, and then those in which it is linear.

    The reference reads only the routine's operands among them, and computes the rest anew.
    """

    wanted: tuple[bool, ...]
    known: int

    @property
    def named_by(self) -> slice:
        return slice(len(self.wanted))

    @property
    def linear(self) -> slice:
        return slice(self.known, None)


class _Tangent(_Derivative):
    def __str__(self) -> str:
        return f"{self.routine.name} tangent"

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        return []

    def reference(self, *arrays: jax.Array) -> Arrays:
        function, primals = of_some(self.routine.plain, arrays[self.named_by], self.wanted)
        return jax.jvp(function, primals, list(arrays[self.linear]))[1]


class _Gradient(_Derivative, transposes=_Tangent):
    def __str__(self) -> str:
        return f"{self.routine.name} gradient"

    def reference(self, *arrays: jax.Array) -> Arrays:
        function, primals = of_some(self.routine.plain, arrays[self.named_by], self.wanted)
        return jax.vjp(function, *primals)[1](arrays[self.linear])

    def native(self, *arrays: jax.Array) -> Arrays:
        known, cotangents = arrays[: self.known], arrays[self.linear]
        found: Any = self.routine.kernels().backward(known, cotangents, self.wanted)
        return tuple(found[n] for n, is_wanted in enumerate(self.wanted) if is_wanted)
