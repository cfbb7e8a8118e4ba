"""Decodes image files with Pillow: to the pixels that a person sees, or a mask's class numbers."""

import concurrent.futures
import contextlib
import functools
import io
import math
import operator
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from purenet.core import core_count
from purenet.data._dataset import Splits
from purenet.data._options import DataError, Options, checked_options
from purenet.data._pixels import Images, resize_image, with_channels
from purenet.data.readers._files import File, describe, file_at, opened

# Pillow knows many more, and starts another program for some of them.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP")
_PILLOW_SETTINGS = threading.Lock()
_BITS, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339  # TIFF's tags
# Of a 16-bit colour, Pillow keeps the high byte. Told the other byte order, it keeps the low one.
_LOW_BYTES = {"LA;16B": "BGRA"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in [("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L")]
}
_PIXELS_A_BLOCK = 1 << 16
_MOST_THREADS = 8
_BYTES_WORTH_A_THREAD = 1 << 14  # A smaller file's time goes to Python, which threads cannot share.
Color = int | tuple[int, int, int]
_DARKEST_VISIBLE_GREY = 32
_SAVE_AS = "Save the class numbers as a grey PNG."


def read_picture(
    path: str | os.PathLike[str], *, max_pixels: int | None = None
) -> NDArray[np.float32]:
    """Reads a PNG, JPEG, BMP, GIF, TIFF, WebP or Netpbm file as a person sees it.

    The image is turned as its EXIF data says. What is transparent lies on white, or on black
    where white would hide everything. Read a mask of class numbers with `read_mask`.

        logits = model(params, pn.data.read_picture("digit.png")[None])

    Args:
        path: The file. It keeps up to 16 bits of depth; no colour profile is applied.
        max_pixels: The limit on the file, 150 million by default.

    Returns:
        (height, width, channels), float32 in [0, 1], with 1 channel for grey and 3 for colour.

    Raises:
        DataError: The file is no image, is damaged, has several frames, or is past the limit. A
            TIFF is also refused for signed or 32-bit integers, or for 16-bit colour that is CMYK,
            premultiplied or stored in planes.
    """
    file = file_at(Path(path).expanduser(), checked_options(max_pixels=max_pixels))
    return _read_files([file])[0]


def decode_splits(splits: Splits, options: Options, closing: contextlib.ExitStack) -> Images:
    """Decodes each split's files. Lazy splits take over the archives that `closing` holds open.

    The images are in colour if all the files are stored so, or if any shows a colour; else grey.
    """
    files = [file for raw in splits.values() for file in raw.images]
    if not options.lazy:
        ends = np.cumsum([len(raw.images) for raw in splits.values()])
        return dict(zip(splits, np.split(stack_images(files), ends[:-1]), strict=True))
    size = _read_files(files[:1])[0].shape[:2]
    channels = options.channels or (3 if any(count == 3 for _, count in _scanned(files)) else 1)

    def read(own: np.ndarray, rows: np.ndarray) -> NDArray[np.float32]:
        batch = np.empty((len(rows), *size, channels), np.float32)
        for index, image in enumerate(_read_files(own[rows].tolist())):
            batch[index] = _fitted(image, batch, own[rows[index]], files[0])
        return batch

    weakref.finalize(read, closing.pop_all().close)
    return {split: functools.partial(read, raw.images) for split, raw in splits.items()}


def stack_images(files: list[File]) -> NDArray[np.float32]:
    """Returns (count, height, width, channels). It learns the channels on the way, in one pass."""
    images = np.empty((0, 0, 0, 0), np.float32)
    for index, (image, channels) in enumerate(_scanned(files)):
        file = files[index]
        if channels > images.shape[3]:  # The first image, or the first in colour.
            shape = (len(files), *(images.shape[1:3] if index else image.shape[:2]), channels)
            what = f"{file}: unless `size=` shrinks them, {len(files):,} such pictures take"
            file.options.check_bytes(4 * math.prod(shape), what, has_lazy_form=True)
            earlier, images = images[:index], np.empty(shape, np.float32)
            if index:
                images[:index] = earlier
        images[index] = _fitted(image, images, file, files[0])
    return images


def _scanned(files: list[File]) -> Iterator[tuple[NDArray[np.float32], int]]:
    """Yields each image, and the channels that it shows the set to need."""
    all_have_colours = True
    for file in files:
        [image] = _read_files([file])
        all_have_colours &= image.shape[2] == 3
        is_colour = (image != image[..., :1]).any() or (all_have_colours and file is files[-1])
        yield image, file.options.channels or (3 if is_colour else 1)


def _fitted(image: NDArray[np.float32], batch: np.ndarray, file: File, first: File) -> np.ndarray:
    """Gives an image the batch's channels. It must have the batch's size, which is `first`'s."""
    if image.shape[:2] != (size := batch.shape[1:3]):
        raise DataError(
            f"{file} has size {image.shape[:2]}, but {first} has {size}. "
            f"Give one size for all, as in `size={size}`."
        )
    return with_channels(image, batch.shape[3])


def _read_files(files: list[File]) -> list[NDArray[np.float32]]:
    """Decodes each file, and brings it to its options' `size`."""
    with _strict_pillow(files[0].options.max_pixels if files else 0):
        if len(files) < 2 or sum(file.size for file in files) < _BYTES_WORTH_A_THREAD * len(files):
            return list(map(_read, files))
        with concurrent.futures.ThreadPoolExecutor(min(core_count(), _MOST_THREADS)) as pool:
            return list(pool.map(_read, files))


def _read(file: File) -> NDArray[np.float32]:
    options = file.options
    with _decoding(file) as contents:
        values, scale = _stored(file, contents, None if options.as_published else options.size)
    if scale == 1 and not 0 <= values.min() <= values.max() <= 1:
        raise DataError(f"{file}: its values do not fit 0 to 1. Save it as a PNG.")
    if values.shape[2] in (1, 3):
        return resize_image(values, scale, file, options)
    result = _without_alpha(values, scale)
    if options.as_published and scale == 255:  # So that an opaque image gives what RGB would.
        return resize_image(np.rint(result * 255).astype(np.uint8), scale, file, options)
    return resize_image(result, 1, file, options)


@contextlib.contextmanager
def _decoding(file: File) -> Iterator[bytes]:
    """Gives the file's bytes, and turns what Pillow raises on them into a `DataError`."""
    from PIL import Image, UnidentifiedImageError

    with opened(file) as stream:
        contents = stream.read()
    try:
        yield contents
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(
            f"{file}: has more than the limit of {file.options.max_pixels:,} pixels. "
            "If that is meant, raise `max_pixels=`."
        ) from None
    except UnidentifiedImageError:
        raise DataError(
            f"{file}: not a picture in a format that can be read ({', '.join(_FORMATS)}), "
            f"or damaged: {describe(contents[:300])}."
        ) from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # On damage, Pillow raises a dozen unrelated types.
        raise DataError(f"{file}: the picture is damaged or cut short ({error}).") from error


@contextlib.contextmanager
def _strict_pillow(pixels: int) -> Iterator[None]:
    """Pillow's settings are globals, and only Pillow can check the limit before each allocation."""
    from PIL import Image, ImageFile

    with _PILLOW_SETTINGS:
        before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = pixels, False
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def _open_image(file: File, contents: bytes) -> tuple[Any, int]:
    """Returns Pillow's image, not yet decoded, and the bits of one of its values."""
    from PIL import Image

    image: Any = Image.open(io.BytesIO(contents), formats=_FORMATS)
    # Up to twice the limit Pillow only warns, and a thread cannot safely filter warnings.
    if image.width * image.height > (Image.MAX_IMAGE_PIXELS or 0):
        raise Image.DecompressionBombError
    # A camera's JPEG may carry previews as further frames.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise DataError(f"{file}: holds several frames or pages. Save each as a picture.")
    if image.format == "PNG":
        Image.open(io.BytesIO(contents)).verify()  # Decoding skips the pixels' checksums.
        return image, contents[24]
    if image.mode in ("I", "F") and (tile := image.tile[0]).codec_name == "libtiff":
        # libtiff gives this machine's byte order, and Pillow would take it for the file's.
        layout = re.sub(r"(?<=[0-9])B?(?=[SF]$)", "N", tile.args[0])
        image.tile = [tile._replace(args=(layout, *tile.args[1:]))]
    tags = getattr(image, "tag_v2", {})
    return image, tags.get(_BITS, [{"I": 16, "F": 32}.get(image.mode, 8)])[0]


def _stored(file: File, contents: bytes, size: tuple[int, int] | None) -> tuple[np.ndarray, int]:
    """Returns upright (height, width, channels), with any alpha last, and the pixel scale."""
    image, bits = _open_image(file, contents)
    if size:  # A JPEG decodes much faster at a half, a quarter or an eighth.
        image.draft(None, (2 * max(size),) * 2)
    tags = getattr(image, "tag_v2", {})
    if tags.get(_SAMPLE_FORMAT, [1])[0] == 2 or (bits > 16 and image.mode != "F"):
        raise DataError(f"{file}: signed or 32-bit integers have no white. Save it as a PNG.")
    if image.format == "PPM" and image.mode == "RGB" and (tile := image.tile[0]).args != "RGB":
        # Pillow rounds these colours to 8 bits, but not a grey image three times as wide.
        header = b"P%c %d %d %d " % (contents[1] - 1, 3 * image.width, image.height, tile.args[1])
        values, scale = _stored(file, header + contents[tile.offset :], None)
        return values.reshape(image.height, -1, 3), scale
    if bits <= 8:
        return _bytes(_upright(image), bits), 255
    is_grey = len(image.getbands()) == 1
    values = np.atleast_3d(_upright(image)) if is_grey else _deep_colours(file, contents, image)
    scale = 1 if image.mode == "F" else 2**bits - 1
    if "transparency" in image.info:
        is_opaque = (values != image.info["transparency"]).any(axis=-1)
        values = np.dstack([values, is_opaque * np.uint16(scale)])
    # Pillow heeds a TIFF whose white is zero only up to 8 bits.
    return (scale - values if tags.get(_PHOTOMETRIC) == 0 else values), scale


def _upright(image: Any) -> Any:
    from PIL import ExifTags, ImageOps

    image.load()
    exif = image.getexif()
    for tag in set(exif) - {ExifTags.Base.Orientation}:
        del exif[tag]  # Turning writes the others again, and fails on one of the wrong type.
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _bytes(image: Any, bits: int) -> NDArray[np.uint8]:
    """Resolves the palette and the transparent colour of an image of up to 8 bits."""
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.mode in ("P", "PA"):
        used = image.convert("RGBA").getcolors(1 << 16)
        mode = "L" if all(red == green == blue for _, (red, green, blue, _) in used) else "RGB"
    elif mode == "L" and "transparency" in image.info:  # Pillow scales the greys, but not this one.
        scale = 2**bits - 1
        image.info["transparency"] = (image.info["transparency"] & scale) * 255 // scale
    if image.has_transparency_data:
        mode += "A"
    return np.atleast_3d(image if image.mode == mode else image.convert(mode))


def _deep_colours(file: File, contents: bytes, image: Any) -> NDArray[np.uint16]:
    """Decodes twice: for the high byte of each value, and for the low."""
    twin, tiles = type(image)(io.BytesIO(contents)), image.tile
    # The first of a decoder's arguments, and a PNG's only one, is the layout of a pixel's bytes.
    layout = tiles[0].args if image.format == "PNG" else tiles[0].args[0]
    if not (low := _LOW_BYTES.get(layout)) or getattr(image, "tag_v2", {}).get(_PLANAR) == 2:
        raise DataError(f"{file}: 16-bit colour cannot be read in this layout. Save it as a PNG.")
    twin.tile = [t._replace(args=low if t.args == layout else (low, *t.args[1:])) for t in tiles]
    values = np.left_shift(_upright(image), 8, dtype=np.uint16) | np.asarray(_upright(twin))
    return values[..., 1::2] if layout == "LA;16B" else values


def _without_alpha(values: np.ndarray, scale: int) -> NDArray[np.float32]:
    """Returns (height, width, 1 or 3) in [0, 1], with the transparency resolved."""
    height, width, channels = values.shape
    pixels = values.reshape(-1, channels)
    result = np.empty((len(pixels), channels - 1), np.float32)
    for start in range(0, len(pixels), _PIXELS_A_BLOCK):  # So that the temporaries stay small.
        block = np.divide(pixels[start : start + _PIXELS_A_BLOCK], scale, dtype=np.float32)
        colours, alpha = block[:, :-1], block[:, -1:]
        on_white = np.where(alpha == 1, colours, 1 - alpha * (1 - colours))
        result[start : start + _PIXELS_A_BLOCK] = on_white
    if result.min() == 1 and pixels[:, -1].any():  # White ink would vanish, so it goes on black.
        np.divide(pixels[:, -1:], scale, out=result, dtype=np.float32)
    return result.reshape(height, width, -1)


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
    try:
        classes = {} if colors is None else {_rgb(c): operator.index(n) for c, n in colors.items()}
    except (AttributeError, TypeError, ValueError):
        raise DataError(
            "`colors=` must be a dict from grey values or (red, green, blue) to class numbers, "
            f"such as {{0: 0, 255: 1}}, not {colors!r}."
        ) from None
    with _strict_pillow(file.options.max_pixels), _decoding(file) as contents:
        image, bits = _open_image(file, contents)
        maximum = _check_is_exact(file, contents, image, bits)
        if image.mode == "P" and colors is None:
            return _palette_indices(file, _upright(image))
        values = _mask_values(file, image, bits, maximum)
    if colors is None:
        if (is_colored := (values != values[..., :1]).any(axis=-1)).any():
            raise DataError(
                f"{file}: is in colour, so it states no class numbers. Give each colour's class, "
                f"as in `colors={{(0, 0, 0): 0, {_rgb(values[is_colored][0])}: 1}}`."
            )
        return values[..., 0].copy()
    pixels = values.reshape(-1, values.shape[2])
    codes = pixels @ 256 ** np.arange(pixels.shape[1])
    _, firsts, inverse = np.unique(codes, return_index=True, return_inverse=True)
    present = [_rgb(color) for color in pixels[firsts]]
    for color, first in zip(present, firsts.tolist(), strict=True):
        if color not in classes:
            row, column = divmod(first, values.shape[1])
            held = color if len(set(color)) > 1 else color[0]
            raise DataError(
                f"{file}: row {row}, column {column} holds {held}, which `colors=` lacks."
            )
    return np.array([classes[c] for c in present], np.int32)[inverse].reshape(values.shape[:2])


def _rgb(color: Color | np.ndarray) -> tuple[int, ...]:
    return tuple(map(operator.index, np.broadcast_to(color, 3)))


def _check_is_exact(file: File, contents: bytes, image: Any, bits: int) -> int:
    """Returns the pixel scale that a Netpbm file states, if Pillow scales by it; else 255."""
    arguments = image.tile[0].args if image.format == "PPM" and image.mode != "F" else None
    maximum = arguments[1] if isinstance(arguments, tuple) and arguments[1] else 255
    codings, start = [image.format, str(image.info.get("compression"))], 12
    while image.format == "WEBP" and start < len(contents):  # Its chunks' names.
        name, size = contents[start : start + 4], contents[start + 4 : start + 8]
        codings.append(name.decode("latin-1"))
        start += 8 + (int.from_bytes(size, "little") + 1) // 2 * 2
    if any(re.search("JPEG|MPO|VP8 |jpeg|webp", coding) for coding in codings):
        problem = "is compressed with loss, which invents classes along every edge"
    elif getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0:
        problem = "stores white as 0, so its numbers may be meant either way round"
    elif len(image.getbands()) > 1 and (bits > 8 or image.mode == "CMYK" or maximum != 255):
        problem = "a mask with several channels must be 8-bit RGB"
    else:
        return maximum
    raise DataError(f"{file}: {problem}. {_SAVE_AS}")


def _mask_values(file: File, image: Any, bits: int, maximum: int) -> NDArray[np.int32]:
    """Returns (height, width, 1 or 3), with Pillow's scaling undone."""
    sample_format = getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, [1])[0]
    mode = (image := _upright(image)).mode
    values = np.atleast_3d(image.convert("RGBA") if mode in ("P", "PA") else image)
    if values.shape[2] in (2, 4):
        if mode != "P" and (values[..., -1] != 255).any():
            problem = "has transparent parts, which may be a class or no label"
            raise DataError(f"{file}: {problem}. {_SAVE_AS}")
        values = values[..., :-1]
    if mode == "L" and sample_format == 2:
        values = values.view(np.int8)
    elif mode == "L" and bits < 8:
        values = values // (255 // (2**bits - 1))
    elif maximum != 255 and mode != "1":
        values = np.rint(values * (maximum / (255 if mode == "L" else 65535)))
    elif mode == "I" and sample_format == 1:
        values = values.view(np.uint32)
    if not (fits := (values == np.rint(values)) & (abs(values) < 2.0**31)).all():
        raise DataError(f"{file}: holds {values[~fits][0]}, which is no class number. {_SAVE_AS}")
    return values.astype(np.int32)


def _palette_indices(file: File, image: Any) -> NDArray[np.int32]:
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
