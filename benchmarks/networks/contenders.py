"""Who trains the catalogue's networks: each library, in each form that may be its fastest."""

import dataclasses
from collections.abc import Collection
from typing import Any

from benchmarks._contest import Contender
from benchmarks.networks.catalogue import Job

# A name begins with its library. The options go to that library's `run`.
_OPTIONS: dict[str, dict[str, Any]] = {
    "purenet": {},
    "purenet-no-graph": {"cuda_graph": False},
    "purenet-nondeterministic": {"deterministic": False},
    "purenet-micro-batches": {"option": "micro_batch_size"},
    "purenet-replicas": {"option": "replicas"},
    "purenet-log": {"option": "log"},
    "flax": {},
    "flax-scan": {"scanned": True},
    "flax-cuda-graph": {"scanned": True, "cuda_graph": True},
    "torch-nchw": {"channels_last": False},
    "torch-channels-last": {"channels_last": True},
    "torch-compile": {"channels_last": True, "mode": "default"},
    "torch-cuda-graph": {"channels_last": True, "mode": "reduce-overhead"},
}
NAMES = list(_OPTIONS)
GPU_ONLY = {"purenet-no-graph", "purenet-nondeterministic", "flax-cuda-graph", "torch-cuda-graph"}
_SCANNED_STEPS_ON_A_CPU = 2  # Each takes over a second, and XLA would unroll a loop of one.


def expand(wanted: Collection[str]) -> set[str]:
    """purenet always takes part, and "torch" stands for both eager layouts."""
    eager = ["torch-nchw", "torch-channels-last"] if "torch" in wanted else []
    return {"purenet", *wanted, *eager}


def select(wanted: Collection[str], job: Job) -> list[Contender]:
    """Those of `wanted` that suit the device and the network."""
    names = expand(wanted) if job.on_gpu else expand(wanted) - GPU_ONLY
    if job.rank < 2 and "torch-nchw" in names:  # Both layouts would be the same program.
        names.discard("torch-channels-last")
    return [_contender(name, job) for name in NAMES if name in names]


def _contender(name: str, job: Job) -> Contender:
    if name == "flax-scan" and not job.on_gpu:
        job = dataclasses.replace(job, steps=_SCANNED_STEPS_ON_A_CPU)
    library = name.partition("-")[0]
    return Contender(
        name=name,
        library=library,
        module=f"benchmarks.networks._{library}",
        settings=dataclasses.asdict(job) | _OPTIONS[name],
        repeats=job.steps,
    )
