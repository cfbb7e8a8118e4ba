"""Both directions between purenet and Flax Linen."""

import dataclasses
import functools
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen

from purenet.core import leaves_by_path
from purenet.interop._guest import MODES, Caller, Guest
from purenet.layers import Layer, Scope


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Stands for a module that cannot be hashed, as one that holds a list cannot."""

    module: linen.Module


def as_guest(module: linen.Module, call: Caller | None, name: str | None) -> Layer:
    for mode in MODES:  # A field cannot follow `train`.
        if call is None and isinstance(value := getattr(module, mode, None), bool):
            raise ValueError(
                f"{type(module).__name__} holds {mode}={value}, so it would run alike in "
                f"training and at inference; leave that field None and take {mode} in its "
                "__call__, or pass call=lambda module, x, train: module(x) to keep the one mode"
            )
    try:
        hash(module)
    except TypeError:
        return FlaxLinen(_ByIdentity(module), call, name=name)
    return FlaxLinen(module, call, name=name)


def _renamed(tree: Any, rename: Callable[[str], str]) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    return {rename(name): _renamed(branch, rename) for name, branch in tree.items()}


def _leaves(tree: Mapping[str, Any]) -> dict[str, Any]:
    """By path. `WeightNorm` and `SpectralNorm` put slashes in names, where a path would split."""
    return leaves_by_path(_renamed(tree, lambda name: name.replace("%", "%25").replace("/", "%2F")))


class FlaxLinen(Layer):
    """Its params are the module's "params"; its state is the other collections, each by name."""

    module: linen.Module | _ByIdentity
    call: Caller | None = None

    def forward(self, scope: Scope, x: Any) -> Any:
        module = self.module.module if isinstance(self.module, _ByIdentity) else self.module
        guest = Guest(scope, self.call)
        method = functools.partial(guest.run)  # Linen would unbind a method.
        if guest.is_new:
            made = dict(linen.meta.unbox(module.init(scope.key(), x, method=method)))
            guest.create("params", _leaves(made.pop("params", {})))
            # What `sow` collects is a growing tuple, not state.
            state = {p: a for p, a in _leaves(made).items() if not isinstance(a, tuple)}
            guest.create("state", state)
        state, key = guest.held("state"), guest.key()
        y, changed = module.apply(
            _renamed({"params": guest.held("params"), **state}, urllib.parse.unquote),
            x,
            rngs=None if key is None else {"params": key},  # Every other stream falls back on it.
            method=method,
            mutable=list(state),
        )
        for collection, tree in changed.items():
            guest.update(_leaves(tree), collection)
        return y


class Purenet(linen.Module):
    """A purenet model inside Linen."""

    model: Layer

    @linen.compact
    def __call__(self, x: Any, train: bool = False) -> Any:
        if self.is_initializing() and not any(self._held()):
            params, state = self.model.init(self.make_rng("params"), x)
            self._put("params", params)
            self._put("batch_stats", state)
        has_key = self.has_rng("dropout") or self.has_rng("params")
        params, state = self._held()
        key = self.make_rng("dropout") if has_key else None
        y, new_state = self.model.apply(params, state, x, train=train, key=key)
        if new_state is not state and not self.is_initializing():
            self._put("batch_stats", new_state)
        return y

    def _held(self) -> tuple[Any, Any]:
        return self.variables.get("params", {}), self.variables.get("batch_stats", {})

    def _put(self, collection: str, tree: Mapping[str, Any]) -> None:
        for name, branch in tree.items():
            # Linen changes the dicts that it is given, so it gets copies.
            self.put_variable(collection, name, jax.tree.map(lambda leaf: leaf, branch))
