"""Flax modules as layers, and purenet models as Flax modules.

Flax is imported on first use, and NNX apart from Linen, since only one of them may import.
"""

import importlib.metadata
import importlib.util
import sys
from typing import Any

import jax

from purenet.core import Variables
from purenet.interop._guest import Caller
from purenet.layers import Layer, LayerLike, as_layer


def from_flax(module: Any, *, call: Caller | None = None, name: str | None = None) -> Layer:
    """A Flax module as a layer. Its params and state become plain nested dicts under the layer.

    Its random streams come from the `key` of `apply`, and what it records with `sow` is dropped.
    A module that is frozen as a whole runs as at inference. A slash in the name of a Linen
    variable becomes `%2F`.

        pn.from_flax(nn.Dense(8))
        pn.from_flax(lambda rngs: nnx.Linear(4, 8, rngs=rngs))

    Args:
        module: a Linen module; a function from `nnx.Rngs` to an NNX module, whose weights `init`
            draws; or an NNX module, whose present weights `init` returns.
        call: `call(module, x, train)`, for a module that takes more than x and a mode. By default
            the mode goes to whichever of `train`, `training`, `is_training`, `deterministic` and
            `use_running_average` the module's `__call__` has. An NNX module also gets `.train()`
            or `.eval()`. A Linen module whose mode is fixed in a field needs `call`.
    """
    bridge = _bridge("linen", "from_flax")
    if isinstance(module, bridge.linen.Module):
        return bridge.as_guest(module, call, name)
    # An NNX module needs no `__call__` if `call` is given. If one exists, NNX has been imported.
    is_nnx = isinstance(module, getattr(sys.modules.get("flax.nnx"), "Module", ()))
    is_linen_class = isinstance(module, type) and issubclass(module, bridge.linen.Module)
    if not is_nnx and (not callable(module) or isinstance(module, Layer) or is_linen_class):
        raise TypeError(
            "expected a Flax module, such as nn.Dense(8), or a function from nnx.Rngs to an NNX "
            f"module, got {module!r}"
        )
    return _bridge("nnx", "from_flax").as_guest(module, call, name)


def to_linen(model: LayerLike, *, name: str | None = None) -> Any:
    """The model as a Linen module, called as `module(x, train=False)`.

    Its "params" are the model's params and its "batch_stats" the model's state, unchanged.
    Randomness comes from the "dropout" stream.

        variables = pn.to_linen(model).init(key, x)
    """
    return _bridge("linen", "to_linen").Purenet(as_layer(model), name=name)


def to_nnx(
    model: LayerLike, params: Variables, state: Variables | None = None, *, rngs: Any = None
) -> Any:
    """The model with these weights as an NNX module. Like any, it trains until `.eval()`.

    Randomness comes from the "dropout" stream of `rngs`. `module.to_purenet()` gives
    `(params, state)` back.

        module = pn.to_nnx(model, *model.init(key, x), rngs=nnx.Rngs(0))
    """
    state = {} if state is None else state
    return _bridge("nnx", "to_nnx").Purenet(as_layer(model), params, state, rngs)


def _bridge(part: str, function: str) -> Any:
    """Imports `_linen.py` or `_nnx.py`, and with it that part of Flax."""
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(
            f"{function} needs Flax; install it with: pip install flax", name="flax"
        )
    try:
        return importlib.import_module(f"purenet.interop._{part}")
    except (ImportError, AttributeError) as error:  # Flax uses private parts of jax, which move.
        raise ImportError(
            f"{function} needs flax.{part}, which Flax {importlib.metadata.version('flax')} cannot "
            f"import with jax {jax.__version__} ({error}); install a newer Flax, or the jax that "
            "this Flax was released for",
            name=f"flax.{part}",
        ) from error
