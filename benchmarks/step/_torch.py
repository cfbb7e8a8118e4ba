"""PyTorch: fused Adam, data on the device, no DataLoader, and no wait within an epoch."""

from typing import Any

import torch
from torch import nn

from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns
from benchmarks.step._job import Job


class _FlattenChannelsLast(nn.Module):
    """A view of channels-last memory, which `nn.Flatten` would copy."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def build(layers: list[dict[str, Any]], *, channels_last: bool) -> nn.Sequential:
    model = nn.Sequential(*(_layer(layer, channels_last) for layer in layers))
    return model.to(memory_format=torch.channels_last) if channels_last else model


def _layer(layer: dict[str, Any], channels_last: bool) -> nn.Module:
    match layer:
        case {"kind": "conv", "inputs": inputs, "outputs": outputs, "size": size}:
            return nn.Conv2d(inputs, outputs, size, padding=[side // 2 for side in size])
        case {"kind": "dense", "inputs": inputs, "outputs": outputs}:
            return nn.Linear(inputs, outputs)
        case {"kind": "max_pool", "size": size}:
            return nn.MaxPool2d(size)
        case {"kind": "dropout", "rate": rate}:
            return nn.Dropout(rate)
        case {"kind": "relu"}:
            return nn.ReLU(inplace=True)
        case {"kind": "flatten"}:
            return _FlattenChannelsLast() if channels_last else nn.Flatten()
    raise ValueError(f"unknown layer {layer}")


def in_layout(images: torch.Tensor, *, channels_last: bool) -> torch.Tensor:
    """images: (batch, height, width, 1). With one channel, only the strides tell the layout."""
    return images.permute(0, 3, 1, 2) if channels_last else images.squeeze(3).unsqueeze(1)


def run(turns: Turns, *, channels_last: bool, compiled: bool, **settings: Any) -> None:
    job = Job(**settings)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
        # JAX's default. PyTorch's own is tf32 for convolutions only; on a CPU, "high" may be bf16.
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    images, labels = (torch.from_numpy(array).to(device) for array in job.random_data())
    labels = labels.long()
    # PyTorch imports its compiler with the first optimizer, and imports are nobody's compile time.
    model = build(job.layers, channels_last=channels_last).to(device)
    optimizer = torch.optim.Adam(model.parameters(), job.learning_rate, fused=True)

    def batch_loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = model(in_layout(images, channels_last=channels_last))
        return nn.functional.cross_entropy(logits, labels)

    turns.start()
    mean_loss = torch.compile(batch_loss) if compiled else batch_loss
    while True:
        for rows in torch.randperm(len(labels), device=device).split(job.batch_size):
            optimizer.zero_grad()
            loss = mean_loss(images[rows], labels[rows])
            loss.backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds = turns.stop()
        count = sum(parameter.numel() for parameter in model.parameters())
        job.check(parameter_count=count, loss=loss.item())
        turns.report(seconds, _facts(device) | {"versions": {"torch": torch.__version__}})


def _facts(device: str) -> dict[str, Any]:
    if device == "cpu":
        return cpu_facts()
    return {"device": torch.cuda.get_device_name(), "peak_bytes": torch.cuda.max_memory_allocated()}
