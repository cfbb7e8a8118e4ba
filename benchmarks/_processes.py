"""Worker processes, kept from one contest to the next. Their side of the talk is `_worker`."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

_ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 5


class Process:
    def __init__(self) -> None:
        self.jobs = 0
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks._worker"],
                cwd=_ROOT,
                env=_environment(self._log.parent),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def assign(self, **job: Any) -> None:
        """Makes the worker drop its job for this one."""
        self.jobs += 1
        self._send(json.dumps(job))

    def take_turn(self, timeout_seconds: float) -> dict[str, Any] | None:
        """The worker's reply, or None if there is none in time."""
        self._send("")
        try:
            line = self._replies.get(timeout=timeout_seconds)
        except queue.Empty:
            return None
        if not line:
            return {"problem": f"its process ended with status {self._process.wait()}"}
        return json.loads(line)

    def last_words(self) -> str:
        return self._log.read_text(errors="replace")[-3000:]

    def dismiss(self) -> None:
        """A waiting worker now leaves by itself, and takes its compiler's processes along."""
        assert self._process.stdin
        self._process.stdin.close()

    def end(self, grace_seconds: float = 0) -> None:
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its last reply may still be waiting.
            self._process.stdin.write(line.encode() + b"\n")

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line.decode())
        self._replies.put("")


class Processes:
    """One process for each name, started when it is first needed and again once it has ended."""

    def __init__(self) -> None:
        self._by_name: dict[str, Process] = {}

    def get(self, name: str) -> Process:
        if name in self._by_name and not self._by_name[name].is_running:
            self._by_name.pop(name).end()
        if name not in self._by_name:
            self._by_name[name] = Process()
        return self._by_name[name]

    def end(self) -> None:
        for process in self._by_name.values():
            process.dismiss()
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._by_name:
            self._by_name.popitem()[1].end(max(0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()


def _environment(scratch: Path) -> dict[str, str]:
    inherited = dict(os.environ)
    inherited.pop("JAX_DEFAULT_MATMUL_PRECISION", None)  # It would bind only some contenders.
    return inherited | {
        # Everyone compiles from cold.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }
