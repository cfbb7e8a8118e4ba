"""Losses and metrics: what they may return, and how the batches' values become scores."""

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Variables, fold_names, is_array, key_from_seed, wide_type
from purenet.losses import OfBatch, Tally, Weighted, without_gradient
from purenet.text import printable

_MADE_UP_VALUES = 2**12

Measure = Callable[..., Any]
"""A loss or a metric: `f(outputs, targets)`, which may also take `key` and `params`. It returns an
array with the batch first, a `losses.Weighted` or `losses.OfBatch`, a dict of such parts, or a
`losses.Tally`."""

Measures = tuple[tuple[str, Measure], ...]
"""Measures, each with its name. Only the one named "loss" has a gradient."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """A part of a measure, reduced to (batch,). A measure that returns no dict is its own part."""

    measure: str = dataclasses.field(metadata={"static": True})
    totals: jax.Array
    weights: jax.Array | None = None
    """They are None where each example counts once."""
    is_of_batch: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether it comes from an `OfBatch`. Each example then has the batch's value."""

    def divisor(self) -> Any:
        if self.weights is None:
            return len(self.totals)
        return jnp.where((weight := self.weights.sum()) == 0, 1, weight)

    def mean(self) -> jax.Array:
        if self.is_of_batch:
            return self.totals[0]
        return self.totals.mean() if self.weights is None else self.totals.sum() / self.divisor()


Parts = Mapping[str, Part]


class Measured(NamedTuple):
    """What the measures give for a batch. JAX keeps these `OrderedDict`s in the user's order."""

    parts: Parts
    tallies: Mapping[str, Tally]


def named_measures(metrics: Mapping[str, Measure]) -> Measures:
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


def training_measures(loss: Measure, metrics: Mapping[str, Measure] | None) -> Measures:
    named = () if metrics is None else named_measures(metrics)
    if "loss" in dict(named):
        raise ValueError("a metric cannot be named 'loss', which the loss has; rename it")
    return named_measures({"loss": loss}) + named


def bound(measures: Measures, params: Variables, key: jax.Array | None) -> Measures:
    """Makes the measures functions of the outputs and the targets alone."""
    return tuple((name, _bound(name, own, lambda: params, lambda: key)) for name, own in measures)


def with_stand_ins(measures: Measures, params: Variables) -> Measures:
    """As `bound`, where only a trace or the weights of labels are read. It keeps no params."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    ones = functools.partial(jax.tree.map, lambda leaf: jnp.ones(leaf.shape, leaf.dtype), shapes)
    key = functools.partial(key_from_seed, 0)
    return tuple((name, _bound(name, measure, ones, key)) for name, measure in measures)


def is_stock(measure: Measure) -> bool:
    is_ours = str(getattr(measure, "__module__", "")).startswith("purenet.losses")
    return is_ours and not isinstance(measure, OfBatch)


def _bound(
    name: str, measure: Measure, params: Callable[[], Any], key: Callable[[], Any]
) -> Measure:
    if not (wanted := _wanted(measure)) and is_stock(measure):
        return measure

    def call(outputs: Any, targets: Any) -> Any:
        more = {}
        if "params" in wanted:
            more["params"] = params() if name == "loss" else jax.lax.stop_gradient(params())
        if "key" in wanted:
            if (own := key()) is None:
                raise ValueError(f"{printable(name)} takes a key; pass seed=, such as seed=0")
            more["key"] = fold_names(own, "/loss")
        values = measure(outputs, targets, **more)
        if not isinstance(values, Mapping):
            return values
        for part, value in values.items():
            if isinstance(value, OfBatch) and callable(value.term):
                values = {**values, part: _bound(name, value, params, key)(outputs, targets)}
        return values

    call.check = getattr(measure, "check", None)  # type: ignore[attr-defined]
    return call


def _wanted(measure: Measure) -> set[str]:
    """Says which of `key` and `params` it takes. One that has a value of its own keeps that."""
    function = measure.term if isinstance(measure, OfBatch) else measure
    try:
        arguments = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return set()
    named = (a for n, a in enumerate(arguments) if n > 1 or a.kind is a.KEYWORD_ONLY)
    unset = {a.name for a in named if a.default is a.empty or a.default is None}
    return unset & {"key", "params"}


def measured(measures: Measures, outputs: Any, targets: Any, count: int) -> Measured:
    """Calls the measures on a batch of `count` examples, and checks what they return."""
    parts, tallies = OrderedDict[str, Part](), OrderedDict[str, Tally]()
    for name, measure in measures:
        # A metric may have no derivative, as where it calls back to the host.
        values = measure(outputs if name == "loss" else without_gradient(outputs), targets)
        if isinstance(values, Tally):
            tallies[name] = _checked_tally(name, values, count)
        elif isinstance(values, Mapping) and values:
            for part, own in values.items():
                if not isinstance(part, str) or part in parts or part in dict(measures):
                    raise ValueError(
                        f"{printable(name)} has a part named {part!r}, but each part and each "
                        "metric needs a text of its own for a name; rename it"
                    )
                parts[part] = _part(name, _part_name(name, part), own, count)
        else:
            parts[name] = _part(name, printable(name), values, count)
    return Measured(parts, tallies)


def _part_name(measure: str, part: str) -> str:
    return printable(measure if part == measure else f"the part {part!r} of {measure}")


def _part(measure: str, what: str, values: Any, count: int) -> Part:
    if isinstance(values, Tally | Mapping) and values:
        raise TypeError(
            f"{what} is a {type(values).__name__}, but parts are summed, so each needs a value for "
            "each example; give it a name of its own in metrics"
        )
    if isinstance(values, OfBatch):
        check_numbers("OfBatch", {what: values.term})
        value = values.mean()
        return Part(measure, jnp.full(count, value, wide_type(value)), is_of_batch=True)
    _check_rows(what, values, count)
    axes = tuple(range(1, len(values.shape)))
    if isinstance(values, Weighted):
        return Part(measure, values.sum(axes), values.weight(axes))
    values = jnp.asarray(values)
    return Part(measure, values.astype(wide_type(values)).mean(axes))


def _checked_tally(name: str, tally: Tally, count: int) -> Tally:
    is_named = isinstance(tally.sums, Mapping) and isinstance(tally.rows, Mapping)
    if not (is_named and callable(tally.score) and (tally.sums or tally.rows)):
        raise TypeError(
            f"{printable(name)} must give its Tally a function, and arrays for it by name, as in "
            "Tally(lambda hits: ..., sums={'hits': ...})"
        )
    for row, values in tally.rows.items():
        _check_rows(f"{row!r} among the rows of {printable(name)}", values, count)
    sums, rows = ({k: jnp.asarray(a) for k, a in own.items()} for own in (tally.sums, tally.rows))
    return Tally(tally.score, sums=sums, rows=rows)


def _check_rows(what: str, values: Any, count: int) -> None:
    shape = getattr(values, "shape", None)
    if shape is None or shape[:1] != (count,):
        got = f"shape {shape}" if shape else "a scalar"
        if shape is None:
            got = type(values).__name__
        raise ValueError(
            f"{what} must return a value for each example, of shape ({count}, ...), got {got}; "
            "leave the mean over the batch out, or wrap it in pn.losses.OfBatch if it is one "
            "number for the whole batch, as a contrastive loss or a penalty is"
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


def check_names(what: str, names: Iterable[str], taken: Iterable[str] = ()) -> None:
    for name in names:
        if name in ("epoch", "step", "format_version", *taken) or name.startswith("validation_"):
            raise ValueError(f"{what} cannot be named {name!r}, which history uses; rename it")


def own_scores(validate: Callable[..., Any], *weights: Any) -> dict[str, float]:
    """Calls the user's `validate`. That gets dicts of its own, which it may change."""
    scores = validate(*jax.tree.map(lambda leaf: leaf, weights))
    check_numbers("validate", scores)
    return {name: float(score) for name, score in scores.items()}


def _with_sums(parts: Parts, values: Mapping[str, Any]) -> dict[str, Any]:
    """Lists each measure with the sum of its parts' values, and then those parts."""
    scores: dict[str, Any] = {}
    for name, part in parts.items():
        total = scores.get(part.measure)
        scores[part.measure] = values[name] if total is None else total + values[name]
        scores[name] = values[name]
    return scores


def score_names(parts: Parts) -> list[str]:
    return list(_with_sums(parts, dict.fromkeys(parts, 0)))


def weight_names(parts: Parts) -> dict[str, str]:
    """For each part with weights, gives the name under which a step has their sum."""
    return {name: f"{name}/weight" for name, part in parts.items() if part.weights is not None}


def weight_sums(parts: Parts) -> dict[str, jax.Array]:
    return {name: part.weights.sum() for name, part in parts.items() if part.weights is not None}


def step_values(parts: Parts) -> dict[str, jax.Array]:
    """Gives a batch's scores, and what they weigh in a record of the history."""
    weights = dict(zip(weight_names(parts).values(), weight_sums(parts).values(), strict=True))
    return _with_sums(parts, {name: part.mean() for name, part in parts.items()}) | weights


def example_means(names: Sequence[str], values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
    """Averages some steps, of which a short batch weighs less. values: (steps, names)."""
    means = (values * sizes[:, None]).sum(0) / sizes.sum()
    return dict(zip(names, means.tolist(), strict=True))


def record_means(
    parts: Parts,
    of_labels: Collection[str],
    names: Sequence[str],
    values: np.ndarray,
    sizes: np.ndarray,
) -> dict[str, float]:
    """As `example_means`, but a part with weights goes by those.

    A measure in which nothing has had a weight is NaN. Beside parts that count, such a part adds 0
    to their sum, and is itself NaN if it is among those whose weights are `of_labels`.
    """
    means = example_means(names, values, sizes)
    steps = dict(zip(names, values.T, strict=True))
    empty = set()
    for name, own in weight_names(parts).items():
        means[name] = float((steps[name] * steps[own]).sum() / (steps[own].sum() or 1))
        del means[own]
        if not steps[own].any():
            empty.add(name)
    counted = {part.measure for name, part in parts.items() if name not in empty}
    means |= {name: math.nan for name in empty if parts[name].measure not in counted}
    scores = _with_sums(parts, means) | dict.fromkeys(empty.intersection(of_labels), math.nan)
    return scores | {name: mean for name, mean in means.items() if name not in scores}


def set_scores(what: str, names: Iterable[str], batches: Iterable[Measured]) -> dict[str, Any]:
    """Adds up the batches of the set `what` on the host, in 64 bits. `names` gives the order."""
    totals, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    sums, rows = defaultdict[str, dict[str, Any]](dict), defaultdict[str, list[Any]](list)
    for parts, tallies in batches:
        for name, part in parts.items():
            weight = len(part.totals) if part.weights is None else part.weights.sum(dtype=float)
            totals[name] += float(part.totals.sum(dtype=float))
            weights[name] += float(weight)
        for name, tally in tallies.items():
            sums[name] = {key: sums[name].get(key, 0) + _wide(a) for key, a in tally.sums.items()}
            rows[name].append(tally.rows)
    if empty := [name for name in parts if not weights[name]]:
        raise no_label_counts(what, parts[empty[0]].measure, empty[0])
    scores = _with_sums(parts, {name: totals[name] / weights[name] for name in parts})
    for name, tally in tallies.items():
        whole = {key: np.concatenate([own[key] for own in rows[name]]) for key in tally.rows}
        try:
            scores[name] = Tally(tally.score, sums=sums[name], rows=whole).result()
        except Exception as error:
            error.add_note(f"in the metric {printable(name)}, of {what}")
            raise
    order = list(names)
    listed = sorted(scores, key=lambda n: order.index(parts[n].measure if n in parts else n))
    return {name: scores[name] for name in listed}


def no_label_counts(what: str, measure: str, part: str) -> ValueError:
    return ValueError(
        f"{what} has no label that counts for {_part_name(measure, part)}, so it has no mean; "
        "look at ignore_label, or at the weights"
    )


def made_up_score(shapes: Tally) -> Any:
    """Gives what a tally's own Python makes of fixed values, or None if it refuses them."""

    def drawn(seed: int, end: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.random.RandomState(seed).randint(end, size=shape).astype(dtype)

    size = max((math.prod(a.shape[1:]) for a in shapes.rows.values()), default=1)
    count = min(max(_MADE_UP_VALUES // max(size, 1), 2), 64)
    sums, rows = {}, {}
    for seed, (name, leaf) in enumerate(shapes.sums.items()):
        sums[name] = _wide(drawn(seed, 100, leaf.shape, leaf.dtype))
    for seed, (name, leaf) in enumerate(shapes.rows.items()):  # Any label may be 0 or 1.
        rows[name] = drawn(seed, 2, (count, *leaf.shape[1:]), leaf.dtype)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        return Tally(shapes.score, sums=sums, rows=rows).result()
    return None


def _wide(values: np.ndarray) -> np.ndarray:
    is_whole = not jnp.issubdtype(values.dtype, jnp.inexact)
    return values.astype(np.int64 if is_whole else np.result_type(values, np.float64))
