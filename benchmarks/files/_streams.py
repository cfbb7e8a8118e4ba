"""`fit` on the same pictures as arrays, as a memory map, and as a random-access source."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import purenet as pn
from benchmarks._machine import jax_facts, peak_resident_bytes
from benchmarks._worker import Turns
from benchmarks.files import _layout
from benchmarks.step import _purenet
from benchmarks.step._job import CLASS_COUNT, Job


class _Source:
    """Reads each picture from the file when it is asked for, and keeps none."""

    def __init__(self, path: Path, labels: np.ndarray) -> None:
        mapped = np.load(path, mmap_mode="r")  # Only for what its header says.
        self._start, self._shape, self._size = mapped.offset, mapped.shape[1:], mapped.strides[0]
        self._file, self._labels = path.open("rb", buffering=0), labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        content = os.pread(self._file.fileno(), self._size, self._start + number * self._size)
        return np.frombuffer(content, np.float32).reshape(self._shape), self._labels[number]


def opened(form: str, folder: str) -> Any:
    path, labels = Path(folder, _layout.NPY_PICTURES), np.load(Path(folder, _layout.NPY_LABELS))
    if form == "source":
        return _Source(path, labels)
    return np.load(path, mmap_mode="r" if form == "memory map" else None), labels


def run(turns: Turns, *, form: str, folder: str, count: int, job: dict[str, Any] | None) -> None:
    """Without a job, one epoch of a model so cheap that the reading is all there is to see."""
    data = opened(form, folder)
    if job is not None:
        return _purenet.take_turns(turns, Job(**job), data)
    model, batch_size = pn.Sequential([pn.Flatten(), pn.Dense(CLASS_COUNT)]), 128
    jax.devices()
    turns.start()
    result = pn.fit(
        model,
        pn.losses.cross_entropy,
        optax.adam(1e-3),
        data,
        batch_size=batch_size,
        epochs=1,
        progress=False,
    )
    if len(result.step_losses) != math.ceil(count / batch_size):
        raise ValueError(f"it took {len(result.step_losses):,} steps for {count:,} examples")
    turns.report(
        result.train_seconds,
        jax_facts("purenet"),
        resident_bytes=peak_resident_bytes(),
        file_bytes=Path(folder, _layout.NPY_PICTURES).stat().st_size,
    )
