"""What a user asks of the kernels: the implementation, a card, and choices of paths to repeat.

The settings are part of the key of every JAX cache, so a jitted function follows a change in them.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import jax

from purenet.core import is_analysed, write_atomically

IMPLEMENTATIONS = ("auto", "pallas", "xla")
PATHS = ("pallas", "xla", "cpu", "blocks", "cudnn", "refused")
FORMAT, VERSION = "purenet kernel choices", 1  # Of the files of `Choices`.


class NoKernelError(ValueError):
    """The implementation is "pallas", and no kernel fits an op. The message says why."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one op is computed.

    Attributes:
        op: the op with its geometry and its operands' types.
        target: "cpu", an architecture such as "sm_90", or the kind of another device.
        path: "pallas" (our kernel), "cpu" (ours for a CPU) or "xla" (the plain reference);
            for attention also "cudnn" or "blocks"; "refused" where the implementation is "pallas"
            and the call would raise.
        reason: why, in words.
        tile: the kernel's tile size, on the "pallas" path; the size of a block, on "blocks".
    """

    op: str
    target: str
    path: str
    reason: str
    tile: int | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Choices(Sequence[Choice]):
    """A sequence of `Choice`. Print it, `save` it, or hand it to `pin`."""

    entries: tuple[Choice, ...] = ()

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Choice: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Choice]: ...

    def __getitem__(self, index: int | slice) -> Choice | Sequence[Choice]:
        return self.entries[index]

    def __repr__(self) -> str:
        lines = [f"{c.path:7} {c.op}\n        on {c.target}: {c.reason}" for c in self]
        return "\n".join(lines) or "no ops of purenet.kernels"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the choices as JSON, all or nothing."""
        content = {"format": FORMAT, "version": VERSION, "choices": list(map(vars, self))}
        write_atomically(path, f"{json.dumps(content, indent=1)}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Choices":
        """Reads what `save` or `python -m purenet.kernels tune` wrote."""
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON ({error}); write it again") from None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f"{path} does not hold purenet's kernel choices; check the path")
        if content.get("version") != VERSION:
            raise ValueError(
                f"{path} has format version {content.get('version')!r}, and this purenet reads "
                f"up to version {VERSION}; upgrade purenet"
            )
        try:
            entries = tuple(Choice(**entry) for entry in content["choices"])
            hash(entries)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}); save the choices again") from None
        for choice in entries:
            if choice.path not in PATHS:
                raise ValueError(f"{path}: {choice.path!r} is no path; use one of {PATHS}")
        return cls(entries)


@dataclasses.dataclass(frozen=True)
class Card:
    """An architecture, and the bytes of shared memory that one block may use on it."""

    architecture: str
    shared_memory: int
    interpreted: bool = False  # The interpreter multiplies in full float32.

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == "sm_90"


_KIBIBYTES = {99: (86, 89, 120, 121), 163: (80, 87), 227: (90, 100, 103, 110)}
CARDS = {
    f"sm_{number}": Card(f"sm_{number}", size * 1024)
    for number, size in sorted((n, size) for size, numbers in _KIBIBYTES.items() for n in numbers)
}
HOPPER = CARDS["sm_90"]


def card_of(device: Any) -> Card | None:
    """The card that a JAX device is, or None where the kernels do not claim it."""
    return _card("sm_" + str(getattr(device, "compute_capability", "")).replace(".", ""))


def _card(name: str) -> Card | None:
    """A card that is not listed runs its family's code, with the least that the family has."""
    family = [card.shared_memory for card in CARDS.values() if card.architecture[:-1] == name[:-1]]
    is_relative = family and name[-1].isdigit()
    return CARDS.get(name) or (Card(name, min(family)) if is_relative else None)


def card_named(name: str) -> Card:
    if (card := _card(str(name).removesuffix("a"))) is None:
        raise ValueError(f"There are no kernels for {name!r}; choose from {', '.join(CARDS)}")
    return card


def default_device() -> Any:
    """The device that an op runs on unless its operands are committed to another."""
    device = jax.config.jax_default_device
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


@dataclasses.dataclass(frozen=True)
class Settings:
    """The state of the `with` blocks below. Each call of an op keeps the one that it saw."""

    implementation: str
    emulated: Card | None = None
    pinned: Choices | None = None
    # Left out of a printed jaxpr, which is then the same on any mesh.
    deterministic: bool | None = dataclasses.field(default=None, repr=False)
    batch_axes: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    left_to_xla: bool = dataclasses.field(default=False, repr=False)  # Not only the batch is split.
    explaining: bool = dataclasses.field(default=False, repr=False)  # A refusal is only listed.
    precision: str | None = dataclasses.field(default=None, repr=False)  # JAX's own two settings.
    x64: bool = dataclasses.field(default=False, repr=False)


# A mistyped variable is reported at the first op, where it cannot break an unrelated import.
context: Any = jax.make_user_context(Settings(os.environ.get("PURENET_KERNELS") or "auto"))


def current() -> Settings:
    name = _checked(context.value.implementation, "PURENET_KERNELS")
    return dataclasses.replace(
        context.value,
        implementation="xla" if is_analysed() else name,
        precision=jax.config.jax_default_matmul_precision,
        x64=jax.config.jax_enable_x64,
    )


@contextlib.contextmanager
def restored(settings: Settings) -> Iterator[None]:
    """Enters a call's settings again. JAX differentiates and lowers it after its blocks end."""
    with (
        context(settings),
        jax.default_matmul_precision(settings.precision),
        jax.enable_x64(settings.x64),
    ):
        yield


def current_implementation() -> str:
    """The name that `implementation` or else `PURENET_KERNELS` has set; "auto" by default."""
    return current().implementation


def implementation(name: str) -> contextlib.AbstractContextManager[None]:
    """Chooses how the ops that are traced inside the block are computed.

    The paths agree within rounding, but not bit for bit.

        with pn.kernels.implementation("xla"):
            y = pn.kernels.conv(x, kernel)

    Args:
        name: "auto" takes our kernels on a CPU, and follows a fixed rule on a GPU. "xla" is the
            plain reference. "pallas" is the GPU kernels, which a CPU interprets very slowly; it
            raises for an op that no kernel fits. Attention has no such kernel, and follows "auto".
            The variable `PURENET_KERNELS` sets the default.
    """
    return changed(implementation=_checked(name, "The implementation"))


def emulate(card: str) -> contextlib.AbstractContextManager[None]:
    """Makes a CPU choose as the card would, and interpret that card's kernels, very slowly.

    It is for testing.

        with pn.kernels.emulate("sm_80"):
            y = pn.kernels.max_pool(x, (2, 2))

    Args:
        card: an architecture of the families from sm_80 to sm_121, such as "sm_90".
    """
    return changed(emulated=card_named(card))


def pin(choices: Choices | str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
    """Makes "auto" repeat earlier choices, so that a new tuned table cannot change a run's bits.

    Ops that are not listed follow the rule; the table that `tune` wrote is not consulted.

        with pn.kernels.pin(pn.read_run("runs/first").choices):
            result = pn.fit(...)

    Args:
        choices: what `explain` or `tune` returned, or the file that their `save` wrote.
    """
    return changed(pinned=choices if isinstance(choices, Choices) else Choices.load(choices))


def batch_axis(name: str | tuple[str, ...] | None) -> contextlib.AbstractContextManager[None]:
    """States that on a mesh of automatic axes the ops' operands are split by the batch alone.

    Each device then computes its share on the path that one device would take. Results are right
    whatever is stated, but XLA moves or gathers any operand that is sharded in another way. It has
    no effect on one device, on explicit axes or inside `shard_map`.

    Without it the split is inferred from the arguments of the outermost `jit`, if all this holds.
    Otherwise the op takes its reference, which XLA splits.

    - At least one argument is split. Each that is, is split along one axis by all the mesh's axes,
      and that axis has the same size in all of them.
    - That axis is the argument's first, or its second if the first has another size.
    - Among the op's batch and the axes that `vmap` maps, exactly one has that size.

        with pn.kernels.batch_axis("data"):
            gradient = jax.jit(jax.grad(loss))(params, batch)

    Args:
        name: the mesh axis or axes that split the batch, or None if each device holds all of it.
            A batch that the devices do not divide is always held whole.
    """
    names = () if name is None else (name,) if isinstance(name, str) else name
    if not isinstance(names, tuple) or len(names) != len({n for n in names if isinstance(n, str)}):
        raise TypeError(
            "batch_axis takes the name of a mesh axis, a tuple of different names, or None, "
            f"but got {name!r}"
        )
    return changed(batch_axes=names)


def determinism(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """States whether what is traced in the block is compiled with XLA's determinism option.

    A traced op cannot see the compiler's options, and attention's gradient goes to cuDNN only if it
    knows this one. It sets no option itself, and after a wrong statement XLA may fail to start the
    program. `fit` and `train_loop` make the statement for their steps.

        step = jax.jit(step, compiler_options={"xla_gpu_deterministic_ops": True})
        with pn.kernels.determinism(True):
            state, loss = step(state, batch)

    Args:
        enabled: with False, the gradient takes cuDNN wherever the forward pass does, unless
            `XLA_FLAGS` names a determinism option. With True, it does so on sm_90, sm_100 and
            sm_103, up to 2,048 steps; on sm_90 before cuDNN 9.25, its workspace then holds two
            bytes for each entry of the matrix.
    """
    in_doubt = not enabled and "deterministic" in os.environ.get("XLA_FLAGS", "")
    return changed(deterministic=None if in_doubt else bool(enabled))


@contextlib.contextmanager
def for_kernels() -> Iterator[None]:
    """JAX's defaults, which the kernels are written for, whatever the program around them sets."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    with context(dataclasses.replace(context.value, **changes)):
        yield


def _checked(name: str, source: str) -> str:
    if name not in IMPLEMENTATIONS:
        raise ValueError(f'{source} must be "auto", "pallas" or "xla", but it is {name!r}')
    return name
