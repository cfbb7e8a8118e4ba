"""The one JAX primitive behind every op.

A primitive, unlike `custom_vjp`, serves both modes of differentiation to any order. Its rules hand
the work to the `Op` in its parameters, and its lowering asks the dispatch for a path.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from purenet.core import unsharded
from purenet.kernels import _dispatch, _settings, _sharding
from purenet.kernels._op import Arrays, Mapped, Op, Target, result_types
from purenet.kernels._settings import Settings, default_device

primitive = Primitive("purenet")
primitive.multiple_results = True


def run(op: Op, *arrays: jax.Array) -> Arrays:
    """Computes `op`, on the path that the current settings choose."""
    current = _settings.current()

    def bind(*local: jax.Array, left_to_xla: bool = current.left_to_xla) -> Arrays:
        settings = dataclasses.replace(current, left_to_xla=left_to_xla)
        # Refuse now, while the caller is on the stack.
        if settings.implementation == "pallas" and not settings.explaining:
            target = Target.of(default_device().platform, settings)
            _dispatch.candidates(op, unsharded(local), target, settings)
        return tuple(primitive.bind(*_sharding.vary_alike(local), op=op, settings=settings))

    return _sharding.prepared(op, bind, arrays)


@primitive.def_abstract_eval
def _result_types(*operands: Any, op: Op, settings: Settings) -> list[Any]:
    results = result_types(op, unsharded(operands))
    return [_sharding.placed(op, operands, result) for result in results]


def _jvp(primals: Arrays, tangents: Sequence[Any], *, op: Op, settings: Settings) -> Any:
    live = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    with _settings.context(settings):  # The user's block may have ended by now.
        results, derivatives = op.jvp(tuple(primals), live)
    return list(results), [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if derivative is None else derivative
        for result, derivative in zip(results, derivatives, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Op, settings: Settings) -> Any:
    known = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    with _settings.context(settings):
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
    with _settings.context(settings):
        if op.elementwise:
            results = run(op, *(a if m else a[None] for a, m in zip(moved, mapped, strict=True)))
        else:
            results = run(Mapped(op, mapped), *moved)
    return results, [0] * len(results)


def _lower(platform: str, context: Any, *operands: Any, op: Op, settings: Settings) -> Any:
    target = Target.of(platform, settings)
    target = dataclasses.replace(
        target, exported=context.module_context.lowering_parameters.for_export
    )
    types = context.avals_in
    program = _sharding.being_lowered(context.module_context)
    arrays, shares = _sharding.place(op, types, settings, program)
    partitioned = program.partitioned and not shares
    form = _dispatch.choose(op, arrays, target, settings, partitioned=partitioned)
    function = _dispatch.runnable(op, form, target)
    # On automatic axes XLA itself splits these, however they turn out to be sharded.
    splittable = form.path in _dispatch.SPLITTABLE or (form.path == "cpu" and op.elementwise)
    if shares and not (splittable and shares.mesh.are_all_axes_auto):
        function = _sharding.on_each_device(function, shares)
    else:  # A path knows nothing of the axes that its arrays vary over.
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in types]
        context = context.replace(avals_in=plain)
    with _settings.for_kernels() if form.path == "pallas" else contextlib.nullcontext():
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, functools.partial(_lower, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform), platform=_platform)
