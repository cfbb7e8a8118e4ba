"""The hook through which inspection and interop see each layer run."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax

from purenet.layers._variables import Path, Variables

if TYPE_CHECKING:
    from purenet.layers._layer import Layer, LayerLike

current: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)
# Part of JAX's cache keys: a layer under a jit of its own must be traced anew for each watcher.
_number: Any = jax.make_user_context(None)
_numbers = itertools.count()


class Watcher:
    """Stands around every layer's `forward`. Subclasses write `around`.

    A child from `Scope.pure` runs in an `apply` of its own, which knows nothing of the model
    around it. The watcher gives it its full path back.
    """

    fuses = False  # Whether Sequential may fuse layers, which then show as one.

    def __init__(self) -> None:
        self._running: list[tuple[Path, Path]] = []  # The full path, and that of its apply.
        self._lent: list[tuple[Path, LayerLike, Variables]] = []

    def around(self, path: str, layer: Layer, forward: Callable[[Any], Any], x: Any) -> Any:
        """Returns `forward(x)`. The model's own path is empty."""
        raise NotImplementedError

    def lend(self, name: str, layer: LayerLike, params: Variables) -> None:
        """Notes a child that `Scope.pure` hands out, so that `_root` knows it when it runs."""
        self._lent.append(((*self._running[-1][0], name), layer, params))

    def run(
        self, path: Path, layer: Layer, params: Variables, forward: Callable[[Any], Any], x: Any
    ) -> Any:
        root = self._running[-1][1] if path else self._root(layer, params)
        self._running.append(((*root, *path), root))
        try:
            if path:
                return self.around("/".join((*root, *path)), layer, forward, x)
            with jax.named_scope(root[-1] if root else "model"):
                return self.around("/".join(root), layer, forward, x)
        finally:
            self._running.pop()

    def _root(self, layer: Layer, params: Variables) -> Path:
        """The full path of a layer that starts an `apply` of its own."""
        if not self._running:
            return ()
        parent = self._running[-1][0]
        lent = [e for e in reversed(self._lent) if e[1] == layer and e[0][: len(parent)] == parent]
        # Equal layers are told apart by their params, unless a transform has replaced those.
        lent.sort(key=lambda entry: (entry[2] is not params, entry[1] is not layer))
        return lent[0][0] if lent else (*parent, layer.name or layer.kind)


@contextlib.contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    token = current.set(watcher)
    try:
        with _number(None if watcher is None else next(_numbers)):
            yield
    finally:
        current.reset(token)
