"""`Embed`: a table of vectors, looked up by index."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purenet.core import check_count, wide
from purenet.layers._checks import float_type, integer_input, known_values
from purenet.layers._initializers import Initializer, embedding_normal
from purenet.layers._layer import Layer, Scope


class Embed(Layer):
    """Looks up a row for each index. One out of range raises; under your own `jit` it gives NaN.

    Indices have no float type to follow, so `dtype` sets the output's. The table stays float32.

    x: integers, (...) -> (..., features). embedding: (num_embeddings, features).

        pn.Embed(50_000, 256, dtype="bfloat16")
    """

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike = "float32"
    embedding_init: Initializer = dataclasses.field(default=embedding_normal, repr=False)

    def __post_init__(self) -> None:
        check_count("Embed's num_embeddings", self.num_embeddings)
        check_count("Embed's features", self.features)
        object.__setattr__(self, "dtype", float_type("Embed's dtype", self.dtype))

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        known, rows = known_values(x), self.num_embeddings
        if known is not None and (bad := known[(known < 0) | (known >= rows)]).size:
            raise ValueError(
                f"indices must be from 0 to {rows - 1}, got {bad[0]}; raise num_embeddings, "
                "and give padding an index of its own"
            )
        indices = integer_input("indices", x)
        table = scope.param("embedding", (rows, self.features), self.embedding_init)
        split = jax.typeof(indices).sharding
        if explicit := any(split.spec):  # The gather and its gradient must be told about the mesh.
            table = jax.sharding.reshard(table, split.update(spec=jax.typeof(table).sharding.spec))
        # Rounded after the look-up, so that the gradients of a common index are summed in full.
        found = table.astype(wide(self.dtype)).at[indices.astype(int)]
        y = found.get(
            mode="fill",
            fill_value=jnp.nan,
            wrap_negative_indices=False,
            out_sharding=split if explicit else None,
        )
        return y.astype(self.dtype)
