"""`lora` and `merge_lora`."""

from collections.abc import Iterable, Mapping
from typing import Any

from purenet.core import Variables, as_paths, key_from_seed
from purenet.layers import Layer, LoRA, as_layer


def lora(
    model: Layer,
    params: Variables,
    patterns: str | Iterable[str],
    *,
    rank: int = 8,
    alpha: float | None = None,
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
        seed: from which `lora_a` is drawn.
    """
    if not (patterns := as_paths(patterns)):
        raise ValueError("lora needs a pattern, such as '*/value', or '*' for every matrix")
    adapted = LoRA(as_layer(model), patterns, rank=rank, alpha=rank if alpha is None else alpha)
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
