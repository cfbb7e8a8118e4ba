"""All that core does on the machine: `save` and `load`, atomic writes, threads and the cache."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from purenet.core._tree_file import FileError, TreeFile, encode

Content = bytes | list[Any]  # A file's bytes, or a list of their parts.
PARTIAL_PATTERN = ".purenet-*.partial"  # Matches what a killed writer leaves behind.
_T = TypeVar("_T")


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of arrays to one safetensors file, each leaf under its path.

    A save that fails or is killed leaves an earlier file as it was.

        pn.save("weights.safetensors", {"params": result.params, "state": result.state})

    Args:
        path: the file. Its folder is made if need be.
        tree: any pytree of numbers, keys, and arrays of bool, integers, floats or complex64.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path comes first, as in save(path, tree); got {type(path).__name__}")
    write_atomically(path, encode(tree))


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads what `save` wrote, bit for bit. Nothing in the file is ever run.

        params = pn.load("weights.safetensors")["params"]

    Args:
        path: the file. A safetensors file from another program gives a flat dict.
        like: a pytree of arrays or `ShapeDtypeStruct`s. The file must have just its leaves, with
            their shapes and types, and the result gets its structure and shardings. Without it,
            named tuples and dataclasses come back as dicts.

    Raises:
        ValueError: the file is damaged, is from a newer purenet, does not match `like`, or is of
            a run with `shard_params`, which `read_run` reads.
    """
    file = TreeFile.decode(Path(path).expanduser().read_bytes(), str(path))
    if isinstance(file.notes, dict) and "shards" in file.notes:
        raise FileError(
            f"{path} is of a run with shard_params=True, and its split arrays are in "
            f"{file.notes['shards']['folder']}; read the run's folder with "
            "pn.read_run(folder).weights()"
        )
    return file.tree() if like is None else file.like(like)


def write_atomically(path: str | os.PathLike[str], content: Content) -> None:
    """Replaces the file at `path`, and returns once the disk has it. A link is followed.

    A crash or a power cut leaves either the old file or the new one. A device or a pipe, such as
    /dev/null, is written to and not replaced.
    """
    path = Path(path).expanduser()
    if path.is_char_device() or path.is_fifo():
        path.write_bytes(b"".join(content) if isinstance(content, list) else content)
        return
    path = path.resolve()
    try:
        make_folder(path.parent)
        with staged(path, content) as partial:
            partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        reason = f"{error.strerror}, so this file was not written and no earlier one changed"
        raise OSError(error.errno, reason, str(path)) from None
    flush_folder(path.parent)


@contextlib.contextmanager
def staged(path: Path, content: Content, pattern: str = PARTIAL_PATTERN) -> Iterator[Path]:
    """A new file beside `path`, with its mode and flushed. It is removed unless it gets renamed."""
    partial = path.with_name(pattern.replace("*", uuid.uuid4().hex))
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(path.stat().st_mode & 0o777)
            file.writelines(content if isinstance(content, list) else [content])
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        flush_folder(folder.parent)


def flush_folder(folder: Path) -> None:
    """A new name is durable only once its folder is. Windows and some mounts have no such call."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def in_background(function: Callable[[], _T], *, now: bool = False) -> Future[_T]:
    """Calls it in a thread, or `now` in this one. Python goes on while a thread hashes."""
    if now:
        future: Future[_T] = Future()
        future.set_result(function())
        return future
    thread = ThreadPoolExecutor(1, "purenet-digest")
    future = thread.submit(function)
    thread.shutdown(wait=False)
    return future


def core_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path:
    """The folder of purenet's caches: `$PURENET_CACHE`, or else the user's. It may not exist."""
    import platformdirs

    folder = os.environ.get("PURENET_CACHE") or platformdirs.user_cache_dir("purenet")
    return Path(folder).expanduser()
