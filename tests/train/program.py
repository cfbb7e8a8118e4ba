"""A training program for the tests that need real processes. It prints its result as JSON."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import optax

import purenet as pn
from tests.train.problems import METRICS, MODEL, SGD, stripes


def command(*arguments):
    return [sys.executable, "-m", "tests.train.program", *map(str, arguments)]


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command(*arguments), cwd=Path(__file__).parents[2], env=environment, **pipes
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def train_on_a_ladder(**options):
    """Shuffling, dropout, BatchNorm, a short last batch, and a turn at epoch 10 or later."""
    return pn.fit(
        MODEL,
        pn.losses.cross_entropy,
        [optax.adam(3e-2), optax.sgd(0.05, momentum=0.9)],
        stripes(57),
        batch_size=8,
        epochs=60,
        validation=stripes(8, seed=1),
        stop=pn.Stop(patience=32, min_improvement=0.5, min_epochs=10),
        steps_per_dispatch=1,
        checkpoint_seconds=0,
        **options,
    )


def train_with_sgd(data=None, **options):
    """Three full batches and an odd one."""
    options = {"batch_size": 8, "epochs": 3, "validation": stripes(11, seed=1)} | options
    data = stripes(27) if data is None else data
    return pn.fit(MODEL, pn.losses.cross_entropy, SGD, data, metrics=METRICS, **options)


def summary(result):
    weights = jax.tree.leaves((result.params, result.state))
    return {
        "weights": np.concatenate([np.ravel(leaf) for leaf in weights]).tolist(),
        "step_losses": result.step_losses.tolist(),
        "history": result.history,
        "turns": result.turns,
    }


def arrange_death(seed):
    """Even seeds die inside one of the next saves; odd ones, a random while after it."""
    chance, fsync = random.Random(seed), os.fsync
    calls = iter(range(chance.randrange(8, 100), -(10**9), -1))

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def flush(descriptor):
        if next(calls) == 0:
            threading.Timer(chance.uniform(0, 0.01), die).start() if seed % 2 else die()
        fsync(descriptor)

    os.fsync = flush


class Counted:
    """A source that counts the items which training reads."""

    def __init__(self):
        self.images, self.labels = stripes(27)
        self.reads = 0

    def __len__(self):
        return 27

    def __getitem__(self, number):
        self.reads += threading.current_thread() is not threading.main_thread()
        return self.images[number], self.labels[number]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("run_dir")
    parser.add_argument("--cache")
    for flag in ("--die", "--port", "--process", "--die-after-epoch"):
        parser.add_argument(flag, type=int)
    flags = parser.parse_args()
    if flags.cache:
        jax.config.update("jax_compilation_cache_dir", flags.cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if flags.die is not None:
        arrange_death(flags.die)
    options = {"run_dir": flags.run_dir, "resume": True}
    if flags.port is None:
        print(json.dumps(summary(train_on_a_ladder(**options))))
        return

    def on_epoch(end):
        if end.record["epoch"] == flags.die_after_epoch:
            os.kill(os.getpid(), signal.SIGKILL)

    address = f"127.0.0.1:{flags.port}"
    jax.distributed.initialize(address, 2, flags.process, coordinator_bind_address=address)
    mesh, source = jax.make_mesh((2,), ("data",)), Counted()
    result = train_with_sgd(source, mesh=mesh, on_epoch=on_epoch, **options)
    print(json.dumps(summary(result) | {"reads": source.reads}))


if __name__ == "__main__":
    main()
