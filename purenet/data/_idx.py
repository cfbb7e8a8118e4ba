"""One IDX file: two zero bytes, a type, a rank, a big-endian size an axis, then the values."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from purenet.data._errors import DataError

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08
_RANKS = {"labels": 1, "images": 3}
_LARGEST_DEFLATE_RATIO = 1032
_CHUNK_BYTES = 1 << 20


def read_idx(path: Path, contents: str) -> NDArray[np.uint8]:
    """Reads "images" (count, height, width) or "labels" (count,), packed or not.

    The bytes tell whether it is packed, since browsers unpack files without renaming them.
    """
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if file.peek(2)[:2] != _GZIP_MAGIC:
                return _parse(file, contents, capacity=size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse(unpacked, contents, capacity=size * _LARGEST_DEFLATE_RATIO)
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None
    except EOFError:
        raise DataError(f"{path}: the gzip data is cut short. Get the file again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path}: the gzip data is damaged ({error}). Get it again.") from None
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}).") from error


def _parse(stream: io.BufferedIOBase, contents: str, *, capacity: int) -> NDArray[np.uint8]:
    shape = _parse_header(stream, contents)
    promised = math.prod(shape)
    promise = f"its header promises {promised:,} bytes, of shape {shape}"
    if promised == 0:
        raise ValueError(f"holds no {contents}: its shape is {shape}.")
    if promised > capacity:
        raise ValueError(f"cut short: {promise}, more than the file holds. Get it again.")
    # Memory grows with the bytes that really arrive, never with what the header claims.
    values = bytearray()
    while chunk := stream.read(min(_CHUNK_BYTES, promised - len(values))):
        values += chunk
    if len(values) < promised:
        raise ValueError(f"cut short: {promise}, but it holds {len(values):,}. Get it again.")
    if stream.read(1):  # Reaching the end is also what makes gzip verify its checksum.
        raise ValueError(f"too long: {promise}, but more follow.")
    return np.frombuffer(values, np.uint8).reshape(shape)


def _parse_header(stream: io.BufferedIOBase, contents: str) -> tuple[int, ...]:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0":
        raise ValueError(f"not an IDX file: {_describe(magic + stream.read(60))}.")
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


def _describe(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "it is an HTML or XML page, probably saved by a download that failed"
    return f"it starts with {start[:24]!r}"
