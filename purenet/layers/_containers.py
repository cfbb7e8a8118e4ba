"""Layers that wire other layers together, and bring them the lengths of padded sequences."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import ad

from purenet import kernels
from purenet.core import Path, Variables, check_count, is_whole, leaves_by_path
from purenet.layers._call import Call
from purenet.layers._dense import LoRA
from purenet.layers._fusion import fused
from purenet.layers._inputs import Padded, array_input, is_padded, padded_sequences
from purenet.layers._layer import Function, Layer, LayerLike, Scope, as_layer
from purenet.layers._simple import Cast

# On a CPU, these versions see that the second run equals the first, and keep the first's values.
_XLA_UNDOES_REMAT = jax.__version_info__ < (0, 11, 2)


class _Container(Layer):
    layers: Sequence[LayerLike]

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Iterable) or isinstance(self.layers, Mapping | Set):
            kind, got = type(self).__name__, type(self.layers).__name__
            raise TypeError(
                f"{kind} takes a list of layers, got {got}; write {kind}([first, second])"
            )
        object.__setattr__(self, "layers", tuple(self.layers))
        _by_name(self.layers)  # A bad child is refused on the line that adds it.

    @property
    def children(self) -> dict[str, Layer]:
        """The layers in order, under the names that they have in params and paths."""
        return _by_name(self.layers)


class Sequential(_Container):
    """Runs layers in turn. Any function of one argument is a layer.

    A `Conv` followed by `jax.nn.relu`, with or without a `MaxPool` on either side of the ReLU,
    runs as one fused op, together with a `Dropout` behind them. Params and masks stay the same,
    and results the same within rounding. The ReLU must be `jax.nn.relu` itself.

        pn.Sequential([pn.Conv(32, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2))])

    Given `(x, lengths)`, it brings the lengths to each layer that can leave padding out, for as
    long as the number of steps stays. Functions behind such a layer get x alone. A tokenizer's
    dict gives lengths too; for a layer behind the text model, its padding must be at the end.
    """

    def forward(self, scope: Scope, x: Any) -> Any:
        children = self.children
        for name, layer in fused(children, scope) if scope._may_fuse else children.items():
            x = _run_child(scope, name, layer, x, children[name])
        return x.x if isinstance(x, _Carried) else x


class Branch(_Container):
    """Gives one input to every layer, and returns the tuple of their outputs.

    x -> (first(x), second(x), ...).

        pn.Branch([pn.Dense(10, name="digit"), pn.Dense(2, name="parity")])
    """

    def forward(self, scope: Scope, x: Any) -> tuple[Any, ...]:
        return tuple(_bare(_run_child(scope, *child, x)) for child in self.children.items())


class Parallel(_Container):
    """Gives input i of a tuple to layer i, and returns the tuple of their outputs.

    (a, b, ...) -> (first(a), second(b), ...).

        pn.Sequential([pn.Parallel([pn.Dense(8), pn.Embed(100, 8)]), pn.Combine("add")])
    """

    def forward(self, scope: Scope, x: Any) -> tuple[Any, ...]:
        parts = _tuple_input(x.x if isinstance(x, _Carried) else x)
        if len(parts) != len(self.layers):
            raise ValueError(f"expected {len(self.layers)} inputs, one a layer, got {len(parts)}")

        def run(name: str, layer: Layer, part: Any) -> Any:
            if isinstance(x, _Carried):
                return _bare(_run_child(scope, name, layer, _carried(part, x.lengths, x.steps)))
            return scope.run(name, layer, part)

        return tuple(map(run, self.children, self.children.values(), parts))


class Residual(Layer):
    """`body(x) + x`, or `body(x) + shortcut(x)`. The two never broadcast: shapes must match.

    A body that changes the shape needs a shortcut that does the same:

        pn.Residual(pn.Conv(64, (3, 3), strides=2), shortcut=pn.Conv(64, (1, 1), strides=2))
    """

    body: LayerLike
    _: dataclasses.KW_ONLY
    shortcut: LayerLike | None = None

    def __post_init__(self) -> None:
        _ = self.children  # A bad child is refused on the line that adds it.

    @property
    def children(self) -> dict[str, Layer]:
        """The body, then the shortcut if there is one, under their names."""
        return _by_name([self.body] if self.shortcut is None else [self.body, self.shortcut])

    def forward(self, scope: Scope, x: Any) -> Any:
        outputs = [_run_child(scope, *child, x) for child in self.children.items()]
        if self.shortcut is None:
            outputs.append(padded_sequences(*x)[0] if _has_lengths(self, x) else x)
        body, skipped = (array_input(_bare(y)) for y in outputs)
        if body.shape != skipped.shape:
            raise ValueError(
                f"the body gives shape {body.shape} but the shortcut {skipped.shape}; "
                "pass shortcut= a layer that gives the body's shape"
            )
        y = jnp.add(body, skipped)
        return outputs[0]._replace(x=y) if isinstance(outputs[0], Padded) else y


class Combine(Layer):
    """Folds a tuple of inputs from the left, with NumPy broadcasting: `a - b - c`.

    `op` is "add", "sub", "mul", "div", "max", "min", or a JAX function of two arrays.

        pn.Sequential([pn.Branch([pn.Dense(8), pn.Dense(8)]), pn.Combine("mul")])
    """

    op: str | Callable[[jax.Array, jax.Array], jax.Array]

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        return kernels.combine(self.op, *_tuple_input(x))


class Concatenate(Layer):
    """Joins a tuple of inputs along `axis`, by default the channels. Nothing broadcasts.

    A U-Net's skip connection around `inner`:

        pn.Sequential([pn.Branch([lambda x: x, inner]), pn.Concatenate()])
    """

    axis: int = -1

    def __post_init__(self) -> None:
        if not is_whole(self.axis):
            raise TypeError(
                f"Concatenate's axis must be a whole number, got {self.axis!r}; "
                "its inputs come from the layer before it, such as a Branch"
            )

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        arrays = [array_input(part) for part in _tuple_input(x)]
        shapes = [array.shape for array in arrays]
        if not arrays or any(not -len(shape) <= self.axis < len(shape) for shape in shapes):
            raise ValueError(f"expected inputs that have an axis {self.axis}, got shapes {shapes}")
        if len({(*s[: self.axis], None, *s[self.axis :][1:]) for s in shapes}) > 1:
            raise ValueError(
                f"the inputs' shapes {shapes} differ in more than axis {self.axis}; "
                "bring them to one size first, as with Resize"
            )
        return jnp.concatenate(arrays, self.axis)


class Remat(Layer):
    """Keeps only its layer's input for the backward pass, and computes the rest again there.

    Names, weights and random draws are those of the layer alone. Wrap each block of a deep
    network: one `Remat` around all of it saves nothing.

        pn.Sequential([pn.Remat(block) for block in blocks])
    """

    layer: LayerLike

    def __post_init__(self) -> None:
        shown = as_layer(self.layer)
        object.__setattr__(self, "name", self.name or shown.name)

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
        call, path = scope._call, scope._path
        may_change = call.may_change()

        @jax.checkpoint
        def run() -> Any:  # As a closure, so that what is known in x stays known.
            inner = _copied(call, may_change)
            y = self._shown.forward(Scope(inner, path), x)
            return y, _changes(inner, path, call.under(path))

        is_undone = scope.train and _XLA_UNDOES_REMAT and jax.default_backend() == "cpu"
        y, changes = _in_a_branch(run) if is_undone else run()
        call.store(changes)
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
        if is_whole(self.layer):
            raise TypeError(
                f"Repeat takes a layer as its first argument, got {self.layer}; write "
                f"Repeat(layer, {self.layer})"
            )
        as_layer(self.layer)  # A bad child is refused on the line that adds it.
        check_count("Repeat's count", self.count)

    @property
    def children(self) -> dict[str, Layer]:
        """The layer, under the name that it has in params and paths."""
        return _by_name([self.layer])

    def forward(self, scope: Scope, x: Any) -> Any:
        [(name, layer)] = self.children.items()
        call, path = scope._call, (*scope._path, name)
        may_change = call.may_change()
        stacks = call.under(path)
        for label, leaf in leaves_by_path(stacks).items():
            if jnp.shape(leaf)[:1] != (self.count,):
                full = "/".join((*path, label.partition("/")[2]))
                raise ValueError(
                    f"{full!r} has shape {jnp.shape(leaf)}, but needs a first axis of "
                    f"{self.count}, one for each copy; pass the weights of this model's init"
                )
        key = scope.key() if may_change and call.key is not None else call.key
        # The lengths stay outside the loop, whose carry is the sequences alone.
        given = Padded(*x) if _has_lengths(self, x) else x

        def step(x: Any, own: tuple[jax.Array, dict[str, Variables]]) -> Any:
            number, slices = own
            inner = _copied(call, may_change, draws=collections.Counter())
            inner.key = None if key is None else jax.random.fold_in(key, number)
            inner.store({(part, *path): tree for part, tree in slices.items()})
            parent = Scope(inner, scope._path)
            if isinstance(given, _Carried):
                y = _bare(_run_child(parent, name, layer, dataclasses.replace(given, x=x)))
            elif isinstance(given, Padded):
                y = _bare(_run_child(parent, name, layer, given._replace(x=x)))
            else:
                y = parent.run(name, layer, x)
            if _types(y) != _types(x):
                raise ValueError(
                    f"a repeated layer must return what it takes, but {name} takes {_types(x)} "
                    f"and returns {_types(y)}; put what changes the shape or type before Repeat"
                )
            return y, _changes(inner, path, slices)

        numbers = jnp.arange(self.count, dtype=jnp.uint32)
        y, changes = jax.lax.scan(step, jax.tree.map(array_input, _bare(given)), (numbers, stacks))
        call.store(changes)
        return y


def _by_name(layers: Iterable[LayerLike]) -> dict[str, Layer]:
    """Each layer under its `name`, or else `{kind}_{n}`."""
    children: dict[str, Layer] = {}
    unnamed: collections.Counter[str] = collections.Counter()
    for layer in map(as_layer, layers):
        name = layer.name
        if name is None:  # A named layer takes no number, so adding one renames no other.
            name = f"{layer.kind}_{unnamed[layer.kind]}"
            unnamed[layer.kind] += 1
        if name in children:
            raise ValueError(
                f"two layers are both named {name!r}; rename one, or share weights on purpose "
                "by calling scope.run twice with one name in a layer of your own"
            )
        children[name] = layer
    return children


def _tuple_input(x: Any) -> Sequence[Any]:
    if not isinstance(x, tuple | list):
        got = f"one array of shape {x.shape}" if hasattr(x, "shape") else type(x).__name__
        raise TypeError(f"expected a tuple of inputs, got {got}; Branch makes one from one input")
    return x


def _copied(call: Call, may_change: bool, **fields: Any) -> Call:
    """The call for a child under a transform. Its `_changes` must leave that as a result."""
    trace = get_opaque_trace_state() if may_change else call.trace
    return dataclasses.replace(call, variables={**call.variables}, trace=trace, **fields)


def _changes(call: Call, path: Path, before: dict[str, Variables]) -> dict[Path, Any]:
    """The new and the updated leaves of the layer at `path`, as `Call.store` takes them."""
    old = leaves_by_path(before)
    return {
        (part, *path, *label.split("/")): leaf
        for part, tree in call.under(path).items()
        for label, leaf in leaves_by_path(tree).items()
        if leaf is not old.get(f"{part}/{label}")
    }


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Carried:
    """Sequences from a layer that returns no lengths, such as attention. Containers keep those."""

    x: Any
    lengths: Any
    steps: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # (batch, steps)


def _carried(y: Any, lengths: Any, steps: tuple[int, ...]) -> Any:
    """y with the lengths, if one of its arrays still has those steps and it brings no others."""
    has_steps = any(jnp.shape(leaf)[:-1] == steps for leaf in jax.tree.leaves(y))
    return _Carried(y, lengths, steps) if has_steps and not is_padded(y) else y


def _bare(x: Any) -> Any:
    return x.x if isinstance(x, Padded | _Carried) else x


def _run_child(scope: Scope, name: str, layer: Layer, x: Any, first: Layer | None = None) -> Any:
    """`scope.run` that keeps x's lengths. A fused layer takes what the `first` of its layers does.

    A plain pair counts as `(x, lengths)` only where a layer takes it so, since it may be any two
    inputs. A `Padded` goes to every layer but a function, so one that would read padding raises.
    """
    own = _unwrapped(first or layer)
    if isinstance(x, _Carried):
        if isinstance(own, _Container | Residual | Repeat):
            y = scope.run(name, layer, x)
        elif is_padded((x.x, x.lengths)) and getattr(own, "takes_lengths", False):
            y = scope.run(name, layer, (x.x, x.lengths))
            y = y[0] if is_padded(y) else y
        else:
            y = scope.run(name, layer, x.x)
        return _carried(y, x.lengths, x.steps)
    if _has_lengths(own, x):
        is_function, steps = isinstance(own, Function), x[0].shape[:2]
        y = scope.run(name, layer, x[0] if is_function else x)
        if is_function and getattr(y, "shape", ())[:-1] == steps:
            return Padded(y, x[1])
        return Padded(*y) if is_padded(y) else _carried(y, x[1], steps)
    y = scope.run(name, layer, x)
    inputs = x if isinstance(x, Mapping) and _expects_lengths(own) else {}
    if "x" in inputs and inputs.get("lengths") is not None:
        return _carried(y, x["lengths"], jnp.shape(x["x"])[:2])
    if "attention_mask" in inputs:
        # No length tells where other padding is, so a layer that asks gets an impossible one.
        mask = jnp.asarray(x["attention_mask"])
        is_at_the_end = (mask[:, 1:] <= mask[:, :-1]).all(1)
        return _carried(y, jnp.where(is_at_the_end, (mask != 0).sum(1), -1), mask.shape)
    return y


def _has_lengths(layer: Layer, x: Any) -> bool:
    """Whether x is `(x, lengths)` to this layer."""
    return isinstance(x, Padded) or (is_padded(x) and _expects_lengths(layer))


def _expects_lengths(layer: Layer) -> bool:
    """Whether a pair can be nothing but `(x, lengths)` to it. To `Parallel` it is two inputs."""
    layer = _unwrapped(layer)
    if isinstance(layer, Sequential):  # A cast takes any inputs, so the layer behind it decides.
        others = [child for child in layer.children.values() if not isinstance(child, Cast)]
        return any(map(_expects_lengths, others[:1]))
    if isinstance(layer, Branch | Residual | Repeat):
        return any(map(_expects_lengths, layer.children.values()))
    return getattr(layer, "takes_lengths", False) or hasattr(layer, "_passes_lengths")


def _unwrapped(layer: Layer) -> Layer:
    while isinstance(layer, LoRA | Remat):
        layer = layer.model if isinstance(layer, LoRA) else layer._shown
    return layer
