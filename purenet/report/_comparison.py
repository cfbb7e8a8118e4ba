"""One page that compares many runs."""

import dataclasses
import itertools
import urllib.parse
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from purenet.report import _plots
from purenet.report._history import History, line_of, number, unit_of
from purenet.report._markup import counted, note, picture, table, tag
from purenet.report._page import page
from purenet.report._table import CAPTION, Row, cells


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
    header, *means = cells(rows)
    keyed: Any = ([_swatch(index), *row] for index, row in enumerate(means))
    failures = [
        tag("p", f"{t.title} failed: {t.error}", class_="failed") for t in trials if t.error
    ]
    names = header[len(rows[0].labels) + 1 :]
    sections = [
        tag(
            "section",
            tag("h2", "Scores"),
            note(f"{CAPTION.capitalize()}, at the record that each run's weights are from."),
            table(["", *header], keyed, class_="figures"),
            *failures,
            id="scores",
        ),
        _curves(rows, [trial for trial in trials if trial.history]),
        tag(
            "section",
            tag("h2", counted(len(trials), "run")),
            table(["run", *names], (_cells(trial, names) for trial in trials), class_="figures"),
            id="runs",
        ),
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
        image = picture(svg, "image/svg+xml", alt=f"{name} by {unit}")
        figures.append(tag("figure", tag("figcaption", tag("b", name)), image))
    remark = note("A line is the mean of the seeds that got so far, and its band their range.")
    charts = tag("div", *figures, class_="charts")
    return tag("section", tag("h2", "Curves"), remark, charts, id="curves")


def _band(lines: Sequence[_plots.Line]) -> np.ndarray:
    """(4, places): each place, with the mean, the least and the most of the values there."""
    found: dict[float, list[float]] = {}
    for place, value in (point for line in lines for point in zip(*line, strict=True)):
        found.setdefault(place, []).append(value)
    points = [(place, np.mean(v), np.min(v), np.max(v)) for place, v in sorted(found.items())]
    return np.reshape(points, (-1, 4)).T


def _swatch(index: int) -> Element:
    color, dashes = _plots.pen(index)
    return tag("span", class_="swatch", style=f"border-top: 3px {dashes} {color}")


def _cells(trial: Trial, names: Sequence[str]) -> list[Element | str]:
    if trial.error:
        return [tag("span", f"{trial.title} (failed)", class_="failed"), *[""] * len(names)]
    link = tag("a", trial.title, href=urllib.parse.quote(trial.report))
    return [link, *(number(trial.scores[name]) if name in trial.scores else "" for name in names)]
