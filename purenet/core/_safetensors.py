"""The tensors in the bytes of a safetensors file. `safetensors.numpy` reads no 8-bit floats."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from purenet.core._digests import raw_bytes
from purenet.text import printable

TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "C64": np.complex64,
}


class Tensor(NamedTuple):
    """As it is stored. `source` names its file in messages."""

    source: str
    name: str
    dtype: str
    shape: list[int]
    data: bytes

    def array(self) -> np.ndarray:
        if self.dtype not in TYPES:
            raise ValueError(
                f"{printable(self.source)} holds {self.name!r} as {self.dtype}, a type that "
                "purenet does not read; convert it to float32 in the program that wrote it"
            )
        return np.frombuffer(self.data, TYPES[self.dtype]).reshape(self.shape)


def encode(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> list[Any]:
    """The parts of a file, as views of the arrays. The library would hold two more copies."""
    codes = {np.dtype(dtype): code for code, dtype in TYPES.items()}
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # So each is aligned.
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    ends = itertools.accumulate((arrays[name].nbytes for name in names), initial=0)
    for name, span in zip(names, itertools.pairwise(ends), strict=True):
        array = arrays[name]
        header[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(raw_bytes(arrays[name]) for name in names)]


def decode(content: bytes, source: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors by name, and the metadata. Raises `safetensors.SafetensorError`."""
    import safetensors  # Late: importing purenet loads only jax, numpy and optax.

    stored = safetensors.deserialize(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    tensors = {name: Tensor(source, name, t["dtype"], t["shape"], t["data"]) for name, t in stored}
    return tensors, header.get("__metadata__") or {}
