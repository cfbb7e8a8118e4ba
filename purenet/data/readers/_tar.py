"""The files of a tar archive. It has no index, so they are read into memory in one pass."""

import functools
import io
import math
import tarfile

from purenet.data._errors import quoted
from purenet.data._options import Options
from purenet.data.readers._files import File, member_at
from purenet.data.readers._stream import opened


def files_in_tar(file: File, options: Options, enough: float = math.inf) -> list[File]:
    """It stops after the member that takes it past `enough` bytes."""
    files = {}  # A later member replaces an earlier one of its name.
    with opened(file, options) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
                for member in archive:
                    name, parts = member_at(file, member.name)
                    if member.isdir() or not parts:
                        continue
                    if not member.isreg() or member.issparse():
                        raise ValueError(
                            f"its member {quoted(member.name)} is a link or a special file. "
                            "Unpack the archive, and load the folder."
                        )
                    options.check_bytes(member.size, f"{name}: it holds")
                    contents = archive.extractfile(member).read()  # type: ignore[union-attr]
                    reader = functools.partial(_reader, contents)
                    files[parts] = File(name, parts, member.size, member.size, reader)
                    if archive.offset > enough:
                        return list(files.values())
            # tarfile takes a damaged header for the end, where only zeros may follow.
            if not (rest := stream.read()) or rest.strip(b"\0"):
                raise tarfile.ReadError("it does not end as one should")
        except (tarfile.TarError, RecursionError) as error:
            raise ValueError(f"the tar is damaged or cut short ({error}). Get it again.") from None
    return [files[parts] for parts in sorted(files)]


def _reader(contents: bytes) -> io.BufferedReader:
    return io.BufferedReader(io.BytesIO(contents))
