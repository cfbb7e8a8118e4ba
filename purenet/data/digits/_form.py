"""MNIST's form: light on black, fitted in 20 x 20, and centred by mass in 28 x 28."""

import numpy as np
from PIL import Image
from scipy import ndimage

from purenet.data.digits._ink import find_ink
from purenet.data.digits._resizing import resized, to_grey
from purenet.data.digits._sheet import sheet_alone

SIDE, _BOX, _MIDDLE = 28, 20, 14
_LARGEST_SIDE, _FINE_SIDE = 768, 120  # Pictures are searched at the one, and redrawn at the other.
_PICTURES_JUDGED = 2000
_THIN_STROKE, _USUAL_STROKE = 1.8, 2.4  # In pixels of the result.


def to_digit_form(picture: np.ndarray) -> np.ndarray | None:
    """(height, width, channels) -> (28, 28, 1), or None where there is no ink.

    A picture that has the form already comes back as it is.
    """
    grey = to_grey(picture)
    if _has_the_form(grey):
        return grey[..., None]
    if max(grey.shape) > _LARGEST_SIDE:
        grey = resized(grey, *_shape_within(grey, _LARGEST_SIDE))
    ink = find_ink(grey)
    if ink is not None and (paper := sheet_alone(grey, ink)) is not None:
        ink = find_ink(paper)
    if ink is None:
        return None
    ink = np.pad(_cropped(ink, 0), 1)
    if max(ink.shape) < _FINE_SIDE:
        ink = _redrawn(ink, _FINE_SIDE)
    small = _redrawn(_cropped(_thickened(ink), 0.3), _BOX)
    return _centred(small / small.max())[..., None]


def have_mnist_form(pictures: np.ndarray) -> bool:
    """True of MNIST's strokes, and false of Fashion-MNIST's clothes, which reach the edge."""
    if pictures.shape[1:] != (28, 28, 1):
        return False
    some = pictures[:: max(len(pictures) // _PICTURES_JUDGED, 1), :, :, 0]
    edge = np.ones((28, 28), bool)
    edge[1:-1, 1:-1] = False
    if some[:, edge].mean() > 0.005 or not 0.02 < some.mean() < 0.25:
        return False
    ink, places = np.maximum(some.sum((1, 2)), 1e-6), np.arange(28) - 13.5
    off_centre = np.hypot(some.sum(2) @ places / ink, some.sum(1) @ places / ink)
    return bool(np.median(off_centre) < 2.5 and np.median(some.max((1, 2))) > 0.5)


def _has_the_form(grey: np.ndarray) -> bool:
    if grey.shape != (SIDE, SIDE) or grey.max() < 0.9:
        return False
    off_centre = np.abs(np.subtract(ndimage.center_of_mass(grey), _MIDDLE)).max()
    return off_centre <= 1 and _BOX - 2 <= max(_cropped(grey, 0).shape) <= _BOX


def _thickened(ink: np.ndarray) -> np.ndarray:
    """A pen's line on a large sheet would shrink to a faint hair."""
    pixel = max(_cropped(ink, 0.3).shape) / _BOX
    outline = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    stroke = 2 * ink.sum() / outline  # A line's area is its width times half its outline.
    if stroke >= _THIN_STROKE * pixel:
        return ink
    reach = (_USUAL_STROKE * pixel - stroke) / 2 * _BOX / (_BOX - _USUAL_STROKE)
    ink = np.pad(ink, int(reach) + 2)
    distance = ndimage.distance_transform_edt(ink < 0.4 * ink.max())
    return np.clip(reach + 0.5 - distance, 0, 1)


def _centred(small: np.ndarray) -> np.ndarray:
    corner = np.round(_MIDDLE - np.array(ndimage.center_of_mass(small))).astype(int)
    room = SIDE - np.array(small.shape)
    before = np.clip(corner, 0, room)
    return np.pad(small, np.stack([before, room - before], 1))


def _cropped(ink: np.ndarray, least: float) -> np.ndarray:
    return ink[ndimage.find_objects((ink > least * ink.max()).astype(np.uint8))[0]]


def _redrawn(ink: np.ndarray, side: int) -> np.ndarray:
    height, width = _shape_within(ink, side)
    image = Image.fromarray(np.ascontiguousarray(ink, np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)).clip(0, 1)


def _shape_within(plane: np.ndarray, side: int) -> list[int]:
    return [max(round(size * side / max(plane.shape)), 1) for size in plane.shape]
