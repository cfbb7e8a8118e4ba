"""`summary`: a model's layers with their shapes, parameters and FLOPs."""

import collections
import dataclasses
import math
import textwrap
from typing import Any

import jax

from purenet.core import unsharded
from purenet.inspection import _text
from purenet.kernels.extend import primitive
from purenet.layers.extend import LayerLike, Run, trace

_HEADER = ("Path", "Layer", "Output", "Params", "FLOPs")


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

    Print it, or leave it as a notebook cell's value. `rows` is by path; the model's own is "".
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
        notes = [line for note in self._notes() for line in textwrap.wrap(note, _text.WIDTH)]
        return "\n".join([_text.text_table(_HEADER, self._cells(), 2), "", *notes])

    def _repr_html_(self) -> str:
        return _text.html_table(_HEADER, self._cells(), 2, self._notes())

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("(input)", "", _text.shapes(self.input), "", "")]
        for path, row in self.rows.items():
            if path or row.parameters or row.flops or len(self.rows) == 1:
                layer = row.layer if row.runs <= 1 else f"{row.layer} ({row.runs} runs)"
                parameters = f"{row.parameters:,}" if row.parameters else ""
                cost = _text.rounded(row.flops) if row.flops else ""
                cells.append((path or "(model)", layer, _text.shapes(row.output), parameters, cost))
        return cells

    def _notes(self) -> list[str]:
        size = _text.rounded(self.parameter_bytes, "B")
        state = f"; {self.state_values:,} values of state" if self.state_values else ""
        notes = [
            f"{self.parameters:,} parameters ({size}){state}",
            f"{_text.rounded(self.flops, 'FLOPs')} in products and convolutions, for this input",
        ]
        if not self.flops_are_exact:
            notes.append("The body of a while loop, and each branch of a conditional, counts once.")
        return notes


def summary(model: LayerLike, x: Any) -> Summary:
    """A table of the layers that inference runs. It traces the model, and computes nothing.

    FLOPs are two for each multiply-add of a matrix product or a convolution, for the whole batch.
    Shared weights count once. Each of their uses, and each step of a `scan`, adds to the FLOPs.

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
            layer=_text.layer_type(run.layer),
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
        return sum(map(_flops, plain_form.eqns))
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
