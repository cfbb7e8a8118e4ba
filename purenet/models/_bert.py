"""transformers' text encoders: BERT, DistilBERT, RoBERTa and XLM-RoBERTa."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purenet.layers import Bias, Dense, Dropout, Embed, LayerNorm, MultiHeadAttention, Scope
from purenet.losses import Head, note_head
from purenet.models._family import ACTIVATIONS, Block, Config, Family
from purenet.models._language import CLASSIFIER, TAGGER, Text, TextModel, step_at

# In the tables of names, "~" stands for the prefix.
_EMBEDDINGS = {
    "tokens": "~embeddings.word_embeddings",
    "positions": "~embeddings.position_embeddings",
    "norm": "~embeddings.LayerNorm",
}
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
_TEXT_HEADS = {
    "bert.": {"pooler": "~pooler.dense", "head": "classifier"},
    "distilbert.": {"pooler": "pre_classifier", "head": "classifier"},
    "roberta.": {"pooler": "classifier.dense", "head": "classifier.out_proj"},
}
_MASKED_HEADS = {
    "bert.": ("cls.predictions", ".transform.dense", ".transform.LayerNorm", "", ".decoder"),
    "distilbert.": ("vocab_", "transform", "layer_norm", "projector", "projector"),
    "roberta.": ("lm_head", ".dense", ".layer_norm", "", ".decoder"),
}
"""How its names begin, and how those end of the dense layer, the norm, the bias and the decoder."""
_DISTILBERT_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "seq_classif_dropout": "classifier_dropout",
}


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
    _: dataclasses.KW_ONLY
    classes: int | None = 0
    per_token: bool = False
    model_type: str = "bert"

    STEMS: ClassVar = {
        "bert": "Bert",
        "distilbert": "DistilBert",
        "roberta": "Roberta",
        "xlm-roberta": "XLMRoberta",
    }
    ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER, TAGGER)
    FIXED: ClassVar = {**Family.FIXED, "position_embedding_type": ("absolute",)}
    CHOICES: ClassVar = {"hidden_act": tuple(ACTIVATIONS)}
    # The file holds sinusoidal positions as it holds learned ones.
    INERT = (*Family.INERT, "qa_dropout", "sinusoidal_pos_embds", "tie_weights_", "sbert_ce_*")
    INERT += ("directionality", "pooler_*", "sentence_transformers")  # Records of other libraries.
    DEPTH = "num_hidden_layers"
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
        attention = MultiHeadAttention(
            self.num_attention_heads,
            dropout_rate=self.attention_probs_dropout_prob,
            broadcast_dropout=False,
        )
        dropped = ("mlp",) if self._is_distilled else ("attention", "mlp")
        parts = norm, attention, Dense(self.intermediate_size), self.hidden_act, dropout
        block = Block(*parts, dropped=dropped, post_norm=True)
        for number in range(self.num_hidden_layers):
            inputs = text.attended(x)
            if self._reads_one_token and number == self.num_hidden_layers - 1:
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
        if self.prefix != "roberta.":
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
        if self._reads_one_token:
            x = scope.run("pooler_dropout", dropout, x) if self.prefix == "roberta." else x
            x = scope.run("pooler", Dense(self.hidden_size), x[:, 0])
            x = jax.nn.relu(x) if self._is_distilled else jnp.tanh(x)
        return scope.run("head", Dense(count), scope.run("head_dropout", dropout, x))

    def _masked_tokens(self, scope: Scope, embed: Embed, text: Text, x: jax.Array) -> jax.Array:
        activation = ACTIVATIONS["gelu" if self.prefix == "roberta." else self.hidden_act]
        x = activation(scope.run("transform", Dense(self.hidden_size), x))
        x = scope.run("transform_norm", LayerNorm(epsilon=self.layer_norm_eps), x)
        decoder = self._tied_head(scope, embed, text)
        logits = scope.run("head", Bias(), decoder(x))
        bias = scope.pure("head", Bias(), logits)[0]
        note_head(Head(logits, lambda x: Bias()(bias, decoder(x)), x))
        return logits

    @property
    def _is_distilled(self) -> bool:
        return self.model_type == "distilbert"

    @property
    def _reads_one_token(self) -> bool:
        return bool(self.classes) and not self.per_token

    @property
    def prefix(self) -> str:
        return self.model_type.removeprefix("xlm-") + "."

    @property
    def architecture(self) -> str:
        kind = TAGGER if self.per_token else CLASSIFIER if self.classes else "Model"
        return self.STEMS[self.model_type] + ("ForMaskedLM" if self.classes is None else kind)

    @property
    def names(self) -> Mapping[Any, str]:
        names = _EMBEDDINGS | {path: both[self._is_distilled] for path, both in _BLOCKS.items()}
        names |= {} if self._is_distilled else {"types": "~embeddings.token_type_embeddings"}
        if self.classes is None:
            start, dense, norm, bias, _ = _MASKED_HEADS[self.prefix]
            names |= {"transform": start + dense, "transform_norm": start + norm}
            names |= {"head/bias": f"{start}{bias}.bias"}
        elif self.classes:
            names |= {"head": "classifier"} if self.per_token else _TEXT_HEADS[self.prefix]
        elif not self._is_distilled:
            names |= {"pooler": "~pooler.dense"}
        return {path: name.replace("~", self.prefix) for path, name in names.items()}

    @property
    def tied(self) -> Mapping[str, str]:
        if self.classes is not None:
            return {}
        (start, *_, decoder), names = _MASKED_HEADS[self.prefix], self.names
        copies = {"weight": f"{names['tokens']}.weight", "bias": names["head/bias"]}
        return {f"{start}{decoder}.{leaf}": name for leaf, name in copies.items()}

    @classmethod
    def settings(cls, config: Config) -> Config:
        if config.get("model_type") == "distilbert":
            own = {_DISTILBERT_SETTINGS.get(key, key): value for key, value in config.items()}
            config = {"num_hidden_layers": 6, "classifier_dropout": 0.2} | own
            config["layer_norm_eps"] = 1e-12  # transformers reads no such setting for it.
        elif "roberta" in config.get("model_type", ""):
            config = {"pad_token_id": 1} | config
        kind = cls.ending(config)
        classes = cls.count_labels(config) if kind in (CLASSIFIER, TAGGER) else 0
        is_masked = kind in ("ForMaskedLM", "ForPreTraining")
        return config | {"classes": None if is_masked else classes, "per_token": kind == TAGGER}

    def to_config(self) -> Config:
        # With empty labels, transformers would give a new classifier no outputs.
        config = {key: value for key, value in super().to_config().items() if value != {}}
        if self._is_distilled:
            self._check_stored(layer_norm_eps=1e-12)
            config |= {theirs: config.pop(ours) for theirs, ours in _DISTILBERT_SETTINGS.items()}
            if self.classifier_dropout is None:
                config["seq_classif_dropout"] = self.hidden_dropout_prob
            del config["type_vocab_size"], config["layer_norm_eps"]
        return config
