"""Checks of the targets: each measure accepts them, and each mean has a label that counts."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from purenet.core import Arrays, Batches, Examples, Program, flow, shapes_at, slices
from purenet.data.extend import label_checks
from purenet.text import printable
from purenet.train._contracts import Forward
from purenet.train._measures import (
    Measured,
    Measures,
    measured,
    no_label_counts,
    parts_of,
    weight_names,
)

_MOST_BATCHES = 1000  # Of a function, which has no end.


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


def checked_training_targets(
    examples: Examples, measures: Measures, forward: Forward, augment: Any, steps: int | None
) -> tuple[Examples, Measured]:
    """The examples to train on, and the shapes of what the measures give.

    The checks read the targets as they are given, though masks are cropped and filled.
    """
    rows, outputs = forward.count, forward.outputs
    if getattr(augment, "targets", None) == "mask":
        masks, fill = forward.batch[1], augment.mask_fill
        if fill:
            filled = jax.tree.map(lambda a: np.broadcast_to(a.dtype.type(fill), a.shape), masks)
            checked_targets(Arrays("mask_fill", (None, filled), rows), measures, outputs, rows)
        was, now = (jax.tree.leaves(t)[0].shape[1:3] for t in (examples.shapes(1)[1], masks))
        outputs = jax.tree.map(
            lambda a: a.update(shape=(rows, *was, *a.shape[3:])) if a.shape[1:3] == now else a,
            outputs,
        )
    more = label_checks(augment, outputs, examples.shapes(rows)[1])
    examples = checked_targets(examples, measures, outputs, rows, more)
    shapes = forward.check_measures(measures)
    check_some_label_counts(examples, measures, shapes, outputs, rows, steps)
    return examples, shapes


def check_some_label_counts(
    examples: Examples,
    measures: Measures,
    shapes: Measured,
    outputs: Any,
    rows: int,
    steps: int | None = None,
) -> None:
    """Refuses a mean in which nothing has a weight. It reads on until each mean has had one."""
    targets = examples.shapes(rows)[1]
    for name, measure in measures:
        if not weight_names({name: shapes.means.get(name, {})}):
            continue
        weighs = jax.jit(functools.partial(_weighs, ((name, measure),), rows))  # Traced once.
        try:
            program, parts = jax.make_jaxpr(weighs, return_shape=True)(outputs, targets)
        except Exception:
            continue  # It takes only augmented targets.
        # Weights that depend on the outputs may come later, as those of confident guesses do.
        marks = [True for _ in jax.tree.leaves(outputs)] + [None for _ in jax.tree.leaves(targets)]
        depends = dict(zip(sorted(parts), flow(program, marks, _depends), strict=True))
        waiting = [part for part in parts if not depends[part]]
        of_targets = Program(functools.partial(_at_zeros, weighs, outputs))
        batches = _target_batches(examples, rows, steps)
        while waiting and (batch := next(batches, None)) is not None:
            found = jax.device_get(of_targets(batch[1]))
            waiting = [part for part in waiting if not found[part]]
        is_read_whole = not isinstance(examples, Batches) or (steps or np.inf) <= _MOST_BATCHES
        if waiting and (is_read_whole or len(waiting) == len(parts)):
            raise no_label_counts(examples.what, name, waiting[0])


def _weighs(measures: Measures, rows: int, outputs: Any, targets: Any) -> dict[str, jax.Array]:
    """For each part with weights, whether it has one in this batch."""
    parts = parts_of(measured(measures, outputs, targets, rows).means).items()
    return {name: part.weights.any() for name, part in parts if part.weights is not None}


def _at_zeros(weighs: Any, outputs: Any, targets: Any) -> Any:
    return weighs(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), outputs), targets)


def _depends(equation: Any, marks: list[Any]) -> bool:
    return any(marks) and next(core.jaxprs_in_params(equation.params), None) is None


def _target_batches(examples: Examples, rows: int, steps: int | None) -> Iterator[Any]:
    """Each has `rows` examples, so the last overlaps the one before."""
    count = examples.count
    if isinstance(examples, Arrays):
        examples = Arrays(examples.what, (None, examples.tree[1]), count)
    if isinstance(examples, Batches):
        count *= min(steps or _MOST_BATCHES, _MOST_BATCHES)
    for batch in slices(count, rows):
        yield examples.read(np.arange(batch.stop - rows, batch.stop))
