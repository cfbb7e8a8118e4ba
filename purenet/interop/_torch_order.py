"""Reorders weights, so that features which we flatten in another order meet the right ones.

PyTorch flattens (channels, *spatial) and we flatten (*spatial, channels). The layers state where
PyTorch has the channels: those before an array that is flattened, and those after a vector that is
shaped into maps. Where no layer states it, the user must, since no shape proves a layout.

From each such reshape, the vector's order is followed in both directions until it ends at weights,
which can take any order. If it reaches anything that cannot, such as the model's output, a constant
or an unknown operation, no weights give PyTorch's result.
"""

import collections
import enum
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from purenet import layers
from purenet.interop._torch_axes import Axis, Line, Shape, Span, is_elementwise, lines, shapes
from purenet.layers import Operation, Trace

_SEQUENCE_RANK, _IMAGE_RANK = 3, 4
_OPEN = np.iinfo(np.int64).min  # The shift of a feature that nothing has decided.


class _Layout(enum.IntEnum):
    """Where PyTorch has an axis of features. Where two meet, as in a residual, the later holds."""

    FEATURES = enum.auto()  # Last, as here.
    PRESUMED = enum.auto()  # First if these are maps, which no layer states.
    CHANNELS = enum.auto()  # First.
    EITHER = enum.auto()  # PyTorch had to move it, and may or may not have moved it back.
    STEPS = enum.auto()  # Last, whatever it was before.


_OF_MAPS = (_Layout.PRESUMED, _Layout.CHANNELS)
_MAYBE_FIRST = (*_OF_MAPS, _Layout.EITHER)
_Layouts = dict[int, dict[int, _Layout]]  # By a value's number and an axis' place.
_Steps = list[tuple[Operation, list[Line]]]


def _stated_by(layer: layers.Layer, other_side: _Layout | None) -> _Layout | None:
    """The layout on one side of a layer, if the layer decides it."""
    match layer:
        case layers.Conv() | layers.ConvTranspose() | layers.MaxPool() | layers.AvgPool():
            return _Layout.CHANNELS
        case layers.Resize() | layers.AdaptiveAvgPool() | layers.AdaptiveMaxPool():
            return _Layout.CHANNELS
        case layers.BatchNorm() | layers.GroupNorm():
            return _Layout.CHANNELS if other_side in (None, *_OF_MAPS) else _Layout.EITHER
        case layers.LayerNorm() | layers.RMSNorm() | layers.Embed():
            return _moved_last(other_side)
        case layers.MultiHeadAttention() | layers.LSTM() | layers.GRU():
            return _Layout.STEPS
    return None


def _moved_last(layout: _Layout | None) -> _Layout:
    """The layout beyond an operation for which PyTorch needs the features last."""
    return _Layout.EITHER if layout in _OF_MAPS else layout or _Layout.FEATURES


def _layouts(traced: Trace, steps: _Steps) -> tuple[_Layouts, _Layouts]:
    """Each value's layouts, as the layers before it and as the layers after it state them."""
    spans = [span for _, found in steps for line in found for span in line.inputs + line.outputs]
    images = {span.axis.value for span in spans if len(span.shape) >= _IMAGE_RANK}
    before: _Layouts = collections.defaultdict(dict)
    after: _Layouts = collections.defaultdict(dict)
    for value in images.intersection(traced.outputs):
        after[value][-1] = _Layout.PRESUMED
    for operation, found in reversed(steps):
        _carry(after, operation, found, forward=False)
    for value in traced.inputs:
        before[value] = {place: own for place, own in after[value].items() if own in _MAYBE_FIRST}
        if value in images and len(before[value]) != 1:
            before[value] = {-1: _Layout.PRESUMED}
    for operation, found in steps:
        _carry(before, operation, found, forward=True)
        if operation.equation.primitive.name == "reshape":
            [value] = operation.outputs
            before[value] = before[value] or dict(after[value])
    return before, after


def _carry(layouts: _Layouts, operation: Operation, found: list[Line], forward: bool) -> None:
    """Takes the layouts of axes from one side of an operation to the other."""

    def sides(line: Line) -> tuple[list[Span], list[Span]]:
        return (line.inputs, line.outputs) if forward else (line.outputs, line.inputs)

    def read(span: Span) -> _Layout | None:
        return layouts[span.axis.value].get(span.axis.place)

    def note(span: Span, layout: _Layout) -> None:
        # A vector has only one layout, and tells nothing about the maps that it is spread over.
        is_spread = len(span.shape) >= _IMAGE_RANK and _is_example(span.shape, [span.axis.place])
        if len(span.shape) >= _SEQUENCE_RANK and (layout in _OF_MAPS or not is_spread):
            layouts[span.axis.value][span.axis.place] = max(layout, read(span) or layout)

    equation, name = operation.equation, operation.equation.primitive.name
    if found and operation.mark and operation.mark[0] == ("out" if forward else "in"):
        [source], [target] = sides(found[-1])
        if layout := _stated_by(operation.run.layer, read(source)):
            note(target, layout)
            return
    if name == "conv_general_dilated" or ("op" in equation.params and not is_elementwise(equation)):
        for span in (span for line in found for span in sides(line)[1] if span.axis.place == -1):
            note(span, _Layout.PRESUMED)  # Outside a layer that states it, the user is asked.
        return
    regroups = any(line.regroups for line in found)
    for line in found:
        sources, targets = sides(line)
        if not (given := list(filter(None, map(read, sources)))):
            continue
        layout = max(given)
        # Channels that a reshape joins with positions are positions, if others stay behind.
        stays_behind = len(given) < min(len(sources), len(layouts[sources[0].axis.value]))
        if line.regroups and (layout not in _MAYBE_FIRST or stays_behind):
            continue
        for span in targets:  # Maps may become patches here, or steps become maps.
            changing = _OF_MAPS if len(span.shape) == _SEQUENCE_RANK else (_Layout.STEPS,)
            note(span, _Layout.EITHER if regroups and layout in changing else layout)
    if name == "dot_general" and (ends := _product_features(operation)):
        source, target = ends if forward else ends[::-1]
        if read(target) is None:
            note(target, _moved_last(read(source)))


def _product_features(operation: Operation) -> tuple[Span, Span] | None:
    """In `x @ matrix`, the features that it reads and those that it makes."""
    equation = operation.equation
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    x, matrix, y = shapes([*equation.invars, *equation.outvars])
    if not summed or len(matrix) == len(summed) + len(batch):
        return None
    read, made = Axis(operation.inputs[0], summed[-1] - len(x)), Axis(operation.outputs[0], -1)
    return Span(read, x, 0), Span(made, y, 0)


def _is_example(shape: Shape, places: list[int]) -> bool:
    """Whether these axes are all that follow the batch, but for sizes of 1."""
    return places == [place for place in range(1 - len(shape), 0) if shape[place] > 1]


class _Crossing(NamedTuple):
    """A reshape that joins channels with positions, or splits a vector into both.

    Attributes:
        vector: the joined axis, or None if there are several axes on both sides.
        order: if PyTorch has the channels first, our feature i is its feature `order[i]`.
        certain: whether the layers state that it has them first.
    """

    line: Line
    joins: bool
    vector: Span | None
    order: np.ndarray
    certain: bool


class FeatureOrders:
    """The order of each variable's axes, and the `problems` for which there is none.

    An order is kept as shifts: our feature i is PyTorch's feature `i + shifts[i]`. Slices and
    concatenations leave shifts as they are.

    Args:
        channels: as `load_torch` takes it.
        any_order: the paths of the leaves that are fresh, or that the user's functions give.
    """

    def __init__(
        self, traced: Trace, channels: Mapping[str, str], any_order: Collection[str]
    ) -> None:
        self._channels, self._any_order = channels, set(any_order)
        self._leaves = {value: path for tree in traced.numbers for path, value in tree.items()}
        self._made = {value for operation in traced.operations for value in operation.outputs}
        self._ends = dict.fromkeys(traced.inputs, "the model's input")
        self._ends |= dict.fromkeys(traced.outputs, "the model's output")
        steps = [(operation, lines(operation)) for operation in traced.operations]
        self._before, self._after = _layouts(traced, steps)
        self._shifts: dict[Axis, np.ndarray] = {}
        self._lines: dict[Axis, list[tuple[Line, Span]]] = collections.defaultdict(list)
        crossings = []
        for found in (*(found for _, found in steps), *map(lines, traced.loops)):
            for line in found:
                for span in line.inputs + line.outputs:
                    self._lines[span.axis].append((line, span))
                if crossing := self._crossing(line, True) or self._crossing(line, False):
                    crossings.append(crossing)
        self._vectors = {  # A reshape that is stated to keep the order takes no other.
            (crossing.line, crossing.vector)
            for crossing in crossings
            if channels.get(crossing.line.operation.run.path) != "last"
        }
        self.on_maps = set(self._leaves_on_maps(traced))
        self.problems = [
            *_unclear_statements(channels, crossings),
            *filter(None, map(self._problem, crossings)),
        ]

    def reordered(self, value: int, leaf: np.ndarray, inverse: bool = False) -> np.ndarray:
        """The variable of this number, from PyTorch's order to ours, or back."""
        for place in range(-leaf.ndim, 0):
            if (axis := Axis(value, place)) in self._shifts:
                order = self._order(axis)
                leaf = leaf.take(np.argsort(order) if inverse else order, place)
        return leaf

    def _leaves_on_maps(self, traced: Trace) -> Iterator[str]:
        """The paths of the variables that are added to maps, multiplied with them or the like."""
        origins = dict(self._leaves)
        for operation in traced.operations:
            equation = operation.equation
            if is_elementwise(equation) or equation.primitive.name == "broadcast_in_dim":
                paths = [origins[value] for value in operation.inputs if value in origins]
                if self._before[operation.outputs[0]].get(-1) in _OF_MAPS:
                    yield from paths
                elif paths:
                    origins[operation.outputs[0]] = paths[0]

    def _crossing(self, line: Line, joins: bool) -> _Crossing | None:
        run = line.operation.run
        # These layers regroup only channels or heads, in the way that PyTorch does.
        grouping = (layers.GroupNorm, layers.ConvTranspose, layers.MultiHeadAttention)
        parts, other = (line.inputs, line.outputs) if joins else (line.outputs, line.inputs)
        if not line.regroups or isinstance(run.layer, grouping) or not (parts and other):
            return None
        shape, places = parts[0].shape, [span.axis.place for span in parts]
        layouts = (self._before if joins else self._after)[parts[0].axis.value]
        whole = isinstance(run.layer, layers.Flatten) or _is_example(shape, places)
        # These layers hold one reshape, so the user cannot mean another.
        is_stated = run.path in self._channels
        is_stated &= isinstance(run.layer, layers.Flatten | layers.Reshape)
        channels = {place for place, layout in layouts.items() if layout in _MAYBE_FIRST}
        if not channels and (is_stated or (whole and not layouts and len(shape) >= _IMAGE_RANK)):
            channels = {-1}
        first = sorted(range(len(parts)), key=lambda part: places[part] not in channels)
        if first == sorted(first) or not channels <= set(places):
            return None  # The channels are first already, or they stay an axis of their own.
        if not (joins or whole or is_stated):
            value, place = other[-1].axis
            are_maps = all(layouts.get(channel) in _OF_MAPS for channel in channels)
            if not are_maps or self._before[value].get(place) in _OF_MAPS:
                return None  # Features or channels are split, as into heads.
        sizes = [parts[part].size for part in first]
        order = np.arange(math.prod(sizes)).reshape(sizes).transpose(np.argsort(first)).ravel()
        certain = whole and channels == {-1} and layouts.get(-1) == _Layout.CHANNELS
        return _Crossing(line, joins, other[0] if len(other) == 1 else None, order, certain)

    def _problem(self, crossing: _Crossing) -> str | None:
        run = crossing.line.operation.run
        if self._channels.get(run.path) == "last":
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
        if crossing.certain or run.path in self._channels or leaves <= self._any_order:
            return None
        return (
            f"{where} {does}, and PyTorch's model may have the channels first or last there; "
            f'pass channels={{{run.path!r}: "first"}} or {last}, which keeps the order as it is, '
            "as for an array that holds no maps or has its channels first here too"
        )

    def _follow(self, crossing: _Crossing, reached: dict[Axis, Line]) -> str | None:
        """Spreads the crossing's order, and returns what stands in its way, if anything does.

        `reached` gets each axis that takes the order, with the line that brought it there.
        """
        if crossing.vector is None:
            return "the shape that it gives"
        waiting = [
            (crossing.line, crossing.vector, crossing.order - np.arange(len(crossing.order)))
        ]
        while waiting:
            line, span, given = waiting.pop()
            known = self._shifts.setdefault(span.axis, np.full(span.size, _OPEN))
            if ((known != given) & (known != _OPEN) & (given != _OPEN)).any():
                return _owner(line)
            if not (new := (known == _OPEN) & (given != _OPEN)).any():
                continue
            known[new], reached[span.axis] = given[new], line
            if known[known != _OPEN].any() and (obstacle := self._obstacle(span.axis)):
                return obstacle
            for line, own in self._lines[span.axis]:
                if not line.fixed:
                    others = line.inputs + line.outputs
                    waiting += [(line, other, _seen_from(other, own, known)) for other in others]
        for axis, line in reached.items():  # A slice must hold the same features as PyTorch's.
            if not np.array_equal(np.sort(order := self._order(axis)), np.arange(len(order))):
                return _owner(line)
        return None

    def _obstacle(self, axis: Axis) -> str | None:
        """What needs this axis in PyTorch's order."""
        for line, span in self._lines[axis]:
            if line.fixed and (line, span) not in self._vectors:
                return _owner(line)
        if axis.value in self._ends:
            return self._ends[axis.value]
        if axis.value not in self._made and axis.value not in self._leaves:
            return f"a constant in {_owner(self._lines[axis][0][0])}"
        return None

    def _order(self, axis: Axis) -> np.ndarray:
        shifts = self._shifts[axis]
        return np.arange(len(shifts)) + np.where(shifts == _OPEN, 0, shifts)


def _seen_from(other: Span, own: Span, shifts: np.ndarray) -> np.ndarray:
    """The shifts of `own`, at the features that `other` shares with it."""
    places = np.arange(other.size) + other.start - own.start
    return np.where((places >= 0) & (places < own.size), shifts.take(places, mode="clip"), _OPEN)


def _owner(line: Line) -> str:
    return line.operation.run.path or "the model's own code"


def _unclear_statements(channels: Mapping[str, str], crossings: list[_Crossing]) -> Iterator[str]:
    for path, place in channels.items():
        own = [crossing for crossing in crossings if crossing.line.operation.run.path == path]
        # "first" changes nothing where that is certain, so it can mean only the other reshapes.
        meant = [crossing for crossing in own if place == "last" or not crossing.certain]
        runs = collections.Counter(crossing.line.operation.run for crossing in meant)
        if (count := max(runs.values(), default=0)) > 1 or (not own and place == "first"):
            yield (
                f"channels has {path!r}, whose own code reshapes maps {count} times; run the "
                "reshape that you mean as a pn.Flatten or pn.Reshape, and give that layer's path"
            )
