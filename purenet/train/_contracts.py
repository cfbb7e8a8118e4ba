"""Mistakes that run without an error and give a wrong result, found in the traced programs."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from purenet.core import MOVING, analysing, check_no_draws, equations, flow, shapes_at
from purenet.core.jaxprs import MovesImages, TakesLogits, notes_in, notes_on
from purenet.losses import Tally
from purenet.text import printable
from purenet.train._measures import Measure, Measured, Measures, measured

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
        return _trace(self.function, self.params, self.batch[0])

    @property
    def program(self) -> Any:
        return self._traced[0]

    @property
    def outputs(self) -> Any:
        """Their shapes."""
        return self._traced[1]

    def check_measures(self, measures: Measures) -> Measured:
        """Returns the shapes of what they give."""
        marks = flow(self.program, [], _stage)
        marks = [mark if mark == "probability" else None for mark in marks]
        for given_name, measure in measures:
            name = printable(given_name)
            self._check_batch_size(name, measure)
            if any(marks):
                program, _ = _trace(measure, self.outputs, self.batch[1])
                unmarked = [None] * len(jax.tree.leaves(self.batch[1]))
                flow(program, marks + unmarked, functools.partial(_refuse_as_logits, name))
        program, shapes = self._measured(measures)
        if own := [printable(name) for name, measure in measures if not _is_stock(measure)]:
            check_no_draws(" or ".join(own), lambda: self._measured(measures)[0], program)
        return shapes

    def check_training(self) -> None:
        arguments = self.function, self.params, self.batch[0]
        check_no_draws("the model or augment", lambda: _trace(*arguments)[0], self.program)
        if any(map(_underflows, (v.aval for e in equations(self.program) for v in e.outvars))):
            flow(_trace(self._gradient, self.params, self.batch[0], 1.0)[0], [True], _refuse_half)
        for note in notes_in(self.program):
            if isinstance(note, MovesImages):
                for target in jax.tree.leaves(self.batch[1]):
                    _refuse_masks(target.shape, note.height, note.width)

    def _gradient(self, params: Any, inputs: Any, cotangent: Any) -> Any:
        return jax.vjp(lambda params: total(self.function(params, inputs)), params)[1](
            jnp.float32(cotangent)
        )

    def _check_batch_size(self, name: str, measure: Measure) -> None:
        """At a batch size that no other axis has, the batch cannot pass for one of them."""
        if self._larger is None:
            return
        count, operands = self._larger
        try:
            program, values = _trace(measure, *operands)
        except Exception as error:
            self._measured(((name, measure),))
            try:
                _trace(measure, *jax.tree.map(functools.partial(self._stretched, count), operands))
            except Exception:
                return  # It is written for one batch size, and says so at any other.
            raise ValueError(
                f"{name} fails at a batch of {count}, so at {self.count} it takes another axis of "
                f"that size for the batch: {error}"
            ) from error
        sides = [
            side
            for n, side in enumerate(("outputs", "targets"))
            for _ in jax.tree.leaves(operands[n])
        ]
        if isinstance(values, Tally):
            self._measured(((name, measure),))
            if any(count in leaf.shape for leaf in jax.tree.leaves(values.sums)):
                raise ValueError(
                    f"{name} has a value for each example among its Tally's sums; sum it over the "
                    "batch, or move it to rows"
                )
            values = values.rows
        for part in values.values() if isinstance(values, Mapping) else [values]:
            shape = getattr(part, "shape", ())
            if shape[:1] != (count,) or count in shape[1:]:
                self._measured(((name, measure),))
                raise ValueError(
                    f"{name} must return a value for each example, but for a batch of {count} it "
                    f"gives shape {shape}; give outputs and targets one shape, and reduce a table "
                    "of pairs to a value for each example"
                )
        flow(program, sides, functools.partial(_refuse_crossing, name, count))

    def _stretched(self, count: int, leaf: Any) -> jax.ShapeDtypeStruct:
        """With every axis that was as long as the batch still so."""
        shape = [count if size == self.count else size for size in leaf.shape]
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def _measured(self, measures: Measures) -> tuple[Any, Measured]:
        """Their program, and the shapes of what it gives. It raises what the step would."""
        checked = functools.partial(measured, measures, count=self.count)
        return _trace(checked, self.outputs, self.batch[1])

    @functools.cached_property
    def _larger(self) -> tuple[int, tuple[Any, Any]] | None:
        """Another batch size, with outputs and targets for it. None if the model takes no other."""
        sizes = _inner_sizes((self.outputs, self.batch))
        count = next(n for n in itertools.count(2 * self.count, self.count) if n not in sizes)
        inputs, targets = shapes_at(self.batch, count)
        shape = getattr(self.outputs, "shape", ())
        if shape[:1] == (self.count,) and self.count not in shape[1:]:  # That spares a trace.
            return count, (shapes_at(self.outputs, count), targets)
        with contextlib.suppress(Exception):
            outputs = _trace(self.function, self.params, inputs)[1]
            if all(
                leaf.shape[:1] == (count,) or count not in leaf.shape
                for leaf in jax.tree.leaves(outputs)
            ):
                return count, (outputs, targets)
        return None


def total(tree: Any) -> jax.Array:
    """The sum of all its floats."""
    floats = (a for a in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(a), jnp.floating))
    return sum((jnp.sum(a, dtype=jnp.float32) for a in floats), jnp.float32(0))


def _trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    # A new wrapper, or JAX would answer with an earlier trace. Shapes are the same for all kernels.
    with analysing():
        return jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)


def _is_stock(measure: Measure) -> bool:
    return str(getattr(measure, "__module__", "")).startswith("purenet.")


def _inner_sizes(tree: Any) -> set[int]:
    return {size for leaf in jax.tree.leaves(tree) for size in leaf.shape[1:]}


def _stage(equation: Any, marks: list[Any]) -> str | None:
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


def _refuse_as_logits(name: str, equation: Any, marks: list[Any]) -> str | None:
    takes_logits = equation.params.get("name") == "softplus" or TakesLogits() in notes_on(equation)
    if (takes_logits and "probability" in marks) or (
        equation.primitive.name == "exp" and marks == ["shifted"]
    ):
        raise ValueError(
            f"{name} takes logits, but the model ends in a softmax or a sigmoid; leave that off, "
            "and apply it to the predictions where you need probabilities"
        )
    return _stage(equation, marks)


def _refuse_crossing(name: str, count: int, equation: Any, marks: list[Any]) -> str | None:
    sides = set(filter(None, marks))
    shapes = {getattr(variable.aval, "shape", None) for variable in equation.invars}
    is_pairwise = sides in ({"outputs", "targets"}, {"both", "targets"})
    is_pairwise &= shapes == {(count, 1), (1, count)}
    if is_pairwise and equation.primitive.name != "dot_general":
        raise ValueError(
            f"{name} must return a value for each example, but it broadcasts shapes (batch, 1) and "
            "(batch,), which pairs each output with every target; give both one shape"
        )
    if next(core.jaxprs_in_params(equation.params), None) is not None:
        return None  # Its body decides.
    return "both" if len(sides) > 1 else next(iter(sides), None)


def _underflows(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    is_float = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    return is_float and jnp.finfo(dtype).minexp > jnp.finfo(jnp.float32).minexp


def _refuse_half(equation: Any, marks: list[Any]) -> bool:
    for variable, mark in zip(equation.invars, marks, strict=True):
        if mark and _underflows(variable.aval):
            raise TypeError(
                f"the gradient passes through {variable.aval.dtype}, where small values become 0; "
                "train in bfloat16 or float32, as with pn.Cast('bfloat16') for the first layer"
            )
    return any(marks) and next(core.jaxprs_in_params(equation.params), None) is None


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
