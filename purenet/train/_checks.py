"""Mistakes that would run without an error and give a wrong result.

`Forward` finds those that show in the traced model and measures. `checked_targets` reads the data.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from purenet.core import (
    Arrays,
    Batches,
    Examples,
    Program,
    check_no_draws,
    count_examples,
    is_float,
    jaxprs,
    shapes_at,
    slices,
)
from purenet.core.jaxprs import Equation, analysed, depends, flow
from purenet.data import label_checks
from purenet.losses import OfBatch, Tally
from purenet.text import printable
from purenet.train._measures import Measure, Measured, Measures, is_stock, measured, no_label_counts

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


class Forward:
    """`function(params, inputs) -> outputs`, traced for one batch. `outputs` has their shapes."""

    def __init__(
        self, function: Callable[[Any, Any], Any], params: Any, inputs: Any, targets: Any
    ) -> None:
        self._function, self._params = function, params
        self._inputs, self.targets = inputs, targets
        self.count = count_examples("batch", (inputs, targets))
        self.program, self.outputs = analysed(function, params, inputs)

    def check_training(self) -> None:
        """Refuses draws that no key decides, float16 gradients, and masks that stay behind."""
        arguments = self._function, self._params, self._inputs
        check_no_draws("the model or augment", lambda: analysed(*arguments)[0], self.program)
        if any(_underflows(v) for own in jaxprs.equations(self.program) for v in own.outvars):
            gradient = functools.partial(_gradient, self._function)
            flow(analysed(gradient, self._params, self._inputs, 1.0)[0], [True], _refuse_half)
        for note in jaxprs.notes_in(self.program):
            if isinstance(note, jaxprs.MovesImages):
                for target in jax.tree.leaves(self.targets):
                    _refuse_masks(target.shape, note.height, note.width)

    def check_measures(self, measures: Measures) -> Measured:
        """Refuses a measure that does not suit the outputs. Returns the shapes of their values."""
        operands = self.outputs, self.targets
        together = functools.partial(measured, measures, count=self.count)
        first, shapes = analysed(together, *operands)
        larger = self._at_another_size()
        marks = [m if m == "probability" else None for m in flow(self.program, [], _stage)]
        for name, measure in measures:
            if larger:
                _check_per_example(printable(name), measure, self.count, *larger)
            if any(marks):
                rule = functools.partial(_refuse_as_logits, printable(name))
                flow(analysed(measure, *operands)[0], marks + _marks(self.targets, None), rule)
        if own := [printable(name) for name, measure in measures if not is_stock(measure)]:
            check_no_draws(" or ".join(own), lambda: analysed(together, *operands)[0], first)
        return shapes

    def _at_another_size(self) -> tuple[int, Any, Any] | None:
        """Gives a batch size that no other axis has, with the outputs and the targets for it."""
        leaves = jax.tree.leaves((self.outputs, self._inputs, self.targets))
        sizes = {size for leaf in leaves for size in leaf.shape[1:]}
        count = next(n for n in itertools.count(2 * self.count, self.count) if n not in sizes)
        inputs, targets = shapes_at((self._inputs, self.targets), count)
        shape = getattr(self.outputs, "shape", ())
        if shape[:1] == (self.count,) and self.count not in shape[1:]:  # That spares a trace.
            return count, shapes_at(self.outputs, count), targets
        with contextlib.suppress(Exception):  # The model may take only one size.
            outputs = analysed(self._function, self._params, inputs)[1]
            shapes = [leaf.shape for leaf in jax.tree.leaves(outputs)]
            if all(shape[:1] == (count,) or count not in shape for shape in shapes):
                return count, outputs, targets
        return None


def _marks(tree: Any, mark: Any) -> list[Any]:
    return [mark for _ in jax.tree.leaves(tree)]


def _check_per_example(
    name: str, measure: Measure, batch_size: int, count: int, outputs: Any, targets: Any
) -> None:
    """Traces the measure at a batch of `count`, where no other axis can pass for the batch."""

    def stretched(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = [count if size == batch_size else size for size in leaf.shape]
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    try:
        program, values = analysed(measure, outputs, targets)
    except Exception as error:
        try:
            analysed(measure, *jax.tree.map(stretched, (outputs, targets)))
        except Exception:
            return  # It is written for one batch size, and says so at any other.
        raise ValueError(
            f"{name} fails at a batch of {count}, so at {batch_size} it takes another axis of "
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
    marks = _marks(outputs, "outputs") + _marks(targets, "targets")
    flow(program, marks, functools.partial(_refuse_crossing, name, count))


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
    if jaxprs.bodies(equation):
        return None  # Its body decides.
    return "both" if len(sides) > 1 else next(iter(sides), None)


def _stage(equation: Equation, marks: list[Any]) -> str | None:
    """The rule for `flow` that follows values on their way to being probabilities."""
    name = equation.primitive.name
    if name in jaxprs.MOVING:
        found = set(filter(None, marks))
        return found.pop() if len(found) == 1 else None
    if name == "logistic" or (name == "concatenate" and set(marks) == {"probability"}):
        return "probability"
    factors = [v.val for v in equation.invars if isinstance(v, Literal) and not jnp.ndim(v.val)]
    # Dropout and means scale a little. A larger factor makes bounded logits on purpose.
    if name == "mul" and {"probability", "probabilities"} & set(marks) and 0 < sum(factors) <= 2:
        return "probability"
    if equation.params.get("name") == "log_softmax":
        return "logarithm"
    operands = zip(equation.invars, marks, strict=True)
    stages = ("literal" if isinstance(v, Literal) else mark for v, mark in operands)
    return _STAGES.get((name, *stages), "odds" if name == "exp" else None)  # type: ignore[arg-type]


def _refuse_as_logits(name: str, equation: Equation, marks: list[Any]) -> str | None:
    is_noted = jaxprs.TakesLogits() in jaxprs.notes_on(equation)
    takes_logits = is_noted or equation.params.get("name") == "softplus"
    is_softmax = equation.primitive.name == "exp" and marks == ["shifted"]
    if is_softmax or (takes_logits and "probability" in marks):
        raise ValueError(
            f"{name} takes logits, but the model ends in a softmax or a sigmoid; leave that off, "
            "and apply it to the predictions where you need probabilities"
        )
    return _stage(equation, marks)


def _underflows(variable: Any) -> bool:
    aval = variable.aval
    return is_float(aval) and jnp.finfo(aval.dtype).minexp > jnp.finfo(jnp.float32).minexp


def _gradient(function: Callable[..., Any], params: Any, inputs: Any, cotangent: Any) -> Any:
    def total(params: Any) -> jax.Array:
        floats = filter(is_float, jax.tree.leaves(function(params, inputs)))
        return sum((jnp.sum(a, dtype=jnp.float32) for a in floats), jnp.float32(0))

    return jax.vjp(total, params)[1](jnp.float32(cotangent))


def _refuse_half(equation: Equation, marks: list[Any]) -> bool:
    if narrow := [v for v in itertools.compress(equation.invars, marks) if _underflows(v)]:
        raise TypeError(
            f"the gradient passes through {getattr(narrow[0].aval, 'dtype', '')}, where small "
            "values become 0; train in bfloat16 or float32, as with pn.Cast('bfloat16') for the "
            "first layer"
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
    examples: Examples, measures: Measures, forward: Forward, augment: Any, steps: int | None
) -> tuple[Examples, Measured, set[str]]:
    """Refuses targets and measures that do not suit each other or the model.

    A source is checked on its first batch, and comes back set to check whatever is read. Also
    returns the shapes of the measures, and the parts whose weights follow from the labels alone.
    """
    rows, outputs = forward.count, forward.outputs
    given = examples.shapes(rows)[1]
    if getattr(augment, "targets", None) == "mask":
        masks, fill = forward.targets, augment.mask_fill
        if fill:
            filled = jax.tree.map(lambda a: np.broadcast_to(a.dtype.type(fill), a.shape), masks)
            _check_suits("mask_fill", measures, outputs, filled)
        # The checks read the masks as they are given, before any crop.
        was, now = (jax.tree.leaves(tree)[0].shape[1:3] for tree in (given, masks))
        outputs = jax.tree.map(
            lambda a: a.update(shape=(rows, *was, *a.shape[3:])) if a.shape[1:3] == now else a,
            outputs,
        )
    what = examples.what
    checks_of_mixes = label_checks(augment, outputs, given)

    def check(targets: Any, count: int) -> None:
        own = jax.tree.map(lambda a: shapes_at(a, count) if a.shape[:1] == (rows,) else a, outputs)
        _check_suits(what, measures, own, targets)
        for check_mixable in checks_of_mixes:
            check_mixable(targets)

    if isinstance(examples, Arrays):
        check(examples.tree[1], examples.count)
    else:
        examples = dataclasses.replace(examples, check=check)
        examples.read(slice(rows))
    shapes = forward.check_measures(measures)
    of_labels: set[str] = set()
    for name, measure in measures:
        if any(p.measure == name and p.weights is not None for p in shapes.parts.values()):
            of_labels |= _check_some_label_counts(examples, name, measure, outputs, rows, steps)
    return examples, shapes, of_labels


def _check_suits(what: str, measures: Measures, outputs: Any, targets: Any) -> None:
    for name, measure in measures:
        if (check := getattr(measure, "check", None)) is not None:
            try:
                check(outputs, targets)
            except ValueError as error:
                error.args = (f"{what} does not suit {printable(name)}: {error}",)
                raise


def _check_some_label_counts(
    examples: Examples, name: str, measure: Measure, outputs: Any, rows: int, steps: int | None
) -> set[str]:
    """Reads on until each part that the labels alone weigh has had a weight, and returns those."""

    @jax.jit  # So it is traced once.
    def weighs(outputs: Any, targets: Any) -> dict[str, jax.Array]:
        parts = measured(((name, measure),), outputs, targets, rows).parts.items()
        return {own: part.weights.any() for own, part in parts if part.weights is not None}

    def at_zeros(targets: Any) -> dict[str, jax.Array]:
        return weighs(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), outputs), targets)

    def varies(equation: Equation, marks: list[Any]) -> bool:
        return equation.primitive.name == "random_bits" or depends(equation, marks)

    targets = examples.shapes(rows)[1]
    try:
        program, parts = jax.make_jaxpr(weighs, return_shape=True)(outputs, targets)
    except Exception:
        return set()  # It takes only augmented targets.
    # Weights that depend on the outputs or on a key may come later, as a random mask's do.
    varying = flow(program, _marks(outputs, True) + _marks(targets, None), varies)
    of_labels = {part for part, mark in zip(sorted(parts), varying, strict=True) if not mark}
    count = examples.count
    is_read_whole = True
    if isinstance(examples, Arrays):
        examples = Arrays(examples.what, (None, examples.tree[1]), count)
    elif isinstance(examples, Batches):
        count *= min(steps or _MOST_BATCHES, _MOST_BATCHES)
        is_read_whole = steps is not None and steps <= _MOST_BATCHES
    waiting = sorted(of_labels)
    compiled = Program(at_zeros)
    for batch in slices(count, rows):
        if not waiting:
            break
        targets = examples.read(np.arange(batch.stop - rows, batch.stop))[1]  # All of one shape.
        found = jax.device_get(compiled(targets))
        waiting = [part for part in waiting if not found[part]]
    if waiting and (is_read_whole or len(waiting) == len(parts)):
        raise no_label_counts(examples.what, name, waiting[0])
    return of_labels
