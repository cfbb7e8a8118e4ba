"""The values inside a running model: `activations` returns them, and `first_nan` checks them."""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir

from purenet.core import (
    Program,
    Variables,
    as_paths,
    for_device,
    is_under,
    key_from_seed,
    leaves_by_path,
    near_paths,
)
from purenet.layers import Layer, LayerLike, Watcher, as_layer, watched_by
from purenet.text import printable
from purenet.train import Measure, bound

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
    Layers run unfused, so a convolution's output is that before its ReLU. The function works under
    `jit`, `grad` and `vmap`, unless a wanted layer itself runs under a transform.

        features = pn.activations(model, params, images, "block/conv_0")["block/conv_0"]

    Args:
        paths: one layer's path or several, as `pn.summary` lists them.
        state, train, key: as in `model.apply`.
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class NanOrigin:
    """Where a NaN arose. Its `str` is a sentence, with the likely cause where there is one."""

    stage: str
    """One of "input", "forward", "loss" and "gradient"."""
    path: str | None
    """The layer, "" for the model's own code, or None for the input and the loss."""
    message: str

    def __str__(self) -> str:
        return printable(self.message, sys.stdout)


class _NonFinite(NamedTuple):
    """An array that is not finite, and the layer whose own code made it."""

    stage: str
    path: str | None
    is_nan: bool
    run: int = 0
    """In the forward pass, which of that layer's runs it was, from 1."""


def first_nan(
    model: LayerLike,
    params: Variables,
    x: Any,
    *,
    state: Variables | None = None,
    train: bool = False,
    key: jax.Array | None = None,
    loss: Measure | None = None,
    targets: Any = None,
) -> NanOrigin | None:
    """The first NaN on the way through the layers, the loss and back; None if there is none.

    The message also says if an infinity came before it, if the layer's weights were already not
    finite, or which index or length was out of range. An infinity that causes no NaN is reported
    only if it reaches the loss or the gradient.

        print(pn.first_nan(model, params, images, loss=pn.losses.cross_entropy, targets=labels))

    Args:
        state, train, key: as in `model.apply`. To follow a training step, pass `train=True`.
        loss, targets: the gradient is that of `loss(outputs, targets)` by the params, or without
            a loss that of the outputs' sum. The loss may have any form that `fit` takes. If it
            draws and `key` is None, it draws from seed 0.
    """
    if loss is None and targets is not None:
        raise ValueError("targets need a loss; pass loss=, such as pn.losses.cross_entropy")
    layer, watcher = as_layer(model), _NanWatcher()

    def objective(params: Variables, state: Variables | None, x: Any, targets: Any) -> jax.Array:
        y, _ = layer.apply(params, state, x, train=train, key=key)
        if loss is None:
            return jnp.asarray(sum(leaf.sum() for leaf in _floats(y)), float)
        [(_, measure)] = bound((("loss", loss),), params, key_from_seed(0) if key is None else key)
        found = measure(y, targets)
        parts = found.values() if isinstance(found, Mapping) else [found]
        # The mean of a `Weighted` or an `OfBatch` is its own method.
        value = jnp.asarray(sum(p.mean() if hasattr(p, "mean") else p for p in parts))
        watcher.check("loss", None, value)
        return value

    # On one device, since JAX keeps callbacks in order only there.
    arguments = jax.device_get((params, state, for_device("x", x), for_device("targets", targets)))
    with watched_by(watcher):
        value, gradient = jax.jit(jax.value_and_grad(objective))(*arguments)
        jax.effects_barrier()
    seen = watcher.found
    for path, leaf in leaves_by_path(gradient).items():
        if not np.isfinite(leaf).all():
            owner = max((p for p in watcher.paths if is_under(path, [p])), key=len, default="")
            seen.append(_NonFinite("gradient", owner, bool(np.isnan(leaf).any())))
    first = next((each for each in seen if each.is_nan), None)
    if first is None:
        if all(np.isfinite(leaf).all() for leaf in (value, *jax.tree.leaves(gradient))):
            return None
        first = seen[0] if seen else _NonFinite("loss", None, False)  # The sum itself overflowed.
    message = f"{'NaN' if first.is_nan else 'An infinity'} first appears in {_place(first)}"
    runs = watcher.runs[first.path]
    message += f", in its run {first.run} of {runs}." if first.run and runs > 1 else "."
    if first.stage == "forward" and first.path in watcher.given_integers:
        # Under jit, an index or a length out of range gives NaN. Outside, the layer says which.
        try:
            layer.apply(*arguments[:3], train=train, key=key)
        except ValueError as error:
            message += f" Outside jit it raises: {error}."
    if seen and first != seen[0]:
        message += f" An infinity comes before it, in {_place(seen[0])}."
    for part, tree in (("params", arguments[0]), ("state", arguments[1] or {})):
        not_finite = [
            path
            for path, leaf in leaves_by_path(tree).items()
            if first.path is not None and (not first.path or is_under(path, [first.path]))
            if not all(np.isfinite(array).all() for array in _floats(leaf))
        ]
        if not_finite:
            message += f" Already not finite in {part}: {', '.join(not_finite)}."
    return NanOrigin(stage=first.stage, path=first.path, message=printable(message))


def _place(value: _NonFinite) -> str:
    in_gradient = value.stage == "gradient"
    if value.path is None:
        return "the gradient of the loss" if in_gradient else f"the {value.stage}"
    part = "gradient" if in_gradient else "forward pass"
    return f"the {part} of {value.path or 'the model itself'}"


class _NanWatcher(Watcher):
    """Checks what enters and leaves each layer, and the gradients that come back the same way."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_NonFinite] = []
        self.paths: set[str] = set()
        self.runs = collections.Counter[str | None]()
        self.given_integers: set[str] = set()
        self._parent: str | None = None

    def around(self, path: str, layer: Layer, forward: Callable[[Any], Any], x: Any) -> Any:
        # Whatever goes wrong between two layers is the doing of the layer around them.
        parent, self._parent = self._parent, path
        self.paths.add(path)
        if len(_floats(x)) < len(jax.tree.leaves(x)):
            self.given_integers.add(path)
        self.check("input" if parent is None else "forward", parent, x)
        y = forward(self._checking_gradient(path, x))
        self.check("forward", path, y)
        # With no operand, the gradient of a scan would move this out of the loop.
        flags = [jnp.isnan(leaf).any() for leaf in _floats(y)]
        jax.debug.callback(lambda _: self.runs.update([path]), flags, ordered=True)
        self._parent = parent
        return self._checking_gradient(parent, y)

    def check(self, stage: str, path: str | None, tree: Any) -> None:
        def note(has_nan: Any, has_infinity: Any) -> None:
            if has_nan or has_infinity:
                run = self.runs[path] + 1 if stage == "forward" else 0
                self.found.append(_NonFinite(stage, path, bool(has_nan), run))

        for leaf in _floats(tree):
            jax.debug.callback(note, jnp.isnan(leaf).any(), jnp.isinf(leaf).any(), ordered=True)

    def _checking_gradient(self, path: str | None, tree: Any) -> Any:
        check = functools.partial(self.check, "gradient", path)
        return jax.tree.map(lambda a: _tap.bind(a, check=check) if _floats(a) else a, tree)


def _transposed_tap(gradient: Any, x: Any, *, check: Callable[[Any], None]) -> list[Any]:
    check(gradient)
    return [gradient]


# The identity, which shows `check` its gradient. `custom_vjp` would forbid forward mode in layers.
_tap = Primitive("purenet_tap")
_tap.def_impl(lambda x, check: x)
_tap.def_abstract_eval(lambda x, check: x)
ad.deflinear2(_tap, _transposed_tap)
batching.defvectorized(_tap)
mlir.register_lowering(_tap, lambda context, x, check: [x])


def _floats(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [a for a in leaves if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.inexact)]
