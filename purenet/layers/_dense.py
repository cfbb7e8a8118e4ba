"""Dense; Flatten, which prepares images for it; and the mask of the kernels, for weight decay."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purenet import kernels
from purenet.core import Initializer, check_count, leaf_name, lecun_normal, wide_type
from purenet.kernels.routine import Kernels, Routine
from purenet.layers._adapters import adapter_dropout, kernel_and_adapter
from purenet.layers._checks import array_input, float_input
from purenet.layers._layer import Layer, Scope
from purenet.layers._padding import passes_lengths
from purenet.layers._simple import Dropout, biased


class Dense(Layer):
    """`x @ kernel + bias` over the last axis only: put `Flatten()` first for images.

    x: (..., inputs) -> (..., features). kernel: (inputs, features). bias: (features,).

    Args:
        features: the size of the output's last axis.
        use_bias: whether it has a bias.
        kernel_init: by default LeCun normal.
        bias_init: by default zeros.
    """

    features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    _passes_lengths = True

    def __post_init__(self) -> None:
        check_count("Dense's features", self.features)

    @passes_lengths
    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        if x.ndim == 0:
            raise ValueError("expected input of shape (..., inputs), got a scalar; use x[None]")
        bias_init = self.bias_init if self.use_bias else None
        return affine(scope, x, (x.shape[-1], self.features), self.kernel_init, bias_init)


class Flatten(Layer):
    """Keeps the first axis and joins the rest, row-major: (batch, ...) -> (batch, size)."""

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = array_input(x)
        if x.ndim == 0:
            raise ValueError("expected input of shape (batch, ...), got a scalar; use x[None]")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def decay_mask(params: Any) -> Any:
    """True for the leaves that take weight decay: kernels, embeddings and LoRA's two factors.

    It goes by their names. The usual `ndim > 1` would also decay attention's biases, and every
    norm under a `Repeat`.

        optimizer = optax.adamw(2e-5, mask=pn.decay_mask)
    """
    endings = ("kernel", "embedding", "lora_a", "lora_b")
    return jax.tree.map_with_path(lambda path, _: leaf_name(path).endswith(endings), params)


def affine(
    scope: Scope,
    x: jax.Array,
    shape: tuple[int, ...],
    kernel_init: Initializer,
    bias_init: Initializer | None,
    axes: int = 1,
) -> jax.Array:
    """The last `axes` axes of x times the layer's kernel and any adapter, plus any bias."""

    def bias() -> jax.Array | None:
        return scope.param("bias", shape[axes:], bias_init) if bias_init else None

    kernel, *adapter = kernel_and_adapter(scope, shape, kernel_init, axes)
    if not adapter:
        return _times(x, kernel, axes, bias).astype(x.dtype)
    y = _times(x, kernel, axes)
    if scope.train and adapter_dropout.value:
        x = scope.run("lora_dropout", Dropout(adapter_dropout.value), x)
    low = _times(x, adapter[0], axes).astype(x.dtype)
    return biased(y + _times(low, adapter[1], 1), bias()).astype(x.dtype)


def _times(
    x: jax.Array, kernel: jax.Array, axes: int, bias: Callable[[], jax.Array | None] = lambda: None
) -> jax.Array:
    """The bias is read last, as the digests of stored runs have it."""
    kernel, wide = kernel.astype(x.dtype), wide_type(x)
    # `load_torch` and the cache follow the axes through a trace under "xla". A reshape hides them.
    if kernels.current_implementation() == "xla":
        return biased(jnp.tensordot(x, kernel, axes, preferred_element_type=wide), bias())
    # As matrices: for a product over more axes, XLA's backward pass copies an operand transposed.
    rows, columns = x.shape[:-axes], kernel.shape[axes:]
    inputs = math.prod(kernel.shape[:axes])
    # On a mesh the rows keep their axes, since any of them may be split.
    mesh = jax.typeof(x).sharding.mesh
    joined = (math.prod(rows),) if mesh.empty or mesh.are_all_axes_manual else rows
    x, kernel = x.reshape(*joined, inputs), kernel.reshape(inputs, math.prod(columns))
    if not _Product().applies(x, kernel):
        y = jnp.dot(x, kernel, preferred_element_type=wide)
        return biased(y.reshape(*rows, *columns), bias())
    shift = [] if (values := bias()) is None else [values.ravel()]
    return _Product()(x.reshape(-1, inputs), kernel, *shift)[0].reshape(*rows, *columns)


class _Product(Routine):
    """Matrices x and kernel, and perhaps a bias -> `x @ kernel + bias` in x's dtype."""

    name = "dense"

    def plain(self, x: jax.Array, kernel: jax.Array, *bias: jax.Array) -> tuple[jax.Array]:
        y = jnp.dot(x, kernel, preferred_element_type=wide_type(x))
        return (biased(y, bias[0] if bias else None).astype(x.dtype),)

    def is_large(self, x: jax.Array, kernel: jax.Array) -> bool:
        """With few rows, copying the kernel would take as long as the product."""
        rows = x.size // len(kernel)
        return rows >= 192 and min(kernel.shape) >= 32 and rows * kernel.size >= 2**24

    def kernels(self) -> Kernels:
        from purenet.kernels.native.dense import Dense

        return Dense()
