"""Targets under augmentation: masks move with their images, and labels are mixed as rows."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Program, for_device, is_float, shapes_at
from purenet.core.jaxprs import ELEMENTWISE, MOVING, Equation, bodies, flow


def each_mask(change: Callable[[Any], Any], targets: Any, shape: tuple[int, ...]) -> Any:
    """`change` gets each mask with one axis of channels. shape: (batch, height, width)."""

    def changed(mask: Any) -> jax.Array:
        if jnp.shape(mask)[:3] != shape:
            raise ValueError(
                f'with targets="mask", each target needs a label for each pixel: shape {shape}, '
                f"or that with channels last, got {jnp.shape(mask)}"
            )
        result = change(jnp.reshape(mask, (*shape, -1)))
        return result.reshape(*result.shape[:3], *mask.shape[3:])

    return jax.tree.map(changed, targets)


def check_fill(option: str, fill: float, what: str, dtype: Any) -> float:
    """Returns `fill` as a number that leaves an array's dtype alone."""
    if jnp.issubdtype(dtype, jnp.floating):
        return fill
    if dtype == jnp.bool_ and fill in (0, 1):
        return bool(fill)
    integers = jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype)
    if not integers or fill % 1 or not integers.min <= fill <= integers.max:
        raise TypeError(
            f"augmentation with {option}={fill:g} cannot keep {what} of {dtype}; "
            f"convert them with x.astype('float32'), or give a {option} that they can hold"
        )
    return int(fill)


@dataclasses.dataclass(frozen=True)
class Labels:
    """How one mix reads targets. Outside training it knows neither the outputs nor the loss."""

    name: str
    num_classes: int | None
    outputs: Any = None  # The shapes of the model's outputs.
    loss: Callable[[Any, Any], Any] | None = None

    def as_rows(self, targets: Any) -> Any:
        """Returns floats. An ignored label becomes zeros, and another that names no class NaN."""
        targets = jax.tree.map(jnp.asarray, targets)
        leaves, structure = jax.tree.flatten(targets)
        if not leaves:
            return targets
        shape, are_numbers = self._shape(targets), self._are_class_numbers(targets)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            with jax.ensure_compile_time_eval():  # The caller's `jit` may close over them.
                self.checker(targets)(targets)

        def rows(leaf: jax.Array, are_numbers: bool) -> jax.Array:
            if not are_numbers:
                return leaf if is_float(leaf) else leaf.astype(jnp.float32)
            numbers = leaf.reshape(shape[:-1])
            is_known = _name_a_class(numbers, shape[-1]) | self._ignored(targets, numbers)
            one_hot = jax.nn.one_hot(numbers.astype(int), shape[-1], dtype=jnp.float32)
            return jnp.where(is_known[..., None], one_hot, jnp.nan)

        return jax.tree.unflatten(structure, map(rows, leaves, are_numbers))

    def checker(self, batch: Any) -> Callable[[Any], None]:
        """Refuses the labels that `as_rows` would make NaN. `batch` has the shapes of targets."""
        shape, are_numbers = self._shape(batch), self._are_class_numbers(batch)
        accepted: set[tuple[int, Any]] = set()

        def is_ignored(targets: Any, place: int, row: int, label: Any) -> bool:
            copies = jax.tree.map(lambda a: np.repeat(a[row : row + 1], shape[0], 0), targets)
            numbers = np.reshape(jax.tree.leaves(copies)[place], shape[:-1])
            ignored = Program(self._ignored)(*for_device("targets", (copies, numbers)))
            return bool(np.asarray(ignored)[numbers == label].any())

        def check(targets: Any) -> None:
            for place in np.flatnonzero(are_numbers).tolist():
                values = np.asarray(jax.tree.leaves(targets)[place])
                bad = ~_name_a_class(values, shape[-1])
                labels, firsts = np.unique(values[bad], return_index=True)
                for label, row in zip(labels, np.nonzero(bad)[0][firsts], strict=True):
                    if not ((place, label) in accepted or is_ignored(targets, place, row, label)):
                        none = "ignore_label= in the loss" if self.loss else "a negative number"
                        raise ValueError(
                            f"{self.name} has {shape[-1]} classes, so labels must be whole numbers "
                            f"from 0 to {shape[-1] - 1}, but example {row} has label {label!s}; "
                            f"number the classes from 0; a label that stands for none needs {none}"
                        )
                    accepted.add((place, label))

        return check

    def _shape(self, targets: Any) -> tuple[int, ...]:
        """Returns the shape of the rows."""
        if self.num_classes:
            return jax.tree.leaves(targets)[0].shape[0], self.num_classes
        return getattr(self.outputs, "shape", ())

    def _are_class_numbers(self, targets: Any) -> list[bool]:
        """Answers for each leaf. Where its shape would suit values too, the loss decides."""
        leaves, shape = jax.tree.leaves(targets), self._shape(targets)
        # Beside integers or rows, floats are weights or values to regress.
        has_labels = any(not is_float(leaf) or leaf.shape == shape for leaf in leaves)
        uses = functools.cache(lambda: _uses(self.loss, self.outputs, targets, shape))

        def decide(place: int, leaf: Any) -> bool:
            fits = shape[1:] and shape[-1] > 1 and leaf.shape in (shape[:-1], (*shape[:-1], 1))
            if is_float(leaf):
                is_stated = self.num_classes and len(leaves) == 1
                return bool(fits and not has_labels and (is_stated or uses()[place] == "class"))
            if fits and (self.num_classes or uses()[place] != "value"):
                return True
            if shape not in (leaf.shape, (*leaf.shape, 1)) and (*shape, 1) != leaf.shape:
                raise ValueError(
                    f"{self.name} cannot tell what {leaf.dtype} targets of shape {leaf.shape} "
                    "stand for; give it num_classes if each is an example's class, or convert them "
                    "to float32"
                )
            return False

        return [decide(place, leaf) for place, leaf in enumerate(leaves)]

    def _ignored(self, targets: Any, numbers: jax.Array) -> jax.Array:
        """Marks the labels that the loss gives no weight or, without a loss, the negative."""
        if self.loss is None:
            return numbers < 0
        try:
            values = self.loss(jax.tree.map(jnp.zeros_like, self.outputs), targets)
        except Exception:
            values = {}  # It takes rows only.
        parts = values.values() if isinstance(values, Mapping) else [values]
        weights = (p.weights for p in parts if hasattr(p, "weights") and p.shape == numbers.shape)
        none = jnp.zeros_like(numbers, bool)
        return functools.reduce(operator.or_, (own == 0 for own in weights), none)


def _name_a_class(numbers: Any, classes: int) -> Any:
    numbers = numbers.astype(np.float32)  # In a narrow dtype, the number of classes would wrap.
    return (numbers >= 0) & (numbers < classes) & (numbers == numbers.round())


class _Target(NamedTuple):
    """Marks what a loss computes from one leaf of the targets, and from no output."""

    place: int
    is_unchanged: bool = True


def _uses(loss: Any, outputs: Any, targets: Any, shape: tuple[int, ...]) -> list[str | None]:
    """Says for each leaf of the targets what the loss takes it for: "class", "value" or None.

    A class is an index, or weighs a row that came of a softmax. A value meets the outputs in any
    other arithmetic, as in a difference or in Poisson's `counts * log(rates)`.
    """
    count = len(jax.tree.leaves(targets))
    uses: list[str | None] = [None] * count
    if loss is None:
        return ["class"] * count
    # In a batch of one, or of as many as there are classes, numbers would pass for a row.
    if shape[0] in (1, *shape[1:]) and hasattr(outputs, "shape"):
        shape = (max(shape) + 1, *shape[1:])
        outputs = shapes_at(outputs, shape[0])
    try:
        batch = shapes_at(targets, shape[0])
        program = jax.make_jaxpr(lambda *operands: loss(*operands))(outputs, batch)
    except Exception:
        return ["class"] * count  # It takes rows only.

    def follow(equation: Equation, marks: list[Any]) -> Any:
        if bodies(equation) or not (any(marks) and equation.outvars):
            return None
        name = equation.primitive.name
        result: Any = equation.outvars[0].aval
        is_arithmetic = name in (*ELEMENTWISE, "dot_general") and name != "select_n"
        operands: Any = zip(marks, equation.invars, strict=True)
        meets_row = any(mark == "softmax" and v.aval.shape == shape for mark, v in operands)
        of_outputs = next((mark for mark in ("softmax", "outputs") if mark in marks), None)
        found = [mark for mark in marks if isinstance(mark, _Target)]
        for place, is_unchanged in found:
            is_index = name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.integer)
            is_one_hot = name == "eq" and result.shape == shape
            is_weight = meets_row and name in ("mul", "dot_general")
            if is_weight or (is_unchanged and (is_index or is_one_hot)):
                uses[place] = "class"
            elif of_outputs and is_arithmetic and not meets_row:
                uses[place] = uses[place] or "value"
        if of_outputs:  # Each of JAX's forms of the softmax subtracts the largest logit.
            return "softmax" if name == "reduce_max" else of_outputs
        if result.dtype == bool or (name == "gather" and not marks[0]):
            return None  # A mask, or what was looked up by a class.
        return _Target(found[0].place, found[0].is_unchanged and name in (*MOVING, "round"))

    marks: list[Any] = ["outputs" for _ in jax.tree.leaves(outputs)]
    flow(program, marks + [_Target(place) for place in range(count)], follow)
    return uses
