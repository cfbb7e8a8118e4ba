"""Moves, crops, cutouts, mixes, and `Compose`, which applies them."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purenet.core import check_count, check_number, for_device
from purenet.core.jaxprs import MovesImages, noted
from purenet.data.augment import _resample
from purenet.data.augment._resample import beta, blended, more_pairs, resample, whole_below
from purenet.data.augment._targets import Labels, check_fill, each_mask

_Places = tuple[jax.Array, jax.Array]
_CROP_TRIES = 10


class _Part:
    def __call__(self, key: jax.Array, pictures: Any, *targets: Any) -> Any:
        return Compose([self])(key, pictures, *targets)


class _Move(_Part):
    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        """Returns where the pixel at (y, x) comes from. Both count from the image's centre."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Shift(_Move):
    """Moves by a whole number of pixels, up to `pixels` either way, along each axis."""

    pixels: int

    def __post_init__(self) -> None:
        _settle(self, "pixels", check_count, 0)

    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        down, right = whole_below(draws, 2 * self.pixels + 1) - self.pixels
        return y - down, x - right


@dataclasses.dataclass(frozen=True)
class Rotate(_Move):
    """Turns about the centre by up to `degrees` either way."""

    degrees: float

    def __post_init__(self) -> None:
        _settle(self, "degrees", check_number, 0, 180)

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
        _settle(self, "low", check_number, 0.001)
        _settle(self, "high", check_number, self.low)

    def _source(self, draws: jax.Array, y: jax.Array, x: jax.Array) -> _Places:
        factor = self.low + draws[0] * (self.high - self.low)
        return y / factor, x / factor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flip(_Move):
    """Mirrors half of the images along each chosen axis. Digits and letters do not bear it."""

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
        _settle(self, "size", check_count, 0)

    def _covers(self, draw: jax.Array, places: jax.Array) -> jax.Array:
        start = whole_below(draw, places.size) - self.size // 2
        return (start <= places) & (places < start + self.size)


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop(_Part):
    """Cuts a box out of each image and stretches it to `size`, as torchvision does.

    Args:
        size: The result's side or (height, width), by default the images' own.
        scale: The least and the largest share of the area that the box takes.
        ratio: The least and the largest width over height of the box.
    """

    size: int | tuple[int, int] | None = None
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        if self.size is not None:
            if not isinstance(self.size, list | tuple):
                object.__setattr__(self, "size", (self.size, self.size))
            _settle(self, "size", _check_pair, check_count, 1)
        _settle(self, "scale", _check_pair, check_number, 0, 1)
        _settle(self, "ratio", _check_pair, check_number, 0.001, 1000)
        if any(low > high for low, high in (self.scale, self.ratio)):
            raise ValueError(f"scale and ratio are each (low, high), got {self}")

    def _spans(self, key: jax.Array, count: int, height: int, width: int) -> _resample.Spans:
        """Takes the first of ten boxes that fits, or the largest central one within `ratio`."""
        draws = more_pairs(key, _CROP_TRIES + 1, count)
        (least, most), (narrowest, widest) = self.scale, self.ratio
        area = height * width * (least + draws[1:, 0] * (most - least))
        ratio = narrowest * jnp.exp(draws[1:, 1] * math.log(widest / narrowest))
        tall, wide = jnp.round(jnp.sqrt(area / ratio)), jnp.round(jnp.sqrt(area * ratio))
        fits = (tall > 0) & (tall <= height) & (wide > 0) & (wide <= width)
        is_first, is_found = fits & (fits.cumsum(0) == 1), fits.any(0)

        def span(draw: jax.Array, tries: jax.Array, whole: int, allowed: float) -> _Places:
            central = min(max(round(allowed), 1), whole)
            length = jnp.where(is_found, jnp.where(is_first, tries, 0).sum(0), central)
            start = whole_below(draw, whole - length + 1)
            return jnp.where(is_found, start, (whole - central) // 2), length

        rows = span(draws[0, 0], tall, height, width / narrowest)
        return rows, span(draws[0, 1], wide, width, height * widest)


@dataclasses.dataclass(frozen=True)
class _Mix(_Part):
    alpha: float = 1.0
    _: dataclasses.KW_ONLY
    num_classes: int | None = None

    def __post_init__(self) -> None:
        _settle(self, "alpha", check_number, 0.001, 1000)
        if self.num_classes is not None:
            _settle(self, "num_classes", check_count, 2)

    def _labels(self, outputs: Any = None, loss: Any = None) -> Labels:
        return Labels(type(self).__name__, self.num_classes, outputs, loss)

    def _mixed(self, targets: Any, own: jax.Array, training: Any) -> Any:
        known = training() if training and targets is not None else ()
        return jax.tree.map(lambda leaf: blended(leaf, own), self._labels(*known).as_rows(targets))


class MixUp(_Mix):
    """Blends each image and its label with the one before, by a share from Beta(alpha, alpha).

    Class numbers become rows of probabilities, and other targets are blended as they are. A label
    that the loss ignores becomes zeros. Shuffle the data, or an image's partner is always the same.
    Floats count as class numbers only if the loss uses them so, or with `num_classes`. Integers
    that the loss computes with, such as counts, are refused: convert them to floats.

        images, rows = MixUp(0.2, num_classes=10)(key, images, labels)

    Args:
        alpha: The smaller it is, the more a result is like one of its two images.
        num_classes: `fit` reads it from the model's outputs and the loss. Give it elsewhere, or if
            the model has several outputs.
    """


class CutMix(_Mix):
    """Pastes a box from the image before into each, and mixes their labels by area.

    The box takes a share from Beta(alpha, alpha), less what reaches past the edge. Labels and
    arguments are as in `MixUp`. In a `Compose(targets="mask")`, the mask's box is pasted too.
    """

    def _box(self, key: jax.Array, draws: jax.Array, rows: jax.Array, columns: jax.Array) -> Any:
        reach = jnp.sqrt(beta(more_pairs(key, 1, draws.shape[1])[0, 0], self.alpha)) / 2

        def covers(draw: jax.Array, places: jax.Array) -> jax.Array:
            middle, half = whole_below(draw, places.size), jnp.floor(reach * places.size)
            return (middle - half <= places) & (places < middle + half)

        return (covers(draws[0], rows) & covers(draws[1], columns))[..., None]


@dataclasses.dataclass(frozen=True)
class Compose:
    """Applies `parts` in turn.

    Neighbouring shifts, turns, scalings and flips become one resampling, so the image is
    blurred and cropped once. A part's draws depend on its kind, not its place: adding another kind
    leaves them as they were. With masks, `MixUp` or `CutMix`, it is called as
    `f(key, images, targets) -> (images, targets)`.

    Args:
        parts: A list of augmentations. Any `f(key, images)` may be one; it leaves masks alone.
        fill: The value of blanked pixels and of those from outside: for white paper 1, or 255.
        targets: "mask" if the targets have the images' height and width, and move with them. Each
            pixel takes the nearest label. `Cutout` leaves masks alone, and `MixUp` is refused.
            Without it, `fit` refuses to move images whose targets look like masks.
        mask_fill: The label of pixels from outside. By default it is the nearest at the edge.
    """

    parts: Sequence[Callable[..., Any]]
    _: dataclasses.KW_ONLY
    fill: float = 0.0
    targets: str | None = None
    mask_fill: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.parts, list | tuple):
            raise TypeError(f"write Compose([first, second]), with a list, got {self.parts!r}")
        _settle(self, "fill", check_number)
        if self.mask_fill is not None:
            _settle(self, "mask_fill", check_number)
        if not isinstance(self.targets, str | None) or self.targets not in ("mask", None):
            raise ValueError(f'targets must be "mask" or None, got {self.targets!r:.60}')
        if self.mask_fill and not self.targets:
            raise ValueError('mask_fill needs targets="mask"')
        parts: list[Any] = []
        for part in self.parts:
            if isinstance(part, type) or not callable(part):
                raise TypeError(f"a part is such as Shift(2) or f(key, pictures), got {part!r}")
            if isinstance(part, MixUp) and self.targets:
                raise ValueError("MixUp would blend the labels of masks; use CutMix, which pastes")
            if isinstance(part, Compose):
                if part.targets and (not self.targets or part.mask_fill != self.mask_fill):
                    raise ValueError("give targets and mask_fill to the outermost Compose")
                inner = dataclasses.replace(part, targets=self.targets, mask_fill=self.mask_fill)
                parts += inner.parts if inner.fill == self.fill else [inner]
            else:
                parts.append(part)
        object.__setattr__(self, "parts", tuple(parts))

    def __call__(self, key: jax.Array, pictures: Any, *targets: Any) -> Any:
        if len(targets) == changes_targets(self):
            results = self._apply(key, pictures, targets[0] if targets else None)
            return results if targets else results[0]
        raise TypeError(
            "this augmentation changes the targets too; call it as f(key, pictures, targets), or "
            "give it to fit as it is, with your own functions as parts of a Compose"
            if changes_targets(self)
            else "this augmentation leaves the targets alone; call it as f(key, pictures), or move "
            'masks with Compose([...], targets="mask")'
        )

    def _apply(self, key: jax.Array, images: Any, targets: Any, training: Any = None) -> Any:
        """Returns images and targets. `training()` gives the outputs' shapes and the loss."""
        kinds = [type(p).__name__ if isinstance(p, _Part) else "function" for p in self.parts]
        names = [f"{kind}/{kinds[:index].count(kind)}" for index, kind in enumerate(kinds)]
        keys = _resample.named_keys(key, names)
        images, targets = self._checked(images), for_device("targets", targets)
        rows, columns = _places(images)
        fill = check_fill("fill", self.fill, "pictures", images.dtype)
        steps = zip(self.parts, keys, _resample.uniform_pairs(keys, len(images)), strict=True)
        for moves, run in itertools.groupby(steps, lambda step: isinstance(step[0], _Move)):
            if moves:
                images, targets = self._moved(list(run), images, targets, (rows, columns), fill)
                continue
            for part, own_key, draws in run:
                if isinstance(part, Cutout):
                    blank = part._covers(draws[0], rows) & part._covers(draws[1], columns)
                    images = jnp.where(blank[..., None], fill, images)
                elif isinstance(part, RandomResizedCrop):
                    images, targets = self._cropped(part, own_key, images, targets)
                elif isinstance(part, MixUp):
                    own = beta(draws[0], part.alpha)
                    images, targets = blended(images, own), part._mixed(targets, own, training)
                elif isinstance(part, CutMix):
                    box = part._box(own_key, draws, rows, columns)
                    paste = functools.partial(_resample.pasted, box)
                    with self._moving(images):
                        images, targets = paste(images), self._masks(paste, targets, images)
                    if not self.targets:
                        targets = part._mixed(targets, 1 - box.mean((1, 2, 3)), training)
                elif isinstance(part, Compose):
                    images, targets = part._apply(own_key, images, targets, training)
                else:
                    images = part(own_key, images)
                is_batch = getattr(images, "ndim", 0) == 4  # A user's function may return anything.
                if is_batch and images.shape[1:3] != (rows.size, columns.size):
                    rows, columns = _places(images)
        return images, targets

    def _checked(self, images: Any) -> jax.Array:
        if not hasattr(images, "shape"):
            raise TypeError(
                f"augmentation takes one array of pictures, got {type(images).__name__}; for "
                "several inputs, write lambda key, inputs: (augment(key, inputs[0]), inputs[1])"
            )
        if len(images.shape) != 4:
            raise ValueError(
                "augmentation takes pictures of shape (batch, height, width, channels), got "
                f"{images.shape}; use x[..., None] for one channel, x[None] for one picture"
            )
        if images.dtype == bool:
            raise TypeError("augmentation takes no pictures of bool; use x.astype('float32')")
        return jnp.asarray(for_device("pictures", images))

    def _moving(self, images: jax.Array) -> contextlib.AbstractContextManager[object]:
        """By this note, `fit` refuses targets that would stay behind."""
        return contextlib.nullcontext() if self.targets else noted(MovesImages(*images.shape[1:3]))

    def _masks(self, change: Callable[[Any], Any], targets: Any, images: jax.Array) -> Any:
        return each_mask(change, targets, images.shape[:3]) if self.targets else targets

    def _moved(
        self, moves: list[Any], images: jax.Array, targets: Any, places: _Places, fill: float
    ) -> tuple[jax.Array, Any]:
        """Applies neighbouring moves as one resampling."""
        height, width = images.shape[1:3]

        def nearest(masks: jax.Array) -> jax.Array:
            rows, columns = y, x
            if self.mask_fill is None:
                rows, columns = jnp.clip(y, 0, height - 1), jnp.clip(x, 0, width - 1)
            outside = check_fill("mask_fill", self.mask_fill or 0, "masks", masks.dtype)
            return resample(masks, rows + 0.5, columns + 0.5, fill=outside, whole=True)

        with self._moving(images):
            zeros = jnp.zeros_like(images[..., 0], jnp.float32)  # It carries the batch's sharding.
            y, x = zeros + (places[0] - (height - 1) / 2), zeros + (places[1] - (width - 1) / 2)
            for move, _, draws in reversed(moves):
                y, x = move._source(draws, y, x)
            y, x = y + (height - 1) / 2, x + (width - 1) / 2
            targets = self._masks(nearest, targets, images)
            whole = all(isinstance(move, Shift | Flip) for move, _, _ in moves)
            return resample(images, y, x, fill=fill, whole=whole), targets

    def _cropped(self, part: Any, key: jax.Array, images: jax.Array, targets: Any) -> Any:
        with self._moving(images):
            spans, size = part._spans(key, *images.shape[:3]), part.size or images.shape[1:3]
            zeros = jnp.zeros_like(images[:, :1, :1, 0], jnp.float32)  # For the batch's sharding.
            spans = jax.tree.map(lambda number: zeros + number, spans)
            nearest = functools.partial(_resample.nearest_crops, spans=spans, size=size)
            targets = self._masks(nearest, targets, images)
            return _resample.resized_crops(images, spans, size), targets


class _ForLoss(NamedTuple):
    augment: Any
    loss: Callable[[Any, Any], Any]


def for_loss(augment: Any, loss: Callable[[Any, Any], Any]) -> Any:
    """Binds `loss` to `augment`, so that a mix learns from it what the targets stand for."""
    return _ForLoss(augment, loss) if _mixes(augment) else augment


def label_checks(augment: Any, outputs: Any, batch: Any) -> list[Callable[[Any], None]]:
    """Returns checks that refuse the targets that a result of `for_loss` cannot mix."""
    if not isinstance(augment, _ForLoss) or not jax.tree.leaves(batch):
        return []
    first = _mixes(augment.augment)[0]  # The others get rows.
    return [first._labels(outputs, augment.loss).checker(batch)]


def _mixes(augment: Any) -> list[_Mix]:
    """Lists the parts that blend targets."""
    if isinstance(augment, Compose) and not augment.targets:
        return [mix for part in augment.parts for mix in _mixes(part)]
    return [augment] if isinstance(augment, _Mix) else []


def changes_targets(augment: Any) -> bool:
    """Whether it is called as `f(key, images, targets)`."""
    has_masks = isinstance(augment, Compose) and augment.targets
    return bool(has_masks or isinstance(augment, _ForLoss) or _mixes(augment))


def augmented(augment: Any, key: jax.Array, batch: Any, forward: Any = None) -> tuple[Any, Any]:
    """Applies whatever `fit` takes as `augment` to `(inputs, targets)`. Targets may be None.

    `forward(inputs)` is the model. Only a mix traces it, to learn the number of classes.
    """
    inputs, targets = batch
    if isinstance(augment, type):
        raise TypeError(f"augment is a class; write {augment.__name__}(...)")
    if not changes_targets(augment):
        return inputs if augment is None else augment(key, inputs), targets
    augment, loss = augment if isinstance(augment, _ForLoss) else (augment, None)
    whole = augment if isinstance(augment, Compose) else Compose([augment])

    @functools.cache
    def training() -> tuple[Any, Any]:
        return jax.eval_shape(lambda: forward(whole._apply(key, inputs, None)[0])), loss

    return whole._apply(key, inputs, targets, forward and training)


def _places(images: jax.Array) -> _Places:
    rows = jnp.arange(images.shape[1], dtype=jnp.float32)[:, None]
    return rows, jnp.arange(images.shape[2], dtype=jnp.float32)[None]


def _settle(part: Any, field: str, check: Callable[..., Any], *bounds: Any) -> None:
    """Checks a setting and makes it a plain number, which leaves the images' dtype alone."""
    what = f"{type(part).__name__}'s {field}"
    object.__setattr__(part, field, check(what, getattr(part, field), *bounds))


def _check_pair(what: str, pair: Any, check: Callable[..., Any], *bounds: float) -> tuple[Any, Any]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise TypeError(f"{what} must be a pair of numbers, got {pair!r}")
    return check(what, pair[0], *bounds), check(what, pair[1], *bounds)
