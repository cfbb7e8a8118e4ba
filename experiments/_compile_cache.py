"""Compiled programs, kept on disk so that the next command need not compile them again."""

import contextlib
import hashlib
import os
import platform
import re
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache  # No public call puts another store in place of JAX's.

import purenet as pn

MOST_BYTES = 256 * 2**20
"""For all machines together. Beyond it, the programs that were used longest ago go."""

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_TRAITS = re.compile(r"^(?:model name|model|flags|Features|CPU part|isa|cpu)\s*:.*", re.M)
_DIGEST_BYTES = hashlib.sha256().digest_size


@contextlib.contextmanager
def in_use(warn: Callable[[str], None]) -> Iterator[None]:
    """Turns the cache on inside the block, unless the user has turned JAX's off."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        yield
        return
    with contextlib.ExitStack() as stack:
        # By default JAX keeps only what took a second to compile, and most programs take less.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            stack.enter_context(_option("jax_persistent_cache_min_compile_time_secs", 0.0))
        chosen = jax.config.values["jax_compilation_cache_dir"]
        folder = _usable_folder(chosen, warn)
        stack.enter_context(_option("jax_compilation_cache_dir", folder))
        compilation_cache.reset_cache()
        stack.callback(compilation_cache.reset_cache)
        if folder is not None and chosen is None:
            # XLA would write these itself, with none of the store's care.
            stack.enter_context(_option("jax_persistent_cache_enable_xla_caches", "none"))
            compilation_cache._cache = Store(Path(folder), warn)  # type: ignore[assignment]
        yield


def _usable_folder(chosen: str | None, warn: Callable[[str], None]) -> str | None:
    """Whoever can put a program in the folder can run code as this user, so nobody else may."""
    try:
        if chosen is None:
            return str(_private(_private(pn.data.cache_folder() / "programs") / machine()))
        return chosen if not chosen or "://" in chosen else str(_private(Path(chosen)))
    except OSError as error:
        warn(_not_kept(error, "PURENET_CACHE" if chosen is None else "JAX_COMPILATION_CACHE_DIR"))
        return None


def _private(folder: Path) -> Path:
    """Makes the folder, and gives its path without links. Raises if others could change it."""
    folder = Path(os.path.realpath(folder))
    for path in [*reversed(folder.parents), folder]:
        path.mkdir(mode=0o700, exist_ok=True)
        if cause := _opening(path.lstat(), above=path != folder):
            raise PermissionError(f"{path} {cause}")
    return folder


def _opening(status: os.stat_result, *, above: bool = False) -> str | None:
    """How another user could change a file or folder, or with `above`, replace what is in it."""
    if not hasattr(os, "geteuid"):  # Windows has no such owners and modes.
        return None
    if status.st_uid not in (os.geteuid(), 0):
        return "belongs to another user"
    # In a sticky folder, as the system's temporary one is, only an entry's owner can replace it.
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not (
        above and status.st_mode & stat.S_ISVTX
    ):
        return "can be written by other users, which chmod go-w would end"
    return None


def _not_kept(error: OSError, variable: str = "PURENET_CACHE") -> str:
    return (
        f"cannot keep compiled programs ({error}), so the next start will be as slow as this. "
        f"Set {variable} to a folder that you, and nobody else, can write to."
    )


def machine() -> str:
    """Names what a CPU program is compiled for, since machines may share a home folder.

    XLA picks instructions by the processor, and splits sums by the number of cores.
    """
    try:
        traits = sorted(set(_CPU_TRAITS.findall(_CPU_INFO.read_text())))
    except OSError:
        traits = []
    threads = [os.environ.get(name) for name in ("NPROC", "PJRT_NPROC")]  # XLA obeys these.
    digest = hashlib.sha256(repr((traits or platform.node(), threads)).encode()).hexdigest()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{platform.machine()}-{cores}-cores-{digest[:16]}"


class Store:
    """A file a program: its SHA-256, then its bytes. JAX calls `get` and `put`.

    JAX's own store writes in place and never replaces a file, so a cut one would stay for ever.
    """

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder = self._path = folder  # JAX logs `_path`.
        self._warn, self._has_warned = warn, False

    def get(self, key: str) -> bytes | None:
        """None for a file that is missing, damaged or open to others. JAX then compiles it anew."""
        try:
            if _opening(self._file(key).lstat()):
                return None
            content = self._file(key).read_bytes()
        except OSError:
            return None
        digest, program = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(program).digest() != digest:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._file(key))
        return program

    def put(self, key: str, value: bytes) -> None:
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            _private(self.folder)  # The user may have cleared the cache meanwhile.
            partial.touch(mode=0o600)
            partial.write_bytes(hashlib.sha256(value).digest() + value)
            partial.replace(self._file(key))
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            if not self._has_warned:
                self._has_warned = True
                self._warn(_not_kept(error))
        else:
            self._trim()

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.program"

    def _trim(self) -> None:
        files = []
        for pattern in ("*/*.program", "*/*.partial"):
            for path in self.folder.parent.glob(pattern):
                with contextlib.suppress(OSError):  # Another process may be trimming too.
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > MOST_BYTES:
                with contextlib.suppress(OSError):
                    path.unlink()


@contextlib.contextmanager
def _option(name: str, value: Any) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)
