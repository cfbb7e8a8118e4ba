"""Many training steps in one dispatch.

The loop's bounds are arguments and not constants. So one program serves dispatches of any
length, and how an epoch is cut into them cannot change a bit of the result.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.core import Keyring, fold_names, take
from purenet.layers import Layer
from purenet.train._devices import Devices
from purenet.train._measures import Measures
from purenet.train._step import Augment, TrainState, step_key, training_pass, unchecked_step


@dataclasses.dataclass(frozen=True)
class Task:
    """What is fixed at compile time."""

    model: Layer
    optimizer: optax.GradientTransformation
    measures: Measures
    """The loss, then the metrics."""
    inner_steps: int = 1
    """The length of an inner loop, which XLA can unroll in a CUDA graph since it is fixed."""
    augment: Augment | None = None
    frozen: tuple[str, ...] = ()
    devices: Devices = dataclasses.field(default_factory=Devices)


def run_steps(
    task: Task, train_state: TrainState, data: Any, rows: jax.Array, start: Any, stop: Any
) -> tuple[TrainState, jax.Array]:
    """Trains on the batches `rows[start:stop]` of `data`.

    rows: (steps, batch), or (steps,) where data holds whole batches. Returns the state and
    values: (steps, measures), of which the lines from start to stop hold each batch's means.
    """
    length = task.inner_steps if task.inner_steps <= len(rows) else 1
    keys_at = _keys_ahead(task, train_state, data, rows, start) if length > 1 else lambda _: None

    def step(index: jax.Array, carry: tuple[TrainState, jax.Array]) -> tuple[TrainState, jax.Array]:
        train_state, values = carry
        batch = take(data, rows[index])
        with task.devices.sharing(batch):
            train_state, means = unchecked_step(
                task.model,
                task.measures,
                task.optimizer,
                train_state,
                batch,
                augment=task.augment,
                frozen=task.frozen,
                keys=keys_at(index),
            )
        line = jnp.stack([means[name].astype(values.dtype) for name, _ in task.measures])
        values = jax.lax.dynamic_update_index_in_dim(values, line, index, 0)
        return task.devices.whole((train_state, values))

    values = jnp.zeros((len(rows), len(task.measures)), float)  # The widest float enabled.
    carry = train_state, values
    if length > 1:

        def inner_loop(number: jax.Array, carry: Any) -> Any:
            first = start + number * length
            return jax.lax.fori_loop(0, length, lambda n, carry: step(first + n, carry), carry)

        count = (stop - start) // length
        carry = jax.lax.fori_loop(0, count, inner_loop, carry)
        start += count * length
    return task.devices.whole(jax.lax.fori_loop(start, stop, step, carry))


def _keys_ahead(
    task: Task, train_state: TrainState, data: Any, rows: jax.Array, start: Any
) -> Callable[[jax.Array], Keyring]:
    """Derives the keys of all steps at once. In a small step they would take several launches."""
    batch, asking = jax.eval_shape(take, data, rows[0]), Keyring(train_state.key)
    options: dict[str, Any] = {"augment": task.augment, "frozen": task.frozen, "keys": asking}
    _ = training_pass(task.model, train_state, batch, **options).outputs

    def keys_of(step: jax.Array) -> Any:
        key = step_key(train_state.key, step)
        return key, {path: fold_names(key, *path) for path in sorted(asking.missed)}

    keys = jax.vmap(keys_of)(train_state.step - start + jnp.arange(len(rows), dtype=jnp.int32))
    return lambda index: Keyring(*jax.tree.map(lambda table: table[index], keys))
