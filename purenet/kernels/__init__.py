"""Convolution, pooling, attention and elementwise folds on bare, channels-last arrays.

Each op has a plain XLA reference and faster paths for CPUs and GPUs, and works under every JAX
transform. Nothing here needs purenet's layers, so Flax and Equinox models can call it.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Never late: the settings join the key of JAX's caches, which is unsafe while a thread uses them.
from purenet.kernels._settings import (
    Choice,
    Choices,
    NoKernelError,
    batch_axis,
    current_implementation,
    default_device,
    determinism,
    emulate,
    implementation,
    pin,
)

if TYPE_CHECKING:  # Those that `__all__` lacks are for the other parts of purenet.
    from purenet.kernels._explain import checks_kernels, explain, tune
    from purenet.kernels._primitive import primitive
    from purenet.kernels._sharding import vary_alike
    from purenet.kernels._window import (
        Padding,
        Sizes,
        per_axis,
        reach,
        transposed_padding,
        window_over,
    )
    from purenet.kernels.convolution import conv, conv_relu_pool, conv_transpose
    from purenet.kernels.dot_attention import attend, attention, quarantined
    from purenet.kernels.fold import combine
    from purenet.kernels.pooling import avg_pool, max_pool

__all__ = [
    "Choice",
    "Choices",
    "NoKernelError",
    "attention",
    "avg_pool",
    "batch_axis",
    "combine",
    "conv",
    "conv_relu_pool",
    "conv_transpose",
    "current_implementation",
    "determinism",
    "emulate",
    "explain",
    "implementation",
    "max_pool",
    "pin",
    "tune",
]

_IMPORTED_ON_FIRST_USE = {
    "_explain": ("checks_kernels", "explain", "tune"),
    "_primitive": ("primitive",),
    "_sharding": ("vary_alike",),
    "_window": ("Padding", "Sizes", "per_axis", "reach", "transposed_padding", "window_over"),
    "convolution": ("conv", "conv_relu_pool", "conv_transpose"),
    "dot_attention": ("attend", "attention", "quarantined"),
    "fold": ("combine",),
    "pooling": ("avg_pool", "max_pool"),
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for home, names in _IMPORTED_ON_FIRST_USE.items():
            if name in names:
                module = importlib.import_module(f"{__name__}.{home}")
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
