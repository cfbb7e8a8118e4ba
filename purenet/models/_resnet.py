"""timm's ResNets. The layers have timm's names, but for the head."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from purenet.data import Normalization
from purenet.layers import (
    AvgPool,
    BatchNorm,
    Cast,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Layer,
    MaxPool,
    Scope,
    Sequential,
)
from purenet.models._family import MOST_SIDE, Config, Family

_DEPTHS = {  # Whether the blocks are bottlenecks, and how many each stage has.
    "10": (False, (1, 1, 1, 1)),
    "18": (False, (2, 2, 2, 2)),
    "34": (False, (3, 4, 6, 3)),
    "14": (True, (1, 1, 1, 1)),
    "26": (True, (2, 2, 2, 2)),
    "50": (True, (3, 4, 6, 3)),
    "101": (True, (3, 4, 23, 3)),
    "152": (True, (3, 8, 36, 3)),
    "200": (True, (3, 24, 36, 3)),
}
_VARIANTS: dict[str, Config] = {
    "": {},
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
    STEMS: ClassVar = {"timm": ""}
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
    CHOICES: ClassVar = {"stem_type": ("", "deep", "deep_tiered")}
    LIMITS: ClassVar = {"cardinality": MOST_SIDE, "base_width": MOST_SIDE}
    INERT = ("label_descriptions", "label_names", "num_features", "zero_init_last")
    DEPTH = "layers"
    HEADS = ("fc",)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        x = Cast(self.compute).forward(scope, x) if self.compute else x
        x = scope.run("conv1", self._stem(), x)
        x = jax.nn.relu(scope.run("bn1", BatchNorm(), x))
        x = scope.run("maxpool", MaxPool((3, 3), strides=2, padding=1), x)
        for stage, (count, planes) in enumerate(zip(self.layers, self.channels, strict=True)):
            blocks = [self._block(planes, 2 if stage and not n else 1, n) for n in range(count)]
            x = scope.run(f"layer{stage + 1}", Sequential(blocks), x)
        x = scope.run("global_pool", GlobalAvgPool(), x)
        x = scope.run("dropout", Dropout(self.drop_rate), x)
        return scope.run("head", Dense(self.classes), x) if self.classes else x

    def _stem(self) -> Layer:
        if not self.stem_type:
            return _conv(64, 7, 2)
        width = self.stem_width
        first = 3 * (width // 4) if self.stem_type == "deep_tiered" else width
        return Sequential([
            _conv(first, 3, 2, name="0"), BatchNorm(name="1"), jax.nn.relu,
            _conv(width, 3, name="3"), BatchNorm(name="4"), jax.nn.relu,
            _conv(2 * width, 3, name="6"),
        ])  # fmt: skip

    def _block(self, planes: int, stride: int, number: int) -> Layer:
        convs: tuple[Conv, ...] = (_conv(planes, 3, stride), _conv(planes, 3))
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
            raise ValueError(
                f"crop_mode={mode!r} is not implemented; prepare the pictures yourself"
            )
        mean, std = (
            _for_channels(given.get("mean", (0.485, 0.456, 0.406)), self.in_chans),
            _for_channels(given.get("std", (0.229, 0.224, 0.225)), self.in_chans),
        )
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
        return {
            "classes": settings.pop("num_classes", described.get("num_classes", 1000))
        } | settings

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


class Block(Layer):
    """Convolutions with a batch norm each, around which the input is added."""

    convs: tuple[Conv, ...]
    stride: int
    avg_down: bool

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        y = x
        for number, conv in enumerate(self.convs, 1):
            y = scope.run(f"conv{number}", conv, y if number == 1 else jax.nn.relu(y))
            y = scope.run(f"bn{number}", BatchNorm(), y)
        if self.stride > 1 or x.shape != y.shape:
            x = scope.run("downsample", self._shortcut(y.shape[-1]), x)
        return jax.nn.relu(x + y)

    def _shortcut(self, features: int) -> Layer:
        if not self.avg_down:
            return Sequential([_conv(features, 1, self.stride, name="0"), BatchNorm(name="1")])
        pool = [AvgPool((2, 2), ceil_mode=True, count_padding=False)] if self.stride > 1 else []
        return Sequential([*pool, _conv(features, 1, name="1"), BatchNorm(name="2")])


def _for_channels(values: Any, count: int) -> tuple[float, ...]:
    """As in timm, each channel gets the values' mean if these are for other channels."""
    values = np.atleast_1d(values)
    return tuple(values.tolist()) if len(values) == count else (float(values.mean()),) * count


def _conv(features: int, size: int, stride: int = 1, **options: Any) -> Conv:
    return Conv(
        features, (size, size), strides=stride, padding=size // 2, use_bias=False, **options
    )


def _architecture(name: str) -> Config:
    """The fields that one of timm's names stands for."""
    stem = f"(?P<depth>{'|'.join(_DEPTHS)})(?P<variant>[cdst]?)"
    for form in (f"resnet{stem}", f"wide_resnet{stem}_2", rf"resnext{stem}_(\d+)x(\d+)d"):
        if found := re.fullmatch(form, str(name)):
            bottleneck, layers = _DEPTHS[found["depth"]]
            fields = {"bottleneck": bottleneck, "layers": layers, **_VARIANTS[found["variant"]]}
            if name.startswith("resnext"):
                return fields | {"cardinality": int(found[3]), "base_width": int(found[4])}
            return fields | ({"base_width": 128} if name.startswith("wide") else {})
    raise ValueError(
        f"the architecture {name!r} is not implemented. Of timm's, purenet builds ResNets such as "
        "resnet18, resnet50d, wide_resnet50_2 and resnext50_32x4d; for another, write the model "
        "and use pn.load_torch"
    )
