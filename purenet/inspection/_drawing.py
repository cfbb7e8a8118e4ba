"""`draw`: a picture of the model's graph. Matplotlib renders it; no system program is needed.

The traced operations are grouped into nodes, and each node gets a cell of a grid.
"""

import collections
import dataclasses
import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from purenet.core import write_atomically
from purenet.inspection._summary import layer_type, shapes
from purenet.layers import ConvReluPool, LayerLike, Operation, Trace, trace
from purenet.text import printable

_MOST_NAMES = 4  # Of operations in a node's label.
_MOST_PIXELS = 2**15  # Along a side, which deep models would pass.
_COLORS = {"layer": "#dbe9f6", "fused": "#fde3b8", "operations": "#e2f0d9"}
_ROUNDED = "round,pad=0,rounding_size=4"
_STYLE: Any = {
    "text.usetex": False,
    "text.parse_math": False,
    "text.color": "black",
    "svg.fonttype": "none",
    "font.family": ["DejaVu Sans Mono", "monospace"],
    "font.size": 9,
    "patch.linewidth": 0.8,
}
_LETTER, _HEIGHT, _GAP = 5.45, 34, 26  # In points: a letter's width, a box's height, and a gap.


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
        if suffix not in ("svg", "png", "pdf"):
            raise ValueError(f"cannot tell the format of {path}; end it in .svg, .png or .pdf")
        write_atomically(path, _render(self.nodes, suffix))

    def __repr__(self) -> str:
        return f"<Drawing of {len(self.nodes)} nodes; write it with .save('model.svg')>"

    def _repr_svg_(self) -> str:
        return _render(self.nodes, "svg").decode()


def draw(model: LayerLike, x: Any) -> Drawing:
    """The graph of inference on x, with shapes, branches and fused ops. Only shapes are read.

    Layers are blue, fused ops orange, and a layer's own operations between its children green.

        pn.draw(model, images[:1]).save("model.svg")
    """
    return Drawing(tuple(_nodes(trace(model, x, fused=True))))


def _nodes(traced: Trace) -> list[Node]:
    """Returns the inputs, a node for each group of operations, and the outputs, in that order."""
    model = traced.runs[0]
    nodes = [Node("input", title, "", shape, ()) for title, shape in _ends("input", model.inputs)]
    # For each value, the place of the node that makes it.
    maker = {value: place for place, value in enumerate(traced.inputs)}
    for run, operations in itertools.groupby(traced.operations, lambda operation: operation.run):
        groups: dict[int, list[Operation]] = {}
        for operation in operations:
            sources = [maker[value] for value in operation.inputs if value in maker]
            if not run.has_children:
                place = len(nodes)
            elif not sources or not operation.outputs:
                continue  # It works on weights or constants alone, or only prints.
            elif operation.mark:
                maker[operation.outputs[0]] = sources[0]
                continue
            else:  # It joins the group that feeds it, unless a child has run since.
                place = max(sources) if max(sources) in groups else len(nodes) + len(groups)
            groups.setdefault(place, []).append(operation)
            maker.update(dict.fromkeys(operation.outputs, place))
        for place, group in groups.items():
            feeding = (maker.get(value, place) for operation in group for value in operation.inputs)
            nodes.append(_node(group, [source for source in feeding if source != place]))
    for (title, shape), value in zip(_ends("output", model.outputs), traced.outputs, strict=True):
        nodes.append(Node("output", title, "", shape, (maker[value],) if value in maker else ()))
    return nodes


def _ends(word: str, tree: Any) -> list[tuple[str, str]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(printable(word + jax.tree_util.keystr(keys)), shapes(leaf)) for keys, leaf in leaves]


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


def layout(sources: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Returns the row and the column of each node, as a log of commits places its branches.

    A node keeps its column down to the last node that reads it, so its edges cross no box.
    """
    rows: list[int] = []
    for feeding in sources:
        rows.append(max((rows[source] + 1 for source in feeding), default=0))
    free_from = [row + 1 for row in rows]
    for row, feeding in zip(rows, sources, strict=True):
        for source in feeding:
            free_from[source] = max(free_from[source], row)
    columns, taken_until = [0] * len(rows), collections.Counter[int]()
    for node in sorted(range(len(rows)), key=rows.__getitem__):
        wanted = itertools.chain(sorted(columns[s] for s in sources[node]), itertools.count())
        columns[node] = next(column for column in wanted if taken_until[column] <= rows[node])
        taken_until[columns[node]] = free_from[node]
    return list(zip(rows, columns, strict=True))


def _render(nodes: Sequence[Node], suffix: str) -> bytes:
    from matplotlib import figure, patches, rc_context  # Late: importing purenet must stay quick.
    from rich.cells import cell_len

    labels = [(n.title, f"{n.detail} \u2192 {n.shape}" if n.detail else n.shape) for n in nodes]
    widths = [_LETTER * max(map(cell_len, label)) + 15 for label in labels]
    cells = layout([node.sources for node in nodes])
    spans = [0.0] * (1 + max(column for _, column in cells))
    for (_, column), width in zip(cells, widths, strict=True):
        spans[column] = max(spans[column], width + _GAP)
    lefts = [0, *itertools.accumulate(spans)]
    tops = [(lefts[column] + spans[column] / 2, row * (_HEIGHT + _GAP)) for row, column in cells]
    bottom, file = max(y for _, y in tops) + _HEIGHT + _GAP, io.BytesIO()
    with rc_context(_STYLE):
        page = figure.Figure(figsize=(lefts[-1] / 72, (bottom + _GAP) / 72))
        axes = page.add_axes((0, 0, 1, 1), xlim=(0, lefts[-1]), ylim=(bottom, -_GAP))
        axes.set_axis_off()
        for node, (title, text), width, (x, y) in zip(nodes, labels, widths, tops, strict=True):
            for from_x, from_y in (tops[source] for source in node.sources):
                port = x + (from_x - x) / lefts[-1] * width / 2  # Each edge has its own head.
                axes.add_artist(_arrow(from_x, from_y, port, y))
            box = patches.FancyBboxPatch((x - width / 2, y), width, _HEIGHT, _ROUNDED)
            box.set(facecolor=_COLORS.get(node.kind, "#eeeeee"), edgecolor="#444444")
            axes.add_artist(box)
            axes.text(x, y + 0.42 * _HEIGHT, title, ha="center", weight="bold")
            axes.text(x, y + 0.78 * _HEIGHT, text, ha="center")
        dpi = min(144, _MOST_PIXELS / max(page.get_size_inches()))
        page.savefig(file, format=suffix, dpi=dpi, facecolor="white")
    return file.getvalue()


def _arrow(from_x: float, from_y: float, to_x: float, to_y: float) -> Any:
    """Joins two boxes, given by their tops. It runs straight down, and bends in the last gap."""
    from matplotlib import patches, path

    high, low = to_y - _GAP, to_y - 6  # The head sits on a straight piece.
    bend = [(from_x, high), (from_x, (high + low) / 2), (to_x, (high + low) / 2), (to_x, low)]
    codes = [path.Path.MOVETO, path.Path.LINETO, *[path.Path.CURVE4] * 3, path.Path.LINETO]
    line = path.Path([(from_x, from_y + _HEIGHT), *bend, (to_x, to_y)], codes)
    return patches.FancyArrowPatch(path=line, arrowstyle="-|>", mutation_scale=9, color="#444444")
