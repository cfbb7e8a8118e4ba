"""Checks that a server of IDX files answers, and starts the job that downloads them with tfds."""

import dataclasses
import os
import queue
import sys
import threading
from pathlib import Path

from purenet.data._errors import DataUnavailableError
from purenet.data.download._jobs import run_job

_BUSY = (429, 500, 502, 503, 504)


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

        # A refused connection is final; a busy server or a dropped request may pass.
        retry = requests.adapters.Retry(3, connect=0, backoff_factor=0.2, status_forcelist=_BUSY)
        with requests.Session() as session:
            session.get_adapter(url).max_retries = retry  # type: ignore[attr-defined]
            with session.get(url, stream=True, timeout=timeout) as response:
                response.raise_for_status()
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
    return run_job("_download_job", dataclasses.asdict(remote), workspace, subject=remote.url)
