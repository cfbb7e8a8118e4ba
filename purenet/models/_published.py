"""`load` and `save`: models and adapters in folders, as transformers, timm and peft have them."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from purenet import interop
from purenet.core import (
    NotSafetensorsError,
    Variables,
    as_paths,
    check_count,
    encode_tensors,
    flush_folder,
    is_whole,
    leaves_by_path,
    make_folder,
    open_tensors,
    staged,
)
from purenet.layers import Layer, LoRA
from purenet.models._bert import Bert
from purenet.models._family import (
    CONFIG,
    GENERATION,
    MOST_SIZE,
    PREPROCESSOR,
    Config,
    Family,
    unnamed_classes,
)
from purenet.models._files import INDEX, UNFINISHED, WEIGHTS, Folder, open_source
from purenet.models._language import CLASSIFIER, GPT2, TAGGER, Llama, TextModel
from purenet.models._lora import BASE_SETTING, Adapter, check_peft, from_peft, peft_classes, to_peft
from purenet.models._resnet import ResNet
from purenet.models._vit import ViT

FAMILIES: tuple[type[Family], ...] = (ResNet, ViT, GPT2, Llama, Bert)
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_BASE_KEY = "purenet_base_sha256"
_BESIDE = (GENERATION, PREPROCESSOR)
_SETTINGS_KEY = "purenet_settings_sha256"
"""In the weights' metadata: the digest of the config and the other settings that the model had."""


@interop.printable_errors()
def load(
    source: str | os.PathLike[str],
    *,
    classes: int | Sequence[str] | None = None,
    per_token: bool = False,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    compute: DTypeLike | None = None,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    ignore_settings: str | Iterable[str] = (),
) -> tuple[Any, Variables, Variables]:
    """`(model, params, state)` of a published `ResNet`, `ViT`, `Bert`, `GPT2` or `Llama`.

    Only JSON and safetensors are read, so no pickle and no code of a repository runs. A setting
    that is not implemented is refused by name, and so is a source with an adapter of peft's. A
    model has at most 10,000 blocks. A head's size, an image's side, `cardinality` and `base_width`
    are at most 65,536, `max_position_embeddings` fits an int32, and any other size is at most 2^24.

        model, params, state = pn.models.load("timm/resnet18.a1_in1k", classes=7)

    Args:
        source: a folder with `config.json` and safetensors, or else a name on the Hugging Face Hub,
            which needs `purenet[hub]`. A name whose first part exists here counts as a mistyped
            path, unless it is in the cache or has a `revision`. A model that is whole in the cache
            loads from there if the Hub refuses access or does not answer within 3 seconds, and
            under `PURENET_OFFLINE=1`. Any other failure raises `OSError` with the Hub's status.
        classes: how many outputs a new layer "head" gets, or their names, which `save` stores.
            With 0 there is no head, and the model gives features.
        per_token: whether a `Bert` has the new classes for each token, as a tagger does. A
            published tagger stays one.
        seed: from which the new head is drawn.
        dtype: the type of the published params, such as "bfloat16". By default float32.
        compute: the dtype in which the model computes and gives its outputs, such as "bfloat16".
            The params keep theirs, so what trains stays float32.
        adapter: a folder or a name with one of peft's LoRA adapters. The model is then as `pn.lora`
            gives it, with any head or other weights that the adapter brings. Variants such as DoRA
            are refused. So is an adapter of another base: by its shapes, and for one that
            `save_adapter` wrote by the base's weights, unless `ignore_settings` has
            "base_model_name_or_path".
        revision: a branch, a tag or a commit of the name. A commit always gives the same weights.
        ignore_settings: keys of the config, or patterns, that you know to change no result.
    """
    labels, files = _labels(classes), open_source(source, revision)
    config, ignored = files.config(), as_paths(ignore_settings)
    peft = Adapter({}, {}, []) if adapter is None else _adapter(adapter, ignored)
    if labels is None and (count := peft_classes(peft.config, peft.tensors)) is not None:
        labels = unnamed_classes(count)
    task = peft.config.get("task_type")
    per_token = per_token or task == "TOKEN_CLS"
    try:
        family = _family(config)
        if per_token and (family is not Bert or not labels):
            raise ValueError("per_token is implemented only for a Bert with classes=")
        if labels is not None:
            if per_token or task == "SEQ_CLS":
                config["architectures"] = [TAGGER if per_token else CLASSIFIER]
            config = family.with_classes(config, labels)
        model = family.from_config(config, ignored)
        _ = model.example  # It reads the sizes.
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"{CONFIG} of {files.source}: {error}") from error
    if adapter is None and files.find(interop.ADAPTER):
        raise interop.adapter_error(files.source)
    beside = {name: files.settings(name) for name in family.BESIDE}
    published = {CONFIG: config} | {name: own for name, own in beside.items() if own is not None}
    model = dataclasses.replace(model, compute=compute, published=json.dumps(published))
    weights_file = str(files.weights().absolute())
    model = dataclasses.replace(model, source=files.source, weights_file=weights_file)
    params, state = _weights(model, labels is not None, peft.tensors, seed=seed, dtype=dtype)
    if adapter is None:
        return model, params, state
    try:
        return *from_peft(model, params, peft), state
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"the adapter {adapter} does not fit {files.source}: {error}") from error


def _adapter(source: str | os.PathLike[str], ignored: tuple[str, ...]) -> Adapter:
    files = open_source(source, None)
    if (config := files.settings(interop.ADAPTER)) is None:
        raise files.lacks(interop.ADAPTER, "pass the folder that peft or save_adapter wrote")
    check_peft(config, ignored)
    if (path := files.find(_ADAPTER_WEIGHTS)) is None:
        raise files.lacks(_ADAPTER_WEIGHTS, interop.NO_PICKLES)
    digests = "" if BASE_SETTING in ignored else open_tensors(path)[1].get(_BASE_KEY, "")
    return Adapter(config, interop.Tensors(path), digests.split())


def _weights(
    model: Family, has_new_head: bool, adapter: Mapping[str, np.ndarray], **options: Any
) -> tuple[Variables, Variables]:
    tensors = interop.Tensors(model.weights_file)
    if model.depth > len(tensors):  # The trace of so many blocks would take long.
        raise ValueError(
            f"{CONFIG} of {model.source} describes {model.depth} blocks, but the weights have only "
            f"{len(tensors)} tensors; they belong to another model"
        )
    names, tied, ignore = model.names, model.tied, [*model.UNUSED, *model.tied]
    if not any(name.startswith(model.prefix) for name in tensors):
        names = {path: name.removeprefix(model.prefix) for path, name in names.items()}
        tied = {copy: name.removeprefix(model.prefix) for copy, name in tied.items()}
    if any(name.endswith("LayerNorm.gamma") for name in tensors):  # As BERT's first files have it.
        norms = {path: name for path, name in names.items() if path.endswith("norm")}
        for leaf, old in (("scale", "gamma"), ("bias", "beta")):
            names = {**names, **{f"{path}/{leaf}": f"{norms[path]}.{old}" for path in norms}}
    for copy, name in tied.items():
        if copy in tensors and name not in tensors:  # A file may keep either of the two.
            old, new = (each.removesuffix(".weight") for each in (name, copy))
            names = {path: new if module == old else module for path, module in names.items()}
        elif copy in tensors and not np.array_equal(tensors[copy], tensors[name]):
            raise ValueError(
                f"{CONFIG} of {model.source} ties {copy} to {name}, but they differ; "
                "set tie_word_embeddings to false there"
            )
    fresh = ["head"] if has_new_head and model.classes else []
    if has_new_head:
        ignore += model.HEADS
    elif model.classes and f"{names['head']}.weight" not in tensors:
        raise ValueError(
            f"{model.source} has no head, {names['head']}.weight; pass classes= for a new one, "
            "or classes=0 for the features"
        )
    may_draw = has_new_head or not model.classes
    if "pooler" in names and may_draw and f"{names['pooler']}.weight" not in tensors:
        pooler = names["pooler"].removeprefix(model.prefix) + ".weight"
        if peft_classes({}, adapter) and not any(name.endswith(pooler) for name in adapter):
            raise ValueError(
                f"the adapter's head was trained on a {pooler} that neither it nor {model.source} "
                "holds; name that module in peft's modules_to_save, or pass the adapter's own base"
            )
        fresh.append("pooler")
    options |= {"ignore": ignore, "fresh": fresh, "tanh_gelu": True}
    return interop.load_torch(tensors, model, model.example, names, **options)


def _family(config: Config) -> type[Family]:
    kind: Any = config.get("model_type", "timm" if "architecture" in config else None)
    for family in FAMILIES:
        if kind in family.STEMS:
            built = [family.STEMS[kind] + ending for ending in family.ENDINGS]
            for name in config.get("architectures") or ():
                if name not in built:
                    raise ValueError(
                        f"the architecture {name!r} is not implemented, only {', '.join(built)}"
                    )
            return family
    known = ", ".join(repr(kind) for family in FAMILIES[1:] for kind in family.STEMS)
    raise ValueError(
        f"model_type={kind!r}, with the architectures {config.get('architectures')}, is not "
        f"implemented. purenet builds timm's ResNets and transformers' {known}; for another, "
        "write the model and use pn.load_torch"
    )


def _labels(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    if is_whole(classes) and classes >= 0:
        return unnamed_classes(check_count("classes", classes, 0, MOST_SIZE))
    is_list = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if is_list and 0 < len(labels := list(map(str, classes))) == len(set(labels)):
        return labels
    raise ValueError(f"classes must be a count, or a list of different names, got {classes!r}")


@interop.printable_errors()
def save(
    folder: str | os.PathLike[str], model: Layer, params: Variables, state: Variables | None = None
) -> None:
    """Writes `config.json` and `model.safetensors`, which `load`, transformers and timm open.

    Weights keep their dtypes. The model's `preprocessor_config.json` or `generation_config.json`
    is written too. An earlier model in the folder is replaced, with its shards and those two files,
    unless its settings were the same. All other files stay, such as a tokenizer's. A save that
    fails leaves the earlier model whole. One that is killed leaves one whole model, or a folder
    without `config.json`.

        pn.models.save("tuned", model, result.params, result.state)

    Args:
        model: as `load` gives it. Fold adapters in first, with `pn.merge_lora`, or use
            `save_adapter`.
    """
    folder = _folder(folder)
    if isinstance(params, Mapping) and any("lora_" in path for path in leaves_by_path(params)):
        raise ValueError(
            "these params hold adapters, which transformers and timm would not read; "
            "write save(folder, *pn.merge_lora(model, params), state), or use save_adapter"
        )
    if not isinstance(model, Family):
        raise TypeError(
            f"expected a model as pn.models.load gives it, got {type(model).__name__}; "
            "for another, use pn.save_torch or pn.save"
        )
    tensors = interop.save_torch(
        None, model, params, state, model.example, model.names, tanh_gelu=True
    )
    settings = json.loads(model.published) | {CONFIG: _with_type(model.to_config(), tensors)}
    weights = encode_tensors(tensors, interop.METADATA | {_SETTINGS_KEY: _digest(settings)})
    with _alone_in(folder):
        _replace(folder, _changes(Folder(folder), settings, weights))


@interop.printable_errors()
def save_adapter(folder: str | os.PathLike[str], model: Layer, params: Variables) -> None:
    """Writes peft's `adapter_config.json` and `adapter_model.safetensors`, as safely as `save`.

    They hold the adapters, a classifier's `head` and `pooler`, and every other weight that is not
    the base's, such as a bias or an embedding that you trained. To find those, it reads the files
    that the model was loaded from; if these are gone, it saves all weights. For a model that you
    built, the base is what `pn.lora` was given. `load(adapter=)` and peft open the folder.

        pn.models.save_adapter("adapter", model, result.params)

    Args:
        model: a published text model with adapters, as `pn.lora` or `load(adapter=)` gives it.
    """
    folder = _folder(folder)
    if not isinstance(model, LoRA) or not isinstance(model.model, TextModel):
        raise TypeError(
            "save_adapter takes what pn.lora made of a published text model; for another model, "
            "save its adapters' leaves with pn.save, or fold them in with pn.merge_lora"
        )
    config, tensors, digests = to_peft(model, model.model, params)
    metadata = interop.METADATA | {_BASE_KEY: " ".join(digests)}
    with _alone_in(folder):
        if Folder(folder).find(CONFIG):
            raise FileExistsError(
                f"{folder} holds a model, to which transformers would always apply this adapter; "
                "save to another folder"
            )
        weights = encode_tensors(tensors, metadata)
        _replace(folder, {_ADAPTER_WEIGHTS: weights, interop.ADAPTER: [_text(config)]})


def _folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(
            f"the folder comes first, as in save(folder, model, params, state); "
            f"got {type(folder).__name__}"
        )
    return Path(folder).expanduser()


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
    if folder.find(interop.ADAPTER):
        raise FileExistsError(
            f"{folder.source} holds an adapter of peft's, {interop.ADAPTER}, which transformers "
            "would apply to this model; move the adapter's files away, or save to another folder"
        )
    changes: dict[str, list[Any] | None] = {WEIGHTS: weights}
    if index := folder.find(INDEX):
        shards = [name for name in interop.shard_names(index) if name.endswith(".safetensors")]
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
    if weights := folder.find(WEIGHTS):
        with contextlib.suppress(NotSafetensorsError, KeyError):
            return open_tensors(weights)[1][_SETTINGS_KEY]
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
    earlier = [folder / name for name in reversed(list(changes)) if (folder / name).is_file()]
    renames = []
    if len(changes) > 1:
        renames = [(path, folder / UNFINISHED.replace("*", uuid.uuid4().hex)) for path in earlier]
    try:
        with contextlib.ExitStack() as staging, contextlib.ExitStack() as undo:
            for name, parts in changes.items():
                if parts is not None:
                    partial = staging.enter_context(staged(folder / name, parts, UNFINISHED))
                    renames.append((partial, folder / name))
            for source, target in renames:
                source.replace(target)
                if (source, target) != renames[-1]:  # That one completes the new model.
                    undo.callback(target.replace, source)
            undo.pop_all()
    except OSError as error:
        failure = OSError(f"{folder} was not saved, and an earlier model is whole: {error}")
        failure.errno = error.errno
        raise failure from error
    flush_folder(folder)  # The new names must be on the disk before the earlier model leaves it.
    for path in folder.glob(UNFINISHED):  # The earlier model, and what killed saves have left.
        with contextlib.suppress(OSError):
            path.unlink()
