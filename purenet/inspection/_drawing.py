"""`draw`: a picture of the model's graph. Matplotlib renders it; no system program is needed."""

import dataclasses
import io
import itertools
import os
import unicodedata
from pathlib import Path
from typing import Any

from purenet.core import write_atomically
from purenet.inspection._graph import Node, nodes
from purenet.inspection._layout import Slot, layout
from purenet.layers.extend import LayerLike, trace

_FORMATS = ("svg", "png", "pdf")
_COLOURS = {"layer": "#dbe9f6", "fused": "#fde3b8", "operations": "#e2f0d9"}
# Lengths are in points.
_FONT_SIZE, _LETTER, _LINE, _PADDING, _GAP, _ROW_GAP = 9, 5.45, 12, 5, 18, 24
_HEIGHT = 2 * _LINE + 2 * _PADDING
_MOST_PIXELS = 2**15  # Along a side, which deep models would pass.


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

    pn.draw(model, images[:1]).save("model.svg")
    """
    return Drawing(tuple(nodes(trace(model, x, fused=True))))


def _figure(graph: tuple[Node, ...]) -> Any:
    from matplotlib import figure, patches

    labels = [(n.title, f"{n.detail} \u2192 {n.shape}" if n.detail else n.shape) for n in graph]
    widths = [max(map(_width, label)) + 3 * _PADDING for label in labels]
    slots, edges = layout(widths, [node.sources for node in graph], _GAP)
    everything = [*slots, *(slot for edge in edges for slot in edge)]
    left = min(slot.x - slot.width / 2 for slot in everything) - _GAP
    right = max(slot.x + slot.width / 2 for slot in everything) + _GAP
    bottom = max(map(_top, slots)) + _HEIGHT + _GAP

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
        corner, colour = (slot.x - slot.width / 2, _top(slot)), _COLOURS.get(node.kind, "#eeeeee")
        axes.add_artist(
            patches.FancyBboxPatch(
                corner, slot.width, _HEIGHT, "round,pad=0,rounding_size=4", fc=colour, **style
            )
        )
        for line, (text, weight) in enumerate(zip(label, ("bold", "normal"), strict=True)):
            y = _top(slot) + _PADDING + (line + 0.78) * _LINE
            axes.text(slot.x, y, text, weight=weight, ha="center", **font)
    return page


def _curve(edge: list[Slot]) -> Any:
    """Straight down through the rows that it skips, and bent only between rows."""
    from matplotlib.path import Path as Curve

    points, codes = [], [Curve.MOVETO]
    for upper, lower in itertools.pairwise(edge):
        start, end = _port(upper, upper.below, lower), _port(lower, lower.above, upper)
        high, low = _top(upper) + _HEIGHT, _top(lower)
        bent = low - 6  # The arrow's head sits on a straight piece.
        middle = (high + bent) / 2
        points += [(start, high), (start, middle), (end, middle), (end, bent), (end, low)]
        codes += [Curve.CURVE4] * 3 + [Curve.LINETO] * 2
    return Curve(points, codes[:-1])


def _port(slot: Slot, neighbours: list[Slot], other: Slot) -> float:
    """Where on a box's side the edge to `other` attaches: edges are spread, in their order."""
    place = sorted(neighbours, key=lambda neighbour: neighbour.x).index(other)
    return slot.x + slot.width * ((place + 1) / (len(neighbours) + 1) - 0.5)


def _top(slot: Slot) -> float:
    return slot.row * (_HEIGHT + _ROW_GAP)


def _width(text: str) -> float:
    return _LETTER * sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
