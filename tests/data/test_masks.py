"""`read_mask` gives the numbers that were saved."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from purenet.data import DataError, read_mask
from tests.data.loading import picture_bytes, write

pytestmark = pytest.mark.filterwarnings("error")
MASK = np.uint8([[0, 1, 3], [2, 0, 1]])
BITS, VOID = MASK % 2, np.where(MASK == 3, 255, MASK).astype(np.uint8)
COLORS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [224, 224, 192]])
BY_COLOR = {tuple(color): number for number, color in enumerate(COLORS.tolist())}


def with_palette(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(
        np.broadcast_to(np.uint8(colors).reshape(len(colors), -1), (len(colors), 3)).tobytes()
    )
    return image


def png(rows, width, bits, kind=0):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), bits, kind, 0, 0, 0))
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def tiff(values, *, packed=False, photometric=1):
    order, (height, width) = values.dtype.str[0].replace("|", "<"), values.shape
    pixels = zlib.compress(values.tobytes()) if packed else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if packed else 1}
    tags |= {262: photometric, 273: 122, 278: height, 279: len(pixels)}
    tags[339] = 1 + "uif".index(values.dtype.kind)
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, v, 0) for tag, v in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + pixels


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture_bytes(np.rot90(MASK), exif=exif)


SIGNED = MASK.astype(int) - 1
SAVED = {
    **{form: (picture_bytes(VOID, form), VOID) for form in ("PNG", "BMP", "TIFF", "PPM")},
    **{f"1-bit {f}": (picture_bytes(BITS > 0, f), BITS) for f in ("PNG", "BMP", "TIFF", "PPM")},
    **{
        f"palette {form}": (picture_bytes(with_palette(MASK, COLORS), form), MASK)
        for form in ("PNG", "BMP", "TIFF", "GIF")
    },
    **{
        f"TIFF {kind} {packed}": (tiff(SIGNED.astype(kind), packed=packed), SIGNED)
        for kind in ("i1", "<i2", ">i2", "<i4", ">i4", "<f4", ">f4")
        for packed in (False, True)
    },
    "0 and 1": (picture_bytes(BITS), BITS),
    "0 and 255": (picture_bytes(255 * BITS), 255 * BITS),
    "2 bits": (png([b"\x1c", b"\x84"], 3, 2), MASK),
    "4 bits": (png([b"\x01\x30", b"\x20\x10"], 3, 4), MASK),
    "16 bits": (picture_bytes(MASK * np.uint16(20_001)), MASK * np.uint16(20_001)),
    "16-bit TIFF": (tiff(MASK.astype(">u2"), packed=True), MASK),
    "32-bit TIFF": (tiff(MASK.astype("<u4")), MASK),
    "PGM up to 3": (b"P5 3 2 3\n" + MASK.tobytes(), MASK),
    "PGM up to 999": (b"P2 3 2 999\n0 1 3 2 0 1\n", MASK),
    "16-bit PGM": (b"P5 3 2 65535\n" + MASK.astype(">u2").tobytes(), MASK),
    "black and white palette": (picture_bytes(with_palette(BITS, [0, 255])), BITS),
    "grey ramp": (picture_bytes(with_palette(MASK, [0, 85, 170, 255])), MASK),
    "transparent index": (picture_bytes(with_palette(MASK, COLORS), transparency=0), MASK),
    "grey as RGB": (picture_bytes(np.dstack([MASK] * 3)), MASK),
    "opaque alpha": (picture_bytes(np.dstack([MASK, np.full_like(MASK, 255)])), MASK),
    "lossless WebP": (picture_bytes(MASK, "WEBP", lossless=True), MASK),
    "turned by EXIF": (turned(), MASK),
}
UNCLEAR = {
    "JPEG": (picture_bytes(MASK, "JPEG"), "compressed with loss"),
    "WebP": (picture_bytes(MASK, "WEBP"), "compressed with loss"),
    "JPEG in a TIFF": (picture_bytes(MASK, "TIFF", compression="jpeg"), "compressed with loss"),
    "colour": (picture_bytes(COLORS[MASK]), r"colors=\{\(0, 0, 0\): 0, \(128, 0, 0\): 1\}"),
    "alpha": (picture_bytes(np.dstack([0 * MASK, 255 * BITS])), "transparent"),
    "greys with a palette": (picture_bytes(with_palette(MASK, [0, 7, 2, 255])), "either could"),
    "greys in a GIF": (picture_bytes(255 * BITS, "GIF"), "either could"),
    "fractions": (tiff(np.float32(MASK / 2)), "holds 0.5"),
    "NaN": (tiff(np.float32([[np.nan]])), "holds nan"),
    "past int32": (tiff(np.uint32([[2**31]])), "holds 2147483648"),
    "white is zero": (tiff(MASK, photometric=0), "white as 0"),
    "16-bit colour": (png([bytes(6)], 1, 16, kind=2), "8-bit RGB"),
    "cut short": (picture_bytes(MASK)[:50], "cut short"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_mask_gives_the_numbers_that_were_saved(root, form):
    contents, saved = SAVED[form]
    mask = read_mask(write(root / "a.png", contents))
    np.testing.assert_array_equal(mask, np.int32(saved), strict=True)
    assert mask.flags.writeable


@pytest.mark.parametrize("form", UNCLEAR)
def test_a_mask_whose_classes_are_not_clear_is_refused(root, form):
    contents, cause = UNCLEAR[form]
    with pytest.raises(DataError, match=rf"a\.png: .*{cause}"):
        read_mask(write(root / "a.png", contents))


@pytest.mark.parametrize(
    ("contents", "colors", "classes"),
    [
        (picture_bytes(COLORS[MASK]), BY_COLOR, MASK),
        (picture_bytes(with_palette(3 - MASK, COLORS[::-1])), BY_COLOR, MASK),
        (picture_bytes(255 * BITS), {0: 0, 255: 1}, BITS),
        (picture_bytes(255 * BITS, "GIF"), {(0, 0, 0): 0, 255: 1}, BITS),
    ],
    ids=range(4),
)
def test_colors_gives_each_colour_its_class_and_must_have_them_all(root, contents, colors, classes):
    path = write(root / "a.png", contents)
    np.testing.assert_array_equal(read_mask(path, colors=colors), np.int32(classes), strict=True)
    with pytest.raises(DataError, match=r"row 0, column 1 holds .*`colors=` lacks"):
        read_mask(path, colors={color: n for color, n in colors.items() if n != 1})


def test_bad_options_and_too_many_pixels_are_refused(root):
    path = write(root / "a.png", picture_bytes(MASK))
    for colors in ([0, 1], {"red": 1}, {(1, 2): 1}, {0: 0.5}):
        with pytest.raises(DataError, match="`colors=` must be a dict"):
            read_mask(path, colors=colors)
    with pytest.raises(DataError, match="max_pixels"):
        read_mask(path, max_pixels=5)
