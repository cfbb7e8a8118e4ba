"""`summary`: a model's layers with their shapes, parameters and FLOPs, as a table.

The other tools print their shapes, sizes and tables in the same way. Users' names stay text, in a
terminal and in HTML.
"""

import collections
import dataclasses
import html
import io
import math
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from purenet.core import jaxprs, unsharded
from purenet.kernels import primitive
from purenet.layers import Function, Layer, LayerLike, Run, trace
from purenet.text import printable

_HEADER = ("Path", "Layer", "Output", "Params", "FLOPs")
_WIDTH = 80


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One path. Counts are the layer's own, without its children's, so the rows add up."""

    layer: str
    output: Any
    """The shapes of its first run, as `ShapeDtypeStruct`s."""
    parameters: int
    flops: int
    """Of all its runs."""
    runs: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """A model's layers and totals, from `summary`.

    Print it, or leave it as a notebook cell's value.

    Attributes:
        rows: by path, where the model's own is "". A row has `layer`, `output`, `parameters`,
            `flops` and `runs`. It counts the layer's own, without its children's.
    """

    rows: dict[str, Row]
    input: Any
    parameters: int
    parameter_bytes: int
    state_values: int
    flops: int
    flops_are_exact: bool
    """False if a product sits in a while loop or a conditional, where it counts once."""

    def __repr__(self) -> str:
        notes = [line for note in self._notes() for line in textwrap.wrap(note, _WIDTH)]
        return "\n".join([text_table(_HEADER, self._cells(), 2), "", *notes])

    def _repr_html_(self) -> str:
        return html_table(_HEADER, self._cells(), 2, self._notes())

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("(input)", "", shapes(self.input), "", "")]
        for path, row in self.rows.items():
            if path or row.parameters or row.flops or len(self.rows) == 1:
                layer = row.layer if row.runs <= 1 else f"{row.layer} ({row.runs} runs)"
                parameters = f"{row.parameters:,}" if row.parameters else ""
                cost = rounded(row.flops) if row.flops else ""
                cells.append((path or "(model)", layer, shapes(row.output), parameters, cost))
        return cells

    def _notes(self) -> list[str]:
        size = rounded(self.parameter_bytes, "B")
        state = f"; {self.state_values:,} values of state" if self.state_values else ""
        notes = [
            f"{self.parameters:,} parameters ({size}){state}",
            f"{rounded(self.flops, 'FLOPs')} in products and convolutions, for this input",
        ]
        if not self.flops_are_exact:
            notes.append("The body of a while loop, and each branch of a conditional, counts once.")
        return notes


def summary(model: LayerLike, x: Any) -> Summary:
    """A table of the layers that inference runs. It traces the model, and computes nothing.

    FLOPs are two for each multiply-add of a matrix product or a convolution, for the whole batch.
    Elementwise work, pools and norms are left out. Shared weights count once. Each of their uses,
    and each step of a `scan`, adds to the FLOPs.

        print(pn.summary(model, images[:1]))

    Args:
        x: a batch of inputs, as arrays or `ShapeDtypeStruct`s.
    """
    traced = trace(model, x)
    costs, runs, exact = collections.Counter[str](), collections.Counter[str](), True
    for operation in traced.operations:
        cost = _flops(operation.equation)
        costs[operation.run.path] += operation.times * cost
        runs[operation.run.path] += operation.times * (operation.mark == ("out", 0))
        exact &= not (cost and operation.uncertain)
    first: dict[str, Run] = {}
    for run in traced.runs:
        first.setdefault(run.path, run)
    owned = traced.variables_by_layer(traced.params)
    rows = {
        path: Row(
            layer=layer_type(run.layer),
            output=run.outputs,
            parameters=_size(owned[path]),
            flops=costs[path],
            runs=runs[path],
        )
        for path, run in first.items()
    }
    return Summary(
        rows=rows,
        input=first[""].inputs,
        parameters=_size(traced.params),
        parameter_bytes=sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(traced.params)),
        state_values=_size(traced.state),
        flops=costs.total(),
        flops_are_exact=exact,
    )


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _flops(equation: Any) -> int:
    """The FLOPs of one equation. Our own ops count as their plain form, whichever path runs."""
    if equation.primitive is primitive:
        operands = unsharded([variable.aval for variable in equation.invars])
        plain_form = jax.make_jaxpr(equation.params["op"].reference)(*operands)
        return sum(map(_flops, jaxprs.own_equations(plain_form)))
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, result = (v.aval.shape for v in (*equation.invars, *equation.outvars))
    axes = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return 2 * math.prod(result) * math.prod(left[axis] for axis in axes[0][0])
    # A transposed convolution spreads its input out with zeros, which cost nothing.
    spread = max(equation.params["lhs_dilation"], default=1) > 1
    shape, order = (left, axes.lhs_spec) if spread else (result, axes.out_spec)
    return 2 * math.prod(shape) // shape[order[1]] * math.prod(right)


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
    """At most `_WIDTH` columns. The last `numbers` columns are flush right, and never folded."""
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
        file=page, width=_WIDTH, height=25, color_system=None, force_jupyter=False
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
