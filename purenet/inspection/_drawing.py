"""`draw`: a picture of the model's graph. Matplotlib renders it; no system program is needed.

The traced operations are grouped into nodes, the nodes are placed in rows, and the rows are drawn.
"""

import collections
import dataclasses
import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import numpy as np

from purenet.core import write_atomically
from purenet.inspection._summary import layer_type, shapes
from purenet.layers import ConvReluPool, LayerLike, Operation, Run, Trace, trace
from purenet.text import printable

_MOST_NAMES = 4  # Of operations in a node's label.
_FORMATS = ("svg", "png", "pdf")
_COLORS = {"layer": "#dbe9f6", "fused": "#fde3b8", "operations": "#e2f0d9"}
# Lengths are in points.
_FONT_SIZE, _LETTER, _LINE, _PADDING, _GAP, _ROW_GAP = 9, 5.45, 12, 5, 18, 24
_HEIGHT = 2 * _LINE + 2 * _PADDING
_MOST_PIXELS = 2**15  # Along a side, which deep models would pass.
_SWEEPS = 8


@dataclasses.dataclass(frozen=True)
class Node:
    """A box of the drawing.

    Attributes:
        kind: "input", "layer", "fused", "operations" (a layer's own code between its children)
            or "output".
        title: the path, or paths where layers are fused.
        detail: what it computes.
        shape: of its result.
        sources: the places in the list of the nodes that feed it. They are all before it.
    """

    kind: str
    title: str
    detail: str
    shape: str
    sources: tuple[int, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Drawing:
    """A model's graph, from `draw`. Save it, or leave it as a notebook cell's value."""

    nodes: tuple[Node, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .svg, .png or .pdf file."""
        suffix = Path(path).suffix.lower().removeprefix(".")
        if suffix not in _FORMATS:
            raise ValueError(f"cannot tell the format of {path}; end it in .svg, .png or .pdf")
        write_atomically(path, self._rendered(suffix))

    def __repr__(self) -> str:
        return f"<Drawing of {len(self.nodes)} nodes; write it with .save('model.svg')>"

    def _repr_svg_(self) -> str:
        return self._rendered("svg").decode()

    def _rendered(self, suffix: str) -> bytes:
        import matplotlib  # Late: importing purenet must stay quick.

        page = io.BytesIO()
        text_stays_text: Any = {"text.usetex": False, "text.parse_math": False}
        with matplotlib.rc_context(text_stays_text | {"svg.fonttype": "none"}):
            figure = _figure(self.nodes)
            dpi = min(144, _MOST_PIXELS / max(figure.get_size_inches()))
            figure.savefig(page, format=suffix, dpi=dpi, facecolor="white")
        return page.getvalue()


def draw(model: LayerLike, x: Any) -> Drawing:
    """The graph of inference on x, with shapes, branches and fused ops. Only shapes are read.

    Layers are blue, fused ops orange, and a layer's own operations between its children green.

        pn.draw(model, images[:1]).save("model.svg")
    """
    return Drawing(tuple(_nodes(trace(model, x, fused=True))))


def _nodes(traced: Trace) -> list[Node]:
    """The inputs, a node for each group of operations, and the outputs, in that order."""
    groups: list[list[Operation]] = [[] for _ in traced.inputs]
    feeding = collections.defaultdict[int, list[int]](list)
    # For each value, the place in `groups` of the one that makes it.
    maker = {value: place for place, value in enumerate(traced.inputs)}
    first_open = len(groups)  # Operations join only groups made since the last change of layer.
    previous: Run | None = None
    for operation in traced.operations:
        sources = [maker[value] for value in operation.inputs if value in maker]
        if operation.run is not previous:
            first_open, previous = len(groups), operation.run
        if not operation.run.has_children:
            place = first_open
        elif not sources or not operation.outputs:
            continue  # It works on weights or constants alone, or only prints.
        elif operation.mark:
            maker[operation.outputs[0]] = sources[0]
            continue
        else:
            place = max(sources) if max(sources) >= first_open else len(groups)
        if place == len(groups):
            groups.append([])
        groups[place].append(operation)
        feeding[place] += [source for source in sources if source != place]
        maker.update(dict.fromkeys(operation.outputs, place))

    model = traced.runs[0]
    found = [Node("input", title, "", shape, ()) for title, shape in _ends("input", model.inputs)]
    found += (_node(groups[place], feeding[place]) for place in range(len(found), len(groups)))
    for (title, shape), value in zip(_ends("output", model.outputs), traced.outputs, strict=True):
        found.append(Node("output", title, "", shape, (maker[value],) if value in maker else ()))
    return found


def _ends(word: str, tree: Any) -> list[tuple[str, str]]:
    return [
        (printable(word + jax.tree_util.keystr(keys)), shapes(leaf))
        for keys, leaf in jax.tree.leaves_with_path(tree)
    ]


def _node(operations: list[Operation], sources: list[int]) -> Node:
    run = operations[0].run
    kind, title, detail = "layer", run.path or "model", layer_type(run.layer)
    shape = shapes(run.outputs)
    if run.has_children:
        names = list(dict.fromkeys(each.equation.primitive.name for each in operations))
        kind, shape = "operations", shapes(operations[-1].equation.outvars[0].aval)
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES:] = ["..."]
        detail += ": " + ", ".join(names)
    elif isinstance(run.layer, ConvReluPool):
        kind, title = "fused", " + ".join([run.path, *run.layer.names[1:]])
        detail = "fused Conv, relu" if run.layer.pool is None else "fused Conv, relu, MaxPool"
    if (times := min(each.times for each in operations)) > 1:
        detail += f" ({times} runs)"
    distinct = tuple(dict.fromkeys(sources))
    return Node(kind, printable(title), printable(detail), printable(shape), distinct)


@dataclasses.dataclass(eq=False)
class Slot:
    """A place in a row, for a node or for an edge that passes through the row."""

    row: int
    width: float
    x: float = 0.0  # Of its middle.
    above: list["Slot"] = dataclasses.field(default_factory=list)
    below: list["Slot"] = dataclasses.field(default_factory=list)

    @property
    def top(self) -> float:
        return self.row * (_HEIGHT + _ROW_GAP)


def layout(
    widths: Sequence[float], sources: Sequence[Sequence[int]], gap: float
) -> tuple[list[Slot], list[list[Slot]]]:
    """A slot for each node, and for each edge the slots that it passes, both ends included.

    An edge that skips rows gets a thin slot in each of them, so that it crosses no node. Slots are
    ordered, then moved, towards the middle of their neighbours: Sugiyama's method at its plainest.
    """
    slots: list[Slot] = []
    edges: list[list[Slot]] = []
    for width, feeding in zip(widths, sources, strict=True):
        slot = Slot(max((slots[source].row + 1 for source in feeding), default=0), width)
        for source in feeding:
            between = [Slot(row, 0) for row in range(slots[source].row + 1, slot.row)]
            edges.append([slots[source], *between, slot])
        slots.append(slot)
    for upper, lower in itertools.chain(*map(itertools.pairwise, edges)):
        upper.below.append(lower)
        lower.above.append(upper)

    rows: list[list[Slot]] = [[] for _ in range(max(slot.row for slot in slots) + 1)]
    for slot in dict.fromkeys(itertools.chain(slots, *edges)):
        rows[slot.row].append(slot)
    for sweep in range(_SWEEPS + 1):
        for row in rows[:: -1 if sweep % 2 else 1]:
            near = {slot: (slot.below if sweep % 2 else slot.above) or [slot] for slot in row}
            _place(row, {slot: fmean(other.x for other in near[slot]) for slot in row}, gap)
    for edge in edges:
        _straighten(edge[1:-1], rows, gap)
    return slots, edges


def _place(row: list[Slot], targets: dict[Slot, float], gap: float) -> None:
    """Moves each slot as near to its target as it can be without touching the next."""
    from scipy.optimize import isotonic_regression

    row.sort(key=lambda slot: round(targets[slot], 6))
    steps = ((left.width + right.width) / 2 + gap for left, right in itertools.pairwise(row))
    offsets = list(itertools.accumulate(steps, initial=0.0))
    shifts = isotonic_regression(np.array([targets[slot] for slot in row]) - offsets).x
    for slot, offset, shift in zip(row, offsets, shifts, strict=True):
        slot.x = offset + shift


def _straighten(passes: list[Slot], rows: list[list[Slot]], gap: float) -> None:
    """Makes a long edge vertical, if one of its slots has a place that suits them all."""
    others = [other for slot in passes for other in rows[slot.row] if other is not slot]
    for x in [slot.x for slot in passes]:
        if all(abs(x - other.x) >= (other.width + gap) / 2 for other in others):
            for slot in passes:
                slot.x = x
            return


def _figure(graph: tuple[Node, ...]) -> Any:
    from matplotlib import figure, patches
    from rich.cells import cell_len

    labels = [(n.title, f"{n.detail} \u2192 {n.shape}" if n.detail else n.shape) for n in graph]
    widths = [_LETTER * max(map(cell_len, label)) + 3 * _PADDING for label in labels]
    slots, edges = layout(widths, [node.sources for node in graph], _GAP)
    everything = [*slots, *(slot for edge in edges for slot in edge)]
    left = min(slot.x - slot.width / 2 for slot in everything) - _GAP
    right = max(slot.x + slot.width / 2 for slot in everything) + _GAP
    bottom = max(slot.top for slot in slots) + _HEIGHT + _GAP

    page = figure.Figure(figsize=((right - left) / 72, (bottom + _GAP) / 72))
    axes = page.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, -_GAP))
    axes.set_axis_off()
    style: Any = {"edgecolor": "#444444", "linewidth": 0.8}
    font: Any = {"family": ["DejaVu Sans Mono", "monospace"], "size": _FONT_SIZE, "color": "black"}
    for edge in edges:
        axes.add_artist(
            patches.FancyArrowPatch(
                path=_curve(edge), arrowstyle="-|>", mutation_scale=9, facecolor="#444444", **style
            )
        )
    for node, label, slot in zip(graph, labels, slots, strict=True):
        corner, color = (slot.x - slot.width / 2, slot.top), _COLORS.get(node.kind, "#eeeeee")
        axes.add_artist(
            patches.FancyBboxPatch(
                corner, slot.width, _HEIGHT, "round,pad=0,rounding_size=4", fc=color, **style
            )
        )
        for line, (text, weight) in enumerate(zip(label, ("bold", "normal"), strict=True)):
            y = slot.top + _PADDING + (line + 0.78) * _LINE
            axes.text(slot.x, y, text, weight=weight, ha="center", **font)
    return page


def _curve(edge: list[Slot]) -> Any:
    """Straight down through the rows that it skips, and bent only between rows."""
    from matplotlib.path import Path as Curve

    points, codes = [], [Curve.MOVETO]
    for upper, lower in itertools.pairwise(edge):
        start, end = _port(upper, upper.below, lower), _port(lower, lower.above, upper)
        high, low = upper.top + _HEIGHT, lower.top
        bent = low - 6  # The arrow's head sits on a straight piece.
        middle = (high + bent) / 2
        points += [(start, high), (start, middle), (end, middle), (end, bent), (end, low)]
        codes += [Curve.CURVE4] * 3 + [Curve.LINETO] * 2
    return Curve(points, codes[:-1])


def _port(slot: Slot, neighbours: list[Slot], other: Slot) -> float:
    """Where on a box's side the edge to `other` attaches: edges are spread, in their order."""
    place = sorted(neighbours, key=lambda neighbour: neighbour.x).index(other)
    return slot.x + slot.width * ((place + 1) / (len(neighbours) + 1) - 0.5)
