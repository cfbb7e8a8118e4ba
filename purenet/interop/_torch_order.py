"""Reorders weights, so that features which we flatten in another order meet the right ones.

PyTorch flattens (channels, *spatial) and we flatten (*spatial, channels). From each reshape that
differs so, the vector's order is followed through the traced operations in both directions, until
it ends at weights, which can take any order. If it reaches anything that cannot, such as the
model's output, a constant or an unknown operation, no weights give PyTorch's result.

An order is kept as shifts: our feature i is PyTorch's feature `i + shifts[i]`. Slices and
concatenations leave shifts as they are.
"""

import collections
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from purenet.interop._torch_axes import Axis, Line, Shape, Span, lines
from purenet.interop._torch_maps import Crossing, Layouts
from purenet.layers.extend import Trace

_OPEN = np.iinfo(np.int64).min  # The shift of a feature that nothing has decided.


class FeatureOrders:
    """The order of each variable's axes, and the `problems` for which there is none.

    `shapes` has each leaf's, without the axes of a `Repeat`. `stated` is `load_torch`'s `channels`.
    `computed` has the paths of the leaves that are fresh, or that the user's functions give.
    """

    def __init__(
        self,
        traced: Trace,
        shapes: Mapping[str, Shape],
        stated: Mapping[str, str],
        computed: Collection[str],
    ) -> None:
        steps = [(operation, lines(operation)) for operation in traced.operations]
        loops = [line for loop in traced.loops for line in lines(loop)]
        layouts = Layouts(traced, steps, stated)
        crossings = list(layouts.crossings())
        self._shifts: dict[Axis, np.ndarray] = {}
        self._lines: dict[Axis, list[tuple[Line, Span]]] = collections.defaultdict(list)
        for line in [*(line for _, found in steps for line in found), *loops]:
            for span in line.inputs + line.outputs:
                self._lines[span.axis].append((line, span))
        self._vectors = {(crossing.line, crossing.vector) for crossing in crossings}
        self._leaves = {value: path for tree in traced.numbers for path, value in tree.items()}
        self._made = {value for operation in traced.operations for value in operation.outputs}
        self._ends = dict.fromkeys(traced.inputs, "the model's input")
        self._ends |= dict.fromkeys(traced.outputs, "the model's output")

        values = layouts.weights_on_maps()
        self.on_maps = {path for value, path in self._leaves.items() if value in values}
        self.problems = [
            *_unclear_statements(stated, crossings),
            *filter(None, (self._problem(crossing, stated, computed) for crossing in crossings)),
            *_unsure_leaves(shapes, self.on_maps - set(computed)),
        ]

    def reordered(self, value: int, leaf: np.ndarray, inverse: bool = False) -> np.ndarray:
        """The variable of this number, from PyTorch's order to ours, or back."""
        for axis in range(-leaf.ndim, 0):
            if (value, axis) in self._shifts:
                order = self._order((value, axis))
                leaf = leaf.take(np.argsort(order) if inverse else order, axis)
        return leaf

    def _problem(
        self, crossing: Crossing, stated: Mapping[str, str], computed: Collection[str]
    ) -> str | None:
        run = crossing.line.operation.run
        if stated.get(run.path) == "last":
            return None
        where = run.path or run.layer.kind
        does = "joins channels with positions" if crossing.joins else "shapes features into maps"
        last = f'channels={{{run.path!r}: "last"}}'
        reached: dict[Axis, Line] = {}
        if obstacle := self._follow(crossing, reached):
            move = (
                "put `lambda x: jnp.moveaxis(x, -1, 1)` before it, and reshape as PyTorch does"
                if crossing.joins
                else "reshape as PyTorch does, and put `lambda x: jnp.moveaxis(x, 1, -1)` after it"
            )
            return (
                f"{where} {does} in another order than PyTorch, which has the channels first, and "
                f"{obstacle} depends on that order; {move}, or pass {last} if PyTorch's model has "
                "them last there"
            )
        leaves = {self._leaves[value] for value, _ in reached if value in self._leaves}
        if crossing.certain or run.path in stated or leaves <= set(computed):
            return None
        return (
            f"{where} {does}, and PyTorch's model may have the channels first or last there; "
            f'pass channels={{{run.path!r}: "first"}} or {last}, which keeps the order as it is, '
            "as for an array that holds no maps"
        )

    def _follow(self, crossing: Crossing, reached: dict[Axis, Line]) -> str | None:
        """Spreads the crossing's order, and returns what stands in its way, if anything does.

        `reached` gets each axis that takes the order, with the line that brought it there.
        """
        if crossing.vector is None:
            return "the shape that it gives"
        size = len(crossing.order)
        waiting = [
            (crossing.line, Span(crossing.vector, 0, size), crossing.order - np.arange(size))
        ]
        while waiting:
            line, span, given = waiting.pop()
            known = self._shifts.setdefault(span.axis, np.full(span.size, _OPEN))
            if ((known != given) & (known != _OPEN) & (given != _OPEN)).any():
                return _owner(line)
            if not (new := (known == _OPEN) & (given != _OPEN)).any():
                continue
            known[new], reached[span.axis] = given[new], line
            moves = known[known != _OPEN].any()
            if moves and (obstacle := self._obstacle(span.axis)):
                return obstacle
            for line, own in self._lines[span.axis]:
                for other in [] if line.fixed else line.inputs + line.outputs:
                    places = np.arange(other.size) + other.start - own.start
                    inside = (places >= 0) & (places < own.size)
                    waiting.append(
                        (line, other, np.where(inside, known.take(places, mode="clip"), _OPEN))
                    )
        for axis, line in reached.items():  # A slice must hold the same features as PyTorch's.
            if not np.array_equal(np.sort(order := self._order(axis)), np.arange(len(order))):
                return _owner(line)
        return None

    def _obstacle(self, axis: Axis) -> str | None:
        """What needs this axis in PyTorch's order."""
        value = axis[0]
        for line, _ in self._lines[axis]:
            if line.fixed and (line, axis) not in self._vectors:
                return _owner(line)
        if value in self._ends:
            return self._ends[value]
        if value not in self._made and value not in self._leaves:
            return f"a constant in {_owner(self._lines[axis][0][0])}"
        return None

    def _order(self, axis: Axis) -> np.ndarray:
        shifts = self._shifts[axis]
        return np.arange(len(shifts)) + np.where(shifts == _OPEN, 0, shifts)


def _owner(line: Line) -> str:
    return line.operation.run.path or "the model's own code"


def _unclear_statements(stated: Mapping[str, str], crossings: list[Crossing]) -> Iterator[str]:
    for path, place in stated.items():
        own = [crossing for crossing in crossings if crossing.line.operation.run.path == path]
        # "first" changes nothing where that is certain, so it can mean only the other reshapes.
        meant = [crossing for crossing in own if place == "last" or not crossing.certain]
        runs = collections.Counter(crossing.line.operation.run for crossing in meant)
        if (count := max(runs.values(), default=0)) > 1 or (not own and place == "first"):
            yield (
                f"channels has {path!r}, whose own code reshapes maps {count} times; run the "
                "reshape that you mean as a pn.Flatten or pn.Reshape, and give that layer's path"
            )


def _unsure_leaves(shapes: Mapping[str, Shape], on_maps: Collection[str]) -> Iterator[str]:
    """Weights for each channel and position, whose shape would fit with the channels first too."""
    for path, shape in shapes.items():
        sizes = np.trim_zeros(np.subtract(shape, 1), "f")
        if path in on_maps and len(sizes) > 1 and len(set(sizes)) == 1:
            yield (
                f"{path} lies on maps, and its shape {shape} does not show whether "
                "PyTorch's has the channels first; give it in names as a function, such as "
                "`lambda tensors: np.moveaxis(tensors[name], 0, -1)`"
            )
