"""`conv`, `conv_transpose` and `conv_relu_pool`: they check their arguments, and run an op."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.random import key_data
from jax.typing import ArrayLike

from purenet.core import Drop, draws_for, is_whole, wide
from purenet.kernels import _window
from purenet.kernels._primitive import run
from purenet.kernels._window import Padding, Sizes, Window, floats, per_axis, sliding, times
from purenet.kernels.convolution import ops, reference
from purenet.kernels.convolution.reference import Geometry
from purenet.kernels.pooling import pool_window

# The values of `jax.default_matmul_precision` under which a GPU rounds float32 products to tf32.
_ROUNDING = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
) -> jax.Array:
    """Convolution as neural networks mean it: the kernel is not flipped.

    It computes in the dtype of `x`, sums in float32 or wider, and honours
    `jax.default_matmul_precision`. A value, even NaN, reaches only the results whose windows hold
    it, unless XLA picks cuDNN's Winograd or FFT algorithm on a GPU.

        y = pn.kernels.conv(x, kernel, strides=2)

    Args:
        x: floats, (batch, *spatial, in), with 1 to 3 spatial axes.
        kernel: (*size, in // groups, out).
        strides: one for all axes, or one for each.
        padding: "SAME", "VALID", an integer, or a (low, high) pair for each axis.
        dilation: the distance between taps; one for all axes, or one for each.
        groups: how many independent convolutions share the channels.

    Returns:
        (batch, *spatial, out). With "SAME", each spatial size is divided by its stride, rounded up.
    """
    x, kernel = _operands("conv", x, kernel, groups)
    window = sliding("conv", x.shape[1:-1], kernel.shape[:-2], strides, padding, dilation)
    return run(ops.Conv(_geometry(window, groups)), x, kernel)[0]


def conv_relu_pool(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    window: Sequence[int] | None,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    pool_strides: Sizes | None = None,
    pool_padding: Padding = "VALID",
    dropout: tuple[float, jax.Array] | None = None,
) -> jax.Array:
    """`max_pool(relu(conv(x, kernel) + bias), window)` as one op.

    For the gradient it keeps one byte for each result, and not the convolution's output.

        y = pn.kernels.conv_relu_pool(x, kernel, bias, (2, 2))

    Args:
        x, kernel, strides, padding, dilation, groups: as in `conv`.
        bias: (out,), or None for no bias.
        window: the pool's size for each spatial axis, or None for no pool.
        pool_strides, pool_padding: the `strides` and `padding` of `max_pool`.
        dropout: `(rate, key)`, to zero that share of the results and scale up the rest.
    """
    name = "conv_relu_pool"
    x, kernel = _operands(name, x, kernel, groups)
    taps = sliding(name, x.shape[1:-1], kernel.shape[:-2], strides, padding, dilation)
    if window is None:
        if pool_strides is not None:
            raise ValueError(f"{name}: pool_strides needs a pool; give a window, such as (2, 2)")
        window = (1,) * taps.rank
    pool = pool_window(name, taps.output, window, pool_strides, pool_padding)
    bias = jnp.zeros(kernel.shape[-1]) if bias is None else floats(name, "bias", bias)
    if bias.shape != kernel.shape[-1:]:
        raise ValueError(
            f"{name}: bias must have shape {kernel.shape[-1:]}, one value for each output "
            f"channel, but it has shape {bias.shape}"
        )
    geometry = dataclasses.replace(_geometry(taps, groups), pool=pool)
    operands = [x, kernel, bias.astype(wide(x.dtype))]
    if dropout is not None:
        match dropout:
            case (rate, jax.Array() as key) if 0 <= rate < 1 and key_data(key).shape == (2,):
                geometry = dataclasses.replace(geometry, drop=Drop.at(rate))
                operands.append(draws_for(key, (x.shape[0], *pool.output, kernel.shape[-1])))
            case _:
                raise ValueError(
                    f"{name}: dropout must be a rate in [0, 1) and one Threefry key, such as "
                    f"(0.25, jax.random.key(0)), but got {dropout!r}"
                )
    return run(ops.ConvReluPool(geometry), *operands)[0]


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
) -> jax.Array:
    """The convolution that enlarges by `strides`, as `jax.lax.conv_transpose` and Flax define it.

    It spreads `x` out by the strides, pads that, and convolves. So the kernel is not flipped, and
    more padding gives a larger result; PyTorch has both the other way. "SAME" multiplies each size
    by its stride.

        y = pn.kernels.conv_transpose(x, kernel, strides=2)

    Args:
        x, kernel, strides, padding, dilation, groups: as in `conv`. `kernel` is
            (*size, in // groups, out) here too.
    """
    name = "conv_transpose"
    x, kernel = _operands(name, x, kernel, groups)
    size = kernel.shape[:-2]
    steps = per_axis(name, "strides", strides, len(size))
    gaps = per_axis(name, "dilation", dilation, len(size))
    extents, pairs = _window.reach(size, gaps), _window.padding_pairs(name, padding, len(size))
    if isinstance(pairs, str):
        pairs = tuple(map(functools.partial(_window.transposed_padding, pairs), extents, steps))

    # This is the input gradient of the convolution that shrinks the result back to x.
    axes = list(zip(x.shape[1:-1], steps, extents, pairs, strict=True))
    result = tuple((n - 1) * step + 2 - extent + sum(pair) for n, step, extent, pair in axes)
    if min(*result, *x.shape[1:-1]) < 1:
        raise ValueError(
            f"{name}: a {times(extents)} kernel over a {times(x.shape[1:-1])} input with padding "
            f'{padding!r} leaves no result; use more padding, or "SAME"'
        )
    shrinking = tuple((extent - 1 - low, extent - 1 - high) for _, _, extent, (low, high) in axes)
    window = Window(result, size, steps, shrinking, gaps)
    return run(ops.InputGradient(_geometry(window, groups)), reference.turned(kernel, groups), x)[0]


def _geometry(window: Window, groups: int) -> Geometry:
    exact = jax.config.jax_default_matmul_precision not in _ROUNDING
    return Geometry(window, int(groups), exact=exact)


def _operands(op: str, x: ArrayLike, kernel: ArrayLike, groups: int) -> tuple[jax.Array, jax.Array]:
    kernel = floats(op, "kernel", kernel)
    if kernel.ndim < 3 or 0 in kernel.shape:
        raise ValueError(
            f"{op}: the kernel must be (*size, in, out), but it has shape {kernel.shape}"
        )
    x = _window.channels_last(op, x, kernel.ndim - 2, f"a kernel of shape {kernel.shape}")
    if not is_whole(groups) or groups < 1 or x.shape[-1] % groups or kernel.shape[-1] % groups:
        raise ValueError(
            f"{op}: groups must be a positive integer that divides both the {x.shape[-1]} input "
            f"and the {kernel.shape[-1]} output channels, but got {groups!r}"
        )
    if kernel.shape[-2] * groups != x.shape[-1]:
        raise ValueError(
            f"{op}: a kernel of shape {kernel.shape} with groups={groups} takes "
            f"{kernel.shape[-2] * groups} channels, but x of shape {x.shape} has {x.shape[-1]}; "
            "channels come last in x, and the kernel is (*size, in // groups, out)"
        )
    return x, kernel.astype(x.dtype)
