"""Has each kernel checked before its first use on a card, and keeps the verdict.

A verdict holds for one kind of card and one version of the kernels, jax, CUDA and cuDNN. A program
that is compiled with no card present skips the check. A full card, or one that another kernel has
spoiled, gives no verdict.

A kernel may abort the process or hang. So a check stores its verdict as `unfinished` before it
starts, and holds a file lock while it lives. A later process that finds such a verdict unlocked
cannot tell a bad kernel from a bystander or a Ctrl-C, and goes by this table:

    "started"   it takes XLA, and stores "skipped"
    "skipped"   it stores "alone", and checks the kernel with no other beside it
    "alone"     the kernel has failed

A failure is final at once if the kernel raises, if a stage passes `LONGEST_SECONDS`, or if a fatal
signal arrives during the only check while Python's `faulthandler` is free to log it.
"""

import atexit
import concurrent.futures
import contextlib
import dataclasses
import faulthandler
import functools
import hashlib
import importlib
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import jax

from purenet.core import cache_folder
from purenet.kernels._check import check
from purenet.kernels._op import Checked, Target
from purenet.kernels._settings import read_json, write_json

SIDE_BY_SIDE = 4  # Each check holds its op's arrays, on the host and on the card.
LONGEST_SECONDS = {"compile": 600, "run": 60}
_INTERPRETER_SLOWDOWN = 100
_TICK_SECONDS, _EXIT_SECONDS = 0.1, 2
_UNFINISHED = "an earlier process ended during the check, so a later one will check it alone"

_known: dict[Path, concurrent.futures.Future[str | None]] = {}
_warned: set[Path] = set()
_hung: list[str] = []  # What hangs in this process. Its thread keeps the card and its locks.


def start(name: str, tile: int | None, trial: Checked, target: Target) -> Path:
    """Starts to find the kernel's verdict for this kind of device, and says where it is kept."""
    # Ops of one name, such as those with and without dropout, share a choice but not a verdict.
    op, device = re.sub(r" at 0x\w+", "", repr(trial[0])), target.device
    subject = (name, op, target.name, tile, device.device_kind)
    software = (jax.__version__, device.client.platform_version, cudnn_version(), _source_digest())
    digest = hashlib.sha256(repr((subject, software)).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / "verdicts" / f"{digest}.json"

    def find(future: concurrent.futures.Future[str | None]) -> None:
        verdict = _Verdict(path, name, interpreted=device.platform == "cpu")
        try:
            future.set_result(verdict.find(functools.partial(check, *trial, device)))
        except BaseException as error:
            future.set_exception(error)

    if path not in _known:
        # We are in the middle of a trace. A new thread is outside it and all its settings. Python
        # would wait at its exit for any thread but a daemon.
        future = _known[path] = concurrent.futures.Future()
        threading.Thread(target=find, args=[future], name="purenet-check", daemon=True).start()
    return path


def failure(name: str, tile: int | None, trial: Checked, target: Target) -> str | None:
    """How the chosen kernel fails on this kind of device, if it does. Warns once a process."""
    path = start(name, tile, trial, target)
    try:
        while not concurrent.futures.wait([_known[path]], _TICK_SECONDS).done:
            if _hung:
                raise RuntimeError(
                    f"purenet's kernel for {_hung[0]} hangs in its check, and may be holding the "
                    "card. Start the program again, and XLA will compute that op."
                )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"purenet was checking its kernel for {name}.")
        raise
    if error := _known[path].exception():  # Not the kernel's, but a lack of memory or the like.
        del _known[path]
        raise error
    if (found := _known[path].result()) and path not in _warned:
        _warned.add(path)
        warnings.warn(
            f"purenet's kernel for {name} failed its check on {target.device.device_kind} "
            f"({found}), so XLA computes it. Delete {path} to check it again.",
            RuntimeWarning,
            stacklevel=2,
        )
    return found


@dataclasses.dataclass(eq=False)
class _Verdict:
    """The file of one kernel's verdict. A read-only cache only costs the check again."""

    path: Path
    name: str
    interpreted: bool

    def find(self, run_check: Callable[..., str | None]) -> str | None:
        import filelock  # Late: importing purenet loads only jax, numpy and optax.

        with contextlib.ExitStack() as stack:
            lock = filelock.FileLock(self.path.with_suffix(".lock"), timeout=0)
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(lock)  # It does not wait, for the holder's kernel may hang.
            stored = self._read()
            state, failure = stored.get("unfinished"), stored.get("failure")
            # The check behind version 1 passed permuted sums, so only its failures count.
            if not state and "failure" in stored and (failure or stored["version"] > 1):
                return failure
            state = state if lock.is_locked else None  # Else its process may be alive.
            if state and (crash := self._crash()):
                return self.store(f"it crashed the process: {crash}")
            if state == "alone":
                return self.store("the process ended during its check twice, by a crash or a hang")
            if state == "started":
                return self.store(_UNFINISHED, "skipped")
            owned = self if lock.is_locked else None
            stack.enter_context(_checks.admitted(owned, alone=state == "skipped"))
            if owned:
                self.store(_UNFINISHED, "alone" if state else "started")
                stack.callback(self.withdraw, self.path.unlink)
            failure = run_check(self._stage)
            is_full = "RESOURCE_EXHAUSTED" in (failure or "")  # Which is not the kernel's fault.
            return failure if is_full else self.store(failure)

    def store(self, failure: str | None, unfinished: str | None = None) -> str | None:
        content = {"op": self.name, "failure": failure, "unfinished": unfinished}
        with contextlib.suppress(OSError):
            write_json(self.path, "verdict", content)
        return failure

    def withdraw(self, how: Callable[[], Any]) -> None:
        """Calls `how` if the check has no verdict yet, so that its kernel is not blamed."""
        with contextlib.suppress(OSError):
            if self._read().get("unfinished"):
                how()

    def _read(self) -> dict[str, Any]:
        try:
            return read_json(self.path, "verdict")
        except (OSError, ValueError):
            return {}

    def _crash(self) -> str:
        """The fatal signal that `faulthandler` logged, if any. It deletes the log."""
        log, text = self.path.with_suffix(".crash"), ""
        with contextlib.suppress(OSError):
            text = log.read_text(errors="replace")
            log.unlink()
        return text.strip().partition("\n")[0]

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        slowdown = _INTERPRETER_SLOWDOWN if self.interpreted and name == "run" else 1
        seconds, over = LONGEST_SECONDS[name] * slowdown, threading.Event()

        def watch() -> None:
            # Ticks are counted, since a clock would go on while the process is suspended.
            if not any(over.wait(_TICK_SECONDS) for _ in range(round(seconds / _TICK_SECONDS))):
                if not _hung:  # Else it may only be waiting for that one.
                    self.store(f"it did not {name} within {seconds:g} s")
                _hung.append(self.name)
                over.wait()
                _hung.remove(self.name)

        threading.Thread(target=watch, name="purenet-watch", daemon=True).start()
        try:
            yield
        finally:
            over.set()


class _RunningChecks:
    """The checks that are under way. While there is just one, a fatal signal is logged for it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._checks: list[_Verdict | None] = []  # None is one that stores no "unfinished".
        self._places = SIDE_BY_SIDE
        self._log: IO[str] | None = None
        self._exiting = False

    @contextlib.contextmanager
    def admitted(self, verdict: _Verdict | None, *, alone: bool) -> Iterator[None]:
        places = SIDE_BY_SIDE if alone else 1
        with self._changed:
            self._changed.wait_for(lambda: self._places >= places and not self._exiting)
            self._places -= places
            self._checks.append(verdict)
            self._log_crashes()
            atexit.unregister(self._exit)  # The last to be registered runs first, before JAX's.
            atexit.register(self._exit)
        try:
            yield
        finally:
            with self._changed:
                self._places += places
                self._checks.remove(verdict)
                self._log_crashes()
                self._changed.notify_all()

    def _log_crashes(self) -> None:
        with contextlib.suppress(OSError):
            if log := self._log:
                self._log = None
                faulthandler.disable()
                log.close()
                Path(log.name).unlink()
            # A handler that the program has enabled could not be put back.
            is_free = not self._exiting and not faulthandler.is_enabled()
            if is_free and len(self._checks) == 1 and (only := self._checks[0]):
                self._log = only.path.with_suffix(".crash").open("w")
                faulthandler.enable(self._log)

    def _exit(self) -> None:
        """Gives the checks a moment to end. An orderly exit, as at Ctrl-C, counts against none."""
        with self._changed:
            self._exiting = True
            self._log_crashes()
            for verdict in filter(None, self._checks):
                verdict.withdraw(functools.partial(verdict.store, _UNFINISHED, "started"))
            self._changed.wait_for(lambda: not self._checks, _EXIT_SECONDS)


_checks = _RunningChecks()


def cudnn_version() -> int | None:
    """The version of cuDNN that JAX's CUDA plugin loads. JAX has no public name for it."""
    for cuda in (13, 12):
        with contextlib.suppress(ImportError, RuntimeError, SystemError):  # No plugin, or no cuDNN.
            return importlib.import_module(f"jax_cuda{cuda}_plugin._versions").cudnn_get_version()
    return None


@functools.cache
def _source_digest() -> str:
    """A digest of the kernels' source, so that any change to it asks for new checks."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
