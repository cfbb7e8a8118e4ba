"""The process that `_remote` starts: a `Remote` on stdin, a file of arrays in the workspace."""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from purenet.data._errors import DataError, DataUnavailableError
from purenet.data.download._array_file import write_arrays
from purenet.data.download._jobs import ARRAYS_FILE, UNAVAILABLE_STATUS, fail_job
from purenet.data.download._remote import Remote

_POLL_SECONDS = 0.1


def main(remote: Remote, workspace: Path) -> None:
    try:
        from purenet.data.download._idx_builder import load_with_tfds

        splits = load_with_tfds(remote, workspace, _ending_on_silence(remote, workspace))
    except ImportError as error:
        fail_job(f"tfds cannot run here ({error})", UNAVAILABLE_STATUS)
    except DataError as error:
        fail_job(str(error), UNAVAILABLE_STATUS if isinstance(error, DataUnavailableError) else 1)
    with (workspace / ARRAYS_FILE).open("wb") as file:
        write_arrays(file, splits)


@contextlib.contextmanager
def _ending_on_silence(remote: Remote, workspace: Path) -> Iterator[None]:
    """Ends the process once the workspace stops growing, so a slow download may take its time."""
    finished = threading.Event()

    def watch() -> None:
        size, changed_at = 0, time.monotonic()
        while not finished.wait(_POLL_SECONDS):
            if (new_size := _bytes_under(workspace)) != size:
                size, changed_at = new_size, time.monotonic()
            elif time.monotonic() - changed_at > remote.patience_seconds:
                silence = f"no data for {remote.patience_seconds:g} s"
                fail_job(f"the download from {remote.url} stalled ({silence})", UNAVAILABLE_STATUS)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _bytes_under(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # tfds moves each finished file.
        return sum(path.stat().st_size for path in folder.rglob("*"))
    return 0


if __name__ == "__main__":
    sys.stdout = sys.stderr  # tfds's own chatter must not pass for our sentence.
    main(Remote(**json.load(sys.stdin)), Path(sys.argv[1]))
