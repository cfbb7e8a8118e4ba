"""`fit`'s own arguments, checked, as a task for the loop."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet.core import (
    Keyring,
    Source,
    as_data,
    as_examples,
    as_paths,
    check_count,
    in_column_order,
    is_split,
    key_from_seed,
    leaf_name,
    tree_sha256,
    weights_sha256,
)
from purenet.core.jaxprs import SingleValueStatistics, notes_in
from purenet.data.extend import augmented, for_loss
from purenet.layers.extend import as_layer
from purenet.runs import Folder, Identity, as_json, data_digest
from purenet.text import printable
from purenet.train import _compile
from purenet.train._average import Average
from purenet.train._checkpoints import params_as_stored
from purenet.train._continuing import check_continuable, continued, for_result, like_own
from purenet.train._contracts import Forward
from purenet.train._device_loop import Step
from purenet.train._devices import examples_off_mesh, off_mesh
from purenet.train._frozen import frozen_paths, only, with_frozen, without_frozen
from purenet.train._identity import Programs
from purenet.train._inference import Scorer
from purenet.train._loop import Loop
from purenet.train._measures import (
    Measures,
    check_names,
    check_trainable,
    named_measures,
    parts_of,
    score_names,
    weight_names,
)
from purenet.train._plan import Options, Plan, check_repeats
from purenet.train._result import Result
from purenet.train._step import (
    TrainState,
    first_state,
    starting_weights,
    training_pass,
    unchecked_step,
)
from purenet.train._survey import Survey
from purenet.train._targets import checked_training_targets
from purenet.train._task import Task
from purenet.train._totals import made_up_score, record_means
from purenet.train._update import check_optimizer, first_opt_state, stages


class _Default(int):
    """Tells a default from the same number in a call."""


DEFAULT_SEED = _Default(0)


class FitTask(Task):
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Checks all of `fit`'s arguments, and makes the starting weights."""
        if arguments["seed"] is DEFAULT_SEED:
            if arguments["opt_state"] is not None:
                raise ValueError(
                    "opt_state is given but seed is not, so this fit would repeat the order and "
                    "the masks of a first one with seed 0; pass another seed, such as seed=1. To "
                    "resume a run that began without a seed, pass seed=0"
                )
            arguments = {**arguments, "seed": 0}
        options, optimizer = Options.among(arguments), arguments["optimizer"]
        self.model, self.optimizers = as_layer(arguments["model"]), stages(optimizer)
        self.ladder = len(self.optimizers) if self.optimizers is optimizer else 0
        self.augment, trainable = arguments["augment"], arguments["trainable"]
        self._patterns = {"frozen": sorted(as_paths(arguments["frozen"]))}
        self._patterns |= {} if trainable is None else {"trainable": sorted(as_paths(trainable))}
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
        self.held_out = self.held_out and in_column_order(self.plan.examples, self.held_out)
        self.augment = for_loss(self.augment, self.measures[0][1])
        self._average = arguments["average"]
        self._micro_batch_size = _micro_batch_size(arguments["micro_batch_size"], self.plan)
        params = params_as_stored(self.plan, arguments["params"])
        self._make_start(params, arguments["state"], arguments["opt_state"])
        self._check_programs()
        self._check_scores()
        if self.frozen:
            fields = ("params", "state")
            self.freeze({name: only(self.frozen, getattr(self.start, name)) for name in fields})
            self.start = without_frozen(self.start, self.frozen_weights)

    def forget_start(self) -> None:
        del self.start, self.given, self._opt_state

    def step_at(self, stage: int) -> Step:
        return dataclasses.replace(self.step, function=self._function(stage))

    def weights(self, state: TrainState) -> dict[str, Any]:
        return dict(zip(("params", "state"), state.weights, strict=True))

    def means(self, values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
        steps = dict(zip(self.step.names, values.T, strict=True))
        return record_means(self._trained.means, steps, super().means(values, sizes))

    def validation(self, state: TrainState, between: Callable[[], None]) -> dict[str, Any]:
        if self.held_out is None:
            return {}
        weights = with_frozen(state, self.frozen_on_devices).weights
        scores = self._scorer.scores(weights, self.held_out, between)
        self._check_watched(scores)
        return scores

    def restarted(self, state: TrainState, weights: dict[str, Any], step: int, stage: int) -> Any:
        params = self.whole(weights)["params"]
        return dataclasses.replace(
            super().restarted(state, weights, step, stage),
            opt_state=first_opt_state(self.optimizers[stage], params, self.frozen),
            average=state.average and Average.starting(**weights, rate=state.average.rate),
        )

    def given_sha256(self) -> dict[str, Any]:
        return {
            "starting_weights": weights_sha256(*self.given) if self._is_given else None,
            "opt_state": None if self._opt_state is None else tree_sha256(self._opt_state),
        }

    def stored_values(self, step_values: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"step_losses": step_values["loss"]}

    def identity(self, settings: dict[str, Any], environment: dict[str, Any]) -> Identity:
        own: dict[str, Any] = {
            **self._patterns,
            "average": None if self._average is None else float(self._average),
        }
        parts = sorted(parts_of(self._trained.means).keys() - dict(self.measures).keys())
        rare = {"micro_batch_size": self._micro_batch_size, "parts": parts}
        own |= {name: value for name, value in rare.items() if value}
        data = {
            name: examples
            and data_digest(
                examples, dict(zip(("inputs", "targets"), examples.shapes(1), strict=True))
            )
            for name, examples in (("data", self.plan.examples), ("validation", self.held_out))
        }
        programs = Programs()
        programs.add_model(
            self.plan,
            self.model,
            self.given,
            self.augment,
            self.frozen,
            self.measures,
            is_given=self._is_given,
        )
        for name, tally in self._trained.tallies.items():
            programs.add_score(name, tally)
        for stage, optimizer in enumerate(self.optimizers, 1):
            name = f"optimizer {stage}" if self.ladder else "optimizer"
            programs.add_optimizer(name, optimizer, self.given[0], self.frozen)
        return programs.identity(settings | as_json(own), data, environment)

    def shown(self, state: TrainState) -> dict[str, Any]:
        return {"train_state": with_frozen(state, self.frozen_weights)}

    def beside(self, state: TrainState) -> Any:
        return state.opt_state

    def result(self, loop: Loop, weights: dict[str, Any], fields: dict[str, Any]) -> Result:
        state = loop.state
        is_of_best = state.beside_best is not None and weights is state.best
        opt_state = state.beside_best if is_of_best else state.train_state.opt_state
        return Result(**self.whole(weights), opt_state=for_result(opt_state), **fields)

    def _function(self, stage: int) -> Callable[..., Any]:
        parts = self.model, self.measures, self.optimizers[stage]
        return functools.partial(
            unchecked_step,
            *parts,
            augment=self.augment,
            frozen=self.frozen,
            micro_batch_size=self._micro_batch_size,
            mesh=self.plan.devices.mesh,
        )

    def _check_stop(self, options: Options, validation: Any) -> None:
        if not self.optimizers:
            raise ValueError("the ladder is empty; list at least one optimizer")
        for optimizer in self.optimizers:
            check_optimizer(optimizer)
        if options.stop is None:
            if self.ladder:
                raise ValueError(
                    "a list of optimizers is a ladder, which needs a rule for moving on, such as "
                    "stop=pn.Stop(patience=3); to apply them all in each step, use optax.chain"
                )
        elif validation is None:
            raise ValueError(
                "stop watches the validation scores; pass validation=(inputs, targets)"
            )

    def _make_start(self, params: Any, state: Any, opt_state: Any) -> None:
        plan, seed = self.plan, self.plan.options.seed
        if opt_state is not None and params is None:
            raise ValueError("opt_state is given but params is not; pass those that go with it")
        self._is_given = params is not None or state is not None
        if not (devices := plan.devices).splits:
            any_mesh = devices.mesh is not None
            params, state, opt_state = off_mesh((params, state, opt_state), any_mesh=any_mesh)
        inputs = jax.eval_shape(  # A crop changes their size.
            lambda x: augmented(self.augment, key_from_seed(0), (x, None))[0],
            plan.examples.shapes(plan.rows)[0],
        )
        # A run that has begun goes on as it began, whichever release accepted its start.
        is_new = not _has_checkpoint(plan)
        survey = Survey(self.model, is_drawn=is_new and params is None)
        self.given = starting_weights(
            survey.init, inputs, devices, seed=seed, params=params, state=state
        )
        """The first params and state, in the types that they came in."""
        trainable = self._patterns.get("trainable")
        self.frozen = frozen_paths(self._patterns["frozen"], trainable, *self.given)
        if is_new:
            survey.check(self.optimizers, self.given[0], self.frozen)
        self.start = first_state(
            self.optimizers[0], *self.given, seed=seed, average=self._average, frozen=self.frozen
        )
        self._opt_state = None
        if opt_state is not None:
            self._opt_state = like_own(self.optimizers[0], self.start, opt_state, devices)
            if is_new:
                check_continuable(self.optimizers[0], self.start, self._opt_state)
            self.start = continued(self.start, self._opt_state)
        if devices.splits:
            self.start = devices.placed(self.start)
            _warn_of_whole_weights(self.start.params, devices.count)

    def _check_programs(self) -> None:
        plan, keys, micro = self.plan, Keyring(self.start.key), self._micro_batch_size

        def pass_of(rows: int) -> Forward:
            how: Any = {"augment": self.augment, "frozen": self.frozen, "keys": keys}
            return training_pass(self.model, self.start, plan.examples.shapes(rows), **how)

        forward, size = pass_of(plan.rows), micro or plan.order.batch_size
        examples, self._trained = checked_training_targets(
            plan.examples, self.measures, forward, self.augment, plan.steps
        )
        self._validated = self._trained
        forward.check_training()
        smallest = pass_of(1) if micro and 1 in (micro, plan.rows % micro) else forward
        if SingleValueStatistics() in notes_in(smallest.program):
            way = "choose a micro_batch_size that leaves no example alone" if micro else None
            raise ValueError(
                "BatchNorm gets a single value a channel in each batch, and turns it into 0; "
                f"{way or 'raise batch_size'}, or use LayerNorm"
            )
        if self.held_out is not None:
            weights = self.start.params, self.start.state
            how: Any = {"batch_size": size, "seed": plan.options.seed}
            how["deterministic"] = plan.options.deterministic
            self._scorer = Scorer(self.model, self.measures, plan.devices, **how)
            self.held_out, self._validated = self._scorer.checked(
                weights, examples_off_mesh(self.held_out)
            )
        self.plan = dataclasses.replace(plan, examples=examples)
        length, means = _compile.inner_steps(forward.program), self._trained.means
        names = *score_names(means), *weight_names(means).values()
        self.step = Step(self._function(0), names, length, tuple(sorted(keys.missed)), plan.devices)

    def _check_scores(self) -> None:
        taken = [*weight_names(self._trained.means).values(), *["stage"] * bool(self.ladder)]
        for means, _ in (self._trained, self._validated):
            check_names("a metric or a part", score_names(means), taken)
        means, tallies = self._validated
        check_trainable(tallies)
        if tallies and self.held_out is None:
            warnings.warn(
                f"{printable(', '.join(tallies))} will not be in the history: a metric of the "
                "whole set scores only the validation data; pass validation=",
                stacklevel=4,
            )
        made_up = {name: made_up_score(tally) for name, tally in tallies.items()}
        self._check_watched(dict.fromkeys(score_names(means)) | made_up)

    def _check_watched(self, scores: Mapping[str, Any]) -> None:
        if (stop := self.plan.options.stop) is None:
            return
        if stop.metric not in scores:
            raise ValueError(
                f"stop watches {stop.metric!r}, but the scores are {list(scores)}; name one of "
                "those, or add it to metrics"
            )
        if shape := np.shape(scores[stop.metric]):
            raise ValueError(
                f"stop watches {stop.metric!r}, which has shape {shape}; name a score that is one "
                "number"
            )


def _has_checkpoint(plan: Plan) -> bool:
    """Whether the call resumes a run from one."""
    if not plan.options.resume:
        return False
    folder = Folder(Path(plan.options.run_dir or "").expanduser())
    return bool(plan.devices.from_leader(lambda: b"yes" if folder.checkpoints() else None))


def _micro_batch_size(size: int | None, plan: Plan) -> int | None:
    """None where it splits no batch."""
    if size is None:
        return None
    check_count("micro_batch_size", size)
    if size < plan.rows and size % (count := plan.devices.count):
        raise ValueError(
            f"micro_batch_size {size} does not divide among the mesh's {count} devices; use a "
            f"multiple, such as {-(-size // count) * count}"
        )
    return int(size) if size < plan.rows else None


def _warn_of_whole_weights(params: Any, count: int) -> None:
    sizes = {leaf_name(path): a.nbytes for path, a in jax.tree.leaves_with_path(params)}
    split = {leaf_name(path) for path, a in jax.tree.leaves_with_path(params) if is_split(a)}
    whole = {name: size for name, size in sizes.items() if name not in split}
    if count > 1 and sum(whole.values()) > max(sum(sizes.values()) / 2, 2**20):
        warnings.warn(
            f"most weights stay whole on each device, such as {max(whole, key=sizes.__getitem__)!r}"
            f", since none of their axes divides by {count}; use another number of devices",
            stacklevel=5,
        )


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
