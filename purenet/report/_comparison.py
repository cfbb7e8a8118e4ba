"""Many runs side by side: means over seeds with their 95% intervals, as text and as a page."""

import dataclasses
import itertools
import math
import sys
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, Self
from xml.etree.ElementTree import Element

import numpy as np

from purenet.report import _plots
from purenet.report._html import (
    Content,
    counted,
    image,
    in_notebook,
    note,
    number,
    page,
    table,
    tag,
)
from purenet.report._run_page import History, line_of, unit_of
from purenet.text import aligned, printable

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
        if count > 1:
            error = np.std(values, ddof=1) / math.sqrt(count)
            half = float(special.stdtrit(count - 1, 0.975) * error)
        return cls(mean, mean - half, mean + half)

    def __str__(self) -> str:
        half = self.high - self.mean
        return f"{self.mean:#.4g}" + ("" if math.isnan(half) else f" +/- {half:#.2g}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One combination of hyper-parameters. Members that failed are counted, and left out."""

    hyperparams: dict[str, Any]
    labels: dict[str, str]
    """The hyper-parameters as text."""
    count: int
    failed: int
    scores: dict[str, Interval]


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


def table_text(rows: Sequence[Row], failures: Mapping[str, str]) -> str:
    """`failures` has the error of each member that has one, by its title."""
    failed = [printable(f"{title} failed: {why}", sys.stdout) for title, why in failures.items()]
    return "\n".join([*aligned(_cells(rows)), f"({_CAPTION})", *failed])


def table_html(rows: Sequence[Row], failures: Mapping[str, str]) -> str:
    header, *means = _cells(rows)
    failed = (tag("p", f"{title} failed: {why}") for title, why in failures.items())
    return in_notebook(table(header, means), note(_CAPTION), *failed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """One run of a comparison."""

    title: str
    labels: dict[str, str]
    """Those of its `Row`."""
    history: History
    scores: dict[str, float]
    error: str | None
    report: str
    """The path of its own page, from the comparison's folder."""


def comparison_page(title: str, rows: Sequence[Row], trials: Sequence[Trial]) -> bytes:
    header, *means = _cells(rows)
    keyed: list[list[Content]] = []
    for index, row in enumerate(means):
        color, dashes = _plots.pen(index)
        swatch = tag("span", class_="swatch", style=f"border-top: 3px {dashes} {color}")
        keyed.append([swatch, *row])
    failures = [
        tag("p", f"{t.title} failed: {t.error}", class_="failed") for t in trials if t.error
    ]
    names = header[len(rows[0].labels) + 1 :]
    remark = note(f"{_CAPTION.capitalize()}, at the record that each run's weights are from.")
    scores = tag("h2", "Scores"), remark, table(["", *header], keyed, class_="figures")
    runs = table(["run", *names], (_trial_cells(t, names) for t in trials), class_="figures")
    sections = [
        tag("section", *scores, *failures, id="scores"),
        _curves(rows, [trial for trial in trials if trial.history]),
        tag("section", tag("h2", counted(len(trials), "run")), runs, id="runs"),
    ]
    return page(title, sections)


def _curves(rows: Sequence[Row], trials: Sequence[Trial]) -> Element:
    records = itertools.chain.from_iterable(trial.history for trial in trials)
    names = dict.fromkeys(
        k for record in records for k, v in record.items() if isinstance(v, float)
    )
    figures = []
    for name in names:
        unit = "epoch" if all(unit_of(trial.history) == "epoch" for trial in trials) else "step"
        groups = [
            [line_of(trial.history, name, unit) for trial in trials if trial.labels == row.labels]
            for row in rows
        ]
        svg = _plots.compared(list(map(_band, groups)), unit)
        chart = image(svg, "image/svg+xml", alt=f"{name} by {unit}")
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


def _trial_cells(trial: Trial, names: Sequence[str]) -> list[Element | str]:
    if trial.error:
        return [tag("span", f"{trial.title} (failed)", class_="failed"), *[""] * len(names)]
    link = tag("a", trial.title, href=urllib.parse.quote(trial.report))
    return [link, *(number(trial.scores[name]) if name in trial.scores else "" for name in names)]
