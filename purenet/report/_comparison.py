"""Many runs side by side: their means over seeds, as a table, a pandas frame and a page."""

import dataclasses
import math
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from xml.etree.ElementTree import Element

import numpy as np

from purenet.report import _plots
from purenet.report._html import counted, image, in_notebook, note, number, page, table, tag
from purenet.report._run_page import line_of, unit_of
from purenet.text import aligned, as_text, printable, without_secrets

if TYPE_CHECKING:
    import pandas as pd

_CAPTION = "means over seeds, +/- their 95% intervals"


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean over seeds, with Student's 95% interval for it. One seed gives NaN bounds."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        from scipy import special  # Late: importing purenet loads only jax, numpy and optax.

        mean, count, half = float(np.mean(values)), len(values), math.nan
        if count > 1 and math.isfinite(mean):
            error = np.std(values, ddof=1) / math.sqrt(count)
            half = float(special.stdtrit(count - 1, 0.975) * error)
        return cls(mean, mean - half, mean + half)

    def __str__(self) -> str:
        half = self.high - self.mean
        return f"{self.mean:#.4g}" + ("" if math.isnan(half) else f" +/- {half:#.2g}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One combination of hyper-parameters. Members that failed are counted, and left out."""

    hyperparams: dict[str, Any] = dataclasses.field(repr=False)
    labels: dict[str, str]
    """The hyper-parameters as text, without secrets."""
    count: int
    failed: int
    scores: dict[str, Interval]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Member:
    """One run of many. Of a sweep, `pn.fit(..., member.optimizer, seed=member.seed)` repeats it."""

    seed: int
    hyperparams: dict[str, Any] = dataclasses.field(repr=False)
    labels: dict[str, str]
    """The hyper-parameters as text that is fit to print and to pass on."""
    optimizer: Any = dataclasses.field(default=None, repr=False)
    settings: Any = dataclasses.field(default=None, repr=False)
    """In a study, what `train` was given."""
    stored_settings: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """In a study, all the settings by name, as the run's manifest has them."""
    folder: Path | None = dataclasses.field(default=None, repr=False)
    result: Any = dataclasses.field(default=None, repr=False)
    """A `Result`, or in a study perhaps a `LoopResult`. From `read_study` it has no weights."""
    test_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    """The scores of a study's `Outcome`, as `test_accuracy` and so on."""
    error: str | None = None
    """If it has no result: where its loss or weights stopped being finite."""

    @property
    def title(self) -> str:
        named = {"settings.seed" if n == "seed" else n: label for n, label in self.labels.items()}
        return ", ".join(f"{name} {label}" for name, label in {**named, "seed": self.seed}.items())

    @property
    def scores(self) -> dict[str, float]:
        """The scores of the epoch that the result's weights are from, and the test scores."""
        return {} if self.result is None else self.result.scores | self.test_scores


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The members of a sweep or a study. Print it for a table of their means over the seeds."""

    members: list[Member]
    """In the order of the grid, with the seeds changing fastest."""

    @property
    def table(self) -> list[Row]:
        """A row for each combination, with each score's mean and Student's 95% interval."""
        groups: dict[tuple[str, ...], list[Member]] = {}
        for member in self.members:
            groups.setdefault(tuple(member.labels.values()), []).append(member)
        return list(map(_row, groups.values()))

    def to_frame(self) -> "pd.DataFrame":
        """Returns a pandas frame with a row for each run: its settings, `seed` and its scores.

            study.to_frame().groupby("width")["test_accuracy"].mean()

        A setting that has another column's name becomes `settings.loss` and so on. Secrets are
        hidden. A run that failed has NaN scores, and adds the column `error`. A score named `seed`
        or `error` keeps its name, and the run's own column is then `run.seed` or `run.error`.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError("to_frame needs a package: pip install pandas") from error
        scores = {name for member in self.members for name in member.scores}
        seed, error_name = (f"run.{name}" if name in scores else name for name in ("seed", "error"))
        taken = {"seed", "error", *scores}
        pairs = [(member, plain_settings(member)) for member in self.members]
        for name in {name for member in self.members for name in member.labels}:
            # Different values can be stored alike, as two lambdas are. Their labels differ.
            values = {repr(own.get(name)) for _, own in pairs}
            if len(values) < len({member.labels.get(name) for member in self.members}):
                for member, own in pairs:
                    own[name] = member.labels.get(name)
        rows = [
            {f"settings.{name}" if name in taken else name: value for name, value in own.items()}
            | {seed: member.seed, **member.scores}
            | ({error_name: member.error} if member.error else {})
            for member, own in pairs
        ]
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        failures = (printable(failure, sys.stdout) for failure in _failures(self))
        return "\n".join([*aligned(_cells(self.table)), f"({_CAPTION})", *failures])

    def _repr_html_(self) -> str:
        header, *means = _cells(self.table)
        failures = (tag("p", failure) for failure in _failures(self))
        return in_notebook(table(header, means), note(_CAPTION), *failures)


def plain_settings(member: Member) -> dict[str, Any]:
    """Returns its settings as values to group by. A label stands for an object or a secret."""

    def plain(name: str, value: Any) -> Any:
        parts = tuple(value) if isinstance(value, list | tuple) else (value,)
        is_plain = all(isinstance(part, str | int | float | None) for part in parts)
        if not is_plain or without_secrets(value, name) != value:
            return member.labels.get(name) or as_text(value, name)
        if value in ("Infinity", "-Infinity"):  # As JSON holds them.
            return float(value)
        return parts if isinstance(value, list) else value

    return {n: plain(n, v) for n, v in (member.stored_settings or member.hyperparams).items()}


def _row(members: Sequence[Member]) -> Row:
    scores = [member.scores for member in members if member.result is not None]
    names = [name for first in scores[:1] for name in first if all(name in own for own in scores)]
    return Row(
        hyperparams=members[0].hyperparams,
        labels=members[0].labels,
        count=len(scores),
        failed=len(members) - len(scores),
        scores={name: Interval.of([own[name] for own in scores]) for name in names},
    )


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header, and then the rows."""
    names = list(dict.fromkeys(name for row in rows for name in row.scores))
    return [[*rows[0].labels, "seeds", *names]] + [
        [
            *row.labels.values(),
            f"{row.count}" + (f" of {row.count + row.failed}" if row.failed else ""),
            *(str(row.scores.get(name, "")) for name in names),
        ]
        for row in rows
    ]


def _failures(sweep: Sweep) -> list[str]:
    return [f"{member.title} failed: {member.error}" for member in sweep.members if member.error]


def comparison_page(title: str, sweep: Sweep, report_name: str) -> bytes:
    """The HTML file for the grid's folder. It links to `report_name` in each member's folder."""
    rows = sweep.table
    header, *means = _cells(rows)
    names = header[len(rows[0].labels) + 1 :]

    def swatch(index: int) -> Element:
        color, dashes = _plots.pen(index)
        return tag("span", class_="swatch", style=f"border-top: 3px {dashes} {color}")

    def cells(member: Member) -> list[Element | str]:
        if member.error or member.folder is None:
            name = tag("span", f"{member.title} (failed)", class_="failed")
        else:
            link = urllib.parse.quote(f"{member.folder.name}/{report_name}")
            name = tag("a", member.title, href=link)
        return [name, *(number(member.scores[n]) if n in member.scores else "" for n in names)]

    scores = (
        tag("h2", "Scores"),
        note(f"{_CAPTION.capitalize()}, at the record that each run's weights are from."),
        table(["", *header], ([swatch(n), *row] for n, row in enumerate(means)), class_="figures"),
        *(tag("p", failure, class_="failed") for failure in _failures(sweep)),
    )
    runs = table(["run", *names], map(cells, sweep.members), class_="figures")
    sections = [
        tag("section", *scores, id="scores"),
        _curves(rows, [member for member in sweep.members if member.result]),
        tag("section", tag("h2", counted(len(sweep.members), "run")), runs, id="runs"),
    ]
    return page(title, sections)


def _curves(rows: Sequence[Row], members: Sequence[Member]) -> Element:
    items = (item for m in members for record in m.result.history for item in record.items())
    unit = "epoch" if all(unit_of(m.result.history) == "epoch" for m in members) else "step"
    groups = [[m.result.history for m in members if m.labels == row.labels] for row in rows]
    figures = []
    for name in dict.fromkeys(name for name, value in items if isinstance(value, float)):
        bands = [_band([line_of(history, name, unit) for history in group]) for group in groups]
        chart = image(_plots.compared(bands, unit), "image/svg+xml", alt=f"{name} by {unit}")
        figures.append(tag("figure", tag("figcaption", tag("b", name)), chart))
    remark = note("A line is the mean of the seeds that got so far, and its band their range.")
    charts = tag("div", *figures, class_="charts")
    return tag("section", tag("h2", "Curves"), remark, charts, id="curves")


def _band(lines: Sequence[_plots.Line]) -> np.ndarray:
    """(4, places): each place, with the mean, the minimum and the maximum of the values there."""
    found: dict[float, list[float]] = {}
    for place, value in (point for line in lines for point in zip(*line, strict=True)):
        found.setdefault(place, []).append(value)
    points = [(place, np.mean(v), np.min(v), np.max(v)) for place, v in sorted(found.items())]
    return np.reshape(points, (-1, 4)).T
