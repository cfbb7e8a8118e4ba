"""One step of training, as a pure function: augment, loss, gradient, update and EMA."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from purenet.core import (
    Examples,
    Keyring,
    Variables,
    as_examples,
    check_count,
    check_no_draws,
    check_precision,
    count_pairs,
    fold_names,
    for_device,
    is_float,
    joined,
    to_evaluate,
)
from purenet.core.jaxprs import analysed
from purenet.data import augmented, changes_targets, for_loss
from purenet.kernels.routine import is_on_a_cpu
from purenet.layers import Layer, as_layer
from purenet.losses import slicing
from purenet.text import printable
from purenet.train._checks import Forward
from purenet.train._devices import Devices
from purenet.train._measures import (
    Measure,
    Measured,
    Measures,
    Parts,
    bound,
    check_numbers,
    measured,
    score_names,
    step_values,
    training_measures,
    weight_sums,
    with_stand_ins,
)
from purenet.train._start import TrainState, frozen_in_step
from purenet.train._update import Objective, updated, without

Batch = tuple[Any, Any]
"""`(inputs, targets)`, each a pytree of arrays with the examples first."""
Augment = Callable[[jax.Array, Any], Any]
"""`f(key, inputs) -> inputs`, or one of `data.augment`, which may change the targets too."""
Values = dict[str, jax.Array]
_Gradient = tuple[Values, Variables, Variables, Objective]
"""The `step_values`, the next state, the gradients, and the same loss at other params."""


class LoggedStep(NamedTuple):
    """What a function of `fit`'s `log` sees."""

    number: Any
    params: Variables
    gradients: Variables
    updates: Variables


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
    given = batch  # In its own dtypes, in which timestamps still show.
    batch = for_device("batch", given)
    measures = training_measures(loss, metrics)
    if micro_batch_size is not None:
        check_count("micro_batch_size", micro_batch_size)
    stand_ins = with_stand_ins(measures, train_state.params)
    trainer = Trainer(
        model=as_layer(model),
        measures=measures,
        optimizer=optimizer,
        augment=for_loss(augment, dict(stand_ins)["loss"]),
        frozen=frozen_in_step(train_state, frozen, trainable),
        micro_batch_size=micro_batch_size,
    )
    after, values = trainer.step(train_state, batch)
    forward = trainer.forward(train_state, batch)
    parts, tallies = forward.check_measures(stand_ins)
    if tallies:
        raise ValueError(
            f"{printable(next(iter(tallies)))} is a metric of the whole set, which one step does "
            "not see; pass it to evaluate"
        )
    trainer.check(train_state, forward, as_examples("batch", given))
    return after, {name: values[name] for name in score_names(parts)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """The settings of a training step.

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
    log: tuple[tuple[str, Callable[[LoggedStep], Any]], ...] = ()

    def step(
        self, train_state: TrainState, batch: Batch, keys: Keyring | None = None
    ) -> tuple[TrainState, Values]:
        """Gives the next state, and the batch's `step_values` with what is logged."""
        if self.replica_size:  # The update too, so that XLA compiles it as for one device.
            return self.devices.on_each(self._step)(train_state, batch)
        return self._step(train_state, batch, keys)

    def _step(
        self, before: TrainState, batch: Batch, keys: Keyring | None = None
    ) -> tuple[TrainState, Values]:
        if self.replica_size:
            found = self._over_replicas(before, batch, self.replica_size)
        else:
            found = _BatchLoss(self, before, batch, keys).gradient()
        values, state, gradients, objective = found
        gradients = _apart(gradients)
        params, opt_state, updates = updated(
            self.optimizer,
            before.opt_state,
            before.params,
            gradients,
            values["loss"],
            objective,
            self.frozen,
        )
        if self.log:
            values |= self._logged(LoggedStep(before.step, before.params, gradients, updates))
        state = joined(without(self.frozen, state), before.state)
        step = before.step + 1
        average = before.average and before.average.after(to_evaluate(params, opt_state), state)
        after = dataclasses.replace(
            before, params=params, state=state, opt_state=opt_state, step=step, average=average
        )
        return after, values

    def _logged(self, seen: LoggedStep) -> Values:
        seen = seen._replace(gradients=_apart(seen.gradients))  # Else XLA would store g * g.
        values = {}
        for name, function in self.log:
            try:
                values[name] = function(jax.tree.map(lambda leaf: leaf, seen))  # New dicts.
            except Exception as error:
                error.add_note(f"in log[{name!r}], which is traced and runs on the device")
                raise
        check_numbers("log", values)
        return values

    def _over_replicas(self, train_state: TrainState, batch: Batch, size: int) -> _Gradient:
        """Each replica gives its share of the gradient, the scores and the state's change."""
        count, before = count_pairs("batch", batch), without(self.frozen, train_state.state)
        full, left = divmod(count, size)
        key = fold_names(step_key(train_state.key, train_state.step), "/replica")

        def summed(function: Callable[[_BatchLoss, jax.Array], Any]) -> Any:
            def term(rows: int, number: jax.Array) -> Any:
                own = jax.tree.map(
                    lambda a: jax.lax.dynamic_slice_in_dim(a, number * size, rows), batch
                )
                keys = Keyring(jax.random.fold_in(key, number))
                return function(_BatchLoss(self, train_state, own, keys), number)

            runs = (full, size), (1, left)
            terms = [(n, functools.partial(term, rows)) for n, rows in runs if n and rows]
            return self.devices.sum_in_order(terms, train_state.step >= 0)

        def gradient_at(params: Variables) -> tuple[Values, Variables, Variables]:
            weights = summed(lambda own, _: weight_sums(_of_loss(own.parts_at(params))))
            divisors = {name: jnp.where(total == 0, 1, total) for name, total in weights.items()}

            def shares(own: _BatchLoss, number: jax.Array) -> tuple[Any, ...]:
                gradients, state, parts = own.share(params, lambda name: divisors.get(name, count))
                change = functools.partial(_change, own.count / count, number == 0)
                changes = jax.tree.map(change, before, without(self.frozen, state))
                return gradients, changes, jax.tree.map(lambda a: a.sum(keepdims=True), parts)

            gradients, changes, sums = summed(shares)
            state = jax.tree.map(lambda a, b: a + b if is_float(a) else b, before, changes)
            for name, part in sums.items():  # Each has become the sum of `count` examples.
                if part.weights is None:
                    sums[name] = dataclasses.replace(part, totals=part.totals / count)
            return step_values(sums), state, gradients

        # A line search differentiates the loss, and that gradient must be summed in order too.
        @jax.custom_jvp
        def loss(params: Variables) -> jax.Array:
            return gradient_at(params)[0]["loss"]

        @loss.defjvp
        def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            values, _, gradients = gradient_at(*primals)
            slopes = jax.tree.map(lambda g, t: (g * t).sum().real, gradients, *tangents)
            return values["loss"], sum(jax.tree.leaves(slopes), jnp.zeros_like(values["loss"]))

        return *gradient_at(without(self.frozen, train_state.params)), loss

    def outputs(
        self, train_state: TrainState, keys: Keyring | None, params: Variables, batch: Batch
    ) -> Any:
        """Gives the model's outputs for the whole batch, after the augmentation."""
        own = _BatchLoss(self, train_state, batch, keys)
        return own.apply(params, train_state.state, own.batch[0], own.keys.key)[0]

    def forward(self, start: TrainState, batch: Batch, keys: Keyring | None = None) -> Forward:
        """Traces the step up to the model's outputs."""
        outputs = functools.partial(self.outputs, start, keys)
        targets = batch[1]
        if changes_targets(self.augment):
            targets = jax.eval_shape(lambda b: _BatchLoss(self, start, b, keys).batch[1], batch)
        return Forward(outputs, without(self.frozen, start.params), batch, targets)

    def check(self, start: TrainState, forward: Forward, examples: Examples) -> None:
        """Refuses a model, a `log` or examples with which the step would go wrong unnoticed."""
        forward.check_training()
        if self.log:
            trained = without(self.frozen, start.params)
            seen = LoggedStep(start.step, start.params, trained, trained)
            first = analysed(self._logged, seen)[0]
            check_no_draws("log", lambda: analysed(self._logged, seen)[0], first)
        at_once = dataclasses.replace(self, micro_batch_size=None, replica_size=None)
        check_precision(examples, functools.partial(at_once.step, start), forward.count)


class _BatchLoss:
    """The measures of one augmented batch, as functions of the params that train."""

    def __init__(
        self, trainer: Trainer, train_state: TrainState, batch: Batch, keys: Keyring | None
    ) -> None:
        self._trainer = trainer
        self._params, self._state = train_state.params, train_state.state
        self.keys = keys or Keyring(step_key(train_state.key, train_state.step))
        self.batch = batch
        self.count = count_pairs("batch", batch)
        self._size = min(trainer.micro_batch_size or self.count, self.count)
        if trainer.augment is not None:
            with self.keys.in_use() as key:
                model = functools.partial(self.apply, self._params, self._state, key=key)
                own = fold_names(key, "/augment")
                self.batch = augmented(trainer.augment, own, batch, lambda x: model(x)[0])

    def apply(self, params: Variables, state: Variables, inputs: Any, key: jax.Array) -> Any:
        model, frozen = self._trainer.model, self._trainer.frozen
        params = joined(params, self._params)
        with self.keys.in_use():
            return model.apply(params, state, inputs, train=True, key=key, frozen=frozen)

    def gradient(self) -> _Gradient:
        params = without(self._trainer.frozen, self._params)
        if self._size < self.count:
            return self._accumulated(params)

        def loss(params: Variables) -> tuple[jax.Array, Any]:
            state, parts = self._pass(params, self._state, self.batch, self.keys.key)
            values = step_values(parts)
            return values["loss"], (values, state)

        gradients, (values, state) = jax.grad(loss, has_aux=True)(params)
        return values, state, gradients, lambda params: loss(params)[0]

    def _accumulated(self, params: Variables) -> _Gradient:
        """Gradient accumulation: only one micro-batch's activations are alive at a time."""
        # Each part is divided by its weight in the whole batch. That seldom depends on the
        # outputs, and then XLA drops the model from this pass.
        parts = self.parts_at(params)
        check_trainable(Measured(parts, {}), "micro_batch_size")
        divisors = {name: part.divisor() for name, part in _of_loss(parts).items()}
        gradients, state, parts = self.share(params, divisors.__getitem__)
        values = step_values(parts)
        return values, state, gradients, lambda params: step_values(self.parts_at(params))["loss"]

    def parts_at(self, params: Variables) -> Parts:
        one = jax.checkpoint(self._pass)  # A line search differentiates this.
        return self._over_micro_batches(lambda _, *rest: (None, *one(params, *rest)), None)[2]

    def share(
        self, params: Variables, divisor: Callable[[str], Any]
    ) -> tuple[Variables, Variables, Parts]:
        """Gives the gradient of each part's sum over its `divisor`, the state and the parts."""

        def loss(params: Variables, *rest: Any) -> tuple[jax.Array, Any]:
            state, parts = self._pass(params, *rest)
            terms = [part.totals.sum() / divisor(name) for name, part in _of_loss(parts).items()]
            return jnp.stack(terms).sum(), (state, parts)

        def added(gradients: Variables, *rest: Any) -> tuple[Any, ...]:
            own, results = jax.grad(loss, has_aux=True)(params, *rest)
            return jax.tree.map(jnp.add, gradients, own), *results

        return self._over_micro_batches(added, jax.tree.map(jnp.zeros_like, params))

    @slicing()
    def _pass(
        self, params: Variables, state: Variables, batch: Batch, key: jax.Array
    ) -> tuple[Variables, Parts]:
        outputs, state = self.apply(params, state, batch[0], key)
        measures = bound(self._trainer.measures, joined(params, self._params), key)
        found = measured(measures, outputs, batch[1], count_pairs("batch", batch))
        check_trainable(found)
        return state, found.parts

    def _over_micro_batches(
        self, function: Callable[..., Any], total: Any
    ) -> tuple[Any, Variables, Parts]:
        """`function(total, state, micro-batch, key)` gives the next total and state, and parts."""
        size, mesh, state = self._size, self._trainer.devices.mesh, self._state
        if size == self.count:
            return function(total, state, self.batch, self.keys.key)
        count, left = divmod(self.count, size)
        key = fold_names(self.keys.key, "/micro-batch")

        def one(carry: Any, numbered: Any) -> Any:
            *carry, parts = function(*carry, numbered[0], jax.random.fold_in(key, numbered[1]))
            return tuple(carry), parts

        def stack(leaf: jax.Array) -> jax.Array:
            pieces = _gathered(leaf)[: count * size].reshape(count, size, *leaf.shape[1:])
            return _split(pieces, leaf, None, *jax.typeof(leaf).sharding.spec)

        stacked = jax.tree.map(stack, self.batch)
        if mesh is not None and not self._trainer.replica_size:  # All share each micro-batch.
            sharding = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
            stacked = jax.lax.with_sharding_constraint(stacked, sharding)
        (total, state), parts = jax.lax.scan(one, (total, state), (stacked, jnp.arange(count)))
        parts = jax.tree.map(lambda a: _split(a, a).ravel(), parts)
        if left:
            last = jax.tree.map(lambda a: _gathered(a)[count * size :], self.batch)
            # Or XLA might begin this one first, and keep its activations all the while.
            total, last = jax.lax.optimization_barrier((total, last))
            (total, state), more = one((total, state), (last, count))
            parts = jax.tree.map(jnp.append, parts, more)
        return total, state, parts


def _apart(gradients: Variables) -> Variables:
    """On a CPU, keeps XLA from fusing what makes a gradient with what reads it.

    A fused product and sum round once, so a second reader, such as `log`, would change the update.
    On a GPU, fusing saves launches.
    """
    if not is_on_a_cpu():
        return gradients
    return jax.tree.map(jax.lax.optimization_barrier, gradients)


def step_key(seed_key: jax.Array, step: jax.Array) -> jax.Array:
    """The key from which all draws of one step come."""
    # No layer's name holds a slash, so no step shares a key with a weight.
    return jax.random.fold_in(fold_names(seed_key, "/step"), step)


def check_trainable(found: Measured, split_by: str | None = None) -> None:
    """Refuses a loss with no gradient, and a value of the whole batch if an option splits that."""
    if "loss" in found.tallies:
        raise TypeError(
            "loss is a metric of the whole set, which has no gradient; pass it in metrics, and "
            "train on a loss such as cross_entropy"
        )
    for name, part in found.parts.items():
        if split_by and part.is_of_batch:
            raise ValueError(
                f"{printable(name)} is an OfBatch, which must see the whole batch, but {split_by} "
                f"splits it; leave {split_by} out. A term that compares no examples can be "
                "repeated for each of them, with jnp.full"
            )


def _of_loss(parts: Parts) -> Parts:
    return {name: part for name, part in parts.items() if part.measure == "loss"}


def _change(share: float, is_first: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """A replica's share of the mean change in the state. Whole numbers are the first replica's."""
    if is_float(old):
        return share * jnp.where(new == old, 0, new - old)
    return jnp.where(is_first, new, jnp.zeros_like(new))


def _gathered(leaf: jax.Array) -> jax.Array:
    return _split(leaf, leaf, None, *jax.typeof(leaf).sharding.spec[1:])


def _split(array: jax.Array, like: jax.Array, *axes: Any) -> jax.Array:
    """Explicit mesh axes, where they split `like`, let no loop or slice run along them."""
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*axes)))
