"""Grids of runs: their members, their table of means, and `sweep`, which makes one of `fit`.

`run_grid` trains the members of a sweep, a study or an experiment in turn. A sweep can also train
all its members at once, under `vmap`.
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
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet.core import as_data, check_seed, joined, write_atomically
from purenet.layers import Layer
from purenet.report import Interval, Row, table_html, table_text
from purenet.runs import json_text
from purenet.text import as_text, printable, without_absolute_paths, without_secrets
from purenet.train._device_loop import Step, run_steps
from purenet.train._dispatch import Dispatcher, feed_for, fits_on_the_device
from purenet.train._fit import fit
from purenet.train._fit_job import FitOptions, fit_job, fit_result
from purenet.train._job import Job
from purenet.train._loop import Loop
from purenet.train._measures import Measure
from purenet.train._plan import Data, Order
from purenet.train._progress import Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._update import check_optimizer, stages, updated

if TYPE_CHECKING:
    import pandas as pd

MEMBER_FILE = "member.json"
_LONGEST_NAME = 255
_Text = Callable[[Any, str], str]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Member:
    """One run of many. Of a sweep, `pn.fit(..., member.optimizer, seed=member.seed)` repeats it."""

    seed: int
    hyperparams: dict[str, Any]
    labels: dict[str, str] = dataclasses.field(repr=False)
    """The hyper-parameters as text that is fit to print and to pass on."""
    optimizer: Any = dataclasses.field(default=None, repr=False)
    settings: Any = dataclasses.field(default=None, repr=False)
    """In a study, what `train` was given."""
    stored_settings: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """In a study, all the settings by name, as the run's manifest has them."""
    folder: Path | None = None
    result: Any = dataclasses.field(default=None, repr=False)
    """A `Result`, or in a study perhaps a `LoopResult`. From `read_study` it has no weights."""
    test_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    """The scores of a study's `Outcome`, as `test_accuracy` and so on."""
    error: str | None = None
    """If it has no result: where its loss or weights stopped being finite."""

    @property
    def title(self) -> str:
        named = {**self.labels, "seed": self.seed}
        return ", ".join(f"{name} {label}" for name, label in named.items())

    @property
    def scores(self) -> dict[str, float]:
        """The scores of the epoch that the result's weights are from, and the test scores."""
        return {} if self.result is None else self.result.scores | self.test_scores


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The members of a sweep or a study. Print it for a table of their means over the seeds."""

    members: list[Member]
    """In the order of the grid, with the seeds changing fastest."""

    @property
    def table(self) -> list[Row]:
        """A row for each combination, with each score's mean and Student's 95% interval."""
        groups: dict[tuple[str, ...], list[Member]] = {}
        for member in self.members:
            groups.setdefault(tuple(member.labels.values()), []).append(member)
        return list(map(_row, groups.values()))

    def to_frame(self) -> "pd.DataFrame":
        """Returns a pandas frame with a row for each run: its settings, `seed` and its scores.

            study.to_frame().groupby("width")["test_accuracy"].mean()

        A setting that has another column's name becomes `settings.loss` and so on. Secrets are
        hidden. A run that failed has NaN scores, and adds the column `error`. A score named `seed`
        or `error` keeps its name, and the run's own column is then `run.seed` or `run.error`.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError("to_frame needs a package: pip install pandas") from error
        scores = {name for member in self.members for name in member.scores}
        seed, error_name = (f"run.{name}" if name in scores else name for name in ("seed", "error"))
        taken = {"seed", "error", *scores}
        rows = [
            {f"settings.{n}" if n in taken else n: v for n, v in _plain_settings(member).items()}
            | {seed: member.seed, **member.scores}
            | ({error_name: member.error} if member.error else {})
            for member in self.members
        ]
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        return table_text(self.table, {m.title: m.error for m in self.members if m.error})

    def _repr_html_(self) -> str:
        return table_html(self.table, {m.title: m.error for m in self.members if m.error})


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
    optimizers = [{"optimizer": optimizer} for optimizer in _optimizers(make_optimizer, points)]
    members = members_of(points, optimizers, seeds, options.get("run_dir"))

    obstacle = _obstacle_to_vmap(data, options, members)
    if vectorize and obstacle:
        raise ValueError(f"vectorize=True cannot go with {obstacle}; leave it out")
    if vectorize or (vectorize is None and not obstacle and jax.default_backend() != "cpu"):
        shared: dict[str, Any] = call.kwargs | {"seed": members[0].seed}
        return _fit_together(model, loss, data, FitOptions(**shared), members)

    def train(member: Member) -> Member:
        own: dict[str, Any] = options | {"seed": member.seed, "run_dir": member.folder}
        return dataclasses.replace(member, result=fit(model, loss, member.optimizer, data, **own))

    say = Progress(call.kwargs["progress"]).say
    done = run_grid(members, train, lambda m, n: say(f"member {n}/{len(members)}: {m.title}"))
    for place, member in enumerate(done.members):
        if member.folder and member.folder.is_dir() and jax.process_index() == 0:
            record = {name: getattr(member, name) for name in ("seed", "labels", "error")}
            record |= {"format_version": 1, "place": place, "settings": _plain_settings(member)}
            for name in ("compile_seconds", "epoch_seconds"):
                record[name] = getattr(member.result, name, None)
            write_atomically(member.folder / MEMBER_FILE, json_text(record).encode())
    return done


def points_of(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Returns every combination of the axes' values, with the last axis changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def run_grid(
    members: list[Member],
    train: Callable[[Member], Member],
    announce: Callable[[Member, int], None] = lambda *_: None,
) -> Sweep:
    """Trains the members in turn, so each has the bits of a run by itself.

    `train` returns its member with the result. A member whose loss blows up stops no other.
    """
    done: dict[Member, Member] = {}
    # Runs that have begun come first, so that a refused resume costs no new run's training.
    for member in sorted(members, key=lambda m: not (m.folder and m.folder.exists())):
        announce(member, len(done) + 1)
        try:
            done[member] = train(member)
        except NonFiniteLossError as error:
            done[member] = dataclasses.replace(member, error=str(error))
        except Exception as error:
            error.add_note(f"This was in the run of {member.title}.")
            raise
    return Sweep([done[member] for member in members])


def members_of(
    points: Sequence[Mapping[str, Any]],
    own: Sequence[Mapping[str, Any]],
    seeds: Iterable[int],
    run_dir: str | os.PathLike[str] | None,
) -> list[Member]:
    """Makes a member for each point with each seed. `own` has more fields for each point."""
    seeds = [check_seed(seed) for seed in listed("seeds", seeds)]
    labels = _labels(points, as_text)
    shown = [{name: printable(label) for name, label in each.items()} for each in labels]
    members = [
        Member(seed=seed, hyperparams=dict(point), labels=shown[n], **own[n])
        for n, point in enumerate(points)
        for seed in seeds
    ]
    if run_dir is None:
        return members
    # A folder is named by value and not by place, so that a grid can resume with more values.
    names = [_folder_name(each, seed) for each in labels for seed in seeds]
    if len(set(map(str.lower, names))) < len(names):
        raise ValueError(
            "two members would get one folder; give hyperparams distinct names or numbers"
        )
    folders = [Path(run_dir, name) for name in names]
    # purenet 0.1 and 0.2 spelled a secret in a folder's name.
    spelled = _labels(points, lambda value, _: str(value))
    former = [_folder_name(each, seed) for each in spelled for seed in seeds]
    for name, folder in zip(former, folders, strict=True):
        if name not in names and not folder.exists():
            with contextlib.suppress(FileNotFoundError):
                folder.with_name(name).rename(folder)
    return [dataclasses.replace(m, folder=f) for m, f in zip(members, folders, strict=True)]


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


def _folder_name(labels: dict[str, str], seed: int) -> str:
    title = Member(seed=seed, hyperparams={}, labels=labels).title
    name = re.sub(r"[^\w.+-]+", "-", title.replace(", ", "_"))
    if len(encoded := name.encode()) <= _LONGEST_NAME:
        return name
    return f"{name[:40]}-{hashlib.sha256(encoded).hexdigest()[:12]}-{name[-20:]}"


def _labels(points: Sequence[Mapping[str, Any]], text: _Text) -> list[dict[str, str]]:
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


def _plain_settings(member: Member) -> dict[str, Any]:
    """Returns its settings as values to group by. A label stands for an object or a secret."""

    def plain(name: str, value: Any) -> Any:
        parts = tuple(value) if isinstance(value, list | tuple) else (value,)
        is_plain = all(isinstance(part, str | int | float | None) for part in parts)
        if not is_plain or without_secrets(value, name) != value:
            return member.labels.get(name) or as_text(value, name)
        return parts if isinstance(value, list) else value

    return {n: plain(n, v) for n, v in (member.stored_settings or member.hyperparams).items()}


def _row(members: Sequence[Member]) -> Row:
    scores = [member.scores for member in members if member.result is not None]
    names = [name for first in scores[:1] for name in first if all(name in own for own in scores)]
    return Row(
        hyperparams=members[0].hyperparams,
        labels=members[0].labels,
        count=len(scores),
        failed=len(members) - len(scores),
        scores={name: Interval.of([own[name] for own in scores]) for name in names},
    )


# Optimizers that keep their hyper-parameters in their state, so one program serves all values


def _optimizers(make: Callable[..., Any], points: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Makes each point's optimizer. Those that differ in floats alone share their `update`."""
    plain = [make(**point) for point in points]
    for made in plain:
        for optimizer in stages(made):
            check_optimizer(optimizer)
    # Whole numbers count too, beside a float: [0, 0.1] is a list of floats.
    floats = [
        name
        for name in points[0]
        if all(isinstance(point[name], int | float) for point in points)
        and any(isinstance(point[name], float) for point in points)
    ]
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
    return [
        carrying(point, 0)
        if hasattr(made, "update")
        else [carrying(point, stage) for stage in range(len(made))]
        for point, made in zip(points, plain, strict=True)
    ]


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
    for name in (
        "run_dir",
        "resume",
        "notes",
        "tensorboard",
        "on_epoch",
        "on_steps",
        "stream",
        "mesh",
    ):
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
    going, step, members = dict(enumerate(loops)), 0, list(members)
    with Progress(options.progress, plan, len(members)) as display:
        display.compiling()
        feed = feed_for(plan.examples, plan.devices, stream=False)
        run_all = functools.partial(_run_all, None if is_shared else 0)
        dispatcher = Dispatcher(plan, jobs[0].step, states, frozen, feed, run_all)
        while going:
            before, last, started, pieces = step, plan.next_record(step), time.perf_counter(), []
            display.start(before, before, last)
            for newest, piece in dispatcher.dispatches(states, before, last):
                states, step = newest, step + len(piece)
                pieces.append(piece)
                display.advance(step, {"loss": piece[..., 0].mean()})
            seconds, values, losses = time.perf_counter() - started, np.concatenate(pieces), []
            for number, loop in list(going.items()):
                loop.state.counters.open_seconds = seconds / len(members)
                loop.state.counters.compile_seconds = dispatcher.compile_seconds / len(members)
                try:
                    loop.advance(jax.tree.map(lambda a, n=number: a[n], states), values[:, number])
                    losses.append(loop.record().record["loss"])
                    if loop.state.goes_on(plan.steps):
                        continue
                    end: Any = {"result": fit_result(loop.outcome())}
                except NonFiniteLossError as error:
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
