"""The safetensors format, and a pytree as such a file. docs/formats.md describes the latter.

The library only checks files here: `safetensors.numpy` reads no 8-bit floats, and makes copies.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core._digests import arrays_sha256, is_key, on_host, raw_bytes
from purenet.core._variables import leaf_name, near_paths, unmatched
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


def encode_tensors(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> list[Any]:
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


def open_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors by name, and its metadata. Each call of `Tensor.array` reads the disk."""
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


FORMAT_VERSION = 1

_STORABLE = {np.dtype(dtype) for dtype in TYPES.values()}
_PYTHON_NUMBERS = (bool, int, float)


class FileError(ValueError):
    """A file cannot be read, or is not the one that was asked for."""

    def __str__(self) -> str:
        return printable(super().__str__())  # It quotes the file's path and content.


class DamagedFileError(FileError):
    """The bytes are not those that were written."""


def encode(tree: Any, notes: Any = None) -> list[Any]:
    """The parts of a file. `notes` is anything that JSON holds. Equal trees give equal bytes."""
    leaves = _by_name(tree)
    arrays = {name: _storable(name, leaf) for name, leaf in leaves.items()}
    content = json.dumps({"structure": _structure(tree, ()), "notes": notes})
    header = {"version": FORMAT_VERSION, "sha256": _checksum(arrays, content), "content": content}
    return encode_tensors(arrays, {"purenet": json.dumps(header)})


@dataclasses.dataclass(frozen=True)
class TreeFile:
    """A decoded file. `source` names it in messages, and `leaves` are by path."""

    source: str
    leaves: dict[str, Any]
    structure: Any
    notes: Any = None

    @classmethod
    def decode(cls, content: bytes, source: str) -> Self:
        """Checks and reads the bytes. A safetensors file from another program gives a flat dict."""
        try:
            with _library() as safetensors:
                stored = dict(safetensors.deserialize(content))
            ours = json.loads(_header(io.BytesIO(content))[1].get("purenet", "null"))
            newer = ours is not None and ours["version"] > FORMAT_VERSION
            arrays = {} if newer or ours is None else _arrays(source, stored)
            whole = ours is None or newer or ours["sha256"] == _checksum(arrays, ours["content"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"{source} is cut short, damaged or no safetensors file ({error}); "
                "copy it again, or use an earlier one"
            ) from None
        if newer:
            raise FileError(
                f"{source} has format version {ours['version']}, and this purenet reads up to "
                f"version {FORMAT_VERSION}; upgrade purenet"
            )
        if not whole:
            raise DamagedFileError(
                f"{source} is damaged: its content does not match its checksum; "
                "copy it again, or use an earlier one"
            )
        if ours is None:
            arrays = _arrays(source, stored)  # Another program's file may have a type that we lack.
            return cls(source, arrays, {"dict": [[name, {"leaf": name}] for name in arrays]})
        inner = json.loads(ours["content"])
        kinds = _kinds(inner["structure"])
        leaves = {name: _revived(array, kinds[name]) for name, array in arrays.items()}
        return cls(source, leaves, inner["structure"], inner["notes"])

    def under(self, name: str) -> Self:
        """The part of a dict that has this name."""
        paths = ((path.partition("/"), leaf) for path, leaf in self.leaves.items())
        leaves = {rest: leaf for (first, _, rest), leaf in paths if first == name}

        def moved(node: Any) -> Any:
            if node is None or "leaf" in node:
                return node and node | {"leaf": node["leaf"].partition("/")[2]}
            return {kind: [[key, moved(n)] for key, n in pairs] for kind, pairs in node.items()}

        structure = moved(dict(self.structure["dict"])[name])
        return dataclasses.replace(self, leaves=leaves, structure=structure)

    def tree(self) -> Any:
        """The pytree in its stored structure: dicts, lists and tuples."""

        def build(node: Any) -> Any:
            if node is None:
                return None
            if "leaf" in node:
                return self.leaves[node["leaf"]]
            ((kind, children),) = node.items()
            built = {key: build(child) for key, child in children}
            return built if kind == "dict" else {"list": list, "tuple": tuple}[kind](built.values())

        return build(self.structure)

    def like(self, like: Any) -> Any:
        """The pytree in the structure and the shardings of `like`, whose leaves must match."""
        wanted = _by_name(like)
        # Adapters of purenet 0.2.0 have no scale. Zeros stand for none, so they take the model's.
        scales = (name for name in wanted if name.rpartition("/")[2] == "lora_scale")
        leaves = {n: np.zeros(wanted[n].shape, wanted[n].dtype) for n in scales} | self.leaves
        missing, unlike, spare = unmatched(leaves, wanted, _type_of)
        if missing:
            near = near_paths(missing[0], spare or leaves)
            raise FileError(f"{self.source} has no leaf {missing[0]!r}{near}")
        if unlike:
            have, need = (_type_of(tree[unlike[0]]) for tree in (leaves, wanted))
            raise FileError(f"{self.source} has {unlike[0]!r} as {have}, but `like` has {need}")
        if spare:
            raise FileError(f"{self.source} has leaves that `like` lacks: {', '.join(spare)}")
        arrays = [_put_like(leaves[name], leaf) for name, leaf in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), arrays)


def _arrays(source: str, stored: Mapping[str, Any]) -> dict[str, np.ndarray]:
    tensors = (Tensor(source, n, t["dtype"], t["shape"], t["data"]) for n, t in stored.items())
    return dict(sorted((tensor.name, tensor.array()) for tensor in tensors))


def _by_name(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := leaf_name(path)) in leaves or name == "__metadata__":
            raise ValueError(f"the name {name!r} is taken twice; rename one of its keys")
        leaves[name] = leaf
    return leaves


def _storable(name: str, leaf: Any) -> np.ndarray:
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{name!r} would lose its mask; save its .data and .mask as two leaves")
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic, *_PYTHON_NUMBERS)):
        array = on_host(leaf)
        if (native := array.dtype.newbyteorder("=")) in _STORABLE:
            return array.astype(native, copy=False)
    raise TypeError(
        f"cannot save {name or 'the tree'!r}, which is {_type_of(leaf)}; leaves must be numbers, "
        "keys, or arrays of bool, integers, floats or complex64"
    )


def _structure(node: Any, path: tuple[Any, ...]) -> Any:
    """Gives JSON: None, {"leaf": path, "kind": ...}, or {"dict" | "list" | "tuple": pairs}."""
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if node is None:
        return None
    if children and not children[0][0]:
        return {"leaf": leaf_name(path), "kind": _kind(node)}
    pairs = [[_key(steps[0]), _structure(child, (*path, *steps))] for steps, child in children]
    return {type(node).__name__ if type(node) in (list, tuple) else "dict": pairs}


def _key(step: Any) -> str | int:
    key = getattr(step, "key", getattr(step, "idx", None))
    key = key.item() if isinstance(key, np.integer) else key
    return key if isinstance(key, int) else leaf_name((step,))


def _kind(leaf: Any) -> str:
    if is_key(leaf):
        return f"key {jax.random.key_impl(leaf)}"
    if isinstance(leaf, jax.Array):
        return "jax"
    return "python" if type(leaf) in _PYTHON_NUMBERS else "numpy"


def _kinds(node: Any) -> Mapping[str, str]:
    if node is not None and "leaf" in node:
        return {node["leaf"]: node["kind"]}
    children = [child for pairs in (node or {}).values() for _, child in pairs]
    return {name: kind for child in children for name, kind in _kinds(child).items()}


def _revived(array: np.ndarray, kind: str) -> Any:
    if kind.startswith("key "):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=kind.removeprefix("key "))
    return _on_device(array) if kind == "jax" else array.item() if kind == "python" else array


def _on_device(array: Any) -> Any:
    """Puts the array on a device, unless JAX would round it, as it does float64 by default."""
    if isinstance(array, jax.Array):
        return array
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array


def _put_like(value: Any, like: Any) -> Any:
    if type(like) in _PYTHON_NUMBERS:
        return type(like)(value)
    value = value if hasattr(value, "dtype") else np.asarray(value)
    if isinstance(like, np.ndarray | np.generic):
        return np.array(value)
    sharding = getattr(like, "sharding", None)
    if sharding is not None and getattr(like, "committed", True):
        return jax.device_put(value, sharding)
    return _on_device(value)


def _type_of(leaf: Any) -> str:
    leaf = np.asarray(leaf) if type(leaf) in _PYTHON_NUMBERS else leaf
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    return f"a {type(leaf).__name__}"


def _checksum(arrays: Mapping[str, np.ndarray], content: str) -> str:
    digest = arrays_sha256((name, arrays[name]) for name in sorted(arrays))
    return hashlib.sha256((digest + content).encode()).hexdigest()
