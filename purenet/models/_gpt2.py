"""GPT-2, as transformers publishes it."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.layers import Dense, Dropout, Embed, Layer, LayerNorm, MultiHeadAttention, Scope
from purenet.models._family import ACTIVATIONS, GENERATION, MOST_BLOCKS, Family


class GPT2(Family):
    """Tokens (batch, steps) to logits (batch, steps, vocab_size). The fields are `config.json`'s.

    Its layers are `tokens`, `positions`, `block_0` and so on, `norm`, and `head` unless that is
    tied. A block has `attention_norm`, `attention`, `mlp_norm`, `up` and `down`.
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
    FIXED: ClassVar = {**Family.FIXED, "is_decoder": (False, True), "n_special": (0,)}
    CHOICES: ClassVar = {"activation_function": tuple(ACTIVATIONS)}
    LIMITS: ClassVar = {"n_layer": MOST_BLOCKS}
    # Our logits of attention are float32 in any case, which is what the last one asks for.
    INERT = (*Family.INERT, "summary_*", "n_ctx", "predict_special_*", "reorder_and_upcast_attn")
    PREFIX = "transformer."
    UNUSED = ("*.attn.bias", "*.attn.masked_bias")
    BESIDE = (GENERATION,)

    def forward(self, scope: Scope, tokens: Any) -> jax.Array:
        embed, places = Embed(self.vocab_size, self.n_embd), Embed(self.n_positions, self.n_embd)
        x = scope.run("tokens", embed, tokens)
        x += scope.run("positions", places, scope.positions(tokens, self.n_positions))
        x = scope.run("dropout", Dropout(self.embd_pdrop), x)
        for number in range(self.n_layer):
            x = scope.run(f"block_{number}", Block(self, number), x)
        x = scope.run("norm", LayerNorm(epsilon=self.layer_norm_epsilon), x)
        if not self.tie_word_embeddings:
            return scope.run("head", Dense(self.vocab_size, use_bias=False), x)
        table = scope.pure("tokens", embed, tokens)[0]["embedding"]
        return jnp.einsum("bsd,vd->bsv", x, table.astype(x.dtype))

    @property
    def depth(self) -> int:
        return self.n_layer

    @property
    def example(self) -> Any:
        return jax.ShapeDtypeStruct((1, 1), "int32")

    @property
    def names(self) -> Mapping[Any, str]:
        return {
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
            **({} if self.tie_word_embeddings else {"head": "lm_head"}),
        }

    @property
    def tied(self) -> Mapping[str, str]:
        return {"lm_head.weight": "transformer.wte.weight"} if self.tie_word_embeddings else {}


class Block(Layer):
    config: GPT2
    number: int

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        config = self.config
        norm, dropout = LayerNorm(epsilon=config.layer_norm_epsilon), Dropout(config.resid_pdrop)
        divisor = math.sqrt(config.n_embd / config.n_head) if config.scale_attn_weights else 1
        divisor *= self.number + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attention = MultiHeadAttention(
            config.n_head,
            causal=True,
            scale=1 / divisor,
            dropout_rate=config.attn_pdrop,
            broadcast_dropout=False,
        )
        y = scope.run("attention", attention, scope.run("attention_norm", norm, x))
        x += scope.run("attention_dropout", dropout, y)
        y = scope.run("mlp_norm", norm, x)
        y = scope.run("up", Dense(config.n_inner or 4 * config.n_embd), y)
        y = scope.run("down", Dense(config.n_embd), ACTIVATIONS[config.activation_function](y))
        return x + scope.run("mlp_dropout", dropout, y)
