"""PyTorch: fused Adam, data on the device, no DataLoader, and no wait within an epoch."""

from typing import Any

import torch
from torch import nn

from benchmarks import _torch_device
from benchmarks._worker import Turns
from benchmarks.step._job import RMSPROP_DECAY, RMSPROP_EPSILON, Job


class _FlattenChannelsLast(nn.Module):
    """A view of channels-last memory, which `nn.Flatten` would copy."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class _RowReader(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        # The others have one bias, so the second stays at zero.
        nn.init.zeros_(self.lstm.get_parameter("bias_hh_l0")).requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        _, (last, _) = self.lstm(images.squeeze(1))
        return last[0]


def make_optimizer(job: Job, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    if job.optimizer == "adam":
        return torch.optim.Adam(parameters, job.learning_rate, fused=True)
    return torch.optim.RMSprop(parameters, job.learning_rate, RMSPROP_DECAY, RMSPROP_EPSILON)


def build(layers: list[dict[str, Any]], *, channels_last: bool) -> nn.Sequential:
    model = nn.Sequential(*(_layer(layer, channels_last) for layer in layers))
    return model.to(memory_format=torch.channels_last) if channels_last else model


def _layer(layer: dict[str, Any], channels_last: bool) -> nn.Module:
    match layer:
        case {"kind": "lstm", "inputs": inputs, "outputs": outputs}:
            return _RowReader(inputs, outputs)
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


def run(turns: Turns, *, channels_last: bool, mode: str | None = None, **settings: Any) -> None:
    """`mode` is that of `torch.compile`, or None to run eagerly."""
    job = Job(**settings)
    # XLA flushes them too, and an LSTM's vanishing gradients would slow PyTorch alone. Threads
    # inherit the setting, so it comes first.
    torch.set_flush_denormal(job.recipe == "lstm")
    device = _torch_device.prepare(turns, on_gpu=job.on_gpu, deterministic=job.deterministic)
    if mode:
        torch.compiler.reset()  # Or an earlier job's programs would count against its limits.
    torch.manual_seed(0)
    images, labels = (torch.from_numpy(array).to(device) for array in job.random_data())
    labels = labels.long()
    # PyTorch imports its compiler with the first optimizer, and imports are nobody's compile time.
    model = build(job.layers, channels_last=channels_last).to(device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = make_optimizer(job, trained)

    def batch_loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = model(in_layout(images, channels_last=channels_last))
        return nn.functional.cross_entropy(logits, labels)

    turns.start()
    mean_loss = torch.compile(batch_loss, mode=mode, dynamic=False) if mode else batch_loss
    while True:
        for rows in torch.randperm(len(labels), device=device).split(job.batch_size):
            if mode == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            loss = mean_loss(images[rows], labels[rows])
            loss.backward()
            optimizer.step()
        _torch_device.wait(device)
        seconds = turns.stop()
        count = sum(parameter.numel() for parameter in trained)
        job.check(parameter_count=count, loss=loss.item())
        turns.report(seconds, _torch_device.facts(device))
