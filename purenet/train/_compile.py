"""`jit` with the compiler options that a GPU needs, for repeatable bits and for few launches."""

import functools
from collections.abc import Callable
from typing import Any

import jax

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


@functools.cache
def jitted(function: Callable[..., Any], **wishes: bool) -> Any:
    """`function` under `jit`, its first argument static. `wishes` go to `compiler_options`.

    It is made on first use and not at import, because asking for the platform starts a device.
    """
    options = compiler_options(jax.default_backend(), **wishes)
    return jax.jit(function, static_argnums=0, compiler_options=options or None)
