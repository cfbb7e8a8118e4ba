"""Multi-head attention, with its rotary positions and its cache of keys and values."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet import core
from purenet.core import Initializer, check_count, lecun_normal, wide_type
from purenet.kernels import attend, quarantined
from purenet.layers._call import dry_run
from purenet.layers._dense import affine
from purenet.layers._inputs import array_input, named_inputs, out_of_range, padded_sequences
from purenet.layers._layer import Layer, Scope
from purenet.layers._simple import Dropout

_INPUTS = ("context", "context_lengths", "mask", "bias", "positions", "context_positions")

_Real = jax.Array | None
"""Which steps are no padding: (batch, steps), or None for all."""
Rotary = float | tuple[float, ...]
"""A base, or the frequencies."""

ROOM_AXIS = {"cache_keys": -1, "cache_values": -2}
"""The cache in the state: keys are (batch, heads, size, room), values (batch, heads, room, size).

The products read keys and values as they lie. In any other order XLA would copy them at each step.
"""


class MultiHeadAttention(Layer):
    """Scaled dot-product attention of x to itself, or to a context. A mask is true where allowed.

    x: (batch, queries, inputs) -> (batch, queries, out_features). The children `query`, `key`,
    `value` and `out` hold a `kernel` and a `bias`, laid out as Flax's.

        pn.Residual(pn.Sequential([pn.LayerNorm(), pn.MultiHeadAttention(4, causal=True)]))

    The input is x, `(x, lengths)`, or a dict with "x" and any of these:

    - "lengths", "context_lengths": (batch,). Steps past a length are never read, and give zeros.
    - "context": (batch, keys, any width), the keys and values for cross attention.
    - "mask": booleans, (batch, queries, keys) or (batch, heads, queries, keys). Any size may be 1.
    - "bias": floats that are added to the logits, shaped as a mask is. `-inf` hides a key.
    - "positions", "context_positions": for `rotary`, (batch, steps) or (steps,).

    A hidden key may hold anything, NaN too. A query that may see no key attends to nothing, which
    leaves the output's bias; Flax would average over the hidden keys.

    Args:
        num_heads: the heads of the query.
        num_kv_heads: the heads of key and value, each shared by neighbouring heads of the query.
        qkv_features, out_features: the width of all heads together, and of the output. Both
            default to that of x.
        causal: lets a step see only itself and the steps before it.
        rotary: a base for rotary positions, such as 10_000, which gives pair i the frequency
            `base ** (-2 * i / size)`. Or n frequencies, which turn a head's first 2n features.
        rotary_pairing: "halves" pairs feature i with i + n, as transformers' Llama does;
            "adjacent" pairs 2i with 2i + 1, as GPT-J does.
        scale: the factor on the logits, before "bias" is added. By default 1 / sqrt(a head's size).
        dropout_rate: dropout on the attention weights. Its mask is held in memory.
        broadcast_dropout: shares one (queries, keys) mask among all examples and heads.
        use_bias, kernel_init, bias_init: as in `Dense`, for all four projections.
        use_out_bias: whether `out` has a bias, where that differs from `use_bias`.
        qk_norm: a norm for each head of the query and of the key, before `rotary`. Its two copies
            are the children `query_norm` and `key_norm`.
    """

    num_heads: int
    _: dataclasses.KW_ONLY
    num_kv_heads: int | None = None
    qkv_features: int | None = None
    out_features: int | None = None
    causal: bool = False
    rotary: Rotary | None = None
    rotary_pairing: str = "halves"
    scale: float | None = None
    dropout_rate: float = 0.0
    broadcast_dropout: bool = True
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)
    use_out_bias: bool | None = dataclasses.field(default=None, repr=False)
    qk_norm: Layer | None = dataclasses.field(default=None, repr=False)

    takes_lengths = True

    def __post_init__(self) -> None:
        check_count("MultiHeadAttention's num_heads", self.num_heads)
        core.check_share("MultiHeadAttention's dropout_rate", self.dropout_rate)
        for name in ("num_kv_heads", "qkv_features", "out_features"):
            if getattr(self, name) is not None:
                check_count(f"MultiHeadAttention's {name}", getattr(self, name))
        if self.num_heads % (self.num_kv_heads or 1):
            raise ValueError(
                f"MultiHeadAttention's num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.rotary is not None:
            object.__setattr__(self, "rotary", _checked_rotary(self.rotary))
        if self.rotary_pairing not in ("halves", "adjacent"):
            raise ValueError(
                "MultiHeadAttention's rotary_pairing must be 'halves' or 'adjacent', got "
                f"{self.rotary_pairing!r}"
            )
        if self.scale is not None and not (core.is_real(self.scale) and math.isfinite(self.scale)):
            raise ValueError(f"MultiHeadAttention's scale must be a number, got {self.scale!r}")

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        inputs = named_inputs(x, *_INPUTS)
        x, real = padded_sequences(inputs["x"], inputs["lengths"])
        context, real_keys = _context(inputs, x, real)
        query, key, value = self._projections(scope, x, context)
        is_cached = self.causal and inputs["context"] is None and scope.decoding
        slots = scope.positions(x) if is_cached else None
        query, key = self._rotated(inputs, slots, query, key)
        if self.causal or inputs["mask"] is not None or inputs["bias"] is not None:
            key, value = quarantined(key, value)
        if slots is None:
            limits = _limits(inputs, real, real_keys, query, key)
            attended = self._attend(scope, query, key, value, causal=self.causal, **limits)
        elif given := [name for name in ("lengths", "mask", "bias") if inputs[name] is not None]:
            raise ValueError(f"attention with a cache takes no {given[0]!r}")
        else:
            attended = self._attend_to_cache(scope, slots, query, key, value)
        # A step whose logits overflow is NaN. That goes around the projection, where it would spoil
        # the kernel's gradient even for a loss that leaves the step out.
        is_nan = jnp.isnan(attended)
        width = self.out_features or x.shape[-1]
        y = self._project(scope, "out", jnp.where(is_nan, 0, attended), width)
        y += jnp.where(is_nan.any((2, 3))[..., None], jnp.nan, 0).astype(y.dtype)
        return y if real is None else jnp.where(real[..., None], y, 0)

    def _projections(
        self, scope: Scope, x: jax.Array, context: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Query, key and value, each (batch, steps, heads, size)."""
        width = self.qkv_features or x.shape[-1]
        if width % self.num_heads:
            raise ValueError(
                f"{width} features cannot be shared between {self.num_heads} heads; "
                "make qkv_features a multiple of num_heads"
            )
        size, shared = width // self.num_heads, self.num_kv_heads or self.num_heads
        query = self._project(scope, "query", x, self.num_heads, size)
        key = self._project(scope, "key", context, shared, size)
        value = self._project(scope, "value", context, shared, size)
        if self.qk_norm is not None:
            query = scope.run("query_norm", self.qk_norm, query)
            key = scope.run("key_norm", self.qk_norm, key)
        return query, key, value

    def _project(self, scope: Scope, name: str, x: jax.Array, *features: int) -> jax.Array:
        is_stated = name == "out" and self.use_out_bias is not None
        use_bias = bool(self.use_out_bias if is_stated else self.use_bias)
        return scope.run(name, Projection(features, use_bias, self.kernel_init, self.bias_init), x)

    def _rotated(
        self, inputs: dict[str, Any], slots: jax.Array | None, query: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        own, others = inputs["positions"], inputs["context_positions"]
        if self.rotary is None:
            if own is not None or others is not None:
                raise ValueError("positions have no effect without rotary=; pass rotary=10_000")
            return query, key
        own = _positions("positions", slots if own is None else own, query)
        others = own if inputs["context"] is None else _positions("context_positions", others, key)
        settings = self.rotary, self.rotary_pairing
        return _turned(query, own, *settings), _turned(key, others, *settings)

    def _attend_to_cache(
        self, scope: Scope, slots: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> jax.Array:
        """Stores the new steps at their `slots`, (batch, steps). One past the room becomes NaN."""
        if dry_run.value is not None and not scope._call.creating:
            return query
        key = _cached(scope, "cache_keys", key, slots)
        value = _cached(scope, "cache_values", value, slots)
        room, slots = key.shape[1], slots[:, None, :, None]
        mask = jnp.arange(room).reshape(1, 1, 1, room) <= slots
        attended = self._attend(scope, query, key, value, mask=mask)
        return jnp.where(slots.swapaxes(1, 2) < room, attended, jnp.nan)

    def _attend(
        self, scope: Scope, query: jax.Array, key: jax.Array, value: jax.Array, **limits: Any
    ) -> jax.Array:
        """`attend` refuses a mask that is not boolean, and `causal` between unequal lengths."""
        if scope.train and self.dropout_rate > 0:
            shared = (1, 1) if self.broadcast_dropout else (query.shape[0], self.num_heads)
            ones = jnp.ones((*shared, query.shape[1], key.shape[1]), wide_type(query))
            limits["dropout"] = scope.run("dropout", Dropout(self.dropout_rate), ones)
        return attend(query, key, value, scale=self.scale, **limits)


class Projection(Layer):
    """A Dense over all axes after the second: (batch, steps, ...) -> (batch, steps, *features)."""

    features: tuple[int, ...]
    use_bias: bool
    kernel_init: Initializer = dataclasses.field(repr=False)
    bias_init: Initializer = dataclasses.field(repr=False)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        def as_dense(init: Initializer, *flat: int) -> Initializer:
            # So that the initializer sees the true fan-in and fan-out.
            return lambda key, shape, dtype: jnp.reshape(init(key, flat, dtype), shape)

        size = math.prod(self.features)
        init = as_dense(self.kernel_init, math.prod(x.shape[2:]), size)
        bias_init = as_dense(self.bias_init, size) if self.use_bias else None
        return affine(scope, x, x.ndim - 2, self.features, init, bias_init)


def _cached(scope: Scope, name: str, new: jax.Array, positions: jax.Array) -> jax.Array:
    """The keys or values so far, with the new ones. Both are (batch, steps, heads, size)."""
    batch, _, heads, size = new.shape
    axis = ROOM_AXIS[name]
    room = 1 if scope._call.creating else scope._stored("state", name).shape[axis]
    if late := out_of_range(positions, room):
        raise ValueError(
            f"step {max(late) + 1} does not fit a cache of {room}; give init_cache a greater length"
        )
    # Each head is an index too: XLA turns a scatter of one index into code that copies the cache.
    place = [jnp.arange(batch)[:, None, None], jnp.arange(heads)[None, None], slice(None)]
    place.insert(4 + axis, positions[..., None])
    sizes = [batch, heads, size]
    sizes.insert(4 + axis, room)
    cache = scope.state(name, sizes, jax.nn.initializers.zeros, dtype=new.dtype)
    cache = cache.at[tuple(place)].set(new.astype(cache.dtype), mode="drop")
    scope.update(name, cache)
    return jnp.moveaxis(cache, axis, 1)


def _context(inputs: dict[str, Any], x: jax.Array, real: _Real) -> tuple[jax.Array, _Real]:
    """What the keys and values are made of, and which of its steps are real."""
    if inputs["context"] is None:
        for name in ("lengths", "positions"):
            if inputs[f"context_{name}"] is not None:
                raise ValueError(f"context_{name} needs a context; for self-attention, pass {name}")
        return x, real
    context, real = padded_sequences(inputs["context"], inputs["context_lengths"])
    if context.shape[0] != x.shape[0]:
        raise ValueError(f"x of shape {x.shape} needs a context an example, got {context.shape}")
    return context.astype(x.dtype), real


def _positions(name: str, given: Any, x: jax.Array) -> jax.Array:
    """(batch or 1, steps)."""
    batch, steps = x.shape[:2]
    if given is None:
        return jnp.arange(steps)[None]
    positions = array_input(jnp.asarray(given) if isinstance(given, tuple | list) else given)
    if positions.shape not in [(batch, steps), (1, steps), (steps,)] or positions.dtype == bool:
        raise ValueError(
            f"{name} must be numbers of shape {(batch, steps)} or {(steps,)}, got "
            f"{positions.dtype} of shape {positions.shape}"
        )
    return jnp.atleast_2d(positions)


def _limits(
    inputs: dict[str, Any], real: _Real, real_keys: _Real, query: jax.Array, key: jax.Array
) -> dict[str, Any]:
    """Which query sees which key, and how well, as arguments of `kernels.attention`."""
    batch, queries, heads, _ = query.shape
    shape = (batch, heads, queries, key.shape[1])
    mask, bias, wide = inputs["mask"], inputs["bias"], wide_type(query)
    return {
        "lengths": None if real is None else real.sum(-1),
        "key_lengths": None if real_keys is None else real_keys.sum(-1),
        "mask": None if mask is None else _for_each_pair("mask", mask, shape),
        "bias": None if bias is None else _for_each_pair("bias", bias, shape).astype(wide),
    }


def _for_each_pair(name: str, given: Any, shape: tuple[int, ...]) -> jax.Array:
    """The mask or the bias with four axes, which broadcast to (batch, heads, queries, keys)."""
    x = array_input(given)
    if name == "bias" and not core.is_float(x):
        raise TypeError(
            f"the bias must be floats, which are added to the logits, got {x.dtype}; "
            "pass booleans as 'mask'"
        )
    full = x[:, None] if x.ndim == 3 else x
    if full.ndim != 4 or any(a not in (1, b) for a, b in zip(full.shape, shape, strict=True)):
        raise ValueError(
            f"the {name} must have shape (batch, queries, keys) = {shape[:1] + shape[2:]} or "
            f"{shape} with the heads, where any size may be 1, got {x.shape}; "
            f"write {name}[None] for (queries, keys), or {name}[:, None] for (batch, keys)"
        )
    return full


def _checked_rotary(rotary: Any) -> Rotary:
    """Returns the setting in a hashable form."""
    what = "MultiHeadAttention's rotary"
    values = np.asarray(rotary)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
        raise TypeError(
            f"{what} must be a base, such as 10_000, or a list of frequencies, got {rotary!r}"
        )
    if not np.isfinite(values).all() or (values.ndim == 0 and values <= 0):
        raise ValueError(f"{what} must be finite, and a base above 0, got {rotary!r}")
    return tuple(map(float, values)) if values.ndim else float(values)


def frequencies(base: float, size: int) -> np.ndarray:
    """The angle by which each pair of a head of `size` features turns from one step to the next."""
    if size % 2:
        raise ValueError(
            f"rotary positions turn pairs of features, but a head has {size}; change "
            "qkv_features or num_heads"
        )
    return np.exp(-math.log(base) * np.arange(0, size, 2) / size)


def _turned(x: jax.Array, positions: jax.Array, rotary: Rotary, pairing: str) -> jax.Array:
    """x: (batch, steps, heads, size). positions: (batch or 1, steps)."""
    size, wide = x.shape[-1], wide_type(x)
    rates = np.array(rotary) if isinstance(rotary, tuple) else frequencies(rotary, size)
    if 2 * len(rates) > size:
        raise ValueError(f"{len(rates)} frequencies need heads of {2 * len(rates)}, got {size}")
    angles = positions.astype(wide)[..., None, None] * rates.astype(wide)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turning, rest = jnp.split(x.astype(wide), [2 * len(rates)], -1)
    pairs, axis = ((2, len(rates)), -2) if pairing == "halves" else ((len(rates), 2), -1)
    first, second = jnp.unstack(turning.reshape(*x.shape[:-1], *pairs), axis=axis)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return jnp.concatenate([turned.reshape(turning.shape), rest], -1).astype(x.dtype)
