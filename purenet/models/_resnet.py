"""timm's ResNets. The layers have timm's names, but for the head."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from purenet import layers as nn
from purenet.data import Normalization
from purenet.models._family import MOST_SIDE, Config, Family, Variant

# The blocks of each stage, by the depth in a name.
_BASIC = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
_BOTTLENECKS = {
    14: (1, 1, 1, 1),
    26: (2, 2, 2, 2),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_STAGES = _BASIC | _BOTTLENECKS
_STEMS: dict[str, Config] = {
    "c": {"stem_type": "deep", "stem_width": 32},
    "d": {"stem_type": "deep", "stem_width": 32, "avg_down": True},
    "s": {"stem_type": "deep"},
    "t": {"stem_type": "deep_tiered", "stem_width": 32, "avg_down": True},
}


class ResNet(Family):
    """A ResNet, a wide one or a ResNeXt. The fields are timm's arguments, and ResNet-18's values.

    x: normalized images of any size, (batch, height, width, in_chans) -> (batch, classes).
    With `classes=0` it has no head, and gives the pooled features.
    """

    classes: int = 1000
    bottleneck: bool = False
    layers: tuple[int, ...] = (2, 2, 2, 2)
    channels: tuple[int, ...] = (64, 128, 256, 512)
    cardinality: int = 1
    base_width: int = 64
    stem_type: str = ""
    stem_width: int = 64
    avg_down: bool = False
    in_chans: int = 3
    drop_rate: float = 0.0

    model_type = "timm"
    VARIANTS: ClassVar = {"timm": Variant("", "")}
    FIXED: ClassVar = {
        "act_layer": ("relu",),
        "block_reduce_first": (1,),
        "custom_load": (False,),
        "down_kernel_size": (1,),
        "drop_block_rate": (0,),
        "drop_path_rate": (0,),
        "global_pool": ("avg",),
        "label_offset": (0,),
        "output_stride": (32,),
        "replace_stem_pool": (False,),
    }
    INERT = ("label_descriptions", "label_names", "num_features", "zero_init_last")
    CHOICES: ClassVar = {"stem_type": ("", "deep", "deep_tiered")}
    LIMITS: ClassVar = {"cardinality": MOST_SIDE, "base_width": MOST_SIDE}
    DEPTH = "layers"
    HEADS = ("fc",)

    def forward(self, scope: nn.Scope, x: jax.Array) -> jax.Array:
        x = nn.Cast(self.compute).forward(scope, x) if self.compute else x
        x = scope.run("conv1", self._stem(), x)
        x = jax.nn.relu(scope.run("bn1", nn.BatchNorm(), x))
        x = scope.run("maxpool", nn.MaxPool((3, 3), strides=2, padding=1), x)
        for stage, (count, planes) in enumerate(zip(self.layers, self.channels, strict=True)):
            blocks = [self._block(planes, 2 if stage and not n else 1, n) for n in range(count)]
            x = scope.run(f"layer{stage + 1}", nn.Sequential(blocks), x)
        x = scope.run("global_pool", nn.GlobalAvgPool(), x)
        x = scope.run("dropout", nn.Dropout(self.drop_rate), x)
        return scope.run("head", nn.Dense(self.classes), x) if self.classes else x

    def _stem(self) -> nn.Layer:
        if not self.stem_type:
            return _conv(64, 7, 2)
        width = self.stem_width
        first = 3 * (width // 4) if self.stem_type == "deep_tiered" else width
        return nn.Sequential([
            _conv(first, 3, 2, name="0"), nn.BatchNorm(name="1"), jax.nn.relu,
            _conv(width, 3, name="3"), nn.BatchNorm(name="4"), jax.nn.relu,
            _conv(2 * width, 3, name="6"),
        ])  # fmt: skip

    def _block(self, planes: int, stride: int, number: int) -> nn.Layer:
        convs: tuple[nn.Conv, ...] = (_conv(planes, 3, stride), _conv(planes, 3))
        if self.bottleneck:
            width = planes * self.base_width // 64 * self.cardinality
            middle = _conv(width, 3, stride, groups=self.cardinality)
            convs = (_conv(width, 1), middle, _conv(4 * planes, 1))
        return Block(convs, stride, self.avg_down, name=str(number))

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, 64, 64, self.in_chans), "float32")

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The options with which `pn.data.load` prepares images as the publisher did."""
        given = self._published_config().get("pretrained_cfg", {})
        _, height, width = given.get("input_size", (3, 224, 224))
        if (mode := given.get("crop_mode", "center")) != "center":
            raise ValueError(f"crop_mode={mode!r} is not implemented; prepare the images yourself")
        mean = _for_channels(given.get("mean", (0.485, 0.456, 0.406)), self.in_chans)
        std = _for_channels(given.get("std", (0.229, 0.224, 0.225)), self.in_chans)
        return {
            "size": height if height == width else (height, width),
            "crop": given.get("crop_pct", 0.875),
            "interpolation": given.get("interpolation", "bicubic"),
            "channels": self.in_chans,
            "normalization": Normalization(mean, std),
        }

    @classmethod
    def settings(cls, config: Config) -> Config:
        described = config.pop("pretrained_cfg", None) or {}
        settings = _architecture(config.pop("architecture"))
        settings |= {key: described.get(key) for key in ("custom_load", "label_offset")}
        settings["in_chans"] = described.get("input_size", [3])[0]
        given = (config.pop("model_args", None) or {}).items()
        settings |= config | {key: value for key, value in given if value is not None}
        settings["classes"] = settings.pop("num_classes", described.get("num_classes", 1000))
        return settings

    @classmethod
    def with_classes(cls, config: Config, classes: Sequence[str]) -> Config:
        def rest(part: Config | None) -> Config:
            labels = ("num_classes", "label_names", "label_descriptions", "label_offset")
            return {key: value for key, value in (part or {}).items() if key not in labels}

        count = {"num_classes": len(classes)}
        described = {"pretrained_cfg": rest(config.get("pretrained_cfg")) | count}
        arguments = {"model_args": rest(config.get("model_args"))}
        return rest(config) | count | {"label_names": list(classes)} | described | arguments

    def to_config(self) -> Config:
        config = self._published_config()
        name = config.get("architecture")
        if name is None or _architecture(name)["bottleneck"] != self.bottleneck:
            name = "resnet50" if self.bottleneck else "resnet18"
        usual, fields = ResNet(self.classes, **_architecture(name)), self._fields()
        arguments = {k: v for k, v in (config.get("model_args") or {}).items() if k not in fields}
        arguments |= {k: getattr(self, k) for k in fields if getattr(self, k) != getattr(usual, k)}
        return config | {"architecture": name, "model_args": arguments}


class Block(nn.Layer):
    """Convolutions with a batch norm each, around which the input is added."""

    convs: tuple[nn.Conv, ...]
    stride: int
    avg_down: bool

    def forward(self, scope: nn.Scope, x: jax.Array) -> jax.Array:
        y = x
        for number, conv in enumerate(self.convs, 1):
            y = scope.run(f"conv{number}", conv, y if number == 1 else jax.nn.relu(y))
            y = scope.run(f"bn{number}", nn.BatchNorm(), y)
        if self.stride > 1 or x.shape != y.shape:
            x = scope.run("downsample", nn.Sequential(self._shortcut(y.shape[-1])), x)
        return jax.nn.relu(x + y)

    def _shortcut(self, features: int) -> list[nn.Layer]:
        if not self.avg_down:
            return [_conv(features, 1, self.stride, name="0"), nn.BatchNorm(name="1")]
        pool = [nn.AvgPool((2, 2), ceil_mode=True, count_padding=False)] if self.stride > 1 else []
        return [*pool, _conv(features, 1, name="1"), nn.BatchNorm(name="2")]


def _for_channels(values: Any, count: int) -> tuple[float, ...]:
    """As in timm, each channel gets the values' mean if these are for other channels."""
    values = np.atleast_1d(values)
    return tuple(values.tolist()) if len(values) == count else (float(values.mean()),) * count


def _conv(width: int, size: int, stride: int = 1, **more: Any) -> nn.Conv:
    return nn.Conv(width, (size, size), strides=stride, padding=size // 2, use_bias=False, **more)


def _architecture(name: str) -> Config:
    """The fields that one of timm's names stands for."""
    size = f"({'|'.join(map(str, _STAGES))})([cdst]?)"
    for form in (f"resnet{size}", f"wide_resnet{size}_2", rf"resnext{size}_(\d+)x(\d+)d"):
        if found := re.fullmatch(form, str(name)):
            depth, stem = int(found[1]), _STEMS.get(found[2], {})
            fields = {"bottleneck": depth in _BOTTLENECKS, "layers": _STAGES[depth], **stem}
            if name.startswith("resnext"):
                return fields | {"cardinality": int(found[3]), "base_width": int(found[4])}
            return fields | ({"base_width": 128} if name.startswith("wide") else {})
    raise ValueError(
        f"the architecture {name!r} is not implemented. Of timm's, purenet builds ResNets such as "
        "resnet18, resnet50d, wide_resnet50_2 and resnext50_32x4d; for another, write the model "
        "and use pn.load_torch"
    )
