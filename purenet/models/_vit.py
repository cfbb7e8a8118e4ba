"""transformers' vision transformer."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.data import Normalization
from purenet.layers import Conv, Dense, Dropout, LayerNorm, MultiHeadAttention, Scope
from purenet.models._family import ACTIVATIONS, MOST_SIDE, PREPROCESSOR, Block, Config, Family

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


class ViT(Family):
    """A vision transformer. The fields are the config's settings, and ViT-Base's values.

    x: normalized images, (batch, image_size, image_size, num_channels) -> (batch, classes).
    With `classes=0` it has no head, and gives the features of the class token.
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

    MODEL_TYPE = "vit"
    ARCHITECTURES = ("ViTForImageClassification", "ViTModel")
    CHOICES: ClassVar = {"hidden_act": tuple(ACTIVATIONS)}
    LIMITS: ClassVar = {"image_size": MOST_SIDE, "patch_size": MOST_SIDE}
    INERT = (*Family.INERT, "encoder_stride", "pooler_act", "pooler_output_size")
    DEPTH = "num_hidden_layers"
    NAMES: ClassVar = {
        "patches": "vit.embeddings.patch_embeddings.projection",
        "class_token": "vit.embeddings.cls_token",
        "positions": "vit.embeddings.position_embeddings",
        "block_*": "vit.encoder.layer.*",
        "*/attention_norm": "*.layernorm_before",
        "*/query": "*.attention.query",
        "*/key": "*.attention.key",
        "*/value": "*.attention.value",
        "*/out": "*.output.dense",
        "*/mlp_norm": "*.layernorm_after",
        "*/up": "*.intermediate.dense",
        "*/down": "*.output.dense",
        "norm": "vit.layernorm",
    }
    HEAD = "classifier"
    PREFIX = "vit."
    UNUSED = ("pooler", "vit.pooler")  # ViTModel's, which no classifier reads.
    BESIDE = (PREPROCESSOR,)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        if jnp.shape(x)[1:] != (shape := self.example.shape[1:]):
            raise ValueError(
                f"expected a batch of {shape} pictures, channels last, got {jnp.shape(x)}; "
                "pn.data.load(folder, **model.preprocessing) prepares them"
            )
        width, patch = self.hidden_size, _pair(self.patch_size)
        x = scope.run("patches", Conv(width, patch, strides=patch, padding="VALID"), x)
        x = x.reshape(len(x), x.shape[1] * x.shape[2], width)
        init = jax.nn.initializers.truncated_normal(0.02)
        token = scope.param("class_token", (1, 1, width), init).astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, width)), x], 1)
        x += scope.param("positions", (1, *x.shape[1:]), init).astype(x.dtype)
        attention = MultiHeadAttention(
            self.num_attention_heads,
            dropout_rate=self.attention_probs_dropout_prob,
            broadcast_dropout=False,
            use_bias=self.qkv_bias,
        )
        norm, dropout = LayerNorm(epsilon=self.layer_norm_eps), Dropout(self.hidden_dropout_prob)
        up = Dense(self.intermediate_size)
        block = Block(norm, attention, up, self.hidden_act, dropout, out_bias=not self.qkv_bias)
        x = scope.run("dropout", dropout, x)
        for number in range(self.num_hidden_layers):
            x = scope.run(f"block_{number}", block, x)
        x = scope.run("norm", norm, x[:, 0])
        return scope.run("head", Dense(self.classes), x) if self.classes else x

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *_pair(self.image_size), self.num_channels), "float32")

    @property
    def names(self) -> Mapping[Any, str]:
        bias = {} if self.qkv_bias else {"*/out_bias": "*.attention.output.dense"}
        return {**super().names, **bias}

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The options with which `pn.data.load` prepares images as the publisher did."""
        if (given := json.loads(self.published).get(PREPROCESSOR)) is None:
            raise ValueError(f"this model came without a {PREPROCESSOR}, which would tell")
        height, width = _pair(self.image_size)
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
            value if isinstance(value, list) else [value] * self.num_channels
            for value in (moments if given.get("do_normalize", True) else (0, 1))
        )
        return {
            "size": (height, width),
            "crop": None,
            "interpolation": _FILTERS[given.get("resample", 2)],
            "channels": self.num_channels,
            "normalization": Normalization(tuple(mean), tuple(std)),
        }

    @classmethod
    def settings(cls, config: Config) -> Config:
        labels = config.get("id2label")
        return config | {"classes": config.get("num_labels", 2 if labels is None else len(labels))}


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)
