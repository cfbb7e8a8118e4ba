"""`fit`, the public call: it gathers its options, and runs the job that `_fit_job.py` makes."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from purenet.core import Variables
from purenet.layers import Layer
from purenet.train._devices import own_mesh
from purenet.train._fit_job import FitOptions, fit_job, fit_result
from purenet.train._loop import Loop
from purenet.train._measures import Measure
from purenet.train._plan import Data, OnSteps
from purenet.train._result import EpochEnd, Result, Stop
from purenet.train._step import Augment, LoggedStep


class _Default(int):
    """Tells a default from the same number in a call."""


_NO_SEED = _Default(0)


def fit(
    model: Layer,
    loss: Measure,
    optimizer: optax.GradientTransformation | Sequence[optax.GradientTransformation],
    data: Data,
    *,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int = _NO_SEED,
    validation: Data | None = None,
    validate_every: int | None = None,
    metrics: Mapping[str, Measure] | None = None,
    validate: Callable[[Variables, Variables], Mapping[str, Any]] | None = None,
    log: Mapping[str, Callable[[LoggedStep], Any]] | None = None,
    params: Variables | None = None,
    state: Variables | None = None,
    opt_state: optax.OptState | None = None,
    shuffle: bool = True,
    drop_remainder: bool = False,
    augment: Augment | None = None,
    frozen: str | Sequence[str] = (),
    trainable: str | Sequence[str] | None = None,
    average: float | None = None,
    stop: Stop | None = None,
    mesh: jax.sharding.Mesh | None = None,
    shard_params: bool = False,
    replicas: int | None = None,
    stream: bool | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_seconds: float = 60.0,
    notes: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    on_epoch: Callable[[EpochEnd], object] | None = None,
    on_steps: OnSteps | None = None,
    progress: bool | None = None,
    deterministic: bool = True,
    cuda_graph: bool = True,
    steps_per_dispatch: int | None = None,
) -> Result:
    """Trains `model` on `data`. The caller's arrays are never changed.

        result = pn.fit(model, pn.losses.cross_entropy, optax.adam(1e-3), data.train,
                        batch_size=128, epochs=5)

    Under `jax.disable_jit()` it runs one op at a time, for a debugger.

    Args:
        loss: `f(outputs, targets)` with a value for each example, or a dict of such parts to sum.
            One number for the whole batch needs `losses.OfBatch`. The loss gets `key` and `params`
            if it has arguments of these names, with no default but None. The key follows from the
            seed and the step, and is the same in each validation. The params are all the model's.
        optimizer: one of optax's, or a ladder: a list of them. At a plateau of `stop`, or a value
            that is not finite, training goes back to the best weights and on with the next one.
            `lookahead`, and those that need a gradient for each example, are refused.
        data: `(inputs, targets)`, each a pytree of arrays with the examples first; a source of
            such pairs with `__len__` and `__getitem__`; or a function from a step's number (from
            0) to its batch. That function needs no `batch_size`, must give batches of one shape,
            and is called ahead of the training from another thread. Arrays may be any library's,
            or pandas frames, whose rows go by position. Text and masked values are refused.
            Without `jax_enable_x64`, 64-bit values become 32-bit, or are refused if that would
            overflow or round their differences away, as with timestamps.
        batch_size: the examples in each step. On a mesh, it counts those of all devices.
        micro_batch_size: gradient accumulation: the most examples that the model sees at once, in
            validation too. The gradient is the whole batch's, and `augment` gets the whole batch.
            But BatchNorm, dropout and a loss that compares examples see one piece at a time.
        epochs, steps: how long to train. Give one, or leave the end to `stop`. A run has at most
            2**31 - 1 steps.
        seed: in [0, 2**32). It decides the weights, the order of examples and all other draws.
        validation: more data, to evaluate for each record of the history. A frame's columns are
            matched to the training frame's by name.
        validate_every: the steps between two records. By default there is one an epoch, and one
            after the last step. With this or `steps`, what is called an epoch is a record.
        metrics: more such functions by name. Those of the whole set score only `validation`.
        validate: `f(params, state) -> {name: number}`, called in Python for each record. The scores
            join the history as `validation_<name>`, and `stop` can watch them. A resume with `stop`
            calls `f` on the best weights, and is refused if the watched score is not the same.
        log: functions `f(step)` by name, which give one finite number on the device in each step.
            They see `step.number` (from 0), `step.params` before the update, `step.gradients` and
            the optimizer's `step.updates`. The last two have None for a frozen weight.
            `Result.step_values` has all values, and the history and TensorBoard have their means.
            With the default kernels on a CPU, logging the gradients changes no bit of the result.
            A resume with another `log` is refused.
        params, state: weights to start from, in place of the seed's. A model with state, such as
            BatchNorm's statistics, needs both. A model from `models.load` or `lora` needs them.
            Floats that are narrower than float32 become float32, unless they are frozen.
        opt_state: an earlier result's, to go on with its optimizer's moments and schedule. It
            needs that result's `params`, and a `seed` of its own. Another learning rate applies,
            but is refused if the state holds the old one, as under `inject_hyperparams`. Weights
            that are newly frozen lose their moments. Those that thaw get new ones, which is
            refused where moments go by a count of steps, as in Adam. A schedule-free optimizer
            goes on as one long run would, within rounding.
        shuffle: whether each epoch takes the examples in a new order.
        drop_remainder: leave out the short last batch, which otherwise runs at its own shape.
        augment: `f(key, inputs) -> inputs`, or one of `data.augment`, for each training batch.
        frozen: paths of layers or leaves that keep their bits and dtype, such as "block/conv_0".
            `*` stands for any characters, slashes too, and a path that matches nothing is refused.
            A frozen weight has no gradient and no optimizer state. The optimizer sees one zero in
            its place, so masks still fit. A frozen BatchNorm uses its running statistics.
        trainable: such paths, as "*/lora_*", to freeze all else. With both, `frozen` wins. A
            BatchNorm's statistics move just if one of its params trains, or they are named.
        average: a decay such as 0.99, for an exponential moving average (EMA) of the params and
            the state. `1 - 1 / n` averages about the last n steps. Validation, `stop` and the
            result then have the averaged weights, while training goes on from the plain ones.
        stop: early stopping, as a `Stop`. The result then has the best epoch's weights.
        mesh: data parallelism: the devices that share each batch.
        shard_params: split the weights and the optimizer's state over `mesh` (FSDP). The result's
            stay so. With `run_dir` it needs Orbax.
        replicas: train as this many data-parallel replicas would, to the same bits with no mesh
            and on any number of devices that divides it. It must divide `batch_size`. Each replica
            augments its share of the batch, and has its own keys and its own BatchNorm statistics,
            which are then averaged. A short batch fills the replicas in turn. `micro_batch_size`
            counts within a replica. Validation runs on one device. It refuses `shard_params`.
        stream: whether to read arrays in chunks. By default, memory maps are, and what would
            fill half of the device. It never changes the result.
        run_dir: a folder for checkpoints, the manifest, the metrics and the final weights.
        resume: go on from `run_dir`'s newest checkpoint, to the bits of an unbroken run.
        checkpoint_seconds: the longest time between two checkpoints.
        notes: anything that JSON holds, to keep in the manifest.
        tensorboard: also write the scores to `run_dir`, as TensorBoard's events.
        on_epoch: called with an `EpochEnd` after each record's validation and checkpoint.
        on_steps: `f(first_step, {name: array})`, called after each dispatch with each of its steps'
            loss, parts, metrics and logged values. Steps count from 0, and each comes once, unless
            a crash or a ladder's turn at a NaN has undone it. If `f` raises, the run is saved.
        progress: True shows a bar on a terminal and plain lines elsewhere, None only the bar,
            False nothing. It writes to standard output.
        deterministic: on a GPU, compile with XLA's determinism option.
        cuda_graph: on a GPU, make each dispatch of small steps one CUDA graph, with 16 steps
            unrolled. A small step's forward pass has no `while_loop`, and at most 1,000 operations
            on 2**27 elements. If the graph fails, training warns once and goes on without it.
        steps_per_dispatch: the steps in one call of the compiled loop: by default a second's
            worth, or up to four seconds' of slow steps. It never changes the result.

    Raises:
        NonFiniteLossError: a batch's loss, a logged value, a validation score or a weight is NaN
            or infinite. A weight that starts infinite, as in a mask, may stay so. If the cause
            is an index or a length out of range, the message has its step, layer and value.
        RunError: `run_dir` is in use, or holds a run that this call would overwrite or change.
    """
    if seed is _NO_SEED and opt_state is not None:
        raise ValueError(
            "opt_state is given but seed is not, so this fit would repeat the order and the masks "
            "of a first one with seed 0; pass another seed, such as seed=1. To resume a run that "
            "began without a seed, pass seed=0"
        )
    options = FitOptions(
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        epochs=epochs,
        steps=steps,
        seed=0 if seed is _NO_SEED else seed,
        validation=validation,
        validate_every=validate_every,
        metrics=metrics,
        validate=validate,
        log=log,
        params=params,
        state=state,
        opt_state=opt_state,
        shuffle=shuffle,
        drop_remainder=drop_remainder,
        augment=augment,
        frozen=frozen,
        trainable=trainable,
        average=average,
        stop=stop,
        mesh=mesh,
        shard_params=shard_params,
        replicas=replicas,
        stream=stream,
        run_dir=run_dir,
        resume=resume,
        checkpoint_seconds=checkpoint_seconds,
        notes=notes,
        tensorboard=tensorboard,
        on_epoch=on_epoch,
        on_steps=on_steps,
        progress=progress,
        deterministic=deterministic,
        cuda_graph=cuda_graph,
        steps_per_dispatch=steps_per_dispatch,
    )
    with own_mesh(mesh):
        return fit_result(Loop(fit_job(model, loss, optimizer, data, options)).run())
