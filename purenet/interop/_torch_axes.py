"""Which axes of an operation's operands and results run along the same features.

Each axis gets a label, as in an einsum. Reorder all the axes of one label alike, and the operation
computes what it did before. Where that is not so, and in every operation that is not known here,
the label is fixed.
"""

import dataclasses
import itertools
import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from purenet.core.jaxprs import ELEMENTWISE, REDUCTIONS, Equation, bodies
from purenet.layers import Operation

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """`place` counts from the end, so it stays the same inside a scan. `value` is `Trace`'s."""

    value: int
    place: int


class Span(NamedTuple):
    """An axis, its array's shape, and where it starts on its line, as a concatenated part does."""

    axis: Axis
    shape: Shape
    start: int

    @property
    def size(self) -> int:
        return self.shape[self.axis.place]


@dataclasses.dataclass(eq=False)
class Line:
    """The axes that have one label in one operation."""

    operation: Operation
    inputs: list[Span] = dataclasses.field(default_factory=list)
    outputs: list[Span] = dataclasses.field(default_factory=list)
    fixed: bool = False

    @property
    def regroups(self) -> bool:
        """Whether a reshape joins or splits these axes."""
        return self.fixed and self.operation.equation.primitive.name == "reshape"


class _Label(NamedTuple):
    name: Hashable  # None is shared with no other axis.
    start: int = 0
    fixed: bool = False


_Labels = list[list[_Label]]  # Of each operand and each result.
_FREE, _FIXED = _Label(None), _Label(None, fixed=True)


def shapes(variables: Sequence[Any]) -> list[Shape]:
    return [getattr(variable.aval, "shape", ()) for variable in variables]


def is_elementwise(equation: Equation) -> bool:
    is_fold = getattr(equation.params.get("op"), "elementwise", False)
    return is_fold or equation.primitive.name in ELEMENTWISE


def lines(operation: Operation) -> list[Line]:
    """The operation's lines. Each of its axes is on exactly one of them."""
    equation, count = operation.equation, len(operation.inputs)
    ins, outs = shapes(equation.invars), shapes(equation.outvars)
    if equation.primitive.name == "cond":  # Its inputs are an index and the branches' results.
        ins = [(), *itertools.islice(itertools.cycle(outs), count - 1)]
    values, found = (*operation.inputs, *operation.outputs), dict[Hashable, Line]()
    arrays = zip(values, ins + outs, _labels(equation, ins, outs), strict=True)
    for number, (value, shape, labels) in enumerate(arrays):
        for place, label in zip(range(-len(shape), 0), labels, strict=True):
            line = found.setdefault(object() if label.name is None else label.name, Line(operation))
            side = line.inputs if number < count else line.outputs
            side.append(Span(Axis(value, place), shape, label.start))
            line.fixed |= label.fixed
    return list(found.values())


def _labels(equation: Equation, ins: list[Shape], outs: list[Shape]) -> _Labels:
    name, params = equation.primitive.name, equation.params
    axes = range(len(outs[0]) if outs else 0)
    plain = [_Label(axis) for axis in axes]

    def by_place(fixed: Collection[int] | None) -> _Labels:
        return [
            [_Label((len(shape), a), 0, fixed is None or a in fixed) for a in range(len(shape))]
            for shape in ins + outs
        ]

    def spread(shape: Shape, places: Sequence[int]) -> list[_Label]:
        pairs = zip(shape, places, strict=False)  # A scalar has no axes.
        return [plain[place] if size == outs[0][place] else _FREE for size, place in pairs]

    def without(gone: Collection[int], shape: Shape, label: _Label) -> list[_Label]:
        kept = itertools.count()
        return [label if axis in gone else _Label(next(kept)) for axis in range(len(shape))]

    def side_by_side(parts: list[Shape], along: int) -> _Labels:
        starts = itertools.accumulate((part[along] for part in parts[:-1]), initial=0)
        return [[_Label(a, start if a == along else 0) for a in axes] for start in starts]

    if is_elementwise(equation):
        return [spread(shape, axes) for shape in ins + outs]
    match name:
        case "broadcast_in_dim":
            return [spread(ins[0], params["broadcast_dimensions"]), plain]
        case "transpose":
            return [plain, [plain[axis] for axis in params["permutation"]]]
        case "squeeze":
            return [without(params["dimensions"], ins[0], _FREE), plain]
        case _ if name in REDUCTIONS:
            return [without(params["axes"], ins[0], _FREE), plain]
        case "stack":
            return [plain[:-1]] * len(ins) + [without([params["axis"]], outs[0], _FIXED)]
        case "unstack":
            return [without([params["axis"]], ins[0], _FIXED)] + [plain] * len(outs)
        case "concatenate":
            return [*side_by_side(ins, params["dimension"]), plain]
        case "split":
            return [plain, *side_by_side(outs, params["axis"])]
        case "slice":
            steps = params["strides"] or [1] * len(axes)
            return [plain, [_Label(a, params["start_indices"][a], steps[a] != 1) for a in axes]]
        case "dynamic_slice":
            return by_place([axis for axis in axes if ins[0][axis] != outs[0][axis]])
        case "pad":
            return by_place([axis for axis in axes if any(params["padding_config"][axis])])
        case "rev":
            return by_place(params["dimensions"])
        case "reshape":
            return _reshape(ins[0], outs[0], params["dimensions"] or range(len(ins[0])))
        case "dot_general":
            return _product(ins, params["dimension_numbers"])
        case "gather":
            return _gather(ins, outs[0], params["dimension_numbers"])
        case "cond":
            results = [[_Label((n, a)) for a in range(len(shape))] for n, shape in enumerate(outs)]
            return [[], *itertools.islice(itertools.cycle(results), len(ins) - 1), *results]
        case "scan":
            [body] = bodies(equation)
            return [*_carried(ins, shapes(body.invars)), *_carried(outs, shapes(body.outvars))]
    return by_place(None)


def _reshape(old: Shape, new: Shape, order: Sequence[int]) -> _Labels:
    """Axes that hold the same elements before and after form a group. Sizes of 1 are in none."""

    def ends(shape: Shape, axes: Sequence[int]) -> dict[int, int]:
        long = [axis for axis in axes if shape[axis] > 1]
        products = itertools.accumulate((shape[axis] for axis in long), operator.mul)
        return dict(zip(long, products, strict=True))

    sides = ends(old, order), ends(new, range(len(new)))
    common = set(sides[0].values()) & set(sides[1].values())
    labels = [[_FREE] * len(old), [_FREE] * len(new)]
    for found, side in zip(labels, sides, strict=True):
        groups = [min((c for c in common if c >= end), default=0) for end in side.values()]
        for axis, group in zip(side, groups, strict=True):
            found[axis] = _Label(group, fixed=groups.count(group) > 1)
    return labels


def _product(ins: list[Shape], numbers: Any) -> _Labels:
    operands: _Labels = []
    result = [_Label(("batch", place)) for place in range(len(numbers[1][0]))]
    for side, (shape, summed, batch) in enumerate(zip(ins, *numbers, strict=True)):
        labels = {axis: _Label(("sum", place)) for place, axis in enumerate(summed)}
        labels |= {axis: _Label(("batch", place)) for place, axis in enumerate(batch)}
        own = {axis: _Label((side, axis)) for axis in range(len(shape)) if axis not in labels}
        operands.append([(labels | own)[axis] for axis in range(len(shape))])
        result += own.values()
    return [*operands, result]


def _gather(ins: list[Shape], out: Shape, numbers: Any) -> _Labels:
    labels = [[_FIXED] * len(shape) for shape in (*ins, out)]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(len(ins[0])) if axis not in gone)
    for axis, place in zip(kept, numbers.offset_dims, strict=True):
        labels[0][axis] = labels[2][place] = _Label(axis, fixed=ins[0][axis] != out[place])
    return labels


def _carried(outer: list[Shape], inner: list[Shape]) -> Iterator[list[_Label]]:
    """One side of a scan. It only ties the carries, since its body has lines of its own."""
    # Constants come first, then the carries, then what has an axis for the steps.
    whole = sum(len(a) == len(b) for a, b in zip(outer, inner, strict=True))
    for place, shape in enumerate(inner):
        if place < whole:
            yield [_Label((whole - place, axis)) for axis in range(len(shape))]
        else:
            yield [_FIXED, *[_FREE] * len(shape)]
