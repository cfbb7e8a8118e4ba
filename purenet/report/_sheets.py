"""Users' pictures as PNG files."""

import io
from typing import Any

import numpy as np

_THUMBNAIL_SIDE, _TILE_SIDE, _TILES_ACROSS = 160, 84, 10


def thumbnails(pictures: np.ndarray) -> list[bytes]:
    """pictures: (count, height, width, 1, 3 or 4), here and below."""
    return [_png(pixels, _THUMBNAIL_SIDE) for pixels in _as_bytes(pictures)]


def contact_sheet(pictures: Any) -> bytes:
    """The pictures in reading order, ten a row, magnified by a whole factor."""
    tiles = _as_bytes(np.asarray(pictures))
    factor, across = max(_TILE_SIDE // max(tiles.shape[1:3]), 1), min(len(tiles), _TILES_ACROSS)
    gaps = (0, -len(tiles) % across), (1, 1), (1, 1), (0, 0)
    tiles = np.pad(tiles.repeat(factor, 1).repeat(factor, 2), gaps, constant_values=128)
    return _png(np.vstack([np.hstack(row) for row in tiles.reshape(-1, across, *tiles.shape[1:])]))


def _as_bytes(pictures: np.ndarray) -> np.ndarray:
    """Values outside [0, 1] are stretched to fit."""
    values = pictures / 255 if pictures.dtype == np.uint8 else pictures.astype(np.float32)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return np.round((values - low) / (high - low) * 255).astype(np.uint8)


def _png(pixels: np.ndarray, side: int | None = None) -> bytes:
    from PIL import Image

    image, file = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    if side is not None:
        image.thumbnail((side, side))
    image.save(file, "png")
    return file.getvalue()
