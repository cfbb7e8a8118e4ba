"""What a published architecture declares for `load` and `save`, and the block of transformers."""

import dataclasses
import fnmatch
import functools
import json
import math
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args, get_origin

import jax
from jax.typing import DTypeLike

from purenet.core import check_count
from purenet.layers import (
    Bias,
    Dense,
    Dropout,
    Layer,
    MultiHeadAttention,
    Scope,
    Sequential,
    float_type,
)

Config = dict[str, Any]
CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
GENERATION = "generation_config.json"

_MOST_BLOCKS = 10_000
MOST_SIDE = 2**16  # Of a head, or of an image.
MOST_SIZE = 2**24
_SIZES = (int, int | None, tuple[int, ...], int | tuple[int, int])  # The fields' annotations.

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
"""By transformers' names."""

# What any config of transformers may hold beside the network: records, and options of its calls.
_RECORDS = """
    _* *_token_id *_token_ids architectures attn_implementation bad_words_ids begin_suppress_tokens
    chunk_size_feed_forward diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty finetuning_task
    gradient_checkpointing id2label initializer_range label2id length_penalty max_length min_length
    model_type no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences
    output_attentions output_hidden_states output_past output_scores prefix problem_type
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_word_embeddings tokenizer_class top_k top_p
    torch_dtype torchscript transformers.js_config transformers_version typical_p use_bfloat16
    use_cache
"""


class Family(Layer):
    """A network whose fields are settings of its `config.json`, under the same names.

    Every other key of that file must be in `FIXED` or `INERT`, or it is refused.

    Attributes:
        STEMS: for each `model_type` of a config, how the names of transformers' classes begin.
        ENDINGS: how the names end of the classes whose weights it reads.
        FIXED: settings of which only these values are built. Null counts as absent.
        CHOICES: the values that a field may have.
        LIMITS: the largest value of a field of whole numbers, where that is not 2 ** 24.
        INERT: patterns of the keys that change no result.
        DEPTH: the field that counts the blocks.
        NAMES: the map of names for `load_torch` and `save_torch`, but for the head.
        HEADS: PyTorch's names of the heads that a new one replaces. The first is the usual one.
        UNUSED: patterns of the tensors that a file may hold beside the weights.
        BESIDE: the files of settings that may lie beside the config.
        compute: the dtype in which it computes. By default float32, or that of its images.
        published: the configuration files that it came with, as JSON, which `save` hands on.
        source: the name or the folder that it came from.
        weights_file: the file or the index that its weights came from. `save_adapter` compares.
        checksums: for a model without that file, those of the leaves that `lora` was given.
    """

    if TYPE_CHECKING:  # Each family has these, as fields or as constants.
        classes: int | None = dataclasses.field(default=None, kw_only=True)
        model_type: str = dataclasses.field(default="", kw_only=True)

    STEMS: ClassVar[Mapping[str, str]]
    ENDINGS: ClassVar[tuple[str, ...]] = ()
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "add_cross_attention": (False,),
        "cross_attention_hidden_size": (),
        "is_decoder": (False,),
        "is_encoder_decoder": (False,),
        "pruned_heads": ({},),
        "tie_encoder_decoder": (False,),
    }
    CHOICES: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    LIMITS: ClassVar[Mapping[str, int]] = {}
    INERT: ClassVar[tuple[str, ...]] = tuple(_RECORDS.split())
    DEPTH: ClassVar[str]
    NAMES: ClassVar[Mapping[Any, str]] = {}
    HEADS: ClassVar[tuple[str, ...]]
    UNUSED: ClassVar[tuple[str, ...]] = ()
    BESIDE: ClassVar[tuple[str, ...]] = ()

    compute: DTypeLike | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # Where a model came from is not compared, so a run resumes after the model's files have moved.
    source: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)
    published: str = dataclasses.field(default="{}", kw_only=True, repr=False, compare=False)
    weights_file: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)
    checksums: Any = dataclasses.field(default=(), kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.compute is not None:
            object.__setattr__(self, "compute", float_type("compute", self.compute))
        for name, choices in {"model_type": tuple(self.STEMS), **self.CHOICES}.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name}={value!r} is not implemented; it may be one of {choices}")
        limits = {self.DEPTH: _MOST_BLOCKS, **self.LIMITS}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{field.name} must be finite, got {value}")
            if value is not None and field.type in _SIZES:
                least = 0 if field.name in ("classes", "pad_token_id") else 1
                for size in value if isinstance(value, tuple) else [value]:
                    check_count(field.name, size, least, limits.get(field.name, MOST_SIZE))
        check_count("the number of blocks", self.depth, 0, _MOST_BLOCKS)

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def needs_params(self) -> bool:
        """Whether it came from `load` with weights, so that `fit` must not draw its own."""
        return self.published != "{}"

    @property
    def depth(self) -> int:
        """The number of its blocks."""
        counts = getattr(self, self.DEPTH)
        return sum(counts) if isinstance(counts, tuple) else counts

    @property
    def has_head(self) -> bool:
        return bool(self.classes)

    @property
    def prefix(self) -> str:
        """The start of PyTorch's names, which the files of a model without a head lack."""
        return ""

    @property
    def architecture(self) -> str:
        """transformers' class, as which it is saved."""
        return self.STEMS[self.model_type] + self.ENDINGS[0]

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape of a small input."""
        raise NotImplementedError

    @property
    def names(self) -> Mapping[Any, str]:
        """The map for `load_torch` and `save_torch`."""
        return {**self.NAMES, "head": self.HEADS[0]} if self.has_head else dict(self.NAMES)

    @property
    def tied(self) -> Mapping[str, str]:
        """Tensors that a file may hold as copies, each with the name of the one that is read."""
        return {}

    @classmethod
    def settings(cls, config: Config) -> Config:
        """The config with one spelling for each setting: that of the fields."""
        return config

    @classmethod
    def with_classes(cls, config: Config, classes: Sequence[str]) -> Config:
        """The config of the same network with a head for these classes."""
        kept = {key: config[key] for key in config if key not in ("num_labels", "problem_type")}
        numbers = {label: number for number, label in enumerate(classes)}
        labels = {str(number): label for number, label in enumerate(classes)}
        return kept | {"id2label": labels, "label2id": numbers}

    @classmethod
    def from_config(cls, config: Config, ignore: tuple[str, ...] = ()) -> Self:
        """The network that the config describes. `ignore` has keys to treat as inert."""
        settings, fields = cls.settings(dict(config)), cls._fields()
        refused = [
            f"{key}={json.dumps(value)[:80]}"
            for key, value in settings.items()
            if key not in fields and value is not None and value not in cls.FIXED.get(key, ())
            if not any(fnmatch.fnmatchcase(key, pattern) for pattern in (*cls.INERT, *ignore))
        ]
        if refused:
            raise ValueError(
                f"purenet's {cls.__name__} does not implement {', '.join(refused)}; "
                "name a setting in ignore_settings= if you know that it changes no result"
            )
        settings = {key: value for key, value in settings.items() if key in fields}
        for field in (field for field in dataclasses.fields(cls) if field.name in settings):
            if not _is_a(value := settings[field.name], field.type):
                kind = field.type.__name__ if isinstance(field.type, type) else field.type
                raise ValueError(f"{field.name} must be of type {kind}, got {value!r}")
        return cls(**settings)

    def to_config(self) -> Config:
        """The config that it came with, brought up to date with the fields."""
        kind = {"model_type": self.model_type, "architectures": [self.architecture]}
        stated = (name for name in self._fields() if name not in ("classes", "per_token"))
        fields = {name: getattr(self, name) for name in stated}
        return self._published_config() | kind | fields

    @staticmethod
    def count_labels(config: Config) -> int:
        labels = config.get("id2label")
        return config.get("num_labels", 2 if labels is None else len(labels))

    @staticmethod
    def ending(config: Config) -> str:
        """How the name of the config's class ends, such as "ForMaskedLM" or "Model". Or ""."""
        name = (config.get("architectures") or [""])[0]
        found = re.search(r"(For[A-Z]\w*|(LMHead)?Model)$", name)
        return found[0] if found else ""

    def _check_stored(self, **values: Any) -> None:
        """Refuses to save other values of fields that this `model_type`'s config does not have."""
        for name, value in values.items():
            if getattr(self, name) != value:
                raise ValueError(
                    f"transformers' {self.model_type} always has {name}={value}, so it would give "
                    "other outputs than this model; save the params with pn.save"
                )

    def _published_config(self) -> Config:
        config, count = json.loads(self.published).get(CONFIG, {}), self.classes
        if count is None or (config and self.settings(dict(config))["classes"] == count):
            return config
        return self.with_classes(config, unnamed_classes(count))

    @classmethod
    def _fields(cls) -> list[str]:
        shared = Family.__dataclass_fields__
        return [field.name for field in dataclasses.fields(cls) if field.name not in shared]


class Block(Layer):
    """Attention, then an MLP, each with a norm and its input added.

    It takes x, or a dict of attention's inputs.

    Attributes:
        activation: its name in `ACTIVATIONS`.
        dropout: follows each of the parts in `dropped`.
        gated: whether the activation acts on a second `up`, named "gate", and multiplies the first.
        out_bias: whether a bias follows an attention that has none.
        post_norm: whether the norm follows each sum, as in BERT. Otherwise it precedes each part.
        layer_scale: whether each part's output has a learned factor for each feature.
    """

    norm: Layer
    attention: MultiHeadAttention
    up: Dense
    activation: str
    dropout: Dropout | None = None
    gated: bool = False
    out_bias: bool = False
    dropped: tuple[str, ...] = dataclasses.field(default=("attention", "mlp"), repr=False)
    post_norm: bool = dataclasses.field(default=False, repr=False)
    layer_scale: bool = dataclasses.field(default=False, repr=False)

    def forward(self, scope: Scope, inputs: jax.Array | dict[str, jax.Array]) -> jax.Array:
        def attend(x: jax.Array) -> jax.Array:
            given = inputs | {"x": x} if isinstance(inputs, dict) else x
            y = scope.run("attention", self.attention, given)
            return scope.run("out_bias", Bias(), y) if self.out_bias else y

        x = inputs["x"] if isinstance(inputs, dict) else inputs
        for name, part in (("attention", attend), ("mlp", functools.partial(self._mlp, scope))):
            y = part(x if self.post_norm else scope.run(f"{name}_norm", self.norm, x))
            if self.layer_scale:
                scale = scope.param(f"{name}_scale", y.shape[-1:], jax.nn.initializers.ones)
                y *= scale.astype(y.dtype)[None, None]
            if self.dropout is not None and name in self.dropped:
                y = scope.run(f"{name}_dropout", self.dropout, y)
            x = scope.run(f"{name}_norm", self.norm, x + y) if self.post_norm else x + y
        return x

    def _mlp(self, scope: Scope, x: jax.Array) -> jax.Array:
        activation = ACTIVATIONS[self.activation]
        if self.post_norm or self.layer_scale:  # In a `Sequential` it gets a CPU kernel.
            activation = functools.partial(Sequential([activation]).forward, scope)
        if self.gated:
            y = activation(scope.run("gate", self.up, x)) * scope.run("up", self.up, x)
        else:
            y = activation(scope.run("up", self.up, x))
        return scope.run("down", Dense(x.shape[-1], use_bias=self.up.use_bias), y)


def unnamed_classes(count: int) -> list[str]:
    return [f"LABEL_{number}" for number in range(count)]


def _is_a(value: Any, kind: Any) -> bool:
    """Whether a value from JSON suits a field's annotation."""
    if isinstance(kind, types.UnionType):
        return any(_is_a(value, choice) for choice in get_args(kind))
    if get_origin(kind) is tuple:
        return isinstance(value, list | tuple) and all(_is_a(v, get_args(kind)[0]) for v in value)
    return kind is Any or isinstance(value, int | float if kind is float else kind)
