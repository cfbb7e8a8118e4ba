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

from purenet import core, interop
from purenet.core import Variables
from purenet.layers import Layer, LoRA
from purenet.models._bert import Bert
from purenet.models._family import CONFIG, MOST_SIZE, Config, Family, unnamed_classes
from purenet.models._files import INDEX, UNFINISHED, WEIGHTS, Folder, open_source, version_of
from purenet.models._language import GPT2, Llama, TextModel
from purenet.models._lora import BASE_SETTING, TASKS, Adapter, check_peft, from_peft, to_peft
from purenet.models._resnet import ResNet
from purenet.models._vit import ViT

_CLASSES: tuple[type[Family], ...] = (ResNet, ViT, GPT2, Llama, Bert)
_FAMILIES = {kind: family for family in _CLASSES for kind in family.VARIANTS}
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_BASE_KEY = "purenet_base_sha256"  # In an adapter's metadata.
_SETTINGS_KEY = "purenet_settings_sha256"  # In a model's metadata. It covers all files of settings.
_Content = bytes | list[Any]  # Of a file: whole, or in parts.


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
    labels = _labels(classes)
    ignored = core.as_paths(ignore_settings)
    files = open_source(source, revision)
    config = files.config()
    peft = Adapter({}, {}, []) if adapter is None else _adapter(adapter, ignored)
    if labels is None and peft.classes is not None:
        labels = unnamed_classes(peft.classes)
    task = "TOKEN_CLS" if per_token else peft.config.get("task_type")
    try:
        model = _described(config, labels, task, ignored)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"{CONFIG} of {files.source}: {error}") from error
    if adapter is None and files.find(interop.ADAPTER):
        raise interop.adapter_error(files.source)
    beside = {name: own for name in model.BESIDE if (own := files.settings(name)) is not None}
    published = json.dumps(json.loads(model.published) | beside)
    model = dataclasses.replace(model, compute=compute, source=files.source, published=published)
    weights = files.weights().absolute()  # A name's weights are fetched here, after all checks.
    model = dataclasses.replace(
        model, weights_file=str(weights), weights_version=version_of(weights)
    )
    params, state = _weights(model, labels is not None, peft, seed=seed, dtype=dtype)
    if adapter is None:
        return model, params, state
    try:
        return *from_peft(model, params, peft), state
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"the adapter {adapter} does not fit {files.source}: {error}") from error


def _labels(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    if core.is_whole(classes) and classes >= 0:
        return unnamed_classes(core.check_count("classes", classes, 0, MOST_SIZE))
    is_list = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if is_list and 0 < len(labels := list(map(str, classes))) == len(set(labels)):
        return labels
    raise ValueError(f"classes must be a count, or a list of different names, got {classes!r}")


def _adapter(source: str | os.PathLike[str], ignored: tuple[str, ...]) -> Adapter:
    files = open_source(source, None)
    if (config := files.settings(interop.ADAPTER)) is None:
        raise files.lacks(interop.ADAPTER, "pass the folder that peft or save_adapter wrote")
    check_peft(config, ignored)
    if (path := files.find(_ADAPTER_WEIGHTS)) is None:
        raise files.lacks(_ADAPTER_WEIGHTS, interop.NO_PICKLES)
    digests = "" if BASE_SETTING in ignored else core.open_tensors(path)[1].get(_BASE_KEY, "")
    return Adapter(config, interop.Tensors(path), digests.split())


def _described(
    config: Config, labels: list[str] | None, task: str | None, ignored: tuple[str, ...]
) -> Family:
    """The model of a config. With `labels` it has a new head, for peft's `task` if that is one."""
    kind: Any = config.get("model_type", "timm" if "architecture" in config else None)
    if (family := _FAMILIES.get(kind)) is None:
        known = ", ".join(repr(kind) for kind in _FAMILIES if kind != "timm")
        raise ValueError(
            f"model_type={kind!r}, with the architectures {config.get('architectures')}, is not "
            f"implemented. purenet builds timm's ResNets and transformers' {known}; for another, "
            "write the model and use pn.load_torch"
        )
    built = [family.VARIANTS[kind].stem + ending for ending in family.ENDINGS]
    for name in config.get("architectures") or ():
        if name not in built:
            raise ValueError(f"the architecture {name!r} is not implemented, only {built}")
    if task == "TOKEN_CLS" and (family is not Bert or not labels):
        raise ValueError("per_token is implemented only for a Bert with classes=")
    if labels is not None:
        if task in ("SEQ_CLS", "TOKEN_CLS"):
            config = config | {"architectures": [TASKS[task]]}
        config = family.with_classes(config, labels)
    model = family.from_config(config, ignored)
    _ = model.example  # It reads the sizes.
    return dataclasses.replace(model, published=json.dumps({CONFIG: config}))


def _weights(
    model: Family, has_new_head: bool, adapter: Adapter, **options: Any
) -> tuple[Variables, Variables]:
    tensors = interop.Tensors(model.weights_file)
    if model.depth > len(tensors):  # The trace of so many blocks would take long.
        raise ValueError(
            f"{CONFIG} of {model.source} describes {model.depth} blocks, but the weights have only "
            f"{len(tensors)} tensors; they belong to another model"
        )
    names = _names_in(tensors, model)
    lacking = {path for path in names if f"{names[path]}.weight" not in tensors}
    if model.classes and not has_new_head and "head" in lacking:
        raise ValueError(
            f"{model.source} has no head, {names['head']}.weight; pass classes= for a new one, "
            "or classes=0 for the features"
        )
    fresh = ["head"] if has_new_head and model.classes else []
    if "pooler" in lacking and (has_new_head or not model.classes):
        pooler = names["pooler"].removeprefix(model.variant.prefix) + ".weight"
        if adapter.classes and not any(name.endswith(pooler) for name in adapter.tensors):
            raise ValueError(
                f"the adapter's head was trained on a {pooler} that neither it nor {model.source} "
                "holds; name that module in peft's modules_to_save, or pass the adapter's own base"
            )
        fresh.append("pooler")
    ignore = [*model.UNUSED, *model.tied, *(model.HEADS if has_new_head else ())]
    options |= {"ignore": ignore, "fresh": fresh, "tanh_gelu": True}
    try:
        return interop.load_torch(tensors, model, model.example, names, **options)
    except interop.ProblemsError as error:
        raise interop.ProblemsError(
            f"{error}\nThe weights are not those that {CONFIG} describes as a {model.model_type} "
            "model. Correct that file, or build the model and use pn.load_torch, which has the "
            "arguments names and ignore."
        ) from None


def _names_in(tensors: Mapping[str, np.ndarray], model: Family) -> dict[Any, str]:
    """The model's map of names, as these tensors spell them."""
    prefix = model.variant.prefix
    absent = "" if any(name.startswith(prefix) for name in tensors) else prefix
    names = {path: name.removeprefix(absent) for path, name in model.names.items()}
    if any(name.endswith("LayerNorm.gamma") for name in tensors):  # As BERT's first files have it.
        for path in [path for path in names if path.endswith("norm")]:
            names[f"{path}/scale"] = f"{names[path]}.gamma"
            names[f"{path}/bias"] = f"{names[path]}.beta"
    for copy, name in model.tied.items():
        name = name.removeprefix(absent)
        if copy in tensors and name not in tensors:  # A file may keep either of the two.
            old, new = name.removesuffix(".weight"), copy.removesuffix(".weight")
            names = {path: new if module == old else module for path, module in names.items()}
        elif copy in tensors and not np.array_equal(tensors[copy], tensors[name]):
            raise ValueError(
                f"{CONFIG} of {model.source} ties {copy} to {name}, but they differ; "
                "set tie_word_embeddings to false there"
            )
    return names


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
    folder = _folder(folder, "save(folder, model, params, state)")
    if isinstance(params, Mapping) and any("lora_" in path for path in core.leaves_by_path(params)):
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
    config = model.to_config()
    if "model_type" in config:  # transformers rounds the weights to this, so it must hold them all.
        types = {tensor.dtype for tensor in tensors.values()}
        widest = types.pop() if len(types) == 1 else jnp.result_type(*types)
        config["dtype"] = config["torch_dtype"] = widest.name  # Before 4.56 it read the second.
    settings = json.loads(model.published) | {CONFIG: config}
    weights = core.encode_tensors(tensors, interop.METADATA | {_SETTINGS_KEY: _digest(settings)})
    with _alone_in(folder):
        _replace(folder, _changes(Folder(folder), settings, weights))


@interop.printable_errors()
def save_adapter(folder: str | os.PathLike[str], model: Layer, params: Variables) -> None:
    """Writes peft's `adapter_config.json` and `adapter_model.safetensors`, as safely as `save`.

    They hold the adapters, a classifier's `head` and `pooler`, and every other weight that is not
    the base's, such as a bias or an embedding that you trained. To find those, it reads the files
    that the model was loaded from; if these are gone or were written again, it saves all weights.
    For a model that you built, the base is what `pn.lora` was given. `load(adapter=)` and peft
    open the folder.

        pn.models.save_adapter("adapter", model, result.params)

    Args:
        model: a published text model with adapters, as `pn.lora` or `load(adapter=)` gives it.
    """
    folder = _folder(folder, "save_adapter(folder, model, params)")
    if not isinstance(model, LoRA) or not isinstance(model.model, TextModel):
        raise TypeError(
            "save_adapter takes what pn.lora made of a published text model; for another model, "
            "save its adapters' leaves with pn.save, or fold them in with pn.merge_lora"
        )
    config, tensors, digests = to_peft(model, model.model, params)
    weights = core.encode_tensors(tensors, interop.METADATA | {_BASE_KEY: " ".join(digests)})
    with _alone_in(folder):
        if Folder(folder).find(CONFIG):
            raise FileExistsError(
                f"{folder} holds a model, to which transformers would always apply this adapter; "
                "save to another folder"
            )
        _replace(folder, {_ADAPTER_WEIGHTS: weights, interop.ADAPTER: _text(config)})


def _folder(folder: object, call: str) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"the folder comes first, as in {call}; got {type(folder).__name__}")
    return Path(folder).expanduser()


def _changes(folder: Folder, settings: Config, weights: list[Any]) -> dict[str, _Content | None]:
    """The content of each file to write, or None for one to delete. The config is last."""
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
    changes: dict[str, _Content | None] = {WEIGHTS: weights}
    if index := folder.find(INDEX):
        shards = [name for name in interop.shard_names(index) if name.endswith(".safetensors")]
        changes = dict.fromkeys([*shards, INDEX]) | changes
    # Settings that no other model brought are the user's own, such as a processor's, and stay.
    is_another = _earlier_digest(folder, config) not in (None, _digest(settings))
    for name in (*Llama.BESIDE, *ViT.BESIDE):
        if is_another or (name in settings and not folder.find(name)):
            changes[name] = _text(settings[name]) if name in settings else None
    # New weights alone, as after each epoch, take one rename.
    if len(changes) > 1 or config != json.loads(_text(settings[CONFIG])):
        changes[CONFIG] = _text(settings[CONFIG])
    return changes


def _text(settings: Config) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _earlier_digest(folder: Folder, config: Config | None) -> str | None:
    """That of the settings of the model in the folder, if there is one."""
    if weights := folder.find(WEIGHTS):
        with contextlib.suppress(core.NotSafetensorsError, KeyError):
            return core.open_tensors(weights)[1][_SETTINGS_KEY]
    return _digest({CONFIG: config}) if config or weights or folder.find(INDEX) else None


def _digest(settings: Config) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Makes the folder, and waits for other saves to it, where the system has such a lock."""
    core.make_folder(folder)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _replace(folder: Path, changes: Mapping[str, _Content | None]) -> None:
    """Writes all files aside, and only then renames them. An error undoes the renames.

    The earlier config goes first and the new one comes last, so the folder never opens as a mix.
    """
    paths = {folder / name: content for name, content in changes.items()}
    # One file alone is replaced by one rename, so nothing has to be moved out of its way.
    earlier = [path for path in reversed(paths) if path.is_file()] if len(paths) > 1 else []
    renames = [(path, folder / UNFINISHED.replace("*", uuid.uuid4().hex)) for path in earlier]
    try:
        with contextlib.ExitStack() as staging, contextlib.ExitStack() as undo:
            for path, content in paths.items():
                if content is not None:
                    partial = staging.enter_context(core.staged(path, content, UNFINISHED))
                    renames.append((partial, path))
            for source, target in renames:
                source.replace(target)
                if (source, target) != renames[-1]:  # That one completes the new model.
                    undo.callback(target.replace, source)
            undo.pop_all()
    except OSError as error:
        failure = OSError(f"{folder} was not saved, and an earlier model is whole: {error}")
        failure.errno = error.errno
        raise failure from error
    core.flush_folder(folder)  # The new names must be on the disk before the old model leaves it.
    for path in folder.glob(UNFINISHED):  # The earlier model, and what killed saves have left.
        with contextlib.suppress(OSError):
            path.unlink()
