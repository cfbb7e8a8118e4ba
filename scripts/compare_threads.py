"""Trains each network of the benchmark on 1, 2 and 13 threads, and compares the bits.

python -m scripts.compare_threads [NETWORK ...]
"""

import os
import subprocess
import sys

import optax

import purenet as pn
from benchmarks.networks import _purenet, catalogue
from purenet.kernels.native import bridge


def digest(name: str) -> str:
    """Of the weights after two steps with clipping, at the benchmark's own sizes."""
    network = catalogue.NETWORKS[name]
    job = catalogue.Job(network=name, width=network.width, batch_size=network.batch_size, steps=2)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-3))
    model, loss, data = _purenet.build(job), pn.losses.cross_entropy, job.random_data()
    result = pn.fit(
        model, loss, optimizer, data, batch_size=job.batch_size, epochs=1, progress=False
    )
    return pn.weights_sha256(result.params, result.state)[:16]


def digests(names: list[str], threads: int) -> list[str]:
    """XLA makes its pool once, so each number of threads takes a process, with no cache."""
    settings = {"PJRT_NPROC": str(threads), "JAX_ENABLE_COMPILATION_CACHE": "0"}
    command = [sys.executable, "-m", "scripts.compare_threads", "--child", *names]
    return subprocess.check_output(command, env=os.environ | settings, text=True).split()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        bridge.MOST_THREADS = int(os.environ["PJRT_NPROC"])
        print(*map(digest, sys.argv[2:]))
    else:
        names = sys.argv[1:] or list(catalogue.NETWORKS)
        rows = list(zip(names, *(digests(names, n) for n in (1, 2, 13)), strict=True))
        print(*(" ".join(row) for row in rows), sep="\n")
        sys.exit(any(len(set(row[1:])) > 1 for row in rows))
