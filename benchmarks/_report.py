"""Turns a contest's outcomes into figures, and those into Markdown tables."""

import dataclasses
import statistics
import sys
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
    share: float | None = None  # For an op: of the copy bandwidth or the matrix rate.
    # What the worker measured itself, with a value for each round.
    measures: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # The facts that workers report:
    device: str | None = None
    peak_bytes: int | None = None  # Resident on a CPU; the allocator's peak on an accelerator.
    paths: str | None = None  # How many of purenet's ops took each path.
    failed_checks: list[str] = dataclasses.field(default_factory=list)
    instructions: int | None = None  # In the compiled program.
    error: float | None = None  # The kernels' relative distance from the reference.
    versions: dict[str, str] = dataclasses.field(default_factory=dict)

    def median_of(self, measure: str) -> float:
        return statistics.median(self.measures[measure])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    name: str
    title: str
    rows: list[Row]
    best: dict[str, str]  # Each library's fastest contender.


@dataclasses.dataclass(frozen=True)
class Page:
    """What a section prints at once, and the figures behind it."""

    text: str
    tables: list[Table]


def announce(name: str) -> None:
    print(f"Running {name}...", file=sys.stderr, flush=True)


def summarize(name: str, title: str, outcomes: Sequence[Outcome]) -> Table:
    rows = list(map(_row, outcomes))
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


def _row(outcome: Outcome) -> Row:
    row = Row(
        name=outcome.name, library=outcome.library, status=outcome.status, problem=outcome.problem
    )
    if outcome.status != "ok":
        return row
    median, first = statistics.median(outcome.turn_seconds), outcome.first_turn_seconds
    return dataclasses.replace(
        row,
        milliseconds=[1e3 * seconds / outcome.repeats for seconds in outcome.turn_seconds],
        median_milliseconds=1e3 * median / outcome.repeats,
        compile_seconds=None if first is None else max(0.0, first - median),
        measures=outcome.measures,
        **outcome.facts,
    )


def markdown(title: str, cells: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """The first row of `cells` is the heading. A short row is filled with dashes."""
    rows = [[*row, *["-"] * (len(cells[0]) - len(row))] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])])
    lines = [
        f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])} |"
        for name, *figures in rows
    ]
    return "\n".join([title, "", *lines, "", *notes]).rstrip()


def render(table: Table) -> str:
    """One contest, with a line for each contender."""
    notes = [*_verdicts(table), *footnotes([table])]
    return markdown(table.title, [_COLUMNS, *map(_cells, table.rows)], notes)


def time_cell(row: Row) -> str:
    """The median, then half the range of the rounds, then the share if there is one."""
    if row.median_milliseconds is None:
        return row.status
    spread = (max(row.milliseconds) - min(row.milliseconds)) / 2 / row.median_milliseconds
    share = "" if row.share is None else f" ({row.share:.0%})"
    return f"{row.median_milliseconds:.3f} +-{spread:.0%}{share}"


def range_cell(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the extremes if there are several values."""
    extremes = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{extremes}"


def seconds_cell(row: Row) -> str:
    return range_cell([milliseconds / 1e3 for milliseconds in row.milliseconds])


def ratio_cell(row: Row) -> str:
    return factor_cell(row.ratio, 1)


def factor_cell(value: float | None, base: float | None) -> str:
    return f"{value / base:.2f}x" if value and base else "-"


def megabytes_cell(count: float | None) -> str:
    return "-" if count is None else f"{count / 1e6:.0f}"


def side_by_side(title: str, heading: str, tables: Sequence[Table], notes: Sequence[str]) -> Page:
    """Many contests, with a line for each. A contest may lack some of the contenders."""
    names = list(dict.fromkeys(row.name for table in tables for row in table.rows))
    others = [name for name in names if name != _BASELINE]
    cells = [[heading, *(f"{n} ms" for n in names), *(f"{n} / purenet" for n in others), "paths"]]
    for table in tables:
        rows = {row.name: row for row in table.rows}
        times = [time_cell(rows[name]) if name in rows else "-" for name in names]
        ratios = [ratio_cell(rows[name]) if name in rows else "-" for name in others]
        paths = rows[_BASELINE].paths if _BASELINE in rows else None
        cells.append([table.title, *times, *ratios, paths or "-"])
    return Page(markdown(title, cells, [*notes, *footnotes(tables)]), list(tables))


def _cells(row: Row) -> tuple[str, ...]:
    if row.status != "ok":
        return (row.name, row.status)
    return (
        row.name,
        f"{row.median_milliseconds:.3f}",
        f"{min(row.milliseconds):.3f} to {max(row.milliseconds):.3f}",
        ratio_cell(row),
        f"{row.compile_seconds:.1f}",
        megabytes_cell(row.peak_bytes),
    )


def _verdicts(table: Table) -> list[str]:
    notes = []
    for row in table.rows:
        if row.ratio and row.library != _BASELINE and table.best[row.library] == row.name:
            which = "" if row.name == row.library else f" at its best ({row.name})"
            notes.append(f"purenet runs at {row.ratio:.2f}x the speed of {row.library}{which}.")
    return notes


def footnotes(tables: Sequence[Table]) -> list[str]:
    """What went wrong, and what the figures were measured on."""
    notes = []
    for table in tables:
        for row in table.rows:
            place = f"{table.name}: " if len(tables) > 1 else ""
            if row.problem and row.status != "skipped":  # The command counts those at its end.
                where = "" if row.status == "missing" else place
                notes.append(f"{where}{row.name} {row.status}: {row.problem}")
            notes += [f"{place}FAILED {failure}" for failure in row.failed_checks]
    notes = list(dict.fromkeys(notes))
    finished = [row for table in tables for row in table.rows if row.status == "ok"]
    if len(devices := {row.device for row in finished}) > 1:
        where = ", ".join(dict.fromkeys(f"{row.name} on {row.device}" for row in finished))
        notes.append(f"The devices differ, and ratios across them are left out: {where}.")
    elif devices:
        notes.append(f"Device: {devices.pop()}.")
    if versions := {name: version for row in finished for name, version in row.versions.items()}:
        notes.append(f"Versions: {', '.join(map(' '.join, versions.items()))}.")
    return notes
