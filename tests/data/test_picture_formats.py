"""Bit depths, transparency, EXIF and damage. The files are put together here, not by Pillow."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from purenet.data import DataError, read_picture
from tests.data.loading import peak_bytes, picture_bytes, write

pytestmark = pytest.mark.filterwarnings("error")
GREY = np.array([[[0], [1365]], [[2730], [4095]]])
COLOUR = np.array([[[100, 200, 4095], [101, 200, 4095]], [[65535, 0, 256], [1, 2, 40000]]])
ALPHA = np.array([[[65535], [0]], [[300], [40001]]])


def rows_of(values, bits):
    """Each row as bytes, with the high bit first."""
    digits = values.reshape(len(values), -1, 1) >> np.arange(bits)[::-1] & 1
    return [np.packbits(row).tobytes() for row in digits]


def png(values, bits, transparent=()):
    height, width, channels = values.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, bits, kind, 0, 0, 0),
        *([b"tRNS" + np.array(transparent, ">u2").tobytes()] * bool(transparent)),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows_of(values, bits)), 0),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def tiff(values, dtype, *, order="<", deflate=False, tags=()):
    """dtype: NumPy's code, or 12 for packed bits."""
    height, width, channels = values.shape
    if dtype == 12:
        bits, form, data = 12, 1, b"".join(rows_of(values, 12))
    else:
        bits, form = 8 * int(dtype[1]), "uif".index(dtype[0]) + 1
        data = values.astype(order + dtype).tobytes()
    data = zlib.compress(data) if deflate else data
    fields = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1, 273: 8, 277: channels}
    fields |= {262: 1 if channels == 1 else 2, 279: len(data), 339: form, **dict(tags)}
    entries = [struct.pack(f"{order}2HI2H", tag, 3, 1, fields[tag], 0) for tag in sorted(fields)]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def on_white(colours, alpha):
    return alpha * colours + 1 - alpha


BLENDED = on_white(COLOUR / 65535, ALPHA / 65535)
# The file, and what a person sees.
SEEN = {
    "12-bit TIFF": (tiff(GREY, 12), GREY / 4095),
    "12-bit packed TIFF": (tiff(GREY, 12, deflate=True), GREY / 4095),
    "8-bit TIFF, zero is white": (tiff(GREY // 17, "u1", tags={262: 0}), 1 - GREY // 17 / 255),
    "16-bit TIFF, zero is white": (tiff(GREY, "u2", tags={262: 0}), 1 - GREY / 65535),
    "float TIFF, zero is white": (tiff(GREY / 4095, "f4", tags={262: 0}), 1 - GREY / 4095),
    **{
        f"{name} TIFF, {order}, packed: {deflate}": (
            tiff(values, dtype, order=order, deflate=deflate),
            seen,
        )
        for name, values, dtype, seen in [
            ("16-bit grey", GREY, "u2", GREY / 65535),
            ("16-bit colour", COLOUR, "u2", COLOUR / 65535),
            ("float", GREY / 4096, "f4", GREY / 4096),
        ]
        for order in "<>"
        for deflate in (False, True)
    },
    "16-bit TIFF with alpha": (tiff(np.dstack([COLOUR, ALPHA]), "u2", tags={338: 2}), BLENDED),
    "16-bit turned TIFF": (tiff(COLOUR, "u2", tags={274: 6}), np.rot90(COLOUR, -1) / 65535),
    "16-bit colour PNG": (png(COLOUR, 16), COLOUR / 65535),
    "16-bit colour PNG with alpha": (png(np.dstack([COLOUR, ALPHA]), 16), BLENDED),
    "16-bit grey PNG with alpha": (
        png(np.dstack([GREY, ALPHA]), 16),
        on_white(GREY / 65535, ALPHA / 65535),
    ),
    "16-bit PPM": (b"P6 2 2 65535\n" + COLOUR.astype(">u2").tobytes(), COLOUR / 65535),
    "PPM as text": (b"P3 1 1 65535\n100 200 4095\n", COLOUR[:1, :1] / 65535),
    "8-bit PPM as text": (b"P3 1 1 255\n0 51 255\n", np.array([[[0, 0.2, 1]]])),
}
UNFIT = {
    "signed bytes": (tiff(GREY // 17 - 128, "i1"), "signed"),
    "signed 16 bits": (tiff(GREY, "i2"), "signed"),
    "32 bits": (tiff(GREY, "u4"), "32-bit"),
    "16-bit CMYK": (tiff(np.dstack([COLOUR, ALPHA]), "u2", tags={262: 5}), "16-bit colour"),
    "16-bit planes": (tiff(COLOUR, "u2", deflate=True, tags={284: 2}), "16-bit colour"),
    "16-bit premultiplied": (tiff(np.dstack([COLOUR, ALPHA]), "u2", tags={338: 1}), "16-bit"),
}


def assert_reads_as(root, contents, seen):
    picture = read_picture(write(root / "a.png", contents))
    np.testing.assert_allclose(picture, np.float32(seen), rtol=0, atol=2e-7, strict=True)


@pytest.mark.parametrize("form", SEEN)
def test_a_deep_picture_keeps_every_bit(root, form):
    assert_reads_as(root, *SEEN[form])


@pytest.mark.parametrize("form", UNFIT)
def test_a_picture_that_cannot_be_read_in_full_is_refused(root, form):
    contents, cause = UNFIT[form]
    with pytest.raises(DataError, match=rf"a\.tif: .*{cause}.*Save it as a PNG"):
        read_picture(write(root / "a.tif", contents))


@pytest.mark.parametrize(
    ("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)]
)
def test_a_pngs_transparent_colour_is_transparent_and_no_other(root, bits, channels):
    white = 2**bits - 1
    values = np.minimum([[[1, 1, 1], [0, 1, 1]], [[2, 1, 1], [257, 257, 257]]], white)
    values = values[..., :channels]
    seen = np.where((values == 1).all(axis=-1, keepdims=True), 1, values / white)
    assert_reads_as(root, png(values, bits, [1] * channels), seen)


@pytest.mark.parametrize("tag", [0x011A, 0x011B, 0x0128, 0x8769], ids=hex)
def test_a_jpeg_is_turned_although_another_exif_tag_is_text(root, tag):
    entries = struct.pack("<2H2I", 0x0112, 3, 1, 6) + struct.pack("<2HI4s", tag, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    stored = np.uint8([[0, 255]]).repeat(8, axis=0).repeat(8, axis=1)
    contents = picture_bytes(stored, "JPEG", exif=exif, quality=100)
    assert_reads_as(root, contents, np.rot90(stored, -1)[..., None] / 255)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "BMP", "GIF", "PPM"])
def test_half_a_picture_is_refused_whatever_pillow_was_told(root, monkeypatch, form):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    contents = picture_bytes(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8), form)
    with pytest.raises(DataError, match="cut short"):
        read_picture(write(root / "a.png", contents[: len(contents) // 2]))
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_png_is_refused_whichever_byte_of_its_pixels_has_changed(root):
    contents = png(GREY, 16)
    for place in range(contents.index(b"IDAT") + 4, contents.index(b"IEND") - 4):
        changed = bytearray(contents)
        changed[place] ^= 1
        with pytest.raises(DataError, match="damaged"):
            read_picture(write(root / "a.png", changed))


@pytest.mark.parametrize("ink", [0, 255])
def test_transparency_takes_a_few_bytes_a_pixel_beyond_the_result(root, ink):
    picture = Image.new("RGBA", (1500, 1000), (ink, ink, ink, 0))
    picture.putpixel((1499, 999), (ink, ink, ink, 255))
    seen, peak = peak_bytes(read_picture, write(root / "a.png", picture_bytes(picture)))
    assert (peak - seen.nbytes) / (1500 * 1000) < 8
    assert np.argwhere(seen[..., 0] != 1 - ink / 255).tolist() == [[999, 1499]]
