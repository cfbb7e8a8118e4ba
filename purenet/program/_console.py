"""What every command does: it prints text as text, and ends on an error with no traceback."""

import atexit
import contextlib
import dataclasses
import gc
import os
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Self, TextIO

from purenet.data import DataError
from purenet.program import _compile_cache
from purenet.runs import RunError
from purenet.text import printable, without_url_secrets
from purenet.train import NonFiniteLossError

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class UsageError(Exception):
    """Something that the person at the command line can put right. The message says how."""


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
        """That of another program beside this one."""
        return shlex.join([*self.words[:-1], name.join(self.words[-1].rsplit(self.name, 1))])


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Exits with 2 for bad flags or inputs, 1 for a run that failed, and 130 at Ctrl-C."""
    try:
        with warnings.catch_warnings(), _seldom_collecting():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            with _compile_cache.in_use():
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


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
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


def _exit(message: str, status: int) -> None:
    sys.stdout.flush()
    say(message, sys.stderr)
    sys.exit(status)
