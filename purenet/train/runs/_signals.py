"""Holding back SIGINT and SIGTERM until a checkpoint is written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class HeldSignals:
    """Notes the first signal. A second takes its usual course at once."""

    def __init__(self) -> None:
        self.pending = 0
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._usual:
            signal.signal(*self._usual.popitem())
        number, self.pending = self.pending, 0
        if number:
            signal.raise_signal(number)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """For when nothing is unsaved. A signal that is already held stays so."""
        if self.pending:
            yield
            return
        self.__exit__()
        yield
        self.__enter__()

    def deliver(self, number: int) -> None:
        """Returns only if the program has a handler of its own that lets it go on."""
        self.pending = number
        self.__exit__()
        self.__enter__()

    def _note(self, number: int, _: object) -> None:
        if self.pending:
            self.deliver(number)
        else:
            self.pending = number
