"""`export`: a model's inference as StableHLO, for any batch size."""

import contextlib
import inspect
import io
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import Variables, shapes_of, write_atomically
from purenet.interop import _exported
from purenet.layers import LayerLike, as_layer, infer


def export(
    model: LayerLike,
    params: Variables,
    x: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    state: Variables | None = None,
    platforms: Sequence[str] = ("cpu", "cuda"),
) -> jax.export.Exported:
    """Inference on inputs like x, with the weights inside and the first axis left open.

    The ops of `pn.kernels` take their plain XLA form. A leaf that the model lacks is refused.

        pn.export(model, params, images[:1], "model.zip", state=state)

    Args:
        x: an input, or its shapes. The first axis of each array is the batch.
        path: a zip file to write, which `load_exported` reads and which runs where only jax is
            installed. An older jax often cannot read the program of a newer one.
        platforms: those for which the program is lowered.
    """
    platforms = [platforms] if isinstance(platforms, str) else list(platforms)
    shapes = jax.eval_shape(lambda x: x, shapes_of("x", x))
    sizes = [leaf.shape for leaf in jax.tree.leaves(shapes)]
    if len({shape[0] for shape in sizes if shape}) != 1:
        raise ValueError(f"the arrays of x must share their first axis, the batch, got {sizes}")
    [batch] = jax.export.symbolic_shape("batch")
    inputs = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape and (batch, *a.shape[1:]), a.dtype), shapes
    )
    params, state = jax.device_get((params, state))  # So that the program needs one device.
    layer = as_layer(model)

    def outputs(x: Any) -> Any:
        return layer(params, x, state=state)

    with kernels.implementation("xla"), _without_file_names():
        # Mistakes that have nothing to do with the batch show here.
        jax.eval_shape(lambda x: infer(layer, params, state, x), shapes)
        try:
            exported = jax.export.export(jax.jit(outputs), platforms=platforms)(inputs)
        except Exception as error:
            error.add_note(
                "An exported model's batch size is a symbol: it can go into shapes, but not into "
                "range(), int() or an if. Nor can the model call back into Python."
            )
            raise
    if path is not None:
        write_atomically(path, _archive(exported, inputs))
    return exported


def load_exported(path: str | os.PathLike[str]) -> jax.export.Exported:
    """The model that `export` wrote. No Python in the file is run, and it has no gradient.

    The batch may have any size.

        logits = pn.load_exported("model.zip").call(images)
    """
    return _exported.load(path)


@contextlib.contextmanager
def _without_file_names() -> Iterator[None]:
    """JAX would store the path of each source file, home folder included, in the program."""
    before = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)


def _archive(exported: jax.export.Exported, inputs: Any) -> bytes:
    signature = {
        "format": _exported.FORMAT,
        "version": _exported.VERSION,
        "jax": jax.__version__,
        "inputs": _described(inputs),
        "outputs": _described(jax.tree.unflatten(exported.out_tree, exported.out_avals)),
        "platforms": exported.platforms,
        "calling_convention": exported.calling_convention_version,
        "kept_inputs": exported.module_kept_var_idx,
        "uses_global_constants": exported.uses_global_constants,
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # A `ZipInfo` has no date, so the bytes repeat.
        archive.writestr(zipfile.ZipInfo(_exported.SIGNATURE), json.dumps(signature, indent=1))
        archive.writestr(zipfile.ZipInfo(_exported.PROGRAM), exported.mlir_module_serialized)
        archive.writestr(zipfile.ZipInfo("purenet_exported.py"), inspect.getsource(_exported))
    return content.getvalue()


def _described(tree: Any) -> Any:
    if tree is None:
        return None
    if type(tree) in (tuple, list):
        return {type(tree).__name__: [_described(part) for part in tree]}
    if type(tree) is dict and all(isinstance(name, str) for name in tree):
        return {"dict": {name: _described(part) for name, part in tree.items()}}
    if not isinstance(getattr(tree, "dtype", None), np.dtype):
        raise TypeError(
            "a stored model takes and gives arrays of numbers, in tuples, lists and dicts with "
            f"string keys, not {type(tree).__name__}; convert it in a layer at that end"
        )
    return {"shape": [str(size) for size in tree.shape], "dtype": tree.dtype.name}
