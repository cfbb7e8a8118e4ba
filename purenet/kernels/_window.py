"""The geometry of a sliding window, and the checks of what users give convolutions and pools."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from purenet.core import is_whole

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]
_SPATIAL_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


@dataclasses.dataclass(frozen=True)
class Window:
    """Every field has one entry for each spatial axis; `input` is the size before padding."""

    input: tuple[int, ...]
    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def cells(self) -> int:
        return math.prod(self.size)

    @property
    def reach(self) -> tuple[int, ...]:
        """The size with the gaps of dilation counted."""
        return reach(self.size, self.dilation)

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(n + sum(pair) for n, pair in zip(self.input, self.padding, strict=True))

    @property
    def output(self) -> tuple[int, ...]:
        axes = zip(self.padded, self.reach, self.strides, strict=True)
        return tuple((padded - reach) // stride + 1 for padded, reach, stride in axes)

    @property
    def overlap(self) -> tuple[int, ...]:
        """How many windows can hold one input position."""
        return tuple(-(-r // stride) for r, stride in zip(self.reach, self.strides, strict=True))

    def __str__(self) -> str:
        parts = [times(self.size)]
        if set(self.strides) != {1}:
            parts.append(f"stride {times(self.strides)}")
        if set(self.dilation) != {1}:
            parts.append(f"dilation {times(self.dilation)}")
        if self.padded != self.input or any(low for low, _ in self.padding):
            parts.append("padding " + ",".join(f"{low}:{high}" for low, high in self.padding))
        return " ".join(parts)


def times(sizes: Sequence[int]) -> str:
    """Sizes as text: `3x3`."""
    return "x".join(map(str, sizes))


def reach(size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """The span of a window along each axis, with the gaps of dilation counted."""
    return tuple((n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True))


def window_over(
    op: str,
    spatial: tuple[int, ...],
    size: tuple[int, ...],
    strides: Sizes,
    padding: Padding,
    dilation: Sizes,
    must_fit: bool = False,
) -> Window:
    """Checks a user's arguments, and returns the window that they describe over `spatial`."""
    steps = per_axis(op, "strides", strides, len(size))
    gaps = per_axis(op, "dilation", dilation, len(size))
    pairs = padding_pairs(op, padding, len(size))
    if isinstance(pairs, str):
        pairs = tuple(lax.padtype_to_pads(spatial, reach(size, gaps), steps, pairs))
    window = Window(spatial, size, steps, tuple((int(a), int(b)) for a, b in pairs), gaps)
    if must_fit and min(*spatial, *window.output) < 1:
        raise ValueError(
            f"{op}: a {times(window.reach)} window does not fit a {times(spatial)} input "
            f"({times(window.padded)} with padding {padding!r}); use a smaller window, "
            'a larger input or padding="SAME"'
        )
    return window


sliding = functools.partial(window_over, must_fit=True)


def per_axis(op: str, name: str, value: Sizes, rank: int) -> tuple[int, ...]:
    """One positive integer for each of `rank` axes, from one or from `rank` of them."""
    values: Any = value if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank or not all(is_whole(v) and v > 0 for v in values):
        raise ValueError(
            f"{op}: {name} must be a positive integer, or {rank} of them "
            f"(one for each spatial axis), but got {value!r}"
        )
    return tuple(map(int, values))


def padding_pairs(op: str, padding: Padding, rank: int) -> str | Pairs:
    """Returns "SAME" or "VALID" as it is, and any other padding as (low, high) pairs."""
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return padding.upper()
    axes = padding if isinstance(padding, Sequence) else (padding,) * rank
    pairs: list[Any] = [axis if isinstance(axis, Sequence) else (axis, axis) for axis in axes]
    are_counts = all(is_whole(width) and width >= 0 for pair in pairs for width in pair)
    if [len(pair) for pair in pairs] != [2] * rank or not are_counts:
        raise ValueError(
            f'{op}: padding must be "SAME", "VALID", an integer, or {rank} (low, high) pairs, '
            f"none of them negative, but got {padding!r}"
        )
    return tuple((int(low), int(high)) for low, high in pairs)


def transposed_padding(padding: str, extent: int, stride: int) -> tuple[int, int]:
    """The (low, high) that "SAME" or "VALID" means on one axis of a transposed convolution."""
    if padding == "VALID":
        return extent - 1, max(extent, stride) - 1
    both = extent + stride - 2
    low = extent - 1 if stride >= extent else (both + 1) // 2
    return low, both - low


def floats(op: str, name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: {name} must hold floats, but it is {array.dtype}; convert it first, "
            f"as in {name}.astype('float32') (and divide 8-bit pixels by 255)"
        )
    return array


def channels_last(op: str, value: ArrayLike, rank: int, source: str) -> jax.Array:
    """`value` as a float batch with `rank` spatial axes, the number that `source` asks for."""
    x = floats(op, "x", value)
    if rank not in _SPATIAL_AXES:
        raise ValueError(f"{op}: {source} must have 1, 2 or 3 spatial axes, but it has {rank}")
    if x.ndim != rank + 2:
        advice = "; x[None] adds a batch axis, x[..., None] a channel" if x.ndim < rank + 2 else ""
        raise ValueError(
            f"{op}: {source} needs x as (batch, {_SPATIAL_AXES[rank]}, channels), "
            f"but x has shape {x.shape}{advice}"
        )
    return x
