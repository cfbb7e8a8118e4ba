"""Scope: how a layer reaches its parameters, state, random keys and children."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from purenet.core import (
    FrozenState,
    Path,
    Variables,
    fold_names,
    for_device,
    is_under,
    leaves_by_path,
    near_paths,
    read,
    seen_from,
    written,
)
from purenet.layers import _watching
from purenet.layers._checks import check_name
from purenet.layers._initializers import Initializer
from purenet.text import printable

if TYPE_CHECKING:
    from purenet.layers._layer import Layer


@dataclasses.dataclass(kw_only=True)
class Call:
    """What all the scopes of one `init` or `apply` share."""

    variables: dict[str, Variables]  # Under "params" and "state".
    key: jax.Array | None
    train: bool
    creating: bool = False
    frozen: tuple[str, ...] = ()
    draws: collections.Counter[Path] = dataclasses.field(default_factory=collections.Counter)
    owners: dict[Path, Any] = dataclasses.field(default_factory=dict)
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    located_error: int | None = None  # The id of the error that already names its layer.


class Scope:
    """One layer's view of the current `init` or `apply`; `Layer.forward` receives it.

    Inside `jax.lax.scan`, `jax.grad` or any other transform, a scope can be read but not changed:
    take a child's variables with `pure` first, and call the child with them.
    """

    def __init__(self, call: Call, path: Path = ()) -> None:
        self._call = call
        self._path = path

    @property
    def train(self) -> bool:
        """Whether this is a training pass. `init` counts as one."""
        return self._call.train

    @property
    def frozen(self) -> bool:
        """Whether this layer, or one around it, is frozen. It should then leave its state alone."""
        return is_under("/".join(self._path), self._call.frozen)

    def param(self, name: str, shape: Sequence[int], init: Initializer) -> jax.Array:
        """A float32 parameter, which `init(key, shape, dtype)` makes during `Layer.init`."""
        return self._variable("params", name, tuple(shape), init, jnp.float32)

    def state(
        self, name: str, shape: Sequence[int], init: Initializer, *, dtype: Any = jnp.float32
    ) -> jax.Array:
        """The current value of a variable that `update` changes and no optimizer does."""
        return self._variable("state", name, tuple(shape), init, dtype)

    def update(self, name: str, value: Any) -> None:
        """Sets a state variable, or the whole state of a child from `pure`. Types are kept."""
        self._refuse_transform(f"updating {name!r}")
        variables, path = self._call.variables, (*self._path, name)
        old = read(variables["state"], path)
        value = dict(value) if isinstance(value, FrozenState) else value
        if old is None:
            if isinstance(value, Mapping) and not value:
                return  # The state of a child that has none.
            raise ValueError(f"there is no state {name!r} to update; declare it with scope.state")
        old_shapes, new_shapes = jax.tree.map(jnp.shape, old), jax.tree.map(jnp.shape, value)
        if old_shapes != new_shapes:
            raise ValueError(f"state {name!r} has shape {old_shapes}, its update {new_shapes}")
        if not self._call.creating:  # The input of init has a shape but no values.
            value = jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), value, old)
            variables["state"] = written(variables["state"], path, value)

    def key(self) -> jax.Array:
        """A new random key, decided by the call's key, this layer's path and its earlier draws."""
        call = self._call
        if call.key is None:
            raise ValueError("this layer needs randomness; pass key= to apply")
        self._refuse_transform("drawing a key")
        call.draws[self._path] += 1
        # No name holds a slash, so a draw never gets the key of a parameter or a child.
        return fold_names(call.key, *self._path, f"/draw {call.draws[self._path]}")

    def run(self, name: str, layer: Layer | Callable[[Any], Any], x: Any) -> Any:
        """Runs a child on x. Running it again under the same name shares its weights."""
        from purenet.layers._layer import as_layer  # Layer and Scope need each other.

        check_name(name)
        child, path = as_layer(layer), (*self._path, name)
        owner = self._call.owners.setdefault(path, child)
        if owner != child and any(read(tree, path) for tree in self._call.variables.values()):
            raise ValueError(
                f"two different layers are both named {name!r}; rename one, "
                "or build the layer once and run it twice to share its weights"
            )
        with jax.named_scope(name):
            return run_forward(self._call, path, child, x)

    def pure(
        self, name: str, layer: Layer | Callable[[Any], Any], x: Any
    ) -> tuple[Variables, Variables]:
        """A child's `(params, state)` for inputs like x, to apply it under a JAX transform.

        The state knows what is frozen in the child, so pass it to `apply` even where it is empty.
        """
        check_name(name)
        if self._call.creating:
            self.run(name, layer, x)
        variables, path = self._call.variables, (*self._path, name)
        params, state = (read(variables[part], path) or {} for part in ("params", "state"))
        if watcher := _watching.current.get():
            watcher.lend(name, layer, params)
        return params, FrozenState.of(state, seen_from("/".join(path), self._call.frozen))

    def _beside(self, name: str) -> Scope:
        return Scope(self._call, (*self._path[:-1], name))

    @property
    def _may_fuse(self) -> bool:
        # Most mistakes in shapes show at init, where unfused layers each report their own.
        watcher = _watching.current.get()
        return not self._call.creating and (watcher is None or watcher.fuses)

    def _variable(
        self, collection: str, name: str, shape: tuple[int, ...], init: Initializer, dtype: Any
    ) -> jax.Array:
        check_name(name)
        call, path = self._call, (*self._path, name)
        tree, label = call.variables[collection], "/".join(path)
        value = read(tree, path)
        if value is None and call.creating:
            self._refuse_transform(f"creating {name!r}")
            assert call.key is not None
            value = jnp.asarray(init(fold_names(call.key, *path), shape, dtype), dtype)
            if value.shape != shape:
                raise ValueError(f"the initializer of {name!r} gave {value.shape}, not {shape}")
            call.variables[collection] = written(tree, path, value)
        if value is None:
            raise ValueError(
                f"{collection} has no {label!r}{near_paths(label, leaves_by_path(tree))}; "
                f"pass the {collection} that this model's init or fit returned"
            )
        if isinstance(value, Mapping):
            raise ValueError(f"{label!r} names both a variable and a child layer; rename one")
        if jnp.shape(value) != shape:
            raise ValueError(
                f"{label!r} has shape {jnp.shape(value)}, but this input needs {shape}; "
                "give the model inputs shaped like those it was initialized with"
            )
        return jnp.asarray(for_device(label, value))

    def _refuse_transform(self, action: str) -> None:
        # A value stored from inside a transform is a leaked tracer, and a key drawn inside a
        # scan would be the same at every step.
        if get_opaque_trace_state() != self._call.trace:
            raise RuntimeError(
                f"{action} inside a JAX transform (scan, vmap, grad, jit, ...) is not possible; "
                "do it outside, or take the child's variables with scope.pure and pass them in"
            )


def run_forward(call: Call, path: Path, layer: Layer, x: Any) -> Any:
    """Runs a layer, and puts its path on any error that no layer inside it has claimed."""
    try:
        if watcher := _watching.current.get():
            forward = functools.partial(layer.forward, Scope(call, path))
            return watcher.run(path, layer, call.variables["params"], forward, x)
        return layer.forward(Scope(call, path), x)
    except Exception as error:
        if call.located_error != id(error):
            call.located_error = id(error)
            where = printable("/".join(path) or layer.name or layer.kind)
            # The error itself goes on, so its type and traceback stay as they were.
            if error.args == (str(error),):
                error.args = (f"{where}: {error}",)
            else:
                error.add_note(f"in the layer {where}")
        raise
