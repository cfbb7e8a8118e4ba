"""Worker processes, kept from one contest to the next. Their side of the talk is `_worker`."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

_ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 5
Reply = dict[str, Any]


class Process:
    def __init__(self) -> None:
        self.jobs = 0
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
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

    def assign(self, timeout_seconds: float, **job: Any) -> Reply | None:
        """Makes the worker drop its job for this one. It replies when it has set up."""
        self.jobs += 1
        return self._exchange(json.dumps(job), timeout_seconds)

    def take_turn(self, timeout_seconds: float) -> Reply | None:
        return self._exchange("", timeout_seconds)

    def _exchange(self, request: str, timeout_seconds: float) -> Reply | None:
        """The worker's reply, or None if there is none in time."""
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # Its last reply may still be waiting.
            self._process.stdin.write(request.encode() + b"\n")
        if not select.select([self._process.stdout], [], [], timeout_seconds)[0]:
            return None
        if not (line := self._process.stdout.readline()):
            problem = f"its process ended with status {self._process.wait()}"
            return {"status": "failed", "problem": problem}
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
        with self._process:  # Closes its pipes, and waits for it.
            self._process.kill()
        self._scratch.cleanup()


class Processes:
    """One process for each name, started when it is first needed and again after `discard`."""

    def __init__(self) -> None:
        self._by_name: dict[str, Process] = {}

    def __getitem__(self, name: str) -> Process:
        if name not in self._by_name:
            self._by_name[name] = Process()
        return self._by_name[name]

    def discard(self, name: str) -> None:
        self._by_name.pop(name).end()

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
