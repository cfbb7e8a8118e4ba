"""`Resize` and the adaptive pools, which resample one axis at a time by PyTorch's conventions.

Each output is a weighted sum of a few inputs, its taps: a sparse matrix that NumPy works out while
the program is traced. The gradient reads the taps of the transposed matrix. JAX's own would be a
scatter, which is slow, and a `custom_vjp` would forbid forward mode, so this is a primitive.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from purenet import kernels
from purenet.core import check_count, is_real, wide_type
from purenet.layers._conv import check_sizes
from purenet.layers._inputs import float_input
from purenet.layers._layer import Layer, Scope

_MOST_UNROLLED = 8  # More taps are read by one gather, and summed.
_LEAST_WEIGHT = 1e-9  # A smaller one is a 0 that rounding missed, and would let a huge value in.
_LINEAR = ("linear", "bilinear", "trilinear")
_SMOOTH = (*_LINEAR, "bicubic")
_MODES = ("nearest", "nearest-exact", *_SMOOTH, "area")


class Resize(Layer):
    """Resizes the spatial axes as PyTorch's `interpolate` does. `jax.image.resize` differs.

    x: (batch, *spatial, channels). Give `size` or `scale`. A pixel whose weight is 0 is not read,
    so a NaN reaches only the results that depend on it.

        pn.Resize(scale=2)  # (8, 14, 14, 3) -> (8, 28, 28, 3)
        pn.Resize((224, 224), mode="bicubic", antialias=True)

    Args:
        size: the result's, with an entry for each spatial axis.
        scale: one factor, or one for each spatial axis. Sizes are rounded down.
        mode: "nearest", "nearest-exact", "linear", "bicubic" or "area". Each takes any number of
            axes, and "bilinear" and "trilinear" mean "linear".
        align_corners: for linear and bicubic, the first and last pixels keep their centres, not
            their outer edges.
        antialias: for linear and bicubic without `align_corners`, widens the filter when shrinking
            so that every input counts, as Pillow does.
    """

    size: tuple[int, ...] | None = None
    _: dataclasses.KW_ONLY
    scale: float | tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool = False
    antialias: bool = False

    def __post_init__(self) -> None:
        if (self.size is None) == (self.scale is None):
            raise ValueError("Resize takes either a size or a scale: Resize((32, 32)) or scale=2")
        if self.size is not None:
            check_sizes("Resize's size", self.size, ", or scale=2 for a factor")
        for scale in () if self.scale is None else _entries(self.scale):
            if not (is_real(scale) and 0 < float(scale) < math.inf):
                raise ValueError(f"Resize's scale must be above 0 and finite, got {self.scale!r}")
        if self.mode not in _MODES:
            raise ValueError(f"Resize's mode must be one of {_MODES}, got {self.mode!r}")
        for option in ("align_corners", "antialias"):
            if getattr(self, option) and self.mode not in _SMOOTH:
                raise ValueError(
                    f"Resize's {option} needs mode='linear' or 'bicubic', got {self.mode!r}"
                )
        if self.align_corners and self.antialias:
            raise ValueError("Resize takes align_corners or antialias, not both")

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        scales: list[Any] = [None] * x.ndim
        if self.size is None:
            scales = [float(scale) for scale in _per_axis("scale", self.scale, x)]
            sizes = [int(n * scale) for n, scale in zip(x.shape[1:], scales, strict=False)]
            if 0 in sizes:
                raise ValueError(f"a scale of {self.scale} leaves nothing of the shape {x.shape}")
        else:
            sizes = _per_axis("size", self.size, x)
        mode = "linear" if self.mode in _LINEAR else self.mode
        options = bool(self.align_corners), bool(self.antialias)
        axes = zip(x.shape[1:], sizes, scales, strict=False)
        return _resampled(x, [Sampling(mode, *axis, *options) for axis in axes])


class _AdaptivePool(Layer):
    size: int | tuple[int | None, ...]

    def __post_init__(self) -> None:
        for size in _entries(self.size):
            if size is not None or not isinstance(self.size, tuple):
                check_count(f"{type(self).__name__}'s size", size)

    def _samplings(self, mode: str, x: jax.Array) -> list["Sampling"]:
        sizes = zip(x.shape[1:], _per_axis("size", self.size, x), strict=False)
        return [Sampling(mode, old, new or old) for old, new in sizes]


class AdaptiveAvgPool(_AdaptivePool):
    """Averages windows that cover the input and give a result of `size`, as in PyTorch.

    `size` is one for all spatial axes, or one for each, where None keeps the input's.
    x: (batch, *spatial, channels) -> (batch, *size, channels).

        pn.AdaptiveAvgPool((7, 7))
    """

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        return _resampled(x, self._samplings("area", x))


class AdaptiveMaxPool(_AdaptivePool):
    """The largest value in each of `AdaptiveAvgPool`'s windows. Ties are as in `MaxPool`."""

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = float_input(x)
        samplings = self._samplings("windows", x)
        x = _resampled(x, samplings)
        window = [n // each.outputs for n, each in zip(x.shape[1:], samplings, strict=False)]
        return kernels.max_pool(x, window)


def _entries(setting: Any) -> tuple[Any, ...]:
    return setting if isinstance(setting, tuple) else (setting,)


def _per_axis(name: str, setting: Any, x: jax.Array) -> list[Any]:
    entries = list(setting) if isinstance(setting, tuple) else [setting] * (x.ndim - 2)
    if not entries or len(entries) != x.ndim - 2 or 0 in x.shape[1:-1]:
        raise ValueError(
            f"a {name} of {setting} expects input of shape (batch, *spatial, channels), with "
            f"{len(_entries(setting)) if isinstance(setting, tuple) else 'one or more'} spatial "
            f"axes and none empty, got {x.shape}; x[..., None] adds a channel axis"
        )
    return entries


def _resampled(x: jax.Array, samplings: list["Sampling"]) -> jax.Array:
    y = x.astype(wide_type(x))
    # The axis that shrinks most goes first, so that nothing in between is larger than both ends.
    for axis, each in sorted(enumerate(samplings, 1), key=lambda a: a[1].outputs / a[1].inputs):
        places, weights = _table(each, False)
        times = len(places) // each.inputs
        repeats = np.arange(each.inputs).repeat(times)
        if times and (weights == 1).all() and np.array_equal(places.T, [repeats]):
            y = jnp.repeat(y, times, axis)  # A broadcast.
        else:
            y = _primitive.bind(y, axis=axis, sampling=each, transposed=False)
    return y.astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """`mode` is "nearest", "nearest-exact", "linear", "bicubic", "area" or "windows".

    "windows" lays side by side what "area" averages, each filled up with its last value.
    """

    mode: str
    inputs: int
    outputs: int
    scale: float | None = None  # It places the samples, where `outputs` was rounded down from it.
    align_corners: bool = False
    antialias: bool = False

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """The inputs that each output reads, and their weights: both (outputs, taps)."""
        at = np.arange(self.outputs)[:, None]
        step = 1 / self.scale if self.scale else self.inputs / self.outputs
        if self.mode in ("area", "windows"):
            starts, stops = at * self.inputs // self.outputs, at + 1
            stops = -(-stops * self.inputs // self.outputs)
            places = starts + np.arange((stops - starts).max())
            if self.mode == "area":
                return places, (places < stops) / (stops - starts)
            return np.minimum(places, stops - 1).reshape(-1, 1), np.ones((places.size, 1))
        if self.mode.startswith("nearest"):
            # In float32, whose rounding decides PyTorch's choice between two equally near inputs.
            centres = (at + 0.5 * (self.mode == "nearest-exact")) * float(np.float32(step))
            return centres.astype(np.float32).astype(int), np.ones(at.shape)
        if self.inputs == self.outputs and (self.mode == "linear" or self.antialias):
            step = 1  # PyTorch copies here, whatever the scale.
        centres = (at + 0.5) * step - 0.5
        if self.align_corners:
            centres = at * (self.inputs - 1) / max(self.outputs - 1, 1)
        width = max(step, 1) if self.antialias else 1
        reach = int(np.ceil(width * (1 if self.mode == "linear" else 2)))
        places = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)
        distances = abs(places - centres) / width
        if self.mode == "linear":
            weights = np.maximum(1 - distances, 0)
        else:
            weights = _cubic(distances, -0.5 if self.antialias else -0.75)
        weights *= abs(weights) >= _LEAST_WEIGHT
        if self.antialias:  # It leaves out what lies past the edge, where the others repeat it.
            weights *= (places >= 0) & (places < self.inputs)
            weights /= weights.sum(1, keepdims=True)
        return places, weights


def _cubic(distance: np.ndarray, slope: float) -> np.ndarray:
    """Keys' kernel, whose slope at a distance of 1 is given."""
    near = (distance - 1) * ((slope + 2) * distance**2 - distance - 1)
    far = slope * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


@functools.lru_cache(32)
def _table(sampling: Sampling, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The taps of the matrix or of its transpose, each once. Short rows end in weights of 0."""
    places, weights = sampling.taps()
    shape = len(places), sampling.inputs
    rows, taps = np.nonzero(weights)
    pairs = rows, places[rows, taps].clip(0, sampling.inputs - 1)
    if transposed:
        shape, pairs = shape[::-1], pairs[::-1]
    cells, merged = np.unique(np.ravel_multi_index(pairs, shape), return_inverse=True)
    sums = np.bincount(merged, weights[rows, taps])
    rows, columns = np.unravel_index(cells, shape)
    taps = np.arange(len(rows)) - np.searchsorted(rows, rows)
    weights = np.zeros((shape[0], taps.max() + 1))
    places = np.zeros(weights.shape, np.int32)
    places[rows, taps], weights[rows, taps] = columns, sums
    return places, weights


def _weighted_sums(x: jax.Array, *, axis: int, sampling: Sampling, transposed: bool) -> jax.Array:
    def terms(places: np.ndarray, weights: np.ndarray) -> jax.Array:
        values = jnp.take(x, places, axis, mode="clip")
        weights = np.expand_dims(weights, (*range(axis), *range(axis + 1 - x.ndim, 0)))
        products = values * weights.astype(x.dtype)
        # A weight of 0 is no tap, and must not bring in a NaN from elsewhere.
        return products if weights.all() else jnp.where(weights != 0, products, 0)

    places, weights = _table(sampling, transposed)
    if places.shape[1] > _MOST_UNROLLED:
        return terms(places, weights).sum(axis + 1)
    return functools.reduce(operator.add, map(terms, places.T, weights.T))


def _result(x: Any, *, axis: int, sampling: Sampling, transposed: bool) -> Any:
    size = len(_table(sampling, transposed)[0])
    return x.update(shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]), weak_type=False)


def _transpose(gradient: Any, x: Any, *, transposed: bool, **options: Any) -> list[jax.Array]:
    return [_primitive.bind(gradient, transposed=not transposed, **options)]


def _mapped(_: Any, operands: Any, mapped: Any, *, axis: int, **options: Any) -> tuple[Any, Any]:
    [along] = mapped
    if along is not None and along <= axis:
        axis += 1
    return _primitive.bind(*operands, axis=axis, **options), along


_primitive = Primitive("purenet_resample")
_primitive.def_impl(jax.jit(_weighted_sums, static_argnames=("axis", "sampling", "transposed")))
_primitive.def_abstract_eval(_result)
ad.deflinear2(_primitive, _transpose)
batching.fancy_primitive_batchers[_primitive] = _mapped
mlir.register_lowering(_primitive, mlir.lower_fun(_weighted_sums, multiple_results=False))
