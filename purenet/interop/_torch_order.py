"""Reorders weights, so that features which we flatten in another order meet the right ones.

PyTorch flattens (channels, *spatial) and we flatten (*spatial, channels). The layers state where
PyTorch has the channels: those before a flattening, and those after a reshape into maps. Their
statement holds through operations that keep the last axis. Beyond any other, the user is asked.

The vector's order is followed through the same operations, in both directions, until it ends at
weights, which can take any order. A model in which it reaches anything else is refused.
"""

import collections
import enum
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from purenet import layers
from purenet.core import jaxprs
from purenet.layers import Operation, Run, Trace

Shape = tuple[int, ...]
_Side = Literal["first", "last"]
Channels = Mapping[str, _Side | tuple[_Side, ...]]
_SEQUENCE_RANK, _IMAGE_RANK = 3, 4
_OPEN = np.iinfo(np.int64).min  # The shift of a feature that nothing has decided.
_ON_MAPS = (
    *(layers.Conv, layers.ConvTranspose, layers.Resize, layers.MaxPool, layers.AvgPool),
    *(layers.AdaptiveMaxPool, layers.AdaptiveAvgPool),
)


class _Axis(NamedTuple):
    """An axis of a value of the `Trace`.

    Attributes:
        place: it counts from the end, so it stays the same inside a scan.
        start: where its features begin among those of its link, as a concatenated part's do.
    """

    value: int
    shape: Shape
    place: int = -1
    start: int = 0

    @property
    def key(self) -> tuple[int, int]:
        return self.value, self.place

    def at(self, axis: int) -> "_Axis":
        return self._replace(place=axis - len(self.shape))


def _last_axes(operation: Operation) -> tuple[list[_Axis], list[_Axis]]:
    """Those of the operands and of the results."""
    equation = operation.equation
    ins, outs = (
        [getattr(variable.aval, "shape", ()) for variable in side]
        for side in (equation.invars, equation.outvars)
    )
    if equation.primitive.name == "cond":  # Its inputs are an index and the branches' results.
        ins = [(), *outs * len(jaxprs.bodies(equation))]
    return list(map(_Axis, operation.inputs, ins)), list(map(_Axis, operation.outputs, outs))


def _is_elementwise(operation: Operation) -> bool:
    is_fold = getattr(operation.equation.params.get("op"), "elementwise", False)
    return is_fold or operation.equation.primitive.name in jaxprs.ELEMENTWISE


def _links(operation: Operation) -> list[list[_Axis]]:
    """Groups of axes such that reordering all of a group alike changes nothing else."""
    name, params = operation.equation.primitive.name, operation.equation.params
    ins, outs = _last_axes(operation)
    if not ins or not outs:
        return []
    x, y, last = ins[0], outs[0], len(ins[0].shape) - 1
    if _is_elementwise(operation):
        return [
            [a.at(axis) for a in ins + outs if a.shape[axis : axis + 1] == (size,)]
            for axis, size in enumerate(y.shape)
        ]
    match name:
        case "broadcast_in_dim":
            places = enumerate(params["broadcast_dimensions"])
            kept = {new: [x.at(old)] for old, new in places if x.shape[old] > 1}
            return [[y.at(axis), *kept.get(axis, [])] for axis in range(len(y.shape))]
        case "transpose":
            return [[x.at(old), y.at(new)] for new, old in enumerate(params["permutation"])]
        case "dot_general":
            (left, right), (_, batch) = params["dimension_numbers"]
            sums = [[x.at(a), ins[1].at(b)] for a, b in zip(left, right, strict=True)]
            own = [axis for axis in range(len(ins[1].shape)) if axis not in (*right, *batch)]
            return sums + [[ins[1].at(axis), y] for axis in own[-1:]]
        case "concatenate" | "split" if params.get("dimension", params.get("axis")) == last:
            whole, parts = (x, outs) if name == "split" else (y, ins)
            starts = itertools.accumulate((part.shape[-1] for part in parts), initial=0)
            return [[whole, *(a._replace(start=n) for a, n in zip(parts, starts, strict=False))]]
        case "concatenate" | "split" | "stack":  # As the weights of a scan are stacked.
            along = params["dimension" if "dimension" in params else "axis"] - len(y.shape)
            return [[a._replace(place=n) for a in ins + outs] for n in range(-1, along, -1)]
        case "slice" if last >= 0 and (params["strides"] or [1])[-1] == 1:
            return [[x, y._replace(start=params["start_indices"][-1])]]
        case "scan":  # The body has links of its own, so only the carries remain to be tied.
            [body] = jaxprs.bodies(operation.equation)
            ranks = [len(getattr(v.aval, "shape", ())) for v in (*body.invars, *body.outvars)]
            pairs = list(zip(ins + outs, ranks, strict=True))
            # Constants come first, then the carries, then what has an axis for the steps.
            fed = [a for a, rank in pairs[: len(ins)] if len(a.shape) == rank]
            carries = [a for a, rank in pairs[len(ins) :] if len(a.shape) == rank]
            inner = [[a._replace(place=-1 - n)] for a, rank in pairs for n in range(rank)]
            return [*map(list, zip(fed[::-1], carries[::-1], strict=False)), *inner]
        case "gather" if len(y.shape) - 1 in params["dimension_numbers"].offset_dims:
            return [[x, y]] if params["slice_sizes"][-1] == x.shape[-1] == y.shape[-1] else []
        case _ if name in jaxprs.REDUCTIONS:
            return [[x]] if last in params["axes"] else [[x, y]]
    keeps_the_last_axis = x.shape[-1:] == y.shape[-1:] and (
        name in ("squeeze", "dynamic_slice")
        or (name == "reshape" and params["dimensions"] is None)
        or (name == "pad" and last >= 0 and not any(params["padding_config"][-1]))
    )
    return [[x, y]] if keeps_the_last_axis else []


class _Layout(enum.IntEnum):
    """Where PyTorch has an array's last axis. Where two meet, as in a residual, the later holds."""

    UNSTATED = 0
    FEATURES = enum.auto()  # Last, as here.
    MOVED = enum.auto()  # Last, since the model has moved its channels first too.
    PRESUMED = enum.auto()  # First if these are maps, which no layer states.
    CHANNELS = enum.auto()  # First.
    EITHER = enum.auto()  # These were maps, but PyTorch's may have been permuted since.
    STEPS = enum.auto()  # Last, whatever it was before.


_MAPS = (_Layout.PRESUMED, _Layout.CHANNELS)
_MAYBE_FIRST = (*_MAPS, _Layout.EITHER)
_Layouts = collections.defaultdict[int, _Layout]  # By the values' numbers.


def _stated_by(layer: layers.Layer, other_side: _Layout) -> _Layout | None:
    """The layout on one side of a layer, if the layer decides it."""
    if isinstance(layer, _ON_MAPS):
        return _Layout.CHANNELS
    if isinstance(layer, layers.BatchNorm | layers.GroupNorm):
        return _Layout.CHANNELS if other_side in (_Layout.UNSTATED, *_MAPS) else _Layout.EITHER
    if isinstance(layer, layers.LayerNorm | layers.RMSNorm | layers.Embed):
        return _needed_last(other_side)
    if isinstance(layer, layers.MultiHeadAttention | layers.LSTM | layers.GRU):
        return _Layout.STEPS
    return None


def _needed_last(layout: _Layout) -> _Layout:
    """The layout beyond an operation for which PyTorch needs the features last."""
    return _Layout.EITHER if layout in (*_MAPS, _Layout.MOVED) else layout or _Layout.FEATURES


def _beyond(operation: Operation, source: _Axis, target: _Axis, layout: _Layout) -> _Layout:
    """The layout on the other side of an operation."""
    name, params = operation.equation.primitive.name, operation.equation.params
    if _is_elementwise(operation):  # A softmax's sum must not overrule the maps that it divides.
        is_spread = source.shape[-1:] != target.shape[-1:]
        return _Layout.PRESUMED if is_spread and layout == _Layout.EITHER else layout
    if name.startswith(("conv_general", "reduce_window")) or "op" in params:
        return _Layout.PRESUMED
    if name == "dot_general":
        return _needed_last(layout)
    if layout not in (*_MAYBE_FIRST, _Layout.MOVED):
        if name != "reshape" or len(target.shape) < _IMAGE_RANK:
            return layout
        if layout == _Layout.STEPS:  # Steps may become maps.
            return _Layout.EITHER
        return layout if _links(operation) else _Layout.UNSTATED
    links = [{axis.key for axis in link} for link in _links(operation)]
    if layout in _MAPS and name == "transpose":
        rank = len(source.shape)
        pairs = enumerate((0, rank - 1, *range(1, rank - 1)))
        is_moved = all({target.at(new).key, source.at(old).key} in links for new, old in pairs)
        return _Layout.MOVED if is_moved else _Layout.EITHER
    is_kept = any({source.key, target.key} <= link for link in links)
    if name == "reshape":  # Maps may become patches, or the frames of a video.
        is_kept &= isinstance(operation.run.layer, layers.Reshape)
        is_kept &= len(target.shape) >= _IMAGE_RANK
    elif name == "broadcast_in_dim":
        is_kept &= len(target.shape) <= len(source.shape)
    return layout if layout in _MAPS and is_kept else _Layout.EITHER


def _layouts(traced: Trace, after: _Layouts | None) -> _Layouts:
    """What the layers after each value state; or, given that, what those before it state."""
    is_forward = after is not None
    layouts = _Layouts(lambda: _Layout.UNSTATED)
    entered: dict[Run, _Layout] = {}
    ends = set(traced.inputs if is_forward else traced.outputs)
    for operation in traced.operations[:: 1 if is_forward else -1]:
        sources, targets = _last_axes(operation)[:: 1 if is_forward else -1]
        for end in (source for source in sources if source.value in ends):
            if after is not None and after[end.value] in _MAYBE_FIRST:
                layouts[end.value] = after[end.value]
            elif len(end.shape) >= _IMAGE_RANK:
                layouts[end.value] = _Layout.PRESUMED
        run, stated = operation.run, None
        if operation.mark and operation.mark[0] == ("out" if is_forward else "in"):
            stated = _stated_by(run.layer, entered.get(run, _Layout.UNSTATED))
        elif operation.mark:
            entered.setdefault(run, layouts[sources[0].value])
        for target in (target for target in targets if len(target.shape) >= _SEQUENCE_RANK):
            found = (_beyond(operation, a, target, layouts[a.value]) for a in sources)
            layout = stated or max(found, default=_Layout.UNSTATED)
            if after is not None and operation.equation.primitive.name == "reshape":
                layout = layout or after[target.value]
            # A vector tells nothing about the maps that it is spread over.
            is_spread = len(target.shape) >= _IMAGE_RANK and math.prod(target.shape[1:-1]) == 1
            if layout in _MAPS or not is_spread:
                layouts[target.value] = max(layout, layouts[target.value])
    return layouts


class _Crossing(NamedTuple):
    """A reshape that joins channels with positions, or splits a vector into both.

    Attributes:
        vector: the joined axis, or None if it is not all of the other side's last axis.
        certain: whether the layers state that PyTorch has the channels first.
    """

    operation: Operation
    joins: bool
    vector: _Axis | None
    channels: int
    certain: bool


def _trailing(shape: Shape, size: int) -> Shape:
    """The last sizes of an example whose product is `size`, if there are any."""
    tails = (shape[start:] for start in range(len(shape) - 1, 0, -1))
    return next((tail for tail in tails if math.prod(tail) == size), ())


def _crossings(
    traced: Trace, before: _Layouts, after: _Layouts, channels: Channels
) -> Iterator[_Crossing]:
    heads = collections.defaultdict[Run, set[int]](set)  # The sizes that a layer splits off.
    for operation in traced.operations:
        run = operation.run
        if operation.equation.primitive.name != "reshape" or _links(operation):
            continue
        if _stated_by(run.layer, _Layout.UNSTATED):  # It regroups as PyTorch's layer does.
            continue
        [old, *_], [new] = _last_axes(operation)
        # These layers hold one reshape, so the user cannot mean another.
        is_stated = run.path in channels and isinstance(run.layer, layers.Flatten | layers.Reshape)
        for joins, maps, vector in ((True, old, new), (False, new, old)):
            if len(maps.shape) < _SEQUENCE_RANK or maps.shape[-1] == 1:
                continue
            layout, size = (before if joins else after)[maps.value], math.prod(vector.shape[-1:])
            parts = _trailing(maps.shape, size)
            if not parts and _trailing(vector.shape, maps.shape[-1]):
                continue  # It goes the other way.
            is_whole = size == math.prod(maps.shape[1:])
            if is_stated:
                crosses = layout != _Layout.MOVED
            elif is_whole:
                crosses = layout in _MAYBE_FIRST or (not layout and len(maps.shape) >= _IMAGE_RANK)
            elif joins:
                are_heads = layout == _Layout.EITHER and parts and set(parts) <= heads[run]
                crosses = layout in _MAYBE_FIRST and not are_heads
            else:
                crosses = layout in _MAPS and before[old.value] not in _MAPS
                heads[run].update(parts)
            if crosses:
                is_plain = parts and operation.equation.params["dimensions"] is None
                certain = is_whole and layout == _Layout.CHANNELS
                yield _Crossing(
                    operation, joins, vector if is_plain else None, maps.shape[-1], certain
                )
                break


class FeatureOrders:
    """The order of each variable's axes, and the `problems` for which there is none.

    An order is kept as shifts: our feature i is PyTorch's feature `i + shifts[i]`. Slices and
    concatenations leave shifts as they are.

    Args:
        any_order: the paths of the leaves that are fresh, or that the user's functions give.

    Attributes:
        on_maps: the paths of the leaves that act on maps, whose channels PyTorch has first.
        maybe_on_maps: those, and the leaves of norms and biases whose maps may have them last.
    """

    def __init__(self, traced: Trace, channels: Channels, any_order: Collection[str]) -> None:
        self._leaves = {value: path for tree in traced.numbers for path, value in tree.items()}
        self._made = {value for operation in traced.operations for value in operation.outputs}
        self._ends = dict.fromkeys(traced.inputs, "the model's input")
        self._ends |= dict.fromkeys(traced.outputs, "the model's output")
        self._uses = collections.defaultdict[int, list[Operation]](list)
        for operation in traced.operations + traced.loops:
            for value in {*operation.inputs, *operation.outputs}:
                self._uses[value].append(operation)
        self._shifts: dict[tuple[int, int], np.ndarray] = {}
        self.problems: list[str] = []

        after = _layouts(traced, None)
        before = _layouts(traced, after)
        self._find_leaves_on_maps(traced, before)
        first = list(self._unless_last(list(_crossings(traced, before, after, channels)), channels))
        self._vectors = {(c.operation.outputs, c.vector.key) for c in first if c.vector}
        self.problems += filter(None, (self._problem(c, channels, any_order) for c in first))

    def reordered(self, value: int, leaf: np.ndarray, inverse: bool = False) -> np.ndarray:
        """The variable of this number, from PyTorch's order to ours, or back."""
        for place in range(-leaf.ndim, 0):
            if (value, place) in self._shifts:
                order = _order(self._shifts[value, place])
                leaf = leaf.take(np.argsort(order) if inverse else order, place)
        return leaf

    def _find_leaves_on_maps(self, traced: Trace, before: _Layouts) -> None:
        self.on_maps, self.maybe_on_maps, origins = set[str](), set[str](), dict(self._leaves)
        for operation in traced.operations:
            name, layer = operation.equation.primitive.name, operation.run.layer
            paths = [origins[value] for value in operation.inputs if value in origins]
            if not paths or not (_is_elementwise(operation) or name == "broadcast_in_dim"):
                continue
            y = _last_axes(operation)[1][0]
            is_ours = isinstance(layer, layers.LayerNorm | layers.RMSNorm | layers.Bias)
            if before[y.value] in _MAPS:
                self.on_maps.update(paths)
            elif before[y.value] == _Layout.EITHER and is_ours and len(y.shape) >= _IMAGE_RANK:
                self.maybe_on_maps.update(paths)
            else:
                origins[y.value] = paths[0]
        self.maybe_on_maps |= self.on_maps

    def _unless_last(self, crossings: list[_Crossing], channels: Channels) -> Iterator[_Crossing]:
        """The crossings that the user does not state as "last". It notes unclear statements."""
        by_run = collections.defaultdict[Run, list[_Crossing]](list)
        for crossing in crossings:
            by_run[crossing.operation.run].append(crossing)
        for path in sorted(channels.keys() - {run.path for run in by_run}):
            if channels[path] != "last":
                self.problems.append(
                    f"channels has {path!r}, whose own code reshapes maps 0 times; run the reshape "
                    "that you mean as a pn.Flatten or pn.Reshape, and give that layer's path"
                )
        for run, own in by_run.items():
            sides = channels.get(run.path, ("first",) * len(own))
            if isinstance(sides, str):
                # "first" changes nothing where that is certain, so it can mean only the others.
                meant = sum(sides == "last" or not crossing.certain for crossing in own)
                sides = (sides,) * (len(own) if meant <= 1 else 1)
            if len(sides) != len(own):
                self.problems.append(
                    f"channels has {run.path!r}, whose own code reshapes maps {len(own)} times; "
                    f'give "first" or "last" for each in turn, as in {("first",) * len(own)}'
                )
            yield from (c for c, side in zip(own, sides, strict=False) if side == "first")

    def _problem(
        self, crossing: _Crossing, channels: Channels, any_order: Collection[str]
    ) -> str | None:
        run = crossing.operation.run
        does = "joins channels with positions" if crossing.joins else "shapes features into maps"
        where, last = run.path or run.layer.kind, f'channels={{{run.path!r}: "last"}}'
        reached: dict[tuple[int, int], Operation] = {}
        if obstacle := self._follow(crossing, reached):
            move = (
                "put `lambda x: jnp.moveaxis(x, -1, 1)` before it, and reshape as PyTorch does"
                if crossing.joins
                else "reshape as PyTorch does, and put `lambda x: jnp.moveaxis(x, 1, -1)` after it"
            )
            return (
                f"{where} {does} in another order than PyTorch, which has the channels first, and "
                f"{obstacle} depends on that order; {move}, or pass {last} if PyTorch's "
                "model has them last there"
            )
        leaves = {self._leaves[value] for value, _ in reached if value in self._leaves}
        if crossing.certain or run.path in channels or leaves.issubset(any_order):
            return None
        return (
            f"{where} {does}, and PyTorch's model may have the channels first or last there; "
            f'pass channels={{{run.path!r}: "first"}} or {last}, which keeps the order as it is, '
            "as for an array that holds no maps or has its channels first here too"
        )

    def _follow(self, crossing: _Crossing, reached: dict[tuple[int, int], Operation]) -> str | None:
        """Spreads the crossing's order, and returns what stands in its way, if anything does.

        `reached` gets each axis that takes the order, with the operation that brought it there.
        """
        if crossing.vector is None:
            return "the shape that it gives"
        ours = np.arange(crossing.vector.shape[-1])
        theirs = ours.reshape(crossing.channels, -1).T.ravel()
        waiting = [(crossing.operation, crossing.vector.key, theirs - ours)]
        while waiting:
            source, key, given = waiting.pop()
            known = self._shifts.setdefault(key, np.full(len(given), _OPEN))
            if ((known != given) & (known != _OPEN) & (given != _OPEN)).any():
                return _owner(source)
            if not (new := (known == _OPEN) & (given != _OPEN)).any():
                continue
            known[new], reached[key], value = given[new], source, key[0]
            is_moved = known[known != _OPEN].any()
            for use in self._uses[value]:
                links = [(link, own) for link in _links(use) for own in link if own.key == key]
                is_linked = len(links) >= (use.inputs + use.outputs).count(value)
                if is_moved and not is_linked and (use.outputs, key) not in self._vectors:
                    return _owner(use)
                waiting += [(use, a.key, _seen(a, own, known)) for link, own in links for a in link]
            if is_moved and value in self._ends:
                return self._ends[value]
            if is_moved and value not in self._made and value not in self._leaves:
                return f"a constant in {_owner(source)}"
        for key, source in reached.items():  # A slice must hold the same features as PyTorch's.
            if (np.sort(order := _order(self._shifts[key])) != np.arange(len(order))).any():
                return _owner(source)
        return None


def _order(shifts: np.ndarray) -> np.ndarray:
    return np.arange(len(shifts)) + np.where(shifts == _OPEN, 0, shifts)


def _seen(other: _Axis, own: _Axis, shifts: np.ndarray) -> np.ndarray:
    """The shifts of `own`, at the features that `other` shares with it."""
    places = np.arange(other.shape[other.place]) + other.start - own.start
    return np.where((places >= 0) & (places < len(shifts)), shifts.take(places, mode="clip"), _OPEN)


def _owner(operation: Operation) -> str:
    return operation.run.path or "the model's own code"
