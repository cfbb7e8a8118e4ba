"""Sends each convolution op to the depthwise, the direct, the resident or the stepping kernels.

`tile` is how many images a block takes at one position, or for the depthwise how many rows.
"""

from collections.abc import Sequence
from typing import Any

from purenet.kernels._op import Arrays
from purenet.kernels.convolution import (
    gpu_depthwise,
    gpu_direct,
    gpu_resident,
    gpu_resident_weights,
    gpu_stepping,
    reference,
)
from purenet.kernels.convolution.gpu_parts import Result
from purenet.kernels.convolution.plan import Plan


def forward(plan: Plan, operands: Arrays, dtypes: Sequence[Any]) -> Arrays:
    """operands: x, the kernel, and for a fused op the bias and perhaps dropout's draws."""
    x, kernel, *fused = operands
    geometry = plan.geometry
    result = Result((len(x), *geometry.window.output, plan.outs), dtypes)
    if fused:
        result = Result(result.full_shape, dtypes, geometry.pool, geometry.drop, fused)
    if plan.family == "depthwise":
        return gpu_depthwise.convolve(plan.tile, plan, [x], kernel, result)
    if plan.family == "direct":
        return gpu_direct.forward(plan.tile, geometry.window, x, kernel, result)
    if plan.family == "resident":
        return gpu_resident.forward(plan.card, plan, x, kernel, result)
    return gpu_stepping.forward(plan.card, plan.tile, geometry.window, x, kernel, result)


def input_gradient(plan: Plan, operands: Arrays) -> Arrays:
    """operands: the kernel, the output's gradient, and behind a pool the winners."""
    kernel, *gradient = operands
    geometry = plan.geometry
    shape = (plan.batch, *geometry.window.input, plan.ins)
    result = Result(shape, [kernel.dtype], drop=geometry.drop)
    if plan.family == "depthwise":
        return gpu_depthwise.convolve(plan.tile, plan, gradient, kernel, result)
    if plan.family == "resident":
        return gpu_resident.input_gradient(plan.card, plan, kernel, gradient, result)
    return gpu_stepping.input_gradient(plan.card, plan.tile, geometry, kernel, gradient, result)


def weight_gradients(plan: Plan, operands: Arrays) -> Arrays:
    """The kernel's gradient, and behind a pool the bias's.

    operands: x, the output's gradient, and behind a pool the winners.
    """
    x, *gradient = operands
    geometry = plan.geometry
    if plan.family == "depthwise":
        kernel, bias = gpu_depthwise.weight_gradients(plan.tile, plan, x, gradient)
    elif plan.family == "direct":
        kernel, bias = gpu_direct.weight_gradients(plan.tile, geometry, x, gradient)
    elif plan.family == "resident":
        kernel, bias = gpu_resident_weights.weight_gradients(plan.card, geometry, x, gradient)
    else:
        kernel = gpu_stepping.kernel_gradient(plan.card, plan.tile, geometry, x, gradient)
        bias = reference.bias_gradient(*gradient) if geometry.pool else kernel
    if geometry.drop:
        kernel, bias = map(geometry.drop.scaled, (kernel, bias))
    return (kernel.astype(x.dtype), bias)[: len(gradient)]
