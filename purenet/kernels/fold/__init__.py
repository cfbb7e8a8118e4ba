"""`combine`: it checks the operands, and cuts a long fold into ops of a few inputs each."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from purenet.core import wide
from purenet.kernels import _settings
from purenet.kernels._choices import NoKernelError
from purenet.kernels._explain import marked
from purenet.kernels._primitive import run
from purenet.kernels.fold import ops


def combine(op: str | ops.Binary, *xs: ArrayLike) -> jax.Array:
    """Folds `op` over the arrays from the left, so "sub" gives `a - b - c`.

    Shapes broadcast and types promote as in `jax.numpy`. "max" and "min" pass NaN on, and give the
    whole gradient to the first of tied inputs. The gradient of a product is right at zeros.

        y = pn.kernels.combine("mul", x, gate, x.sum(-1, keepdims=True))

    Args:
        op: "add", "sub", "mul", "div", "max", "min", or a binary JAX function. A function that is
            not elementwise, or that closes over arrays, is simply applied in turn.
        xs: one or more arrays or numbers. Booleans, unsigned integers and those under 32 bits are
            refused, since they overflow easily.
    """
    if not callable(op) and op not in tuple(ops.NAMED):
        names = ", ".join(map(repr, ops.NAMED))
        raise ValueError(f"combine: op must be one of {names} or a binary function, but got {op!r}")
    arrays = _checked(xs)
    shape, dtype = jnp.broadcast_shapes(*(x.shape for x in arrays)), jnp.result_type(*arrays)
    # Python's numbers give a number, which will not widen the arrays that it meets.
    if len(arrays) == 1 or (not shape and all(jax.typeof(x).weak_type for x in arrays)):
        reason = "it has one input" if len(arrays) == 1 else "its inputs are Python numbers"
        return _in_turn(op, arrays, reason, refused=False)

    step: ops.Step | str = f"the kernels take floats, not {dtype}"
    if jnp.issubdtype(dtype, jnp.floating):
        step = ops.from_function(op, wide(dtype), shape) if callable(op) else ops.NAMED[op]
    if isinstance(step, str):
        return _in_turn(op, arrays, step, refused=_settings.current_implementation() == "pallas")

    result, *rest = (x.astype(dtype)[(None,) * (len(shape) - x.ndim)] for x in arrays)
    for start in range(0, len(rest), ops.PIECE - 1):
        end = start + ops.PIECE - 1
        fold = ops.Fold(step, (wide(dtype) if end < len(rest) else dtype).name)  # Round only once.
        [result] = run(fold, result, *rest[start:end])
    return result


def _in_turn(
    op: str | ops.Binary, arrays: list[jax.Array], reason: str, *, refused: bool
) -> jax.Array:
    """The fold as plain JAX, for the `reason` that no op computes it."""
    if refused and not _settings.current().explaining:
        raise NoKernelError(
            f'No Pallas kernel fits this combine: {reason}. The implementation "auto" takes any.'
        )
    result = functools.reduce(op if callable(op) else ops.NAMED[op].function, arrays)
    name = f"combine ({ops.name_of(op) if callable(op) else op}; as plain JAX)"
    return marked(result, name, arrays, "refused" if refused else "xla", reason)


def _checked(xs: tuple[Any, ...]) -> list[jax.Array]:
    if not xs:
        raise ValueError("combine: it needs at least one array, as in combine('add', a, b)")
    if any(isinstance(x, list | tuple | dict) for x in xs):
        raise TypeError("combine: pass each array as its own argument, as in combine(op, *arrays)")
    arrays = [jnp.asarray(x) for x in xs]
    shapes = [x.shape for x in arrays]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"combine: the shapes {', '.join(map(str, shapes))} do not broadcast; counted from "
            "the last axis, sizes must be equal or 1"
        ) from None
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact) and (dtype.kind != "i" or dtype.itemsize < 4):
        raise TypeError(
            f"combine: {dtype} values could wrap around; convert them first, "
            "as in x.astype('float32')"
        )
    return arrays
