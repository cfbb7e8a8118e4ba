"""The one place that decides which path computes an op. No clock has a say in it."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from purenet.kernels import _files, _verdicts, native
from purenet.kernels._cards import HOPPER, Card, card_of, default_device
from purenet.kernels._choices import Choice, Choices, NoKernelError
from purenet.kernels._op import Arrays, Op, Shaped
from purenet.kernels._settings import Settings

OLDEST_JAX = (0, 11, 2)
HAS_KERNELS = jax.__version_info__ >= OLDEST_JAX
MOST_ELEMENTS = 2**31  # The kernels index with 32-bit integers.
_SPLIT_BY_XLA = (
    "XLA splits it between devices; to keep the path, shard only the batch, and on automatic mesh "
    "axes say so with kernels.batch_axis"
)


@dataclasses.dataclass(frozen=True)
class Target:
    """Where an op will run.

    Attributes:
        name: the card's architecture, or else the platform.
        card: the card whose kernels apply, if any.
        device: the device that runs or interprets them; None if that is not at hand.
        exported: the program is for `jax.export`, which refuses cuDNN's calls.
    """

    name: str
    card: Card | None = None
    device: Any = None
    exported: bool = False

    @classmethod
    def of(cls, platform: str, settings: Settings) -> "Target":
        forced = HOPPER if settings.implementation == "pallas" else None
        device = default_device()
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

    def kernel(self, op: Op, tile: int) -> Callable[..., Arrays]:
        """The op's kernel for this card; on a CPU, the interpreter running it."""
        assert self.card is not None
        kernel = functools.partial(op.gpu, self.card, tile)
        if self.device is None or self.device.platform != "cpu":
            return kernel
        from purenet.kernels.mosaic.interpreter import interpreted

        return functools.partial(interpreted, op, self.card, tile)

    @property
    def table(self) -> Path:
        """Where `tune` keeps its table for this kind of device."""
        kind = re.sub(r"\W+", "-", f"{self.device.device_kind} {self.name}")
        return _files.folder() / f"table-{kind}.json"


def describe(op: Op | str, arrays: Sequence[Shaped]) -> str:
    """The op with its operands' types. Pinned choices, tables and verdicts are keyed by it."""
    arrays = arrays[op.named_by] if isinstance(op, Op) else arrays
    types = (f"{jnp.dtype(a.dtype).name}[{','.join(map(str, a.shape))}]" for a in arrays)
    return f"{op} of {' '.join(types)}"


def refusal(op: Op, arrays: Sequence[Shaped], target: Target) -> str | None:
    """Why no kernel can compute the op on the target, if none can."""
    if not HAS_KERNELS:
        return f"the kernels need jax 0.11.2 or newer (Python 3.12), not jax {jax.__version__}"
    if target.card is None:
        return "the kernels need an NVIDIA card from sm_80 to sm_121"
    sizes = [math.prod(a.shape) for a in (*arrays, *jax.eval_shape(op.reference, *arrays))]
    if not all(isinstance(size, int) and 0 < size < MOST_ELEMENTS for size in sizes):
        return "the kernels take arrays of a known size, from 1 to 2**31 elements"
    return op.refusal(target.card, *arrays)


def choose(
    op: Op,
    arrays: Sequence[Shaped],
    target: Target,
    settings: Settings,
    *,
    partitioned: bool,
    wait: bool = True,
) -> Choice:
    """Decides the path. `partitioned` says that XLA is to split the op between devices.

    Without `wait` it only starts the kernel's check, and takes it to pass.
    """
    choice = functools.partial(Choice, describe(op, arrays), target.name)
    if settings.implementation == "xla":
        return choice("xla", 'the implementation is "xla"')
    if not op.has_pallas_kernel:
        return _without_pallas(op, arrays, target, settings, partitioned=partitioned, wait=wait)
    if settings.implementation == "pallas" and (refused := refusal(op, arrays, target)):
        if settings.explaining:
            return choice("refused", refused)
        raise NoKernelError(
            f"No Pallas kernel fits {describe(op, arrays)} on {target.name}: {refused}. "
            'The implementation "auto" leaves such ops to XLA.'
        )
    if partitioned:
        return choice("xla", _SPLIT_BY_XLA)
    if target.name == "cpu":
        pinned = settings.pinned and settings.pinned.find(describe(op, arrays), "cpu")
        if pinned and pinned.path == "xla":
            return choice("xla", "pinned")
        refused = _native_refusal(op, arrays, target)
        return choice("cpu", f"XLA's ops, since {refused}" if refused else "a generated kernel")

    if refused := refusal(op, arrays, target):
        return choice("xla", refused)
    assert target.card is not None
    if settings.implementation == "pallas":
        return choice("pallas", 'the implementation is "pallas"', op.tiles(target.card, *arrays)[0])

    wanted = _listed(op, arrays, target, settings) or _by_rule(op, arrays, target)
    if wanted.tile is not None and target.device is not None:
        kernel = target.kernel(op, wanted.tile)
        if failure := _failure(wanted, op, arrays, kernel, target.device, wait=wait):
            return choice("xla", f"the kernel failed its check: {failure}")
    return wanted


def function(op: Op, choice: Choice, target: Target) -> Callable[..., Arrays]:
    """The form of `op` that `choice` names."""
    if choice.path == "cpu":
        return lambda *a: (op.cpu if _native_refusal(op, a, target) else op.native)(*a)
    if choice.tile is None:
        return op.cudnn if choice.path == "cudnn" else op.reference
    if choice.path == "blocks":
        return functools.partial(op.blocks, choice.tile)
    return target.kernel(op, choice.tile)


def _without_pallas(
    op: Op,
    arrays: Sequence[Shaped],
    target: Target,
    settings: Settings,
    *,
    partitioned: bool,
    wait: bool,
) -> Choice:
    """cuDNN where it fits, and else plain JAX: in blocks, if the operands are long."""
    name, on_cpu = describe(op, arrays), target.name == "cpu"
    choice = functools.partial(Choice, name, target.name)
    pinned = settings.pinned and settings.pinned.find(name, target.name)
    if pinned and pinned.path == "xla":
        return choice("xla", "pinned")
    if pinned and pinned.path == "blocks":
        if not isinstance(pinned.tile, int) or pinned.tile < 1:
            raise ValueError(
                f"Blocks of {pinned.tile!r} are pinned for {name}, but a tile must be a positive "
                "integer; correct the entry, or remove it"
            )
        return choice("blocks", "pinned", pinned.tile)

    refused = _SPLIT_BY_XLA if partitioned else None
    if not on_cpu and not (refused := refused or _cudnn_refusal(op, arrays, target)):
        wanted, (trial, operands) = choice("cudnn", "its fused kernel fits"), op.trial(*arrays)
        if target.device is None or not (
            failure := _failure(wanted, trial, operands, trial.cudnn, target.device, wait=wait)
        ):
            return wanted
        refused = f"the kernel failed its check: {failure}"
    if size := op.block(on_cpu, *arrays):
        reason = f"blocks of up to {size} keep its memory linear in the length"
        return choice("blocks", reason if on_cpu else f"{reason}; {refused}", size)
    return choice("xla", refused) if refused else choice("cpu", "the tuned path for a CPU")


def _native_refusal(op: Op, arrays: Sequence[Shaped], target: Target) -> str | None:
    if not op.has_native_kernel:
        return "no generated kernel is faster"
    if target.exported:
        return "an exported program cannot call generated code"
    if any(array.dtype == jnp.float64 for array in arrays):
        return "the generated kernels take no float64"
    if not all(math.prod(array.shape) for array in arrays):
        return "an operand is empty"
    return native.refusal()


def _cudnn_refusal(op: Op, arrays: Sequence[Shaped], target: Target) -> str | None:
    if target.exported:
        return "an exported program cannot call cuDNN"
    if target.card is None or (target.device is not None and target.device.platform == "cpu"):
        return "cuDNN needs an NVIDIA card from sm_80 to sm_121"
    return op.cudnn_refusal(target.card, *arrays)


def _failure(*check: Any, wait: bool) -> str | None:
    if wait:
        return _verdicts.failure(*check)
    _verdicts.start(*check)
    return None


def _by_rule(op: Op, arrays: Sequence[Shaped], target: Target) -> Choice:
    """Our kernel, unless the op has an objection to it."""
    assert target.card is not None
    choice = functools.partial(Choice, describe(op, arrays), target.name)
    if objection := op.objection(target.card, *arrays):
        return choice("xla", objection)
    return choice(
        "pallas", "launches and memory decide its speed", op.tiles(target.card, *arrays)[0]
    )


def _listed(op: Op, arrays: Sequence[Shaped], target: Target, settings: Settings) -> Choice | None:
    """The choice that is pinned, or that `tune` measured."""
    if settings.pinned is not None:
        choices, source = settings.pinned, "pinned"
    elif target.device is not None and target.table.exists():
        choices, source = Choices.load(target.table), f"listed in {target.table.name}"
    else:
        return None
    choice = choices.find(describe(op, arrays), target.name)
    if choice is None:
        return None
    if choice.path != "pallas":
        return Choice(choice.op, choice.target, "xla", source)
    assert target.card is not None
    if choice.tile not in (tiles := op.tiles(target.card, *arrays)):
        raise ValueError(
            f"Tile {choice.tile!r} is {source} for {choice.op}, but its kernel takes "
            f"{tiles}; correct the entry, or remove it"
        )
    return dataclasses.replace(choice, reason=source)
