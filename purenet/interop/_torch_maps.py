"""Where PyTorch holds an array channels first, and which reshapes therefore differ from ours.

The layers tell. An array that is flattened has the layout of the layers before it, and a vector
that is shaped into maps has that of the layers after it. Where no layer tells, the user must: no
shape proves a layout.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from purenet import layers
from purenet.interop._torch_axes import Axis, Line, Shape, is_elementwise, shapes
from purenet.kernels.convolution.ops import InputGradient
from purenet.kernels.extend import Op
from purenet.layers.extend import Operation, Trace

Steps = Sequence[tuple[Operation, list[Line]]]
_SEQUENCE_RANK, _PICTURE_RANK = 3, 4
_RESHAPES = (layers.Flatten, layers.Reshape)
# These regroup only channels or heads, in the way that PyTorch does.
_GROUPING = (layers.GroupNorm, layers.ConvTranspose, layers.MultiHeadAttention)


class _Kind(enum.IntEnum):
    """What an axis of features is to PyTorch. Where two meet, as in a residual, the later holds."""

    FEATURES = enum.auto()  # Last, as here: of a Dense, a LayerNorm or an Embed.
    PRESUMED = enum.auto()  # First if these are maps, which only their rank suggests.
    CHANNELS = enum.auto()  # First: of a convolution or a pool.
    EITHER = enum.auto()  # PyTorch had to move it, and may or may not have moved it back.
    STEPS = enum.auto()  # Last: of attention or a recurrent layer.


_Kinds = dict[int, dict[int, _Kind]]  # By value and axis.
_OF_MAPS = (_Kind.PRESUMED, _Kind.CHANNELS)
_MAYBE_FIRST = (*_OF_MAPS, _Kind.EITHER)


@dataclasses.dataclass(frozen=True)
class Crossing:
    """A reshape that joins channels with positions, or splits a vector into both.

    Attributes:
        vector: the joined axis, or None if there are several axes on both sides.
        order: if PyTorch has the channels first, our feature i is its feature `order[i]`.
        certain: whether it is known to have them first.
    """

    line: Line
    joins: bool
    vector: Axis | None
    order: np.ndarray
    certain: bool


class Layouts:
    """`stated` has the paths of the layers where the user says what PyTorch does."""

    def __init__(self, traced: Trace, steps: Steps, stated: Collection[str]) -> None:
        self._traced, self._steps, self._stated = traced, steps, stated
        self._shapes: dict[int, Shape] = collections.defaultdict(tuple)
        for operation, _ in steps:
            equation = operation.equation
            self._shapes.update(zip(operation.outputs, shapes(equation.outvars), strict=True))
            if equation.primitive.name != "cond":
                self._shapes.update(zip(operation.inputs, shapes(equation.invars), strict=True))
        self._after: _Kinds = collections.defaultdict(dict)  # By the layers after a value.
        self._before: _Kinds = collections.defaultdict(dict)
        for value in traced.outputs:
            if len(self._shapes[value]) >= _PICTURE_RANK:
                self._after[value][-1] = _Kind.PRESUMED
        for operation, lines in reversed(steps):
            self._carry(self._after, operation, lines, forward=False)
        for value in traced.inputs:
            found = {axis: k for axis, k in self._after[value].items() if k in _MAYBE_FIRST}
            if len(self._shapes[value]) >= _PICTURE_RANK and len(found) != 1:
                found = {-1: _Kind.PRESUMED}
            self._before[value] = found
        for operation, lines in steps:
            self._carry(self._before, operation, lines, forward=True)
            if operation.equation.primitive.name == "reshape":
                [value] = operation.outputs
                self._before[value] = self._before[value] or dict(self._after[value])

    def crossings(self) -> Iterator[Crossing]:
        for operation, lines in self._steps:
            if isinstance(operation.run.layer, _GROUPING):
                continue
            for line in (line for line in lines if line.regroups):
                if found := self._crossing(line, True) or self._crossing(line, False):
                    yield found

    def weights_on_maps(self) -> set[int]:
        """The variables that are added to maps, multiplied with them or the like."""
        origins = {value: value for tree in self._traced.numbers for value in tree.values()}
        found: set[int] = set()
        for operation, _ in self._steps:
            equation = operation.equation
            if is_elementwise(equation) or equation.primitive.name == "broadcast_in_dim":
                sources = [origins[value] for value in operation.inputs if value in origins]
                if self._before[operation.outputs[0]].get(-1) in _OF_MAPS:
                    found.update(sources)
                elif sources:
                    origins[operation.outputs[0]] = sources[0]
        return found

    def _crossing(self, line: Line, joins: bool) -> Crossing | None:
        operation = line.operation
        parts, other = (line.inputs, line.outputs) if joins else (line.outputs, line.inputs)
        shape = self._shapes[parts[0].axis[0]]
        kinds = (self._before if joins else self._after)[parts[0].axis[0]]
        places, layer = [span.axis[1] for span in parts], operation.run.layer
        whole = isinstance(layer, layers.Flatten) or _is_example(shape, places)
        # These layers hold one reshape, so the user cannot mean another.
        is_stated = operation.run.path in self._stated and isinstance(layer, _RESHAPES)
        looks_like_maps = whole and not kinds and len(shape) >= _PICTURE_RANK
        channels = {axis for axis, kind in kinds.items() if kind in _MAYBE_FIRST}
        if not channels and (is_stated or looks_like_maps):
            channels = {-1}
        first = sorted(range(len(parts)), key=lambda part: places[part] not in channels)
        if first == sorted(first) or not channels <= set(places):
            return None  # The channels are first already, or they stay an axis of their own.
        if not (joins or whole or is_stated):
            value, axis = other[-1].axis
            are_maps = all(kinds.get(channel) in _OF_MAPS for channel in channels)
            if not are_maps or self._before[value].get(axis) in _OF_MAPS:
                return None  # Features or channels are split, as into heads.
        sizes = [parts[part].size for part in first]
        order = np.arange(math.prod(sizes)).reshape(sizes).transpose(np.argsort(first)).ravel()
        vector = other[0].axis if len(other) == 1 else None
        certain = whole and channels == {-1} and kinds.get(-1) == _Kind.CHANNELS
        return Crossing(line, joins, vector, order, certain)

    def _carry(self, kinds: _Kinds, operation: Operation, lines: list[Line], forward: bool) -> None:
        """Takes the kinds of axes from one side of an operation to the other."""

        def note(axis: Axis, kind: _Kind) -> None:
            shape = self._shapes[axis[0]]
            # A vector has only one layout, and tells nothing about the maps that it is spread over.
            is_spread = kind not in _OF_MAPS and len(shape) >= _PICTURE_RANK
            if len(shape) >= _SEQUENCE_RANK and not (is_spread and _is_example(shape, [axis[1]])):
                kinds[axis[0]][axis[1]] = max(kind, kinds[axis[0]].get(axis[1], kind))

        if ends := _channel_axes(operation):
            note(ends[forward], _Kind.CHANNELS)
            return
        if operation.mark and operation.mark[0] == ("out" if forward else "in"):
            source, target = (*operation.inputs, *operation.outputs)[:: 1 if forward else -1]
            if kind := _through_layer(operation.run.layer, kinds[source].get(-1)):
                note((target, -1), kind)
                return
        equation = operation.equation
        regroups = any(line.regroups for line in lines)
        for line in lines:
            sources, targets = (line.inputs, line.outputs)[:: 1 if forward else -1]
            given = [kinds[value].get(axis) for (value, axis), _, _ in sources]
            if not (kind := max(filter(None, given), default=None)):
                continue
            # Channels that a reshape joins with positions are positions, if others stay behind.
            count = len(given) - given.count(None)
            stays_behind = count < min(len(given), len(kinds[sources[0].axis[0]]))
            if line.regroups and (kind not in _MAYBE_FIRST or stays_behind):
                continue
            for axis, _, _ in targets:
                is_sequence = len(self._shapes[axis[0]]) == _SEQUENCE_RANK
                if regroups and kind in (_OF_MAPS if is_sequence else (_Kind.STEPS,)):
                    note(axis, _Kind.EITHER)  # Maps become patches, or steps become maps.
                else:
                    note(axis, kind)
        if equation.primitive.name == "dot_general" and (ends := _product_axes(operation)):
            source_axis, target_axis = ends if forward else ends[::-1]
            if target_axis[1] not in kinds[target_axis[0]]:
                note(target_axis, _on_last_axis(kinds[source_axis[0]].get(source_axis[1])))


def _is_example(shape: Shape, places: list[int]) -> bool:
    """Whether these axes are all that follow the batch, but for sizes of 1."""
    return places == [axis for axis in range(1 - len(shape), 0) if shape[axis] > 1]


def _channel_axes(operation: Operation) -> tuple[Axis, Axis] | None:
    """Of a convolution's or a pool's input and result."""
    op, inputs = operation.equation.params.get("op"), operation.inputs
    if isinstance(op, Op) and not op.elementwise:
        return (inputs[isinstance(op, InputGradient)], -1), (operation.outputs[0], -1)
    if operation.equation.primitive.name == "purenet_resample":
        return (inputs[0], -1), (operation.outputs[0], -1)
    if operation.equation.primitive.name == "conv_general_dilated":
        left, _, out = operation.equation.params["dimension_numbers"]
        return (inputs[0], left[1] - len(left)), (operation.outputs[0], out[1] - len(out))
    return None


def _product_axes(operation: Operation) -> tuple[Axis, Axis] | None:
    """In `x @ matrix`, the features that it reads and those that it makes."""
    (summed, _), (batch, _) = operation.equation.params["dimension_numbers"]
    left, right = shapes(operation.equation.invars)
    if not summed or len(right) == len(summed) + len(batch):
        return None
    return (operation.inputs[0], summed[-1] - len(left)), (operation.outputs[0], -1)


def _through_layer(layer: layers.Layer, kind: _Kind | None) -> _Kind | None:
    """The kind on one side of a layer that decides it, from the kind on its other side."""
    if isinstance(layer, layers.MultiHeadAttention | layers.LSTM | layers.GRU):
        return _Kind.STEPS
    if isinstance(layer, layers.LayerNorm | layers.RMSNorm | layers.Embed):
        return _on_last_axis(kind)
    if isinstance(layer, layers.BatchNorm | layers.GroupNorm):
        return _Kind.CHANNELS if kind in (None, *_OF_MAPS) else _Kind.EITHER
    return None


def _on_last_axis(kind: _Kind | None) -> _Kind:
    return _Kind.EITHER if kind in _OF_MAPS else kind or _Kind.FEATURES
