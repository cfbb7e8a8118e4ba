"""`jit` with the compiler options that repeatable bits need."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def compiler_options(platform: str, *, deterministic: bool) -> dict[str, Any]:
    # Only on a GPU does XLA time kernels to choose among them, or sum with atomics.
    return {"xla_gpu_deterministic_ops": True} if deterministic and platform == "gpu" else {}


@functools.cache
def jitted(function: Callable[..., Any], *, deterministic: bool) -> Any:
    """`function` under `jit`, its first argument static. Made on first use: it starts a device."""
    options = compiler_options(jax.default_backend(), deterministic=deterministic)
    return jax.jit(function, static_argnums=0, compiler_options=options or None)
