"""`sweep`: `fit` on a grid of seeds and the optimizer's hyper-parameters.

Its members train in turn, or all at once under `vmap`. Either way, floats share one compiled step.
"""

import contextlib
import dataclasses
import functools
import inspect
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet.core import as_data, joined
from purenet.layers import Layer
from purenet.report import Member, Sweep
from purenet.train._device_loop import Step, run_steps
from purenet.train._dispatch import Dispatcher, feed_for, fits_on_the_device
from purenet.train._fit import fit
from purenet.train._fit_job import FitOptions, fit_job, fit_result
from purenet.train._grid import listed, members_of, points_of, run_grid, write_member_files
from purenet.train._job import Job
from purenet.train._loop import Loop
from purenet.train._measures import Measure
from purenet.train._plan import Data, Order
from purenet.train._progress import Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._update import check_optimizer, stages, updated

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

    done = run_grid(members, train)
    if jax.process_index() == 0:
        write_member_files(done)
    return done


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
