"""`fit`'s arguments, checked: all of a run that is settled before its first step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from purenet.core import (
    Examples,
    Program,
    Source,
    Variables,
    as_examples,
    as_paths,
    check_count,
    check_frozen,
    check_precision,
    check_seed,
)
from purenet.layers import Layer
from purenet.layers.extend import as_layer
from purenet.text import printable
from purenet.train._compile import inner_steps, program
from purenet.train._device_loop import Task
from purenet.train._devices import Devices, examples_off_mesh, off_mesh
from purenet.train._inference import Scorer, checked_for_inference
from purenet.train._measures import Measure, Measures, checked_targets, named_measures
from purenet.train._order import in_blocks, shuffled
from purenet.train._result import NonFiniteLossError
from purenet.train._standing import Standing
from purenet.train._step import Augment, first_state, starting_weights, training_pass
from purenet.train._stop import Stop
from purenet.train._update import check_optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    model: Layer
    measures: Measures
    """The loss, then the metrics."""
    optimizers: tuple[optax.GradientTransformation, ...]
    is_ladder: bool
    examples: Examples
    validation: Examples | None
    batch_size: int
    epochs: int | None
    seed: int
    start_is_given: bool
    shuffle: bool
    drop_remainder: bool
    augment: Augment | None
    frozen: tuple[str, ...]
    average: float | None
    stop: Stop | None
    devices: Devices
    stream: bool | None
    deterministic: bool
    cuda_graph: bool
    steps_per_dispatch: int | None
    start: tuple[Variables, Variables] = dataclasses.field(default_factory=lambda: ({}, {}))
    """The first params and state, in the types that they came in."""
    inner_steps: int = 1

    def task(self, stage: int) -> Task:
        options = self.inner_steps, self.augment, self.frozen, self.devices
        return Task(self.model, self.optimizers[stage], self.measures, *options)

    def loop(self, steps: Callable[..., Any]) -> Program:
        """The program of a function that runs a `task`."""
        as_graph = self.cuda_graph and self.inner_steps > 1
        return program(steps, deterministic=self.deterministic, cuda_graph=as_graph)

    @property
    def rows(self) -> int:
        """The examples in the first batch."""
        return min(self.batch_size, self.examples.count)

    def blocks(self, epoch: int | None) -> list[np.ndarray]:
        """The row numbers of an epoch's batches. For None, they are just of the right shapes."""
        count = self.examples.count
        if epoch is not None and self.shuffle:
            order = shuffled(count, seed=self.seed, epoch=epoch)
        else:
            order = np.arange(count)
        return in_blocks(order, self.batch_size, drop_remainder=self.drop_remainder)

    def batch_sizes(self) -> np.ndarray:
        return np.concatenate([np.full(len(block), block.shape[1]) for block in self.blocks(None)])

    def validates(self, epoch: int) -> bool:
        due = self.stop is None or epoch % self.stop.every == 0 or epoch == self.epochs
        return due and self.validation is not None

    def validation_scores(
        self, params: Variables, state: Variables, between: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        assert self.validation is not None
        means = self._scorer.means((params, state), self.validation, between)
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise NonFiniteLossError(
                    f"the validation {printable(name)} is {mean}; look for NaN or huge values in "
                    "the validation data, or lower the learning rate; pn.first_nan names the layer"
                )
        return {f"validation_{name}": mean for name, mean in means.items()}

    @functools.cached_property
    def _scorer(self) -> Scorer:
        options: Any = {"batch_size": self.batch_size, "deterministic": self.deterministic}
        return Scorer(self.model, self.measures, self.devices, **options)


def prepare(
    model: Layer,
    loss: Measure,
    optimizer: Any,
    data: Any,
    *,
    validation: Any,
    metrics: Mapping[str, Measure] | None,
    params: Variables | None,
    state: Variables | None,
    augment: Augment | None,
    frozen: Any,
    mesh: Any,
    **settings: Any,
) -> tuple[Plan, Standing]:
    """Checks everything, and makes the starting weights. `settings` are fields of `Plan`."""
    # An optax optimizer is itself a named tuple.
    is_ladder = isinstance(optimizer, list | tuple) and not hasattr(optimizer, "update")
    if augment is not None and not callable(augment):
        raise TypeError(f"augment must be a function f(key, inputs), got {augment!r}")
    validation = None if validation is None else as_examples("validation", validation)
    plan = Plan(
        model=as_layer(model),
        measures=_loss_and_metrics(loss, metrics, is_ladder),
        optimizers=tuple(optimizer) if is_ladder else (optimizer,),
        is_ladder=is_ladder,
        examples=examples_off_mesh(as_examples("data", data)),
        validation=validation and examples_off_mesh(validation),
        start_is_given=params is not None or state is not None,
        augment=augment,
        frozen=as_paths(frozen),
        devices=Devices.of(mesh),
        **settings,
    )
    _check_stop(plan)
    _check_sizes(plan)
    check_precision(plan.examples)
    batch = plan.examples.shapes(plan.rows)
    params, state = off_mesh((params, state), any_mesh=mesh is not None)
    start = starting_weights(plan.model, batch[0], seed=plan.seed, params=params, state=state)
    check_frozen(plan.frozen, *start)
    train_state = first_state(
        plan.optimizers[0], *start, seed=plan.seed, average=plan.average, frozen=plan.frozen
    )
    weights = train_state.params, train_state.state
    forward = training_pass(
        plan.model, train_state, batch, augment=plan.augment, frozen=plan.frozen
    )
    examples = checked_targets(plan.examples, plan.measures, forward.outputs, plan.rows)
    forward.check_measures(plan.measures)
    forward.check_training()
    if any("of a single value" in scope for scope in forward.scopes):
        raise ValueError(
            "BatchNorm gets a single value a channel in each batch, and turns it into 0; raise "
            "batch_size, or use LayerNorm"
        )
    validation = plan.validation and checked_for_inference(
        plan.validation, plan.model, weights, plan.measures, plan.batch_size
    )
    length = inner_steps(jax.default_backend(), forward.program)
    plan = dataclasses.replace(
        plan, examples=examples, validation=validation, start=start, inner_steps=length
    )
    return plan, Standing(
        train_state=train_state,
        best=None if plan.stop is None else weights,
        open_values=np.zeros((0, len(plan.measures))),
    )


def _loss_and_metrics(
    loss: Measure, metrics: Mapping[str, Measure] | None, is_ladder: bool
) -> Measures:
    measures = named_measures(metrics)
    taken = ["epoch", "step", "loss", *(["stage"] if is_ladder else [])]
    for name, _ in measures:
        if name in taken or name.startswith("validation_"):
            raise ValueError(f"a metric cannot be named {name!r}, which history uses; rename it")
    return named_measures({"loss": loss}) + measures


def _check_stop(plan: Plan) -> None:
    stop = plan.stop
    if not plan.optimizers:
        raise ValueError("the ladder is empty; list at least one optimizer")
    for optimizer in plan.optimizers:
        check_optimizer(optimizer)
    if stop is None:
        if plan.is_ladder:
            raise ValueError(
                "a list of optimizers is a ladder, which needs a rule for moving on, such as "
                "stop=pn.Stop(patience=3); to apply them all in each step, use optax.chain"
            )
    elif not isinstance(stop, Stop):
        raise TypeError(f"stop must be a rule such as pn.Stop(patience=3), got {stop!r}")
    elif plan.validation is None:
        raise ValueError("stop watches the validation scores; pass validation=(inputs, targets)")
    elif stop.metric not in dict(plan.measures):
        raise ValueError(
            f"stop watches {stop.metric!r}, but the scores are {list(dict(plan.measures))}; "
            "name one of those, or add it to metrics"
        )
    if plan.epochs is None and (stop is None or (stop.patience is None and stop.target is None)):
        raise TypeError(
            "epochs must be a whole number, unless stop has a patience or a target to end the run"
        )


def _check_sizes(plan: Plan) -> None:
    check_seed(plan.seed)
    check_count("batch_size", plan.batch_size)
    for name in ("epochs", "steps_per_dispatch"):
        if getattr(plan, name) is not None:
            check_count(name, getattr(plan, name))
    if plan.drop_remainder and plan.examples.count < plan.batch_size:
        raise ValueError(
            f"drop_remainder would drop all {plan.examples.count} examples at batch_size "
            f"{plan.batch_size}; lower batch_size"
        )
    if plan.batch_size % (devices := plan.devices.count):
        raise ValueError(
            f"batch_size {plan.batch_size} does not divide among the mesh's {devices} devices; "
            f"use a multiple, such as {-(-plan.batch_size // devices) * devices}, or another mesh"
        )
    # A longer source of such shapes is more likely of sequences or pictures with a target a place.
    if isinstance(plan.examples, Source) and (
        isinstance(plan.examples.items, list) or plan.examples.count <= plan.batch_size
    ):
        shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(plan.examples.first)]
        if len(shapes[0]) > 1 and {shape[:1] for shape in shapes} == {(plan.batch_size,)} != {(1,)}:
            raise ValueError(
                f"data's items look like batches of {plan.batch_size}, but fit makes "
                "the batches itself; pass (inputs, targets), joined with np.concatenate, or with "
                "np.stack if each item is one example"
            )
    told = plan.devices.gathered(plan.examples.count, plan.batch_size, plan.epochs or 0, plan.seed)
    if (told != told[0]).any():
        raise ValueError(
            "every process must pass the same data, batch_size, epochs and seed, and fit gives "
            f"each its share; they passed these counts of examples and values: {told.tolist()}"
        )
