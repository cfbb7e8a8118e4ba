"""How a Flax module runs in a layer's scope.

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


class Guest:
    """What a Linen and an NNX module need alike in order to run in a layer's scope."""

    def __init__(self, scope: Scope, call: Caller | None) -> None:
        self._scope, self._call = scope, call
        self.train = scope.train and not scope.frozen
        self.is_new = scope._call.creating and not (self.held("params") or self.held("state"))

    def run(self, module: Any, x: Any) -> Any:
        """A mode that an NNX module holds as a setting is left to its `train` and `eval`."""
        if self._call is not None:
            return self._call(module, x, self.train)
        accepted = inspect.signature(type(module).__call__).parameters.keys() & MODES
        wanted = (name for name in accepted if not isinstance(getattr(module, name, None), bool))
        return module(x, **{name: MODES[name] == self.train for name in wanted})

    def key(self) -> jax.Array | None:
        return None if self._scope._call.key is None else self._scope.key()

    def held(self, part: str) -> Variables:
        """All the layer's "params" or "state"."""
        return read(self._scope._call.variables[part], self._scope._path) or {}

    def create(self, part: str, leaves: Mapping[str, Any]) -> None:
        """Stores the leaves that the module's initializers made, by their paths in the layer."""
        self._scope._call.refuse_transform("creating a Flax module's variables")
        variables, own = self._scope._call.variables, self._scope._path
        for path, leaf in leaves.items():
            variables[part] = written(variables[part], (*own, *path.split("/")), leaf)

    def update(self, leaves: Mapping[str, Any], *collection: str) -> None:
        """Sets those leaves of the state that have changed and are not frozen."""
        call, own = self._scope._call, self._scope._path
        old = leaves_by_path(read(self.held("state"), collection) or {})
        for path, leaf in leaves.items():
            frozen = is_under("/".join((*own, path)), call.frozen)
            if path in old and leaf is not old[path] and not frozen:
                *parents, name = (*own, *collection, *path.split("/"))
                Scope(call, tuple(parents)).update(name, leaf)
