"""The one JAX primitive behind every op, and the one place that decides which form computes it.

A primitive, unlike `custom_vjp`, serves both modes of differentiation to any order. Its rules hand
the work to the `Op` in its parameters, and its lowering calls `choose`, which times nothing.

The implementation narrows an op's forms first, and then a pin or, with no pin, the tuned table.
`choose` takes the first of the rest that has no refusal or objection, that can run on the mesh, and
that passes its check on the card. A form's reason says why the one before it was passed over.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from purenet.core import cache_folder, unsharded
from purenet.kernels import _op, _settings, _sharding, _verdicts
from purenet.kernels._op import Arrays, Form, Function, Mapped, Op, Shaped, Tangents, Target
from purenet.kernels._settings import Choice, Choices, NoKernelError, Settings

SPLITTABLE = ("xla", "blocks")  # The paths that XLA can split between devices.
_SPLIT_BY_XLA = (
    "XLA splits it between devices; to keep the path, shard only the batch, and on automatic mesh "
    "axes say so with kernels.batch_axis"
)

primitive = Primitive("purenet")
primitive.multiple_results = True


def run(op: Op, *arrays: jax.Array) -> Arrays:
    """Computes `op`, on the path that the current settings choose."""
    current = _settings.current()

    def bind(*local: jax.Array, left_to_xla: bool = current.left_to_xla) -> Arrays:
        settings = dataclasses.replace(current, left_to_xla=left_to_xla)
        if settings.implementation == "pallas":  # It refuses while the caller is on the stack.
            _candidates(op, unsharded(local), Target.of(settings), settings)
        return tuple(primitive.bind(*_sharding.vary_alike(local), op=op, settings=settings))

    return _sharding.prepared(op, bind, arrays)


class Linear(Op):
    """An op that is linear in a run of its operands, as tangents and gradients are.

    The `transposed` op takes the same operands, with the results' cotangents in place of that run.
    A subclass that `transposes` another class makes each the transposed op of the other.
    """

    _other: ClassVar[Any]

    def __init_subclass__(cls, transposes: Any = None) -> None:
        if transposes:
            cls._other, transposes._other = transposes, cls

    @property
    def linear(self) -> slice:
        return slice(1)

    @property
    def transposed(self) -> Op:
        return self._other(**vars(self))

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        arrays: list[Any] = list(operands)
        results: list[jax.Array | None] = [None] * len(operands)
        arrays[self.linear] = cotangents
        results[self.linear] = run(self.transposed, *arrays)
        return [y if x is None else None for x, y in zip(operands, results, strict=True)]


def choose(
    op: Op, placed: _sharding.Placement, target: Target, settings: Settings, *, wait: bool = True
) -> Form:
    """The first form that fits, or else the reference, with the reason for it.

    Without `wait`, a kernel's check is only started, and is taken to pass.
    """
    why_not = None
    for form in _candidates(op, placed.arrays, target, settings):
        reason = "; ".join(filter(None, [form.reason, why_not]))
        why_not = form.refusal or form.objection
        if placed.partitioned and form.path not in (*SPLITTABLE, "refused"):
            why_not = _SPLIT_BY_XLA
        if not why_not and (form.path, settings.implementation) != ("pallas", "pallas"):
            why_not = failure(op, placed.arrays, form, target, wait=wait)
        if not why_not:
            return form._replace(reason=reason)
    return Form("xla", op.reference, why_not or "it has no other form here")


def _candidates(op: Op, arrays: Sequence[Shaped], target: Target, settings: Settings) -> list[Form]:
    """The forms that the implementation, a pin or the tuned table leaves to choose from."""
    if settings.implementation == "xla":
        return [Form("xla", op.reference, 'the implementation is "xla"')]
    forms, name = op.forms(target, *arrays), describe(op, arrays)
    kernel = next((form for form in forms if form.path == "pallas"), None)
    if kernel and settings.implementation == "pallas":
        if not kernel.refusal:
            return [kernel._replace(reason='the implementation is "pallas"', objection=None)]
        refuse(f"{name} on {target.name}", kernel.refusal, settings)
        return [Form("refused", op.reference, kernel.refusal)]
    if kernel and kernel.refusal:
        return [kernel]

    listed, source = settings.pinned, "pinned"
    if listed is None and kernel and target.device and (table := table_of(target)).exists():
        listed, source = Choices.load(table), f"listed in {table.name}"
    entry = next((c for c in listed or () if (c.op, c.target) == (name, target.name)), None)
    if entry and (entry.path == "xla" or (kernel and entry.path != "pallas")):
        return [Form("xla", op.reference, source)]
    if entry and (tiled := [form for form in forms if form.path == entry.path and form.tile]):
        return [_with_tile(tiled, entry, source)._replace(reason=source, objection=None)]
    return [form for form in forms if not form.rival]


def refuse(call: str, reason: str, settings: Settings) -> None:
    """Raises for a call that no GPU kernel fits, unless `explain` is only listing it."""
    if not settings.explaining:
        raise NoKernelError(
            f"No Pallas kernel fits {call}: {reason}. "
            'The implementation "auto" leaves such ops to XLA.'
        )


def _with_tile(forms: Sequence[Form], entry: Choice, source: str) -> Form:
    """The form with the tile that a pin or a table lists. Attention's blocks take any size."""
    tiles = tuple(form.tile for form in forms)
    if entry.tile in tiles:
        return forms[tiles.index(entry.tile)]
    if entry.path == "blocks" and isinstance(entry.tile, int) and entry.tile > 0:
        resized = functools.partial(forms[0].function, size=entry.tile)
        return forms[0]._replace(function=resized, tile=entry.tile)
    allowed = "any positive integer" if entry.path == "blocks" else tiles
    raise ValueError(
        f"Tile {entry.tile!r} is {source} for {entry.op}, but its kernel takes {allowed}; correct "
        "the entry, or remove it"
    )


def failure(
    op: Op, arrays: Sequence[Shaped], form: Form, target: Target, *, wait: bool = True
) -> str | None:
    """Why the form fails its check on the card. None if it passes, or needs no check."""
    if target.device is None or not (form.path == "pallas" or form.trial):
        return None
    trial = form.trial or (op, arrays, runnable(op, form, target))
    subject = describe(op, arrays), form.tile, trial, target
    if not wait:
        _verdicts.start(*subject)
    elif cause := _verdicts.failure(*subject):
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


# The primitive's rules


@primitive.def_abstract_eval
def _result_types(*operands: Any, op: Op, settings: Settings) -> list[Any]:
    return _sharding.on_mesh(op, operands, _op.result_types(op, unsharded(operands)))


def _jvp(primals: Arrays, tangents: Sequence[Any], *, op: Op, settings: Settings) -> Any:
    live = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    with _settings.restored(settings):
        results, derivatives = op.jvp(tuple(primals), live)
    return list(results), [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if derivative is None else derivative
        for result, derivative in zip(results, derivatives, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Op, settings: Settings) -> Any:
    known = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    with _settings.restored(settings):
        results = op.transpose(tuple(map(ad.instantiate_zeros, cotangents)), known)
    return [
        _summed_to(operand.aval, result) if op.elementwise and result is not None else result
        for operand, result in zip(operands, results, strict=True)
    ]


def _summed_to(operand: Any, cotangent: jax.Array) -> jax.Array:
    """Undoes the broadcast of an operand."""
    axes = [axis for axis, size in enumerate(operand.shape) if size != cotangent.shape[axis]]
    return (cotangent.sum(axes, keepdims=True) if axes else cotangent).astype(operand.dtype)


def _batch(
    _: object, operands: Arrays, axes: Sequence[int | None], *, op: Op, settings: Settings
) -> tuple[Arrays, Sequence[int | None]]:
    mapped = tuple(axis is not None for axis in axes)
    if not any(mapped):
        results = primitive.bind(*operands, op=op, settings=settings)
        return results, [None] * len(results)
    moved = [
        operand if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    with _settings.restored(settings):
        if op.elementwise:
            results = run(op, *(a if m else a[None] for a, m in zip(moved, mapped, strict=True)))
        else:
            results = run(Mapped(op, mapped), *moved)
    return results, [0] * len(results)


def _lower(platform: str, context: Any, *operands: Any, op: Op, settings: Settings) -> Any:
    types, exported = context.avals_in, context.module_context.lowering_parameters.for_export
    target = Target.of(settings, platform)._replace(exported=exported)
    placed = _sharding.place(op, types, settings, _sharding.being_lowered(context.module_context))
    form = choose(op, placed, target, settings)
    function = runnable(op, form, target)
    # On automatic axes XLA itself splits these, however they turn out to be sharded.
    splittable = form.path in SPLITTABLE or (form.path == "cpu" and op.elementwise)
    if placed.shares and not (splittable and placed.shares.mesh.are_all_axes_auto):
        function = functools.partial(placed.shares.on_each_device, function)
    else:  # A path knows nothing of the axes that its arrays vary over.
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in types]
        context = context.replace(avals_in=plain)
    with _settings.for_kernels() if form.path == "pallas" else _settings.restored(settings):
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, functools.partial(_lower, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform), platform=_platform)
