"""Plain changes of a picture's size and channels."""

import numpy as np
from PIL import Image

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in Pillow.


def to_grey(picture: np.ndarray) -> np.ndarray:
    """(height, width, channels) -> (height, width)."""
    return picture[..., :3] @ _LUMA if picture.shape[2] >= 3 else picture[..., 0]


def resized(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    """plane: (height, width). Shrinking averages, so no thin line falls between the samples."""
    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def fitted(picture: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """The picture stretched to (height, width, channels), with 1 or 3 channels if not its own."""
    height, width, channels = shape
    if picture.shape[2] != channels:
        picture = to_grey(picture)[..., None]
    if picture.shape[:2] != (height, width):
        planes = [resized(plane, height, width) for plane in np.moveaxis(picture, 2, 0)]
        picture = np.stack(planes, 2)
    return np.broadcast_to(picture, shape)
