"""A batch's loss as a function of the params, and its gradient, at once or in micro-batches."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purenet.core import Variables, count_pairs, fold_names, joined
from purenet.losses import slicing, without_gradient
from purenet.train._measures import (
    Means,
    Measures,
    bound,
    check_splittable,
    check_trainable,
    measured,
    step_values,
)
from purenet.train._start import TrainState

Batch = tuple[Any, Any]
"""`(inputs, targets)`, each a pytree of arrays with the examples first."""
Apply = Callable[[Variables, Variables, Any, jax.Array], tuple[Any, Variables]]
"""`f(trained params, state, inputs, key) -> (outputs, next state)`."""


class Gradient(NamedTuple):
    values: dict[str, jax.Array]
    """The `step_values`."""
    state: Variables
    gradients: Variables
    objective: Callable[[Variables], jax.Array]
    """The same loss at other params."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """One step's loss and metrics, as a function of the params."""

    apply: Apply
    measures: Measures
    train_state: TrainState
    batch: Batch
    key: jax.Array
    size: int | None
    """That of a micro-batch, if the batch is larger."""
    mesh: Mesh | None

    def at_once(self, params: Variables) -> Gradient:
        def loss(params: Variables) -> tuple[jax.Array, Any]:
            state, means = self._pass(params, self.train_state.state, self.batch, self.key)
            values = step_values(means)
            return values["loss"], (values, state)

        gradients, (values, state) = jax.grad(loss, has_aux=True)(params)
        return Gradient(values, state, gradients, lambda params: loss(params)[0])

    def in_micro_batches(self, params: Variables) -> Gradient:
        """Gradient accumulation: only one micro-batch's activations are alive at a time."""
        # Each part is divided by its weight in the whole batch. That seldom depends on the
        # outputs, and then XLA drops the model from this pass.
        means = self.means_at(params)
        check_splittable(means, "micro_batch_size")
        divisors = {name: part.divisor() for name, part in means["loss"].items()}
        gradients, state, means = self.share(params, divisors.__getitem__)
        return Gradient(
            step_values(means), state, gradients, lambda at: step_values(self.means_at(at))["loss"]
        )

    def means_at(self, params: Variables) -> Means:
        one = jax.checkpoint(self._pass)  # A line search differentiates this.
        return self._over_micro_batches(lambda _, *rest: (None, *one(params, *rest)), None)[2]

    def share(
        self, params: Variables, divisor: Callable[[str], Any]
    ) -> tuple[Variables, Variables, Means]:
        """The gradient of the parts' sums, each over its `divisor`; the next state; the means."""

        def loss(params: Variables, *rest: Any) -> tuple[jax.Array, Any]:
            state, means = self._pass(params, *rest)
            parts = [part.totals.sum() / divisor(name) for name, part in means["loss"].items()]
            return jnp.stack(parts).sum(), (state, means)

        def added(gradients: Variables, *rest: Any) -> tuple[Any, ...]:
            own, results = jax.grad(loss, has_aux=True)(params, *rest)
            return jax.tree.map(jnp.add, gradients, own), *results

        return self._over_micro_batches(added, jax.tree.map(jnp.zeros_like, params))

    @slicing()
    def _pass(
        self, params: Variables, state: Variables, batch: Any, key: jax.Array
    ) -> tuple[Variables, Means]:
        (inputs, targets), count = batch, count_pairs("batch", batch)
        outputs, state = self.apply(params, state, inputs, key)
        measures = bound(self.measures, joined(params, self.train_state.params), key)
        loss = measured(measures[:1], outputs, targets, count)
        check_trainable(loss.tallies)
        # A metric may have no derivative, as where it calls back to the host.
        metrics = measured(measures[1:], without_gradient(outputs), targets, count)
        return state, OrderedDict(loss.means) | OrderedDict(metrics.means)

    def _over_micro_batches(
        self, function: Callable[..., Any], total: Any
    ) -> tuple[Any, Variables, Means]:
        """`function(total, state, micro-batch, key)` gives the next total and state, and means."""
        size, mesh, state = self.size, self.mesh, self.train_state.state
        if size is None:
            return function(total, state, self.batch, self.key)
        count, left = divmod(count_pairs("batch", self.batch), size)
        key = fold_names(self.key, "/micro-batch")

        def one(carry: Any, numbered: Any) -> Any:
            *carry, means = function(*carry, numbered[0], jax.random.fold_in(key, numbered[1]))
            return tuple(carry), means

        def stack(leaf: jax.Array) -> jax.Array:
            pieces = _gathered(leaf)[: count * size].reshape(count, size, *leaf.shape[1:])
            return _split(pieces, leaf, None, *jax.typeof(leaf).sharding.spec)

        stacked = jax.tree.map(stack, self.batch)
        if mesh is not None:  # All devices share each micro-batch.
            sharding = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
            stacked = jax.lax.with_sharding_constraint(stacked, sharding)
        (total, state), means = jax.lax.scan(one, (total, state), (stacked, jnp.arange(count)))
        means = jax.tree.map(lambda a: _split(a, a).ravel(), means)
        if left:
            last = jax.tree.map(lambda a: _gathered(a)[count * size :], self.batch)
            # Or XLA might begin this one first, and keep its activations all the while.
            total, last = jax.lax.optimization_barrier((total, last))
            (total, state), more = one((total, state), (last, count))
            means = jax.tree.map(jnp.append, means, more)
        return total, state, means


def _gathered(leaf: jax.Array) -> jax.Array:
    return _split(leaf, leaf, None, *jax.typeof(leaf).sharding.spec[1:])


def _split(array: jax.Array, like: jax.Array, *axes: Any) -> jax.Array:
    """Explicit mesh axes, where they split `like`, let no loop or slice run along them."""
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*axes)))
