"""PyTorch: fused Adam, data on the device, its fused attention, and no wait within a turn."""

import functools
import time
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks import _torch_device
from benchmarks._worker import Turns
from benchmarks.networks.catalogue import LEARNING_RATE, NETWORKS, Job, Part


class _Add(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self[0](x) + self[1](x)


class _Join(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, super().forward(x)], 1)


class _ChannelsLast(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Embed(nn.Embedding):
    def __init__(self, tokens: int, features: int, length: int) -> None:
        super().__init__(tokens, features)
        self.positions = nn.Parameter(torch.zeros(length, features))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return super().forward(tokens) + self.positions


class _Attention(nn.Module):
    def __init__(self, features: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.out = nn.Linear(features, 3 * features), nn.Linear(features, features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        operands = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(*operands.unbind(), is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class _LastOutput(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, carry = self[0](x)
        return (carry[0] if isinstance(carry, tuple) else carry)[0]


def build(job: Job) -> nn.Sequential:
    return _chain(job.parts, NETWORKS[job.network].example[-1], job.rank)[0]


def _chain(parts: list[Part], channels: int, rank: int) -> tuple[nn.Sequential, int]:
    chain = nn.Sequential()
    for part in parts:
        layer, channels = _layer(part, channels, rank)
        chain.append(layer)
    return chain, channels


def _layer(part: Part, ins: int, rank: int) -> tuple[nn.Module, int]:
    """The layer, and the channels that it gives."""

    def ranked(name: str, *settings: Any) -> nn.Module:
        return getattr(nn, f"{name}{rank}d")(*settings)

    match part:
        case "conv", outs, size, stride, groups, bias, gap:
            return ranked("Conv", ins, outs, size, stride, size // 2 * gap, gap, groups, bias), outs
        case "enlarge", outs, size:
            return nn.ConvTranspose2d(ins, outs, size, 2, size // 2 - 1), outs
        case "max_pool", size, stride:
            return ranked("MaxPool", size, stride, (size - 1) // 2), ins
        case "dense", outs:
            return nn.Linear(ins, outs), outs
        case "group_norm", groups:
            return nn.GroupNorm(groups, ins), ins
        case "embed", tokens, outs:
            return _Embed(tokens, outs, ins), outs
        case "attention", heads:
            return _Attention(ins, heads), ins
        case "lstm" | "gru" as kind, outs:
            return _LastOutput(getattr(nn, kind.upper())(ins, outs, batch_first=True)), outs
        case "add", body, shortcut:
            main, outs = _chain(body, ins, rank)
            return _Add([main, _chain(shortcut, ins, rank)[0]]), outs
        case "join", body:
            inner, outs = _chain(body, ins, rank)
            return _Join(*inner), ins + outs
        case "pointwise", body:
            inner, outs = _chain(body, ins, rank)
            return _ChannelsLast(*inner), outs
        case ("mean",):
            return nn.Sequential(ranked("AdaptiveAvgPool", 1), nn.Flatten()), ins
        case ("batch_norm",):
            return ranked("BatchNorm", ins), ins
    return {
        "layer_norm": nn.LayerNorm(ins),
        "relu": nn.ReLU(inplace=True),
        "gelu": nn.GELU("tanh"),
    }[part[0]], ins


def parameter_count(model: nn.Module) -> int:
    """Without the second biases of a recurrent layer's gates, which the others add to the first."""
    doubled = {nn.LSTM: 4, nn.GRU: 2}
    extra = sum(doubled[type(m)] * m.hidden_size for m in model.modules() if type(m) in doubled)
    return sum(parameter.numel() for parameter in model.parameters()) - extra


def run(turns: Turns, *, channels_last: bool, mode: str | None = None, **settings: Any) -> None:
    """`mode` is that of `torch.compile`, or None to run eagerly."""
    job = Job(**settings)
    torch.set_flush_denormal(True)  # As XLA does. Threads inherit it, so it comes first.
    device = _torch_device.prepare(turns, on_gpu=job.on_gpu)
    torch.manual_seed(0)
    model = build(job).to(device)
    inputs, labels = (torch.from_numpy(array).to(device) for array in job.random_data())
    if job.rank:
        layouts = {2: torch.channels_last, 3: torch.channels_last_3d} if channels_last else {}
        layout = layouts.get(job.rank, torch.contiguous_format)
        inputs = inputs.movedim(-1, 1).contiguous(memory_format=layout)
        model.to(memory_format=layout)
    batches = list(zip(inputs.split(job.batch_size), labels.long().chunk(job.steps), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def logits(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
            return model(x)

    def mean_loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        scores = logits(x).movedim(1, -1) if job.rank else logits(x)
        return functional.cross_entropy(scores.flatten(0, -2).float(), y.flatten())

    turns.start()
    compiled: Any = functools.partial(torch.compile, mode=mode, dynamic=False, disable=not mode)
    infer, loss_of = compiled(logits), compiled(mean_loss)
    while True:
        model.train()
        for x, y in batches:
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimizer.step()
        _torch_device.wait(device)
        seconds = turns.stop()
        job.check(parameter_count=parameter_count(model), loss=loss.item())
        model.eval()
        started = time.perf_counter()
        with torch.no_grad():
            for x, _ in batches:
                torch.compiler.cudagraph_mark_step_begin()
                infer(x)
                _torch_device.wait(device)
        inference = (time.perf_counter() - started) / job.steps
        turns.report(seconds, _torch_device.facts(device), inference=inference)
