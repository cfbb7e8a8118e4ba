"""The layers that are one step each: a bias, dropout, reshapes, a cast and an embedding."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purenet import core
from purenet.core import Initializer, check_count, embedding_normal, is_float
from purenet.kernels import default_device, vary_alike
from purenet.layers import _inputs
from purenet.layers._layer import Layer, Scope


class Bias(Layer):
    """Adds a parameter `bias` that is shaped like the last `axes` axes of x.

    Args:
        axes: on images, 1 gives a value for each channel and 3 one for every position too. On
            sequences, 2 gives a learned position embedding.
        bias_init: `init(key, shape, dtype)`. The default is zeros.
    """

    axes: int = 1
    _: dataclasses.KW_ONLY
    bias_init: Initializer = dataclasses.field(default=jax.nn.initializers.zeros, repr=False)

    _passes_lengths = True

    def __post_init__(self) -> None:
        check_count("Bias's axes, the number of last axes that it spans,", self.axes)

    @_inputs.passes_lengths
    def forward(self, scope: Scope, x: Any) -> jax.Array:
        shape = _inputs.spanned_shape("a bias", x, self.axes)
        if x.ndim == self.axes + 1 > 2 and scope.decoding:  # x has some of the table's steps.
            rows = len(held) if (held := scope._stored("params", "bias")) is not None else shape[0]
            table = scope.param("bias", (rows, *shape[1:]), self.bias_init)
            return biased(x, jnp.take(table, scope.positions(x, rows), axis=0))
        return biased(x, scope.param("bias", shape, self.bias_init))


def biased(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x + bias` in x's type. The bias's gradient is summed in the wide type."""
    if bias is None:
        return x
    wide = core.wide_type(x)
    return (x.astype(wide) + jnp.broadcast_to(bias.astype(wide), x.shape)).astype(x.dtype)


class Dropout(Layer):
    """Zeroes the share `rate` of its input in training (`rate` is not the share kept).

    The rest is scaled up so that the mean stays; at inference nothing changes. The rate is
    rounded to a multiple of 2**-16, and the scale follows the rounded rate.
    """

    rate: float

    _passes_lengths = True

    def __post_init__(self) -> None:
        core.check_share("Dropout's rate", self.rate)

    @_inputs.passes_lengths
    def forward(self, scope: Scope, x: Any) -> jax.Array:
        if not scope.train or self.rate == 0:
            return x
        if self.rate == 1:
            return jnp.zeros_like(x)
        drop, index = core.Drop.at(self.rate), jax.lax.iota(jnp.uint32, x.size).reshape(x.shape)
        scaled = drop.scaled(x)
        return jnp.where(drop.keeps(index, list(jax.random.key_data(scope.key()))), scaled, 0)


class Flatten(Layer):
    """Keeps the first axis and joins the rest, row-major: (batch, ...) -> (batch, size)."""

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = _inputs.array_input(x)
        _inputs.check_shape(x, x.ndim > 0, "(batch, ...)", "use x[None]")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Reshape(Layer):
    """Gives each example `shape`, row-major. Leave the batch out of it. One size may be -1.

    x: (batch, ...) -> (batch, *shape).

        pn.Reshape((7, 7, -1))  # (8, 784) -> (8, 7, 7, 16)
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple):
            raise TypeError(f"Reshape takes a tuple such as (28, 28), got {self.shape!r}")
        if self.shape.count(-1) > 1:
            raise ValueError(f"only one size of Reshape's shape may be -1, got {self.shape}")
        for size in self.shape:
            if size != -1:
                check_count("each size in Reshape's shape but a -1", size)

    def forward(self, scope: Scope, x: Any) -> jax.Array:
        x = _inputs.array_input(x)
        size = math.prod(x.shape[1:])
        shape = [size // -math.prod(self.shape) if n == -1 else n for n in self.shape]
        if x.ndim == 0 or math.prod(shape) != size:
            raise ValueError(
                f"input of shape {x.shape} has {size} values an example, which do not fill "
                f"{self.shape}; leave the batch out of the shape"
            )
        return x.reshape(x.shape[0], *shape)


class Cast(Layer):
    """Converts the floats of its input, which may be any pytree. Lengths and masks pass unchanged.

    Layers compute in their input's type and keep float32 weights, so this is mixed precision:

        pn.Sequential([pn.Cast("bfloat16"), pn.Dense(256), jax.nn.relu, pn.Dense(10)])
    """

    dtype: DTypeLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _inputs.float_type("Cast's dtype", self.dtype))

    def forward(self, scope: Scope, x: Any) -> Any:
        x = jax.tree.map(_inputs.array_input, x)
        arrays = jax.tree.leaves(x)
        if arrays and not any(map(is_float, arrays)):
            _inputs.float_input(arrays[0])  # Raises: with nothing to convert, this is a mistake.
        return jax.tree.map(lambda a: a.astype(self.dtype) if is_float(a) else a, x)


class Embed(Layer):
    """Looks up a row of a table for each index.

    An index that is negative or too large raises in a plain call, `predict`, `evaluate` and `fit`.
    Under your own `jit` it gives NaN, and `first_nan` names it.

    x: integers, (...) -> (..., features). embedding: (num_embeddings, features).

        pn.Embed(50_000, 256, dtype="bfloat16")

    Args:
        num_embeddings, features: the table's rows and columns.
        dtype: the output's float dtype, since indices have none to follow. The table stays float32.
        embedding_init: `init(key, shape, dtype)`. The default is normal with variance 1 / features.
    """

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike = "float32"
    embedding_init: Initializer = dataclasses.field(default=embedding_normal, repr=False)

    _passes_lengths = True

    def __post_init__(self) -> None:
        check_count("Embed's num_embeddings", self.num_embeddings)
        check_count("Embed's features", self.features)
        object.__setattr__(self, "dtype", _inputs.float_type("Embed's dtype", self.dtype))

    def forward(self, scope: Scope, x: Any) -> Any:
        if _inputs.is_padded(x):
            return _inputs.Padded(self.forward(scope, _inputs.padded_tokens(*x)[0]), x[1])
        if bad := _inputs.out_of_range(x, self.num_embeddings):
            raise ValueError(
                f"indices must be from 0 to {self.num_embeddings - 1}, got {bad[0]}; use the "
                "tokenizer of this vocabulary, or raise num_embeddings, and give padding an index "
                "of its own"
            )
        indices = _inputs.integer_input("indices", x)
        table = scope.param("embedding", (self.num_embeddings, self.features), self.embedding_init)
        split = jax.typeof(indices).sharding
        if any(split.spec):  # The gather and its gradient must be told about the mesh.
            table = jax.sharding.reshard(table, split.update(spec=jax.typeof(table).sharding.spec))
        # Rounded after the look-up, so that the gradients of a common index are summed in full.
        operands = table.astype(core.wide(self.dtype)), indices.astype(int)
        # Over a mesh, a sort would bring together the indices of all devices.
        meshes = [jax.typeof(array).sharding.mesh for array in operands]
        is_local = all(mesh.size <= 1 or mesh.are_all_axes_manual for mesh in meshes)
        if is_local and default_device().platform == "gpu" and 0 not in indices.shape:
            return _look_up_sorted(*vary_alike(operands)).astype(self.dtype)
        return _look_up(*operands).astype(self.dtype)


def _look_up(table: jax.Array, indices: jax.Array) -> jax.Array:
    sharding = jax.typeof(indices).sharding
    split = sharding if any(sharding.spec) else None
    return table.at[indices].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False, out_sharding=split
    )


# The plain gradient adds with atomics. To make it deterministic, XLA sorts every element of it,
# where sorting the indices is enough. So this look-up has `_sum_rows` as its gradient.
_look_up_sorted = jax.custom_jvp(_look_up)


@_look_up_sorted.defjvp
def _look_up_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (table, indices), y = primals, _look_up_sorted(*primals)
    transpose = jax.linear_transpose(functools.partial(_sum_rows, len(table), indices), y)
    return y, transpose(tangents[0])[0]


def _sum_rows(count: int, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """A table of `count` rows, where each is the sum of the `rows` that have its index."""

    def add_alike(earlier: Any, later: Any) -> tuple[jax.Array, jax.Array]:
        return later[0], jnp.where(earlier[0] == later[0], earlier[1] + later[1], later[1])

    order = jnp.argsort(indices.ravel())
    indices, rows = indices.ravel()[order], rows.reshape(indices.size, -1)[order]
    _, sums = jax.lax.associative_scan(add_alike, (indices[:, None], rows))
    # A maximum of integers is the same in any order, so XLA leaves this scatter as it is.
    places = jnp.full_like(order, -1, shape=count).at[indices]
    last = places.max(jnp.arange(len(order)), mode="drop", wrap_negative_indices=False)
    return sums.at[last].get(mode="fill", fill_value=0, wrap_negative_indices=False)
