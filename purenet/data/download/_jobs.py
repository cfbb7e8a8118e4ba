"""Jobs: our modules that use tfds, each run in a process of its own.

tfds's requests have no time-out, retry for minutes, and sit in threads that Python waits for at
exit, so only the end of a process stops them. Its memory and global settings go the same way.

A job reads a JSON request on stdin. It writes `ARRAYS_FILE` in its workspace, or calls `fail_job`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from purenet.data._errors import DataError, DataUnavailableError

ARRAYS_FILE = "arrays.npz"
UNAVAILABLE_STATUS = 69  # EX_UNAVAILABLE of sysexits.h


def run_job(module: str, request: dict[str, Any], workspace: Path, *, subject: str) -> Path:
    """Runs a module of this folder as a job, and returns the file of arrays that it writes."""
    variables = {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "TMPDIR": str(workspace),  # tfds leaves temporary folders behind.
    }
    job = subprocess.run(
        [sys.executable, "-P", "-m", f"purenet.data.download.{module}", str(workspace)],
        input=json.dumps(request),
        env=os.environ | variables,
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
            f"tfds ended with status {job.returncode} on {subject}:",
            *job.stderr[-2000:].splitlines(),
        ) from None
    kind = DataUnavailableError if job.returncode == UNAVAILABLE_STATUS else DataError
    raise kind(message, option=option)


def fail_job(message: str, status: int = 1, *, option: str | None = None) -> NoReturn:
    """Ends a job, whose starter then raises `message`."""
    try:
        print(json.dumps([message, option]), file=sys.__stdout__, flush=True)
    finally:
        os._exit(status)  # An ordinary exit would wait for tfds's hung threads.
