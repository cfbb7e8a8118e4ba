"""Lets `explain` see a call that is computed as plain JAX, and so leaves no op in the program.

Only `explain`'s own trace holds these marks. A mark is an identity, and derivatives inherit it.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from purenet.core import unsharded
from purenet.kernels import _settings
from purenet.kernels._op import Shaped

mark = Primitive("purenet_plain")


def marked(result: Any, name: str, arrays: Sequence[Shaped], reason: str, refused: bool) -> Any:
    """`result`, with a note for `explain`. `refused` says that the call would have raised."""
    settings = _settings.current()
    if not settings.explaining:
        return result
    note = {"name": name, "arrays": unsharded(arrays), "reason": reason, "refused": refused}
    return jax.tree.map(lambda leaf: mark.bind(leaf, settings=settings, **note), result)


def _jvp(primals: Any, tangents: Any, **note: Any) -> tuple[jax.Array, jax.Array]:
    return mark.bind(*primals, **note), mark.bind(*tangents, **_as("tangent", note))


def _as(derivative: str, note: dict[str, Any]) -> dict[str, Any]:
    op, details = note["name"].split(" (", 1)
    return {**note, "name": f"{op.split()[0]} {derivative} ({details}"}


mark.def_impl(lambda x, **note: x)
mark.def_abstract_eval(lambda x, **note: x)
mlir.register_lowering(mark, lambda context, x, **note: [x])
batching.defvectorized(mark)
ad.primitive_jvps[mark] = _jvp
ad.primitive_transposes[mark] = lambda cotangent, x, **note: [
    mark.bind(ad.instantiate_zeros(cotangent), **_as("gradient", note))
]
