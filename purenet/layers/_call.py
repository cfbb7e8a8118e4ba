"""What the layers of one `init` or `apply` share, and the hook through which others watch them."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from purenet.core import Path, Variables, read, written

POSITION = "cache_position"
"""The name of the state, (batch,), in which a layer with a cache counts the steps that it saw."""

current_watcher = contextvars.ContextVar["Watcher | None"]("watcher", default=None)
# JAX's contexts are part of the key of each of its caches.
dry_run: Any = jax.make_user_context(None)
_watch: Any = jax.make_user_context(None)  # With a new number, a jit of the user's is traced anew.
_numbers = itertools.count()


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

    steps: tuple[int, Any]  # The batch's size, and the symbol for the number of steps.
    limits: list[int] = dataclasses.field(default_factory=list)  # The positions that layers have.


@dataclasses.dataclass
class Call:
    """One `init` or `apply`. A `Scope` is this with a layer's path."""

    variables: dict[str, Variables]  # Under "params" and "state".
    key: jax.Array | None
    train: bool
    creating: bool = False
    is_only_read: bool = False  # An `init`'s forward pass is always analysed, its weights seldom.
    frozen: tuple[str, ...] = ()
    draws: collections.Counter[Path] = dataclasses.field(default_factory=collections.Counter)
    owners: dict[Path, Any] = dataclasses.field(default_factory=dict)
    used: set[Path] = dataclasses.field(default_factory=set)  # Paths in `variables`.
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    located: list[Exception] = dataclasses.field(default_factory=list)  # They name their layer.

    def under(self, path: Path) -> dict[str, Variables]:
        """The "params" and the "state" of the layer at `path`."""
        return {part: read(tree, path) or {} for part, tree in self.variables.items()}

    def store(self, values: dict[Path, Any]) -> None:
        """Sets leaves or whole branches. Each path starts with "params" or "state"."""
        for path, value in values.items():
            self.variables = written(self.variables, path, value)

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


class _Frame(NamedTuple):
    """A layer that is running."""

    paths: list[Path]  # The full paths that it may have.
    roots: list[Path]  # Those of the layer whose `apply` it runs in.
    until_done: contextlib.ExitStack
    borrowed: dict[str, tuple[Any, Variables]]  # The children from `Scope.pure`, and their params.
    waiting: set[str]  # Those that have not yet run under a transform that replaced their params.


class Watcher:
    """Stands around every layer's `forward`. Subclasses write `around`.

    A child from `Scope.pure` runs in an `apply` of its own, which knows nothing of the model
    around it. The watcher gives it its full path back. One run can stand for several equal
    children, as under a `scan` over their stacked params. It then counts as the code of the layer
    around them.
    """

    fuses = False  # Whether Sequential may fuse layers, which then show as one.
    every_path = False  # Whether a run that stands for several children shows as each of them.

    def __init__(self) -> None:
        self._running: list[_Frame] = []

    def around(self, path: str, layer: Any, forward: Callable[[Any], Any], x: Any) -> Any:
        """Returns `forward(x)`. The model's own path is empty."""
        raise NotImplementedError

    def note_borrowed(self, name: str, layer: Any, params: Variables) -> None:
        frame = self._running[-1]
        frame.borrowed[name] = layer, params
        frame.waiting.add(name)
        # Else JAX would reuse its trace of an equal child, with that child's path in it.
        frame.until_done.enter_context(_watch(next(_numbers)))

    def run(self, path: Path, layer: Any, call: Call, forward: Callable[[Any], Any], x: Any) -> Any:
        roots = self._running[-1].roots if path else self._roots(layer, call.variables["params"])
        paths = [(*root, *path) for root in roots]
        while hasattr(layer, "_shown"):  # A `Remat` shares its path with the layer that it wraps.
            layer = layer._shown
        if len(paths) == 1 or self.every_path:
            for full in paths:
                forward = functools.partial(self.around, "/".join(full), layer, forward)
        if not path and len(roots) == 1:
            forward = jax.named_scope(roots[0][-1] if roots[0] else "model")(forward)
        with contextlib.ExitStack() as until_done:
            self._running.append(_Frame(paths, roots, until_done, {}, set()))
            until_done.callback(self._running.pop)
            return forward(x)

    def _roots(self, layer: Any, params: Variables) -> list[Path]:
        """The full paths that a layer which starts an `apply` of its own may have."""
        if not self._running:
            return [()]
        parents, _, _, borrowed, waiting = self._running[-1]
        alike = [name for name in borrowed if _unnamed(borrowed[name][0]) == _unnamed(layer)]
        # Equal layers are told apart by their params, or else by being borrowed and run in turn.
        names = [name for name in alike if borrowed[name][1] is params]
        if not names and any(borrowed[name][0] == layer for name in alike):
            names = [name for name in alike if name in waiting] or alike
            waiting.difference_update(names)
        names = names or [layer.name or layer.kind]
        return [(*parent, name) for name in names for parent in parents]


def _unnamed(layer: Any) -> Any:
    fields = (field.name for field in dataclasses.fields(layer) if field.name != "name")
    return type(layer), [getattr(layer, name) for name in fields]


@contextlib.contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    token = current_watcher.set(watcher)
    try:
        with _watch(None if watcher is None else next(_numbers)):
            yield
    finally:
        current_watcher.reset(token)
