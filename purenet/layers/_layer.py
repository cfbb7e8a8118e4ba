"""Layer: frozen configuration with one method to write."""

import dataclasses
import functools
import re
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purenet import kernels
from purenet.core import (
    FrozenState,
    Variables,
    as_paths,
    as_threefry,
    check_frozen,
    run_in_pieces,
    shapes_of,
)
from purenet.layers._checks import check_name
from purenet.layers._scope import Call, Scope, run_forward
from purenet.layers._watching import watched_by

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

    @property
    def kind(self) -> str:
        """The stem of this layer's automatic name: `batch_norm` in `batch_norm_0`."""
        return _snake_case(type(self).__name__)

    def forward(self, scope: Scope, x: Any) -> Any:
        """The layer's output for x. Authors write this; callers use `apply` or call the layer."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, scope, x)")

    def init(self, key: jax.Array, x: Any) -> tuple[Variables, Variables]:
        """New `(params, state)`. x holds arrays or `ShapeDtypeStruct`s; only shapes are read."""
        key = as_threefry(key)
        shapes = jax.eval_shape(lambda x: x, shapes_of("x", x))
        # Weights must not depend on the caller's flags, nor on which kernels fit these shapes.
        with jax.threefry_partitionable(True), kernels.implementation("xla"), watched_by(None):
            return run_in_pieces(functools.partial(_create, self, shapes), key)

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
        """`(output, new state)`. Layers that are random in training need `key`.

        `frozen` holds paths of layers: a BatchNorm there uses and keeps its running statistics.
        """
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
        frozen = as_paths(frozen)
        check_frozen(frozen, *variables.values())
        around = state.paths if isinstance(state, FrozenState) else ()
        call = Call(variables=variables, key=key, train=bool(train), frozen=(*frozen, *around))
        y = run_forward(call, (), self, x)
        return y, FrozenState.of(call.variables["state"], around)

    def __call__(self, params: Variables, x: Any, *, state: Variables | None = None) -> Any:
        """The output at inference. `state` may be left out where it is empty."""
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

    def forward(self, scope: Scope, x: Any) -> Any:
        return self.function(x)


def as_layer(layer: LayerLike) -> Layer:
    if isinstance(layer, Layer):
        return layer
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise TypeError(f"expected a layer, got the class; write {layer.__name__}(...)")
    if not callable(layer):
        raise TypeError(f"expected a layer or a function, got {layer!r}")
    # A module's class exists only once Flax is imported, which we must not do here.
    if isinstance(layer, tuple(getattr(sys.modules.get(name), "Module", ()) for name in _FLAX)):
        raise TypeError(
            f"the Flax module {type(layer).__name__} would run as a plain function, with weights "
            "that are neither in params nor trained; wrap it in pn.from_flax"
        )
    return Function(layer)


def _create(model: Layer, shapes: Any, key: jax.Array) -> tuple[Variables, Variables]:
    # The output is dropped, so neither the forward pass nor these zeros are computed.
    x = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    call = Call(variables={"params": {}, "state": {}}, key=key, train=True, creating=True)
    run_forward(call, (), model, x)
    return call.variables["params"], call.variables["state"]
