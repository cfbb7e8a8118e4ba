"""Layers that run another under a JAX transform: `Remat` under a checkpoint, `Repeat` in a scan.

The layer gets a copy of the `Call` there. What it changes in that copy leaves the transform as a
result, and is stored outside.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import ad

from purenet.core import Path, Variables, check_count, leaves_by_path, written
from purenet.layers._checks import array_input
from purenet.layers._containers import by_name
from purenet.layers._layer import Layer, LayerLike, Scope, as_layer
from purenet.layers._padding import Carried, Padded, bare, has_lengths, run_child

_Changes = dict[Path, Any]
"""New or updated leaves, each by "params" or "state" and its full path."""

# On a CPU, these versions see that the second run equals the first, and keep the first's values.
_XLA_UNDOES_REMAT = jax.__version_info__ < (0, 11, 2)


class Remat(Layer):
    """Keeps only its layer's input for the backward pass, and computes the rest again there.

    Names, weights and random draws are those of the layer alone. Wrap each block of a deep
    network: one `Remat` around all of it saves nothing.

        pn.Sequential([pn.Remat(block) for block in blocks])
    """

    layer: LayerLike

    def __post_init__(self) -> None:
        _check_child(self)
        object.__setattr__(self, "name", self.name or self._shown.name)

    @property
    def kind(self) -> str:
        return self._shown.kind

    @property
    def _shown(self) -> Layer:
        """What a `Watcher` sees at this path."""
        return as_layer(self.layer)

    def forward(self, scope: Scope, x: Any) -> Any:
        if not scope._may_fuse:  # At init, and for those who read each layer's values.
            return self._shown.forward(scope, x)
        may_change = scope._call.may_change()

        # As a closure, so that what is known in x stays known.
        def run() -> tuple[Any, _Changes]:
            with _inside(scope, may_change) as inner:
                y = self._shown.forward(inner, x)
            return y, _changes(inner, scope._path, scope._call.under(scope._path))

        checkpointed = jax.checkpoint(run)
        is_undone = scope.train and _XLA_UNDOES_REMAT and jax.default_backend() == "cpu"
        y, changes = _in_a_branch(checkpointed) if is_undone else checkpointed()
        _store(scope, changes)
        return y


class Repeat(Layer):
    """Runs `count` copies of a layer in turn, as a `scan` that compiles the layer once.

    Each copy has its own weights, state and random draws. Every leaf of params and state has a
    first axis of `count`. The layer must return the shapes and dtypes that it takes. A path names
    its layer in all copies, so use two `Repeat`s to freeze only the first blocks. `fit` refuses an
    optimizer that goes by a leaf's shape or norm, such as LAMB or Muon.

        pn.Repeat(pn.Residual(pn.Dense(64)), 48)  # residual_0/dense_0/kernel: (48, 64, 64)
    """

    layer: LayerLike
    count: int

    def __post_init__(self) -> None:
        _check_child(self)
        check_count("Repeat's count", self.count)

    @property
    def children(self) -> dict[str, Layer]:
        """The layer, under the name that it has in params and paths."""
        return by_name([self.layer])

    @property
    def _first_layers(self) -> list[Layer]:
        return list(self.children.values())

    def forward(self, scope: Scope, x: Any) -> Any:
        [(name, layer)] = self.children.items()
        call, path, may_change = scope._call, (*scope._path, name), scope._call.may_change()
        stacks = call.under(path)
        self._check_stacks(stacks, path)
        key = scope.key() if may_change and call.key is not None else call.key
        # The lengths stay outside the loop, whose carry is the sequences alone.
        given = Padded(*x) if has_lengths(self, x) else x

        def step(x: Any, own: tuple[jax.Array, dict[str, Variables]]) -> tuple[Any, _Changes]:
            number, slices = own
            with _inside(
                scope,
                may_change,
                variables={p: written(call.variables[p], path, slices[p]) for p in slices},
                key=None if key is None else jax.random.fold_in(key, number),
                draws=collections.Counter(),
            ) as inner:
                if isinstance(given, Carried):
                    y = bare(run_child(inner, name, layer, dataclasses.replace(given, x=x)))
                elif isinstance(given, Padded):
                    y = bare(run_child(inner, name, layer, given._replace(x=x)))
                else:
                    y = inner.run(name, layer, x)
            if _types(y) != _types(x):
                raise ValueError(
                    f"a repeated layer must return what it takes, but {name} takes {_types(x)} "
                    f"and returns {_types(y)}; put what changes the shape or type before Repeat"
                )
            return y, _changes(inner, path, slices)

        numbers = jnp.arange(self.count, dtype=jnp.uint32)
        y, changes = jax.lax.scan(step, jax.tree.map(array_input, bare(given)), (numbers, stacks))
        _store(scope, changes)
        return y

    def _check_stacks(self, stacks: dict[str, Variables], path: Path) -> None:
        for tree in stacks.values():
            for label, leaf in leaves_by_path(tree, "/".join((*path, ""))).items():
                if jnp.shape(leaf)[:1] != (self.count,):
                    raise ValueError(
                        f"{label!r} has shape {jnp.shape(leaf)}, but needs a first axis of "
                        f"{self.count}, one for each copy; pass the weights of this model's init"
                    )


def _check_child(parent: Remat | Repeat) -> None:
    kind = type(parent).__name__
    if isinstance(parent.layer, tuple):
        raise TypeError(f"{kind} takes one layer; wrap a list in Sequential")
    if not callable(parent.layer):
        raise TypeError(f"{kind} takes a layer as its first argument, got {parent.layer!r:.80}")
    as_layer(parent.layer)


def _in_a_branch(function: Callable[[], Any]) -> Any:
    """`function()` in a conditional that always takes it, which XLA merges with nothing else."""
    types = []

    def taken() -> Any:
        results = function()
        types.append(jax.tree.map(jax.typeof, results))
        return results

    branches = taken, lambda: jax.tree.map(ad.zeros_like_aval, types[0])
    return jax.lax.switch(jax.lax.optimization_barrier(jnp.int32(0)), branches)


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(jnp.shape(a))}", tree)


@contextlib.contextmanager
def _inside(scope: Scope, may_change: bool, **fields: Any) -> Iterator[Scope]:
    """A scope at the same path for use under a transform. What it changes stays in it."""
    call = scope._call
    trace = get_opaque_trace_state() if may_change else call.trace
    inner = dataclasses.replace(call, **{"variables": {**call.variables}, "trace": trace, **fields})
    try:
        yield Scope(inner, scope._path)
    finally:
        call.located_error = inner.located_error


def _changes(inner: Scope, path: Path, before: dict[str, Variables]) -> _Changes:
    old = leaves_by_path(before)
    return {
        (part, *path, *label.split("/")): leaf
        for part, tree in inner._call.under(path).items()
        for label, leaf in leaves_by_path(tree).items()
        if leaf is not old.get(f"{part}/{label}")
    }


def _store(scope: Scope, changes: _Changes) -> None:
    variables = scope._call.variables
    for (part, *path), leaf in changes.items():
        variables[part] = written(variables[part], tuple(path), leaf)
