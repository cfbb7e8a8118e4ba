"""`TrainState`, and how the first one is made: its weights, what is frozen, and its EMA."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from purenet.core import (
    Path,
    Variables,
    as_paths,
    check_leaves,
    check_patterns,
    for_device,
    is_float,
    is_real,
    is_under,
    joined,
    key_from_seed,
    leaves_by_name,
    leaves_by_path,
    weights_to_keep,
    widened,
)
from purenet.layers import Layer, LoRA, Remat, Repeat, Scope, as_layer, is_adapter_scale
from purenet.train._devices import Devices
from purenet.train._stacks import treats_copies_apart
from purenet.train._update import (
    Frozen,
    Optimizer,
    check_optimizer,
    first_opt_state,
    holes,
    stripped,
    without,
)

Patterns = str | Iterable[str]
Pair = tuple[Variables, Variables]
"""The params and the state."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Average:
    """The exponential moving average (EMA) of the weights. A frozen weight has None.

    The weights of k steps ago count `decay**k` times as much as the newest, and the starting ones
    count for nothing after the first step. Floats are kept in float32 or wider, where a small
    change is not rounded away. Other leaves are just the newest.
    """

    params: Variables
    state: Variables
    rate: jax.Array
    """1 - decay, which float32 holds more exactly than the decay."""
    count: jax.Array
    """The steps that are in it."""

    @classmethod
    def starting(cls, params: Variables, state: Variables, rate: Any) -> Self:
        params, state = jax.tree.map(widened, (params, state))
        rate, count = jnp.asarray(rate, jnp.float32), jnp.zeros((), jnp.int32)
        return cls(params=params, state=state, rate=rate, count=count)

    def after(self, params: Variables, state: Variables) -> Self:
        """The average with one more step's weights in it."""
        count = self.count + 1
        share = self.rate / -jnp.expm1(count.astype(jnp.float32) * jnp.log1p(-self.rate))

        def moved(old: jax.Array | None, new: jax.Array) -> jax.Array | None:
            if old is None:
                return None
            if not is_float(new):
                return new
            new = new.astype(old.dtype)
            # A leaf that stays keeps its bits, which arithmetic would not do for -0 and infinity.
            return jnp.where(new == old, new, old + share.astype(old.dtype) * (new - old))

        params, state = jax.tree.map(
            moved, (self.params, self.state), (params, state), is_leaf=lambda node: node is None
        )
        return dataclasses.replace(self, params=params, state=state, count=count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainState:
    """All that one step hands to the next. It is a pytree; change it with `dataclasses.replace`."""

    params: Variables
    state: Variables
    opt_state: Any
    step: jax.Array
    """How many steps have been taken."""
    key: jax.Array
    """The seed's key. It never changes: each step folds its number into it."""
    average: Average | None = None
    """The moving average of `params` and `state`, if one is kept."""
    frozen: tuple[str, ...] = dataclasses.field(default=(), repr=False, metadata={"static": True})
    """The paths that were frozen when it was made. Every step leaves them alone."""

    @property
    def weights(self) -> tuple[Variables, Variables]:
        """The `(params, state)` to evaluate and to keep: the averaged ones, if there are any."""
        averaged = self.average and (self.average.params, self.average.state)
        return weights_to_keep(self.params, self.state, self.opt_state, averaged)


def init_train_state(
    model: Layer,
    optimizer: optax.GradientTransformation,
    x: Any,
    *,
    seed: int,
    params: Variables | None = None,
    state: Variables | None = None,
    average: float | None = None,
    frozen: str | Sequence[str] = (),
    trainable: str | Sequence[str] | None = None,
) -> TrainState:
    """The state before the first step, for inputs shaped like x.

    Weights that are narrower than float32 become float32, except the frozen ones.

    Args:
        seed: the weights are those of `model.init(jax.random.key(seed), x)`.
        params, state: weights to start from, in place of the seed's.
        average: a decay as in `fit`. Each step then also updates the weights' moving average.
        frozen, trainable: as in `fit`. The state remembers them, and `train_step` obeys it.
    """
    check_optimizer(optimizer)
    weights, repeats = starting_weights(as_layer(model), x, Devices(), seed, params, state)
    paths = frozen_paths(frozen, trainable, *weights)
    check_start([optimizer], weights[0], paths, repeats)
    return first_state(optimizer, weights, seed, average, paths)


def starting_weights(
    model: Layer,
    x: Any,
    devices: Devices,
    seed: int,
    params: Variables | None,
    state: Variables | None,
    is_new: bool = True,
) -> tuple[Pair, set[Path]]:
    """Gives the seed's weights or checks the given ones. Also finds the paths of the `Repeat`s."""
    repeats: set[Path] = set()
    is_drawn = is_new and params is None  # Whether training would start from random weights.

    def note(path: Path, layer: Any) -> None:
        if isinstance(layer, Repeat):
            repeats.add(path)
        if is_drawn and getattr(layer, "needs_params", False):
            what = f"the layer {'/'.join(path)!r}" if path else "the model"
            raise ValueError(
                f"{what} is from pn.models.load or pn.lora, and without params it would train "
                "from random weights; pass the params that came with it, or those of "
                "model.init(key, x) if you mean to train from scratch"
            )
        if isinstance(layer, Remat | LoRA):  # A wrapper shares its path with the layer in it.
            note(path, layer.model if isinstance(layer, LoRA) else as_layer(layer.layer))

    if type(model).init is Layer.init:
        model = _Noting(model, note)  # A model makes its layers only as it runs.
    else:
        note((), model)
    init, key = functools.partial(model.init, x=x), key_from_seed(seed)
    if params is None:
        own_params, own_state = devices.init_sharded(init, key)
        if state is not None:
            own_state = conformed("state", state, own_state, devices)
        return (own_params, own_state), repeats
    own_params, own_state = jax.eval_shape(init, key)
    if state is None and (paths := list(leaves_by_path(own_state))):
        raise ValueError(
            f"params is given but state is not, so {paths[0]!r} would start anew; pass the state "
            "that goes with these params, from the model's init or from fit"
        )
    checked = conformed("params", params, _without_absent_scales(own_params, params), devices)
    return (checked, conformed("state", state or {}, own_state, devices)), repeats


class _Noting(Layer):
    """Runs a model in its own place, and hands `note` each layer that it has run."""

    model: Layer
    note: Callable[[Path, Layer], None]

    @property
    def kind(self) -> str:
        return self.model.name or self.model.kind

    def forward(self, scope: Scope, x: Any) -> Any:
        y = self.model.forward(scope, x)
        for path, layer in {(): self.model, **scope._call.owners}.items():
            self.note(path, layer)
        return y


def _without_absent_scales(expected: Mapping[str, Any], given: Any) -> Variables:
    """An adapter that was stored without a scale takes the model's, so it needs no such leaf."""
    given = given if isinstance(given, Mapping) else {}
    return {
        name: _without_absent_scales(node, given.get(name)) if isinstance(node, Mapping) else node
        for name, node in expected.items()
        if name in given or not is_adapter_scale(name)
    }


def conformed(what: str, given: Any, expected: Any, devices: Devices) -> Any:
    """Gives `given` as JAX arrays, if it has just the leaves and shapes that are `expected`."""
    if isinstance(expected, Mapping) and not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict as init returns it, got {type(given).__name__}")
    have, need = leaves_by_name(for_device(what, given)), leaves_by_name(expected)
    check_leaves(what, have, need, "the optimizer" if what == "opt_state" else "the model")

    def as_made(leaf: Any, own: Any) -> jax.Array:
        is_whole = not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
        to_float = is_whole and jnp.issubdtype(own.dtype, jnp.floating)
        leaf = devices.device_put(leaf) if devices.splits else leaf
        return jnp.asarray(leaf, own.dtype if to_float else None)

    leaves = [as_made(have[path], own) for path, own in need.items()]
    return jax.tree.unflatten(jax.tree.structure(expected), leaves)


def check_start(
    optimizers: Sequence[Optimizer], params: Variables, frozen: Frozen, repeats: set[Path]
) -> None:
    """Refuses a start from which training would run, but not as it is meant."""
    _check_something_trains(frozen, params)
    axes = {}  # The number of `Repeat`s around each trained weight that lies in one.
    for name, leaf in leaves_by_path(without(frozen, params)).items():
        path = tuple(name.split("/"))
        count = sum(path[:depth] in repeats for depth in range(len(path)))
        if count and leaf is not None:
            axes[name] = count
    if axes and not all(treats_copies_apart(own, params, axes) for own in optimizers):
        raise ValueError(
            f"Repeat stacks the weights of its copies, as in {next(iter(axes))!r}, and the "
            "optimizer would take each stack for one weight: it goes by a leaf's norm or shape, as "
            "LAMB, Muon and a mask by ndim do. Write the copies as pn.Sequential([layer] * count), "
            "or use an elementwise optimizer such as optax.adamw, with masks that go by name"
        )


def first_state(
    optimizer: Optimizer, weights: Pair, seed: int, average: float | None, frozen: Frozen
) -> TrainState:
    if average is not None and not is_real(average):
        raise TypeError(f"average must be a decay such as 0.99, or None, got {average!r}")
    if average is not None and not 0 <= float(average) < 1:
        raise ValueError(
            f"average must be at least 0 and below 1, got {average!r}; "
            "1 - 1 / n averages about the last n steps"
        )
    # In bfloat16, an update of less than a 256th of the weight is rounded away.
    params, state = (jax.tree.map(widened, without(frozen, tree)) for tree in weights)
    averaged = None if average is None else Average.starting(params, state, 1 - float(average))
    params, state = joined((params, state), weights)
    return TrainState(
        params=params,
        state=state,
        opt_state=first_opt_state(optimizer, params, frozen),
        step=jnp.zeros((), jnp.int32),
        key=key_from_seed(seed),
        average=averaged,
        frozen=frozen,
    )


def frozen_paths(
    frozen: Patterns, trainable: Patterns | None, params: Variables, state: Variables
) -> Frozen:
    """The layers and leaves that `fit`'s two arguments freeze, as plain paths.

    An adapter's scale is a setting that travels with the weights, so it is always frozen.
    """
    frozen, weights, statistics = as_paths(frozen), leaves_by_path(params), leaves_by_path(state)
    leaves = [*weights, *statistics]
    check_patterns("frozen", frozen, leaves)
    plain = tuple(path for path in frozen if "*" not in path)
    if trainable is None and plain == frozen:
        return as_paths([*plain, *filter(is_adapter_scale, weights)])
    moving = {path for path in leaves if not (is_under(path, frozen) or is_adapter_scale(path))}
    if trainable is not None:
        check_patterns("trainable", trainable := as_paths(trainable), leaves)
        named = {path for path in moving if is_under(path, trainable)}
        if not named:
            cause = "frozen covers all that it names" if trainable else "it is empty"
            raise ValueError(f"trainable leaves nothing to train, as {cause}")
        # A layer that trains goes by its batch's statistics, so its running ones must follow.
        layers, training = _around(weights), _around(named & weights.keys())
        moving = named | {
            path
            for path in moving & statistics.keys()
            if max(_around([path]) & layers, key=len, default=None) in training
        }
    opened = _around(moving) | moving | {""}
    whole = (min((_around([p]) | {p}) - opened, key=len) for p in leaves if p not in moving)
    return as_paths(dict.fromkeys([*plain, *whole]))


def frozen_in_step(start: TrainState, frozen: Patterns, trainable: Patterns | None) -> Frozen:
    """As `frozen_paths`, for `train_step`. That may freeze more than its state, but thaw none."""
    own = as_paths(start.frozen)
    paths = frozen_paths(frozen, trainable, start.params, start.state)
    if trainable is None and not as_paths(frozen):
        # A new `opt_state` for all the weights shows that they are meant to thaw.
        chosen = as_paths(path for path in own if not is_adapter_scale(path))
        opt_state = start.opt_state
        if chosen and holes(stripped(chosen, start.params, opt_state)) != holes(opt_state):
            raise ValueError(
                f"train_state has {chosen[0]!r} frozen, but its opt_state has moments for frozen "
                "weights; thaw them with dataclasses.replace(train_state, frozen=()), or give "
                "train_step frozen="
            )
        return as_paths(dict.fromkeys([*own, *paths]))
    for path in leaves_by_path(start.params) | leaves_by_path(start.state):
        if is_under(path, own) and not is_under(path, paths):
            raise ValueError(
                f"train_state was made with {path!r} frozen, and this step would train it; give "
                "train_step the same frozen and trainable as init_train_state, or neither"
            )
    _check_something_trains(paths, start.params)
    return paths


def _check_something_trains(frozen: tuple[str, ...], params: Variables) -> None:
    if (paths := leaves_by_path(params)) and all(is_under(path, frozen) for path in paths):
        raise ValueError(
            "frozen and trainable leave nothing to train, as all the params are frozen; let one "
            f"train, such as {next(iter(paths))!r}. Statistics, such as BatchNorm's, are no params"
        )


def _around(paths: Iterable[str]) -> set[str]:
    """The layers that they lie in, with the model itself as the empty path."""
    parts = (path.split("/") for path in paths)
    return {"/".join(names[:count]) for names in parts for count in range(len(names))}
