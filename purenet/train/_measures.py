"""Losses and metrics: what they may return, and how the batches' values become a set's scores."""

import functools
import inspect
import math
import numbers
import operator
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Variables, fold_names, is_array, key_from_seed, wide_type
from purenet.losses import OfBatch, Tally, Weighted
from purenet.text import printable

_MADE_UP_VALUES = 2**12

Measure = Callable[..., Any]
"""A loss or a metric: `f(outputs, targets)`, which may also take `key` and `params`. It returns an
array with the batch first, a `losses.Weighted` or `losses.OfBatch`, a dict of such parts, or a
`losses.Tally`."""

Measures = tuple[tuple[str, Measure], ...]
"""Measures, each with its name."""


class Part(NamedTuple):
    """A measure or one part of it, reduced to (batch,) in float32 or wider."""

    totals: jax.Array
    weights: jax.Array | None
    """They are None where each example counts once."""

    def divisor(self) -> Any:
        if self.weights is None:
            return len(self.totals)
        return jnp.where((weight := self.weights.sum()) == 0, 1, weight)

    def mean(self) -> jax.Array:
        return self.totals.mean() if self.weights is None else self.totals.sum() / self.divisor()


class BatchPart(Part):
    """That of an `OfBatch`. Each example has the batch's value."""

    def mean(self) -> jax.Array:
        return self.totals[0]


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


def bound(measures: Measures, params: Variables, key: jax.Array | None) -> Measures:
    """The measures as functions of the outputs and the targets alone."""
    return _bound(measures, lambda: params, lambda: key)


def with_stand_ins(measures: Measures, params: Variables) -> Measures:
    """As `bound`, where only a trace or the weights of labels are read. It keeps no params."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)

    def ones() -> Variables:
        return jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), shapes)

    return _bound(measures, ones, lambda: key_from_seed(0))


def is_stock(measure: Measure) -> bool:
    is_ours = str(getattr(measure, "__module__", "")).startswith("purenet.")
    return is_ours and not isinstance(measure, OfBatch)


def _bound(
    measures: Measures, params: Callable[[], Variables], key: Callable[[], jax.Array | None]
) -> Measures:
    def call(name: str, measure: Measure, outputs: Any, targets: Any) -> Any:
        wanted, more = _wanted(measure), dict[str, Any]()
        if "params" in wanted:
            more["params"] = params() if name == "loss" else jax.lax.stop_gradient(params())
        if "key" in wanted:
            if (own := key()) is None:
                raise ValueError(f"{printable(name)} takes a key; pass seed=, such as seed=0")
            more["key"] = fold_names(own, "/loss")
        values = measure(outputs, targets, **more)
        if not isinstance(values, Mapping):
            return values
        waiting = {n: p for n, p in values.items() if isinstance(p, OfBatch) and callable(p.term)}
        called = {n: call(name, part, outputs, targets) for n, part in waiting.items()}
        return {**values, **called} if called else values

    def binding(name: str, measure: Measure) -> Measure:
        if is_stock(measure) and not _wanted(measure):
            return measure
        function: Any = functools.partial(call, name, measure)
        function.check = getattr(measure, "check", None)
        return function

    return tuple((name, binding(name, measure)) for name, measure in measures)


def _wanted(measure: Measure) -> set[str]:
    """Which of `key` and `params` it takes. One that has a value of its own keeps that."""
    function = measure.term if isinstance(measure, OfBatch) else measure
    try:
        arguments = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return set()
    named = (a for n, a in enumerate(arguments) if n > 1 or a.kind is a.KEYWORD_ONLY)
    unset = {a.name for a in named if a.default is a.empty or a.default is None}
    return unset & {"key", "params"}


def check_splittable(means: Means, option: str) -> None:
    """Refuses a value of the whole batch, where `option` splits that."""
    for name, part in parts_of(means).items():
        if isinstance(part, BatchPart):
            raise ValueError(
                f"{printable(name)} is an OfBatch, which must see the whole batch, but {option} "
                f"splits it; leave {option} out. A term that compares no examples can be repeated "
                "for each of them, with jnp.full"
            )


def check_numbers(what: str, values: Any) -> None:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise TypeError(
            f"{what} must return numbers by name, such as {{'loss': loss}}, got "
            f"{type(values).__name__}"
        )
    for name, value in values.items():
        dtype = getattr(value, "dtype", None)
        if not (is_array(value) or isinstance(value, numbers.Real)):
            got = f"a {type(value).__name__}"
        elif np.shape(value):
            got = f"shape {np.shape(value)}"
        elif getattr(dtype, "kind", "f") in "cSUO":
            got = f"{dtype}, which is no real number"
        else:
            continue
        raise TypeError(f"{what} must return one number for {name!r}, such as a mean; got {got}")


def own_scores(validate: Callable[..., Any], *weights: Any) -> dict[str, float]:
    """What the user's `validate` returns. It gets dicts of its own, which it may change."""
    scores = validate(*jax.tree.map(lambda leaf: leaf, weights))
    check_numbers("validate", scores)
    return {name: float(score) for name, score in scores.items()}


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


def value_names(means: Means, logged: Iterable[str] = ()) -> tuple[str, ...]:
    """The names of a step's values. The loss comes first, and then what is logged."""
    loss, *scores = score_names(means)
    return loss, *logged, *scores, *weight_names(means).values()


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


def _part(what: str, values: Any, count: int) -> Part:
    if isinstance(values, Tally | Mapping) and values:
        raise TypeError(
            f"{printable(what)} is a {type(values).__name__}, but parts are summed, so each needs "
            "a value for each example; give it a name of its own in metrics"
        )
    if isinstance(values, OfBatch):
        check_numbers("OfBatch", {what: values.term})
        value = jnp.asarray(values.term)
        return BatchPart(jnp.full(count, value, wide_type(value)), None)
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
            f"got {got}; leave the mean over the batch out, or wrap it in pn.losses.OfBatch if it "
            "is one number for the whole batch, as a contrastive loss or a penalty is"
        )


def set_scores(what: str, names: Iterable[str], batches: Iterable[Measured]) -> dict[str, Any]:
    """Adds up the batches of the set `what` on the host, in 64 bits. `names` gives the order."""
    totals, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    sums, rows = defaultdict[str, dict[str, Any]](dict), defaultdict[str, list[Any]](list)
    for means, tallies in batches:
        for name, (each, weight) in parts_of(means).items():
            totals[name] += float(each.sum(dtype=np.float64))
            weights[name] += len(each) if weight is None else float(weight.sum(dtype=np.float64))
        for name, tally in tallies.items():
            sums[name] = {key: sums[name].get(key, 0) + _wide(a) for key, a in tally.sums.items()}
            rows[name].append(tally.rows)
    for name, parts in means.items():
        if empty := [part for part in parts if not weights[part]]:
            raise no_label_counts(what, name, empty[0])
    scores = with_sums(means, {name: total / weights[name] for name, total in totals.items()})
    for name, tally in tallies.items():
        whole = {key: np.concatenate([own[key] for own in rows[name]]) for key in tally.rows}
        try:
            scores[name] = Tally(tally.score, sums=sums[name], rows=whole).result()
        except Exception as error:
            error.add_note(f"in the metric {printable(name)}, of {what}")
            raise
    return {score: scores[score] for name in names for score in (name, *means.get(name, ()))}


def example_means(names: Sequence[str], values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
    """The means of some steps, in which a short batch weighs less. values: (steps, names)."""
    means = (values * sizes[:, None]).sum(0) / sizes.sum()
    return dict(zip(names, means.tolist(), strict=True))


def record_means(
    means: Means, of_labels: Collection[str], names: Sequence[str], values: Any, sizes: Any
) -> dict[str, float]:
    """The scores of some steps. values: (steps, names).

    A measure in which nothing has had a weight is NaN. Beside parts that count, such a part adds 0
    to their sum, and is itself NaN if it is among those whose weights are `of_labels`.
    """
    scores, steps = example_means(names, values, sizes), dict(zip(names, values.T, strict=True))
    empty = set()
    for name, own in weight_names(means).items():
        scores[name] = float((steps[name] * steps[own]).sum() / (steps[own].sum() or 1))
        del scores[own]
        if not steps[own].any():
            empty.add(name)
    for parts in means.values():
        if empty.issuperset(parts):
            scores |= dict.fromkeys(parts, math.nan)
    summed = with_sums(means, scores) | dict.fromkeys(empty.intersection(of_labels), math.nan)
    return summed | {name: score for name, score in scores.items() if name not in summed}


def made_up_score(shapes: Tally) -> Any:
    """What a tally's own Python makes of fixed values. None if it refuses them."""

    def filled(number: int, shape: tuple[int, ...], dtype: Any, most: int) -> np.ndarray:
        values = np.random.RandomState(number).randint(most + 1, size=shape)
        return _wide(values.astype(dtype)) if most > 1 else values.astype(dtype)

    sums = {k: filled(n, a.shape, a.dtype, 99) for n, (k, a) in enumerate(shapes.sums.items())}
    size = max((math.prod(a.shape[1:]) for a in shapes.rows.values()), default=1)
    count = min(max(_MADE_UP_VALUES // max(size, 1), 2), 64)
    rows = {
        key: filled(n, (count, *a.shape[1:]), a.dtype, 1)  # Any label may be 0 or 1.
        for n, (key, a) in enumerate(shapes.rows.items())
    }
    with warnings.catch_warnings(action="ignore"):
        try:
            return Tally(shapes.score, sums=sums, rows=rows).result()
        except Exception:
            return None


def _wide(values: np.ndarray) -> np.ndarray:
    is_whole = not jnp.issubdtype(values.dtype, jnp.inexact)
    return values.astype(np.int64 if is_whole else np.result_type(values, np.float64))
