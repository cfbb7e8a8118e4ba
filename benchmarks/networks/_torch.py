"""PyTorch: fused Adam, data on the device, its fused attention, and no wait within a turn."""

import functools
from collections.abc import Callable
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


class _Flatten(nn.Module):
    """Flattens in the order of memory, since `nn.Flatten` would copy a channels-last tensor."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x if x.is_contiguous() else x.movedim(1, -1)).flatten(1)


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
        case "flatten", outs:
            return _Flatten(), outs
        case "dropout", rate:
            return nn.Dropout(rate), ins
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


def batches_of(
    inputs: torch.Tensor, rank: int, *, channels_last: bool
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function from row numbers to those inputs, with the channels where PyTorch wants them."""
    if rank and channels_last:
        return lambda rows: inputs.index_select(0, rows).movedim(-1, 1)
    stored = inputs.movedim(-1, 1).contiguous() if rank else inputs
    return lambda rows: stored.index_select(0, rows)


def run(turns: Turns, *, channels_last: bool, mode: str | None = None, **settings: Any) -> None:
    """`mode` is that of `torch.compile`, or None to run eagerly."""
    job = Job(**settings)
    torch.set_flush_denormal(True)  # As XLA does. Threads inherit it, so it comes first.
    device = _torch_device.prepare(turns, on_gpu=job.on_gpu, deterministic=bool(job.deterministic))
    if mode:
        torch.compiler.reset()  # Or an earlier job's programs would count against its limits.
    torch.manual_seed(0)
    model = build(job).to(device)
    if channels_last := channels_last and job.rank > 1:
        model.to(memory_format=torch.channels_last if job.rank == 2 else torch.channels_last_3d)
    inputs, labels = (torch.from_numpy(array).to(device) for array in job.random_data())
    take, labels = batches_of(inputs, job.rank, channels_last=channels_last), labels.long()
    batch = take(torch.arange(job.batch_size, device=device))
    # PyTorch imports its compiler with the first optimizer, and imports are nobody's compile time.
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def logits(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
            return model(x)

    def mean_loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        scores = logits(x).movedim(1, -1) if job.rank else logits(x)
        return functional.cross_entropy(scores.flatten(0, -2).float(), y.flatten())

    @torch.no_grad()
    def infer() -> None:
        begin_step()
        compiled_logits(batch)
        _torch_device.wait(device)

    compiled: Any = functools.partial(torch.compile, mode=mode, dynamic=False, disable=not mode)
    compiled_logits, compiled_loss, facts = compiled(logits), compiled(mean_loss), None
    begin_step = torch.compiler.cudagraph_mark_step_begin if mode else lambda: None
    turns.start()
    while True:
        model.train()
        for rows in torch.randperm(len(labels), device=device).split(job.batch_size):
            begin_step()
            optimizer.zero_grad()
            loss = compiled_loss(take(rows), labels[rows])
            loss.backward()
            optimizer.step()
        _torch_device.wait(device)
        seconds = turns.stop()
        facts = facts or _torch_device.facts(device)  # The peak memory is the first turn's.
        job.check(parameter_count=parameter_count(model), loss=loss.item())
        model.eval()
        turns.report(seconds, facts, **job.time_inference(infer))
