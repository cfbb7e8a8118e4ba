"""The files of a folder, a zip or a tar, and their bytes, held to the limits of `load`.

Nothing is ever unpacked to disk.
"""

import contextlib
import dataclasses
import gzip
import io
import math
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from purenet.data._options import DataError, Options, quoted

Parts = tuple[str, ...]  # A path, as the names along it.
ARCHIVES = (".zip", ".tar", ".tgz")
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
_KINDS = {".npy": "arrays", ".npz": "arrays", ".csv": "table", ".tsv": "table"}
_KINDS |= dict.fromkeys(IMAGE_SUFFIXES, "images")
# With the formats that cannot be read: HEIC, AVIF, JPEG 2000, JPEG XL and DICOM.
_IMAGE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|P[1-6]\r?\n"
    rb"|....ftyp(hei|mif|avi)|\0\0\0\x0c(jP|JXL)|\xff\x0a|.{128}DICM",
    re.DOTALL,
)
CIFAR_10, CIFAR_PIXELS = r"data_batch_[0-9]+\.|test_batch\.", 3 * 32 * 32
_IDX_NAME = re.compile(r"(?i)(ubyte|[-._]idx\d?(-int)?)(\.gz)?$")
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_GZIP_MAGIC = b"\x1f\x8b"
_LARGEST_DEFLATE_RATIO = 1032
_BYTES_FREE_OF_RATIO = 64 << 20
_CHUNK_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 16
_DAMAGE = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, NotImplementedError, OverflowError)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class File:
    """A file on disk, in a zip or in memory. Readers take these, and so serve all three."""

    name: str  # For messages.
    parts: Parts  # Its path below the source.
    size: int
    stored_size: int  # Less than `size` in a zip.
    open: Callable[[], IO[bytes]]
    options: Options  # How to read it, and within which limits.

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    @property
    def path_to_ignore(self) -> str:
        return re.sub(r"(?<=\.npz)/.*", "", self.path)  # `ignore` sees an `.npz` as one file.

    @property
    def folder(self) -> Parts:
        return self.parts[:-1]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.parts[-1].lower().removesuffix(".gz"))[1]

    @property
    def has_cifar_size(self) -> bool:
        return any(self.size and self.size % (CIFAR_PIXELS + labels) == 0 for labels in (1, 2))

    @property
    def kind(self) -> str | None:
        """Which reader its name asks for: "images", "arrays", "table", "CIFAR" or "IDX"."""
        if (suffix := self.suffix) == ".bin":  # Weights and tokens have that suffix too.
            is_named = re.match(rf"{CIFAR_10}|(train|test)\.bin", self.parts[-1])
            return "CIFAR" if self.has_cifar_size or is_named else None
        return _KINDS.get(suffix) or ("IDX" if _IDX_NAME.search(self.parts[-1]) else None)


def kind_by_bytes(file: File) -> str:
    """Returns "zip", "tar" or one of the values of `File.kind`."""
    if (start := first_bytes(file, 262)).startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start[257:] == b"ustar" or file.suffix in (".tar", ".tgz"):
        return "tar"
    if file.kind == "CIFAR":  # Its first bytes may be anything.
        return "CIFAR"
    if start.startswith(b"\x93NUMPY"):
        return "arrays"
    if re.match(rb"\0\0[\x08-\x0e][\x01-\x04]", start):
        return "IDX"
    # A damaged file goes to the reader that its name asks for, whose message will fit best.
    return file.kind or ("images" if _IMAGE_START.match(start) else "table")


def file_at(path: Path, options: Options, parts: Parts = ()) -> File:
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}).") from error
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise DataError(f"{path}: not a regular file.")
    name, size = str(path), status.st_size
    # A lazy set keeps a `File` for each image, and outlives a change of the working folder.
    whole = name if path.is_absolute() else os.path.join(os.getcwd(), name)
    return File(name, parts or (path.name,), size, size, lambda: open(whole, "rb"), options)


def file_in_memory(name: str, parts: Parts, contents: bytes, options: Options) -> File:
    size = len(contents)
    return File(name, parts, size, size, lambda: io.BufferedReader(io.BytesIO(contents)), options)


def files_in_folder(
    folder: Path, options: Options, parts: Parts = (), above: Parts = ()
) -> Iterator[File]:
    """Yields every file that is not hidden, at any depth and through links."""
    if (real := os.path.realpath(folder)) in above:
        return  # A link back to a folder whose files are already being listed.
    try:
        names = sorted(name for name in os.listdir(folder) if not _is_hidden(name))
    except OSError as error:
        raise DataError(f"{folder}: cannot be read ({error.strerror}).") from error
    for name in names:
        if os.path.isdir(path := folder / name):
            yield from files_in_folder(path, options, (*parts, name), (*above, real))
        else:
            yield file_at(path, options, (*parts, name))


def members(file: File, closing: contextlib.ExitStack, enough: float = math.inf) -> list[File]:
    """Lists an archive's files until `closing` ends. A tar is read no further than `enough`."""
    if file.suffix != ".npz" and kind_by_bytes(file) == "tar":
        return _files_in_tar(file, enough)
    try:
        packed = closing.enter_context(file.open())
        try:  # macOS stores names as UTF-8 without saying so, and Windows as DOS's.
            archive = closing.enter_context(zipfile.ZipFile(packed, metadata_encoding="utf-8"))
        except UnicodeDecodeError:
            archive = closing.enter_context(zipfile.ZipFile(packed))
    except MemoryError:
        raise
    except Exception as error:  # On damage, zipfile raises half a dozen unrelated types.
        raise DataError(f"{file}: the zip is damaged or cut short ({error}).") from error

    def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
        if member.flag_bits & 1:
            raise ValueError("needs a password. Unpack the zip, and load the folder.")
        # zipfile unpacks a block of the other methods whole, however large it turns out.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("is not packed with Deflate. Unpack the zip, and load the folder.")
        return archive.open(member)

    files = []
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        name, parts = _member_at(file, member.filename)
        if parts and not member.filename.endswith(("/", "\\")):
            sizes = member.file_size, min(member.compress_size, file.stored_size)
            files.append(File(name, parts, *sizes, partial(open_member, member), file.options))
    if enough == math.inf:
        _check_unpacked(sum(member.size for member in files), file)
    return files


def _member_at(archive: File, path: str) -> tuple[str, Parts]:
    """Returns a member's name for messages, and its parts: none if it is hidden."""
    path = path.replace("\\", "/")
    parts = tuple(part for part in path.split("/") if part not in ("", "."))
    if ".." in parts or path.startswith("/"):
        raise DataError(f"{archive}: its member {quoted(path)} points outside the archive.")
    name = f"{archive}/{path if path.isprintable() else repr(path)}"
    return name, () if any(map(_is_hidden, parts)) else parts


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def _files_in_tar(file: File, enough: float) -> list[File]:
    """Reads the members into memory, since a tar has no index."""
    files = {}  # A later member replaces an earlier one of its name.
    with opened(file) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
                for member in archive:
                    name, parts = _member_at(file, member.name)
                    if member.isdir() or not parts:
                        continue
                    if not member.isreg() or member.issparse():
                        raise DataError(f"{name}: is a link or a special file. Unpack the archive.")
                    file.options.check_bytes(member.size, f"{name}: it holds")
                    contents = archive.extractfile(member).read()  # type: ignore[union-attr]
                    files[parts] = file_in_memory(name, parts, contents, file.options)
                    if archive.offset > enough:
                        return list(files.values())
            # tarfile takes a damaged header for the end, where only zeros may follow.
            if not (rest := stream.read()) or rest.strip(b"\0"):
                raise tarfile.ReadError("it does not end as one should")
        except (tarfile.TarError, RecursionError) as error:
            raise ValueError(f"the tar is damaged or cut short ({error}). Get it again.") from None
    return [files[parts] for parts in sorted(files)]


class _Unpacked(io.RawIOBase):
    """Nothing in a gzip file says truly how much it holds, so the limits are checked on the way."""

    def __init__(self, packed: Any, file: File) -> None:
        # The bytes tell whether it is packed, since browsers unpack files without renaming them.
        self.is_gzip = packed.peek(2)[:2] == _GZIP_MAGIC
        self._source = gzip.GzipFile(fileobj=packed) if self.is_gzip else packed
        self._packed, self._file, self._count = packed, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._count += (count := self._source.readinto(buffer))
        # Against the packed bytes read so far, so that a long bomb ends as soon as a short one.
        stored = self._file.stored_size * self._packed.tell() // max(1, self._file.size)
        _check_unpacked(self._count, self._file, stored)
        return count


@contextlib.contextmanager
def opened(file: File) -> Iterator["io.BufferedReader[_Unpacked]"]:
    """Gives the unpacked bytes, and turns their reader's `ValueError` into a `DataError`."""
    _check_unpacked(file.size, file)
    try:
        with file.open() as packed:
            yield io.BufferedReader(_Unpacked(packed, file), _BUFFER_BYTES)
    except ValueError as error:
        raise DataError(f"{file}: {error}") from None
    except EOFError:
        raise DataError(f"{file}: the packed data is cut short. Get the file again.") from None
    except _DAMAGE as error:
        raise DataError(f"{file}: the packed data is damaged ({error}). Get it again.") from None
    except OSError as error:
        raise DataError(f"{file}: cannot be read ({error.strerror}).") from error


def first_bytes(file: File, count: int = 512) -> bytes:
    with opened(file) as stream:
        return stream.read(count)


def read_array(file: File, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Reads the flat values that a header of `start` bytes has promised. They must end the file."""
    promised = math.prod(shape) * dtype.itemsize
    promise = f"its header promises {promised:,} bytes, of shape {shape}"
    with opened(file) as stream:
        if promised > file.size * (_LARGEST_DEFLATE_RATIO if stream.raw.is_gzip else 1):
            raise ValueError(f"cut short: {promise}, more than the file holds. Get it again.")
        _check_unpacked(promised, file)
        if len(shape) > 1:
            file.options.check_bytes(4 * math.prod(shape), f"{file}: as float32, its values take")
        stream.read(start)
        # Memory grows with the bytes that really arrive, never with what the header claims.
        values = bytearray()
        while chunk := stream.read(min(_CHUNK_BYTES, promised - len(values))):
            values += chunk
        if len(values) < promised:
            raise ValueError(f"cut short: {promise}, but it holds {len(values):,}. Get it again.")
        if stream.read(1):  # Reaching the end also makes gzip and zip verify their checksum.
            raise ValueError(f"too long: {promise}, but more follow.")
    return np.frombuffer(values, dtype)


def failed_download(start: bytes) -> str | None:
    """Says what came in a file's place, if it starts so. These would pass for a table's title."""
    if not start:
        return "it is empty"
    if re.match(rb"[\xef\xbb\xbf\s]*<([!?]|html|head|body)", start.lower()):
        return "it is an HTML or XML page, probably saved by a download that failed"
    is_pointer = start.startswith(b"version https://git-lfs")
    return "it is a Git LFS pointer; run `git lfs pull`" if is_pointer else None


def describe(start: bytes) -> str:
    """Describes a file that is not what it should be, from its first bytes."""
    return failed_download(start) or f"it starts with {start[:24]!r}"


def _check_unpacked(size: int, file: File, stored_size: int = 0) -> None:
    """Holds `size` unpacked bytes to the limits. They came of `stored_size`, or the whole file."""
    file.options.check_bytes(size, f"{file}: it holds at least")
    stored_size = stored_size or file.stored_size
    if size > max(_BYTES_FREE_OF_RATIO, file.options.max_ratio * stored_size):
        raise DataError(
            f"{file}: {stored_size:,} of its bytes unpack to {size:,} or more, past the limit of "
            f"{file.options.max_ratio:g} times as many. If that is meant, raise `max_ratio=`."
        )
