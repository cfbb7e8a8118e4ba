"""The FLOPs of matrix products and convolutions: two for each multiply-add."""

import math
from typing import Any

import jax

from purenet.core import unsharded
from purenet.kernels.extend import primitive


def flops(equation: Any) -> int:
    """Of one JAX equation. Our own ops count as their plain form, whichever path will run."""
    if equation.primitive is primitive:
        operands = unsharded([variable.aval for variable in equation.invars])
        plain_form = jax.make_jaxpr(equation.params["op"].reference)(*operands)
        return sum(map(flops, plain_form.eqns))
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
