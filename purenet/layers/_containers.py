"""Layers that wire other layers together."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp

from purenet import kernels
from purenet.core import is_whole
from purenet.layers._checks import array_input
from purenet.layers._fusion import fused
from purenet.layers._layer import Layer, LayerLike, Scope, as_layer
from purenet.layers._padding import (
    Carried,
    Padded,
    bare,
    carried,
    has_lengths,
    padded_sequences,
    run_child,
)
from purenet.layers._simple import Cast


class _Container(Layer):
    layers: Sequence[LayerLike]

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Iterable) or isinstance(self.layers, Mapping | Set):
            kind = type(self).__name__
            raise TypeError(
                f"{kind} takes a list of layers, got {type(self.layers).__name__}; "
                f"write {kind}([first, second])"
            )
        object.__setattr__(self, "layers", tuple(self.layers))
        by_name(self.layers)  # A bad child is refused on the line that adds it.

    @property
    def children(self) -> dict[str, Layer]:
        """The layers in order, under the names that they have in params and paths."""
        return by_name(self.layers)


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

    @property
    def _first_layers(self) -> list[Layer]:
        """A cast takes any inputs, so the layer behind it decides."""
        return [child for child in self.children.values() if not isinstance(child, Cast)][:1]

    def forward(self, scope: Scope, x: Any) -> Any:
        children = self.children
        for name, layer in fused(children, scope) if scope._may_fuse else children.items():
            x = run_child(scope, name, layer, x, children[name])
        return x.x if isinstance(x, Carried) else x


class Branch(_Container):
    """Gives one input to every layer, and returns the tuple of their outputs.

    x -> (first(x), second(x), ...).

        pn.Branch([pn.Dense(10, name="digit"), pn.Dense(2, name="parity")])
    """

    @property
    def _first_layers(self) -> list[Layer]:
        return list(self.children.values())

    def forward(self, scope: Scope, x: Any) -> tuple[Any, ...]:
        children = self.children.items()
        return tuple(bare(run_child(scope, name, layer, x)) for name, layer in children)


class Parallel(_Container):
    """Gives input i of a tuple to layer i, and returns the tuple of their outputs.

    (a, b, ...) -> (first(a), second(b), ...).

        pn.Sequential([pn.Parallel([pn.Dense(8), pn.Embed(100, 8)]), pn.Combine("add")])
    """

    _first_layers = ()  # A pair is two inputs here.

    def forward(self, scope: Scope, x: Any) -> tuple[Any, ...]:
        parts = x.x if isinstance(x, Carried) else x
        _check_tuple(parts)
        if len(parts) != len(self.layers):
            raise ValueError(f"expected {len(self.layers)} inputs, one a layer, got {len(parts)}")

        def run(name: str, layer: Layer, part: Any) -> Any:
            if isinstance(x, Carried):
                return bare(run_child(scope, name, layer, carried(part, x.lengths, x.steps)))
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
        if isinstance(self.body, tuple):
            raise TypeError("Residual takes one layer as its body; wrap a list in Sequential")
        _ = self.children  # A bad child is refused on the line that adds it.

    @property
    def children(self) -> dict[str, Layer]:
        """The body, then the shortcut if there is one, under their names."""
        return by_name([self.body] if self.shortcut is None else [self.body, self.shortcut])

    @property
    def _first_layers(self) -> list[Layer]:
        return list(self.children.values())

    def forward(self, scope: Scope, x: Any) -> Any:
        outputs = [run_child(scope, name, layer, x) for name, layer in self.children.items()]
        if self.shortcut is None:
            outputs.append(padded_sequences(*x)[0] if has_lengths(self, x) else x)
        body, skipped = (array_input(bare(y)) for y in outputs)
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
        _check_tuple(x)
        return kernels.combine(self.op, *x)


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
        _check_tuple(x)
        arrays = [array_input(part) for part in x]
        shapes = [array.shape for array in arrays]
        if not arrays or any(not -len(shape) <= self.axis < len(shape) for shape in shapes):
            raise ValueError(f"expected inputs that have an axis {self.axis}, got shapes {shapes}")
        if len({(*s[: self.axis], None, *s[self.axis :][1:]) for s in shapes}) > 1:
            raise ValueError(
                f"the inputs' shapes {shapes} differ in more than axis {self.axis}; "
                "bring them to one size first, as with Resize"
            )
        return jnp.concatenate(arrays, self.axis)


def by_name(layers: Iterable[LayerLike]) -> dict[str, Layer]:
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


def _check_tuple(x: Any) -> None:
    if not isinstance(x, tuple | list):
        got = f"one array of shape {x.shape}" if hasattr(x, "shape") else type(x).__name__
        raise TypeError(f"expected a tuple of inputs, got {got}; Branch makes one from one input")
