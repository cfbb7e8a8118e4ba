"""One step of training, as a pure function."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.layers import Layer
from purenet.layers._keys import fold_names, key_from_seed
from purenet.layers._layer import as_layer
from purenet.layers._variables import Variables, as_paths, is_under, leaves_by_path, near_paths
from purenet.train._average import Average, check_decay, in_types_of
from purenet.train._digests import leaf_name
from purenet.train._examples import count_pairs
from purenet.train._measures import Measure, named_measures, per_example

Augment = Callable[[jax.Array, Any], Any]
"""`f(key, inputs) -> inputs`."""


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

    @property
    def weights(self) -> tuple[Variables, Variables]:
        """The `(params, state)` to evaluate and to keep: the averaged ones, if there are any."""
        trained = self.params, self.state
        if self.average is None:
            return trained
        return in_types_of(trained, (self.average.params, self.average.state))


def init_train_state(
    model: Layer,
    optimizer: optax.GradientTransformation,
    x: Any,
    *,
    seed: int,
    params: Variables | None = None,
    state: Variables | None = None,
    average: float | None = None,
) -> TrainState:
    """The state before the first step, for inputs shaped like x.

    The weights are those of `model.init(jax.random.key(seed), x)`, unless `params` or `state`
    gives others. With `average`, a decay as in `fit`, each step also updates their moving average.
    """
    check_optimizer(optimizer)
    if average is not None:
        check_decay(average)
    key = key_from_seed(seed)
    new_params, new_state = as_layer(model).init(key, x)
    params = new_params if params is None else _like("params", params, new_params)
    state = new_state if state is None else _like("state", state, new_state)
    return TrainState(
        params=params,
        state=state,
        opt_state=optimizer.init(params),
        step=jnp.zeros((), jnp.int32),
        key=key,
        average=None if average is None else Average.starting(params, state, 1 - float(average)),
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
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One update on `batch = (inputs, targets)`. It is not compiled: wrap it in `jax.jit`.

    Returns the next state, and the batch's mean "loss" and metrics before the update. `augment`
    and `frozen` are as in `fit`.

        step = jax.jit(functools.partial(pn.train_step, model, loss, optimizer))
        train_state, values = step(train_state, (images, labels))
    """
    count = count_pairs("batch", batch)
    inputs, targets = batch
    measures = named_measures(metrics)
    if "loss" in dict(measures):
        raise ValueError("a metric cannot be named 'loss', which the loss has; rename it")
    # No layer's name holds a slash, so no step shares a key with a weight.
    key = jax.random.fold_in(fold_names(train_state.key, "/step"), train_state.step)
    if augment is not None:
        inputs = augment(fold_names(key, "/augment"), inputs)
    paths = as_paths(frozen)

    def objective(params: Variables) -> tuple[jax.Array, tuple[Any, Variables]]:
        if paths:
            params = _held(paths, jax.lax.stop_gradient(params), params)
        outputs, state = as_layer(model).apply(
            params, train_state.state, inputs, train=True, key=key, frozen=paths
        )
        return per_example("loss", loss, outputs, targets, count).mean(), (outputs, state)

    (value, (outputs, state)), gradients = jax.value_and_grad(objective, has_aux=True)(
        train_state.params
    )
    params, opt_state = updated(
        optimizer,
        train_state.opt_state,
        train_state.params,
        gradients,
        value,
        lambda params: objective(params)[0],
    )
    values = {name: per_example(name, f, outputs, targets, count).mean() for name, f in measures}
    params = _held(paths, train_state.params, params)  # Weight decay needs no gradient.
    state = _held(paths, train_state.state, state)
    return dataclasses.replace(
        train_state,
        params=params,
        state=state,
        opt_state=opt_state,
        step=train_state.step + 1,
        average=train_state.average and train_state.average.after(params, state),
    ), {"loss": value, **values}


def updated(
    optimizer: optax.GradientTransformation,
    opt_state: Any,
    params: Variables,
    gradients: Variables,
    value: jax.Array,
    value_fn: Callable[[Variables], jax.Array],
) -> tuple[Variables, Any]:
    # Line searches and plateau schedules ask for the last three; other optimizers ignore them.
    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        gradients, opt_state, params, value=value, grad=gradients, value_fn=value_fn
    )
    return optax.apply_updates(params, updates), opt_state


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be one optax optimizer, such as optax.adam(1e-3), got {optimizer!r}"
        )


def _held(frozen: tuple[str, ...], old: Variables, new: Variables) -> Any:
    """`new`, but with `old`'s leaves under the frozen paths."""
    if not frozen:
        return new
    return jax.tree.map_with_path(
        lambda path, old, new: old if is_under(leaf_name(path), frozen) else new, old, new
    )


def _like(what: str, given: Variables, expected: Variables) -> Variables:
    """`given` as JAX arrays, if it has just the leaves and shapes that the model makes."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict as init returns it, got {type(given).__name__}")
    have, need = leaves_by_path(given), leaves_by_path(expected)
    for path, leaf in need.items():
        if path not in have:
            raise ValueError(f"{what} has no {path!r}{near_paths(path, have)}")
        if jnp.shape(have[path]) != leaf.shape:
            raise ValueError(
                f"{what} has {path!r} of shape {jnp.shape(have[path])}, "
                f"but the model needs {leaf.shape} for this input"
            )
    if unused := sorted(have.keys() - need.keys()):
        raise ValueError(f"{what} has leaves that the model does not: {', '.join(unused)}")
    return jax.tree.map(jnp.asarray, given)
