"""The contract of losses and metrics: what they may return, and an optional `check`."""

import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purenet.core import Arrays, Examples, shapes_at, wide_type
from purenet.losses import Tally, Weighted
from purenet.text import printable

Measure = Callable[[Any, Any], Any]
"""A loss or a metric: `f(outputs, targets)`. It returns an array with the batch first, a
`losses.Weighted`, a dict of such parts, or a `losses.Tally`."""

Measures = tuple[tuple[str, Measure], ...]
"""Each with its name."""


class Part(NamedTuple):
    """A measure or one part of it, reduced to (batch,) in float32 or wider."""

    totals: jax.Array
    weights: jax.Array | None
    """None where each example counts once."""

    def divisor(self) -> Any:
        if self.weights is None:
            return len(self.totals)
        return jnp.where((weight := self.weights.sum()) == 0, 1, weight)

    def mean(self) -> jax.Array:
        return self.totals.mean() if self.weights is None else self.totals.sum() / self.divisor()


Means = Mapping[str, Mapping[str, Part]]
"""The parts of each measure that is a mean. One that returns no dict is its own only part."""


class Measured(NamedTuple):
    """What the measures give for a batch. JAX keeps an `OrderedDict` in the user's order."""

    means: Means
    tallies: Mapping[str, Tally]


def named_measures(metrics: Mapping[str, Measure] | None) -> Measures:
    if metrics is None:
        return ()
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"metrics must be a dict such as {{'accuracy': pn.losses.accuracy}}, got {metrics!r}"
        )
    for name, measure in metrics.items():
        if isinstance(measure, type):
            raise TypeError(f"{printable(name)} is a class; write {measure.__name__}(...)")
        if not callable(measure):
            raise TypeError(
                f"{printable(name)} must be a function f(outputs, targets), got {measure!r}"
            )
    return tuple(metrics.items())


def check_names(what: str, names: Iterable[str], taken: Iterable[str] = ()) -> None:
    for name in names:
        if name in ("epoch", "step", "format_version", *taken) or name.startswith("validation_"):
            raise ValueError(f"{what} cannot be named {name!r}, which history uses; rename it")


def measured(measures: Measures, outputs: Any, targets: Any, count: int) -> Measured:
    means: dict[str, Mapping[str, Part]] = OrderedDict()
    tallies: dict[str, Tally] = OrderedDict()
    taken = set(dict(measures))
    for name, measure in measures:
        values = measure(outputs, targets)
        if isinstance(values, Tally):
            tallies[name] = _checked_tally(name, values, count)
        elif isinstance(values, Mapping) and values:
            for part in values:
                if not isinstance(part, str) or part in taken:
                    raise ValueError(
                        f"{printable(name)} has a part named {part!r}, but each part and each "
                        "metric needs a text of its own for a name; rename it"
                    )
                taken.add(part)
            means[name] = OrderedDict(
                (part, _part(f"the part {part!r} of {name}", own, count))
                for part, own in values.items()
            )
        else:
            means[name] = {name: _part(name, values, count)}
    return Measured(means, tallies)


def check_trainable(tallies: Mapping[str, Tally]) -> None:
    if "loss" in tallies:
        raise TypeError(
            "loss is a metric of the whole set, which has no gradient; pass it in metrics, and "
            "train on a loss such as cross_entropy"
        )


def parts_of(means: Means) -> dict[str, Part]:
    return {name: part for parts in means.values() for name, part in parts.items()}


def score_names(means: Means) -> list[str]:
    """Each measure, and then its parts."""
    return list(dict.fromkeys(score for name, parts in means.items() for score in (name, *parts)))


def with_sums(means: Means, of_parts: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each of the `score_names`, given those of the parts."""
    sums = {
        name: functools.reduce(operator.add, (of_parts[part] for part in parts))
        for name, parts in means.items()
    }
    return {name: sums.get(name, of_parts.get(name)) for name in score_names(means)}


def weight_names(means: Means) -> dict[str, str]:
    """For each part with weights: the name under which a step gives their sum."""
    parts = parts_of(means).items()
    return {name: f"{name}/weight" for name, part in parts if part.weights is not None}


def step_values(means: Means) -> dict[str, jax.Array]:
    """A batch's scores, and what they weigh in a record of the history."""
    parts: dict[str, Any] = parts_of(means)
    weights = {own: parts[name].weights.sum() for name, own in weight_names(means).items()}
    return with_sums(means, {name: part.mean() for name, part in parts.items()}) | weights


def no_label_counts(what: str, measure: str, part: str) -> ValueError:
    name = measure if part == measure else f"the part {part!r} of {measure}"
    return ValueError(
        f"{what} has no label that counts for {printable(name)}, so it has no mean; "
        "look at ignore_label, or at the weights"
    )


def checked_targets(
    examples: Examples,
    measures: Measures,
    outputs: Any,
    rows: int,
    more: Iterable[Callable[[Any], None]] = (),
) -> Examples:
    """Calls each measure's `check`. `outputs` has the model's shapes for a batch of `rows`.

    `more` are further checks of the targets. A source is checked on its first batch now, and
    comes back set to check whatever is read.
    """

    def check_all(targets: Any, count: int) -> None:
        shapes = jax.tree.map(
            lambda a: shapes_at(a, count) if a.shape[:1] == (rows,) else a, outputs
        )
        for name, measure in measures:
            if (check := getattr(measure, "check", None)) is not None:
                try:
                    check(shapes, targets)
                except ValueError as error:
                    error.args = (f"{examples.what} does not suit {printable(name)}: {error}",)
                    raise
        for check in more:
            check(targets)

    if isinstance(examples, Arrays):
        check_all(examples.tree[1], examples.count)
        return examples
    examples = dataclasses.replace(examples, check=check_all)
    examples.read(slice(rows))
    return examples


def _part(what: str, values: Any, count: int) -> Part:
    if isinstance(values, Tally | Mapping) and values:
        raise TypeError(
            f"{printable(what)} is a {type(values).__name__}, but parts are summed, so each needs "
            "a value for each example; give it a name of its own in metrics"
        )
    _check_rows(what, values, count)
    axes = tuple(range(1, len(values.shape)))
    if isinstance(values, Weighted):
        return Part(values.sum(axes), values.weight(axes))
    values = jnp.asarray(values)
    return Part(values.astype(wide_type(values)).mean(axes), None)


def _checked_tally(name: str, tally: Tally, count: int) -> Tally:
    named = isinstance(tally.sums, Mapping) and isinstance(tally.rows, Mapping)
    if not (named and callable(tally.score) and (tally.sums or tally.rows)):
        raise TypeError(
            f"{printable(name)} must give its Tally a function, and arrays for it by name, as in "
            "Tally(lambda hits: ..., sums={'hits': ...})"
        )
    for row, values in tally.rows.items():
        _check_rows(f"{row!r} among the rows of {name}", values, count)
    sums, rows = ({k: jnp.asarray(a) for k, a in own.items()} for own in (tally.sums, tally.rows))
    return Tally(tally.score, sums=sums, rows=rows)


def _check_rows(what: str, values: Any, count: int) -> None:
    shape = getattr(values, "shape", None)
    if shape is None or shape[:1] != (count,):
        got = type(values).__name__ if shape is None else f"shape {shape}" if shape else "a scalar"
        raise ValueError(
            f"{printable(what)} must return a value for each example, of shape ({count}, ...), "
            f"got {got}; leave the mean over the batch out"
        )
