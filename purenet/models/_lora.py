"""`lora` and `merge_lora`, and the translation of adapters from and to peft's tensors."""

import contextlib
import dataclasses
import hashlib
import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import (
    Variables,
    as_paths,
    check_count,
    is_split,
    key_from_seed,
    leaves_by_path,
    raw_bytes,
    written,
)
from purenet.interop import Tensors
from purenet.layers import Layer, LoRA, as_layer
from purenet.models._family import Config, Family
from purenet.models._language import LanguageModel, TextModel

BASE_SETTING = "base_model_name_or_path"
_PEFT_PREFIX = "base_model.model."
_HEAD = ("head", "pooler")  # A classifier trains these whole, so they travel with its adapters.
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "Model": "FEATURE_EXTRACTION",
}
# The settings that we read, or that change no result. Any other must be unset.
_KNOWN = """
    alpha_pattern auto_mapping base_model_name_or_path eva_config exclude_modules fan_in_fan_out
    inference_mode layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
    modules_to_save peft_version qalora_group_size r rank_pattern revision target_modules task_type
    use_rslora
"""
_BUILT = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others change the base.
}


class Adapter(NamedTuple):
    """What peft's two files hold. Only `save_adapter` writes the `digests` of the base."""

    config: Config
    tensors: Mapping[str, np.ndarray]
    digests: list[str]


def lora(
    model: Layer,
    params: Variables,
    patterns: str | Iterable[str],
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    seed: int = 0,
) -> tuple[Layer, Variables]:
    """The model and its params, with a low-rank adapter on some of its matrices.

    Each adapted layer gains the leaves `lora_a` (inputs, rank) and `lora_b` (rank, outputs), which
    starts at zero, and adds `alpha / rank * x @ lora_a @ lora_b` to its output. A third leaf,
    `lora_scale`, holds both numbers and never trains, so saved adapters keep their strength under
    any model's `alpha`. Params without that leaf take the model's. In a loop of your own, weight
    decay, an average or a cast keeps it valid, but noise or a penalty under Adam does not.

        model, params = pn.lora(model, params, ["*/query", "*/value"], rank=4)
        result = pn.fit(model, loss, optimizer, data, params=params, trainable="*/lora_*", ...)

    Args:
        patterns: paths, in which `*` also spans slashes. Each `Dense` and each projection of
            attention under them is adapted. They are known by the shapes of their weights, so a
            `Dense` without a bias inside two `Repeat`s is passed over. If another layer is taken
            for a `Dense`, the first pass raises; narrow the pattern then.
        alpha: by default, `rank`.
        dropout: the share of an adapter's input that training zeroes. The kernel gets all of it.
        seed: from which `lora_a` is drawn.
    """
    if not (patterns := as_paths(patterns)):
        raise ValueError("lora needs a pattern, such as '*/value', or '*' for every matrix")
    alpha = rank if alpha is None else alpha
    model, params = as_layer(model), _checked(params)
    if isinstance(model, TextModel) and not (model.weights_file or model.checksums):
        model = _with_checksums(model, params)
    adapted = LoRA(model, patterns, rank=rank, alpha=alpha, dropout=dropout)
    return adapted, adapted.added(params, key_from_seed(seed))


def merge_lora(model: Layer, params: Variables) -> tuple[Layer, Variables]:
    """The model that `lora` was given, and params for it with the adapters folded into them.

    A kernel that gains an adapter becomes float32 if it was narrower.
    """
    if not isinstance(model, LoRA):
        raise TypeError(
            f"merge_lora takes the model that pn.lora returned, got a {type(model).__name__}"
        )
    return model.model, model.merged(_checked(params))


def _checked(params: Any) -> Variables:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict as init returns it, got {type(params).__name__}")
    return dict(params)


def _base_leaves(params: Variables) -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves_by_path(params).items() if "/lora_" not in path}


def _with_checksums(model: TextModel, params: Variables) -> TextModel:
    """The model with a record of these weights, from which `save_adapter` tells the trained."""
    leaves = _base_leaves(params)
    for leaf in leaves.values():
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) or is_split(leaf):
            return model
    checksums = tuple((path, _checksum(leaf)) for path, leaf in leaves.items())
    return dataclasses.replace(model, checksums=checksums)


def _checksum(leaf: Any) -> int:
    return zlib.crc32(raw_bytes(np.ascontiguousarray(leaf, np.float32)))


class _Tensor(NamedTuple):
    """One of PyTorch's tensors. `parts` has the leaves that lie side by side on its last axis.

    The shapes of the parts have attention's heads joined, so a kernel's is (inputs, outputs).
    """

    parts: dict[str, tuple[int, ...]]
    is_transposed: bool

    @property
    def layers(self) -> list[str]:
        return [path.rpartition("/")[0] for path in self.parts]

    @property
    def widths(self) -> list[int]:
        return [shape[-1] for shape in self.parts.values()]

    @property
    def shape(self) -> tuple[int, ...]:
        """Before any transpose."""
        return (*next(iter(self.parts.values()))[:-1], sum(self.widths))

    def joined(self, leaves: Mapping[str, Any]) -> np.ndarray:
        arrays = [np.asarray(leaves[path]).reshape(shape) for path, shape in self.parts.items()]
        tensor = np.concatenate(arrays, -1) if len(arrays) > 1 else arrays[0]
        return tensor.T if self.is_transposed else tensor

    def split(self, array: np.ndarray) -> list[np.ndarray]:
        return np.split(array, np.cumsum(self.widths)[:-1], -1)


def _tensors(model: Family, leaves: Mapping[str, Any]) -> dict[str, _Tensor]:
    """By PyTorch's names. `load_torch` would need a trace of the model to tell the same."""
    names = {
        path: name.removesuffix(" (in, out)")
        for key, name in model.names.items()
        for path in (key if isinstance(key, tuple) else [key])
    }

    def module(path: str) -> str:
        parent, _, child = path.rpartition("/")
        if parent:
            return names.get(f"*/{child}", f"*.{child}").replace("*", module(parent))
        if path.startswith("block_"):
            return names["block_*"].replace("*", path.removeprefix("block_"))
        return names.get(path, path)

    tensors: dict[str, _Tensor] = {}
    # A fused module has the query first, then the key and the value.
    for path in sorted(leaves, key=lambda path: ("/query/" not in path, path)):
        (layer, _, leaf), shape = path.rpartition("/"), np.shape(leaves[path])
        if leaf == "kernel":
            cut = -1 if layer.endswith("/out") else 1
            shape = math.prod(shape[:cut]), math.prod(shape[cut:])
        elif leaf == "bias":
            shape = (math.prod(shape),)
        name = names.get(path, f"{module(layer)}.{'bias' if leaf == 'bias' else 'weight'}")
        name = name.removeprefix(model.prefix) if model.classes == 0 else name
        is_transposed = leaf == "kernel" and (model.model_type != "gpt2" or layer == "head")
        tensors.setdefault(name, _Tensor({}, is_transposed)).parts[path] = shape
    return tensors


def _changed(base: Family, tensors: Mapping[str, _Tensor], leaves: Mapping[str, Any]) -> set[str]:
    """The names of the tensors that are not the base's, or of which that cannot be shown."""
    stored: Mapping[str, np.ndarray] = {}
    if base.weights_file:
        with contextlib.suppress(OSError, ValueError):  # The files may be gone by now.
            stored = Tensors(base.weights_file)
    spelling, checksums = {_bare(base, name): name for name in stored}, dict(base.checksums)

    def is_kept(name: str, tensor: _Tensor) -> bool:
        if base.classes == 0 and tensor.layers == ["pooler"]:  # No output reads it.
            return True
        if (own := spelling.get(_bare(base, name))) is None:
            return all(checksums.get(path) == _checksum(leaves[path]) for path in tensor.parts)
        ours = tensor.joined(leaves)
        return np.array_equal(stored[own].astype(ours.dtype, copy=False), ours)

    return {name for name, tensor in tensors.items() if not is_kept(name, tensor)}


def _digests(model: Family, leaves: Mapping[str, Any], brought: Collection[str]) -> list[str]:
    """Tell bases of one shape apart, by the first values of the leaves that no adapter brings.

    bfloat16 rounds them. The second digest is for a base that was loaded in float16.
    """
    plain, halved = hashlib.sha256(), hashlib.sha256()
    for path in sorted(leaves.keys() - set(brought)):
        if path.partition("/")[0] not in (_HEAD if model.classes else ["pooler"]):
            first = np.asarray(leaves[path]).ravel()[:1024]
            plain.update(first.astype(jnp.bfloat16).tobytes())
            halved.update(first.astype(np.float16).astype(jnp.bfloat16).tobytes())
    return [plain.hexdigest(), halved.hexdigest()]


def to_peft(model: LoRA, base: Family, params: Variables) -> Adapter:
    """The adapters, and each weight that is not the base's.

    A module whose matrix changed is one of peft's `modules_to_save`. That cannot be a module with
    an adapter, nor a tied one, which it would untie. Their weights, and biases alone, are stored
    under the base's names, and peft loads them into the base.
    """
    factors = {"/".join(path): (a, b) for path, a, b in model.factors(params)}
    leaves = _base_leaves(params)
    tensors = _tensors(base, leaves)
    stored: dict[str, np.ndarray] = {}
    changed, counts, whole = _changed(base, tensors, leaves), {}, []
    for name in (name for name in tensors if name.endswith(".weight")):
        module, layers = name.removesuffix(".weight"), tensors[name].layers
        adapted = [layer for layer in layers if layer in factors]
        if layers[0] in _HEAD and (base.classes or name in changed):
            for layer in adapted:
                kernel = np.asarray(leaves[f"{layer}/kernel"])
                leaves[f"{layer}/kernel"] = kernel + np.matmul(*factors[layer])
            whole.append(module)
        elif adapted:
            first, second = _fused(model, tensors[name], [(p, *factors[p]) for p in adapted])
            stored |= {f"{module}.lora_A.weight": first.T, f"{module}.lora_B.weight": second.T}
            counts[module] = len(adapted)
        elif name in changed and name not in base.tied.values():
            whole.append(module)
    if not counts:
        raise ValueError("only the head has an adapter; save the model merged, with pn.merge_lora")
    brought: list[str] = []
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if name in changed or module in whole:
            spelled = f"{module}.base_layer.{leaf}" if module in counts else name
            stored[spelled] = tensor.joined(leaves)
            brought += tensor.parts
    # peft wraps RoBERTa's head as one module, and then finds none inside it.
    wrapped = {"classifier" if module.startswith("classifier.") else module for module in whole}
    task = next((_TASKS[end] for end in _TASKS if base.architecture.endswith(end)), None)
    config = {
        "peft_type": "LORA",
        "task_type": task,
        BASE_SETTING: base.source or None,
        "r": model.rank,
        "lora_alpha": float(model.alpha),
        "lora_dropout": model.dropout,
        "rank_pattern": {m: n * model.rank for m, n in counts.items() if n > 1},
        "alpha_pattern": {m: n * float(model.alpha) for m, n in counts.items() if n > 1},
        "target_modules": list(counts),
        "modules_to_save": sorted(wrapped) or None,
        "fan_in_fan_out": base.model_type == "gpt2",
    }
    stored = {_PEFT_PREFIX + name: np.ascontiguousarray(a) for name, a in stored.items()}
    return Adapter(config, stored, _digests(base, leaves, brought))


def _fused(model: LoRA, tensor: _Tensor, adapters: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """One wider adapter for those on a module's parts. Each reaches only its own part's outputs."""
    widths = zip(tensor.layers, tensor.widths, strict=True)
    blanks = {layer: np.zeros((model.rank, width)) for layer, width in widths}
    rows = [list((blanks | {layer: second}).values()) for layer, _, second in adapters]
    second = np.block(rows).astype(np.float32) / np.float32(model.alpha / model.rank)
    return np.hstack([first for _, first, _ in adapters]), second


def check_peft(config: Config, ignore: Iterable[str]) -> None:
    if refused := [
        f"{key}={value!r:.80}"
        for key, value in config.items()
        if value and key not in (*_KNOWN.split(), *ignore) and value not in _BUILT.get(key, ())
    ]:
        raise ValueError(f"purenet's LoRA does not implement {', '.join(refused)}")


def peft_classes(config: Config, tensors: Mapping[str, np.ndarray]) -> int | None:
    """The outputs of the head that an adapter brings, or 0 if it is for a model without one."""
    if config.get("task_type") == _TASKS["Model"]:
        return 0
    heads = (f"{_PEFT_PREFIX}{h}.weight" for h in ("classifier", "classifier.out_proj", "score"))
    return next((len(tensors[head]) for head in heads if head in tensors), None)


def from_peft(model: Family, params: Variables, adapter: Adapter) -> tuple[LoRA, Variables]:
    """All adapters get the largest rank, with zeros. Each part of a fused module has a `lora_a`."""
    config, stored, digests = adapter
    rank = max((len(stored[name]) for name in stored if ".lora_A." in name), default=0)
    check_count("the rank of its tensors", rank)
    model, params = _untied(model, params, config.get("modules_to_save") or [])
    left, leaves = {_bare(model, name): name for name in stored}, leaves_by_path(params)

    def take(name: str, shape: tuple[int, ...], is_transposed: bool = True) -> np.ndarray:
        if name not in left:
            raise ValueError(f"it lacks {name}; it may belong to another base")
        tensor, shape = stored[left.pop(name)], shape[::-1] if is_transposed else shape
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tensor.shape}, but this model needs {shape}; it may belong "
                "to another base"
            )
        return (tensor.T if is_transposed else tensor).astype(np.float32)

    brought, layers = {}, []
    for full, tensor in _tensors(model, leaves).items():
        name, layer = _bare(model, full), tensor.layers[0]
        if name in left:
            parts = tensor.split(take(name, tensor.shape, tensor.is_transposed))
            for path, part in zip(tensor.parts, parts, strict=True):
                brought[path] = part.reshape(leaves[path].shape)
        if f"{layer}/kernel" not in tensor.parts:
            continue
        module = name.removesuffix(".weight")
        # The config's patterns spell a module as the adapter's own tensors do.
        spelled = left.get(first_name := f"{module}.lora_A.weight", "").removeprefix(_PEFT_PREFIX)
        if spelled or ("/" in layer and _is_target(config, full.removesuffix(".weight"))):
            spelled = spelled.removesuffix(".lora_A.weight")
            own = check_count("r", _setting(config, "rank_pattern", spelled, config.get("r", 8)))
            alpha = _setting(config, "alpha_pattern", spelled, config.get("lora_alpha", 8))
            alpha = float(alpha) * (own**0.5 if config.get("use_rslora") else 1)
            first = take(first_name, (tensor.shape[0], own))
            second = take(f"{module}.lora_B.weight", (own, tensor.shape[1]))
            for layer, part in zip(tensor.layers, tensor.split(second), strict=True):
                brought[f"{layer}/lora_a"] = np.pad(first, [(0, 0), (0, rank - own)])
                brought[f"{layer}/lora_b"] = np.pad(part, [(0, rank - own), (0, 0)])
                brought[f"{layer}/lora_scale"] = np.array([alpha, own, 2 * own], np.float32)
                layers.append(layer)
    if left:
        raise ValueError(
            f"{min(left)} fits no weight of this model; it may belong to another base or head, or "
            "adapt an embedding, which is not implemented"
        )
    if digests and set(digests).isdisjoint(_digests(model, leaves, brought)):
        raise ValueError(
            f"it belongs to another base, {config.get(BASE_SETTING)!r}, whose weights differ; "
            f"pass ignore_settings={BASE_SETTING!r} to apply it all the same"
        )
    for path, leaf in brought.items():
        params = written(params, tuple(path.split("/")), jax.device_put(leaf))
    alpha, dropout = config.get("lora_alpha", 8), config.get("lora_dropout") or 0.0
    return LoRA(model, tuple(layers), rank=rank, alpha=alpha, dropout=dropout), params


def _untied(model: Family, params: Variables, copied: list[str]) -> tuple[Family, Variables]:
    """peft trains a copy of each of its `modules_to_save`, which parts a head from its table."""
    tied = (name.removesuffix(".weight") for pair in model.tied.items() for name in pair)
    if model.classes is not None or not any(_is_among(module, copied) for module in tied):
        return model, params
    if not isinstance(model, LanguageModel):
        raise ValueError(f"modules_to_save={copied} unties the head, which is not implemented")
    head = {"kernel": params["tokens"]["embedding"].T}
    return dataclasses.replace(model, tie_word_embeddings=False), params | {"head": head}


def _bare(model: Family, name: str) -> str:
    """A name without what peft and the head's class add to it, and with a norm's usual leaves."""
    name = name.removeprefix(_PEFT_PREFIX).removeprefix(model.prefix).replace(".base_layer", "")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _setting(config: Config, patterns: str, module: str, default: Any) -> Any:
    given = (config.get(patterns) or {}).items()
    return next((v for key, v in given if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _is_target(config: Config, module: str) -> bool:
    """Whether the config plainly says that this module has an adapter."""
    targets = config.get("target_modules") or []
    if config.get("exclude_modules") or config.get("layers_to_transform") is not None:
        return False
    if _is_among(module, config.get("modules_to_save") or []):
        return False
    return (
        bool(re.fullmatch(targets, module))
        if isinstance(targets, str)
        else _is_among(module, targets)
    )


def _is_among(module: str, endings: Iterable[str]) -> bool:
    return any(f".{module}".endswith(f".{ending}") for ending in endings)
