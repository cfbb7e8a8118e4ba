"""Many runs side by side: their means over seeds, as a table, a pandas frame and a page."""

import dataclasses
import math
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from purenet.report import _html, _plots
from purenet.report._html import Content, counted, image, note, number, section, table, tag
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
        return list(map(_row, _groups(self)))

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
        members = self.members
        settings = [plain_settings(member) for member in members]
        for name in {name for member in members for name in member.labels}:
            # Different values can be stored alike, as two lambdas are. Their labels differ.
            labels = [member.labels.get(name) for member in members]
            if len({repr(own.get(name)) for own in settings}) < len(set(labels)):
                settings = [own | {name: text} for own, text in zip(settings, labels, strict=True)]
        scores = {name for member in members for name in member.scores}
        seed, failure = (f"run.{name}" if name in scores else name for name in ("seed", "error"))
        taken = {"seed", "error", *scores}
        return pd.DataFrame(
            {f"settings.{name}" if name in taken else name: value for name, value in own.items()}
            | {seed: member.seed, **member.scores}
            | ({failure: member.error} if member.error else {})
            for member, own in zip(members, settings, strict=True)
        )

    def __repr__(self) -> str:
        failures = (printable(failure, sys.stdout) for failure in _failures(self))
        return "\n".join([*aligned(_cells(self.table)), f"({_CAPTION})", *failures])

    def _repr_html_(self) -> str:
        header, *means = _cells(self.table)
        failures = (tag("p", failure) for failure in _failures(self))
        return _html.in_notebook(table(header, means), note(_CAPTION), *failures)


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


def _groups(sweep: Sweep) -> list[list[Member]]:
    groups: dict[tuple[str, ...], list[Member]] = {}
    for member in sweep.members:
        groups.setdefault(tuple(member.labels.values()), []).append(member)
    return list(groups.values())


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
    """Returns the header, and then the rows."""
    names = dict.fromkeys(name for row in rows for name in row.scores)
    cells = [[*rows[0].labels, "seeds", *names]]
    for row in rows:
        seeds = f"{row.count} of {row.count + row.failed}" if row.failed else str(row.count)
        cells.append([*row.labels.values(), seeds, *(str(row.scores.get(n, "")) for n in names)])
    return cells


def _failures(sweep: Sweep) -> list[str]:
    return [f"{member.title} failed: {member.error}" for member in sweep.members if member.error]


def comparison_page(title: str, sweep: Sweep, report_name: str) -> bytes:
    """Returns the HTML file for a grid. It links to `report_name` in each member's folder."""
    header, *means = _cells(sweep.table)
    names = header[len(sweep.members[0].labels) + 1 :]
    groups = [[m.result.history for m in group if m.result] for group in _groups(sweep)]
    records = [record for group in groups for history in group for record in history]
    unit = "epoch" if all("epoch" in record for record in records) else "step"

    def mean_row(index: int) -> list[Content]:
        color, dashes = _plots.pen(index)
        swatch = tag("span", class_="swatch", style=f"border-top: 3px {dashes} {color}")
        return [swatch, *means[index]]

    def figure(name: str) -> Content:
        chart = image(_plots.compared(groups, name, unit), f"{name} by {unit}")
        return tag("figure", tag("figcaption", tag("b", name)), chart)

    def run_row(member: Member) -> list[Content]:
        run = tag("span", f"{member.title} (failed)", class_="failed")
        if member.folder and not member.error:
            link = urllib.parse.quote(f"{member.folder.name}/{report_name}")
            run = tag("a", member.title, href=link)
        return [run, *(number(member.scores.get(name)) for name in names)]

    scores = (
        note(f"{_CAPTION.capitalize()}, at the record that each run's weights are from."),
        table(["", *header], map(mean_row, range(len(means))), "figures"),
        *(tag("p", failure, class_="failed") for failure in _failures(sweep)),
    )
    drawn = dict.fromkeys(k for record in records for k in record if isinstance(record[k], float))
    remark = note("A line is the mean of the seeds that got so far, and its band their range.")
    runs = table(["run", *names], map(run_row, sweep.members), "figures")
    sections: list[Content] = [
        section("scores", "Scores", *scores),
        section("curves", "Curves", remark, tag("div", *map(figure, drawn), class_="charts")),
        section("runs", counted(len(sweep.members), "run"), runs),
    ]
    return _html.page(title, sections)
