"""One IDX file: two zero bytes, a type, a rank, a big-endian size an axis, then the values."""

import struct

import numpy as np
from numpy.typing import NDArray

from purenet.data._files import File
from purenet.data._options import Options
from purenet.data._stream import Stream, describe, opened

_UNSIGNED_BYTE = 0x08
_RANKS = {"labels": 1, "images": 3}


def read_idx(file: File, contents: str, options: Options) -> NDArray[np.uint8]:
    """Reads "images" (count, height, width) or "labels" (count,), packed or not."""
    with opened(file, options) as stream:
        shape = _parse_header(stream, contents)
        if 0 in shape:
            raise ValueError(f"holds no {contents}: its shape is {shape}.")
        return np.frombuffer(stream.read_rest(shape), np.uint8).reshape(shape)


def _parse_header(stream: Stream, contents: str) -> tuple[int, ...]:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0":
        raise ValueError(f"not an IDX file: {describe(magic + stream.read(60))}.")
    value_type, rank = magic[2:]
    if value_type != _UNSIGNED_BYTE:
        raise ValueError(f"its values have IDX type {value_type:#04x}, not 0x08 (unsigned bytes).")
    if rank != _RANKS[contents]:
        for other, other_rank in _RANKS.items():
            if rank == other_rank:
                raise ValueError(f"holds {other}, not {contents}. Are the two files swapped?")
        raise ValueError(f"has {rank} axes, but {contents} have {_RANKS[contents]}.")
    sizes = stream.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise ValueError("cut short inside its header. Get it again.")
    return struct.unpack(f">{rank}I", sizes)
