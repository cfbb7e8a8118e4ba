"""The tensors in the bytes of a safetensors file. `safetensors.numpy` reads no 8-bit floats."""

import contextlib
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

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


class NotSafetensorsError(ValueError):
    """A file is cut short, damaged or of another format. Its message is the library's reason."""


class Tensor(NamedTuple):
    """A tensor as it is stored. `source` names its file in messages, and `data` gives its bytes."""

    source: str
    name: str
    dtype: str
    shape: Sequence[int]
    data: bytes | Callable[[], bytes]

    def array(self) -> np.ndarray:
        if self.dtype not in TYPES:
            raise ValueError(
                f"{printable(self.source)} holds {self.name!r} as {self.dtype}, a type that "
                "purenet does not read; convert it to float32 in the program that wrote it"
            )
        data = self.data() if callable(self.data) else self.data
        return np.frombuffer(data, TYPES[self.dtype]).reshape(self.shape)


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
    """The tensors by name, and the metadata, from the bytes of a whole file."""
    with _library() as safetensors:
        stored = safetensors.deserialize(content)
    tensors = {name: Tensor(source, name, t["dtype"], t["shape"], t["data"]) for name, t in stored}
    return tensors, _header(io.BytesIO(content))[1]


def open_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """As `decode`, but a tensor is read from the file whenever its `array` is asked for."""
    # The library checks the table against the file. Its map of the file would count as a copy of
    # all the weights, so it reads none of them.
    with path.open("rb") as file, _library() as safetensors, safetensors.safe_open(path, "numpy"):
        table, metadata = _header(file)
        start = file.tell()

    def read(first: int, end: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start + first)
            return file.read(end - first)

    def tensor(name: str, entry: Mapping[str, Any]) -> Tensor:
        data = functools.partial(read, *entry["data_offsets"])
        return Tensor(str(path), name, entry["dtype"], tuple(entry["shape"]), data)

    return {name: tensor(name, entry) for name, entry in table.items()}, metadata


def _header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, str]]:
    """Reads the table of tensors and the metadata, up to the first byte of data."""
    table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return table, table.pop("__metadata__", None) or {}


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    import safetensors  # Late: importing purenet loads only jax, numpy and optax.

    try:
        yield safetensors
    except safetensors.SafetensorError as error:
        raise NotSafetensorsError(str(error)) from None
