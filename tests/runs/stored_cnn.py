"""A run that a release stopped inside an epoch, and the call that made it.

`python -m tests.runs.stored_cnn FOLDER` stores one with the purenet at hand: the stopped run
in FOLDER/run, and what it resumes to in FOLDER/resumed.safetensors.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import purenet as pn
from tests.train.problems import after_each_dispatch

MODEL = pn.Sequential(
    [
        pn.Sequential([pn.Conv(3, (3, 3)), pn.BatchNorm(), jax.nn.relu], name="stem"),
        pn.Conv(4, (3, 3)),
        jax.nn.relu,
        pn.MaxPool((2, 2)),
        pn.Dropout(0.25),
        pn.Flatten(),
        pn.Dense(6, use_bias=False),
        pn.BatchNorm(),
        pn.Dense(3),
    ]
)
STOPPED_AT = 19
"""The step: the fourth of five in epoch 4, on the second of three optimizers."""


def examples(start, stop):
    """From whole numbers alone, so that no version of NumPy gives other pictures."""
    numbers = np.arange(start, stop)
    labels = numbers % 3
    noise = (numbers[:, None] * 37 + np.arange(36) ** 2 * 11 + numbers[:, None] ** 2) % 61
    pixels = noise.reshape(-1, 6, 6) + 48 * (np.arange(6)[:, None] // 2 == labels[:, None, None])
    return np.float32(pixels[..., None] / 128), np.int32(labels)


def fit(folder, **options):
    """Four full batches and a short one. No gain counts, so the turns hang on no rounding."""
    ladder = [
        optax.sgd(0.05, momentum=0.9),
        optax.adamw(1e-2, weight_decay=0.1),
        optax.sgd(0.01, momentum=0.5),
    ]
    return pn.fit(
        MODEL,
        pn.losses.cross_entropy,
        ladder,
        examples(0, 37),
        batch_size=8,
        epochs=20,
        seed=7,
        validation=examples(37, 49),
        metrics={"accuracy": pn.losses.accuracy},
        frozen="stem",
        average=0.8,
        stop=pn.Stop(patience=2, min_improvement=10.0),
        run_dir=folder,
        resume=folder is not None,
        **options,
    )


def outcome(result):
    names = "params", "state", "step_losses", "history", "best_epoch"
    return {name: getattr(result, name) for name in names}


def store(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        after_each_dispatch(
            patch, lambda n: n == STOPPED_AT and os.kill(os.getpid(), signal.SIGINT)
        )
        fit(folder / "run", steps_per_dispatch=1)
    (folder / "run" / ".lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        resumed = fit(shutil.copytree(folder / "run", Path(scratch, "run")))
    pn.save(folder / "resumed.safetensors", outcome(resumed))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
