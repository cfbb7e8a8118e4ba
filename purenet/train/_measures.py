"""The contract of losses and metrics: one value for each example, and an optional `check`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import Arrays, Examples, shapes_at, wide_type
from purenet.text import printable

Measure = Callable[[Any, Any], Any]
"""A loss or a metric: `f(outputs, targets)`, an array with the batch first."""

Measures = tuple[tuple[str, Measure], ...]
"""Each with its name."""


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


def per_example(name: str, measure: Measure, outputs: Any, targets: Any, count: int) -> jax.Array:
    """The measure as shape (count,) in float32 or wider, with further axes averaged."""
    values = measure(outputs, targets)
    shape = getattr(values, "shape", None)
    if shape is None or shape[:1] != (count,):
        got = type(values).__name__ if shape is None else f"shape {shape}" if shape else "a scalar"
        raise ValueError(
            f"{printable(name)} must return a value for each example, of shape ({count}, ...), "
            f"got {got}; leave the mean over the batch out"
        )
    values = jnp.asarray(values)
    return values.astype(wide_type(values)).mean(tuple(range(1, values.ndim)))


def checked_targets(examples: Examples, measures: Measures, outputs: Any, rows: int) -> Examples:
    """Calls each measure's `check`. `outputs` has the model's shapes for a batch of `rows`.

    A source is checked on its first batch now, and comes back set to check whatever is read.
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

    if isinstance(examples, Arrays):
        check_all(examples.tree[1], examples.count)
        return examples
    examples = dataclasses.replace(examples, check=check_all)
    examples.read(slice(rows))
    return examples
