"""One picture file, as the pixels that a person sees."""

import contextlib
import io
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from purenet.data._errors import DataError
from purenet.data._files import File, file_at
from purenet.data._options import Options, checked_options
from purenet.data._pixels import resized
from purenet.data._stream import describe, opened

SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
# Pillow knows many more, and starts another program for some of them.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP")
_PILLOW_LIMIT = threading.Lock()


def read_picture(
    path: str | os.PathLike[str], *, max_pixels: int | None = None
) -> NDArray[np.float32]:
    """Reads a PNG, JPEG, BMP, GIF, TIFF, WebP or Netpbm file as a person sees it.

    The picture is turned as its EXIF data says. What is transparent lies on white, or on black
    where white would hide everything.

        logits = model(params, pn.data.read_picture("digit.png")[None])

    Returns:
        (height, width, channels), float32 in [0, 1], with 1 channel for grey and 3 for colour.

    Raises:
        DataError: The file is no picture, is damaged, or has more than `max_pixels` (150 million).
    """
    file = file_at(Path(path).expanduser())
    return read_picture_file(file, checked_options(max_pixels=max_pixels))


def read_picture_file(file: File, options: Options) -> NDArray[np.float32]:
    """`read_picture` for a `File`. It also brings the picture to `options.size`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with opened(file, options) as stream:
        contents = io.BytesIO(stream.read())
    try:
        with _pillow_limit(options.max_pixels), Image.open(contents, formats=_FORMATS) as image:
            # A camera's JPEG may carry previews as further frames.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise DataError(f"{file}: holds several frames or pages. Save each as a picture.")
            if options.size:  # A JPEG decodes much faster at a half, a quarter or an eighth.
                image.draft(None, (2 * max(options.size),) * 2)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            picture = _seen(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(
            f"{file}: has more than the limit of {options.max_pixels:,} pixels. "
            "If that is meant, raise `max_pixels=`.",
            option="max_pixels",
        ) from None
    except UnidentifiedImageError:
        raise DataError(
            f"{file}: not a picture in a format that can be read ({', '.join(_FORMATS)}), "
            f"or damaged: {describe(contents.getvalue()[:300])}."
        ) from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # On damage, Pillow raises a dozen unrelated types.
        raise DataError(f"{file}: the picture is damaged or cut short ({error}).") from error
    if not 0 <= picture.min() <= picture.max() <= 1:
        raise DataError(f"{file}: its values do not fit 16 bits, or 0 to 1. Save it as a PNG.")
    return resized(picture, options.size) if options.size else picture


@contextlib.contextmanager
def _pillow_limit(pixels: int) -> Iterator[None]:
    """Pillow's limit is a global, and only Pillow can check it before each allocation."""
    from PIL import Image

    with _PILLOW_LIMIT, warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, pixels
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _seen(image: Any) -> NDArray[np.float32]:
    """(height, width, 1 or 3) in [0, 1], with the palette and the transparency resolved."""
    alpha = None
    if image.mode.startswith(("I", "F")):  # Pillow's `convert` would cut these off at 255.
        values = np.asarray(image)[..., None]
        colours = np.divide(values, 1 if image.mode == "F" else 65535, dtype=np.float32)
        if "transparency" in image.info:
            alpha = (values != image.info["transparency"]).astype(np.float32)
    else:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        has_alpha = image.has_transparency_data
        values = np.atleast_3d(image.convert(mode + "A" * has_alpha))
        colours = np.divide(values, 255, dtype=np.float32)
        if has_alpha:
            colours, alpha = colours[..., :-1], colours[..., -1:]
        if image.mode in ("P", "PA") and (colours == colours[..., :1]).all():
            colours = colours[..., :1]
    if alpha is None:
        return np.ascontiguousarray(colours)
    on_white = 1 - alpha * (1 - colours)
    if on_white.min() == 1 and alpha.any():  # White ink would vanish, so it goes on black.
        return alpha * colours
    return np.where(alpha == 1, colours, on_white)
