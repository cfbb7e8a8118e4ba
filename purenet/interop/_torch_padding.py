"""Finds the layers whose "SAME" padding is one that PyTorch's modules do not have."""

from purenet import layers
from purenet.kernels._window import per_axis, reach, sliding, transposed_padding
from purenet.layers._tracing import Run


def padding_problem(run: Run) -> str | None:
    """With a stride, "SAME" pads more at the end, and PyTorch pads both ends alike."""
    layer = run.layer
    if isinstance(layer, layers.Conv | layers.ConvTranspose):
        size, strides, dilation = layer.kernel_size, layer.strides, layer.dilation
    elif isinstance(layer, layers.MaxPool | layers.AvgPool):
        size, strides, dilation = layer.window, layer.strides or layer.window, 1
    else:
        return None
    if not isinstance(layer.padding, str) or layer.padding.upper() != "SAME":
        return None
    steps = per_axis(run.path, "strides", strides, len(size))
    extents = reach(size, per_axis(run.path, "dilation", dilation, len(size)))
    if isinstance(layer, layers.ConvTranspose):
        ours = tuple(transposed_padding("SAME", *axis) for axis in zip(extents, steps, strict=True))
        # Its output_padding adds to the end only.
        theirs = tuple((min(pair), max(pair)) for pair in ours)
    else:
        ours = sliding(run.path, run.inputs.shape[1:-1], size, steps, "SAME", dilation).padding
        theirs = tuple(
            (low, high) if step == 1 or (low == high and extent % 2 == 0) else (extent // 2,) * 2
            for (low, high), step, extent in zip(ours, steps, extents, strict=True)
        )
    if ours == theirs:
        return None
    return (
        f'{run.path or layer.kind} pads {ours} with "SAME" at this stride, where PyTorch pads '
        f"{theirs}; write padding={theirs}, or padding={ours} if the network was trained so"
    )
