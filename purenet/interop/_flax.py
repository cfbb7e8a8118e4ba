"""Flax modules as layers, and purenet models as Flax modules. Flax is imported on first use."""

import importlib.util
from collections.abc import Callable
from typing import Any

from purenet.layers._layer import Layer, LayerLike, as_layer
from purenet.layers._variables import Variables


def from_flax(
    module: Any, *, call: Callable[[Any, Any, bool], Any] | None = None, name: str | None = None
) -> Layer:
    """A Flax module as a layer. Its params and state become plain nested dicts under the layer.

        pn.from_flax(nn.Dense(8))
        pn.from_flax(lambda rngs: nnx.Linear(4, 8, rngs=rngs))

    Args:
        module: a Linen module; a function from `nnx.Rngs` to an NNX module, whose weights `init`
            draws; or an NNX module, whose present weights `init` returns.
        call: `call(module, x, train)`, for a module that takes more than x and a mode. By default
            the mode goes to whichever of `train`, `training`, `is_training`, `deterministic` and
            `use_running_average` the module's `__call__` has.
    """
    _require_flax("from_flax")
    from flax import linen, nnx

    from purenet.interop._linen import FlaxLinen, hashable
    from purenet.interop._nnx import FlaxNnx, Snapshot

    if isinstance(module, linen.Module):
        return FlaxLinen(hashable(module), call, name=name)
    if isinstance(module, nnx.Module):
        return FlaxNnx(Snapshot(module), call, name=name)
    if isinstance(module, Layer) or not callable(module) or _is_subclass(module, linen.Module):
        raise TypeError(
            "expected a Flax module, such as nn.Dense(8), or a function from nnx.Rngs to an NNX "
            f"module, got {module!r}"
        )
    return FlaxNnx(module, call, name=name)


def to_linen(model: LayerLike, *, name: str | None = None) -> Any:
    """The model as a Linen module, called as `module(x, train=False)`.

    Its "params" are the model's params and its "batch_stats" the model's state, unchanged.
    Randomness comes from the "dropout" stream.

        variables = pn.to_linen(model).init(key, x)
    """
    _require_flax("to_linen")
    from purenet.interop._linen import Purenet

    return Purenet(as_layer(model), name=name)


def to_nnx(
    model: LayerLike, params: Variables, state: Variables | None = None, *, rngs: Any = None
) -> Any:
    """The model with these weights as an NNX module. Like any, it trains until `.eval()`.

    Randomness comes from the "dropout" stream of `rngs`. `module.to_purenet()` gives
    `(params, state)` back.

        module = pn.to_nnx(model, *model.init(key, x), rngs=nnx.Rngs(0))
    """
    _require_flax("to_nnx")
    from purenet.interop._nnx import Purenet

    return Purenet(as_layer(model), params, {} if state is None else state, rngs)


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _require_flax(function: str) -> None:
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(
            f"{function} needs Flax; install it with: pip install flax", name="flax"
        )
