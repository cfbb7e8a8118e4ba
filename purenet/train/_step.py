"""One step of training, as a pure function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.core import (
    Keyring,
    Variables,
    as_paths,
    check_count,
    count_pairs,
    fold_names,
    for_device,
    is_under,
    joined,
    key_from_seed,
    leaf_name,
    leaves_by_path,
    near_paths,
    to_evaluate,
    weights_to_keep,
    widened,
)
from purenet.data.extend import augmented, changes_targets, for_loss
from purenet.layers import Layer
from purenet.layers.extend import as_layer, is_adapter_scale
from purenet.text import printable
from purenet.train._average import Average, check_decay
from purenet.train._contracts import Forward
from purenet.train._devices import Devices
from purenet.train._frozen import check_something_trains, frozen_paths, holes, without
from purenet.train._gradient import Objective
from purenet.train._measures import Measure, Measures, named_measures, score_names
from purenet.train._survey import Survey
from purenet.train._update import check_optimizer, first_opt_state, stripped, updated

Augment = Callable[[jax.Array, Any], Any]
"""`f(key, inputs) -> inputs`, or one of `data.augment`, which may change the targets too."""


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

    The weights are those of `model.init(jax.random.key(seed), x)`, unless `params` or `state`
    gives others. They become float32 if they are narrower, except the frozen ones. With
    `average`, a decay as in `fit`, each step also updates their moving average. The state
    remembers what `frozen` and `trainable` freeze, and `train_step` leaves that alone.
    """
    check_optimizer(optimizer)
    survey = Survey(as_layer(model), is_drawn=params is None)
    weights = starting_weights(survey.init, x, Devices(), seed=seed, params=params, state=state)
    paths = frozen_paths(frozen, trainable, *weights)
    survey.check([optimizer], weights[0], paths)
    return first_state(optimizer, *weights, seed=seed, average=average, frozen=paths)


def starting_weights(
    init: Callable[..., tuple[Variables, Variables]],
    x: Any,
    devices: Devices,
    *,
    seed: int,
    params: Variables | None,
    state: Variables | None,
) -> tuple[Variables, Variables]:
    """Those that are given, if they fit the model's `init`, and else the seed's."""
    init, key = functools.partial(init, x=x), key_from_seed(seed)
    if params is None:
        params, new_state = devices.made(init, key)
        return params, new_state if state is None else like("state", state, new_state, devices)
    new_params, new_state = jax.eval_shape(init, key)
    if state is None and (paths := list(leaves_by_path(new_state))):
        raise ValueError(
            f"params is given but state is not, so {paths[0]!r} would start anew; pass the state "
            "that goes with these params, from the model's init or from fit"
        )
    if isinstance(params, Mapping):
        new_params = _without_absent_scales(new_params, params)
    params = like("params", params, new_params, devices)
    return params, like("state", state or {}, new_state, devices)


def _without_absent_scales(expected: Mapping[str, Any], given: Any) -> Variables:
    """An adapter that was stored without a scale takes the model's, so it needs no such leaf."""
    given = given if isinstance(given, Mapping) else {}
    return {
        name: _without_absent_scales(node, given.get(name)) if isinstance(node, Mapping) else node
        for name, node in expected.items()
        if name in given or not is_adapter_scale(name)
    }


def first_state(
    optimizer: optax.GradientTransformation,
    params: Variables,
    state: Variables,
    *,
    seed: int,
    average: float | None,
    frozen: tuple[str, ...],
) -> TrainState:
    if average is not None:
        check_decay(average)
    # In bfloat16, an update of less than a 256th of the weight is rounded away.
    trained = jax.tree.map(widened, (without(frozen, params), without(frozen, state)))
    params, state = joined(trained, (params, state))
    rate = None if average is None else 1 - float(average)
    return TrainState(
        params=params,
        state=state,
        opt_state=first_opt_state(optimizer, params, frozen),
        step=jnp.zeros((), jnp.int32),
        key=key_from_seed(seed),
        average=None if rate is None else Average.starting(trained[0], trained[1], rate),
        frozen=frozen,
    )


def train_step(
    model: Layer,
    loss: Measure,
    optimizer: optax.GradientTransformation,
    train_state: TrainState,
    batch: tuple[Any, Any],
    *,
    metrics: Mapping[str, Measure] | None = None,
    augment: Augment | None = None,
    frozen: str | Sequence[str] = (),
    trainable: str | Sequence[str] | None = None,
    micro_batch_size: int | None = None,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One update on `batch = (inputs, targets)`. It is not compiled: wrap it in `jax.jit`.

    Returns the next state, and the batch's mean "loss", its parts and the metrics before the
    update. `augment`, `frozen`, `trainable` and `micro_batch_size` are as in `fit`. What is
    frozen in `train_state` stays so.

        step = jax.jit(functools.partial(pn.train_step, model, loss, optimizer))
        train_state, values = step(train_state, (images, labels))
    """
    batch, measures = for_device("batch", batch), named_measures(metrics)
    paths = _frozen_in_step(train_state, frozen, trainable)
    if "loss" in dict(measures):
        raise ValueError("a metric cannot be named 'loss', which the loss has; rename it")
    if micro_batch_size is not None:
        check_count("micro_batch_size", micro_batch_size)
    model, measures = as_layer(model), named_measures({"loss": loss}) + measures
    options: dict[str, Any] = {"augment": for_loss(augment, loss), "frozen": paths}
    after, values = unchecked_step(
        model, measures, optimizer, train_state, batch, micro_batch_size=micro_batch_size, **options
    )
    forward = training_pass(model, train_state, batch, **options)
    means, tallies = forward.check_measures(measures)
    if tallies:
        raise ValueError(
            f"{printable(next(iter(tallies)))} is a metric of the whole set, which one step does "
            "not see; pass it to evaluate"
        )
    forward.check_training()
    return after, {name: values[name] for name in score_names(means)}


def unchecked_step(
    model: Layer,
    measures: Measures,
    optimizer: optax.GradientTransformation,
    train_state: TrainState,
    batch: tuple[Any, Any],
    keys: Keyring | None = None,
    *,
    augment: Augment | None,
    frozen: tuple[str, ...],
    micro_batch_size: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """`train_step`, for a caller that has checked the `training_pass`. The loss is first.

    `keys` holds this step's `step_key`, if the caller has derived it.
    """
    count = count_pairs("batch", batch)
    batch, apply, key = _prepared(model, train_state, batch, augment, frozen, keys)
    objective = Objective(apply, measures, train_state.state, batch, key)
    trained = without(frozen, train_state.params)
    if micro_batch_size is None or count <= micro_batch_size:
        found = objective.at_once(trained)
    else:
        found = objective.in_micro_batches(trained, micro_batch_size, mesh)
    params, opt_state = updated(
        optimizer,
        train_state.opt_state,
        train_state.params,
        found.gradients,
        found.values["loss"],
        found.objective,
        frozen,
    )
    state, average = joined(without(frozen, found.state), train_state.state), train_state.average
    return dataclasses.replace(
        train_state,
        params=params,
        state=state,
        opt_state=opt_state,
        step=train_state.step + 1,
        average=average and average.after(to_evaluate(params, opt_state), state),
    ), found.values


def training_pass(
    model: Layer,
    train_state: TrainState,
    batch: tuple[Any, Any],
    *,
    augment: Augment | None,
    frozen: tuple[str, ...],
    keys: Keyring | None = None,
) -> Forward:
    """The step up to the model's outputs, to be checked."""

    def prepared(batch: Any) -> Any:
        return _prepared(model, train_state, batch, augment, frozen, keys)

    def outputs(params: Variables, batch: Any) -> Any:
        (inputs, _), apply, key = prepared(batch)
        return apply(params, train_state.state, inputs, key)[0]

    count, targets = count_pairs("batch", batch), batch[1]
    if changes_targets(augment):
        targets = jax.eval_shape(lambda batch: prepared(batch)[0][1], batch)
    return Forward(outputs, without(frozen, train_state.params), (batch, targets), count)


def step_key(seed_key: jax.Array, step: jax.Array) -> jax.Array:
    """The key from which all draws of one step come."""
    # No layer's name holds a slash, so no step shares a key with a weight.
    return jax.random.fold_in(fold_names(seed_key, "/step"), step)


def _frozen_in_step(
    train_state: TrainState, frozen: str | Sequence[str], trainable: str | Sequence[str] | None
) -> tuple[str, ...]:
    """A step may freeze more than its state has frozen, but thaw nothing."""
    own = as_paths(train_state.frozen)
    paths = frozen_paths(frozen, trainable, train_state.params, train_state.state)
    if trainable is None and not as_paths(frozen):
        _check_no_moments(train_state, as_paths(p for p in own if not is_adapter_scale(p)))
        return as_paths(dict.fromkeys([*own, *paths]))
    for path in leaves_by_path(train_state.params) | leaves_by_path(train_state.state):
        if is_under(path, own) and not is_under(path, paths):
            raise ValueError(
                f"train_state was made with {path!r} frozen, and this step would train it; give "
                "train_step the same frozen and trainable as init_train_state, or neither"
            )
    check_something_trains(paths, train_state.params)
    return paths


def _check_no_moments(train_state: TrainState, frozen: tuple[str, ...]) -> None:
    """A new `opt_state` for all the weights shows that they are meant to thaw."""
    opt_state = train_state.opt_state
    if frozen and holes(stripped(frozen, train_state.params, opt_state)) != holes(opt_state):
        raise ValueError(
            f"train_state has {frozen[0]!r} frozen, but its opt_state has moments for frozen "
            "weights; thaw them with dataclasses.replace(train_state, frozen=()), or give "
            "train_step frozen="
        )


def _prepared(
    model: Layer,
    train_state: TrainState,
    batch: tuple[Any, Any],
    augment: Augment | None,
    frozen: tuple[str, ...],
    keys: Keyring | None,
) -> tuple[tuple[Any, Any], Callable[..., tuple[Any, Variables]], jax.Array]:
    """This step's augmented batch, the model as a function of the weights that train, and a key."""
    ring = keys or Keyring(step_key(train_state.key, train_state.step))

    def apply(params: Variables, state: Variables, inputs: Any, key: jax.Array) -> Any:
        params = joined(params, train_state.params)
        with ring.in_use():
            return model.apply(params, state, inputs, train=True, key=key, frozen=frozen)

    with ring.in_use() as key:
        if augment is not None:
            weights = train_state.params, train_state.state
            own = fold_names(key, "/augment")
            batch = augmented(augment, own, batch, lambda x: apply(*weights, x, key)[0])
    return batch, apply, key


def like(what: str, given: Any, expected: Any, devices: Devices, maker: str = "the model") -> Any:
    """`given` as JAX arrays, if it has just the leaves and shapes that its `maker` makes."""
    if isinstance(expected, Mapping) and not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict as init returns it, got {type(given).__name__}")
    have, need = (
        {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (for_device(what, given), expected)
    )
    for path, leaf in need.items():
        if path not in have:
            raise ValueError(f"{what} has no {path!r}{near_paths(path, have)}")
        if jnp.shape(have[path]) != leaf.shape:
            raise ValueError(
                f"{what} has {path!r} of shape {jnp.shape(have[path])}, "
                f"but {maker} needs {leaf.shape} for this input"
            )
    if unused := sorted(have.keys() - need.keys()):
        raise ValueError(f"{what} has leaves that {maker} does not: {printable(', '.join(unused))}")

    def as_made(leaf: Any, own: Any) -> jax.Array:
        is_whole = not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
        to_float = is_whole and jnp.issubdtype(own.dtype, jnp.floating)
        leaf = devices.placed(leaf) if devices.splits else leaf
        return jnp.asarray(leaf, own.dtype if to_float else None)

    leaves = [as_made(have[path], own) for path, own in need.items()]
    return jax.tree.unflatten(jax.tree.structure(expected), leaves)
