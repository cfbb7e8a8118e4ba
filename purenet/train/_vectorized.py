"""All members of a sweep in one program, under `vmap`."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import as_data, joined
from purenet.train._device_loop import Step, run_steps
from purenet.train._dispatch import Dispatcher, feed_for, fits_on_the_device
from purenet.train._fit import FitOptions, fit_job, fit_result
from purenet.train._job import Job
from purenet.train._loop import Loop
from purenet.train._plan import Order
from purenet.train._progress import Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._sweep_table import Member


def obstacle(arguments: Mapping[str, Any], members: list[Member]) -> str | None:
    """What keeps these members from training together, if anything does."""
    for name in ("run_dir", "resume", "notes", "tensorboard", "on_epoch", "stream", "mesh"):
        if arguments[name] not in (None, False):
            return name
    if not all(hasattr(member.optimizer, "update") for member in members):
        return "a ladder"
    if len({member.optimizer.update for member in members}) > 1:
        return "hyper-parameters that change the program"
    return None if fits_on_the_device(as_data(arguments["data"], pairs=True)) else "streamed data"


def fit_together(arguments: Mapping[str, Any], members: list[Member]) -> list[Member]:
    """A member that has stopped or failed is carried along, and what it computes is dropped."""
    jobs: list[Job] = []
    is_shared = arguments["params"] is not None  # One copy of the frozen weights then serves all.
    keywords = dict(arguments)
    model, loss, _, data = map(keywords.pop, ("model", "loss", "optimizer", "data"))
    for member in members:
        options = FitOptions(**keywords | {"seed": member.seed})
        jobs.append(job := fit_job(model, loss, member.optimizer, data, options))
        if is_shared:
            weights = {"params": job.start.params, "state": job.start.state}
            keywords |= joined(weights, job.constants) if job.constants else weights
    loops, plan = [Loop(job) for job in jobs], jobs[0].plan
    plan = dataclasses.replace(plan, order=_Stacked([job.plan.order for job in jobs]))
    states = _stacked([job.start for job in jobs])
    frozen = jobs[0].constants if is_shared else _stacked([t.constants for t in jobs])
    going, step, members = dict(enumerate(loops)), 0, list(members)
    with Progress(arguments["progress"], plan, len(members)) as display:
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
    return members


class _Stacked(Order):
    """Its blocks are (steps, members, batch)."""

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
