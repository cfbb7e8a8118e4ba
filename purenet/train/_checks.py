"""Mistakes that would run without an error and give a wrong result.

`Forward` finds those that show in the traced model and measures. The rest read the targets.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from purenet.core import (
    MOVING,
    Arrays,
    Batches,
    Examples,
    Program,
    check_no_draws,
    equations,
    flow,
    is_float,
    shapes_at,
    slices,
)
from purenet.core.jaxprs import (
    Equation,
    MovesImages,
    TakesLogits,
    analysed,
    bodies,
    depends,
    notes_in,
    notes_on,
)
from purenet.data import label_checks
from purenet.losses import OfBatch, Tally
from purenet.text import printable
from purenet.train._measures import (
    Measure,
    Measured,
    Measures,
    is_stock,
    measured,
    no_label_counts,
    parts_of,
    weight_names,
)

_MOST_BATCHES = 1000
"""How many batches of a function, which has no end, are searched for a label that counts."""

# How a softmax or a sigmoid comes about, and how a softmax is then taken of its result.
_STAGES = {
    ("reduce_sum", "odds"): "total",
    ("add", "odds", "literal"): "total",
    ("add", "literal", "odds"): "total",
    ("div", "odds", "total"): "probability",
    ("div", "literal", "total"): "probability",
    ("exp", "logarithm"): "probability",
    ("neg", "probability"): "probability",
    ("add", "probability", "literal"): "probability",
    ("add", "probability", "probability"): "probabilities",
    ("add", "probabilities", "probability"): "probabilities",
    ("reduce_sum", "probability"): "probabilities",
    ("div", "probabilities", "literal"): "probability",
    ("reduce_max", "probability"): "peak",
    ("sub", "probability", "peak"): "shifted",
}


@dataclasses.dataclass(frozen=True)
class Forward:
    """`function(params, inputs) -> outputs`, traced for one batch."""

    function: Callable[[Any, Any], Any]
    params: Any
    batch: tuple[Any, Any]
    count: int

    @functools.cached_property
    def _traced(self) -> tuple[Any, Any]:
        return analysed(self.function, self.params, self.batch[0])

    @property
    def program(self) -> Any:
        return self._traced[0]

    @property
    def outputs(self) -> Any:
        """The shapes of the outputs."""
        return self._traced[1]

    def check_measures(self, measures: Measures) -> Measured:
        """Refuses a measure that does not suit the outputs. Returns the shapes of their values."""
        first, shapes = self._measured(measures)
        marks = flow(self.program, [], _stage)
        marks = [mark if mark == "probability" else None for mark in marks]
        for given_name, measure in measures:
            name = printable(given_name)
            self._check_batch_size(name, measure)
            if any(marks):
                program, _ = analysed(measure, self.outputs, self.batch[1])
                unmarked = [None] * len(jax.tree.leaves(self.batch[1]))
                flow(program, marks + unmarked, functools.partial(_refuse_as_logits, name))
        if own := [printable(name) for name, measure in measures if not is_stock(measure)]:
            check_no_draws(" or ".join(own), lambda: self._measured(measures)[0], first)
        return shapes

    def check_training(self) -> None:
        """Refuses draws that no key decides, float16 gradients, and masks that stay behind."""
        arguments = self.function, self.params, self.batch[0]
        check_no_draws("the model or augment", lambda: analysed(*arguments)[0], self.program)
        if any(map(_underflows, (v.aval for e in equations(self.program) for v in e.outvars))):
            flow(analysed(self._gradient, self.params, self.batch[0], 1.0)[0], [True], _refuse_half)
        for note in notes_in(self.program):
            if isinstance(note, MovesImages):
                for target in jax.tree.leaves(self.batch[1]):
                    _refuse_masks(target.shape, note.height, note.width)

    def _gradient(self, params: Any, inputs: Any, cotangent: Any) -> Any:
        def total(params: Any) -> jax.Array:
            floats = filter(is_float, jax.tree.leaves(self.function(params, inputs)))
            return sum((jnp.sum(a, dtype=jnp.float32) for a in floats), jnp.float32(0))

        return jax.vjp(total, params)[1](jnp.float32(cotangent))

    def _check_batch_size(self, name: str, measure: Measure) -> None:
        """At a batch size that no other axis has, the batch cannot pass for one of them."""
        if self._larger is None:
            return
        count, operands = self._larger
        try:
            program, values = analysed(measure, *operands)
        except Exception as error:
            try:
                analysed(measure, *jax.tree.map(lambda a: self._stretched(count, a), operands))
            except Exception:
                return  # It is written for one batch size, and says so at any other.
            raise ValueError(
                f"{name} fails at a batch of {count}, so at {self.count} it takes another axis of "
                f"that size for the batch: {error}"
            ) from error
        if isinstance(values, Tally):
            if any(count in leaf.shape for leaf in jax.tree.leaves(values.sums)):
                raise ValueError(
                    f"{name} has a value for each example among its Tally's sums; sum it over the "
                    "batch, or move it to rows"
                )
            values = values.rows
        for part in values.values() if isinstance(values, Mapping) else [values]:
            shape = getattr(part, "shape", ())
            if not isinstance(part, OfBatch) and (shape[:1] != (count,) or count in shape[1:]):
                raise ValueError(
                    f"{name} must return a value for each example, but for a batch of {count} it "
                    f"gives shape {shape}; give outputs and targets one shape, and reduce a table "
                    "of pairs to a value for each example"
                )
        flow(
            program,
            _marks(operands, "outputs", "targets"),
            functools.partial(_refuse_crossing, name, count),
        )

    def _stretched(self, count: int, leaf: Any) -> jax.ShapeDtypeStruct:
        """The leaf's shape, with `count` for every axis that was as long as the batch."""
        shape = [count if size == self.count else size for size in leaf.shape]
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def _measured(self, measures: Measures) -> tuple[Any, Measured]:
        """The measures' program, and its results' shapes. It raises what the step would."""
        checked = functools.partial(measured, measures, count=self.count)
        return analysed(checked, self.outputs, self.batch[1])

    @functools.cached_property
    def _larger(self) -> tuple[int, tuple[Any, Any]] | None:
        """Another batch size, with outputs and targets for it. None if the model takes no other."""
        sizes = {
            size for leaf in jax.tree.leaves((self.outputs, self.batch)) for size in leaf.shape[1:]
        }
        count = next(n for n in itertools.count(2 * self.count, self.count) if n not in sizes)
        inputs, targets = shapes_at(self.batch, count)
        shape = getattr(self.outputs, "shape", ())
        if shape[:1] == (self.count,) and self.count not in shape[1:]:  # That spares a trace.
            return count, (shapes_at(self.outputs, count), targets)
        with contextlib.suppress(Exception):
            outputs = analysed(self.function, self.params, inputs)[1]
            if all(
                leaf.shape[:1] == (count,) or count not in leaf.shape
                for leaf in jax.tree.leaves(outputs)
            ):
                return count, (outputs, targets)
        return None


def _marks(operands: tuple[Any, Any], *marks: Any) -> list[Any]:
    """For `flow`: the first mark for each leaf of the outputs, and the second for the targets'."""
    return [mark for tree, mark in zip(operands, marks, strict=True) for _ in jax.tree.leaves(tree)]


def _stage(equation: Equation, marks: list[Any]) -> str | None:
    """The rule for `flow` that follows values on their way to being probabilities."""
    name = equation.primitive.name
    if name in MOVING:
        found = set(filter(None, marks))
        return found.pop() if len(found) == 1 else None
    if name == "logistic" or (name == "concatenate" and set(marks) == {"probability"}):
        return "probability"
    factors = [
        v.val for v in equation.invars if isinstance(v, core.Literal) and not jnp.ndim(v.val)
    ]
    # Dropout and means scale a little. A larger factor makes bounded logits on purpose.
    if name == "mul" and {"probability", "probabilities"} & set(marks) and 0 < sum(factors) <= 2:
        return "probability"
    if equation.params.get("name") == "log_softmax":
        return "logarithm"
    operands = zip(equation.invars, marks, strict=True)
    stages = ("literal" if isinstance(v, core.Literal) else mark for v, mark in operands)
    return _STAGES.get((name, *stages), "odds" if name == "exp" else None)  # type: ignore[arg-type]


def _refuse_as_logits(name: str, equation: Equation, marks: list[Any]) -> str | None:
    takes_logits = equation.params.get("name") == "softplus" or TakesLogits() in notes_on(equation)
    if (takes_logits and "probability" in marks) or (
        equation.primitive.name == "exp" and marks == ["shifted"]
    ):
        raise ValueError(
            f"{name} takes logits, but the model ends in a softmax or a sigmoid; leave that off, "
            "and apply it to the predictions where you need probabilities"
        )
    return _stage(equation, marks)


def _refuse_crossing(name: str, count: int, equation: Equation, marks: list[Any]) -> str | None:
    sides = set(filter(None, marks))
    shapes = {getattr(variable.aval, "shape", None) for variable in equation.invars}
    is_pairwise = sides in ({"outputs", "targets"}, {"both", "targets"})
    is_pairwise &= shapes == {(count, 1), (1, count)}
    if is_pairwise and equation.primitive.name != "dot_general":
        raise ValueError(
            f"{name} must return a value for each example, but it broadcasts shapes (batch, 1) and "
            "(batch,), which pairs each output with every target; give both one shape"
        )
    if bodies(equation):
        return None  # Its body decides.
    return "both" if len(sides) > 1 else next(iter(sides), None)


def _underflows(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    is_real = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    return is_real and jnp.finfo(dtype).minexp > jnp.finfo(jnp.float32).minexp


def _refuse_half(equation: Equation, marks: list[Any]) -> bool:
    for variable, mark in zip(equation.invars, marks, strict=True):
        if mark and _underflows(variable.aval):
            raise TypeError(
                f"the gradient passes through {getattr(variable.aval, 'dtype', '')}, where small "
                "values become 0; train in bfloat16 or float32, as with pn.Cast('bfloat16') for "
                "the first layer"
            )
    return depends(equation, marks)


def _refuse_masks(shape: tuple[int, ...], height: int, width: int) -> None:
    def is_a_map(rows: int, columns: int) -> bool:
        """A few places might as well be a table of labels."""
        is_large = 2 * rows >= height
        cropped = is_large and 0 <= height - rows == width - columns
        scaled = rows * width == columns * height and not max(rows, height) % min(rows, height)
        return rows * columns > 1 and (cropped or (scaled and (is_large or rows >= 4)))

    is_flat = height * width >= 64 and height * width in shape[1:]
    if is_flat or any(itertools.starmap(is_a_map, itertools.pairwise(shape[1:]))):
        raise ValueError(
            f"augment moves the {height}x{width} pictures, but their targets of shape {shape[1:]} "
            'would stay behind; move them too with Compose([...], targets="mask")'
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


def checked_training_targets(
    examples: Examples, measures: Measures, forward: Forward, augment: Any, steps: int | None
) -> tuple[Examples, Measured, set[str]]:
    """The examples to train on, the shapes of the measures, and the parts that labels weigh.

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
    of_labels = check_some_label_counts(examples, measures, shapes, outputs, rows, steps)
    return examples, shapes, of_labels


def check_some_label_counts(
    examples: Examples,
    measures: Measures,
    shapes: Measured,
    outputs: Any,
    rows: int,
    steps: int | None = None,
) -> set[str]:
    """Refuses a mean in which nothing has a weight. It reads on until each mean has had one.

    Returns the parts whose weights follow from the labels alone.
    """
    targets, of_labels = examples.shapes(rows)[1], set[str]()
    for name, measure in measures:
        if not weight_names({name: shapes.means.get(name, {})}):
            continue
        weighs = jax.jit(functools.partial(_weighs, ((name, measure),), rows))  # Traced once.
        try:
            program, parts = jax.make_jaxpr(weighs, return_shape=True)(outputs, targets)
        except Exception:
            continue  # It takes only augmented targets.
        # Weights that depend on the outputs or on a key may come later, as a random mask's do.
        varying = flow(program, _marks((outputs, targets), True, None), _varies)
        waiting = [part for part, varies in zip(sorted(parts), varying, strict=True) if not varies]
        of_labels.update(waiting)
        of_targets = Program(functools.partial(_at_zeros, weighs, outputs))
        batches = _target_batches(examples, rows, steps)
        while waiting and (batch := next(batches, None)) is not None:
            found = jax.device_get(of_targets(batch[1]))
            waiting = [part for part in waiting if not found[part]]
        is_read_whole = not isinstance(examples, Batches) or (steps or np.inf) <= _MOST_BATCHES
        if waiting and (is_read_whole or len(waiting) == len(parts)):
            raise no_label_counts(examples.what, name, waiting[0])
    return of_labels


def _varies(equation: Equation, marks: list[Any]) -> bool:
    return equation.primitive.name == "random_bits" or depends(equation, marks)


def _weighs(measures: Measures, rows: int, outputs: Any, targets: Any) -> dict[str, jax.Array]:
    """For each part with weights, whether it has one in this batch."""
    parts = parts_of(measured(measures, outputs, targets, rows).means).items()
    return {name: part.weights.any() for name, part in parts if part.weights is not None}


def _at_zeros(weighs: Any, outputs: Any, targets: Any) -> Any:
    return weighs(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), outputs), targets)


def _target_batches(examples: Examples, rows: int, steps: int | None) -> Iterator[Any]:
    """Each batch has `rows` examples, so the last overlaps the one before."""
    count = examples.count
    if isinstance(examples, Arrays):
        examples = Arrays(examples.what, (None, examples.tree[1]), count)
    if isinstance(examples, Batches):
        count *= min(steps or _MOST_BATCHES, _MOST_BATCHES)
    for batch in slices(count, rows):
        yield examples.read(np.arange(batch.stop - rows, batch.stop))
