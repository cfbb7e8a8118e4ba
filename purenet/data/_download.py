"""Downloads a set of IDX files through tfds, which runs in a process of its own.

tfds's requests have no time-out, retry for minutes, and sit in threads that Python waits for at
exit, so only the end of a process stops them. Its memory and global settings go the same way.
"""

import dataclasses
import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from purenet.data._errors import DataError, DataUnavailableError

ARRAYS_FILE = "arrays.npz"
UNAVAILABLE_STATUS = 69  # EX_UNAVAILABLE of sysexits.h


@dataclasses.dataclass(frozen=True, kw_only=True)
class Remote:
    """Four IDX files on a server."""

    url: str  # Of their folder, with the last slash.
    files: dict[str, tuple[int, str]]  # name: (size, SHA-256)
    class_count: int
    # The longest silence to sit through. With tfds's start-up it stays within 15 s.
    patience_seconds: float = 7.0


def check_reachable(remote: Remote) -> None:
    """Raises `DataUnavailableError` with the real cause, which tfds would bury in retries."""
    if os.environ.get("PURENET_OFFLINE", "").lower() not in ("", "0", "false", "no"):
        raise DataUnavailableError("PURENET_OFFLINE forbids the download")
    url = remote.url + min(remote.files, key=remote.files.__getitem__)
    problems: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    # A socket's time-out covers neither the name look-up nor the sum over a host's addresses.
    threading.Thread(
        target=lambda: problems.put(_probe(url, 2 * remote.patience_seconds)), daemon=True
    ).start()
    try:
        problem = problems.get(timeout=remote.patience_seconds)
    except queue.Empty:
        problem = f"no answer in {remote.patience_seconds:g} s"
    if problem:
        raise DataUnavailableError(f"{url} cannot be reached ({problem})")


def _probe(url: str, timeout: float) -> str | None:
    try:
        import requests  # tfds's own client, so proxies and certificates act the same on both.

        with requests.get(url, stream=True, timeout=timeout) as response:
            response.raise_for_status()
            next(response.iter_content(1), None)
    except Exception as error:
        cause: BaseException = error
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        return str(cause) or type(cause).__name__
    return None


def download(remote: Remote, workspace: Path) -> Path:
    """Downloads, checks and prepares in the empty `workspace`; returns a file of arrays there."""
    megabytes = sum(size for size, _ in remote.files.values()) / 1e6
    print(f"Downloading {megabytes:.1f} MB from {remote.url} and preparing it...", file=sys.stderr)
    return run_job("_tfds_job", dataclasses.asdict(remote), workspace, subject=remote.url)


def run_job(module: str, request: dict[str, Any], workspace: Path, *, subject: str) -> Path:
    """Runs one of our modules that use tfds, and returns the file of arrays that it writes."""
    job = subprocess.run(
        [sys.executable, "-P", "-m", f"purenet.data.{module}", str(workspace)],
        input=json.dumps(request),
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "TMPDIR": str(workspace),  # tfds leaves temporary folders behind.
        },
        capture_output=True,
        text=True,
        errors="replace",
    )
    if job.returncode == 0:
        return workspace / ARRAYS_FILE
    try:
        message, option = json.loads(job.stdout.splitlines()[-1])
    except (IndexError, TypeError, ValueError):
        raise DataError(
            f"tfds ended with status {job.returncode} on {subject}:\n{job.stderr[-2000:]}"
        ) from None
    kind = DataUnavailableError if job.returncode == UNAVAILABLE_STATUS else DataError
    raise kind(message, option=option)


def fail_job(message: str, status: int = 1, *, option: str | None = None) -> NoReturn:
    """Ends a job, whose starter then raises `message`."""
    try:
        print(json.dumps([message, option]), file=sys.__stdout__, flush=True)
    finally:
        os._exit(status)  # An ordinary exit would wait for tfds's hung threads.
