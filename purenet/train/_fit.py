"""`fit`: it checks its arguments, and makes of them a job for the loop."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purenet.core import (
    Keyring,
    Variables,
    as_data,
    as_examples,
    as_paths,
    check_count,
    in_column_order,
    joined,
    key_from_seed,
)
from purenet.core.jaxprs import SingleValueStatistics, notes_in
from purenet.data import augmented, for_loss
from purenet.layers import Layer, as_layer
from purenet.text import printable
from purenet.train._checks import checked_training_targets
from purenet.train._continuing import (
    check_continuable,
    conformed_opt_state,
    continued,
    opt_state_for_result,
)
from purenet.train._device_loop import Constants, Step, inner_steps
from purenet.train._devices import examples_off_mesh, off_mesh, own_mesh, warn_of_whole_weights
from purenet.train._identity import fit_identity
from purenet.train._inference import Scorer
from purenet.train._job import Job, Outcome, Stage, Weights
from purenet.train._loop import Loop
from purenet.train._measures import (
    Measure,
    Measured,
    check_names,
    check_trainable,
    made_up_score,
    named_measures,
    record_means,
    score_names,
    value_names,
    weight_names,
)
from purenet.train._plan import Data, Options, Plan, check_not_batches, check_repeats
from purenet.train._result import EpochEnd, Result, Stop, check_watched
from purenet.train._resume import has_checkpoint, params_as_stored
from purenet.train._start import (
    Average,
    Survey,
    TrainState,
    first_state,
    frozen_paths,
    starting_weights,
)
from purenet.train._step import Augment, Batch, Trainer
from purenet.train._update import check_optimizer, first_opt_state, only, stages, without

Optimizer = optax.GradientTransformation


class _Default(int):
    """Tells a default from the same number in a call."""


_NO_SEED = _Default(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """All of `fit`'s keyword arguments. A new one is a field here, and an argument of `fit`."""

    micro_batch_size: int | None
    validation: Data | None
    metrics: Mapping[str, Measure] | None
    params: Variables | None
    state: Variables | None
    opt_state: optax.OptState | None
    augment: Augment | None
    frozen: str | Sequence[str]
    trainable: str | Sequence[str] | None
    average: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"augment must be a function f(key, inputs), got {self.augment!r}")
        if self.opt_state is not None and self.params is None:
            raise ValueError("opt_state is given but params is not; pass those that go with it")
        if self.stop is not None and self.validation is None:
            raise ValueError(
                "stop watches the validation scores; pass validation=(inputs, targets)"
            )
        if self.micro_batch_size is not None:
            check_count("micro_batch_size", self.micro_batch_size)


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
        batch_size: the examples in each step. On a mesh, it counts those of all devices.
        micro_batch_size: gradient accumulation: the most examples that the model sees at once. The
            gradient is the whole batch's, but BatchNorm sees the parts, and dropout draws for each.
        epochs, steps: how long to train. Give one, or leave the end to `stop`. A run has at most
            2**31 - 1 steps.
        seed: in [0, 2**32). It decides the weights, the order of examples and all other draws.
        validation: more data, to evaluate for each record of the history.
        validate_every: the steps between two records. By default there is one an epoch.
        metrics: more such functions by name. Those of the whole set score only `validation`.
        params, state: weights to start from, in place of the seed's. A model with state, such as
            BatchNorm's statistics, needs both. A model from `models.load` or `lora` needs them.
        opt_state: an earlier result's, to go on with its optimizer's moments. It needs that
            result's `params`, and a `seed` of its own.
        shuffle: whether each epoch takes the examples in a new order.
        drop_remainder: leave out the short last batch, which otherwise runs at its own shape.
        augment: `f(key, inputs) -> inputs`, or one of `data.augment`, for each training batch.
        frozen: paths of layers or leaves that stay as they are, such as "block/conv_0". In a
            path, `*` stands for any characters, slashes too.
        trainable: such paths, as "*/lora_*", to freeze all else. A BatchNorm's statistics move
            just if one of its params trains.
        average: a decay such as 0.99, for an exponential moving average (EMA) of the weights.
            Validation and the result then have the averaged weights.
        stop: early stopping, as a `Stop`. The result then has the best epoch's weights.
        mesh: data parallelism: the devices that share each batch.
        shard_params: split the weights and the optimizer's state over `mesh` (FSDP). The result's
            stay so. With `run_dir` it needs Orbax.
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
        stream=stream,
        run_dir=run_dir,
        resume=resume,
        checkpoint_seconds=checkpoint_seconds,
        notes=notes,
        tensorboard=tensorboard,
        on_epoch=on_epoch,
        progress=progress,
        deterministic=deterministic,
        cuda_graph=cuda_graph,
        steps_per_dispatch=steps_per_dispatch,
    )
    with own_mesh(mesh):
        return fit_result(Loop(fit_job(model, loss, optimizer, data, options)).run())


def fit_job(
    model: Layer,
    loss: Measure,
    optimizer: Optimizer | Sequence[Optimizer],
    data: Data,
    options: FitOptions,
) -> Job:
    """Checks all that can be checked before the first step, and makes the starting weights."""
    model, optimizers = as_layer(model), _checked_optimizers(optimizer, options.stop)
    is_ladder = optimizers is optimizer
    reserved = ["stage"] if is_ladder else []
    metrics = named_measures(options.metrics)
    check_names("a metric", dict(metrics), ["loss", *reserved])
    measures = named_measures({"loss": loss}) + metrics

    validation = (
        None if options.validation is None else as_examples("validation", options.validation)
    )
    check_repeats(validation, options)
    plan = Plan.of(options, as_data(data, pairs=True))
    check_not_batches(plan)
    validation = validation and in_column_order(plan.examples, validation)

    micro_batch_size = None  # One that would split no batch counts as none.
    if options.micro_batch_size is not None and options.micro_batch_size < plan.rows:
        micro_batch_size = int(options.micro_batch_size)
        plan.devices.check_divides("micro_batch_size", micro_batch_size)

    augment = for_loss(options.augment, loss)
    start, given, given_opt_state = _start(model, optimizers, augment, options, plan)
    trainer = Trainer(
        model, measures, optimizers[0], augment, start.frozen, micro_batch_size, plan.devices.mesh
    )
    plan, step, trained = _checked_step(trainer, start, plan)
    at_once = micro_batch_size or plan.order.batch_size
    scorer = Scorer(model, measures, plan.devices, at_once, options.seed, options.deterministic)
    validated = trained
    if validation is not None:
        weights = start.params, start.state
        validation, validated = scorer.checked(weights, examples_off_mesh(validation))
    _check_scores(trained, validated, reserved, options)

    def validate(
        weights: Weights, frozen: Constants, between: Callable[[], None]
    ) -> dict[str, Any]:
        if validation is None:
            return {}
        weights = _with_frozen(weights, frozen)
        scores = scorer.scores((weights["params"], weights["state"]), validation, between)
        check_watched(options.stop, scores)
        return scores

    identity = fit_identity(
        plan,
        trainer,
        optimizers,
        is_ladder=is_ladder,
        validation=validation,
        measured=trained,
        weights=given,
        is_given=options.params is not None or options.state is not None,
        opt_state=given_opt_state,
        frozen=options.frozen,
        trainable=options.trainable,
        average=options.average,
    )
    start, constants = _partition(start)
    return Job(
        plan=plan,
        step=step,
        start=start,
        constants=constants,
        validate=validate,
        identity=identity,
        weights=lambda state: dict(zip(("params", "state"), state.weights, strict=True)),
        summarize=functools.partial(record_means, trained.means),
        show=lambda state, frozen: {"train_state": _combine(state, frozen)},
        ladder=tuple(_stage(trainer, step, own) for own in optimizers) if is_ladder else (),
    )


def fit_result(outcome: Outcome) -> Result:
    weights = _with_frozen(outcome.weights, outcome.constants)
    return Result(
        **weights, opt_state=opt_state_for_result(outcome.opt_state), **vars(outcome.result)
    )


def _partition(state: TrainState) -> tuple[TrainState, Constants]:
    """Splits the frozen weights off. They are the job's constants, and leave None in the state."""
    if not (paths := state.frozen):
        return state, {}
    frozen = {"params": only(paths, state.params), "state": only(paths, state.state)}
    trained = {"params": without(paths, state.params), "state": without(paths, state.state)}
    return dataclasses.replace(state, **trained), frozen


def _combine(state: TrainState, frozen: Constants) -> TrainState:
    """Undoes `_partition`."""
    weights = _with_frozen({"params": state.params, "state": state.state}, frozen)
    return dataclasses.replace(state, **weights)


def _with_frozen(weights: Weights, frozen: Constants) -> Weights:
    return joined(weights, frozen) if frozen else weights


def _take_step(
    trainer: Trainer, state: TrainState, frozen: Constants, batch: Batch, keys: Keyring | None
) -> tuple[TrainState, dict[str, jax.Array]]:
    state, values = trainer.step(_combine(state, frozen), batch, keys)
    return _partition(state)[0], values


def _stage(trainer: Trainer, step: Step, optimizer: Optimizer) -> Stage:
    """The step with another optimizer, which begins with new moments and a new EMA."""

    def restart(state: TrainState, weights: Weights, frozen: Constants, steps: int) -> TrainState:
        params = _with_frozen(weights, frozen)["params"]
        return dataclasses.replace(
            state,
            **weights,
            step=jnp.int32(steps),
            opt_state=first_opt_state(optimizer, params, state.frozen),
            average=state.average and Average.starting(**weights, rate=state.average.rate),
        )

    function = functools.partial(_take_step, dataclasses.replace(trainer, optimizer=optimizer))
    return Stage(dataclasses.replace(step, function=function), restart)


def _start(
    model: Layer,
    optimizers: Sequence[Optimizer],
    augment: Augment | None,
    options: FitOptions,
    plan: Plan,
) -> tuple[TrainState, tuple[Variables, Variables], optax.OptState | None]:
    """The first state. For the run's identity, also the weights and `opt_state` that it is from."""
    devices, first = plan.devices, optimizers[0]
    given = params_as_stored(plan, options.params), options.state, options.opt_state
    if not devices.splits:
        given = off_mesh(given, any_mesh=devices.mesh is not None)
    params, state, opt_state = given
    inputs = jax.eval_shape(  # A crop changes their size.
        lambda x: augmented(augment, key_from_seed(0), (x, None))[0],
        plan.examples.shapes(plan.rows)[0],
    )
    # A run that has begun goes on as it began, whichever release accepted its start.
    is_new = not has_checkpoint(plan)
    survey = Survey(model, is_drawn=is_new and params is None)
    weights = starting_weights(
        survey.init, inputs, devices, seed=options.seed, params=params, state=state
    )
    frozen = frozen_paths(sorted(as_paths(options.frozen)), options.trainable, *weights)
    if is_new:
        survey.check(optimizers, weights[0], frozen)
    start = first_state(first, *weights, seed=options.seed, average=options.average, frozen=frozen)
    if opt_state is not None:
        opt_state = conformed_opt_state(first, start, opt_state, devices)
        if is_new:
            check_continuable(first, start, opt_state)
        start = continued(start, opt_state)
    if devices.splits:
        start = devices.placed(start)
        warn_of_whole_weights(start.params, devices.count)
    return start, weights, opt_state


def _checked_step(trainer: Trainer, start: TrainState, plan: Plan) -> tuple[Plan, Step, Measured]:
    """Traces the model and the measures on one batch, and refuses what would train wrongly.

    Returns a plan whose examples check what is read, the step, and the shapes of the measures.
    """
    keys, micro = Keyring(start.key), trainer.micro_batch_size
    forward = smallest = trainer.forward(start, plan.examples.shapes(plan.rows), keys)
    examples, shapes = checked_training_targets(
        plan.examples, trainer.measures, forward, trainer.augment, plan.steps
    )
    forward.check_training()
    if micro and 1 in (micro, plan.rows % micro):
        smallest = trainer.forward(start, plan.examples.shapes(1), keys)
    if SingleValueStatistics() in notes_in(smallest.program):
        way = "choose a micro_batch_size that leaves no example alone" if micro else None
        raise ValueError(
            "BatchNorm gets a single value a channel in each batch, and turns it into 0; "
            f"{way or 'raise batch_size'}, or use LayerNorm"
        )
    step = Step(
        function=functools.partial(_take_step, trainer),
        names=value_names(shapes.means),
        losses=("loss",),
        inner_steps=inner_steps(forward.program),
        key_paths=tuple(sorted(keys.missed)),
        devices=plan.devices,
    )
    return dataclasses.replace(plan, examples=examples), step, shapes


def _checked_optimizers(
    given: Optimizer | Sequence[Optimizer], stop: Stop | None
) -> Sequence[Optimizer]:
    if not (optimizers := stages(given)):
        raise ValueError("the ladder is empty; list at least one optimizer")
    for optimizer in optimizers:
        check_optimizer(optimizer)
    if optimizers is given and stop is None:
        raise ValueError(
            "a list of optimizers is a ladder, which needs a rule for moving on, such as "
            "stop=pn.Stop(patience=3); to apply them all in each step, use optax.chain"
        )
    return optimizers


def _check_scores(
    trained: Measured, validated: Measured, reserved: list[str], options: FitOptions
) -> None:
    taken = [*weight_names(trained.means).values(), *reserved]
    for shapes in (trained, validated):
        check_names("a metric or a part", score_names(shapes.means), taken)
    means, tallies = validated
    check_trainable(tallies)
    if tallies and options.validation is None:
        warnings.warn(
            f"{printable(', '.join(tallies))} will not be in the history: a metric of the "
            "whole set scores only the validation data; pass validation=",
            stacklevel=4,
        )
    made_up = {name: made_up_score(tally) for name, tally in tallies.items()}
    check_watched(options.stop, dict.fromkeys(score_names(means)) | made_up)
