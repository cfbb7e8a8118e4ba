"""The command line: flags, the choice of kernels, and errors without a traceback."""

import atexit
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO, TypeVar

import jax
import tyro

import purenet as pn
from experiments import _compile_cache

Options = TypeVar("Options")
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def optional(metavar: str) -> Any:
    """A flag whose help text says what its absence means."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


Number = Annotated[int, tyro.conf.arg(metavar="N")]
OptionalNumber = Annotated[int | None, optional("N")]
Source = Annotated[str | None, optional("SOURCE")]
Folder = Annotated[Path | None, optional("DIR")]
Kernels = Annotated[Literal["auto", "xla", "pallas"] | None, optional("{auto,xla,pallas}")]


class UsageError(Exception):
    """Something that the person at the command line can put right. The message says how."""


class RunsDifferError(Exception):
    """A replay did not repeat its run."""


def main(
    run: Callable[[Options], object], options: type[Options], *, name: str, description: str | None
) -> None:
    """Exits with 2 for bad flags or inputs, 1 for a run that failed, and 130 at Ctrl-C."""
    try:
        chosen = tyro.cli(
            options,
            prog=f"python -m {name}",
            description=description,
            config=(tyro.conf.DisallowNone,),
        )
        if hasattr(chosen, "remember_typed"):
            chosen.remember_typed(sys.argv[1:])
        with warnings.catch_warnings(), _seldom_collecting(), _compile_cache.in_use(warn):
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            run(chosen)
    except (UsageError, pn.data.DataError, pn.RunError) as error:
        _exit(f"error: {error}", 2)
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (pn.NonFiniteLossError, OSError, RunsDifferError) as error:
        _exit(f"error: {error}{_notes(error)}", 1)
    except KeyboardInterrupt as error:
        _exit(f"interrupted{_notes(error)}", 130)


@contextlib.contextmanager
def kernels(choice: str | None) -> Iterator[str]:
    """Puts the chosen kernels in force, and yields their name."""
    with contextlib.ExitStack() as stack:
        try:
            name = choice or pn.kernels.current_implementation()
            stack.enter_context(pn.kernels.implementation(name))
        except ValueError as error:
            raise UsageError(str(error)) from None
        if name == "pallas" and jax.default_backend() == "cpu":
            warn(
                "there is no GPU, so the Pallas kernels run in an interpreter, at tens of "
                "seconds an image. To try them, add: --train-examples 2 --test-examples 1 "
                "--epochs 1. To train, use --kernels auto."
            )
        try:
            yield name
        except ValueError as error:
            if "No Pallas kernel fits" not in str(error):
                raise
            raise UsageError(f"{error} Use --kernels auto.") from None


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints lines that may hold names from the user's data, by default to standard output."""
    stream = stream or sys.stdout
    lines = (pn.text.printable(line, stream) for line in text.split("\n"))
    print(*lines, sep="\n", file=stream, flush=True)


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
