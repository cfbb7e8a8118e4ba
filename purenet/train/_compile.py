"""The compiler options that a GPU needs, for repeatable bits and for few launches."""

from collections.abc import Callable
from typing import Any

import jax

from purenet.core import Program

# By default XLA keeps loops and cuDNN's convolutions out of its CUDA graphs.
_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CUDNN,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE,CONVOLUTION"
    ),
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
}


def compiler_options(
    platform: str, *, deterministic: bool, cuda_graph: bool = False
) -> dict[str, Any]:
    if platform != "gpu":
        return {}
    # Only on a GPU does XLA time kernels to choose among them, or sum with atomics.
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if deterministic else {}
    return options | _CUDA_GRAPH if cuda_graph else options


def program(function: Callable[..., Any], **wishes: bool) -> Program:
    """`function` for the device at hand. `wishes` go to `compiler_options`."""
    return Program(function, compiler_options(jax.default_backend(), **wishes))
