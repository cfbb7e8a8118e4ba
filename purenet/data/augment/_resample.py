"""Reading a batch of pictures at other places than their pixels, or from their neighbours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import is_float

Spans = tuple[tuple[jax.Array, jax.Array], ...]
"""A box in each picture: (start, length) for its rows and for its columns, each (batch, 1, 1)."""


def resample(
    pictures: jax.Array, rows: jax.Array, columns: jax.Array, *, fill: float, whole: bool
) -> jax.Array:
    """The bilinear value at each place, in a picture that `fill` surrounds.

    pictures: (batch, height, width, channels). rows, columns: (batch, height, width), in pixels.
    `whole` promises that all places are whole numbers, which takes one look-up and not four.
    """
    batch, height, width, channels = pictures.shape
    # With this frame, every clipped place and its neighbours below and to the right exist.
    framed = jnp.pad(pictures, ((0, 0), (1, 2), (1, 2), (0, 0)), constant_values=fill)
    stride = width + 3
    flat = framed.reshape(batch, (height + 3) * stride, channels)
    rows, columns = jnp.clip(rows, -1, height), jnp.clip(columns, -1, width)
    top, left = jnp.floor(rows), jnp.floor(columns)
    corner = (top.astype(jnp.int32) + 1) * stride + left.astype(jnp.int32) + 1

    def look_up(offset: int) -> jax.Array:
        places = corner.reshape(batch, height * width)[..., None] + offset
        found = jnp.take_along_axis(flat, places, axis=1, mode="promise_in_bounds")
        return found.reshape(pictures.shape)

    if whole:
        return look_up(0)
    wide = jnp.promote_types(pictures.dtype, jnp.float32)
    down, across = (rows - top)[..., None].astype(wide), (columns - left)[..., None].astype(wide)
    a, b, c, d = (look_up(offset).astype(wide) for offset in (0, 1, stride, stride + 1))
    return _like(pictures, _between(_between(a, b, across), _between(c, d, across), down))


def _between(first: jax.Array, second: jax.Array, share: jax.Array) -> jax.Array:
    """An end with no share is not read, since 0 times NaN is NaN."""
    return jnp.where(
        share == 0, first, jnp.where(share == 1, second, first + (second - first) * share)
    )


def resized_crops(pictures: jax.Array, spans: Spans, size: tuple[int, ...]) -> jax.Array:
    """Each picture's box at `size`. It is bilinear, and shrinking averages over all the pixels.

    A result is NaN just where it reads a pixel that is not finite.
    """
    wide = jnp.promote_types(pictures.dtype, jnp.float32)
    down, across = (
        _crop_weights(*span, count, whole, wide)
        for span, count, whole in zip(spans, size, pictures.shape[1:3], strict=True)
    )

    def resized(values: jax.Array) -> jax.Array:
        values = jnp.einsum("byh,bhwc->bywc", down, values.astype(wide), precision="highest")
        return jnp.einsum("bxw,bywc->byxc", across, values, precision="highest")

    if not is_float(pictures):
        return _like(pictures, resized(pictures))
    # The products run over whole rows and columns, where 0 times NaN would spoil them all.
    finite = jnp.isfinite(pictures)
    values = resized(jnp.where(finite, pictures, 0))
    values = jax.lax.cond(
        finite.all(), lambda: values, lambda: jnp.where(resized(~finite) > 0, jnp.nan, values)
    )
    return _like(pictures, values)


def _crop_weights(start: Any, length: Any, count: int, whole: int, dtype: Any) -> jax.Array:
    """(batch, count, whole): the share of each pixel of an axis in each of the `count` results."""
    start, length = start.astype(dtype), length.astype(dtype)
    step = length / count
    centres = (jnp.arange(count, dtype=dtype)[:, None] + 0.5) * step
    places = jnp.arange(whole, dtype=dtype)[None, None] + 0.5 - start
    weights = jnp.maximum(1 - jnp.abs(places - centres) / jnp.maximum(step, 1), 0)
    # The window in whole numbers: rounding would leave a tiny weight just outside it.
    pixels, odd = (
        length.astype(jnp.int32),
        2 * jnp.arange(count, dtype=jnp.int32)[None, :, None] + 1,
    )
    distance = jnp.abs((2 * places).astype(jnp.int32) * count - odd * pixels)
    is_read = (places > 0) & (places < length) & (distance < 2 * jnp.maximum(pixels, count))
    weights = jnp.where(is_read, weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def nearest_crops(masks: jax.Array, spans: Spans, size: tuple[int, ...]) -> jax.Array:
    """`resized_crops` for labels: each pixel takes the one under its centre."""
    for axis, (span, count) in enumerate(zip(spans, size, strict=True), 1):
        start, length = (number[:, 0].astype(jnp.int32) for number in span)
        places = start + (2 * jnp.arange(count, dtype=jnp.int32)[None] + 1) * length // (2 * count)
        places = jnp.expand_dims(places, (3 - axis, 3))
        masks = jnp.take_along_axis(masks, places, axis, mode="promise_in_bounds")
    return masks


def blended(batch: jax.Array, own: jax.Array) -> jax.Array:
    """The share `own` of each example, and the rest from the one before it."""
    wide = batch.astype(jnp.promote_types(batch.dtype, jnp.float32))
    own = own.reshape(-1, *[1] * (batch.ndim - 1)).astype(wide.dtype)
    # A share may round to 0, and 0 times NaN is NaN.
    first, second = jnp.where(own == 0, 0, wide), jnp.where(own == 1, 0, previous(wide))
    return _like(batch, own * first + (1 - own) * second)


def previous(batch: jax.Array) -> jax.Array:
    """Each example's partner for mixing. The first has the last."""
    rows = np.arange(-1, len(batch) - 1) % len(batch)
    sharding = jax.typeof(batch).sharding
    return batch.at[rows].get(out_sharding=sharding if any(sharding.spec) else None)


def _like(pictures: jax.Array, values: jax.Array) -> jax.Array:
    is_whole = jnp.issubdtype(pictures.dtype, jnp.integer)
    return (jnp.round(values) if is_whole else values).astype(pictures.dtype)
