"""What `sweep` and `study` return: their members, and the means of those."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from purenet.core import check_seed
from purenet.report import Interval, Row, table_text
from purenet.text import as_text, printable, without_absolute_paths

_LONGEST_NAME = 255
_Text = Callable[[Any, str], str]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Member:
    """One run of many. Of a sweep, `pn.fit(..., member.optimizer, seed=member.seed)` repeats it."""

    seed: int
    hyperparams: dict[str, Any]
    labels: dict[str, str] = dataclasses.field(repr=False)
    """The hyper-parameters as text that is fit to print and to pass on."""
    optimizer: Any = dataclasses.field(default=None, repr=False)
    settings: Any = dataclasses.field(default=None, repr=False)
    """In a study, what `train` was given."""
    folder: Path | None = None
    result: Any = dataclasses.field(default=None, repr=False)
    """A `Result`, or in a study perhaps a `LoopResult`."""
    test_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    """Those of a study's `Outcome`, as `test_accuracy` and so on."""
    error: str | None = None
    """Where its loss stopped being finite, if it has no result."""

    @property
    def title(self) -> str:
        named = {**self.labels, "seed": self.seed}
        return ", ".join(f"{name} {label}" for name, label in named.items())

    @property
    def scores(self) -> dict[str, float]:
        """Those of the record that the result's weights are from, and the test scores."""
        return {} if self.result is None else self.result.scores | self.test_scores


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The members of a sweep or a study. Print it for a table of their means over the seeds."""

    members: list[Member]
    """In the order of the grid, with the seeds changing fastest."""

    @property
    def table(self) -> list[Row]:
        """A row for each combination of hyper-parameters."""
        groups = itertools.groupby(self.members, lambda member: member.labels)
        return [_row(list(members)) for _, members in groups]

    def __repr__(self) -> str:
        return table_text(self.table, {m.title: m.error for m in self.members if m.error})


def members_of(
    points: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]], seeds: Any, run_dir: Any
) -> list[Member]:
    """One for each point with each seed. `own` has more fields for the members of each point."""
    seeds = [check_seed(seed) for seed in listed("seeds", seeds)]
    labels = _labels(points, as_text)
    shown = [{name: printable(label) for name, label in each.items()} for each in labels]
    members = [
        Member(seed=seed, hyperparams=dict(point), labels=shown[n], **own[n])
        for n, point in enumerate(points)
        for seed in seeds
    ]
    if run_dir is None:
        return members
    # By value and not by place, so that a grid can resume with more values.
    names = _folder_names(labels, seeds)
    if len(set(map(str.lower, names))) < len(names):
        raise ValueError(
            "two members would get one folder; give hyperparams distinct names or numbers"
        )
    folders = [Path(run_dir, name) for name in names]
    # purenet 0.1 and 0.2 spelled a secret in a folder's name.
    former = _folder_names(_labels(points, lambda value, _: str(value)), seeds)
    for name, folder in zip(former, folders, strict=True):
        if name not in names and not folder.exists():
            with contextlib.suppress(FileNotFoundError):
                folder.with_name(name).rename(folder)
    return [dataclasses.replace(m, folder=f) for m, f in zip(members, folders, strict=True)]


def listed(what: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or a range, got {values!r}")
    found = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if not found:
        raise ValueError(f"{what} is empty; list at least one value")
    if len(set(map(repr, found))) < len(found):
        shown = as_text(found, what)
        raise ValueError(f"{what} has a value twice, which would count one run as two: {shown}")
    return found


def _folder_names(labels: Sequence[Mapping[str, str]], seeds: Sequence[int]) -> list[str]:
    titles = (
        Member(seed=s, hyperparams={}, labels=dict(own)).title for own in labels for s in seeds
    )
    return [_short_enough(re.sub(r"[^\w.+-]+", "-", title.replace(", ", "_"))) for title in titles]


def _short_enough(name: str) -> str:
    if len(encoded := name.encode()) <= _LONGEST_NAME:
        return name
    return f"{name[:40]}-{hashlib.sha256(encoded).hexdigest()[:12]}-{name[-20:]}"


def _labels(points: Sequence[Mapping[str, Any]], text: _Text) -> list[dict[str, str]]:
    axes = {name: _names([point[name] for point in points], name, text) for name in points[0]}
    return [{name: axes[name][n] for name in point} for n, point in enumerate(points)]


def _names(values: list[Any], axis: str, text: _Text) -> list[str]:
    """Names where they tell the values apart in any process, else places among them."""
    distinct = list(dict.fromkeys(map(repr, values)))
    names = [getattr(v, "__name__", None) or without_absolute_paths(text(v, axis)) for v in values]
    if len(set(names)) == len(distinct) and not any(" at 0x" in name for name in names):
        return names
    return [f"#{distinct.index(repr(value))}" for value in values]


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
