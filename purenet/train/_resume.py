"""How a run resumes. `resume` takes these steps, and changes no file.

1. It finds the newest whole checkpoint, and compares the run's settings, data and digests of
   programs with this call's (`_identity.py`). Any difference is refused, but for the run's length.
2. It reads the checkpoint into the `RunState`. A step's batch and keys follow from the seed and the
   step's number, so nothing more is needed to go on to the bits of an unbroken run.
3. An upgrade of purenet, jax or optax can give the same code another digest. Such a program is in
   doubt. The run's first steps and one validation are then run again, and must give the values
   that the run has stored. A change that moves none of these values is not seen.
"""

import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Batches, TreeFile, is_float, leaves_by_name, tree_sha256, wide
from purenet.layers import without_adapter_scales
from purenet.runs import (
    Checkpoint,
    RunError,
    another_run,
    compare_programs,
    differences,
    holds_frozen_weights,
    lacks_adapter_scales,
    widen_to_float32,
    with_shards,
)
from purenet.text import printable
from purenet.train._device_loop import State
from purenet.train._dispatch import Dispatcher, Feed
from purenet.train._identity import Identity
from purenet.train._job import FIRST_STEPS, Counters, Job, RunState, Weights
from purenet.train._plan import Plan
from purenet.train._released import compare_with_release

_WEIGHT = re.compile("(train_state/)?(params|state)/")
_ANY_LENGTH = {"epochs": None, "steps": None}


def resume(
    state: RunState, identity: Identity, get_feed: Callable[[], Feed], say: Callable[[str], None]
) -> Checkpoint | None:
    """Brings a new `state` to the run's checkpoint, if it has one, and returns that.

    All processes call this, but only the leader reads the folder and needs `identity`.
    """
    job, plan, devices = state.job, state.job.plan, state.job.plan.devices
    found: Any = functools.cache(lambda: _find_checkpoint(plan, identity.manifest))
    if not (source := devices.ask_leader(lambda: found() and found().file.source)):
        return None
    if devices.processes == 1:
        checkpoint = found()
    else:
        journal = devices.from_leader(lambda: found().journal)
        checkpoint = Checkpoint.of(_leaders_file(plan, source), journal)
    stored = checkpoint.file.notes
    _check_newest_batch(plan, stored["ledger"].get("batch"))
    if job.constants:
        _restore_frozen_weights(job, checkpoint.file)
    _restore(state, checkpoint)
    say(f"resuming {plan.folder.path} after step {state.steps}")
    doubt = _Doubt(job, *devices.ask_leader(lambda: _in_doubt(plan, stored, identity)))
    if doubt.programs:
        say("after an upgrade: running its first steps again")
        _rerun_first_steps(state, doubt, get_feed())
        _rerun_validation(state, doubt)
    _check_validate(state)
    if state.steps == plan.steps and (early := stored["ledger"].get("early_record")):
        state.add_record(early)
    return checkpoint


def has_checkpoint(plan: Plan) -> bool:
    """Whether the call resumes a run from one."""
    return plan.options.resume and plan.devices.ask_leader(lambda: any(plan.folder.checkpoints()))


def params_as_stored(plan: Plan, params: Any) -> Any:
    """Leaves out the adapters' scales to resume a run of purenet 0.2.0, which had none."""
    if plan.options.resume and isinstance(params, Mapping):
        find = plan.folder.checkpoints
        if plan.devices.ask_leader(lambda: lacks_adapter_scales(find())):
            return without_adapter_scales(params)
    return params


# 1. Finding the checkpoint


def _find_checkpoint(plan: Plan, new: Mapping[str, Any]) -> Checkpoint | None:
    """Refuses a folder that holds another run than that of the manifest `new`."""
    folder = plan.folder
    if not folder.holds_work():
        return None
    if not plan.options.resume:
        raise RunError(
            f"{folder.path} holds an earlier run, which is never overwritten; "
            "resume it, or use another folder"
        )
    checkpoint = folder.newest_checkpoint()
    old = checkpoint.file.notes if checkpoint else folder.read_manifest()
    was, now = (each["settings"] | _ANY_LENGTH | each["data"] for each in (old, new))
    # Other shapes give other programs, which would only hide the cause.
    if clauses := list(differences(was, now)) or compare_programs(old, new)[0]:
        raise another_run(folder.path, "; ".join(clauses))
    if checkpoint is None:  # The run may start over only if that gives back all that it had.
        records = folder.records()
        if folder.weights.exists() or (records and plan.steps and plan.steps < records[-1]["step"]):
            raise RunError(
                f"{folder.path} holds {len(records)} epochs of a run but no whole checkpoint to go "
                "on from; read it with pn.read_run, or train it again in another folder"
            )
        message = f"{folder.path} has no whole checkpoint, so it starts over"
        warnings.warn(printable(message), stacklevel=2)
    return checkpoint


def _leaders_file(plan: Plan, source: str) -> TreeFile:
    """The other processes need not see the folder."""
    return TreeFile.decode(plan.devices.from_leader(Path(source).read_bytes), source)


def _check_newest_batch(plan: Plan, stored: Mapping[str, Any] | None) -> None:
    """The manifest knows a function of the step by its first batch, a checkpoint by its newest."""
    if stored and (plan.steps is None or stored["step"] < plan.steps):
        step, count, path = stored["step"], plan.examples.count, plan.folder.path
        if tree_sha256(plan.examples.values(np.arange(count) + step * count)) != stored["sha256"]:
            raise RunError(f"cannot resume the run in {path}, as data({step}) changed")


def check_length(plan: Plan, steps: int) -> None:
    """Refuses a plan that ends before the step which the run has reached."""
    if plan.steps is not None and plan.steps < steps:
        unit, each = ("step", 1) if plan.options.steps else ("epoch", plan.order.steps_an_epoch)
        raise RunError(
            f"cannot resume with {plan.steps // each} {unit}s, as the run has reached {unit} "
            f"{-(-steps // each)}; ask for that many or more"
        )


def _check_validate(state: RunState) -> None:
    """The user's `validate` has no digest, so it must repeat the best score."""
    options, was = state.job.plan.options, state.best_score
    if options.validate is not None and options.stop and was is not None:
        now = state.job.scores(state.best)[options.stop.metric]
        if not math.isclose(now, was, rel_tol=1e-3):
            raise RunError(
                f"cannot resume, as validate changed: the {options.stop.metric} of the best "
                f"record was {was:g} and is {now:g}. Go back to what it was, or use another folder"
            )


# 2. A `RunState` to and from a checkpoint


def stored_arrays(state: RunState) -> dict[str, Any]:
    """A checkpoint's leaves, under the keys of the format."""
    tree = {"train_state": state.train_state, "best": state.best, "open_values": state.open_values}
    return tree if state.best_opt_state is None else tree | {"beside_best": state.best_opt_state}


def stored_counters(state: RunState) -> dict[str, Any]:
    """What a checkpoint's notes hold under "ledger"."""
    counters = {name: getattr(state, name) for name in vars(Counters())}
    counters["early_record"] = state.entries[-1].record if state.ended_early else None
    counters["names"] = state.job.step.names  # The columns of the open values.
    if isinstance(examples := state.job.plan.examples, Batches) and examples.newest:
        step, batch = examples.newest[0]
        counters["batch"] = {"step": step, "sha256": tree_sha256(batch)}
    return counters


def _restore(state: RunState, checkpoint: Checkpoint) -> None:
    job, plan, file = state.job, state.job.plan, checkpoint.file
    counters, names = file.notes["ledger"], job.step.names
    vars(state).update({name: counters[name] for name in vars(Counters()) if name in counters})
    state.entries = checkpoint.entries()

    def shapes_at(stage: int) -> State:
        """Each optimizer of a ladder has a state of its own."""
        if not stage:
            return job.start
        return jax.eval_shape(job.ladder[stage].restart, job.start, state.best, job.constants, 0)

    like = {"train_state": shapes_at(state.stage), "best": state.best}
    like["open_values"] = file.leaves["open_values"]
    if "beside_best" in dict(file.structure["dict"]):
        best = state.entries[counters["best_epoch"] - 1].record
        like["beside_best"] = shapes_at(best.get("stage", 0) if job.ladder else 0).opt_state
    tree = _read_like(plan, file, like, has_more=holds_frozen_weights(file))
    if set(columns := counters.get("names", names)) != set(names):
        raise another_run(plan.folder.path, "the loss or a metric changed")
    values = tree["open_values"][:, [columns.index(name) for name in names]]
    state.train_state, state.best = tree["train_state"], tree["best"]
    state.best_opt_state = tree.get("beside_best")
    state.open_pieces = [values] if len(values) else []
    state.steps = state.steps_before + len(values)
    check_length(plan, state.steps)
    for number, entry in enumerate(state.entries, 1):
        if not plan.is_due(number):  # It was validated only because the run ended there.
            for name in [name for name in entry.record if name.startswith("validation_")]:
                del entry.record[name]


def _restore_frozen_weights(job: Job, checkpoint: TreeFile) -> None:
    """A run keeps those that it began with. A seed may draw other last bits on another machine."""
    plan, stored = job.plan, checkpoint.notes
    if holds_frozen_weights(checkpoint):
        file = checkpoint.under("train_state")
    elif stored["frozen"]["weights_sha256"] == job.constants_sha256:
        return
    else:
        source = plan.devices.ask_leader(lambda: plan.folder.read_frozen(stored).source)
        file = _leaders_file(plan, source)
    job.constants = _read_like(plan, file, job.constants, has_more=True)
    job.constants_sha256 = tree_sha256(job.constants)


def _read_like(plan: Plan, file: TreeFile, like: Any, *, has_more: bool) -> Any:
    """The file's leaves in the structure of `like`. Unless it `has_more`, they must be just its."""
    devices, wanted = plan.devices, leaves_by_name(like)
    leaves = with_shards(file, devices.sharding if devices.splits else None).leaves
    leaves = {name: leaf for name, leaf in leaves.items() if name in wanted or not has_more}
    file = dataclasses.replace(file, leaves=widen_to_float32(leaves, wanted))

    def if_split(function: Callable[[Any], Any], tree: Any) -> Any:
        if not devices.splits:
            return tree
        return jax.tree.map(lambda a: a if isinstance(a, np.ndarray) else function(a), tree)

    try:  # Split weights are read by their shapes alone, and placed afterwards.
        tree = file.like(if_split(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), like))
    except ValueError as error:
        was, now = (
            {name: np.shape(leaf) for name, leaf in each.items() if _WEIGHT.match(name)}
            for each in (leaves, wanted)
        )
        part = "optimizer" if was == now else "model"
        raise another_run(plan.folder.path, f"the {part} changed", str(error)) from None
    return if_split(devices.device_put, tree)


# 3. After an upgrade

_FLOAT32, _TENSOR_FLOAT32, _BFLOAT16 = 2**-17, 2**-10, 2**-8
"""The share by which another order of sums may change a pass through a network."""
_NOISES = [(phase, sign) for phase in (1.0, 2.3, 4.1) for sign in (1, -1)]
"""With both signs, a ReLU or an argmax that is about to switch does so in one of the two."""
_SHORT_RECORD = 32
"""The most steps that are run again to get a metric's mean."""
_DISTANCE = "the distance that the weights have moved"

_Values = Mapping[str, np.ndarray]
"""By name: (steps or 1, numbers)."""


class _Doubt(NamedTuple):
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
        found, spread = compute(weights), dict.fromkeys(stored, np.zeros(1))

        def mismatch() -> tuple[str, float, float] | None:
            for name in sorted(stored, key=lambda name: name not in self.job.step.losses):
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
    plan: Plan, stored: Mapping[str, Any], identity: Identity
) -> tuple[list[str], float, bool]:
    """The last fields of a `_Doubt`. It needs a checkpoint whose shapes fit the model."""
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
    # Purenet 0.1, whose manifests lack its version, rounded the updates of narrow weights.
    return names, rounding, "purenet" in stored["environment"] or not is_narrow


def _rerun_first_steps(state: RunState, doubt: _Doubt, feed: Feed) -> None:
    job, plan, count = state.job, state.job.plan, FIRST_STEPS if doubt.updates_repeat else 1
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
        pieces, last = [], dataclasses.replace(start, **weights)
        for newest, piece in dispatcher.dispatches(last, 0, steps):
            last = newest
            pieces.append(piece)
        values, found = np.concatenate(pieces), dict[str, Any]()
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
    job, stored = state.job, {}
    for key, score in record.items():
        programs = set(doubt.shown_by(name := key.removeprefix("validation_")))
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
