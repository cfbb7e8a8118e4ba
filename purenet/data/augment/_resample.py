"""The arithmetic of augmentation: its random numbers, resampling, crops and blends.

The random numbers are API, and a golden test pins them. All come from Threefry's `fold_in`, which
none of JAX's global flags changes. An example's numbers depend on its row alone, so neither the
batch's size nor its sharding shows in them.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import is_float

Spans = tuple[tuple[jax.Array, jax.Array], ...]
"""A box in each image: (start, length) for its rows and for its columns, each (batch, 1, 1)."""

_QUANTILES = 1024


def named_keys(key: Any, names: Sequence[str]) -> jax.Array:
    """Derives one key for each name, from any single JAX key, typed or raw."""
    typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if getattr(words, "dtype", None) != np.uint32 or words.shape not in ((2,), (4,)):
        got = f"an array of shape {key.shape}" if hasattr(key, "shape") else repr(key)
        raise TypeError(
            f"an augmentation is called as f(key, pictures), with one JAX key such as "
            f"jax.random.key(0), got {got} as the key"
        )
    # The first half of an RBG key is the Threefry key of the same seed.
    key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    tags = [int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "big") for name in names]
    return _fold_each(key, jnp.asarray(np.array(tags, np.uint32)))


def uniform_pairs(keys: jax.Array, count: int) -> jax.Array:
    """Draws (keys, 2, count, 1, 1) in [0, 1): two numbers an example, shaped to meet its pixels."""
    rows = jnp.arange(count, dtype=jnp.uint32)
    bits = jax.random.key_data(jax.vmap(_fold_each, (0, None))(keys, rows))
    return (bits.swapaxes(1, 2) >> 8).astype(jnp.float32)[..., None, None] * 2.0**-24


def more_pairs(key: jax.Array, pairs: int, count: int) -> jax.Array:
    """Draws `uniform_pairs` for a part that needs several."""
    return uniform_pairs(_fold_each(key, jnp.arange(pairs, dtype=jnp.uint32)), count)


def beta(draw: jax.Array, alpha: float) -> jax.Array:
    """Maps a draw to Beta(alpha, alpha). JAX's sampler would depend on its flags and version."""
    from scipy import special

    quantiles = special.betaincinv(alpha, alpha, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return jnp.asarray(quantiles, jnp.float32)[whole_below(draw, _QUANTILES).astype(jnp.int32)]


def whole_below(draw: jax.Array, limit: Any) -> jax.Array:
    """Maps a draw to a whole number in [0, limit), as a float."""
    return jnp.minimum(jnp.floor(draw * limit), limit - 1)


def _fold_each(key: jax.Array, numbers: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def resample(
    images: jax.Array, rows: jax.Array, columns: jax.Array, *, fill: float, whole: bool
) -> jax.Array:
    """Reads the bilinear value at each place, in an image that `fill` surrounds.

    images: (batch, height, width, channels). rows, columns: (batch, height, width), in pixels.
    `whole` promises that all places are whole numbers, which takes one look-up and not four.
    """
    batch, height, width, channels = images.shape
    # With this frame, every clipped place and its neighbours below and to the right exist.
    framed = jnp.pad(images, ((0, 0), (1, 2), (1, 2), (0, 0)), constant_values=fill)
    stride = width + 3
    flat = framed.reshape(batch, (height + 3) * stride, channels)
    rows, columns = jnp.clip(rows, -1, height), jnp.clip(columns, -1, width)
    top, left = jnp.floor(rows), jnp.floor(columns)
    corner = (top.astype(jnp.int32) + 1) * stride + left.astype(jnp.int32) + 1

    def look_up(offset: int) -> jax.Array:
        places = corner.reshape(batch, height * width)[..., None] + offset
        found = jnp.take_along_axis(flat, places, axis=1, mode="promise_in_bounds")
        return found.reshape(images.shape)

    if whole:
        return look_up(0)
    wide = jnp.promote_types(images.dtype, jnp.float32)
    down, across = (rows - top)[..., None].astype(wide), (columns - left)[..., None].astype(wide)
    a, b, c, d = (look_up(offset).astype(wide) for offset in (0, 1, stride, stride + 1))
    return _like(images, _between(_between(a, b, across), _between(c, d, across), down))


def _between(first: jax.Array, second: jax.Array, share: jax.Array) -> jax.Array:
    """An end with no share is not read, since 0 times NaN is NaN."""
    return jnp.where(
        share == 0, first, jnp.where(share == 1, second, first + (second - first) * share)
    )


def resized_crops(images: jax.Array, spans: Spans, size: tuple[int, ...]) -> jax.Array:
    """Resizes each image's box to `size`, bilinearly. Shrinking averages over all the pixels.

    A result is NaN just where it reads a pixel that is not finite.
    """
    wide = jnp.promote_types(images.dtype, jnp.float32)
    down, across = (
        _crop_weights(*span, count, whole, wide)
        for span, count, whole in zip(spans, size, images.shape[1:3], strict=True)
    )

    def resized(values: jax.Array) -> jax.Array:
        values = jnp.einsum("byh,bhwc->bywc", down, values.astype(wide), precision="highest")
        return jnp.einsum("bxw,bywc->byxc", across, values, precision="highest")

    if not is_float(images):
        return _like(images, resized(images))
    # The products run over whole rows and columns, where 0 times NaN would spoil them all.
    finite = jnp.isfinite(images)
    values = resized(jnp.where(finite, images, 0))
    values = jax.lax.cond(
        finite.all(), lambda: values, lambda: jnp.where(resized(~finite) > 0, jnp.nan, values)
    )
    return _like(images, values)


def _crop_weights(start: Any, length: Any, count: int, whole: int, dtype: Any) -> jax.Array:
    """Returns (batch, count, whole): the share of each pixel of an axis in each result."""
    start, length = start.astype(dtype), length.astype(dtype)
    step = length / count
    centres = (jnp.arange(count, dtype=dtype)[:, None] + 0.5) * step
    places = jnp.arange(whole, dtype=dtype)[None, None] + 0.5 - start
    weights = jnp.maximum(1 - jnp.abs(places - centres) / jnp.maximum(step, 1), 0)
    # The window in whole numbers: rounding would leave a tiny weight just outside it.
    pixels = length.astype(jnp.int32)
    odd = 2 * jnp.arange(count, dtype=jnp.int32)[None, :, None] + 1
    distance = jnp.abs((2 * places).astype(jnp.int32) * count - odd * pixels)
    is_read = (places > 0) & (places < length) & (distance < 2 * jnp.maximum(pixels, count))
    weights = jnp.where(is_read, weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def nearest_crops(masks: jax.Array, spans: Spans, size: tuple[int, ...]) -> jax.Array:
    """Does `resized_crops` for labels: each pixel takes the one under its centre."""
    for axis, (span, count) in enumerate(zip(spans, size, strict=True), 1):
        start, length = (number[:, 0].astype(jnp.int32) for number in span)
        places = start + (2 * jnp.arange(count, dtype=jnp.int32)[None] + 1) * length // (2 * count)
        places = jnp.expand_dims(places, (3 - axis, 3))
        masks = jnp.take_along_axis(masks, places, axis, mode="promise_in_bounds")
    return masks


def blended(batch: jax.Array, own: jax.Array) -> jax.Array:
    """Takes the share `own` of each example, and the rest from the one before it."""
    wide = batch.astype(jnp.promote_types(batch.dtype, jnp.float32))
    own = own.reshape(-1, *[1] * (batch.ndim - 1)).astype(wide.dtype)
    # A share may round to 0, and 0 times NaN is NaN.
    first, second = jnp.where(own == 0, 0, wide), jnp.where(own == 1, 0, _previous(wide))
    return _like(batch, own * first + (1 - own) * second)


def pasted(box: jax.Array, batch: jax.Array) -> jax.Array:
    """Takes each example's `box` from the one before it."""
    box |= jnp.zeros_like(batch, bool)  # It carries the batch's sharding.
    return jnp.where(box, _previous(batch), batch)


def _previous(batch: jax.Array) -> jax.Array:
    """Returns each example's partner for mixing. The first has the last."""
    rows = np.arange(-1, len(batch) - 1) % len(batch)
    sharding = jax.typeof(batch).sharding
    return batch.at[rows].get(out_sharding=sharding if any(sharding.spec) else None)


def _like(images: jax.Array, values: jax.Array) -> jax.Array:
    is_whole = jnp.issubdtype(images.dtype, jnp.integer)
    return (jnp.round(values) if is_whole else values).astype(images.dtype)
