"""One step of training, as a pure function: augment, loss, gradient, update and EMA."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from purenet.core import (
    Keyring,
    Variables,
    as_examples,
    as_paths,
    check_count,
    check_no_draws,
    check_precision,
    count_pairs,
    fold_names,
    for_device,
    is_float,
    is_under,
    joined,
    leaves_by_path,
    to_evaluate,
)
from purenet.core.jaxprs import analysed
from purenet.data import augmented, changes_targets, for_loss
from purenet.layers import Layer, as_layer, is_adapter_scale
from purenet.text import printable
from purenet.train._checks import Forward
from purenet.train._devices import Devices
from purenet.train._measures import (
    Means,
    Measure,
    Measures,
    Part,
    check_numbers,
    named_measures,
    score_names,
    step_values,
    with_stand_ins,
)
from purenet.train._objective import Apply, Batch, Gradient, Objective
from purenet.train._start import TrainState, check_something_trains, frozen_paths
from purenet.train._update import holes, stripped, updated, without

Augment = Callable[[jax.Array, Any], Any]
"""`f(key, inputs) -> inputs`, or one of `data.augment`, which may change the targets too."""


class LoggedStep(NamedTuple):
    """What a function of `fit`'s `log` sees."""

    number: Any
    params: Variables
    gradients: Variables
    updates: Variables


Logs = tuple[tuple[str, Callable[[LoggedStep], Any]], ...]


def named_logs(log: Mapping[str, Callable[[LoggedStep], Any]] | None) -> Logs:
    if log is None:
        return ()
    if isinstance(log, Mapping) and all(isinstance(n, str) and callable(f) for n, f in log.items()):
        return tuple(log.items())
    raise TypeError(
        "log must be a dict of functions, such as "
        f"{{'norm': lambda step: optax.tree.norm(step.gradients)}}, got {log!r:.80}"
    )


def train_step(
    model: Layer,
    loss: Measure,
    optimizer: optax.GradientTransformation,
    train_state: TrainState,
    batch: Batch,
    *,
    metrics: Mapping[str, Measure] | None = None,
    augment: Augment | None = None,
    frozen: str | Sequence[str] = (),
    trainable: str | Sequence[str] | None = None,
    micro_batch_size: int | None = None,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One update on `batch = (inputs, targets)`. It is not compiled: wrap it in `jax.jit`.

        step = jax.jit(functools.partial(pn.train_step, model, loss, optimizer))
        train_state, values = step(train_state, (images, labels))

    `jax.jit` rounds float64 arguments to float32 before the step sees them, so subtract an offset
    from timestamps first.

    Args:
        train_state: from `init_train_state` or an earlier step. What is frozen in it stays so.
        metrics, augment, frozen, trainable, micro_batch_size: as in `fit`.

    Returns:
        The next state, and the batch's mean "loss", its parts and the metrics before the update.
    """
    given, batch, measures = batch, for_device("batch", batch), named_measures(metrics)
    paths = _frozen_in_step(train_state, frozen, trainable)
    if "loss" in dict(measures):
        raise ValueError("a metric cannot be named 'loss', which the loss has; rename it")
    if micro_batch_size is not None:
        check_count("micro_batch_size", micro_batch_size)
    model, measures = as_layer(model), named_measures({"loss": loss}) + measures
    checked = with_stand_ins(measures, train_state.params)
    augment = for_loss(augment, dict(checked)["loss"])
    trainer = Trainer(
        model=model,
        measures=measures,
        optimizer=optimizer,
        augment=augment,
        frozen=paths,
        micro_batch_size=micro_batch_size,
    )
    after, values = trainer.step(train_state, batch)
    forward = trainer.forward(train_state, batch)
    means, tallies = forward.check_measures(checked)
    if tallies:
        raise ValueError(
            f"{printable(next(iter(tallies)))} is a metric of the whole set, which one step does "
            "not see; pass it to evaluate"
        )
    forward.check_training()
    use = functools.partial(trainer.step, train_state)
    check_precision(as_examples("batch", given), use, forward.count)
    return after, {name: values[name] for name in score_names(means)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """The settings of a training step, once they are checked.

    Its methods take `keys`, which holds the step's `step_key`, if the caller has derived that.
    """

    model: Layer
    measures: Measures
    """The loss, and then the metrics."""
    optimizer: optax.GradientTransformation
    augment: Augment | None = None
    frozen: tuple[str, ...] = ()
    micro_batch_size: int | None = None
    devices: Devices = dataclasses.field(default_factory=Devices)
    replica_size: int | None = None
    """With replicas, the examples that each gets of a full batch."""
    log: Logs = ()

    def step(
        self, train_state: TrainState, batch: Batch, keys: Keyring | None = None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """The next state, and the batch's `step_values` with what is logged."""
        if self.replica_size:  # The update too, so that XLA compiles it as for one device.
            return self.devices.on_each(self._step)(train_state, batch)
        return self._step(train_state, batch, keys)

    def _step(
        self, train_state: TrainState, batch: Batch, keys: Keyring | None = None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        frozen, trained = self.frozen, without(self.frozen, train_state.params)
        if self.replica_size:
            found = self._over_replicas(train_state, batch, self.replica_size)
        else:
            objective = self._objective(train_state, batch, keys)
            found = (objective.in_micro_batches if objective.size else objective.at_once)(trained)
        params, opt_state, updates = updated(
            self.optimizer,
            train_state.opt_state,
            train_state.params,
            found.gradients,
            found.values["loss"],
            found.objective,
            frozen,
        )
        seen = LoggedStep(train_state.step, train_state.params, found.gradients, updates)
        values = found.values | self._logged(seen)
        state = joined(without(frozen, found.state), train_state.state)
        average = train_state.average
        return dataclasses.replace(
            train_state,
            params=params,
            state=state,
            opt_state=opt_state,
            step=train_state.step + 1,
            average=average and average.after(to_evaluate(params, opt_state), state),
        ), values

    def check_log(self, train_state: TrainState) -> None:
        """Refuses a function that gives no single number, or that draws without a key."""
        if self.log:
            trained = without(self.frozen, train_state.params)
            seen = LoggedStep(train_state.step, train_state.params, trained, trained)
            first = analysed(self._logged, seen)[0]
            check_no_draws("log", lambda: analysed(self._logged, seen)[0], first)

    def _logged(self, seen: LoggedStep) -> dict[str, Any]:
        values = {}
        for name, function in self.log:
            try:
                values[name] = function(jax.tree.map(lambda leaf: leaf, seen))  # New dicts.
            except Exception as error:
                error.add_note(f"in log[{name!r}], which is traced and runs on the device")
                raise
        check_numbers("log", values)
        return values

    def _objective(self, train_state: TrainState, batch: Batch, keys: Keyring | None) -> Objective:
        count, size = count_pairs("batch", batch), self.micro_batch_size
        batch, apply, key = self._prepared(train_state, batch, keys)
        size = size if size and size < count else None
        mesh = None if self.replica_size else self.devices.mesh
        return Objective(apply, self.measures, train_state, batch, key, size, mesh)

    def _over_replicas(self, train_state: TrainState, batch: Batch, size: int) -> Gradient:
        """Each replica gives its share of the gradient, the scores and the state's change."""
        count, before = count_pairs("batch", batch), without(self.frozen, train_state.state)
        full, left = divmod(count, size)
        key = fold_names(step_key(train_state.key, train_state.step), "/replica")

        def summed(function: Callable[[Objective, jax.Array], Any]) -> Any:
            def term(rows: int, number: jax.Array) -> Any:
                own = jax.tree.map(
                    lambda a: jax.lax.dynamic_slice_in_dim(a, number * size, rows), batch
                )
                keys = Keyring(jax.random.fold_in(key, number))
                return function(self._objective(train_state, own, keys), number)

            runs = (full, size), (1, left)
            terms = [(n, functools.partial(term, rows)) for n, rows in runs if n and rows]
            return self.devices.sum_in_order(terms, train_state.step >= 0)

        def gradient_at(params: Variables) -> tuple[dict[str, jax.Array], Variables, Variables]:
            def weights(own: Objective, _: jax.Array) -> dict[str, jax.Array]:
                parts = own.means_at(params)["loss"].items()
                return {n: part.weights.sum() for n, part in parts if part.weights is not None}

            weighed = {n: jnp.where(w == 0, 1, w) for n, w in summed(weights).items()}

            def shares(own: Objective, number: jax.Array) -> tuple[Any, ...]:
                gradients, state, means = own.share(params, lambda name: weighed.get(name, count))
                part = count_pairs("batch", own.batch) / count
                change = functools.partial(_change, part, number == 0)
                changes = jax.tree.map(change, before, without(self.frozen, state))
                return gradients, changes, _sums(means)

            gradients, changes, sums = summed(shares)
            state = jax.tree.map(lambda a, b: a + b if is_float(a) else b, before, changes)
            return step_values(_of_count(sums, count)), state, gradients

        # A line search differentiates the loss, and that gradient must be summed in order too.
        @jax.custom_jvp
        def loss(params: Variables) -> jax.Array:
            return gradient_at(params)[0]["loss"]

        @loss.defjvp
        def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            values, _, gradients = gradient_at(*primals)
            slopes = jax.tree.map(lambda g, t: (g * t).sum().real, gradients, *tangents)
            return values["loss"], sum(jax.tree.leaves(slopes), jnp.zeros_like(values["loss"]))

        return Gradient(*gradient_at(without(self.frozen, train_state.params)), loss)

    def forward(
        self, train_state: TrainState, batch: Batch, keys: Keyring | None = None
    ) -> Forward:
        """The step up to the model's outputs, to be checked."""
        outputs = functools.partial(self.outputs, train_state, keys)
        count, targets = count_pairs("batch", batch), batch[1]
        if changes_targets(self.augment):
            targets = jax.eval_shape(lambda b: self._prepared(train_state, b, keys)[0][1], batch)
        return Forward(outputs, without(self.frozen, train_state.params), (batch, targets), count)

    def outputs(
        self, train_state: TrainState, keys: Keyring | None, params: Variables, batch: Batch
    ) -> Any:
        """The model's outputs for the whole batch, after the augmentation."""
        (inputs, _), apply, key = self._prepared(train_state, batch, keys)
        return apply(params, train_state.state, inputs, key)[0]

    def _prepared(
        self, train_state: TrainState, batch: Batch, keys: Keyring | None
    ) -> tuple[Batch, Apply, jax.Array]:
        """The augmented batch, the model as a function of the weights that train, and the key."""
        ring = keys or Keyring(step_key(train_state.key, train_state.step))

        def apply(params: Variables, state: Variables, inputs: Any, key: jax.Array) -> Any:
            params = joined(params, train_state.params)
            with ring.in_use():
                return self.model.apply(
                    params, state, inputs, train=True, key=key, frozen=self.frozen
                )

        with ring.in_use() as key:
            if self.augment is not None:
                weights = train_state.params, train_state.state
                own = fold_names(key, "/augment")
                batch = augmented(self.augment, own, batch, lambda x: apply(*weights, x, key)[0])
        return batch, apply, key


def step_key(seed_key: jax.Array, step: jax.Array) -> jax.Array:
    """The key from which all draws of one step come."""
    # No layer's name holds a slash, so no step shares a key with a weight.
    return jax.random.fold_in(fold_names(seed_key, "/step"), step)


def _change(part: float, is_first: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """A replica's share of the mean change in the state. Whole numbers are the first replica's."""
    if is_float(old):
        return part * jnp.where(new == old, 0, new - old)
    return jnp.where(is_first, new, jnp.zeros_like(new))


def _sums(means: Means) -> Means:
    """The means with their examples added up into one."""
    return jax.tree.map(lambda values: values.sum(keepdims=True), means)


def _of_count(sums: Means, count: int) -> Means:
    """`_sums` of so many examples, with the same means as those have."""

    def scaled(part: Part) -> Part:
        return Part(part.totals / count, None) if part.weights is None else part

    return jax.tree.map(scaled, sums, is_leaf=lambda node: isinstance(node, Part))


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
