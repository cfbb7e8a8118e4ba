"""Both directions between purenet and Flax NNX."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from purenet.core import Variables, fold_names, leaves_by_path, near_paths
from purenet.interop._guest import Caller, Guest
from purenet.layers import Layer, MissingVariableError, Scope


def as_guest(module: Any, call: Caller | None, name: str | None) -> Layer:
    return FlaxNnx(Snapshot(module) if isinstance(module, nnx.Module) else module, call, name=name)


class Snapshot:
    """Builds copies of a module as it is now, whatever happens to it later."""

    def __init__(self, module: nnx.Module) -> None:
        self._module = nnx.clone(module)

    def __call__(self, rngs: nnx.Rngs) -> nnx.Module:
        return nnx.clone(self._module)

    def __repr__(self) -> str:
        return type(self._module).__name__


class FlaxNnx(Layer):
    """Its params are the module's `Param`s; its state is the other variables but random streams."""

    build: Callable[[nnx.Rngs], nnx.Module]
    call: Caller | None = None

    def forward(self, scope: Scope, x: Any) -> Any:
        guest = Guest(scope, self.call)
        if guest.is_new:
            made = _built(self.build, nnx.Rngs(scope.key()))
            for part in ("params", "state"):
                guest.create(part, _values(made, part))
        graph, outline = _outline(self.build)
        given = {part: leaves_by_path(guest.held(part)) for part in ("params", "state")}
        key = guest.key()

        def fill(keys: tuple[Any, ...], blank: Any) -> Any:
            path, part = _path(keys), _part(blank)
            if isinstance(blank, nnx.RngState):
                return blank.replace(_stream(blank, path, key))
            if part is None:
                return blank
            if path not in given[part]:
                raise MissingVariableError(
                    f"{part} has no {path!r}{near_paths(path, given[part])}; "
                    f"pass the {part} that this model's init or fit returned",
                    name=path.rpartition("/")[2],
                )
            value = jnp.asarray(given[part][path])  # NNX would change a NumPy array in place.
            if value.shape != (shape := jax.tree.leaves(blank)[0].shape):
                raise ValueError(f"{path!r} has shape {value.shape}, but the module needs {shape}")
            return blank.replace(value) if isinstance(blank, nnx.Variable) else value

        module = nnx.merge(graph, nnx.map_state(fill, outline), copy=True)
        module.train() if guest.train else module.eval()
        y = guest.run(module, x)
        if guest.train and key is None and _has_drawn(module):
            scope.key()  # Raises, and asks for a key.
        guest.update(_values(module, "state"))
        return y


def _built(build: Callable[..., nnx.Module], rngs: nnx.Rngs) -> nnx.Module:
    # Flax's own classes, and so partials of them, take rngs by name only.
    owner = build.func if isinstance(build, functools.partial) else build
    accepted = inspect.signature(owner.__init__ if isinstance(owner, type) else owner).parameters  # type: ignore[misc]
    module = build(rngs=rngs) if "rngs" in accepted else build(rngs)
    if not isinstance(module, nnx.Module):
        raise TypeError(f"expected the function to build an NNX module, got {module!r}")
    return module


@functools.lru_cache(maxsize=256)
def _outline(build: Callable[[nnx.Rngs], nnx.Module]) -> tuple[Any, Any]:
    """The module's graph, and its variables with shapes in place of values."""
    return jax.eval_shape(lambda: nnx.split(_built(build, nnx.Rngs(0))))


def _stream(blank: Any, path: str, key: jax.Array | None) -> Any:
    """A stream's key or count. Streams start anew from the call's key, so they are not state."""
    shape = blank.get_value().shape
    if isinstance(blank, nnx.RngCount):
        return np.zeros(shape, np.uint32)
    return jax.random.split(fold_names(jax.random.key(0) if key is None else key, path), shape)


def _has_drawn(module: nnx.Module) -> bool:
    # A count that nothing has raised is still the NumPy zero that it was given.
    counts = jax.tree.leaves(nnx.state(module, nnx.RngCount))
    return any(not isinstance(count, np.ndarray) or count.any() for count in counts)


def _part(variable: Any) -> str | None:
    """Where a variable is kept: "params", "state", or None for one that is not."""
    if isinstance(variable, nnx.RngState | nnx.Intermediate) or not jax.tree.leaves(variable):
        return None
    return "params" if isinstance(variable, nnx.Param) else "state"


def _path(keys: tuple[Any, ...]) -> str:
    return "/".join(map(str, keys))


def _values(module: nnx.Module, part: str) -> dict[str, Any]:
    return {
        _path(keys): variable.get_value() if isinstance(variable, nnx.Variable) else variable
        for keys, variable in nnx.to_flat_state(nnx.state(module))
        if _part(variable) == part
    }


class Purenet(nnx.Module):
    """A purenet model inside NNX: `params` holds `nnx.Param`s, and `state` `nnx.BatchStat`s."""

    def __init__(
        self, model: Layer, params: Variables, state: Variables, rngs: nnx.Rngs | None
    ) -> None:
        if not isinstance(params, Mapping) or not isinstance(state, Mapping):
            raise TypeError("params and state must be dicts; write to_nnx(model, *model.init(...))")
        self.model = nnx.static(model)
        self.params = nnx.data(jax.tree.map(lambda a: nnx.Param(jnp.asarray(a)), params))
        self.state = nnx.data(jax.tree.map(lambda a: nnx.BatchStat(jnp.asarray(a)), state))
        self.rngs = nnx.data(None if rngs is None else rngs["dropout"].fork())
        self.deterministic = False  # The name by which `train` and `eval` find it.

    def __call__(self, x: Any, train: bool | None = None) -> Any:
        train = not self.deterministic if train is None else train
        key = self.rngs() if train and self.rngs is not None else None
        params, state = self.to_purenet()
        y, new_state = self.model.apply(params, state, x, train=train, key=key)
        if new_state is not state:
            jax.tree.map(lambda new, variable: variable.set_value(new), new_state, self.state)
        return y

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def to_purenet(self) -> tuple[Variables, Variables]:
        """The present `(params, state)`, as plain dicts."""
        return jax.tree.map(
            lambda variable: variable.get_value(),
            (self.params, self.state),
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )
