"""The values inside a running model: `activations` returns them, and `first_nan` checks them."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir

from purenet import core
from purenet.core import Variables
from purenet.layers import Layer, LayerLike, Watcher, as_layer, watched_by
from purenet.text import printable
from purenet.train import Measure, bound


class Listener(Watcher):
    """Calls `listen(path, outputs)` as each layer finishes."""

    def __init__(self, listen: Callable[[str, Any], object], *, fuses: bool = False) -> None:
        super().__init__()
        self._listen = listen
        self.fuses = fuses

    def around(self, path: str, layer: Layer, forward: Callable[[Any], Any], x: Any) -> Any:
        y = forward(x)
        self._listen(path, y)
        return y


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
    Layers run unfused, so a convolution's output is that before its ReLU.

        features = pn.activations(model, params, images, "block/conv_0")["block/conv_0"]

    The function works under `jit`, `grad` and `vmap`. But the outputs of a layer that runs under a
    transform inside the model, such as `scan`, pass through the host. So `jit` refuses them, and
    `grad` refuses to differentiate them. A `vmap` over the arguments refuses them if `paths` names
    them, and else leaves them out.

    Args:
        paths: one layer's path or several, as `pn.summary` lists them.
        state, train, key: as in `model.apply`.
    """
    wanted = None if paths is None else core.as_paths(paths)
    is_transformed = core.is_transformed()
    # No value can be returned from inside a scan, so a callback sends it here, with its path and
    # its place among the outputs that are returned.
    sent: list[tuple[str, int, Any]] = []
    sent_paths: dict[str, None] = {}

    def collect(params: Variables, state: Variables | None, x: Any, key: jax.Array | None) -> Any:
        outputs = collections.OrderedDict[str, list[Any]]()  # jit would sort a plain dict.
        seen: set[str] = set()
        outermost = get_opaque_trace_state()

        def listen(path: str, y: Any) -> None:
            seen.add(path)
            is_wanted = path != "" if wanted is None else path in wanted
            if not is_wanted:
                return
            place = len(outputs.setdefault(path, []))
            if get_opaque_trace_state() == outermost:
                outputs[path].append(y)
            else:
                sent_paths[path] = None
                jax.debug.callback(lambda y: sent.append((path, place, y)), y, ordered=True)

        with watched_by(Listener(listen)):
            y, _ = as_layer(model).apply(params, state, x, train=bool(train), key=key)
        for path in wanted or ():
            if path not in seen:
                hint = core.near_paths(path, seen) or "; pn.summary lists the paths"
                raise ValueError(f"no layer runs at the path {path!r}{hint}")
        # The model's output shows a transform over a value that a layer itself holds.
        return outputs, y if is_transformed and sent_paths else None

    arguments = params, state, core.for_device("x", x), key
    found, output = core.Program(collect)(*arguments)
    jax.effects_barrier()
    traced = [leaf for leaf in jax.tree.leaves((arguments, output)) if _is_traced(leaf)]
    if sent_paths and is_transformed:
        is_under_jit = _is_traced(jax.device_put(0))  # Only there is a constant traced.
        is_under_vmap = any(map(_is_traced, jax.lax.stop_gradient(traced)))
        if is_under_jit or (is_under_vmap and wanted is not None):
            raise _unreadable(next(iter(sent_paths)))
        if is_under_vmap:
            found = {path: runs for path, runs in found.items() if path not in sent_paths}
    for path, place, y in reversed(sent):
        if path in found:
            found[path].insert(place, _refusing_gradients(path, y, traced) if traced else y)
    return {path: runs[0] if len(runs) == 1 else runs for path, runs in found.items()}


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _unreadable(path: str) -> ValueError:
    return ValueError(
        f"{path!r} runs under a JAX transform inside the model, so its outputs can only be read "
        "outside jit and vmap, and have no gradient; ask for a layer around it"
    )


def _refusing_gradients(path: str, y: Any, traced: list[Any]) -> Any:
    """Returns y, which came through the host and so would pass for a constant under `grad`."""

    def backward(*_: Any) -> NoReturn:
        raise _unreadable(path)

    tied = jax.custom_vjp(lambda y, _: y)
    tied.defvjp(lambda y, _: (y, None), backward)
    try:
        return tied(y, traced)
    except TypeError:  # In forward mode, JAX raises at once.
        raise _unreadable(path) from None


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
    run: int = 0  # In the forward pass, which of that layer's runs it was, from 1.

    def __str__(self) -> str:
        if self.path is None:
            return "the gradient of the loss" if self.stage == "gradient" else f"the {self.stage}"
        part = "gradient" if self.stage == "gradient" else "forward pass"
        return f"the {part} of {self.path or 'the model itself'}"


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
    apply = functools.partial(as_layer(model).apply, train=train, key=key)
    watcher = _NanWatcher()

    def objective(params: Variables, state: Variables | None, x: Any, targets: Any) -> jax.Array:
        y, _ = apply(params, state, x)
        if loss is None:
            return jnp.asarray(sum(leaf.sum() for leaf in _floats(y)), float)
        loss_key = core.key_from_seed(0) if key is None else key
        [(_, measure)] = bound((("loss", loss),), params, loss_key)
        found = measure(y, targets)
        parts = found.values() if isinstance(found, Mapping) else [found]
        # The mean of a `Weighted` or an `OfBatch` is its own method.
        value = jnp.asarray(sum(p.mean() if hasattr(p, "mean") else p for p in parts))
        watcher.check("loss", None, value)
        return value

    batch = core.for_device("x", x), core.for_device("targets", targets)
    # On one device, since JAX keeps callbacks in order only there.
    params, state, x, targets = jax.device_get((params, state, *batch))
    with watched_by(watcher):
        value, gradient = jax.jit(jax.value_and_grad(objective))(params, state, x, targets)
        jax.effects_barrier()
    seen = watcher.found
    for path, leaf in _not_finite(gradient).items():
        owners = (layer for layer in watcher.paths if core.is_under(path, [layer]))
        owner = max(owners, key=len, default="")
        seen.append(_NonFinite("gradient", owner, bool(np.isnan(leaf).any())))
    nans = [each for each in seen if each.is_nan]
    if not nans and np.isfinite(value) and not _not_finite(gradient):
        return None
    seen = seen or [_NonFinite("loss", None, False)]  # The sum itself overflowed.
    first = (nans or seen)[0]
    message = f"{'NaN' if first.is_nan else 'An infinity'} first appears in {first}"
    runs = watcher.runs[first.path]
    message += f", in its run {first.run} of {runs}." if first.run and runs > 1 else "."
    if first.stage == "forward" and first.path in watcher.given_integers:
        try:  # Under jit, an index or a length out of range gives NaN. Outside, the layer names it.
            apply(params, state, x)
        except ValueError as error:
            message += f" Outside jit it raises: {error}."
    if first != seen[0]:
        message += f" An infinity comes before it, in {seen[0]}."
    if first.path is not None:
        for part, tree in (("params", params), ("state", state or {})):
            own = [p for p in _not_finite(tree) if not first.path or core.is_under(p, [first.path])]
            if own:
                message += f" Already not finite in {part}: {', '.join(own)}."
    return NanOrigin(stage=first.stage, path=first.path, message=printable(message))


class _NanWatcher(Watcher):
    """Checks what enters and leaves each layer, and the gradients that come back the same way."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_NonFinite] = []
        self.runs = collections.Counter[str | None]()
        self.paths: set[str] = set()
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


def _not_finite(tree: Variables) -> dict[str, Any]:
    leaves = core.leaves_by_path(tree).items()
    return {path: a for path, a in leaves if not all(np.isfinite(b).all() for b in _floats(a))}
