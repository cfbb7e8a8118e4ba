"""`activations`: what the layers of a model put out."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from purenet.core import Program, Variables, as_paths, for_device, near_paths
from purenet.layers import Layer
from purenet.layers.extend import LayerLike, Watcher, as_layer, watched_by

# A value cannot be returned from inside a scan, so a callback sends it to the host. The compiled
# program is reused, and a ticket tells the callback which call it serves.
_received: dict[int, dict[str, list[Any]]] = {}
_tickets = itertools.count()


def activations(
    model: LayerLike,
    params: Variables,
    x: Any,
    paths: str | Iterable[str] | None = None,
    *,
    state: Variables | None = None,
    train: bool = False,
    key: jax.Array | None = None,
) -> dict[str, Any]:
    """`{path: output}` for the given layers, or for all, in the order in which they finish.

    A layer that runs more than once, being shared or under `scan`, gives the list of its outputs.
    Layers run unfused. The function works under `jit`, `grad` and `vmap`, unless a wanted layer
    itself runs under a transform.

        features = pn.activations(model, params, images, "block/conv_0")["block/conv_0"]
    """
    wanted = None if paths is None else as_paths(paths)
    ticket = next(_tickets) % 2**31
    received = _received[ticket] = collections.defaultdict(list)
    try:
        arguments = (params, state, for_device("x", x), key, np.int32(ticket))
        collect = functools.partial(_collect, as_layer(model), wanted, bool(train))
        found, done = Program(collect)(*arguments)
        if sent := [path for path, outputs in found.items() if outputs is None]:
            if isinstance(done, jax.core.Tracer):
                raise ValueError(
                    f"{sent[0]!r} runs under a JAX transform inside the model, so its outputs "
                    "can only be read outside jit, grad and vmap; ask for a layer around it"
                )
            jax.effects_barrier()
    finally:
        del _received[ticket]
    runs = {path: outputs or received[path] for path, outputs in found.items()}
    return {path: each[0] if len(each) == 1 else each for path, each in runs.items()}


def _collect(
    model: Layer,
    wanted: tuple[str, ...] | None,
    train: bool,
    params: Variables,
    state: Variables | None,
    x: Any,
    key: jax.Array | None,
    ticket: jax.Array,
) -> tuple[dict[str, list[Any] | None], jax.Array]:
    """The outputs by path, with None for those that go to the host."""

    def watch(sent: Iterable[str]) -> _Collector:
        collector = _Collector(wanted, set(sent), ticket)
        with watched_by(collector):
            model.apply(params, state, x, train=train, key=key)
        return collector

    # A layer may run both outside and inside a transform, so a dry run first finds which do.
    seen: dict[str, bool] = {}
    jax.eval_shape(lambda: seen.update(watch(()).transformed))
    for path in wanted or ():
        if path not in seen:
            hint = near_paths(path, seen) or "; pn.summary lists the paths"
            raise ValueError(f"no layer runs at the path {path!r}{hint}")
    outputs = watch(path for path in seen if seen[path]).outputs
    kept = [path for path in seen if (path if wanted is None else path in wanted)]
    # jit would sort a plain dict.
    return collections.OrderedDict((path, outputs.get(path)) for path in kept), ticket


class _Collector(Watcher):
    def __init__(self, wanted: tuple[str, ...] | None, sent: set[str], ticket: jax.Array) -> None:
        super().__init__()
        self._wanted, self._sent, self._ticket = wanted, sent, ticket
        self._trace = get_opaque_trace_state()
        self.transformed: dict[str, bool] = {}
        self.outputs: dict[str, list[Any]] = {}

    def around(self, path: str, layer: Layer, forward: Callable[[Any], Any], x: Any) -> Any:
        y = forward(x)
        inside = get_opaque_trace_state() != self._trace
        self.transformed[path] = inside or self.transformed.get(path, False)
        if path not in self._sent:
            self.outputs.setdefault(path, []).append(y)
        elif self._wanted is None or path in self._wanted:
            jax.debug.callback(functools.partial(_receive, path), self._ticket, y, ordered=True)
        return y


def _receive(path: str, ticket: Any, y: Any) -> None:
    # A call that was refused has left no ticket.
    _received.get(int(ticket), {path: []})[path].append(y)
