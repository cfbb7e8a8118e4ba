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
from jax.ad_checkpoint import checkpoint_name

from purenet import core
from purenet.core import FrozenState, Initializer, Path, Variables
from purenet.layers._call import (
    POSITION,
    Call,
    MissingVariableError,
    current_watcher,
    dry_run,
    watched_by,
)
from purenet.text import outline, printable

_FLAX = ("flax.linen", "flax.nnx")


def _hashable_fields(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wraps `__init__`, so that these checks hold whatever a subclass's `__post_init__` does."""

    @functools.wraps(initialize)
    def checked(self: "Layer", *args: Any, **kwargs: Any) -> None:
        initialize(self, *_tuples(args), **{name: _tuples(v) for name, v in kwargs.items()})
        if self.name is not None:
            _check_name(self.name)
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


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"a name must be a non-empty string without '/', got {name!r}")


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
        key = core.as_threefry(key)
        is_only_read = core.is_analysed()
        shapes = jax.eval_shape(lambda x: x, core.shapes_of("x", x))

        def create(key: jax.Array) -> tuple[Variables, Variables]:
            # The output is dropped, so neither the forward pass nor these zeros are computed.
            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
            empty: Variables = {"params": {}, "state": {}}
            call = Call(empty, key, train=True, creating=True, is_only_read=is_only_read)
            Scope(call)._forward(self, zeros)
            return call.variables["params"], call.variables["state"]

        # Weights must not depend on the caller's flags, nor on which kernels fit these shapes.
        with jax.threefry_partitionable(True), core.analysing(), watched_by(None):
            return core.run_in_pieces(create, key)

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
    if isinstance(layer, tuple | list) and not callable(layer):
        raise TypeError("expected one layer; wrap a list in Sequential")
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
    frozen: str | Iterable[str] = (),
) -> tuple[Any, Variables, set[Path]]:
    """Returns what `Layer.apply` does, and the variables that the pass is known to have read."""
    if isinstance(train, jax.core.Tracer):
        raise TypeError("train must be True or False; under jit, use static_argnames='train'")
    variables = {"params": params, "state": {} if state is None else state}
    for part, tree in variables.items():
        if not isinstance(tree, Mapping):
            raise TypeError(
                f"{part} must be a dict, got {type(tree).__name__}; "
                "unpack both parts with `params, state = model.init(key, x)`"
            )
    key = None if key is None else core.as_threefry(key)
    if frozen := core.as_paths(frozen):
        paths = [path for tree in variables.values() for path in core.leaves_by_path(tree)]
        core.check_patterns("frozen", frozen, paths)
    around = state.paths if isinstance(state, FrozenState) else ()
    call = Call(variables, key, bool(train), frozen=core.as_paths((*frozen, *around)))
    y = Scope(call)._forward(model, x)
    return y, FrozenState.of(call.variables["state"], around), call.used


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
        return core.is_under("/".join(self._path), self._call.frozen)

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
        if not self.decoding:
            if limit is not None and steps > limit:
                raise ValueError(f"got {steps} steps, but there are only {limit} positions")
            return jax.lax.broadcasted_iota(jnp.int32, (batch, steps), 1)
        start = self.state(POSITION, (batch,), jax.nn.initializers.zeros, dtype=jnp.int32)
        if dry_run.value is None:
            self.update(POSITION, start + steps)
            return start[:, None] + jnp.arange(steps, dtype=jnp.int32)[None]
        if not self._call.creating:
            if (batch, steps) != dry_run.value.steps:
                raise ValueError("its first two axes are not the batch and the steps")
            if limit is not None:
                dry_run.value.limits.append(limit)
            self.update(POSITION, checkpoint_name(start + 1, POSITION))
        return jnp.broadcast_to(start[:, None], (batch, steps))

    def param(self, name: str, shape: Sequence[int], init: Initializer) -> jax.Array:
        """A float32 parameter, which `init(key, shape, dtype)` makes during `Layer.init`."""
        return self._variable("params", name, tuple(shape), init, jnp.float32)

    def state(
        self, name: str, shape: Sequence[int], init: Initializer, *, dtype: Any = jnp.float32
    ) -> jax.Array:
        """The current value of a variable that `update` changes and no optimizer does."""
        return self._variable("state", name, tuple(shape), init, dtype)

    def update(self, name: str, value: Any) -> None:
        """Sets a state variable, or the whole state of a child from `pure`. Types are kept."""
        self._call.refuse_transform(f"updating {name!r}")
        old = self._stored("state", name)
        value = dict(value) if isinstance(value, FrozenState) else value
        if old is None:
            if isinstance(value, Mapping) and not value:
                return  # The state of a child that has none.
            raise ValueError(f"there is no state {name!r} to update; declare it with scope.state")
        old_shapes, new_shapes = jax.tree.map(jnp.shape, old), jax.tree.map(jnp.shape, value)
        if old_shapes != new_shapes:
            raise ValueError(f"state {name!r} has shape {old_shapes}, its update {new_shapes}")
        if not self._call.creating:  # The input of init has a shape but no values.
            value = jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), value, old)
            self._call.store({("state", *self._path, name): value})

    def key(self) -> jax.Array:
        """A new random key, decided by the call's key, this layer's path and its earlier draws."""
        call, path = self._call, self._path
        if call.key is None:
            raise ValueError("this layer needs randomness; pass key= to apply")
        call.refuse_transform("drawing a key")
        call.draws[path] += 1
        # No name holds a slash, so a draw never gets the key of a parameter or a child.
        return core.fold_names(call.key, *path, f"/draw {call.draws[path]}")

    def run(self, name: str, layer: LayerLike, x: Any) -> Any:
        """Runs a child on x. Running it again under the same name shares its weights."""
        _check_name(name)
        child, path = as_layer(layer), (*self._path, name)
        owner = self._call.owners.setdefault(path, child)
        if owner != child and any(self._call.under(path).values()):
            raise ValueError(
                f"two different layers are both named {name!r}; rename one, "
                "or build the layer once and run it twice to share its weights"
            )
        with jax.named_scope(name):
            return Scope(self._call, path)._forward(child, x)

    def pure(self, name: str, layer: LayerLike, x: Any) -> tuple[Variables, Variables]:
        """A child's `(params, state)` for inputs like x, to apply it under a JAX transform.

        The state knows what is frozen in the child, so pass it to `apply` even where it is empty.
        """
        _check_name(name)
        if self._call.creating:
            self.run(name, layer, x)
        path = (*self._path, name)
        own = self._call.under(path)
        if watcher := current_watcher.get():
            watcher.note_borrowed(name, as_layer(layer), own["params"])
        frozen = core.seen_from("/".join(path), self._call.frozen)
        return own["params"], FrozenState.of(own["state"], frozen)

    def _stored(self, part: str, name: str) -> Any:
        """A variable of whatever shape, or None."""
        return core.read(self._call.variables, (part, *self._path, name))

    def _variable(
        self, part: str, name: str, shape: tuple[int, ...], init: Initializer, dtype: Any
    ) -> jax.Array:
        """Reads a variable, or during `init` creates it."""
        _check_name(name)
        call, path = self._call, (*self._path, name)
        label = "/".join(path)
        value = self._stored(part, name)
        if value is None and call.creating and call.key is not None:
            call.refuse_transform(f"creating {name!r}")
            with core.analysing(call.is_only_read):
                value = jnp.asarray(init(core.fold_names(call.key, *path), shape, dtype), dtype)
            if value.shape != shape:
                raise ValueError(f"the initializer of {name!r} gave {value.shape}, not {shape}")
            call.store({(part, *path): value})
        if value is None:
            near = core.near_paths(label, core.leaves_by_path(call.variables[part]))
            fix = f"pass the {part} that this model's init or fit returned"
            raise MissingVariableError(f"{part} has no {label!r}{near}; {fix}", name)
        if isinstance(value, Mapping):
            raise ValueError(f"{label!r} names both a variable and a child layer; rename one")
        if jnp.shape(value) != shape:
            raise ValueError(
                f"{label!r} has shape {jnp.shape(value)}, but this input needs {shape}; "
                "give the model inputs shaped like those it was initialized with"
            )
        call.used.add((part, *path))
        return jnp.asarray(core.for_device(label, value))

    @property
    def _may_fuse(self) -> bool:
        # Most mistakes in shapes show at init, where unfused layers each report their own.
        watcher = current_watcher.get()
        return not self._call.creating and (watcher is None or watcher.fuses)

    def _forward(self, layer: Layer, x: Any) -> Any:
        """Runs the layer at this path, and names it in an error that names no layer yet."""
        try:
            if watcher := current_watcher.get():
                forward = functools.partial(layer.forward, self)
                return watcher.run(self._path, layer, self._call, forward, x)
            return layer.forward(self, x)
        except Exception as error:
            if error in self._call.located:
                raise
            self._call.located.append(error)
            where = printable("/".join(self._path) or layer.name or layer.kind)
            if re.match(r"\S+\.forward\(\) missing", str(error)):
                advice = "a layer takes one input: write forward(self, scope, x), and pass a tuple"
                error.args = (f"{error}; {advice}, which forward unpacks",)
            # The error itself goes on, so its type and traceback stay as they were.
            if error.args == (str(error),):
                error.args = (f"{where}: {error}",)
            else:
                error.add_note(f"in the layer {where}")
            raise
