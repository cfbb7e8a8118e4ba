"""What every command does: safe printing, a cache of compiled programs, and errors as messages."""

import atexit
import contextlib
import dataclasses
import gc
import hashlib
import os
import platform
import re
import shlex
import stat
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, TextIO

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from purenet.core import cache_folder, core_count
from purenet.data import DataError
from purenet.runs import RunError
from purenet.text import printable, without_url_secrets
from purenet.train import NonFiniteLossError

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_MOST_CACHE_BYTES = 256 * 2**20
_CPU_TRAITS = re.compile(r"^(?:model name|model|flags|Features|CPU part|isa|cpu)\s*:.*", re.M)
_UNREADABLE = r"Error reading persistent compilation cache entry for '([^']*)'"


class UsageError(Exception):
    """The person at the command line can put this right, and the message says how."""


class RunsDifferError(Exception):
    """A replay did not repeat its run."""


@dataclasses.dataclass(frozen=True)
class Command:
    """How the running program was started."""

    name: str
    words: tuple[str, ...]
    description: str | None

    @classmethod
    def running(cls) -> Self:
        main = sys.modules["__main__"]
        if (spec := getattr(main, "__spec__", None)) is not None:
            module = spec.name.removesuffix(".__main__")
            return cls(module.rpartition(".")[2], ("python", "-m", module), main.__doc__)
        file = getattr(main, "__file__", None)
        return cls(Path(file).stem if file else "study", ("python", sys.argv[0]), main.__doc__)

    def named(self, name: str) -> str:
        """Returns the command that starts another program of the same package or folder."""
        return shlex.join([*self.words[:-1], name.join(self.words[-1].rsplit(self.name, 1))])


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Exits with 2 for bad flags or inputs, 1 for a run that failed, and 130 at Ctrl-C."""
    try:
        with warnings.catch_warnings(), _rare_garbage_collection():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            with compile_cache():
                yield
    except (UsageError, DataError, RunError) as error:
        _exit(f"error: {error}", 2)
    except (ValueError, TypeError) as error:
        *callers, last = traceback.extract_tb(error.__traceback__)
        if not (last.filename.startswith(_PACKAGE) and (last.line or "").startswith("raise")):
            raise
        # purenet has refused an argument, so only the user's own line is of interest.
        own = [f for f in callers if f.filename.endswith(os.path.basename(sys.argv[0]))][-1:]
        places = (f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in own)
        _exit(f"error: {error}{''.join(places)}{_notes(error)}", 2)
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (NonFiniteLossError, OSError, RunsDifferError) as error:
        _exit(f"error: {error}{_notes(error)}", 1)
    except KeyboardInterrupt as error:
        _exit(f"interrupted{_notes(error)}", 130)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints lines that may hold names from users' data, by default to standard output."""
    stream = stream or sys.stdout
    lines = without_url_secrets(text).split("\n")
    print(*(printable(line, stream) for line in lines), sep="\n", file=stream, flush=True)


def warn(message: str) -> None:
    say(f"WARNING: {message}\n", sys.stderr)


def facts(values: Mapping[str, Any]) -> str:
    """Formats a line for each value that is not None, after its name."""
    width = max([14, *(len(name) for name, value in values.items() if value is not None)])
    lines = (f"{name:<{width}} {value}" for name, value in values.items() if value is not None)
    return "\n".join(printable(without_url_secrets(line), sys.stdout) for line in lines)


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Imports and traces make many objects that last, which Python would search again and again."""
    before = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)  # Nor need it search them at exit: every file is closed by then.
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _notes(error: BaseException) -> str:
    return "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))


def _exit(message: str, status: int) -> NoReturn:
    sys.stdout.flush()
    say(message, sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def compile_cache() -> Iterator[None]:
    """Turns JAX's cache of compiled programs on in the block, unless the user has turned it off."""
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
            options["jax_compilation_cache_max_size"] = _MOST_CACHE_BYTES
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
