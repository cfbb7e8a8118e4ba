"""After an upgrade: whether programs with other digests still give the run's stored values.

The first steps are run again with the real step, and the weights of a record are validated again.
A value may differ by rounding, which training can amplify without bound. So where one differs by
more than a few last bits, the same is computed from weights with as much noise as rounding adds,
and the value may differ by twice as much as those results do.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import is_float, wide
from purenet.runs import Doubt, another_run
from purenet.train._dispatch import Dispatcher, Feed
from purenet.train._job import FIRST_STEPS, Job, RunState
from purenet.train._plan import Plan

_SHORT_RECORD = 32
"""The most steps that are run again to get a metric's mean."""
_FLOAT32, _TENSOR_FLOAT32, _BFLOAT16 = 2**-17, 2**-10, 2**-8
"""The share by which another order of sums may change a pass through a network."""
_NOISES = [(phase, sign) for phase in (1.0, 2.3, 4.1) for sign in (1, -1)]
"""With both signs, a ReLU or an argmax that is about to switch does so in one of the two."""
_MOVE = "the distance that the weights have moved"

Values = Mapping[str, np.ndarray]
"""By name: (steps or 1, numbers)."""


@dataclasses.dataclass(frozen=True)
class Rerun:
    plan: Plan
    job: Job
    state: RunState
    """The checkpoint's."""
    doubt: Doubt
    folder: Path

    def check(self, feed: Feed) -> None:
        """Raises a `RunError` that names the programs which may be the cause."""
        self._check_first_steps(feed)
        self._check_validation()

    def _check_first_steps(self, feed: Feed) -> None:
        job, state = self.job, self.state
        # A ladder whose first optimizer diverged at once began again with a later one.
        stage = self._stage(0)
        start = job.start
        if stage:
            start = job.ladder[stage].restart(start, job.weights(start), job.constants, 0)
        by_step = {n: values for n, values in self._first_values().items() if self._causes(n)}
        steps = max(map(len, by_step.values()), default=0)
        stored: dict[str, Any] = dict(by_step)
        record = state.entries[0].record if state.entries and self._later_steps_count else {}
        # Purenet 0.1 and 0.2 kept only the mean of a metric.
        means = [n for n in job.step.names if n in record and n not in stored and self._causes(n)]
        if means and record["step"] <= _SHORT_RECORD:
            stored |= {name: record[name] for name in means}
            steps = max(steps, record["step"])
        if not steps:
            return
        first = job.weights(start)
        # No loss shows the last update, which in so short a run may be the only one.
        is_whole = steps == state.steps and stage == state.counters.stage
        if is_whole and self._later_steps_count and self._causes(_MOVE):
            stored[_MOVE] = _distance(first, job.weights(state.train_state))
        dispatcher = Dispatcher(self.plan, job.step_at(stage), start, job.device_constants, feed)

        def computed(start: Any) -> Values:
            pieces: list[np.ndarray] = []
            for newest, piece in dispatcher.dispatches(start, 0, steps):
                start, pieces = newest, [*pieces, piece]
            values, found = np.concatenate(pieces), {}
            if means and (last := record["step"]) <= steps:
                found = job.summarize(values[:last], self.plan.order.sizes(0, last))
            if _MOVE in stored:
                found[_MOVE] = _distance(first, job.weights(self.plan.devices.here(start)))
            columns = dict(zip(job.step.names, values.T, strict=True))
            found |= {name: columns[name][: len(own)] for name, own in by_step.items()}
            return {name: np.reshape(found[name], (-1, 1)) for name in stored}

        wanted = {name: np.reshape(values, (-1, 1)) for name, values in stored.items()}
        self._compare(wanted, computed, start, "in the run's first steps")

    def _stage(self, index: int) -> int:
        """That of a record, or of the open steps after the last."""
        entries, is_ladder = self.state.entries, bool(self.job.ladder)
        is_closed = is_ladder and index < len(entries)
        return entries[index].record["stage"] if is_closed else self.state.counters.stage

    def _first_values(self) -> dict[str, Any]:
        """By name, those of the first steps, as far as these had one optimizer."""
        state, names = self.state, self.job.step.names
        found = dict(zip(names, state.open_values.T, strict=True))
        if state.entries:
            each = [*(entry.losses for entry in state.entries[:FIRST_STEPS]), found]
            each = [own for n, own in enumerate(each) if self._stage(n) == self._stage(0)]
            losses = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
            found = state.counters.first_values | losses
        count = FIRST_STEPS if self._later_steps_count else 1
        return {name: values[:count] for name, values in found.items()}

    def _check_validation(self) -> None:
        """It shows what training does not: the model at inference, and scores of the whole set."""
        state, job, best = self.state, self.job, self.state.counters.best_epoch
        if state.best is not None and best:
            weights, record = state.best, state.entries[best - 1].record
        elif state.entries and not state.open_steps:
            weights, record = job.weights(state.train_state), state.entries[-1].record
        else:
            return
        names = (name for name in record if name.startswith("validation_"))
        scores = {name.removeprefix("validation_"): record[name] for name in names}
        watched = [name for name in scores if set(self._causes(name)) & {"model", "loss"}]
        watched += [name for name in scores if name not in job.step.losses and self._causes(name)]

        def computed(start: Any) -> Values:
            now = job.validate(self.plan.devices.here(start), job.device_constants, lambda: None)
            return {name: np.reshape(now[name], (1, -1)).astype(float) for name in watched}

        if watched:
            wanted = {name: np.reshape(scores[name], (1, -1)) for name in watched}
            self._compare(wanted, computed, weights, f"in the validation at step {record['step']}")

    def _compare(
        self, stored: Values, computed: Callable[[Any], Values], start: Any, where: str
    ) -> None:
        found, rounding = computed(start), self._rounding
        spread = {name: np.zeros((len(values), 1)) for name, values in found.items()}

        def misfits() -> list[tuple[str, float, float]]:
            pairs = []
            for name, was in stored.items():
                if (now := found[name]).shape != was.shape:
                    return [(name, was.flat[0], now.flat[0])]
                # A small cross-entropy is the logarithm of a number near 1, and as coarse as that.
                room = 2 * rounding * abs(was) + 2e-7 + 2 * np.maximum.accumulate(spread[name])
                is_off = ~(abs(now - was) <= room) & np.isfinite(was)
                pairs += [(name, *pair) for pair in zip(was[is_off], now[is_off], strict=True)]
            return pairs

        is_weights = isinstance(start, dict)
        weights = start if is_weights else {n: getattr(start, n) for n in self.job.weights(start)}
        for phase, sign in itertools.takewhile(lambda _: misfits(), _NOISES):
            noisy = _with_noise(weights, phase, sign, 4 * rounding)
            for name, values in computed(
                noisy if is_weights else dataclasses.replace(start, **noisy)
            ).items():
                gaps = np.nan_to_num(abs(values - found[name]), posinf=0).max(1, keepdims=True)
                spread[name] = np.maximum(spread[name], gaps)
        if left := misfits():
            name, was, now = min(left, key=lambda misfit: misfit[0] not in self.job.step.losses)
            cause = f"the {' or the '.join(self._causes(name))} changed"
            evidence = f"After the upgrade, {name} {where} is {now:.7g}, not {was:.7g}"
            raise another_run(self.folder, cause, evidence)

    def _causes(self, value: str) -> list[str]:
        """The programs in doubt that a value of this name would show."""
        of_metrics = [n for n in self.doubt.names if n.startswith(("metric ", "score of "))]
        if value in (*self.job.step.losses, _MOVE):
            return [name for name in self.doubt.names if name not in of_metrics]
        return [name for name in of_metrics if name in (f"metric {value}", f"score of {value}")]

    @property
    def _later_steps_count(self) -> bool:
        """Purenet 0.1, whose manifests have no version of it, rounded updates to narrow weights."""
        return "purenet" in self.doubt.environments[0] or not self.doubt.has_narrow_floats

    @property
    def _rounding(self) -> float:
        environments = self.doubt.environments
        devices = {environment.get("device", "cpu") for environment in environments}
        precisions = {environment.get("matmul_precision") for environment in environments}
        if self.doubt.has_narrow_floats:
            return _BFLOAT16
        if devices == {"cpu"}:
            return _FLOAT32
        is_coarse = "bfloat16" in precisions or any("TPU" in device for device in devices)
        return _BFLOAT16 if is_coarse else _TENSOR_FLOAT32


def _distance(first: Any, second: Any) -> float:
    return float(_squared_distance(first, second)) ** 0.5


@jax.jit
def _squared_distance(first: Any, second: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    moves = (b.astype(wide(b.dtype)) - a for a, b in pairs if is_float(a))
    return sum((jnp.nansum(move**2) for move in moves), jnp.zeros(()))


@functools.partial(jax.jit, static_argnums=3)
def _with_noise(weights: Any, phase: float, sign: int, share: float) -> Any:
    """A zero becomes a tiny number, since rounding can turn it into one that a ReLU lets pass."""

    def noisy(leaf: jax.Array) -> jax.Array:
        if not is_float(leaf):
            return leaf
        places = jnp.arange(1, leaf.size + 1, dtype=jnp.float32).reshape(leaf.shape)
        noise = jnp.sin(1e3 * jnp.sin(phase * places + leaf.size))
        moved = leaf.astype(wide(leaf.dtype)) * (1 + sign * share * noise)
        return jnp.where(leaf == 0, 1e-20 * (sign * noise > 0), moved).astype(leaf.dtype)

    return jax.tree.map(noisy, weights)
