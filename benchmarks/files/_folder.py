"""Has a worker write the files, so that making them is in no contender's memory or time."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest


@contextlib.contextmanager
def written(
    name: str, form: str, counts: Iterable[int], schedule: Schedule
) -> Iterator[dict[int, str] | _report.Page]:
    """A temporary folder for each count of pictures, or else the page that says why not."""
    _report.announce(name)
    with tempfile.TemporaryDirectory() as root:
        folders = {count: str(Path(root, str(count))) for count in counts}
        writer = Contender(
            name="writing the files",
            library="purenet",
            module="benchmarks.files._writer",
            settings={"form": form, "folders": list(folders.items())},
        )
        outcomes = run_cold_contest([writer], dataclasses.replace(schedule, rounds=1))
        table = _report.summarize(name, name, outcomes)
        yield (
            folders if outcomes[0].status == "ok" else _report.Page(_report.render(table), [table])
        )
