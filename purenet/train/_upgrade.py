"""A resume after an upgrade of purenet, jax or optax, which can give the same code another digest.

Such a program is in doubt. The run's first steps and one validation are then run again, and must
give the values that the run has stored. A change that moves none of these values is not seen.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import is_float, wide
from purenet.runs import another_run, began_in_first_release, compare_programs
from purenet.train._dispatch import Dispatcher, Feed
from purenet.train._identity import Identity
from purenet.train._job import FIRST_STEPS, Job, RunState, Weights
from purenet.train._plan import Plan
from purenet.train._released import compare_with_release

_FLOAT32, _TENSOR_FLOAT32, _BFLOAT16 = 2**-17, 2**-10, 2**-8
"""The share by which another order of sums may change a pass through a network."""
_NOISES = [(phase, sign) for phase in (1.0, 2.3, 4.1) for sign in (1, -1)]
"""With both signs, a ReLU or an argmax that is about to switch does so in one of the two."""
_SHORT_RECORD = 32
"""The most steps that are run again to get a metric's mean."""
_DISTANCE = "the distance that the weights have moved"

_Values = Mapping[str, np.ndarray]
"""By name: (steps or 1, numbers)."""


def check_upgrade(
    state: RunState,
    stored: Mapping[str, Any],
    identity: Identity | None,
    get_feed: Callable[[], Feed],
    say: Callable[[str], None],
) -> None:
    """Refuses a program in doubt that does not repeat the values of the restored `state`.

    `stored` is the checkpoint's manifest. Only the leader has `identity`.
    """
    plan = state.job.plan
    doubt = _Doubt(state.job, *plan.devices.ask_leader(lambda: _in_doubt(plan, stored, identity)))
    if doubt.programs:
        say("after an upgrade: running its first steps again")
        _rerun_first_steps(state, doubt, get_feed())
        _rerun_validation(state, doubt)


class _Doubt(NamedTuple):
    """What the digests cannot settle."""

    job: Job
    programs: list[str]
    """The names of those that have another digest, which the upgrade may explain."""
    rounding: float
    """The share by which their results may differ if they are the same."""
    updates_repeat: bool
    """If not, only the first step can give its stored values."""

    def shown_by(self, value: str) -> list[str]:
        """The programs in doubt whose change a value of this name would show."""
        if value in (*self.job.step.losses, _DISTANCE):
            return [name for name in self.programs if not name.startswith(("metric ", "score of "))]
        return [name for name in self.programs if name in (f"metric {value}", f"score of {value}")]

    def check(
        self, compute: Callable[[Weights], _Values], weights: Weights, stored: _Values, where: str
    ) -> None:
        """Refuses the resume unless `compute(weights)` gives the stored values, up to rounding.

        Training can amplify rounding without bound. So a value that is off is computed up to six
        more times from noisy weights, and may then be off by twice as much as those results are.
        """
        found = compute(weights)
        spread = dict.fromkeys(stored, np.zeros(1))
        losses_first = sorted(stored, key=lambda name: name not in self.job.step.losses)

        def mismatch() -> tuple[str, float, float] | None:
            for name in losses_first:
                was, now = stored[name], found[name]
                if now.shape != was.shape:
                    return name, was.flat[0], now.flat[0]
                # A small cross-entropy is the logarithm of a number near 1, and as coarse as that.
                room = 2 * self.rounding * abs(was) + 2e-7 + 2 * spread[name]
                if (is_off := ~(abs(now - was) <= room) & np.isfinite(was)).any():
                    return name, was[is_off][0], now[is_off][0]
            return None

        for phase, sign in _NOISES:
            if not mismatch():
                return
            moved = _with_noise(weights, phase, sign, 4 * self.rounding)
            for name, noisy in compute(moved).items():
                gaps = np.nan_to_num(abs(noisy - found[name]), posinf=0).max(1, keepdims=True)
                spread[name] = np.maximum(spread[name], np.maximum.accumulate(gaps))
        if left := mismatch():
            name, was, now = left
            cause = f"the {' or the '.join(self.shown_by(name))} changed"
            evidence = f"After the upgrade, {name} {where} is {now:.7g}, not {was:.7g}"
            raise another_run(self.job.plan.folder.path, cause, evidence)


def _in_doubt(
    plan: Plan, stored: Mapping[str, Any], identity: Identity | None
) -> tuple[list[str], float, bool]:
    """The last fields of a `_Doubt`. It needs a checkpoint whose shapes fit the model."""
    assert identity is not None
    names = []
    for name in compare_programs(stored, identity.manifest)[1]:
        verdict = compare_with_release(stored, name, identity.as_released.get(name))
        if verdict == "changed":  # The first steps might hide it.
            raise another_run(plan.folder.path, f"the {name} changed")
        if verdict == "unknown":
            names.append(name)
    resumes = [each["environment"] for each in stored["resumes"]]
    environments = [stored["environment"], *resumes, identity.manifest["environment"]]
    devices = {environment.get("device", "cpu") for environment in environments}
    precisions = {environment.get("matmul_precision") for environment in environments}
    is_narrow = identity.has_narrow_floats
    if devices == {"cpu"} and not is_narrow:
        rounding = _FLOAT32
    elif is_narrow or "bfloat16" in precisions or any("TPU" in device for device in devices):
        rounding = _BFLOAT16
    else:
        rounding = _TENSOR_FLOAT32
    # Purenet 0.1 rounded the updates of narrow weights.
    return names, rounding, not (is_narrow and began_in_first_release(stored))


def _rerun_first_steps(state: RunState, doubt: _Doubt, feed: Feed) -> None:
    job, plan = state.job, state.job.plan
    count = FIRST_STEPS if doubt.updates_repeat else 1
    stage, first_values = _first_values(state)
    by_step = {name: own[:count] for name, own in first_values.items() if doubt.shown_by(name)}
    steps = max(map(len, by_step.values()), default=0)
    # Purenet 0.1 and 0.2 kept only the mean of a metric.
    record = state.entries[0].record if state.entries and doubt.updates_repeat else {}
    means = [n for n in job.step.names if n in record.keys() - by_step and doubt.shown_by(n)]
    stored: dict[str, Any] = dict(by_step)
    if has_means := bool(means) and record["step"] <= _SHORT_RECORD:
        stored |= {name: record[name] for name in means}
        steps = max(steps, record["step"])
    if not steps:
        return
    start = job.start
    if stage:  # The ladder's first optimizer diverged at once, and the run began again.
        start = job.ladder[stage].restart(start, job.weights(start), job.constants, 0)
    first = job.weights(start)
    # No loss shows the last update, which in so short a run may be the only one.
    is_whole_run = steps == state.steps and stage == state.stage
    if is_whole_run and doubt.updates_repeat and doubt.shown_by(_DISTANCE):
        stored[_DISTANCE] = float(_distance(first, state.weights))
    dispatcher = Dispatcher(plan, job.step_at(stage), start, job.device_constants, feed)

    def train(weights: Weights) -> _Values:
        last = dataclasses.replace(start, **weights)
        pieces = []
        for newest, piece in dispatcher.dispatches(last, 0, steps):
            last = newest
            pieces.append(piece)
        values = np.concatenate(pieces)
        found: dict[str, Any] = {}
        if has_means:  # Where no label counted, those releases stored 0 in place of NaN.
            scores = job.summarize(values[: record["step"]], plan.order.sizes(0, record["step"]))
            found |= {name: np.nan_to_num(score) for name, score in scores.items()}
        if _DISTANCE in stored:
            moved = job.weights(plan.devices.to_default_device(last))
            found[_DISTANCE] = float(_distance(first, moved))
        found |= {n: values[: len(own), job.step.names.index(n)] for n, own in by_step.items()}
        return {name: np.reshape(found[name], (-1, 1)) for name in stored}

    wanted = {name: np.reshape(values, (-1, 1)) for name, values in stored.items()}
    trained = {name: getattr(start, name) for name in first}  # And not their EMA.
    doubt.check(train, trained, wanted, "in the run's first steps")


def _first_values(state: RunState) -> tuple[int, dict[str, Any]]:
    """The stage of the run's first steps, and by name their values as far as that stage lasted."""
    job, entries = state.job, state.entries[:FIRST_STEPS]
    parts = [(entry.record["stage"] if job.ladder else 0, entry.losses) for entry in entries]
    parts.append((state.stage, dict(zip(job.step.names, state.open_values.T, strict=True))))
    stage, names = parts[0]
    losses = {n: np.concatenate([own[n] for at, own in parts if at == stage]) for n in names}
    return stage, state.first_values | losses


def _rerun_validation(state: RunState, doubt: _Doubt) -> None:
    """It shows what training does not: the model at inference, and scores of the whole set."""
    if state.best_epoch:
        weights, record = state.best, state.entries[state.best_epoch - 1].record
    elif state.entries and not state.open_pieces:
        weights, record = state.weights, state.entries[-1].record
    else:
        return
    job = state.job
    stored = {}
    for key, score in record.items():
        name = key.removeprefix("validation_")
        programs = set(doubt.shown_by(name))
        if name in job.step.losses:  # No optimizer or augmentation takes part in a validation.
            programs &= {"model", "loss"}
        if name != key and programs:
            stored[name] = np.reshape(score, (1, -1))

    def validate(weights: Weights) -> _Values:
        scores = job.scores(job.plan.devices.to_default_device(weights))
        return {name: np.reshape(scores[name], (1, -1)).astype(float) for name in stored}

    if stored:
        doubt.check(validate, weights, stored, f"in the validation at step {record['step']}")


@jax.jit
def _distance(first: Weights, second: Weights) -> jax.Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    moves = (b.astype(wide(b.dtype)) - a for a, b in pairs if is_float(a))
    return jnp.sqrt(sum(jnp.nansum(move**2) for move in moves))


@functools.partial(jax.jit, static_argnums=3)
def _with_noise(weights: Weights, phase: float, sign: int, share: float) -> Weights:
    """A zero becomes a tiny number, since rounding can turn it into one that a ReLU lets pass."""

    def noisy(leaf: jax.Array) -> jax.Array:
        places = jnp.arange(1, leaf.size + 1, dtype=jnp.float32).reshape(leaf.shape)
        noise = jnp.sin(1e3 * jnp.sin(phase * places + leaf.size))
        moved = leaf.astype(wide(leaf.dtype)) * (1 + sign * share * noise)
        return jnp.where(leaf == 0, 1e-20 * (sign * noise > 0), moved).astype(leaf.dtype)

    return jax.tree.map(lambda leaf: noisy(leaf) if is_float(leaf) else leaf, weights)
