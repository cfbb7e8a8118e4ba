"""How a run resumes. `resume` takes these steps, and changes no file.

1. It finds the newest whole checkpoint, and compares the run's settings, data and digests of
   programs with this call's (`_identity.py`). Any difference is refused, but for the run's length.
2. It reads the checkpoint into a `RunState`. A step's batch and keys follow from the seed and the
   step's number, so nothing more is needed to go on to the bits of an unbroken run.
3. An upgrade of purenet, jax or optax can give the same code another digest. Such a program is in
   doubt. The run's first steps and one validation are then run again, and must give the values
   that the run has stored. A change that moves none of these values is not seen.

The files of earlier releases pass through `runs/_released.py`, their digests through
`_released.py`.
"""

import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Batches, TreeFile, is_float, leaves_by_name, tree_sha256, wide
from purenet.layers import without_adapter_scales
from purenet.runs import (
    Checkpoint,
    Folder,
    RunError,
    another_run,
    check_same_run,
    compare_programs,
    holds_frozen_weights,
    lacks_adapter_scales,
    read_frozen,
    widen_to_float32,
    with_shards,
)
from purenet.text import printable
from purenet.train._device_loop import State
from purenet.train._devices import Devices
from purenet.train._dispatch import Dispatcher, Feed
from purenet.train._identity import Identity
from purenet.train._job import FIRST_STEPS, Counters, Job, RunState, Weights
from purenet.train._plan import Plan
from purenet.train._released import compare_with_release

_T = TypeVar("_T")
_WEIGHT = re.compile("(train_state/)?(params|state)/")


def resume(
    job: Job,
    start: RunState,
    identity: Callable[[], Identity],
    frozen_sha256: str,
    feed: Callable[[], Feed],
    say: Callable[[str], None],
) -> tuple[Job, RunState, Checkpoint] | None:
    """The job with the run's own frozen weights, and the state to go on from. None for a new run.

    All processes call this, but only the leader reads the folder and calls `identity`.
    """
    plan, devices = job.plan, job.plan.devices
    checkpoint = _shared_checkpoint(devices, lambda: _checkpoint_of_this_run(plan, identity()))
    if checkpoint is None:
        return None
    stored = checkpoint.file.notes
    _check_newest_batch(plan, stored["ledger"].get("batch"))
    if job.constants:
        job = _with_stored_frozen_weights(job, checkpoint, frozen_sha256)
    state = _read_state(job, start, checkpoint)
    _fit_to_new_length(plan, state)
    say(f"resuming {folder_of(plan).path} after step {state.steps}")
    doubt = _Doubt(*ask_leader(devices, lambda: _doubt(plan, stored, identity())))
    if doubt.programs:
        say("after an upgrade: running its first steps again")
        _rerun_first_steps(job, state, doubt, feed())
        _rerun_validation(job, state, doubt)
    return job, state, checkpoint


def folder_of(plan: Plan) -> Folder:
    return Folder(Path(plan.options.run_dir or "").expanduser().absolute())


def has_checkpoint(plan: Plan) -> bool:
    """Whether the call resumes a run from one."""
    if not plan.options.resume:
        return False
    return ask_leader(plan.devices, lambda: bool(folder_of(plan).checkpoints()))


def params_as_stored(plan: Plan, params: Any) -> Any:
    """Leaves out the adapters' scales to resume a run of purenet 0.2.0, which had none."""
    if plan.options.resume and isinstance(params, Mapping):
        find = folder_of(plan).checkpoints
        if ask_leader(plan.devices, lambda: lacks_adapter_scales(find().values())):
            return without_adapter_scales(params)
    return params


def ask_leader(devices: Devices, question: Callable[[], _T]) -> _T:
    """Calls `question` in the first process, and gives all of them its answer as JSON holds it."""
    return json.loads(devices.from_leader(lambda: json.dumps(question()).encode()))


# 1. Finding the checkpoint


def _checkpoint_of_this_run(plan: Plan, identity: Identity) -> Checkpoint | None:
    folder = folder_of(plan)
    if not folder.holds_work():
        return None
    if not plan.options.resume:
        raise RunError(
            f"{folder.path} holds an earlier run, which is never overwritten; "
            "resume it, or use another folder"
        )
    checkpoint = folder.newest_checkpoint()
    stored = checkpoint.file.notes if checkpoint else folder.read_manifest()
    check_same_run(folder.path, stored, identity.manifest)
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


def _shared_checkpoint(
    devices: Devices, find: Callable[[], Checkpoint | None]
) -> Checkpoint | None:
    if devices.processes == 1:
        return find()
    find_once = functools.cache(find)
    journal = devices.from_leader(lambda: found.journal if (found := find_once()) else None)
    source = ask_leader(devices, lambda: found.file.source if (found := find_once()) else None)
    return Checkpoint.of(_shared_file(devices, source), journal) if source else None


def _shared_file(devices: Devices, source: str) -> TreeFile:
    """The leader's file. The other processes need not see the folder."""
    return TreeFile.decode(devices.from_leader(Path(source).read_bytes), source)


def _check_newest_batch(plan: Plan, stored: Mapping[str, Any] | None) -> None:
    """The manifest knows a function of the step by its first batch, a checkpoint by its newest."""
    if stored and (plan.steps is None or stored["step"] < plan.steps):
        step, count = stored["step"], plan.examples.count
        if tree_sha256(plan.examples.values(np.arange(count) + step * count)) != stored["sha256"]:
            path = folder_of(plan).path
            raise RunError(f"cannot resume the run in {path}, as data({step}) changed")


def check_length(plan: Plan, steps: int) -> None:
    """Refuses a plan that ends before the step which the run has reached."""
    if plan.steps is not None and plan.steps < steps:
        unit, each = ("step", 1) if plan.options.steps else ("epoch", plan.order.steps_an_epoch)
        raise RunError(
            f"cannot resume with {plan.steps // each} {unit}s, as the run has reached {unit} "
            f"{-(-steps // each)}; ask for that many or more"
        )


# 2. A `RunState` to and from a checkpoint


def stored_arrays(state: RunState) -> dict[str, Any]:
    """A checkpoint's leaves, under the keys of the format."""
    tree = {"train_state": state.train_state, "best": state.best, "open_values": state.open_values}
    return tree if state.best_opt_state is None else tree | {"beside_best": state.best_opt_state}


def stored_counters(plan: Plan, state: RunState, names: Sequence[str]) -> dict[str, Any]:
    """What a checkpoint's notes hold under "ledger". `names` are the columns of the open values."""
    counters = {**vars(state.counters), "names": names}
    if isinstance(plan.examples, Batches) and plan.examples.newest:
        step, batch = plan.examples.newest[0]
        counters["batch"] = {"step": step, "sha256": tree_sha256(batch)}
    return counters


def _read_state(job: Job, start: RunState, checkpoint: Checkpoint) -> RunState:
    file, entries, names = checkpoint.file, checkpoint.entries, job.step.names
    fields = dict(file.notes["ledger"])
    fields.pop("batch", None)
    stored_names = fields.pop("names", names)

    def shapes_at(stage: int) -> State:
        """Each optimizer of a ladder has a state of its own."""
        if not stage:
            return job.start
        return jax.eval_shape(job.ladder[stage].restart, job.start, start.best, job.constants, 0)

    like = dataclasses.replace(
        start, train_state=shapes_at(fields["stage"]), open_pieces=[file.leaves["open_values"]]
    )
    if "beside_best" in dict(file.structure["dict"]):
        best = entries[fields["best_epoch"] - 1].record
        like.best_opt_state = shapes_at(best.get("stage", 0) if job.ladder else 0).opt_state
    tree = _read_like(job.plan, file, stored_arrays(like), has_more=holds_frozen_weights(file))
    if set(stored_names) != set(names):
        raise another_run(folder_of(job.plan).path, "the loss or a metric changed")
    values = tree["open_values"][:, [stored_names.index(name) for name in names]]
    return dataclasses.replace(
        start,
        train_state=tree["train_state"],
        best=tree["best"],
        best_opt_state=tree.get("beside_best"),
        open_pieces=[values],
        open_steps=len(values),
        entries=entries,
        counters=Counters(**fields),
    )


def _fit_to_new_length(plan: Plan, state: RunState) -> None:
    """If a run is extended, it loses what it had only because it ended where it did."""
    check_length(plan, state.steps)
    if state.steps != plan.steps:
        state.counters.early_record = None
    for number, entry in enumerate(state.entries, 1):
        if not plan.is_due(number):  # A run's last record is validated even if that is not due.
            for name in [name for name in entry.record if name.startswith("validation_")]:
                del entry.record[name]


def _with_stored_frozen_weights(job: Job, checkpoint: Checkpoint, frozen_sha256: str) -> Job:
    """A run keeps those that it began with. A seed may draw other last bits on another machine."""
    plan, stored = job.plan, checkpoint.file.notes
    if holds_frozen_weights(checkpoint.file):
        file = checkpoint.file.under("train_state")
    elif stored["frozen"]["weights_sha256"] == frozen_sha256:
        return job
    elif plan.devices.processes == 1:
        file = read_frozen(folder_of(plan), stored)
    else:
        source = ask_leader(plan.devices, lambda: read_frozen(folder_of(plan), stored).source)
        file = _shared_file(plan.devices, source)
    return dataclasses.replace(job, constants=_read_like(plan, file, job.constants, has_more=True))


def _read_like(plan: Plan, file: TreeFile, like: Any, *, has_more: bool) -> Any:
    """The file's leaves in the structure of `like`. Unless it `has_more`, they must be just its."""
    devices, wanted = plan.devices, leaves_by_name(like)
    leaves = with_shards(file, devices.sharding if devices.splits else None).leaves
    if has_more:
        leaves = {name: leaf for name, leaf in leaves.items() if name in wanted}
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
        raise another_run(folder_of(plan).path, f"the {part} changed", str(error)) from None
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
    programs: list[str]
    """The names of those that have another digest, which the upgrade may explain."""
    rounding: float
    """The share by which their results may differ if they are the same."""
    updates_repeat: bool
    """If not, only the first step can give its stored values."""

    def shown_by(self, value: str, job: Job) -> list[str]:
        """The programs in doubt whose change a value of this name would show."""
        if value in (*job.step.losses, _DISTANCE):
            return [name for name in self.programs if not name.startswith(("metric ", "score of "))]
        return [name for name in self.programs if name in (f"metric {value}", f"score of {value}")]


def _doubt(plan: Plan, stored: Mapping[str, Any], identity: Identity) -> _Doubt:
    """What the digests cannot settle. It needs a checkpoint whose shapes fit the model."""
    in_doubt = []
    for name in compare_programs(stored, identity.manifest)[1]:
        verdict = compare_with_release(stored, name, identity.programs[name].as_released)
        if verdict == "changed":  # The first steps might hide it.
            raise another_run(folder_of(plan).path, f"the {name} changed")
        if verdict == "unknown":
            in_doubt.append(name)
    resumes = [each["environment"] for each in stored["resumes"]]
    environments = [stored["environment"], *resumes, identity.manifest["environment"]]
    devices = {environment.get("device", "cpu") for environment in environments}
    precisions = {environment.get("matmul_precision") for environment in environments}
    is_narrow = any(program.has_narrow_floats for program in identity.programs.values())
    if devices == {"cpu"} and not is_narrow:
        rounding = _FLOAT32
    elif is_narrow or "bfloat16" in precisions or any("TPU" in device for device in devices):
        rounding = _BFLOAT16
    else:
        rounding = _TENSOR_FLOAT32
    # Purenet 0.1, whose manifests lack its version, rounded the updates of narrow weights.
    return _Doubt(in_doubt, rounding, "purenet" in stored["environment"] or not is_narrow)


def _rerun_first_steps(job: Job, state: RunState, doubt: _Doubt, feed: Feed) -> None:
    plan, count = job.plan, FIRST_STEPS if doubt.updates_repeat else 1
    stage, first_values = _first_values(job, state)
    by_step = {n: values[:count] for n, values in first_values.items() if doubt.shown_by(n, job)}
    stored: dict[str, Any] = dict(by_step)
    steps = max(map(len, by_step.values()), default=0)
    # Purenet 0.1 and 0.2 kept only the mean of a metric.
    record = state.entries[0].record if state.entries and doubt.updates_repeat else {}
    means = [n for n in job.step.names if n in record.keys() - stored and doubt.shown_by(n, job)]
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
    is_whole_run = steps == state.steps and stage == state.counters.stage
    if is_whole_run and doubt.updates_repeat and doubt.shown_by(_DISTANCE, job):
        stored[_DISTANCE] = _distance(first, job.weights(state.train_state))
    dispatcher = Dispatcher(plan, job.step_at(stage), start, job.device_constants, feed)

    def train(weights: Weights) -> _Values:
        pieces, last = [], dataclasses.replace(start, **weights)
        for newest, piece in dispatcher.dispatches(last, 0, steps):
            last = newest
            pieces.append(piece)
        values, found = np.concatenate(pieces), dict[str, Any]()
        if has_means:
            scores = job.summarize(values[: record["step"]], plan.order.sizes(0, record["step"]))
            # Where no label counted, those releases stored 0 in place of NaN.
            found |= {name: np.nan_to_num(score) for name, score in scores.items()}
        if _DISTANCE in stored:
            found[_DISTANCE] = _distance(first, job.weights(plan.devices.to_default_device(last)))
        columns = dict(zip(job.step.names, values.T, strict=True))
        found |= {name: columns[name][: len(own)] for name, own in by_step.items()}
        return {name: np.reshape(found[name], (-1, 1)) for name in stored}

    wanted = {name: np.reshape(values, (-1, 1)) for name, values in stored.items()}
    trained = {name: getattr(start, name) for name in first}  # And not their EMA.
    _check_repeats(job, doubt, train, trained, wanted, "in the run's first steps")


def _first_values(job: Job, state: RunState) -> tuple[int, dict[str, Any]]:
    """The stage of the run's first steps, and by name their values as far as that stage lasted."""
    open_values = dict(zip(job.step.names, state.open_values.T, strict=True))
    if not state.entries:
        return state.counters.stage, open_values
    entries = state.entries[:FIRST_STEPS]
    parts = [(entry.record["stage"] if job.ladder else 0, entry.losses) for entry in entries]
    parts.append((state.counters.stage, open_values))
    stage, names = parts[0]
    losses = {n: np.concatenate([own[n] for at, own in parts if at == stage]) for n in names}
    return stage, state.counters.first_values | losses


def _rerun_validation(job: Job, state: RunState, doubt: _Doubt) -> None:
    """It shows what training does not: the model at inference, and scores of the whole set."""
    if state.best is not None and (best := state.counters.best_epoch):
        weights, record = state.best, state.entries[best - 1].record
    elif state.entries and not state.open_steps:
        weights, record = job.weights(state.train_state), state.entries[-1].record
    else:
        return
    stored = {}
    for key, score in record.items():
        name = key.removeprefix("validation_")
        programs = set(doubt.shown_by(name, job))
        if name in job.step.losses:  # No optimizer or augmentation takes part in a validation.
            programs &= {"model", "loss"}
        if name != key and programs:
            stored[name] = np.reshape(score, (1, -1))

    def validate(weights: Weights) -> _Values:
        scores = job.validate(
            job.plan.devices.to_default_device(weights), job.device_constants, lambda: None
        )
        return {name: np.reshape(scores[name], (1, -1)).astype(float) for name in stored}

    if stored:
        where = f"in the validation at step {record['step']}"
        _check_repeats(job, doubt, validate, weights, stored, where)


def _check_repeats(
    job: Job,
    doubt: _Doubt,
    compute: Callable[[Weights], _Values],
    weights: Weights,
    stored: _Values,
    where: str,
) -> None:
    """Refuses the resume unless `compute(weights)` gives the stored values, up to rounding.

    A value may differ by 1.5e-5 of its size in float32 on a CPU, 2e-3 if a GPU took part, and 8e-3
    with 16-bit floats. Training can amplify that without bound. So a value that differs by more is
    computed up to six more times, from weights with noise of twice that share, and may then differ
    by twice as much as those results do.
    """
    found = compute(weights)
    spread = {name: np.zeros((len(values), 1)) for name, values in found.items()}

    def mismatches() -> list[tuple[str, float, float]]:
        pairs = []
        for name, was in stored.items():
            if (now := found[name]).shape != was.shape:
                return [(name, was.flat[0], now.flat[0])]
            # A small cross-entropy is the logarithm of a number near 1, and as coarse as that.
            room = 2 * doubt.rounding * abs(was) + 2e-7 + 2 * np.maximum.accumulate(spread[name])
            is_off = ~(abs(now - was) <= room) & np.isfinite(was)
            pairs += [(name, *pair) for pair in zip(was[is_off], now[is_off], strict=True)]
        return pairs

    for phase, sign in _NOISES:
        if not mismatches():
            return
        for name, values in compute(_with_noise(weights, phase, sign, 4 * doubt.rounding)).items():
            gaps = np.nan_to_num(abs(values - found[name]), posinf=0).max(1, keepdims=True)
            spread[name] = np.maximum(spread[name], gaps)
    if left := mismatches():
        name, was, now = min(left, key=lambda each: each[0] not in job.step.losses)  # A loss first.
        cause = f"the {' or the '.join(doubt.shown_by(name, job))} changed"
        evidence = f"After the upgrade, {name} {where} is {now:.7g}, not {was:.7g}"
        raise another_run(folder_of(job.plan).path, cause, evidence)


def _distance(first: Weights, second: Weights) -> float:
    return float(_squared_distance(first, second)) ** 0.5


@jax.jit
def _squared_distance(first: Weights, second: Weights) -> jax.Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    moves = (b.astype(wide(b.dtype)) - a for a, b in pairs if is_float(a))
    return sum((jnp.nansum(move**2) for move in moves), jnp.zeros(()))


@functools.partial(jax.jit, static_argnums=3)
def _with_noise(weights: Weights, phase: float, sign: int, share: float) -> Weights:
    """A zero becomes a tiny number, since rounding can turn it into one that a ReLU lets pass."""

    def noisy(leaf: jax.Array) -> jax.Array:
        if not is_float(leaf):
            return leaf
        places = jnp.arange(1, leaf.size + 1, dtype=jnp.float32).reshape(leaf.shape)
        noise = jnp.sin(1e3 * jnp.sin(phase * places + leaf.size))
        moved = leaf.astype(wide(leaf.dtype)) * (1 + sign * share * noise)
        return jnp.where(leaf == 0, 1e-20 * (sign * noise > 0), moved).astype(leaf.dtype)

    return jax.tree.map(noisy, weights)
