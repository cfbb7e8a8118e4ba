"""The networks, in terms that every library can read. Nothing here imports JAX or PyTorch."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Part = tuple[Any, ...]
"""A kind and its settings. Convolutions are padded by half their reach.

("conv", features, size, stride, groups, bias, dilation), ("enlarge", features, size) with stride 2,
("max_pool", size, stride), ("mean",) over positions, ("flatten", features), ("dense", features),
("dropout", rate), ("batch_norm",), ("group_norm", groups), ("layer_norm",), ("relu",), ("gelu",),
("embed", tokens, features) with learned positions, ("attention", heads) which is causal,
("lstm" or "gru", features) which gives its last output, ("add", parts, parts), ("join", parts)
which concatenates its input and their output, and ("pointwise", parts) for dense layers and norms
over the channels of images.
"""

RELU, BATCH_NORM, LAYER_NORM = ("relu",), ("batch_norm",), ("layer_norm",)
CLASSES, TOKENS = 10, 1024
LEARNING_RATE = 1e-4


@dataclasses.dataclass(frozen=True)
class Network:
    parts: Callable[[int], list[Part]]  # For a width.
    width: int
    example: tuple[int, ...]  # Channels last.
    labels: tuple[int, ...]  # Of one example.
    batch_size: int
    gpu_batch_size: int
    steps: int  # In a turn on a CPU, which should last a third of a second or more.
    gpu_steps: int = 10


def _conv(features: int, size: int, stride: int = 1, groups: int = 1) -> list[Part]:
    return [("conv", features, size, stride, groups, False, 1), BATCH_NORM]


def _biased(features: int, size: int, *, groups: int = 1, dilation: int = 1) -> Part:
    return "conv", features, size, 1, groups, True, dilation


def _pooled(width: int) -> list[Part]:
    pool: list[Part] = [RELU, ("max_pool", 2, 2), ("dropout", 0.25)]
    head: list[Part] = [("flatten", 7 * 7 * 2 * width), ("dense", CLASSES)]
    return [_biased(width, 3), *pool, _biased(2 * width, 3), *pool, *head]


def _wide(width: int) -> list[Part]:
    convolutions = [_biased(width, 3), RELU, _biased(2 * width, 3), RELU, ("max_pool", 2, 2)]
    head: list[Part] = [("flatten", 14 * 14 * 2 * width), ("dense", 4 * width), RELU]
    return [*convolutions, *head, ("dense", CLASSES)]


def _dense(width: int) -> list[Part]:
    return [*[("dense", width), RELU] * 24, ("dense", CLASSES)]


def _resnet(width: int, *, stem: bool) -> list[Part]:
    parts = [*_conv(width, 7, 2), RELU, ("max_pool", 3, 2)] if stem else [*_conv(width, 3), RELU]
    for stage in range(4):
        features = width << stage
        for stride in (2 if stage else 1, 1):
            body = [*_conv(features, 3, stride), RELU, *_conv(features, 3)]
            parts += [("add", body, _conv(features, 1, stride) if stride > 1 else []), RELU]
    return [*parts, ("mean",), ("dense", CLASSES)]


def _depthwise(width: int) -> list[Part]:
    """MobileNetV2's blocks, which widen fourfold here."""
    parts, channels = [*_conv(width, 3), RELU], width
    for features, stride in ((width, 2), (width, 1), (2 * width, 2), (2 * width, 1)):
        wide = 4 * channels
        body = [*_conv(wide, 1), RELU, *_conv(wide, 3, stride, wide), RELU, *_conv(features, 1)]
        parts += [("add", body, [])] if stride == 1 else body
        channels = features
    return [*parts, ("mean",), ("dense", CLASSES)]


def _grouped(width: int) -> list[Part]:
    """ResNeXt's blocks, with eight groups."""
    inner = [*_conv(width, 1), RELU, *_conv(width, 3, groups=8), RELU, *_conv(2 * width, 1)]
    blocks: list[Part] = [("add", inner, []), RELU] * 3
    return [*_conv(2 * width, 3, 2), RELU, *blocks, ("mean",), ("dense", CLASSES)]


def _convnext(width: int) -> list[Part]:
    dense = [LAYER_NORM, ("dense", 4 * width), ("gelu",), ("dense", width)]
    blocks: list[Part] = [("add", [_biased(width, 7, groups=width), ("pointwise", dense)], [])] * 3
    return [*_conv(width, 3, 2), *blocks, ("mean",), ("dense", CLASSES)]


def _dilated(width: int) -> list[Part]:
    blocks: list[Part] = [("add", [_biased(width, 3, dilation=2**n), RELU], []) for n in range(6)]
    return [_biased(width, 3), RELU, *blocks, ("mean",), ("dense", CLASSES)]


def _volumes(width: int) -> list[Part]:
    stages = ([*_conv(n * width, 3), RELU, ("max_pool", 2, 2)] for n in (1, 2, 4))
    return [*itertools.chain(*stages), ("mean",), ("dense", CLASSES)]


def _unet(width: int) -> list[Part]:
    def level(features: int, below: int) -> list[Part]:
        twice = [("conv", features, 3, 1, 1, False, 1), ("group_norm", 8), RELU] * 2
        if not below:
            return twice
        inner = [("max_pool", 2, 2), *level(2 * features, below - 1), ("enlarge", features, 2)]
        return [*twice, ("join", inner), *twice]

    return [*level(width, 2), _biased(CLASSES, 1)]


def _decoder(width: int) -> list[Part]:
    parts = [part for n in (4, 2, 1) for part in (("enlarge", n * width, 4), RELU)]
    return [*parts, _biased(CLASSES, 3)]


def _transformer(width: int) -> list[Part]:
    attention = [LAYER_NORM, ("attention", max(1, width // 64))]
    dense = [LAYER_NORM, ("dense", 4 * width), ("gelu",), ("dense", width)]
    blocks: list[Part] = [("add", attention, []), ("add", dense, [])] * 4
    return [("embed", TOKENS, width), *blocks, LAYER_NORM, ("dense", TOKENS)]


def _recurrent(kind: str, width: int) -> list[Part]:
    return [(kind, width), ("dense", CLASSES)]


RECIPES = ["pooled", "wide"]  # The networks of `mnist_cnn`'s recipes with these names.
NETWORKS = {
    "pooled": Network(_pooled, 32, (28, 28, 1), (), 128, 128, 40, gpu_steps=200),
    "wide": Network(_wide, 32, (28, 28, 1), (), 32, 32, 40, gpu_steps=200),
    "resnet18": Network(functools.partial(_resnet, stem=False), 64, (32, 32, 2), (), 32, 256, 2),
    "resnet18-224": Network(
        functools.partial(_resnet, stem=True), 64, (224, 224, 3), (), 8, 256, 2
    ),
    "depthwise": Network(_depthwise, 24, (32, 32, 2), (), 32, 1024, 10),
    "depthwise-7x7": Network(_convnext, 96, (32, 32, 2), (), 16, 512, 5),
    "grouped": Network(_grouped, 64, (32, 32, 2), (), 32, 1024, 5),
    "dilated-1d": Network(_dilated, 64, (1024, 8), (), 16, 512, 5),
    "volumes-3d": Network(_volumes, 16, (24, 24, 24, 1), (), 8, 128, 5),
    "unet": Network(_unet, 32, (64, 64, 3), (64, 64), 8, 128, 3),
    "decoder": Network(_decoder, 32, (4, 4, 256), (32, 32), 32, 1024, 10),
    "transformer-128": Network(_transformer, 256, (128,), (128,), 16, 256, 2),
    "transformer-1024": Network(_transformer, 256, (1024,), (1024,), 2, 32, 2),
    "lstm": Network(functools.partial(_recurrent, "lstm"), 128, (28, 28), (), 128, 1024, 20),
    "gru": Network(functools.partial(_recurrent, "gru"), 128, (28, 28), (), 128, 1024, 20),
    "dense-100m": Network(_dense, 2048, (2048,), (), 32, 1024, 3),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Adam on the mean cross-entropy of random labels. A turn is one shuffled epoch."""

    network: str
    width: int
    batch_size: int
    steps: int
    on_gpu: bool = False
    kernels: str = "auto"  # purenet's implementation.
    deterministic: bool | None = None  # On a GPU. None leaves each library at its default.
    infers: bool = False  # Whether each turn then also times inference.
    dtype: str = "float32"  # Of the arithmetic. The weights stay float32.
    parameter_count: int = 0

    @property
    def parts(self) -> list[Part]:
        return NETWORKS[self.network].parts(self.width)

    @property
    def rank(self) -> int:
        """The spatial axes of its convolutions, or 0 if it has none."""
        has_windows = self.parts[0][0] in ("conv", "enlarge")
        return len(NETWORKS[self.network].example) - 1 if has_windows else 0

    def random_data(self, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and labels, by default enough for a turn."""
        network, random = NETWORKS[self.network], np.random.default_rng(0)
        count = count or self.steps * self.batch_size
        labels = random.integers(0, CLASSES, (count, *network.labels), np.int32)
        if self.parts[0][0] == "embed":
            return random.integers(0, TOKENS, (count, *network.example), np.int32), labels
        return random.standard_normal((count, *network.example), np.float32), labels

    def time_inference(self, infer: Callable[[], object]) -> dict[str, float]:
        """The measures for a turn's report. `infer` computes one batch and waits for it."""
        if not self.infers:
            return {}
        started = time.perf_counter()
        for _ in range(self.steps):
            infer()
        return {"inference": (time.perf_counter() - started) / self.steps}

    def check(self, *, parameter_count: int, loss: float) -> None:
        """A time counts only for the right network, and only while it computes numbers."""
        if parameter_count != self.parameter_count:
            raise ValueError(f"it has {parameter_count:,} parameters, not {self.parameter_count:,}")
        if not math.isfinite(loss):
            raise ValueError(f"its loss is {loss}")
