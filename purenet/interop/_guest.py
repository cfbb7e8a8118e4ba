"""What a Linen and an NNX module need alike in order to run as a layer.

A module makes its variables itself, all at once, which `Scope`'s public methods do not allow. So
this file, alone in `interop`, reaches into a scope.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from purenet.core import Variables, is_under, leaves_by_path, read, written
from purenet.layers import Scope

Caller = Callable[[Any, Any, bool], Any]

# Flax has no one name for the mode. Each of these has this value in training.
MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def call_in_mode(module: Any, x: Any, train: bool) -> Any:
    """A mode that an NNX module holds as a setting is left to its `train` and `eval`."""
    accepted = inspect.signature(type(module).__call__).parameters
    wanted = [n for n in MODES if n in accepted and not isinstance(getattr(module, n, None), bool)]
    return module(x, **{name: MODES[name] == train for name in wanted})


def is_new(scope: Scope) -> bool:
    """Whether this is `init`, and the first run of the layer."""
    return scope._call.creating and not any(held(scope, part) for part in ("params", "state"))


def held(scope: Scope, part: str) -> Variables:
    """All the layer's "params" or "state"."""
    return read(scope._call.variables[part], scope._path) or {}


def create(scope: Scope, part: str, leaves: Mapping[str, Any]) -> None:
    """Stores the leaves that the module's own initializers made, by their paths in the layer."""
    scope._refuse_transform("creating a Flax module's variables")
    variables = scope._call.variables
    for path, leaf in leaves.items():
        variables[part] = written(variables[part], (*scope._path, *path.split("/")), leaf)


def update(scope: Scope, leaves: Mapping[str, Any], collection: str | None = None) -> None:
    """Sets those leaves of the state that have changed and are not frozen."""
    prefix: tuple[str, ...] = () if collection is None else (collection,)
    old = leaves_by_path(read(held(scope, "state"), prefix) or {})
    for path, leaf in leaves.items():
        frozen = is_under("/".join((*scope._path, path)), scope._call.frozen)
        if path in old and leaf is not old[path] and not frozen:
            *parents, name = (*scope._path, *prefix, *path.split("/"))
            Scope(scope._call, tuple(parents)).update(name, leaf)


def key_if_any(scope: Scope) -> jax.Array | None:
    return None if scope._call.key is None else scope.key()
