"""PyTorch: eager, and channels-last."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks import _torch_device
from benchmarks._worker import Turns
from benchmarks.ops.cases import Case

_FOLDS = {"mul": torch.mul, "max": torch.maximum}


def form(case: Case, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    stride, padding = case.stride, case.padding
    match case.op:
        case "conv":
            return functional.conv2d(x, others[0], None, stride, padding)
        case "conv_transpose":  # Its padding crops the full result.
            crop = others[0].shape[-1] - 1 - padding
            return functional.conv_transpose2d(x, others[0], None, stride, crop)
        case "conv_relu_pool":
            y = functional.conv2d(x, others[0], others[1], stride, padding)
            return functional.max_pool2d(y.relu_(), case.window)
        case "max_pool":
            return functional.max_pool2d(x, case.window, stride, padding)
        case "avg_pool":
            return functional.avg_pool2d(x, case.window, stride, padding, count_include_pad=False)
        case "combine":
            return functools.reduce(_FOLDS[case.fold], others, x)
        case "attention":
            return functional.scaled_dot_product_attention(x, *others, is_causal=True)
        case "matmul":
            return x @ others[0]
        case "copy":
            return -x
    raise ValueError(f"unknown op {case.op}")


def program(case: Case, device: str) -> Callable[[], list[torch.Tensor]]:
    """Computes the result and any gradients, from the arrays that JAX's contenders get."""
    arrays = case.random_arrays()
    if case.op == "conv_transpose":  # PyTorch flips this kernel, and has its inputs first.
        arrays[1] = arrays[1][::-1, ::-1].transpose(2, 0, 1, 3)
    elif case.has_weights:
        arrays[1] = arrays[1].transpose(3, 0, 1, 2)
    *operands, cotangent = (_tensor(array, case, device) for array in arrays)
    for operand in operands:
        operand.requires_grad_(case.backward)

    def call() -> list[torch.Tensor]:
        result = form(case, *operands)
        gradients = torch.autograd.grad(result, operands, cotangent) if case.backward else ()
        return [result, *gradients]

    return call


def _tensor(array: np.ndarray, case: Case, device: str) -> torch.Tensor:
    """The array with PyTorch's order of axes, and its own order in memory."""
    tensor = torch.from_numpy(array.copy()).to(device, getattr(torch, case.dtype))
    if case.op == "attention":
        return tensor.transpose(1, 2)
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def run(turns: Turns, *, on_gpu: bool, **settings: Any) -> None:
    device = _torch_device.prepare(turns, on_gpu=on_gpu)
    call, facts = program(Case(**settings), device), _torch_device.facts(device)
    turns.start()
    turns.repeat(call, lambda _: _torch_device.wait(device), facts, on_gpu=on_gpu)
