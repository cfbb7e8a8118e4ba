"""Where a model flattens feature maps, or shapes a vector into them, PyTorch's order differs.

PyTorch flattens (channels, *spatial) and we flatten (*spatial, channels), so the layers that read
or write such a vector need their weights reordered. They are found in the traced operations, which
show a user's own `reshape` as well as `Flatten`.
"""

import math
from typing import Any

import numpy as np

from purenet import layers
from purenet.layers._tracing import Operation, Trace

# By a layer's path and "in" or "out": our feature i is PyTorch's feature order[i].
Orders = dict[tuple[str, str], np.ndarray]

_ON_MAPS = (layers.Conv, layers.ConvTranspose, layers.MaxPool, layers.AvgPool)
_ON_STEPS = (layers.MultiHeadAttention, layers.LSTM, layers.GRU)
_IMAGE_RANK = 4


def feature_orders(traced: Trace) -> Orders:
    groups = _Groups()
    for operation in traced.operations:
        if operation.equation.primitive.name not in ("dot_general", "transpose"):
            _join_same_layout(groups, operation)
    marks = [operation for operation in traced.operations if operation.mark]
    maps = {
        groups.of(mark.outputs[0])
        for mark in marks
        if isinstance(mark.run.layer, _ON_MAPS)
        or (not mark.run.path and len(_shapes(mark.equation.outvars)[0]) >= _IMAGE_RANK)
    }
    sequences = _sequences(traced)
    orders: dict[int, np.ndarray] = {}
    for operation in traced.operations:
        equation, values = operation.equation, (*operation.inputs, *operation.outputs)
        shapes = _shapes([*equation.invars, *equation.outvars])
        if equation.primitive.name == "reshape":
            ends = sorted(zip(shapes, values, strict=True), key=lambda end: len(end[0]))
            (flat, vector), (shape, source) = ends[0], ends[-1]
            is_map = groups.of(source) in maps and source not in sequences
            if is_map and flat == (shape[0], math.prod(shape[1:])):
                channels_first = np.arange(flat[1]).reshape(shape[-1], -1)
                orders[groups.of(vector)] = channels_first.T.ravel()
        elif equation.primitive.name == "concatenate" and _joins_features(equation):
            parts, start = [], 0
            for value, (_, size) in zip(operation.inputs, shapes, strict=False):
                parts.append(start + orders.get(groups.of(value), np.arange(size)))
                start += size
            if any(groups.of(value) in orders for value in operation.inputs):
                orders[groups.of(operation.outputs[0])] = np.concatenate(parts)
    return {
        (mark.run.path, mark.mark[0]): orders[groups.of(mark.outputs[0])]
        for mark in marks
        if mark.mark and groups.of(mark.outputs[0]) in orders
    }


def _sequences(traced: Trace) -> set[int]:
    """What is (batch, steps, features) in PyTorch too, though a residual joins it to maps."""
    found: set[int] = set()
    for operation in traced.operations:
        layer = operation.run.layer
        follows = not found.isdisjoint(operation.inputs) and not isinstance(layer, _ON_MAPS)
        if follows or isinstance(layer, _ON_STEPS):
            results = zip(operation.outputs, _shapes(operation.equation.outvars), strict=True)
            found.update(value for value, shape in results if len(shape) == _IMAGE_RANK - 1)
    return found


class _Groups:
    """Values that have one layout, as a union-find forest."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def of(self, value: int) -> int:
        while value in self._parents:
            value = self._parents[value]
        return value

    def join(self, one: int, other: int) -> None:
        first, last = sorted([self.of(one), self.of(other)])
        if first != last:
            self._parents[last] = first


def _join_same_layout(groups: _Groups, operation: Operation) -> None:
    """Maps stay maps, and a vector keeps its order while it keeps its shape."""
    equation = operation.equation
    if equation.primitive.name == "cond":  # Its inputs are the results of its branches.
        count = len(operation.outputs)
        for place, value in enumerate(operation.inputs[1:]):
            groups.join(value, operation.outputs[place % count])
        return
    for value, shape in zip(operation.inputs, _shapes(equation.invars), strict=True):
        for result, new in zip(operation.outputs, _shapes(equation.outvars), strict=True):
            if min(len(shape), len(new)) > 2 or (len(shape) == 2 and shape == new):
                groups.join(value, result)


def _joins_features(equation: Any) -> bool:
    return equation.outvars[0].aval.ndim == 2 and equation.params["dimension"] == 1


def _shapes(variables: list[Any]) -> list[tuple[int, ...]]:
    return [getattr(variable.aval, "shape", ()) for variable in variables]
