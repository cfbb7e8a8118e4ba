"""`load`: a published model with its weights."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from purenet.core import Variables, as_paths
from purenet.interop import Tensors, load_torch, printable_errors
from purenet.models._family import CONFIG, Config, Family, check_size, unnamed_classes
from purenet.models._files import open_source
from purenet.models._gpt2 import GPT2
from purenet.models._llama import Llama
from purenet.models._resnet import ResNet
from purenet.models._vit import ViT

FAMILIES: tuple[type[Family], ...] = (ResNet, ViT, GPT2, Llama)


@printable_errors()
def load(
    source: str | os.PathLike[str],
    *,
    classes: int | Sequence[str] | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    ignore_settings: str | Iterable[str] = (),
) -> tuple[Any, Variables, Variables]:
    """`(model, params, state)` of one of timm's ResNets, or of transformers' ViT, GPT-2 or Llama.

    Only JSON and safetensors are read. A setting that is not implemented is refused by name.

        model, params, state = pn.models.load("timm/resnet18.a1_in1k", classes=7)

    Args:
        source: a folder with `config.json` and safetensors, or else a name on the Hugging Face Hub.
        classes: how many outputs a new layer "head" gets, or their names, which `save` stores.
            With 0 there is no head, and the model gives features.
        seed: from which the new head is drawn.
        dtype: the type of the published params, such as "bfloat16". By default float32.
        revision: a branch, a tag or a commit of the name.
        ignore_settings: keys of the config, or patterns, that you know to change no result.
    """
    labels, files = _labels(classes), open_source(source, revision)
    config = files.config()
    try:
        family = _family(config)
        if labels is not None:
            if family.HEAD is None:
                raise ValueError(f"{family.__name__} has no head for classes; leave classes out")
            config = family.with_classes(config, labels)
        model = family.from_config(config, as_paths(ignore_settings))
        example = model.example
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"{CONFIG} of {files.source}: {error}") from error
    files.refuse_adapter()
    beside = {name: files.settings(name) for name in family.BESIDE}
    published = {CONFIG: config} | {name: own for name, own in beside.items() if own is not None}
    model = dataclasses.replace(model, published=json.dumps(published))

    tensors = Tensors(files.weights())
    if model.depth > len(tensors):  # The trace of so many blocks would take long.
        raise ValueError(
            f"{CONFIG} of {files.source} describes {model.depth} blocks, but the weights have only "
            f"{len(tensors)} tensors; they belong to another model"
        )
    names, tied, ignore = model.names, model.tied, [*family.UNUSED, *model.tied]
    if not any(name.startswith(family.PREFIX) for name in tensors):
        names, tied = _without(family.PREFIX, names), _without(family.PREFIX, tied)
    for copy, name in tied.items():
        if copy in tensors and name not in tensors:  # A file may keep either of the two.
            old, new = (each.removesuffix(".weight") for each in (name, copy))
            names = {path: new if module == old else module for path, module in names.items()}
        elif copy in tensors and not np.array_equal(tensors[copy], tensors[name]):
            raise ValueError(
                f"{CONFIG} of {files.source} ties {copy} to {name}, but they differ; "
                "set tie_word_embeddings to false there"
            )
    has_head = bool(family.HEAD and getattr(model, "classes", 0))
    if labels is not None:
        ignore.append(str(family.HEAD))
    elif has_head and f"{family.HEAD}.weight" not in tensors:
        raise ValueError(
            f"{files.source} has no head, {family.HEAD}.weight; pass classes= for a new one, "
            "or classes=0 for the features"
        )
    options: dict[str, Any] = {"fresh": ["head"] if labels else [], "seed": seed, "dtype": dtype}
    weights = load_torch(tensors, model, example, names, ignore=ignore, tanh_gelu=True, **options)
    return model, *weights


def _family(config: Config) -> type[Family]:
    kind = config.get("model_type", "timm" if "architecture" in config else None)
    for family in FAMILIES:
        if kind == family.MODEL_TYPE:
            for name in config.get("architectures") or ():
                if name not in family.ARCHITECTURES:
                    built = " and ".join(family.ARCHITECTURES)
                    raise ValueError(f"the architecture {name!r} is not implemented, only {built}")
            return family
    known = ", ".join(repr(family.MODEL_TYPE) for family in FAMILIES if family is not ResNet)
    raise ValueError(
        f"model_type={kind!r}, with the architectures {config.get('architectures')}, is not "
        f"implemented. purenet builds timm's ResNets and transformers' {known}; for another, "
        "write the model and use pn.load_torch"
    )


def _labels(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    if isinstance(classes, int | np.integer) and not isinstance(classes, bool) and classes >= 0:
        check_size("classes", classes, least=0)
        return unnamed_classes(int(classes))
    is_list = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if is_list and 0 < len(labels := list(map(str, classes))) == len(set(labels)):
        return labels
    raise ValueError(f"classes must be a count, or a list of different names, got {classes!r}")


def _without(prefix: str, names: Mapping[Any, str]) -> dict[Any, str]:
    return {key: name.removeprefix(prefix) for key, name in names.items()}
