"""All members of a sweep in one program, under `vmap`."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import as_examples, up_to_date
from purenet.train._device_loop import Task, run_steps
from purenet.train._epoch import Pace
from purenet.train._feed import fits_on_the_device
from purenet.train._plan import Plan, prepare
from purenet.train._progress import Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._standing import Standing
from purenet.train._sweep_table import Member

_SERIAL_ONLY = ("run_dir", "resume", "notes", "tensorboard", "on_epoch")


def obstacle(arguments: Mapping[str, Any], members: list[Member]) -> str | None:
    """What keeps these members from training together, if anything does."""
    for name in (*_SERIAL_ONLY, "stream", "mesh"):
        if arguments[name] not in (None, False):
            return name
    if not all(hasattr(member.optimizer, "update") for member in members):
        return "a ladder"
    if len({member.optimizer.update for member in members}) > 1:
        return "hyper-parameters that change the program"
    return None if fits_on_the_device(as_examples("data", arguments["data"])) else "streamed data"


def fit_together(arguments: Mapping[str, Any], members: list[Member]) -> list[Member]:
    """A member that has stopped or failed is carried along, and what it computes is dropped."""
    left_out = (*_SERIAL_ONLY, "checkpoint_seconds", "progress", "optimizer", "seed")
    shared = {name: value for name, value in arguments.items() if name not in left_out}
    runs = [prepare(**shared, optimizer=m.optimizer, seed=m.seed) for m in members]
    plan, errors = runs[0][0], dict[int, str]()
    data = jax.device_put(plan.examples.read(slice(None)))
    sizes, pace = plan.batch_sizes(), Pace(plan)
    states = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(s.train_state for _, s in runs))
    loop = plan.loop(functools.partial(_run_all, plan.task(0)))

    def going() -> dict[int, Standing]:
        standings = enumerate(standing for _, standing in runs)
        return {n: s for n, s in standings if n not in errors and s.goes_on(plan.epochs)}

    with Progress(arguments["progress"], epochs=plan.epochs, sizes=sizes * len(runs)) as display:
        display.compiling()
        started, zero = time.perf_counter(), np.int32(0)
        blanks = [(states, data, rows, zero, zero) for rows in _blocks(runs, None)]
        programs = [loop.compile(up_to_date(loop.jitted.trace, *b), *b) for b in blanks]
        compile_seconds, epoch = time.perf_counter() - started, 0
        while active := going():
            display.start_epoch(epoch := epoch + 1, 0)
            started, pieces = time.perf_counter(), []
            for run, rows in zip(programs, jax.device_put(_blocks(runs, epoch)), strict=True):
                for start, stop in pace.spans(rows.shape[1]):
                    sent = time.perf_counter()
                    states, values = run(states, data, rows, np.int32(start), np.int32(stop))
                    pieces.append(np.asarray(values)[:, start:stop].astype(np.float64))
                    pace.note(stop - start, time.perf_counter() - sent)
                    display.advance(sum(p.shape[1] for p in pieces), pieces[-1][..., 0].mean())
            seconds, values = time.perf_counter() - started, np.concatenate(pieces, 1)
            for number, standing in active.items():
                own = jax.tree.map(lambda leaf, number=number: leaf[number], states)
                standing.ledger.open_seconds = seconds / len(runs)
                standing.ledger.compile_seconds = compile_seconds / len(runs)
                try:
                    standing.advance(own, values[number])
                    _end_epoch(plan, standing, sizes)
                except NonFiniteLossError as error:
                    errors[number] = str(error)
            losses = [s.ledger.history[-1]["loss"] for n, s in active.items() if n not in errors]
            display.end_epoch({"mean loss": float(np.mean(losses or [np.nan]))}, seconds)
    return [
        _finished(member, standing, plan, errors.get(number))
        for number, (member, (_, standing)) in enumerate(zip(members, runs, strict=True))
    ]


def _run_all(task: Task, *arguments: Any) -> Any:
    return jax.vmap(functools.partial(run_steps, task), (0, None, 0, None, None))(*arguments)


def _blocks(runs: list[tuple[Plan, Standing]], epoch: int | None) -> list[np.ndarray]:
    """Each is (members, steps, batch)."""
    return [np.stack(same) for same in zip(*(plan.blocks(epoch) for plan, _ in runs), strict=True)]


def _end_epoch(plan: Plan, standing: Standing, sizes: np.ndarray) -> None:
    scores = dict(zip(dict(plan.measures), standing.means(sizes), strict=True))
    if plan.validates(standing.epoch):
        scores |= plan.validation_scores(*standing.weights)
    standing.end_epoch(scores)
    standing.ledger.reason = standing.judge(plan.stop)


def _finished(member: Member, standing: Standing, plan: Plan, error: str | None) -> Member:
    if error is None:
        try:
            return dataclasses.replace(member, result=standing.result(plan.stop, plan.start))
        except NonFiniteLossError as late:
            error = str(late)
    return dataclasses.replace(member, error=error)
