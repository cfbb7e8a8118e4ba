"""transformers' causal language models: GPT-2 and Llama."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import check_count, is_real
from purenet.layers import (
    Dense,
    Dropout,
    Embed,
    LayerNorm,
    MultiHeadAttention,
    RMSNorm,
    Scope,
    frequencies,
)
from purenet.models._family import ACTIVATIONS, GENERATION, MOST_SIDE, Block, Config, Family

_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
}
"""The settings of each `rope_type`."""


class _LanguageModel(Family):
    """A family that embeds tokens in the layer "tokens", and whose head may be tied to that."""

    if TYPE_CHECKING:  # Each family has this field, in the place that its config has it.
        tie_word_embeddings: bool = True

    FIXED: ClassVar = {**Family.FIXED, "is_decoder": (False, True)}
    HEAD = "lm_head"
    BESIDE = (GENERATION,)

    @property
    def has_head(self) -> bool:
        return not self.tie_word_embeddings

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, 1), "int32")

    @property
    def tied(self) -> Mapping[str, str]:
        return {} if self.has_head else {f"{self.HEAD}.weight": f"{self.NAMES['tokens']}.weight"}

    def _logits(self, scope: Scope, embed: Embed, tokens: jax.Array, x: jax.Array) -> jax.Array:
        if self.has_head:
            return scope.run("head", Dense(embed.num_embeddings, use_bias=False), x)
        table = scope.pure("tokens", embed, tokens)[0]["embedding"]
        return jnp.einsum("bsd,vd->bsv", x, table.astype(x.dtype))


class GPT2(_LanguageModel):
    """Tokens (batch, steps) to logits (batch, steps, vocab_size). The fields are `config.json`'s.

    Its layers are `tokens`, `positions`, `block_0` and so on, `norm`, and `head` unless that is
    tied. A block has `attention_norm`, `attention`, `mlp_norm`, `up` and `down`. Cross attention
    and pruned heads are not implemented.
    """

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    MODEL_TYPE = "gpt2"
    ARCHITECTURES = ("GPT2LMHeadModel", "GPT2Model")
    FIXED: ClassVar = {**_LanguageModel.FIXED, "n_special": (0,)}
    CHOICES: ClassVar = {"activation_function": tuple(ACTIVATIONS)}
    # Our logits of attention are float32 in any case, which is what the last one asks for.
    INERT = (*Family.INERT, "summary_*", "n_ctx", "predict_special_*", "reorder_and_upcast_attn")
    DEPTH = "n_layer"
    NAMES: ClassVar = {
        "tokens": "transformer.wte",
        "positions": "transformer.wpe",
        "block_*": "transformer.h.* (in, out)",
        "*/attention_norm": "*.ln_1",
        "*/attention": "*.attn",
        ("*/query", "*/key", "*/value"): "*.c_attn",
        "*/out": "*.c_proj",
        "*/mlp_norm": "*.ln_2",
        "*/up": "*.mlp.c_fc",
        "*/down": "*.mlp.c_proj",
        "norm": "transformer.ln_f",
    }
    PREFIX = "transformer."
    UNUSED = ("*.attn.bias", "*.attn.masked_bias")

    def forward(self, scope: Scope, tokens: jax.Array) -> jax.Array:
        embed, places = Embed(self.vocab_size, self.n_embd), Embed(self.n_positions, self.n_embd)
        norm, up = (
            LayerNorm(epsilon=self.layer_norm_epsilon),
            Dense(self.n_inner or 4 * self.n_embd),
        )
        x = scope.run("tokens", embed, tokens)
        x += scope.run("positions", places, scope.positions(tokens, self.n_positions))
        x = scope.run("dropout", Dropout(self.embd_pdrop), x)
        for number in range(self.n_layer):
            attention = self._attention(number)
            block = Block(norm, attention, up, self.activation_function, Dropout(self.resid_pdrop))
            x = scope.run(f"block_{number}", block, x)
        return self._logits(scope, embed, tokens, scope.run("norm", norm, x))

    def _attention(self, number: int) -> MultiHeadAttention:
        divisor = math.sqrt(self.n_embd / self.n_head) if self.scale_attn_weights else 1
        divisor *= number + 1 if self.scale_attn_by_inverse_layer_idx else 1
        return MultiHeadAttention(
            self.n_head,
            causal=True,
            scale=1 / divisor,
            dropout_rate=self.attn_pdrop,
            broadcast_dropout=False,
        )


class Llama(_LanguageModel):
    """Tokens (batch, steps) to logits (batch, steps, vocab_size). The fields are `config.json`'s.

    Its layers are `tokens`, `block_0` and so on, `norm`, and `head` unless that is tied. A block
    has `attention_norm`, `attention`, `mlp_norm`, `gate`, `up` and `down`. `rope_scaling` is a
    dict whose "rope_type" is "linear" or "llama3"; other types, `partial_rotary_factor` and
    `sliding_window` are not implemented. `generate` stops at `max_position_embeddings`, which
    linear scaling multiplies by its factor. A full pass may be longer.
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
        **_LanguageModel.FIXED,
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
    }
    CHOICES: ClassVar = {"hidden_act": tuple(ACTIVATIONS)}
    LIMITS: ClassVar = {"head_dim": MOST_SIDE, "max_position_embeddings": 2**31 - 1}
    INERT = (*Family.INERT, "is_llama_config", "max_sequence_length", "pretraining_tp")
    DEPTH = "num_hidden_layers"
    NAMES: ClassVar = {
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
    }
    PREFIX = "model."
    UNUSED = ("*rotary_emb.inv_freq",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("hidden_size // num_attention_heads", self._head_size, most=MOST_SIDE)
        scaling = dict(self.rope_scaling or ())
        needed = _SCALINGS.get(scaling.get("rope_type", ""))
        if scaling and (needed is None or scaling.keys() != {"rope_type", *needed}):
            built = "; ".join(f"{kind} with {sorted(_SCALINGS[kind])}" for kind in _SCALINGS)
            raise ValueError(
                f"rope_scaling or rope_parameters {scaling} is not implemented; its rope_type "
                f"may be default; {built}"
            )
        for name in needed or ():
            if not is_real(value := scaling[name]) or not 0 < float(value) < 2**31:
                raise ValueError(f"rope_scaling's {name} must be in (0, 2 ** 31), got {value!r}")
        object.__setattr__(self, "rope_scaling", tuple(sorted(scaling.items())) or None)

    def forward(self, scope: Scope, tokens: jax.Array) -> jax.Array:
        scaling = dict(self.rope_scaling or ())
        attention = MultiHeadAttention(
            self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            qkv_features=self.num_attention_heads * self._head_size,
            causal=True,
            rotary=_scaled(frequencies(self.rope_theta, self._head_size), **scaling),
            dropout_rate=self.attention_dropout or 0.0,
            broadcast_dropout=False,
            use_bias=self.attention_bias,
        )
        embed, norm = Embed(self.vocab_size, self.hidden_size), RMSNorm(epsilon=self.rms_norm_eps)
        up = Dense(self.intermediate_size, use_bias=self.mlp_bias)
        block = Block(norm, attention, up, self.hidden_act, gated=True)
        x = scope.run("tokens", embed, tokens)
        if scope.decoding:  # Generation stops at the trained length. Training may go beyond it.
            stretch = scaling["factor"] if scaling.get("rope_type") == "linear" else 1
            scope.positions(tokens, int(self.max_position_embeddings * stretch))
        for number in range(self.num_hidden_layers):
            x = scope.run(f"block_{number}", block, x)
        return self._logits(scope, embed, tokens, scope.run("norm", norm, x))

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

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


def _scaled(rates: np.ndarray, factor: float = 1, **scaling: Any) -> tuple[float, ...]:
    """Slower by `factor`. Llama 3 spares the pairs that turn often within the original length."""
    spared = np.zeros_like(rates)
    if scaling.get("rope_type") == "llama3":
        turns = scaling[_ORIGINAL] * rates / (2 * math.pi)
        spared = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return tuple(rates * (spared + (1 - spared) / factor))
