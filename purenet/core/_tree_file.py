"""The safetensors format, and a pytree as such a file. docs/formats.md describes the latter.

The library only checks files here: `safetensors.numpy` reads no 8-bit floats, and makes copies.
"""

import dataclasses
import functools
import hashlib
import io
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core._arrays import is_key, on_host, raw_bytes
from purenet.core._variables import arrays_sha256, leaf_name, near_paths, unmatched
from purenet.text import printable

FORMAT_VERSION = 1
_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "C64": np.complex64,
}
_CODES = {np.dtype(dtype): code for code, dtype in _TYPES.items()}
_PYTHON_NUMBERS = (bool, int, float)


class FileError(ValueError):
    """A file cannot be read, or is not the one that was asked for."""

    def __str__(self) -> str:
        return printable(super().__str__())  # It quotes the file's path and content.


class DamagedFileError(FileError):
    """The bytes are not those that were written."""


class NotSafetensorsError(ValueError):
    """A file is cut short, damaged or of another format. Its message is the library's reason."""


class Tensor(NamedTuple):
    """An array that is read only when it is asked for."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def encode_tensors(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> list[Any]:
    """The parts of a file, as views of the arrays. The library would hold two more copies."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # So each is aligned.
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    ends = itertools.accumulate((arrays[name].nbytes for name in names), initial=0)
    for name, span in zip(names, itertools.pairwise(ends), strict=True):
        array = arrays[name]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(raw_bytes(arrays[name]) for name in names)]


def open_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors by name, and its metadata."""
    import safetensors

    # The library checks the table against the file. Its map of the file would count as a copy of
    # all the weights, so it reads none of them.
    try:
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            table, metadata = _header(file)
            start = file.tell()
    except safetensors.SafetensorError as error:
        raise NotSafetensorsError(str(error)) from None

    def read(name: str) -> np.ndarray:
        first, end = table[name]["data_offsets"]
        with path.open("rb") as file:
            file.seek(start + first)
            return _array(str(path), name, table[name] | {"data": file.read(end - first)})

    tensors = (Tensor(n, tuple(table[n]["shape"]), functools.partial(read, n)) for n in table)
    return {tensor.name: tensor for tensor in tensors}, metadata


def _header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, str]]:
    """Reads the table of tensors and the metadata, up to the first byte of data."""
    table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return table, table.pop("__metadata__", None) or {}


def _array(source: str, name: str, entry: Mapping[str, Any]) -> np.ndarray:
    if entry["dtype"] not in _TYPES:
        raise FileError(
            f"{source} holds {name!r} as {entry['dtype']}, a type that purenet does not read; "
            "convert it to float32 in the program that wrote it"
        )
    return np.frombuffer(entry["data"], _TYPES[entry["dtype"]]).reshape(entry["shape"])


def encode(tree: Any, notes: Any = None) -> list[Any]:
    """The parts of a file. `notes` is anything that JSON holds. Equal trees give equal bytes."""
    arrays = {name: _storable(name, leaf) for name, leaf in _by_name(tree).items()}
    content = json.dumps({"structure": _structure(tree, ()), "notes": notes})
    header = {"version": FORMAT_VERSION, "sha256": _checksum(arrays, content), "content": content}
    return encode_tensors(arrays, {"purenet": json.dumps(header)})


@dataclasses.dataclass(frozen=True)
class TreeFile:
    """A decoded file. `source` names it in messages, and `leaves` are by path, less `prefix`."""

    source: str
    leaves: dict[str, Any]
    structure: Any
    notes: Any = None
    prefix: str = ""

    @classmethod
    def decode(cls, content: bytes, source: str) -> Self:
        """Checks and reads the bytes. A safetensors file from another program gives a flat dict."""
        import safetensors

        advice = "copy it again, or use an earlier one"
        try:
            stored = sorted(safetensors.deserialize(content))
            ours = json.loads(_header(io.BytesIO(content))[1].get("purenet", "null"))
            if ours is not None and ours["version"] > FORMAT_VERSION:
                raise FileError(
                    f"{source} has format version {ours['version']}, and this purenet reads up to "
                    f"version {FORMAT_VERSION}; upgrade purenet"
                )
            leaves = {name: _array(source, name, entry) for name, entry in stored}
            if ours is None:
                return cls(source, leaves, {"dict": [[name, {"leaf": name}] for name in leaves]})
            if ours["sha256"] != _checksum(leaves, ours["content"]):
                raise DamagedFileError(
                    f"{source} is damaged: its content does not match its checksum; {advice}"
                )
        except FileError:
            raise
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"{source} is cut short, damaged or no safetensors file ({error}); {advice}"
            ) from None

        inner = json.loads(ours["content"])
        _built(inner["structure"], functools.partial(_revive, leaves))
        return cls(source, leaves, inner["structure"], inner["notes"])

    def under(self, name: str) -> Self:
        """The part of a dict that has this name."""
        paths = ((path.partition("/"), leaf) for path, leaf in self.leaves.items())
        leaves = {rest: leaf for (first, _, rest), leaf in paths if first == name}
        structure = dict(self.structure["dict"])[name]
        return type(self)(self.source, leaves, structure, self.notes, f"{self.prefix}{name}/")

    def tree(self) -> Any:
        """The pytree in its stored structure: dicts, lists and tuples."""
        return _built(self.structure, lambda leaf, **_: self.leaves[leaf[len(self.prefix) :]])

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
        if (native := array.dtype.newbyteorder("=")) in _CODES:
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


def _built(node: Any, make: Callable[..., Any]) -> Any:
    """The inverse of `_structure`, with `make(leaf=path, kind=kind)` for each leaf."""
    if node is None:
        return None
    if "leaf" in node:
        return make(**node)
    [(kind, children)] = node.items()
    built = {key: _built(child, make) for key, child in children}
    return built if kind == "dict" else {"list": list, "tuple": tuple}[kind](built.values())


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


def _revive(leaves: dict[str, Any], leaf: str, kind: str) -> None:
    """Turns a stored array back into the kind of leaf that it was."""
    array = leaves[leaf]
    if kind.startswith("key "):
        leaves[leaf] = jax.random.wrap_key_data(jnp.asarray(array), impl=kind.removeprefix("key "))
    elif kind == "python":
        leaves[leaf] = array.item()
    elif kind == "jax":
        leaves[leaf] = _put_like(array, None)


def _put_like(value: Any, like: Any) -> Any:
    """The value where `like` is. By default it goes to a device, unless JAX would round it."""
    if type(like) in _PYTHON_NUMBERS:
        return type(like)(value)
    value = value if hasattr(value, "dtype") else np.asarray(value)
    if isinstance(like, np.ndarray | np.generic):
        return np.array(value)
    sharding = getattr(like, "sharding", None)
    if sharding is not None and getattr(like, "committed", True):
        return jax.device_put(value, sharding)
    if isinstance(value, jax.Array) or jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return value
    return jax.device_put(value)


def _type_of(leaf: Any) -> str:
    leaf = np.asarray(leaf) if type(leaf) in _PYTHON_NUMBERS else leaf
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    return f"a {type(leaf).__name__}"


def _checksum(arrays: Mapping[str, np.ndarray], content: str) -> str:
    digest = arrays_sha256((name, arrays[name]) for name in sorted(arrays))
    return hashlib.sha256((digest + content).encode()).hexdigest()
