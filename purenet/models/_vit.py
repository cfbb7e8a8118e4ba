"""transformers' vision transformers: ViT and DINOv2."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.data import Normalization
from purenet.layers import Cast, Conv, Dense, Dropout, LayerNorm, Scope
from purenet.models import _family as family
from purenet.models._family import PREPROCESSOR, Attention, Block, Config, Family, Variant

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_DINOV2_NAMES = {
    "mask_token": "~embeddings.mask_token",
    "*/attention_norm": "*.norm1",
    "*/attention_scale": "*.layer_scale1.lambda1",
    "*/mlp_norm": "*.norm2",
    "*/up": "*.mlp.fc1",
    "*/down": "*.mlp.fc2",
    "*/mlp_scale": "*.layer_scale2.lambda1",
}
_DINOV2 = Variant(
    "Dinov2", "dinov2.", {"patch_size": 14, "layer_norm_eps": 1e-6}, names=_DINOV2_NAMES
)


class ViT(Family):
    """A vision transformer. The fields are the config's settings, and ViT-Base's values.

    x: normalized images, (batch, image_size, image_size, num_channels) -> (batch, classes).
    With `classes=0` it has no head, and gives the features of the class token.

    With `model_type="dinov2"` it takes images of any size, and its head also reads the mean of the
    patches. DINOv2's SwiGLU, registers and stochastic depth are not implemented.
    """

    classes: int = 1000
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-12
    image_size: int | tuple[int, int] = 224
    patch_size: int | tuple[int, int] = 16
    num_channels: int = 3
    qkv_bias: bool = True
    model_type: str = dataclasses.field(default="vit", kw_only=True)

    VARIANTS: ClassVar = {"vit": Variant("ViT", "vit."), "dinov2": _DINOV2}
    ENDINGS = ("ForImageClassification", "Model")
    FIXED: ClassVar = {
        **Family.FIXED,
        "drop_path_rate": (0,),
        "use_mask_token": (True,),
        "use_swiglu_ffn": (False,),
    }
    INERT = (*Family.INERT, "encoder_stride", "pooler_act", "pooler_output_size")
    INERT += ("layerscale_value", "out_features", "out_indices", "stage_names")  # DINOv2's.
    INERT += ("apply_layernorm", "reshape_hidden_states")  # Only its backbone reads these.
    LIMITS: ClassVar = {"image_size": family.MOST_SIDE, "patch_size": family.MOST_SIDE}
    NAMES: ClassVar = {
        "patches": "~embeddings.patch_embeddings.projection",
        "class_token": "~embeddings.cls_token",
        "positions": "~embeddings.position_embeddings",
        "block_*": "~encoder.layer.*",
        "*/attention_norm": "*.layernorm_before",
        "*/query": "*.attention.query",
        "*/key": "*.attention.key",
        "*/value": "*.attention.value",
        "*/out": "*.output.dense",
        "*/mlp_norm": "*.layernorm_after",
        "*/up": "*.intermediate.dense",
        "*/down": "*.output.dense",
        "norm": "~layernorm",
    }
    HEADS = ("classifier",)
    UNUSED = ("pooler", "vit.pooler")  # ViTModel's, which no classifier reads.
    BESIDE = (PREPROCESSOR,)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        x = scope.run("dropout", Dropout(self.hidden_dropout_prob), self._embedded(scope, x))
        heads, rate = self.num_attention_heads, self.attention_probs_dropout_prob
        attention = Attention(heads, dropout_rate=rate, use_bias=self.qkv_bias)
        norm, dropout = LayerNorm(epsilon=self.layer_norm_eps), Dropout(self.hidden_dropout_prob)
        up = Dense(self.intermediate_size)
        block = Block(norm, attention, up, self.hidden_act, dropout, out_bias=not self.qkv_bias)
        if self.model_type == "dinov2":
            block = dataclasses.replace(block, dropout=None, layer_scale=True)
        for number in range(self.num_hidden_layers):
            x = scope.run(f"block_{number}", block, x)
        if self.model_type == "dinov2" and self.classes:
            x = scope.run("norm", norm, x)
            x = jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1)
        else:
            x = scope.run("norm", norm, x[:, 0])
        return scope.run("head", Dense(self.classes), x) if self.classes else x

    def _embedded(self, scope: Scope, x: jax.Array) -> jax.Array:
        """The class token and then the patches, with their positions added."""
        shape = self.example.shape
        is_dinov2 = self.model_type == "dinov2"
        first_fixed = 3 if is_dinov2 else 1  # DINOv2 takes any height and width.
        if jnp.shape(x)[first_fixed:] != shape[first_fixed:]:
            raise ValueError(
                f"expected a batch of {shape[1:]} pictures, channels last, got {jnp.shape(x)}; "
                "pn.data.load(folder, **model.preprocessing) prepares them"
            )
        width, patch = self.hidden_size, _pair(self.patch_size)
        x = Cast(self.compute).forward(scope, x) if self.compute else x
        x = scope.run("patches", Conv(width, patch, strides=patch, padding="VALID"), x)
        grid, trained = x.shape[1:3], (shape[1] // patch[0], shape[2] // patch[1])
        x = x.reshape(len(x), grid[0] * grid[1], width)
        init = jax.nn.initializers.truncated_normal(0.02)
        token = scope.param("class_token", (1, 1, width), init).astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, width)), x], 1)
        positions = scope.param("positions", (1, 1 + trained[0] * trained[1], width), init)
        x += (positions if grid == trained else _resized(positions, trained, grid)).astype(x.dtype)
        if is_dinov2:  # Only its pretraining reads this. It is kept for `save`.
            scope.param("mask_token", (1, width), jax.nn.initializers.zeros)
        return x

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *_pair(self.image_size), self.num_channels), "float32")

    @property
    def ending(self) -> str:
        return "Model" if self.model_type == "dinov2" and not self.classes else self.ENDINGS[0]

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The options with which `pn.data.load` prepares images as the publisher did."""
        if (given := json.loads(self.published).get(PREPROCESSOR)) is None:
            raise ValueError(f"this model came without a {PREPROCESSOR}, which would tell")
        (height, width), crop = _pair(self.image_size), None
        match given:
            case {
                "do_center_crop": True,
                "size": {"shortest_edge": int(edge)},
                "crop_size": {"height": int(side), "width": other},
            } if self.model_type == "dinov2" and other == side <= edge:
                height, width, crop = side, side, side / edge
                given |= {"do_center_crop": False, "size": None}
        square = [height] if height == width else []
        built = {
            "size": ({"height": height, "width": width}, [height, width], *square),
            "resample": tuple(_FILTERS),
            "do_resize": (True,),
            "do_center_crop": (False,),
            "do_pad": (False,),
            "do_rescale": (True,),
            "rescale_factor": (1 / 255,),
        }
        for key, values in built.items():
            if given.get(key) not in (None, *values):
                raise ValueError(
                    f"{key}={given[key]!r} in {PREPROCESSOR} is not implemented; "
                    "prepare the pictures yourself"
                )
        moments = given.get("image_mean", 0.5), given.get("image_std", 0.5)
        mean, std = (
            tuple(value) if isinstance(value, list) else (value,) * self.num_channels
            for value in (moments if given.get("do_normalize", True) else (0, 1))
        )
        return {
            "size": (height, width),
            "crop": crop,
            "interpolation": _FILTERS[given.get("resample", 2)],
            "channels": self.num_channels,
            "normalization": Normalization(mean, std),
        }

    @classmethod
    def settings(cls, config: Config) -> Config:
        if config.get("model_type") != "dinov2":
            return config | {"classes": family.count_labels(config)}
        width = int(config.get("hidden_size", 768) * config.pop("mlp_ratio", 4))
        classes = 0 if family.has_ending(config, "Model") else family.count_labels(config)
        return config | {"intermediate_size": width, "classes": classes}

    def to_config(self) -> Config:
        config = super().to_config()
        if self.model_type == "dinov2":
            ratio = config.pop("intermediate_size") / self.hidden_size
            config["mlp_ratio"] = int(ratio) if ratio.is_integer() else ratio
        return config

    def _optional_names(self) -> Mapping[str, str]:
        bias = {} if self.qkv_bias else {"*/out_bias": "*.attention.output.dense"}
        return {**super()._optional_names(), **bias}


def _resized(positions: jax.Array, old: tuple[int, int], new: tuple[int, ...]) -> jax.Array:
    """The positions for another grid of patches. The first is the class token's, and stays."""
    grid = positions[0, 1:].astype(jnp.float32).reshape(*old, -1)
    rows, columns = map(_bicubic, old, new)
    grid = jnp.einsum("yh,hwc,xw->yxc", rows, grid, columns, precision="highest")
    return jnp.concatenate([positions[:, :1], grid.reshape(1, -1, grid.shape[-1])], 1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's resize as a (new, old) matrix: a = -0.75, no antialiasing, and repeated edges."""
    taps = np.arange(-2, old + 2)
    d = abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - taps)
    near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2
    weights = np.select([d < 1, d < 2], [near, far])
    return (weights @ np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)
