"""Reading a batch of pictures at other places than their pixels."""

import jax
import jax.numpy as jnp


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
    upper, lower = a + (b - a) * across, c + (d - c) * across
    values = upper + (lower - upper) * down
    is_whole = jnp.issubdtype(pictures.dtype, jnp.integer)
    return (jnp.round(values) if is_whole else values).astype(pictures.dtype)
