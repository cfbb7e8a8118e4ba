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
from purenet.core import jaxprs, near_paths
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
    value: int  # The number of an array in the `Trace`.
    shape: Shape
    place: int = -1  # It counts from the end, so it stays the same inside a scan.
    start: int = 0  # Where its features begin in its link, as those of a concatenated part do.

    @property
    def key(self) -> tuple[int, int]:
        return self.value, self.place

    def at(self, axis: int) -> "_Axis":
        return self._replace(place=axis - len(self.shape))


class _Step:
    """An operation, with the last axes of its operands and of its results."""

    def __init__(self, operation: Operation) -> None:
        self.equation = equation = operation.equation
        self.name, self.params = equation.primitive.name, equation.params
        self.run, self.mark = operation.run, operation.mark
        self.owner = self.run.path or "the model's own code"
        is_fold = getattr(self.params.get("op"), "elementwise", False)
        self.is_elementwise = is_fold or self.name in jaxprs.ELEMENTWISE
        ins = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
        outs = [getattr(variable.aval, "shape", ()) for variable in equation.outvars]
        if self.name == "cond":  # Its inputs are an index and the branches' results.
            ins = [(), *outs * len(jaxprs.bodies(equation))]
        self.ins = list(map(_Axis, operation.inputs, ins))
        self.outs = list(map(_Axis, operation.outputs, outs))


def _links(step: _Step) -> list[list[_Axis]]:
    """Groups of axes such that reordering all of a group alike changes nothing else."""
    name, params, ins, outs = step.name, step.params, step.ins, step.outs
    if not ins or not outs:
        return []
    x, y, last = ins[0], outs[0], len(ins[0].shape) - 1
    if step.is_elementwise:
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
            [body] = jaxprs.bodies(step.equation)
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


def _beyond(step: _Step, source: _Axis, target: _Axis, layout: _Layout) -> _Layout:
    """The layout on the other side of an operation."""
    if step.is_elementwise:  # A softmax's sum must not overrule the maps that it divides.
        is_spread = source.shape[-1:] != target.shape[-1:]
        return _Layout.PRESUMED if is_spread and layout == _Layout.EITHER else layout
    if step.name.startswith(("conv_general", "reduce_window")) or "op" in step.params:
        return _Layout.PRESUMED
    if step.name == "dot_general":
        return _needed_last(layout)
    links = [{axis.key for axis in link} for link in _links(step)]
    if layout not in (*_MAYBE_FIRST, _Layout.MOVED):
        if step.name != "reshape" or len(target.shape) < _IMAGE_RANK:
            return layout
        if layout == _Layout.STEPS:  # Steps may become maps.
            return _Layout.EITHER
        return layout if links else _Layout.UNSTATED
    if layout in _MAPS and step.name == "transpose":
        rank = len(source.shape)
        pairs = enumerate((0, rank - 1, *range(1, rank - 1)))
        is_moved = all({target.at(new).key, source.at(old).key} in links for new, old in pairs)
        return _Layout.MOVED if is_moved else _Layout.EITHER
    is_kept = any({source.key, target.key} <= link for link in links)
    if step.name == "reshape":  # Maps may become patches, or the frames of a video.
        is_kept &= isinstance(step.run.layer, layers.Reshape) and len(target.shape) >= _IMAGE_RANK
    elif step.name == "broadcast_in_dim":
        is_kept &= len(target.shape) <= len(source.shape)
    return layout if layout in _MAPS and is_kept else _Layout.EITHER


def _layouts(steps: list[_Step], ends: list[int], after: _Layouts | None = None) -> _Layouts:
    """What the layers after each value state; or, given that, what those before it state."""
    layouts = _Layouts(lambda: _Layout.UNSTATED)
    entered: dict[Run, _Layout] = {}
    for step in reversed(steps) if after is None else steps:
        sources, targets = (step.outs, step.ins) if after is None else (step.ins, step.outs)
        for end in (source for source in sources if source.value in ends):
            if after is not None and after[end.value] in _MAYBE_FIRST:
                layouts[end.value] = after[end.value]
            elif len(end.shape) >= _IMAGE_RANK:
                layouts[end.value] = _Layout.PRESUMED
        stated = None
        if step.mark and step.mark[0] == ("in" if after is None else "out"):
            stated = _stated_by(step.run.layer, entered.get(step.run, _Layout.UNSTATED))
        elif step.mark:
            entered.setdefault(step.run, layouts[sources[0].value])
        for target in (target for target in targets if len(target.shape) >= _SEQUENCE_RANK):
            found = (_beyond(step, source, target, layouts[source.value]) for source in sources)
            layout = stated or max(found, default=_Layout.UNSTATED)
            if after is not None and step.name == "reshape":
                layout = layout or after[target.value]
            # A vector tells nothing about the maps that it is spread over.
            is_spread = len(target.shape) >= _IMAGE_RANK and math.prod(target.shape[1:-1]) == 1
            if layout in _MAPS or not is_spread:
                layouts[target.value] = max(layout, layouts[target.value])
    return layouts


class _Crossing(NamedTuple):
    """A reshape that joins channels with positions, or splits a vector into both."""

    step: _Step
    joins: bool
    vector: _Axis | None  # The joined axis, or None if it is not all of its side's last axis.
    channels: int
    certain: bool  # Whether the layers state that PyTorch has the channels first.


def _trailing(shape: Shape, size: int) -> Shape:
    """The last sizes of an example whose product is `size`, if there are any."""
    tails = (shape[start:] for start in range(len(shape) - 1, 0, -1))
    return next((tail for tail in tails if math.prod(tail) == size), ())


def _crossings(
    reshapes: list[_Step], before: _Layouts, after: _Layouts, channels: Channels
) -> Iterator[_Crossing]:
    """Those among one layer's reshapes."""
    run = reshapes[0].run
    heads: set[int] = set()  # The sizes that the layer has split off.
    # These layers hold one reshape, so the user cannot mean another.
    is_stated = run.path in channels and isinstance(run.layer, layers.Flatten | layers.Reshape)
    for step in reshapes:
        old, new = step.ins[0], step.outs[0]
        for joins, maps, vector in ((True, old, new), (False, new, old)):
            if len(maps.shape) < _SEQUENCE_RANK or maps.shape[-1] == 1:
                continue
            layout, size = (before if joins else after)[maps.value], math.prod(vector.shape[-1:])
            parts, is_whole = _trailing(maps.shape, size), size == math.prod(maps.shape[1:])
            if not parts and _trailing(vector.shape, maps.shape[-1]):
                continue  # It goes the other way.
            if is_stated:
                crosses = layout != _Layout.MOVED
            elif is_whole:
                crosses = layout in _MAYBE_FIRST or (not layout and len(maps.shape) >= _IMAGE_RANK)
            elif joins:
                are_heads = layout == _Layout.EITHER and parts and set(parts) <= heads
                crosses = layout in _MAYBE_FIRST and not are_heads
            else:
                crosses = layout in _MAPS and before[old.value] not in _MAPS
                heads.update(parts)
            if crosses:
                joined = vector if parts and step.params["dimensions"] is None else None
                certain = is_whole and layout == _Layout.CHANNELS
                yield _Crossing(step, joins, joined, maps.shape[-1], certain)
                break


class FeatureOrders:
    """The order of each variable's axes, and the `problems` for which there is none.

    An order is kept as shifts: our feature i is PyTorch's feature `i + shifts[i]`. Slices and
    concatenations leave shifts as they are.

    Args:
        any_order: the paths of the leaves that are fresh, or that the user's functions give.

    Attributes:
        on_maps: the paths of the leaves that act on maps, whose channels PyTorch has first.
        maybe_on_maps: those of the norms and biases whose maps may have the channels last too.
    """

    def __init__(self, traced: Trace, channels: Channels, any_order: Collection[str]) -> None:
        self._channels, self._any_order = channels, any_order
        self._numbers = {path: value for tree in traced.numbers for path, value in tree.items()}
        self._leaves = {value: path for tree in traced.numbers for path, value in tree.items()}
        self._made = {value for operation in traced.operations for value in operation.outputs}
        self._ends = dict.fromkeys(traced.inputs, "the model's input")
        self._ends |= dict.fromkeys(traced.outputs, "the model's output")
        self._shifts: dict[tuple[int, int], np.ndarray] = {}
        self._uses = collections.defaultdict[int, list[_Step]](list)
        steps = list(map(_Step, traced.operations))
        for step in [*steps, *map(_Step, traced.loops)]:
            for value in {axis.value for axis in step.ins + step.outs}:
                self._uses[value].append(step)
        self.problems: list[str] = []

        _check_channels(channels, sorted({run.path for run in traced.runs}))
        after = _layouts(steps, traced.outputs)
        before = _layouts(steps, traced.inputs, after)
        self._find_leaves_on_maps(steps, before)
        first = list(self._with_channels_first(steps, before, after))
        self._vectors = {(c.step, c.vector.key) for c in first if c.vector}
        self.problems += filter(None, map(self._problem, first))

    def reordered(self, path: str, leaf: np.ndarray, inverse: bool = False) -> np.ndarray:
        """The variable at this path, from PyTorch's order to ours, or back."""
        for place in range(-leaf.ndim, 0):
            if (key := (self._numbers[path], place)) in self._shifts:
                order = _order(self._shifts[key])
                leaf = leaf.take(np.argsort(order) if inverse else order, place)
        return leaf

    def _find_leaves_on_maps(self, steps: list[_Step], before: _Layouts) -> None:
        self.on_maps: set[str] = set()
        self.maybe_on_maps: set[str] = set()
        origins = dict(self._leaves)
        for step in steps:
            paths = [origins[axis.value] for axis in step.ins if axis.value in origins]
            if not paths or not (step.is_elementwise or step.name == "broadcast_in_dim"):
                continue
            y = step.outs[0]
            is_ours = isinstance(step.run.layer, layers.LayerNorm | layers.RMSNorm | layers.Bias)
            if before[y.value] in _MAPS:
                self.on_maps.update(paths)
            elif before[y.value] == _Layout.EITHER and is_ours and len(y.shape) >= _IMAGE_RANK:
                self.maybe_on_maps.update(paths)
            else:
                origins[y.value] = paths[0]

    def _with_channels_first(
        self, steps: list[_Step], before: _Layouts, after: _Layouts
    ) -> Iterator[_Crossing]:
        """The crossings that the user does not state as "last". It notes unclear statements."""
        reshapes = collections.defaultdict[Run, list[_Step]](list)
        found: set[str] = set()
        for step in (step for step in steps if step.name == "reshape" and not _links(step)):
            if not _stated_by(step.run.layer, _Layout.UNSTATED):  # Those regroup as PyTorch's do.
                reshapes[step.run].append(step)
        for run, candidates in reshapes.items():
            own = list(_crossings(candidates, before, after, self._channels))
            if not own:
                continue
            found.add(run.path)
            sides = self._channels.get(run.path, ("first",) * len(own))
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
        self.problems += [
            f"channels has {path!r}, whose own code reshapes maps 0 times; run the reshape that "
            "you mean as a pn.Flatten or pn.Reshape, and give that layer's path"
            for path, side in self._channels.items()
            if path not in found and side != "last"
        ]

    def _problem(self, crossing: _Crossing) -> str | None:
        run = crossing.step.run
        reached: dict[tuple[int, int], _Step] = {}
        where, last = run.path or run.layer.kind, f'channels={{{run.path!r}: "last"}}'
        if crossing.joins:
            does = "joins channels with positions"
            move = "put `lambda x: jnp.moveaxis(x, -1, 1)` before it, and reshape as PyTorch does"
        else:
            does = "shapes features into maps"
            move = "reshape as PyTorch does, and put `lambda x: jnp.moveaxis(x, 1, -1)` after it"
        if obstacle := self._follow(crossing, reached):
            return (
                f"{where} {does} in another order than PyTorch, which has the channels first, and "
                f"{obstacle} depends on that order; {move}, or pass {last} if PyTorch's "
                "model has them last there"
            )
        leaves = {self._leaves[value] for value, _ in reached if value in self._leaves}
        if crossing.certain or run.path in self._channels or leaves.issubset(self._any_order):
            return None
        return (
            f"{where} {does}, and PyTorch's model may have the channels first or last there; "
            f'pass channels={{{run.path!r}: "first"}} or {last}, which keeps the order as it is, '
            "as for an array that holds no maps or has its channels first here too"
        )

    def _follow(self, crossing: _Crossing, reached: dict[tuple[int, int], _Step]) -> str | None:
        """Spreads the crossing's order, and returns what stands in its way, if anything does.

        `reached` gets each axis that takes the order, with the operation that brought it there.
        """
        if crossing.vector is None:
            return "the shape that it gives"
        ours = np.arange(crossing.vector.shape[-1])
        theirs = ours.reshape(crossing.channels, -1).T.ravel()
        waiting = [(crossing.step, crossing.vector.key, theirs - ours)]
        while waiting:
            source, key, given = waiting.pop()
            known = self._shifts.setdefault(key, np.full(len(given), _OPEN))
            if ((known != given) & (known != _OPEN) & (given != _OPEN)).any():
                return source.owner
            if not (new := (known == _OPEN) & (given != _OPEN)).any():
                continue
            known[new], reached[key], value = given[new], source, key[0]
            is_moved = known[known != _OPEN].any()
            for use in self._uses[value]:
                links = [(link, own) for link in _links(use) for own in link if own.key == key]
                is_linked = len(links) >= sum(axis.value == value for axis in use.ins + use.outs)
                if is_moved and not is_linked and (use, key) not in self._vectors:
                    return use.owner
                waiting += [(use, a.key, _seen(a, own, known)) for link, own in links for a in link]
            if is_moved and value in self._ends:
                return self._ends[value]
            if is_moved and value not in self._made and value not in self._leaves:
                return f"a constant in {source.owner}"
        for key, source in reached.items():  # A slice must hold the same features as PyTorch's.
            if (np.sort(order := _order(self._shifts[key])) != np.arange(len(order))).any():
                return source.owner
        return None


def _check_channels(channels: Channels, paths: list[str]) -> None:
    for path, sides in channels.items():
        if path not in paths:
            near = near_paths(str(path), paths)
            raise ValueError(f"channels has {path!r}, which is no layer's path{near}")
        words = sides if isinstance(sides, tuple) else (sides,)
        if any(word not in ("first", "last") for word in words):
            raise ValueError(f'channels[{path!r}] must be "first" or "last", got {sides!r}')


def _order(shifts: np.ndarray) -> np.ndarray:
    return np.arange(len(shifts)) + np.where(shifts == _OPEN, 0, shifts)


def _seen(other: _Axis, own: _Axis, shifts: np.ndarray) -> np.ndarray:
    """The shifts of `own`, at the features that `other` shares with it."""
    places = np.arange(other.shape[other.place]) + other.start - own.start
    return np.where((places >= 0) & (places < len(shifts)), shifts.take(places, mode="clip"), _OPEN)
