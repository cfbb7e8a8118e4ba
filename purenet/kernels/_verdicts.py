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
import faulthandler
import functools
import hashlib
import importlib
import json
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import jax

from purenet.core import cache_folder, write_atomically
from purenet.kernels._check import check
from purenet.kernels._op import Checked, Target

SIDE_BY_SIDE = 4  # Each check holds its op's arrays, on the host and on the card.
LONGEST_SECONDS = {"compile": 600, "run": 60}
_INTERPRETER_SLOWDOWN = 100
_TICK_SECONDS, _EXIT_SECONDS = 0.1, 2
_HEADER = {"format": "purenet kernel verdict", "version": 2}
_UNFINISHED = "an earlier process ended during the check, so a later one will check it alone"

_known: dict[Path, "_Verdict"] = {}
_hung: list[str] = []  # What hangs in this process. Its thread keeps the card and its locks.


def start(name: str, tile: int | None, trial: Checked, target: Target) -> "_Verdict":
    """Starts to find the kernel's verdict for this kind of device."""
    # Ops of one name, such as those with and without dropout, share a choice but not a verdict.
    op, device = re.sub(r" at 0x\w+", "", repr(trial[0])), target.device
    subject = (name, op, target.name, tile, device.device_kind)
    software = (jax.__version__, device.client.platform_version, cudnn_version(), _source_digest())
    digest = hashlib.sha256(repr((subject, software)).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / "verdicts" / f"{digest}.json"
    if path not in _known:
        # We are in the middle of a trace. A new thread is outside it and all its settings. Python
        # would wait at its exit for any thread but a daemon.
        _known[path] = _Verdict(path, name, trial, target)
        threading.Thread(target=_known[path].settle, name="purenet-check", daemon=True).start()
    return _known[path]


def failure(name: str, tile: int | None, trial: Checked, target: Target) -> str | None:
    """How the chosen kernel fails on this kind of device, if it does. Warns once a process."""
    verdict = start(name, tile, trial, target)
    try:
        while not concurrent.futures.wait([verdict], _TICK_SECONDS).done:
            if _hung:
                raise RuntimeError(
                    f"purenet's kernel for {_hung[0]} hangs in its check, and may be holding the "
                    "card. Start the program again, and XLA will compute that op."
                )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"purenet was checking its kernel for {name}.")
        raise
    if verdict.exception():  # Not the kernel's, but a lack of memory or the like.
        del _known[verdict.path]
    if (found := verdict.result()) and not verdict.has_warned:
        verdict.has_warned = True
        warnings.warn(
            f"purenet's kernel for {name} failed its check on {target.device.device_kind} "
            f"({found}), so XLA computes it. Delete {verdict.path} to check it again.",
            RuntimeWarning,
            stacklevel=2,
        )
    return found


class _Verdict(concurrent.futures.Future[str | None]):
    """One kernel's failure or None, and its file. A read-only cache only costs the check again."""

    def __init__(self, path: Path, name: str, trial: Checked, target: Target) -> None:
        super().__init__()
        self.path = path
        self._name = name
        self._trial = trial
        self._device = target.device
        self.has_warned = False
        self.is_unfinished = False  # This process has stored it so.

    def settle(self) -> None:
        """Reads the stored verdict, or else checks the kernel. It runs in a thread of its own."""
        try:
            with contextlib.ExitStack() as stack:
                found = self._find(stack)
            self.set_result(found)
        except BaseException as error:
            self.set_exception(error)

    def store(self, failure: str | None, unfinished: str | None = None) -> str | None:
        content = _HEADER | {"op": self._name, "failure": failure, "unfinished": unfinished}
        self.is_unfinished = bool(unfinished)
        with contextlib.suppress(OSError):
            write_atomically(self.path, f"{json.dumps(content, indent=1)}\n".encode())
        return failure

    def _find(self, stack: contextlib.ExitStack) -> str | None:
        import filelock  # Late: importing purenet loads only jax, numpy and optax.

        lock = filelock.FileLock(self.path.with_suffix(".lock"), timeout=0)
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(lock)  # It does not wait, for the holder's kernel may hang.
        state = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Absent or damaged.
            stored = json.loads(self.path.read_bytes())
            if stored["unfinished"] is None:
                return stored["failure"]
            state = stored["unfinished"] if lock.is_locked else None  # Else its process may live.
        if state and (crash := self._crash()):
            return self.store(f"it crashed the process: {crash}")
        if state == "alone":
            return self.store("the process ended during its check twice, by a crash or a hang")
        if state == "started":
            return self.store(_UNFINISHED, "skipped")
        stack.enter_context(_checks.admitted(self, alone=state == "skipped"))
        if lock.is_locked:
            self.store(_UNFINISHED, "alone" if state else "started")
            stack.callback(self._withdraw)
            _checks.log_crashes()
        failure = check(*self._trial, self._device, self._stage)
        is_full = "RESOURCE_EXHAUSTED" in (failure or "")  # Which is not the kernel's fault.
        return failure if is_full else self.store(failure)

    def _withdraw(self) -> None:
        """A check that ends with no verdict does not count against its kernel."""
        with contextlib.suppress(OSError):
            if self.is_unfinished:
                self.path.unlink()

    def _crash(self) -> str:
        """The fatal signal that `faulthandler` logged, if any. It deletes the log."""
        log, text = self.path.with_suffix(".crash"), ""
        with contextlib.suppress(OSError):
            text = log.read_text(errors="replace")
            log.unlink()
        return text.strip().partition("\n")[0]

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        slowdown = _INTERPRETER_SLOWDOWN if self._device.platform == "cpu" and name == "run" else 1
        seconds, over = LONGEST_SECONDS[name] * slowdown, threading.Event()

        def watch() -> None:
            # Ticks are counted, since a clock would go on while the process is suspended.
            if not any(over.wait(_TICK_SECONDS) for _ in range(round(seconds / _TICK_SECONDS))):
                if not _hung:  # Else it may only be waiting for that one.
                    self.store(f"it did not {name} within {seconds:g} s")
                _hung.append(self._name)
                over.wait()
                _hung.remove(self._name)

        threading.Thread(target=watch, name="purenet-watch", daemon=True).start()
        try:
            yield
        finally:
            over.set()


class _RunningChecks:
    """The checks that are under way. While there is just one, a fatal signal is logged for it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._places: dict[_Verdict, int] = {}  # One that is alone takes them all.
        self._log: IO[str] | None = None
        self._exiting = False

    @contextlib.contextmanager
    def admitted(self, verdict: _Verdict, *, alone: bool) -> Iterator[None]:
        places = SIDE_BY_SIDE if alone else 1
        with self._changed:
            while self._exiting or places + sum(self._places.values()) > SIDE_BY_SIDE:
                self._changed.wait()
            self._places[verdict] = places
            self.log_crashes()
            atexit.unregister(self._exit)  # The last to be registered runs first, before JAX's.
            atexit.register(self._exit)
        try:
            yield
        finally:
            with self._changed:
                del self._places[verdict]
                self.log_crashes()
                self._changed.notify_all()

    def log_crashes(self) -> None:
        with self._changed, contextlib.suppress(OSError):
            if log := self._log:
                self._log = None
                faulthandler.disable()
                log.close()
                Path(log.name).unlink()
            # A handler that the program has enabled could not be put back.
            if len(self._places) == 1 and not self._exiting and not faulthandler.is_enabled():
                [only] = self._places
                if only.is_unfinished:
                    self._log = only.path.with_suffix(".crash").open("w")
                    faulthandler.enable(self._log)

    def _exit(self) -> None:
        """Gives the checks a moment to end. An orderly exit, as at Ctrl-C, counts against none."""
        with self._changed:
            self._exiting = True
            self.log_crashes()
            for verdict in self._places:
                if verdict.is_unfinished:
                    verdict.store(_UNFINISHED, "started")
            self._changed.wait_for(lambda: not self._places, _EXIT_SECONDS)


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
