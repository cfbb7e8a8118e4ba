"""transformers' text encoders: BERT, DistilBERT, RoBERTa and XLM-RoBERTa."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.layers import Bias, Dense, Dropout, Embed, LayerNorm, Scope
from purenet.losses import Head, note_head
from purenet.models import _family as family
from purenet.models._family import CLASSIFIER, TAGGER, Attention, Block, Config, Family, Variant
from purenet.models._language import Text, TextModel, step_at, tied_head

_BLOCKS = {  # BERT's and RoBERTa's, then DistilBERT's.
    "block_*": ("~encoder.layer.*", "~transformer.layer.*"),
    "*/query": ("*.self.query", "*.q_lin"),
    "*/key": ("*.self.key", "*.k_lin"),
    "*/value": ("*.self.value", "*.v_lin"),
    "*/out": ("*.output.dense", "*.out_lin"),
    "*/attention_norm": ("*.attention.output.LayerNorm", "*.sa_layer_norm"),
    "*/up": ("*.intermediate.dense", "*.ffn.lin1"),
    "*/down": ("*.output.dense", "*.ffn.lin2"),
    "*/mlp_norm": ("*.output.LayerNorm", "*.output_layer_norm"),
}
_HEADS = {  # BERT's, DistilBERT's, then RoBERTa's.
    "pooler": ("~pooler.dense", "pre_classifier", "classifier.dense"),
    "head": ("classifier", "classifier", "classifier.out_proj"),
    "transform": ("cls.predictions.transform.dense", "vocab_transform", "lm_head.dense"),
    "norm": ("cls.predictions.transform.LayerNorm", "vocab_layer_norm", "lm_head.layer_norm"),
    "bias": ("cls.predictions.bias", "vocab_projector.bias", "lm_head.bias"),
    "decoder": ("cls.predictions.decoder", "vocab_projector", "lm_head.decoder"),
}
_DISTILBERT = Variant(
    "DistilBert",
    "distilbert.",
    defaults={"num_hidden_layers": 6, "classifier_dropout": 0.2},
    constants={"layer_norm_eps": 1e-12},
    keys={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    },
)


class Bert(TextModel):
    """A text encoder. The fields are BERT's settings in `config.json`, and BERT-Base's values.

    It takes tokens (batch, steps), `(tokens, lengths)`, or a tokenizer's dict, padded at either
    end. Outputs at the padding mean nothing. Its layers are `tokens`, `positions`, `types`, `norm`,
    `block_0` and so on, and those of its head. A block has `attention`, `attention_norm`, `up`,
    `down` and `mlp_norm`. Relative positions and the heads for questions are not implemented.

    Args:
        classes: a count gives (batch, classes), through `pooler` and `head`; the last block then
            computes only the first token. 0 gives each token's features, (batch, steps,
            hidden_size). None gives logits for masked tokens, (batch, steps, vocab_size).
        per_token: whether the classes are each token's: (batch, steps, classes).
        model_type: "bert", "distilbert", "roberta" or "xlm-roberta".
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    classes: int | None = dataclasses.field(default=0, kw_only=True)
    per_token: bool = dataclasses.field(default=False, kw_only=True)
    model_type: str = dataclasses.field(default="bert", kw_only=True)

    VARIANTS: ClassVar = {
        "bert": Variant("Bert", "bert."),
        "distilbert": _DISTILBERT,
        "roberta": Variant("Roberta", "roberta.", {"pad_token_id": 1}),
        "xlm-roberta": Variant("XLMRoberta", "roberta.", {"pad_token_id": 1}),
    }
    ENDINGS = ("ForMaskedLM", "ForPreTraining", "Model", CLASSIFIER, TAGGER)
    FIXED: ClassVar = {**Family.FIXED, "position_embedding_type": ("absolute",)}
    # The file holds sinusoidal positions as it holds learned ones.
    INERT = (*Family.INERT, "qa_dropout", "sinusoidal_pos_embds", "tie_weights_", "sbert_ce_*")
    INERT += ("directionality", "pooler_*", "sentence_transformers")  # Records of other libraries.
    NAMES: ClassVar = {
        "tokens": "~embeddings.word_embeddings",
        "positions": "~embeddings.position_embeddings",
        "norm": "~embeddings.LayerNorm",
    }
    HEADS = ("classifier", "pre_classifier", "cls", "lm_head", "vocab_*")
    UNUSED = (*HEADS, "pooler", "*.pooler", "*embeddings.position_ids")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes is None and not self.tie_word_embeddings:
            raise ValueError("tie_word_embeddings=False is not implemented for masked tokens")
        if self.per_token and not self.classes:
            raise ValueError("per_token needs classes, such as classes=9")

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        text, embed = self._text(x), self._embed(self.vocab_size, self.hidden_size)
        norm, dropout = LayerNorm(epsilon=self.layer_norm_eps), Dropout(self.hidden_dropout_prob)
        x = scope.run("tokens", embed, text.tokens)
        if not self._is_distilled:
            types = jnp.zeros_like(text.tokens, int) if text.types is None else text.types
            x += scope.run("types", self._embed(self.type_vocab_size, self.hidden_size), types)
        places = self._embed(self.max_position_embeddings, self.hidden_size)
        x += scope.run("positions", places, self._positions(scope, text))
        x = scope.run("dropout", dropout, scope.run("norm", norm, x))
        attend = Attention(self.num_attention_heads, dropout_rate=self.attention_probs_dropout_prob)
        dropped = ("mlp",) if self._is_distilled else ("attention", "mlp")
        up = Dense(self.intermediate_size)
        block = Block(norm, attend, up, self.hidden_act, dropout, dropped=dropped, post_norm=True)
        for number in range(self.num_hidden_layers):
            inputs = text.attended(x)
            if self.ending == CLASSIFIER and number == self.num_hidden_layers - 1:
                first = x[:, 0] if text.real is None else step_at(x, text.real.argmax(1))
                inputs = ({} if text.real is None else inputs) | {"x": first[:, None], "context": x}
            x = scope.run(f"block_{number}", block, inputs)
        if self.classes is None:
            return self._masked_tokens(scope, embed, text, x)
        if self.classes:
            return self._classes(scope, self.classes, x)
        if not self._is_distilled:  # No output needs it. It is kept for `save`.
            scope.run("pooler", Dense(self.hidden_size), x[:, 0])
        return x

    def _positions(self, scope: Scope, text: Text) -> jax.Array:
        if "roberta" not in self.model_type:
            return text.positions(scope, self.max_position_embeddings)
        # RoBERTa counts on from its padding token's number, and that token does not count.
        pad = self.pad_token_id or 0
        text.positions(scope, self.max_position_embeddings - pad - 1)
        counts = jnp.asarray(text.tokens) != pad
        if text.real is not None:
            counts &= text.real.cumsum(1) > 0
        return counts.cumsum(1) * counts + pad

    def _classes(self, scope: Scope, count: int, x: jax.Array) -> jax.Array:
        is_usual = self.classifier_dropout is None or (self._is_distilled and self.per_token)
        dropout = Dropout(self.hidden_dropout_prob if is_usual else self.classifier_dropout or 0.0)
        if not self.per_token:
            x = scope.run("pooler_dropout", dropout, x) if "roberta" in self.model_type else x
            x = scope.run("pooler", Dense(self.hidden_size), x[:, 0])
            x = jax.nn.relu(x) if self._is_distilled else jnp.tanh(x)
        return scope.run("head", Dense(count), scope.run("head_dropout", dropout, x))

    def _masked_tokens(self, scope: Scope, embed: Embed, text: Text, x: jax.Array) -> jax.Array:
        activation = family.ACTIVATIONS["gelu" if "roberta" in self.model_type else self.hidden_act]
        x = activation(scope.run("transform", Dense(self.hidden_size), x))
        x = scope.run("transform_norm", LayerNorm(epsilon=self.layer_norm_eps), x)
        decoder = tied_head(scope, embed, text)
        logits = scope.run("head", Bias(), decoder(x))
        bias = scope.pure("head", Bias(), logits)[0]
        note_head(Head(logits, lambda x: Bias()(bias, decoder(x)), x))
        return logits

    @property
    def _is_distilled(self) -> bool:
        return self.model_type == "distilbert"

    def _head_name(self, part: str) -> str:
        return _HEADS[part][("bert.", "distilbert.", "roberta.").index(self.variant.prefix)]

    def _optional_names(self) -> Mapping[str, str]:
        names = {path: both[self._is_distilled] for path, both in _BLOCKS.items()}
        if not self._is_distilled:
            names["types"] = "~embeddings.token_type_embeddings"
        if self.classes is None:
            parts = {"transform": "transform", "transform_norm": "norm", "head/bias": "bias"}
            return names | {path: self._head_name(part) for path, part in parts.items()}
        if self.per_token:
            return names | {"head": "classifier"}
        if self.classes:
            return names | {part: self._head_name(part) for part in ("pooler", "head")}
        return names if self._is_distilled else names | {"pooler": "~pooler.dense"}

    @property
    def tied(self) -> Mapping[str, str]:
        decoder, table = self._head_name("decoder"), f"{self.names['tokens']}.weight"
        copies = {f"{decoder}.weight": table, f"{decoder}.bias": self._head_name("bias")}
        return copies if self.classes is None else {}

    @classmethod
    def settings(cls, config: Config) -> Config:
        if family.has_ending(config, CLASSIFIER, TAGGER):
            per_token = family.has_ending(config, TAGGER)
            return config | {"classes": family.count_labels(config), "per_token": per_token}
        is_masked = family.has_ending(config, "ForMaskedLM", "ForPreTraining")
        return config | {"classes": None if is_masked else 0, "per_token": False}

    def to_config(self) -> Config:
        # With empty labels, transformers would give a new classifier no outputs.
        config = {key: value for key, value in super().to_config().items() if value != {}}
        if self._is_distilled:
            del config["type_vocab_size"]
            if self.classifier_dropout is None:
                config["seq_classif_dropout"] = self.hidden_dropout_prob
        return config
