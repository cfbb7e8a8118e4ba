"""What an op is: a reference that defines it, faster forms of it, and its derivatives.

Start here. A public function, such as `conv`, builds an `Op` and calls `_primitive.run`. When JAX
lowers that call, `_primitive.choose` takes the first of the op's `forms` that fits, or else the
reference.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from purenet.kernels import native
from purenet.kernels._settings import HOPPER, Card, Settings, card_of, default_device

Arrays = tuple[jax.Array, ...]
Function = Callable[..., Arrays]
Tangents = Sequence[jax.Array | None]  # None stands for zeros, or for an integer's tangent.
Shaped = Any  # Anything with a shape and a dtype.
Checked = tuple["Op", Sequence[Shaped], Function]  # An op, operands, and a kernel to compare.

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)  # Whether this JAX can compile the GPU kernels.
MOST_ELEMENTS = 2**31  # The GPU kernels index with 32-bit integers.


class Target(NamedTuple):
    """Where an op will run."""

    name: str  # The architecture of the card, even an emulated one, or else the platform.
    card: Card | None = None  # The card whose kernels apply.
    device: Any = None  # The device that runs or interprets them, if it is at hand.
    exported: bool = False  # `jax.export` refuses generated code and cuDNN's calls.

    @classmethod
    def of(cls, settings: Settings, platform: str | None = None) -> "Target":
        """The target on `platform`, which is by default that of the default device."""
        forced = HOPPER if settings.implementation == "pallas" else None
        device = default_device()
        platform = platform or device.platform
        if platform == "cpu":
            card = settings.emulated or forced
            return cls(card.architecture, card, jax.devices("cpu")[0]) if card else cls("cpu")
        if platform not in ("cuda", "gpu"):
            return cls(platform)
        if device.platform == "cpu":  # The program is being exported for some other machine.
            return cls("cuda", forced)
        card = card_of(device)
        runs = "compile_only" not in device.client.runtime_type
        name = card.architecture if card else device.device_kind
        return cls(name, card, device if runs else None)


class Form(NamedTuple):
    """One way to compute an op on a target. Path and tile tell an op's GPU forms apart."""

    path: str  # Its name in `explain`, one of `PATHS`.
    function: Function  # It takes the operands, and returns what the reference returns.
    reason: str = ""  # Why it is taken.
    tile: int | None = None  # How much of the work it takes at a time.
    refusal: str | None = None  # Why it cannot compute these operands.
    objection: str | None = None  # Why "auto" passes it over, unless a pin or a table lists it.
    rival: bool = False  # Only a pin or a tuned table takes it.
    trial: Checked | None = None  # What its check on a card runs, if not the op and `function`.


@dataclasses.dataclass(frozen=True)
class Op:
    """A hashable description of a function from arrays to a tuple of arrays.

    Only `reference` is required. The derivative rules call `run` on other ops, so derivatives of
    any order have forms of their own. Two texts are stored, and must not change: `str(op)` is the
    key of pins and tables, and `repr(op)` is in the digest of a run's program.
    """

    elementwise: ClassVar[bool] = False  # The operands have one rank, and they broadcast.
    sums_batch: ClassVar[bool] = False  # Else each result has the batch as its first axis.
    # Which operand, and which of its axes (from the end), gives the results' channels.
    channel_source: ClassVar[tuple[int, int] | None] = None

    def reference(self, *arrays: jax.Array) -> Arrays:
        """The plain XLA form, which defines the result."""
        raise NotImplementedError

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        """The faster forms, with the best first. `generated` and `pallas` make the usual ones."""
        return []

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        """The results and their tangents. By default they are JAX's own, of the reference."""
        return plain_jvp(self.reference, primals, tangents)

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        """The cotangents of the operands that are None, in which the op is linear."""
        raise NotImplementedError(f"{self} is not linear, so it has no transpose")

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        """Which operands have the batch as their first axis."""
        return (True,) * len(arrays)

    @property
    def named_by(self) -> slice:
        """The operands whose types are in the op's name, by which choices are stored."""
        return slice(None)

    @property
    def pool_cells(self) -> int:
        """The cells in a pool's window. The check on a card draws argmax indices below this."""
        return 1

    @property
    def unmapped(self) -> "Op":
        """The op inside all `vmap`s."""
        return self.op.unmapped if isinstance(self, Mapped) else self


def result_types(op: Op, arrays: Sequence[Shaped]) -> tuple[Shaped, ...]:
    return jax.eval_shape(_same_for_equals(op), *arrays)


@functools.lru_cache(maxsize=256)
def _same_for_equals(op: Op) -> Function:
    """One function for all equal ops, since JAX caches a trace by its function's identity."""
    return functools.partial(op.reference)


def generated(
    target: Target,
    arrays: Sequence[Shaped],
    kernel: Function | None,
    otherwise: Function | None = None,
) -> list[Form]:
    """The form of a generated CPU kernel, or no form on another target.

    Where the kernel is refused, `otherwise` is a form in XLA's ops that suits a CPU.
    """
    if target.name != "cpu":
        return []
    refusal: str | None
    if kernel is None:
        refusal = "no generated kernel is faster"
    elif target.exported:
        refusal = "an exported program cannot call generated code"
    elif any(array.dtype == jnp.float64 for array in arrays):
        refusal = "the generated kernels take no float64"
    elif not all(math.prod(array.shape) for array in arrays):
        refusal = "an operand is empty"
    else:
        refusal = native.refusal()
    if refusal and otherwise:
        return [Form("cpu", otherwise, f"XLA's ops, since {refusal}")]
    assert kernel is not None
    return [Form("cpu", kernel, "a generated kernel", refusal=refusal)]


def pallas(kernels: Mapping[int, Function], objection: str | None) -> list[Form]:
    """The forms of GPU kernels, which are given by their tiles with the default first."""
    reason = "launches and memory decide its speed"
    return [
        Form("pallas", kernel, reason, tile, objection=objection, rival=n > 0)
        for n, (tile, kernel) in enumerate(kernels.items())
    ]


def pallas_refusal(op: Op, target: Target, arrays: Sequence[Shaped]) -> str | None:
    """Why no GPU kernel of any op can take these operands on the target, if none can."""
    if not HAS_KERNELS:
        return f"the kernels need jax 0.11.2 or newer (Python 3.12), not jax {jax.__version__}"
    if target.card is None:
        return "the kernels need an NVIDIA card from sm_80 to sm_121"
    sizes = [math.prod(a.shape) for a in (*arrays, *result_types(op, arrays))]
    if not all(isinstance(size, int) and 0 < size < MOST_ELEMENTS for size in sizes):
        return "the kernels take arrays of a known size, from 1 to 2**31 elements"
    for dtype in (array.dtype for array in arrays):
        if jnp.issubdtype(dtype, jnp.floating) and dtype not in (jnp.float32, jnp.bfloat16):
            return f"the kernels take float32 and bfloat16, not {dtype}"
    return None


def of_some(function: Function, arrays: Arrays, marks: Sequence[object]) -> tuple[Any, list[Any]]:
    """Fixes the `arrays` marked None or False. Returns the function of the others, and them."""
    places = [n for n, mark in enumerate(marks) if mark is not None and mark is not False]

    def partly(*values: jax.Array) -> Arrays:
        new = dict(zip(places, values, strict=True))
        return function(*(new.get(n, array) for n, array in enumerate(arrays)))

    return partly, [arrays[n] for n in places]


def plain_jvp(function: Function, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
    """`jax.jvp`, for tangents of which some are None."""
    given = [tangent for tangent in tangents if tangent is not None]
    return jax.jvp(*of_some(function, primals, tangents), given)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Mapped(Op):
    """`op` under `vmap`, over a new first axis that the results and the `mapped` operands have."""

    op: Op
    mapped: tuple[bool, ...]

    def __str__(self) -> str:
        flags = "".join(str(int(flag)) for flag in self.mapped[self.unmapped.named_by])
        return f"vmap[{flags}] {self.op}"

    def reference(self, *arrays: jax.Array) -> Arrays:
        return jax.vmap(self.op.reference, self._axes)(*arrays)

    def forms(self, target: Target, *arrays: Shaped) -> list[Form]:
        """If the new axis only brings more examples, and no other weights, it joins the batch."""
        members = self.members(arrays)
        is_one_batch = not self.op.sums_batch and self.op.split_operands(*members) == self.mapped
        seen = jax.eval_shape(self._joined, *arrays) if is_one_batch else members

        def mapped(form: Form) -> Form:
            if form.path == "pallas":
                form = form._replace(refusal=pallas_refusal(self, target, arrays) or form.refusal)
            if is_one_batch:
                return form._replace(function=functools.partial(self._as_one_batch, form.function))
            if form.path == "pallas":
                return form._replace(function=jax.vmap(form.function, self._axes))
            # Mapped weights would make a grouped convolution, which XLA runs slowly on a CPU.
            return form._replace(function=functools.partial(self._in_turn, form.function))

        return list(map(mapped, self.op.forms(target, *seen)))

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        return self.mapped

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        return jax.vmap(self.op.jvp, (self._axes, list(self._axes)))(primals, list(tangents))

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        each = jax.vmap(self.op.transpose, (0, list(self._axes)))(cotangents, list(operands))
        return [c if c is None or mapped else c.sum(0) for c, mapped in self._flagged(each)]

    def members(self, arrays: Sequence[Shaped]) -> list[Shaped]:
        """The operands of one member of the map."""
        return [jax.ShapeDtypeStruct(a.shape[m:], a.dtype) for a, m in self._flagged(arrays)]

    @property
    def _axes(self) -> tuple[int | None, ...]:
        return tuple(0 if flag else None for flag in self.mapped)

    def _flagged(self, arrays: Sequence[Shaped]) -> list[tuple[Shaped, bool]]:
        return list(zip(arrays, self.mapped, strict=True))

    def _joined(self, *arrays: jax.Array) -> list[jax.Array]:
        return [lax.collapse(a, 0, 2) if mapped else a for a, mapped in self._flagged(arrays)]

    def _as_one_batch(self, function: Function, *arrays: jax.Array, **options: int) -> Arrays:
        leading = arrays[self.mapped.index(True)].shape[:2]
        results = function(*self._joined(*arrays), **options)
        return tuple(y.reshape(*leading, *y.shape[1:]) for y in results)

    def _in_turn(self, function: Function, *arrays: jax.Array, **options: int) -> Arrays:
        one, mapped = of_some(functools.partial(function, **options), arrays, self.mapped)
        return lax.map(lambda members: one(*members), mapped)
