"""Llama, as transformers publishes it: Llama 1 to 3, TinyLlama, SmolLM."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.layers import Dense, Embed, Layer, MultiHeadAttention, RMSNorm, Scope, frequencies
from purenet.models._family import (
    ACTIVATIONS,
    GENERATION,
    MOST_BLOCKS,
    MOST_SIDE,
    Config,
    Family,
    check_size,
)

_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
}
"""The settings of each `rope_type`."""


class Llama(Family):
    """Tokens (batch, steps) to logits (batch, steps, vocab_size). The fields are `config.json`'s.

    Its layers are `tokens`, `block_0` and so on, `norm`, and `head` unless that is tied. A block
    has `attention_norm`, `attention`, `mlp_norm`, `gate`, `up` and `down`. `rope_scaling` is a
    dict whose "rope_type" is "linear" or "llama3".
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: Any = None
    attention_bias: bool = False
    attention_dropout: float | None = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    MODEL_TYPE = "llama"
    ARCHITECTURES = ("LlamaForCausalLM", "LlamaModel")
    FIXED: ClassVar = {
        **Family.FIXED,
        "is_decoder": (False, True),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
    }
    CHOICES: ClassVar = {"hidden_act": tuple(ACTIVATIONS)}
    LIMITS: ClassVar = {
        "num_hidden_layers": MOST_BLOCKS,
        "head_dim": MOST_SIDE,
        "max_position_embeddings": 2**31 - 1,
    }
    INERT = (*Family.INERT, "is_llama_config", "max_sequence_length", "pretraining_tp")
    PREFIX = "model."
    UNUSED = ("*rotary_emb.inv_freq",)
    BESIDE = (GENERATION,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_size("hidden_size // num_attention_heads", self._head_size, most=MOST_SIDE)
        scaling = dict(self.rope_scaling or ())
        needed = _SCALINGS.get(scaling.get("rope_type", ""))
        if scaling and (needed is None or scaling.keys() != {"rope_type", *needed}):
            built = "; ".join(f"{kind} with {sorted(_SCALINGS[kind])}" for kind in _SCALINGS)
            raise ValueError(
                f"rope_scaling or rope_parameters {scaling} is not implemented; its rope_type "
                f"may be default; {built}"
            )
        for name in needed or ():
            if not isinstance(value := scaling[name], numbers.Real) or not 0 < float(value) < 2**31:
                raise ValueError(f"rope_scaling's {name} must be in (0, 2 ** 31), got {value!r}")
        object.__setattr__(self, "rope_scaling", tuple(sorted(scaling.items())) or None)

    def forward(self, scope: Scope, tokens: Any) -> jax.Array:
        embed = Embed(self.vocab_size, self.hidden_size)
        x = scope.run("tokens", embed, tokens)
        if scope.decoding:  # Generation stops at the trained length. Training may go beyond it.
            scope.positions(tokens, self._longest)
        for number in range(self.num_hidden_layers):
            x = scope.run(f"block_{number}", Block(self), x)
        x = scope.run("norm", RMSNorm(epsilon=self.rms_norm_eps), x)
        if not self.tie_word_embeddings:
            return scope.run("head", Dense(self.vocab_size, use_bias=False), x)
        table = scope.pure("tokens", embed, tokens)[0]["embedding"]
        return jnp.einsum("bsd,vd->bsv", x, table.astype(x.dtype))

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def _longest(self) -> int:
        scaling = dict(self.rope_scaling or ())
        stretch = scaling["factor"] if scaling.get("rope_type") == "linear" else 1
        return int(self.max_position_embeddings * stretch)

    @property
    def depth(self) -> int:
        return self.num_hidden_layers

    @property
    def example(self) -> Any:
        return jax.ShapeDtypeStruct((1, 1), "int32")

    @property
    def names(self) -> Mapping[Any, str]:
        return {
            "tokens": "model.embed_tokens",
            "block_*": "model.layers.*",
            "*/attention_norm": "*.input_layernorm",
            "*/attention": "*.self_attn",
            "*/query": "*.q_proj",
            "*/key": "*.k_proj",
            "*/value": "*.v_proj",
            "*/out": "*.o_proj",
            "*/mlp_norm": "*.post_attention_layernorm",
            "*/gate": "*.mlp.gate_proj",
            "*/up": "*.mlp.up_proj",
            "*/down": "*.mlp.down_proj",
            "norm": "model.norm",
            **({} if self.tie_word_embeddings else {"head": "lm_head"}),
        }

    @property
    def tied(self) -> Mapping[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.tie_word_embeddings else {}

    @classmethod
    def settings(cls, config: Config) -> Config:
        """transformers 5 joins `rope_theta` and `rope_scaling` in `rope_parameters`."""
        joined = config.pop("rope_parameters", None)
        rope = dict(config.get("rope_scaling") or joined or {})
        config |= {
            key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") & rope.keys()
        }
        kind = rope.setdefault("rope_type", rope.pop("type", "default"))
        if kind == "llama3":
            rope.setdefault(_ORIGINAL, config.get("max_position_embeddings", 2048))
        return config | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}

    def to_config(self) -> Config:
        """In the spelling of transformers 4, which 5 reads too."""
        config = super().to_config() | {"rope_scaling": dict(self.rope_scaling or ()) or None}
        config.pop("rope_parameters", None)
        return config


class Block(Layer):
    config: Llama

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        config, size = self.config, self.config._head_size
        attention = MultiHeadAttention(
            config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            qkv_features=config.num_attention_heads * size,
            causal=True,
            rotary=_scaled(frequencies(config.rope_theta, size), **dict(config.rope_scaling or ())),
            dropout_rate=config.attention_dropout or 0.0,
            broadcast_dropout=False,
            use_bias=config.attention_bias,
        )
        norm = RMSNorm(epsilon=config.rms_norm_eps)
        x += scope.run("attention", attention, scope.run("attention_norm", norm, x))
        y = scope.run("mlp_norm", norm, x)
        wide = Dense(config.intermediate_size, use_bias=config.mlp_bias)
        y = ACTIVATIONS[config.hidden_act](scope.run("gate", wide, y)) * scope.run("up", wide, y)
        return x + scope.run("down", Dense(config.hidden_size, use_bias=config.mlp_bias), y)


def _scaled(rates: np.ndarray, factor: float = 1, **scaling: Any) -> tuple[float, ...]:
    """Slower by `factor`. Llama 3 spares the pairs that turn often within the original length."""
    spared = np.zeros_like(rates)
    if scaling.get("rope_type") == "llama3":
        turns = scaling[_ORIGINAL] * rates / (2 * math.pi)
        spared = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return tuple(rates * (spared + (1 - spared) / factor))
