"""`fit`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from purenet.core import Variables
from purenet.layers import Layer
from purenet.train._devices import own_mesh
from purenet.train._fit_task import DEFAULT_SEED, FitTask
from purenet.train._loop import Loop
from purenet.train._measures import Measure
from purenet.train._result import EpochEnd, Result
from purenet.train._step import Augment
from purenet.train._stop import Stop


def fit(
    model: Layer,
    loss: Measure,
    optimizer: optax.GradientTransformation | Sequence[optax.GradientTransformation],
    data: Any,
    *,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int = DEFAULT_SEED,
    validation: Any = None,
    validate_every: int | None = None,
    metrics: Mapping[str, Measure] | None = None,
    params: Variables | None = None,
    state: Variables | None = None,
    opt_state: Any = None,
    shuffle: bool = True,
    drop_remainder: bool = False,
    augment: Augment | None = None,
    frozen: str | Sequence[str] = (),
    trainable: str | Sequence[str] | None = None,
    average: float | None = None,
    stop: Stop | None = None,
    mesh: jax.sharding.Mesh | None = None,
    shard_params: bool = False,
    stream: bool | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_seconds: float = 60.0,
    notes: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    on_epoch: Callable[[EpochEnd], object] | None = None,
    progress: bool | None = None,
    deterministic: bool = True,
    cuda_graph: bool = True,
    steps_per_dispatch: int | None = None,
) -> Result:
    """Trains `model` on `data`. The caller's arrays are never changed.

        result = pn.fit(model, pn.losses.cross_entropy, optax.adam(1e-3), data.train,
                        batch_size=128, epochs=5)

    Args:
        loss: `f(outputs, targets)` with a value for each example, or a dict of such parts to sum.
        optimizer: one of optax's, or a ladder: a list to move down at each plateau of `stop`.
        data: `(inputs, targets)`, a source of such pairs with `__len__` and `__getitem__`, or a
            function from a step's number (from 0) to its batch, which needs no `batch_size`.
        micro_batch_size: the most examples that the model sees at once, to save memory. The
            gradient is the whole batch's, but BatchNorm sees the parts, and dropout draws for each.
        epochs, steps: how long to train. Give one, or leave the end to `stop`. A run has at most
            2**31 - 1 steps.
        seed: in [0, 2**32). It decides the weights, the order of examples and all other draws.
        validation: more data, to evaluate for each record of the history.
        validate_every: the steps between two records. By default there is one an epoch.
        metrics: more such functions by name. Those of the whole set score only `validation`.
        params: weights to start from, in place of the seed's. A model with state, such as
            BatchNorm's statistics, then needs `state` too. A model from `models.load` or `lora`
            needs them.
        opt_state: an earlier result's, to go on with its optimizer's moments. It needs that
            result's `params`, and a `seed` of its own.
        drop_remainder: leave out the short last batch, which otherwise runs at its own shape.
        augment: `f(key, inputs) -> inputs`, or one of `data.augment`, for each training batch.
        frozen: paths of layers or leaves that stay as they are, such as "block/conv_0". In a
            path, `*` stands for any characters, slashes too.
        trainable: such paths, as "*/lora_*", to freeze all else. A BatchNorm's statistics move
            just if one of its params trains.
        average: a decay such as 0.99, for a moving average of the weights. Validation and the
            result then have the averaged weights.
        stop: when to end early. The result then has the best epoch's weights.
        mesh: the devices that share each batch.
        shard_params: split the weights and the optimizer's state over `mesh`. The result's stay
            so. With `run_dir` it needs Orbax.
        stream: whether to read arrays in chunks. By default, memory maps are, and what would
            fill half of the device. It never changes the result.
        run_dir: a folder for checkpoints, the manifest, the metrics and the final weights.
        resume: go on from `run_dir`'s newest checkpoint, to the bits of an unbroken run.
        checkpoint_seconds: the longest time between two checkpoints.
        notes: anything that JSON holds, to keep in the manifest.
        tensorboard: also write the scores to `run_dir`, as TensorBoard's events.
        on_epoch: called with an `EpochEnd` after each record's validation and checkpoint.
        progress: True shows a bar on a terminal and plain lines elsewhere, None only the bar,
            False nothing.
        deterministic: on a GPU, compile with XLA's determinism option.
        cuda_graph: on a GPU, make each dispatch of small steps one CUDA graph.
        steps_per_dispatch: by default a second's worth, or up to four seconds' of slow steps. It
            never changes the result.

    Raises:
        NonFiniteLossError: a batch's loss, a validation score or a weight is NaN or infinite.
        RunError: `run_dir` is in use, or holds a run that this call would overwrite or change.
    """
    arguments = locals()
    with own_mesh(mesh):
        task = FitTask(arguments)
        loop = Loop(task.plan, task)
        return task.result(loop, *loop.run())
