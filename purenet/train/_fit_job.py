"""From `fit`'s arguments to a job for the loop, with the frozen weights as its constants."""

import dataclasses
import functools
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
from purenet.train._checks import checked_targets
from purenet.train._continuing import continued, opt_state_for_result
from purenet.train._device_loop import Constants, Step, inner_steps
from purenet.train._devices import Devices, examples_off_mesh, off_mesh, warn_of_whole_weights
from purenet.train._identity import fit_identity
from purenet.train._inference import Scorer
from purenet.train._job import Job, LoopEnd, Stage, Weights
from purenet.train._measures import (
    Measure,
    Measured,
    check_names,
    made_up_score,
    own_scores,
    record_means,
    score_names,
    training_measures,
    weight_names,
    with_stand_ins,
)
from purenet.train._plan import Data, Options, Plan, check_not_batches, check_repeats
from purenet.train._result import Result, Stop, check_watched
from purenet.train._resume import has_checkpoint, params_as_stored
from purenet.train._start import (
    Average,
    Pair,
    TrainState,
    check_start,
    first_state,
    frozen_paths,
    starting_weights,
)
from purenet.train._step import Augment, Batch, LoggedStep, Trainer, Values, check_trainable
from purenet.train._update import Optimizer, check_optimizer, first_opt_state, only, stages, without


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """All of `fit`'s keyword arguments. A new one is a field here, which `fit` passes on."""

    micro_batch_size: int | None
    validation: Data | None
    metrics: Mapping[str, Measure] | None
    log: Mapping[str, Callable[[LoggedStep], Any]] | None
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
        if self.stop is not None and self.validation is None and self.validate is None:
            raise ValueError(
                "stop watches the validation scores; pass validation=(inputs, targets) or validate="
            )
        if self.micro_batch_size is not None:
            check_count("micro_batch_size", self.micro_batch_size)
        log = {} if self.log is None else self.log
        if not isinstance(log, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in log.items()
        ):
            raise TypeError(
                "log must be a dict of functions, such as "
                f"{{'norm': lambda step: optax.tree.norm(step.gradients)}}, got {log!r:.80}"
            )


def fit_job(
    model: Layer,
    loss: Measure,
    optimizer: Optimizer | Sequence[Optimizer],
    data: Data,
    options: FitOptions,
) -> Job:
    """Checks all that can be checked before the first step, and makes the starting weights."""
    model = as_layer(model)
    optimizers = _checked_optimizers(optimizer, options.stop)
    is_ladder = optimizers is optimizer
    measures = training_measures(loss, options.metrics)

    validation = None
    if options.validation is not None:
        validation = as_examples("validation", options.validation)
    check_repeats(validation, options)
    plan = Plan.of(options, as_data(data, pairs=True))
    check_not_batches(plan)
    validation = validation and in_column_order(plan.examples, validation)

    devices, replicas = plan.devices, plan.devices.replicas
    share = plan.order.batch_size // (replicas or 1)
    micro_batch_size = options.micro_batch_size and int(options.micro_batch_size)
    if micro_batch_size and micro_batch_size >= min(share, plan.batch_rows):
        micro_batch_size = None  # One that would split no batch counts as none.
    if micro_batch_size and not replicas:
        devices.check_divides("micro_batch_size", micro_batch_size)

    start, given, opt_state = _start(model, optimizers, options, plan)
    augment = for_loss(options.augment, dict(with_stand_ins(measures, start.params))["loss"])
    trainer = Trainer(
        model=model,
        measures=measures,
        optimizer=optimizers[0],
        augment=augment,
        frozen=start.frozen,
        micro_batch_size=micro_batch_size,
        devices=devices,
        replica_size=share if replicas else None,
        log=tuple((options.log or {}).items()),
    )
    plan, step, trained, of_labels = _checked_step(trainer, start, plan)
    # Under replicas, each process scores the whole set alone, so that no score depends on the mesh.
    scoring = Devices() if replicas else devices
    at_once = micro_batch_size or share
    scorer = Scorer(model, measures, scoring, at_once, options.seed, options.deterministic)
    validated = trained
    if validation is not None:
        weights = start.params, start.state
        validation, validated = scorer.checked(weights, examples_off_mesh(validation))
    _check_scores(trained, validated, is_ladder, options)

    def validate(
        weights: Weights, frozen: Constants, between: Callable[[], None]
    ) -> dict[str, Any]:
        if validation is None and options.validate is None:
            return {}
        if replicas or options.validate is not None:
            weights, frozen = devices.to_default_device((weights, frozen))
        weights = _with_frozen(weights, frozen)
        pair = weights["params"], weights["state"]
        scores: dict[str, Any] = {}
        if validation is not None:
            scores = scorer.scores(pair, validation, between)
        if options.validate is not None:
            own = own_scores(options.validate, *pair)
            check_names("a score of validate", own, scores)
            scores |= own
        check_watched(options.stop, scores)
        return scores

    identity = fit_identity(plan, trainer, optimizer, validation, trained, (*given, opt_state))
    start, constants = _partition(start)
    return Job(
        plan=plan,
        step=step,
        forward=lambda state, frozen, batch, keys: trainer.outputs(
            _combine(state, frozen), keys, state.params, batch
        ),
        start=start,
        constants=constants,
        validate=validate,
        identity=identity,
        weights=lambda state: dict(zip(("params", "state"), state.weights, strict=True)),
        summarize=functools.partial(record_means, trained.parts, of_labels, step.names),
        show=lambda state, frozen: {"train_state": _combine(state, frozen)},
        ladder=tuple(_stage(trainer, step, own) for own in optimizers) if is_ladder else (),
        hidden=tuple(weight_names(trained.parts).values()),
        scores_of_data=(*score_names(validated.parts), *validated.tallies) if validation else (),
    )


def fit_result(outcome: LoopEnd) -> Result:
    weights = _with_frozen(outcome.weights, outcome.constants)
    opt_state = opt_state_for_result(outcome.opt_state)
    return Result(**weights, opt_state=opt_state, **vars(outcome.result))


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
) -> tuple[TrainState, Values]:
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
    model: Layer, optimizers: Sequence[Optimizer], options: FitOptions, plan: Plan
) -> tuple[TrainState, Pair, optax.OptState | None]:
    """Gives the first state, and the starting weights and `opt_state` for the run's identity."""
    devices, first = plan.devices, optimizers[0]
    given = params_as_stored(plan, options.params), options.state, options.opt_state
    if not devices.splits:
        given = off_mesh(given, any_mesh=devices.mesh is not None)
    params, state, opt_state = given
    inputs = jax.eval_shape(  # A crop changes their size.
        lambda x: augmented(options.augment, key_from_seed(0), (x, None))[0],
        plan.examples.shapes(plan.batch_rows)[0],
    )
    # A run that has begun goes on as it began, whichever release accepted its start.
    is_new = not has_checkpoint(plan)
    weights, repeats = starting_weights(model, inputs, devices, options.seed, params, state, is_new)
    frozen = frozen_paths(sorted(as_paths(options.frozen)), options.trainable, *weights)
    if is_new:
        check_start(optimizers, weights[0], frozen, repeats)
    start = first_state(first, weights, options.seed, options.average, frozen)
    if opt_state is not None:
        start, opt_state = continued(first, start, opt_state, devices, check=is_new)
    if devices.splits:
        start = devices.device_put(start)
        warn_of_whole_weights(start.params, devices.count)
    return start, weights, opt_state


def _checked_step(
    trainer: Trainer, start: TrainState, plan: Plan
) -> tuple[Plan, Step, Measured, set[str]]:
    """Traces the model and the measures on one batch, and refuses what would train wrongly.

    Returns a plan whose examples check what is read, the step, the shapes of the measures, and
    the parts that the labels weigh.
    """
    keys = Keyring(start.key)
    micro, rows = trainer.micro_batch_size, plan.batch_rows
    forward = smallest = trainer.forward(start, plan.examples.shapes(rows), keys)
    stand_ins = with_stand_ins(trainer.measures, start.params)
    examples, shapes, of_labels = checked_targets(
        plan.examples, stand_ins, forward, trainer.augment, plan.steps
    )
    check_trainable(shapes, "micro_batch_size" if micro else None)
    if trainer.replica_size:
        check_trainable(shapes, "replicas")
    trainer.check(start, forward, examples)
    share = min(trainer.replica_size or rows, rows)
    if share == 1 < rows or (micro and 1 in (micro, share % micro)):
        smallest = trainer.forward(start, plan.examples.shapes(1), keys)
    if SingleValueStatistics() in notes_in(smallest.program):
        way = "raise batch_size over replicas" if trainer.replica_size else "raise batch_size"
        if micro:
            way = "choose a micro_batch_size that leaves no example alone"
        raise ValueError(
            "BatchNorm gets a single value a channel in each batch, and turns it into 0; "
            f"{way}, or use LayerNorm"
        )
    loss, *scores = score_names(shapes.parts)
    step = Step(
        function=functools.partial(_take_step, trainer),
        names=(loss, *dict(trainer.log), *scores, *weight_names(shapes.parts).values()),
        losses=(loss, *dict(trainer.log)),
        inner_steps=inner_steps(forward.program),
        key_paths=tuple(sorted(keys.missed)),
        devices=plan.devices,
    )
    return dataclasses.replace(plan, examples=examples), step, shapes, of_labels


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
    trained: Measured, validated: Measured, is_ladder: bool, options: FitOptions
) -> None:
    parts, tallies = validated
    names, taken = score_names(trained.parts), list(weight_names(trained.parts).values())
    if is_ladder:
        taken.append("stage")
    check_names("a metric or a part", [*names, *score_names(parts), *tallies], taken)
    check_names("an entry of log", options.log or (), [*taken, *names])
    if tallies and options.validation is None:
        warnings.warn(
            f"{printable(', '.join(tallies))} will not be in the history: a metric of the "
            "whole set scores only the validation data; pass validation=",
            stacklevel=4,
        )
    if options.validate is None:  # Its names show only when it is called.
        made_up = {name: made_up_score(tally) for name, tally in tallies.items()}
        check_watched(options.stop, dict.fromkeys(score_names(parts)) | made_up)
