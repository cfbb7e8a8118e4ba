"""Many training steps in one dispatch.

The loop's bounds are arguments and not constants. So one program serves dispatches of any
length, and how an epoch is cut into them cannot change a bit of the result.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.core import take
from purenet.layers import Layer
from purenet.train._devices import Devices
from purenet.train._measures import Measures
from purenet.train._step import Augment, TrainState, unchecked_step

_GPU_LAP = 32


@dataclasses.dataclass(frozen=True)
class Task:
    """What is fixed at compile time."""

    model: Layer
    optimizer: optax.GradientTransformation
    measures: Measures
    """The loss, then the metrics."""
    lap: int = 1
    """Steps in an inner loop of fixed length. A dispatch starts at a multiple of it."""
    augment: Augment | None = None
    frozen: tuple[str, ...] = ()
    devices: Devices = dataclasses.field(default_factory=Devices)


def steps_in_a_lap(platform: str, *, cuda_graph: bool) -> int:
    """Outside a CUDA graph, a GPU waits for the host at each turn of a loop of unknown length."""
    return _GPU_LAP if platform == "gpu" and not cuda_graph else 1


def run_steps(
    task: Task, train_state: TrainState, data: Any, rows: jax.Array, start: Any, stop: Any
) -> tuple[TrainState, jax.Array]:
    """Trains on the batches `rows[start:stop]` of `data`.

    rows: (steps, batch), or (steps,) where data holds whole batches. Returns the state and
    values: (steps, measures), of which the lines from start to stop hold each batch's means.
    """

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
            )
        line = jnp.stack([means[name].astype(values.dtype) for name, _ in task.measures])
        values = jax.lax.dynamic_update_index_in_dim(values, line, index, 0)
        return task.devices.whole((train_state, values))

    values = jnp.zeros((len(rows), len(task.measures)), float)  # The widest float enabled.
    carry = train_state, values
    if 1 < task.lap <= len(rows):

        def lap(number: jax.Array, carry: Any) -> Any:
            return jax.lax.fori_loop(
                0, task.lap, lambda n, c: step(number * task.lap + n, c), carry
            )

        carry = jax.lax.fori_loop(start // task.lap, stop // task.lap, lap, carry)
        start = stop // task.lap * task.lap
    return task.devices.whole(jax.lax.fori_loop(start, stop, step, carry))
