"""Layers that slide a window over their input: convolutions and pools."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purenet import kernels
from purenet.core import Initializer, check_count, lecun_normal, wide_type
from purenet.layers._inputs import check_shape, float_input, named_inputs, padded_sequences
from purenet.layers._layer import Layer, Scope
from purenet.layers._simple import biased


def check_sizes(what: str, sizes: Any, otherwise: str = "") -> None:
    """Refuses all but a size for each spatial axis. `otherwise` is another way to mend that."""
    if not isinstance(sizes, tuple) or not sizes:
        size = sizes if isinstance(sizes, int) else 3
        raise TypeError(
            f"{what} must be a tuple with a size for each spatial axis, got {sizes!r}; "
            f"write ({size}, {size}) for images or ({size},) for sequences{otherwise}"
        )
    for size in sizes:
        check_count(f"each size in {what}", size)


def _spatial_input(x: Any, window: tuple[int, ...]) -> jax.Array:
    """x: (batch, one axis for each size in the window, channels)."""
    array, rank = float_input(x), len(window)
    if array.ndim == rank + 2:
        return array
    axes = {1: "length", 2: "height, width"}.get(rank, f"{rank} spatial axes")
    if array.ndim > rank + 2:
        fix = "give the window a size for each spatial axis"
    else:
        fix = "add the missing axis: x[..., None] for one channel, x[None] for one example"
    raise ValueError(
        f"a window of {window} expects input of shape (batch, {axes}, channels), "
        f"got {array.shape}; {fix}"
    )


class _Convolution(Layer):
    features: int
    kernel_size: tuple[int, ...]
    _: dataclasses.KW_ONLY
    strides: int | Sequence[int] = 1
    padding: str | int | Sequence[tuple[int, int]] = "SAME"
    dilation: int | Sequence[int] = 1
    groups: int = 1
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    def __post_init__(self) -> None:
        kind = type(self).__name__
        check_count(f"{kind}'s features", self.features)
        check_sizes(f"{kind}'s kernel_size", self.kernel_size)
        if self.features % check_count(f"{kind}'s groups", self.groups):
            raise ValueError(
                f"{kind}'s features ({self.features}) must be a multiple of groups ({self.groups})"
            )

    @property
    def _geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("strides", "padding", "dilation", "groups")}

    def _operands(self, scope: Scope, x: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The checked input, the kernel and the bias."""
        x = _spatial_input(x, self.kernel_size)
        if x.shape[-1] % self.groups:
            raise ValueError(
                f"expected a multiple of groups ({self.groups}) as channels, got {x.shape[-1]} "
                f"in shape {x.shape}; channels come last"
            )
        shape = (*self.kernel_size, x.shape[-1] // self.groups, self.features)
        kernel = scope.param("kernel", shape, self.kernel_init)
        bias = scope.param("bias", (self.features,), self.bias_init) if self.use_bias else None
        return x, kernel, bias


class Conv(_Convolution):
    """Channels-last convolution of any rank.

    x: (batch, *spatial, channels) -> (batch, *spatial, features).
    kernel: (*kernel_size, channels // groups, features). bias: (features,).

        pn.Conv(32, (3, 3), strides=2)

    Args:
        features: the output's channels.
        kernel_size: a tuple with a size for each spatial axis, so its length gives the rank.
        strides, dilation: one number, or one for each spatial axis.
        padding: "SAME", "VALID", an int, or a (low, high) pair for each spatial axis.
        groups: the number of groups that the channels and the features are split into.
        use_bias: whether the layer adds a bias.
        kernel_init, bias_init: `init(key, shape, dtype)`. The defaults are LeCun normal and zeros.
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x, kernel, bias = self._operands(scope, x)
        return biased(kernels.conv(x, kernel, **self._geometry), bias)


class ConvTranspose(_Convolution):
    """The convolution that enlarges by `strides`: "SAME" multiplies each size by its stride.

    As in Flax, the kernel is not flipped and more padding gives a larger result; PyTorch has both
    the other way. Arguments and parameters are those of `Conv`.

        pn.ConvTranspose(32, (4, 4), strides=2)
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x, kernel, bias = self._operands(scope, x)
        return biased(kernels.conv_transpose(x, kernel, **self._geometry), bias)


class _Pool(Layer):
    window: tuple[int, ...]
    _: dataclasses.KW_ONLY
    strides: int | Sequence[int] | None = None
    padding: str | int | Sequence[tuple[int, int]] = "VALID"
    dilation: int | Sequence[int] = 1
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        check_sizes(f"{type(self).__name__}'s window", self.window)

    def _pooled(self, pool: Callable[..., jax.Array], x: Any, **options: Any) -> jax.Array:
        options |= {n: getattr(self, n) for n in ("strides", "padding", "dilation", "ceil_mode")}
        return pool(_spatial_input(x, self.window), self.window, **options)


class MaxPool(_Pool):
    """The largest value of each window. Strides default to the window, not to 1.

    Of tied values the first takes the gradient, and NaN passes on. x: (batch, *spatial, channels).

        pn.MaxPool((2, 2))  # (8, 28, 28, 3) -> (8, 14, 14, 3)

    Args:
        window: a tuple with a size for each spatial axis.
        strides, padding, dilation: as in `Conv`.
        ceil_mode: keeps a last window that reaches past the padding, as in PyTorch.
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        return self._pooled(kernels.max_pool, x)


class AvgPool(_Pool):
    """The mean of each window, padding left out. Its other arguments are those of `MaxPool`.

        pn.AvgPool((3, 3), strides=1, padding="SAME")  # Keeps the shape.

    Args:
        count_padding: counts the padding as zeros, as Flax and PyTorch do by default. What
            `ceil_mode` adds never counts.
    """

    _: dataclasses.KW_ONLY
    count_padding: bool | None = None  # As False, but `load_torch` can tell it is unstated.

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        return self._pooled(kernels.avg_pool, x, count_padding=bool(self.count_padding))


class GlobalAvgPool(Layer):
    """The mean over all positions: (batch, *spatial, channels) -> (batch, channels).

    Sequences may come as `(x, lengths)`. Padding is then left out, and a length of 0 gives zeros.
    """

    takes_lengths = True

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        inputs = named_inputs(x)
        x = float_input(inputs["x"])
        fits = x.ndim > 2 and 0 not in x.shape[1:-1]
        expected = "(batch, *spatial, channels) with a position or more"
        check_shape(x, fits, expected, "x[..., None] adds a channel axis")
        if inputs["lengths"] is None:
            return x.astype(wide_type(x)).mean(tuple(range(1, x.ndim - 1))).astype(x.dtype)
        x, real = padded_sequences(x, inputs["lengths"])
        counts = jnp.maximum(real.sum(1, keepdims=True), 1).astype(wide_type(x))
        return (x.astype(counts.dtype).sum(1) / counts).astype(x.dtype)
