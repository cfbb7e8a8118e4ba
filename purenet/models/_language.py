"""What all text models share, and transformers' causal ones: GPT-2, and Llama with its kin."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet import kernels, layers
from purenet.core import check_count, is_real
from purenet.layers import Dense, Dropout, Embed, LayerNorm, RMSNorm, Scope
from purenet.losses import Head, note_head
from purenet.models import _family as family
from purenet.models._family import CLASSIFIER, TAGGER, Attention, Block, Config, Family, Variant

_TOKENIZER_KEYS = ("input_ids", "attention_mask", "token_type_ids")


class Text(NamedTuple):
    """A batch of texts. Each array is (batch, steps), and `real` is false in the padding."""

    tokens: jax.Array
    real: jax.Array | None = None
    types: jax.Array | None = None

    def attended(self, x: jax.Array) -> Any:
        """The input of a `Block` whose attention leaves the padding out."""
        return x if self.real is None else {"x": x, "mask": self.real[:, None]}

    def positions(self, scope: Scope, limit: int) -> jax.Array:
        """They count from each text's first real token, so padding in front changes nothing."""
        positions = scope.positions(self.tokens, limit)
        if self.real is None:
            return positions
        return jnp.maximum(positions - self.real.argmax(1, keepdims=True), 0)


class TextModel(Family):
    """A family that embeds tokens in the layer "tokens", and whose head may be tied to that."""

    if TYPE_CHECKING:  # Each family has this field, in the place that its config has it.
        vocab_size: int = 0

    takes_lengths = True

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, 1), "int32")

    @property
    def ending(self) -> str:
        if self.classes:
            return TAGGER if getattr(self, "per_token", False) else CLASSIFIER
        return self.ENDINGS[0] if self.classes is None else "Model"

    def _text(self, x: Any) -> Text:
        """From tokens, `(tokens, lengths)` or a tokenizer's dict."""
        if layers.is_padded(x):
            return Text(*layers.padded_tokens(*x))
        x = x if isinstance(x, Mapping) else {"input_ids": x}
        if "input_ids" not in x or not x.keys() <= set(_TOKENIZER_KEYS):
            raise TypeError(
                f"a text model takes input_ids, and perhaps {' and '.join(_TOKENIZER_KEYS[1:])}, "
                f"but got the keys {list(x)}; leave the others out"
            )
        shapes = {key: getattr(x[key], "shape", type(x[key]).__name__) for key in x}
        if len(set(shapes.values())) > 1 or np.shape(shapes["input_ids"]) != (2,):
            raise ValueError(
                f"a text model takes arrays of one shape (batch, steps), got {shapes}; give the "
                "tokenizer padding=True and return_tensors='np', or use pn.data.pad"
            )
        tokens, mask, types = (x.get(key) for key in _TOKENIZER_KEYS)
        if mask is None:
            return Text(tokens, None, types)
        tokens, mask = layers.integer_input("input_ids", tokens).astype(int), jnp.asarray(mask)
        real, is_sound = mask == 1, (mask == 0) | (mask == 1)
        if not isinstance(is_sound, jax.core.Tracer) and not is_sound.all():
            raise ValueError("attention_mask must be 1 for a token and 0 for padding")
        is_token = (tokens >= 0) & (tokens < self.vocab_size)
        tokens = jnp.where(real | is_token, tokens, 0)  # Padding may hold anything.
        return Text(jnp.where(is_sound, tokens, -1), real, types)  # `Embed` makes NaN of -1.

    def _embed(self, count: int, width: int) -> Embed:
        return Embed(count, width, dtype=self.compute or "float32")


def tied_head(scope: Scope, embed: Embed, text: Text) -> Callable[[Any], jax.Array]:
    table = scope.pure("tokens", embed, text.tokens)[0]["embedding"]
    return lambda x: jnp.einsum("bsd,vd->bsv", x, table.astype(x.dtype))


def step_at(x: jax.Array, places: jax.Array) -> jax.Array:
    """One step of each sequence: (batch, steps, width) -> (batch, width)."""
    return jnp.take_along_axis(x, places[:, None, None], 1)[:, 0]


class LanguageModel(TextModel):
    """A causal text model. With `classes`, its head reads each text's last token."""

    if TYPE_CHECKING:
        tie_word_embeddings: bool = True

    classes: int | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # It is not checked as a size, since some configs have -1.
    pad_token_id: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    FIXED: ClassVar = {**Family.FIXED, "is_decoder": (False, True)}
    HEADS = ("score", "lm_head")
    BESIDE = (family.GENERATION,)

    @property
    def tied(self) -> Mapping[str, str]:
        table = f"{self.names['tokens']}.weight"
        return {"lm_head.weight": table} if self.tie_word_embeddings else {}

    @property
    def end_tokens(self) -> Any:
        """The publisher's `eos_token_id`: a token, or a list of them."""
        options = json.loads(self.published).get(family.GENERATION, {})
        tokens = (self._published_config() | options).get("eos_token_id")
        return [] if tokens is None else tokens

    @classmethod
    def settings(cls, config: Config) -> Config:
        # A bare model's config stands for the tied language model, unless `save` gave it no labels.
        if family.has_ending(config, CLASSIFIER) or config.get("id2label") == {}:
            return config | {"classes": family.count_labels(config)}
        return config | {"classes": None, "pad_token_id": None}  # Only a classifier reads that.

    def to_config(self) -> Config:
        config = super().to_config()
        if self.pad_token_id is None and not self.classes:  # The publisher's stays.
            del config["pad_token_id"]
        return self._published_config() | config

    def _optional_names(self) -> Mapping[str, str]:
        if self.classes is None and not self.tie_word_embeddings:
            return {"head": "lm_head"}
        return super()._optional_names()

    def _output(self, scope: Scope, embed: Embed, text: Text, x: jax.Array) -> jax.Array:
        if self.classes == 0:
            return x
        if self.classes:
            counts = real = jnp.ones_like(text.tokens, bool) if text.real is None else text.real
            if self.pad_token_id is not None:
                counts = real & (text.tokens != self.pad_token_id)
            last = -1 - jnp.where(counts.any(1, keepdims=True), counts, real)[:, ::-1].argmax(1)
            return scope.run("head", Dense(self.classes, use_bias=False), step_at(x, last))
        if self.tie_word_embeddings:
            function = tied_head(scope, embed, text)
            note_head(Head(logits := function(x), function, x))
            return logits
        head = Dense(self.vocab_size, use_bias=False)
        logits, params = scope.run("head", head, x), scope.pure("head", head, x)[0]
        # A slice would not drop the inputs that the whole pass drops.
        if not (scope.train and layers.adapter_dropout.value and "lora_a" in params):
            # A generated kernel would copy the whole matrix for each slice.
            plainly: Any = kernels.implementation("xla")  # It is also a decorator.
            note_head(Head(logits, plainly(lambda x: head(params, x)), x))
        return logits


class GPT2(LanguageModel):
    """Tokens (batch, steps) to logits (batch, steps, vocab_size). The fields are `config.json`'s.

    Its layers are `tokens`, `positions`, `block_0` and so on, `norm`, and `head` unless that is
    tied. A block has `attention_norm`, `attention`, `mlp_norm`, `up` and `down`. Cross attention
    and pruned heads are not implemented. It also takes `(tokens, lengths)` or a tokenizer's dict.
    With `classes` it gives (batch, classes), from each text's last token other than `pad_token_id`,
    and with `classes=0` each token's features.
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

    model_type = "gpt2"
    VARIANTS: ClassVar = {"gpt2": Variant("GPT2", "transformer.")}
    ENDINGS = ("LMHeadModel", "Model", CLASSIFIER)
    FIXED: ClassVar = {**LanguageModel.FIXED, "n_special": (0,)}
    # Our logits of attention are float32 in any case, which is what the last one asks for.
    INERT = (*Family.INERT, "summary_*", "n_ctx", "predict_special_*", "reorder_and_upcast_attn")
    CHOICES: ClassVar = {"activation_function": tuple(family.ACTIVATIONS)}
    DEPTH = "n_layer"
    NAMES: ClassVar = {
        "tokens": "~wte",
        "positions": "~wpe",
        "block_*": "~h.* (in, out)",
        "*/attention_norm": "*.ln_1",
        "*/attention": "*.attn",
        ("*/query", "*/key", "*/value"): "*.c_attn",
        "*/out": "*.c_proj",
        "*/mlp_norm": "*.ln_2",
        "*/up": "*.mlp.c_fc",
        "*/down": "*.mlp.c_proj",
        "norm": "~ln_f",
    }
    UNUSED = ("*.attn.bias", "*.attn.masked_bias")

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        text, embed = self._text(x), self._embed(self.vocab_size, self.n_embd)
        places = self._embed(self.n_positions, self.n_embd)
        norm = LayerNorm(epsilon=self.layer_norm_epsilon)
        up = Dense(self.n_inner or 4 * self.n_embd)
        x = scope.run("tokens", embed, text.tokens)
        x += scope.run("positions", places, text.positions(scope, self.n_positions))
        if text.types is not None:
            x += scope.run("tokens", embed, text.types)
        x = scope.run("dropout", Dropout(self.embd_pdrop), x)
        root = math.sqrt(self.n_embd / self.n_head) if self.scale_attn_weights else 1
        for number in range(self.n_layer):
            scale = 1 / (root * (number + 1) if self.scale_attn_by_inverse_layer_idx else root)
            attend = Attention(self.n_head, causal=True, scale=scale, dropout_rate=self.attn_pdrop)
            block = Block(norm, attend, up, self.activation_function, Dropout(self.resid_pdrop))
            x = scope.run(f"block_{number}", block, text.attended(x))
        return self._output(scope, embed, text, scope.run("norm", norm, x))


_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {  # The settings of each `rope_type`.
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
}
_MISTRAL = {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 2**15, "sliding_window": 4096}
_QWEN_NORMS = {"*/query_norm": "*.q_norm", "*/key_norm": "*.k_norm"}
_NO_BIAS = {"mlp_bias": False}


class Llama(LanguageModel):
    """Tokens (batch, steps) to logits (batch, steps, vocab_size). The fields are `config.json`'s.

    Its layers are `tokens`, `block_0` and so on, `norm`, and `head` unless that is tied. A block
    has `attention_norm`, `attention`, `mlp_norm`, `gate`, `up` and `down`. `rope_scaling` is a
    dict whose "rope_type" is "linear" or "llama3"; other types and `partial_rotary_factor` are not
    implemented. `generate` stops at `max_position_embeddings`, which linear scaling multiplies by
    its factor. A full pass may be longer. Its inputs and `classes` are as in `GPT2`.

    `model_type` may also be "qwen2", whose query, key and value have biases, "qwen3", which norms
    query and key, or "mistral". They refuse a text that is longer than their `sliding_window`.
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
    sliding_window: int | None = dataclasses.field(default=None, kw_only=True, repr=False)
    model_type: str = dataclasses.field(default="llama", kw_only=True)

    VARIANTS: ClassVar = {
        "llama": Variant("Llama", "model."),
        "mistral": Variant("Mistral", "model.", _MISTRAL, _NO_BIAS | {"attention_bias": False}),
        "qwen2": Variant("Qwen2", "model.", _QWEN, _NO_BIAS),
        "qwen3": Variant("Qwen3", "model.", _QWEN | {"head_dim": 128}, _NO_BIAS, names=_QWEN_NORMS),
    }
    ENDINGS = ("ForCausalLM", "Model", CLASSIFIER)
    FIXED: ClassVar = {
        **LanguageModel.FIXED,
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "use_mrope": (False,),
    }
    INERT = (*Family.INERT, "is_llama_config", "max_sequence_length", "pretraining_tp")
    LIMITS: ClassVar = {"head_dim": family.MOST_SIDE, "max_position_embeddings": 2**31 - 1}
    NAMES: ClassVar = {
        "tokens": "~embed_tokens",
        "block_*": "~layers.*",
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
        "norm": "~norm",
    }
    UNUSED = ("*rotary_emb.inv_freq",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("hidden_size // num_attention_heads", self._head_size, most=family.MOST_SIDE)
        if self.sliding_window and self.model_type == "llama":
            raise ValueError("sliding_window is not implemented for the model_type 'llama'")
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

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        text, embed = self._text(x), self._embed(self.vocab_size, self.hidden_size)
        scaling, norm = dict(self.rope_scaling or ()), RMSNorm(epsilon=self.rms_norm_eps)
        attention = Attention(
            self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            qkv_features=self.num_attention_heads * self._head_size,
            causal=True,
            rotary=_scaled(layers.frequencies(self.rope_theta, self._head_size), **scaling),
            dropout_rate=self.attention_dropout or 0.0,
            use_bias=self.attention_bias or self.model_type == "qwen2",
            use_out_bias=False if self.model_type == "qwen2" else None,
            qk_norm=norm if self.model_type == "qwen3" else None,
        )
        up = Dense(self.intermediate_size, use_bias=self.mlp_bias)
        block = Block(norm, attention, up, self.hidden_act, gated=True)
        x = scope.run("tokens", embed, text.tokens)
        window = self.sliding_window or math.inf
        if scope.decoding:  # Generation stops at the trained length. Training may go beyond it.
            stretch = scaling["factor"] if scaling.get("rope_type") == "linear" else 1
            scope.positions(text.tokens, int(min(self.max_position_embeddings * stretch, window)))
        elif self.sliding_window and x.shape[1] > window:
            raise ValueError(
                f"got {x.shape[1]} steps, but sliding_window={window} is not implemented; "
                f"cut the texts to {window} tokens"
            )
        for number in range(self.num_hidden_layers):
            x = scope.run(f"block_{number}", block, text.attended(x))
        return self._output(scope, embed, text, scope.run("norm", norm, x))

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @classmethod
    def settings(cls, config: Config) -> Config:
        config = super().settings(config)
        if config.get("model_type") in ("qwen2", "qwen3"):
            if not _qwen_slides(config):
                config["sliding_window"] = None
            config |= dict.fromkeys(["use_sliding_window", "max_window_layers", "layer_types"])
        joined = config.pop("rope_parameters", None)  # transformers 5 has all of RoPE in there.
        rope = dict(config.get("rope_scaling") or joined or {})
        for key in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
            config[key] = rope.pop(key)
        if rope.setdefault("rope_type", rope.pop("type", "default")) == "llama3":
            rope.setdefault(_ORIGINAL, config.get("max_position_embeddings", 2048))
        return config | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}

    def to_config(self) -> Config:
        """In the spelling of transformers 4, which 5 reads too."""
        config = super().to_config() | {"rope_scaling": dict(self.rope_scaling or ()) or None}
        config.pop("rope_parameters", None)
        if self.model_type == "llama":
            del config["sliding_window"]
            return config
        if self.head_dim is None and self.model_type == "qwen3":  # Its default would be 128.
            config["head_dim"] = self._head_size
        elif self.head_dim is None:  # Only Llama's config takes null for it.
            del config["head_dim"]
        slides = self.sliding_window is not None
        if self.model_type == "mistral":
            config["num_key_value_heads"] = self.num_key_value_heads or self.num_attention_heads
        elif _qwen_slides(config) != slides:
            config |= {"use_sliding_window": slides, "max_window_layers": 0, "layer_types": None}
        return config


def _qwen_slides(config: Config) -> bool:
    """Whether any layer of a Qwen uses the config's `sliding_window`."""
    if not config.get("use_sliding_window"):
        return False
    if kinds := config.get("layer_types"):
        return set(kinds) != {"full_attention"}
    return config.get("max_window_layers", 28) < config.get("num_hidden_layers", 32)


def _scaled(rates: np.ndarray, factor: float = 1, **scaling: Any) -> tuple[float, ...]:
    """Slower by `factor`. Llama 3 spares the pairs that turn often within the original length."""
    spared = np.zeros_like(rates)
    if scaling.get("rope_type") == "llama3":
        turns = scaling[_ORIGINAL] * rates / (2 * math.pi)
        spared = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return tuple(rates * (spared + (1 - spared) / factor))
