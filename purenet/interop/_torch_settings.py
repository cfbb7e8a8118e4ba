"""Finds the settings whose default here is not PyTorch's. The file holds none, so we ask."""

from collections.abc import Iterator

import jax

from purenet import layers
from purenet.kernels._window import Padding, Sizes, per_axis, reach, sliding, transposed_padding
from purenet.layers._example_norm import Unstated
from purenet.layers._layer import Function
from purenet.layers._tracing import Run


def setting_problems(run: Run) -> Iterator[str]:
    layer, where = run.layer, run.path or run.layer.kind
    if isinstance(getattr(layer, "epsilon", None), Unstated):
        theirs = "1.1920929e-7" if isinstance(layer, layers.RMSNorm) else "1e-5"
        yield (
            f"{where} leaves epsilon at 1e-6, where PyTorch's default is {theirs}; "
            f"write epsilon={theirs}, or the value that the network was trained with"
        )
    if isinstance(layer, Function) and layer.function is jax.nn.gelu:
        yield (
            f"{where} approximates with tanh, where PyTorch's default is exact; write "
            "functools.partial(jax.nn.gelu, approximate=False), or True if it was trained so"
        )
    if isinstance(layer, layers.ConvTranspose):
        yield from _transposed_padding(layer, where)
    elif isinstance(layer, layers.Conv):
        yield from _padding(run, layer.kernel_size, layer.strides, layer.padding, layer.dilation)
    elif isinstance(layer, layers.MaxPool | layers.AvgPool):
        yield from _padding(run, layer.window, layer.strides or layer.window, layer.padding, 1)


def _padding(
    run: Run, size: tuple[int, ...], strides: Sizes, padding: Padding, dilation: Sizes
) -> Iterator[str]:
    """With a stride, "SAME" depends on the input's size, and PyTorch's padding does not."""
    layer, where = run.layer, run.path or run.layer.kind
    window = sliding(where, run.inputs.shape[1:-1], size, strides, padding, dilation)
    axes = list(zip(window.reach, window.strides, window.padding, strict=True))
    if _is_same(padding) and any(extent > 1 and step > 1 for extent, step, _ in axes):
        usual = tuple(
            pair if step == 1 else (extent // 2 if extent % 2 else max(extent - step, 0) // 2,) * 2
            for extent, step, pair in axes
        )
        yield (
            f'{where} pads {window.padding} with "SAME" at this stride, where PyTorch pads {usual} '
            f"as a rule, and alike for inputs of every size; write padding={usual}, or the padding "
            "that the network was trained with"
        )
    is_unstated = isinstance(layer, layers.AvgPool) and layer.count_include_pad is None
    if is_unstated and window.padded != window.input:
        yield (
            f"{where} leaves its padding out of the mean, where PyTorch's default counts it; "
            "write count_include_pad=True, or False if the network was trained so"
        )


def _transposed_padding(layer: layers.ConvTranspose, where: str) -> Iterator[str]:
    """PyTorch pads both ends alike, and its output_padding adds to the end only."""
    if not _is_same(layer.padding):
        return
    rank = len(layer.kernel_size)
    extents = reach(layer.kernel_size, per_axis(where, "dilation", layer.dilation, rank))
    axes = zip(extents, per_axis(where, "strides", layer.strides, rank), strict=True)
    ours = tuple(transposed_padding("SAME", *axis) for axis in axes)
    if ours != (theirs := tuple((min(pair), max(pair)) for pair in ours)):
        yield (
            f'{where} pads {ours} with "SAME" at this stride, where PyTorch pads {theirs}; '
            f"write padding={theirs}, or padding={ours} if the network was trained so"
        )


def _is_same(padding: Padding) -> bool:
    return isinstance(padding, str) and padding.upper() == "SAME"
