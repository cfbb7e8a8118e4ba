"""What every command does: safe printing, a cache of compiled programs, and errors as messages."""

import atexit
import contextlib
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
from typing import Any, NoReturn, TextIO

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


def program_name() -> str:
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return spec.name.removesuffix(".__main__").rpartition(".")[2]
    return Path(getattr(main, "__file__", None) or "study").stem


def command_of(name: str) -> str:
    """Returns the command that starts this program, or another of its package or folder."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    own = spec.name.removesuffix(".__main__") if spec else sys.argv[0]
    other = name.join(own.rsplit(program_name(), 1))  # It replaces the last occurrence.
    return shlex.join(["python", "-m", other] if spec else ["python", other])


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Exits with 2 for bad flags or inputs, 1 for a run that failed, and 130 at Ctrl-C."""
    # Imports and traces make many objects that last, which Python would search again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)  # Nor need it search them at exit: every file is closed by then.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            with compile_cache():
                yield
    except (UsageError, DataError, RunError) as error:
        leave(f"error: {error}", 2)
    except (ValueError, TypeError) as error:
        *callers, last = traceback.extract_tb(error.__traceback__)
        if not (last.filename.startswith(_PACKAGE) and (last.line or "").startswith("raise")):
            raise
        # purenet has refused an argument, so only the user's own line is of interest.
        own = [f for f in callers if f.filename.endswith(os.path.basename(sys.argv[0]))][-1:]
        places = (f"\n  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in own)
        leave(f"error: {error}{''.join(places)}", 2, error)
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (NonFiniteLossError, OSError) as error:
        leave(f"error: {error}", 1, error)
    except KeyboardInterrupt as error:
        leave("interrupted", 130, error)
    finally:
        gc.set_threshold(*thresholds)


def leave(message: str, status: int, error: BaseException | None = None) -> NoReturn:
    """Prints the message with the error's notes, and exits."""
    sys.stdout.flush()
    say("\n".join([message, *getattr(error, "__notes__", ())]), sys.stderr)
    sys.exit(status)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints lines that may hold names from users' data, by default to standard output."""
    stream = stream or sys.stdout
    lines = without_url_secrets(text).split("\n")
    print(*(printable(line, stream) for line in lines), sep="\n", file=stream, flush=True)


def warn(message: str) -> None:
    say(f"WARNING: {message}\n", sys.stderr)


def facts(values: Mapping[str, Any]) -> str:
    """Formats a line for each value that is not None, after its name."""
    shown = {name: value for name, value in values.items() if value is not None}
    width = max([14, *map(len, shown)])
    lines = (without_url_secrets(f"{name:<{width}} {value}") for name, value in shown.items())
    return "\n".join(printable(line, sys.stdout) for line in lines)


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
    usual = warnings.showwarning

    def remove_unreadable(message: Any, *rest: Any, **more: Any) -> None:
        """JAX never replaces an entry that a crash has cut. It only warns, naming the function."""
        if not (found := re.match(_UNREADABLE, str(message))):
            return usual(message, *rest, **more)
        with contextlib.suppress(OSError, ValueError):  # It is the one that was read last.
            marks = Path(str(folder)).glob(f"{found[1]}-*-atime")
            mark = max(marks, key=lambda path: int.from_bytes(path.read_bytes(), "little"))
            mark.with_name(mark.name.removesuffix("atime") + "cache").unlink()

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        if folder is not None and chosen is None:
            options["jax_compilation_cache_max_size"] = _MOST_CACHE_BYTES
            options["jax_persistent_cache_enable_xla_caches"] = "none"  # Those have no limit.
            warnings.filterwarnings("always", _UNREADABLE)
            warnings.showwarning = remove_unreadable
        stack.callback(reset_cache)
        for name, value in options.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        reset_cache()
        yield


def _usable_folder(chosen: str | None) -> str | None:
    """Whoever can put a program in the folder can run code as this user, so nobody else may."""
    try:
        if chosen is None:
            folder = _private(_private(cache_folder() / "programs") / _machine())
            folder.chmod(0o700)  # JAX's files follow the umask.
            return str(folder)
        return chosen if not chosen or "://" in chosen else str(_private(Path(chosen)))
    except OSError as error:
        variable = "PURENET_CACHE" if chosen is None else "JAX_COMPILATION_CACHE_DIR"
        warnings.warn(
            f"cannot keep compiled programs ({error}), so the next start will be as slow as this. "
            f"Set {variable} to a folder that you, and nobody else, can write to.",
            stacklevel=2,
        )
        return None


def _private(folder: Path) -> Path:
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
            raise PermissionError(f"{path} can be written by other users, until you chmod go-w it")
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
