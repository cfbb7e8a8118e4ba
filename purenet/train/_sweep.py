"""Grids of runs: the members of any grid, and `sweep`, which calls `fit` on one.

A sweep's members train in turn, or all at once under `vmap`. Floats share one compiled step.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet.core import as_data, check_seed, joined, write_atomically
from purenet.layers import Layer
from purenet.report import Member, Sweep, plain_settings
from purenet.runs import json_text
from purenet.text import as_text, printable, without_absolute_paths
from purenet.train._device_loop import Step, run_steps
from purenet.train._dispatch import Dispatcher, feed_for, fits_on_the_device
from purenet.train._fit import fit
from purenet.train._fit_job import FitOptions, fit_job, fit_result
from purenet.train._job import Job
from purenet.train._loop import Loop
from purenet.train._measures import Measure
from purenet.train._plan import Data, Order
from purenet.train._progress import HEADING, Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._update import check_optimizer, stages, updated

MEMBER_FILE = "member.json"
_LONGEST_NAME = 255
_IN_TURN = "run_dir", "resume", "notes", "tensorboard", "on_epoch", "on_steps", "stream", "mesh"
"""The options with which the members cannot train at once."""


def sweep(
    model: Layer,
    loss: Measure,
    make_optimizer: Callable[..., Any],
    data: Data,
    *,
    seeds: Iterable[int],
    hyperparams: Mapping[str, Iterable[Any]] | None = None,
    vectorize: bool | None = None,
    **options: Any,
) -> Sweep:
    """Trains the grid of `seeds` and `hyperparams`. A member whose loss blows up stops no other.

        print(pn.sweep(model, pn.losses.cross_entropy, optax.adam, data.train, seeds=range(8),
                       hyperparams={"learning_rate": [1e-3, 3e-3]}, batch_size=128, epochs=5))

    Args:
        model, loss, data: as for `fit`.
        make_optimizer: gets one value of each hyper-parameter by name, and returns an optimizer
            or a ladder. With no hyper-parameters, write `lambda: optax.adam(1e-3)`.
        seeds: each combination trains once with each seed. An interval needs two or more.
        hyperparams: the values of each hyper-parameter. Floats reach `make_optimizer` as float32
            arrays, so all their values share one compiled step, and `1 - b2` rounds otherwise than
            in a plain `optax.adam`: repeat a member's bits with `member.optimizer`. Each value of
            another kind is compiled apart. So is a float that Python must look at, with a warning.
        vectorize: train all members at once under `vmap`. That holds them all in memory, and each
            equals its solo run within rounding only. It is the default on a GPU, except with a
            ladder, `run_dir`, `mesh`, a callback, streamed data or values that are compiled apart.
        options: those of `fit`, except `seed` and `opt_state`. With `run_dir`, each member has its
            own folder in there, and `resume=True` goes on, also with more seeds or values.
    """
    if "seed" in options:
        raise TypeError("sweep takes seeds=[...] in place of seed")
    if options.get("opt_state") is not None:
        raise TypeError("sweep takes no opt_state: each member has an optimizer of its own")
    if not callable(make_optimizer):
        raise TypeError(
            "make_optimizer must be a function, such as optax.adam with "
            "hyperparams={'learning_rate': [...]}, or lambda: optax.adam(1e-3)"
        )
    call = inspect.signature(fit).bind(model, loss, None, data, **options)
    call.apply_defaults()
    if not isinstance(hyperparams := hyperparams or {}, Mapping):
        raise TypeError("hyperparams must be a dict such as {'learning_rate': [1e-3, 1e-2]}")
    points = points_of({n: listed(f"hyperparams[{n!r}]", v) for n, v in hyperparams.items()})
    optimizers = _optimizers(make_optimizer, points)
    members = members_of(points, seeds, options.get("run_dir"), optimizer=optimizers)

    obstacle = _obstacle_to_vmap(data, options, members)
    if vectorize and obstacle:
        raise ValueError(f"vectorize=True cannot go with {obstacle}; leave it out")
    if vectorize or (vectorize is None and not obstacle and jax.default_backend() != "cpu"):
        shared: dict[str, Any] = call.kwargs | {"seed": members[0].seed}
        return _fit_together(model, loss, data, FitOptions(**shared), members)

    def train(member: Member) -> Member:
        own: dict[str, Any] = options | {"seed": member.seed, "run_dir": member.folder}
        return dataclasses.replace(member, result=fit(model, loss, member.optimizer, data, **own))

    done = run_grid(members, train)
    for place, member in enumerate(done.members):
        if jax.process_index() == 0 and member.folder and member.folder.is_dir():
            # This is what `read_study` cannot learn from the run that `fit` has left.
            record = {name: getattr(member, name) for name in ("seed", "labels", "error")}
            record |= {"format_version": 1, "place": place, "settings": plain_settings(member)}
            for name in ("compile_seconds", "epoch_seconds"):
                record[name] = getattr(member.result, name, None)
            write_atomically(member.folder / MEMBER_FILE, json_text(record).encode())
    return done


# The members of a sweep, a study or an experiment: their labels, folders and order of training


def points_of(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Returns every combination of the axes' values, with the last axis changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def listed(what: str, values: Iterable[Any]) -> list[Any]:
    """Returns the values of one axis, and refuses an empty axis or a repeated value."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or a range, got {values!r}")
    found = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if not found:
        raise ValueError(f"{what} is empty; list at least one value")
    if len(set(map(repr, found))) < len(found):
        shown = as_text(found, what)
        raise ValueError(f"{what} has a value twice, which would count one run as two: {shown}")
    return found


def members_of(
    points: list[dict[str, Any]],
    seeds: Iterable[int],
    run_dir: str | os.PathLike[str] | None,
    **fields: list[Any],
) -> list[Member]:
    """Makes a member for each point with each seed. `fields` have a value for each point."""
    seeds = [check_seed(seed) for seed in listed("seeds", seeds)]
    members: list[Member] = []
    former: dict[str, str] = {}  # For each folder's name, the one that earlier releases gave it.
    labels = labels_of(points)
    spelled = labels_of(points, lambda value, _: str(value))
    for (index, point), seed in itertools.product(enumerate(points), seeds):
        # A folder is named by value and not by place, so that a grid can resume with more values.
        name = _folder_name(*labels[index].items(), ("seed", seed))
        # purenet 0.1 and 0.2 spelled a secret in that name, and left out a setting named seed.
        former[name] = _folder_name(*(spelled[index] | {"seed": str(seed)}).items())
        own = {field: values[index] for field, values in fields.items()}
        own["labels"] = {axis: printable(label) for axis, label in labels[index].items()}
        own["folder"] = None if run_dir is None else Path(run_dir, name).expanduser()
        members.append(Member(seed=seed, hyperparams=dict(point), **own))
    if run_dir is not None and len(set(map(str.lower, former))) < len(members):
        raise ValueError("two members would get one folder; give their values distinct names")
    for folder in (member.folder for member in members if member.folder):
        if former[folder.name] not in former and not folder.exists():
            with contextlib.suppress(FileNotFoundError):
                folder.with_name(former[folder.name]).rename(folder)
    return members


def labels_of(
    points: Sequence[Mapping[str, Any]], text: Callable[[Any, str], str] = as_text
) -> list[dict[str, str]]:
    """Returns the values' names if those tell them apart in any process, else `#0`, `#1`, ..."""
    axes = {}
    for axis in points[0]:
        values = [point[axis] for point in points]
        distinct = list(dict.fromkeys(map(repr, values)))
        names = [
            getattr(v, "__name__", None) or without_absolute_paths(text(v, axis)) for v in values
        ]
        if len(set(names)) != len(distinct) or any(" at 0x" in name for name in names):
            names = [f"#{distinct.index(repr(value))}" for value in values]
        axes[axis] = names
    return [{name: axes[name][n] for name in point} for n, point in enumerate(points)]


def _folder_name(*settings: tuple[str, object]) -> str:
    text = "_".join(f"{name} {label}" for name, label in settings)
    name = re.sub(r"[^\w.+-]+", "-", text.replace(", ", "_"))
    if len(encoded := name.encode()) <= _LONGEST_NAME:
        return name
    return f"{name[:40]}-{hashlib.sha256(encoded).hexdigest()[:12]}-{name[-20:]}"


def run_grid(
    members: list[Member],
    train: Callable[[Member], Member],
    say: Callable[[str], None] | None = None,
) -> Sweep:
    """Trains the members in turn, so each has the bits of a run by itself.

    `train` returns its member with the result. A member whose loss blows up stops no other.
    A member is named by `say`, or else above its progress, if it shows any.
    """
    done: dict[Member, Member] = {}
    # Runs that have begun come first, so that a refused resume costs no new run's training.
    ordered = sorted(members, key=lambda member: not (member.folder and member.folder.exists()))
    for number, member in enumerate(ordered, 1):
        if say:
            say(f"\n{member.title} ({number} of {len(members)})")
        before = HEADING.set(None if say else f"member {number}/{len(members)}: {member.title}")
        try:
            done[member] = train(member)
        except NonFiniteLossError as error:
            done[member] = dataclasses.replace(member, error=str(error))
        except Exception as error:
            error.add_note(f"This was in the run of {member.title}.")
            raise
        finally:
            HEADING.reset(before)
    return Sweep([done[member] for member in members])


# Optimizers that keep their hyper-parameters in their state, so one program serves all values


def _optimizers(make: Callable[..., Any], points: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Makes each point's optimizer. Those that differ in floats alone share their `update`."""
    plain = [make(**point) for point in points]
    for optimizer in itertools.chain(*map(stages, plain)):
        check_optimizer(optimizer)
    # Whole numbers count too, beside a float: [0, 0.1] is a list of floats.
    numeric = [name for name in points[0] if all(isinstance(p[name], int | float) for p in points)]
    floats = [name for name in numeric if any(isinstance(p[name], float) for p in points)]
    if not floats:
        return plain
    rules: dict[tuple[Any, ...], _Rule] = {}

    def carrying(point: Mapping[str, Any], stage: int) -> optax.GradientTransformation:
        fixed = {name: value for name, value in point.items() if name not in floats}
        rule = rules.setdefault((stage, *map(id, fixed.values())), _Rule(make, fixed, stage))
        values = {name: float(point[name]) for name in floats}
        return optax.GradientTransformationExtraArgs(functools.partial(rule.init, values), rule)

    try:
        for point in points:
            given = {name: float(point[name]) for name in floats}
            jax.eval_shape(functools.partial(_try_out, make, point), given)
    except (jax.errors.JAXTypeError, TypeError):
        warnings.warn(
            f"make_optimizer needs {' or '.join(floats)} as a Python number, so each value is "
            "compiled apart; optax.scale(rate) after an optimizer of rate 1 compiles once",
            stacklevel=3,
        )
        return plain
    optimizers = []
    for point, made in zip(points, plain, strict=True):
        ladder = [carrying(point, stage) for stage in range(len(stages(made)))]
        optimizers.append(ladder[0] if hasattr(made, "update") else ladder)
    return optimizers


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """An `update` whose state is `(hyper-parameters, the optimizer's own state)`."""

    make: Callable[..., Any]
    fixed: Mapping[str, Any]
    stage: int

    def init(self, values: Mapping[str, float], params: Any) -> Any:
        arrays = {name: jnp.asarray(value, float) for name, value in values.items()}
        return arrays, jax.tree.map(jnp.asarray, self._made(values).init(params))

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        values, inner = state
        updates, new = self._made(values).update(updates, inner, params, **extra)
        # An array, unlike a Python float, would widen a state of bfloat16.
        return updates, (values, jax.tree.map(lambda a, b: a.astype(b.dtype), new, inner))

    def _made(self, values: Mapping[str, Any]) -> Any:
        return stages(self.make(**self.fixed, **values))[self.stage]


def _try_out(make: Callable[..., Any], point: Mapping[str, Any], traced: Mapping[str, Any]) -> None:
    """Takes a step with traced values. It raises if `make` needs them as Python numbers."""
    params = {"weight": jnp.ones((2, 2))}
    for optimizer in stages(make(**{**point, **traced})):
        # A schedule looks at its values only in a step. A mask may not suit these stand-ins.
        with contextlib.suppress(ValueError, KeyError):
            state = optimizer.init(params)
            updated(optimizer, state, params, params, jnp.ones(()), lambda p: p["weight"].sum())


# All members in one program, under `vmap`


def _obstacle_to_vmap(data: Data, options: Mapping[str, Any], members: list[Member]) -> str | None:
    """Names what keeps these members from training together, if anything does."""
    for name in _IN_TURN:
        if options.get(name) not in (None, False):
            return name
    if not all(hasattr(member.optimizer, "update") for member in members):
        return "a ladder"
    if len({member.optimizer.update for member in members}) > 1:
        return "hyper-parameters that change the program"
    return None if fits_on_the_device(as_data(data, pairs=True)) else "streamed data"


def _fit_together(
    model: Layer, loss: Measure, data: Data, options: FitOptions, members: list[Member]
) -> Sweep:
    """A member that has stopped or failed is carried along, and what it computes is dropped."""
    jobs: list[Job] = []
    is_shared = options.params is not None  # One copy of the frozen weights then serves all.
    for member in members:
        options = dataclasses.replace(options, seed=member.seed)
        jobs.append(job := fit_job(model, loss, member.optimizer, data, options))
        if is_shared:
            weights = {"params": job.start.params, "state": job.start.state}
            weights = joined(weights, job.constants) if job.constants else weights
            options = dataclasses.replace(options, params=weights["params"], state=weights["state"])
    loops, plan = [Loop(job) for job in jobs], jobs[0].plan
    plan = dataclasses.replace(plan, order=_StackedOrder([job.plan.order for job in jobs]))
    states = _stacked([job.start for job in jobs])
    frozen = jobs[0].constants if is_shared else _stacked([job.constants for job in jobs])
    going = dict(enumerate(loops))
    members = list(members)
    step = 0
    with Progress(options.progress, plan, len(members)) as display:
        display.compiling()
        feed = feed_for(plan.examples, plan.devices, stream=False)
        run_all = functools.partial(_run_all, None if is_shared else 0)
        dispatcher = Dispatcher(plan, jobs[0].step, states, frozen, feed, run_all)
        while going:
            before, last = step, plan.next_record(step)
            started = time.perf_counter()
            pieces = []
            display.start(before, before, last)
            for newest, piece in dispatcher.dispatches(states, before, last):
                states, step = newest, step + len(piece)
                pieces.append(piece)
                display.advance(step, {"loss": piece[..., 0].mean()})
            seconds = time.perf_counter() - started
            values = np.concatenate(pieces)  # (steps, members, values of a step)
            losses = []
            for number, loop in list(going.items()):
                loop.state.open_seconds = seconds / len(members)
                loop.state.compile_seconds = dispatcher.compile_seconds / len(members)
                try:
                    loop.advance(jax.tree.map(lambda a, n=number: a[n], states), values[:, number])
                    losses.append(loop.record().record["loss"])
                    if loop.state.goes_on(plan.steps):
                        continue
                    end: Any = {"result": fit_result(loop.outcome())}
                except NonFiniteLossError as error:
                    loop.name_the_cause(error)
                    end = {"error": str(error)}
                members[number] = dataclasses.replace(members[number], **end)
                del going[number]
            display.end({"mean loss": float(np.mean(losses or [np.nan]))}, seconds)
    return Sweep(members)


class _StackedOrder(Order):
    """The members' orders of examples as one. Its blocks are (steps, members, batch)."""

    def __init__(self, orders: list[Order]) -> None:
        super().__init__(**dataclasses.asdict(orders[0]))
        self._orders = orders

    def blocks(self, epoch: int) -> list[np.ndarray]:
        each = (order.blocks(epoch) for order in self._orders)
        return [np.stack(same, 1) for same in zip(*each, strict=True)]


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _run_all(frozen_axis: int | None, step: Step, *arguments: Any) -> Any:
    axes = 0, None, 1, None, None, frozen_axis
    return jax.vmap(functools.partial(run_steps, step), axes, (0, 1))(*arguments)
