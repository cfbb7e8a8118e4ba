"""PyTorch's tensors, from a safetensors file, from shards and their index, or from a folder."""

import json
import os
from pathlib import Path

from purenet.core import Tensor, decode

Tensors = dict[str, Tensor]  # A tied tensor is there under each of its names.
_INDEX = ".index.json"
_NO_PICKLES = (
    "a .pt, .pth or .bin file is never unpickled, so write the weights with "
    "safetensors.torch.save_file(net.state_dict(), path), or save_model(net, path) if some are tied"
)


def read_tensors(path: str | os.PathLike[str]) -> Tensors:
    import safetensors  # Late: importing purenet loads only jax, numpy and optax.

    tensors: Tensors = {}
    ties: dict[str, str] = {}
    for file in _files(Path(path).expanduser()):
        try:
            found, metadata = decode(file.read_bytes(), str(file))
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{file} is not a whole safetensors file ({error}); {_NO_PICKLES}"
            ) from None
        if twice := min(found.keys() & tensors.keys(), default=None):
            raise ValueError(
                f"{tensors[twice].source} and {file} both hold {twice!r}; "
                "pass the one file or index to load"
            )
        tensors |= found
        ties |= metadata
    # `save_model` stores a tied tensor once, and notes its other names in the metadata.
    return {name: tensors[kept] for name, kept in ties.items() if kept in tensors} | tensors


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return _shards(path) if path.suffix == ".json" else [path]
    # Names with a leading dot are what macOS leaves beside each file of an archive.
    files, indexes = (sorted(path.glob(f"[!.]*.safetensors{end}")) for end in ("", _INDEX))
    if not files and not indexes:
        raise FileNotFoundError(f"{path} holds no .safetensors file; {_NO_PICKLES}")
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
    try:
        names = sorted(set(map(Path, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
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
        if not (index.parent / name).is_file():
            raise FileNotFoundError(
                f"{index} names the shard {str(name)!r}, which is missing; put it beside the index"
            )
    return [index.parent / name for name in names]
