"""Layer, frozen configuration with one method to write; and the Scope that this method is given."""

import dataclasses
import functools
import re
import sys
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import (
    FrozenState,
    Initializer,
    Path,
    Variables,
    analysing,
    as_paths,
    as_threefry,
    check_patterns,
    is_analysed,
    is_under,
    leaves_by_path,
    read,
    run_in_pieces,
    seen_from,
    shapes_of,
)
from purenet.layers._call import POSITION, Call, dry_run
from purenet.layers._checks import check_name
from purenet.layers._watching import current_watcher, watched_by
from purenet.text import outline, printable

_FLAX = ("flax.linen", "flax.nnx")


def _hashable_fields(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wraps `__init__`, so that these checks hold whatever a subclass's `__post_init__` does."""

    @functools.wraps(initialize)
    def checked(self: "Layer", *args: Any, **kwargs: Any) -> None:
        initialize(self, *_tuples(args), **{name: _tuples(v) for name, v in kwargs.items()})
        if self.name is not None:
            check_name(self.name)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                hash(value)
            except TypeError:
                raise TypeError(
                    f"{type(self).__name__}.{field.name} must be hashable, got "
                    f"{type(value).__name__}; use a tuple, and keep arrays in scope.param "
                    "or scope.state"
                ) from None

    return checked


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) in (list, tuple) else value


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower().strip("_")


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class Layer:
    """The base of every layer and model. It holds settings, never weights.

    A subclass becomes a frozen dataclass without a decorator, so layers with equal fields are
    equal. Declare fields, and write `forward`:

        class Scale(pn.Layer):
            start: float = 1.0

            def forward(self, scope, x):
                init = jax.nn.initializers.constant(self.start)
                return x * scope.param("scale", x.shape[-1:], init)

    Args:
        name: this layer's part of a path. Without one, a container names it by kind, as `conv_0`.
            Weights and random draws follow from the path, so adding a named layer changes none.
    """

    name: str | None = dataclasses.field(default=None, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines __init__, whose settings jit could not see; "
                "declare them as annotated fields, and check them in __post_init__"
            )
        dataclasses.dataclass(frozen=True)(cls)
        cls.__init__ = _hashable_fields(cls.__init__)  # type: ignore[method-assign]
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        """Subclasses check their fields here."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """In a notebook, a model shows with a line for each layer."""
        return {"text/plain": outline(self)}

    @property
    def kind(self) -> str:
        """The stem of this layer's automatic name: `batch_norm` in `batch_norm_0`."""
        return _snake_case(type(self).__name__)

    def forward(self, scope: "Scope", x: Any) -> Any:
        """The layer's output for x. Authors write this; callers use `apply` or call the layer."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, scope, x)")

    def init(self, key: jax.Array, x: Any) -> tuple[Variables, Variables]:
        """New `(params, state)`. x holds arrays or `ShapeDtypeStruct`s; only shapes are read."""
        key = as_threefry(key)
        shapes = jax.eval_shape(lambda x: x, shapes_of("x", x))
        create = functools.partial(_create, self, shapes, is_analysed())
        # Weights must not depend on the caller's flags, nor on which kernels fit these shapes.
        with jax.threefry_partitionable(True), analysing(), watched_by(None):
            return run_in_pieces(create, key)

    def apply(
        self,
        params: Variables,
        state: Variables | None,
        x: Any,
        *,
        train: bool,
        key: jax.Array | None = None,
        frozen: str | Iterable[str] = (),
    ) -> tuple[Any, Variables]:
        """Returns `(output, new state)`.

        Args:
            params, state: as `init` or `fit` returned them. None is an empty state.
            x: any pytree. Images and sequences have their channels last.
            train: whether dropout drops and BatchNorm uses the batch. Under `jit`, make it static.
            key: a JAX key. Layers that are random in training need it.
            frozen: paths of layers whose state stays: a BatchNorm there uses and keeps its running
                statistics. Gradients still reach their params, unlike with `fit`'s `frozen`.
        """
        return apply_and_track(self, params, state, x, train, key, frozen)[:2]

    def __call__(self, params: Variables, x: Any = ..., *, state: Variables | None = None) -> Any:
        """The output at inference. `state` may be left out where it is empty."""
        if x is ...:
            raise TypeError(
                f"{type(self).__name__} holds no weights, so call it as layer(params, x); inside "
                'a forward, write scope.run("name", layer, x)'
            )
        return self.apply(params, state, x, train=False)[0]


LayerLike = Layer | Callable[[Any], Any]


class Function(Layer):
    """A plain function as a layer."""

    function: Callable[[Any], Any]

    @property
    def kind(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return _snake_case(getattr(function, "__name__", type(function).__name__).strip("<>"))

    def forward(self, scope: "Scope", x: Any) -> Any:
        return self.function(x)


def as_layer(layer: LayerLike) -> Layer:
    if isinstance(layer, Layer):
        return layer
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise TypeError(f"expected a layer, got the class; write {layer.__name__}(...)")
    if not callable(layer):
        raise TypeError(f"expected a layer or a function, got {layer!r:.80}")
    # A module's class exists only once Flax is imported, which we must not do here.
    if isinstance(layer, tuple(getattr(sys.modules.get(name), "Module", ()) for name in _FLAX)):
        raise TypeError(
            f"the Flax module {type(layer).__name__} would run as a plain function, with weights "
            "that are neither in params nor trained; wrap it in pn.from_flax"
        )
    return Function(layer)


def apply_and_track(
    model: Layer,
    params: Variables,
    state: Variables | None,
    x: Any,
    train: bool,
    key: jax.Array | None,
    frozen: str | Iterable[str],
) -> tuple[Any, Variables, set[Path]]:
    """Returns what `Layer.apply` does, and the variables that the pass is known to have read."""
    if isinstance(train, jax.core.Tracer):
        raise TypeError("train must be True or False; under jit, use static_argnames='train'")
    variables = {"params": params, "state": {} if state is None else state}
    for collection, tree in variables.items():
        if not isinstance(tree, Mapping):
            raise TypeError(
                f"{collection} must be a dict, got {type(tree).__name__}; "
                "unpack both parts with `params, state = model.init(key, x)`"
            )
    key = None if key is None else as_threefry(key)
    if frozen := as_paths(frozen):
        check_patterns("frozen", frozen, [*leaves_by_path(params), *leaves_by_path(state or {})])
    around = state.paths if isinstance(state, FrozenState) else ()
    call = Call(
        variables=variables, key=key, train=bool(train), frozen=as_paths((*frozen, *around))
    )
    y = _run_forward(call, (), model, x)
    return y, FrozenState.of(call.variables["state"], around), call.used


def _create(
    model: Layer, shapes: Any, is_only_read: bool, key: jax.Array
) -> tuple[Variables, Variables]:
    # The output is dropped, so neither the forward pass nor these zeros are computed.
    x = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    call = Call(variables={"params": {}, "state": {}}, key=key, train=True, creating=True)
    call.is_only_read = is_only_read
    _run_forward(call, (), model, x)
    return call.variables["params"], call.variables["state"]


class Scope:
    """One layer's view of the current `init` or `apply`; `Layer.forward` receives it.

    Inside `jax.lax.scan`, `jax.grad` or any other transform, a scope can be read but not changed:
    take a child's variables with `pure` first, and call the child with them.
    """

    def __init__(self, call: Call, path: Path = ()) -> None:
        self._call = call
        self._path = path

    @property
    def train(self) -> bool:
        """Whether this is a training pass. `init` counts as one."""
        return self._call.train

    @property
    def frozen(self) -> bool:
        """Whether this layer, or one around it, is frozen. It should then leave its state alone."""
        return is_under("/".join(self._path), self._call.frozen)

    @property
    def decoding(self) -> bool:
        """Whether this layer's `positions` go on from those of the call before, with a cache."""
        if self._call.creating:
            return dry_run.value is not None
        return self._stored("state", POSITION) is not None

    def positions(self, x: Any, limit: int | None = None) -> jax.Array:
        """Where the steps of x, (batch, steps, ...), lie in their sequences: (batch, steps).

        They count from 0, or with a cache from the steps that it has seen, so ask once a pass.
        `limit` is the number of positions that the layer has. More steps than that are refused.
        """
        if jnp.ndim(x) < 2:
            raise ValueError(
                f"expected sequences of shape (batch, steps, ...), got {jnp.shape(x)}; "
                "x[None] adds a batch axis"
            )
        batch, steps = jnp.shape(x)[:2]
        if self.decoding:
            return self._call.advance(self._path, batch, steps, limit)
        if limit is not None and steps > limit:
            raise ValueError(f"got {steps} steps, but there are only {limit} positions")
        return jax.lax.broadcasted_iota(jnp.int32, (batch, steps), 1)

    def param(self, name: str, shape: Sequence[int], init: Initializer) -> jax.Array:
        """A float32 parameter, which `init(key, shape, dtype)` makes during `Layer.init`."""
        return self._call.variable("params", (*self._path, name), tuple(shape), init, jnp.float32)

    def state(
        self, name: str, shape: Sequence[int], init: Initializer, *, dtype: Any = jnp.float32
    ) -> jax.Array:
        """The current value of a variable that `update` changes and no optimizer does."""
        return self._call.variable("state", (*self._path, name), tuple(shape), init, dtype)

    def update(self, name: str, value: Any) -> None:
        """Sets a state variable, or the whole state of a child from `pure`. Types are kept."""
        self._call.update((*self._path, name), value)

    def key(self) -> jax.Array:
        """A new random key, decided by the call's key, this layer's path and its earlier draws."""
        return self._call.draw(self._path)

    def run(self, name: str, layer: LayerLike, x: Any) -> Any:
        """Runs a child on x. Running it again under the same name shares its weights."""
        check_name(name)
        child, path = as_layer(layer), (*self._path, name)
        owner = self._call.owners.setdefault(path, child)
        if owner != child and any(self._call.under(path).values()):
            raise ValueError(
                f"two different layers are both named {name!r}; rename one, "
                "or build the layer once and run it twice to share its weights"
            )
        with jax.named_scope(name):
            return _run_forward(self._call, path, child, x)

    def pure(self, name: str, layer: LayerLike, x: Any) -> tuple[Variables, Variables]:
        """A child's `(params, state)` for inputs like x, to apply it under a JAX transform.

        The state knows what is frozen in the child, so pass it to `apply` even where it is empty.
        """
        check_name(name)
        if self._call.creating:
            self.run(name, layer, x)
        path = (*self._path, name)
        own = self._call.under(path)
        if watcher := current_watcher.get():
            watcher.note_borrowed(name, layer, own["params"])
        frozen = seen_from("/".join(path), self._call.frozen)
        return own["params"], FrozenState.of(own["state"], frozen)

    def _stored(self, collection: str, name: str) -> Any:
        """A variable of whatever shape, or None."""
        return read(self._call.variables[collection], (*self._path, name))

    def _sibling(self, name: str) -> "Scope":
        return Scope(self._call, (*self._path[:-1], name))

    @property
    def _may_fuse(self) -> bool:
        # Most mistakes in shapes show at init, where unfused layers each report their own.
        watcher = current_watcher.get()
        return not self._call.creating and (watcher is None or watcher.fuses)


def _run_forward(call: Call, path: Path, layer: Layer, x: Any) -> Any:
    try:
        if watcher := current_watcher.get():
            forward = functools.partial(layer.forward, Scope(call, path))
            return watcher.run(path, layer, call.variables["params"], forward, x)
        return layer.forward(Scope(call, path), x)
    except Exception as error:
        call.locate(error, printable("/".join(path) or layer.name or layer.kind))
        raise
