"""The section `loading`: `pn.data.load` beside a plain read, and how both grow with the data."""

import argparse
from collections.abc import Iterator, Mapping

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest
from benchmarks.files import _folder, _sizes

PEERS = {"idx": "numpy", "csv": "pyarrow"}
_TITLES = {"idx": "gzipped IDX files", "csv": "a CSV in Kaggle's form"}
_COLUMNS = (
    *("pictures, contender", "s", "/ purenet", "peak MB", "added MB"),
    *("time grows", "added memory grows"),
)
_LEGEND = (
    "A turn is one load in a new process, from files in the system's cache to float32 pictures "
    "and int32 labels, which are then compared with what was written. The pictures are the "
    "bundled sample's digits, repeated. The peer is told the layout and the types, and checks "
    "nothing. Added memory is the peak resident memory beyond that after importing purenet or "
    "NumPy. Growth is over the smallest size."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    counts = sorted(set(options.load_pictures))
    for form in dict.fromkeys(options.load_formats):
        name = f"loading {form}"
        with _folder.written(name, form, counts, schedule) as folders:
            if isinstance(folders, _report.Page):
                page = folders
            else:
                title = f"loading: {_TITLES[form]}; {schedule.rounds} rounds"
                page = page_of(title, _time(name, form, folders, schedule))
        yield page


def _time(
    name: str, form: str, folders: Mapping[int, str], schedule: Schedule
) -> dict[int, _report.Table]:
    """All sizes are in one contest, so that a drift does not pass for growth."""
    chosen = [
        Contender(
            name=reader,
            library=reader,
            module="benchmarks.files._loaders",
            settings={"reader": reader, "form": form, "folder": folder, "count": count},
        )
        for count, folder in folders.items()
        for reader in ("purenet", PEERS[form])
    ]
    return _sizes.by_count(name, chosen, run_cold_contest(chosen, schedule))


def page_of(title: str, tables: Mapping[int, _report.Table]) -> _report.Page:
    sizes = []
    for count, table in tables.items():
        if read := next((row for row in table.rows if row.status == "ok"), None):
            sizes.append(
                f"{count:,} pictures are {read.median_of('file_bytes') / 1e6:,.0f} MB on disk and "
                f"{read.median_of('array_bytes') / 1e6:,.0f} MB as arrays."
            )
    return _sizes.page(title, _COLUMNS, tables, _figures, [*sizes, _LEGEND])


def _figures(row: _report.Row, first: _report.Row | None) -> list[str]:
    added = row.median_of("added_bytes")
    cells = [_report.seconds_cell(row), _report.ratio_cell(row)]
    cells += map(_report.megabytes_cell, (row.peak_bytes, added))
    if first:
        cells.append(_report.factor_cell(row.median_milliseconds, first.median_milliseconds))
        cells.append(_report.factor_cell(added, first.median_of("added_bytes")))
    return cells
