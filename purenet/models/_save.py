"""`save`: a published model's folder, as transformers and timm read it."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from purenet.core import Variables, encode_tensors, leaves_by_path, make_folder
from purenet.interop import ADAPTER, METADATA, printable_errors, save_torch, shard_names
from purenet.layers import Layer
from purenet.models._family import CONFIG, GENERATION, PREPROCESSOR, Config, Family
from purenet.models._files import INDEX, UNFINISHED, WEIGHTS, Folder

_BESIDE = (GENERATION, PREPROCESSOR)
_SETTINGS_KEY = "purenet_settings_sha256"
"""In the weights' metadata: the digest of the config and the other settings that the model had."""


@printable_errors()
def save(
    folder: str | os.PathLike[str], model: Layer, params: Variables, state: Variables | None = None
) -> None:
    """Writes `config.json` and `model.safetensors`, which `load`, transformers and timm open.

    They replace an earlier model in the folder, with its settings, and all other files stay. A
    save that fails leaves the earlier model whole. Weights keep their types.

        pn.models.save("tuned", model, result.params, result.state)
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(
            f"the folder comes first, as in save(folder, model, params, state); "
            f"got {type(folder).__name__}"
        )
    if isinstance(params, Mapping) and any("lora_" in path for path in leaves_by_path(params)):
        raise ValueError(
            "these params hold adapters, which transformers and timm would not read; "
            "write save(folder, *pn.merge_lora(model, params), state)"
        )
    if not isinstance(model, Family):
        raise TypeError(
            f"expected a model as pn.models.load gives it, got {type(model).__name__}; "
            "for another, use pn.save_torch or pn.save"
        )
    folder = Path(folder).expanduser()
    tensors = save_torch(None, model, params, state, model.example, model.names, tanh_gelu=True)
    settings = json.loads(model.published) | {CONFIG: _with_type(model.to_config(), tensors)}
    weights = encode_tensors(tensors, METADATA | {_SETTINGS_KEY: _digest(settings)})
    with _alone_in(folder):
        changes = _changes(Folder(folder), settings, weights)
        try:
            _replace(folder, changes)
        except OSError as error:
            reason = f"{folder} was not saved, and an earlier model is whole: {error}"
            failure = OSError(reason)
            failure.errno = error.errno
            raise failure from error


def _changes(folder: Folder, settings: Config, weights: list[Any]) -> dict[str, list[Any] | None]:
    """The parts of each file to write, or None for one to delete. The config, if any, is last."""
    try:
        config = folder.settings(CONFIG)
    except ValueError:
        config = {}
    if config is not None and not config.keys() & {"model_type", "architecture"}:
        raise FileExistsError(
            f"{folder.find(CONFIG)} describes no model, and would be lost; save to another folder"
        )
    if folder.find(ADAPTER):
        raise FileExistsError(
            f"{folder.source} holds an adapter of peft's, {ADAPTER}, which transformers would "
            "apply to this model; move the adapter's files away, or save to another folder"
        )
    changes: dict[str, list[Any] | None] = {WEIGHTS: weights}
    if index := folder.find(INDEX):
        shards = [name for name in shard_names(index) if name.endswith(".safetensors")]
        changes = dict.fromkeys([*shards, INDEX]) | changes
    # Settings that no other model brought are the user's own, such as a processor's, and stay.
    is_another = _earlier_digest(folder, config) not in (None, _digest(settings))
    for name in _BESIDE:
        if name in settings and (is_another or not folder.find(name)):
            changes[name] = [_text(settings[name])]
        elif is_another:
            changes[name] = None
    # New weights alone, as after each epoch, take one rename.
    if len(changes) > 1 or config != json.loads(_text(settings[CONFIG])):
        changes[CONFIG] = [_text(settings[CONFIG])]
    return changes


def _text(settings: Config) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _earlier_digest(folder: Folder, config: Config | None) -> str | None:
    """That of the settings of the model in the folder, if there is one."""
    import safetensors  # Late: importing purenet loads only jax, numpy and optax.

    if weights := folder.find(WEIGHTS):
        with (
            contextlib.suppress(safetensors.SafetensorError, KeyError),
            safetensors.safe_open(weights, "numpy") as file,
        ):
            return (file.metadata() or {})[_SETTINGS_KEY]
    return _digest({CONFIG: config}) if config or weights or folder.find(INDEX) else None


def _digest(settings: Config) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _with_type(config: Config, tensors: Mapping[str, np.ndarray]) -> Config:
    """transformers rounds the weights to the config's type, so that must hold them all."""
    if "model_type" not in config:
        return config
    types = {tensor.dtype for tensor in tensors.values()}
    name = types.pop().name if len(types) == 1 else jnp.result_type(*types).name
    return config | {"dtype": name, "torch_dtype": name}  # Before version 4.56 it read the second.


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Makes the folder, and waits for other saves to it, where the system has such a lock."""
    make_folder(folder)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _replace(folder: Path, changes: Mapping[str, list[Any] | None]) -> None:
    """Writes all files aside, and only then renames them.

    The earlier config goes first and the new one comes last, so at no moment does the folder open
    as a mixture of two models. An error undoes the renames.
    """

    def aside() -> Path:
        return folder / UNFINISHED.replace("*", uuid.uuid4().hex)

    new = {name: aside() for name, parts in changes.items() if parts is not None}
    old = {name: aside() for name in reversed(list(changes)) if (folder / name).is_file()}
    renames = [(folder / name, path) for name, path in old.items()] if len(changes) > 1 else []
    renames += [(path, folder / name) for name, path in new.items()]
    try:
        for name, path in new.items():
            with path.open("xb") as file:
                if name in old:
                    shutil.copymode(folder / name, path)
                file.writelines(changes[name] or [])
                file.flush()
                os.fsync(file.fileno())
        with contextlib.ExitStack() as undo:
            for source, target in renames:
                source.replace(target)
                if (source, target) != renames[-1]:  # That one completes the new model.
                    undo.callback(target.replace, source)
            undo.pop_all()
    except BaseException:
        for path in new.values():
            path.unlink(missing_ok=True)
        raise
    for path in folder.glob(UNFINISHED):  # The earlier model, and what killed saves have left.
        with contextlib.suppress(OSError):
            path.unlink()
