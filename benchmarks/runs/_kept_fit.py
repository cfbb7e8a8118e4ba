"""One `fit`, with a clock on all that it does for `run_dir`.

That work has no public hook. It all passes through the private `kept` and the keeper that it
yields, so those are wrapped. A call of the keeper that `_PARTS` lacks fails the turn.
"""

import collections
import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.step import _purenet
from benchmarks.step._job import Job
from purenet.train import _fit
from purenet.train.runs._keeper import kept

_PARTS = {  # The keeper's method: the measure that its time goes to
    "note_kernels": "choices_seconds",
    "is_due": "in_epoch_seconds",
    "save": "in_epoch_seconds",
    "after_epoch": "epoch_end_seconds",
    "finish": "closing_seconds",
}


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def on(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started


class _ClockedKeeper:
    def __init__(self, keeper: Any, clock: _Clock) -> None:
        self._keeper, self._clock = keeper, clock

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._keeper, name)
        return self._clock.on(_PARTS[name])(found) if callable(found) else found


@contextlib.contextmanager
def _clocked_kept(clock: _Clock, *arguments: Any, **options: Any) -> Iterator[tuple[Any, Any]]:
    with contextlib.ExitStack() as stack:
        with clock.on("opening_seconds"):
            keeper, standing = stack.enter_context(kept(*arguments, **options))
        yield keeper and _ClockedKeeper(keeper, clock), standing
        with clock.on("closing_seconds"):
            stack.close()


def run(
    turns: Turns,
    *,
    training: int,
    validation: int,
    epochs: int,
    parent: str | None,
    **settings: Any,
) -> None:
    """The run's folder is a new one in `parent`. For None it has none."""
    job, clock = Job(**settings), _Clock()
    data, held_out = job.random_data(training), job.random_data(validation)
    run_dir = parent and tempfile.mkdtemp(dir=parent)
    jax.devices()
    with (
        mock.patch.object(_fit, "kept", functools.partial(_clocked_kept, clock)),
        pn.kernels.implementation(job.kernels),
    ):
        turns.start()
        result = pn.fit(
            _purenet.build(job),
            pn.losses.cross_entropy,
            job.optax_optimizer(),
            data,
            batch_size=job.batch_size,
            epochs=epochs,
            validation=held_out,
            metrics={"accuracy": pn.losses.accuracy},
            run_dir=run_dir,
            progress=False,
        )
        seconds = turns.stop()
    _purenet.check(job, result.params, result.history[-1]["loss"])
    turns.report(
        seconds,
        jax_facts("purenet"),
        train_seconds=result.train_seconds,
        compile_seconds=result.compile_seconds,
        steps=len(result.step_losses),
        **clock.seconds,
    )
