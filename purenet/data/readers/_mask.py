"""Decodes a segmentation mask's file, to the class numbers that it stores."""

import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from purenet.data._options import DataError, checked_options
from purenet.data.readers._files import File, file_at
from purenet.data.readers._images import (
    PHOTOMETRIC,
    SAMPLE_FORMAT,
    decoding,
    open_image,
    strict_pillow,
    upright,
)

Color = int | tuple[int, int, int]
_DARKEST_VISIBLE_GREY = 32
_SAVE_AS = "Save the class numbers as a grey PNG."


def read_mask(
    path: str | os.PathLike[str],
    *,
    colors: Mapping[Color, int] | None = None,
    max_pixels: int | None = None,
) -> NDArray[np.int32]:
    """Reads a segmentation mask: the numbers that a grey image stores, or a palette's indices.

    Nothing is scaled, so a mask of 0 and 255 gives 0 and 255. White is 1 in a 1-bit image.

        mask = pn.data.read_mask("masks/7.png")
        mask = pn.data.read_mask("masks/7.png", colors={0: 0, 255: 1, (128, 0, 0): 2})

    Args:
        path: The file, in one of `read_picture`'s formats that loses nothing.
        colors: The class of each grey value or (red, green, blue) that may occur. A mask in colour
            needs it. With it, a palette's colours count and not its indices.
        max_pixels: The limit on the file, 150 million by default.

    Returns:
        (height, width), int32, turned as the file's EXIF data says.

    Raises:
        DataError: The file is damaged, or its classes could only be guessed: it is compressed with
            loss, or has transparent parts, fractions, 16-bit colour or white stored as 0. Without
            `colors`, so is one that shows a colour, or whose palette's greys could be the classes.
    """
    file = file_at(Path(path).expanduser(), checked_options(max_pixels=max_pixels))
    classes = None if colors is None else _checked(colors)
    with strict_pillow(file.options.max_pixels), decoding(file) as contents:
        image, bits = open_image(file, contents)
        _check_is_exact(file, contents, image, bits)
        if image.mode == "P" and classes is None:
            return _indices(file, upright(image))
        values = _values(file, image, bits)
    if classes is not None:
        return _classes_of(file, values, classes)
    if (is_colored := (values != values[..., :1]).any(axis=-1)).any():
        color = tuple(values[is_colored][0].tolist())
        raise DataError(
            f"{file}: is in colour, so it states no class numbers. Give each colour's class, as in "
            f"`colors={{(0, 0, 0): 0, {color}: 1}}`."
        )
    return values[..., 0].copy()


def _checked(colors: Any) -> dict[tuple[int, ...], int]:
    """A grey value stands for three equal channels."""
    try:
        return {
            tuple(map(operator.index, np.broadcast_to(color, 3))): operator.index(number)
            for color, number in colors.items()
        }
    except (AttributeError, TypeError, ValueError):
        raise DataError(
            "`colors=` must be a dict from grey values or (red, green, blue) to class numbers, "
            f"such as {{0: 0, 255: 1}}, not {colors!r}."
        ) from None


def _check_is_exact(file: File, contents: bytes, image: Any, bits: int) -> None:
    is_lossy_webp = image.format == "WEBP" and b"VP8 " in _chunks(contents)
    is_lossy_tiff = re.search("jpeg|webp", str(image.info.get("compression")))
    if is_lossy_webp or image.format in ("JPEG", "MPO") or is_lossy_tiff:
        raise DataError(
            f"{file}: is compressed with loss, which invents classes along every edge. {_SAVE_AS}"
        )
    if getattr(image, "tag_v2", {}).get(PHOTOMETRIC) == 0:
        raise DataError(
            f"{file}: stores white as 0, so its numbers may be meant as they are or the other way "
            f"round. {_SAVE_AS}"
        )
    if len(image.getbands()) > 1 and (bits > 8 or image.mode == "CMYK" or _maximum(image) != 255):
        raise DataError(f"{file}: a mask with several channels must be 8-bit RGB. {_SAVE_AS}")


def _chunks(contents: bytes) -> list[bytes]:
    """Lists the names of a RIFF file's chunks."""
    names, start = [], 12
    while header := contents[start : start + 8]:
        names.append(header[:4])
        size = int.from_bytes(header[4:], "little")
        start += 8 + size + size % 2
    return names


def _maximum(image: Any) -> int:
    """Returns the pixel scale that a Netpbm file states, if Pillow scales by it; else 255."""
    arguments = image.tile[0].args if image.format == "PPM" and image.mode != "F" else None
    return arguments[1] if isinstance(arguments, tuple) and arguments[1] else 255


def _indices(file: File, image: Any) -> NDArray[np.int32]:
    """Programs that shrink a grey image give it a palette, in an order of their own."""
    indices, palette = np.asarray(image, np.int32), np.zeros((256, 3), int)
    given = image.getpalette() or []
    palette.flat[: len(given)] = given
    used = np.unique(indices)
    greys = palette[used, 0]
    if (palette[used] == greys[:, None]).all() and len(set(greys)) == len(used):
        is_not_for_show = (greys > 0) & (greys < min(_DARKEST_VISIBLE_GREY, 200 / len(used)))
        if (greys != used).any() and (image.format == "GIF" or is_not_for_show.any()):
            raise DataError(
                f"{file}: its palette shows the indices {used[:4].tolist()} as the greys "
                f"{greys[:4].tolist()}, and either could be the classes. Give each grey's class, "
                f"as in `colors={{{greys[-1]}: {used[-1]}, ...}}`."
            )
    return indices


def _values(file: File, image: Any, bits: int) -> NDArray[np.int32]:
    """Returns (height, width, 1 or 3), with Pillow's scaling undone."""
    tags, maximum = getattr(image, "tag_v2", {}), _maximum(image)
    image = upright(image)
    values = np.atleast_3d(image.convert("RGBA") if image.mode in ("P", "PA") else image)
    if values.shape[2] in (2, 4):
        if image.mode != "P" and (values[..., -1] != 255).any():
            raise DataError(
                f"{file}: has transparent parts, which may be a class or no label. {_SAVE_AS}"
            )
        values = values[..., :-1]
    if image.mode == "L" and tags.get(SAMPLE_FORMAT, [1])[0] == 2:
        values = values.view(np.int8)
    elif image.mode == "L" and bits < 8:
        values = values // (255 // (2**bits - 1))
    elif maximum != 255 and image.mode != "1":
        values = np.rint(values * (maximum / (255 if image.mode == "L" else 65535)))
    elif image.mode == "I" and tags.get(SAMPLE_FORMAT, [1])[0] == 1:
        values = values.view(np.uint32)
    if not (fits := (values == np.rint(values)) & (abs(values) < 2.0**31)).all():
        raise DataError(f"{file}: holds {values[~fits][0]}, which is no class number. {_SAVE_AS}")
    return values.astype(np.int32)


def _classes_of(
    file: File, values: np.ndarray, classes: Mapping[tuple[int, ...], int]
) -> NDArray[np.int32]:
    pixels = values.reshape(-1, values.shape[2])
    codes = pixels @ 256 ** np.arange(pixels.shape[1])
    _, firsts, inverse = np.unique(codes, return_index=True, return_inverse=True)
    found = [tuple(np.broadcast_to(color, 3).tolist()) for color in pixels[firsts]]
    for color, first in zip(found, firsts.tolist(), strict=True):
        if color not in classes:
            row, column = divmod(first, values.shape[1])
            raise DataError(
                f"{file}: row {row}, column {column} holds "
                f"{color if len(set(color)) > 1 else color[0]}, which `colors=` lacks."
            )
    numbers = np.array([classes[color] for color in found], np.int32)
    return numbers[inverse].reshape(values.shape[:2])
