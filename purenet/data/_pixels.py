"""From stored values to float32 images in [0, 1]: their shape, their pixel scale and their size."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from purenet.data._dataset import RawSplit, Splits
from purenet.data._options import DataError, Options

Images = dict[str, Any]
"""For each split, float32 NHWC or, if they are lazy, a function from row numbers to that."""

_CHANNEL_COUNTS = (1, 3, 4)
_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601, as in Pillow.
_VALUES_A_CHECK = 1 << 20


def fits_an_image(count: int, options: Options) -> bool:
    """Whether `count` values fill `options.shape` or, with no shape given, a square."""
    if options.shape:
        return count == math.prod(options.shape)
    return count > 1 and math.isqrt(count) ** 2 == count


def long_axes(shape: tuple[int, ...]) -> list[int]:
    """Returns the sizes above 1, by which (28, 28) and (28, 28, 1) compare equal."""
    return [size for size in shape if size != 1]


def shape_error(name: str, count: int, options: Options, advice: str = "") -> DataError:
    if options.shape:
        problem = f"but `shape={options.shape}` takes {math.prod(options.shape):,}."
    elif count > 3 and count == 3 * (side := math.isqrt(count // 3)) ** 2:
        problem = (
            f"probably in colour. Pass `shape=({side}, {side}, 3)` if each pixel's colours lie "
            f"together, or `shape=(3, {side}, {side})` if all of the red comes first."
        )
    else:
        problem = "which make no square picture. Pass `shape=(height, width)`."
    return DataError(f"{name}: an example has {count:,} values, {problem}{advice}")


def to_images(splits: Splits, options: Options) -> tuple[Images, float]:
    """Returns the images and `Dataset.scale`. It may overwrite a split's array."""
    shaped = {split: _shaped(raw, options) for split, raw in splits.items()}
    first, *_ = splits
    total, final = 0, {}
    for split, images in shaped.items():
        name, count = splits[split].name, images.shape[3]
        if options.channels and count not in (1, 3):
            raise DataError(f"{name}: `channels=` converts 1 or 3 channels, not {count}.")
        final[split] = (*(options.size or images.shape[1:3]), options.channels or count)
        if final[split] != final[first]:
            option = "size" if count == shaped[first].shape[3] else "channels"
            raise DataError(
                f"{name}: its pictures have shape {images.shape[1:]}, but those of "
                f"{splits[first].name} have {shaped[first].shape[1:]}. `{option}=` evens them."
            )
        total += 4 * (1 if options.lazy else len(images)) * math.prod(final[split])
        options.check_bytes(total, f"{name}: as float32, the pictures take", has_lazy_form=True)

    scales = {split: _pixel_scale(raw, options) for split, raw in splits.items()}
    unsure = [splits[split] for split in splits if not scales[split] and splits[split].images.any()]
    if unsure and 255 in scales.values():
        raise DataError(
            f"{unsure[0].name}: holds only zeros and ones beside a split of bytes, so it could be "
            "black and white, or dark. If it is dark, pass `scale=255`; else load it alone."
        )
    result: Images = {}
    for split, images in shaped.items():
        own = dataclasses.replace(options, crop=None) if splits[split].is_cropped else options
        read = functools.partial(_converted, images, scales[split] or 1, splits[split].name, own)
        result[split] = read if options.lazy else read(slice(None))
    return result, 255 if splits[first].scale == 1 else scales[first] or 1


def with_channels(images: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Converts grey to colour or back, on the last axis."""
    if images.shape[-1] == count:
        return images
    if count == 3:
        return images.repeat(3, axis=-1)
    # The sum is float64, so that a grey stored as colour keeps its exact value.
    return np.einsum("...c,c->...", images, _LUMA).astype(np.float32)[..., None]


def _converted(
    stored: np.ndarray, scale: float, name: str, options: Options, rows: Any
) -> NDArray[np.float32]:
    images = stored[rows]
    if options.size and (options.crop or options.size != images.shape[1:3]):
        result = np.empty((len(images), *options.size, images.shape[3]), np.float32)
        for index, values in enumerate(images):
            result[index] = resize_image(values, scale, name, options)
    else:
        in_place = images.dtype == np.float32 and images.flags.c_contiguous
        result = images if in_place else np.empty(images.shape, np.float32)
        np.divide(images, scale, out=result, dtype=np.float32)
    return with_channels(result, options.channels or result.shape[3])


def _shaped(raw: RawSplit, options: Options) -> np.ndarray:
    """Returns a view of the values as (count, height, width, channels)."""
    stored = raw.images.shape[1:]
    count = math.prod(stored)
    if (options.shape or len(stored) == 1) and not fits_an_image(count, options):
        raise shape_error(raw.name, count, options)
    own, given = long_axes(stored), long_axes(options.shape or ())
    if own != given and sorted(own) == sorted(given):  # Reshaping would scramble the pixels.
        raise DataError(
            f"{raw.name}: an example is stored as {stored}, not as `shape={options.shape}`. "
            "Leave that option off: channels come out last anyway."
        )
    shape = options.shape or (stored if len(stored) > 1 else (math.isqrt(count),) * 2)
    if len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > 4 and not options.shape):
        raise DataError(
            f"{raw.name}: an example has shape {stored}, which is no picture. "
            "Pass `shape=(height, width, channels)`."
        )
    images = raw.images.reshape(-1, *shape)
    if len(shape) == 2:
        images = images[..., None]
    elif shape[2] not in _CHANNEL_COUNTS and shape[0] <= 4 and shape[::2] != (2, 2):
        images = np.moveaxis(images, 1, -1)
    transpose = raw.is_transposed if options.transpose is None else options.transpose
    return images.swapaxes(1, 2) if transpose else images


def _pixel_scale(raw: RawSplit, options: Options) -> float | None:
    """Checks that every value is in range. Returns None if all are zeros and ones."""
    if raw.images.dtype == bool or raw.scale == 1:
        return 1
    given = options.scale or raw.scale
    if given == 255 and raw.images.dtype == np.uint8:
        return given
    values = raw.images.reshape(len(raw.images), -1)
    low, high = float(values.min()), float(values.max())

    def first(is_wrong: np.ndarray) -> str:
        """The place and the value of the first wrong pixel, for a message."""
        example, pixel = divmod(int(is_wrong.argmax()), values.shape[1])
        place = raw.cell(example, pixel) if raw.cell else f"example {example:,}, value {pixel:,}"
        return f"{raw.name}, {place} holds {str(values[example, pixel]).removesuffix('.0')}"

    if not math.isfinite(low + high):
        raise DataError(f"{first(~np.isfinite(values))}, which is no pixel.")
    if low < 0:
        raise DataError(f"{first(values < 0)}, but pixels start at 0. Were they normalised?")
    if high > (scale := given or 255) and (values > scale).any():
        raise DataError(
            f"{first(values > scale)}, but pixels go up to {scale:g}. "
            "If white is a larger number, pass it as `scale=`."
        )
    if given:
        return given
    blocks = np.array_split(values, 1 + values.size // _VALUES_A_CHECK)
    if values.dtype.kind == "f" and any((block != np.rint(block)).any() for block in blocks):
        if high <= 1:
            return 1
        raise DataError(
            f"{first(values != np.rint(values))} and {first(values > 1)}, so the pixels are "
            "neither whole numbers nor within 0 to 1. Pass the value of white, as in `scale=255`."
        )
    return 255 if high > 1 else None


def resize_image(
    values: np.ndarray, scale: float, name: object, options: Options
) -> NDArray[np.float32]:
    """values: (height, width, channels), from 0 to `scale`. The result is within [0, 1].

    With `crop` or `interpolation`, bytes are resized as bytes, which published models have seen.
    """
    is_bytes = options.as_published and scale == 255
    is_bytes = is_bytes and (values.dtype == np.uint8 or (values == np.rint(values)).all())
    if is_bytes:
        values = values.astype(np.uint8, copy=False)
    elif scale != 1 or values.dtype != np.float32 or not values.flags.writeable:
        values = np.divide(values, scale, dtype=np.float32)
    if size := options.size:
        from PIL import Image

        (height, width), whole = values.shape[:2], size
        if options.crop:  # The size to crop from keeps the proportions, and rounds as timm does.
            tall, wide = (math.floor(side / options.crop) for side in size)
            ratio, least = min(height / tall, width / wide), min(height, width)
            whole = round(height / ratio), round(width / ratio)
            whole = (tall * height // least, wide * width // least) if tall == wide else whole
        if options.crop and math.prod(whole) > max(options.max_pixels, height * width):
            raise DataError(
                f"{name}: a picture of size {height, width} would grow to {whole} before it is "
                f"cropped, past the limit of {options.max_pixels:,} pixels. If that is meant, "
                "raise `max_pixels=`."
            )
        if whole != (height, width):  # Shrinking averages over all the pixels.
            method = Image.Resampling[(options.interpolation or "bilinear").upper()]
            planes = [values] if is_bytes and values.shape[2] == 3 else [*values.transpose(2, 0, 1)]
            resized = (Image.fromarray(plane).resize(whole[::-1], method) for plane in planes)
            values = np.dstack([np.asarray(plane) for plane in resized])
            values = values if is_bytes else values.clip(0, 1)
        top, left = (round((long - short) / 2) for long, short in zip(whole, size, strict=True))
        values = values[top : top + size[0], left : left + size[1]]
    return np.divide(values, 255, dtype=np.float32) if is_bytes else values
