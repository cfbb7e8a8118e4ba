"""PyTorch's tensors, from a dict, a safetensors file, shards and their index, or a folder."""

import collections
import contextlib
import functools
import json
import os
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purenet.core import NotSafetensorsError, Tensor, open_tensors
from purenet.text import printable

_INDEX = ".index.json"
ADAPTER = "adapter_config.json"
NO_PICKLES = (
    "a .pt, .pth or .bin file is never unpickled, so write the weights with "
    "safetensors.torch.save_file(net.state_dict(), path), or save_model(net, path) if some are tied"
)


class ProblemsError(ValueError):
    """A title and the problems under it, each on a line of its own that is `printable`."""


class Tensors(collections.UserDict[str, Any]):
    """Reads an array whenever it is asked for. `data` has a tied `Tensor` under all its names."""

    label: str

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        if isinstance(source, Tensors):
            self.label, self.data = source.label, source.data
        elif isinstance(source, Mapping):
            self.label, self.data = "the dict", _in_dict(source)
        elif isinstance(source, str | os.PathLike):
            self.label, self.data = str(source), _in_files(Path(source).expanduser())
        else:
            raise TypeError(
                "expected the path of safetensors, or a dict such as net.state_dict(); "
                f"got {type(source).__name__}"
            )
        self.unused = {tensor.name for tensor in self.data.values()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self.claim(name).read()

    def claim(self, name: str) -> Tensor:
        """Counts a tensor as used."""
        self.unused.discard(self.data[name].name)
        return self.data[name]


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
    # By the name alone: in Hugging Face's cache, every file is a link to another folder.
    if outside := [str(name) for name in names if name.anchor or ".." in name.parts]:
        raise ValueError(
            f"{index} names the shard {outside[0]!r}, which is outside its folder; "
            "put the shards beside the index, and name them so"
        )
    return [name.as_posix() for name in names]


def _in_dict(source: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    by_storage: dict[Hashable, Tensor] = {}  # Tied tensors share one.
    for name, value in source.items():
        if not isinstance(name, str) or not hasattr(value, "shape"):
            raise TypeError(
                "the dict must map PyTorch's names to arrays or tensors, as net.state_dict() does; "
                f"{name!r} is a {type(value).__name__}"
            )
        tensor = Tensor(name, tuple(value.shape), functools.partial(_as_numpy, value))
        storage: Hashable = id(value)
        if hasattr(value, "detach"):
            storage = value.data_ptr(), value.dtype, tensor.shape, value.stride()
        tensors[name] = by_storage.setdefault(storage, tensor)
    return tensors


def _as_numpy(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    is_short = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
    return (value.cpu().float() if is_short else value).numpy(force=True)


def _in_files(path: Path) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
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
        if twice := min(files.keys() & tensors.keys(), default=None):
            raise ValueError(
                f"{files[twice]} and {file} both hold {twice!r}; pass the one file or index to load"
            )
        files |= dict.fromkeys(tensors, file)
        stored |= tensors
        ties |= metadata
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
    shards, unsharded = _shards(indexes[0]), path / indexes[0].name.removesuffix(_INDEX)
    if others := indexes[1:] + [file for file in files if file == unsharded and file not in shards]:
        raise ValueError(
            f"{path} holds both {indexes[0].name} and {others[0].name}; pass the one to load"
        )
    return shards


def _shards(index: Path) -> list[Path]:
    names = shard_names(index)
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise FileNotFoundError(
            f"{index} names the shard {missing[0]!r}, which is missing; put it beside the index"
        )
    return [index.parent / name for name in names]
