"""Shapes, counts and tables as text. Users' names stay text, in a terminal and in HTML."""

import html
import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from purenet.layers import Layer
from purenet.layers.extend import Function
from purenet.text import printable

WIDTH = 80


def layer_type(layer: Layer) -> str:
    return layer.kind if isinstance(layer, Function) else type(layer).__name__


def shapes(tree: Any) -> str:
    """`8x28x28x1`, or `(8x10, 8x3)` for several arrays."""
    if hasattr(tree, "shape"):
        return "x".join(map(str, tree.shape)) or "scalar"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{name}: {shapes(part)}" for name, part in tree.items()) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(shapes, tree)) + ")"
    return "None" if tree is None else type(tree).__name__


def rounded(value: float, unit: str = "") -> str:
    """Three digits and an SI prefix: `1.25 MB`."""
    value = float(f"{value:.3g}")
    power = next((power for power in range(6) if value < 1000 ** (power + 1)), 6)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}".strip()


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> str:
    """At most `WIDTH` columns. The last `numbers` columns are flush right, and never folded."""
    from rich import box, console, table, text  # Late: importing purenet must stay quick.

    rule = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    grid = table.Table(box=rule, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in header[:-numbers]:
        grid.add_column(title, overflow="fold")
    for title in header[-numbers:]:
        grid.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(text.Text(printable(cell, sys.stdout)) for cell in row))
    page = io.StringIO()
    console.Console(
        file=page, width=WIDTH, height=25, color_system=None, force_jupyter=False
    ).print(grid)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def html_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numbers: int, notes: Sequence[str]
) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ["left"] * (len(cells) - numbers) + ["right"] * numbers
        return "".join(
            f'<{tag} style="text-align: {side}"><code>{html.escape(printable(cell))}</code></{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    return (
        f"<table><thead><tr>{line('th', header)}</tr></thead><tbody>{body}</tbody></table>"
        f"<p>{'<br>'.join(map(html.escape, notes))}</p>"
    )
