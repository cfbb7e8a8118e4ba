"""Reads a model that `purenet.export` wrote. It needs jax and nothing else.

Every exported file holds a copy of this module, so that it can be read without purenet:

    import sys; sys.path.append("model.zip")
    from purenet_exported import load
    y = load("model.zip").call(x)

JAX's own `deserialize` would need the flatbuffers package, which jax does not install. Here JAX
exports a stand-in with the same signature, and the stored program takes the stand-in's place.
"""

import dataclasses
import json
import os
import zipfile
from typing import Any

import jax
import jax.numpy as jnp

FORMAT, VERSION = "purenet export", 1
PROGRAM, SIGNATURE = "model.mlirbc", "signature.json"


def load(path: str | os.PathLike[str]) -> jax.export.Exported:
    """The exported model; run it with `.call(x)`, which also works under `jit`."""
    signature, program = _read(os.path.expanduser(path))
    scope = jax.export.SymbolicScope()
    inputs, outputs = (_shapes(signature[side], scope) for side in ("inputs", "outputs"))

    def model(x: Any) -> Any:
        return jax.tree.map(lambda output: jnp.zeros(output.shape, output.dtype), outputs)

    with jax.enable_x64(True):  # So that the signature is the stored one, whatever the flag.
        stand_in = jax.export.export(jax.jit(model), platforms=signature["platforms"])(inputs)
    exported = dataclasses.replace(
        stand_in,
        mlir_module_serialized=program,
        calling_convention_version=signature["calling_convention"],
        module_kept_var_idx=tuple(signature["kept_inputs"]),
        uses_global_constants=signature["uses_global_constants"],
        _get_vjp=None,  # The stand-in's gradient would be a silent zero.
    )
    try:
        exported.mlir_module()  # Else a program that is too new or too old fails only when called.
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(
            f"{path} was exported with jax {signature['jax']}, and jax {jax.__version__} cannot "
            f"read its program; install jax=={signature['jax']}, or export it with this version"
        ) from error
    return exported


def _read(path: str) -> tuple[dict[str, Any], bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            signature = json.loads(archive.read(SIGNATURE))
            if (signature["format"], signature["version"]) == (FORMAT, VERSION):
                return signature, archive.read(PROGRAM)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a model that purenet exported ({error}); export it again"
        ) from None
    raise ValueError(
        f"{path} holds {signature['format']!r} of format version {signature['version']!r}, "
        f"and this reader knows {FORMAT!r} of version {VERSION}; upgrade purenet"
    )


def _shapes(described: Any, scope: jax.export.SymbolicScope) -> Any:
    match described:
        case {"shape": shape, "dtype": dtype}:
            sizes = jax.export.symbolic_shape(",".join(shape), scope=scope) if shape else ()
            return jax.ShapeDtypeStruct(sizes, jnp.dtype(dtype))
        case {"dict": parts}:
            return {name: _shapes(part, scope) for name, part in parts.items()}
        case {"tuple": parts}:
            return tuple(_shapes(part, scope) for part in parts)
        case {"list": parts}:
            return [_shapes(part, scope) for part in parts]
    return None
