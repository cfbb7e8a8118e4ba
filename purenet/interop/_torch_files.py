"""PyTorch's tensors, from a dict, a safetensors file, shards and their index, or a folder."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purenet.core import NotSafetensorsError, open_tensors
from purenet.text import printable

_INDEX = ".index.json"
ADAPTER = "adapter_config.json"
NO_PICKLES = (
    "a .pt, .pth or .bin file is never unpickled, so write the weights with "
    "safetensors.torch.save_file(net.state_dict(), path), or save_model(net, path) if some are tied"
)


class ProblemsError(ValueError):
    """A title and the problems under it, each on a line of its own that is `printable`."""


class _Stored(NamedTuple):
    """Tied tensors have the same `storage`."""

    name: str
    storage: Hashable
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class Tensors(Mapping[str, np.ndarray]):
    """Reads a tensor whenever it is asked for, and keeps none. A tied one has all its names."""

    label: str
    _stored: dict[str, _Stored]

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self._used: set[Hashable] = set()
        if isinstance(source, Tensors):
            self.label, self._stored = source.label, source._stored
        elif isinstance(source, Mapping):
            self.label = "the dict"
            self._stored = {n: _held(n, value) for n, value in source.items()}
        elif isinstance(source, str | os.PathLike):
            self.label, self._stored = str(source), _in_files(Path(source).expanduser())
        else:
            raise TypeError(
                "expected the path of safetensors, or a dict such as net.state_dict(); "
                f"got {type(source).__name__}"
            )

    def __getitem__(self, name: str) -> np.ndarray:
        self.claim(name)
        return self._stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def claim(self, name: str) -> tuple[int, ...]:
        """Counts a tensor as used, and gives its shape."""
        self._used.add(self._stored[name].storage)
        return self._stored[name].shape

    def unused(self) -> list[str]:
        return sorted({t.name for t in self._stored.values() if t.storage not in self._used})


def adapter_error(source: object) -> ValueError:
    return ValueError(
        f"{source} holds an adapter of peft's, {ADAPTER}, which transformers applies; apply it "
        f"with pn.models.load(base, adapter={str(source)!r}), fold it in with peft's "
        "merge_and_unload(), or move the adapter's files away for the model without it"
    )


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Spells out the control characters that names and files bring into an error."""
    try:
        yield
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause: BaseException | None = error
        while cause is not None:  # A traceback shows the causes too.
            if cause.args == (str(cause),) and not isinstance(cause, ProblemsError):
                cause.args = (printable(str(cause)),)
            cause = cause.__cause__
        raise


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(map(Path, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{index} is no index of shards, whose weight_map gives each tensor's file "
            f"({error!r}); pass a model.safetensors{_INDEX}, or a .safetensors file"
        ) from None
    for name in names:
        # By the name alone: in Hugging Face's cache, every file is a link to another folder.
        if name.anchor or ".." in name.parts:
            raise ValueError(
                f"{index} names the shard {str(name)!r}, which is outside its folder; "
                "put the shards beside the index, and name them so"
            )
    return [name.as_posix() for name in names]


def _held(name: str, value: Any) -> _Stored:
    if not isinstance(name, str) or not hasattr(value, "shape"):
        raise TypeError(
            f"the dict must map PyTorch's names to arrays or tensors, as net.state_dict() does; "
            f"{name!r} is a {type(value).__name__}"
        )
    if not hasattr(value, "detach"):
        return _Stored(name, id(value), value.shape, functools.partial(np.asarray, value))

    def read() -> np.ndarray:
        tensor = value.detach().cpu()
        is_short = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_short else tensor).numpy()  # PyTorch exports no bfloat16.

    shape = tuple(value.shape)
    return _Stored(name, (value.data_ptr(), shape, value.stride()), shape, read)


def _in_files(path: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    files: dict[str, Path] = {}
    ties: dict[str, str] = {}
    for file in _files(path):
        try:
            tensors, metadata = open_tensors(file)
        except NotSafetensorsError as error:
            raise ValueError(
                f"{file} is not a whole safetensors file ({error}). If it was cut short, fetch it "
                f"again; {NO_PICKLES}"
            ) from None
        ties |= metadata
        for name, tensor in tensors.items():
            if files.setdefault(name, file) != file:
                raise ValueError(
                    f"{files[name]} and {file} both hold {name!r}; "
                    "pass the one file or index to load"
                )
            stored[name] = _Stored(name, name, tuple(tensor.shape), tensor.array)
    # `save_model` stores a tied tensor once, and notes its other names in the metadata.
    return {name: stored[kept] for name, kept in ties.items() if kept in stored} | stored


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return _shards(path) if path.suffix == ".json" else [path]
    if (path / ADAPTER).is_file():
        raise adapter_error(path)
    # Names with a leading dot are what macOS leaves beside each file of an archive.
    files, indexes = (sorted(path.glob(f"[!.]*.safetensors{end}")) for end in ("", _INDEX))
    if not files and not indexes:
        raise FileNotFoundError(f"{path} holds no .safetensors file; {NO_PICKLES}")
    if not indexes:
        return files
    shards = _shards(indexes[0])
    unsharded = path / indexes[0].name.removesuffix(_INDEX)
    if others := indexes[1:] + [file for file in files if file == unsharded and file not in shards]:
        raise ValueError(
            f"{path} holds both {indexes[0].name} and {others[0].name}; pass the one to load"
        )
    return shards


def _shards(index: Path) -> list[Path]:
    names = shard_names(index)
    for name in names:
        if not (index.parent / name).is_file():
            raise FileNotFoundError(
                f"{index} names the shard {name!r}, which is missing; put it beside the index"
            )
    return [index.parent / name for name in names]
