"""`summary`: a model's layers with their shapes, parameters and FLOPs, as a table."""

import collections
import dataclasses
import html
import io
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from purenet.core import jaxprs, unsharded
from purenet.kernels import primitive
from purenet.layers import Function, Layer, LayerLike, trace
from purenet.text import printable

_WIDTH = 80


class Table:
    """Shows as a table with notes, in a terminal or a notebook. Users' names stay text in both."""

    def _table(self) -> tuple[dict[str, Any], list[tuple[str, ...]], list[str]]:
        """Returns the columns' titles, each with "left" or "right", the rows, and the notes."""
        raise NotImplementedError

    def __repr__(self) -> str:
        from rich import box, console, table, text  # Late: importing purenet must stay quick.

        columns, rows, notes = self._table()
        rule = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
        grid = table.Table(box=rule, show_edge=False, pad_edge=False, collapse_padding=True)
        for title, side in columns.items():
            grid.add_column(title, justify=side, overflow="fold", no_wrap=side == "right")
        for row in rows:
            grid.add_row(*(text.Text(printable(cell, sys.stdout)) for cell in row))
        page = io.StringIO()
        plain: Any = {"width": _WIDTH, "height": 25, "color_system": None, "force_jupyter": False}
        console.Console(file=page, **plain).print(grid)
        lines = [*page.getvalue().splitlines(), "", *(printable(n, sys.stdout) for n in notes)]
        return "\n".join(map(str.rstrip, lines))

    def _repr_html_(self) -> str:
        columns, rows, notes = self._table()

        def line(tag: str, cells: Iterable[str]) -> str:
            codes = (f"<code>{html.escape(printable(cell))}</code>" for cell in cells)
            pairs = zip(columns.values(), codes, strict=True)
            return "".join(f'<{tag} style="text-align: {s}">{code}</{tag}>' for s, code in pairs)

        head = f"<thead><tr>{line('th', columns)}</tr></thead>"
        body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
        remarks = "<br>".join(html.escape(printable(note)) for note in notes)
        return f"<table>{head}<tbody>{body}</tbody></table><p>{remarks}</p>"


@dataclasses.dataclass(frozen=True)
class Row:
    """One path of a `Summary`, which documents the fields."""

    layer: str
    output: Any
    parameters: int
    flops: int
    runs: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Summary(Table):
    """A model's layers and totals, from `summary`. Print it, or show it in a notebook.

    Attributes:
        rows: by path, where the model's own is "". A row has `layer`, `output` (the shapes of its
            first run), `parameters`, `flops` and `runs`. It counts the layer's own, without its
            children's, so the rows add up.
        flops_are_exact: False if a product sits in a while loop or a conditional, where it counts
            once.
    """

    rows: dict[str, Row]
    input: Any
    parameters: int
    parameter_bytes: int
    state_values: int
    flops: int
    flops_are_exact: bool

    def _table(self) -> tuple[dict[str, Any], list[tuple[str, ...]], list[str]]:
        columns = dict.fromkeys(("Path", "Layer", "Output"), "left")
        cells: list[tuple[str, ...]] = [("(input)", "", shapes(self.input), "", "")]
        for path, row in self.rows.items():
            if path or row.parameters or row.flops or len(self.rows) == 1:
                layer = row.layer if row.runs <= 1 else f"{row.layer} ({row.runs} runs)"
                parameters = f"{row.parameters:,}" if row.parameters else ""
                cost = rounded(row.flops) if row.flops else ""
                cells.append((path or "(model)", layer, shapes(row.output), parameters, cost))
        state = f"; {self.state_values:,} values of state" if self.state_values else ""
        notes = [
            f"{self.parameters:,} parameters ({rounded(self.parameter_bytes, 'B')}){state}",
            f"{rounded(self.flops, 'FLOPs')} in products and convolutions, for this input",
        ]
        if not self.flops_are_exact:
            notes.append("The body of a while loop, and each branch of a conditional, counts once.")
        return columns | {"Params": "right", "FLOPs": "right"}, cells, notes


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
    costs, runs = collections.Counter[str](), collections.Counter[str]()
    exact = True
    for operation in traced.operations:
        cost = _flops(operation.equation)
        costs[operation.run.path] += operation.times * cost
        runs[operation.run.path] += operation.times * (operation.mark == ("out", 0))
        exact &= not (cost and operation.uncertain)
    owned = traced.variables_by_layer(traced.params)
    rows: dict[str, Row] = {}
    for run in traced.runs:
        path, layer = run.path, layer_type(run.layer)
        if path not in rows:
            rows[path] = Row(layer, run.outputs, _size(owned[path]), costs[path], runs[path])
    return Summary(
        rows=rows,
        input=traced.runs[0].inputs,
        parameters=_size(traced.params),
        parameter_bytes=sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(traced.params)),
        state_values=_size(traced.state),
        flops=costs.total(),
        flops_are_exact=exact,
    )


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _flops(equation: Any) -> int:
    """Our own ops count as their plain form, whichever path runs."""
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
    """Returns `8x28x28x1`, or `(8x10, 8x3)` for several arrays."""
    if hasattr(tree, "shape"):
        return "x".join(map(str, tree.shape)) or "scalar"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{name}: {shapes(part)}" for name, part in tree.items()) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(shapes, tree)) + ")"
    return "None" if tree is None else type(tree).__name__


def rounded(value: float, unit: str = "") -> str:
    """Returns three digits and an SI prefix: `1.25 MB`."""
    value = float(f"{value:.3g}")
    power = next((power for power in range(6) if value < 1000 ** (power + 1)), 6)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}".strip()
