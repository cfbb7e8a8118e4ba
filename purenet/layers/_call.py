"""One `init` or `apply`: the variables and keys that all its layers share, each by its path."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import get_opaque_trace_state

from purenet.core import (
    FrozenState,
    Initializer,
    Path,
    Variables,
    analysing,
    fold_names,
    for_device,
    leaves_by_path,
    near_paths,
    read,
    written,
)
from purenet.layers._checks import check_name

POSITION = "cache_position"
"""The name of the state, (batch,), in which a layer with a cache counts the steps that it saw."""


class MissingVariableError(ValueError):
    """The params or the state lack the variable that a layer asked for by `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclasses.dataclass(eq=False)
class DryRun:
    """A trace that learns whether a model can use a cache. It computes nothing.

    At `init`, the layers declare their caches, with room for one step. At `apply`, they leave out
    all that looks along the steps, so that whatever still does so is not covered by a cache.
    """

    steps: tuple[int, Any]
    """The batch's size, and the symbol for the number of steps."""
    limits: list[int] = dataclasses.field(default_factory=list)
    """The numbers of positions that layers have."""


dry_run: Any = jax.make_user_context(None)  # It is part of the key of every JAX cache.


@dataclasses.dataclass(kw_only=True)
class Call:
    """A `Scope` is this with a layer's path."""

    variables: dict[str, Variables]  # Under "params" and "state".
    key: jax.Array | None
    train: bool
    creating: bool = False
    is_only_read: bool = False  # An `init`'s forward pass is always analysed, its weights seldom.
    frozen: tuple[str, ...] = ()
    draws: collections.Counter[Path] = dataclasses.field(default_factory=collections.Counter)
    owners: dict[Path, Any] = dataclasses.field(default_factory=dict)
    used: set[Path] = dataclasses.field(default_factory=set)  # Each starts with its collection.
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    located_error: int | None = None  # The id of the error that already names its layer.

    def under(self, path: Path) -> dict[str, Variables]:
        """The "params" and the "state" of the layer at `path`."""
        return {part: read(tree, path) or {} for part, tree in self.variables.items()}

    def variable(
        self, collection: str, path: Path, shape: tuple[int, ...], init: Initializer, dtype: Any
    ) -> jax.Array:
        """Reads a variable, or during `init` creates it."""
        check_name(name := path[-1])
        tree, label = self.variables[collection], "/".join(path)
        value = read(tree, path)
        if value is None and self.creating:
            self.refuse_transform(f"creating {name!r}")
            assert self.key is not None
            with analysing(self.is_only_read):
                value = jnp.asarray(init(fold_names(self.key, *path), shape, dtype), dtype)
            if value.shape != shape:
                raise ValueError(f"the initializer of {name!r} gave {value.shape}, not {shape}")
            self.variables[collection] = written(tree, path, value)
        if value is None:
            raise MissingVariableError(
                f"{collection} has no {label!r}{near_paths(label, leaves_by_path(tree))}; "
                f"pass the {collection} that this model's init or fit returned",
                name,
            )
        if isinstance(value, Mapping):
            raise ValueError(f"{label!r} names both a variable and a child layer; rename one")
        if jnp.shape(value) != shape:
            raise ValueError(
                f"{label!r} has shape {jnp.shape(value)}, but this input needs {shape}; "
                "give the model inputs shaped like those it was initialized with"
            )
        self.used.add((collection, *path))
        return jnp.asarray(for_device(label, value))

    def update(self, path: Path, value: Any) -> None:
        name, old = path[-1], read(self.variables["state"], path)
        self.refuse_transform(f"updating {name!r}")
        value = dict(value) if isinstance(value, FrozenState) else value
        if old is None:
            if isinstance(value, Mapping) and not value:
                return  # The state of a child that has none.
            raise ValueError(f"there is no state {name!r} to update; declare it with scope.state")
        old_shapes, new_shapes = jax.tree.map(jnp.shape, old), jax.tree.map(jnp.shape, value)
        if old_shapes != new_shapes:
            raise ValueError(f"state {name!r} has shape {old_shapes}, its update {new_shapes}")
        if not self.creating:  # The input of init has a shape but no values.
            value = jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), value, old)
            self.variables["state"] = written(self.variables["state"], path, value)

    def draw(self, path: Path) -> jax.Array:
        """The next key of the layer at `path`."""
        if self.key is None:
            raise ValueError("this layer needs randomness; pass key= to apply")
        self.refuse_transform("drawing a key")
        self.draws[path] += 1
        # No name holds a slash, so a draw never gets the key of a parameter or a child.
        return fold_names(self.key, *path, f"/draw {self.draws[path]}")

    def advance(self, path: Path, batch: int, steps: int, limit: int | None) -> jax.Array:
        """The positions of the next steps, (batch, steps). The layer's position moves past them."""
        path = (*path, POSITION)
        start = self.variable("state", path, (batch,), jax.nn.initializers.zeros, jnp.int32)
        if (trial := dry_run.value) is None:
            self.update(path, start + steps)
            return start[:, None] + jnp.arange(steps, dtype=jnp.int32)[None]
        if not self.creating:
            if (batch, steps) != trial.steps:
                raise ValueError("its first two axes are not the batch and the steps")
            if limit is not None:
                trial.limits.append(limit)
            self.update(path, checkpoint_name(start + 1, POSITION))
        return jnp.broadcast_to(start[:, None], (batch, steps))

    def may_change(self) -> bool:
        """Whether the running code is outside all JAX transforms that began within this call.

        A value stored from inside one is a leaked tracer, and a key drawn inside a scan would be
        the same at every step.
        """
        return bool(get_opaque_trace_state() == self.trace)

    def refuse_transform(self, action: str) -> None:
        if not self.may_change():
            raise RuntimeError(
                f"{action} inside a JAX transform (scan, vmap, grad, jit, ...) is not possible; "
                "do it outside, or take the child's variables with scope.pure and pass them in"
            )

    def locate(self, error: Exception, where: str) -> None:
        """Names the layer in an error that names none yet. Its type and traceback stay."""
        if self.located_error == id(error):
            return
        self.located_error = id(error)
        if re.match(r"\S+\.forward\(\) missing", str(error)):
            advice = "a layer takes one input: write forward(self, scope, x), and pass a tuple"
            error.args = (f"{error}; {advice}, which forward unpacks",)
        if error.args == (str(error),):
            error.args = (f"{where}: {error}",)
        else:
            error.add_note(f"in the layer {where}")
