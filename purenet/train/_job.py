"""A `Job` is all that the loop knows of what it trains. A `RunState` says how far it has come."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Keyring, is_split, leaf_name
from purenet.runs import Entry
from purenet.train._device_loop import Constants, Rows, State, Step
from purenet.train._identity import Identity
from purenet.train._plan import Plan
from purenet.train._result import BaseResult, Stop

FIRST_STEPS = 8
"""How many steps a resume runs again after an upgrade."""

Weights = dict[str, Any]
"""The part of a state that becomes the result: `params` and `state`, or the `carry`."""


class Stage(NamedTuple):
    """One optimizer of a ladder."""

    step: Step
    restart: Callable[[State, Weights, Constants, int], State]
    """`f(state, weights, constants, steps)` is the state with which this stage begins."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """`fit_job` makes one of a model and its optimizers, and `train_loop` of the user's step."""

    plan: Plan
    step: Step
    forward: Callable[[State, Constants, Rows, Keyring], object]
    """The part of the step that reads the batch. The loop runs it only to explain a NaN."""
    start: State
    """The state before the first step."""
    constants: Constants
    validate: Callable[[Weights, Constants, Callable[[], None]], Mapping[str, Any]]
    """`f(weights, constants, between)` gives the scores. It calls `between` where it can stop."""
    identity: Callable[[], Identity] | None
    """What a resume holds against the stored run. The loop drops it with `start`, once it runs."""
    weights: Callable[[State], Weights]
    summarize: Callable[[np.ndarray, np.ndarray], dict[str, float]]
    """`f(values, batch sizes)` gives the scores of some steps. values: (steps, names)."""
    show: Callable[[State, Constants], dict[str, Any]]
    """The field of `EpochEnd` that holds the state."""
    ladder: tuple[Stage, ...] = ()
    hidden: tuple[str, ...] = ()
    """The step's values that serve only `summarize`."""
    scores_of_data: tuple[str, ...] = ()
    """The scores that come from the validation data. The others are of the user's `validate`."""

    def step_at(self, stage: int) -> Step:
        return self.ladder[stage].step if self.ladder else self.step

    @functools.cached_property
    def device_constants(self) -> Constants:
        return self.plan.devices.device_put(self.constants)


class LoopEnd(NamedTuple):
    """How a job has ended."""

    weights: Weights
    constants: Constants
    opt_state: Any
    """The optimizer's state that goes with the weights."""
    result: BaseResult


@dataclasses.dataclass(kw_only=True)
class Counters:
    """The part of a `RunState` that JSON holds. Its epochs are the numbers of records."""

    open_seconds: float = 0.0
    """The time spent on the open steps, which are those since the last record."""
    compile_seconds: float = 0.0
    stage: int = 0
    turns: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    best_score: float | None = None
    mark: float | None = None
    """The score at the last improvement by more than `min_improvement`."""
    patience_from: int = 0
    reason: str | None = None
    """Why the stop rule has ended the run, if it has."""
    early_record: dict[str, Any] | None = None
    """The last record of a run that ended between two regular ones. Its steps stay open, so a run
    that is extended drops this record, and goes on as if it had always been longer."""
    first_values: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """By name, the values of the `FIRST_STEPS`, once the first record has closed those steps."""


@dataclasses.dataclass(kw_only=True)
class RunState:
    """All that a checkpoint holds. While the loop runs, nothing else holds the train state."""

    train_state: State
    best: Weights | None
    """With a stop rule: the best record's weights, and the starting ones until there is one."""
    open_pieces: list[np.ndarray]
    """The `open_values` as they came. To join them at each dispatch would take quadratic time."""
    open_steps: int = 0
    best_opt_state: Any = None
    """The optimizer's state that goes with those weights."""
    entries: list[Entry] = dataclasses.field(default_factory=list)
    counters: Counters = dataclasses.field(default_factory=Counters)
    non_finite_at_start: Mapping[Any, jax.Array]
    """By path, the first weights that hold NaN or infinity, as a mask of -inf does."""

    @classmethod
    def starting(cls, job: Job) -> Self:
        weights = job.weights(job.start)
        return cls(
            train_state=job.start,
            best=weights if job.plan.options.stop else None,
            open_pieces=[np.zeros((0, len(job.step.names)))],
            non_finite_at_start=_non_finite(weights),
        )

    @property
    def open_values(self) -> np.ndarray:
        """(steps, names) since the last record."""
        if len(self.open_pieces) > 1:
            self.open_pieces = [np.concatenate(self.open_pieces)]
        return self.open_pieces[0]

    def add(self, values: np.ndarray) -> None:
        self.open_pieces.append(values)
        self.open_steps += len(values)

    def clear(self) -> None:
        self.open_pieces, self.open_steps = [self.open_pieces[0][:0]], 0

    @property
    def steps_before(self) -> int:
        """The step of the last record."""
        return self.entries[-1].record["step"] if self.entries else 0

    @property
    def steps(self) -> int:
        return self.steps_before + self.open_steps

    def goes_on(self, steps: int | None) -> bool:
        has_ended = self.counters.reason or self.counters.early_record
        return not has_ended and (steps is None or self.steps_before < steps)

    def judge(self, stop: Stop, score: float, weights: Weights) -> str | None:
        """Keeps the best weights, and says whether the last record is a "target" or a "plateau"."""
        counters, number = self.counters, len(self.entries)
        if stop.beats(score, counters.best_score):
            self.best, self.best_opt_state = weights, self.train_state.opt_state
            counters.best_epoch, counters.best_score = number, score
        if stop.beats(score, counters.mark, stop.min_improvement):
            counters.mark, counters.patience_from = score, number
        if number < stop.min_epochs:
            return None
        if stop.is_reached(counters.best_score):
            return "target"
        waited = stop.patience is not None and number - counters.patience_from >= stop.patience
        return "plateau" if waited else None

    def turn(self, train_state: State, reason: str) -> None:
        """Goes back to the last record, and on with the next stage."""
        counters, number = self.counters, len(self.entries)
        self.train_state = train_state
        self.clear()
        counters.stage, counters.patience_from = counters.stage + 1, number
        counters.turns.append({"stage": counters.stage, "epoch": number + 1, "reason": reason})

    def blown_up(self, weights: Weights) -> str | None:
        """A clause on the first weight that has become NaN or infinite, if one has."""
        for path, leaf in _non_finite(weights).items():
            xp = jnp if is_split(leaf) else np  # NumPy would gather a split array.
            now, first = xp.asarray(leaf), xp.asarray(self.non_finite_at_start.get(path, 0))
            kept = (now == first) | (xp.isnan(now) & xp.isnan(first))
            if (~xp.isfinite(now) & ~kept).any():
                return f"{leaf_name(path[1:] or path)!r} holds infinity or NaN"
        return None


def _non_finite(weights: Weights) -> dict[Any, jax.Array]:
    """By path, the leaves that hold NaN or infinity. No weight leaves its device for this."""
    leaves = dict(jax.tree.leaves_with_path(weights))
    floats = {path: a for path, a in leaves.items() if jnp.issubdtype(a.dtype, jnp.inexact)}
    if jax.default_backend() == "cpu" and not any(map(is_split, floats.values())):
        # NumPy reads these arrays where they lie, and needs no compiling.
        finite = [np.isfinite(leaf).all() for leaf in floats.values()]
    else:
        finite = jax.device_get(_are_finite(list(floats.values())))
    return {path: floats[path] for path, ok in zip(floats, finite, strict=True) if not ok}


@jax.jit
def _are_finite(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(leaf).all() for leaf in leaves]
