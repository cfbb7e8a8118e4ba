"""A `Job` is all that the loop knows of what it trains. A `RunState` says how far it has come."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Keyring, is_split, leaf_name, tree_sha256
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


@dataclasses.dataclass(kw_only=True)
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

    def scores(
        self, weights: Weights, between: Callable[[], None] = lambda: None
    ) -> Mapping[str, Any]:
        return self.validate(weights, self.device_constants, between)

    @functools.cached_property
    def device_constants(self) -> Constants:
        return self.plan.devices.device_put(self.constants)

    @functools.cached_property
    def constants_sha256(self) -> str:
        return tree_sha256(self.constants) if self.constants else ""


class LoopEnd(NamedTuple):
    """How a job has ended."""

    weights: Weights
    constants: Constants
    opt_state: Any
    """The optimizer's state that goes with the weights."""
    result: BaseResult


@dataclasses.dataclass
class Counters:
    """The part of a `RunState` that JSON holds. Its epochs are the numbers of records."""

    open_seconds: float = 0.0
    """The time spent on the open steps."""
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
    first_values: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """By name, the values of the `FIRST_STEPS`, once the first record has closed those steps."""


class RunState(Counters):
    """All that a checkpoint holds. While the loop runs, nothing else holds the train state.

    Steps are open until a regular record closes them. A run that ends between two such records has
    an early one, which leaves them open. If it is extended, it drops that record, and goes on as if
    it had always been longer.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.train_state = job.start
        self.steps = 0
        self.entries: list[Entry] = []
        # To join the open steps' values at each dispatch would take quadratic time.
        self.open_pieces: list[np.ndarray] = []
        # The best record's weights, which are the starting ones until there is such a record.
        self.best: Any = self.weights if job.plan.options.stop else None
        self.best_opt_state: Any = None
        # A weight may hold NaN or infinity on purpose, as a mask of -inf does.
        self._non_finite_at_start = _non_finite(self.weights)

    @property
    def weights(self) -> Weights:
        return self.job.weights(self.train_state)

    @property
    def open_values(self) -> np.ndarray:
        """The values of the open steps, as (steps, names)."""
        return np.concatenate([np.zeros((0, len(self.job.step.names))), *self.open_pieces])

    @property
    def steps_before(self) -> int:
        """The step of the last record."""
        return self.entries[-1].record["step"] if self.entries else 0

    @property
    def ended_early(self) -> bool:
        """Whether the last record is an early one."""
        return self.steps == self.steps_before and bool(self.open_pieces)

    def goes_on(self, steps: int | None) -> bool:
        return not self.reason and (steps is None or self.steps_before < steps)

    def add_record(self, record: dict[str, Any]) -> None:
        """Adds a record of the open steps to the history."""
        job = self.job
        digest = None
        if job.plan.options.run_dir is not None:
            digest = tree_sha256(self.weights)
            if job.constants:
                digest += f"-{job.constants_sha256}"
        losses = dict(zip(job.step.losses, self.open_values.T, strict=False))
        self.entries.append(Entry(record, self.open_seconds, losses, digest))

    def close_steps(self) -> None:
        """Follows a regular record."""
        if len(self.entries) == 1:
            first = self.open_values[:FIRST_STEPS].T.tolist()
            self.first_values = dict(zip(self.job.step.names, first, strict=True))
        self.open_pieces, self.open_seconds = [], 0.0

    def judge(self, stop: Stop) -> str | None:
        """Keeps the best weights, and says whether the last record is a "target" or a "plateau"."""
        number = len(self.entries)
        score = self.entries[-1].record[f"validation_{stop.metric}"]
        if stop.beats(score, self.best_score):
            self.best, self.best_opt_state = self.weights, self.train_state.opt_state
            self.best_epoch, self.best_score = number, score
        if stop.beats(score, self.mark, stop.min_improvement):
            self.mark, self.patience_from = score, number
        if number < stop.min_epochs:
            return None
        if stop.target is not None and not stop.beats(stop.target, self.best_score):
            return "target"
        if stop.patience and number - self.patience_from >= stop.patience:
            return "plateau"
        return None

    def turn(self, reason: str) -> None:
        """Goes back to the last record and the best weights, and on with the next stage."""
        job, number = self.job, len(self.entries)
        self.stage += 1
        self.patience_from = number
        self.steps, self.open_pieces = self.steps_before, []
        restart = job.ladder[self.stage].restart
        last = job.plan.devices.to_default_device(self.train_state)
        self.train_state = restart(last, self.best, job.constants, self.steps)
        self.turns.append({"stage": self.stage, "epoch": number + 1, "reason": reason})

    def blown_up(self, weights: Weights) -> str | None:
        """A clause on the first weight that has become NaN or infinite, if one has."""
        for path, leaf in _non_finite(weights).items():
            xp = jnp if is_split(leaf) else np  # NumPy would gather a split array.
            now, first = xp.asarray(leaf), xp.asarray(self._non_finite_at_start.get(path, 0))
            kept = (now == first) | (xp.isnan(now) & xp.isnan(first))
            if (~xp.isfinite(now) & ~kept).any():
                return f"{leaf_name(path[1:] or path)!r} holds infinity or NaN"
        return None


def _non_finite(weights: Weights) -> dict[Any, jax.Array]:
    """By path, the leaves that hold NaN or infinity. No weight leaves its device for this."""
    leaves = jax.tree.leaves_with_path(weights)
    floats = {path: a for path, a in leaves if jnp.issubdtype(a.dtype, jnp.inexact)}
    if jax.default_backend() == "cpu" and not any(map(is_split, floats.values())):
        # NumPy reads these arrays where they lie, and needs no compiling.
        finite = [np.isfinite(leaf).all() for leaf in floats.values()]
    else:
        finite = jax.device_get(_are_finite(list(floats.values())))
    return {path: floats[path] for path, ok in zip(floats, finite, strict=True) if not ok}


@jax.jit
def _are_finite(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(leaf).all() for leaf in leaves]
