"""The files of a folder or a zip, read in place: nothing is ever unpacked to disk."""

import contextlib
import dataclasses
import functools
import os
import stat
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from purenet.data._errors import DataError, quoted

ARCHIVES = (".zip", ".tar", ".tgz")
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class File:
    """A file on disk, in a zip or in memory. Readers take these, and so serve all three."""

    name: str  # For messages.
    parts: tuple[str, ...]  # Its path below the source.
    size: int
    stored_size: int  # Less than `size` in a zip.
    open: Callable[[], IO[bytes]]

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.parts[-1].lower().removesuffix(".gz"))[1]


def file_at(path: Path, parts: tuple[str, ...] = ()) -> File:
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}).") from error
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise DataError(f"{path}: not a regular file.")
    name, size = str(path), status.st_size
    # A lazy set keeps a `File` for each picture, and outlives a change of the working folder.
    whole = os.path.join(os.getcwd(), name) if not path.is_absolute() else name
    return File(name, parts or (path.name,), size, size, lambda: open(whole, "rb"))


def files_in_folder(
    folder: Path, parts: tuple[str, ...] = (), above: tuple[str, ...] = ()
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
            yield from files_in_folder(path, (*parts, name), (*above, real))
        else:
            yield file_at(path, (*parts, name))


def files_in_zip(file: File, closing: contextlib.ExitStack) -> list[File]:
    """The members that are not hidden. They can be read until `closing` ends."""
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
    files = []
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        name, parts = member_at(file, member.filename)
        if parts and not member.filename.endswith(("/", "\\")):
            open_member = functools.partial(_open_member, archive, member, name)
            stored_size = min(member.compress_size, file.stored_size)
            files.append(File(name, parts, member.file_size, stored_size, open_member))
    return files


def member_at(archive: File, path: str) -> tuple[str, tuple[str, ...]]:
    """A member's name for messages, and its parts: none if it is hidden."""
    path = path.replace("\\", "/")
    parts = tuple(part for part in path.split("/") if part not in ("", "."))
    if ".." in parts or path.startswith("/"):
        raise DataError(f"{archive}: its member {quoted(path)} points outside the archive.")
    name = f"{archive}/{path if path.isprintable() else repr(path)}"
    return name, () if any(map(_is_hidden, parts)) else parts


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> IO[bytes]:
    if member.flag_bits & 1:
        raise DataError(f"{name}: needs a password. Unpack the zip, and load the folder.")
    # zipfile unpacks a block of the other methods whole, however large it turns out.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(f"{name}: is not packed with Deflate. Unpack the zip, and load the folder.")
    return archive.open(member)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER
