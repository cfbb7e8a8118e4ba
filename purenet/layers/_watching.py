"""The hook through which inspection and interop see each layer run."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from purenet.core import Path, Variables

current_watcher = contextvars.ContextVar["Watcher | None"]("watcher", default=None)
# Part of JAX's cache keys: a layer under a jit of its own must be traced anew for each watcher.
_number: Any = jax.make_user_context(None)
_numbers = itertools.count()


@dataclasses.dataclass
class _BorrowedChild:
    """A child that `Scope.pure` has handed out."""

    path: Path
    layer: Any
    params: Variables
    has_run: bool = False  # Under a transform that replaced its params.


class _Frame(NamedTuple):
    """A running layer: the full paths that it may have, and those of its `apply`."""

    paths: list[Path]
    roots: list[Path]
    until_done: contextlib.ExitStack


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
        self._borrowed: list[_BorrowedChild] = []

    def around(self, path: str, layer: Any, forward: Callable[[Any], Any], x: Any) -> Any:
        """Returns `forward(x)`. The model's own path is empty."""
        raise NotImplementedError

    def note_borrowed(self, name: str, layer: Any, params: Variables) -> None:
        """Notes a child that `Scope.pure` hands out, so that `_roots` knows it when it runs."""
        frame = self._running[-1]
        self._borrowed += [_BorrowedChild((*parent, name), layer, params) for parent in frame.paths]
        # Else JAX would reuse its trace of an equal child, with that child's path in it.
        frame.until_done.enter_context(_number(next(_numbers)))

    def run(
        self, path: Path, layer: Any, params: Variables, forward: Callable[[Any], Any], x: Any
    ) -> Any:
        roots = self._running[-1].roots if path else self._roots(layer, params)
        paths = [(*root, *path) for root in roots]
        while hasattr(layer, "_shown"):  # A `Remat` shares its path with the layer that it wraps.
            layer = layer._shown
        for full in paths if len(paths) == 1 or self.every_path else ():
            forward = functools.partial(self.around, "/".join(full), layer, forward)
        if not path and len(roots) == 1:
            forward = jax.named_scope(roots[0][-1] if roots[0] else "model")(forward)
        with contextlib.ExitStack() as until_done:
            self._running.append(_Frame(paths, roots, until_done))
            until_done.callback(self._running.pop)
            return forward(x)

    def _roots(self, layer: Any, params: Variables) -> list[Path]:
        """The full paths that a layer which starts an `apply` of its own may have."""
        if not self._running:
            return [()]
        parents = self._running[-1].paths
        own = (child for child in self._borrowed if child.path[:-1] in parents)
        alike = [child for child in own if _unnamed(child.layer) == _unnamed(layer)]
        # Equal layers are told apart by their params, or else by being borrowed and run in turn.
        found = [child for child in alike if child.params is params]
        if not found and any(child.layer == layer for child in alike):
            found = [child for child in alike if not child.has_run] or alike
            for child in found:
                child.has_run = True
        paths = list(dict.fromkeys(child.path for child in found))
        return paths or [(*parent, layer.name or layer.kind) for parent in parents]


def _unnamed(layer: Any) -> Any:
    if not dataclasses.is_dataclass(layer):
        return layer
    fields = (field.name for field in dataclasses.fields(layer) if field.name != "name")
    return type(layer), [getattr(layer, name) for name in fields]


@contextlib.contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    token = current_watcher.set(watcher)
    try:
        with _number(None if watcher is None else next(_numbers)):
            yield
    finally:
        current_watcher.reset(token)
