"""What a published architecture declares for `load` and `save`, and the block of transformers."""

import dataclasses
import fnmatch
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, get_args

import jax
from jax.typing import DTypeLike

from purenet import layers
from purenet.core import check_count, check_number
from purenet.layers import Bias, Dense, Dropout, Layer, MultiHeadAttention, Scope, Sequential

Config = dict[str, Any]
CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
GENERATION = "generation_config.json"
CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"

_MOST_BLOCKS = 10_000
MOST_SIDE = 2**16  # Of a head, or of an image.
MOST_SIZE = 2**24

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {  # By transformers' names.
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
Attention = functools.partial(MultiHeadAttention, broadcast_dropout=False)  # As PyTorch drops.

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


class Variant(NamedTuple):
    """What sets one `model_type` apart within its family."""

    stem: str  # The start of the names of transformers' classes.
    prefix: str  # The start of PyTorch's names. The files of a model without a head lack it.
    defaults: Mapping[str, Any] = {}  # Those of transformers, where they are not the fields'.
    constants: Mapping[str, Any] = {}  # The fields that its config lacks, and their only values.
    keys: Mapping[str, str] = {}  # The fields that its config spells otherwise.
    names: Mapping[str, str] = {}  # They add to the family's `NAMES`, or replace those.


class Family(Layer):
    """A network whose fields are settings of its `config.json`, under the same names.

    Every other key of that file must be in `FIXED` or `INERT`, or it is refused.

    Attributes:
        compute: the dtype in which it computes. By default float32, or that of its images.
    """

    if TYPE_CHECKING:  # Each family has these, as fields or as constants.
        classes: int | None = dataclasses.field(default=None, kw_only=True)
        model_type: str = dataclasses.field(default="", kw_only=True)

    VARIANTS: ClassVar[Mapping[str, Variant]]  # By `model_type`.
    ENDINGS: ClassVar[tuple[str, ...]] = ()  # Of the names of the classes whose weights it reads.
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {  # The values that are built, beside null.
        "add_cross_attention": (False,),
        "is_decoder": (False,),
        "is_encoder_decoder": (False,),
        "pruned_heads": ({},),
        "tie_encoder_decoder": (False,),
    }
    INERT: ClassVar[tuple[str, ...]] = tuple(_RECORDS.split())  # Keys that change no result.
    CHOICES: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_act": tuple(ACTIVATIONS)}
    LIMITS: ClassVar[Mapping[str, int]] = {}  # The sizes whose limit is not `MOST_SIZE`.
    DEPTH: ClassVar[str] = "num_hidden_layers"  # The field that counts the blocks.
    NAMES: ClassVar[Mapping[Any, str]] = {}  # For `load_torch`. A "~" stands for the prefix.
    HEADS: ClassVar[tuple[str, ...]]  # The modules that a new head replaces, its own name first.
    UNUSED: ClassVar[tuple[str, ...]] = ()  # What a file may hold beside the weights.
    BESIDE: ClassVar[tuple[str, ...]] = ()  # The files of settings beside the config.

    compute: DTypeLike | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # Where a model came from is not compared, so a run resumes after the model's files have moved.
    source: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)
    # The files of settings that it came with, as JSON, which `save` hands on.
    published: str = dataclasses.field(default="{}", kw_only=True, repr=False, compare=False)
    # `save_adapter` compares with the weights in this file, while that has the version it had.
    weights_file: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)
    weights_version: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)
    # A model without such a file gets a checksum for each leaf's path from `lora`.
    checksums: tuple[tuple[str, int], ...] = dataclasses.field(
        default=(), kw_only=True, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.compute is not None:
            object.__setattr__(self, "compute", layers.float_type("compute", self.compute))
        for name, choices in {"model_type": tuple(self.VARIANTS), **self.CHOICES}.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name}={value!r} is not implemented; it may be one of {choices}")
        if self.classes is None and type(None) not in self._fields()["classes"]:
            object.__setattr__(self, "classes", 0)  # For an image model, both mean no head.
        limits = {self.DEPTH: _MOST_BLOCKS, **self.LIMITS}
        for name, kinds in self._fields().items():
            _check_setting(name, getattr(self, name), kinds, limits.get(name, MOST_SIZE))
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
    def variant(self) -> Variant:
        return self.VARIANTS[self.model_type]

    @property
    def ending(self) -> str:
        """How the name of transformers' class ends, as which it is saved."""
        raise NotImplementedError

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape of a small input."""
        raise NotImplementedError

    @property
    def names(self) -> Mapping[Any, str]:
        """The map for `load_torch` and `save_torch`."""
        names = {**self.NAMES, **self.variant.names, **self._optional_names()}
        return {path: name.replace("~", self.variant.prefix) for path, name in names.items()}

    @property
    def tied(self) -> Mapping[str, str]:
        """Tensors that a file may hold as copies, each with the name of the one that is read."""
        return {}

    @classmethod
    def settings(cls, config: Config) -> Config:
        """The config with `classes`, and with one spelling for each setting: that of the fields."""
        raise NotImplementedError

    @classmethod
    def with_classes(cls, config: Config, classes: Sequence[str]) -> Config:
        """The config of the same network with a head for these classes. A tagger stays one."""
        kept = {key: config[key] for key in config if key not in ("num_labels", "problem_type")}
        numbers = {label: number for number, label in enumerate(classes)}
        labels = {str(number): label for number, label in enumerate(classes)}
        ending = TAGGER if classes and has_ending(config, TAGGER) else CLASSIFIER
        return kept | {"id2label": labels, "label2id": numbers, "architectures": [ending]}

    @classmethod
    def from_config(cls, config: Config, ignore: tuple[str, ...] = ()) -> Self:
        """The network that the config describes. `ignore` has keys to treat as inert."""
        variant = cls.VARIANTS[config.get("model_type", cls.model_type)]
        renamed = {key: field for field, key in variant.keys.items()}
        config = {renamed.get(key, key): value for key, value in config.items()}
        # transformers does not read a key that names one of the constants, so neither do we.
        settings = cls.settings({**variant.defaults, **config, **variant.constants})
        fields = cls._fields()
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
        return cls(**{key: value for key, value in settings.items() if key in fields})

    def to_config(self) -> Config:
        """The config that it came with, brought up to date with the fields."""
        variant = self.variant
        stated = {name: getattr(self, name) for name in self._fields()}
        for name, value in variant.constants.items():
            if stated.pop(name) != value:
                raise ValueError(
                    f"transformers' {self.model_type} always has {name}={value}, so it would give "
                    "other outputs than this model; save the params with pn.save"
                )
        kind = {"model_type": self.model_type, "architectures": [variant.stem + self.ending]}
        config = self._published_config() | kind | stated
        for field, key in variant.keys.items():
            config[key] = config.pop(field)
        return {key: config[key] for key in config if key not in ("classes", "per_token")}

    def _optional_names(self) -> Mapping[str, str]:
        """The names of the layers that only some settings have."""
        return {"head": self.HEADS[0]} if self.classes else {}

    def _published_config(self) -> Config:
        config, count = json.loads(self.published).get(CONFIG, {}), self.classes
        if count is None or (config and self.settings(dict(config))["classes"] == count):
            return config
        return self.with_classes(config, unnamed_classes(count))

    @classmethod
    def _fields(cls) -> dict[str, tuple[Any, ...]]:
        """The fields that are settings, each with the types in its annotation."""
        own = (f for f in dataclasses.fields(cls) if f.name not in Family.__dataclass_fields__)
        return {field.name: (field.type, *get_args(field.type)) for field in own}


def _check_setting(name: str, value: Any, kinds: tuple[Any, ...], most: int) -> None:
    """Refuses a value that suits none of the `kinds` in its field's annotation."""
    if value is None and type(None) in kinds:
        return
    if tuple[int, ...] in kinds and not isinstance(value, tuple):
        raise TypeError(f"{name} must be a tuple of whole numbers, got {value!r}")
    if int in kinds:
        takes_tuple = tuple[int, ...] in kinds or tuple[int, int] in kinds
        for size in value if takes_tuple and isinstance(value, tuple) else [value]:
            check_count(name, size, 0 if name in ("classes", "pad_token_id") else 1, most)
    elif float in kinds:
        check_number(name, value)
    elif bool in kinds and value not in (False, True):
        raise TypeError(f"{name} must be of type bool, got {value!r}")


def has_ending(config: Config, *endings: str) -> bool:
    """Whether the name of the config's class ends in one of these."""
    return (config.get("architectures") or [""])[0].endswith(endings)


def count_labels(config: Config) -> int:
    labels = config.get("id2label")
    return config.get("num_labels", 2 if labels is None else len(labels))


def unnamed_classes(count: int) -> list[str]:
    return [f"LABEL_{number}" for number in range(count)]


class Block(Layer):
    """Attention, then an MLP, each with a norm and a residual. It takes what attention takes.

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
