"""Multi-head attention."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import check_count, check_share, wide_type
from purenet.layers._bias import biased
from purenet.layers._checks import array_input
from purenet.layers._dropout import Dropout
from purenet.layers._initializers import Initializer, lecun_normal
from purenet.layers._layer import Layer, Scope
from purenet.layers._sequences import named_inputs, padded_sequences


class MultiHeadAttention(Layer):
    """Scaled dot-product attention of x to itself, or to a context. A mask is true where allowed.

    The input is x, `(x, lengths)`, or a dict with "x" and any of "lengths", "context",
    "context_lengths" and "mask". Steps past a length are never read, and give zeros. A query that
    may see no key attends to nothing, which leaves the output's bias.

    x: (batch, queries, inputs) -> (batch, queries, out_features). context: (batch, keys, any).
    mask: (batch, queries, keys) or (batch, heads, queries, keys), where any size may be 1.
    `qkv_features`, the width of all heads together, and `out_features` default to `inputs`.
    The children `query`, `key`, `value` and `out` hold a `kernel` and a `bias`, laid out as Flax's.

        pn.Residual(pn.Sequential([pn.LayerNorm(), pn.MultiHeadAttention(4, causal=True)]))
    """

    num_heads: int
    _: dataclasses.KW_ONLY
    qkv_features: int | None = None
    out_features: int | None = None
    causal: bool = False
    dropout_rate: float = 0.0
    broadcast_dropout: bool = True
    use_bias: bool = True
    kernel_init: Initializer = dataclasses.field(default=lecun_normal, repr=False)
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    def __post_init__(self) -> None:
        check_count("MultiHeadAttention's num_heads", self.num_heads)
        check_share("MultiHeadAttention's dropout_rate", self.dropout_rate)
        for name in ("qkv_features", "out_features"):
            if getattr(self, name) is not None:
                check_count(f"MultiHeadAttention's {name}", getattr(self, name))

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        inputs = named_inputs(x, "context", "context_lengths", "mask")
        x, real = padded_sequences(inputs["x"], inputs["lengths"])
        context, real_keys = _context(inputs, x, real)
        width = self.qkv_features or x.shape[-1]
        if width % self.num_heads:
            raise ValueError(
                f"{width} features cannot be shared between {self.num_heads} heads; "
                "make qkv_features a multiple of num_heads"
            )

        def project(name: str, x: jax.Array, *features: int) -> jax.Array:
            layer = Projection(features, self.use_bias, self.kernel_init, self.bias_init)
            return scope.run(name, layer, x)

        query, key, value = (
            project(name, source, self.num_heads, width // self.num_heads)
            for name, source in (("query", x), ("key", context), ("value", context))
        )
        shape = (x.shape[0], self.num_heads, x.shape[1], context.shape[1])
        mask = self._mask(inputs["mask"], real_keys, shape)
        attended = self._attend(scope, query, key, value, mask)
        if mask is not None:  # The softmax of a row with no key is even over the forbidden ones.
            attended = jnp.where(mask.any(-1, keepdims=True).swapaxes(1, 2), attended, 0)
        y = project("out", attended, self.out_features or x.shape[-1])
        return y if real is None else jnp.where(real[..., None], y, 0)

    def _mask(self, given: Any, real_keys: Any, shape: tuple[int, ...]) -> jax.Array | None:
        """Which query may see which key. It broadcasts to shape: (batch, heads, queries, keys)."""
        masks = [] if given is None else [_checked_mask(given, shape)]
        if real_keys is not None:
            masks.append(real_keys[:, None, None])
        if self.causal:
            if shape[2] != shape[3]:
                raise ValueError(
                    f"causal attention needs a key for each query, got {shape[2]} queries and "
                    f"{shape[3]} keys; pass a mask that says how they line up"
                )
            masks.append(jnp.tri(shape[2], dtype=bool)[None, None])
        return functools.reduce(jnp.logical_and, masks) if masks else None

    def _attend(
        self, scope: Scope, query: jax.Array, key: jax.Array, value: jax.Array, mask: Any
    ) -> jax.Array:
        """Each is (batch, steps, heads, size)."""
        drops = scope.train and self.dropout_rate > 0
        # JAX's function has no dropout, takes float64's softmax in float32, and asks for a float16
        # product that CPUs lack.
        if not drops and query.dtype in (jnp.float32, jnp.bfloat16):
            return jax.nn.dot_product_attention(query, key, value, mask=mask)
        wide = wide_type(query)
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=wide)
        logits /= math.sqrt(query.shape[-1])
        if mask is not None:
            logits = jnp.where(mask, logits, jnp.finfo(wide).min)
        weights = jax.nn.softmax(logits)
        if drops:
            shape = (1, 1, *weights.shape[2:]) if self.broadcast_dropout else weights.shape
            weights *= scope.run("dropout", Dropout(self.dropout_rate), jnp.ones(shape, wide))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


class Projection(Layer):
    """A Dense over all axes after the second: (batch, steps, ...) -> (batch, steps, *features)."""

    features: tuple[int, ...]
    use_bias: bool
    kernel_init: Initializer = dataclasses.field(repr=False)
    bias_init: Initializer = dataclasses.field(repr=False)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        inputs, size = x.shape[2:], math.prod(self.features)

        def drawn(name: str, shape: tuple[int, ...], init: Initializer, *flat: int) -> jax.Array:
            # Drawn as a Dense layer's are, so that the initializer sees the true fan-in and out.
            return scope.param(
                name, shape, lambda key, _, dtype: jnp.reshape(init(key, flat, dtype), shape)
            )

        kernel = drawn("kernel", inputs + self.features, self.kernel_init, math.prod(inputs), size)
        bias = drawn("bias", self.features, self.bias_init, size) if self.use_bias else None
        kernel = kernel.astype(x.dtype)
        y = jnp.tensordot(x, kernel, len(inputs), preferred_element_type=wide_type(x))
        return biased(y, bias).astype(x.dtype)


def _context(inputs: dict[str, Any], x: jax.Array, real: Any) -> tuple[jax.Array, Any]:
    """What the keys and values are made of, and which of its steps are real."""
    if inputs["context"] is None:
        if inputs["context_lengths"] is not None:
            raise ValueError("context_lengths needs a context; for self-attention, pass lengths")
        return x, real
    context, real = padded_sequences(inputs["context"], inputs["context_lengths"])
    if context.shape[0] != x.shape[0]:
        raise ValueError(f"x of shape {x.shape} needs a context an example, got {context.shape}")
    return context.astype(x.dtype), real


def _checked_mask(given: Any, shape: tuple[int, ...]) -> jax.Array:
    mask = array_input(given)
    if mask.dtype != bool:
        raise TypeError(
            f"the mask must be boolean, and true where a query may see a key, got {mask.dtype}; "
            "write mask != 0 for ones and zeros, or mask == 0 for one that is added to the logits"
        )
    full = mask[:, None] if mask.ndim == 3 else mask
    if full.ndim != 4 or any(a not in (1, b) for a, b in zip(full.shape, shape, strict=True)):
        raise ValueError(
            f"the mask must have shape (batch, queries, keys) = {shape[:1] + shape[2:]} or "
            f"{shape} with the heads, where any size may be 1, got {mask.shape}; "
            "write mask[None] for (queries, keys), or mask[:, None] for (batch, keys)"
        )
    return full
