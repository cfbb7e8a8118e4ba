"""JAX's cache of compiled programs, so that the next command need not compile them again."""

import contextlib
import hashlib
import os
import platform
import re
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from purenet.core import core_count
from purenet.data import cache_folder

_MOST_BYTES = 256 * 2**20
_CPU_TRAITS = re.compile(r"^(?:model name|model|flags|Features|CPU part|isa|cpu)\s*:.*", re.M)
_UNREADABLE = r"Error reading persistent compilation cache entry for '([^']*)'"


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Turns the cache on inside the block, unless the user has turned JAX's off."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        yield
        return
    chosen = jax.config.values["jax_compilation_cache_dir"]
    folder = _usable_folder(chosen)
    options: dict[str, Any] = {"jax_compilation_cache_dir": folder}
    # By default JAX keeps only what took a second to compile, and most programs take less.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        options["jax_persistent_cache_min_compile_time_secs"] = 0.0
    with contextlib.ExitStack() as stack:
        if folder is not None and chosen is None:
            options["jax_compilation_cache_max_size"] = _MOST_BYTES
            options["jax_persistent_cache_enable_xla_caches"] = "none"  # Those have no limit.
            stack.enter_context(_removing_unreadable(Path(folder)))
        stack.callback(reset_cache)
        for name, value in options.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        reset_cache()
        yield


@contextlib.contextmanager
def _removing_unreadable(folder: Path) -> Iterator[None]:
    """JAX never replaces an entry that a crash has cut. It only warns, and names the function."""
    usual = warnings.showwarning

    def show(message: Any, *rest: Any, **more: Any) -> None:
        if not (found := re.match(_UNREADABLE, str(message))):
            return usual(message, *rest, **more)
        with contextlib.suppress(OSError, ValueError):  # It is the one that was read last.
            marks = folder.glob(f"{found[1]}-*-atime")
            mark = max(marks, key=lambda path: int.from_bytes(path.read_bytes(), "little"))
            mark.with_name(mark.name.removesuffix("atime") + "cache").unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE)
        warnings.showwarning = show
        yield


def _usable_folder(chosen: str | None) -> str | None:
    """Whoever can put a program in the folder can run code as this user, so nobody else may."""
    try:
        if chosen is None:
            return str(_private(_private(cache_folder() / "programs") / _machine(), 0o700))
        return chosen if not chosen or "://" in chosen else str(_private(Path(chosen)))
    except OSError as error:
        variable = "PURENET_CACHE" if chosen is None else "JAX_COMPILATION_CACHE_DIR"
        warnings.warn(
            f"cannot keep compiled programs ({error}), so the next start will be as slow as this. "
            f"Set {variable} to a folder that you, and nobody else, can write to.",
            stacklevel=2,
        )
        return None


def _private(folder: Path, mode: int | None = None) -> Path:
    """Makes the folder, and gives its path without links. Raises if others could change it."""
    folder = Path(os.path.realpath(folder))
    for path in [*reversed(folder.parents), folder]:
        path.mkdir(mode=0o700, exist_ok=True)
        if not hasattr(os, "geteuid"):  # Windows has no such owners and modes.
            continue
        status = path.lstat()
        if status.st_uid not in (os.geteuid(), 0):
            raise PermissionError(f"{path} belongs to another user")
        # In a sticky folder, such as the temporary one, only an entry's owner can replace it.
        is_sticky = path != folder and status.st_mode & stat.S_ISVTX
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky:
            raise PermissionError(
                f"{path} can be written by other users, which chmod go-w would end"
            )
    if mode is not None:  # JAX's files follow the umask.
        folder.chmod(mode)
    return folder


def _machine() -> str:
    """Names what a CPU program is compiled for, since machines may share a home folder.

    XLA picks instructions by the processor, and splits sums by the number of cores.
    """
    try:
        traits = sorted(set(_CPU_TRAITS.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:
        traits = []
    threads = [os.environ.get(name) for name in ("NPROC", "PJRT_NPROC")]  # XLA obeys these.
    digest = hashlib.sha256(repr((traits or platform.node(), threads)).encode()).hexdigest()
    return f"{platform.machine()}-{core_count()}-cores-{digest[:16]}"
