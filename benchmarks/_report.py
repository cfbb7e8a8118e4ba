"""Turns a contest's outcomes into figures, and those into a Markdown table."""

import dataclasses
import statistics
from collections.abc import Sequence

from benchmarks._contest import Outcome

_BASELINE = "purenet"
_COLUMNS = ("contender", "median ms", "min to max ms", "time / purenet's", "compile s", "peak MB")


@dataclasses.dataclass(kw_only=True)
class Row:
    name: str
    library: str
    status: str
    problem: str
    milliseconds: list[float] = dataclasses.field(default_factory=list)  # One for each round.
    median_milliseconds: float | None = None
    compile_seconds: float | None = None  # What the first turn took beyond a median one.
    ratio: float | None = None  # Above 1, purenet is faster. None across devices.
    # The facts that workers report:
    device: str | None = None
    peak_bytes: int | None = None  # Resident on a CPU; the allocator's peak on an accelerator.
    versions: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    name: str
    title: str
    rows: list[Row]
    best: dict[str, str]  # Each library's fastest contender.


def summarize(name: str, title: str, outcomes: Sequence[Outcome], *, repeats: int) -> Table:
    """`repeats` is how often a turn runs the thing that is timed."""
    rows = [_row(outcome, repeats) for outcome in outcomes]
    timed = sorted(
        ((row.median_milliseconds, row) for row in rows if row.median_milliseconds),
        key=lambda pair: pair[0],
    )
    baseline = {row.device: median for median, row in timed if row.name == _BASELINE}
    best: dict[str, str] = {}
    for median, row in timed:
        best.setdefault(row.library, row.name)
        if row.device in baseline:
            row.ratio = median / baseline[row.device]
    return Table(name=name, title=title, rows=rows, best=best)


def _row(outcome: Outcome, repeats: int) -> Row:
    row = Row(
        name=outcome.name, library=outcome.library, status=outcome.status, problem=outcome.problem
    )
    if outcome.status != "ok":
        return row
    median = statistics.median(outcome.turn_seconds)
    return dataclasses.replace(
        row,
        milliseconds=[1e3 * seconds / repeats for seconds in outcome.turn_seconds],
        median_milliseconds=1e3 * median / repeats,
        compile_seconds=max(0.0, outcome.first_turn_seconds - median),
        **outcome.facts,
    )


def render(table: Table) -> str:
    cells = [_COLUMNS, *map(_cells, table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ("-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])))
    lines = [
        f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])} |"
        for name, *figures in cells
    ]
    return "\n".join([table.title, "", *lines, "", *_notes(table)])


def _cells(row: Row) -> tuple[str, ...]:
    if row.status != "ok":
        return (row.name, row.status, *["-"] * (len(_COLUMNS) - 2))
    return (
        row.name,
        f"{row.median_milliseconds:.3f}",
        f"{min(row.milliseconds):.3f} to {max(row.milliseconds):.3f}",
        f"{row.ratio:.2f}x" if row.ratio else "-",
        f"{row.compile_seconds:.1f}",
        f"{row.peak_bytes / 1e6:.0f}" if row.peak_bytes else "-",
    )


def _notes(table: Table) -> list[str]:
    notes = [f"{row.name} {row.status}: {row.problem}" for row in table.rows if row.problem]
    for row in table.rows:
        if row.ratio and row.library != _BASELINE and table.best[row.library] == row.name:
            which = "" if row.name == row.library else f" at its best ({row.name})"
            notes.append(f"purenet runs at {row.ratio:.2f}x the speed of {row.library}{which}.")
    finished = [row for row in table.rows if row.status == "ok"]
    if len(devices := {row.device for row in finished}) > 1:
        where = ", ".join(f"{row.name} on {row.device}" for row in finished)
        notes.append(f"The devices differ, and ratios across them are left out: {where}.")
    elif devices:
        notes.append(f"Device: {devices.pop()}.")
    if versions := {name: version for row in finished for name, version in row.versions.items()}:
        notes.append(f"Versions: {', '.join(map(' '.join, versions.items()))}.")
    return notes
