"""`lora` and `merge_lora`, and the translation of adapters from and to peft's tensors."""

import collections
import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Variables, as_paths, check_count, key_from_seed, leaves_by_path, written
from purenet.layers import Layer, LoRA, as_layer
from purenet.models._family import Config, Family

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
    adapted = LoRA(as_layer(model), patterns, rank=rank, alpha=alpha, dropout=dropout)
    return adapted, adapted.added(_checked(params), key_from_seed(seed))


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


def base_digest(model: Family, params: Variables) -> str:
    """Tells bases of one shape apart, by the first values of each leaf as bfloat16 holds them."""
    digest, left_out = hashlib.sha256(), _HEAD if model.classes else ("pooler",)
    for path, leaf in sorted(leaves_by_path(params).items()):
        if "/lora_" not in path and path.partition("/")[0] not in left_out:
            digest.update(np.asarray(leaf).ravel()[:1024].astype(jnp.bfloat16).tobytes())
    return digest.hexdigest()


def to_peft(model: LoRA, base: Family, params: Variables) -> tuple[Config, dict[str, np.ndarray]]:
    """peft's config and tensors. The adapters on the parts of a fused module become a wider one."""
    factors = {"/".join(path): (a, b) for path, a, b in model.factors(params)}
    tensors, counts, whole = {}, {}, []
    for module, parts in _modules(base, params).items():
        if base.classes and (path := next(iter(parts))) in _HEAD:
            change = np.matmul(*factors[path]) if path in factors else 0
            tensors[f"{module}.weight"] = np.asarray(params[path]["kernel"] + change).T
            tensors |= {f"{module}.bias": params[path]["bias"]} if "bias" in params[path] else {}
            # peft wraps RoBERTa's head as one module, and then finds none inside it.
            whole.append("classifier" if module.startswith("classifier.") else module)
        elif adapted := [path for path in parts if path in factors]:
            # Block by block: each adapter's `lora_b` reaches only the outputs of its own part.
            rows = [
                [factors[p][1] if p == q else np.zeros((model.rank, parts[q][1])) for q in parts]
                for p in adapted
            ]
            second = np.block(rows).astype(np.float32) / np.float32(model.alpha / model.rank)
            tensors[f"{module}.lora_A.weight"] = np.hstack([factors[p][0] for p in adapted]).T
            tensors[f"{module}.lora_B.weight"], counts[module] = second.T, len(adapted)
    if not counts:
        raise ValueError("only the head has an adapter; save the model merged, with pn.merge_lora")
    task = next((_TASKS[end] for end in _TASKS if base.architecture.endswith(end)), None)
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base.source or None,
        "r": model.rank,
        "lora_alpha": float(model.alpha),
        "lora_dropout": model.dropout,
        "rank_pattern": {m: n * model.rank for m, n in counts.items() if n > 1},
        "alpha_pattern": {m: n * float(model.alpha) for m, n in counts.items() if n > 1},
        "target_modules": list(counts),
        "modules_to_save": sorted(set(whole)) or None,
        "fan_in_fan_out": base.model_type == "gpt2",
    }
    return config, {_PEFT_PREFIX + name: np.ascontiguousarray(a) for name, a in tensors.items()}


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


def from_peft(
    model: Family, params: Variables, config: Config, tensors: Mapping[str, np.ndarray]
) -> tuple[LoRA, Variables]:
    """All adapters get the largest rank, with zeros. Each part of a fused module has a `lora_a`."""
    left = {_bare(model, name): name for name in tensors}
    rank = max((len(tensors[name]) for name in tensors if ".lora_A." in name), default=0)
    check_count("the rank of its tensors", rank)

    def take(name: str, *shape: int) -> np.ndarray:
        if name not in left:
            raise ValueError(f"it lacks {name}; it may belong to another base")
        if (tensor := tensors[left.pop(name)]).shape != shape:
            raise ValueError(
                f"{name} has shape {tensor.shape}, but this model needs {shape}; it may belong "
                "to another base"
            )
        return tensor.astype(np.float32)

    leaves, paths = {}, []
    for full, parts in _modules(model, params).items():
        module, (path, (inputs, _)) = _bare(model, full), next(iter(parts.items()))
        sizes = [outputs for _, outputs in parts.values()]
        if f"{module}.weight" in left and "/" not in path:
            leaves[f"{path}/kernel"] = take(f"{module}.weight", *sizes, inputs).T
            if "bias" in params[path]:
                leaves[f"{path}/bias"] = take(f"{module}.bias", *sizes)
        if f"{module}.lora_A.weight" in left or ("/" in path and _is_target(config, full)):
            own = check_count("r", _setting(config, "rank_pattern", full, config.get("r", 8)))
            alpha = _setting(config, "alpha_pattern", full, config.get("lora_alpha", 8))
            alpha = float(alpha) * (own**0.5 if config.get("use_rslora") else 1)
            first = take(f"{module}.lora_A.weight", own, inputs)
            second = take(f"{module}.lora_B.weight", sum(sizes), own)
            for path, part in zip(parts, np.split(second, np.cumsum(sizes)[:-1]), strict=True):
                leaves[f"{path}/lora_a"] = np.pad(first.T, [(0, 0), (0, rank - own)])
                leaves[f"{path}/lora_b"] = np.pad(part.T, [(0, rank - own), (0, 0)])
                leaves[f"{path}/lora_scale"] = np.array([alpha, own, 2 * own], np.float32)
                paths.append(path)
    if left:
        raise ValueError(
            f"{min(left)} fits no Dense and no projection of this model; it may belong to another "
            "base or head, or adapt an embedding, which is not implemented"
        )
    for path, leaf in leaves.items():
        params = written(params, tuple(path.split("/")), jax.device_put(leaf))
    alpha, dropout = config.get("lora_alpha", 8), config.get("lora_dropout") or 0.0
    return LoRA(model, tuple(paths), rank=rank, alpha=alpha, dropout=dropout), params


def _bare(model: Family, name: str) -> str:
    """A name without what peft and the head's class add to it."""
    return name.removeprefix(_PEFT_PREFIX).removeprefix(model.prefix).replace(".base_layer", "")


def _setting(config: Config, patterns: str, module: str, default: Any) -> Any:
    given = (config.get(patterns) or {}).items()
    return next((v for key, v in given if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _is_target(config: Config, module: str) -> bool:
    """Whether the config plainly says that this module has an adapter."""
    targets = config.get("target_modules") or []
    if config.get("exclude_modules") or config.get("layers_to_transform") is not None:
        return False
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, module))
    return any(f".{module}".endswith(f".{target}") for target in targets)


def _modules(model: Family, params: Variables) -> dict[str, dict[str, tuple[int, int]]]:
    """For each of PyTorch's linear modules, the paths of its parts and their (inputs, outputs)."""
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

    modules = collections.defaultdict[str, dict[str, tuple[int, int]]](dict)
    # A fused module has the query first, then the key and the value.
    leaves = leaves_by_path(params)
    for label in sorted(leaves, key=lambda label: ("/query/" not in label, label)):
        (path, _, leaf), kernel = label.rpartition("/"), leaves[label]
        if leaf == "kernel" and kernel.ndim < 4:
            inputs = math.prod(kernel.shape[: -1 if path.endswith("/out") else 1])
            name = module(path).removeprefix(model.prefix if model.classes == 0 else "")
            modules[name][path] = inputs, kernel.size // inputs
    return modules
