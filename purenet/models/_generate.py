"""`generate`: one compiled program that reads a prompt and appends tokens to it."""

import dataclasses
import functools
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet import core
from purenet.core import Variables, check_count, is_float, is_real
from purenet.data import pad
from purenet.layers import Layer, LoRA, as_layer, infer
from purenet.models._cache import Layout, layout, seek
from purenet.models._language import LanguageModel
from purenet.text import printable

_PROMPT_CHUNK = 512  # Steps read at once. Their attention takes this many rows of the cache's size.
_MOST_TOKENS = 2**24  # Up to here, float32 tells all positions apart.
_FEW_ROWS = 4


class _Progress(NamedTuple):
    """The loop's carry."""

    tokens: Any  # The prompts, with room for the new tokens.
    state: Variables
    ended: Any  # For each row, whether it has its end token.
    number: Any = np.int32(0)  # The steps taken.
    nan: Any = np.False_
    acausal: Any = np.False_
    vocabulary: Any = np.int32(0)


class _Sampling(NamedTuple):
    """How tokens are drawn. These are arguments of the program, so other values reuse it."""

    temperature: np.float32
    top_p: np.float32 | None
    key: jax.Array


def generate(
    model: Layer,
    params: Variables,
    prompt: Any,
    steps: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Any = None,
    on_token: Callable[[np.ndarray], object] | None = None,
    seed: int = 0,
    lengths: Any = None,
    state: Variables | None = None,
) -> np.ndarray:
    """The prompts, (batch, width), with `steps` more tokens each: (batch, width + steps).

    Each row gets its new tokens right after its own, and then zeros.

    The model takes tokens and gives logits, (batch, steps, vocabulary). It gets a cache if its
    steps meet only in causal attention, and its positions come from `rotary=`, `Bias(axes=2)` or
    `scope.positions`. Any other runs over all tokens up to three times for each new one, and a
    warning says why.

    The loop is one program, so call it outside `jit`. With a cache, up to 4 rows share a program
    for all lengths up to 256, 1,024, 4,096 and each further power of two; more rows share one for
    each multiple of 64. Of a publisher's options of generation, it reads only the end tokens.

    Args:
        prompt: an array, lists of unequal length, `(tokens, lengths)`, or a tokenizer's dict. The
            tokens that its mask hides are left out, so each row of the result begins with text.
        temperature: 0 takes the likeliest token. Above, tokens are drawn by `seed` from the softmax
            of `logits / temperature`. The default is 0, or 1 with `top_k` or `top_p`.
        top_k: draws from so many of the likeliest tokens only.
        top_p: draws from the fewest likeliest tokens that have this probability together, after
            `temperature` and `top_k`. Tokens that tie with the last of them count too.
        stop: end tokens. A row keeps its own, and the loop ends when all rows have one. The
            default is a published model's `eos_token_id`; `[]` takes all the steps.
        on_token: gets each step's new tokens as they come, (batch,), with 0 for a row that ended.
        seed: decides the draws. Each row gets its own.
        lengths: those of prompts that are padded at their ends.

    Raises:
        ValueError: the model has too few positions, lacks a token, gives NaN, or is not causal.
    """
    core.check_untraced("generate", (params, state, prompt, lengths))
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function of the new tokens, got {on_token!r:.80}")
    model = as_layer(model)
    steps = check_count("steps", steps)
    sampling = _sampling(temperature, top_k, top_p, core.check_seed(seed))
    prompt, lengths = _prompts(prompt, lengths)
    ends = _end_tokens(model, stop)
    params, state = core.for_device("params", params), core.for_device("state", state or {})
    shapes, structure = jax.tree.flatten(jax.tree.map(_shape, (params, state)))
    batch, width = prompt.shape
    needed = int(lengths.max()) + steps
    is_fixed = _reads_no_globals(model)
    plan = (_layout if is_fixed else _layout.__wrapped__)(model, structure, tuple(shapes), batch)
    cache = plan if isinstance(plan, Layout) else None
    if cache is not None and needed > cache.limit:
        raise ValueError(
            f"a prompt of {lengths.max()} tokens and {steps} steps need {needed} positions, but "
            f"the model has {cache.limit}; shorten the prompt, or take fewer steps"
        )
    if needed > _MOST_TOKENS:
        raise ValueError(
            f"steps={steps} would make rows of {needed} tokens, but generate makes at most "
            f"{_MOST_TOKENS}; take fewer steps"
        )
    first_state = jax.device_get(state)
    if cache is None:
        size = needed
        warnings.warn(f"generate runs over all tokens for each new one, as {plan}", stacklevel=2)
    else:  # The zeros are NumPy's, since JAX would compile a program for each shape of them.
        size = int(min(_rounded_up(needed, batch), cache.limit))
        first_state = cache.added_to(first_state, size, np.zeros)
    now = _Progress(_to_width(prompt, size), first_state, np.zeros(batch, bool))
    function = _generate_fixed() if is_fixed else _generate
    run: Any = functools.partial(function, model, top_k=top_k, cache=cache)
    run = run if is_fixed else core.Program(run)
    with core.away_from_other_meshes((params, state)):
        for until in range(1, steps + 1) if on_token else [steps]:
            now = run(params, state, now, lengths, np.int32(until), ends, sampling)
            found = jax.device_get(now._replace(state={}))
            _check(found, prompt, params)
            if on_token:
                on_token(_at(found.tokens, lengths + until - 1))
            if found.ended.all():
                break
    return _to_width(found.tokens, width + steps)


def _sampling(
    temperature: float | None, top_k: int | None, top_p: float | None, seed: int
) -> _Sampling | None:
    """Checks the options. None stands for the likeliest token."""
    if top_k is not None:
        check_count("top_k", top_k)
    if top_p is not None and not (is_real(top_p) and 0 < top_p <= 1):
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p!r}")
    temperature = float(bool(top_k or top_p)) if temperature is None else temperature
    if not is_real(temperature) or not 0 <= float(temperature) < math.inf:
        raise ValueError(f"temperature must be a number from 0, got {temperature!r}")
    if not temperature:
        return None
    share = None if top_p is None else np.float32(top_p)
    return _Sampling(np.float32(temperature), share, core.key_from_seed(seed))


def _end_tokens(model: Layer, stop: Any) -> np.ndarray:
    base = model.model if isinstance(model, LoRA) else model
    if isinstance(base, LanguageModel) and base.classes is not None:
        raise TypeError(
            f"generate needs logits of tokens, but with classes={base.classes} the model has no "
            "head for them; load it without classes"
        )
    stop = getattr(base, "end_tokens", []) if stop is None else stop
    ends = np.ravel(list(stop) if isinstance(stop, set) else stop)
    if ends.size and (ends.dtype.kind not in "iu" or ends.min() < 0 or ends.max() >= 2**31):
        raise ValueError(
            f"stop must be tokens' numbers, such as [tokenizer.eos_token_id], got {stop!r:.80}"
        )
    return ends.astype(np.int32)


def _prompts(prompt: Any, lengths: Any) -> tuple[np.ndarray, np.ndarray]:
    """Both as int32, with zeros in the padding."""
    own, is_listed = None, isinstance(prompt, list | tuple)
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        rows = prompt["input_ids"]
        masks = prompt.get("attention_mask", [np.ones(np.shape(row)) for row in rows])
        texts = [np.asarray(row)[np.asarray(m) != 0] for row, m in zip(rows, masks, strict=True)]
        prompt, own = pad(texts, length=max(map(np.size, masks), default=0))
    elif is_listed and [np.ndim(part) for part in prompt] == [2, 1]:
        prompt, own = prompt
    elif is_listed and len({np.shape(row) for row in prompt}) > 1:
        prompt, own = pad(prompt)
    if own is not None and lengths is not None:
        raise ValueError("these prompts bring their own lengths; leave lengths out")
    lengths = lengths if own is None else own
    prompt = np.asarray(core.as_values("prompt", prompt))
    if prompt.ndim != 2 or not prompt.size or prompt.dtype.kind not in "iu":
        raise ValueError(
            "prompt must be a tokenizer's numbers, of shape (batch, width) with a token or more, "
            f"got {prompt.dtype} of shape {prompt.shape}; prompt[None] makes a batch of one"
        )
    batch, width = prompt.shape
    lengths = np.full(batch, width) if lengths is None else core.as_values("lengths", lengths)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise ValueError(
            f"lengths must be {batch} whole numbers, got {lengths.dtype} of shape {lengths.shape}"
        )
    if (bad := lengths[(lengths < 1) | (lengths > width)]).size:
        raise ValueError(f"lengths must be from 1 to the {width} tokens given, got {bad[0]}")
    lengths = np.asarray(lengths, np.int32)
    prompt = np.where(np.arange(width) < lengths[:, None], prompt, 0)
    if (bad := prompt[(prompt < 0) | (prompt >= 2**31)]).size:
        raise ValueError(f"prompt holds {bad[0]}, which is no token; for padding, pass lengths=")
    return prompt.astype(np.int32), lengths


def _rounded_up(size: int, batch: int) -> int:
    """Few rows can afford much spare room, which spares a chat most of its compilations."""
    if batch > _FEW_ROWS:
        return -(-size // 64) * 64
    return next(room for room in (256, 1024, 4096, 1 << (size - 1).bit_length()) if room >= size)


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf))


def _to_width(tokens: Any, width: int) -> Any:
    library = np if isinstance(tokens, np.ndarray) else jnp
    return library.pad(tokens[:, :width], ((0, 0), (0, max(width - tokens.shape[1], 0))))


def _reads_no_globals(part: Any) -> bool:
    """Whether a model has no code of the user's, so that an equal one computes the same."""
    if isinstance(part, tuple):
        return all(map(_reads_no_globals, part))
    if isinstance(part, Layer):  # Initializers do not run at inference.
        names = [field.name for field in dataclasses.fields(part)]
        fields = tuple(getattr(part, name) for name in names if not name.endswith("_init"))
        return type(part).__module__.startswith("purenet.") and _reads_no_globals(fields)
    if callable(part):
        module, name = str(getattr(part, "__module__", "")), getattr(part, "__name__", "")
        return module.startswith("jax.") and getattr(sys.modules.get(module), name, None) is part
    return isinstance(part, numbers.Number | str | np.dtype | None)


@functools.lru_cache(16)
def _layout(model: Layer, structure: Any, shapes: tuple[Any, ...], batch: int) -> Layout | str:
    """The model's cache, or why it can have none."""
    params, state = structure.unflatten(shapes)
    try:
        return layout(model, params, state, jax.ShapeDtypeStruct((batch, 1), jnp.int32))
    except ValueError as error:
        return printable(str(error))


def _check(found: _Progress, prompt: np.ndarray, params: Variables) -> None:
    leaves, vocabulary = core.leaves_by_path(params), int(found.vocabulary)
    tables = [leaf for path, leaf in leaves.items() if path.endswith("embedding")]
    # A model may take tokens that it never gives, such as one that marks the start.
    is_lacking = found.nan or all(prompt.max() >= len(table) for table in tables)
    if prompt.max() >= vocabulary and is_lacking:
        raise ValueError(
            f"the prompt holds the token {prompt.max()}, but the model's are from 0 to "
            f"{vocabulary - 1}; use the model's own tokenizer"
        )
    if found.nan:
        raise ValueError(
            "the model gives NaN; it may have fewer positions than the prompt and the steps need, "
            "or NaN in its weights. pn.first_nan names the layer"
        )
    if found.acausal:
        raise ValueError(
            "generate needs a causal model, but this one's logits at a step depend on later "
            "tokens or on their number; give attention causal=True, and pad convolutions in front"
        )


def _generate(
    model: Layer,
    params: Variables,
    state: Variables,
    now: _Progress,
    lengths: jax.Array,
    until: jax.Array,
    ends: jax.Array,
    sampling: _Sampling | None,
    *,
    top_k: int | None,
    cache: Layout | None,
) -> _Progress:
    """Goes on until so many steps are taken, or all rows have ended."""
    shape = now.tokens.shape

    def apply(state: Variables, tokens: jax.Array) -> tuple[jax.Array, Variables]:
        logits, state = model.apply(params, state, tokens, train=False)
        if not is_float(logits) or logits.ndim != 3 or logits.shape[:2] != tokens.shape:
            raise TypeError(
                f"for tokens of shape {tokens.shape}, generate needs logits of that shape with an "
                f"axis for the vocabulary, but the model gives {jax.tree.map(jnp.shape, logits)}"
            )
        return core.widened(logits), state

    if cache is None:
        read, width = _by_full_passes(lambda x: apply(state, x)[0], params, shape)
    else:
        read, now = _by_cache(apply, cache, now, lengths)
        width = int(cache.limit) if cache.limit <= _MOST_TOKENS else 1
    # This refuses spare leaves. A model with a weight for each position needs its whole width.
    whole = jax.ShapeDtypeStruct((shape[0], width), jnp.int32)
    jax.eval_shape(functools.partial(infer, model), params, state, whole)

    def step(now: _Progress) -> _Progress:
        logits, state, acausal = read(now.state, now.tokens, lengths + now.number - 1)
        new = jnp.where(now.ended, 0, _chosen(logits, now.number, sampling, top_k))
        return _Progress(
            now.tokens.at[jnp.arange(shape[0]), lengths + now.number].set(new),
            state,
            now.ended | (new[:, None] == ends[None]).any(1),
            now.number + 1,
            now.nan | (jnp.isnan(logits).any(1) & ~now.ended).any(),
            now.acausal | acausal,
            jnp.int32(logits.shape[-1]),
        )

    return jax.lax.while_loop(lambda now: (now.number < until) & ~now.ended.all(), step, now)


@functools.cache
def _generate_fixed() -> Callable[..., _Progress]:
    """For a model that `_reads_no_globals`. It spares each further call the trace."""
    return core.portable_jit(_generate, static_argnames=("top_k", "cache"), donate_argnames="now")


def _chosen(
    logits: jax.Array, number: jax.Array, sampling: _Sampling | None, top_k: int | None
) -> jax.Array:
    if sampling is None:
        return logits.argmax(-1).astype(jnp.int32)
    temperature, top_p, key = sampling
    tokens = None
    if top_k is not None and top_k < logits.shape[-1]:
        logits, tokens = jax.lax.top_k(logits, top_k)
    # The largest is 0 even where it is infinite, or where the temperature rounds to 0.
    largest = logits.max(-1, keepdims=True)
    scaled = jnp.where(logits == largest, 0, (logits - largest) / temperature)
    if top_p is not None:
        scaled = jnp.where(_nucleus(jax.nn.softmax(scaled), top_p), scaled, -jnp.inf)
    with jax.threefry_partitionable(True):  # A seed's tokens must not depend on that flag.
        drawn = jax.random.categorical(jax.random.fold_in(key, number), scaled, mode="low")
    return (drawn if tokens is None else _at(tokens, drawn)).astype(jnp.int32)


def _nucleus(shares: jax.Array, top_p: np.float32) -> jax.Array:
    """Which tokens `top_p` keeps. It finds the least share bit by bit, since a sort is slower."""
    bits = jax.lax.bitcast_convert_type(shares.astype(jnp.float32), jnp.int32)

    def refined(place: jax.Array, least: jax.Array) -> jax.Array:
        trial = least | (2**30 >> place).astype(jnp.int32)
        return jnp.where(shares.sum(1, where=bits >= trial, keepdims=True) >= top_p, trial, least)

    return bits >= jax.lax.fori_loop(0, 31, refined, jnp.zeros_like(bits[:, :1]))


def _at(x: Any, positions: Any) -> Any:
    return x[np.arange(len(x)), positions]


def _by_cache(
    apply: Callable[..., Any], cache: Layout, now: _Progress, lengths: jax.Array
) -> tuple[Callable[..., Any], _Progress]:
    """A function that gives the logits after the tokens at some positions, and the first carry.

    The first step reads the prompts' last tokens, so the logits of the others are never computed.
    """
    room = now.tokens.shape[1]
    size = min(-(-room // 16), _PROMPT_CHUNK)

    def read_chunk(number: jax.Array, state: Variables) -> Variables:
        padded = _to_width(now.tokens, room + size)
        return apply(state, jax.lax.dynamic_slice_in_dim(padded, number * size, size, 1))[1]

    if cache.leaves:
        count = jnp.where(now.number == 0, (lengths.max() + size - 2) // size, 0)
        state = jax.lax.fori_loop(0, count, read_chunk, now.state)
        now = now._replace(state=seek(state, lengths + now.number - 1))

    def read(state: Variables, tokens: jax.Array, last: jax.Array) -> tuple[Any, ...]:
        logits, state = apply(state, _at(tokens, last)[:, None])
        return logits[:, 0], state, False

    return read, now


def _by_full_passes(
    model: Callable[[jax.Array], jax.Array], params: Variables, shape: tuple[int, ...]
) -> tuple[Callable[..., Any], int]:
    """A function as `_by_cache` gives, and the width at which it runs the model.

    Each step runs twice with other padding, which a causal model ignores.
    """
    batch, width = shape
    # A model with a weight for each position takes only sequences of that length.
    sizes = {size for leaf in jax.tree.leaves(params) for size in leaf.shape if size > width}
    traces = (_trace(model, batch, size) for size in (width, *sorted(sizes)))
    traced = next(filter(None, traces), None)
    if traced is None:  # It takes none of them, so this raises its own error.
        try:
            traced = jax.make_jaxpr(model)(np.zeros(shape, "int32"))
        except Exception as error:
            error.add_note(f"generate ran the model on {width} tokens: the prompt and the steps.")
            raise
    width = traced.in_avals[0].shape[1]
    results: list[Any] = [v.aval for e in core.equations(traced) for v in e.outvars]
    types = [result.dtype for result in results if is_float(result)]
    types += [] if jax.default_backend() == "cpu" else [jnp.float16]  # As coarse as a GPU's TF32.
    rounding = max(1e-3, 16 * max(float(jnp.finfo(dtype).eps) for dtype in types))
    takes_fewer = _trace(model, batch, width - 1) is not None

    def read(state: Variables, tokens: jax.Array, last: jax.Array) -> tuple[Any, ...]:
        def padded_with(token: Any, width: int = width) -> jax.Array:
            known = jnp.arange(width)[None] <= last[:, None]
            return _at(model(jnp.where(known, _to_width(tokens, width), token)), last)

        logits, other = jax.lax.map(padded_with, jnp.arange(2, dtype=jnp.int32))
        acausal = _differ(logits, other, 1e-5)
        if takes_fewer:  # Another program, which may round otherwise.
            acausal |= _differ(logits, padded_with(0, width - 1), rounding)
        return logits, state, acausal

    return read, width


def _trace(model: Callable[[jax.Array], jax.Array], batch: int, width: int) -> Any:
    """None, if the model does not take so many tokens."""
    try:
        return jax.make_jaxpr(model)(jax.ShapeDtypeStruct((batch, width), jnp.int32))
    except (TypeError, ValueError, IndexError, AssertionError):
        return None


def _differ(first: jax.Array, second: jax.Array, tolerance: float) -> jax.Array:
    size = jnp.where(jnp.isfinite(first), abs(first), 0).max()
    return (abs(first - second) > tolerance * size).any()
