"""`lora` and `merge_lora`, and the translation of adapters from and to peft's tensors."""

import contextlib
import dataclasses
import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet import core
from purenet.core import Variables, check_count, leaves_by_path
from purenet.interop import Tensors
from purenet.layers import Layer, LoRA, as_layer
from purenet.models._family import CLASSIFIER, TAGGER, Config, Family
from purenet.models._files import version_of
from purenet.models._language import LanguageModel, TextModel

BASE_SETTING = "base_model_name_or_path"
TASKS = {"SEQ_CLS": CLASSIFIER, "TOKEN_CLS": TAGGER, "FEATURE_EXTRACTION": "Model"}
_PEFT_PREFIX = "base_model.model."
_HEAD = ("head", "pooler")  # A classifier trains these whole, so they travel with its adapters.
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
    if not (patterns := core.as_paths(patterns)):
        raise ValueError("lora needs a pattern, such as '*/value', or '*' for every matrix")
    alpha = rank if alpha is None else alpha
    model = as_layer(model)
    params = _checked(params)
    if isinstance(model, TextModel) and not (model.weights_file or model.checksums):
        leaves = leaves_by_path(params)
        if all(map(_is_at_hand, leaves.values())):
            checksums = tuple((path, _checksum(leaf)) for path, leaf in leaves.items())
            model = dataclasses.replace(model, checksums=checksums)
    adapted = LoRA(model, patterns, rank=rank, alpha=alpha, dropout=dropout)
    return adapted, adapted.added(params, core.key_from_seed(seed))


def merge_lora(model: Layer, params: Variables) -> tuple[Layer, Variables]:
    """The model that `lora` was given, and params for it with the adapters folded into them.

    A kernel that gains an adapter becomes float32 if it was narrower.
    """
    if not isinstance(model, LoRA):
        given = type(model).__name__
        raise TypeError(f"merge_lora takes the model that pn.lora returned, got a {given}")
    return model.model, model.merged(_checked(params))


def _checked(params: Any) -> Variables:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict as init returns it, got {type(params).__name__}")
    return dict(params)


def _is_at_hand(leaf: Any) -> bool:
    return not (isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) or core.is_split(leaf))


def _checksum(leaf: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(leaf, np.float32).data)


class Adapter(NamedTuple):
    """What peft's two files hold. Only `save_adapter` writes the `digests` of the base."""

    config: Config
    tensors: Mapping[str, np.ndarray]
    digests: list[str]

    @property
    def classes(self) -> int | None:
        """The outputs of the head that it brings, or 0 if it is for a model without one."""
        if self.config.get("task_type") == "FEATURE_EXTRACTION":
            return 0
        modules = ("classifier", "classifier.out_proj", "score")
        heads = (f"{_PEFT_PREFIX}{module}.weight" for module in modules)
        return next((len(self.tensors[head]) for head in heads if head in self.tensors), None)


class _Tensor(NamedTuple):
    """One of PyTorch's tensors: leaves of one shape, side by side on the last axis."""

    paths: list[str]
    shape: tuple[int, ...]  # Of one leaf with its heads joined, so a kernel's is (inputs, outputs).
    is_transposed: bool

    @property
    def layers(self) -> list[str]:
        return [path.rpartition("/")[0] for path in self.paths]

    def joined(self, leaves: Mapping[str, Any]) -> np.ndarray:
        arrays = [np.asarray(leaves[path]).reshape(self.shape) for path in self.paths]
        tensor = np.concatenate(arrays, -1) if len(arrays) > 1 else arrays[0]
        return tensor.T if self.is_transposed else tensor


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
        layer, _, leaf = path.rpartition("/")
        shape = np.shape(leaves[path])
        if leaf == "kernel":
            cut = -1 if layer.endswith("/out") else 1
            shape = math.prod(shape[:cut]), math.prod(shape[cut:])
        elif leaf == "bias":
            shape = (math.prod(shape),)
        name = names.get(path, f"{module(layer)}.{'bias' if leaf == 'bias' else 'weight'}")
        name = name.removeprefix(model.variant.prefix) if model.classes == 0 else name
        is_transposed = leaf == "kernel" and (model.model_type != "gpt2" or layer == "head")
        tensors.setdefault(name, _Tensor([], shape, is_transposed)).paths.append(path)
    return tensors


def _bare(model: Family, name: str) -> str:
    """A name without what peft and the head's class add to it, and with a norm's usual leaves."""
    name = name.removeprefix(_PEFT_PREFIX).removeprefix(model.variant.prefix)
    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    return name.replace(".base_layer", "")


def _changed(base: Family, tensors: Mapping[str, _Tensor], leaves: Mapping[str, Any]) -> set[str]:
    """The names of the tensors that are not the base's, or of which that cannot be shown."""
    stored: Mapping[str, np.ndarray] = {}
    with contextlib.suppress(OSError, ValueError):  # The files may be gone.
        # Files that were written again may hold the trained weights, which would look unchanged.
        if base.weights_file and version_of(base.weights_file) == base.weights_version:
            stored = Tensors(base.weights_file)
    # A file may keep a tied tensor under the name of its copy alone.
    spelling = {_bare(base, name): copy for copy, name in base.tied.items() if copy in stored}
    spelling |= {_bare(base, name): name for name in stored}
    checksums = dict(base.checksums)

    def is_kept(name: str, tensor: _Tensor) -> bool:
        if base.classes == 0 and tensor.layers == ["pooler"]:  # No output reads it.
            return True
        if (own := spelling.get(_bare(base, name))) is None:
            return all(checksums.get(path) == _checksum(leaves[path]) for path in tensor.paths)
        ours = tensor.joined(leaves)
        return np.array_equal(stored[own].astype(ours.dtype, copy=False), ours)

    return {name for name, tensor in tensors.items() if not is_kept(name, tensor)}


def _digests(model: Family, leaves: Mapping[str, Any], brought: Iterable[str]) -> list[str]:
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
    factors = {"/".join(path): (first, second) for path, first, second in model.factors(params)}
    leaves = {path: leaf for path, leaf in leaves_by_path(params).items() if "/lora_" not in path}
    tensors = _tensors(base, leaves)
    changed = _changed(base, tensors, leaves)
    stored: dict[str, np.ndarray] = {}
    counts: dict[str, int] = {}  # How many parts of each module have an adapter.
    whole: list[str] = []  # The modules to save.
    for name in (name for name in tensors if name.endswith(".weight")):
        module = name.removesuffix(".weight")
        layers = tensors[name].layers
        adapted = {place: factors[layer] for place, layer in enumerate(layers) if layer in factors}
        if layers[0] in _HEAD and (base.classes or name in changed):
            [kernel] = tensors[name].paths
            if adapted:
                leaves[kernel] = np.asarray(leaves[kernel]) + np.matmul(*adapted[0])
            whole.append(module)
        elif adapted:
            first, second = _fused(adapted, len(layers))
            stored[f"{module}.lora_A.weight"] = first.T
            stored[f"{module}.lora_B.weight"] = second.T / np.float32(model.alpha / model.rank)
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
            brought += tensor.paths
    # peft wraps RoBERTa's head as one module, and then finds none inside it.
    wrapped = {"classifier" if module.startswith("classifier.") else module for module in whole}
    causal = "CAUSAL_LM" if isinstance(base, LanguageModel) else None
    config = {
        "peft_type": "LORA",
        "task_type": next((task for task in TASKS if TASKS[task] == base.ending), causal),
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


def _fused(adapters: Mapping[int, Any], parts: int) -> tuple[np.ndarray, np.ndarray]:
    """One wider adapter for those on a module's parts. Each reaches only its own part's outputs."""
    rows = [
        [second if part == place else np.zeros(second.shape) for part in range(parts)]
        for place, (_, second) in adapters.items()
    ]
    return np.hstack([first for first, _ in adapters.values()]), np.block(rows).astype(np.float32)


def check_peft(config: Config, ignore: Iterable[str]) -> None:
    if refused := [
        f"{key}={value!r:.80}"
        for key, value in config.items()
        if value and key not in (*_KNOWN.split(), *ignore) and value not in _BUILT.get(key, ())
    ]:
        raise ValueError(f"purenet's LoRA does not implement {', '.join(refused)}")


def from_peft(model: Family, params: Variables, adapter: Adapter) -> tuple[LoRA, Variables]:
    """All adapters get the largest rank, with zeros. Each part of a fused module has a `lora_a`."""
    config, stored, digests = adapter
    rank = max((len(stored[name]) for name in stored if ".lora_A." in name), default=0)
    check_count("the rank of its tensors", rank)
    model, params = _untied(model, params, config.get("modules_to_save") or [])
    leaves = leaves_by_path(params)
    left = {_bare(model, name): name for name in stored}  # Those that `take` has not taken yet.

    def take(
        name: str, shape: tuple[int, ...], parts: int, is_transposed: bool = True
    ) -> list[np.ndarray]:
        """The parts of a tensor, each of this shape."""
        if name not in left:
            raise ValueError(f"it lacks {name}; it may belong to another base")
        tensor = stored[left.pop(name)]
        joined = (*shape[:-1], parts * shape[-1])
        needed = joined[::-1] if is_transposed else joined
        if tensor.shape != needed:
            raise ValueError(
                f"{name} has shape {tensor.shape}, but this model needs {needed}; it may belong "
                "to another base"
            )
        return np.split((tensor.T if is_transposed else tensor).astype(np.float32), parts, -1)

    brought: dict[str, np.ndarray] = {}
    layers: list[str] = []
    for full, tensor in _tensors(model, leaves).items():
        name = _bare(model, full)
        paths, shape, is_transposed = tensor
        if name in left:
            for path, part in zip(paths, take(name, shape, len(paths), is_transposed), strict=True):
                brought[path] = part.reshape(leaves[path].shape)
        first_name, second_name = (name.replace(".weight", f".lora_{x}.weight") for x in "AB")
        is_wanted = "/" in tensor.layers[0] and _is_target(config, full.removesuffix(".weight"))
        if paths[0].endswith("/kernel") and (first_name in left or is_wanted):
            own, alpha = _rank_and_alpha(config, left.get(first_name, ""))
            [first] = take(first_name, (shape[0], own), 1)
            seconds = take(second_name, (own, shape[1]), len(paths))
            for layer, second in zip(tensor.layers, seconds, strict=True):
                brought[f"{layer}/lora_a"] = np.pad(first, [(0, 0), (0, rank - own)])
                brought[f"{layer}/lora_b"] = np.pad(second, [(0, rank - own), (0, 0)])
                brought[f"{layer}/lora_scale"] = np.array([alpha, own, 2 * own], np.float32)
            layers += tensor.layers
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
        params = core.written(params, tuple(path.split("/")), jax.device_put(leaf))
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


def _rank_and_alpha(config: Config, name: str) -> tuple[int, float]:
    """Those of one `lora_A`. The config's patterns spell its module as the adapter's file does."""
    module = name.removeprefix(_PEFT_PREFIX).removesuffix(".lora_A.weight")

    def setting(usual: str, patterns: str) -> Any:
        given = (config.get(patterns) or {}).items()
        own = (value for key, value in given if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(own, config.get(usual, 8))

    rank = check_count("r", setting("r", "rank_pattern"))
    alpha = float(setting("lora_alpha", "alpha_pattern"))
    return rank, alpha * rank**0.5 if config.get("use_rslora") else alpha


def _is_target(config: Config, module: str) -> bool:
    """Whether the config plainly says that this module has an adapter."""
    targets = config.get("target_modules") or []
    has_exceptions = config.get("exclude_modules") or config.get("layers_to_transform") is not None
    if has_exceptions or _is_among(module, config.get("modules_to_save") or []):
        return False
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, module))
    return _is_among(module, targets)


def _is_among(module: str, endings: Iterable[str]) -> bool:
    return any(f".{module}".endswith(f".{ending}") for ending in endings)
