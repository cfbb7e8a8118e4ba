"""`generate`: one compiled program that reads a prompt and appends tokens to it."""

import dataclasses
import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import (
    Program,
    Variables,
    as_values,
    away_from_other_meshes,
    check_count,
    equations,
    for_device,
    is_float,
    is_real,
    key_from_seed,
    leaves_by_path,
    widened,
)
from purenet.layers import Layer, as_layer, infer
from purenet.models._cache import Layout, NoCacheError, layout, seek

_PROMPT_CHUNK = 512  # Steps read at once. Their attention takes this many rows of the cache's size.
_MOST_TOKENS = 2**24  # Up to here, float32 tells all positions apart.


def generate(
    model: Layer,
    params: Variables,
    prompt: Any,
    steps: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    seed: int = 0,
    lengths: Any = None,
    state: Variables | None = None,
) -> np.ndarray:
    """The prompts, (batch, width), with `steps` more tokens each: (batch, width + steps).

    The model takes tokens and gives logits, (batch, steps, vocabulary). It gets a cache if its
    steps meet only in causal attention, and its positions come from `rotary=`, `Bias(axes=2)` or
    `scope.positions`; `pn.models.init_cache` says why another gets none. That one runs over all
    tokens up to three times for each new one.

    The loop is one program, so call it outside `jit`. A further call with the same computation,
    shapes, `steps` and `top_k` compiles nothing. It does not stop at an end token, and reads none
    of a publisher's options of generation.

    Args:
        temperature: 0 takes the likeliest token. Above, tokens are drawn by `seed` from the softmax
            of `logits / temperature`. The default is 0, or 1 with `top_k`.
        top_k: draws from so many of the likeliest tokens only.
        seed: decides the draws. Each row gets its own.
        lengths: those of prompts that are padded at their ends. Each gets its new tokens right
            after its own, and then zeros.

    Raises:
        ValueError: the model has too few positions, lacks a token, gives NaN, or is not causal.
    """
    check_count("steps", steps)
    if top_k is not None:
        check_count("top_k", top_k)
    temperature = float(top_k is not None) if temperature is None else temperature
    if not is_real(temperature) or not 0 <= float(temperature) < math.inf:
        raise ValueError(f"temperature must be a number from 0, got {temperature!r}")
    model, key, (prompt, lengths) = as_layer(model), key_from_seed(seed), _prompts(prompt, lengths)
    weights = for_device("params", params), for_device("state", state or {})
    shapes, structure = jax.tree.flatten(jax.tree.map(_shape, weights))
    (batch, width), needed = prompt.shape, int(lengths.max()) + int(steps)
    is_fixed = _reads_no_globals(model)
    cache = (_layout if is_fixed else _layout.__wrapped__)(model, structure, tuple(shapes), batch)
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
    size = needed if cache is None else int(min(width + steps, cache.limit))
    sampling = (np.float32(temperature), key) if temperature else None
    given = _to_width(prompt, size)
    function = _generate_fixed if is_fixed else _generate
    run: Any = functools.partial(function, model, steps=steps, top_k=top_k, cache=cache)
    run = run if is_fixed else Program(run)
    with away_from_other_meshes(weights):
        tokens, faults = jax.device_get(run(*weights, given, lengths, sampling))
    _check(faults, prompt, weights[0])
    return _to_width(tokens, width + steps)


def _prompts(prompt: Any, lengths: Any) -> tuple[np.ndarray, np.ndarray]:
    """Both as int32, with zeros in the padding."""
    if isinstance(prompt, list | tuple) and len({np.shape(row) for row in prompt}) > 1:
        raise ValueError("the prompts differ in length; pad them at their ends, and pass lengths=")
    prompt = np.asarray(as_values("prompt", prompt))
    if prompt.ndim != 2 or not prompt.size or prompt.dtype.kind not in "iu":
        raise ValueError(
            "prompt must be a tokenizer's numbers, of shape (batch, width) with a token or more, "
            f"got {prompt.dtype} of shape {prompt.shape}; prompt[None] makes a batch of one"
        )
    batch, width = prompt.shape
    lengths = np.full(batch, width) if lengths is None else as_values("lengths", lengths)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise ValueError(
            f"lengths must be {batch} whole numbers, got {lengths.dtype} of shape {lengths.shape}"
        )
    if (bad := lengths[(lengths < 1) | (lengths > width)]).size:
        raise ValueError(f"lengths must be from 1 to the {width} tokens given, got {bad[0]}")
    lengths = np.asarray(lengths, np.int32)
    prompt = np.where(np.arange(width) < lengths[:, None], prompt, 0)
    if (bad := prompt[(prompt < 0) | (prompt >= 2**31)]).size:
        raise ValueError(
            f"the prompt holds {bad[0]}, which is no token; for padding, pass lengths="
        )
    return prompt.astype(np.int32), lengths


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf))


def _to_width(tokens: Any, width: int) -> Any:
    pad = np.pad if isinstance(tokens, np.ndarray) else jnp.pad
    return pad(tokens[:, :width], ((0, 0), (0, max(width - tokens.shape[1], 0))))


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
def _layout(model: Layer, structure: Any, shapes: tuple[Any, ...], batch: int) -> Layout | None:
    params, state = structure.unflatten(shapes)
    try:
        return layout(model, params, state, jax.ShapeDtypeStruct((batch, 1), jnp.int32))
    except NoCacheError:
        return None


def _check(faults: dict[str, Any], prompt: np.ndarray, params: Variables) -> None:
    tables = [leaf for path, leaf in leaves_by_path(params).items() if path.endswith("embedding")]
    # A model may take tokens that it never gives, such as one that marks the start.
    vocabulary = int(faults["vocabulary"])
    is_lacking = faults["nan"] or all(prompt.max() >= len(table) for table in tables)
    if prompt.max() >= vocabulary and is_lacking:
        raise ValueError(
            f"the prompt holds the token {prompt.max()}, but the model's are from 0 to "
            f"{vocabulary - 1}; use the model's own tokenizer"
        )
    if faults["nan"]:
        raise ValueError(
            "the model gives NaN; it may have fewer positions than the prompt and the steps need, "
            "or NaN in its weights. pn.first_nan names the layer"
        )
    if faults["acausal"]:
        raise ValueError(
            "generate needs a causal model, but this one's logits at a step depend on later "
            "tokens or on their number; give attention causal=True, and pad convolutions in front"
        )


def _generate(
    model: Layer,
    params: Variables,
    state: Variables,
    tokens: jax.Array,
    lengths: jax.Array,
    sampling: tuple[jax.Array, jax.Array] | None,
    *,
    steps: int,
    top_k: int | None,
    cache: Layout | None,
) -> tuple[jax.Array, dict[str, Any]]:
    """`tokens` has the prompts, and room for the new ones."""

    def apply(state: Variables, tokens: jax.Array) -> tuple[jax.Array, Variables]:
        logits, state = model.apply(params, state, tokens, train=False)
        if not is_float(logits) or logits.ndim != 3 or logits.shape[:2] != tokens.shape:
            raise TypeError(
                f"for tokens of shape {tokens.shape}, generate needs logits of that shape with an "
                f"axis for the vocabulary, but the model gives {jax.tree.map(jnp.shape, logits)}"
            )
        return widened(logits), state

    if cache is None:
        read, width = _by_full_passes(lambda x: apply(state, x)[0], params, tokens.shape)
        carry = None
    else:
        read, carry = _by_cache(apply, cache, state, tokens, lengths, steps)
        width = int(cache.limit) if cache.limit <= _MOST_TOKENS else 1
    # This refuses spare leaves. A model with a weight for each position needs its whole width.
    whole = jax.ShapeDtypeStruct((len(tokens), width), jnp.int32)
    jax.eval_shape(functools.partial(infer, model), params, state, whole)
    rows = jnp.arange(len(tokens))

    def step(before: tuple[jax.Array, Any], number: jax.Array) -> tuple[Any, dict[str, Any]]:
        tokens, carry = before
        logits, carry, acausal = read(carry, tokens, lengths + number - 1)
        tokens = tokens.at[rows, lengths + number].set(_chosen(logits, number, sampling, top_k))
        faults = {"nan": jnp.isnan(logits).any(), "acausal": acausal}
        return (tokens, carry), faults | {"vocabulary": logits.shape[-1]}

    (tokens, _), faults = jax.lax.scan(step, (tokens, carry), jnp.arange(steps, dtype=jnp.int32))
    return tokens, jax.tree.map(jnp.max, faults)


_generate_fixed = jax.jit(_generate, static_argnames=("steps", "top_k", "cache"))
"""For a model that `_reads_no_globals`. It spares each further call the trace."""


def _chosen(logits: jax.Array, number: jax.Array, sampling: Any, top_k: int | None) -> jax.Array:
    if sampling is None:
        return logits.argmax(-1).astype(jnp.int32)
    (temperature, key), tokens = sampling, None
    if top_k is not None and top_k < logits.shape[-1]:
        logits, tokens = jax.lax.top_k(logits, top_k)
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature
    with jax.threefry_partitionable(True):  # A seed's tokens must not depend on that flag.
        drawn = jax.random.categorical(jax.random.fold_in(key, number), scaled, mode="low")
    return (drawn if tokens is None else _at(tokens, drawn)).astype(jnp.int32)


def _at(x: jax.Array, positions: jax.Array) -> jax.Array:
    return x[jnp.arange(len(x)), positions]


def _by_cache(
    apply: Callable[..., Any],
    cache: Layout,
    state: Variables,
    tokens: jax.Array,
    lengths: jax.Array,
    steps: int,
) -> tuple[Callable[..., Any], Variables]:
    """A function that gives the logits after the tokens at some positions, and its first carry.

    The first step reads the prompts' last tokens, so the logits of the others are never computed.
    """
    state, width = cache.added_to(state, tokens.shape[1]), tokens.shape[1] - steps - 1
    if width and cache.leaves:
        count = -(-width // _PROMPT_CHUNK)
        chunks = _to_width(tokens, -(-width // count) * count).reshape(len(tokens), count, -1)
        state, _ = jax.lax.scan(lambda s, x: (apply(s, x)[1], None), state, chunks.swapaxes(0, 1))
        state = seek(state, lengths - 1)

    def read(state: Variables, tokens: jax.Array, last: jax.Array) -> tuple[Any, ...]:
        logits, state = apply(state, _at(tokens, last)[:, None])
        return logits[:, 0], state, False

    return read, state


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
    try:
        traced = next(filter(None, traces), None) or jax.make_jaxpr(model)(
            jnp.zeros(shape, "int32")
        )
    except Exception as error:
        error.add_note(f"generate ran the model on {width} tokens: the prompt and the steps.")
        raise
    width = traced.in_avals[0].shape[1]
    types = [v.aval.dtype for e in equations(traced) for v in e.outvars if is_float(v.aval)]
    types += [] if jax.default_backend() == "cpu" else [jnp.float16]  # As coarse as a GPU's TF32.
    rounding = max(1e-3, 16 * max(float(jnp.finfo(dtype).eps) for dtype in types))
    takes_fewer = _trace(model, batch, width - 1) is not None

    def read(_: None, tokens: jax.Array, last: jax.Array) -> tuple[Any, ...]:
        def padded_with(token: Any, width: int = width) -> jax.Array:
            known = jnp.arange(width)[None] <= last[:, None]
            return _at(model(jnp.where(known, _to_width(tokens, width), token)), last)

        logits, other = jax.lax.map(padded_with, jnp.arange(2, dtype=jnp.int32))
        acausal = _differ(logits, other, 1e-5)
        if takes_fewer:  # Another program, which may round otherwise.
            acausal |= _differ(logits, padded_with(0, width - 1), rounding)
        return logits, None, acausal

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
