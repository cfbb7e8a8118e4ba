"""`fit`'s own arguments, checked, as a task for the loop."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from purenet.core import (
    Keyring,
    Source,
    as_data,
    as_examples,
    as_paths,
    check_frozen,
    tree_sha256,
    weights_sha256,
)
from purenet.layers.extend import as_layer
from purenet.runs import Identity, as_json, data_digest
from purenet.train import _compile
from purenet.train._average import Average
from purenet.train._device_loop import Step
from purenet.train._devices import examples_off_mesh, off_mesh
from purenet.train._identity import Programs
from purenet.train._inference import Scorer, checked_for_inference
from purenet.train._loop import Loop
from purenet.train._measures import Measures, check_names, checked_targets, named_measures
from purenet.train._plan import Options, Plan, check_repeats
from purenet.train._result import Result
from purenet.train._step import (
    TrainState,
    first_state,
    like,
    starting_weights,
    training_pass,
    unchecked_step,
)
from purenet.train._task import Task
from purenet.train._update import check_optimizer, first_opt_state, stages


class FitTask(Task):
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Checks all of `fit`'s arguments, and makes the starting weights."""
        options, optimizer = Options.among(arguments), arguments["optimizer"]
        self.model, self.optimizers = as_layer(arguments["model"]), stages(optimizer)
        self.ladder = len(self.optimizers) if self.optimizers is optimizer else 0
        self.augment, self.frozen = arguments["augment"], as_paths(arguments["frozen"])
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"augment must be a function f(key, inputs), got {self.augment!r}")
        metrics = named_measures(arguments["metrics"])
        check_names("a metric", dict(metrics), ["loss", *["stage"] * bool(self.ladder)])
        self.measures: Measures = named_measures({"loss": arguments["loss"]}) + metrics
        self.losses, held_out = ("loss",), arguments["validation"]
        self._check_stop(options, held_out)
        self.held_out = None if held_out is None else as_examples("validation", held_out)
        check_repeats(self.held_out, options)
        self.plan = Plan.of(options, as_data(arguments["data"], pairs=True))
        _check_not_batches(self.plan)
        self._average = arguments["average"]
        self._make_start(*(arguments[name] for name in ("params", "state", "opt_state")))
        self._check_programs()

    def step_at(self, stage: int) -> Step:
        return dataclasses.replace(self.step, function=self._function(stage))

    def weights(self, state: TrainState) -> dict[str, Any]:
        return dict(zip(("params", "state"), state.weights, strict=True))

    def validation(self, state: TrainState, between: Callable[[], None]) -> dict[str, float]:
        return self._scorer.means(state.weights, self.held_out, between) if self.held_out else {}

    def restarted(self, state: TrainState, weights: dict[str, Any], step: int, stage: int) -> Any:
        return dataclasses.replace(
            super().restarted(state, weights, step, stage),
            opt_state=first_opt_state(self.optimizers[stage], weights["params"], self.frozen),
            average=state.average and Average.starting(**weights, rate=state.average.rate),
        )

    def identity(self, settings: dict[str, Any], environment: dict[str, Any]) -> Identity:
        own = {
            "frozen": sorted(self.frozen),
            "average": None if self._average is None else float(self._average),
            "starting_weights": weights_sha256(*self.given) if self._is_given else None,
            "opt_state": tree_sha256(self.start.opt_state) if self._has_opt_state else None,
        }
        data = {
            name: examples
            and data_digest(
                examples, dict(zip(("inputs", "targets"), examples.shapes(1), strict=True))
            )
            for name, examples in (("data", self.plan.examples), ("validation", self.held_out))
        }
        programs = Programs()
        programs.add_model(
            self.plan, self.model, self.given, self.augment, self.frozen, self.measures
        )
        for stage, optimizer in enumerate(self.optimizers, 1):
            name = f"optimizer {stage}" if self.ladder else "optimizer"
            programs.add_optimizer(name, optimizer, self.given[0])
        return programs.identity(settings | as_json(own), data, environment)

    def shown(self, state: TrainState) -> dict[str, Any]:
        return {"train_state": state}

    def beside(self, state: TrainState) -> Any:
        return state.opt_state

    def result(self, loop: Loop, weights: dict[str, Any], fields: dict[str, Any]) -> Result:
        state = loop.state
        is_of_best = state.beside_best is not None and weights is state.best
        opt_state = state.beside_best if is_of_best else state.train_state.opt_state
        return Result(**weights, opt_state=opt_state, **fields)

    def _function(self, stage: int) -> Callable[..., Any]:
        parts = self.model, self.measures, self.optimizers[stage]
        return functools.partial(unchecked_step, *parts, augment=self.augment, frozen=self.frozen)

    def _check_stop(self, options: Options, validation: Any) -> None:
        if not self.optimizers:
            raise ValueError("the ladder is empty; list at least one optimizer")
        for optimizer in self.optimizers:
            check_optimizer(optimizer)
        if (stop := options.stop) is None:
            if self.ladder:
                raise ValueError(
                    "a list of optimizers is a ladder, which needs a rule for moving on, such as "
                    "stop=pn.Stop(patience=3); to apply them all in each step, use optax.chain"
                )
        elif validation is None:
            raise ValueError(
                "stop watches the validation scores; pass validation=(inputs, targets)"
            )
        elif stop.metric not in dict(self.measures):
            raise ValueError(
                f"stop watches {stop.metric!r}, but the scores are {list(dict(self.measures))}; "
                "name one of those, or add it to metrics"
            )

    def _make_start(self, params: Any, state: Any, opt_state: Any) -> None:
        plan, seed = self.plan, self.plan.options.seed
        if opt_state is not None and params is None:
            raise ValueError("opt_state is given but params is not; pass those that go with it")
        self._is_given = params is not None or state is not None
        self._has_opt_state = opt_state is not None
        any_mesh = plan.options.mesh is not None
        params, state, opt_state = off_mesh((params, state, opt_state), any_mesh=any_mesh)
        inputs = plan.examples.shapes(plan.rows)[0]
        self.given = starting_weights(self.model, inputs, seed=seed, params=params, state=state)
        """The first params and state, in the types that they came in."""
        check_frozen(self.frozen, *self.given)
        self.start = first_state(
            self.optimizers[0], *self.given, seed=seed, average=self._average, frozen=self.frozen
        )
        if opt_state is not None:
            opt_state = like("opt_state", opt_state, self.start.opt_state, "the optimizer")
            opt_state = jax.tree.map(
                lambda a, own: a.astype(own.dtype), opt_state, self.start.opt_state
            )
            self.start = dataclasses.replace(self.start, opt_state=opt_state)

    def _check_programs(self) -> None:
        plan, keys, size = self.plan, Keyring(self.start.key), self.plan.order.batch_size
        batch = plan.examples.shapes(plan.rows)
        forward = training_pass(
            self.model, self.start, batch, augment=self.augment, frozen=self.frozen, keys=keys
        )
        examples = checked_targets(plan.examples, self.measures, forward.outputs, plan.rows)
        forward.check_measures(self.measures)
        forward.check_training()
        if any("of a single value" in scope for scope in forward.scopes):
            raise ValueError(
                "BatchNorm gets a single value a channel in each batch, and turns it into 0; raise "
                "batch_size, or use LayerNorm"
            )
        if self.held_out is not None:
            weights, held_out = (
                (self.start.params, self.start.state),
                examples_off_mesh(self.held_out),
            )
            self.held_out = checked_for_inference(
                held_out, self.model, weights, self.measures, size
            )
        self.plan = dataclasses.replace(plan, examples=examples)
        length, names = _compile.inner_steps(forward.program), tuple(dict(self.measures))
        self.step = Step(self._function(0), names, length, tuple(sorted(keys.missed)), plan.devices)
        how: Any = {"batch_size": size, "deterministic": plan.options.deterministic}
        self._scorer = Scorer(self.model, self.measures, plan.devices, **how)


def _check_not_batches(plan: Plan) -> None:
    examples, size = plan.examples, plan.order.batch_size
    # A longer source of such shapes is more likely of sequences or pictures with a target a place.
    if isinstance(examples, Source) and (
        isinstance(examples.items, list) or examples.count <= size
    ):
        shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(examples.first)]
        if len(shapes[0]) > 1 and {shape[:1] for shape in shapes} == {(size,)} != {(1,)}:
            raise ValueError(
                f"data's items look like batches of {size}, but fit makes the batches itself; pass "
                "(inputs, targets), joined with np.concatenate, or with np.stack if each item is "
                "one example"
            )
