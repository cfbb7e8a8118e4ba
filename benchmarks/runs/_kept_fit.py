"""One `fit`, with a clock on all that it does for `run_dir`.

That work has no public hook. It all passes through the methods of the private `Checkpoints`, so
those are wrapped.
"""

import collections
import contextlib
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
from purenet.train._checkpoints import Checkpoints

_PARTS = {  # The method: the measure that its time goes to
    "__init__": "opening_seconds",
    "restored": "opening_seconds",
    "begin": "opening_seconds",
    "note_kernels": "choices_seconds",
    "is_due": "in_epoch_seconds",
    "save": "in_epoch_seconds",
    "add": "epoch_end_seconds",
    "finish": "closing_seconds",
}


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._is_running = False

    @contextlib.contextmanager
    def on(self, part: str) -> Iterator[None]:
        """A method that another one calls counts as that one's time."""
        was_running, self._is_running, started = self._is_running, True, time.perf_counter()
        yield
        self._is_running = was_running
        self.seconds[part] += 0 if was_running else time.perf_counter() - started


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
    clocked = {name: clock.on(part)(getattr(Checkpoints, name)) for name, part in _PARTS.items()}
    jax.devices()
    with (
        mock.patch.multiple(Checkpoints, **clocked),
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
