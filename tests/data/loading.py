"""What the tests of `load` share."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

from purenet.data import DataError, load


def refusal(source, option=None, **options):
    """The message, once it is known to name the source and the option that settles it."""
    with pytest.raises(DataError) as caught:
        load(source, **options)
    message = str(caught.value)
    assert caught.value.option == option, message
    assert str(source) in message
    assert option is None or f"`{option}=" in message
    return message


def assert_examples(examples, pixels, labels):
    """pixels: from 0 to 255, as (count, height, width) or with channels."""
    pixels = np.asarray(pixels)
    expected = ((pixels[..., None] if pixels.ndim == 3 else pixels) / 255.0).astype(np.float32)
    np.testing.assert_array_equal(examples[0], expected, strict=True)
    assert examples[0].flags.c_contiguous
    if labels is None:
        assert examples[1] is None
    else:
        np.testing.assert_array_equal(examples[1], np.int32(labels), strict=True)


def peak_bytes(function, *arguments, **options):
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo(name), contents, compression)
    return buffer.getvalue()


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def picture_bytes(picture, form="PNG", **options):
    buffer = io.BytesIO()
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(buffer, form, **options)
    return buffer.getvalue()
