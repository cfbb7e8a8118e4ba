"""PyTorch's device, set to the precision and determinism that JAX's contenders have."""

import os
from typing import Any

import torch

from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns


def prepare(turns: Turns, *, on_gpu: bool, deterministic: bool = False) -> str:
    """The name of the device that is JAX's too."""
    if not on_gpu:
        return "cpu"
    # Determinism needs it, and it is read only once, so it is set for whatever job comes later.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not torch.cuda.is_available():
        turns.decline("missing", "this build of PyTorch sees no GPU")
    # JAX's default. PyTorch's own is tf32 for convolutions only; on a CPU, "high" may be bf16.
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = not deterministic
    torch.use_deterministic_algorithms(deterministic)
    # A debugging aid that comes with determinism, at a launch for each allocation.
    torch.utils.deterministic.fill_uninitialized_memory = False
    return "cuda"


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def facts(device: str) -> dict[str, Any]:
    versions = {"versions": {"torch": torch.__version__}}
    if device == "cpu":
        return cpu_facts() | versions
    peak_bytes = torch.cuda.max_memory_allocated()
    return {"device": torch.cuda.get_device_name(), "peak_bytes": peak_bytes} | versions
