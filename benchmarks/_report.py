"""Turns contests' figures into Markdown tables."""

import dataclasses
import statistics
import sys
from collections.abc import Iterable, Sequence

from benchmarks._contest import Row

_BASELINE = "purenet"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The figures of one contest."""

    name: str
    rows: list[Row]

    def best(self, library: str) -> Row | None:
        """The library's fastest contender, or one without a time, or None if it had none."""
        rows = [row for row in self.rows if row.library == library]
        return min(rows, key=lambda row: row.median_milliseconds or float("inf"), default=None)


@dataclasses.dataclass(frozen=True)
class Page:
    """What a section prints at once, and the figures behind it."""

    text: str
    tables: list[Table]
    is_detail: bool = False  # A later page sums it up, so it goes to standard error.


def announce(name: str) -> None:
    print(f"Running {name}...", file=sys.stderr, flush=True)


def summarize(name: str, rows: list[Row]) -> Table:
    """Gives each row its ratio."""
    baseline = {row.device: row.median_milliseconds for row in rows if row.name == _BASELINE}
    for row in rows:
        if row.median_milliseconds and (ours := baseline.get(row.device)):
            row.ratio = row.median_milliseconds / ours
    return Table(name=name, rows=rows)


def figure(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def megabytes(count: float | None) -> str:
    return "" if count is None else f"{count / 1e6:,.0f}"


def with_range(values: Sequence[float]) -> str:
    """The median, and the extremes if there are several values."""
    median = figure(statistics.median(values))
    return f"{median} ({figure(min(values))}-{figure(max(values))})" if values[1:] else median


def time_cell(row: Row, *, in_seconds: bool = False) -> str:
    """The row's time with its range, or why it has none."""
    if row.status != "ok":
        return row.status
    return with_range([time / 1e3 if in_seconds else time for time in row.milliseconds])


def ratio_cell(row: Row | None) -> str:
    """The row's time over purenet's, or why it has no time."""
    if row is None:
        return ""
    return figure(row.ratio) if row.status == "ok" else row.status


def page(
    caption: str, cells: Sequence[Sequence[str]], tables: Sequence[Table], notes: Iterable[str] = ()
) -> Page:
    """A Markdown table under its caption, followed by the notes and by what went wrong.

    The first row of `cells` is the heading. A column with nothing under its heading is left out.
    """
    rows = [[*row, *[""] * (len(cells[0]) - len(row))] for row in cells]
    columns: list[list[str]] = []
    for heading, *body in zip(*rows, strict=True):
        if not any(body):
            continue
        width = max(3, *map(len, [heading, *body]))
        if columns and any(cell[:1].isdigit() for cell in body):
            columns.append([cell.rjust(width) for cell in (heading, ":".rjust(width, "-"), *body)])
        else:
            columns.append([cell.ljust(width) for cell in (heading, "-" * width, *body)])
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    text = "\n".join([caption, "", *lines, "", *notes, *_problems(tables)])
    return Page(text.rstrip(), list(tables))


def contender_page(caption: str, heading: str, tables: Sequence[Table]) -> Page:
    """Contests in milliseconds, with a line for each contender."""
    cells = [[heading, "Contender", "ms", "Over purenet's", "Compiling, s", "Peak MB"]]
    for table in tables:
        for row in table.rows:
            name = table.name if row is table.rows[0] else ""
            compiling = "" if row.compile_seconds is None else f"{row.compile_seconds:.1f}"
            times = [time_cell(row), figure(row.ratio), compiling]
            cells.append([name, row.name, *times, megabytes(row.peak_bytes)])
    return page(caption, cells, tables)


def _problems(tables: Sequence[Table]) -> list[str]:
    notes = []
    for table in tables:
        for row in table.rows:
            if row.status == "missing":
                notes.append(f"{row.name} missing: {row.problem}")
            elif row.status in ("failed", "unfit"):
                notes.append(f"{table.name}: {row.name} {row.status}: {row.problem}")
            notes += [f"{table.name}: FAILED {failure}" for failure in row.failed_checks]
        finished = [row for row in table.rows if row.status == "ok"]
        if len({row.device for row in finished}) > 1:
            where = ", ".join(f"{row.name} on {row.device}" for row in finished)
            notes.append(f"The devices differ, and ratios across them are left out: {where}.")
    return list(dict.fromkeys(notes))


def closing_notes(rows: Sequence[Row]) -> list[str]:
    """What the whole run's figures were measured with, and how many it skipped."""
    notes = []
    if devices := sorted({row.device for row in rows if row.device}):
        notes.append(f"Device: {', '.join(devices)}.")
    if versions := {name: version for row in rows for name, version in row.versions.items()}:
        notes.append(f"Versions: {', '.join(map(' '.join, versions.items()))}.")
    if skipped := sum(row.status == "skipped" for row in rows):
        notes.append(f"{skipped} of {len(rows)} entries were skipped; --time-limit 0 runs all.")
    return notes
