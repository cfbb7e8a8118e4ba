"""How a run resumes. `resume` takes these steps, and changes no file.

1. It finds the newest whole checkpoint, and compares the run's settings, data and digests of
   programs with this call's (`_identity.py`). Any difference is refused, but for the run's length.
2. It reads the checkpoint into the `RunState`. A step's batch and keys follow from the seed and the
   step's number, so nothing more is needed to go on to the bits of an unbroken run.
3. Where an upgrade may explain another digest, it runs the first steps again (`_upgrade.py`).

The files of earlier releases pass through `runs/_released.py` on the way.
"""

import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet.core import Batches, TreeFile, leaves_by_name, tree_sha256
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
from purenet.train._dispatch import Feed
from purenet.train._identity import Identity
from purenet.train._job import Counters, Job, RunState
from purenet.train._plan import Plan
from purenet.train._upgrade import check_upgrade

_WEIGHT = re.compile("(train_state/)?(params|state)/")
_ANY_LENGTH = {"epochs": None, "steps": None}


def resume(
    state: RunState,
    identity: Identity | None,
    get_feed: Callable[[], Feed],
    say: Callable[[str], None],
) -> Checkpoint | None:
    """Brings a new `state` to the run's checkpoint, if it has one, and returns that.

    All processes call this, but only the leader reads the folder and needs `identity`.
    """
    job, plan = state.job, state.job.plan
    checkpoint = _leaders_checkpoint(plan, identity)
    if checkpoint is None:
        return None
    stored = checkpoint.file.notes
    _check_newest_batch(plan, stored["ledger"].get("batch"))
    if job.constants:
        _restore_frozen_weights(job, checkpoint.file)
    _restore(state, checkpoint)
    _fit_to_new_length(state)
    say(f"resuming {plan.folder.path} after step {state.steps}")
    check_upgrade(state, stored, identity, get_feed, say)
    _check_validate(state)
    # The journal has no early record, since only a run of the same length keeps it.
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


def _leaders_checkpoint(plan: Plan, identity: Identity | None) -> Checkpoint | None:
    """The leader finds it, and all processes get it."""

    @functools.cache
    def find() -> Checkpoint | None:
        assert identity is not None
        return _find_checkpoint(plan, identity.manifest)

    devices = plan.devices
    if devices.processes == 1:
        return find()
    source = devices.ask_leader(lambda: found.file.source if (found := find()) else None)
    journal = devices.from_leader(lambda: found.journal if (found := find()) else None)
    return Checkpoint.of(_leaders_file(plan, source), journal) if source else None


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
        step, count = stored["step"], plan.examples.count
        if tree_sha256(plan.examples.values(np.arange(count) + step * count)) != stored["sha256"]:
            raise RunError(f"cannot resume the run in {plan.folder.path}, as data({step}) changed")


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

    like = {
        "train_state": shapes_at(state.stage),
        "best": state.best,
        "open_values": file.leaves["open_values"],
    }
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


def _fit_to_new_length(state: RunState) -> None:
    """Refuses too short a plan, and drops a validation that was made only for the run's end."""
    plan = state.job.plan
    check_length(plan, state.steps)
    for number, entry in enumerate(state.entries, 1):
        if not plan.is_due(number):
            for name in [name for name in entry.record if name.startswith("validation_")]:
                del entry.record[name]


def _restore_frozen_weights(job: Job, checkpoint: TreeFile) -> None:
    """A run keeps those that it began with. A seed may draw other last bits on another machine."""
    plan, stored = job.plan, checkpoint.notes
    if holds_frozen_weights(checkpoint):
        file = checkpoint.under("train_state")
    elif stored["frozen"]["weights_sha256"] == job.constants_sha256:
        return
    elif plan.devices.processes == 1:
        file = plan.folder.read_frozen(stored)
    else:
        source = plan.devices.ask_leader(lambda: plan.folder.read_frozen(stored).source)
        file = _leaders_file(plan, source)
    job.constants = _read_like(plan, file, job.constants, has_more=True)
    job.constants_sha256 = tree_sha256(job.constants)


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
        raise another_run(plan.folder.path, f"the {part} changed", str(error)) from None
    return if_split(devices.device_put, tree)
