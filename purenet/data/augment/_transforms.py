"""Moves, cutouts, and `Compose`, which applies them."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import for_device
from purenet.data.augment._draws import named_keys, uniform_pairs, whole_below
from purenet.data.augment._resample import resample

_Places = tuple[jax.Array, jax.Array]


class _Part:
    def __call__(self, key: jax.Array, pictures: Any) -> jax.Array:
        return Compose([self])(key, pictures)


class _Move(_Part):
    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        """Where the pixel at (y, x) comes from. Both count from the picture's centre."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Shift(_Move):
    """Moves by a whole number of pixels, up to `pixels` either way, along each axis."""

    pixels: int

    def __post_init__(self) -> None:
        _settle(self, "pixels", int, 0)

    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        down, right = whole_below(draws, 2 * self.pixels + 1) - self.pixels
        return y - down, x - right


@dataclasses.dataclass(frozen=True)
class Rotate(_Move):
    """Turns about the centre by up to `degrees` either way."""

    degrees: float

    def __post_init__(self) -> None:
        _settle(self, "degrees", float, 0, 180)

    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        angle = (2 * draws[0] - 1) * math.radians(self.degrees)
        cosine, sine = jnp.cos(angle), jnp.sin(angle)
        return cosine * y + sine * x, cosine * x - sine * y


@dataclasses.dataclass(frozen=True)
class Scale(_Move):
    """Magnifies about the centre by a factor from `low` to `high`, such as 0.9 to 1.1."""

    low: float
    high: float

    def __post_init__(self) -> None:
        _settle(self, "low", float, 0.001)
        _settle(self, "high", float, self.low)

    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        factor = self.low + draws[0] * (self.high - self.low)
        return y / factor, x / factor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flip(_Move):
    """Mirrors half of the pictures along each chosen axis. Digits and letters do not bear it."""

    horizontal: bool = True
    vertical: bool = False

    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        return (
            jnp.where(draws[0] < 0.5, -y, y) if self.vertical else y,
            jnp.where(draws[1] < 0.5, -x, x) if self.horizontal else x,
        )


@dataclasses.dataclass(frozen=True)
class Cutout(_Part):
    """Blanks a square of `size` pixels a side around any pixel, so it may reach past the edge."""

    size: int

    def __post_init__(self) -> None:
        _settle(self, "size", int, 0)

    def _covers(self, draw: jax.Array, places: jax.Array) -> jax.Array:
        start = whole_below(draw, places.size) - self.size // 2
        return (start <= places) & (places < start + self.size)


@dataclasses.dataclass(frozen=True)
class Compose:
    """Applies `parts` in turn. Any `f(key, pictures)` may be one.

    Neighbouring shifts, turns, scalings and flips become one resampling, so the picture is
    blurred and cropped once. `fill` is the value of blanked pixels and of those from outside.
    A part's draws depend on its kind, not its place: adding another kind leaves them as they were.
    """

    parts: Sequence[Callable[[jax.Array, Any], Any]]
    _: dataclasses.KW_ONLY
    fill: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.parts, list | tuple):
            raise TypeError(f"write Compose([first, second]), with a list, got {self.parts!r}")
        _settle(self, "fill", float, -math.inf)
        parts: list[Any] = []
        for part in self.parts:
            if isinstance(part, type) or not callable(part):
                raise TypeError(f"a part is such as Shift(2) or f(key, pictures), got {part!r}")
            parts += part.parts if isinstance(part, Compose) and part.fill == self.fill else [part]
        object.__setattr__(self, "parts", tuple(parts))

    def __call__(self, key: jax.Array, pictures: Any) -> jax.Array:
        if not hasattr(pictures, "shape"):
            raise TypeError(
                f"augmentation takes one array of pictures, got {type(pictures).__name__}; for "
                "several inputs, write lambda key, inputs: (augment(key, inputs[0]), inputs[1])"
            )
        keys = named_keys(key, _names(self.parts))
        if len(pictures.shape) != 4:
            raise ValueError(
                "augmentation takes pictures of shape (batch, height, width, channels), got "
                f"{pictures.shape}; use x[..., None] for one channel, x[None] for one picture"
            )
        pictures = jnp.asarray(for_device("pictures", pictures))
        if not jnp.issubdtype(pictures.dtype, jnp.floating):
            integers = jnp.issubdtype(pictures.dtype, jnp.integer) and jnp.iinfo(pictures.dtype)
            if not integers or self.fill % 1 or not integers.min <= self.fill <= integers.max:
                raise TypeError(
                    f"augmentation with fill={self.fill} cannot keep pictures of {pictures.dtype}; "
                    "convert them with x.astype('float32'), or give a fill that they can hold"
                )
        return self._apply(keys, pictures)

    def _apply(self, keys: jax.Array, pictures: jax.Array) -> jax.Array:
        count, height, width, _ = pictures.shape
        fill = self.fill if jnp.issubdtype(pictures.dtype, jnp.floating) else int(self.fill)
        rows = jnp.arange(height, dtype=jnp.float32)[:, None]
        columns = jnp.arange(width, dtype=jnp.float32)[None]
        steps = zip(self.parts, keys, uniform_pairs(keys, count), strict=True)
        for moves, run in itertools.groupby(steps, lambda step: isinstance(step[0], _Move)):
            if moves:
                # By this name, `fit` refuses targets that would stay behind.
                with jax.named_scope(f"moving {height}x{width}"):
                    pictures = _moved(pictures, list(run), rows, columns, fill)
                continue
            for part, key, draws in run:
                if isinstance(part, Cutout):
                    blank = part._covers(draws[0], rows) & part._covers(draws[1], columns)
                    pictures = jnp.where(blank[..., None], fill, pictures)
                else:
                    pictures = part(key, pictures)
        return pictures


def _moved(
    pictures: jax.Array, moves: list[Any], rows: jax.Array, columns: jax.Array, fill: float
) -> jax.Array:
    middle_row, middle_column = (rows.size - 1) / 2, (columns.size - 1) / 2
    zeros = jnp.zeros_like(pictures[..., 0], jnp.float32)  # It carries the batch's sharding.
    y, x = zeros + (rows - middle_row), zeros + (columns - middle_column)
    for move, _, draws in reversed(moves):
        y, x = move._source(draws, y, x)
    whole = all(isinstance(move, Shift | Flip) for move, _, _ in moves)
    return resample(pictures, y + middle_row, x + middle_column, fill=fill, whole=whole)


def _names(parts: Sequence[Any]) -> list[str]:
    kinds = [type(part).__name__ if isinstance(part, _Part) else "function" for part in parts]
    return [f"{kind}/{kinds[:index].count(kind)}" for index, kind in enumerate(kinds)]


def _settle(part: Any, field: str, kind: type, least: float, most: float = math.inf) -> None:
    """Checks a setting and makes it a plain number, which leaves the pictures' type alone."""
    value, what = getattr(part, field), f"{type(part).__name__}'s {field}"
    family, noun = (numbers.Integral, "whole number") if kind is int else (numbers.Real, "number")
    if isinstance(value, bool) or not isinstance(value, family):
        raise TypeError(f"{what} must be a {noun}, got {value!r}")
    if not (math.isfinite(value) and least <= float(value) <= most):
        raise ValueError(f"{what} must be a finite number in [{least:g}, {most:g}], got {value}")
    object.__setattr__(part, field, kind(value))
