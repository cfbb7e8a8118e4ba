"""A file's bytes, unpacked as they are read and held to the limits."""

import contextlib
import gzip
import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from purenet.data._errors import DataError
from purenet.data._options import Options
from purenet.data.readers._files import File

_GZIP_MAGIC = b"\x1f\x8b"
_LARGEST_DEFLATE_RATIO = 1032
_BYTES_FREE_OF_RATIO = 64 << 20
_CHUNK_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 16
_DAMAGE = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, NotImplementedError, OverflowError)


class Stream(io.BufferedReader):
    """The unpacked bytes. `packed` is the file as stored, and `source` that or its gunzip."""

    def __init__(self, packed: Any, source: Any, file: File, options: Options) -> None:
        super().__init__(_Counted(source, packed, file, options), _BUFFER_BYTES)
        self._file, self._options = file, options
        # It cannot hold more bytes than this.
        self._capacity = file.size * (1 if source is packed else _LARGEST_DEFLATE_RATIO)

    def read_rest(self, shape: tuple[int, ...], item_bytes: int = 1) -> bytearray:
        """Reads the values that a header has promised, which must end the file."""
        promised = math.prod(shape) * item_bytes
        promise = f"its header promises {promised:,} bytes, of shape {shape}"
        if promised > self._capacity:
            raise ValueError(f"cut short: {promise}, more than the file holds. Get it again.")
        check_unpacked(promised, self._file, self._options)
        if len(shape) > 1:
            what = f"{self._file}: as float32, its values take"
            self._options.check_bytes(4 * math.prod(shape), what)
        # Memory grows with the bytes that really arrive, never with what the header claims.
        values = bytearray()
        while chunk := self.read(min(_CHUNK_BYTES, promised - len(values))):
            values += chunk
        if len(values) < promised:
            raise ValueError(f"cut short: {promise}, but it holds {len(values):,}. Get it again.")
        if self.read(1):  # Reaching the end is also what makes gzip and zip verify their checksum.
            raise ValueError(f"too long: {promise}, but more follow.")
        return values


@contextlib.contextmanager
def opened(file: File, options: Options) -> Iterator[Stream]:
    """Opens `file`, and turns a `ValueError` of its reader into a `DataError` that names it.

    The bytes tell whether it is packed, since browsers unpack files without renaming them.
    """
    check_unpacked(file.size, file, options)
    packing = "zip"
    try:
        with contextlib.ExitStack() as stack:
            source: Any
            source = packed = stack.enter_context(file.open())
            if source.peek(2)[:2] == _GZIP_MAGIC:
                source = stack.enter_context(gzip.GzipFile(fileobj=source))
                packing = "gzip"
            yield Stream(packed, source, file, options)
    except ValueError as error:
        raise DataError(f"{file}: {error}") from None
    except EOFError:
        raise DataError(f"{file}: the {packing} data is cut short. Get the file again.") from None
    except _DAMAGE as error:
        raise DataError(f"{file}: the {packing} data is damaged ({error}). Get it again.") from None
    except OSError as error:
        raise DataError(f"{file}: cannot be read ({error.strerror}).") from error


def failed_download(start: bytes) -> str | None:
    """Says what came in a file's place, if it starts so. These would pass for a table's title."""
    if not start:
        return "it is empty"
    if re.match(rb"[\xef\xbb\xbf\s]*<([!?]|html|head|body)", start.lower()):
        return "it is an HTML or XML page, probably saved by a download that failed"
    is_pointer = start.startswith(b"version https://git-lfs")
    return "it is a Git LFS pointer; run `git lfs pull`" if is_pointer else None


def describe(start: bytes) -> str:
    """A clause on a file that is not what it should be, from its first bytes."""
    return failed_download(start) or f"it starts with {start[:24]!r}"


class _Counted(io.RawIOBase):
    """Nothing in a gzip file says truly how much it holds, so the limits are checked on the way."""

    def __init__(self, source: Any, packed: Any, file: File, options: Options) -> None:
        self._source, self._packed, self._file, self._options = source, packed, file, options
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._source.readinto(buffer)
        self._count += count
        # Against the packed bytes read so far, so that a long bomb ends as soon as a short one.
        stored = self._file.stored_size * self._packed.tell() // max(1, self._file.size)
        check_unpacked(self._count, self._file, self._options, stored)
        return count


def check_unpacked(size: int, file: File, options: Options, stored_size: int = 0) -> None:
    """`stored_size`: the bytes that gave `size`, if they are not the whole file."""
    options.check_bytes(size, f"{file}: it holds at least")
    stored_size = stored_size or file.stored_size
    if size > max(_BYTES_FREE_OF_RATIO, options.max_ratio * stored_size):
        raise DataError(
            f"{file}: {stored_size:,} of its bytes unpack to {size:,} or more, past the limit of "
            f"{options.max_ratio:g} times as many. If that is meant, raise `max_ratio=`."
        )
