"""Holding back SIGINT and SIGTERM until a checkpoint is written and all processes can stop."""

import contextlib
import ctypes
import functools
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

_NUMBERS = signal.SIGINT, signal.SIGTERM
_SIGACTION_BYTES = 512  # More than the C struct has on any system.
_polls = itertools.count()  # JAX's notice goes by a number that rises by one with each question.
_forking = threading.local()


class HeldSignals:
    """After `hold`, it notes the first signal. A second takes its usual course at once."""

    def __init__(self) -> None:
        self._pending = 0
        self._usual: dict[int, Any] = {}
        self._restorers: dict[int, Callable[[], None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._release()
        finally:
            while self._restorers:
                self._restorers.popitem()[1]()

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            _spare_forks()
            for number in _NUMBERS:
                if (usual := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    if number not in self._restorers:
                        self._restorers[number] = _native_restorer(number)
                    self._usual[number] = usual
                    signal.signal(number, self)

    def poll(self) -> int:
        """The signal that is held, or 0."""
        if self._usual and not self._pending and _was_preempted():
            self._pending = signal.SIGTERM
        return self._pending

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """For when nothing is unsaved. A signal that is already held stays so."""
        if self._pending or not self._usual:
            yield
            return
        self._release()
        yield
        self.hold()

    def deliver(self, number: int) -> None:
        """Returns only if the program has a handler of its own that lets it go on."""
        self._pending = number
        self._release()
        self.hold()

    def __call__(self, number: int, _: object) -> None:
        if self._pending:
            self.deliver(number)
        else:
            self._pending = number

    def _release(self) -> None:
        while self._usual:
            signal.signal(*self._usual.popitem())
        number, self._pending = self._pending, 0
        if number:
            signal.raise_signal(number)


def _native_restorer(number: int) -> Callable[[], None]:
    """Gives the signal back to a handler in C, such as JAX's, which Python does not see."""
    if os.name != "posix":
        return lambda: None
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    usual, is_read = signal.getsignal(number), sigaction(number, None, action) == 0

    def restore() -> None:
        if is_read and signal.getsignal(number) is usual:  # Else `on_epoch` has set another.
            sigaction(number, action, None)

    return restore


def _was_preempted() -> bool:
    """`jax.distributed.initialize` takes SIGTERM for itself, and only notes it."""
    if jax.distributed.is_initialized():
        from jax.experimental import multihost_utils

        with contextlib.suppress(RuntimeError):  # The program has turned that off.
            return multihost_utils.reached_preemption_sync_point(next(_polls))
    return False


@functools.cache
def _spare_forks() -> None:
    """Gives a forked worker the usual handlers back, so that its pool can end it."""

    def block() -> None:  # Python would drop a signal that came before the child's first line.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NUMBERS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def restore() -> None:
        for number in _NUMBERS:
            if isinstance(held := signal.getsignal(number), HeldSignals):
                signal.signal(number, held._usual.pop(number, signal.SIG_DFL))
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
