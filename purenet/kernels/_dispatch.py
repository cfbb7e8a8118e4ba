"""The one place that decides which form computes an op. No clock has a say in it.

The implementation narrows an op's forms first, and then a pin or, with no pin, the tuned table.
`choose` takes the first of the rest that has no refusal or objection, that can run on the mesh, and
that passes its check on the card. A form's reason says why the one before it was passed over.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp

from purenet.core import cache_folder
from purenet.kernels import _verdicts
from purenet.kernels._choices import Choice, Choices, NoKernelError
from purenet.kernels._op import Form, Function, Op, Shaped, Target
from purenet.kernels._settings import Settings

SPLITTABLE = ("xla", "blocks")  # The paths that XLA can split between devices.
_SPLIT_BY_XLA = (
    "XLA splits it between devices; to keep the path, shard only the batch, and on automatic mesh "
    "axes say so with kernels.batch_axis"
)


def choose(
    op: Op,
    arrays: Sequence[Shaped],
    target: Target,
    settings: Settings,
    *,
    partitioned: bool,
    wait: bool = True,
) -> Form:
    """The first form that fits, or else the reference, with the reason for it.

    `partitioned` says that XLA is to split the op between devices. Without `wait`, a kernel's
    check is only started, and is taken to pass.
    """
    why_not = None
    for form in candidates(op, arrays, target, settings):
        if form.path == "refused":
            return form
        reason = "; ".join(filter(None, [form.reason, why_not]))
        if partitioned and form.path not in SPLITTABLE:
            why_not = _SPLIT_BY_XLA
        else:
            why_not = form.refusal or form.objection
        if not why_not and (form.path, settings.implementation) != ("pallas", "pallas"):
            why_not = failure(op, arrays, form, target, wait=wait)
        if not why_not:
            return form._replace(reason=reason)
    return Form("xla", op.reference, why_not or "it has no other form here")


def candidates(op: Op, arrays: Sequence[Shaped], target: Target, settings: Settings) -> list[Form]:
    """The forms that the implementation, a pin or the tuned table leaves to choose from."""
    if settings.implementation == "xla":
        return [Form("xla", op.reference, 'the implementation is "xla"')]
    forms, name = op.forms(target, *arrays), describe(op, arrays)
    kernels = [form for form in forms if form.path == "pallas"]
    if kernels and settings.implementation == "pallas":
        if not (refusal := kernels[0].refusal):
            return [kernels[0]._replace(reason='the implementation is "pallas"', objection=None)]
        if settings.explaining:
            return [Form("refused", op.reference, refusal)]
        raise NoKernelError(
            f"No Pallas kernel fits {name} on {target.name}: {refusal}. "
            'The implementation "auto" leaves such ops to XLA.'
        )
    if kernels and kernels[0].refusal:
        return kernels[:1]

    if settings.pinned is not None:
        entry, source = settings.pinned.find(name, target.name), "pinned"
    elif kernels and target.device is not None and (table := table_of(target)).exists():
        entry, source = Choices.load(table).find(name, target.name), f"listed in {table.name}"
    else:
        entry, source = None, ""
    if entry and (entry.path == "xla" or (kernels and entry.path != "pallas")):
        return [Form("xla", op.reference, source)]
    if entry and (tiled := [form for form in forms if form.path == entry.path and form.tile]):
        return [_listed(tiled, entry, source)._replace(reason=source, objection=None)]
    return [form for form in forms if not form.rival]


def _listed(forms: Sequence[Form], entry: Choice, source: str) -> Form:
    """The form with the entry's tile. Blocks can have any size."""
    if entry.path == "blocks":
        if not isinstance(entry.tile, int) or entry.tile < 1:
            raise ValueError(
                f"Blocks of {entry.tile!r} are pinned for {entry.op}, but a tile must be a "
                "positive integer; correct the entry, or remove it"
            )
        resized = functools.partial(forms[0].function, size=entry.tile)
        return forms[0]._replace(function=resized, tile=entry.tile)
    if entry.tile not in (tiles := tuple(form.tile for form in forms)):
        raise ValueError(
            f"Tile {entry.tile!r} is {source} for {entry.op}, but its kernel takes "
            f"{tiles}; correct the entry, or remove it"
        )
    return forms[tiles.index(entry.tile)]


def failure(
    op: Op, arrays: Sequence[Shaped], form: Form, target: Target, *, wait: bool = True
) -> str | None:
    """How the form fails its check on the card, if it needs one and fails it."""
    if target.device is None or not (form.path == "pallas" or form.trial):
        return None
    choice = Choice(describe(op, arrays), target.name, form.path, form.reason, form.tile)
    trial = form.trial or (op, arrays, runnable(op, form, target))
    if not wait:
        _verdicts.start(choice, *trial, target.device)
    elif cause := _verdicts.failure(choice, *trial, target.device):
        return f"the kernel failed its check: {cause}"
    return None


def runnable(op: Op, form: Form, target: Target) -> Function:
    """The form's function, or for a GPU kernel on a CPU the interpreter running it."""
    if form.path != "pallas" or target.device is None or target.device.platform != "cpu":
        return form.function
    from purenet.kernels.mosaic.interpreter import interpreted

    assert target.card is not None
    assert form.tile is not None
    return functools.partial(interpreted, op, target.card, form.tile)


def describe(op: Op | str, arrays: Sequence[Shaped]) -> str:
    """The op with its operands' types. Pinned choices, tables and verdicts are keyed by it."""
    arrays = arrays[op.unmapped.named_by] if isinstance(op, Op) else arrays
    types = (f"{jnp.dtype(a.dtype).name}[{','.join(map(str, a.shape))}]" for a in arrays)
    return f"{op} of {' '.join(types)}"


def table_of(target: Target) -> Path:
    """Where `tune` keeps its table for this kind of device."""
    kind = re.sub(r"\W+", "-", f"{target.device.device_kind} {target.name}")
    return cache_folder() / "kernels" / f"table-{kind}.json"
