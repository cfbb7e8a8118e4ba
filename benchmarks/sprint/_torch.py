"""tuomaso's recipe from train_mnist_fast, with fused Adam and the data on the device.

As a program, `python -m benchmarks.sprint._torch FILE DEVICE`, it trains and tests once.
"""

import itertools
import sys

import torch
from torch import nn

from benchmarks import _torch_device
from benchmarks._worker import Turns
from benchmarks.sprint import _digits

_BATCH, _PEAK_RATE, _BETAS = 256, 0.01, (0.7, 0.9)
_MEAN, _DEVIATION = 0.1307, 0.3081  # MNIST's.
Pair = tuple[torch.Tensor, torch.Tensor]


def run(turns: Turns, *, file: str, channels_last: bool, on_gpu: bool) -> None:
    device = _torch_device.prepare(turns, on_gpu=on_gpu)
    train, test = _load(file, device, channels_last)
    turns.start()
    for turn in itertools.count():
        model = _trained(train, _digits.seed_of(turn), channels_last)
        _torch_device.wait(device)
        turns.report(turns.stop(), _torch_device.facts(device), accuracy=_accuracy(model, test))


def _load(file: str, device: str, channels_last: bool) -> list[Pair]:
    pairs = []
    for pictures, labels in _digits.read(file):
        x = torch.from_numpy(pictures).to(device).sub_(_MEAN).div_(_DEVIATION)
        y = torch.from_numpy(labels).to(device).long()
        # With one channel, only the strides tell the layout.
        pairs.append((x.permute(0, 3, 1, 2) if channels_last else x.squeeze(3).unsqueeze(1), y))
    return pairs


def _trained(data: Pair, seed: int, channels_last: bool) -> nn.Module:
    """One epoch in the stored order, as the recipe has it."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(800, 256), nn.ReLU(inplace=True), nn.Linear(256, 10)),
    ).to(data[0].device)
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
    batches = _batches(data)
    optimizer = torch.optim.Adam(model.parameters(), betas=_BETAS, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _PEAK_RATE, total_steps=len(batches), cycle_momentum=False
    )
    for pictures, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        optimizer.step()
        schedule.step()
    return model


def _accuracy(model: nn.Module, data: Pair) -> float:
    with torch.inference_mode():
        right = sum(int((model(x).argmax(1) == labels).sum()) for x, labels in _batches(data))
    return right / len(data[1])


def _batches(data: Pair) -> list[Pair]:
    return list(zip(data[0].split(_BATCH), data[1].split(_BATCH), strict=True))


def main(file: str, device: str) -> None:
    train, test = _load(file, device, channels_last=True)
    print(_accuracy(_trained(train, seed=0, channels_last=True), test))


if __name__ == "__main__":
    main(*sys.argv[1:])
