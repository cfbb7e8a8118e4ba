"""One `.npy` file. NumPy parses the header; `numpy.load` would allocate whatever that promises."""

import io
import warnings

import numpy as np

from purenet.data._files import File
from purenet.data._options import Options
from purenet.data._stream import Stream, describe, opened

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000


def read_npy(file: File, options: Options) -> np.ndarray:
    with opened(file, options) as stream:
        shape, is_fortran, dtype = _parse_header(stream)
        if dtype.hasobject:
            raise ValueError(
                "holds pickled Python objects, which could run code. "
                "Save arrays of numbers or text: numpy.stack(pictures), labels.astype(str)."
            )
        if dtype.kind not in "biufUS" or not dtype.itemsize:
            raise ValueError(f"its values have type {dtype}, not plain numbers or text.")
        if min(shape, default=1) <= 0:
            raise ValueError(f"holds nothing: its shape is {shape}.")
        values = np.frombuffer(stream.read_rest(shape, dtype.itemsize), dtype)
        if dtype.kind == "U" and values.view(dtype.str[0] + "u4").max() > 0x10FFFF:
            raise ValueError("its text is damaged: it is not Unicode.")
        return values.reshape(shape, order="F" if is_fortran else "C")


def npy_shape(file: File, options: Options) -> tuple[int, ...]:
    with opened(file, options) as stream:
        return _parse_header(stream)[0]


def _parse_header(stream: Stream) -> tuple[tuple[int, ...], bool, np.dtype]:
    start = stream.read(8)
    if len(start) < 8 or not start.startswith(MAGIC):
        raise ValueError(f"not a NumPy file: {describe(start + stream.read(300))}.")
    is_first_version = start[6] == 1
    length = stream.read(2 if is_first_version else 4)
    header_bytes = min(int.from_bytes(length, "little"), _LONGEST_HEADER)
    header = io.BytesIO(length + stream.read(header_bytes))
    forms = np.lib.format
    parse = forms.read_array_header_1_0 if is_first_version else forms.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = parse(header)
    except Exception as error:  # The header is Python source, so a parser's errors come through.
        raise ValueError(f"its header, from byte 8, is damaged ({str(error)[:100]}).") from error
    return tuple(map(int, shape)), is_fortran, dtype
